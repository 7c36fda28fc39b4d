"""Choosing the passes that roll together, and putting one node in their place.

Inner loops roll first. A node of a rolled pass that is read later is redirected, in place, to the matching result of
the loop. That keeps its value, so every other node stays valid; `roll` copies the outcome and undoes the redirections.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import numpy as np

from autodiff.graph.function import Function
from autodiff.graph.leaves import output
from autodiff.graph.node import Node, Results, topological_order
from autodiff.graph.rolling.passes import Form, Forms, Pass
from autodiff.graph.rolling.template import Layout, Template, Variant, is_guarded, rolled
from autodiff.graph.rolling.wiring import INTEGER, Column, Mismatch, Register, Wiring
from autodiff.graph.rows import stack_rows
from autodiff.graph.stage import Stage
from gradients import Op, Spec
from gradients.base.indexing import gather
from gradients.traced import spec_of, zeros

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


class Log(Stage):
    """A stage that lists the nodes it builds, leaves aside."""

    def __init__(self) -> None:
        super().__init__()
        self.nodes: list[Node] = []

    def add(self, op: Op, inputs: tuple[Node, ...], params: dict[str, Any], spec: Any, site: Any) -> Any:
        made = super().add(op, inputs, params, spec, site)
        if not op.multiple:
            self.nodes.append(made)
        elif made:
            self.nodes += made[0].inputs + made
        return made


def roll(nodes: list[Node], spans: list[Span], function: Function) -> Function:
    """`function`, with loops in place of passes. `nodes` are all that its stage built, in order."""
    roller = Roller(nodes, function.outputs)
    try:
        sequence = roller.stretch(0, len(nodes), spans)
        if not roller.templates:
            return function
        return _expanded(function, [node for node in sequence if is_guarded(node.op, node.params)])
    finally:
        for node, op, inputs, params in reversed(roller.redirected):
            node.op, node.inputs, node.params = op, inputs, params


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
    def __init__(self, nodes: list[Node], outputs: Iterable[Node]) -> None:
        self.nodes = nodes
        self.forms = Forms()
        self.templates: dict[Layout, Template] = {}
        self.redirected: list[tuple[Node, Op, tuple[Node, ...], dict[str, Any]]] = []
        self.last_read = {x: position for position, node in enumerate(nodes) for x in node.inputs}
        self.last_read.update(dict.fromkeys(outputs, len(nodes)))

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
        exports = Exports(wiring, lambda node: self.last_read.get(node, 0) >= end)
        template = self._template(wiring, scanned, exports)
        log, site = Log(), passes[0].nodes[0].site
        try:
            operands = [log.constant(zeros(x.spec)) if x.initial is None else x.initial for x in wiring.registers]
            operands += [_stacked(log, column, site) for column in scanned]
        except OverflowError:  # A Python integer that its op compares or converts without taking its dtype.
            return _unrolled(passes)
        operands += [
            log.constant(x) if type(x) is int else x for column in wiring.fixed.values() for x in column.values
        ]
        loop = Results(rolled, tuple(operands), {"template": template}, (), None, site, log)
        loop.specs = template.specs
        for node in log.nodes:  # A stack of rows reads their array, which nothing may have read this late before.
            self.last_read.update({x: max(self.last_read.get(x, 0), end - 1) for x in node.inputs})
        self.last_read.update({x: max(self.last_read.get(x, 0), end - 1) for x in operands})
        results = [Node(output, (loop,), {"index": n}, *spec, site, log) for n, spec in enumerate(template.specs)]
        for node, register in exports.final.items():
            self._redirect(node, output, loop, {"index": wiring.registers.index(register)})
        for node, (row, time) in exports.rows.items():
            self._redirect(node, gather, results[len(wiring.registers) + row], {"key": (time,)})
        return [*log.nodes, loop, *results[len(wiring.registers) :], *exports.final, *exports.rows]

    def _redirect(self, node: Node, op: Op, source: Node, params: dict[str, Any]) -> None:
        self.redirected.append((node, node.op, node.inputs, node.params))
        node.op, node.inputs, node.params = op, (source,), params

    def _template(self, wiring: Wiring, scanned: list[Column], exports: Exports) -> Template:
        operands = [*wiring.registers, *scanned, *wiring.fixed.values()]
        numbers = {operand: number for number, operand in enumerate(operands)}
        variants = []
        for form, sources in wiring.sources.items():
            writers = [register.writers.get(form, register) for register in wiring.registers]
            results = [writer if isinstance(writer, int) else ~numbers[writer] for writer in writers]
            rows = [steps.get(form) for _, steps in exports.stacks]
            variants.append(Variant(form, tuple([numbers[source] for source in sources]), (*results, *rows)))
        layout = Layout(
            tuple(variants),
            len(wiring.registers),
            len(scanned),
            len(wiring.passes),
            tuple([operand.spec for operand in operands]),
            (*[register.spec for register in wiring.registers], *[spec for spec, _ in exports.stacks]),
        )
        if layout not in self.templates:
            self.templates[layout] = Template(layout)
        return self.templates[layout]


class Exports:
    """The nodes of a run that are read after it: each is the final value of a register, or a row of a stack."""

    def __init__(self, wiring: Wiring, is_read: Any) -> None:
        self.final: dict[Node, Register] = {}
        self.rows: dict[Node, tuple[int, int]] = {}
        self.stacks: list[tuple[Spec, dict[Form, int]]] = []
        found: dict[tuple[Form, int], list[tuple[int, Node]]] = {}
        for time, one in enumerate(wiring.passes):
            for step, node in enumerate(one.nodes):
                if is_read(node):
                    found.setdefault((one.form, step), []).append((time, node))
        for (form, step), reads in found.items():
            if reads[0][0] == wiring.times[form][-1]:
                self.final[reads[0][1]] = self._register(wiring, form, step, reads[0][1])
            else:
                row = self._stack(form, step, spec_of(reads[0][1]))
                self.rows.update({node: (row, time) for time, node in reads})

    def _register(self, wiring: Wiring, form: Form, step: int, node: Node) -> Register:
        for register in wiring.registers:
            if register.writers.get(form) == step and wiring.last_write(register, len(wiring.passes)) is node:
                return register
        wiring.registers.append(Register(spec_of(node), {form: step}))
        return wiring.registers[-1]

    def _stack(self, form: Form, step: int, spec: Spec) -> int:
        """Forms share stacks, so that a list which all of them append to comes out as the rows of one array."""
        for row, (other, steps) in enumerate(self.stacks):
            if other == spec and steps.setdefault(form, step) == step:
                return row
        self.stacks.append((spec, {form: step}))
        return len(self.stacks) - 1


def _runs(passes: list[Pass], start: int, stop: int) -> list[tuple[int, int]]:
    edges = [time for time in range(start + 1, stop) if passes[time].form is not passes[time - 1].form]
    return list(zip([start, *edges], [*edges, stop]))


def _unrolled(passes: list[Pass]) -> list[Node]:
    return [node for one in passes for node in one.nodes]


def _weight(form: Form) -> int:
    return sum(FEWEST_NODES if step.op is rolled else 1 for step in form.steps)


def _stacked(stage: Stage, column: Column, site: Any) -> Node:
    if type(column.values[0]) is int:
        return stage.constant(np.array(column.values, INTEGER))
    return stack_rows(stage, column.values, column.spec.dtype, site)
