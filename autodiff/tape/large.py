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

LARGE = 2**13
"""Entries above which a pass over memory costs more than the Python that might save it."""
_SHORT_ROW = 4


@functools.cache
def _reuse_large_buffers() -> None:
    """Page faults on a fresh buffer cost more than the arithmetic, and glibc maps every large block afresh until it
    has seen one of that size freed. So show it one, untouched."""
    np.empty(2**25 - 2**16, np.uint8)


def _restarts_each_row(shape: tuple[int, ...], operands: Sequence[Any]) -> bool:
    """Whether NumPy would run its inner loop once for each of many short rows."""
    if len(shape) < 2 or not 1 < shape[-1] <= _SHORT_ROW:
        return False
    return any(type(x) is np.ndarray and x.size > 1 and (x.shape != shape or not x.flags.forc) for x in operands)


def _column(x: Any, at: int) -> Any:
    return x[..., min(at, x.shape[-1] - 1)] if type(x) is np.ndarray and x.shape else x


def evaluate(op: Any, operands: tuple[Any, ...], params: Params) -> Any:
    _reuse_large_buffers()
    if len(operands) == 2 and op.family == "elementwise" and max(map(np.ndim, operands)) > 1:
        first, second = operands
        both = np.broadcast(first, second)
        if both.size > LARGE and isinstance(op.evaluate, np.ufunc) and _restarts_each_row(both.shape, operands):
            out = np.empty(both.shape, op.dtypes(first, second)[-1])
            for at in range(both.shape[-1]):
                op.evaluate(_column(first, at), _column(second, at), out=out[..., at])
            return out
    return op.operator(*operands, **params)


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
