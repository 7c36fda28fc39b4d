"""A function that also computes its values at a second point, along the path of the first, and reports as it goes.

    y = where(x > 0, sin(x), 0)        before
    m = x > 0; y = where(m, sin(x), 0)
    y2 = where(m, sin(x2), 0)          a shadow: masks, indices, branches and trip counts stay those of x

A `Visitor` sees each node with its shadows, and keeps a `State` of scalars, which is carried through every loop and
branch. `trace.screen` is one.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from itertools import compress, islice
from typing import Any, NamedTuple, Protocol

import numpy as np

from autodiff.graph.control.cond import SIDES, cond
from autodiff.graph.control.scan import Scan
from autodiff.graph.control.while_loop import while_loop
from autodiff.graph.flow import around_loop, outputs_reached
from autodiff.graph.function import Function, pinned
from autodiff.graph.leaves import output
from autodiff.graph.node import Node, is_smooth
from autodiff.graph.stage import Stage

State = dict[Hashable, Any]


class Shadowed(NamedTuple):
    """A value, and what it is at each other point. It has `shadows` (perhaps none at all) only if it varies."""

    value: Node
    shadows: tuple[Node, ...] | None = None


class Visitor(Protocol):
    lanes: int
    """The number of other points."""

    def visit(self, node: Node, operands: Sequence[Shadowed], state: State) -> None:
        """Called for each op with an operand that varies. It may replace the entries of `state`."""

    def looks_into(self, function: Function) -> bool:
        """Whether `function` may hold a node that `visit` cares for."""

    def loop_state(self, body: Function, carries: int) -> State:
        """The first values of more entries, which last for one run of this loop."""

    def leave(self, ended: State, state: State) -> None:
        """That loop has `ended` with these values of them."""


def walk(
    stage: Stage, function: Function, inputs: Sequence[Shadowed], visitor: Visitor, state: State
) -> list[Shadowed]:
    """Build `function` on `stage`."""
    known: dict[Node, Any] = dict(zip(function.inputs, inputs, strict=True))
    for node in function.nodes:
        if node.op is output:
            known[node] = known[node.inputs[0]][node.params["index"]]
            continue
        operands = [known[x] for x in node.inputs]
        varies = any(x.shadows is not None for x in operands)
        extend = _extension(node) if varies else None
        if extend and (visitor.lanes or any(map(visitor.looks_into, _functions(node)))):
            with pinned(node.site):
                known[node] = extend(stage, node, operands, visitor, state)
            continue
        if varies:
            visitor.visit(node, operands, state)
        made, shadows = stage.copy(node, [x.value for x in operands]), None
        if varies and _passes_changes(node):
            shadows = [stage.copy(node, [lane(x, at) for x in operands]) for at in range(visitor.lanes)]
        if not node.op.multiple:
            known[node] = Shadowed(made, None if shadows is None else tuple(shadows))
            continue
        known[node] = [
            Shadowed(y, tuple(row[at] for row in shadows) if shadows is not None and y.dtype.kind in "fc" else None)
            for at, y in enumerate(made)
        ]
    return [known[node] for node in function.outputs]


def lane(x: Shadowed, at: int) -> Node:
    return x.value if x.shadows is None else x.shadows[at]


def _passes_changes(node: Node) -> bool:
    return is_smooth(node) and not (node.op.evaluate is np.sign and node.dtype.kind == "f")


def _functions(node: Node) -> list[Function]:
    return [x for x in node.params.values() if isinstance(x, Function)]


def _extension(node: Node) -> Any:
    return _loop if isinstance(node.op, Scan) or node.op is while_loop else _branch if node.op is cond else None


class _Packing(NamedTuple):
    """Values as a flat list: they themselves, and then the shadows of those that vary."""

    varying: Sequence[bool]
    lanes: int

    def pack(self, values: Sequence[Shadowed]) -> list[Node]:
        shadows = [lane(x, at) for x in compress(values, self.varying) for at in range(self.lanes)]
        return [*(x.value for x in values), *shadows]

    def unpack(self, supply: Iterator[Node]) -> list[Shadowed]:
        values = list(islice(supply, len(self.varying)))
        return [
            Shadowed(x, tuple(islice(supply, self.lanes)) if flag else None) for x, flag in zip(values, self.varying)
        ]

    def placeholders(self, stage: Stage, likes: Sequence[Node]) -> list[Node]:
        return list(map(stage.placeholder, self.pack(list(map(Shadowed, likes)))))


def _branch(stage: Stage, node: Node, operands: Sequence[Shadowed], visitor: Visitor, state: State) -> list[Shadowed]:
    predicate, *values = operands
    given = _Packing([x.shadows is not None for x in values], visitor.lanes)
    reached = [outputs_reached(node.params[side], given.varying, True) for side in SIDES]
    made, sides = _Packing(list(map(any, zip(*reached))), visitor.lanes), {}
    for side in SIDES:
        inner, function = Stage(), node.params[side]
        inputs, own = (
            given.placeholders(inner, function.inputs),
            {key: inner.placeholder(x) for key, x in state.items()},
        )
        inputs += own.values()
        results = walk(inner, function, given.unpack(iter(inputs)), visitor, own)
        sides[side] = inner.finish(inputs, [*made.pack(results), *(own[key] for key in state)])[0]
    supply = iter(stage.apply(cond, [predicate.value, *given.pack(values), *state.values()], sides))
    found = made.unpack(supply)
    state.update(zip(list(state), supply))
    return found


def _loop(stage: Stage, node: Node, operands: Sequence[Shadowed], visitor: Visitor, state: State) -> list[Shadowed]:
    params, body, test = dict(node.params), node.params["body"], node.params.get("test")
    carries, moving = params["carries"], params["carries"] + params.get("sequences", 0)
    flags = around_loop([x.shadows is not None for x in operands], carries, lambda x: outputs_reached(body, x, True))
    spans = slice(carries), slice(carries, moving), slice(moving, None)
    carried, rows, fixed = packings = [_Packing(flags[span], visitor.lanes) for span in spans]
    stacked = _Packing(outputs_reached(body, flags, True)[carries:], visitor.lanes)
    first = visitor.loop_state(body, carries) | state

    def opened(function: Function) -> tuple[Stage, list[Node], list[Shadowed], State]:
        inner = Stage()
        parts = [packing.placeholders(inner, function.inputs[span]) for packing, span in zip(packings, spans)]
        own = {key: inner.placeholder(x) for key, x in first.items()}
        values = [x for packing, part in zip(packings, parts) for x in packing.unpack(iter(part))]
        return inner, [*parts[0], *own.values(), *parts[1], *parts[2]], values, own

    inner, inputs, values, own = opened(body)
    if test:  # A test has no way to keep state, so it is visited at the start of each pass, and after the last.
        walk(inner, test, values, visitor, own)
    results = walk(inner, body, values, visitor, own)
    outputs = [*carried.pack(results[:carries]), *(own[key] for key in first), *stacked.pack(results[carries:])]
    params["body"] = inner.finish(inputs, outputs)[0]
    if test:
        inner, inputs, values, own = opened(test)
        params["test"] = inner.finish(inputs, [walk(inner, test, values, visitor, own)[0].value])[0]
    head, middle = [*carried.pack(operands[:carries]), *first.values()], rows.pack(operands[carries:moving])
    params |= {"carries": len(head)} | ({} if test else {"sequences": len(middle)})
    supply = iter(stage.apply(node.op, [*head, *middle, *fixed.pack(operands[moving:])], params))
    finals = carried.unpack(supply)
    last = dict(zip(first, supply))
    state.update({key: last.pop(key) for key in state})
    visitor.leave(last, state)
    if test:
        walk(stage, test, [*finals, *operands[carries:]], visitor, state)
    return [*finals, *stacked.unpack(supply)]
