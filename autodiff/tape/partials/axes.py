"""Which axes an op leaves alone: position `i` along such an axis of its result comes from position `i` only."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence

from autodiff.tape.records import Record
from gradients.keys import select
from gradients.op import Params
from gradients.traced import Shape, shape_of


def kept_axes(record: Record, at: int) -> dict[int, int]:
    """For each such axis of operand `at`, the axis of the result that it becomes. Some may be missed."""
    op, _, operands, out, params, _ = record
    shape = shape_of(operands[at])
    axes, rank = range(len(shape)), len(out.shape)
    if op.family == "reduction":
        left = [axis for axis in axes if axis not in params["axis"]]
        found = dict(zip(left, left if params["keepdims"] else range(rank)))
    elif op.family == "along_axis":
        found = {axis: axis for axis in axes if axis != params["axis"] % rank and len(shape) == rank}
    elif op.family == "contraction":
        labels = contraction_labels([shape_of(x) for x in operands], params)
        found = {axis: labels[2].index(label) for axis, label in enumerate(labels[at]) if label in labels[2]}
    elif op.family == "matrix":
        leading = [len(shape_of(x)) - core for x, core in zip(operands, op.cores)]  # type: ignore[attr-defined]
        found = {axis: axis + max(leading) - leading[at] for axis in range(leading[at])}
    elif "key" in params:
        found = _kept_by_key(record, at)
    elif op.name == "transpose":
        found = {axis % rank: new for new, axis in enumerate(params["axes"])}
    elif op.name == "reshape":
        starts = {(math.prod(out.shape[:new]), out.shape[new]): new for new in range(rank)}
        found = {axis: starts[key] for axis in axes if (key := (math.prod(shape[:axis]), shape[axis])) in starts}
    elif op.name == "stack":
        found = {axis: axis + (axis >= params["axis"] % rank) for axis in axes}
    elif op.name in ("concatenate", "roll"):
        found = {axis: axis for axis in axes if axis != params["axis"] % rank}
    else:
        found = {axis: axis + rank - len(shape) for axis in axes} if op.name == "broadcast_to" else {}
    return {old: new for old, new in found.items() if shape[old] == out.shape[new] > 1}


def contraction_labels(shapes: Sequence[Shape], params: Params) -> tuple[Sequence[Hashable], ...]:
    """The labels of the two operands' axes and of the result's, for `einsum` or `matmul`."""
    if "labels" in params:
        return params["labels"]
    first, second = map(len, shapes)
    rows, columns = ["rows"] * (first > 1), ["columns"] * (second > 1)
    x, y = range(2 - first, 0), range(2 - second, 0)
    return [*x, *rows, "inner"], [*y, "inner", *columns], [*max(x, y, key=len), *rows, *columns]


def _kept_by_key(record: Record, at: int) -> dict[int, int]:
    op, _, operands, _, params, _ = record
    shape, is_read = shape_of(operands[0]), op.name == "gather"
    chosen = select(params["key"], shape, [shape_of(x) for x in operands[1 if is_read else 2 :]])
    indexed = range(chosen.index_axis, chosen.index_axis + len(chosen.index_shape))
    free, axis, whole = (new for new in range(len(chosen.shape)) if new not in indexed), 0, {}
    for entry in chosen.entries:
        new = next(free) if entry is None or type(entry) is range else None
        if new is not None and entry is not None and entry == range(shape[axis]):
            whole[axis] = new
        axis += entry is not None
    if is_read or not at:
        return whole if is_read else {axis: axis for axis in whole}
    missing = len(chosen.shape) - len(shape_of(operands[1]))
    return {new - missing: axis for axis, new in whole.items() if new >= missing}


def on_one_row(record: Record, count: int, axis: int) -> tuple[list[Shape], Params]:
    """The shapes of the first `count` operands, and the params, with which an op that moves entries does the same to
    just one position along the kept `axis` of its result."""
    _, _, operands, out, params, _ = record
    shapes = []
    for at in range(count):
        old = next((old for old, new in kept_axes(record, at).items() if new == axis), None)
        shapes.append(tuple(1 if each == old else extent for each, extent in enumerate(shape_of(operands[at]))))
    if "shape" in params:
        params = {**params, "shape": tuple(1 if each == axis else extent for each, extent in enumerate(out.shape))}
    return shapes, params
