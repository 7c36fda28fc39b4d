"""How `scipy.signal` and `scipy.ndimage` continue an array beyond its edges, as a map of indices."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from gradients.base.arithmetic import cast
from gradients.base.indexing import getitem
from gradients.traced import Array, Operand


def folded(index: Array, size: int, mode: str) -> Array:
    """The index within `size` that stands for `index`. The modes have `scipy.ndimage`'s names for filters."""
    if mode == "nearest" or size == 1:
        return np.minimum(np.maximum(index, 0), size - 1)
    if mode == "wrap":
        return index % size
    period = 2 * size - (2 if mode == "mirror" else 0)
    index = index % period
    return np.minimum(index, period - index - (mode != "mirror"))


def extended(x: Array, margins: Sequence[tuple[int, int]], mode: str, fill: Operand = 0) -> Array:
    """`x` with these margins before and after each axis."""
    for axis, (before, after) in enumerate(margins):
        size = x.shape[axis]
        parts = []
        for places in (np.arange(-before, 0), np.arange(size, size + after)):
            if mode == "constant" or not size:
                shape = (*x.shape[:axis], len(places), *x.shape[axis + 1 :])
                parts.append(np.broadcast_to(cast(fill, x.dtype), shape))
            elif places.size:
                parts.append(getitem(x, (*(slice(None),) * axis, folded(places, size, mode))))
            else:
                parts.append(np.empty((*x.shape[:axis], 0, *x.shape[axis + 1 :]), x.dtype))
        if before or after:
            x = np.concatenate([part for part in (parts[0], x, parts[1]) if part.shape[axis]], axis)
    return x
