"""Elementwise ops that choose between their operands, and the conventions at their kinks."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import numpy as np

from gradients.arrays import promoted
from gradients.base.arithmetic import cast
from gradients.base.indexing import nonzero_indices
from gradients.base.masking import fast_where
from gradients.declare import composite, elementwise
from gradients.families import Elementwise
from gradients.families.elementwise import everywhere
from gradients.traced import Array, Operand, Spec, dtype_of, is_complex, may_vary, shape_of


def _where_dtypes(condition: Any, x: Any, y: Any) -> tuple[np.dtype, ...]:
    dtype = promoted(x, y)
    return np.dtype(bool), dtype, dtype, dtype


where: Elementwise = Elementwise(
    "where",
    fast_where,
    0,
    lambda g, condition, _x, _y, _out: where(condition, g, 0),
    lambda g, condition, _x, _y, _out: where(condition, 0, g),
    depends=lambda at, g, needed, operands, out, thorough: operands[0] if at == 1 else np.logical_not(operands[0]),
    dtypes=_where_dtypes,
    cheap=True,
    keeps_integers=True,
)


@composite(
    np.where,
    gives_array=True,
    sample=lambda f, draw: f(draw.mask((2, 3)), draw.array((3,), complex=True), draw.array((2, 1))),
)
def choose_by_mask(condition: Array, *branches: Operand) -> Any:
    mask = cast(condition, bool)
    return where(mask, *branches) if branches else nonzero_indices(mask)


def _undefined(g: Any, value: Spec, x: Spec, at: Array, out: Spec) -> Array:
    return kink(where(at, np.nan, 0.0), g, at)  # That times `g`, in a form that never reads `g`.


def _evaluate_kink(value: Any, x: Any, at: Any) -> Any:
    shapes = shape_of(value), shape_of(x), shape_of(at)
    return value if shapes[0] == shapes[1] == shapes[2] else np.broadcast_to(value, np.broadcast_shapes(*shapes))[()]


kink: Elementwise = Elementwise(
    "kink",
    _evaluate_kink,
    1,
    _undefined,
    0,
    depends=lambda at, g, needed, operands, out, thorough: operands[2],
    dtypes=lambda *operands: (*map(dtype_of, operands), dtype_of(operands[0])),
    cheap=True,
)


MARKS_KINKS = ContextVar("marks_kinks", default=True)
"""False only for a caller who knows that the function stays on each kink that it meets, as `abs(x - x)` does."""


def convention(slope: Array, x: Array, at: Callable[[], Array]) -> Array:
    """`slope`, marked as only a convention where `at()`: there its own derivative in `x` is NaN, not zero."""
    return kink(slope, x, at()) if may_vary(x) and MARKS_KINKS.get() else slope


def _at_zero(x: Array, out: Any) -> Array:
    return x == 0


def _absolute_slope(x: Array, out: Spec) -> Array:
    slope = np.conjugate(x) / where(x == 0, 1, np.abs(x)) if is_complex(x) else sign(x)
    return convention(slope, x, lambda: x == 0)


def _sign_slope(g: Array, x: Array, out: Array) -> Array:
    if not is_complex(x):
        return None
    return where(x == 0, 0, (g - np.conjugate(g * out * out)) / (2 * np.abs(x)))


sign = elementwise(np.sign, _sign_slope, domain=(0.3, 2.0), complex=True, jumps=True, cheap=True)
absolute = elementwise(
    np.absolute, _absolute_slope, complex=True, operator=abs, centre=_at_zero, cheap=True, keeps_integers=True
)
elementwise(np.fabs, _absolute_slope, centre=_at_zero)
square = elementwise(
    np.square,
    lambda g, x, _out: g * 2.0 * x,
    complex=True,
    centre=_at_zero,
    overflows=everywhere,
    cheap=True,
    keeps_integers=True,
    python_grows=True,
)


def share_of(x: Operand, out: Array, tied: Array, gap: Callable[[], Array]) -> Array:
    """How much of the extremum `out` is due to `x`: all, none, or half where it is `tied`, and `gap()` is zero."""
    if type(out) is np.ndarray and not np.any(tied):
        return x == out
    one = out.dtype.type(1)
    share = (x == out) * (one - tied * (one / 2))
    return convention(share, gap(), lambda: tied & (x == out)) if may_vary(out) else share


def _share(x: Operand, y: Operand, out: Array) -> Array:
    return share_of(x, out, x == y, lambda: x - y)


for _extremum in (np.maximum, np.minimum, np.fmax, np.fmin):
    elementwise(
        _extremum,
        _share,
        lambda x, y, out: _share(y, x, out),
        depends=lambda at, g, needed, operands, out, thorough: operands[at] == out,
        cheap=True,
        keeps_integers=True,
    )
