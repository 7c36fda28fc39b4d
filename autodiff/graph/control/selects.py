"""Running both sides of a small branch, and choosing between their results.

    cond(p, lambda: sqrt(x[i]), lambda: y)     where(p, sqrt(where(p, x[where(p, i, 0)], 1)), y)

A loop without branches can be run for many passes at once. The inner `where`s make the side that is not taken harmless:
its indices are valid, its guards hold, and a NaN in its derivative, of any order, stops where its operands enter.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from autodiff.graph.control.cond import SIDES, cannot_fail, cond
from autodiff.graph.control.fission import SMALL_ROW
from autodiff.graph.function import Function, pinned
from autodiff.graph.leaves import constant, guard
from autodiff.graph.node import Node, is_smooth
from autodiff.graph.stage import Stage
from autodiff.tape.data import DataOrNumber
from gradients.base.indexing import gather
from gradients.base.selection import where

_MOST_NODES, _MOST_COSTLY = 60, 4
_ONLY_MOVE_COTANGENTS = frozenset({"add", "subtract", "negative", "positive", "where", "astype", "sum"})


def with_selects(function: Function, keeps_floats: bool = False) -> Function:
    """`function` without the branches that are small enough to run both sides of.

    A loop that may stop is never run for many passes at once. It `keeps_floats`: the branches that pick between those,
    which the processor can predict, where a `where` would have to wait for its condition.
    """
    if not any(node.op is cond for node in function.nodes):
        return function
    stage = Stage()
    new: dict[Node, Any] = {x: stage.placeholder(x) for x in function.inputs}
    for node in function.nodes:
        operands = [new[x] for x in node.inputs]
        if node.op is not cond:
            new[node] = stage.copy(node, operands)
            continue
        sides = [with_selects(node.params[side], keeps_floats) for side in SIDES]
        if not _are_small(sides) or (keeps_floats and any(y.dtype.kind in "fc" for y in sides[0].outputs)):
            new[node] = stage.add(cond, tuple(operands), dict(zip(SIDES, sides)), node.specs, node.site)  # type: ignore[attr-defined]
            continue
        with pinned(node.site):
            flag = operands[0]
            values = [
                stage.constant(x.dtype.type(y.params["value"])) if y.op is constant and not y.shape else y
                for x, y in zip(sides[0].inputs, operands[1:])
            ]
            results = [_predicated(stage, side, values, flag, taken) for side, taken in zip(sides, (True, False))]
            new[node] = [x if x is y else stage.apply(where, (flag, x, y), {}) for x, y in zip(*results)]
    return Function([new[x] for x in function.inputs], [new[x] for x in function.outputs], stage.guards)


def _are_small(sides: Sequence[Function]) -> bool:
    nodes = [node for side in sides for node in side.nodes if node.op is not constant]
    if len(nodes) > _MOST_NODES or sum(is_smooth(node) and not node.op.cheap for node in nodes) > _MOST_COSTLY:
        return False
    if not all(node.op is guard or (node.op is gather and node.inputs[0].size) or cannot_fail(node) for node in nodes):
        return False
    values = [*sides[0].outputs, *nodes, *(x for node in nodes for x in node.inputs[node.op is gather :])]
    return all(math.prod(x.shape) <= SMALL_ROW for x in values)


def _predicated(stage: Stage, side: Function, values: Sequence[Node], flag: Node, taken: bool) -> list[Node]:
    """The outputs of `side`, which count only where `flag` is `taken`."""

    def masked(x: Node, harmless: DataOrNumber) -> Node:
        return stage.apply(where, (flag, x, harmless) if taken else (flag, harmless, x), {})

    new: dict[Node, Node] = dict(zip(side.inputs, values))
    shielded: set[Node] = set()  # Every way back from these to the operands passes a mask.
    for node in side.nodes:
        operands = [new[x] for x in node.inputs]
        exposed = [at for at, x in enumerate(node.inputs) if x not in shielded and x.dtype.kind in "fc"]
        if node.op is guard:
            operands[0] = masked(*operands)
        elif node.op is gather:
            operands[1:] = [masked(index, index.dtype.type(0)) for index in operands[1:]]
        elif is_smooth(node) and node.op.family != "index_map" and node.op.name not in _ONLY_MOVE_COTANGENTS:
            for at in exposed:
                operands[at] = masked(operands[at], operands[at].dtype.type(1))
            exposed = []
        if not exposed or not is_smooth(node):
            shielded.add(node)
        new[node] = stage.copy(node, operands)
    return [new[x] for x in side.outputs]
