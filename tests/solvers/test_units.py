"""The same problems in other units: the derivative must not lean on any absolute size."""

import numpy as np
import pytest
from scipy import integrate, optimize, sparse, special
from scipy.sparse import linalg

import autodiff as ad

# Each is `problem(p, u, v)`, whose unknown has the unit `u` and whose function or time has the unit `v`. It gives its
# result in units of 1. The user's own tolerances are in the same units. The second entry is the slope at p = 2.
CUBE_ROOT = 2 ** (1 / 3) / 6
DECAY = -np.exp(-2)


def cubic(p, u, v):
    return lambda x: v * ((x / u) ** 3 - p)


def bowl(p, u, v):
    return lambda x: v * np.sum((x / u) ** 4 / 4 - p * x / u)


def bowl_slope(p, u, v):
    return lambda x: cubic(p, u, v)(x) / u


def ode(method):
    def problem(p, u, v):
        rates, tolerances = lambda t, y: -p / v * y, {"rtol": 1e-7, "atol": 1e-9 * u}
        if method == "odeint":
            return integrate.odeint(rates, [u], [0, v], tfirst=True, **tolerances)[-1, 0] / u
        return integrate.solve_ivp(rates, (0, v), [u], method, **tolerances).y[0, -1] / u

    return problem, DECAY


def many_rates(p, u, v):
    rates = p / v * np.ones(30)
    return (
        np.mean(integrate.solve_ivp(lambda t, y: -rates * y, (0, v), np.full(30, u), rtol=1e-7, atol=1e-9 * u).y[:, -1])
        / u
    )


def weak_forcing(p, u, v):
    """The state hardly feels the parameter, and the slope oscillates far faster than the state's steps."""
    return (
        1e9
        * integrate.solve_ivp(
            lambda t, y: [1e-9 * p * u / v * np.cos(40 * t / v)], (0, v), [u], rtol=1e-7, atol=1e-7 * u
        ).y[0, -1]
        / u
    )


def boundary(p, u, v):
    ends, mesh = lambda a, b: np.array([a[0] / u - 1, b[0] / u]), np.linspace(0, v, 30)
    return (
        integrate.solve_bvp(lambda x, y: np.vstack([y[1], p * p * y[0]]) / v, ends, mesh, np.zeros((2, 30))).y[1, 0] / u
    )


def system(p, u, v):
    return sparse.csr_array(v * np.array([[2, 1], [1, 2.0]])) + sparse.diags_array(p * v * np.ones(2)), np.full(
        2, u * v
    )


PROBLEMS = {
    "brentq": (lambda p, u, v: optimize.brentq(cubic(p, u, v), 0, 3 * u, xtol=1e-4 * u) / u, CUBE_ROOT),
    "newton": (lambda p, u, v: optimize.newton(cubic(p, u, v), u, x1=2 * u, tol=1e-8 * u) / u, CUBE_ROOT),
    "fsolve": (
        lambda p, u, v: optimize.fsolve(lambda x: [cubic(p, u, v)(x[0]), x[1] / v - x[0] / u], [u, v])[1] / v,
        CUBE_ROOT,
    ),
    "fixed_point": (lambda p, u, v: optimize.fixed_point(lambda x: u * np.sqrt(p * u / x), u) / u, CUBE_ROOT),
    "fmin": (lambda p, u, v: optimize.fmin(bowl(p, u, v), [u], (), 1e-4 * u, 1e-4 * v, disp=0)[0] / u, CUBE_ROOT),
    "free of its bounds": (
        lambda p, u, v: optimize.fminbound(bowl(p, u, v), 0, 3 * u, xtol=1e-5 * u) / u,
        CUBE_ROOT,
    ),
    "at a bound": (lambda p, u, v: optimize.fminbound(bowl(2, u, v), 0, p * u / 2, xtol=1e-5 * u) / u, 0.5),
    "least_squares": (
        lambda p, u, v: optimize.least_squares(cubic(p, u, v), u, method="lm", diff_step=1e-7, x_scale=u).x[0] / u,
        CUBE_ROOT,
    ),
    "nnls": (lambda p, u, v: optimize.nnls(v / u * np.eye(2), v * np.array([p, -1]))[0][0] / u, 1),
    "linprog": (lambda p, u, v: optimize.linprog([-1, -3], [[1, 1], [0, 1]], [p * u, u], bounds=(0, None)).x[0] / u, 1),
    "quad": (
        lambda p, u, v: integrate.quad(lambda t: u * np.cos(50 * p * t / v), 0, v, epsabs=1e-9 * u * v)[0] / (u * v),
        np.cos(100) / 2 - np.sin(100) / 200,
    ),
    "edge": (lambda p, u, v: integrate.quad(lambda t: u * special.expit(1e5 * (p - t / v)), 0, 5 * v)[0] / (u * v), 1),
    "jump": (lambda p, u, v: integrate.quad_vec(lambda t: u * (t < p * v), 0, 5 * v)[0] / (u * v), 1),
    **{method: ode(method) for method in ("RK45", "BDF", "Radau", "odeint")},
    "adjoint": (many_rates, DECAY),
    "weak forcing": (weak_forcing, np.sin(40) / 40),
    "solve_bvp": (boundary, 2 / np.sinh(2) ** 2 - 1 / np.tanh(2)),
    "spsolve": (lambda p, u, v: linalg.spsolve(*system(p, u, v))[0] / u, -1 / 25),
    "cg": (lambda p, u, v: linalg.cg(*system(p, u, v))[0][0] / u, -1 / 25),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", PROBLEMS)
def test_the_derivative_does_not_depend_on_units(name):
    (problem, expected), rng = PROBLEMS[name], np.random.default_rng(0)
    for exponents in [(-6, -6, -6), (6, 6, 6), (-6, 6, 12), (6, -6, -12), *rng.uniform(-6, 6, (2, 3))]:
        u, v, own = 10.0 ** np.array(exponents)
        slope = ad.grad(lambda p, u=u, v=v, own=own: problem(p / own, u, v))(2 * own)
        assert slope * own == pytest.approx(expected, rel=2e-5), exponents


def test_a_state_that_lies_under_the_absolute_tolerance():
    def f(p):
        return integrate.solve_ivp(lambda t, y: -p * 1e12 * y * y, (0, 1), [1e-12], rtol=1e-6).y[0, -1]

    assert ad.grad(f)(2.0) == pytest.approx(-1e-12 / 9, rel=1e-4, abs=0)
