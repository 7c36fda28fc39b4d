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
    "complex and reversed": (
        lambda p: abs(integrate.quad(lambda t: np.exp(1j * p[0] * t), p[1], 0, complex_func=True)[0].imag),
        lambda p: (1 - np.cos(p[0] * p[1])) / p[0],
    ),
    "singular away from zero": (
        lambda p: integrate.quad(lambda t: p[0] * (1 - t) ** (p[1] - 1), 0, 1)[0],
        lambda p: p[0] / p[1],
    ),
    "slow tail": (lambda p: integrate.quad(lambda t: p[1] * t ** -p[0], 1, np.inf)[0], lambda p: p[1] / (p[0] - 1)),
    "whole line": (
        lambda p: integrate.quad(lambda t: np.exp(-p[0] * (t - p[1]) ** 2), np.inf, -np.inf)[0],
        lambda p: -np.sqrt(np.pi / p[0]),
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


FAILURES = {
    "curvature of a jump": (ad.grad(lambda p: integrate.quad(lambda t: t * (t < p), 0, 2)[0]), "jumps"),
    "weighted jump": (lambda p: integrate.quad(lambda t: 1.0 * (t < p), 0, 2, weight="cos", wvar=1)[0], "converge"),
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
