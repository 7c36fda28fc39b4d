"""Terms that only rearrange entries. A view of a view is one view, and an array of equal entries is a view of one."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from autodiff.compiler.front.terms import INDEX, Axis, Shape, Table, Term

SMALL_CONSTANT_BYTES = 1024


def full(table: Table, shape: Shape, value: Any, dtype: np.dtype) -> Term:
    scalar = dtype.type(value)
    literal = table.make("literal", (), scalar, (), dtype, key=scalar.tobytes())
    return view(literal, (), shape) if shape else literal


def constant(table: Table, array: np.ndarray) -> Term:
    if array.size == 0:
        return full(table, array.shape, 0, array.dtype)
    core = array[(*(slice(None) if stride else slice(1) for stride in array.strides), ...)]
    bits = core.view(f"u{core.itemsize}")
    if bits.flat[0] == bits.flat[-1] and (bits == bits.flat[0]).all():
        return full(table, array.shape, core.flat[0], array.dtype)
    if core.nbytes <= SMALL_CONSTANT_BYTES:
        key: Any = core.tobytes()
    else:
        key = core.ctypes.data, core.strides
    # Keeping `core` as it is keeps its address, the key, from being reused.
    return broadcast(table.make("constant", (), core, core.shape, core.dtype, key=key), array.shape)


def iota(table: Table, length: int) -> Term:
    return table.make("iota", (), None, (length,), INDEX) if length > 1 else full(table, (length,), 0, INDEX)


def uniform(x: Term) -> Any:
    """The value of every entry of `x`, or None if they are not known to be equal."""
    source = x.inputs[0] if x.kind == "view" else x
    return source.params if source.kind == "literal" else None


@lru_cache(1024)
def identity(shape: Shape) -> tuple[Axis, ...]:
    return tuple(Axis(0, ((axis, 1),) if extent > 1 else ()) for axis, extent in enumerate(shape))


def compose(inner: Axis, outer: Sequence[Axis]) -> Axis:
    offset, steps = inner.offset, dict[int, int]()
    for axis, step in inner.steps:
        offset += step * outer[axis].offset
        for target, factor in outer[axis].steps:
            steps[target] = steps.get(target, 0) + step * factor
    return Axis(offset, tuple(sorted(steps.items())))


def view(x: Term, axes: Sequence[Axis], shape: Shape) -> Term:
    if 0 in shape and x.kind != "literal":
        return full(x.scope.table, shape, 0, x.dtype)
    if 1 in shape:
        axes = [Axis(axis.offset, tuple(step for step in axis.steps if shape[step[0]] > 1)) for axis in axes]
    if x.kind == "view":
        axes, x = [compose(axis, axes) for axis in x.params], x.inputs[0]
    axes = tuple(axes)
    if shape == x.shape and axes == identity(shape):
        return x
    if x.kind == "constant" and not any(axis.steps for axis in axes):
        return full(x.scope.table, shape, x.params[tuple(axis.offset for axis in axes)], x.dtype)
    return x.scope.table.make("view", (x,), axes, shape, x.dtype)


def place(x: Term, positions: Sequence[int | None], shape: Shape) -> Term:
    """`x` with each axis moved to its position in `shape`. Axes of length 1 broadcast; None keeps the first entry."""
    axes = [Axis(0, () if to is None or extent == 1 else ((to, 1),)) for to, extent in zip(positions, x.shape)]
    return view(x, axes, shape)


def broadcast(x: Term, shape: Shape) -> Term:
    return x if x.shape == shape else place(x, range(len(shape) - len(x.shape), len(shape)), shape)


def transpose(x: Term, order: Sequence[int]) -> Term:
    return place(x, [order.index(axis) for axis in range(len(order))], tuple(x.shape[axis] for axis in order))


def swap_last(x: Term) -> Term:
    rank = len(x.shape)
    return transpose(x, [*range(rank - 2), rank - 1, rank - 2])


def piece(x: Term, axis: int, start: int, length: int) -> Term:
    axes, shape = list(identity(x.shape)), list(x.shape)
    axes[axis], shape[axis] = Axis(start, ((axis % len(shape), 1),)), length
    return view(x, axes, tuple(shape))


def varying_axes(x: Term) -> set[int]:
    """The axes along which `x` is not a broadcast."""
    if x.kind == "view":
        return {target for axis in x.params for target, _ in axis.steps}
    return {axis for axis, extent in enumerate(x.shape) if extent > 1}


def _split(source: Shape, shape: Shape) -> tuple[Axis, ...] | None:
    """The view that reshapes `source` to `shape`, if that merges no axes."""
    axes, targets = [], (axis for axis, extent in enumerate(shape) if extent > 1)
    for extent in source:
        steps = []
        while extent > 1:
            target = next(targets)
            extent, rest = divmod(extent, shape[target])
            if rest:
                return None
            steps.append((target, extent))
        axes.append(Axis(0, tuple(steps)))
    return tuple(axes)


def reshape(x: Term, shape: Shape) -> Term:
    if x.size == 0 or not varying_axes(x):
        return place(x, [None] * len(x.shape), shape)
    while x.kind == "reshape" or (
        x.kind == "view" and x.size == x.inputs[0].size and x.params == _split(x.inputs[0].shape, x.shape)
    ):
        x = x.inputs[0]
    axes = _split(x.shape, shape)
    return x.scope.table.make("reshape", (x,), None, shape, x.dtype) if axes is None else view(x, axes, shape)


def concatenate(pieces: Sequence[Term], axis: int) -> Term:
    first = pieces[0]
    axis %= len(first.shape)
    shape = (*first.shape[:axis], sum(x.shape[axis] for x in pieces), *first.shape[axis + 1 :])
    pieces = [x for x in pieces if x.size]
    if len(pieces) <= 1:
        return pieces[0] if pieces else full(first.scope.table, shape, 0, first.dtype)
    first.scope.table.cuts.add((shape, axis))
    return first.scope.table.make("concatenate", tuple(pieces), axis, shape, first.dtype)


def stack(pieces: Sequence[Term], axis: int) -> Term:
    shape = list(pieces[0].shape)
    axis %= len(shape) + 1
    shape.insert(axis, 1)
    positions = [position for position in range(len(shape)) if position != axis]
    return concatenate([place(x, positions, tuple(shape)) for x in pieces], axis)


def roll(x: Term, shift: int, axis: int) -> Term:
    axis %= len(x.shape)
    if axis not in varying_axes(x) or x.size == 0 or shift % x.shape[axis] == 0:
        return x
    return x.scope.table.make("roll", (x,), (axis, shift % x.shape[axis]), x.shape, x.dtype)


def strides_of(shape: Shape) -> tuple[int, ...]:
    """Row-major strides, in entries."""
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
