"""Integers that move evenly with a loop's counter.

    k = 5; for t in range(n): y = x[k]; k += 2     for t in range(n): y = x[5 + 2 * t]

An index of that kind runs through a slice, so the reads of all passes are one view.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from autodiff.graph.function import Function
from autodiff.graph.leaves import constant
from autodiff.graph.node import Node
from autodiff.tape.data import DataOrNumber
from gradients import Traced
from gradients.base.arithmetic import add, multiply, negative, subtract

_LARGEST = 2**31
"""Of a first value or a step. Their products cannot overflow."""


class Progression(NamedTuple):
    """`first + step * counter`. `first` may be an array."""

    first: Any
    step: int

    def as_slice(self, length: int, extent: int) -> slice | None:
        """The slice that this index runs through in `length` passes, along an axis of `extent`."""
        first = int(self.first)
        last = first + self.step * (length - 1)
        if not self.step or (first < 0) != (last < 0) or not all(-extent <= x < extent for x in (first, last)):
            return None
        stop = last % extent + (1 if self.step > 0 else -1)
        return slice(first % extent, stop if stop >= 0 else None, self.step)


def progressions(body: Function, counter: Node, fixed: Mapping[Node, DataOrNumber]) -> dict[Node, Progression]:
    """The nodes that are known to be progressions in `counter`. `fixed` has values of other inputs."""
    found = {counter: Progression(0, 1)}
    for node in [*body.inputs, *body.nodes]:
        if node.dtype != np.int64 or node is counter:
            continue
        value = node.params["value"] if node.op is constant else fixed.get(node)
        if value is not None and not isinstance(value, Traced):
            new: Progression | None = Progression(value, 0) if node.size <= 1024 else None
        else:
            new = _combined(node, [found[x] for x in node.inputs]) if all(x in found for x in node.inputs) else None
        if new and abs(new.step) < _LARGEST and np.all(np.abs(new.first) < _LARGEST):
            found[node] = new
    return found


def _combined(node: Node, operands: list[Progression]) -> Progression | None:
    if node.op in (add, subtract, negative):
        firsts, steps = zip(*operands)
        return Progression(node.op(*firsts), int(node.op(*steps)))
    if node.op is multiply:
        for factor, other in (operands, operands[::-1]):
            if not factor.step and not np.shape(factor.first):
                return Progression(other.first * factor.first, other.step * int(factor.first))
    return operands[0] if node.op.name in ("astype", "positive") else None


def increments(body: Function, carries: int) -> dict[int, int]:
    """The integer carries to which each pass adds a constant, with that constant."""
    found = {}
    for at, (old, new) in enumerate(zip(body.inputs[:carries], body.outputs)):
        if old.dtype == np.int64 and not old.shape and old is not new:
            change = progressions(body, old, {}).get(new)
            if change and change.step == 1:
                found[at] = int(change.first)
    return found
