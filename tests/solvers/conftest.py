import warnings

import numpy as np
import pytest

import autodiff as ad


def differences(f, x, step):
    def along(v):
        return (8 * (f(x + v) - f(x - v)) - f(x + 2 * v) + f(x - 2 * v)) / (12 * step)

    return np.stack([along(step * v) for v in np.eye(len(x))], axis=-1)


def check_against(f, exact, x, rtol=1e-6, compiled=True, second=True, ulps=0):
    """`f` has SciPy's own value and the derivatives of `exact`, a formula, in each mode and under jit."""
    x, rng = np.array(x, float), np.random.default_rng(0)
    value, wanted = f(x), differences(exact, x, 1e-3)

    def close(got, wanted, rtol=rtol):
        np.testing.assert_allclose(got, wanted, rtol=0, atol=rtol * (np.max(np.abs(wanted)) + 1e-3))

    weights, v = rng.normal(size=np.shape(value)), rng.normal(size=len(x))
    got, pushed = ad.jvp(f, (x,), (v,))
    np.testing.assert_allclose(got, value, rtol=0, atol=ulps * np.spacing(np.max(np.abs(value))))
    close(pushed, wanted @ v)

    def loss(p, f=f):
        return np.sum(weights * f(p))

    close(ad.grad(loss)(x), np.tensordot(weights, wanted, weights.ndim))
    if second:
        hessian = differences(lambda p: differences(lambda q: loss(q, exact), p, 2e-3), x, 2e-3)
        close(ad.hessian(loss)(x), hessian, 30 * rtol)
    fast = ad.jit(ad.grad(loss))
    with warnings.catch_warnings():
        warnings.simplefilter("error" if compiled else "ignore", UserWarning)
        for point in (x, 1.01 * x) if compiled is not None else ():
            close(fast(point), differences(lambda p: loss(p, exact), point, 1e-3))
    assert not compiled or fast.explain(x).compiled


@pytest.fixture
def check():
    return check_against
