"""How the Cholesky factor of a wide band changes, at the cost of the factorisation itself.

A band is stored by its lower diagonals: `band[i - j, j]` is `a[i, j]`. Cut into square blocks as wide as the band, the
factor has blocks `L` on its diagonal and `C` below, with `A[k, k] = L[k] L[k]' + C[k - 1] C[k - 1]'` and
`A[k + 1, k] = C[k] L[k]'`. Both directions follow from differentiating those two lines.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from gradients.base.indexing import getitem
from gradients.base.selection import where
from gradients.families import Matrix
from gradients.numpy_ops.linalg.solving import solve_triangular, solved_dtype
from gradients.op import Flags
from gradients.traced import Array, Spec

_BLOCK = 24  # At least, so that the loop over the blocks does not take longer than their products.


def _inside(width: int, size: int) -> np.ndarray:
    return np.arange(width)[:, None] + np.arange(size) < size


def _band_within(strips: np.ndarray, width: int) -> np.ndarray:
    """The band as a view of `strips`, each of which has a diagonal block above the block below it."""
    count, _, block = strips.shape
    step, row, column = strips.strides
    return np.lib.stride_tricks.as_strided(strips, (width, count, block), (row, step, row + column))


def _strips(band: np.ndarray, block: int, diagonal_beyond: float) -> np.ndarray:
    (width, size), count = band.shape, -(-band.shape[1] // block)
    padded = np.pad(np.where(_inside(width, size), band, 0), [(0, 0), (0, count * block - size)])
    padded[0, size:] = diagonal_beyond
    strips = np.zeros((count, 2 * block, block), band.dtype)
    _band_within(strips, width)[...] = padded.reshape(width, count, block)
    return strips


def _change(factor: np.ndarray, given: np.ndarray, transposed: bool) -> np.ndarray:
    (width, size), block = factor.shape, max(len(factor) - 1, _BLOCK)
    strips, x = _strips(factor, block, 1), _strips(given, block, 0)
    diagonal, below = strips[:, :block], strips[:, block:]
    inverse = solve_triangular(diagonal, np.eye(block, dtype=factor.dtype), lower=True, unit_diagonal=False)
    half = (np.tri(block) - np.eye(block) / 2).astype(factor.dtype)
    carried = np.zeros((block, block), x.dtype)
    for at in reversed(range(len(x))) if transposed else range(len(x)):
        top, bottom, own, under, undo = x[at, :block], x[at, block:], diagonal[at], below[at], inverse[at]
        if transposed:
            bottom[...] = (bottom - carried @ under) @ undo
            whole = undo.T @ (half * (own.T @ (top - bottom.T @ under))) @ undo
            carried = whole + whole.T
            top[...] = half * carried
        else:
            lower = half * top - carried
            top[...] = own @ (half * (undo @ (lower + lower.T) @ undo.T))
            bottom[...] = (bottom - under @ top.T) @ undo.T
            carried = bottom @ under.T
    # LAPACK hands back the entries of the storage that lie outside the matrix as they came.
    return np.where(_inside(width, size), _band_within(x, width).reshape(width, -1)[:, :size], given)


def _evaluate(factor: np.ndarray, given: np.ndarray, transposed: bool) -> np.ndarray:
    factor, given = (x.astype(solved_dtype(factor, given), copy=False) for x in np.broadcast_arrays(factor, given))
    out = np.empty(given.shape, given.dtype)
    for problem in np.ndindex(given.shape[:-2]):
        out[problem] = _change(factor[problem], given[problem], transposed)
    return out


def _symmetric_times(u: Array, y: Array) -> Array:
    """The band of `(U + U') Y`, for the lower triangular matrices with these bands."""
    width, size = u.shape[-2:]
    inside, offsets, total = _inside(width, size), np.arange(width)[:, None], 0
    for other in range(width):
        columns = np.minimum(np.arange(size) + np.minimum(offsets, other), size - 1)
        terms = getitem(u, (..., np.abs(offsets - other), columns)) * y[..., other, None, :]
        total = total + where(inside & inside[other], terms * (1 + (offsets == other)).astype(u.dtype), 0)
    return total


def _pull(g: Array, needed: Flags, operands: Sequence[Any], out: Array, transposed: bool) -> list[Array]:
    to_given = factor_change(operands[0], g, transposed=not transposed)
    if not needed[0]:
        return [None, to_given]
    return [-(_symmetric_times(out, to_given) if transposed else _symmetric_times(to_given, out)), to_given]


factor_change: Matrix = Matrix(
    "cholesky_banded_change",
    _evaluate,
    pullback=_pull,
    infer=lambda factor, x, transposed: Spec(np.broadcast_shapes(factor.shape, x.shape), solved_dtype(factor, x)),
    cores=(2, 2),
)
"""The change of `factor` for a given change of its matrix; or `transposed`, the cotangent of the matrix."""
