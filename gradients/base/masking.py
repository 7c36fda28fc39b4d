"""`np.where` on plain arrays. NumPy branches on each entry, which on an irregular mask costs eight times a product."""

from __future__ import annotations

from typing import Any

import numpy as np

from gradients.traced import shape_of

_MANY = 2**14
_RARE = 64
"""A branch that fewer than one entry in this many take is copied in afterwards."""


def fast_where(condition: Any, x: Any, y: Any) -> Any:
    if type(condition) is not np.ndarray or condition.size < _MANY or condition.dtype != bool:
        return np.where(condition, x, y)[()]
    dtype, shape = np.result_type(x, y), condition.shape
    fits = condition.flags.c_contiguous and np.broadcast_shapes(shape, shape_of(x), shape_of(y)) == shape
    if not fits or dtype.char not in "fdil":
        return np.where(condition, x, y)
    x, y, out = np.asarray(x, dtype), np.asarray(y, dtype), np.empty(shape, dtype)
    count = np.count_nonzero(condition)
    if min(count, out.size - count) * _RARE < out.size:
        usual, rare, places = (y, x, condition) if 2 * count < out.size else (x, y, ~condition)
        out[...] = usual
        np.copyto(out, rare, where=places)
        return out
    # Selecting bits, unlike multiplying numbers, keeps a NaN or an infinity out of the other branch.
    bits, first, second = (z.view(f"i{dtype.itemsize}") for z in (out, x, y))
    if not second.shape and not second:
        np.multiply(first, condition, bits)
    else:
        np.bitwise_xor(first, second, bits)
        bits *= condition
        bits ^= second
    return out
