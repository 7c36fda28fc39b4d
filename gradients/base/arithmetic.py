"""Python's arithmetic, comparison and bitwise operators, casts, and the parts of a complex number."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from gradients.constants import is_eager as is_eager
from gradients.constants import stop_gradient as stop_gradient
from gradients.declare import composite, elementwise
from gradients.families import Elementwise
from gradients.families.elementwise import everywhere
from gradients.op import Flags
from gradients.traced import Array, Operand, Spec, dtype_of, is_complex, may_vary

POSITIVE = (0.3, 2.5)


def _nonzero_constant(at: int, g: Any, needed: Flags, operands: Any, out: Any, thorough: bool) -> Any:
    """A product does not depend on one factor where the other is a constant zero."""
    other = operands[1 - at]
    return other != 0 if thorough and not needed[1 - at] and not may_vary(other) else None


def _nonzero_numerator(at: int, g: Any, needed: Flags, operands: Any, out: Any, thorough: bool) -> Any:
    return _nonzero_constant(at, g, needed, operands, out, thorough) if at == 1 else None


def _power_in_base(x: Operand, y: Operand, out: Spec) -> Array:
    if type(y) in (int, float):
        return 0.0 if y == 0 else y * (x if y == 2 else x ** (y - 1))
    y = cast(y, out.dtype)
    # x**0 is flat at 0 too. Elsewhere the exponent must stay y - 1, or the mixed second derivative is lost.
    return y * x ** np.where((y == 0) & (x == 0), 1, y - 1)


def _power_in_exponent(x: Operand, y: Spec, out: Array) -> Array:
    x = cast(x, out.dtype)
    return out * np.log(np.where(x != 0 if is_complex(out) else (x > 0) & (out != 0), x, 1))


def _power_centre(x: Operand, y: Operand, out: Spec) -> Array:
    if isinstance(y, Spec):  # Only the exponent is differentiated.
        return np.False_
    return (x == 0) & (np.real(y) > 0) & (np.real(y) % 2 == 0)


_SUMMING: dict[str, Any] = {"cheap": True, "keeps_integers": True, "python_counts_bools": True}

add = elementwise(np.add, 1, 1, complex=True, operator=operator.add, python_grows=True, **_SUMMING)
subtract = elementwise(np.subtract, 1, -1, complex=True, operator=operator.sub, python_grows=True, **_SUMMING)
negative = elementwise(np.negative, -1, complex=True, operator=operator.neg, **_SUMMING)
positive = elementwise(np.positive, 1, complex=True, **_SUMMING)
multiply = elementwise(
    np.multiply,
    lambda g, _x, y, _out: g * y,
    lambda g, x, _y, _out: g * x,
    complex=True,
    operator=operator.mul,
    depends=_nonzero_constant,
    overflows=everywhere,
    cheap=True,
    scales=True,
    keeps_integers=True,
    python_grows=True,
)
divide = elementwise(
    np.divide,
    lambda g, _x, y, _out: g / y,
    lambda g, _x, y, out: -(g * out / y),
    domain=[(-2, 2), POSITIVE],
    complex=True,
    operator=operator.truediv,
    depends=_nonzero_numerator,
    overflows=lambda at, x, y: at == 0 or y != 0,
    cheap=True,
    scales=True,
    python_raises=True,
)
divide.also_read((False, True), 0)  # For `_nonzero_numerator`: 0 / y does not depend on y.
power = elementwise(
    np.power,
    _power_in_base,
    _power_in_exponent,
    domain=[POSITIVE, (-2, 2)],
    complex=True,
    operator=operator.pow,
    centre=_power_centre,
    overflows=lambda at, x, y: at == 1 or x != 0,
    root=1,
    python_raises=True,
)
_DIVIDING: dict[str, Any] = {"jumps": True, "keeps_integers": True, "python_raises": True}
remainder = elementwise(np.remainder, 1, lambda x, y, _out: -(x // y), domain=[(2.1, 2.9), (1.0, 1.04)], **_DIVIDING)
floor_divide = elementwise(np.floor_divide, 0, 0, **_DIVIDING)
conjugate = elementwise(np.conjugate, lambda g, _x, _out: np.conjugate(g), complex=True, cheap=True)

less = elementwise(np.less, 0, 0, operator=operator.lt, cheap=True)
less_equal = elementwise(np.less_equal, 0, 0, operator=operator.le, cheap=True)
greater = elementwise(np.greater, 0, 0, operator=operator.gt, cheap=True)
greater_equal = elementwise(np.greater_equal, 0, 0, operator=operator.ge, cheap=True)
equal = elementwise(np.equal, 0, 0, operator=operator.eq, cheap=True)
not_equal = elementwise(np.not_equal, 0, 0, operator=operator.ne, cheap=True)

for _logical in (np.logical_and, np.logical_or, np.logical_not, np.bitwise_and, np.bitwise_or):
    elementwise(_logical, *[0] * _logical.nin, cheap=True)
elementwise(np.invert, 0, cheap=True, python_counts_bools=True)
for _flat in (np.logical_xor, np.bitwise_xor, np.left_shift, np.right_shift):
    elementwise(_flat, 0, 0)
for _step in (np.signbit, np.floor, np.ceil, np.trunc, np.rint):
    elementwise(_step, 0)
# No small change of a number makes it finite or not.
elementwise(np.isnan, 0, jumps=False, cheap=True)
elementwise(np.isinf, 0, jumps=False)
elementwise(np.isfinite, 0, jumps=False)


def _part_dtypes(x: Any) -> tuple[np.dtype, ...]:
    return dtype_of(x), dtype_of(x).type(0).real.dtype


astype = Elementwise(
    "astype",
    lambda x, dtype: x.astype(dtype) if type(x) is np.ndarray else np.asarray(x).astype(dtype)[()],
    lambda g, _x, _out, dtype: g,
    dtypes=lambda x, dtype: (dtype_of(x), dtype),
    cheap=True,
)
real = Elementwise("real", np.real, 1, dtypes=_part_dtypes, cheap=True)
imag = Elementwise("imag", np.imag, lambda _x, _out: -1j, dtypes=_part_dtypes, cheap=True)


def cast(x: Operand, dtype: Any) -> Array:
    """`x` in `dtype`: itself if it has that already, and its real part if `dtype` is real."""
    if getattr(x, "dtype", False) is not False and x.dtype == dtype:
        return x
    dtype = np.dtype(dtype)
    return cast(real(x), dtype) if is_complex(x) and dtype.kind in "fiu" else astype(x, dtype=dtype)


def require_castable(x: Operand, dtype: Any, casting: Any) -> None:
    """Raise unless NumPy's rule of `casting` lets `x` become `dtype`."""
    source = x.dtype if hasattr(x, "dtype") else np.result_type(x, dtype)
    if not np.can_cast(source, dtype, casting):
        raise TypeError(f"Cannot cast array data from {source!r} to {np.dtype(dtype)!r} by the rule {casting!r}")


def cast_safely(x: Operand, dtype: Any, casting: Any) -> Array:
    require_castable(x, dtype, casting)
    return cast(x, dtype)


@composite(np.real, handles=True, sample=lambda f, draw: f(draw.array(complex=True)))
def real_part(val: Array) -> Array:
    return real(val) if is_complex(val) else val


@composite(np.imag, handles=True, sample=lambda f, draw: f(draw.array(complex=True)))
def imaginary_part(val: Array) -> Array:
    return imag(val) if is_complex(val) else np.zeros(val.shape, val.dtype)[()]
