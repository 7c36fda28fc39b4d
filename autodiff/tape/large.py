"""Elementwise ops and their rules on large plain arrays, where passes over memory are all that counts."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from autodiff.tape.borrowed import compact
from gradients import Op
from gradients.base.reductions import sum_to
from gradients.op import Flags, Params

LARGE = 2**15
"""Entries above which a pass over memory costs more than the Python that might save it."""
_SHORT_ROW = 4


@functools.cache
def reuse_buffers() -> None:
    """Page faults on a fresh buffer cost more than the arithmetic, and glibc maps every large block afresh until it
    has seen one of that size freed. So show it one, untouched."""
    np.empty(2**25 - 2**16, np.uint8)


def _column(x: Any, at: int) -> Any:
    return x[..., min(at, x.shape[-1] - 1)] if x.shape else x


def evaluate(op: Any, x: np.ndarray, y: np.ndarray) -> Any:
    """`op(x, y)`, column by column where that is quicker."""
    if (
        op.family == "elementwise"
        and isinstance(op.evaluate, np.ufunc)
        and max(x.shape[-1:] + y.shape[-1:]) <= _SHORT_ROW
    ):
        shape = np.broadcast(x, y).shape
        # NumPy runs its inner loop once for each row, unless it can merge the axes.
        if shape[-1] > 1 and any(z.size > 1 and (z.shape != shape or not z.flags.forc) for z in (x, y)):
            layout = np.nditer((x, y, None), ["zerosize_ok"], op_dtypes=(None, None, op.dtypes(x, y)[-1]))
            out = layout.operands[2]
            for at in range(shape[-1]):
                op.evaluate(_column(x, at), _column(y, at), out=out[..., at])
            return out
    return op.operator(x, y)


def pull(op: Op, g: np.ndarray, needed: Flags, operands: Sequence[Any], out: Any, params: Params) -> list[Any]:
    """As `op.pull`."""
    # The cotangent of a sum is a broadcast. It stays one for as long as it only meets scalars.
    weights = compact(g) if 0 in g.strides else g
    cotangents: list[Any] = [None] * len(operands)
    for at, product in enumerate(op.products):
        if not (needed[at] and product):
            continue
        if op.partials[at] in (1, -1) and operands[at].shape != g.shape:  # type: ignore[attr-defined]
            cotangents[at] = product(sum_to(g, operands[at].shape), *operands, out)  # The sign can wait for the sum.
            continue
        cotangent = product(weights, *operands, out, **params)
        if cotangent is not None and cotangent.shape != g.shape:
            cotangent = np.broadcast_to(cotangent, g.shape)
        cotangents[at] = cotangent
    return cotangents
