"""A sparse matrix as a list of entries: a differentiated vector of values, and a constant row and column for each."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from gradients.arrays import as_array
from gradients.base.arithmetic import cast
from gradients.base.indexing import added_at, getitem
from gradients.numpy_ops.core.checks import holds
from gradients.scipy_ops.following import follow
from gradients.traced import Array, Spec, may_vary, observe, zeros


class Entries(NamedTuple):
    """Entries at the same place add up."""

    values: Array
    rows: np.ndarray
    columns: np.ndarray


def indices_of(x: Any) -> np.ndarray:
    """A private copy of an array of indices, since SciPy sorts its own in place."""
    return np.array(observe(x), np.intp)


def compressed(pointers: Any, indices: Any, values: Array) -> Entries:
    """The entries of compressed rows."""
    pointers = indices_of(pointers)
    count = int(pointers[-1])
    rows = np.repeat(np.arange(len(pointers) - 1), np.diff(pointers))
    return Entries(values if len(values) == count else values[:count], rows, indices_of(indices)[:count])


def diagonals(shape: tuple[int, int], offsets: Any, values: Array) -> Entries:
    """The entries of stored diagonals."""
    columns = np.arange(values.shape[1])
    rows = columns - indices_of(offsets)[:, None]
    inside = np.nonzero((rows >= 0) & (rows < shape[0]) & (columns < shape[1]))
    return Entries(getitem(values, inside), rows[inside], inside[1])


def entries_of(matrix: Any) -> Entries:
    """The entries of a sparse or dense matrix."""
    if not sparse.issparse(matrix):
        rows, columns = np.indices(as_array(matrix).shape).reshape(2, -1)
        return Entries(np.ravel(matrix), rows, columns)
    if matrix.format in ("csr", "csc") and matrix.ndim == 2:  # Following `tocoo` costs more than a small solve.
        values, major, minor = compressed(*[follow(getattr, matrix, name) for name in ("indptr", "indices", "data")])
        return Entries(values, major, minor) if matrix.format == "csr" else Entries(values, minor, major)
    listed = follow(matrix.tocoo)
    return Entries(listed.data, *map(indices_of, listed.coords))


def summed_into(size: int, places: np.ndarray, values: Array) -> Array:
    return added_at(zeros(Spec((size, *values.shape[1:]), values.dtype)), places, values)


def product(matrix: Entries, x: Array, height: int) -> Array:
    """The matrix times a dense vector or matrix."""
    values = matrix.values if x.ndim == 1 else matrix.values[:, None]
    return summed_into(height, matrix.rows, values * getitem(x, matrix.columns))


def inexact(matrix: Entries, *others: Array) -> Entries:
    dtype = np.result_type(matrix.values.dtype, *[x.dtype for x in others], np.float32)
    return matrix._replace(values=cast(matrix.values, dtype))


def note_zeros(values: Array) -> None:
    """Have the gradient confirmed if one of `values` is zero, where SciPy would drop it from the pattern.

    Keeping it gives the right derivative, but code that counts or reads the stored entries would see one more.
    """
    if may_vary(values) and not holds(np.all(values != 0), usually=True):
        values.note_tie()
