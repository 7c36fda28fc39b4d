"""The rules of elementwise ops on large plain arrays, where passes over memory are all that counts."""

from __future__ import annotations

import functools
import threading
from collections.abc import Sequence
from sys import getrefcount
from typing import Any

import numpy as np

from autodiff.tape.borrowed import compact
from autodiff.tensor.ownership import SOLE
from gradients import Op
from gradients.base.reductions import sum_to
from gradients.op import Flags, Params
from gradients.traced import Shape

LARGE = 2**15
"""Entries above which a pass over memory costs more than the Python that might save it."""
_MOST_SPARE_BYTES = 2**28


@functools.cache
def reuse_buffers() -> None:
    """Page faults on a fresh buffer cost more than the arithmetic, and glibc maps every large block afresh until it
    has seen one of that size freed. So show it one, untouched."""
    np.empty(2**25 - 2**16, np.uint8)


class _Spares(threading.local):
    def __init__(self) -> None:
        self.arrays: list[np.ndarray] = []  # The one that was handed out last comes last.


_spares = _Spares()


def spare_array(shape: Shape, dtype: np.dtype) -> np.ndarray:
    """An array to overwrite: if there is one, that of an earlier call which nothing refers to any more.

    A recording holds many arrays at once, and the C library gives so much back to the system when it ends. The next
    would then spend a third of its time on page faults.
    """
    arrays = _spares.arrays
    for at in reversed(range(len(arrays))):
        if getrefcount(arrays[at]) == SOLE and arrays[at].shape == shape and arrays[at].dtype == dtype:
            arrays.append(arrays.pop(at))
            return arrays[-1]
    arrays[:] = [
        arrays[at] for at in range(len(arrays)) if getrefcount(arrays[at]) != SOLE or arrays[at].shape == shape
    ]
    fresh = np.empty(shape, dtype)
    if fresh.nbytes + sum(x.nbytes for x in arrays) <= _MOST_SPARE_BYTES:
        arrays.append(fresh)
    return fresh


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
