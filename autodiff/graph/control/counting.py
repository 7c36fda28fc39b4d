"""Finding the count of a `while` loop that tests a counter.

    i = 0; while True: ...; i += 1; if not i < n: break         for i in range(max(n, 1)): ...

With a count, the loop has a bound on what it saves, and if nothing else can end it, it is a `scan`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from autodiff.graph.control.cond import SIDES, cond
from autodiff.graph.control.counters import increments
from autodiff.graph.flow import downstream
from autodiff.graph.function import Function, replay
from autodiff.graph.leaves import constant, output
from autodiff.graph.node import Node
from autodiff.graph.stage import Stage, extract
from autodiff.tape.data import Data
from gradients import Op
from gradients.base.arithmetic import add, greater, greater_equal, less, less_equal, multiply, negative, subtract
from gradients.traced import Array

# `op(x, y)` is `(x - y + bias >= 0) == sense`.
_COMPARISONS: dict[Op, tuple[int, bool]] = {
    less: (0, False),
    less_equal: (-1, False),
    greater: (-1, True),
    greater_equal: (0, True),
}


class Ending(NamedTuple):
    """After `passes` passes of the body `early`, one of the body `late` is sure to end the loop."""

    passes: Data
    early: Function
    late: Function
    is_exit_only: bool
    """Whether the two differ only in the first carry, which says that the loop ends."""


def ending(body: Function, first: Sequence[Array], carries: int) -> Ending | None:
    """For a body of `build_loop` that `stops`, and its inputs in the first pass."""
    fixed = dict.fromkeys(body.inputs[carries + 1 :], 0) | {body.inputs[carries]: 1}
    linear = _slopes(body, dict.fromkeys(body.inputs, 0))
    for test in (x for x in body.nodes if x.op in _COMPARISONS and all(y in linear for y in x.inputs)):
        for is_true_later in (False, True):
            if not _is_nonzero((late := _specialised(body, test, is_true_later)).outputs[0]):
                continue
            early = _specialised(body, test, not is_true_later)
            slopes = _slopes(body, fixed | {body.inputs[at]: step for at, step in increments(early, carries).items()})
            slope = slopes[test.inputs[0]] - slopes[test.inputs[1]] if all(x in slopes for x in test.inputs) else 0
            bias, sense = _COMPARISONS[test.op]
            if not slope or is_true_later != (sense == (slope > 0)):
                continue
            x, y = replay(extract(body.inputs, test.inputs), first)
            short = y - x - bias if slope > 0 else x - y + bias + 1
            passes = np.maximum(short if abs(slope) == 1 else (short + (abs(slope) - 1)) // abs(slope), 0)
            return Ending(passes, early, late, downstream(body, [test]).isdisjoint([*body.outputs[1:], *body.guards]))
    return None


def _slopes(body: Function, inputs: dict[Node, int]) -> dict[Node, int]:
    """The integers that change by a constant in each pass if these inputs do, with that constant."""
    slopes = {x: slope for x, slope in inputs.items() if x.dtype == np.int64 and not x.shape}
    for node in body.nodes:
        if node.dtype != np.int64 or node.shape or not all(x in slopes for x in node.inputs):
            continue
        own = [slopes[x] for x in node.inputs]
        if node.op is constant:
            slopes[node] = 0
        elif node.op in (add, subtract, negative):
            slopes[node] = int(node.op(*own))
        elif node.op is multiply and (factors := [x.params["value"] for x in node.inputs if x.op is constant]):
            slopes[node] = sum(own) * int(factors[0])
    return slopes


def _specialised(body: Function, test: Node, outcome: bool) -> Function:
    """`body` where `test` has this outcome, without the sides of branches that are then not taken."""
    stage = Stage()
    inputs = [stage.placeholder(x) for x in body.inputs]
    outputs = _inlined(stage, body, dict(zip(body.inputs, inputs)) | {test: stage.constant(np.bool_(outcome))})
    return Function(inputs, outputs, stage.guards)


def _inlined(stage: Stage, function: Function, given: Mapping[Node, Any]) -> list[Node]:
    new = dict(given)
    for node in function.nodes:
        operands = [new[x] for x in node.inputs]
        if node in new:
            continue
        if node.op is cond and operands[0].op is constant:
            side = node.params[SIDES[not operands[0].params["value"]]]
            new[node] = _inlined(stage, side, dict(zip(side.inputs, operands[1:])))
        else:
            new[node] = stage.copy(node, operands)
    return [new[x] for x in function.outputs]


def _is_nonzero(flag: Node) -> bool:
    if flag.op is output and (branching := flag.inputs[0]).op is cond:
        return all(_is_nonzero(branching.params[side].outputs[flag.params["index"]]) for side in SIDES)
    return flag.op is constant and bool(flag.params["value"])


def never_stops(body: Function) -> bool:
    return body.outputs[0].op is constant and not body.outputs[0].params["value"]
