"""Jumps whose places move, and smooth edges too narrow for the mesh of the value."""

import numpy as np
import pytest
from scipy import integrate, special

import autodiff as ad

TIGHT = {"rtol": 1e-9, "atol": 1e-11}


def final(rates, end=2.0, method="RK45", **options):
    return integrate.solve_ivp(rates, (0, end), [0.0], method, **options).y[0, -1]


def infused(stop, end=2.0):
    return (1 - np.exp(-stop)) * np.exp(stop - end)


def arctan_integral(x):
    return x * np.arctan(1 / x) + np.log1p(x * x) / 2


def in_a_loop(p):
    def rates(t, y):
        total = 0.0
        for k in range(40):
            if t < p[0] + k * p[1] / 40:
                total += 1
        return [total]

    return final(rates, **TIGHT)


ODES = {
    "by an index": (
        lambda p: final(lambda t, y: [np.array([1.0, 5, 2])[int(t / p[0])]], **TIGHT),
        lambda p: 6 * p[0] + 2 * (2 - 2 * p[0]),
    ),
    "branch": (
        lambda p: integrate.odeint(lambda y, t: p[1] - y if t < p[0] else -y, 0, [0, 2], **TIGHT)[-1, 0],
        lambda p: p[1] * infused(p[0]),
    ),
    "stiff method": (
        lambda p: final(lambda t, y: p[1] * np.heaviside(p[0] - t, 0) - y, method="BDF", **TIGHT),
        lambda p: p[1] * infused(p[0]),
    ),
    "threshold": (
        lambda p: final(lambda t, y: np.where(y < p[1], p[0], 3), **TIGHT),
        lambda p: p[1] + 3 * (2 - p[1] / p[0]),
    ),
    "doses": (
        lambda p: final(lambda t, y: [1.0 * (t % p[0] < p[1] / 2)], max_step=0.1, **TIGHT),
        lambda p: 3 * p[1] / 2 + 0 * p[0],
    ),
    "table": (
        lambda p: final(lambda t, y: [np.array([1.0, 5, 2])[np.searchsorted(np.cumsum(p), t)]], **TIGHT),
        lambda p: p[0] + 5 * p[1] + 2 * (2 - p[0] - p[1]),
    ),
    "backwards": (
        lambda p: final(lambda t, y: [np.where(t > -p[0], p[1], 1)], -2.0, **TIGHT),
        lambda p: -p[0] * p[1] - (2 - p[0]),
    ),
    "kink": (
        lambda p: final(lambda t, y: [np.maximum(p[1] * (t - p[0]), 0)], **TIGHT),
        lambda p: p[1] * (2 - p[0]) ** 2 / 2,
    ),
}
INTEGRALS = {
    "branch": (lambda p: integrate.quad(lambda t: p[1] if t < p[0] else 0.0, 0, 2)[0], lambda p: p[0] * p[1]),
    "named point": (
        lambda p: integrate.quad(lambda t: np.where(t < p[0], t, p[1]), 2, 0, points=[p[0]])[0],
        lambda p: -(p[0] ** 2) / 2 - p[1] * (2 - p[0]),
    ),
    "beside a large slope": (
        lambda p: integrate.quad(lambda t: 1.0 * (t < p[0]) + 1e4 * p[1] * np.cos(t), 0, 1)[0] - 1e4 * p[1] * np.sin(1),
        lambda p: p[0],
    ),
    "beside a steep slope": (
        lambda p: integrate.quad(lambda t: 1.0 * (t < p[0]) + 1e8 * (t - 0.5), 0, 1, epsabs=1e-5)[0],
        lambda p: p[0],
    ),
    "with no comparison": (
        lambda p: integrate.quad(lambda t: np.arctan(1 / (t - p[0] * p[1])), 0, 1)[0],
        lambda p: arctan_integral(1 - p[0] * p[1]) - arctan_integral(-p[0] * p[1]),
    ),
    "stairs": (lambda p: integrate.quad(lambda t: np.floor(t / p[0]), 0, 2, limit=200)[0], lambda p: 4 - 3 * p[0]),
    "infinite": (
        lambda p: integrate.quad(lambda t: np.exp(-p[1] * t) * (t > 9 * p[0]), 0, np.inf)[0],
        lambda p: np.exp(-9 * p[0] * p[1]) / p[1],
    ),
    "vector": (lambda p: integrate.quad_vec(lambda t: np.sign(t - p), 0, 2)[0], lambda p: 2 - 2 * p),
}


@pytest.mark.parametrize("case", [*ODES.values(), *INTEGRALS.values()], ids=[*ODES, *INTEGRALS])
def test_a_jump_that_moves_has_its_derivative(case, check):
    check(*case, [0.7, 0.9], 1e-5, second=False)


@pytest.mark.filterwarnings("error::UserWarning")
def test_switches_within_a_native_loop():
    np.testing.assert_allclose(ad.jit(ad.grad(in_a_loop))(np.array([0.7, 0.9])), [40, 19.5], rtol=1e-7)


def test_a_kink_that_moves_has_a_second_derivative(check):
    check(lambda p: integrate.quad(lambda t: np.maximum(t - p[0], 0), 0, 2)[0], lambda p: (2 - p[0]) ** 2 / 2, [0.7])
    check(*ODES["kink"], [0.7, 0.9], compiled=None)


@pytest.mark.parametrize("method", ["RK45", "Radau"])
def test_the_adjoint_crosses_many_jumps(method):
    stops = np.linspace(0.2, 1.8, 30)

    def f(stops):
        path = integrate.solve_ivp(lambda t, y: np.sum(t < stops) - y, (0, 2), [0.0], method, [1, 2], **TIGHT)
        return np.sum(path.y)

    expected = np.exp(stops - 2) + np.where(stops < 1, np.exp(stops - 1), 0)
    np.testing.assert_allclose(ad.jit(ad.grad(f))(stops), expected, rtol=1e-6)


def test_a_level_that_the_state_reaches_in_many_values():
    def f(speeds):
        return np.sum(
            integrate.solve_ivp(lambda t, y: np.where(y < 1, speeds, 3), (0, 2), np.zeros(9), **TIGHT).y[:, -1]
        )

    speeds = np.linspace(0.7, 2, 9)
    np.testing.assert_allclose(ad.grad(f)(speeds), 3 / speeds**2, rtol=1e-6)


STEPS = {
    "expit": special.expit,
    "by hand": lambda x: 1 / (1 + np.exp(-x)),
    "algebraic": lambda x: (1 + x / np.sqrt(1 + x * x)) / 2,
    "arctan": lambda x: 0.5 + np.arctan(x) / np.pi,
}


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("width", [1e-4, 1e-8])
@pytest.mark.parametrize("name", STEPS)
def test_an_edge_between_the_samples_is_resolved(name, width):
    def ode(stop):
        return final(lambda t, y: STEPS[name]((stop - t) / width) + 1e3 * np.sin(t) - 0.1 * y, 20)

    def integral(stop):
        return integrate.quad(lambda t: STEPS[name]((stop - t) / width) + 1e6 * t, 0, 20, epsrel=1e-3)[0]

    assert ad.jit(ad.grad(ode))(7.0) == pytest.approx(np.exp(-1.3), rel=1e-2)
    assert ad.jit(ad.grad(integral))(7.0) == pytest.approx(1, rel=1e-4)


def test_an_edge_in_a_callback_without_a_graph():
    def f(mu):
        return integrate.quad(lambda e: np.sqrt(e) * special.expit((mu - e) / 0.0066) + 0 * int(e > 9), 0, 10)[0]

    assert ad.grad(f)(5.5) == pytest.approx(5.5**0.5, rel=1e-5)


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("extra", [lambda x: 0, lambda x: 0 * len(str(x))], ids=["graph", "no graph"])
def test_a_tail_in_which_the_integrand_overflows(extra):
    def radiance(temperature):
        return integrate.quad(lambda x: x**3 / (np.exp(x / temperature) - 1) + extra(x), 0, np.inf)[0]

    assert ad.grad(radiance)(0.7) == pytest.approx(4 * 0.7**3 * np.pi**4 / 15, rel=1e-7)
