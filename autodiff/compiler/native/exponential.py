"""Exponentials, logarithms and the functions made of them, without branches.

Exponentials write x = k ln 2 + r with |r| <= ln 2 / 2. Logarithms write x = 2^k (1 + f) with 1 + f between sqrt(1/2)
and sqrt(2), and use log(1 + f) = 2 atanh(s) for s = f / (2 + f). Terms that look like zero are rounding errors.
"""

import math
from fractions import Fraction

from autodiff.compiler.native import polynomials
from autodiff.compiler.native.assembler import IrValue, at_least, at_most, fma, where
from autodiff.compiler.native.foreign import patch_from_c
from autodiff.compiler.native.precision import (
    LN2,
    LN10,
    copysign,
    exact_product,
    exact_sum,
    horner,
    layout,
    polynomial,
    power_of_two,
    scale,
    split_for,
)


def _saturation(x: IrValue) -> int:
    """A power of two beyond which every result has overflowed or is zero."""
    return layout(x).bias + layout(x).fraction + 4


def _clamp(x: IrValue, limit: float) -> IrValue:
    return at_most(at_least(x, -limit), limit)


def _reduce(x: IrValue) -> tuple[IrValue, IrValue, float]:
    """k, r and c such that x = k ln 2 + r + k c, where r is exact and c is tiny."""
    high, low = split_for(x, LN2)
    k = fma(x, float(1 / LN2), layout(x).rounder) - layout(x).rounder
    return k, fma(k, -high, x), -low


def _exp_tail(r: IrValue, r_low: IrValue) -> IrValue:
    """exp(r + r_low) - 1 - r."""
    tail = r * r * polynomial(r, polynomials.EXP)
    return fma(r_low, r + tail, r_low) + tail


def exp(x: IrValue) -> IrValue:
    k, r, c = _reduce(_clamp(x, _saturation(x) * float(LN2)))
    r = fma(k, c, r)
    return scale(fma(r * r, polynomial(r, polynomials.EXP), r) + 1, k)


def _long_exp(x: IrValue, x_low: IrValue | float) -> tuple[IrValue, IrValue, IrValue]:
    """k, high and low such that exp(x + x_low) = 2^k (high + low)."""
    k, r, c = _reduce(_clamp(x, _saturation(x) * float(LN2)))
    high, low = exact_sum(r.like(1), r)
    return k, high, low + _exp_tail(r, fma(k, c, x_low))


def exp2(x: IrValue) -> IrValue:
    x = _clamp(x, _saturation(x))
    k = (x + layout(x).rounder) - layout(x).rounder
    r = x - k
    return scale(fma(r, polynomial(r, polynomials.EXP2), 1), k)


def expm1(x: IrValue) -> IrValue:
    form = layout(x)
    k, r, c = _reduce(at_most(at_least(x, -form.fraction), (form.bias + 1.25) * float(LN2)))
    # Work with half the result, since 2^k overflows a little before the result does.
    half = power_of_two(k - 1)
    result = 2 * fma(half, _exp_tail(r, k * c), fma(half, r, half - 0.5))
    return where(abs(x) < 2.0 ** -(form.fraction + 2), x, result)


def tanh(x: IrValue) -> IrValue:
    """e / (e + 2) for e = expm1(2 |x|), and one Newton step that takes in the rounding of both."""
    k, r, c = _reduce(2 * at_most(abs(x), 0.4 * layout(x).fraction + 1))
    whole = power_of_two(k)
    e, e_low = exact_sum(fma(whole, r, whole - 1), whole * fma(r * r, polynomial(r, polynomials.EXP), k * c))
    inverse = 1 / (e + 2)
    quotient = e * inverse
    remainder = fma(-quotient, e, fma(quotient, -2, e)) + fma(-quotient, e_low, e_low)
    return copysign(fma(remainder, inverse, quotient), x)


def _hyperbolic(x: IrValue, sign: int) -> IrValue:
    """(exp(|x|) + sign exp(-|x|)) / 2, from the even and odd parts of exp(r)."""
    k, r, c = _reduce(at_most(abs(x), _saturation(x) * float(LN2)))
    square, r_low, coefficients = r * r, k * c, polynomials.EXP[x.type.bits]
    even = square * horner(square, coefficients[::2])
    odd = square * r * horner(square, coefficients[1::2])
    even, odd = fma(r_low, r + odd, even), fma(r_low, even, r_low) + odd
    mirror = sign * power_of_two(-2 * at_most(k, layout(x).fraction))
    (of_even, lost), of_odd = exact_sum(r.like(1), mirror), 1 - mirror
    return scale(fma(of_odd, r, of_even) + fma(of_even, even, fma(of_odd, odd, lost)), k - 1)


def sinh(x: IrValue) -> IrValue:
    return where(abs(x) < 2.0 ** -layout(x).fraction, x, copysign(_hyperbolic(x, -1), x))


def cosh(x: IrValue) -> IrValue:
    return _hyperbolic(x, 1)


def expit(x: IrValue) -> IrValue:
    e = exp(-abs(x))
    numerator, inverse = where(x < 0, e, 1), 1 / (1 + e)
    quotient = numerator * inverse
    return fma(fma(-quotient, e, numerator - quotient), inverse, quotient)


def erf(x: IrValue) -> IrValue:
    size = abs(x)
    near = fma(size, polynomial(size * size, polynomials.ERF), size)
    far = 1 - exp(polynomial(at_most(size, 6) - 1, polynomials.LOG_ERFC))
    return copysign(where(size < 1, near, far), x)


def _split_normal(x: IrValue) -> tuple[IrValue, IrValue]:
    """k and f for a positive normal number."""
    form = layout(x)
    root_half = x.like(math.sqrt(0.5)).to_bits()
    shifted = x.to_bits() + (x.like(1).to_bits() - root_half)
    # Through the bits, because only AVX-512 converts vectors of 64-bit integers.
    k = ((shifted >> form.fraction) | x.like(form.rounder).to_bits()).to_float() - (form.rounder + form.bias)
    return k, ((shifted & (2**form.fraction - 1)) + root_half).to_float() - 1


def _split_positive(x: IrValue) -> tuple[IrValue, IrValue]:
    form = layout(x)
    subnormal = x < 2.0 ** (1 - form.bias)
    k, f = _split_normal(where(subnormal, x * 2.0**form.fraction, x))
    return where(subnormal, k - form.fraction, k), f


def _log_of_parts(k: IrValue, f: IrValue, extra: IrValue | None = None) -> IrValue:
    """k ln 2 + log(1 + f), plus a tiny `extra`."""
    high, low = split_for(k, LN2)
    s = f / (2 + f)
    square = s * s
    small = k * low if extra is None else fma(k, low, extra)
    return fma(k, high, f) + fma(s, fma(square, polynomial(square, polynomials.LOG), -f), small)


def _with_log_limits(x: IrValue, result: IrValue) -> IrValue:
    """`result` where x is positive and finite, else what a logarithm of x gives."""
    return where(x > 0, where(x < math.inf, result, x), where(x.equals(0), x.like(-math.inf), math.nan))


def log(x: IrValue) -> IrValue:
    return _with_log_limits(x, _log_of_parts(*_split_positive(x)))


def _log1p(x: IrValue, x_low: IrValue | None = None) -> IrValue:
    total = 1 + x
    lost = x - (total - 1)
    return _log_of_parts(*_split_normal(total), (lost if x_low is None else lost + x_low) / total)


def log1p(x: IrValue) -> IrValue:
    return where(x.equals(0), x, _with_log_limits(1 + x, _log1p(x)))


def arctanh(x: IrValue) -> IrValue:
    return copysign(0.5 * (log1p(abs(x)) - log1p(-abs(x))), x)


def _area(size: IrValue, first: IrValue, second: IrValue, small: IrValue) -> IrValue:
    """log(1 + first + second + small), or where the square of `size` may have overflowed, log(2 size)."""
    huge = size > 2.0 ** layout(size).fraction
    total, lost = exact_sum(first, second)
    found = _log1p(where(huge, size, total), where(huge, 0, lost + small)) + where(huge, float(LN2), size.like(0))
    return where(size < math.inf, found, size)


def arcsinh(x: IrValue) -> IrValue:
    root = fma(x, x, 1).intrinsic("sqrt")
    rise = root - 1
    return copysign(_area(abs(x), abs(x), rise, fma(-rise, rise, fma(x, x, -2 * rise)) / (2 * root)), x)


def arccosh(x: IrValue) -> IrValue:
    square = fma(x, x, -1)
    root = square.intrinsic("sqrt")
    return where(
        x > 1, _area(x, root, x - 1, fma(-root, root, square) / (2 * root)), where(x.equals(1), 0, x.like(math.nan))
    )


def cbrt(x: IrValue) -> IrValue:
    """A guess from the logarithm, and one step of Newton's method."""
    size = abs(x)
    root = exp(_log_of_parts(*_split_positive(size)) * (1 / 3))
    square, square_low = exact_product(root, root)
    inverse = 1 / square
    quotient = size * inverse
    gap = fma(fma(-root, square_low, fma(-quotient, square, size)), inverse, quotient - root)
    return where((size > 0) & (size < math.inf), copysign(fma(gap, 1 / 3, root), x), x)


def _long_log(x: IrValue) -> tuple[IrValue, IrValue]:
    """log(x) as a sum of two floats, with some ten bits more than one holds."""
    k, f = _split_positive(x)
    inverse = 1 / (2 + f)
    s = f * inverse
    s_low = fma(-s, f, fma(s, -2, f)) * inverse
    square, square_low = exact_product(s, s)
    cube, cube_low = exact_product(square, s)
    third, third_low = split_for(x, Fraction(2, 3))
    term, term_low = exact_product(cube, third)
    term_low = fma(fma(square_low, s, cube_low), third, fma(cube, third_low, term_low))
    ln2, ln2_low = split_for(x, LN2, spare_bits=_saturation(x).bit_length())
    high, first_error = exact_sum(k * ln2, 2 * s)
    high, second_error = exact_sum(high, term)
    # The slope of 2 atanh(s) is 2 (1 + s^2 + s^4 + ...).
    small = fma(2 * s_low, fma(square, square, square) + 1, term_low) + (first_error + second_error)
    return exact_sum(high, fma(cube * square, polynomial(square, polynomials.LONG_LOG), fma(k, ln2_low, small)))


def _log_in_base(x: IrValue, log_of_base: Fraction) -> IrValue:
    """Rounds only once, so that the logarithm of a power of the base is a whole number."""
    factor, factor_low = split_for(x, 1 / log_of_base)
    high, low = _long_log(x)
    return _with_log_limits(x, fma(high, factor, fma(high, factor_low, low * factor)))


def log2(x: IrValue) -> IrValue:
    return _log_in_base(x, LN2)


def log10(x: IrValue) -> IrValue:
    return _log_in_base(x, LN10)


def power(x: IrValue, y: IrValue) -> IrValue:
    size = abs(x)
    if x.type.bits == 32:
        logarithm = _log_of_parts(*_split_normal(size.cast("fpext", "double")))
        result = exp(y.cast("fpext", "double") * logarithm).cast("fptrunc", "float")
    else:
        high, low = _long_log(size)
        exponent, error = exact_product(y, high)
        k, high, low = _long_exp(exponent, _clamp(fma(y, low, error), 2.0**-30))
        result = scale(high + low, k)
    result = where(x.equals(0), where(y > 0, 0, where(y < 0, math.inf, x.like(1))), result)
    whole, half = y.intrinsic("floor").equals(y), 0.5 * y
    result = where(whole & (half.intrinsic("floor") < half), copysign(result, x), result)
    result = where((x < 0) & ~whole, math.nan, result)
    return patch_from_c(result, ~((size < math.inf) & (abs(y) < 2.0**100)), "power", x, y)


def logaddexp(x: IrValue, y: IrValue) -> IrValue:
    larger, smaller = at_least(x, y), at_most(y, x)
    gap = smaller - larger
    taken = smaller - gap
    gap_low = (smaller - (gap + taken)) + (taken - larger)
    # Infinities make NaN of the gap, or of its rounding error.
    k, high, low = _long_exp(where(x.equals(y), 0, gap), where(abs(gap_low) < 2.0**-10, gap_low, 0))
    high, low = exact_sum(high, low)
    e = scale(high, k)
    return larger + where(e > 0, _log1p(e, e * low / high), e)
