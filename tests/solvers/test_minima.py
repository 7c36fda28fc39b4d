import numpy as np
import pytest
from scipy import integrate, optimize

import autodiff as ad

T = np.linspace(0, 2, 9)
Y = 2 * np.exp(-0.8 * T) + 0.05 * np.cos(7 * T)
TIGHT = {"xtol": 1e-14, "ftol": 1e-14, "gtol": 1e-14}


def bowl(x, p):
    return np.sum(np.exp(x) - p * x)


@pytest.mark.parametrize("method", ["BFGS", "L-BFGS-B", "Nelder-Mead"])
def test_minimum_and_its_value(method, check):
    def f(p):
        result = optimize.minimize(bowl, np.zeros(2), args=(p,), method=method)
        return np.append(result.x, result.fun)

    check(f, lambda p: np.append(np.log(p), bowl(np.log(p), p)), [2.0, 0.7], 3e-4, compiled=method == "BFGS" or None)


@pytest.mark.filterwarnings("ignore:delta_grad")
@pytest.mark.parametrize("method", ["L-BFGS-B", "SLSQP", "trust-constr"])
def test_active_bounds_that_move(method, check):
    def f(p):
        bounds = [(None, p[1] / 2), (-5, 5)]
        return optimize.minimize(bowl, np.zeros(2), args=(p,), bounds=bounds, method=method, tol=1e-9).x

    compiled = method == "L-BFGS-B" or None
    check(f, lambda p: np.array([p[1] / 2, np.log(p[1])]), [2.0, 0.7], 1e-3, compiled, second=bool(compiled))


@pytest.mark.parametrize("form", ["dict", "object"])
def test_a_linear_objective_on_a_disc(form, check):
    def f(p):
        disc = {"type": "ineq", "fun": lambda x, r: r * r - x @ x, "args": (p[0],)}
        idle = optimize.LinearConstraint([[1, 1]], -np.inf, 50)
        given = disc if form == "dict" else [optimize.NonlinearConstraint(lambda x: x @ x, 0, p[0] ** 2), idle]
        return optimize.minimize(lambda x: -x[0] - p[1] * x[1], [1, 1], method="SLSQP", constraints=given, tol=1e-12).x

    check(f, lambda p: p[0] * np.array([1, p[1]]) / np.hypot(1, p[1]), [2.0, 0.7], 1e-5, form == "dict" or None)


def test_an_equality(check):
    def f(p):
        budget = {"type": "eq", "fun": lambda x: np.sum(x) - p[0]}
        return optimize.minimize(lambda x: x[0] ** 2 + p[1] * x[1] ** 2, [0, 0], constraints=budget, tol=1e-12).x

    check(f, lambda p: p[0] * np.array([p[1], 1]) / (1 + p[1]), [2.0, 0.7], 1e-5, compiled=None)


@pytest.mark.parametrize(("upper", "exact"), [(5, lambda p: np.log(p[0])), (0.5, lambda p: 0.5 * p[1])])
def test_a_bounded_scalar(upper, exact, check):
    check(lambda p: optimize.minimize_scalar(bowl, bounds=(-1, upper * p[1]), args=(p[0],)).x, exact, [2.0, 0.7], 1e-4)


@pytest.mark.parametrize("loss", ["linear", "soft_l1", "huber", "cauchy", "arctan"])
def test_least_squares_counts_the_curvature_of_its_residuals(loss, check):
    def f(p):
        def residuals(x, *, y):
            return x[0] * np.exp(-x[1] * T) - y

        options = {"loss": loss, "f_scale": 0.05 * p[1], "kwargs": {"y": Y + p[0] * T / 10}, **TIGHT}
        result = optimize.least_squares(residuals, [2, 0.7], "3-point", **options)
        return np.append(result.x, [result.cost, result.fun[0]])

    check(f, f, [0.5, 0.9], 1e-4, compiled=None, second=False)


@pytest.mark.parametrize("sigma", [lambda s: s + T, lambda s: np.eye(9) * s + 0.1], ids=["errors", "covariance"])
def test_curve_fit_and_its_covariance(sigma, check):
    def f(p):
        def jac(t, a, k):
            return np.stack([np.exp(-k * t), -a * t * np.exp(-k * t)], axis=1)

        options = {"sigma": sigma(p[1]), "jac": jac, **TIGHT}
        best, covariance = optimize.curve_fit(lambda t, a, k: a * np.exp(-k * t), T * p[0], Y + p[1], **options)
        return np.append(best, 100 * covariance)

    check(f, f, [1.1, 0.7], 1e-4, second=False)


def test_nnls(check):
    a = np.random.default_rng(0).normal(size=(5, 3))

    def f(p):
        return np.append(*optimize.nnls(a + p[0], a @ [1, -1, 2] + p[1] * np.arange(5)))

    assert np.count_nonzero(f([0.1, 0.2])) == 3
    check(f, f, [0.1, 0.2])


def test_the_result_keeps_its_fields():
    def f(p):
        result = optimize.minimize(bowl, np.zeros(2), args=(p,))
        return result.fun, (type(result), sorted(result), result.nfev, result.message, result.hess_inv)

    p = np.array([2.0, 0.7])
    np.testing.assert_equal(ad.grad(f, has_aux=True)(p)[1], f(p)[1])


FAILURES = {
    "kink": (lambda p: optimize.minimize(lambda x: (x[0] - p) ** 2, [0.0], bounds=[(-1, 1)]).x[0], "kink"),
    "flat": (lambda p: optimize.minimize(lambda x: (x[0] - p) ** 4, [0.0]).x[0], "singular"),
    "valley": (lambda p: optimize.least_squares(lambda x: x[0] * x[1] * T - p * Y, [1, 2]).x[0], "singular|converge"),
    "stopped": (lambda p: optimize.minimize(bowl, [3.0], args=(p,), options={"maxiter": 1}).x[0], "converge"),
    "operator": (
        lambda p: optimize.minimize(bowl, [3.0], args=(p,), method="L-BFGS-B").hess_inv.todense()[0, 0],
        "by-product",
    ),
    "sparse jac": (
        lambda p: optimize.least_squares(lambda x: p * x - 1, [3.0, 2.0], jac_sparsity=np.eye(2)).jac.toarray()[0, 0],
        "by-product",
    ),
    "hess_inv": (lambda p: optimize.minimize(bowl, [3.0], args=(p,)).hess_inv[0, 0], "by-product"),
}


@pytest.mark.parametrize("name", FAILURES)
def test_what_has_no_derivative_is_refused(name):
    f, message = FAILURES[name]
    with pytest.raises(ad.Error, match=message):
        ad.grad(f)(1.0)


def test_nnls_at_a_kink_or_with_no_unique_solution_is_refused():
    for a, b in ([np.eye(2), [1.0, 0.0]], [np.ones((2, 2)), [1.0, 2.0]]):
        with pytest.raises(ad.Error, match="no derivative"):
            ad.grad(lambda b, a=a: optimize.nnls(a, b)[0][0])(np.array(b))


def test_an_objective_that_branches_and_solves_an_ode_is_compiled(check):
    def f(p):
        def misfit(rate):
            end = integrate.solve_ivp(lambda t, y: -rate * y, (0, p[0]), [1.0], rtol=1e-9, atol=1e-11).y[0, -1]
            return (end - p[1]) ** 2 if rate > 0 else 1 - rate

        return optimize.minimize_scalar(misfit, (0.05, 0.3)).x

    check(f, lambda p: -np.log(p[1]) / p[0], [2.0, 0.7], 1e-5, second=False)
