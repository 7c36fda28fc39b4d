"""Vector and matrix norms, and the condition number. A norm's slope at zero is zero, by convention."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from gradients.arrays import as_option
from gradients.base.arithmetic import cast
from gradients.base.reductions import as_axes, total
from gradients.base.selection import where
from gradients.declare import composite
from gradients.families.axes import kept_shape
from gradients.numpy_ops.core.moments import length
from gradients.numpy_ops.linalg.matrices import inexact, require_matrix
from gradients.traced import Array, may_vary


def _vector_norm(x: Array, ord: Any, axes: tuple[int, ...], keepdims: bool) -> Array:
    ord = ord if may_vary(ord) else as_option(ord)
    if ord is None or (not isinstance(ord, str) and ord == 2):
        return length(x, axis=axes, keepdims=keepdims)
    if isinstance(ord, str):
        raise ValueError(f"Invalid norm order '{ord}' for vectors")
    sizes = np.abs(x)
    if ord in (np.inf, -np.inf):
        return (np.max if ord > 0 else np.min)(sizes, axes, keepdims=keepdims) if x.size else sizes.sum(axes)
    if ord == 0:
        return total((x != 0).astype(sizes.dtype), axis=axes, keepdims=keepdims)
    if ord == 1:
        return total(sizes, axis=axes, keepdims=keepdims)
    powers = total(sizes**ord, axis=axes, keepdims=keepdims)
    # Where it vanishes, the 1-norm has the same value, the same slope and the kink.
    return where(powers == 0, total(sizes, axis=axes, keepdims=keepdims), where(powers == 0, 1, powers) ** (1 / ord))


def _matrix_norm(x: Array, ord: Any, axes: tuple[int, ...]) -> Array:
    x = np.moveaxis(x, axes, (-2, -1))
    if ord == "nuc":
        return np.sum(np.linalg.svdvals(x), -1)
    if ord not in (1, -1, 2, -2, np.inf, -np.inf):
        raise ValueError("Invalid norm order for matrices.")
    sizes = np.linalg.svdvals(x) if abs(ord) == 2 else np.sum(np.abs(x), -2 if abs(ord) == 1 else -1)
    return (np.max if sizes.shape[-1] else np.sum)(sizes, -1) if ord > 0 else np.min(sizes, -1)


_VECTOR_ORDERS = (None, 0, 1, 2, 3, 0.5, -1, np.inf, -np.inf)
_MATRIX_ORDERS = (None, "fro", "nuc", 1, -1, 2, -2, np.inf, -np.inf)


def _sample_norm(f: Any, draw: Any) -> Any:
    x, keepdims = draw.array((2, 3, 2), complex=True), draw.pick(False, True)
    vector = f(x, draw.pick(*_VECTOR_ORDERS), draw.axis(3), keepdims)
    return f(x, keepdims=keepdims), vector, f(x, draw.pick(*_MATRIX_ORDERS), draw.pick((1, 0), (-2, -1)), keepdims)


@composite(np.linalg.norm, sample=_sample_norm)
def norm(x: Array, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Array:
    x, rank = inexact(x), len(x.shape)
    axes = tuple(range(rank)) if axis is None else normalize_axis_tuple(axis, rank)
    if len(axes) == 1 or (axis is None and ord is None):
        return _vector_norm(x, ord, axes, bool(keepdims))
    if len(axes) != 2:
        raise ValueError("Improper number of dimensions to norm.")
    if ord in (None, "fro", "f"):
        return length(x, axis=tuple(sorted(axes)), keepdims=bool(keepdims))
    found = _matrix_norm(x, ord, axes)
    return found.reshape(kept_shape(x.shape, axes)) if keepdims else found


@composite(
    np.linalg.vector_norm,
    sample=lambda f, draw: f(draw.array((2, 3, 2), complex=True), axis=draw.axes(3), ord=draw.pick(1, 2, 3)),
)
def vector_norm(x: Array, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Array:
    return _vector_norm(inexact(x), ord, as_axes(axis, x.ndim), bool(keepdims))


@composite(np.linalg.matrix_norm, sample=lambda f, draw: f(draw.array((2, 3, 2)), ord=draw.pick(*_MATRIX_ORDERS)))
def matrix_norm(x: Array, *, keepdims: bool = False, ord: Any = "fro") -> Array:
    return norm(x, ord, (-2, -1), keepdims)


@composite(np.linalg.cond, sample=lambda f, draw: f(draw.regular(3, (2,), complex=True), draw.pick(*_MATRIX_ORDERS)))
def cond(x: Array, p: Any = None) -> Array:
    if p in (None, 2, -2):
        s = np.linalg.svdvals(x)
        return s[..., -1] / s[..., 0] if p == -2 else s[..., 0] / s[..., -1]
    singular = np.linalg.slogdet(require_matrix(x)).sign == 0
    inverse = np.linalg.inv(where(singular[..., None, None], np.eye(x.shape[-1], dtype=x.dtype), x))
    found = where(singular, np.inf, norm(x, p, (-2, -1)) * norm(inverse, p, (-2, -1)))
    return cast(found, np.linalg.cond(np.ones((1, 1), x.dtype), 1).dtype)  # NumPy 2.3.0 keeps a complex dtype.
