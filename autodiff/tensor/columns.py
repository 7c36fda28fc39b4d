"""Elementwise ops that broadcast long plain arrays.

NumPy runs its inner loop once for each row unless it can merge the last axes. So very short rows, such as the
coordinates of particles, go column by column.
"""

from __future__ import annotations

from typing import Any

import numpy as np

SHORT_ROW = 4
BUFFER = 1024
"""Entries in the buffers through which NumPy broadcasts. At its own 8,192 they outgrow the nearest cache."""


def _column(x: np.ndarray, at: int) -> np.ndarray:
    return x[..., min(at, x.shape[-1] - 1)] if x.shape else x


def _merges(x: np.ndarray, shape: tuple[int, ...]) -> bool:
    whole = x.shape == shape and x.flags.forc
    return whole or x.size == 1 or (x.shape[-2:] == shape[-2:] and x.flags.c_contiguous and shape[-2] > SHORT_ROW**2)


def evaluate(op: Any, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """`op(x, y)`, for long arrays of which one has several axes."""
    if max(x.shape[-1:] + y.shape[-1:]) <= SHORT_ROW and op.family == "elementwise" and type(op.evaluate) is np.ufunc:
        shape = np.broadcast(x, y).shape
        if shape[-1] > 1 and not (_merges(x, shape) and _merges(y, shape)):
            layout = np.nditer((x, y, None), ["zerosize_ok"], op_dtypes=(None, None, op.dtypes(x, y)[-1]))
            out = layout.operands[2]
            for at in range(shape[-1]):
                op.evaluate(_column(x, at), _column(y, at), out=out[..., at])
            return out
    if x.shape != y.shape and x.size + y.size > 8 * BUFFER:
        with np.errstate():  # It restores the size.
            np.setbufsize(BUFFER)
            return op.operator(x, y)
    return op.operator(x, y)
