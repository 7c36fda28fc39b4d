"""A rolled loop before it becomes a `scan`.

A template holds no constant and no index: all of them are operands of its `rolled` node. So the inner loops of two
passes of an outer loop have one template even if their indices differ, and the outer loop rolls in its turn. Only
when all loops are rolled is a template expanded, and the operands that are still constants go back into its body.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from autodiff.graph.control.fission import build_scan
from autodiff.graph.function import pinned, subfunctions
from autodiff.graph.leaves import Structural, constant, guard, output
from autodiff.graph.node import Node
from autodiff.graph.rolling.keys import join_key
from autodiff.graph.rolling.passes import Form
from autodiff.graph.simplify import simplify
from autodiff.graph.stage import Stage
from autodiff.tape.data import Data
from gradients import Op, Spec
from gradients.errors import Site
from gradients.keys import INDEX
from gradients.op import Params

rolled = Structural("rolled", lambda: None, multiple=True)


class Layout(NamedTuple):
    """The operands are carries, sequences and fixed values. References are as in a `Step`, with `~r` an operand."""

    form: Form
    sources: tuple[int, ...]  # The operand behind each outside operand of the form.
    outputs: tuple[int, ...]  # The new carries, then the rows.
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
        self.guarded = any(is_guarded(step.op, step.params) for step in layout.form.steps)

    def expand(self, stage: Stage, operands: Sequence[Node], site: Site | None) -> tuple[Node, ...]:
        """The results of the loop that this template stands for."""
        layout = self.layout
        moving = layout.carries + layout.sequences
        initial = [
            stage.constant(np.asarray(x.params["value"], dtype)[()]) if x.op is constant else x
            for x, dtype in zip(operands[: layout.carries], self.dtypes)
        ]
        with pinned(site):
            return tuple(map(stage.lift, self._loop([*initial, *operands[layout.carries : moving]], operands[moving:])))

    def _loop(self, moving: list[Node], fixed: Sequence[Node]) -> Sequence[Data]:
        layout, body = self.layout, Stage()
        inputs = [body.placeholder(spec) for spec in layout.operands[: len(moving)]]
        function, captured = body.finish(inputs, _run(body, [*inputs, *fixed], layout))
        return build_scan(simplify(function), [*moving, *captured], layout.carries, layout.sequences, layout.length)


def _run(stage: Stage, values: Sequence[Node], layout: Layout) -> list[Node]:
    """The results of one pass, on `stage`."""
    made: list[Any] = []
    for op, params, references, pattern, spec, site, arity in layout.form.steps:
        if op is output:
            made.append(made[references[0]][params["index"]])
            continue
        inputs = [stage.lift(made[at] if at >= 0 else values[layout.sources[~at]]) for at in references]
        if op is rolled:
            made.append(params["template"].expand(stage, inputs, site))
            continue
        if pattern is not None:
            first = arity - sum(part is INDEX for part in pattern)
            positions = [int(x.params["value"]) if x.op is constant else x for x in inputs[arity:]]
            key, indices = join_key(pattern, inputs[0].shape, inputs[first:arity], positions)
            inputs, params = [*inputs[:first], *map(stage.lift, indices)], {**params, "key": key}
        made.append(stage.add(op, tuple(inputs), params, spec, site))
    return [made[at] if at >= 0 else values[~at] for at in layout.outputs]


def is_guarded(op: Op, params: Params) -> bool:
    if op is rolled:
        return params["template"].guarded
    return op is guard or (op.multiple and any(function.guards for function in subfunctions(params)))
