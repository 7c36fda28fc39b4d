"""Each solver of SciPy has the derivative of its exact solution, or is refused."""

import inspect

import numpy as np
import pytest
from scipy import integrate, linalg, optimize, sparse, stats
from scipy.optimize import elementwise
from scipy.sparse import linalg as iterative

import autodiff as ad
import gradients

pytestmark = pytest.mark.filterwarnings("ignore")
POINT = [1.3, 0.7]
# These do a fixed amount of arithmetic, or only call functions that have entries.
FOLLOWED = """approx_fprime check_grad rosen rosen_der rosen_hess rosen_hess_prod show_options linprog_verbose_callback
dblquad tplquad nquad qmc_quad newton_cotes lebedev_rule aslinearoperator expm factorized inv is_sptriangular
matrix_power norm spbandwidth spilu splu use_solver"""


@pytest.mark.parametrize("module", [optimize, elementwise, integrate, iterative], ids=lambda module: module.__name__)
def test_no_function_is_left_to_its_iterations(module):
    functions = {name: f for name in module.__all__ if inspect.isfunction(f := getattr(module, name))}
    assert {name for name, f in functions.items() if not gradients.find(f)} <= set(FOLLOWED.split())


def bowl(x, p):
    return np.sum(np.cosh(x - p) + x * x / 2)


def lowest(p):
    return np.array([optimize.brentq(lambda x, c=c: np.sinh(x - c) + x, -9, 9) for c in p])


def clipped(p):
    return np.array([0.3 * p[0], lowest(p)[1]])


def box(p):
    return [(-1, 0.3 * p[0]), (-1, 2)]


def pair(x, p):
    return bowl(x, p), np.sinh(x - p) + x


def scalar(solver, *args, **options):
    return lambda p: np.array([solver(bowl, *args, args=(c,), **options) for c in p])


START = np.zeros(2)
MINIMA = {
    "fmin": (lambda p: optimize.fmin(bowl, START + 0.1, (p,), disp=False), lowest),
    "fmin_powell": (
        lambda p: optimize.fmin_powell(bowl, START, (p,), full_output=True)[1],
        lambda p: bowl(lowest(p), p),
    ),
    "fmin_bfgs": (lambda p: optimize.fmin_bfgs(bowl, START, args=(p,), retall=True)[0], lowest),
    "fmin_cg": (lambda p: optimize.fmin_cg(lambda x: bowl(x, p), START), lowest),
    "fmin_ncg": (lambda p: optimize.fmin_ncg(bowl, START, lambda x, p: pair(x, p)[1], args=(p,)), lowest),
    "fmin_l_bfgs_b": (lambda p: optimize.fmin_l_bfgs_b(pair, START, args=(p,), bounds=box(p))[0], clipped),
    "fmin_tnc": (lambda p: optimize.fmin_tnc(bowl, START, args=(p,), approx_grad=True, bounds=box(p))[0], clipped),
    "fmin_slsqp": (
        lambda p: optimize.fmin_slsqp(bowl, START, ieqcons=[lambda x, p: 0.3 * p[0] - x[0]], args=(p,)),
        clipped,
    ),
    "fmin_cobyla": (lambda p: optimize.fmin_cobyla(bowl, START, lambda x, p: 0.3 * p[0] - x[0], (p,)), clipped),
    "fminbound": (lambda p: optimize.fminbound(bowl, -1, 0.3 * p[0], (p[0],)), lambda p: 0.3 * p[0]),
    "golden": (scalar(optimize.golden), lowest),
    "brent": (scalar(optimize.brent), lowest),
    "ignored bounds": (lambda p: optimize.minimize(bowl, START, (p,), "BFGS", bounds=box(p)).x, lowest),
    "ignored constraint": (
        lambda p: optimize.minimize(bowl, START, (p,), "Powell", constraints={"type": "eq", "fun": np.sum}).x,
        lowest,
    ),
    "basinhopping": (
        lambda p: optimize.basinhopping(bowl, START, 1, minimizer_kwargs={"args": (p,), "bounds": box(p)}, rng=0).x,
        clipped,
    ),
    "brute": (lambda p: optimize.brute(bowl, box(p), (p,), 3), lowest),
    "differential_evolution": (
        lambda p: optimize.differential_evolution(bowl, box(p), (p,), maxiter=2, rng=0).x,
        clipped,
    ),
    "integers": (
        lambda p: optimize.differential_evolution(bowl, [(-2, 2)] * 2, (p,), maxiter=5, rng=0, integrality=[1, 0]).x,
        lambda p: np.array([1, lowest(p)[1]]),
    ),
    "dual_annealing": (lambda p: optimize.dual_annealing(bowl, box(p), (p,), 5, rng=0).x, clipped),
    "shgo": (lambda p: optimize.shgo(bowl, box(p), (p,)).x, clipped),
    "direct": (lambda p: optimize.direct(bowl, [(-1, 2)] * 2, args=(p,), len_tol=1e-3).x, lowest),
    "find_minimum": (
        lambda p: elementwise.find_minimum(lambda x, c: np.cosh(x - c) + x * x / 2, (-9, 0, 9), args=(p,)).x,
        lowest,
    ),
    "lsq_linear": (
        lambda p: optimize.lsq_linear(sparse.diags_array(p), [5.0, 1.0], (-1, 2 * p[0])).x,
        lambda p: np.array([2 * p[0], 1 / p[1]]),
    ),
    "isotonic_regression": (
        lambda p: optimize.isotonic_regression([0, p[0], p[1], 2], weights=[1, 1, p[0], 1]).x[2],
        lambda p: p[0] * (1 + p[1]) / (1 + p[0]),
    ),
}


def slope(x, c):
    return np.sinh(x - c) + x


def bracketed(p):
    return elementwise.find_root(slope, elementwise.bracket_root(slope, 0.0, args=(p,)).bracket, args=(p,)).x


ROOTS = {
    "find_root": (bracketed, lowest),
    **{
        solver.__name__: (lambda p, solver=solver: solver(lambda x: -slope(x, p), START), lowest)
        for solver in (optimize.newton_krylov, optimize.anderson, optimize.broyden1, optimize.diagbroyden)
    },
}


def production(p, **options):
    return optimize.linprog([-3, -2 * p[0]], [[1, p[1]], [2, 3]], [4, 9 * p[0]], **options)


def transport(p):
    """One of its equations is redundant, so its prices are not unique."""
    sums = [[1, 1, 0, 0], [0, 0, 1, 1], [1, 0, 1, 0], [0, 1, 0, 1]]
    return optimize.linprog([1, 3, 4, p[1]], A_eq=sparse.csr_array(sums), b_eq=[p[0], 1, 1, p[0]]).fun


def mixed(p):
    limit = optimize.LinearConstraint([[1, p[1]]], ub=2 * p[0])
    return optimize.milp([-2, -1], integrality=[1, 0], constraints=limit).x


def everything(result):
    return np.hstack([result.x, result.fun, result.slack, result.ineqlin.marginals, result.upper.marginals])


PROGRAMMES = {
    "linprog": (lambda p: everything(production(p)),) * 2,
    "bounds": (lambda p: everything(production(p, bounds=[(0, p[0]), (0, None)])),) * 2,
    "milp": (mixed, lambda p: np.array([2, (2 * p[0] - 2) / p[1]])),
}


def rod(p, tol=1e-5):
    def ends(a, b):
        return np.array([a[0] - 1, b[0]])

    mesh = np.linspace(0, p[1], 5)
    result = integrate.solve_bvp(
        lambda x, y: np.vstack([y[1], p[0] ** 2 * y[0]]), ends, mesh, np.zeros((2, 5)), tol=tol
    )
    return np.array([result.y[1, 0], result.sol(0.3)[0], result.x[-1]])


def string(p):
    def ends(a, b, k):
        return np.array([a[0], b[0], a[1] - 1])

    x = np.linspace(0, 1, 9)
    guess = np.array([np.sin(np.pi * x) / 3, np.cos(np.pi * x)])
    return integrate.solve_bvp(
        lambda x, y, k: np.vstack([y[1], (p[0] - k[0] * p[1]) * y[0]]), ends, x, guess, [15], tol=1e-5
    ).p


def stepped(name, kind=integrate.ode, rate=-1):
    def f(p):
        solver = kind(lambda t, y: rate * p[0] * y).set_integrator(name, rtol=1e-9, atol=1e-11)
        solver.set_initial_value([p[1]], 0.0)
        while solver.successful() and solver.t < 1.2:
            solver.integrate(solver.t + p[1])
        return np.real(solver.y[0])

    return f, lambda p: np.real(p[1] * np.exp(2 * rate * p[0] * p[1]))


def with_parameters(p):
    solver = integrate.ode(lambda t, y, k: -k * y).set_initial_value(1.0).set_f_params(p[0])
    return solver.integrate(p[1])[0]


CALCULUS = {
    "solve_bvp": (
        rod,
        lambda p: np.array([-p[0] / np.tanh(p[0] * p[1]), np.sinh(p[0] * (p[1] - 0.3)) / np.sinh(p[0] * p[1]), p[1]]),
    ),
    "free parameter": (string, lambda p: np.array([(np.pi**2 + p[0]) / p[1]])),
    **{name: stepped(name) for name in ("vode", "lsoda", "dopri5")},
    "zvode": stepped("zvode", rate=1j),
    "complex_ode": stepped("dop853", integrate.complex_ode, 1j),
    "set_f_params": (with_parameters, lambda p: np.exp(-p[0] * p[1])),
    "tanhsinh": (
        lambda p: integrate.tanhsinh(lambda x, k: np.exp(-k * x), p[1], np.inf, args=(p,)).integral,
        lambda p: np.exp(-p * p[1]) / p,
    ),
}
RANDOM = np.random.default_rng(0).normal(size=(8, 8))


def general(p):
    return np.diag(np.arange(1.0, 9) * p[0]) + p[1] * RANDOM / 4


def symmetric(p):
    return general(p) + general(p).T


def triplets(u, s, vh):
    return np.hstack([np.sort(s), np.ravel(u * s @ vh)])


def largest_triplets(p):
    u, s, vh = np.linalg.svd(general(p)[:6])
    return triplets(u[:, :2], s[:2], vh[:2])


def lowest_pair(values, vectors):
    return np.append(values[0], vectors[:, 0] ** 2)


def smoothing(p, size=300):
    return iterative.LinearOperator((size, size), lambda v: p[0] * v + p[1] * np.mean(v), dtype=float)


LINEAR = {
    "qmr": (
        lambda p: iterative.qmr(general(p), RANDOM[0], rtol=1e-9)[0],
        lambda p: linalg.solve(general(p), RANDOM[0]),
    ),
    "large operator": (
        lambda p: iterative.cg(smoothing(p), np.arange(300.0))[0][:2],
        lambda p: (np.arange(2) - p[1] * 149.5 / (p[0] + p[1])) / p[0],
    ),
    **{
        solver.__name__: (
            lambda p, solver=solver: np.hstack(
                solver(general(p)[:3], RANDOM[0, :3], p[1], 1e-12, 1e-12, x0=p[0] * RANDOM[1])[:4:3]
            ),
        )
        * 2
        for solver in (iterative.lsqr, iterative.lsmr)
    },
    "svds": (lambda p: triplets(*iterative.svds(sparse.csr_array(general(p)[:6]), 2, rng=0)), largest_triplets),
    "lobpcg": (
        lambda p: lowest_pair(
            *iterative.lobpcg(symmetric(p), RANDOM[:, :1].copy(), largest=False, tol=1e-9, maxiter=99)
        ),
        lambda p: lowest_pair(*np.linalg.eigh(symmetric(p))),
    ),
    "eigs": (
        lambda p: iterative.eigs(sparse.csr_array(general(p)), 1, return_eigenvectors=False, rng=0)[0].real,
        lambda p: np.max(np.linalg.eigvals(general(p)).real),
    ),
}
CASES = MINIMA | ROOTS | PROGRAMMES | CALCULUS | LINEAR
SECOND = {"fmin", "linprog", "solve_bvp", "dopri5", "large operator", "svds"}


@pytest.mark.parametrize("name", CASES)
def test_the_derivative_is_that_of_the_exact_solution(name, check):
    check(*CASES[name], POINT, 1e-4, compiled=name in ("fmin", "golden", "qmr") or None, second=name in SECOND, ulps=99)


def test_a_degenerate_programme_is_differentiated_where_it_can_be():
    np.testing.assert_allclose(ad.grad(transport)(np.array(POINT)), [3, 1])
    with pytest.raises(ad.Error):
        ad.grad(lambda b: optimize.linprog([1.0], [[1], [-1]], b, bounds=(None, None)).fun or 0.0)(np.array([1, -1.0]))


def test_a_boundary_layer_that_only_the_derivative_has():
    def f(left):
        def ends(a, b):
            return np.array([a[0] - left, b[0]])

        flat = integrate.solve_bvp(lambda x, y: np.vstack([y[1], 1e4 * y[0]]), ends, [0, 0.5, 1], np.zeros((2, 3)))
        return flat.sol(0.02)[0]

    assert ad.grad(f)(0.0) == pytest.approx(np.exp(-2), rel=1e-2)


FITS = {
    "weibull_min": {"floc": 0},
    "gamma": {},
    "logistic": {},
    "t": {"fdf": 4},
    "lognorm": {"floc": 0},
}


@pytest.mark.parametrize("name", FITS)
def test_a_distribution_fitted_to_data(name):
    data = np.random.default_rng(0).gumbel(3, 1, 60)

    def tightly(cost, start, args, disp):
        return optimize.fmin(cost, start, args, xtol=1e-9, ftol=1e-14, maxfun=9999, maxiter=9999, disp=0)

    def f(shift, **options):
        return np.array(getattr(stats, name).fit(data + shift * (data == data.max()), **FITS[name], **options))

    value, slopes = ad.jvp(f, (0.0,), (1.0,))
    np.testing.assert_allclose(value, f(0.0), rtol=1e-7)
    expected = (f(0.02, optimizer=tightly) - f(-0.02, optimizer=tightly)) / 0.04
    np.testing.assert_allclose(slopes, expected, rtol=2e-3, atol=1e-5)


def by_hand(p):
    solver = integrate.RK45(lambda t, y: -p * y, 0, [1.0], 1)
    solver.step()
    return solver.y[0]


REFUSED = {
    "stepper": (by_hand, "iterations"),
    "cubature": (lambda p: integrate.cubature(lambda x: p * x, [0], [1]).estimate[0], "iterations"),
    "nsum": (lambda p: integrate.nsum(lambda k: k**-p, 1, np.inf).sum, "iterations"),
    "bracket": (lambda p: optimize.bracket(lambda x: (x - p) ** 2)[1], "by-product"),
    "grid": (lambda p: optimize.brute(bowl, [(0, 2)], (p,), 200, finish=None), "grid"),
    "cut short": (lambda p: iterative.cg(symmetric([p, p]), RANDOM[0], maxiter=1)[0][0], "converge"),
    "eigenvector": (lambda p: abs(iterative.eigs(general([p, 1]), 1, rng=0)[1][0, 0]), "by-product"),
    "own step": (lambda p: integrate.ode(lambda t, y: -p * y).set_initial_value(1).integrate(1, True)[0], "own"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_has_no_rule_is_refused(name):
    f, message = REFUSED[name]
    with pytest.raises(ad.Error, match=message):
        ad.grad(f)(1.7)
