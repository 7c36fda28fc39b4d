"""The error function, the normal distribution, and their inverses and scaled forms."""

from __future__ import annotations

import math

import numpy as np
from scipy import special
from scipy.special import erfcx, wofz

from gradients.base.selection import where
from gradients.declare import elementwise
from gradients.private import private
from gradients.scipy_ops.special.pieces import POSITIVE, UNIT, drawn, either, series, several_results
from gradients.traced import Array, Operand

_ufuncs = private("scipy.special._ufuncs")
PEAK = 2 / math.sqrt(math.pi)
ROOT_TWO = math.sqrt(2)
ROOT_TWO_PI = math.sqrt(2 * math.pi)
FAR = 12.0
"""From here on the slopes of the scaled functions cancel as written, and `_tail` has converged."""
_ODD_FACTORIALS = [float(math.prod(range(1, 2 * k + 2, 2))) for k in range(12)]


def _tail(square: Array) -> Array:
    """The asymptotic series of `2 x dawsn(x) - 1`, given `1 / x**2`."""
    return square / 2 * series(square / 2, _ODD_FACTORIALS)


def _erfcx_slope(x: Array) -> Array:
    far = (np.abs(x) > FAR) & (np.real(x) >= 0)
    return either(far, x, lambda x: PEAK * _tail(-np.square(1 / x)), lambda x: 2 * x * erfcx(x) - PEAK, (FAR, 0))


def _wofz_slope(z: Array) -> Array:
    return -1j * _erfcx_slope(-1j * z)


def _dawsn_slope(x: Array) -> Array:
    far = np.abs(np.real(x)) > FAR + np.abs(np.imag(x))
    return either(far, x, lambda x: -_tail(np.square(1 / x)), lambda x: 1 - 2 * x * special.dawsn(x), (FAR, 0))


def normal_density(x: Operand) -> Array:
    return np.exp(-0.5 * x * x) / ROOT_TWO_PI


def _log_ndtr_slope(x: Array) -> Array:
    def left(x: Array) -> Array:  # Density and probability both underflow here.
        return PEAK / ROOT_TWO / erfcx(-x / ROOT_TWO)

    return either(np.real(x) < -3, x, left, lambda x: normal_density(x) / special.ndtr(x), (-3, 0))


def _voigt_slope(x: Operand, sigma: Operand, gamma: Operand, factor: complex) -> Array:
    """The slope in `x` for a factor of 1, and in `gamma` for 1j. With no Gaussian width the profile is Lorentz's."""
    z, sharp = x + 1j * gamma, sigma == 0
    width = where(sharp, 1, sigma) * ROOT_TWO
    blurred = _wofz_slope(z / width) / (width * width * math.sqrt(math.pi))
    return np.real(factor * where(sharp, -1j / (np.pi * np.square(where(sharp, z, 1))), blurred))


def _voigt_in_sigma(x: Operand, sigma: Operand, gamma: Operand, out: Array) -> Array:
    z = x + 1j * gamma
    far = np.abs(z) > FAR * ROOT_TWO * np.abs(sigma)
    # The profile is homogeneous of degree -1 in its three arguments. In the wings that cancels, and a series holds.
    near = out + x * _voigt_slope(x, sigma, gamma, 1) + gamma * _voigt_slope(x, sigma, gamma, 1j)
    inverse = 1 / where(far, z, 1)
    terms = series(np.square(where(far, sigma, 0) * inverse), [(2 * k + 2) * c for k, c in enumerate(_ODD_FACTORIALS)])
    return where(far, np.real(1j * sigma * inverse**3 * terms) / np.pi, -near / where(far, 1, sigma))


elementwise(special.erf, lambda x, _out: PEAK * np.exp(-x * x), complex=True)
elementwise(special.erfc, lambda x, _out: -PEAK * np.exp(-x * x), complex=True)
elementwise(special.erfi, lambda x, _out: PEAK * np.exp(x * x), complex=True)
elementwise(erfcx, lambda x, _out: _erfcx_slope(x), complex=True)
elementwise(wofz, lambda z, _out: _wofz_slope(z), complex=True)
elementwise(special.dawsn, lambda x, _out: _dawsn_slope(x), complex=True)
elementwise(special.erfinv, lambda _x, out: np.exp(out * out) / PEAK, domain=(-0.8, 0.8))
elementwise(special.erfcinv, lambda _x, out: -np.exp(out * out) / PEAK, domain=(0.2, 1.8))
elementwise(special.ndtr, lambda x, _out: normal_density(x), complex=True)
elementwise(special.log_ndtr, lambda x, _out: _log_ndtr_slope(x), domain=(-6, 2))
elementwise(special.ndtri, lambda _x, out: ROOT_TWO_PI * np.exp(0.5 * out * out), domain=UNIT)
elementwise(special.ndtri_exp, lambda _x, out: 1 / _log_ndtr_slope(out), domain=(-9, -0.3))
elementwise(
    special.owens_t,
    lambda h, a, _out: -0.5 * normal_density(h) * special.erf(a * h / ROOT_TWO),
    lambda h, a, _out: np.exp(-0.5 * h * h * (1 + a * a)) / (2 * np.pi * (1 + a * a)),
)
elementwise(
    special.voigt_profile,
    lambda x, sigma, gamma, _out: _voigt_slope(x, sigma, gamma, 1),
    _voigt_in_sigma,
    lambda x, sigma, gamma, _out: _voigt_slope(x, sigma, gamma, 1j),
    domain=[(-2, 2), POSITIVE, POSITIVE],
)
several_results(
    special.fresnel,
    {"s": [lambda x, _out: np.sin(np.pi / 2 * x * x)], "c": [lambda x, _out: np.cos(np.pi / 2 * x * x)]},
    drawn((-2, 2), complex=True),
)


def skew_density(x: Operand, loc: Operand, scale: Operand, a: Operand) -> Array:
    return 2 * normal_density((x - loc) / scale) * special.ndtr(a * (x - loc) / scale) / scale


elementwise(
    _ufuncs._skewnorm_cdf,
    lambda x, loc, scale, a, _out: skew_density(x, loc, scale, a),
    lambda x, loc, scale, a, _out: -skew_density(x, loc, scale, a),
    lambda x, loc, scale, a, _out: -skew_density(x, loc, scale, a) * (x - loc) / scale,
    lambda x, loc, scale, a, _out: -np.exp(-np.square((x - loc) / scale) * (1 + a * a) / 2) / (np.pi * (1 + a * a)),
    domain=[(-1, 1), (-1, 1), (1, 2), (-1, 1)],
)
