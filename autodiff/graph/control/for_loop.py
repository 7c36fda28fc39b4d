"""`for_loop(count, *carries, *sequences, *fixed, body=, carries=, sequences=, length=, reverse=)`.

It is a `scan` of at most `count` passes, a run-time value that is the first of its `carries`. In its place the body
takes the counter and gives whether to stop after this pass, and the first result is the number of passes made. With
`reverse` the counter runs down to 0, and the loop never stops early.

`length` is a static bound on the count, or None. Sequences and rows have that many entries, and those past the passes
made hold arbitrary values: only another `for_loop` of the same count may read them.

Where no bound lets all residuals fit in memory, the backward pass bisects. It keeps the state at the middle of what is
left to undo, until the last stretch is short enough to save. A loop that is that short pays for one more forward run,
and one that is `k` times as long for `log2(k) / 2` more.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import numpy as np

from autodiff.graph.control import scan as scans
from autodiff.graph.control.base import Cotangents
from autodiff.graph.control.cond import join_sides
from autodiff.graph.control.residuals import size_of
from autodiff.graph.control.scan import Backward, Scan, one_by_one
from autodiff.graph.flow import around_loop, outputs_reached
from autodiff.graph.function import Function, drain, replay
from autodiff.graph.leaves import constant
from autodiff.graph.node import Node
from autodiff.graph.stage import extract, stage_function
from autodiff.tape.data import Data
from autodiff.tape.recording import Taped
from autodiff.tape.sweep import Care
from gradients import INDEX, Spec, Traced
from gradients.base.indexing import gather, update
from gradients.base.selection import where
from gradients.op import Flags, Params

NO_LIMIT = np.int64(2**62)
COUNT = Spec((), np.dtype(np.int64))

_ZERO = np.int64(0)
_CHECKPOINTS = 40
"""Each halves the passes that are left."""
_USUAL_PASSES = 1024
"""What a loop with no bound is taken to run, in choosing its residuals."""
_STRETCH_OF_HIGHER_ORDER = 256
"""A backward pass that is differentiated in turn may copy and add its residuals whole, so they are kept short."""


class ForLoop(Scan):
    counters = 1

    def run(  # type: ignore[override]
        self, operands: list[Any], body: Function, carries: int, sequences: int, length: int | None, reverse: bool
    ) -> Sequence[object]:
        moving = carries + sequences
        count, state, arrays, fixed = int(operands[0]), operands[1:carries], operands[carries:moving], operands[moving:]
        stacks = [np.zeros((length or 0, *y.shape), y.dtype) for y in body.outputs[carries:]]
        passes = 0
        for time in range(count - 1, -1, -1) if reverse else range(count):
            state = replay(body, chain([np.int64(time)], drain(state), [x[time] for x in arrays], fixed))
            for rows in reversed(stacks):
                rows[time] = state.pop()
            passes += 1
            if state.pop(0):
                break
        return np.int64(passes), *state, *stacks

    def family_infer(self, *operands: object, **params: object) -> tuple[Spec, ...]:
        return COUNT, *super().family_infer(*operands, **params)[1:]

    def family_batch(self, operands: Sequence[Data], mapped: Flags, size: int, **params: Any) -> tuple[Data, ...]:
        body = params["body"]
        if around_loop(mapped, params["carries"], lambda flags: outputs_reached(body, flags))[0]:
            return one_by_one(self, operands, mapped, size, params)
        return super().family_batch(operands, mapped, size, **params)

    def kept(self, wanted: Sequence[bool], body: Function, carries: int, **_: object) -> tuple[list[bool], list[bool]]:
        return super().kept([True, *wanted[1:]], body, carries)

    def backward(
        self, seeds: Cotangents, totals: Cotangents, needed: Flags, operands: Sequence[Any], care: Care, params: Params
    ) -> Cotangents:
        if params["reverse"] and params["length"] is None:  # Bisection knows only loops that count up.
            body = _with_counter(params["body"], lambda counter, count: count - 1 - counter)
            turned = {**params, "body": body, "reverse": False}
            return self.backward(seeds, [*totals, None], (*needed, False), [*operands, operands[0]], care, turned)[:-1]
        loop = Backward(self, seeds, totals, needed, operands, care, params)
        if loop.is_idle:
            return totals
        body, length = params["body"], params["length"]
        passes = self(*map(_untaped, operands), **params)[0] if stops(body) else operands[0]
        is_plain = loop.moving == loop.carries == len(body.outputs) and not loop.request.positions
        if is_plain and not isinstance(passes, Traced):
            length = max(int(passes), 0)
        saved = loop.residuals(_USUAL_PASSES if length is None else length)
        row = sum(map(size_of, saved))
        if row and is_plain and not loop.reverse and (length is None or length * row > scans.MEMORY_BUDGET):
            return loop.totals(_Bisection(loop, saved).results(passes))
        forward: Sequence[Data] = ()
        if saved or loop.needs_finals:
            count = operands[0] if length == params["length"] else passes
            forward = self(count, *operands[1:], **{**params, "body": loop.step.forward(saved), "length": length})
        results = self(passes, *loop.state(forward), *loop.rows(forward), *loop.fixed, **loop.params(saved, length))
        return loop.totals(results[1:])


for_loop = ForLoop("for_loop")


def stops(body: Function) -> bool:
    """Whether the loop may end before its count."""
    flag = body.outputs[0]
    return flag.op is not constant or bool(flag.params["value"])


def _untaped(x: object) -> object:
    while type(x) is Taped:
        x = x.data
    return x


def as_for_loop(operands: Sequence[Data], test: Function, body: Function, carries: int) -> tuple[Data, Params]:
    """The count and the params of the `for_loop` that runs `body` as long as `test` holds."""

    def step(_: Node, *values: Node) -> list[Any]:
        state = replay(body, values)
        return [np.logical_not(replay(test, [*state, *values[carries:]])[0]), *state]

    count = where(replay(test, map(_untaped, operands))[0], NO_LIMIT, _ZERO)
    return count, _unbounded(stage_function(step, [COUNT, *body.inputs])[0], carries + 1)


def _unbounded(body: Function, carries: int) -> Params:
    return {"body": body, "carries": carries, "sequences": 0, "length": None, "reverse": False}


def repeat(test: Callable[..., object], step: Callable[..., Sequence[Data]], state: Sequence[Any]) -> tuple[Any, ...]:
    """`while test(*state): state = step(*state)`, for Python functions that may close over traced values."""
    sides = [stage_function(lambda *values: [test(*values)], state), stage_function(step, state)]
    functions, captured = join_sides(sides, len(state))
    count, params = as_for_loop([*state, *captured], functions["if_true"], functions["if_false"], len(state))
    return for_loop(count, *state, *captured, **params)[1:]


def _with_counter(body: Function, counter: Callable[[Node, Node], Data]) -> Function:
    """`body` with one more fixed value, from which and from the loop's own counter it gets its counter."""
    return stage_function(
        lambda own, *values: replay(body, [counter(own, values[-1]), *values[:-1]]), [*body.inputs, COUNT]
    )[0]


class _Bisection:
    """The backward pass of a loop that may be too long to save all its residuals at once."""

    def __init__(self, loop: Backward, saved: list[Node]) -> None:
        self.loop, step = loop, loop.step
        self.stretch = max(scans.MEMORY_BUDGET // 4 // sum(map(size_of, saved)), 1)
        if any(loop.varying):
            self.stretch = min(self.stretch, _STRETCH_OF_HIGHER_ORDER)
        # The passes are counted and their guards have held, so neither is looked at again.
        outputs = [step.inputs[0].stage.constant(np.False_), *step.outputs[1:]]
        self.plain, self.saving = (
            _unbounded(_with_counter(extract(step.inputs, [*outputs, *more]), np.add), loop.carries)
            for more in ([], saved)
        )
        self.saving["length"] = self.stretch
        self.undoing = loop.params(saved, self.stretch)
        self.undoing["body"] = _with_counter(self.undoing["body"], np.add)

    def results(self, passes: Data) -> list[Any]:
        """The results of the backward loop, but for its count."""
        first = [_ZERO, *self.loop.operands[1 : self.loop.carries]]
        # The rows of a loop of one pass are stacks with one checkpoint, whose other entries take no time to fill.
        body, _ = stage_function(lambda _, *values: [np.False_, *values], [COUNT, *first])
        stacks = for_loop(np.minimum(passes, 1), *first, **{**_unbounded(body, 1), "length": _CHECKPOINTS})[1:]
        state = [passes, _ZERO, *stacks, *self.loop.cotangents()]
        totals = repeat(lambda end, *_: end > 0, self._undo_last_stretch, state)[2 + len(stacks) :]
        return [*totals, *[None] * len(self.loop.step.restored)]

    def _undo_last_stretch(self, end: Node, depth: Node, *values: Node) -> list[Data]:
        """The stacks hold checkpoints: a counter and the carries there. That at `depth` is the last before `end`."""
        loop, size = self.loop, self.loop.carries
        stacks, totals = values[:size], values[size:]

        def halve(depth: Node, start: Node, *values: Node) -> list[Any]:
            half = (end - start) // 2
            middle = [start + half, *for_loop(half, *values[: size - 1], *loop.fixed, start, **self.plain)[1:]]
            kept = [update(stack, x, depth + 1, key=(INDEX,)) for stack, x in zip(values[size - 1 :], middle)]
            return [depth + 1, *middle, *kept]

        top = [gather(stack, depth, key=(INDEX,)) for stack in stacks]
        depth, start, *rest = repeat(lambda _, start, *__: end - start > self.stretch, halve, [depth, *top, *stacks])
        forward = for_loop(end - start, *rest[: size - 1], *loop.fixed, start, **self.saving)
        operands = [*totals, *loop.finals(forward), *loop.rows(forward), *loop.fixed, start]
        results = for_loop(end - start, *operands, **self.undoing)
        return [start, depth - 1, *rest[size - 1 :], *results[1 : 1 + len(totals)]]
