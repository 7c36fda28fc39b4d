"""The gamma function and its relatives."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import scipy
from scipy import special
from scipy.special import digamma, gamma, gammaln

from gradients.base.selection import where
from gradients.declare import composite, elementwise
from gradients.errors import UnsupportedError
from gradients.families import Elementwise
from gradients.private import private
from gradients.scipy_ops.special.extrapolation import EXTRAPOLATED, analytic, analytic_partials
from gradients.scipy_ops.special.pieces import POSITIVE, drawn, either
from gradients.traced import Array, Operand, fails, is_complex

_ufuncs = private("scipy.special._ufuncs")


def digamma_gap(x: Operand, step: Operand) -> Array:
    """`digamma(x + step) - digamma(x)`, which as written loses a digit for each one that `x` has."""
    far = (x > 1e3) & (x + step > 1e3)
    if type(far) in (np.ndarray, np.bool_, bool) and not np.any(far):
        return digamma(x + step) - digamma(x)
    low, gap = where(far, x, 1e4), where(far, step, 0)
    high = low + gap
    asymptote = np.log1p(gap / low) + gap / low / high * (0.5 + (1 / low + 1 / high) / 12)
    return where(far, asymptote, digamma(x + step) - digamma(x))


def _trigamma(x: Array, _out: Array) -> Array:
    # On a large plain array the series below is also four times quicker than SciPy's function.
    if not (is_complex(x) or (type(x) is np.ndarray and x.size > 4096 and x.min() > 0)):
        return hurwitz(2.0, x)

    def right(z: Array) -> Array:
        # SciPy's Hurwitz zeta is real in its offset: step to where the asymptotic series has converged.
        w = 1 / (z + 16)
        tail = 1 / 6 + w * w * (-1 / 30 + w * w * (1 / 42 + w * w * (-1 / 30 + w * w * 5 / 66)))
        return sum(1 / np.square(z + step) for step in range(16)) + w * (1 + w * (0.5 + w * tail))

    return either(np.real(x) < 0, x, lambda z: np.square(np.pi / np.sin(np.pi * z)) - right(1 - z), right, (-0.5, 1))


def _rgamma_slope(x: Array) -> Array:
    def reflected(x: Array) -> Array:  # digamma has poles where the slope is finite.
        return gamma(1 - x) * (np.cos(np.pi * x) - digamma(1 - x) * np.sin(np.pi * x) / np.pi)

    return either(np.real(x) < 0.5, x, reflected, lambda x: -digamma(x) * special.rgamma(x), (0, 1))


def _gamma_ratio_slope(top: Array, bottom: Array) -> Array:
    """The slope of `gamma(top) / gamma(bottom)` as both rise. At a pole of the latter, one term has only a slope."""
    return gamma(top) * (_rgamma_slope(bottom) + digamma(top) * special.rgamma(bottom))


def _binom_in_n(n: Operand, k: Operand, out: Array) -> Array:
    rest = n - k + 1
    vanishes = (out == 0) & (rest <= 0)
    top, bottom = where(vanishes, n, 1), where(vanishes, k, 1)
    at_zero = _gamma_ratio_slope(top + 1, top - bottom + 1) * special.rgamma(bottom + 1)
    return where(vanishes, at_zero, out * digamma_gap(where(vanishes, 1, rest), k))


def _poch_in_x(x: Operand, m: Operand, out: Array) -> Array:
    vanishes = (out == 0) & (x <= 0)
    start, count = where(vanishes, x, 0), where(vanishes, m, 1)
    return where(vanishes, _gamma_ratio_slope(start + count, start), out * digamma_gap(where(vanishes, 1, x), m))


hurwitz: Elementwise = analytic(
    _ufuncs._zeta, EXTRAPOLATED, lambda s, q, _out: -s * hurwitz(s + 1, q), sample=drawn((1.5, 4), POSITIVE)
)
elementwise(gamma, lambda x, out: out * digamma(x), domain=POSITIVE, complex=True)
elementwise(gammaln, lambda x, _out: digamma(x), domain=POSITIVE)
elementwise(special.loggamma, lambda x, _out: digamma(x), domain=POSITIVE, complex=True)
elementwise(special.rgamma, lambda x, _out: _rgamma_slope(x), complex=True)
elementwise(special.gammasgn, 0)
elementwise(digamma, _trigamma, domain=POSITIVE, complex=True)
elementwise(
    special.beta,
    lambda a, b, out: -out * digamma_gap(a, b),
    lambda a, b, out: -out * digamma_gap(b, a),
    domain=POSITIVE,
)
elementwise(
    special.betaln, lambda a, b, _out: -digamma_gap(a, b), lambda a, b, _out: -digamma_gap(b, a), domain=POSITIVE
)
elementwise(
    special.poch,
    _poch_in_x,
    lambda x, m, out: out * digamma(x + m),
    domain=POSITIVE,
)
elementwise(
    special.binom,
    _binom_in_n,
    lambda n, k, out: out * (digamma(n - k + 1) - digamma(k + 1)),
    domain=[(3, 6), POSITIVE],
)


_riemann = Elementwise("zeta", _ufuncs._riemann_zeta, *analytic_partials(_ufuncs._riemann_zeta, [EXTRAPOLATED]))
analytic(special.zetac, EXTRAPOLATED, domain=(1.5, 4))
analytic(_ufuncs._gen_harmonic, 0, EXTRAPOLATED, sample=drawn([3, 40], POSITIVE))
analytic(_ufuncs._normalized_gen_harmonic, 0, 0, 0, EXTRAPOLATED, sample=drawn(1, [2, 5], 9, POSITIVE))


@composite(special.zeta, sample=lambda f, draw: (f(draw.array(3, 1.5, 4)), f(3.5, draw.array(3, *POSITIVE))))
def zeta(x: Operand, q: Operand | None = None, out: None = None) -> Array:
    return _riemann(x) if q is None else hurwitz(x, q)


@composite(special.polygamma, gives_array=True, sample=drawn([0, 1, 2, np.arange(3)], POSITIVE))
def polygamma(n: Array, x: Array) -> Array:
    first = n == 0
    return where(first, digamma(x), (-1.0) ** (n + 1) * gamma(n + 1.0) * hurwitz(where(first, 2, n + 1), x))


@composite(special.multigammaln, sample=drawn((1.5, 4), [1, 3]))
def multigammaln(a: Array, d: int) -> Array:
    if d < 1 or fails(~np.any(a <= (d - 1) / 2)):
        raise ValueError(f"condition a > 0.5 * (d-1) ({(d - 1) / 2}) not met")
    return np.sum(gammaln(a[..., None] - np.arange(d) / 2), -1) + d * (d - 1) / 4 * math.log(math.pi)


def _refuse_exact(name: str, exact: bool) -> None:
    if exact:
        raise UnsupportedError(f"{name} with exact=True works on integers, which have no gradient.", "leave it out.")


@composite(
    special.comb, sample=lambda f, draw: f(draw.array(3, 3, 6), draw.array(3, 0.5, 2), repetition=draw.pick(0, 1))
)
def comb(N: Array, k: Array, *, exact: bool = False, repetition: bool = False) -> Array:
    _refuse_exact("comb", exact)
    if repetition and np.lib.NumpyVersion(scipy.__version__) >= "1.17.0":
        return where((k == 0) & (N >= 0), 1.0, special.binom(N + k - 1, k))
    N = N + k - 1 if repetition else N
    return where((k <= N) & (N >= 0) & (k >= 0), special.binom(N, k), 0.0)


@composite(special.factorial, sample=drawn(POSITIVE))
def factorial(n: Array, exact: bool = False, extend: Any = "zero") -> Array:
    _refuse_exact("factorial", exact)
    n = n.astype(np.result_type(n.dtype, np.float64))
    return gamma(n + 1) if extend == "complex" else where(n < 0, 0.0, gamma(where(n < 0, 0.0, n) + 1))
