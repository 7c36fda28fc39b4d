"""`matmul` and `dot`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from gradients.arguments import converting
from gradients.declare import composite
from gradients.families import Contraction
from gradients.families.batching import align, example_shape
from gradients.op import Flags
from gradients.registry import Entry, add
from gradients.traced import Array, Spec

_ndarray = np.ndarray
_FEW = 64
"""Entries below which `dot` takes half the time of `matmul`, and a call of Python's as long as either."""


def _times(x: Array, y: Array) -> Array:
    if type(x) is type(y) is _ndarray and x.size < _FEW and x.ndim in (2, 1) and y.ndim in (2, 1):
        return x.dot(y)
    if type(x) is type(y) is _ndarray and x.ndim > 1 and y.ndim > 1 and x.shape[-1] == y.shape[-2] == 1:
        return x * y  # An outer product, which `matmul` does without BLAS.
    return x @ y


def _left(g: Array, x: Spec, y: Array, out: Spec) -> Array:
    if type(g) is type(y) is _ndarray and g.ndim == y.ndim == 2 and y.size < _FEW:
        return g.dot(y.T)
    if len(y.shape) == 1:
        return g[..., None] * y if g.shape else g * y
    if len(x.shape) == 1:
        return _times(y, g) if len(y.shape) == 2 else (y @ g[..., None])[..., 0]
    return _times(g, y.mT)


def _right(g: Array, x: Array, y: Spec, out: Spec) -> Array:
    if type(g) is type(x) is _ndarray and g.ndim == x.ndim == 2 and x.size < _FEW:
        return x.T.dot(g)
    if len(x.shape) == 1:
        return x[:, None] * g[..., None, :] if g.shape else g * x
    if len(y.shape) == 1:
        return _times(g, x) if len(x.shape) == 2 else g.reshape(-1) @ x.reshape(g.size, y.shape[0])
    if len(y.shape) == 2 < len(x.shape) and x.size and g.size:
        # One product over the whole batch, in place of many that are then summed.
        return x.reshape(-1, x.shape[-1]).T @ g.reshape(-1, g.shape[-1])
    return _times(x.mT, g)


def _infer_matmul(x: Any, y: Any) -> Spec:
    if not x.shape or not y.shape or x.shape[-1] != y.shape[-2 if len(y.shape) > 1 else 0]:
        raise ValueError(f"matmul: shapes {x.shape} and {y.shape} are not aligned")
    batch = np.broadcast_shapes(x.shape[:-2], y.shape[:-2]) if x.shape[:-2] or y.shape[:-2] else ()
    columns = y.shape[-1:] if len(y.shape) > 1 else ()
    return Spec((*batch, *x.shape[-2:-1], *columns), np.promote_types(x.dtype, y.dtype))


def _batch_matmul(operands: Sequence[Any], mapped: Flags, size: int) -> Array:
    x, y = operands
    left, right = map(example_shape, operands, mapped)
    if not mapped[1] and len(right) <= 2:
        rows = x.reshape(x.size // left[-1], left[-1]) if len(left) > 1 and x.size else x
        return (rows @ y).reshape(size, *left[:-1], *right[1:])
    if not mapped[0] and len(right) == 1 and len(left) <= 2:
        return y @ x.T
    x = x[..., None, :] if len(left) == 1 else x
    y = y[..., None] if len(right) == 1 else y
    out = matmul(*align([x, y], mapped, (2, 2)))
    out = out[..., 0, :] if len(left) == 1 else out
    return out[..., 0] if len(right) == 1 else out


matmul: Contraction = Contraction(
    "matmul", np.matmul, _left, _right, infer=_infer_matmul, batch=_batch_matmul, keeps_order=True
)
matmul.products, matmul.operator = (_left, _right), _times


def _sample_product(f: Any, draw: Any) -> Any:
    left, right = draw.pick((3,), (2, 3), (2, 1, 2, 3)), draw.pick((3,), (3, 2), (2, 3, 4))
    return f(draw.array(left, complex=True), draw.array(right, complex=True))


@converting
def _matrix_product(x1: Array, x2: Array) -> Array:
    return matmul(x1, x2)


add(Entry(np.matmul, "numpy.matmul", _matrix_product, "primitive", _sample_product, matmul))


@composite(np.dot, sample=_sample_product)
def dot(a: Array, b: Array, out: None = None) -> Array:
    if not a.shape or not b.shape:
        return a * b
    if len(a.shape) == 1 or len(b.shape) <= 2:
        return matmul(a, b)
    columns = np.moveaxis(b, -2, 0)
    return matmul(a, columns.reshape(len(columns), -1)).reshape(*a.shape[:-1], *columns.shape[1:])
