"""Inner, outer and tensor products, all as `matmul`, `einsum` or broadcasting."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from gradients.base.einsum import LETTERS, einsum
from gradients.base.products import dot, matmul
from gradients.base.shapes import laid_out
from gradients.declare import composite
from gradients.traced import Array


def pair(first: Any, second: Any, *args: Any, **kwargs: Any) -> Any:
    """A sample of two complex operands of these shapes."""
    return lambda f, draw: f(draw.array(first, complex=True), draw.array(second, complex=True), *args, **kwargs)


@composite(np.outer, sample=pair((2, 2), (3,)))
def outer(a: Array, b: Array, out: None = None) -> Array:
    return a.reshape(a.size, 1) * (b if b.ndim == 1 else b.reshape(b.size))


@composite(
    np.tensordot, sample=lambda f, draw: pair((2, 3, 3), (3, 3, 2), draw.pick(0, 1, 2, ([0, 1], [2, 0])))(f, draw)
)
def tensordot(a: Array, b: Array, axes: Any = 2) -> Array:
    mine, theirs = axes if np.iterable(axes) else (range(-axes, 0), range(axes))
    mine, theirs = normalize_axis_tuple(mine, a.ndim), normalize_axis_tuple(theirs, b.ndim)
    if [a.shape[at] for at in mine] != [b.shape[at] for at in theirs]:
        raise ValueError("shape-mismatch for sum")
    left, shared = LETTERS[: a.ndim], dict(zip(theirs, mine))
    right = "".join(left[shared[at]] if at in shared else LETTERS[a.ndim + at] for at in range(b.ndim))
    kept = "".join(label for label in left + right if (left + right).count(label) == 1)
    return laid_out(einsum(a, b, labels=(left, right, kept)))


@composite(np.inner, sample=lambda f, draw: pair(draw.pick((), (3,), (2, 3)), draw.pick((3,), (2, 2, 3)))(f, draw))
def inner(a: Array, b: Array) -> Array:
    return dot(a, b) if not a.shape or b.ndim < 2 else tensordot(a, b, (-1, -1))


@composite(np.vdot, sample=pair((2, 3), (6,)))
def vdot(a: Array, b: Array) -> Array:
    return matmul(a.reshape(a.size).conj(), b.reshape(b.size))


@composite(np.vecdot, sample=lambda f, draw: pair((3, 3), (3,), axis=draw.pick(0, -1))(f, draw))
def vecdot(x1: Array, x2: Array, *, axis: int = -1, keepdims: bool = False) -> Array:
    if x1.shape[axis] != x2.shape[axis]:
        raise ValueError(f"vecdot: shapes {x1.shape} and {x2.shape} are not aligned")
    found = np.einsum("...i,...i", np.moveaxis(x1, axis, -1).conj(), np.moveaxis(x2, axis, -1))
    return np.expand_dims(found, axis) if keepdims else found


@composite(np.matvec, sample=pair((2, 2, 3), (2, 3)))
def matvec(x1: Array, x2: Array) -> Array:
    return matmul(x1, x2[..., None])[..., 0]


@composite(np.vecmat, sample=pair((2, 3), (3, 2)))
def vecmat(x1: Array, x2: Array) -> Array:
    return matmul(x1.conj()[..., None, :], x2)[..., 0, :]


@composite(np.kron, sample=lambda f, draw: pair(draw.shape(), draw.shape())(f, draw))
def kron(a: Array, b: Array) -> Array:
    rank = max(a.ndim, b.ndim)
    blocks, within = ((1,) * (rank - x.ndim) + x.shape for x in (a, b))
    left = a.reshape([part for size in blocks for part in (size, 1)])
    right = b.reshape([part for size in within for part in (1, size)])
    return (left * right).reshape([first * second for first, second in zip(blocks, within)])


@composite(np.cross, sample=lambda f, draw: (pair((2, 3), (3,))(f, draw), pair((3, 2), (3, 2), axis=0)(f, draw)))
def cross(a: Array, b: Array, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: int | None = None) -> Array:
    if axis is not None:
        axisa = axisb = axisc = axis
    if a.shape[axisa] not in (2, 3) or b.shape[axisb] not in (2, 3):
        raise ValueError("incompatible dimensions for cross product (dimension must be 2 or 3)")
    (a0, a1, *a2), (b0, b1, *b2) = np.unstack(a, axis=axisa), np.unstack(b, axis=axisb)
    normal = a0 * b1 - a1 * b0
    if not a2 and not b2:
        return normal
    az, bz = (*a2, 0)[0], (*b2, 0)[0]
    return np.moveaxis(laid_out(np.stack([a1 * bz - az * b1, az * b0 - a0 * bz, normal], -1)), -1, axisc)
