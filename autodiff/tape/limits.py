"""Where zero times infinity has a limit that is known. Only the last sweep before a refusal asks.

An infinity that comes from a constant or from overflow stays infinite nearby, so a finite result does not feel it. A
pole does move, and stays live, so its own rule still makes the NaN that refuses `exp(log(x))` at 0.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from autodiff.tape.data import Cotangent, Data
from autodiff.tape.records import Record, Records
from gradients.base.arithmetic import multiply
from gradients.base.selection import convention
from gradients.traced import is_complex


def past_overflow(record: Record, g: Data, cotangents: Sequence[Cotangent]) -> Sequence[Cotangent]:
    op, _, operands, *_ = record
    if not op.overflows:
        return cotangents
    return [
        c if c is None else np.where((g == 0) & np.isnan(c) & op.overflows(at, *operands), 0, c)
        for at, c in enumerate(cotangents)
    ]


def past_root(
    records: Records | Sequence[Record], record: Record, cotangents: Sequence[Cotangent], lives: Sequence[Cotangent]
) -> tuple[Sequence[Cotangent], Sequence[object]]:
    """In `u * sqrt(v)` at `u = v = 0` only the slope of `u` counts, if it is finite. If not, it makes its own NaN."""
    op, parents, operands, *_ = record
    ranks = [records[parent][0].root for parent in parents] if op is multiply and all(parents) else [0]
    if not any(ranks):
        return cotangents, lives
    root = ranks.index(max(ranks))
    cotangents, lives, both = list(cotangents), list(lives), (operands[0] == 0) & (operands[1] == 0)
    lives[root] = ~both if lives[root] is None else lives[root] & ~both
    cotangents[1 - root] = convention(cotangents[1 - root], operands[1 - root], lambda: both)
    return cotangents, lives


def is_sum_of_squares(record: Record) -> bool:
    """Whether `record` is `x @ x` or the like, which is as even as `sum(x**2)`."""
    op, parents, operands, _, params, _ = record
    if op.family != "contraction" or parents[0] != parents[1] or is_complex(operands[0]):
        return False
    return params["labels"][0] == params["labels"][1] if params else len(operands[0].shape) == 1
