"""Taking the part of a carried array that a loop touches out of that array.

    for k in range(n): c[i, j] += a[k]       s = c[i, j];  for k in range(n): s += a[k];   c[i, j] = s
    for t in range(n): y[t] = f(x[t])        rows = [f(x[t]) for t in range(n)];           y[:n] = rows

The first may then be a sum, and the second need not be a loop at all. All accesses must agree on the indices taken out.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from autodiff.graph.control.counters import Progression
from autodiff.graph.control.fission import SMALL_ROW
from autodiff.graph.control.undo import versions
from autodiff.graph.function import Function, pinned
from autodiff.graph.node import Node
from autodiff.graph.stage import Stage
from gradients import INDEX, Spec
from gradients.base.arithmetic import cast
from gradients.base.indexing import gather, scatter_add, update
from gradients.keys import Key, select

_ALL = slice(None)
_WASTE = 4
"""How many times larger the part may be than the largest access to it."""


class Part(NamedTuple):
    """`array[key]`, with a fixed input of the body for each marker. If it moves, each pass has a row along `axis`."""

    key: Key
    indices: list[Node]
    axis: int | None
    spec: Spec
    accesses: dict[Node, tuple[Key, list[Node]]]
    """For each read and write, its key and indices within the part or its row."""


def _entries(access: Node) -> list[object] | None:
    """For each axis an int, a range or the node of a scalar index."""
    indices = access.inputs[1 if access.op is gather else 2 :]
    if any(x.shape for x in indices) or any(entry is None or entry is False for entry in access.params["key"]):
        return None
    supply = iter(indices)
    found = select(access.params["key"], access.inputs[0].shape, [()] * len(indices))
    return [next(supply) if entry is INDEX else entry for entry in found.entries]


def _as_key(entries: list[int | range | slice | Node]) -> tuple[Key, list[Node]]:
    key = [
        INDEX
        if isinstance(x, Node)
        else slice(x.start, x.stop if x.stop >= 0 else None, x.step)
        if type(x) is range
        else x
        for x in entries
    ]
    return tuple(key), [x for x in entries if isinstance(x, Node)]


def touched_part(
    body: Function, position: int, fixed: set[Node], progressions: Mapping[Node, Progression], length: int | None
) -> Part | None:
    """The part of this carry to which the loop keeps. Without a `length`, only one that does not move."""
    array, chain = body.inputs[position], versions(body.outputs[position])
    every = set(chain)
    if chain[0] is not array or len(chain) == 1 or not array.size or sum(y in every for y in body.outputs) > 1:
        return None
    accesses = [node for node in body.nodes if not every.isdisjoint(node.inputs)]
    for node in accesses:
        is_write = node.op in (update, scatter_add) and node in every
        if not (is_write or node.op is gather) or not every.isdisjoint(node.inputs[1:]) or _entries(node) is None:
            return None
    table: list[Any] = [_entries(node) for node in accesses]
    outer: list[int | range | slice | Node] = []
    axis = None
    for extent, (first, *others) in zip(array.shape, zip(*table)):
        is_node = isinstance(first, Node)
        if type(first) is range or not all(
            x is first or not (is_node or isinstance(x, Node)) and x == first for x in others
        ):
            outer.append(_ALL)
        elif not is_node or first in fixed:
            outer.append(first)
        elif (
            axis is None and length and first in progressions and (span := progressions[first].as_slice(length, extent))
        ):
            axis = sum(x is _ALL for x in outer)
            outer.append(span)
        else:
            outer.append(_ALL)
    kept = [at for at, entry in enumerate(outer) if entry is _ALL]
    spec = Spec(tuple(array.shape[at] for at in kept), array.dtype)
    largest = max(math.prod(len(x) for x in entries if type(x) is range) for entries in table)
    if len(kept) == len(outer) or spec.size > max(_WASTE * largest, SMALL_ROW):
        return None
    within = {node: _as_key([entries[at] for at in kept]) for node, entries in zip(accesses, table)}
    return Part(*_as_key(outer), axis, spec, within)


def promoted(body: Function, carries: int, parts: Mapping[int, Part]) -> Function:
    """The body on the parts. One that moves is no carry any more, but a sequence after the counter and a row."""
    stage = Stage()
    new: dict[Node, Any] = {
        x: stage.placeholder(parts[at].spec if at in parts else x) for at, x in enumerate(body.inputs)
    }
    accesses = {node: within for part in parts.values() for node, within in part.accesses.items()}
    for node in body.nodes:
        if node not in accesses:
            new[node] = stage.copy(node, [new[x] for x in node.inputs])
            continue
        key, indices = accesses[node]
        x, *values = (new[x] for x in node.inputs[: 1 if node.op is gather else 2])
        with pinned(node.site):
            if key != tuple(slice(0, extent, 1) for extent in x.shape):
                new[node] = node.op(x, *values, *(new[index] for index in indices), key=key)
            elif values:
                value = np.broadcast_to(cast(values[0], x.dtype), x.shape) if x.shape else cast(values[0], x.dtype)
                new[node] = x + value if node.op is scatter_add else stage.lift(value)
            else:
                new[node] = x
    moving = [at for at, part in parts.items() if part.axis is not None]
    order = [at for at in range(carries) if at not in moving]
    inputs = [new[body.inputs[at]] for at in [*order, carries, *moving, *range(carries + 1, len(body.inputs))]]
    return Function(inputs, [new[body.outputs[at]] for at in [*order, *moving]], stage.guards)
