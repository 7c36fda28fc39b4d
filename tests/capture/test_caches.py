"""A hand-made cache whose hit would drop the gradient is refused. Tests that only look like one are not."""

import math

import numpy as np
import pytest

import autodiff as ad

pytestmark = pytest.mark.filterwarnings("ignore::autodiff.transforms.jit.NotCompiledWarning")
X = np.array([0.3, 1.2])
TESTS = [
    "np.array_equal(x, LAST)",
    "np.allclose(x, LAST)",
    "np.isclose(LAST, x).all()",
    "math.isclose(x[0], LAST[0])",
    "np.abs(x - LAST).max() < 1e-12",
    "np.linalg.norm(LAST - x) <= 1e-9",
]


def cached(test, place):
    source = f"""
def make():
    last, value = np.zeros(2), None
    def f(x):
        nonlocal last, value
        if not ({test}):
            LAST, value = x.copy(), np.sum(np.sin(x))
        return value + x[0]
    return f
"""
    space = {"np": np, "math": math, "memo": {"x": np.zeros(2)}, "model": type("Model", (), {"x": np.zeros(2)})()}
    exec(source.replace("LAST", place), space)
    return space["make"]()


@pytest.mark.parametrize("place", ["last", "model.x", "memo['x']"])
@pytest.mark.parametrize("test", TESTS)
def test_a_miss_is_right_and_a_hit_is_refused(test, place):
    f = cached(test, place)
    np.testing.assert_allclose(ad.grad(f)(X), np.cos(X) + [1, 0])
    for gradient in (ad.grad(f), ad.jit(ad.grad(f))):
        f(X)
        with pytest.raises(ad.Error, match="equality"):
            gradient(X)


def test_a_near_hit_is_refused():
    f = cached("np.allclose(x, LAST)", "model.x")
    f(X)
    with pytest.raises(ad.Error, match="equality"):
        ad.grad(f)(X * (1 + 1e-7))


def test_a_hit_that_a_helper_finds_is_refused():
    entries = []

    def f(x):
        for key, value in entries:
            if np.allclose(np.exp(x), key):
                return value
        entries.append((np.exp(x), np.sum(np.exp(x))))
        return entries[-1][1]

    f(X)
    with pytest.raises(ad.Error, match="equality"):
        ad.grad(f)(X)


def test_assertions_of_closeness_still_compile():
    def f(x):
        weights = np.exp(x) / np.sum(np.exp(x))
        assert np.isclose(weights.sum(), 1.0) and np.allclose(np.diag(x) / x, np.eye(2))
        assert not np.allclose(x, X)
        return weights[0]

    assert ad.jit(ad.grad(f)).explain(X + 1).compiled


def test_a_harmless_hit_is_confirmed():
    def f(x):
        assert np.allclose(x, X, rtol=0.1)
        return np.sum(np.sin(x))

    np.testing.assert_allclose(ad.grad(f)(X), np.cos(X))
