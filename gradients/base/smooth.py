"""NumPy's exponentials, logarithms, roots and trigonometric functions."""

from __future__ import annotations

import math

import numpy as np

from gradients.base.arithmetic import POSITIVE
from gradients.base.selection import convention, where
from gradients.declare import elementwise
from gradients.families.elementwise import Elementwise, everywhere
from gradients.traced import Array, Operand, Spec, Traced

INSIDE_ONE = (-0.8, 0.8)


def _decay(x: Array) -> Array:
    """exp(-|x|), without the kink of `abs`: each side's formula holds on both sides."""
    return np.exp(where(np.real(x) < 0, x, -x))


class SechSquared(Elementwise):
    """The slope of tanh. It is a primitive, as no one formula has an accurate slope both near 0 and far off."""

    @staticmethod
    def expand(x: Array) -> Array:
        # 1 - tanh(x)**2 would be cheaper, but it is 0 from x = 19 on, where the slope is still 1e-16.
        decay = _decay(2 * x)
        return 4 * decay / np.square(1 + decay)


@np.errstate(over="ignore")
def _sech_squared(x: Array) -> Array:
    return SechSquared.expand(x) if np.iscomplexobj(x) else 1 / np.square(np.cosh(x))


sech_squared = SechSquared("sech_squared", _sech_squared, lambda x, out: -2 * np.tanh(x) * out)


def tanh_slope(x: Array, out: Spec) -> Array:
    return sech_squared(x) if isinstance(x, Traced) or x.dtype.kind != "f" else 1 / np.square(np.cosh(x))


def _weight(x: Operand, y: Operand, scale: float = 1.0) -> Array:
    """The logistic function of `x - y`. Equal infinities count as a tie."""
    gap = scale * where((x == y) & np.isinf(x), 0, x - y)
    decay = _decay(gap)
    return where(gap < 0, decay, 1) / (1 + decay)


def _hypot_slope(x: Operand, out: Array) -> Array:
    return convention(x / where(out == 0, 1, out), x, lambda: out == 0)


def _over_radius_squared(top: Operand, x: Operand, y: Operand) -> Array:
    if type(x) is type(y) is np.ndarray and x.dtype == y.dtype == float:
        square = x * x + y * y
        if square.min(initial=1) > 1e-300 and square.max(initial=1) < 1e300:
            return top / square
    radius = np.hypot(x, y)  # It takes ten times as long, but does not overflow.
    return top / radius / radius


def _arcsinh_slope(x: Array, out: Spec) -> Array:
    if x.dtype.kind == "c" or (type(x) is np.ndarray and np.isfinite(np.vdot(x, x))):
        return 1 / np.sqrt(1 + x * x)
    return 1 / np.hypot(x, 1)  # It takes ten times as long, but does not overflow.


elementwise(np.exp, lambda g, _x, out: g * out, complex=True, overflows=everywhere)
elementwise(np.exp2, lambda _x, out: out * math.log(2), complex=True, overflows=everywhere)
# out + 1 would save an exp, but it cancels to 0 by x = -38, where the slope is 3e-17.
elementwise(np.expm1, lambda x, _out: np.exp(x), complex=True, overflows=everywhere)
elementwise(np.log, lambda g, x, _out: g / x, domain=POSITIVE, complex=True)
elementwise(np.log2, lambda g, x, _out: g / (x * math.log(2)), domain=POSITIVE, complex=True)
elementwise(np.log10, lambda g, x, _out: g / (x * math.log(10)), domain=POSITIVE, complex=True)
elementwise(np.log1p, lambda g, x, _out: g / (1 + x), domain=(-0.6, 2.0), complex=True)
elementwise(np.logaddexp, lambda x, y, _out: _weight(x, y), lambda x, y, _out: _weight(y, x))
elementwise(np.logaddexp2, lambda x, y, _out: _weight(x, y, math.log(2)), lambda x, y, _out: _weight(y, x, math.log(2)))

elementwise(np.sqrt, lambda _x, out: 0.5 / out, domain=POSITIVE, complex=True, root=2)
elementwise(np.cbrt, lambda _x, out: 1 / (3 * out * out), domain=POSITIVE, root=2)
elementwise(np.reciprocal, lambda _x, out: -(out * out), domain=POSITIVE, complex=True, cheap=True)
elementwise(
    np.hypot,
    lambda x, _y, out: _hypot_slope(x, out),
    lambda _x, y, out: _hypot_slope(y, out),
    domain=[POSITIVE, (-2, 2)],
    centre=lambda x, y, out: out == 0,
)

elementwise(np.sin, lambda x, _out: np.cos(x), complex=True)
elementwise(np.cos, lambda x, _out: -np.sin(x), complex=True)
elementwise(np.tan, lambda _x, out: 1 + out * out, domain=(-1.2, 1.2), complex=True)
elementwise(np.arcsin, lambda x, _out: 1 / np.sqrt((1 - x) * (1 + x)), domain=INSIDE_ONE, complex=True)
elementwise(np.arccos, lambda x, _out: -1 / np.sqrt((1 - x) * (1 + x)), domain=INSIDE_ONE, complex=True)
elementwise(np.arctan, lambda x, _out: 1 / (1 + x * x), complex=True)
elementwise(
    np.arctan2,
    lambda x, y, _out: _over_radius_squared(y, x, y),
    lambda x, y, _out: -_over_radius_squared(x, x, y),
    domain=[POSITIVE, (-2, 2)],
    jumps=True,
)
elementwise(np.sinh, lambda x, _out: np.cosh(x), complex=True, overflows=everywhere)
elementwise(np.cosh, lambda x, _out: np.sinh(x), complex=True, overflows=everywhere)
elementwise(np.tanh, tanh_slope, complex=True)
elementwise(np.arcsinh, _arcsinh_slope, complex=True)
elementwise(np.arccosh, lambda x, _out: 1 / (np.sqrt(x - 1) * np.sqrt(x + 1)), domain=(1.3, 3.0), complex=True)
elementwise(np.arctanh, lambda x, _out: 1 / ((1 - x) * (1 + x)), domain=INSIDE_ONE, complex=True)
