"""The rules of elementwise ops on large plain arrays, where passes over memory are all that counts."""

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


@functools.cache
def reuse_buffers() -> None:
    """Page faults on a fresh buffer cost more than the arithmetic, and glibc maps every large block afresh until it
    has seen one of that size freed. So show it one, untouched."""
    np.empty(2**25 - 2**16, np.uint8)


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
