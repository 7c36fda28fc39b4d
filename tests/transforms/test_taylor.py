"""`jet` and `laplacian`, against mpmath and against nested first-order transforms."""

import math

import mpmath
import numpy as np
import pytest
import scipy.optimize
import scipy.special
from numpy.testing import assert_allclose

import autodiff as ad
import gradients
from autodiff.graph.stage import spec_of, stage_function
from autodiff.transforms.taylor import calls, jets, laplacians
from gradients.sampling import sample_case

rng = np.random.default_rng(0)
ENTRIES = {name: entry for name, entry in gradients.table().items() if entry.sample and entry.kind == "primitive"}
SCALARS = {
    "products": lambda m, t: m.tanh(t) * m.sqrt(2 + m.cos(t)),
    "quotients": lambda m, t: m.sin(t) / (1 + t * t) / m.exp(t),
    "powers": lambda m, t: (1 + t) ** 2.5 * m.log(2 + t) + (2 + t) ** m.sin(t),
    "tangents": lambda m, t: m.tan(t) + m.atan(3 * t) + m.asinh(t),
}


def along_line(order):
    return ((1.0, *[0.0] * (order - 1)),)


def nested_derivatives(f, x, series):
    def on_curve(t):
        return f(x + sum(term * t ** (k + 1) / math.factorial(k + 1) for k, term in enumerate(series)))

    found, g = [], on_curve
    for _ in series:
        g = lambda t, g=g: ad.jvp(g, (t,), (1.0,))[1]  # noqa: E731
        found.append(g(0.0))
    return found


@pytest.fixture
def never_nested(monkeypatch):
    monkeypatch.setattr(jets, "_nested", None)
    monkeypatch.setattr(laplacians, "_trace_of_hessian", None)


@pytest.mark.parametrize("name", SCALARS)
def test_twelve_derivatives_agree_with_mpmath(name, never_nested):
    f = SCALARS[name]
    value, found = ad.jet(lambda t: f(np, t), (0.3,), along_line(12))
    with mpmath.workdps(40):
        expected = [float(x) for x in mpmath.diffs(lambda t: f(mpmath, t), 0.3, 12)]
    assert_allclose([value, *found], expected, rtol=1e-9)


@pytest.mark.parametrize("name", SCALARS)
def test_the_work_is_polynomial_in_the_order(name):
    def nodes(order):
        def build(t):
            return [y.value for y in ad.jet(lambda t: SCALARS[name](np, t), (t,), along_line(order))[1]]

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(calls, "any_nan", lambda values: False)
            return len(stage_function(build, [spec_of(np.float64(0))])[0].nodes)

    assert nodes(16) < 9 * nodes(8)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ENTRIES)
def test_every_primitive_to_the_third_order(name):
    function, point = sample_case(ENTRIES[name], 1)
    x, edges = np.concatenate([np.ravel(part) for part in point]), np.cumsum([0, *map(np.size, point)])

    def f(flat):
        return function(*[flat[start : start + part.size].reshape(part.shape) for start, part in zip(edges, point)])

    series = list(np.random.default_rng(0).normal(size=(3, x.size)))
    for found, expected in zip(ad.jet(f, (x,), (series,))[1], nested_derivatives(f, x, series), strict=True):
        assert_allclose(found, expected, rtol=0, atol=1e-8 * np.abs(expected).max(initial=1))


W = rng.normal(size=(3, 9, 9)) / 3
FIRST, SECOND = np.triu_indices(3, 1)


def stepped(x):
    y = x.copy()
    for _ in range(20):
        y[1:] = y[1:] + 0.05 * np.sin(y[:-1]) * x[0]
    return y


def branching(x):
    def step(y, row):
        y = ad.cond(y[0] > 0, lambda: np.tanh(y * row), lambda: y * y + x)
        return y, y[1] * row[0]

    y, rows = ad.scan(step, x, W[0])
    return ad.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, np.cos(s[1]) * rows), (0, y))[1]


PROGRAMS = {
    "network": lambda x: np.tanh(np.tanh(x @ W[0]) @ W[1] + 1) @ W[2],
    "all pairs": lambda x: np.sum(np.sqrt(1 + np.sum((x.reshape(3, 1, 3) - x.reshape(3, 3)) ** 2, -1))),
    "listed pairs": lambda x: np.sum(np.linalg.norm(x.reshape(3, 3)[FIRST] - x.reshape(3, 3)[SECOND], axis=1) ** -3.0),
    "densities": lambda x: np.sum(np.log1p(np.sum(np.exp(-((np.tile(x, 3)[:, None] - np.tile(x, 2)) ** 2)), 1))),
    "matrices": lambda x: np.linalg.slogdet(a := x.reshape(3, 3) + 4 * np.eye(3))[1] * np.linalg.solve(a, x[:3]),
    "spectra": lambda x: np.linalg.eigh(x.reshape(3, 3) @ x.reshape(3, 3).T)[0] * np.abs(np.fft.fft(x))[1:4],
    "choices": lambda x: np.where(x > 0, x**3, np.exp(x)).max() * np.sort(x) * np.prod(x) / np.cumsum(x * x),
    "special": lambda x: scipy.special.logsumexp(x * scipy.special.erf(x)) + scipy.special.gammaln(2 + x * x),
    "writes": stepped,
    "control": branching,
}


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("name", PROGRAMS)
def test_programs(name, compiled, never_nested):
    f, (x, *series) = PROGRAMS[name], np.random.default_rng(1).normal(size=(4, 9))
    both = lambda x: (ad.jet(f, (x,), (series,))[1], ad.laplacian(f)(x))  # noqa: E731
    fast = ad.jit(both) if compiled else both
    derivatives, laplacian = fast(x)
    assert not compiled or fast.explain(x).compiled
    assert_allclose(derivatives, nested_derivatives(f, x, series), rtol=1e-8, atol=1e-10)
    assert_allclose(laplacian, np.trace(ad.hessian(f)(x), axis1=-2, axis2=-1), rtol=1e-8, atol=1e-10)


def test_the_signature_is_jaxs():
    value, (first, second) = ad.jet(np.sin, (0.125,), ((0.75, 3.0),))
    assert_allclose(
        [value, first, second], [np.sin(0.125), 0.75 * np.cos(0.125), 3 * np.cos(0.125) - 0.75**2 * np.sin(0.125)]
    )
    values, terms = ad.jet(
        lambda x, y: {"p": x * y, "e": np.exp(x)}, (0.0, 2.0), ((1, 0, 0), (1, 0, 0)), factorial_scaled=False
    )
    assert values == {"p": 0, "e": 1}
    assert_allclose([terms["p"], terms["e"]], [[2, 1, 0], [1, 1 / 2, 1 / 6]])
    assert ad.jet(np.exp, (np.float32(0),), along_line(2))[1][1].dtype == np.float32


@pytest.mark.parametrize("series", [((1.0,), (1.0, 0.0)), ((1.0,),), (1.0, 1.0)])
def test_series_that_do_not_fit_are_refused(series):
    with pytest.raises(ad.Error, match="series"):
        ad.jet(np.add, (1.0, 2.0), series)


def test_they_compose_with_the_other_transforms(never_nested):
    points = rng.normal(size=(5, 9))

    def loss(laplacian, w):
        return np.sum(ad.vmap(laplacian(lambda x: np.sum(np.tanh(x @ w) ** 2)))(points) ** 2)

    expected = ad.grad(lambda w: loss(lambda f: lambda x: np.trace(ad.hessian(f)(x)), w))(W[0])
    assert_allclose(ad.grad(lambda w: loss(ad.laplacian, w))(W[0]), expected)
    assert_allclose(ad.jit(ad.grad(lambda w: loss(ad.laplacian, w)))(W[0]), expected)
    assert_allclose(ad.grad(lambda t: ad.jet(np.sin, (t,), along_line(3))[1][2])(0.4), np.sin(0.4))
    assert_allclose(ad.laplacian(lambda x, y: x**2 * y**3, (0, 1))(2.0, 3.0), 54 + 72)


def test_solvers_and_masked_singularities_take_the_nested_route():
    def root(a):
        return scipy.optimize.brentq(lambda x: x * x - a, 0, 9, xtol=1e-14)

    assert_allclose(ad.jet(root, (4.0,), along_line(2))[1], [1 / 4, -1 / 32])
    assert_allclose(ad.laplacian(root)(4.0), -1 / 32)
    masked = lambda x: np.sum(np.sqrt(x * np.array([0.0, 1.0])))  # noqa: E731
    assert_allclose(ad.laplacian(masked)(np.array([1.0, 4.0])), -1 / 32)
    second = lambda x: ad.jet(masked, (x,), ((np.ones(2), np.zeros(2)),))[1][1]  # noqa: E731
    for f in (second, ad.jit(second), ad.jit(ad.laplacian(masked))):
        assert_allclose(f(np.array([1.0, 4.0])), -1 / 32)


def test_a_derivative_that_does_not_exist_is_an_error():
    with pytest.raises(ad.NaNGradientError):
        ad.jet(np.abs, (0.0,), along_line(2))
    with pytest.raises(ad.NaNGradientError):
        ad.laplacian(np.linalg.norm)(np.zeros(8))


@pytest.mark.parametrize("compiled", [False, True])
def test_a_tower_of_gradients_is_a_jet(compiled):
    f = lambda t: SCALARS["products"](np, t)  # noqa: E731
    for _ in range(12):
        f = ad.grad(f)
    with mpmath.workdps(40):
        expected = float(mpmath.diff(lambda t: SCALARS["products"](mpmath, t), 0.3, 12))
    assert_allclose((ad.jit(f) if compiled else f)(0.3), expected, rtol=1e-9)


def test_loops_whose_length_follows_from_the_data():
    def f(x):
        y, history = x * 1, np.zeros(12)
        while np.sum(y * y) > 0.3:
            y = 0.8 * np.sin(y) + 0.01 * x
        for t in range(1, 12):
            history[t] = np.tanh(np.sum(history[:t] * x[0]) + y[t % 9])
            if history[t] > 0.9:
                break
        return np.sum(history) * y[1]

    x, *series = np.random.default_rng(2).normal(size=(3, 9))
    fast = ad.jit(lambda x: (ad.jet(f, (x,), (series,))[1], ad.laplacian(f)(x)))
    for point in (x, 1.5 * x[::-1]):
        derivatives, laplacian = fast(point)
        assert_allclose(derivatives, nested_derivatives(f, point, series), rtol=1e-8)
        assert_allclose(laplacian, np.trace(ad.hessian(f)(point)), rtol=1e-8)
    assert fast.explain(x).compiled
