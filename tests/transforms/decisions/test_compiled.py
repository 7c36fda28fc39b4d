"""Under `jit` only a confined path goes to the tape. Harmless ties and tests of convergence stay compiled."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import autodiff as ad

X, SAMPLES = np.array([0.3, 1.2, 0.7]), np.random.default_rng(0).normal(size=(40, 3))


def newton(x):
    r = 1.0
    while abs(r**3 - x.sum()) > 1e-12:
        r -= (r**3 - x.sum()) / (3 * r * r)
    return r


def relaxation(x, tolerance=1e-10):
    u = np.zeros(3)
    for _ in range(1000):
        new = 0.9 * u + x
        if np.max(np.abs(new - u)) < tolerance * np.max(np.abs(x)):
            break
        u = new
    return u @ u


def safeguarded(x):
    low, high, r = 0.0, 5.0, 4.0
    for _ in range(60):
        residual = r**3 - x.sum()
        if abs(residual) < 1e-13:
            break
        low, high = (low, r) if residual > 0 else (r, high)
        step = r - residual / (3 * r * r)
        r = step if low < step < high else (low + high) / 2
    return r


def explicit_loop(x):
    return ad.while_loop(lambda r: abs(r**3 - x.sum()) > 1e-12, lambda r: r - (r**3 - x.sum()) / (3 * r * r), 1.0)


def checked_weights(x):
    weights = np.exp(x) / np.exp(x).sum()
    if not np.allclose(weights.sum(), 1):
        raise ValueError
    return weights[0]


def layers(x):
    thickness = np.array([np.inf, x[0], x[1], np.inf])
    assert thickness[0] == thickness[-1] == np.inf
    return thickness[1] * thickness[2]


def coefficients(x):
    k = np.array([0.0, x[0], 0.0])
    return np.sum(k**2) if np.any(k) else 0.0


def friction(x):
    position, speed = x[0], 0.0
    for _ in range(300):
        drag = x[2] * speed if speed > 0 else 2 * x[2] * speed
        position, speed = position + 0.05 * speed, speed - 0.05 * (x[1] * position + drag)
    return position


def signs(x):
    slopes = np.diff(SAMPLES @ x)
    return np.sum(np.where(np.sign(slopes[1:]) != np.sign(slopes[:-1]), 0, slopes[1:]))


HARMLESS = [
    newton,
    relaxation,
    safeguarded,
    explicit_loop,
    checked_weights,
    layers,
    coefficients,
    friction,
    signs,
    lambda x: np.sum((z := SAMPLES @ x) * (z == z.max())),
    lambda x: np.sum(1 / np.where((r := (x[:, None] - x) ** 2) > 0, r, 1)),
    lambda x: np.sum(np.sqrt((x[:, None] - x) ** 2 + 1e-12)),
    lambda x: np.sum(np.sqrt(np.maximum((x[:, None] - x) ** 2, 1e-12))),
]


@pytest.mark.filterwarnings("error::autodiff.NotCompiledWarning")
@pytest.mark.parametrize("f", HARMLESS)
def test_a_harmless_decision_stays_compiled(f):
    fast = ad.jit(ad.grad(f))
    for scale in (1, 1.01, 1.3):
        assert_allclose(fast(X * scale), ad.grad(f)(X * scale), rtol=1e-9, atol=1e-12)
    assert (found := fast.explain(X)).compiled and found.traces <= 2


def test_a_check_of_signs_stays_compiled_at_zero():
    def f(x):
        if np.any(x < 0):
            raise ValueError
        return np.sum(np.sin(x))

    assert ad.jit(ad.grad(f)).explain(np.array([0.0, 1.0])).compiled


@pytest.mark.filterwarnings("ignore::autodiff.NotCompiledWarning")
@pytest.mark.parametrize("order", [(0, 0.5, 0, 0.6), (0.5, 0, 0.6)])
@pytest.mark.parametrize("shape", [(), (3000,)])
def test_only_the_special_point_is_left_to_the_tape(order, shape):
    fast = ad.jit(ad.grad(lambda c: np.sum(np.where(c == 0, 1.0, np.expm1(c) / np.where(c == 0, 1.0, c)))))
    for c in order:
        assert_allclose(fast(np.full(shape, float(c))), (np.exp(c) * (c - 1) + 1) / c**2 if c else 0.5, rtol=1e-6)
    assert fast.explain(np.full(shape, 0.5)).compiled


@pytest.mark.filterwarnings("ignore::autodiff.NotCompiledWarning")
@pytest.mark.parametrize(
    "transform", [ad.hessian, ad.jacobian, lambda f: lambda x: ad.vmap(ad.grad(f))(np.stack([x, x + 1]))]
)
def test_every_transform_is_screened(transform):
    def f(x):
        return np.sum(np.where(np.abs(x) < 1e-10, 0.0, np.expm1(x)))

    fast = ad.jit(transform(f))
    for x in (X, X * [1, 0, 1]):
        assert_allclose(fast(x), transform(lambda x: np.sum(np.expm1(x)))(x), rtol=1e-6)


@pytest.mark.filterwarnings("ignore::autodiff.NotCompiledWarning")
def test_a_call_that_goes_to_the_tape_draws_and_prints_once(capsys):
    rng, twin = np.random.default_rng(0), np.random.default_rng(0)

    def f(x):
        print("called")
        return rng.normal() * np.sum(np.where(x == 0, 0.0, np.sin(x)))

    fast = ad.jit(ad.grad(f))
    for x in (X, X, 0 * X, X):
        assert_allclose(fast(x), twin.normal() * np.cos(x), rtol=1e-6)
    assert capsys.readouterr().out == "called\n" * 4
