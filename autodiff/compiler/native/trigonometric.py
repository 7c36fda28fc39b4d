"""Circular functions, their inverses, `fmod` and `hypot`.

An angle is reduced to x = k pi / 2 + r with |r| <= pi / 4. The rare angles too large for that go to the C library.
"""

import math

from autodiff.compiler.native import polynomials
from autodiff.compiler.native.assembler import IrValue, at_least, at_most, fma, where
from autodiff.compiler.native.foreign import patch_from_c
from autodiff.compiler.native.precision import PI, copysign, exact_sum, layout, polynomial, split, split_for

# By the bits of the float. Below these, k has at most 20 bits and is rounded well enough.
_LARGEST_ANGLE = {32: 2.0**16, 64: 2.0**20}


def _reduce(x: IrValue) -> tuple[IrValue, IrValue, IrValue]:
    """An integer with the low bits of k, and r as a sum of two floats."""
    rounded = fma(x, float(2 / PI), layout(x).rounder)
    k = rounded - layout(x).rounder
    if x.type.bits == 32:
        first, second = split(PI / 2, 53, 53)
        k = k.cast("fpext", "double")
        wide = fma(k, -second, fma(k, -first, x.cast("fpext", "double")))
        r = wide.cast("fptrunc", "float")
        return rounded.to_bits(), r, (wide - r.cast("fpext", "double")).cast("fptrunc", "float")
    # The second part is short so that its product with k is exact.
    first, second, third = split(PI / 2, 53, 33, 53)
    r, r_low = exact_sum(fma(k, -first, x), k * -second)
    return rounded.to_bits(), r, fma(k, -third, r_low)


def _tails(r: IrValue, r_low: IrValue) -> tuple[IrValue, IrValue]:
    """sin(r + r_low) - r and cos(r + r_low) - 1."""
    square = r * r
    sine = fma(r * square, polynomial(square, polynomials.SIN), r_low * fma(square, -0.5, 1))
    return sine, fma(square, fma(square, polynomial(square, polynomials.COS), -0.5), -r * r_low)


def _sine(x: IrValue, quarter_turns: int) -> IrValue:
    quadrant, r, r_low = _reduce(x)
    quadrant = quadrant + quarter_turns
    sine, cosine = _tails(r, r_low)
    size = where((quadrant & 1).equals(0), r + sine, 1 + cosine)
    return (size.to_bits() ^ ((quadrant >> 1) << (x.type.bits - 1))).to_float()


def _with_large_angles(result: IrValue, name: str, x: IrValue) -> IrValue:
    return patch_from_c(result, abs(x) > _LARGEST_ANGLE[x.type.bits], name, x)


def sin(x: IrValue) -> IrValue:
    return _with_large_angles(where(x.equals(0), x, _sine(x, 0)), "sin", x)


def cos(x: IrValue) -> IrValue:
    return _with_large_angles(_sine(x, 1), "cos", x)


def tan(x: IrValue) -> IrValue:
    quadrant, r, r_low = _reduce(x)
    sine_tail, cosine_tail = _tails(r, r_low)
    sine, cosine = exact_sum(r, sine_tail), exact_sum(r.like(1), cosine_tail)
    even = (quadrant & 1).equals(0)
    top, top_low = (where(even, s, -c) for s, c in zip(sine, cosine))
    bottom, bottom_low = (where(even, c, s) for s, c in zip(sine, cosine))
    inverse = 1 / bottom
    quotient = top * inverse
    remainder = fma(-quotient, bottom, top) + fma(-quotient, bottom_low, top_low)
    return _with_large_angles(where(x.equals(0), x, fma(remainder, inverse, quotient)), "tan", x)


def _first_quadrant(rise: IrValue, run: IrValue) -> tuple[IrValue, IrValue]:
    """j and t such that the angle of a point with no negative coordinate is j pi / 4 + atan(t), and |t| <= 1/2."""
    # Within a factor of two, the difference is exact. Halving keeps the sum finite.
    level = rise.equals(run)
    diagonal, steep = ((2 * rise > run) & (2 * run > rise)) | (level & (rise > 0)), rise > run
    shrink = where(rise > 1, rise.like(0.5), 1)
    top = where(diagonal, (rise - run) * shrink, where(steep, -run, rise))
    bottom = where(diagonal, fma(rise, shrink, run * shrink), where(steep, rise, run))
    return where(diagonal, 1, where(steep, rise.like(2), 0)), where(level, 0, top / bottom)


def _angle(eighth_turns: IrValue, t: IrValue) -> IrValue:
    eighth, eighth_low = split_for(t, PI / 4, spare_bits=2)
    high, low = exact_sum(eighth_turns * eighth, t)
    square = t * t
    return high + fma(t * square, polynomial(square, polynomials.ARCTAN), fma(eighth_turns, eighth_low, low))


def arctan(x: IrValue) -> IrValue:
    return copysign(_angle(*_first_quadrant(abs(x), x.like(1))), x)


def arctan2(y: IrValue, x: IrValue) -> IrValue:
    eighth_turns, t = _first_quadrant(abs(y), abs(x))
    left = x.to_bits() < 0
    return copysign(_angle(where(left, 4 - eighth_turns, eighth_turns), where(left, -t, t)), y)


def _small_arcsine(x: IrValue) -> tuple[IrValue, IrValue, IrValue]:
    """Whether |x| > 1/2; t, which is then sin(acos(|x|) / 2) and else |x|; and asin(t) - t."""
    size = abs(x)
    far, square = size > 0.5, at_most(fma(size, -0.5, 0.5), x * x)
    t = where(far, square.intrinsic("sqrt"), size)
    return far, t, t * square * polynomial(square, polynomials.ARCSIN)


def arcsin(x: IrValue) -> IrValue:
    (far, t, tail), (quarter, quarter_low) = _small_arcsine(x), split_for(x, PI / 2)
    high, low = exact_sum(x.like(quarter), -2 * t)
    return copysign(where(far, high + fma(tail, -2, low + quarter_low), t + tail), x)


def arccos(x: IrValue) -> IrValue:
    (far, t, tail), (quarter, quarter_low) = _small_arcsine(x), split_for(x, PI / 2)
    quarter_turns = where(far, where(x < 0, 2, x.like(0)), 1)
    factor = copysign(where(far, 2, x.like(1)), where(far, x, -x))
    return fma(quarter_turns, quarter, fma(factor, t, fma(factor, tail, quarter_turns * quarter_low)))


def fmod(x: IrValue, y: IrValue) -> IrValue:
    """Exact, as a remainder is a float. The rounded quotient can only be too large, and only by one."""
    size, period = abs(x), abs(y)
    turns = (size / period).intrinsic("trunc")
    rest = fma(-turns, period, size)
    found = copysign(where(rest < 0, fma(1 - turns, period, size), rest), x)
    return patch_from_c(found, ~((turns < 2.0 ** layout(x).fraction) & (period < math.inf)), "fmod", x, y)


def hypot(x: IrValue, y: IrValue) -> IrValue:
    x, y, bias = abs(x), abs(y), layout(x).bias
    large, small = at_least(x, y), at_most(y, x)
    # Move the squares away from overflow and from the subnormals.
    edge, step = 2.0 ** (bias // 3), 2.0 ** (3 * bias // 4)
    huge, tiny = large > edge, large < 1 / edge
    factor = where(huge, 1 / step, where(tiny, step, x.like(1)))
    large, small = large * factor, small * factor
    result = fma(large, large, small * small).intrinsic("sqrt") * where(huge, step, where(tiny, 1 / step, x.like(1)))
    return where(x.equals(math.inf) | y.equals(math.inf), math.inf, result)
