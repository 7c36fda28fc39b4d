import numpy as np
import pytest

import autodiff as ad


def slope_along(f, x, direction, step=3e-4):
    def at(t):
        return np.asarray(f(x + t * direction))

    return (8 * (at(step) - at(-step)) - at(2 * step) + at(-2 * step)) / (12 * step)


@pytest.fixture
def check():
    """Hold `f` at `x` against the plain function and its finite differences. `order=2` does its gradient too."""

    def check(f, x, order=1, tolerance=1e-6, compiled=False):
        rng = np.random.default_rng(0)
        x, plain = np.asarray(x, float), np.asarray(f(np.array(x, float)))
        direction, weights = rng.uniform(0.3, 1, x.shape) * rng.choice([-1, 1], x.shape), rng.normal(size=plain.shape)
        slope = slope_along(f, x, direction)
        assert np.any(slope != 0)

        value, pullback = ad.vjp(f, x)
        (gradient,) = pullback(weights[()])
        np.testing.assert_allclose(value, plain, rtol=1e-8, atol=1e-10)
        assert np.vdot(gradient, direction) == pytest.approx(
            np.vdot(weights, slope), abs=tolerance * np.sum(np.abs(weights * slope))
        )
        gradient_of = ad.grad(lambda x: np.sum(weights * f(x)))
        if order == 2:
            curvature = slope_along(gradient_of, x, direction)
            error = tolerance * (np.max(np.abs(curvature)) + np.max(np.abs(gradient)))
            np.testing.assert_allclose(ad.jvp(gradient_of, [x], [direction])[1], curvature, atol=error)
        if compiled:
            fast = ad.jit(gradient_of)
            for point in (x, x + 1e-2 * direction):
                np.testing.assert_allclose(fast(point), gradient_of(point), rtol=1e-8, atol=1e-10)
            assert fast.explain(x).compiled

    return check
