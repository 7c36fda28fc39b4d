"""Choosing the passes that roll together. Inner loops roll first."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from autodiff.graph.function import Function
from autodiff.graph.leaves import output
from autodiff.graph.node import Node, topological_order
from autodiff.graph.rolling.passes import Form, Pass
from autodiff.graph.rolling.splice import Splicer
from autodiff.graph.rolling.template import is_guarded, rolled
from autodiff.graph.rolling.wiring import Mismatch, Register, Wiring
from autodiff.graph.stage import Stage
from gradients.base.indexing import gather

# Below these sizes a loop compiles quickly as it is, and its passes can fuse with each other.
FEWEST_PASSES = 4
FEWEST_NODES = 48
MOST_MISMATCHES = 8
# A short loop over large arrays, such as the layers of a network, is not worth copying them into one.
SHORT_LOOP, LARGE_COLUMN = 32, 1 << 16


@dataclass
class Span:
    """One run of a loop, as positions in the trace: pass `i` is `cuts[i]:cuts[i + 1]`, and holds `inner[i]`."""

    key: Callable[[], object]  # A weak reference to its iterator.
    cuts: list[int] = field(default_factory=list)
    inner: list[list[Span]] = field(default_factory=list)


def roll(nodes: list[Node], spans: list[Span], function: Function) -> Function:
    """`function`, with loops in place of passes. `nodes` are all that its stage built, in order."""
    if not spans and len(nodes) < FEWEST_NODES:
        return function
    splicer = Splicer(nodes, function.outputs)
    try:
        sequence = Roller(splicer).stretch(0, len(nodes), spans)
        if not splicer.templates:
            return function
        return _expanded(function, [node for node in sequence if is_guarded(node.op, node.params)])
    finally:
        splicer.undo()


def _expanded(function: Function, guards: list[Node]) -> Function:
    stage = Stage()
    inputs = [stage.placeholder(x) for x in function.inputs]
    new: dict[Node, Any] = dict(zip(function.inputs, inputs))
    for node in topological_order([*guards, *function.outputs], set(new)):
        operands = [new[x] for x in node.inputs]
        if node.op is rolled:
            new[node] = node.params["template"].expand(stage, operands, node.site)
        else:
            new[node] = stage.copy(node, operands)
    return Function(inputs, [new[x] for x in function.outputs], stage.guards)


class Roller:
    def __init__(self, splicer: Splicer) -> None:
        self.splicer, self.nodes, self.forms = splicer, splicer.nodes, splicer.forms

    def stretch(self, start: int, stop: int, spans: list[Span]) -> list[Node]:
        """The nodes that replace `nodes[start:stop]`, which hold these loops."""
        sequence: list[Node] = []
        for span in spans:
            sequence += self._unmarked(start, span.cuts[0])
            sequence += self._loop(span)
            start = span.cuts[-1]
        return sequence + self._unmarked(start, stop)

    def _unmarked(self, start: int, stop: int) -> list[Node]:
        """Loops that run in C, such as `sum(terms)`, have no marks. They show as one op repeated at one site."""
        if stop - start < FEWEST_NODES:
            return self.nodes[start:stop]
        sequence: list[Node] = []
        for (op, _), group in groupby(self.nodes[start:stop], lambda node: (node.op, node.site)):
            run = list(group)
            if len(run) >= FEWEST_NODES and op is not gather and op is not output and not op.multiple:
                passes = [self.forms.split([node]) for node in run]
                sequence += self._passes(passes, range(start + 1, start + len(run) + 1))
            else:
                sequence += run
            start += len(run)
        return sequence

    def _loop(self, span: Span) -> list[Node]:
        bodies, ends = [], []
        for start, stop, inner in zip(span.cuts, span.cuts[1:], span.inner):
            if start < stop:
                bodies.append(self.stretch(start, stop, inner))
                ends.append(stop)
        if len(bodies) < FEWEST_PASSES or span.cuts[-1] - span.cuts[0] < FEWEST_NODES:
            return [node for body in bodies for node in body]
        return self._passes([self.forms.split(body) for body in bodies], ends)

    def _passes(self, passes: list[Pass], ends: Sequence[int]) -> list[Node]:
        """Roll what can be rolled. `ends` has the position in the trace at which each pass ends."""
        return [node for start, stop in _runs(passes) for node in self._range(passes, ends, start, stop)]

    def _range(self, passes: list[Pass], ends: Sequence[int], start: int, stop: int) -> list[Node]:
        """Roll `passes[start:stop]` as one loop, or else as several, split where they stop fitting together."""
        sequence: list[Node] = []
        limits, mismatches = [stop], 0
        while limits and mismatches <= MOST_MISMATCHES:
            part = passes[start : limits[-1]]
            try:
                sequence += self._replace(part, ends[limits[-1] - 1])
                start = limits.pop()
            except Mismatch as mismatch:
                mismatches += 1
                limits.append(start + min(max(mismatch.index, 1), len(part) - 1))
        return sequence + _unrolled(passes[start:stop])

    def _replace(self, passes: list[Pass], end: int) -> list[Node]:
        form = passes[0].form
        if len(passes) < FEWEST_PASSES or len(passes) * _weight(form) < FEWEST_NODES:
            return _unrolled(passes)
        wiring = Wiring(passes)
        scanned = list(wiring.scanned.values())
        if len(passes) < SHORT_LOOP and any(math.prod(column.spec.shape) > LARGE_COLUMN for column in scanned):
            return _unrolled(passes)
        exported, moved = self.splicer.read_from(end, _unrolled(passes))
        exports, stacked = _exports(wiring, set(exported))
        try:
            return self.splicer.splice(wiring, stacked, exports, end) + moved
        except OverflowError:  # A Python integer that its op compares without converting it.
            return _unrolled(passes)


def _exports(wiring: Wiring, nodes: set[Node]) -> tuple[dict[Node, Register | tuple[int, int]], list[int]]:
    """Where each of these nodes is found after the loop, and the step that gives the rows of each stack."""
    reads: dict[int, list[tuple[int, Node]]] = defaultdict(list)
    for time, one in enumerate(wiring.passes):
        for step, node in enumerate(one.nodes):
            if node in nodes:
                reads[step].append((time, node))
    exports: dict[Node, Register | tuple[int, int]] = {}
    stacked: list[int] = []
    for step, rows in reads.items():
        time, node = rows[0]
        if time == len(wiring.passes) - 1:
            exports[node] = wiring.final_register(step)
        else:
            exports |= {node: (len(stacked), time) for time, node in rows}
            stacked.append(step)
    return exports, stacked


def _runs(passes: list[Pass]) -> list[tuple[int, int]]:
    edges = [time for time in range(1, len(passes)) if passes[time].form is not passes[time - 1].form]
    return list(zip([0, *edges], [*edges, len(passes)]))


def _unrolled(passes: list[Pass]) -> list[Node]:
    return [node for one in passes for node in one.nodes]


def _weight(form: Form) -> int:
    return sum(FEWEST_NODES if step.op is rolled else 1 for step in form.steps)
