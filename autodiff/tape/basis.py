"""A batch of scaled unit vectors, which is what a Jacobian's sweep starts from.

Scaling keeps it so, and its product with a matrix is that matrix's rows, scaled. Anything else spells it out.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from autodiff.tape.data import Data
from autodiff.tensor.batched import Batched
from autodiff.tensor.value import Layer
from gradients import Op
from gradients.op import Params
from gradients.traced import may_vary, shape_of


class Basis(Layer):
    """Example `i` is the vector `data`, with all but entry `span.start + i` made zero."""

    __slots__ = ("level", "shape", "span", "unit")

    def __init__(self, weights: Data, unit: Batched, span: slice) -> None:
        self.data, self.unit, self.span, self.shape = weights, unit, span, unit.shape
        self.level = unit.level + 0.5  # Above the batch, so that it sees its ops first.

    def may_vary(self) -> bool:
        return may_vary(self.data)

    def apply(self, op: Op, operands: tuple[Data, ...], params: Params) -> Any:
        others = [x for x in operands if x is not self]
        if len(others) == len(operands) - 1 and all(getattr(x, "level", 0) < self.unit.level for x in others):
            scales = op.name in ("multiply", "negative") or op.name == "divide" and operands[0] is self
            if scales and all(shape_of(x) in ((), self.shape) for x in others):
                return Basis(op(*[self.data if x is self else x for x in operands]), self.unit, self.span)
            if op.name == "matmul" and others[0].ndim == 2:
                rows = (others[0] if operands[0] is self else others[0].T)[self.span]
                return Batched(self.data[self.span][:, None] * rows, self.unit.level)
        return getattr(op, "copying", op)(*map(spelt_out, operands), **params)


def spelt_out(x: Data) -> Data:
    return np.where(x.unit, x.data, 0) if type(x) is Basis else x
