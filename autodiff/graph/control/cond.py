"""`cond(predicate, *operands, if_true=, if_false=)`: run one of two functions, which both take all the operands."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from autodiff.graph.control.base import Control, Cotangents, Surroundings, Transposed, batched_function, parts, take
from autodiff.graph.control.residuals import size_of
from autodiff.graph.control.scan import one_by_one
from autodiff.graph.control.undo import Request, origin
from autodiff.graph.flow import inputs_pulled, outputs_reached
from autodiff.graph.function import Function, replay
from autodiff.graph.node import Node
from autodiff.graph.simplify import inputs_needed, restricted
from autodiff.graph.stage import Stage
from autodiff.tape.data import Data
from autodiff.tape.sweep import Care
from autodiff.tensor.batched import map_batch
from gradients import Spec
from gradients.families.batching import with_batch
from gradients.op import Flags, Params
from gradients.traced import may_vary, spec_of, zeros

SIDES = ("if_true", "if_false")


class Cond(Control):
    def run(self, operands: list[object], if_true: Function, if_false: Function) -> Sequence[object]:  # type: ignore[override]
        return replay(if_true if operands[0] else if_false, operands[1:])

    def family_infer(self, *operands: object, **params: Any) -> tuple[Spec, ...]:
        return tuple(map(spec_of, params["if_true"].outputs))

    def family_batch(self, operands: Sequence[Any], mapped: Flags, size: int, **params: Any) -> Any:
        if not mapped[0]:
            outputs = _either(outputs_reached(params[side], mapped[1:]) for side in SIDES)
            results = self(*operands, **{x: batched_function(params[x], mapped[1:], outputs, size) for x in SIDES})
            return tuple(with_batch(y, flag, size) for y, flag in zip(results, outputs))
        if not all(cannot_fail(node) for side in SIDES for node in params[side].nodes):
            return one_by_one(self, operands, mapped, size, params)

        def select(examples: list[Data | None]) -> list[Any]:
            predicate, *values = [x if example is None else example for x, example in zip(operands, examples)]
            return [np.where(predicate, *pair) for pair in zip(*[replay(params[side], values) for side in SIDES])]

        with np.errstate(all="ignore"):
            return tuple(map_batch(select, [x if flag else None for x, flag in zip(operands, mapped)], size))

    def kept(self, wanted: Sequence[bool], **params: Any) -> tuple[list[bool], list[bool]]:
        return [True, *_either(inputs_needed(params[side], wanted) for side in SIDES)], list(wanted)

    def restricted(self, operands: Sequence[bool], results: Sequence[bool], **params: Any) -> Params:
        return {side: restricted(params[side], operands[1:], results) for side in SIDES}

    def origin(self, position: int, if_true: Function, if_false: Function) -> int | None:  # type: ignore[override]
        at = origin(if_true, position)
        return at + 1 if at is not None and at == origin(if_false, position) else None

    def backward(
        self, seeds: Cotangents, totals: Cotangents, needed: Flags, operands: Sequence[Data], care: Care, params: Params
    ) -> Cotangents:
        predicate, *values = operands
        seeded = [seed is not None for seed in seeds]
        pulled = _either(inputs_pulled(params[side], seeded) for side in SIDES)
        active = [x and y for x, y in zip(needed[1:], pulled)]
        request = Request(self, operands, params)
        if not any(active) and not request.positions:
            return totals
        running = [total if flag else None for total, flag in zip(totals[1:], active)]
        varying, totalled = list(map(may_vary, values)), [total is not None for total in running]
        around = Surroundings(request.positions, (), request.free[1:], request.repeats)
        first, second = (Transposed(params[side], active, varying, seeded, totalled, care, around) for side in SIDES)
        saved = [
            one.residuals({x: 1 if free else size_of(x) for x, free in zip(one.inputs, around.free)}, {})
            for one in (first, second)
        ]
        # Each side gives zeros for what the other saves, and takes what the other saved without reading it.
        blank = [[Stage().constant(zeros(x)) for x in nodes] for nodes in saved]
        kept: Sequence[Data] = ()
        if saved[0] or saved[1]:
            forward = first.forward([*saved[0], *blank[1]]), second.forward([*blank[0], *saved[1]])
            kept = self(*operands, **dict(zip(SIDES, forward)))[len(seeds) :]
        sides = {
            side: one.backward(
                [*one.inputs, *residuals, *parts(one.seeds), *parts(one.totals), *one.finals],
                [*parts(one.cotangents), *one.initials],
            )
            for side, one, residuals in zip(SIDES, (first, second), (saved[0] + blank[1], blank[0] + saved[1]))
        }
        supply = iter(self(predicate, *values, *kept, *parts(seeds), *parts(running), *request.finals, **sides))
        found = take(supply, active, care)
        request.answer(supply)
        return [None, *(new or total for new, total in zip(found, totals[1:]))]


cond = Cond("cond")


def _either(flags: Iterable[Sequence[bool]]) -> list[bool]:
    return [any(pair) for pair in zip(*flags)]


def cannot_fail(node: Node) -> bool:
    """Whether the node may be run for an example that takes the other side."""
    if node.op.family == "index_map":
        return "key" not in node.params or all(x.dtype.kind not in "iu" for x in node.inputs[1:])
    if node.op.family == "elementwise":
        return node.op.name != "power" or node.dtype.kind in "fc"
    return node.op.family in ("reduction", "contraction") or node.op.name == "constant"


def join_sides(sides: Sequence[tuple[Function, list[Any]]], shared: int = 0) -> tuple[Params, list[Data]]:
    """The params of a `cond`, and its last operands, for two functions that each closed over values of their own.

    The first `shared` inputs of both are the same.
    """
    every = {id(x): x for _, captured in sides for x in captured}
    params = {}
    for side, (function, captured) in zip(SIDES, sides):
        own = dict(zip(map(id, captured), function.inputs[shared:]))
        inputs = [own[key] if key in own else Stage().placeholder(x) for key, x in every.items()]
        params[side] = Function([*function.inputs[:shared], *inputs], function.outputs, function.guards)
    return params, list(every.values())


def branch(predicate: Data, *builders: Callable[[Stage], Sequence[Data]]) -> tuple[Data, ...]:
    """`cond` on what two builders make, each on a stage of its own."""
    stages = Stage(), Stage()
    params, operands = join_sides([stage.finish([], build(stage)) for stage, build in zip(stages, builders)])
    return cond(predicate, *operands, **params)
