"""What the math functions share: a float's layout, polynomials, and numbers held as the sum of two floats."""

import math
from fractions import Fraction
from typing import NamedTuple

from autodiff.compiler.native.assembler import INT32, IrValue, Type, fma

LN2 = Fraction("0.69314718055994530941723212145817656807550013436025525412068")
LN10 = Fraction("2.30258509299404568401799145468436420760110148862877297603333")
PI = Fraction("3.14159265358979323846264338327950288419716939937510582097494")


class FloatFormat(NamedTuple):
    """The bits of a float's fraction, and the bias of its exponent."""

    fraction: int
    bias: int

    @property
    def rounder(self) -> float:
        """Adding this to a small float rounds it to an integer, which is then in the low bits of the sum."""
        return 1.5 * 2**self.fraction


def layout(x: IrValue) -> FloatFormat:
    return FloatFormat(52, 1023) if x.type.bits == 64 else FloatFormat(23, 127)


def split(constant: Fraction, *bits: int) -> list[float]:
    """Floats with these numbers of significant bits, whose sum is nearest to the constant."""
    parts = []
    for precision in bits:
        unit = Fraction(2) ** (math.frexp(constant)[1] - precision)
        parts.append(float(round(constant / unit) * unit))
        constant -= Fraction(parts[-1])
    return parts


def split_for(x: IrValue, constant: Fraction, spare_bits: int = 0) -> list[float]:
    """A constant as two floats like `x`. The first times an integer of `spare_bits` bits is exact."""
    precision = layout(x).fraction + 1
    return split(constant, precision - spare_bits, precision)


def horner(x: IrValue, coefficients: list[float]) -> IrValue:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


def polynomial(x: IrValue, table: dict[int, list[float]]) -> IrValue:
    """Even and odd powers run side by side, which halves the wait in a sequential loop; the last step rounds once."""
    first, *rest = table[x.type.bits]
    if len(rest) < 4:
        return horner(x, [first, *rest])
    square = x * x
    return fma(fma(horner(square, rest[1::2]), x, horner(square, rest[::2])), x, first)


def exact_sum(large: IrValue, small: IrValue) -> tuple[IrValue, IrValue]:
    """The rounded sum and its error. `large` must be zero or have no lower exponent than `small`."""
    total = large + small
    return total, (large - total) + small


def exact_product(x: IrValue, y: IrValue | float) -> tuple[IrValue, IrValue]:
    """The rounded product and its error."""
    product = x * y
    return product, fma(x, y, -product)


def power_of_two(k: IrValue) -> IrValue:
    """2^k for an integer-valued float within the normal exponents."""
    form = layout(k)
    return ((k + (form.rounder + form.bias)).to_bits() << form.fraction).to_float()


def scale(x: IrValue, k: IrValue) -> IrValue:
    """x 2^k for `x` near 1, rounded once even where it overflows or is subnormal."""
    if x.function.module.host.has("avx512f") and (
        x.type.width == 1 or x.type.width * x.type.bits in (512, 1024, 2048, 4096)
    ):
        return _scale_by_instruction(x, k)
    half = fma(k, 0.5, layout(k).rounder) - layout(k).rounder
    return x * power_of_two(half) * power_of_two(k - half)


def _scale_by_instruction(x: IrValue, k: IrValue) -> IrValue:
    if x.type.width * x.type.bits > 512:
        half = x.type.width // 2
        low, high = (_scale_by_instruction(x.lanes(start, half), k.lanes(start, half)) for start in (0, half))
        return low.lanes(0, 2 * half, high)
    function, scalar, letter = x.function, x.type.width == 1, "d" if x.type.bits == 64 else "s"
    name = f"@llvm.x86.avx512.mask.scalef.{f's{letter}' if scalar else f'p{letter}.512'}"
    wide, k = (x.splat(128 // x.type.bits), k.splat(128 // x.type.bits)) if scalar else (x, k)
    every_lane, current_rounding = function.constant(Type(f"i{max(x.type.width, 8)}"), -1), function.constant(INT32, 4)
    result = function.external(wide.type, name, wide, k, wide, every_lane, current_rounding)
    return function.emit(x.type, f"extractelement {result}, i32 0") if scalar else result


def copysign(size: IrValue, sign: IrValue) -> IrValue:
    return size.intrinsic("copysign", sign)
