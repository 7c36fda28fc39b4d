"""Formulas to use in place of SciPy's, where those hide a smooth function behind kinks or pick entries by value."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import special, stats

from gradients.base.selection import where
from gradients.private import private
from gradients.scipy_ops.following import beneath, call_method
from gradients.scipy_ops.special.pieces import either
from gradients.traced import Array

_continuous_distns = private("scipy.stats._continuous_distns")
rv_continuous = private(stats.rv_continuous)


def _log_tail(own: Array, other: Array) -> Array:
    """The logarithm of a probability, from whichever of it and its complement is the smaller."""
    small = own < 0.5
    with np.errstate(divide="ignore"):
        return where(small, np.log(where(small, own, 1)), np.log1p(-where(small, 0, other)))


@beneath(rv_continuous._logcdf)
def logcdf(self: Any, x: Array, *shapes: Array) -> Array:
    return _log_tail(call_method(self._cdf, x, *shapes), call_method(self._sf, x, *shapes))


@beneath(rv_continuous._logsf)
def logsf(self: Any, x: Array, *shapes: Array) -> Array:
    return _log_tail(call_method(self._sf, x, *shapes), call_method(self._cdf, x, *shapes))


@beneath(private(type(stats.logistic))._logpdf)
def logistic_logpdf(self: Any, x: Array) -> Array:
    return special.log_expit(x) + special.log_expit(-x)


@beneath(private(type(stats.cauchy))._logpdf)
def cauchy_logpdf(self: Any, x: Array) -> Array:
    return -np.log(np.pi) - 2 * np.log(np.hypot(1, x))


@beneath(private(type(stats.gennorm))._cdf)
def gennorm_cdf(self: Any, x: Array, beta: Array) -> Array:
    tail = special.gammaincc(1 / beta, np.abs(where(x == 0, 1, x)) ** beta) / 2
    # SciPy multiplies by sign(x), which is flat at 0.
    return where(x == 0, 0.5 + x / (2 * special.gamma(1 + 1 / beta)), where(x < 0, tail, 1 - tail))


@beneath(_continuous_distns._log_gauss_mass)
def log_normal_mass(a: Array, b: Array) -> Array:
    """The logarithm of the normal probability between `a` and `b`, which may be infinite."""
    low, high = where(a > 0, -b, a), where(a > 0, -a, b)
    open_below, open_above = low == -np.inf, high == np.inf
    top = where(open_above, 0, special.log_ndtr(where(open_above, 0, high)))
    gap = where(open_below, -1, special.log_ndtr(where(open_below, 0, low)) - top)
    with np.errstate(divide="ignore"):
        rest = either(gap > -0.7, gap, lambda x: np.log(-np.expm1(x)), lambda x: np.log1p(-np.exp(x)), (-0.5, -1))
    return top + where(open_below, 0, rest)


def _truncated_tail(first: tuple[Array, Array], second: tuple[Array, Array], a: Array, b: Array) -> Array:
    own, other = (log_normal_mass(*ends) - log_normal_mass(a, b) for ends in (first, second))
    return where(own > -0.1, np.log1p(-np.exp(where(own > -0.1, other, -1))), own)


@beneath(private(type(stats.truncnorm))._logcdf)
def truncnorm_logcdf(self: Any, x: Array, a: Array, b: Array) -> Array:
    return _truncated_tail((a, x), (x, b), a, b)


@beneath(private(type(stats.truncnorm))._logsf)
def truncnorm_logsf(self: Any, x: Array, a: Array, b: Array) -> Array:
    return _truncated_tail((x, b), (a, x), a, b)
