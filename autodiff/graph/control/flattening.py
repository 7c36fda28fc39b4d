"""Joining a loop with the loops of unknown length in it, where these write a few entries of a large array.

    for i in range(n):                               while i < n:
        for k in range(ends[i], ends[i + 1]):            if phase == 0: k, stop = ends[i], ends[i + 1]
            x[rows[k]] -= a[k] * x[i]                    if phase == 1: x[rows[k]] -= a[k] * x[i]; k += 1 ...

No static shape holds what such an inner loop overwrites, so the backward pass of the nest would save the whole array
for each outer pass. A pass of the joint loop overwrites a fixed number of entries. Its odd phases are the inner loops,
and its even ones the code around them. What a later phase reads is carried in a *slot*.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import numpy as np

from autodiff.graph.control.cond import branch
from autodiff.graph.control.for_loop import for_loop, repeat
from autodiff.graph.control.residuals import size_of
from autodiff.graph.control.undo import log_bytes, versions
from autodiff.graph.flow import downstream
from autodiff.graph.function import Function, replay
from autodiff.graph.leaves import output
from autodiff.graph.node import Node, Results
from autodiff.graph.stage import Stage
from autodiff.tape.data import Data, Shaped
from gradients.base.selection import where
from gradients.traced import Array, zeros

SMALLEST_FLATTENED = 8192
"""Bytes. A smaller array is saved whole sooner than the joint loop goes through its phases."""

_FEWEST_PASSES = 64
_ZERO = np.int64(0)
_PHASE, _COUNTER, _IS_OVER = "phase", "counter", "is over"

Slots = dict[Hashable, Array]


def _overwrites_without_bound(version: Node) -> bool:
    loop = version.inputs[0]
    if version.op is not output or loop.op is not for_loop or loop.params["sequences"]:
        return False
    once = log_bytes(loop.params["body"].outputs[version.params["index"]])
    is_sparse = math.isinf(once) or 0 < 16 * once < size_of(version)
    return is_sparse and (loop.params["length"] or math.inf) > 2 * version.size


def flattened(body: Function, carries: int, bound: int | None) -> Flattened | None:
    """The joint loop for a body of `build_loop`, if it needs one and can have one."""
    chains = {at: versions(y) for at, y in enumerate(body.outputs) if size_of(y) >= SMALLEST_FLATTENED}
    loops = {x.inputs[0] for chain in chains.values() for x in chain[1:] if _overwrites_without_bound(x)}
    if (
        not loops
        or (bound or math.inf) < _FEWEST_PASSES
        or any(chain[0] is not body.inputs[at] for at, chain in chains.items())
    ):
        return None
    joint = Flattened(body, carries, [node for node in body.nodes if node in loops], chains)
    return joint if joint.is_in_place() else None


class Flattened:
    def __init__(self, body: Function, carries: int, loops: list[Node], chains: dict[int, list[Node]]) -> None:
        self.body, self.carries, self.loops, self.chains = body, carries, loops, chains
        self.last = 2 * len(loops)
        changing = downstream(body, [*body.inputs[: carries + 1], *loops])
        self.invariants = [node for node in body.nodes if node not in changing]
        # Each node runs as early as it can, so that an array is read before an inner loop overwrites it.
        self.phases = dict.fromkeys(body.inputs[: carries + 1], 0)
        order = {loop: 2 * number + 1 for number, loop in enumerate(loops)}
        for node in filter(changing.__contains__, body.nodes):
            self.phases[node] = order.get(node) or max(self.phases.get(x, 0) + (x in order) for x in node.inputs)
        self.slots: dict[Node, Hashable] = {x: at for at, x in enumerate(body.inputs[:carries])}
        self.slots[body.inputs[carries]] = _COUNTER
        self.slots |= {x: at for at, chain in chains.items() for x in chain}
        reads = [(x, phase) for node, phase in self.phases.items() for x in node.inputs if x not in order]
        for x, phase in [*reads, *((y, self.last) for y in body.outputs)]:
            if x.op is output and x.inputs[0] in order:
                self.slots[x] = self._slot_of_carry(x.inputs[0], x.params["index"])
            elif self.phases.get(x, phase) < phase:
                self.slots.setdefault(x, x)

    def _slot_of_carry(self, loop: Node, index: int) -> Hashable:
        for at, chain in self.chains.items():
            if any(x.op is output and x.inputs[0] is loop and x.params["index"] == index for x in chain):
                return at
        return self.phases[loop], index

    def is_in_place(self) -> bool:
        """Whether only the latest version of each large array, and nothing else that is large, outlives its phase."""
        later = {x: y for chain in self.chains.values() for x, y in zip(chain, chain[1:])}
        for node, phase in self.phases.items():
            for x in filter(later.__contains__, node.inputs):
                writer = later[x].inputs[0] if later[x].op is output else later[x]
                if phase > self.phases[writer] or phase % 2 and node is writer and sum(y is x for y in node.inputs) > 1:
                    return False
        specs = [spec for key, spec in self._specs().items() if type(key) is not int]
        return all(spec.dtype is not None and size_of(spec) < SMALLEST_FLATTENED for spec in specs)

    def _specs(self) -> dict[Hashable, Any]:
        specs: dict[Hashable, Shaped] = {key: x for x, key in self.slots.items()}
        for loop in self.loops:
            assert isinstance(loop, Results)
            specs |= {self._slot_of_carry(loop, index): spec for index, spec in enumerate(loop.specs)}
        return specs

    def results(self, operands: Sequence[Array], count: Array, stops: bool) -> tuple[list[Array], Array]:
        """The final carries, and the number of passes of the outer loop."""
        first: Slots = {_IS_OVER: count <= 0, _PHASE: _ZERO, **dict(enumerate(operands[: self.carries]))}
        first |= {key: zeros(spec) for key, spec in self._specs().items() if key not in first}

        def step(*state: Node) -> list[Array]:
            stage, slots = state[0].stage, dict(zip(first, state))
            fixed = dict(zip(self.body.inputs[self.carries + 1 :], map(stage.lift, operands[self.carries :])))
            for node in self.invariants:
                fixed[node] = stage.copy(node, [fixed[x] for x in node.inputs])
            for phase in range(self.last + 1):
                slots = self._if_in(phase, partial(self._run, phase, fixed, count, stops), slots)
            return list(slots.values())

        final = dict(zip(first, repeat(lambda is_over, *_: ~is_over, step, list(first.values()))))
        return [final[at] for at in range(self.carries)], final[_COUNTER]

    def _if_in(self, phase: int, run: Callable[[Stage, Slots], Slots], slots: Slots) -> Slots:
        changed: list[Hashable] = []

        def taken(stage: Stage) -> list[Data]:
            found = run(stage, {key: stage.lift(x) for key, x in slots.items()})
            changed.extend(found)
            return list(found.values())

        results = branch(slots[_PHASE] == phase, taken, lambda _: [slots[key] for key in changed])
        return slots | dict(zip(changed, results))

    def _run(self, phase: int, fixed: dict[Node, Any], count: Array, stops: bool, stage: Stage, slots: Slots) -> Slots:
        """The slots that this phase changes."""
        made: dict[Node, Any] = {}

        def value(x: Node) -> Any:
            if x in fixed:
                return stage.lift(fixed[x]) if x.dtype is not None else tuple(map(stage.lift, fixed[x]))
            return made[x] if x in made else slots[self.slots[x]]

        if phase % 2:
            return self._pass(self.loops[phase // 2], value, slots)
        for node in self.body.nodes:
            if self.phases.get(node) == phase and not (node.op is output and self.phases[node.inputs[0]] % 2):
                made[node] = stage.copy(node, list(map(value, node.inputs)))
        if phase == self.last:
            results, counter = list(map(value, self.body.outputs)), slots[_COUNTER] + 1
            is_over = (counter >= count) | (results[0] != 0) if stops else counter >= count
            return {**dict(enumerate(results)), _PHASE: _ZERO, _COUNTER: counter, _IS_OVER: is_over}
        changed = {self.slots[node]: x for node, x in made.items() if node in self.slots}
        loop = self.loops[phase // 2]
        for index, x in enumerate(loop.inputs[: loop.params["carries"]]):
            start = _ZERO if index == 0 else value(x)
            changed[self._slot_of_carry(loop, index)] = start
        return changed | {_PHASE: where(value(loop.inputs[0]) > 0, np.int64(phase + 1), np.int64(phase + 2))}

    def _pass(self, loop: Node, value: Callable[[Node], Data], slots: Slots) -> Slots:
        keys = [self._slot_of_carry(loop, index) for index in range(loop.params["carries"])]
        stop, *results = replay(loop.params["body"], [*map(slots.get, keys), *map(value, loop.inputs[len(keys) :])])
        passes = slots[keys[0]] + 1
        phase = self.phases[loop] + ((passes >= value(loop.inputs[0])) | stop).astype(np.int64)
        return {**dict(zip(keys, [passes, *results])), _PHASE: phase}
