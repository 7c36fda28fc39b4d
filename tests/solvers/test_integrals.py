import math

import numpy as np
import pytest
from scipy import integrate, interpolate, special

import autodiff as ad

CASES = {
    "limits": (
        lambda p: integrate.quad(lambda t: math.exp(p[0] * t), p[1], p[0] ** 2)[0],
        lambda p: (np.exp(p[0] ** 3) - np.exp(p[0] * p[1])) / p[0],
    ),
    "infinite": (
        lambda p: integrate.quad(lambda t, k: np.exp(-k * t * t), p[1], p[0] * np.array(1.0) + np.inf, args=p[0])[0],
        lambda p: np.sqrt(np.pi / p[0]) / 2 * special.erfc(p[1] * np.sqrt(p[0])),
    ),
    "singular": (lambda p: integrate.quad(lambda t: p[0] * t ** (p[1] - 1), 0, 1)[0], lambda p: p[0] / p[1]),
    "weight": (
        lambda p: integrate.quad(lambda t: p[1] * np.exp(-p[0] * t), 0, np.inf, weight="cos", wvar=2)[0],
        lambda p: p[1] * p[0] / (p[0] ** 2 + 4),
    ),
    "fixed jump": (
        lambda p: integrate.quad(lambda t: p[0] ** 2 if t < 1 else p[1] * t, 0, 2, points=[1])[0],
        lambda p: p[0] ** 2 + 1.5 * p[1],
    ),
    "complex": (
        lambda p: integrate.quad(lambda t: np.exp(1j * p[0] * t), 0, p[1], complex_func=True)[0].imag,
        lambda p: (1 - np.cos(p[0] * p[1])) / p[0],
    ),
    "vector": (
        lambda p: integrate.quad_vec(lambda t: np.exp(-p * t), p[1], np.inf)[0],
        lambda p: np.exp(-p * p[1]) / p,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_against_the_formula(name, check):
    check(*CASES[name], [1.2, 0.7])


def test_a_double_integral(check):
    def f(p):
        return integrate.dblquad(lambda y, x: p[0] * x * y, 0, p[1], 0, lambda x: p[0] * x)[0]

    check(f, lambda p: p[0] ** 3 * p[1] ** 4 / 8, [1.2, 0.7], compiled=None, second=False)


def test_a_spline_in_the_closure(check):
    def spline(p):
        knots = np.linspace(0, 2, 5)
        return interpolate.CubicSpline(knots, p[1] * np.sin(p[0] * knots))

    def f(p):
        return integrate.quad(spline(p), 0, 2)[0]

    check(f, lambda p: spline(p).integrate(0, 2), [1.2, 0.7], compiled=None, second=False)


@pytest.mark.parametrize("place", [0.25, 0.5, 0.7, 1.0, 1.5, 1.9])
def test_a_jump_that_moves_is_noticed_wherever_it_is(place):
    with pytest.raises(ad.Error, match="jumps"):
        ad.grad(lambda p: integrate.quad(lambda t: np.where(t < p, 1.0, 0.0), 0, 2)[0])(place)


def hinge(p):
    return integrate.quad(lambda t: np.maximum(t - p, 0), 0, 2)[0]


def test_a_kink_that_moves_has_a_first_derivative():
    assert ad.grad(hinge)(0.7) == pytest.approx(-1.3)


FAILURES = {
    "branch": (lambda p: integrate.quad(lambda t: p if t < p else 0.0, 0, 2)[0], "jumps"),
    "step": (lambda p: integrate.quad(lambda t: np.where(t < p, t, 0), 0, 2, points=[p])[0], "jumps"),
    "slope of a kink": (ad.grad(hinge), "jumps"),
    "divergent": (lambda p: integrate.quad(lambda t: p / t**2, 0, 1)[0], "converge"),
    "error estimate": (lambda p: integrate.quad(lambda t: np.exp(p * t), 0, 1)[1], "by-product"),
    "wvar": (lambda p: integrate.quad(np.exp, 0, 1, weight="cos", wvar=p)[0], "wvar"),
    "weighted limit": (lambda p: integrate.quad(np.exp, 0, p, weight="cos", wvar=1)[0], "weight"),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("finish", [lambda f: f, ad.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("name", FAILURES)
def test_what_would_be_wrong_is_refused(name, finish):
    f, message = FAILURES[name]
    with pytest.raises(ad.Error, match=message):
        finish(ad.grad(f))(0.7)
