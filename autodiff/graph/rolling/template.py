"""A rolled loop before it becomes a `scan`.

A template holds no constant and no index: all of them are operands of its `rolled` node. So the inner loops of two
passes of an outer loop have one template even if their indices differ, and the outer loop rolls in its turn. Only
when all loops are rolled is a template expanded, and the operands that are still constants go back into its body.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from autodiff.graph.control.cond import branch
from autodiff.graph.control.fission import build_scan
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


class Layout(NamedTuple):
    """The operands are carries, sequences and fixed values. With several variants, the first sequence picks one."""

    variants: tuple[Variant, ...]
    carries: int
    sequences: int
    length: int
    operands: tuple[Spec, ...]  # As the body sees them.
    results: tuple[Spec, ...]  # As the body gives them.


class Template:
    """Templates are interned by layout, so equal ones are identical."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.dtypes = [spec.dtype for spec in layout.operands]
        carried, rows = layout.results[: layout.carries], layout.results[layout.carries :]
        self.specs = (*carried, *[Spec((layout.length, *row.shape), row.dtype) for row in rows])
        steps = [step for variant in layout.variants for step in variant.form.steps]
        self.guarded = any(is_guarded(step.op, step.params) for step in steps)

    def expand(self, stage: Stage, operands: Sequence[Node], site: Any) -> tuple[Node, ...]:
        """The results of the `scan` that this template stands for."""
        layout = self.layout
        moving = layout.carries + layout.sequences
        body = Stage()
        inputs = [body.placeholder(spec) for spec in layout.operands[:moving]]
        values = [*inputs, *operands[moving:]]
        function, captured = body.finish(inputs, self._choose(body, values, 0))
        initial = [
            stage.constant(np.asarray(x.params["value"], dtype)[()]) if x.op is constant else x
            for x, dtype in zip(operands[: layout.carries], self.dtypes)
        ]
        every = [*initial, *operands[layout.carries : moving], *captured]
        with pinned(site):
            results = build_scan(simplify(function), every, layout.carries, layout.sequences, layout.length)
        return tuple(map(stage.lift, results))

    def _choose(self, stage: Stage, values: list[Node], first: int) -> Sequence[Any]:
        """Run whichever of the variants from `first` on is picked for this pass."""
        variant = self.layout.variants[first]
        if first == len(self.layout.variants) - 1:
            return self.run(stage, variant, values)
        return branch(
            stage.lift(values[self.layout.carries]) == first,
            lambda inner: self.run(inner, variant, values),
            lambda inner: self._choose(inner, values, first + 1),
        )

    def run(self, stage: Stage, variant: Variant, values: list[Node]) -> list[Any]:
        made = run_form(stage, variant.form, [values[source] for source in variant.sources])
        return [
            zeros(spec) if result is None else made[result] if result >= 0 else values[~result]
            for result, spec in zip(variant.results, self.layout.results)
        ]


def run_form(stage: Stage, form: Form, operands: Sequence[Node]) -> list[Any]:
    """Build one pass on `stage`, and return what each step gave."""
    made: list[Any] = []
    for op, params, references, pattern, spec, site, arity in form.steps:
        if op is output:
            made.append(made[references[0]][params["index"]])
            continue
        inputs = [made[reference] if reference >= 0 else stage.lift(operands[~reference]) for reference in references]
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
