"""Bessel and Airy functions. Slopes come from the neighbouring orders, which needs no division by the argument."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from scipy import special
from scipy.special import airy, i0e, i1e, iv, ive, j0, j1, jv, k0, k0e, k1, k1e, kv, kve, y0, y1

from gradients.base.arithmetic import cast
from gradients.base.selection import convention, where
from gradients.declare import composite, elementwise
from gradients.families import Elementwise
from gradients.families.elementwise import loop_dtypes
from gradients.op import Rule
from gradients.scipy_ops.special.extrapolation import EXTRAPOLATED, analytic, slopes_of
from gradients.scipy_ops.special.pieces import POSITIVE, Formula, drawn, either, quadrature, series, several_results
from gradients.traced import Array, Operand, may_vary

_ANY_ORDER = (-0.8, 3.0)
_ORDERS = [0, 1, 2.5, np.arange(3.0, dtype=np.float32)]


def _sample_any_order(f: Any, draw: Any) -> Any:
    return drawn(_ORDERS, POSITIVE, complex=True)(f, draw), drawn(_ANY_ORDER, POSITIVE)(f, draw)


def _scaling_slope(part: Array, x: Array) -> Array:
    """The slope of `abs(part)`, by whose exponential a scaled function is divided."""
    return convention(np.sign(part), x, lambda: part == 0)


def _scaled_slope(order: int, x: Array, near: Formula) -> Array:
    """The slope of `i0e` or `i1e`. Far out the terms of `near` cancel, so Hankel's expansion is differentiated."""
    terms = [1 / math.sqrt(2 * math.pi)]
    for k in range(1, 8):
        terms.append(terms[-1] * ((2 * k - 1) ** 2 - 4 * order**2) / (8 * k))

    def far(x: Array) -> Array:
        size = np.abs(x)
        slope = series(1 / size, [-(k + 0.5) * term for k, term in enumerate(terms)]) / size / np.sqrt(size)
        return slope if order else slope * np.sign(x)

    return either(np.abs(x) > 500, x, far, near, (1e3, 1))


def _kve_slope(order: Operand, x: Operand, near: Formula) -> Array:
    """As `_scaled_slope`, for `kve`."""

    def far(x: Array) -> Array:
        terms: list[Operand] = [math.sqrt(math.pi / 2)]
        for k in range(1, 6):
            terms.append(terms[-1] * (4 * order * order - (2 * k - 1) ** 2) / (8 * k))
        return series(1 / x, [-(k + 0.5) * term for k, term in enumerate(terms)]) / x / np.sqrt(x)

    return either(np.real(x) > 1e3 * (1 + order * order), x, far, near, (1e3, 1))


def _j1_slope(x: Array, out: Array) -> Array:
    if may_vary(x):  # The quotient below is ten times quicker than `jv`, but its own slope cancels near 0.
        return (j0(x) - jv(2.0, x)) / 2
    tiny = np.abs(x) < 1e-8
    return j0(x) - where(tiny, 0.5, out / where(tiny, 1, x))


def _ive_product(g: Array, v: Operand, x: Array, out: Array) -> Array:
    return g * (ive(v - 1, x) + ive(v + 1, x)) / 2 - np.real(g * out) * _scaling_slope(np.real(x), x)


def _kve_terms(v: np.ndarray, x: np.ndarray, count: int) -> np.ndarray:
    """The trapezoid rule on the integral of `t**count exp(v t - x (cosh t - 1)) / 2` over the whole line."""
    peak = np.arcsinh(np.abs(v) / x)
    # Beyond this the integrand has fallen by exp(-50) from its peak, where the curvature is hypot(x, v).
    reach = np.arccosh(1 + 100 / np.hypot(x, v))
    step = (peak + reach) / 256
    t = step * (np.arange(256) + 0.5)
    both_sides = -np.expm1(-2 * np.abs(v) * t) * np.sign(v) if count % 2 else 1 + np.exp(-2 * np.abs(v) * t)
    return t**count * np.exp(np.abs(v) * t - 2 * x * np.sinh(t / 2) ** 2) * both_sides * step / 2


def _kve_in_order_in_x(v: Operand, x: Operand, out: Array, count: int) -> Array:
    return out - (kve_in_order(v - 1, x, count=count) + kve_in_order(v + 1, x, count=count)) / 2


kve_in_order: Elementwise = Elementwise(
    "kve_in_order",
    quadrature(_kve_terms),
    lambda v, x, _out, count: kve_in_order(v, x, count=count + 1),
    _kve_in_order_in_x,
    dtypes=lambda v, x, count: loop_dtypes(kve, (v, x)),
)


_kve_slopes = slopes_of(kve, 2)


def _in_order(v: Operand, x: Operand) -> Array:
    return _kve_slopes(0, v, x) if np.iscomplexobj(x) else kve_in_order(v, x, count=1)


elementwise(j0, lambda x, _out: -j1(x))
elementwise(j1, _j1_slope)
elementwise(y0, lambda x, _out: -y1(x), domain=POSITIVE)
elementwise(y1, lambda x, out: y0(x) - out / x, domain=POSITIVE)
elementwise(special.i0, lambda x, _out: special.i1(x))
elementwise(special.i1, lambda x, _out: (special.i0(x) + iv(2.0, x)) / 2)
elementwise(i0e, lambda x, out: _scaled_slope(0, x, lambda z: i1e(z) - _scaling_slope(z, z) * out))
elementwise(i1e, lambda x, out: _scaled_slope(1, x, lambda z: (i0e(z) + ive(2.0, z)) / 2 - _scaling_slope(z, z) * out))
elementwise(k0, lambda x, _out: -k1(x), domain=POSITIVE)
elementwise(k1, lambda x, out: -k0(x) - out / x, domain=POSITIVE)
elementwise(k0e, lambda x, out: _kve_slope(0, x, lambda z: out - k1e(z)), domain=POSITIVE)
elementwise(k1e, lambda x, out: _kve_slope(1, x, lambda z: out - k0e(z) - out / z), domain=POSITIVE)
analytic(ive, EXTRAPOLATED, _ive_product, sample=_sample_any_order)
elementwise(
    kv,
    lambda v, x, _out: _in_order(v, x) * np.exp(-x),
    lambda v, x, _out: -(kv(v - 1, x) + kv(v + 1, x)) / 2,
    domain=[(-3, 3), POSITIVE],
)
elementwise(
    kve,
    lambda v, x, _out: _in_order(v, x),
    lambda v, x, out: _kve_slope(v, x, lambda z: out - (kve(v - 1, z) + kve(v + 1, z)) / 2),
    domain=[(-3, 3), POSITIVE],
)


def _cylinder(function: Any, below: float, above: float, sample: Any) -> None:
    """A function whose slope is `below` times that of the order below, plus `above` times that of the one above."""

    def slope(v: Operand, x: Operand) -> Array:
        v = np.trunc(v) if function in (special.yn, special.kn) else v  # They drop the fraction of their order.
        return below * function(v - 1, x) + above * function(v + 1, x)

    in_order = 0 if function in (special.yn, special.kn) else EXTRAPOLATED
    analytic(function, in_order, lambda v, x, _out: slope(v, x), sample=sample, jumps=in_order == 0)


for _function in (jv, special.yv, special.hankel1, special.hankel2):
    _cylinder(_function, 0.5, -0.5, _sample_any_order)
_cylinder(iv, 0.5, 0.5, _sample_any_order)
_cylinder(special.yn, 0.5, -0.5, drawn([0, 1, 3], POSITIVE))
_cylinder(special.kn, -0.5, -0.5, drawn([0, 1, 3], POSITIVE))


def _spherical(public: Any, below: int, above: int) -> None:
    def slope(n: Array, z: Array) -> Array:
        lower, upper = op(np.maximum(n - 1, 0), z), op(n + 1, z)
        weight = cast(n, np.finfo(upper.dtype).dtype)
        return (below * weight * lower + above * (weight + 1) * upper) / (2 * weight + 1)

    op = Elementwise(public.__name__, lambda n, z: public(n, z)[()], 0, lambda n, z, _out: slope(n, z))

    @composite(public, sample=drawn([0, 1, np.arange(3)], POSITIVE, [False, True], complex=True))
    def spherical(n: Array, z: Array, derivative: bool = False) -> Array:
        return (slope if derivative else op)(cast(n, np.long), z)


_spherical(special.spherical_jn, 1, -1)
_spherical(special.spherical_yn, 1, -1)
_spherical(special.spherical_in, 1, 1)
_spherical(special.spherical_kn, -1, -1)

several_results(
    airy,
    {
        "ai": [lambda x, _out: airy(x)[1]],
        "aip": [lambda x, _out: x * airy(x)[0]],
        "bi": [lambda x, _out: airy(x)[3]],
        "bip": [lambda x, _out: x * airy(x)[2]],
    },
    drawn((-2, 2), complex=True),
)
analytic(special.struve, EXTRAPOLATED, lambda v, x, out: special.struve(v - 1, x) - v / x * out, domain=POSITIVE)
analytic(special.modstruve, EXTRAPOLATED, lambda v, x, out: special.modstruve(v - 1, x) - v / x * out, domain=POSITIVE)


def _scaled_cylinder(function: Any, of_scaling: Rule) -> None:
    """`of_scaling(g, x, out)` is the cotangent that is due to the factor."""

    def product(g: Array, v: Operand, x: Array, out: Array) -> Array:
        return g * (function(v - 1, x) - function(v + 1, x)) / 2 + of_scaling(g, x, out)

    analytic(function, EXTRAPOLATED, product, sample=_sample_any_order)


def _of_imaginary_scaling(g: Array, x: Array, out: Array) -> Array:
    return 1j * np.real(g * out) * _scaling_slope(np.imag(x), x) if np.iscomplexobj(x) else 0


_scaled_cylinder(special.jve, _of_imaginary_scaling)
_scaled_cylinder(special.yve, _of_imaginary_scaling)
_scaled_cylinder(special.hankel1e, lambda g, x, out: -1j * g * out)
_scaled_cylinder(special.hankel2e, lambda g, x, out: 1j * g * out)


def _kelvin(real: Any, imaginary: Any, real_slope: Any, imaginary_slope: Any) -> None:
    """The parts of a solution of `w'' + w' / x = 1j w`."""
    elementwise(real, lambda x, _out: real_slope(x), domain=POSITIVE)
    elementwise(imaginary, lambda x, _out: imaginary_slope(x), domain=POSITIVE)
    elementwise(real_slope, lambda x, out: -imaginary(x) - out / x, domain=POSITIVE)
    elementwise(imaginary_slope, lambda x, out: real(x) - out / x, domain=POSITIVE)


_kelvin(special.ber, special.bei, special.berp, special.beip)
_kelvin(special.ker, special.kei, special.kerp, special.keip)
for _function in (special.wright_bessel, special.log_wright_bessel):
    analytic(_function, *[EXTRAPOLATED] * 3, domain=POSITIVE)
