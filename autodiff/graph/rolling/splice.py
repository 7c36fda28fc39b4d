"""Putting one node in the place of a run of passes.

A node of the run that is read later is redirected, in place, to the matching result of the loop. That keeps its
value, so every other node stays valid, rolled or not. `undo` restores the trace once the outcome has been copied.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from autodiff.graph.leaves import output
from autodiff.graph.node import Node, Results
from autodiff.graph.rolling.passes import Forms
from autodiff.graph.rolling.template import Layout, Template, rolled
from autodiff.graph.rolling.wiring import INTEGER, Column, Register, Wiring
from autodiff.graph.rows import stack_rows
from autodiff.graph.stage import Log
from gradients import Op
from gradients.base.indexing import gather
from gradients.op import Params
from gradients.traced import spec_of, zeros


class Splicer:
    """The state of rolling one trace. Positions count its nodes in the order in which they were built."""

    def __init__(self, nodes: list[Node], outputs: Iterable[Node]) -> None:
        self.nodes = nodes
        self.forms = Forms()
        self.templates: dict[Layout, Template] = {}
        self.last_read = {x: position for position, node in enumerate(nodes) for x in node.inputs}
        self.last_read.update(dict.fromkeys(outputs, len(nodes)))
        self._redirected: list[tuple[Node, Op, tuple[Node, ...], Params]] = []

    def read_from(self, end: int, nodes: Sequence[Node]) -> tuple[list[Node], list[Node]]:
        """Those of a run's nodes that are read from position `end` on: ones to export, and ones to move after the run.

        The rows of an inner loop's stack are moved, and the stack is exported once in their place.
        """
        late = [node for node in nodes if self.last_read.get(node, 0) >= end]
        moved = [node for node in late if node.op is gather and _is_stack(node.inputs[0])]
        for node in moved:
            self._note_read(node.inputs, self.last_read[node])
        rows = set(moved)
        wanted = {*late, *(node.inputs[0] for node in moved)} - rows
        return [node for node in nodes if node in wanted], moved

    def splice(
        self, wiring: Wiring, stacked: Sequence[int], exports: dict[Node, Register | tuple[int, int]], end: int
    ) -> list[Node]:
        """The nodes for a loop that ends at position `end`, and keeps the rows of the steps `stacked`.

        An export is the final value of a register, or `(stack, time)`.
        """
        registers, scanned, fixed = wiring.registers, list(wiring.scanned.values()), list(wiring.fixed.values())
        sources: list[Register | Column] = [*registers, *scanned, *fixed]
        numbers, first = {source: number for number, source in enumerate(sources)}, wiring.passes[0]
        layout = Layout(
            first.form,
            tuple([numbers[x] for x in wiring.sources]),
            (*[x.writer if isinstance(x.writer, int) else ~numbers[x.writer] for x in registers], *stacked),
            len(registers),
            len(scanned),
            len(wiring.passes),
            tuple([source.spec for source in sources]),
            (*[register.spec for register in registers], *[spec_of(first.nodes[step]) for step in stacked]),
        )
        if layout not in self.templates:
            self.templates[layout] = Template(layout)
        template, log, site = self.templates[layout], Log(), first.form.steps[0].site
        operands = [log.constant(zeros(x.spec)) if x.initial is None else x.initial for x in registers]
        operands += [_stacked(log, column, site) for column in scanned]
        operands += [log.constant(x) if type(x := column.values[0]) is int else x for column in fixed]
        loop = Results(rolled, tuple(operands), {"template": template}, (), None, site, log)
        loop.specs = template.specs
        for node in [*log.nodes, loop]:  # A stack of rows reads their array, perhaps later than anything did before.
            self._note_read(node.inputs, end - 1)
        rows = log.outputs_of(loop)[len(registers) :]
        for node, place in exports.items():
            self._redirected.append((node, node.op, node.inputs, node.params))
            if isinstance(place, Register):
                node.op, node.inputs, node.params = output, (loop,), {"index": numbers[place]}
            else:
                node.op, node.inputs, node.params = gather, (rows[place[0]],), {"key": (place[1],)}
        return [*log.nodes, loop, *rows, *exports]

    def _note_read(self, nodes: Iterable[Node], position: int) -> None:
        self.last_read.update({x: max(self.last_read.get(x, 0), position) for x in nodes})

    def undo(self) -> None:
        for node, op, inputs, params in reversed(self._redirected):
            node.op, node.inputs, node.params = op, inputs, params


def _is_stack(node: Node) -> bool:
    if node.op is not output or node.inputs[0].op is not rolled:
        return False
    return node.params["index"] >= node.inputs[0].params["template"].layout.carries


def _stacked(log: Log, column: Column, site: Any) -> Node:
    if type(column.values[0]) is int:
        return log.constant(np.array(column.values, INTEGER))
    return stack_rows(log, column.values, column.spec.dtype, site)
