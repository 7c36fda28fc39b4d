"""An op on all components at once, as one op that a tape can record.

A tape belongs to one thread. So it records this op on the caller's, and only the arithmetic, forward and backward, goes
to the components. Operands and results are flat: all of component 0, then all of component 1.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from autodiff.parallel.threads import named
from autodiff.tape.sweep import fit
from gradients import Op
from gradients.base.selection import kink
from gradients.op import Flags, Params
from gradients.traced import traced_within


def can_lift(op: Op) -> bool:
    """Whether the sweep needs nothing of `op` but its rules, and those run none of the user's code."""
    return op.family != "opaque" and not (op.multiple or op.linearize or op is kink)


def run_components(backend: Any, function: Callable[..., Any], rows: Sequence[Sequence[Any]]) -> list[Any]:
    """`function(*row)` for each component: there if all is plain, else here, where whatever traces it lives."""
    tasks = named([functools.partial(function, *row) for row in rows])
    return [task() for task in tasks] if traced_within(rows) else backend.run(tasks)


def _pull(op: Op, g: Any, needed: Flags, operands: Sequence[Any], out: Any, params: Params) -> Sequence[Any]:
    if g is None:
        return [None] * len(operands)
    cotangents = op.pull(g, needed, operands, out, params)
    return [fit(c, x) if wanted and c is not None else None for c, wanted, x in zip(cotangents, needed, operands)]


def _pull_with_care(op: Op, thorough: bool, live: Any, g: Any, needed: Flags, operands: Any, *rest: Any) -> Any:
    if g is None:
        return [None] * len(operands), [None] * len(operands)
    return op.pull_with_care(g, live, needed, operands, *rest, thorough)  # type: ignore[call-arg]


class Lifted(Op):
    def __init__(self, op: Op, backend: Any) -> None:
        super().__init__(
            op.name, self._evaluate, multiple=True, differentiable=op.differentiable, transposable=op.transposable
        )
        self.op, self.backend = op, backend

    def _split(self, flat: Sequence[Any]) -> list[tuple[Any, ...]]:
        width = len(flat) // self.backend.count
        return [tuple(flat[start : start + width]) for start in range(0, len(flat), width)]

    def _evaluate(self, *operands: Any, **params: Any) -> tuple[Any, ...]:
        return tuple(run_components(self.backend, functools.partial(self.op.evaluate, **params), self._split(operands)))

    def _find_reads(self, needed: Flags) -> tuple[Flags, bool]:
        return tuple(flag for row in self._split(needed) for flag in self.op.reads(row)[0]), True

    def _rows(self, g: Any, needed: Flags, operands: Sequence[Any], out: Any, params: Params) -> list[Any]:
        return [(*row, params) for row in zip(g, self._split(needed), self._split(operands), out)]

    def pull(self, g: Any, needed: Flags, operands: Sequence[Any], out: Any, params: Params) -> Sequence[Any]:
        rows = self._rows(g, needed, operands, out, params)
        return [c for row in run_components(self.backend, functools.partial(_pull, self.op), rows) for c in row]

    def pull_with_care(
        self, g: Any, live: Any, needed: Flags, operands: Sequence[Any], out: Any, params: Params, thorough: bool
    ) -> tuple[Sequence[Any], Sequence[Any]]:
        lives = live or [None] * len(g)
        rows = [(flag, *row) for flag, row in zip(lives, self._rows(g, needed, operands, out, params))]
        results = run_components(self.backend, functools.partial(_pull_with_care, self.op, thorough), rows)
        return [c for row, _ in results for c in row], [flag for _, row in results for flag in row]
