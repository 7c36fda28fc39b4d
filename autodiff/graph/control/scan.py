"""`scan(*carries, *sequences, *fixed, body=, carries=, sequences=, length=, reverse=)`: a loop of known length.

The body takes the carries, one row of each sequence and the fixed values. It gives the new carries and then any rows.
The results are the final carries and the stacked rows. With `reverse` the steps run from the last row to the first.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain, compress, islice
from typing import Any

import numpy as np

from autodiff.graph.control.base import (
    Control,
    Cotangents,
    Surroundings,
    Transposed,
    batched_function,
    nothing,
    parts,
    summed,
    take,
)
from autodiff.graph.control.residuals import size_of
from autodiff.graph.control.undo import Request, origin, worth_restoring
from autodiff.graph.flow import around_loop, downstream, inputs_pulled, outputs_reached
from autodiff.graph.function import Function, drain, replay
from autodiff.graph.node import Node
from autodiff.graph.simplify import inputs_needed, restricted
from autodiff.graph.stage import Stage, stage_function
from autodiff.tape.data import Data
from autodiff.tape.sweep import Care
from gradients import Op, Spec
from gradients.families.batching import with_batch
from gradients.op import Flags, Params
from gradients.traced import may_vary, spec_of

MEMORY_BUDGET = 192 << 20
"""The bytes that one loop may save for its backward pass before it recomputes all that it can."""

_COST_OF_INNER_ROWS = 12


class Scan(Control):
    counters = 0
    """How many of the first carries count the passes, and so are at hand on the way back."""

    def run(  # type: ignore[override]
        self, operands: list[Data], body: Function, carries: int, sequences: int, length: int, reverse: bool
    ) -> Sequence[object]:
        state, arrays, fixed = (
            operands[:carries],
            operands[carries : carries + sequences],
            operands[carries + sequences :],
        )
        stacks = [np.empty((length, *y.shape), y.dtype) for y in body.outputs[carries:]]
        for time in reversed(range(length)) if reverse else range(length):
            state = replay(body, chain(drain(state), [x[time] for x in arrays], fixed))
            for rows in reversed(stacks):
                rows[time] = state.pop()
        return *state, *stacks

    def family_infer(self, *operands: object, **params: Any) -> tuple[Spec, ...]:
        outputs, carries = params["body"].outputs, params["carries"]
        return *map(spec_of, outputs[:carries]), *[
            Spec((params["length"], *y.shape), y.dtype) for y in outputs[carries:]
        ]

    def family_batch(self, operands: Sequence[Data], mapped: Flags, size: int, **params: Any) -> tuple[Data, ...]:
        body, carries = params["body"], params["carries"]
        inputs = around_loop(mapped, carries, lambda flags: outputs_reached(body, flags))
        outputs = inputs[:carries] + outputs_reached(body, inputs)[carries:]
        lined_up = [with_batch(x, was, size) if now else x for x, was, now in zip(operands, mapped, inputs)]
        for at in range(carries, carries + params["sequences"]):
            lined_up[at] = np.swapaxes(lined_up[at], 0, 1) if inputs[at] else lined_up[at]
        results = self(*lined_up, **{**params, "body": batched_function(body, inputs, outputs, size)})
        return tuple(
            np.swapaxes(y, 0, 1) if flag and at >= carries else with_batch(y, flag, size)
            for at, (y, flag) in enumerate(zip(results, outputs))
        )

    def kept(self, wanted: Sequence[bool], body: Function, carries: int, **_: object) -> tuple[list[bool], list[bool]]:
        results = around_loop(wanted, carries, lambda flags: inputs_needed(body, flags))
        return results[:carries] + inputs_needed(body, results)[carries:], results

    def restricted(self, operands: Sequence[bool], results: Sequence[bool], **params: Any) -> Params:
        carries = params["carries"]
        counts = {
            "carries": sum(operands[:carries]),
            "sequences": sum(operands[carries : carries + params["sequences"]]),
        }
        return {**params, **counts, "body": restricted(params["body"], operands, results)}

    def origin(self, position: int, body: Function, carries: int, **_: object) -> int | None:  # type: ignore[override]
        return position if position < carries and origin(body, position) == position else None

    def backward(
        self, seeds: Cotangents, totals: Cotangents, needed: Flags, operands: Sequence[Data], care: Care, params: Params
    ) -> Cotangents:
        loop = Backward(self, seeds, totals, needed, operands, care, params)
        if loop.is_idle:
            return totals
        saved = loop.residuals(params["length"])
        forward = self(*operands, **{**params, "body": loop.step.forward(saved)}) if saved or loop.needs_finals else ()
        results = self(*loop.state(forward), *loop.rows(forward), *loop.fixed, **loop.params(saved, params["length"]))
        return loop.totals(results)


scan = Scan("scan")


def loop_activity(body: Function, carries: int, needed: Flags, seeds: Cotangents) -> tuple[list[bool], list[bool]]:
    """The inputs and the outputs of a loop's body that lie between a needed operand and a seeded result."""
    reached = around_loop(needed, carries, lambda flags: outputs_reached(body, flags, smooth=True))
    seeded = around_loop([seed is not None for seed in seeds], carries, lambda flags: inputs_pulled(body, flags))
    pulled = seeded[:carries] + inputs_pulled(body, seeded)[carries:]
    inputs = [x and y for x, y in zip(reached, pulled)]
    rows = [x and y for x, y in zip(seeded, outputs_reached(body, reached, smooth=True))]
    return inputs, inputs[:carries] + rows[carries:]


class Backward:
    """The parts of the loop that runs a loop's passes in reverse.

    It carries the cotangents of the carries, the totals of the fixed values, and the arrays that it restores. Its
    sequences are the cotangents of the rows, what the forward loop saved, and that loop's own sequences.
    """

    def __init__(
        self,
        op: Scan,
        seeds: Cotangents,
        totals: Cotangents,
        needed: Flags,
        operands: Sequence[Data],
        care: Care,
        params: Params,
    ) -> None:
        self.body, self.carries, self.reverse = params["body"], params["carries"], params["reverse"]
        self.seeds, self.earlier, self.needed, self.operands, self.care = seeds, totals, needed, operands, care
        self.counters, self.moving = op.counters, self.carries + params["sequences"]
        self.fixed = operands[self.moving :]
        body, carries = self.body, self.carries
        self.active, self.seeded = loop_activity(body, carries, needed, seeds)
        self.request = Request(op, operands, params)
        self.is_idle = not any(self.active) and not self.request.positions
        if self.is_idle:
            return
        self.varying = around_loop(
            list(map(may_vary, operands)), carries, lambda flags: outputs_reached(body, flags, True)
        )
        totalled = [flag and at >= self.moving for at, flag in enumerate(self.active)]
        asked = self.request.positions
        optional = [at for at in worth_restoring(body, carries) if at not in asked]
        self.free = [flag and at >= self.moving for at, flag in enumerate(self.request.free)]
        around = Surroundings(asked, optional, self.free, self.request.repeats * (params["length"] or 1))
        self.step = Transposed(body, self.active, self.varying, self.seeded, totalled, care, around)
        self.needs_finals = len(self.step.restored) > len(asked)

    def residuals(self, length: int) -> list[Node]:
        """The nodes to stack. Rows of sequences and what is the same on every step are at hand without that."""
        step, carries = self.step, self.carries
        changing = downstream(step.joint, [*step.inputs[: self.moving], *step.joint.inputs[len(step.inputs) :]])
        fixed = [x for x in [*step.inputs, *step.joint.nodes] if x not in changing]
        # A fixed value may be a buffer that an outer loop would have to save, so it is not free.
        at_hand = {x: 1 + size_of(x) // max(length, 1) if x.dtype is not None else 1 for x in fixed}
        at_hand |= dict.fromkeys(compress(step.inputs, self.free), 1)
        at_hand |= dict.fromkeys([*step.inputs[: self.counters], *step.inputs[carries : self.moving]], 1)
        is_nest = any(isinstance(node.op, Scan) for node in self.body.nodes)
        for frugal in (False, True):
            saved = step.residuals(at_hand, {x: size_of(x) for x in step.inputs[:carries]}, frugal)
            # An inner loop that runs again has its rows in the cache, which is about as fast as loading them.
            weighed = sum(size_of(x) * (_COST_OF_INNER_ROWS if is_nest and x.shape else 1) for x in saved)
            if self.request.repeats * length * weighed <= MEMORY_BUDGET:
                break
        return saved

    def cotangents(self) -> list[Any]:
        """The cotangents and totals that the backward loop starts from."""
        return parts(
            (self.seeds[at] if at < self.carries else self.earlier[at]) or nothing(x, self.care)
            for at, x in enumerate(self.body.inputs)
            if self.active[at] and not self.carries <= at < self.moving
        )

    def finals(self, forward: Sequence[Data]) -> list[Any]:
        """The arrays to restore. `forward` has the results of the loop that saves the residuals."""
        given = self.request.finals
        return [*given, *(forward[at] for at in self.step.restored[len(given) :])]

    def state(self, forward: Sequence[Data]) -> list[Any]:
        return [*self.cotangents(), *self.finals(forward)]

    def rows(self, forward: Sequence[object]) -> list[Any]:
        seeds = parts(compress(self.seeds[self.carries :], self.seeded[self.carries :]))
        return [*seeds, *forward[len(self.body.outputs) :], *self.operands[self.carries : self.moving]]

    def params(self, saved: Sequence[Node], length: int | None) -> Params:
        step, carries, moving, cotangents = self.step, self.carries, self.moving, self.step.cotangents
        state = [*step.inputs[: self.counters], *parts(step.seeds[:carries]), *parts(step.totals), *step.finals]
        rows = [*parts(step.seeds[carries:]), *saved, *step.inputs[carries:moving]]
        outputs = [
            *[Stage().constant(np.False_)] * self.counters,
            *parts([*cotangents[:carries], *cotangents[moving:]]),
            *step.initials,
            *parts(cotangents[carries:moving]),
        ]
        body = step.backward([*state, *rows, *step.inputs[moving:]], outputs)
        return {
            "body": body,
            "carries": len(state),
            "sequences": len(rows),
            "length": length,
            "reverse": not self.reverse,
        }

    def totals(self, results: Sequence[Any]) -> Cotangents:
        """The new total of each operand, given the results of the backward loop."""
        supply, active = iter(results), self.active
        first, last = take(supply, active[: self.carries], self.care), take(supply, active[self.moving :], self.care)
        self.request.answer(list(islice(supply, len(self.step.restored))))
        middle = take(supply, active[self.carries : self.moving], self.care)
        return [
            total if new is None or not self.needed[at] else new if at >= self.moving else summed(new, total)
            for at, (new, total) in enumerate(zip([*first, *middle, *last], self.earlier))
        ]


def one_by_one(op: Op, operands: Sequence[Data], mapped: Flags, size: int, params: Params) -> tuple[Data, ...]:
    """`op` on each example of a batch in turn, for examples that may take different paths."""
    batches = list(compress(operands, mapped))

    def build(*examples: Node) -> Sequence[object]:
        supply = iter(examples)
        out = op(*[next(supply) if is_mapped else x for x, is_mapped in zip(operands, mapped)], **params)
        return out if op.multiple else [out]

    body, captured = stage_function(build, [Spec(x.shape[1:], x.dtype) for x in batches])
    return scan(*batches, *captured, body=body, carries=0, sequences=len(batches), length=size, reverse=False)
