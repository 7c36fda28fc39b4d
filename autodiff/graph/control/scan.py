"""`scan(*carries, *sequences, *fixed, body=, carries=, sequences=, length=, reverse=)`: a loop of known length.

The body takes the carries, one row of each sequence and the fixed values. It gives the new carries and then any rows.
The results are the final carries and the stacked rows. With `reverse` the steps run from the last row to the first.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain, compress
from typing import Any

import numpy as np

from autodiff.graph.control.base import Control, Cotangents, Transposed, batched_function, nothing, parts, summed, take
from autodiff.graph.control.residuals import choose_residuals, size_of
from autodiff.graph.flow import around_loop, downstream, inputs_pulled, outputs_reached
from autodiff.graph.function import Function, drain, replay
from autodiff.graph.node import Node
from autodiff.graph.simplify import inputs_needed, restricted
from autodiff.graph.stage import extract, stage_function
from autodiff.tape.sweep import Care
from gradients import Op, Spec
from gradients.families.batching import with_batch
from gradients.op import Flags, Params
from gradients.traced import may_vary, spec_of

MEMORY_BUDGET = 192 << 20
"""The bytes that one loop may save for its backward pass before it recomputes all that it can."""


class Scan(Control):
    def run(  # type: ignore[override]
        self, operands: list[Any], body: Function, carries: int, sequences: int, length: int, reverse: bool
    ) -> Sequence[Any]:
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

    def family_infer(self, *operands: Any, **params: Any) -> tuple[Spec, ...]:
        outputs, carries = params["body"].outputs, params["carries"]
        return *map(spec_of, outputs[:carries]), *[
            Spec((params["length"], *y.shape), y.dtype) for y in outputs[carries:]
        ]

    def family_batch(self, operands: Sequence[Any], mapped: Flags, size: int, **params: Any) -> Any:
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

    def kept(self, wanted: Sequence[bool], body: Function, carries: int, **_: Any) -> tuple[list[bool], list[bool]]:
        results = around_loop(wanted, carries, lambda flags: inputs_needed(body, flags))
        return results[:carries] + inputs_needed(body, results)[carries:], results

    def restricted(self, operands: Sequence[bool], results: Sequence[bool], **params: Any) -> Params:
        carries = params["carries"]
        counts = {
            "carries": sum(operands[:carries]),
            "sequences": sum(operands[carries : carries + params["sequences"]]),
        }
        return {**params, **counts, "body": restricted(params["body"], operands, results)}

    def backward(
        self, seeds: Cotangents, totals: Cotangents, needed: Flags, operands: Sequence[Any], care: Care, params: Params
    ) -> Cotangents:
        body, carries, length = params["body"], params["carries"], params["length"]
        moving = carries + params["sequences"]
        active, seeded = loop_activity(body, carries, needed, seeds)
        if not any(active):
            return totals
        varying = around_loop(list(map(may_vary, operands)), carries, lambda flags: outputs_reached(body, flags, True))
        totalled = [flag and at >= moving for at, flag in enumerate(active)]
        step = Transposed(body, active, varying, seeded, totalled, care)
        saved = _residuals(step, carries, moving, length)
        stacks = self(*operands, **{**params, "body": step.forward(saved)})[len(body.outputs) :] if saved else ()

        # The backward loop carries the cotangents of the carries and the totals of the fixed values.
        state = parts(
            (seeds[at] if at < carries else totals[at]) or nothing(x, care)
            for at, x in enumerate(body.inputs)
            if active[at] and not carries <= at < moving
        )
        rows = [*parts(compress(seeds[carries:], seeded[carries:])), *stacks, *operands[carries:moving]]
        inputs = [*parts(step.seeds[:carries]), *parts(step.totals), *parts(step.seeds[carries:]), *saved]
        cotangents = step.cotangents
        outputs = parts([*cotangents[:carries], *cotangents[moving:], *cotangents[carries:moving]])
        results = self(
            *state,
            *rows,
            *operands[moving:],
            body=extract([*inputs, *step.inputs[carries:]], outputs),
            carries=len(state),
            sequences=len(rows),
            length=length,
            reverse=not params["reverse"],
        )
        supply = iter(results)
        first, last, middle = (
            take(supply, x, care) for x in (active[:carries], active[moving:], active[carries:moving])
        )
        return [
            total if new is None or not needed[at] else new if at >= moving else summed(new, total)
            for at, (new, total) in enumerate(zip([*first, *middle, *last], totals))
        ]


scan = Scan("scan")


def loop_activity(body: Function, carries: int, needed: Flags, seeds: Cotangents) -> tuple[list[bool], list[bool]]:
    """The inputs and the outputs of a loop's body that lie between a needed operand and a seeded result."""
    reached = around_loop(needed, carries, lambda flags: outputs_reached(body, flags, smooth=True))
    seeded = around_loop([seed is not None for seed in seeds], carries, lambda flags: inputs_pulled(body, flags))
    pulled = seeded[:carries] + inputs_pulled(body, seeded)[carries:]
    inputs = [x and y for x, y in zip(reached, pulled)]
    rows = [x and y for x, y in zip(seeded, outputs_reached(body, reached, smooth=True))]
    return inputs, inputs[:carries] + rows[carries:]


def _residuals(step: Transposed, carries: int, moving: int, length: int) -> list[Node]:
    """The nodes to stack. Rows of sequences and what is the same on every step are at hand without that."""
    changing = downstream(step.joint, [*step.inputs[:moving], *parts(step.seeds), *parts(step.totals)])
    fixed = [x for x in [*step.inputs, *step.joint.nodes] if x not in changing]
    # A fixed value may be a buffer that an outer loop would have to save, so it is not free.
    prices = {x: 1 + size_of(x) // max(length, 1) if x.dtype is not None else 1 for x in fixed}
    prices |= dict.fromkeys(step.inputs[carries:moving], 1)
    at_hand = set(prices)
    prices |= {x: size_of(x) for x in step.inputs[:carries]}
    for frugal in (False, True):
        saved = [x for x in choose_residuals(step.reads, prices, frugal) if x not in at_hand]
        if length * sum(map(size_of, saved)) <= MEMORY_BUDGET:
            break
    return saved


def one_by_one(op: Op, operands: Sequence[Any], mapped: Flags, size: int, params: Params) -> tuple[Any, ...]:
    """`op` on each example of a batch in turn, for examples that may take different paths."""
    batches = list(compress(operands, mapped))

    def build(*examples: Node) -> Sequence[Any]:
        supply = iter(examples)
        return op(*[next(supply) if is_mapped else x for x, is_mapped in zip(operands, mapped)], **params)

    body, captured = stage_function(build, [Spec(x.shape[1:], x.dtype) for x in batches])
    return scan(*batches, *captured, body=body, carries=0, sequences=len(batches), length=size, reverse=False)
