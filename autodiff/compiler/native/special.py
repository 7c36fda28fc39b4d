"""The special functions of statistics. `float32` is computed in double precision, which leaves only one rounding."""

import math
from collections.abc import Callable
from fractions import Fraction
from functools import wraps

from autodiff.compiler.native import polynomials
from autodiff.compiler.native.assembler import IrValue, at_most, fma, where
from autodiff.compiler.native.exponential import exp, log, log1p
from autodiff.compiler.native.foreign import patch_from_c
from autodiff.compiler.native.precision import exact_product, horner, polynomial, split_for

BERNOULLI = [1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510]  # B(2), B(4), ...
_STIRLING = 8  # from here up, Stirling's series converges far enough
_DIGAMMA_ZERO = Fraction("1.461632144968362341262659542325721328468196")
_PIVOT = 3.0


def _in_double(formula: Callable[[IrValue], IrValue]) -> Callable[[IrValue], IrValue]:
    @wraps(formula)
    def widened(x: IrValue) -> IrValue:
        return formula(x) if x.type.bits == 64 else formula(x.cast("fpext", "double")).cast("fptrunc", "float")

    return widened


def _descent(x: IrValue, floor: float) -> tuple[IrValue, IrValue, IrValue]:
    """x - n for the least n that brings it below `floor` + 1; (x - 1) ... (x - n); and that product's derivative."""
    product, slope = x.like(1), x.like(0)
    for _ in range(int(_STIRLING - floor - 0.5)):
        steps, x = x >= floor + 1, where(x >= floor + 1, x - 1, x)
        product, slope = where(steps, product * x, product), where(steps, fma(slope, x, product), slope)
    return x, product, slope


def _for_positive(found: IrValue, name: str, x: IrValue) -> IrValue:
    return patch_from_c(found, (x < 1e-300) | (x > 1e300), name, x)


@_in_double
def gammaln(x: IrValue) -> IrValue:
    y, product, _ = _descent(x, 1.5)
    t = where(x < 0.5, x, where(x < 1.5, x - 1, y - 2))
    is_own = (x >= _STIRLING) | (x < 1.5)
    logarithm, inverse = log(where(x < 0.5, fma(x, x, x), where(is_own, x, product))), 1 / x
    near = fma(t, polynomial(t, polynomials.GAMMALN), where(x < 1.5, 0 - logarithm, logarithm))
    series = horner(inverse * inverse, [b / (2 * k * (2 * k - 1)) for k, b in enumerate(BERNOULLI, 1)])
    far = fma(x - 0.5, logarithm - 1, fma(series, inverse, (math.log(2 * math.pi) - 1) / 2))
    return _for_positive(where(x < _STIRLING, near, far), "gammaln", x)


@_in_double
def psi(x: IrValue) -> IrValue:
    (y, product, slope), (zero, zero_low) = _descent(x, 1), split_for(x, _DIGAMMA_ZERO)
    is_between = (x >= 1) & (x < _STIRLING)
    ratio, past_one = where(is_between, slope, 1) / where(is_between, product, x), where(x < 1, x, y - 1)
    factor = polynomial(past_one - 0.5, polynomials.DIGAMMA)
    near = fma((past_one - (zero - 1)) - zero_low, factor, where(x < 1, -ratio, ratio))
    series = horner(ratio * ratio, [b / (2 * k) for k, b in enumerate(BERNOULLI, 1)])
    return _for_positive(where(x < _STIRLING, near, fma(-ratio, fma(series, ratio, 0.5), log(x))), "psi", x)


def _erfcx_of_size(x: IrValue) -> IrValue:
    inverse = 1 / (abs(x) + _PIVOT)
    return polynomial(fma(inverse, -2 * _PIVOT, 1), polynomials.ERFCX) * inverse


def _exp_of_square(x: IrValue, factor: float) -> IrValue:
    """exp(factor x^2), with the square's rounding error taken in. `factor` is a power of two."""
    size = at_most(abs(x), 64)
    high, low = exact_product(size, size * factor)
    return exp(high) * (1 + low)


@_in_double
def erfcx(x: IrValue) -> IrValue:
    right = _erfcx_of_size(x)
    return where(x.equals(0), 1, where(x < 0, 2 * _exp_of_square(x, 1) - right, right))


def _erfc(x: IrValue, square_factor: float) -> IrValue:
    """erfc(x sqrt(square_factor))."""
    tail = _erfcx_of_size(x * math.sqrt(square_factor)) * _exp_of_square(x, -square_factor)
    return where(x.equals(0), 1, where(x < 0, 2 - tail, tail))


@_in_double
def erfc(x: IrValue) -> IrValue:
    return _erfc(x, 1)


@_in_double
def ndtr(x: IrValue) -> IrValue:
    return 0.5 * _erfc(-x, 0.5)


@_in_double
def log_ndtr(x: IrValue) -> IrValue:
    factor = 0.5 * _erfcx_of_size(x * math.sqrt(0.5))
    return where(x < 0, fma(x, x * -0.5, log(factor)), log1p(-factor * _exp_of_square(x, -0.5)))


SPECIAL_FORMULAS = {each.__name__: each for each in (gammaln, psi, erfcx, erfc, ndtr, log_ndtr)}
