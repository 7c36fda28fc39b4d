"""Compiling a finished trace, and writing the Python around its plan: guards, steps, the plan, and then the effects."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from autodiff.capture import once
from autodiff.graph.function import Function
from autodiff.graph.leaves import constant
from autodiff.graph.node import Node, topological_order
from autodiff.graph.simplify import simplify
from autodiff.runtime.plan import compile_function
from autodiff.tape.variable import Variable
from autodiff.trace.effects.ending import Ending
from autodiff.trace.effects.journal import Step
from autodiff.trace.effects.log import Log, Made
from autodiff.trace.effects.writes import Write, plan_write
from autodiff.trace.guards.checks import Miss
from autodiff.trace.guards.inputs import Input
from autodiff.transforms.jit.entry import RAISED, Entry, PathMiss, Refusal, Run
from gradients.errors import describe_site


def assemble(ending: Ending) -> Entry:
    return _Assembly(ending).entry()


class _Assembly:
    def __init__(self, ending: Ending) -> None:
        self._ending, self._journal = ending, ending.journal
        self._checks = ending.tracing.outside.checks
        self._inputs = dict(zip(ending.graph.inputs, ending.tracing.outside.inputs))
        self._untested = list(ending.graph.guards)
        self._paths: list[Miss] = []
        self._plans: list[Any] = []
        self._read: dict[Node, Input] = {}

    def entry(self) -> Entry:
        ending, checks, postponed = self._ending, self._checks, self._journal.postponed
        late = self._late_clocks()
        head = self._head(late)
        writes = [self._write(found, node) for found, node in ending.writes]
        builders = [ending.results, *(effect.arguments for effect in postponed)]
        outputs = {name: ending.outputs[name] for builder in builders for name in builder.outputs}
        outputs |= {name: node for write in writes for name, node in write.outputs.items()}
        attempt = [
            *(line for write in writes for line in write.before),
            *self._main_plan(outputs, late),
            *(line for write in writes for line in write.tests),
            *(line for builder in builders for line in builder.lines),
        ]
        attempt = ["try:", *(f"    {x}" for x in attempt), "except Exception:", f"    return {checks.constant(RAISED)}"]
        effects = [
            *(line for write in writes for line in write.lines),
            *ending.stores,
            *(x.statement for x in postponed),
        ]
        if ending.has_effects:  # Under `vmap` or `scan`, capture has to see them.
            head.insert(
                0, f"if {checks.constant(once.current.get)}(): return {checks.constant(Refusal('', None, True))}"
            )
        lock = self._journal.locks[0] if self._journal.locks else None
        run = checks.build(head, [*attempt, *effects, f"return {ending.result}"], lock)
        rehearse = checks.build(head, attempt, lock) if effects else run
        steps = self._journal.steps
        return Entry(
            run,
            partial(_rehearse, rehearse, list(self._journal.log.made)) if steps else rehearse,
            checks.misses + self._paths,
            self._plans[-2 if late else -1],
            inputs=[found.source.label for found in self._read.values()],
            effects=self._descriptions(),
            has_steps=bool(steps),
            next_style=ending.tracing.next_style(),
        )

    def _descriptions(self) -> list[str]:
        found = [f"{text}  ({describe_site(site, source=False)})" for text, site in self._journal.described]
        found += [f"writes to {written.source.label}" for written, _ in self._ending.writes]
        return list(dict.fromkeys([*found, *(f"changes {label}" for label in self._ending.changed)]))

    def _write(self, found: Input, new: Node) -> Write:
        if type(found.handle) is Variable:
            name = f"w{id(found)}"
            return Write({name: new}, lines=[f"{found.source.code} = {name}"])
        old = next(node for node, x in self._inputs.items() if x is found)
        return plan_write(found.source.code, old, new, self._checks)

    def _call(
        self, outputs: dict[str, Node], guards: Sequence[Node], given: dict[Node, str] | None = None
    ) -> list[str]:
        """The lines that compute these outputs and test these guards, from the inputs and the values `given`."""
        given = given or {}
        nodes = topological_order([*guards, *outputs.values()], given)
        read = {node: self._inputs[node] for node in nodes if node in self._inputs}
        arguments = {node: _argument(found) for node, found in self._inputs.items() if node in read} | given
        self._read |= read
        graph = Function(arguments, outputs.values(), guards)
        self._plans.append(compile_function(simplify(graph) if given else graph))
        paths = [PathMiss("the data take the same path", node.site) for node in guards]
        self._paths += paths
        return [
            f"out = {self._checks.constant(self._plans[-1].call)}({', '.join(arguments.values())})",
            f"if type(out) is not tuple: return {self._checks.constant(paths)}[out]",
            f"[{', '.join(outputs)}] = out",
        ]

    def _head(self, late: list[Step]) -> list[str]:
        """The guards, with each step where the function made it."""
        lines, steps = self._checks.lines, self._journal.steps
        newest = self._newest_inputs() if any(step.is_final or step.arguments.outputs for step in steps) else {}
        head, done = [], 0
        for step in steps:
            head += lines[done : step.lines]
            done = step.lines + (step in late)  # That line checks its type.
            outputs = {name: self._ending.outputs[name] for name in step.arguments.outputs}
            guards = [x for x in self._untested if newest[x] < step.inputs] if step.is_final or outputs else []
            if outputs or guards:
                self._untested = [x for x in self._untested if newest[x] >= step.inputs]
                head += self._call(outputs, guards)
            head += [] if step in late else [*step.arguments.lines, step.statement]
        return head + lines[done:]

    def _newest_inputs(self) -> dict[Node, int]:
        """For each node, the position of the last input that it depends on."""
        newest = {node: at for at, node in enumerate(self._inputs)}
        for node in self._ending.graph.nodes:
            newest[node] = max((newest[x] for x in node.inputs), default=-1)
        return newest

    def _late_clocks(self) -> list[Step]:
        """The clocks to read after the plan, so that they time it: all but the first, unless a step waits for them."""
        steps, late = self._journal.steps, []
        clocks = [step for step in steps if step.clock]
        for step in clocks[1:]:
            waiting = [x for x in steps[steps.index(step) + 1 :] if x.is_final or x.arguments.outputs]
            code = "\n".join(
                [*self._checks.lines, *(line for x in steps for line in (*x.arguments.lines, x.statement))]
            )
            if not waiting and len(re.findall(rf"\b{step.clock}\b", code)) == 2:  # Its own line, and that of its type.
                late += [step] * any(found.source.code == step.clock for found in self._inputs.values())
        return late

    def _main_plan(self, outputs: dict[str, Node], late: list[Step]) -> list[str]:
        if not late:
            return self._call(outputs, self._untested)
        clocks = {step.clock for step in late}
        timed = {node for node, found in self._inputs.items() if found.source.code in clocks}
        given: dict[Node, str] = {}
        for node in topological_order([*self._untested, *outputs.values()]):
            if not timed.isdisjoint(node.inputs):
                timed.add(node)
                given |= {
                    x: f"t{id(x)}" for x in node.inputs if not (x in timed or x in self._inputs or x.op is constant)
                }
        early = {name: node for name, node in outputs.items() if node not in timed}
        after = {name: node for name, node in outputs.items() if node in timed}
        return [
            *self._call(early | {name: x for x, name in given.items()}, [x for x in self._untested if x not in timed]),
            *(line for step in late for line in (*step.arguments.lines, step.statement)),
            *self._call(after, [x for x in self._untested if x in timed], given),
        ]


def _rehearse(run: Run, made: list[Made], args: tuple[Any, ...], kwargs: dict[str, Any], log: Log) -> Any:
    try:
        return run(args, kwargs, log := Log(made))
    finally:
        log.rewind()


def _argument(found: Input) -> str:
    is_boxed = type(found.original) is np.ndarray and not found.original.shape
    return f"{found.source.code}[()]" if is_boxed else found.source.code
