"""The array API's spellings of NumPy's products, and `multi_dot`."""

from __future__ import annotations

from typing import Any

import numpy as np

from gradients.arrays import as_array
from gradients.base.products import dot, matmul
from gradients.declare import alias, composite
from gradients.numpy_ops.core import products, views
from gradients.numpy_ops.core.products import pair
from gradients.traced import Array

alias(np.matrix_transpose, np.linalg.matrix_transpose)
alias(np.vecdot, np.linalg.vecdot)


@composite(np.linalg.matmul, sample=pair((2, 3), (3, 2)))
def matrix_product(x1: Array, x2: Array) -> Array:
    return matmul(x1, x2)


@composite(np.linalg.tensordot, sample=pair((2, 3), (3, 2), axes=1))
def tensordot(x1: Array, x2: Array, *, axes: Any = 2) -> Array:
    return products.tensordot(x1, x2, axes)


@composite(np.linalg.outer, sample=pair((2,), (3,)))
def outer(x1: Array, x2: Array) -> Array:
    if x1.ndim != 1 or x2.ndim != 1:
        raise ValueError("Input arrays must be one-dimensional")
    return products.outer(x1, x2)


@composite(np.linalg.cross, sample=pair((2, 3), (3,)))
def cross(x1: Array, x2: Array, *, axis: int = -1) -> Array:
    if x1.shape[axis] != 3 or x2.shape[axis] != 3:
        raise ValueError("Both input arrays must be (arrays of) 3-dimensional vectors")
    return products.cross(x1, x2, axis=axis)


def _sample_offset(f: Any, draw: Any) -> Any:
    return f(draw.array((2, 3, 4)), offset=draw.pick(0, 1, -1))


@composite(np.linalg.diagonal, handles=True, sample=_sample_offset)
def diagonal(x: Array, *, offset: int = 0) -> Array:
    return views.diagonal(x, offset, -2, -1)


@composite(np.linalg.trace, sample=_sample_offset)
def trace(x: Array, *, offset: int = 0, dtype: Any = None) -> Array:
    return views.trace(x, offset, -2, -1, dtype)


@composite(np.linalg.multi_dot, sample=lambda f, draw: f([*map(draw.array, [(2,), (2, 4), (4, 1), (1, 3)])]))
def multi_dot(arrays: Any) -> Array:
    chain = [as_array(x) for x in arrays]
    if len(chain) < 2:
        raise ValueError("Expecting at least two arrays.")
    while len(chain) > 1:
        # Greedy: first the product that shrinks the data the most.
        growth = [a.size * b.size / max(len(b), 1) ** 2 - a.size - b.size for a, b in zip(chain, chain[1:])]
        at = growth.index(min(growth))
        chain[at : at + 2] = [dot(chain[at], chain[at + 1])]
    return chain[0]
