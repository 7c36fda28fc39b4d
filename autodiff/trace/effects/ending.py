"""The end of a trace: its graph, and the code that turns that graph's outputs into the result and the effects."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from autodiff.capture.reach import Reach
from autodiff.graph.function import Function, subfunctions
from autodiff.graph.leaves import guard
from autodiff.graph.node import Node
from autodiff.trace.effects import stores
from autodiff.trace.effects.conflicts import changed_objects, changed_within
from autodiff.trace.effects.journal import Journal
from autodiff.trace.effects.results import Stored
from autodiff.trace.guards.checks import Declined
from autodiff.trace.guards.hints import Retrace
from autodiff.trace.guards.inputs import Input
from autodiff.trace.tracing import Tracing

_MOST_PLANS = 16  # A final step may need a plan of its own, for the guards that come before it.


@dataclass
class Ending:
    tracing: Tracing
    journal: Journal
    graph: Function  # It has an input for each of `tracing.outside.inputs`.
    outputs: dict[str, Node]  # By the names that the code gives them.
    results: Stored  # It builds the result, and all that is stored.
    returned: Any  # What the traced code returned,
    result: str  # and the expression for that.
    stores: list[str]
    changed: list[str]  # The labels of what those change.
    writes: list[tuple[Input, Node]]

    @property
    def has_effects(self) -> bool:
        return bool(self.stores or self.writes or self.journal.steps or self.journal.postponed)


def finish(tracing: Tracing, journal: Journal, returned: object) -> Ending:
    outside = tracing.outside
    stores.require_settled(outside)
    journal.finish()
    written, results = outside.finish(), Stored(tracing)
    lines = stores.store_lines(outside, results)
    results.is_storing = False
    result = results.code(returned)
    values = dict(results.outputs)
    for arguments in (*(x.arguments for x in journal.steps), *(x.arguments for x in journal.postponed)):
        values |= arguments.outputs
    graph = tracing.outermost.finish([*values.values(), *(found.current() for found in written)])
    tracing.shadows.require_unread(graph)
    _require_useful_inputs(tracing, graph)
    if len(graph.guards) > _MOST_PLANS < sum(step.is_final for step in journal.steps):
        raise Declined("calls code that cannot be followed too often, between tests of its data")
    changed = [*(found.label for found in outside.places.changed().values()), *changed_objects(outside).values()]
    if outside.calls_back and (lines or written):
        callbacks = Reach([(node.op, node.params) for node in _nodes_within(graph) if not node.op.pure])
        if label := changed_within(callbacks, outside):  # They would find the old value.
            raise Declined(f"changes {label}, which code that cannot be followed may read")
    if journal.locks and (len(journal.locks) > 1 or outside.calls_back or any(x.is_final for x in journal.steps)):
        raise Declined("takes a lock, which a plan would have to hold while other code waits for it")
    writes = list(zip(written, graph.outputs[len(values) :]))
    outputs = dict(zip(values, graph.outputs))
    return Ending(tracing, journal, graph, outputs, results, returned, result, lines, changed, writes)


def _require_useful_inputs(tracing: Tracing, graph: Function) -> None:
    """An int whose very value the plan relies on is better checked before the plan runs."""
    tested = {node.inputs[0] for node in graph.guards if node.op is guard}
    fixed = [
        found.source.label
        for node, found in zip(graph.inputs, tracing.outside.inputs)
        if type(found.original) is int and (found.is_pinned or node in tested)
    ]
    if fixed:
        tracing.outside.hints.varying |= dict.fromkeys(fixed, False)
        raise Retrace


def _nodes_within(graph: Function) -> Iterator[Node]:
    for node in graph.nodes:
        yield node
        for function in subfunctions(node.params):
            yield from _nodes_within(function)
