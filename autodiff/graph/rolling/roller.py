"""Choosing the passes that roll together. Inner loops roll first."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from autodiff.graph.function import Function
from autodiff.graph.leaves import output
from autodiff.graph.node import Node, topological_order
from autodiff.graph.rolling.branches import roll_branches
from autodiff.graph.rolling.heads import Heads
from autodiff.graph.rolling.passes import Form, Pass
from autodiff.graph.rolling.splice import Splicer
from autodiff.graph.rolling.template import Template, is_guarded, rolled
from autodiff.graph.rolling.trips import roll_trips
from autodiff.graph.rolling.wiring import INTEGER, Column, Mismatch, Wiring
from autodiff.graph.stage import Stage
from gradients import Spec
from gradients.base.indexing import gather
from gradients.traced import spec_of

# Below these sizes a loop compiles quickly as it is, and its passes can fuse with each other.
FEWEST_PASSES = 4
FEWEST_NODES = 48
# A few runs of like passes are cheaper as separate loops than as one loop with a branch.
MOST_RUNS = 6
MOST_FORMS = 8
MOST_MISMATCHES = 8
# A short loop over large arrays, such as the layers of a network, is not worth copying them into one.
SHORT_LOOP, LARGE_COLUMN = 32, 1 << 16


@dataclass
class Span:
    """One run of a loop, as positions in the trace: pass `i` is `cuts[i]:cuts[i + 1]`, and holds `inner[i]`."""

    key: Any
    cuts: list[int] = field(default_factory=list)
    inner: list[list[Span]] = field(default_factory=list)
    iterable: Any = None
    heads: Heads | None = None
    """Noted from the first pass that has a guard, for as long as they may be of use."""
    is_watched: bool = True
    visits: int = 0
    skipped: int = 0
    """The passes before the first noted head that built nothing, and so were joined to the next."""


def roll(nodes: list[Node], spans: list[Span], function: Function, settled: Container[Node], cut: set[Any]) -> Function:
    """`function`, with loops in place of passes. `nodes` are all that its stage built, in order.

    The keys of loops that a test cut short, and whose length remains a guard, are added to `cut`.
    """
    if not spans and len(nodes) < FEWEST_NODES:
        return function
    splicer = Splicer(nodes, function.outputs)
    try:
        sequence = Roller(splicer, settled, cut).stretch(0, len(nodes), spans)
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
    def __init__(self, splicer: Splicer, settled: Container[Node], cut: set[Any]) -> None:
        self.settled, self.cut = settled, cut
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
        if span.heads and (native := self._native(span, span.heads, bodies)) is not None:
            return native
        if len(bodies) < FEWEST_PASSES or span.cuts[-1] - span.cuts[0] < FEWEST_NODES:
            return [node for body in bodies for node in body]
        return self._passes([self.forms.split(body) for body in bodies], ends)

    def _native(self, span: Span, heads: Heads, bodies: list[list[Node]]) -> list[Node] | None:
        """The loop with its guards turned into control flow, if that is safe."""
        states = list(heads.heads.values())
        variables = [x for history in zip(*[head.nodes for head in states]) if len(set(history)) > 1 for x in history]
        if any(x in self.settled for x in [*variables, *self.nodes[span.cuts[min(heads.heads)] : span.cuts[-1]]]):
            return None  # Python has used a value that holds on the traced path only.
        if len(bodies) in heads.heads:  # It came back to its head after the last pass.
            return roll_branches(self.splicer, heads, span.cuts, bodies)
        native = roll_trips(self.splicer, heads, span.cuts, bodies, span.iterable and span.iterable[span.skipped :])
        if native is None:
            self.cut.add(span.key)
        return native

    def _passes(self, passes: list[Pass], ends: Sequence[int]) -> list[Node]:
        """Roll what can be rolled. `ends` has the position in the trace at which each pass ends."""
        runs = _runs(passes, 0, len(passes))
        if len(runs) <= MOST_RUNS:
            return [node for start, stop in runs for node in self._range(passes, ends, start, stop)]
        counts = Counter(one.form for one in passes)
        common = {form for form, count in counts.most_common(MOST_FORMS) if count > 1}
        sequence: list[Node] = []
        start = 0
        for shared, group in groupby(passes, lambda one: one.form in common):
            stop = start + len(list(group))
            for part in [(start, stop)] if shared else _runs(passes, start, stop):
                sequence += self._range(passes, ends, *part)
            start = stop
        return sequence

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
        runs = _runs(passes, start, stop)
        if len(runs) > 1:
            return sequence + [node for run in runs for node in self._range(passes, ends, *run)]
        return sequence + _unrolled(passes[start:stop])

    def _replace(self, passes: list[Pass], end: int) -> list[Node]:
        forms = {one.form for one in passes}
        if len(passes) < FEWEST_PASSES * len(forms) or len(passes) * max(map(_weight, forms)) < FEWEST_NODES:
            return _unrolled(passes)
        wiring = Wiring(passes)
        scanned = list(wiring.scanned.values())
        if len(passes) < SHORT_LOOP and any(math.prod(column.spec.shape) > LARGE_COLUMN for column in scanned):
            return _unrolled(passes)
        if len(forms) > 1:
            numbers = {form: number for number, form in enumerate(wiring.times)}
            scanned.insert(0, Column(Spec((), INTEGER), [numbers[one.form] for one in passes]))
        exported, moved = self.splicer.read_from(end, _unrolled(passes))
        exports, stacks = _exports(wiring, set(exported))
        variants = [
            (
                form,
                sources,
                [*(x.writers.get(form, x) for x in wiring.registers), *(x.get(form) for _, x in stacks)],
                (),
            )
            for form, sources in wiring.sources.items()
        ]
        operands = wiring.registers, scanned, list(wiring.fixed.values())
        try:
            specs = [spec for spec, _ in stacks]
            return self.splicer.splice(Template, *operands, variants, specs, len(passes), exports, end) + moved
        except OverflowError:  # A Python integer that its op compares without converting it.
            return _unrolled(passes)


def _exports(wiring: Wiring, nodes: set[Node]) -> tuple[dict[Node, Any], list[tuple[Spec, dict[Form, int]]]]:
    """Where each of these nodes is found after the loop, and the steps that give the rows of each stack."""
    reads: dict[tuple[Form, int], list[tuple[int, Node]]] = defaultdict(list)
    for time, one in enumerate(wiring.passes):
        for step, node in enumerate(one.nodes):
            if node in nodes:
                reads[one.form, step].append((time, node))
    exports: dict[Node, Any] = {}
    stacks: list[tuple[Spec, dict[Form, int]]] = []
    for (form, step), rows in reads.items():
        time, node = rows[0]
        if time == wiring.times[form][-1]:
            exports[node] = wiring.final_register(form, step, node)
            continue
        # Forms share stacks, so that a list which all of them append to comes out as the rows of one array.
        free = (number for number, (spec, steps) in enumerate(stacks) if spec == spec_of(node) and form not in steps)
        number = next(free, len(stacks))
        if number == len(stacks):
            stacks.append((spec_of(node), {}))
        stacks[number][1][form] = step
        exports |= {node: (number, time) for time, node in rows}
    return exports, stacks


def _runs(passes: list[Pass], start: int, stop: int) -> list[tuple[int, int]]:
    edges = [time for time in range(start + 1, stop) if passes[time].form is not passes[time - 1].form]
    return list(zip([start, *edges], [*edges, stop]))


def _unrolled(passes: list[Pass]) -> list[Node]:
    return [node for one in passes for node in one.nodes]


def _weight(form: Form) -> int:
    return sum(FEWEST_NODES if step.op is rolled else 1 for step in form.steps)
