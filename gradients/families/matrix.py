"""Ops on the last axes of their operands, whose leading axes broadcast, as in `numpy.linalg`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradients.families.batching import align
from gradients.op import Flags, Op, Params, Rule
from gradients.traced import Spec, Traced, shape_of


class Matrix(Op):
    """`cores` says how many last axes of each operand form one problem: 2 for a matrix, 1 for a vector.

    `triangular` says that only one triangle of the first operand is read: the lower, unless the param `lower` is false.
    """

    family = "matrix"

    def __init__(
        self,
        name: str,
        evaluate: Callable[..., Any],
        *rules: Rule | None,
        cores: Sequence[int] = (2,),
        triangular: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(name, evaluate, *rules, **options)
        self.cores, self.triangular = cores, triangular

    def _leading_shape(self, operands: Sequence[Any]) -> tuple[int, ...]:
        shapes = [shape_of(x) for x in operands]
        return np.broadcast_shapes(*[shape[: len(shape) - core] for shape, core in zip(shapes, self.cores)])

    def stand_in(self, x: Any) -> Any:
        if isinstance(x, (Spec, Traced)) and len(x.shape) >= 2:
            return np.broadcast_to(np.eye(*x.shape[-2:], dtype=x.dtype), x.shape)
        return super().stand_in(x)

    def family_batch(self, operands: Sequence[Any], mapped: Flags, size: int, **params: Any) -> Any:
        return self(*align(operands, mapped, self.cores), **params)

    def pull_with_care(
        self, g: Any, live: Any, needed: Flags, operands: Sequence[Any], out: Any, params: Params, thorough: bool
    ) -> tuple[Sequence[Any], Sequence[Any]]:
        cotangents, lives = super().pull_with_care(g, live, needed, operands, out, params, thorough)
        if not (self.triangular and thorough):
            return cotangents, lives
        read = np.tri(shape_of(operands[0])[-1], dtype=bool)
        read = read if params.get("lower", True) else read.T
        return cotangents, [read if lives[0] is None else lives[0] & read, *lives[1:]]

    def reach(self, lives: Sequence[Any], operands: Sequence[Any], params: Params) -> Sequence[Any]:
        leading = self._leading_shape(operands)
        problems: Any = False
        for live in lives:
            problems = problems | np.any(live, tuple(range(len(leading), len(shape_of(live)))))
        return [np.reshape(problems, (*leading, *(1,) * core)) for core in self.cores]
