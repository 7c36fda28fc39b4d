"""Variants of a callback's graph that suit its derivatives.

cond(t < stop, f, g)    becomes    where(t < stop, f(...), g(...))    in `without_branches`
exp(x)                  becomes    a huge constant where it would overflow    in `saturated`
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from autodiff.graph.control.cond import SIDES, cannot_fail, cond
from autodiff.graph.function import Function
from autodiff.graph.leaves import constant, guard, output
from autodiff.graph.node import Node
from autodiff.graph.simplify import simplify
from autodiff.graph.stage import stage_function
from gradients.base.arithmetic import stop_gradient
from gradients.base.selection import where
from gradients.traced import Array

_GROWING = frozenset({"exp", "exp2", "expm1", "sinh", "cosh", "power"})
_HUGE = 1e280


def _is_harmless(node: Node) -> bool:
    """Whether it may be run where its branch is not taken."""
    if node.op is cond:
        return all(_is_harmless(x) for side in SIDES for x in node.params[side].nodes)
    return node.op is output or node.op is guard or cannot_fail(node)


def _may_overflow(node: Node) -> bool:
    return node.op.name in _GROWING and node.dtype == np.float64


def _saturate(node: Node, operands: Sequence[Array]) -> Array:
    value = stop_gradient(node.op(*operands))
    is_huge = np.abs(value) > _HUGE
    return where(is_huge, np.sign(value) * _HUGE, node.op(*[where(is_huge, 1.0, x) for x in operands]))


def _replay(graph: Function, inputs: Sequence[Any], saturates: bool) -> list[Any]:
    known = dict(zip(graph.inputs, inputs))
    for node in graph.nodes:
        operands = [known[x] for x in node.inputs]
        if node.op is cond and _is_harmless(node):
            sides = [_replay(node.params[side], operands[1:], saturates) for side in SIDES]
            known[node] = [where(operands[0], x, y) for x, y in zip(*sides)]
        elif node.op is constant or node.op is output:
            known[node] = operands[0][node.params["index"]] if operands else node.params["value"]
        elif saturates and _may_overflow(node):
            known[node] = _saturate(node, operands)
        elif node.op is not guard:
            known[node] = node.op(*operands, **node.params)
    return [known[y] for y in graph.outputs]


def _rewritten(graph: Function, saturates: bool) -> Function:
    return simplify(stage_function(lambda *inputs: _replay(graph, inputs, saturates), graph.inputs)[0])


def without_branches(graph: Function) -> Function:
    """So that what lies within a branch can be watched."""
    return _rewritten(graph, False)


def saturated(graph: Function) -> Function | None:
    """`1 / (1 + exp(x))` is zero past an overflow, but its slope there is NaN. None if nothing can overflow.

    A ratio of two huge numbers would come out wrong, so this is only for a derivative that has failed without it.
    """
    return _rewritten(graph, True) if any(map(_may_overflow, without_branches(graph).nodes)) else None
