"""Our derivatives as the `jac`, `hess` and `hessp` of SciPy's solvers, with no adapter."""

import numpy as np
import pytest
from scipy import integrate, optimize

import autodiff as ad

pytestmark = [
    pytest.mark.parametrize("finish", [lambda f: f, ad.jit], ids=["eager", "jit"]),
    pytest.mark.filterwarnings("error::UserWarning"),
]
T = np.linspace(0, 2, 9)


def valley(x, steepness):
    return steepness * (x[1] - x[0] ** 2) ** 2 + (1 - x[0]) ** 2


@pytest.mark.parametrize(
    ("method", "extra"),
    [("BFGS", ""), ("L-BFGS-B", ""), ("trust-exact", "hess"), ("Newton-CG", "hessp"), ("trust-krylov", "hessp")],
)
def test_minimize(method, extra, finish):
    second = {extra: finish({"hess": ad.hessian, "hessp": ad.hvp}[extra](valley))} if extra else {}
    result = optimize.minimize(valley, [0, 0], (5.0,), method, finish(ad.grad(valley)), tol=1e-9, **second)
    np.testing.assert_allclose(result.x, 1, atol=1e-4)


def test_value_and_gradient_together(finish):
    result = optimize.minimize(finish(ad.value_and_grad(valley)), [0, 0], (5.0,), jac=True)
    np.testing.assert_allclose(result.x, 1, atol=1e-4)


def test_constraints(finish):
    def total(x):
        return x[0] + x[1]

    def room(x):
        return np.array([2 - x @ x, 5 - x[0]])

    jac, slope = finish(ad.jacobian(room)), finish(ad.grad(total))
    given = {"type": "ineq", "fun": room, "jac": jac}
    np.testing.assert_allclose(optimize.minimize(total, [0, 0], jac=slope, constraints=given).x, -1, atol=1e-4)
    given = optimize.NonlinearConstraint(room, 0, np.inf, jac, finish(ad.hessian(lambda x, v: v @ room(x))))
    result = optimize.minimize(total, [0, 0], (), "trust-constr", slope, finish(ad.hessian(total)), constraints=given)
    np.testing.assert_allclose(result.x, -1, atol=1e-3)


def decay(t, height, rate):
    return height * np.exp(-rate * t)


@pytest.mark.parametrize("method", ["lm", "trf"])
def test_least_squares(method, finish):
    def residuals(p, t, *, y):
        return decay(t, *p) - y

    options = {"method": method, "args": (T,), "kwargs": {"y": decay(T, 2, 0.8)}}
    np.testing.assert_allclose(
        optimize.least_squares(residuals, [1, 1], finish(ad.jacobian(residuals)), **options).x, [2, 0.8], 1e-6
    )


@pytest.mark.parametrize("options", [{}, {"bounds": (0, 9), "sigma": 1 + T}])
def test_curve_fit(options, finish):
    best, _ = optimize.curve_fit(decay, T, decay(T, 2, 0.8), jac=finish(ad.jacobian(decay, slice(1, None))), **options)
    np.testing.assert_allclose(best, [2, 0.8], 1e-6)


def test_root(finish):
    def system(z, radius):
        return [z @ z - radius**2, z[1] - z[0]]

    jac = finish(ad.jacobian(system))
    np.testing.assert_allclose(optimize.root(system, [1, 2], (2.0,), jac=jac).x, 2**0.5)
    np.testing.assert_allclose(optimize.fsolve(system, [1, 2], (2.0,), jac), 2**0.5)


def test_newton(finish):
    def f(x):
        return x**3 - 8

    assert optimize.newton(f, 1, finish(ad.grad(f)), fprime2=finish(ad.grad(ad.grad(f)))) == pytest.approx(2)


@pytest.mark.parametrize("method", ["Radau", "BDF", "LSODA"])
def test_solve_ivp(method, finish):
    def stiff(t, y, k):
        return [-k * (y[0] - y[1]), -y[1]]

    jac = finish(ad.jacobian(stiff, argnums=1))
    result = integrate.solve_ivp(stiff, (0, 1), [0, 1], method, args=(1e5,), jac=jac, rtol=1e-6)
    assert result.njev > 0
    np.testing.assert_allclose(result.y[:, -1], np.exp(-1), rtol=1e-4)
