"""The distribution functions of `scipy.special`, and the private ones on which `scipy.stats` stands."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import special
from scipy.special import betainc, betaincc, gammainc, gammaincc, xlog1py, xlogy

from gradients.base.arithmetic import cast
from gradients.base.selection import where
from gradients.constants import valued
from gradients.declare import composite, elementwise
from gradients.families import Elementwise
from gradients.families.elementwise import widened
from gradients.private import private
from gradients.scipy_ops.special.gamma import digamma_gap
from gradients.scipy_ops.special.incomplete import beta_density, beta_in_a
from gradients.scipy_ops.special.pieces import POSITIVE, UNIT, drawn
from gradients.traced import Array, Operand

_ufuncs = private("scipy.special._ufuncs")
_COUNTS = [0.0, 2.0, np.arange(3.0)]


def student_density(df: Operand, t: Operand) -> Array:
    return np.exp(-(df + 1) / 2 * np.log1p(t * t / df) - special.betaln(df / 2, 0.5)) / np.sqrt(df)


def student_in_df(df: Operand, t: Operand) -> Array:
    return -np.sign(t) / 4 * beta_in_a(df / 2, 0.5, df / (df + t * t)) - student_density(df, t) * t / (2 * df)


elementwise(
    special.stdtr,
    lambda df, t, _out: student_in_df(df, t),
    lambda df, t, _out: student_density(df, t),
    domain=[(1, 6), (-3, 3)],
)
elementwise(
    special.stdtrit,
    lambda df, _p, out: -student_in_df(df, out) / student_density(df, out),
    lambda df, _p, out: 1 / student_density(df, out),
    domain=[(1, 6), UNIT],
)


def same_as(function: Any, formula: Any, *arguments: Any) -> None:
    """Enter a ufunc with the slopes of a formula in others. Its value, at the edges of its domain too, is its own."""
    exact = Elementwise(function.__name__, function, *[0] * len(arguments), jumps=False)

    @composite(function, sample=drawn(*arguments))
    def call(*operands: Operand) -> Array:
        value = exact(*operands)
        return valued(cast(formula(*map(widened, operands)), value.dtype), value)


def _binomial_tail(function: Any, sign: int) -> None:
    def slope(k: Operand, n: Operand, p: Operand, _out: Array) -> Array:
        k, n = np.floor(k), np.floor(n)
        return where(k < n, sign * beta_density(k + 1, where(k < n, n - k, 1), p), 0)

    elementwise(function, 0, 0, slope, sample=drawn(_COUNTS, [2, 5], UNIT))


def _f_quantile(m: Operand, n: Operand, p: Operand) -> Array:
    return n / m * special.betaincinv(m / 2, n / 2, p) / special.betainccinv(n / 2, m / 2, p)


same_as(special.chdtr, lambda df, x: gammainc(df / 2, x / 2), POSITIVE, POSITIVE)
same_as(special.chdtrc, lambda df, x: gammaincc(df / 2, x / 2), POSITIVE, POSITIVE)
same_as(special.chdtri, lambda df, p: 2 * special.gammainccinv(df / 2, p), (1, 4), UNIT)
same_as(special.gdtr, lambda rate, a, x: gammainc(a, rate * x), POSITIVE, POSITIVE, POSITIVE)
same_as(special.gdtrc, lambda rate, a, x: gammaincc(a, rate * x), POSITIVE, POSITIVE, POSITIVE)
same_as(special.pdtr, lambda k, mean: gammaincc(np.floor(k) + 1, mean), _COUNTS, POSITIVE)
same_as(special.pdtrc, lambda k, mean: gammainc(np.floor(k) + 1, mean), _COUNTS, POSITIVE)
same_as(special.fdtr, lambda m, n, x: betainc(m / 2, n / 2, m * x / (n + m * x)), POSITIVE, POSITIVE, POSITIVE)
same_as(special.fdtrc, lambda m, n, x: betainc(n / 2, m / 2, n / (n + m * x)), POSITIVE, POSITIVE, POSITIVE)
same_as(special.fdtri, _f_quantile, (2, 5), (2, 5), UNIT)
same_as(special.gdtrix, lambda rate, a, p: special.gammaincinv(a, p) / rate, POSITIVE, POSITIVE, UNIT)
same_as(special.nbdtr, lambda k, n, p: betainc(np.trunc(n), np.trunc(k) + 1, p), [0, 2], [1, 3], UNIT)
same_as(special.nbdtrc, lambda k, n, p: betaincc(np.trunc(n), np.trunc(k) + 1, p), [0, 2], [1, 3], UNIT)
_binomial_tail(special.bdtr, -1)
_binomial_tail(special.bdtrc, 1)
_binomial_tail(_ufuncs._binom_cdf, -1)
_binomial_tail(_ufuncs._binom_sf, 1)
same_as(_ufuncs._nbinom_cdf, lambda k, n, p: betainc(n, k + 1, p), _COUNTS, POSITIVE, UNIT)
same_as(_ufuncs._nbinom_sf, lambda k, n, p: betaincc(n, k + 1, p), _COUNTS, POSITIVE, UNIT)
same_as(_ufuncs._nbinom_mean, lambda n, p: n * (1 - p) / p, POSITIVE, UNIT)
same_as(_ufuncs._nbinom_variance, lambda n, p: n * (1 - p) / (p * p), POSITIVE, UNIT)
same_as(_ufuncs._nbinom_skewness, lambda n, p: (2 - p) / np.sqrt(n * (1 - p)), POSITIVE, UNIT)
same_as(_ufuncs._nbinom_kurtosis_excess, lambda n, p: 6 / n + p * p / (n * (1 - p)), POSITIVE, UNIT)
same_as(_ufuncs._beta_ppf, lambda p, a, b: special.betaincinv(a, b, p), UNIT, (0.8, 3), (0.8, 3))


def _binomial_in_p(k: Operand, n: Operand, p: Operand, _out: Array) -> Array:
    """As a difference of two masses, which holds at `p = 0` and `p = 1` too."""
    fewer = where(n > 0, n - 1, 0)

    def mass(k: Operand) -> Array:
        possible = (k >= 0) & (k <= fewer)
        return where(possible, _ufuncs._binom_pmf(where(possible, k, 0), fewer, p), 0)

    return n * (mass(k - 1) - mass(k))


def _beta_pdf_in_x(x: Operand, a: Operand, b: Operand, _out: Array) -> Array:
    def term(weight: Operand, first: Operand, second: Operand) -> Array:
        return weight * np.exp(xlogy(first, x) + xlog1py(second, -x) - special.betaln(a, b))

    # A zero weight times an infinite power at an end of the support is zero.
    return term(a - 1, where((a == 1) & (x == 0), 0, a - 2), b - 1) - term(
        b - 1, a - 1, where((b == 1) & (x == 1), 0, b - 2)
    )


elementwise(
    _ufuncs._binom_pmf,
    None,
    lambda k, n, p, out: out * digamma_gap(n - k + 1, k) + xlog1py(out, -p),
    _binomial_in_p,
    sample=drawn(_COUNTS, [2.0, 5.0], UNIT),
)
elementwise(
    _ufuncs._nbinom_pmf,
    None,
    lambda k, n, p, out: out * digamma_gap(n, k) + xlogy(out, p),
    lambda k, n, p, out: n / p * (out - where(k > 0, _ufuncs._nbinom_pmf(where(k > 0, k - 1, 0), n + 1, p), 0)),
    sample=drawn(_COUNTS, POSITIVE, UNIT),
)
elementwise(
    _ufuncs._beta_pdf,
    _beta_pdf_in_x,
    lambda x, a, b, out: xlogy(out, x) + out * digamma_gap(a, b),
    lambda x, a, b, out: xlog1py(out, -x) + out * digamma_gap(b, a),
    domain=[UNIT, POSITIVE, POSITIVE],
)


def _cauchy_quantile(function: Any, sign: int) -> None:
    def slope(_p: Operand, loc: Operand, scale: Operand, out: Array) -> Array:
        return sign * np.pi * scale * (1 + np.square((out - loc) / scale))

    elementwise(function, slope, 1, lambda _p, loc, scale, out: (out - loc) / scale, domain=[UNIT, (-2, 2), POSITIVE])


_cauchy_quantile(_ufuncs._cauchy_ppf, 1)
_cauchy_quantile(_ufuncs._cauchy_isf, -1)
