"""Where one run of a function cannot stand for many, `vmap` and `scan` run it pass by pass, and a graph refuses it."""

import functools
import itertools
import math
import random
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.sparse
import scipy.stats
from numpy.testing import assert_allclose
from scipy.spatial.transform import Rotation

import autodiff as ad

pytestmark = pytest.mark.filterwarnings("ignore::autodiff.transforms.jit.NotCompiledWarning")
X = np.array([0.3, -0.7, 1.1, 0.5, 2.0])
SOURCES = []
TICKS = 0


@SOURCES.append
def a_shared_generator():
    return np.random.default_rng(0).normal


@SOURCES.append
def the_global_generator():
    np.random.seed(0)
    return lambda: np.random.rand() + scipy.stats.norm.rvs()


@SOURCES.append
def pythons_generator():
    random.seed(0)
    return lambda: random.gauss(0, 1) + random.randrange(9)


@SOURCES.append
def an_iterator():
    numbers = itertools.count()
    return lambda: next(numbers)


@SOURCES.append
def an_attribute():
    clock = SimpleNamespace(ticks=0)

    def tick():
        try:
            clock.ticks += 1
        except:  # noqa: E722
            return -1
        return clock.ticks

    return tick


@SOURCES.append
def a_global():
    globals()["TICKS"] = 0

    def tick():
        global TICKS
        TICKS += 1
        return TICKS

    return tick


@SOURCES.append
def a_list():
    seen = []
    return lambda: seen.append(0) or len(seen)


@SOURCES.append
def an_item():
    state = {"ticks": 0}

    def tick():
        state["ticks"] += 1
        return state["ticks"]

    return tick


@SOURCES.append
def an_entry():
    ticks = np.zeros(1)

    def tick():
        ticks[0] += 1
        return float(ticks[0])

    return tick


@SOURCES.append
def a_compiled_function():
    rng = np.random.default_rng(0)
    return ad.jit(lambda: rng.normal())


def by_vmap(source, x):
    return ad.vmap(lambda v: v * v * source())(x)


def by_scan(source, x):
    return ad.scan(lambda total, v: (total + v, v * v * source()), 0.0, x)[1]


def by_while_loop(source, x):
    def step(state):
        at, out = state
        out[at] = x[at] ** 2 * source()
        return at + 1, out

    return ad.while_loop(lambda state: state[0] < len(x), step, (0, 0 * x))[1]


def by_cond(source, x):
    return ad.vmap(lambda v: ad.cond(v > -9, lambda: v * v * source(), lambda: v * source()))(x)


@pytest.mark.parametrize("build", SOURCES, ids=lambda build: build.__name__)
@pytest.mark.parametrize("form", [by_vmap, by_scan, by_while_loop, by_cond])
def test_each_pass_gets_its_own(build, form):
    source = build()
    weights = np.array([source() for _ in range(2 * len(X) + 1)])
    for transform, power in ((lambda f: f, X * X), (ad.jacobian, np.diag(2 * X)), (ad.jit, X * X)):
        source = build()
        f = transform(functools.partial(form, source))
        assert_allclose([f(X), f(X)], [power * weights[:5], power * weights[5:10]])
        assert source() == weights[-1]


def test_a_fresh_generator_is_shared_only_if_it_has_a_seed():
    assert len(set(ad.vmap(lambda v: v + np.random.default_rng().random())(0 * X))) == len(X)

    def seeded(v):
        parts = [SimpleNamespace()]
        parts[0].noise = np.random.default_rng(1).random() + random.Random(2).random()
        assert isinstance(v, ad.Tensor)  # The whole batch at once.
        return v + parts.pop().noise

    assert len(set(ad.vmap(seeded)(0 * X))) == 1


def test_a_cache_costs_one_example():
    cache = {}

    def f(v):
        if "gain" not in cache:
            cache["gain"] = np.arange(3.0)
        return v * cache["gain"].sum() + isinstance(v, ad.Tensor)

    assert_allclose(ad.vmap(f)(X), 3 * X + [0, 1, 1, 1, 1])


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("wrap", [lambda f: f, ad.jit])
def test_an_error_in_one_example_is_that_examples_own(wrap):
    def root(v):
        try:
            return np.linalg.cholesky(v * np.eye(2))[0, 0]
        except Exception:
            return -1.0

    def entry(v):
        try:
            return X[(3 * v).astype(int)]
        except IndexError:
            return 9.0

    def logarithm(v):
        try:
            return math.log(v)
        except ValueError:
            return -9.0

    for f in (root, entry, logarithm):
        mapped = wrap(ad.vmap(f))
        for x in (abs(X) / 2, X):
            assert_allclose(mapped(x), [f(v) for v in x])


def test_pythons_flags_are_counted():
    def f(v):
        return ((math.exp(v) > 1) + (math.exp(v) > 2)) * v

    assert_allclose(ad.vmap(f)(X), [f(v) for v in X])


def test_a_graph_refuses_a_draw():
    rng = np.random.default_rng(0)
    for shape in ([3], [None]):
        graph = ad.Graph()
        x = graph.placeholder(np.float64, shape)
        for build in (
            lambda: graph.call(lambda: x * rng.random()),  # noqa: B023
            lambda: by_scan(rng.random, x),  # noqa: B023
            lambda: by_vmap(rng.random, x),  # noqa: B023
        ):
            with pytest.raises(ad.UnsupportedError, match="draws random numbers"):
                build()
    assert rng.random() == np.random.default_rng(0).random()


def test_a_draw_inside_scipy_is_made_for_every_example():
    def weights(rng):
        return lambda v: v * scipy.sparse.random(1, 1, 1.0, random_state=rng).sum()

    one_by_one = weights(np.random.default_rng(0))
    assert_allclose(ad.vmap(weights(np.random.default_rng(0)))(X), [one_by_one(v) for v in X])
    assert len(set(ad.vmap(lambda v: v * Rotation.random().as_quat()[0])(np.ones(3)))) == 3
