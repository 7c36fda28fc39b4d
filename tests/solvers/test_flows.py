import warnings

import numpy as np
import pytest
from scipy import integrate, linalg, optimize

import autodiff as ad

TIGHT = {"rtol": 1e-9, "atol": 1e-11}
FRACTIONS = np.array([0, 0.4, 1])


def logistic(p, t):
    rate, y0, t0, _ = p
    return 1 / (1 + (1 / y0 - 1) * np.exp(-rate * (t - t0)))


def growth(t, y, rate):
    return rate * y * (1 - y)


@pytest.mark.parametrize("method", ["RK45", "DOP853", "Radau", "BDF", "LSODA", "odeint"])
def test_parameters_state_and_times(method, check):
    def times(p):
        return p[2] + FRACTIONS * p[3]

    def f(p):
        t = times(p)
        if method == "odeint":
            return integrate.odeint(lambda y, t: growth(t, y, p[0]), p[1], t, **TIGHT)[:, 0]
        return integrate.solve_ivp(growth, (t[0], t[-1]), [p[1]], method, t, args=(p[0],), **TIGHT).y[0]

    whole = method in ("DOP853", "odeint")
    check(f, lambda p: logistic(p, times(p)), [1.3, 0.2, 0.5, 1.0], compiled=whole or None, second=whole)


@pytest.mark.parametrize("method", ["DOP853", "LSODA"])
def test_the_last_step_backwards_in_time(method, check):
    def f(p):
        return integrate.solve_ivp(growth, (p[2], p[3]), p[1:2], method, args=(p[0],), **TIGHT).y[0, -1]

    check(f, lambda p: logistic(p, p[3]), [1.3, 0.2, 0.5, -0.5], second=False)


def test_error_control_covers_the_sensitivities():
    """The state rests at an equilibrium, so the solver's own steps say nothing about its neighbours."""

    def f(y0):
        return integrate.solve_ivp(lambda t, y: [y[1], -y[0]], (0, 20), [y0, 0], "DOP853", **TIGHT).y[0, -1]

    assert ad.grad(f)(0.0) == pytest.approx(np.cos(20), rel=1e-7)


@pytest.mark.parametrize("method", ["BDF", "LSODA"])
def test_a_stiff_system_in_a_closure(method, check):
    def matrix(p):
        return np.array([[-1e5 * p[0], 1], [1e5 * p[0], -p[1]]])

    def f(p):
        a = matrix(p)
        return integrate.solve_ivp(lambda t, y: a @ y, (0, 1), [1, 0], method, [1], rtol=1e-6, atol=1e-9).y[:, 0]

    check(f, lambda p: linalg.expm(matrix(p))[:, 0], [1.0, 2.0], 1e-4, compiled=None, second=False)


@pytest.mark.parametrize("size", [3, 60])
def test_stiff_kinetics(size, check):
    start = np.linspace(1, 2, size)

    def f(p):
        return integrate.solve_ivp(
            lambda t, y: -1e4 * p[0] * y * y, (0, 1), p[1] * start, "BDF", [1], rtol=1e-6, atol=1e-12
        ).y

    check(f, lambda p: 1 / (1 / (p[1] * start[:, None]) + 1e4 * p[0]), [1.0, 2.0], 1e-5, compiled=None, second=False)


def test_a_complex_state(check):
    def f(p):
        return integrate.solve_ivp(lambda t, y: 1j * p[0] * y, (0, 1), [p[1] + 0j], "DOP853", [1], **TIGHT).y.imag[0, 0]

    check(f, lambda p: p[1] * np.sin(p[0]), [1.3, 0.7])


def test_a_right_hand_side_that_branches_on_time_and_writes_in_place(check):
    def f(p):
        def rates(y, t):
            out = np.zeros(1)
            out[0] = -p[0] * y[0]
            if t < 1:
                out += p[1]
            return out

        return integrate.odeint(rates, [0.0], [0, 1, 2], **TIGHT)[-1, 0]

    check(f, lambda p: p[1] / p[0] * (1 - np.exp(-p[0])) * np.exp(-p[0]), [1.3, 0.7], 1e-5)


def test_a_right_hand_side_that_indexes_by_time(check):
    def f(p):
        return integrate.solve_ivp(lambda t, y: -p[int(t)] * y, (0, 1.5), [1.0], rtol=1e-6, atol=1e-9).y[0, -1]

    check(f, lambda p: np.exp(-p[0] - p[1] / 2), [1.3, 0.7], 1e-3, compiled=None, second=False)


def thrown(p, **options):
    return integrate.solve_ivp(lambda t, y: [y[1], -p[0]], (0, 2), [0, p[1]], **options)


def test_a_terminal_event(check):
    def f(p):
        def ground(t, y):
            return y[0] + p[0] / 10

        ground.terminal = True
        result = thrown(p, events=[lambda t, y: y[1], ground])
        return np.array([result.t_events[0][0], result.y_events[0][0, 0], result.t[-1], result.y[1, -1]])

    def exact(p):
        speed = np.sqrt(p[1] ** 2 + p[0] ** 2 / 5)
        return np.array([p[1] / p[0], p[1] ** 2 / (2 * p[0]), (p[1] + speed) / p[0], -speed])

    check(f, exact, [9.8, 4.0])


def test_dense_output(check):
    def f(p):
        path = thrown(p, dense_output=True).sol
        top = optimize.brentq(lambda t: path(t)[1], 0, 2)
        return np.append(path([0.5, p[1] / 4])[0], top)

    def exact(p):
        t = np.array([0.5, p[1] / 4])
        return np.append(p[1] * t - p[0] * t * t / 2, p[1] / p[0])

    check(f, exact, [9.8, 4.0], compiled=None)


def test_shooting(check):
    def f(p):
        return optimize.brentq(lambda v: thrown([p[0], v]).y[0, -1] - p[1], 0, 50)

    check(f, lambda p: p[1] / 2 + p[0], [9.8, 4.0], compiled=None, second=False)


@pytest.mark.parametrize(("method", "finish"), [("RK45", ad.jit), ("LSODA", lambda f: f)])
def test_a_gradient_in_many_values(method, finish):
    rng = np.random.default_rng(0)
    point = rng.normal(size=(9, 9)) / 3, rng.normal(size=9), 0.1
    weights, times = rng.normal(size=(9, 2)), [0.5, 1.0]

    def f(a, y0, t0):
        return np.sum(weights * integrate.solve_ivp(lambda t, y: a @ y, (t0, 1), y0, method, times, **TIGHT).y)

    def exact(a, y0, t0):
        return sum(w @ linalg.expm(a * (t - t0)) @ y0 for w, t in zip(weights.T, times))

    direction = [rng.normal(size=np.shape(x)) for x in point]
    ahead, behind = (exact(*[x + h * v for x, v in zip(point, direction)]) for h in (1e-5, -1e-5))
    slope = sum(np.sum(g * v) for g, v in zip(finish(ad.grad(f, (0, 1, 2)))(*point), direction))
    assert slope == pytest.approx((ahead - behind) / 2e-5, rel=1e-7)
    assert ad.jvp(f, point, direction)[1] == pytest.approx(slope, rel=1e-7)


def test_jit_leaves_the_number_of_steps_to_the_tape():
    def f(rate):
        y = integrate.solve_ivp(growth, (0, 1), [0.2], args=(rate,)).y
        return y[0, -1] * len(y[0])

    fast = ad.jit(ad.grad(f))
    assert not fast.explain(1.3).compiled
    with warnings.catch_warnings(action="ignore"):
        assert fast(1.3) == ad.grad(f)(1.3)


@pytest.mark.parametrize("use", [lambda r: np.mean(r.y), lambda r: r.y[0, 1], lambda r: np.sum(r.t)])
def test_a_result_that_rests_on_the_solvers_own_times_is_refused(use):
    def f(rate):
        return use(integrate.solve_ivp(growth, (0, 5), [0.2], args=(rate,)))

    for derivative in ad.grad(f), lambda x: ad.jvp(f, (x,), (1.0,)):
        with pytest.raises(ad.Error, match="t_eval"):
            derivative(1.3)


FAILURES = {
    "curvature of a jump": (ad.grad(lambda p: integrate.odeint(lambda y, t: (t < p) - y, 0, [0, 2])[-1, 0]), "jumps"),
    "sliding": (lambda p: integrate.solve_ivp(lambda t, y: 0.1 - np.sign(y - p), (0, 0.7), [0.0]).y[0, -1], "slides"),
    "blow-up": (lambda p: integrate.solve_ivp(lambda t, y: y * y, (0, 3), [p]).y[0, -1], "converge"),
    "outside": (lambda p: thrown([p, p], dense_output=True).sol(3.0)[0], "outside"),
    "infinite slope": (lambda p: integrate.odeint(lambda y, t: np.sqrt(y), p - 0.7, [0, 1])[-1, 0], "not finite"),
}


@pytest.mark.parametrize("name", FAILURES)
def test_what_would_be_wrong_is_refused(name):
    f, message = FAILURES[name]
    with pytest.raises(ad.Error, match=message):
        ad.grad(f)(0.7)
