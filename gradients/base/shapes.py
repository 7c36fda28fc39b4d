"""Reshaping, transposing, broadcasting, rolling and joining."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from gradients.arrays import PYTHON_NUMBERS, as_array, as_operand, promoted
from gradients.base.arithmetic import cast, cast_safely
from gradients.declare import composite
from gradients.families import IndexMap
from gradients.families.batching import raise_rank, with_batch
from gradients.op import Flags
from gradients.traced import Array, Shape, Spec, dtype_of, shape_of


def as_shape(shape: Any) -> Shape:
    """One size or several, as a tuple of ints."""
    several = isinstance(shape, (tuple, list)) or shape_of(shape)
    return tuple(map(operator.index, shape)) if several else (operator.index(shape),)


@functools.cache
def inverse_permutation(axes: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(sorted(range(len(axes)), key=axes.__getitem__))


def _unreshape(g: Array, x: Spec, *, shape: Shape) -> Array:
    return reshape(g, shape=x.shape)


def _evaluate_reshape(x: Any, shape: Shape) -> Any:
    return x.reshape(shape) if shape else x.reshape(())[()]


def _evaluate_broadcast(x: Any, shape: Shape) -> Any:
    if isinstance(x, np.generic) and shape:  # Several times sooner than np.broadcast_to.
        return np.ndarray(shape, x.dtype, x, strides=(0,) * len(shape))
    return np.broadcast_to(x, shape)[()]


reshape: IndexMap = IndexMap(
    "reshape",
    _evaluate_reshape,
    _unreshape,
    infer=lambda x, shape: Spec(shape, dtype_of(x)),
    batch=lambda operands, mapped, size, shape: reshape(*operands, shape=(size, *shape)),
    view=True,
    keeps_order=True,
)
transpose: IndexMap = IndexMap(
    "transpose",
    lambda x, axes: x.transpose(axes),
    lambda g, _x, *, axes: transpose(g, axes=inverse_permutation(axes)),
    infer=lambda x, axes: Spec(tuple(x.shape[axis] for axis in axes), x.dtype),
    batch=lambda operands, mapped, size, axes: transpose(*operands, axes=(0, *(axis + 1 for axis in axes))),
    view=True,
)
broadcast_to: IndexMap = IndexMap(
    "broadcast_to",
    _evaluate_broadcast,
    lambda g, _x, *, shape: g,
    infer=lambda x, shape: Spec(shape, dtype_of(x)),
    batch=lambda operands, mapped, size, shape: broadcast_to(raise_rank(operands[0], len(shape)), shape=(size, *shape)),
    view=True,
    keeps_order=True,
)


def _evaluate_roll(x: np.ndarray, shift: int, axis: int) -> np.ndarray:
    before, cut = (slice(None),) * axis, -shift % (x.shape[axis] or 1)
    return np.concatenate([x[(*before, slice(cut, None))], x[(*before, slice(cut))]], axis, np.empty_like(x))


def _batch_along(op: IndexMap, operands: Sequence[Any], mapped: Flags, size: int, axis: int, **params: Any) -> Array:
    return op(*[with_batch(x, is_mapped, size) for x, is_mapped in zip(operands, mapped)], axis=axis + 1, **params)


roll: IndexMap = IndexMap(
    "roll",
    _evaluate_roll,
    lambda g, _x, *, shift, axis: roll(g, shift=-shift, axis=axis),
    infer=lambda x, shift, axis: Spec(x.shape, x.dtype),
    batch=lambda *arguments, **params: _batch_along(roll, *arguments, **params),
    keeps_order=True,
)


def _infer_concatenate(*parts: Any, axis: int) -> Spec:
    others = {(*x.shape[:axis], *x.shape[axis + 1 :]) for x in parts}
    if len(others) > 1 or len({len(x.shape) for x in parts}) > 1:
        raise ValueError(f"cannot concatenate shapes {[x.shape for x in parts]} along axis {axis}")
    shape, total = parts[0].shape, sum(x.shape[axis] for x in parts)
    return Spec((*shape[:axis], total, *shape[axis + 1 :]), np.result_type(*{x.dtype for x in parts}))


def _split(g: Array, needed: Flags, parts: Sequence[Any], out: Any, axis: int) -> list[Array]:
    before, stop, pieces = (slice(None),) * axis, 0, []
    for x, wanted in zip(parts, needed):
        start, stop = stop, stop + x.shape[axis]
        pieces.append(g[(*before, slice(start, stop))] if wanted else None)
    return pieces


def _evaluate_stack(*parts: Any, axis: int) -> np.ndarray:
    in_rows = not axis and (len(shape_of(parts[0])) < 2 or parts[0].flags.c_contiguous)
    return np.array(parts) if in_rows else np.stack(parts, axis)  # The first is several times quicker.


def _infer_stack(*parts: Any, axis: int) -> Spec:
    shape, *others = {shape_of(x) for x in parts}
    if others:
        raise ValueError("all input arrays must have the same shape")
    return Spec((*shape[:axis], len(parts), *shape[axis:]), np.result_type(*set(map(dtype_of, parts))))


def _unstack(g: Array, needed: Flags, parts: Sequence[Any], out: Any, axis: int) -> list[Array]:
    before = (slice(None),) * axis
    return [g[(*before, at)] if wanted else None for at, wanted in enumerate(needed)]


concatenate: IndexMap = IndexMap(
    "concatenate",
    lambda *parts, axis: np.concatenate(parts, axis),
    pullback=_split,
    infer=_infer_concatenate,
    batch=lambda *arguments, **params: _batch_along(concatenate, *arguments, **params),
    keeps_order=True,
)
stack: IndexMap = IndexMap(
    "stack",
    _evaluate_stack,
    pullback=_unstack,
    infer=_infer_stack,
    batch=lambda *arguments, **params: _batch_along(stack, *arguments, **params),
)


@functools.cache
def reversed_axes(rank: int) -> tuple[int, ...]:
    return tuple(reversed(range(rank)))


def _by_stride(a: Array) -> tuple[int, ...]:
    return tuple(sorted(range(a.ndim), key=lambda axis: -abs(a.strides[axis])))


def _reads_columns_first(a: Array, order: str | None) -> bool:
    order = order and order.upper()
    if order == "A":
        return bool(a.flags.f_contiguous and not a.flags.c_contiguous)
    if order not in ("C", "F", None):
        raise ValueError(f"order must be one of 'C', 'F' or 'A' (got {order!r})")
    return order == "F"


@composite(
    np.reshape, handles=True, sample=lambda f, draw: f(draw.array((2, 3, 2)), (-1, 4), order=draw.pick("C", "F"))
)
def reshaped(a: Array, shape: Any, order: str = "C", *, copy: bool | None = None) -> Array:
    sizes, size = as_shape(shape), math.prod(a.shape)
    known = -math.prod(sizes)
    if sizes.count(-1) == 1 and known > 0:
        sizes = tuple([size // known if length == -1 else length for length in sizes])
    if math.prod(sizes) != size or min(sizes, default=0) < 0:
        raise ValueError(f"cannot reshape array of size {size} into shape {shape}")
    out = reshape(a.T, shape=sizes[::-1]).T if _reads_columns_first(a, order) else reshape(a, shape=sizes)
    return out.copy() if copy else out


@composite(np.ravel, handles=True, sample=lambda f, draw: f(draw.array(), draw.pick("C", "F")))
def ravel(a: Array, order: str = "C") -> Array:
    if order in ("K", "k"):
        a = transposed(a, _by_stride(a))
    elif _reads_columns_first(a, order):
        a = a.T
    # Unlike reshape, ravel never gives a view with gaps.
    return reshape(a if a.flags.c_contiguous else a.copy(), shape=(a.size,))


def laid_out(x: Array, order: str = "C", like: Array = None) -> Array:
    """`x` in the order in memory that NumPy gives such a result, which decides whether a later `reshape` is a view.

    As in `np.empty_like`, "A" and "K" take their order from `like`.
    """
    if sum(size > 1 for size in x.shape) < 2:
        return x
    if order == "K" and like.ndim == x.ndim and not like.flags.c_contiguous:
        axes = _by_stride(like)
    elif order == "F" or (order == "A" and _reads_columns_first(like, order)):
        axes = reversed_axes(x.ndim)
    else:
        return x if x.flags.c_contiguous else reshape(reshape(x, shape=(x.size,)), shape=x.shape)
    return transpose(laid_out(transpose(x, axes=axes)), axes=inverse_permutation(axes))


def lanes_of(a: Array, axis: int | None) -> tuple[Array, int]:
    """`a` and a non-negative axis of it, for a function that flattens when it is given no axis, or a scalar."""
    a = ravel(a) if axis is None or not a.shape else a
    return a, normalize_axis_index(0 if axis is None else axis, a.ndim)


@composite(np.transpose, handles=True, sample=lambda f, draw: f(draw.array((2, 3, 2)), draw.pick(None, (1, -1, 0))))
def transposed(a: Array, axes: Any = None) -> Array:
    rank = len(a.shape)
    order = reversed_axes(rank) if axes is None else normalize_axis_tuple(axes, rank)
    if len(order) != rank:
        raise ValueError("axes don't match array")
    return transpose(a, axes=order)


@composite(np.swapaxes, handles=True, sample=lambda f, draw: f(draw.array((2, 3, 2)), draw.axis(3), draw.axis(3)))
def swapaxes(a: Array, axis1: int, axis2: int) -> Array:
    axes = list(range(a.ndim))
    first, second = normalize_axis_index(axis1, a.ndim), normalize_axis_index(axis2, a.ndim)
    axes[first], axes[second] = second, first
    return transpose(a, axes=tuple(axes))


@composite(np.moveaxis, handles=True, sample=lambda f, draw: f(draw.array((2, 3, 2)), draw.axis(3), draw.axis(3)))
def moveaxis(a: Array, source: Any, destination: Any) -> Array:
    source, destination = normalize_axis_tuple(source, a.ndim), normalize_axis_tuple(destination, a.ndim)
    axes = [axis for axis in range(a.ndim) if axis not in source]
    for place, axis in sorted(zip(destination, source, strict=True)):
        axes.insert(place, axis)
    return transpose(a, axes=tuple(axes))


@composite(np.expand_dims, handles=True, sample=lambda f, draw: f(draw.array((2, 3)), draw.pick(0, -1, (0, 2))))
def expand_dims(a: Array, axis: Any) -> Array:
    rank = a.ndim + len(as_shape(axis))
    new, sizes = normalize_axis_tuple(axis, rank), iter(a.shape)
    return reshape(a, shape=tuple(1 if at in new else next(sizes) for at in range(rank)))


@composite(np.squeeze, handles=True, sample=lambda f, draw: f(draw.array((1, 3, 1)), draw.pick(None, 0, -1)))
def squeeze(a: Array, axis: Any = None) -> Array:
    return reshape(a, shape=np.broadcast_to(False, a.shape).squeeze(axis).shape) if a.shape else a


@composite(np.broadcast_to, handles=True, sample=lambda f, draw: f(draw.array((2, 1)), (3, 2, 4)))
def broadcast(array: Array, shape: Any, subok: bool = False) -> Array:
    shape = as_shape(shape)
    if array.shape and array.shape != shape and np.broadcast_shapes(array.shape, shape) != shape:
        raise ValueError(f"cannot broadcast shape {array.shape} to {shape}")
    return broadcast_to(array, shape=shape)


@composite(np.roll, sample=lambda f, draw: f(draw.array((2, 3)), draw.pick(1, -4, (1, 2)), draw.pick(None, 1, (0, 1))))
def rolled(a: Array, shift: Any, axis: Any = None) -> Array:
    if axis is None:
        return reshape(rolled(ravel(a), shift, 0), shape=a.shape)
    pairs = [(shift, axis)] if type(shift) is type(axis) is int else np.broadcast(as_shape(shift), as_shape(axis))
    for places, along in pairs:
        a = roll(a, shift=int(places), axis=normalize_axis_index(along, len(a.shape)))
    return a


def _parts(arrays: Any, dtype: Any, casting: Any) -> list[Array]:
    return [as_array(x) if dtype is None else cast_safely(as_array(x), dtype, casting) for x in arrays]


@composite(
    np.concatenate,
    sample=lambda f, draw: f([draw.array((2, 3), complex=True), draw.array((2, 3))], draw.pick(None, 0, -1)),
)
def concatenated(
    arrays: Any, axis: int | None = 0, out: None = None, *, dtype: Any = None, casting: Any = "same_kind"
) -> Array:
    if axis is None:  # Python numbers are allowed here, and promote weakly.
        parts, axis = [as_operand(x) for x in arrays], 0
        common = promoted(*parts)
        arrays = [ravel(cast(x, common) if type(x) in PYTHON_NUMBERS else x) for x in parts]
    parts = _parts(arrays, dtype, casting)
    return concatenate(*parts, axis=normalize_axis_index(axis, len(parts[0].shape)))


@composite(np.stack, sample=lambda f, draw: f([draw.array((2, 3), complex=True), draw.array((2, 3))], draw.axis(3)))
def stacked(arrays: Any, axis: int = 0, out: None = None, *, dtype: Any = None, casting: Any = "same_kind") -> Array:
    parts = _parts(arrays, dtype, casting)
    return stack(*parts, axis=normalize_axis_index(axis, len(parts[0].shape) + 1))
