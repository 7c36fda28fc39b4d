"""Ops that act on some axes and treat the others as a batch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from gradients.families.batching import with_batch
from gradients.op import Flags, Op, Params
from gradients.traced import Shape, Spec, shape_of


def kept_shape(shape: Shape, axis: tuple[int, ...]) -> Shape:
    return tuple([1 if at in axis else size for at, size in enumerate(shape)])


def restore_axes(reduced: Any, shape: Shape, axis: tuple[int, ...]) -> Any:
    """A reduction's result, or its cotangent, made to broadcast against the operand's `shape`."""
    return reduced if len(shape_of(reduced)) in (0, len(shape)) else reduced.reshape(kept_shape(shape, axis))


class Reduction(Op):
    """`op(x, axis=, keepdims=)`, where `axis` is a sorted tuple of non-negative ints."""

    family = "reduction"
    keeps_order = True

    def family_infer(self, *operands: Any, **params: Any) -> Spec:
        (x,), axis = operands, params["axis"]
        # An empty axis stays empty, so that NumPy can refuse it.
        probe = np.ones([0 if size == 0 and at in axis else 1 for at, size in enumerate(x.shape)], x.dtype)
        rest = tuple(size for at, size in enumerate(x.shape) if at not in axis)
        return Spec(kept_shape(x.shape, axis) if params["keepdims"] else rest, self.evaluate(probe, **params).dtype)

    def family_batch(self, operands: Sequence[Any], mapped: Flags, size: int, **params: Any) -> Any:
        return self(*operands, **{**params, "axis": tuple(at + 1 for at in params["axis"])})

    def reach(self, lives: Sequence[Any], operands: Sequence[Any], params: Params) -> Sequence[Any]:
        return [restore_axes(lives[0], operands[0].shape, params["axis"])]


class AlongAxis(Op):
    """`op(*operands, axis=)` on the lanes along one non-negative axis. Operands agree in their other axes."""

    family = "along_axis"

    def family_infer(self, *operands: Any, **params: Any) -> Any:
        axis, shape = params["axis"], operands[0].shape
        lanes = [Spec((1,) * axis + (x.shape[axis],) + (1,) * (len(shape) - axis - 1), x.dtype) for x in operands]
        out = super().family_infer(*lanes, **params)
        specs = [
            Spec((*shape[:axis], lane.shape[axis], *shape[axis + 1 :]), lane.dtype)
            for lane in (out if self.multiple else [out])
        ]
        return tuple(specs) if self.multiple else specs[0]

    def family_batch(self, operands: Sequence[Any], mapped: Flags, size: int, **params: Any) -> Any:
        batched = [with_batch(x, is_mapped, size) for x, is_mapped in zip(operands, mapped)]
        return self(*batched, **{**params, "axis": params["axis"] + 1})

    def reach(self, lives: Sequence[Any], operands: Sequence[Any], params: Params) -> Sequence[Any]:
        lanes = np.any(np.concatenate(lives, params["axis"]), params["axis"], keepdims=True)
        return [lanes] * len(operands)
