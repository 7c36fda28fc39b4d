"""`while_loop(*carries, *fixed, test=, body=, carries=)`: a loop whose length is known only when it has run.

Both functions take all the operands. The test comes first, and the results are the final carries.

The backward loop needs the states in reverse, yet every shape must be fixed. So state `k` is kept in slot
`digit_sum(k)` of a buffer, in some radix. After step `m` the slots then hold just the states from which `m` is reached
by counting up one digit after another, and the nearest of them is a short run away from state `m - 1`. Going back
over `n` steps repeats each about `log(n) / log(radix)` times.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import chain, compress, islice
from typing import Any

import numpy as np

from autodiff.graph.control.base import (
    Control,
    Cotangents,
    batched_function,
    nothing,
    parts,
    pull_through,
    summed,
    take,
)
from autodiff.graph.control.cond import join_sides
from autodiff.graph.control.residuals import size_of
from autodiff.graph.control.scan import loop_activity, one_by_one, scan
from autodiff.graph.flow import around_loop, outputs_reached
from autodiff.graph.function import Function, drain, replay
from autodiff.graph.simplify import inputs_needed, restricted
from autodiff.graph.stage import stage_function
from autodiff.tape.recording import Taped
from autodiff.tape.sweep import Care
from gradients import INDEX, Spec, Traced
from gradients.base.indexing import gather, update
from gradients.families.batching import with_batch
from gradients.op import Flags, Params
from gradients.traced import spec_of, zeros

_ZERO = np.int64(0)


class WhileLoop(Control):
    def run(self, operands: list[Any], test: Function, body: Function, carries: int) -> Sequence[Any]:  # type: ignore[override]
        return _run(operands, test, body, carries)[0]

    def family_infer(self, *operands: Any, **params: Any) -> tuple[Spec, ...]:
        return tuple(map(spec_of, params["body"].outputs))

    def family_batch(self, operands: Sequence[Any], mapped: Flags, size: int, **params: Any) -> Any:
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
        self, seeds: Cotangents, totals: Cotangents, needed: Flags, operands: Sequence[Any], care: Care, params: Params
    ) -> Cotangents:
        body, carries = params["body"], params["carries"]
        plain = [_untaped(x) for x in operands]
        if not any(isinstance(x, Traced) for x in plain):
            counted = {"body": body, "carries": carries, "sequences": 0, "length": _run(plain, **params)[1]}
            return scan.backward(seeds, totals, needed, operands, care, {**counted, "reverse": False})
        active, _ = loop_activity(body, carries, needed, seeds)
        if not any(active):
            return totals
        start = [
            (seeds[at] if at < carries else totals[at]) or nothing(x, care)
            for at, x in enumerate(body.inputs)
            if active[at]
        ]
        found = take(iter(_Unwinding(operands, **params).pull(parts(start), active, care)), active, care)
        return [
            total if new is None or not needed[at] else new if at >= carries else summed(new, total)
            for at, (new, total) in enumerate(zip(found, totals))
        ]


while_loop = WhileLoop("while_loop")


def _untaped(x: Any) -> Any:
    while type(x) is Taped:
        x = x.data
    return x


def _run(operands: list[Any], test: Function, body: Function, carries: int) -> tuple[list[Any], int]:
    state, fixed, trips = operands[:carries], operands[carries:], 0
    while replay(test, chain(state, fixed))[0]:
        state = replay(body, chain(drain(state), fixed))
        trips += 1
    return state, trips


def loop_on(
    test: tuple[Function, list[Any]], body: tuple[Function, list[Any]], state: Sequence[Any]
) -> tuple[Any, ...]:
    """`while_loop` for two functions of `state`, each given with the values that it closed over."""
    functions, captured = join_sides([test, body], len(state))
    return while_loop(*state, *captured, **dict(zip(("test", "body"), functions.values())), carries=len(state))


def repeat(test: Callable[..., Any], step: Callable[..., Sequence[Any]], state: Sequence[Any]) -> tuple[Any, ...]:
    """`while test(*state): state = step(*state)`, for Python functions that may close over traced values."""
    return loop_on(stage_function(lambda *values: [test(*values)], state), stage_function(step, state), state)


class _Unwinding:
    """The backward pass of a loop whose length is not known yet."""

    def __init__(self, operands: Sequence[Any], test: Function, body: Function, carries: int) -> None:
        self.initial, self.fixed, self.test, self.body = operands[:carries], operands[carries:], test, body
        size = sum(map(size_of, body.outputs))
        # Each choice counts to 2**32 or more. A small state can afford many slots, and so few repeats.
        self.radix, digits = (64, 6) if size <= 1 << 10 else (8, 11) if size <= 1 << 15 else (2, 32)
        self.units = self.radix ** np.arange(1, digits, dtype=np.int64)
        self.slots = digits * (self.radix - 1) + 1

    def slot(self, count: Any) -> Any:
        return count - (self.radix - 1) * np.sum(count // self.units)

    def advance(self, count: Any, *values: Any) -> list[Any]:
        """One step of the loop on `(count, *state, *buffers)`, which keeps the state that it starts from."""
        state, buffers = values[: len(self.initial)], values[len(self.initial) :]
        slot = self.slot(count)
        kept = [update(buffer, x, slot, key=(INDEX,)) for buffer, x in zip(buffers, state)]
        return [count + 1, *replay(self.body, [*state, *self.fixed]), *kept]

    def pull(self, cotangents: list[Any], active: list[bool], care: Care) -> Sequence[Any]:
        carries = len(self.initial)
        empty = [zeros(Spec((self.slots, *x.shape), x.dtype)) for x in self.body.outputs]
        trips, *rest = repeat(
            lambda count, *values: replay(self.test, [*values[:carries], *self.fixed])[0],
            self.advance,
            [_ZERO, *self.initial, *empty],
        )

        def back(count: Any, *values: Any) -> list[Any]:
            """Undo step `count - 1`. The slots were last written for step `count`, or at first for that step itself."""
            supply = iter(values)
            buffers = list(islice(supply, carries))
            stride = np.max(np.where(count % self.units == 0, self.units, 1))
            start = np.where(count == trips, count - 1, count - stride)
            slot = self.slot(start)
            _, *state = repeat(
                lambda at, *_: at < count - 1,
                self.advance,
                [start, *[gather(buffer, slot, key=(INDEX,)) for buffer in buffers], *buffers],
            )
            given = take(supply, active, care)
            totals = [None] * carries + given[carries:]
            _, found = pull_through(self.body, [*state[:carries], *self.fixed], active, given[:carries], totals, care)
            return [count - 1, *state[carries:], *parts(compress(found, active))]

        return repeat(lambda count, *_: count > 0, back, [trips, *rest[carries:], *cotangents])[1 + carries :]
