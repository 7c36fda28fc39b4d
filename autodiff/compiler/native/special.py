"""Special functions of `float32`, as vector code in double precision, whose spare digits absorb all cancellation."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

from autodiff.compiler.native.assembler import Value, fma, where
from autodiff.compiler.native.exponential import exp, log, log1p
from autodiff.compiler.native.foreign import patch_from_c
from autodiff.compiler.native.precision import horner

_BERNOULLI = [1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510]  # B(2), B(4), ...
_SHIFT = 8  # from here up, Stirling's series converges far enough
_PIVOT = 3.0


def _shifted(x: Value) -> tuple[Value, Value, Value]:
    """x + n for some n that makes it large, the product of x + k for k below n, and that product's derivative."""
    product, slope = x, x.like(1)
    for k in range(1, _SHIFT):
        product, slope = product * (x + k), fma(slope, x + k, product)
    small = x < _SHIFT
    return where(small, x + _SHIFT, x), where(small, product, 1), where(small, slope, 0)


def gammaln(x: Value) -> Value:
    y, product, _ = _shifted(x)
    inverse = 1 / y
    series = horner(inverse * inverse, [b / (2 * k * (2 * k - 1)) for k, b in enumerate(_BERNOULLI, 1)])
    found = fma(y - 0.5, log(y), -y) - log(product) + fma(series, inverse, math.log(2 * math.pi) / 2)
    return where(x.equals(1) | x.equals(2), 0, found)


def psi(x: Value) -> Value:
    y, product, slope = _shifted(x)
    inverse = 1 / y
    series = horner(inverse * inverse, [b / (2 * k) for k, b in enumerate(_BERNOULLI, 1)])
    return log(y) - slope / product - inverse * fma(series, inverse, 0.5)


@cache
def _erfcx_coefficients() -> list[float]:
    from scipy import special

    def smooth(t: Any) -> Any:
        x = _PIVOT * (1 + t) / (1 - t)
        return special.erfcx(x) * (x + _PIVOT)

    return np.polynomial.chebyshev.cheb2poly(np.polynomial.chebyshev.chebinterpolate(smooth, 14)).tolist()


def _erfcx_of_size(x: Value) -> Value:
    inverse = 1 / (abs(x) + _PIVOT)
    return horner(fma(inverse, -2 * _PIVOT, 1), _erfcx_coefficients()) * inverse


def erfcx(x: Value) -> Value:
    right = _erfcx_of_size(x)
    return where(x < 0, 2 * exp(x * x) - right, right)


def erfc(x: Value) -> Value:
    tail = _erfcx_of_size(x) * exp(-x * x)
    return where(x < 0, 2 - tail, tail)


def ndtr(x: Value) -> Value:
    return 0.5 * erfc(x * -math.sqrt(0.5))


def log_ndtr(x: Value) -> Value:
    exponent, factor = x * x * -0.5, 0.5 * _erfcx_of_size(x * math.sqrt(0.5))
    return where(x < 0, exponent + log(factor), log1p(-factor * exp(exponent)))


def _narrowed(formula: Callable[[Value], Value], x: Value) -> Value:
    found = formula(x.cast("fpext", "double")).cast("fptrunc", "float")
    if formula not in (gammaln, psi):
        return found
    return patch_from_c(found, (x <= 0) | x.equals(math.inf), formula.__name__, x)


SINGLE_FORMULAS = {each.__name__: partial(_narrowed, each) for each in (gammaln, psi, erfcx, erfc, ndtr, log_ndtr)}
