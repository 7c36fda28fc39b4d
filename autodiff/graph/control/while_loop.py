"""`while_loop(*carries, *fixed, test=, body=, carries=)`: a loop that runs as long as its test holds.

Both functions take all the operands. The test comes first, and the results are the final carries. Its derivative is
that of the `for_loop` that does the same.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain
from typing import Any

from autodiff.graph.control.base import Control, Cotangents, batched_function
from autodiff.graph.control.cond import join_sides
from autodiff.graph.control.for_loop import as_for_loop, for_loop, repeat  # noqa: F401
from autodiff.graph.control.scan import one_by_one
from autodiff.graph.flow import around_loop, outputs_reached
from autodiff.graph.function import Function, drain, replay
from autodiff.graph.simplify import inputs_needed, restricted
from autodiff.tape.data import Data
from autodiff.tape.sweep import Care
from gradients import Spec
from gradients.families.batching import with_batch
from gradients.op import Flags, Params
from gradients.traced import spec_of


class WhileLoop(Control):
    def run(self, operands: list[Data], test: Function, body: Function, carries: int) -> Sequence[object]:  # type: ignore[override]
        state, fixed = operands[:carries], operands[carries:]
        while replay(test, chain(state, fixed))[0]:
            state = replay(body, chain(drain(state), fixed))
        return state

    def family_infer(self, *operands: object, **params: Any) -> tuple[Spec, ...]:
        return tuple(map(spec_of, params["body"].outputs))

    def family_batch(self, operands: Sequence[Any], mapped: Flags, size: int, **params: Any) -> tuple[Data, ...]:
        test, body, carries = params["test"], params["body"], params["carries"]
        flags = around_loop(mapped, carries, lambda flags: outputs_reached(body, flags))
        if outputs_reached(test, flags)[0]:
            return one_by_one(self, operands, mapped, size, params)
        results = self(
            *[with_batch(x, was, size) if now else x for x, was, now in zip(operands, mapped, flags)],
            test=batched_function(test, flags, [False], size),
            body=batched_function(body, flags, flags[:carries], size),
            carries=carries,
        )
        return tuple(with_batch(y, flag, size) for y, flag in zip(results, flags))

    def kept(
        self, wanted: Sequence[bool], test: Function, body: Function, carries: int
    ) -> tuple[list[bool], list[bool]]:
        tested = inputs_needed(test, [True])
        results = around_loop(
            [x or y for x, y in zip(wanted, tested)], carries, lambda flags: inputs_needed(body, flags)
        )
        return results + [x or y for x, y in zip(tested, inputs_needed(body, results))][carries:], results

    def restricted(self, operands: Sequence[bool], results: Sequence[bool], **params: Any) -> Params:
        test, body = restricted(params["test"], operands, [True]), restricted(params["body"], operands, results)
        return {"test": test, "body": body, "carries": sum(results)}

    def backward(
        self, seeds: Cotangents, totals: Cotangents, needed: Flags, operands: Sequence[Data], care: Care, params: Params
    ) -> Cotangents:
        count, counted = as_for_loop(operands, **params)
        return for_loop.backward([None, *seeds], [None, *totals], (False, *needed), [count, *operands], care, counted)[
            1:
        ]


while_loop = WhileLoop("while_loop")


def loop_on(
    test: tuple[Function, list[Data]], body: tuple[Function, list[Data]], state: Sequence[Data]
) -> tuple[Data, ...]:
    """`while_loop` for two functions of `state`, each given with the values that it closed over."""
    functions, captured = join_sides([test, body], len(state))
    return while_loop(*state, *captured, **dict(zip(("test", "body"), functions.values())), carries=len(state))
