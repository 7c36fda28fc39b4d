"""Formulas to use in place of SciPy's, where those hide a smooth function behind kinks or pick entries by value."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import integrate, special, stats

from gradients.arrays import as_array
from gradients.base.arithmetic import cast
from gradients.base.selection import where
from gradients.families import Elementwise
from gradients.private import private
from gradients.registry import lookup
from gradients.scipy_ops.following import beneath, call_method, follow, on_values
from gradients.scipy_ops.special.extrapolation import EXTRAPOLATED, analytic_partials
from gradients.scipy_ops.special.pieces import either
from gradients.traced import Array

_continuous_distns = private("scipy.stats._continuous_distns")
_stats = private("scipy.stats._stats")
rv_continuous = private(stats.rv_continuous)


@on_values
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
@on_values
def gennorm_cdf(self: Any, x: Array, beta: Array) -> Array:
    tail = special.gammaincc(1 / beta, np.abs(where(x == 0, 1, x)) ** beta) / 2
    # SciPy multiplies by sign(x), which is flat at 0.
    return where(x == 0, 0.5 + x / (2 * special.gamma(1 + 1 / beta)), where(x < 0, tail, 1 - tail))


@beneath(_continuous_distns._log_gauss_mass)
@on_values
def log_normal_mass(a: Array, b: Array) -> Array:
    """The logarithm of the normal probability between `a` and `b`, which may be infinite."""
    low, high = where(a > 0, -b, a), where(a > 0, -a, b)
    open_below, open_above = low == -np.inf, high == np.inf
    top = where(open_above, 0, special.log_ndtr(where(open_above, 0, high)))
    gap = where(open_below, -1, special.log_ndtr(where(open_below, 0, low)) - top)
    with np.errstate(divide="ignore"):
        rest = either(gap > -0.7, gap, lambda x: np.log(-np.expm1(x)), lambda x: np.log1p(-np.exp(x)), (-0.5, -1))
    return top + where(open_below, 0, rest)


@on_values
def _truncated_tail(first: tuple[Array, Array], second: tuple[Array, Array], a: Array, b: Array) -> Array:
    own, other = (log_normal_mass(*ends) - log_normal_mass(a, b) for ends in (first, second))
    return where(own > -0.1, np.log1p(-np.exp(where(own > -0.1, other, -1))), own)


@beneath(private(type(stats.truncnorm))._logcdf)
def truncnorm_logcdf(self: Any, x: Array, a: Array, b: Array) -> Array:
    return _truncated_tail((a, x), (x, b), a, b)


@beneath(private(type(stats.truncnorm))._logsf)
def truncnorm_logsf(self: Any, x: Array, a: Array, b: Array) -> Array:
    return _truncated_tail((x, b), (a, x), a, b)


_von_mises = _stats.von_mises_cdf
_von_mises_cdf = Elementwise(
    "von_mises_cdf",
    lambda kappa, x: np.reshape(_von_mises(kappa, x), np.broadcast(kappa, x).shape)[()],
    *analytic_partials(
        _von_mises,
        [EXTRAPOLATED, lambda kappa, x, _out: np.exp(kappa * special.cosm1(x)) / (2 * np.pi * special.i0e(kappa))],
        "von_mises_cdf",
    ),
)


@beneath(_von_mises)
def von_mises_cdf(kappa: Array, x: Array) -> Array:
    return _von_mises_cdf(cast(kappa, float), cast(x, float))


def _log_kv(order: Array, x: Array) -> Array:
    return np.log(special.kve(order, x)) - x


@beneath(private(type(stats.geninvgauss))._logpdf)
def geninvgauss_logpdf(self: Any, x: Array, p: Array, b: Array) -> Array:
    inside = where(x > 0, x, 1)
    return where(x > 0, (p - 1) * np.log(inside) - b * (inside + 1 / inside) / 2 - np.log(2) - _log_kv(p, b), -np.inf)


@beneath(private(type(stats.genhyperbolic))._logpdf)
def genhyperbolic_logpdf(self: Any, x: Array, p: Array, a: Array, b: Array) -> Array:
    spread, radius = np.sqrt((a - b) * (a + b)), np.hypot(1, x)
    constant = p * np.log(spread) - np.log(2 * np.pi) / 2 - _log_kv(p, spread)
    return constant + b * x + _log_kv(p - 0.5, a * radius) + (p - 0.5) * np.log(radius / a)


@beneath(private(type(stats.genhyperbolic))._pdf)
def genhyperbolic_pdf(self: Any, x: Array, *shapes: Array) -> Array:
    return np.exp(genhyperbolic_logpdf(self, x, *shapes))


def _area(distribution: Any, of_logarithm: Callable[[Array], Array], low: Any, high: Any, shapes: Any) -> Array:
    """The integral of a function of the logarithm of the density, which is 0 where the density is."""

    def integrand(x: Any, *shapes: Any) -> Array:
        logarithm = call_method(distribution._logpdf, *[as_array(part).reshape(1) for part in (x, *shapes)])[0]
        return where(logarithm > -700, of_logarithm(where(logarithm > -700, logarithm, 0)), 0)

    return lookup(integrate.quad).call(integrand, low, high, args=tuple(shapes))[0]


@beneath(rv_continuous._entropy)
def entropy(self: Any, *shapes: Any) -> Array:
    """SciPy integrates `entr` of the density, whose slope is infinite wherever that has underflowed."""
    low, high = follow(self._get_support, *shapes)
    return _area(self, lambda logarithm: -logarithm * np.exp(logarithm), low, high, shapes)


def _declare_tail(method: Any, upper: bool) -> None:
    """For a distribution whose tails SciPy integrates in compiled code."""

    @beneath(method)
    def tail(self: Any, *arrays: Array) -> Array:
        (low, high), columns = (self.a, self.b), np.broadcast_arrays(*arrays)
        rows = zip(*[column.reshape(-1) for column in columns])
        areas = [_area(self, np.exp, *((x, high) if upper else (low, x)), shapes) for x, *shapes in rows]
        return as_array(areas).reshape(columns[0].shape)


_declare_tail(private(type(stats.geninvgauss))._cdf, upper=False)
_declare_tail(private(type(stats.genhyperbolic))._cdf, upper=False)
_declare_tail(private(type(stats.genhyperbolic))._sf, upper=True)
