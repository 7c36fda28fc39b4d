"""Sums of plain arrays. NumPy's own reduction restarts its loop for every short row, which costs ten times the adds."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

_reduce: Any = np.add.reduce
_MANY = 4096
_SHORT = 64


def fast_sum(x: Any, axis: tuple[int, ...], keepdims: bool) -> Any:
    if type(x) is not np.ndarray or x.size < _MANY or x.shape[-1] > _SHORT or x.dtype.char not in "fd" or not axis:
        return _reduce(x, axis, None, None, keepdims)
    if len(axis) == x.ndim or axis[-1] - axis[0] != len(axis) - 1 or not x.flags.c_contiguous:
        return _reduce(x, axis, None, None, keepdims)
    before, after = x.shape[: axis[0]], x.shape[axis[-1] + 1 :]
    rows, columns = math.prod(before), math.prod(after)
    terms = x.size // (rows * columns)
    if columns == 1 and terms > _SHORT:  # NumPy sums these pairwise, which is the more accurate.
        return _reduce(x, axis, None, None, keepdims)
    ones = np.ones(terms, x.dtype)
    out = x.reshape(rows, terms) @ ones if columns == 1 else ones @ x.reshape(rows, terms, columns)
    return out.reshape(before + (1,) * len(axis) * keepdims + after)
