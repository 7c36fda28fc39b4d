"""Stacking nodes that are, more often than not, the rows of one array."""

from collections.abc import Sequence
from itertools import groupby

import numpy as np

from autodiff.graph.leaves import constant
from autodiff.graph.node import Node
from autodiff.graph.stage import Stage
from gradients import Spec
from gradients.base.indexing import gather
from gradients.base.shapes import concatenate, stack
from gradients.errors import Site
from gradients.keys import INDEX

LONG_RUN = 8


def row_of(node: Node) -> tuple[Node, tuple[int, ...]] | None:
    """`(x, (i, j, ...))` if the node is `x[i, j, ...]`."""
    if node.op is not gather or len(node.inputs) > 1:
        return None
    x, key = node.inputs[0], node.params["key"]
    count = len(x.shape) - len(node.shape)
    if count < 1 or x.shape[count:] != node.shape or not all(type(part) is int for part in key[:count]):
        return None
    if not all(part is Ellipsis or part == slice(None) for part in key[count:]):
        return None
    return x, key[:count]


def as_slice(rows: np.ndarray, size: int) -> slice | None:
    """The slice that picks these rows of an axis of `size`, if there is one."""
    if len(rows) < 2 or rows.min() < -size or rows.max() >= size:
        return None
    rows = rows % size
    step = int(rows[1] - rows[0])
    if step == 0 or np.any(np.diff(rows) != step):
        return None
    stop = int(rows[-1]) + step
    return slice(int(rows[0]), stop if stop >= 0 else None, step)


def take_rows(stage: Stage, x: Node, rows: np.ndarray, site: Site | None) -> Node:
    """`x[rows[:, 0], rows[:, 1], ...]`, as `x` itself or a slice of it where that is the same."""
    spec = Spec((len(rows), *x.shape[rows.shape[1] :]), x.dtype)
    moving = [axis for axis, column in enumerate(rows.T) if np.any(column != column[0])]
    if len(moving) == 1 and (span := as_slice(rows[:, moving[0]], x.shape[moving[0]])):
        if spec.shape == x.shape and span.step == 1:
            return x
        key = tuple(span if axis in moving else int(row) for axis, row in enumerate(rows[0]))
        return stage.add(gather, (x,), {"key": key}, spec, site)
    indices = [stage.constant(column.copy()) for column in rows.T]
    return stage.add(gather, (x, *indices), {"key": (INDEX,) * len(indices)}, spec, site)


def _runs(nodes: Sequence[Node], dtype: np.dtype) -> list[tuple[object, list[Node]]]:
    """Neighbours grouped by origin: "constant", the id of the array whose rows they are, or None."""

    def origin(node: Node) -> int | str | None:
        if node.op is constant:
            return "constant"
        row = row_of(node)
        return id(row[0]) if row and node.dtype == dtype else None

    return [(kind, list(group)) for kind, group in groupby(nodes, origin)]


def has_long_run(nodes: Sequence[Node], dtype: np.dtype) -> bool:
    return len(nodes) >= LONG_RUN and any(kind and len(run) >= LONG_RUN for kind, run in _runs(nodes, dtype))


def stack_rows(stage: Stage, nodes: Sequence[Node], dtype: np.dtype, site: Site | None) -> Node:
    """`np.stack(nodes)` of `dtype`, with one op for each long run of constants or of rows of one array."""

    def plain(run: list[Node]) -> Node:
        parts = [stage.constant(np.asarray(x.params["value"], dtype)) if x.op is constant else x for x in run]
        spec = Spec((len(run), *run[0].shape), np.result_type(*{x.dtype for x in parts}))
        return stage.add(stack, tuple(parts), {"axis": 0}, spec, site)

    pieces: list[Node] = []
    loose: list[Node] = []
    for kind, run in _runs(nodes, dtype):
        if kind is None or len(run) < min(LONG_RUN, len(nodes)):
            loose += run
            continue
        if loose:
            pieces.append(plain(loose))
            loose = []
        if kind == "constant":
            pieces.append(stage.constant(np.array([x.params["value"] for x in run], dtype)))
        else:
            rows = np.array([x.params["key"][: len(x.inputs[0].shape) - len(x.shape)] for x in run], np.int64)
            pieces.append(take_rows(stage, run[0].inputs[0], rows, site))
    if loose:
        pieces.append(plain(loose))
    if len(pieces) == 1:
        return pieces[0]
    return stage.add(concatenate, tuple(pieces), {"axis": 0}, Spec((len(nodes), *nodes[0].shape), dtype), site)
