"""A rolled loop before it becomes a `scan`.

A template holds no constant and no index: all of them are operands of its `rolled` node. So the inner loops of two
passes of an outer loop have one template even if their indices differ, and the outer loop rolls in its turn. Only
when all loops are rolled is a template expanded, and the operands that are still constants go back into its body.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from autodiff.graph.control.cond import branch
from autodiff.graph.control.fission import build_scan
from autodiff.graph.control.while_loop import repeat
from autodiff.graph.function import pinned, subfunctions
from autodiff.graph.leaves import Structural, constant, guard, output
from autodiff.graph.node import Node
from autodiff.graph.rolling.keys import join_key
from autodiff.graph.rolling.passes import Form
from autodiff.graph.simplify import simplify
from autodiff.graph.stage import Stage
from gradients import Op, Spec
from gradients.keys import INDEX
from gradients.traced import zeros

rolled = Structural("rolled", lambda: None, multiple=True)


class Variant(NamedTuple):
    """How the passes of one form use the loop's values. References are as in a `Step`, with `~r` a loop operand."""

    form: Form
    sources: tuple[int, ...]  # The loop operand behind each outside operand of the form.
    results: tuple[int | None, ...]  # The new carries, then the rows; None for a row that this form does not give.
    turns: tuple[Any, ...]


class Layout(NamedTuple):
    """The operands are carries, sequences and fixed values."""

    variants: tuple[Variant, ...]
    carries: int
    sequences: int
    length: int
    operands: tuple[Spec, ...]  # As the body sees them.
    results: tuple[Spec, ...]  # As the body gives them.


class Template:
    """A loop of known length. Templates are interned by layout, so equal ones are identical."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.dtypes = [spec.dtype for spec in layout.operands]
        carried, rows = layout.results[: layout.carries], layout.results[layout.carries :]
        self.specs = (*carried, *[Spec((layout.length, *row.shape), row.dtype) for row in rows])
        steps = [step for variant in layout.variants for step in variant.form.steps]
        self.guarded = any(is_guarded(step.op, step.params) for step in steps)

    def expand(self, stage: Stage, operands: Sequence[Node], site: Any) -> tuple[Node, ...]:
        """The results of the loop that this template stands for."""
        layout = self.layout
        moving = layout.carries + layout.sequences
        initial = [
            stage.constant(np.asarray(x.params["value"], dtype)[()]) if x.op is constant else x
            for x, dtype in zip(operands[: layout.carries], self.dtypes)
        ]
        with pinned(site):
            return tuple(
                map(stage.lift, self.loop(stage, [*initial, *operands[layout.carries : moving]], operands[moving:]))
            )

    def loop(self, stage: Stage, moving: list[Node], fixed: Sequence[Node]) -> Sequence[Any]:
        layout, body = self.layout, Stage()
        inputs = [body.placeholder(spec) for spec in layout.operands[: len(moving)]]
        function, captured = body.finish(inputs, self.choose(body, [*inputs, *fixed], layout.variants, []))
        return build_scan(simplify(function), [*moving, *captured], layout.carries, layout.sequences, layout.length)

    def choose(self, stage: Stage, values: list[Node], variants: Sequence[Variant], made: list[Any]) -> Sequence[Any]:
        """Run whichever of `variants` the first sequence picks for this pass."""
        if len(variants) == 1:
            return self.finish(stage, values, variants[0], made)
        return branch(
            stage.lift(values[self.layout.carries]) == len(self.layout.variants) - len(variants),
            lambda inner: self.finish(inner, values, variants[0], made),
            lambda inner: self.choose(inner, values, variants[1:], made),
        )

    def finish(self, stage: Stage, values: list[Node], variant: Variant, made: list[Any]) -> list[Any]:
        """Run the steps of `variant` that follow those in `made`, and return its results."""
        made = _run(stage, values, variant, made, len(variant.form.steps))
        return [
            zeros(spec) if result is None else made[result] if result >= 0 else values[~result]
            for result, spec in zip(variant.results, self.layout.results)
        ]


class BranchTemplate(Template):
    """The variants are the paths through the body. Their turns are the guards at which they fork, and the way taken."""

    def choose(self, stage: Stage, values: list[Node], variants: Sequence[Variant], made: list[Any]) -> Sequence[Any]:
        first = variants[0]
        if len(variants) == 1:
            return self.finish(stage, values, first, made)
        fork = next(step for step, _ in first.turns if step >= len(made))
        made = _run(stage, values, first, made, fork)
        step = first.form.steps[fork]
        flag = step.references[0]

        def side(way: bool) -> Callable[[Stage], Sequence[Any]]:
            return lambda inner: self.choose(
                inner, values, [x for x in variants if (fork, way) in x.turns], [*made, None]
            )

        with pinned(step.site):
            return branch(
                stage.lift(made[flag] if flag >= 0 else values[first.sources[~flag]]), side(True), side(False)
            )


class WhileTemplate(Template):
    """The last carry is the test, and the loop goes on while that equals the variant's one turn.

    The last fixed value is the most passes that it may take. It is a failed guard if the test does not end it by then.
    """

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout)
        self.guarded = True

    def loop(self, stage: Stage, moving: list[Node], fixed: Sequence[Node]) -> Sequence[Any]:
        (variant,) = self.layout.variants
        (going,) = variant.turns
        _, *results = repeat(
            lambda count, *state: (state[-1] == going) & (count < fixed[-1]),
            lambda count, *state: [count + 1, *self.finish(count.stage, [*state, *fixed], variant, [])],
            [stage.constant(np.int64(0)), *moving],
        )
        guard(results[-1], np.bool_(not going))
        return results


def _run(stage: Stage, values: Sequence[Node], variant: Variant, made: list[Any], stop: int) -> list[Any]:
    """`made`, which holds what the first steps gave, extended on `stage` up to step `stop`."""
    made = list(made)
    for op, params, references, pattern, spec, site, arity in variant.form.steps[len(made) : stop]:
        if op is output:
            made.append(made[references[0]][params["index"]])
            continue
        inputs = [stage.lift(made[at] if at >= 0 else values[variant.sources[~at]]) for at in references]
        if op is rolled:
            made.append(params["template"].expand(stage, inputs, site))
            continue
        if pattern is not None:
            first = arity - sum(part is INDEX for part in pattern)
            positions = [int(x.params["value"]) if x.op is constant else x for x in inputs[arity:]]
            key, indices = join_key(pattern, inputs[0].shape, inputs[first:arity], positions)
            inputs, params = [*inputs[:first], *map(stage.lift, indices)], {**params, "key": key}
        made.append(stage.add(op, tuple(inputs), params, spec, site))
    return made


def is_guarded(op: Op, params: dict[str, Any]) -> bool:
    if op is rolled:
        return params["template"].guarded
    return op is guard or (op.multiple and any(function.guards for function in subfunctions(params)))
