"""Forward mode, batches and second derivatives through control flow and solvers, held against differences."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, optimize

import autodiff as ad

X, V = np.array([0.7, 1.2, 0.4]), np.array([0.3, -1.0, 0.6])
BATCH = np.stack([X, X[::-1], 1.5 * X])
TIGHT = {"rtol": 1e-10, "atol": 1e-12}


def scanned(x):
    return np.sum(ad.scan(lambda c, row: (np.sin(c * row) + x[0], c * c), x[1], x)[1])


def branched(x):
    return ad.cond(x[0] > 0.5, lambda u: np.sum(u**3), lambda u: np.prod(np.cos(u)), x)


def looped(x):
    return ad.while_loop(lambda s: s < 5, lambda s: s * (1 + x[0]) + np.sin(x[1] * x[2]), x[2]) ** 2


def python_loop(x):
    s = x[2]
    while s < 5:
        s = s * (1 + x[0]) if s > 1 else s + x[1]
    return s * s


def bracketed(x):
    return optimize.brentq(lambda t: t**3 + x[0] * t - x[1] * x[2], 0, 5, xtol=1e-14)


def system(x):
    return np.sum(optimize.fsolve(lambda z: z**3 + z + z[::-1] / 3 - x * x, np.zeros(3), xtol=1e-12) ** 2)


def integral(x):
    return integrate.quad(lambda t: np.exp(-x[0] * t * t), -x[1], x[2])[0]


def flow(x):
    return integrate.solve_ivp(lambda t, y: -x[0] * y * y[::-1], (0, 0.5), x[1:], "DOP853", **TIGHT).y[0, -1]


def slope(f):
    return (f(X + 1e-4 * V) - f(X - 1e-4 * V)) / 2e-4


@pytest.mark.parametrize("marked", [False, True], ids=["plain", "checkpoint"])
@pytest.mark.parametrize("program", [scanned, branched, looped, python_loop, bracketed, system, integral, flow])
def test_transforms_agree(program, marked):
    f = ad.checkpoint(program) if marked else program
    curvature = slope(ad.grad(program))
    assert_allclose(ad.jvp(f, (X,), (V,))[1], slope(program), rtol=1e-5)
    assert_allclose(ad.hvp(f)(X, V), curvature, rtol=1e-5, atol=1e-7)
    assert_allclose(ad.hessian(f, sparse=True)(X) @ V, curvature, rtol=1e-5, atol=1e-7)
    assert_allclose(ad.vmap(f)(BATCH), list(map(program, BATCH)), rtol=1e-9)
    assert_allclose(ad.vmap(ad.grad(f))(BATCH), list(map(ad.grad(program), BATCH)), rtol=1e-7)


def test_a_side_that_is_not_taken_cannot_fail():
    def read(state):
        return ad.cond(state.at < 3, lambda: state.table["x"][state.at] ** 2, lambda: 0.0)

    def scanning(x):
        steps = ad.scan(lambda c, at: (c + read(SimpleNamespace(at=at, table={"x": x})), None), 0.0, np.arange(5))
        return steps[0]

    def mapping(x):
        return np.sum(ad.vmap(lambda at: read(SimpleNamespace(at=at, table={"x": x})))(np.arange(5)))

    for f in (scanning, mapping):
        assert_allclose(ad.grad(f)(X), 2 * X)
        assert_allclose(ad.jit(ad.grad(f))(X), 2 * X)


@pytest.mark.parametrize("wrap", [lambda f: f, ad.jit], ids=["tape", "jit"])
def test_scipy_takes_derivatives_with_no_adapter(wrap):
    def residuals(x):
        return x**3 + x - X

    def model(t, a, b):
        return a * np.exp(-b * t)

    jac, rosen, t = wrap(ad.jacobian(residuals)), optimize.rosen, np.linspace(0, 1, 9)
    for root in (optimize.root(residuals, V, jac=jac).x, optimize.least_squares(residuals, V, jac).x):
        assert_allclose(residuals(root), 0, atol=1e-7)
    for method, extra in {
        "trust-exact": {"hess": wrap(ad.hessian(rosen))},
        "trust-ncg": {"hessp": wrap(ad.hvp(rosen))},
    }.items():
        assert_allclose(optimize.minimize(rosen, X, jac=wrap(ad.grad(rosen)), method=method, **extra).x, 1, atol=1e-3)
    constraint = {"type": "eq", "fun": lambda x: residuals(x)[:1], "jac": wrap(ad.jacobian(lambda x: residuals(x)[:1]))}
    assert optimize.minimize(wrap(ad.value_and_grad(rosen)), X, jac=True, constraints=constraint).success
    in_parameters = wrap(ad.jacobian(lambda t, p: model(t, *p), 1))
    assert_allclose(
        optimize.curve_fit(model, t, model(t, 2, 3), jac=lambda t, *p: in_parameters(t, np.array(p)))[0], [2, 3]
    )


@pytest.mark.parametrize("sparse", [False, True])
def test_a_compiled_hessian_reads_what_its_function_holds(sparse):
    weights = X.copy()
    fast = ad.jit(ad.hessian(ad.checkpoint(partial(lambda x, w: np.sum(w * x**3), w=weights)), sparse=sparse))
    direct = ad.jit(ad.hessian(partial(lambda x, w: np.sum(w * x**3), w=weights), sparse=sparse))
    for _ in range(3):
        weights += 1
        assert_allclose([fast(V).diagonal(), direct(V).diagonal()], [6 * weights * V] * 2)
