import cmath
import collections
import functools
import itertools
import logging
import math
import random
import statistics

import numpy as np
import pytest

import autodiff as ad

DATA = np.array([1.0, 2.0, 3.0])
ONE_ARGUMENT = "acos asin asinh atan atanh cos cosh exp log log10 sin sinh sqrt tan tanh"
REAL_ONLY = "cbrt degrees erf erfc exp2 expm1 fabs gamma lgamma log1p log2 radians"


@pytest.mark.parametrize("name", [*ONE_ARGUMENT.split(), *REAL_ONLY.split()])
def test_math_of_one_argument(agrees, name):
    agrees(lambda x: getattr(math, name)(x[0]))


@pytest.mark.parametrize("name", [*ONE_ARGUMENT.split(), "acosh", "phase"])
def test_cmath(agrees, name):
    agrees(lambda x: ((1 + 2j) * getattr(cmath, name)(complex(x[0], x[1]))).real)


@pytest.mark.parametrize("name", ["atan2", "copysign", "fmod", "hypot", "log", "pow", "remainder"])
def test_math_of_two_arguments(agrees, name):
    agrees(lambda x: getattr(math, name)(x[1], x[2]) + getattr(math, name)(3, x[0]))


@pytest.mark.parametrize(
    "f",
    [
        lambda x: math.fsum(x) * math.prod(x) + math.hypot(*x) + math.dist(x, DATA),
        lambda x: math.modf(x[1])[0] + math.ldexp(*math.frexp(x[0])) + math.floor(x[1]) * x[2],
        lambda x: x[0] if math.isfinite(x[0]) and not math.isclose(x[0], x[1]) else 0,
        lambda x: abs(cmath.rect(*cmath.polar(x[0] + 1j * x[1])) + 1),
        lambda x: float(x[0]) * np.float64(x[1]) + complex(x[2]).real,
        lambda x: sum(map(math.sin, x)) + sum([1, 2.0, x[0]], 3) + pow(x[0], 2),
        lambda x: max(x) * min(x[0], 1) + max(x, key=math.cos) + sorted(x, key=math.sin)[1],
        lambda x: functools.reduce(lambda a, b: math.exp(a) * b, x) + list(itertools.accumulate(x, math.hypot))[-1],
        lambda x: functools.partial(math.pow, x[0])(x[1]) + functools.cache(lambda a: math.exp(a))(x[2]),
        lambda x: statistics.mean(a * a for a in x) + statistics.stdev(x) + statistics.pvariance(x, mu=x[0]),
        lambda x: type("Bunch", (dict,), {})(a=x)["a"][0],
        lambda x: ad.grad(lambda a: math.sin(a * x[0]))(0.5),
        lambda x: eval("math.exp(x[0])") + eval(" exp(a)", {"exp": math.exp}, {"a": x[1]}),
        lambda x: statistics.fmean(x) + random.Random(0).gauss(x[0], x[1]),
        lambda x: DATA.dot(x) + np.ndarray.dot(DATA, x) + np.ndarray.sum(x) + DATA.clip(x[1], 2.5).sum(),
        lambda x: np.mean([x[0], x[1]]) + np.sum(collections.deque(x)) + np.array([[x[0], 1], x[1:]]).sum(),
        lambda x: np.fromiter((a * a for a in x), float).sum() + np.r_[x, 1, x[0]].sum() + np.c_[x, DATA].prod(),
        lambda x: np.vectorize(lambda a, b: math.exp(a) if a > 1 else a * b)(x, b=DATA[:, None]).sum(),
        lambda x: np.sum(np.vectorize(lambda a: (math.sin(a * x[0]), a))(DATA)),
        lambda x: np.apply_along_axis(lambda row: math.hypot(*row), 0, np.stack([x, DATA])).sum(),
        lambda x: np.piecewise(DATA, [DATA < 2], [lambda a: a * float(x[0]), x[1]]).sum(),
        lambda x: np.fromfunction(lambda i, j: i * math.exp(x[0]) + j, (2, 2)).sum(),
        lambda x: sum(a * b for a, b in np.broadcast(x, 2)) + sum(i * a for (i,), a in np.ndenumerate(x)),
        lambda x: np.multiply.outer(DATA, [x[0], x[1]]).sum(),
    ],
)
def test_expressions(agrees, f):
    agrees(f)


def test_math_raises_the_errors_that_programs_catch():
    def f(x):
        try:
            return math.sqrt(x)
        except ValueError:
            return 3 * x

    assert ad.grad(f)(-1.0) == 3.0


def test_messages_may_show_differentiated_values(caplog):
    def f(x):
        logging.getLogger("fit").warning("at %.1f", x)
        assert "%.2f, %g" % (x, x) == "1.50, 1.5"  # noqa: UP031
        return x * x

    assert ad.grad(f)(1.5) == 3.0
    assert [(record.getMessage(), record.funcName) for record in caplog.records] == [("at 1.5", "f")]


def test_builtin_extremes_share_ties_and_keep_pythons_rule_for_nan():
    assert ad.grad(lambda x: max(x, 0.0))(0.0) == 0.5
    assert ad.value_and_grad(lambda x: min(x, x * math.nan))(2.0) == (2.0, 1.0)
    assert ad.vmap(lambda x: max(1.0, x))(np.array([0.0, 2.0, np.nan])).tolist() == [1, 2, 1]


def shuffled(rng, x):
    y = x * 1
    rng.shuffle(y)
    return y


@pytest.mark.parametrize(
    "draw",
    [
        lambda rng, x: rng.normal(x[0], x[1]),
        lambda rng, x: rng.normal(x, scale=[x[1], 1, 2], size=(2, 3)),
        lambda rng, x: rng.uniform(x[0], x + 1),
        lambda rng, x: rng.lognormal(x[0], x[2], 3),
        lambda rng, x: rng.exponential(x) + rng.rayleigh(x) + rng.gamma(2.5, x),
        lambda rng, x: rng.laplace(x, x[1]) + rng.logistic(x) + rng.gumbel(scale=x),
        lambda rng, x: rng.multivariate_normal(x, np.eye(3) + 0.5, 2),
        lambda rng, x: rng.choice(x, 3) + rng.permutation(x) * shuffled(rng, x),
    ],
)
@pytest.mark.parametrize("generator", [np.random.default_rng, np.random.RandomState])
def test_draws_are_the_plain_ones_and_differentiable(agrees, generator, draw):
    def f(x):
        rng = generator(3)
        return np.sum(draw(rng, x) ** 2 * DATA) + rng.random()

    agrees(f)


def test_a_draw_with_no_smooth_form_is_refused():
    with pytest.raises(ad.Error, match="wald"):
        ad.grad(lambda a: np.random.default_rng(0).wald(a, 2.0))(1.5)


@pytest.mark.parametrize("finish", [lambda f: f, ad.jit], ids=["tape", "jit"])
def test_items_that_tie_in_max_share_equally(finish):
    gradient = finish(ad.grad(lambda x: max(x) + 2 * min(1, x[0], x[1], np.nan)))
    np.testing.assert_allclose(gradient(np.array([1.0, 1.0, 1.0, 0.0])), [1, 1, 1 / 3, 0])
