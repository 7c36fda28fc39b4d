"""Conversions between formats, indexing and assignment: the compiled calls that only move values about."""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradients.arrays import as_array
from gradients.base.indexing import getitem
from gradients.errors import UnsupportedError
from gradients.private import private
from gradients.scipy_ops.following import beneath, follow
from gradients.scipy_ops.sparse.entries import Entries, compressed, indices_of, note_zeros, summed_into
from gradients.traced import Array, Traced, is_active, observe

lists = private("scipy.sparse._csparsetools")
tools = private("scipy.sparse._sparsetools")
_coo_base = private("scipy.sparse._coo", "_coo_base")
_dok_base = private("scipy.sparse._dok", "_dok_base")

_KEPT_DENSE = 1 << 18
"""Up to this size a dense matrix keeps its zeros as entries when it is made sparse, so that they get a gradient."""


def run_on_pattern(function: Any, args: Sequence[Any], stand_ins: dict[int, np.ndarray]) -> Any:
    """Call compiled code with `stand_ins` at the places of its values, and pass on its writes to the indices."""
    arrays = {at: np.array(observe(x)) for at, x in enumerate(args) if np.ndim(x) and at not in stand_ins}
    result = function(
        *[(arrays | stand_ins).get(at, observe(x) if at not in stand_ins else x) for at, x in enumerate(args)]
    )
    for at, array in arrays.items():
        if not np.array_equal(array, observe(args[at])):
            follow(np.copyto, args[at], array)
    return result


def _numbered(values: Array) -> np.ndarray:
    return np.arange(1.0, values.size + 1).reshape(values.shape)


def _picked(values: Array, numbers: np.ndarray) -> Array:
    """The values with these numbers, where number 0 is a zero."""
    return getitem(np.concatenate([np.zeros(1, values.dtype), np.ravel(values)]), numbers.astype(np.intp))


def _declare_move(function: Any, source: int, target: int, drops_zeros: bool = False) -> None:
    """A function that copies values from one argument to another. It is run on their numbers to learn where."""

    @beneath(function)
    def move(*args: Any) -> Any:
        values = as_array(args[source])
        stand_ins = {target: np.zeros(args[target].shape), source: _numbered(values)}
        result = run_on_pattern(function, args, stand_ins)
        args[target][...] = _picked(values, stand_ins[target])
        if drops_zeros:
            note_zeros(args[target][:result])
        return result


_declare_move(tools.coo_tocsr, 5, 8)
_declare_move(tools.csr_tocsc, 4, 7)
_declare_move(tools.csc_tocsr, 4, 7)
_declare_move(tools.csr_sort_indices, 3, 3)
_declare_move(tools.csr_row_index, 4, 6)
_declare_move(tools.csr_row_slice, 5, 7)
_declare_move(tools.csr_column_index2, 4, 6)
_declare_move(tools.csr_hstack, 5, 8)
_declare_move(tools.dia_tocsr, 5, 7, drops_zeros=True)
_declare_move(tools.bsr_tocsr, 6, 9)
_declare_move(tools.bsr_transpose, 6, 9)
_declare_move(tools.bsr_sort_indices, 6, 6)


@beneath(tools.get_csr_submatrix)
def submatrix(*args: Any) -> tuple[Array, ...]:
    pointers, indices, numbers = run_on_pattern(tools.get_csr_submatrix, args, {4: _numbered(args[4])})
    return pointers, indices, _picked(args[4], numbers)


@beneath(tools.csr_tobsr)
def to_blocks(*args: Any) -> None:
    counts, numbers = np.zeros(args[9].shape), np.zeros(args[9].shape)
    run_on_pattern(tools.csr_tobsr, args, {6: np.ones(args[6].shape), 9: counts})
    if counts.max(initial=0) > 1:
        raise UnsupportedError("A matrix with repeated entries has no rule for tobsr.", "call sum_duplicates() first.")
    run_on_pattern(tools.csr_tobsr, args, {6: _numbered(args[6]), 9: numbers})
    args[9][...] = _picked(args[6], numbers)


def places_in(pattern: Entries, rows: np.ndarray, columns: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Which of the given places lie in `pattern`, which has no repeats, and at which of its entries."""
    keys, wanted = pattern.rows * width + pattern.columns, rows * width + columns
    found = np.flatnonzero(np.isin(wanted, keys))
    order = np.argsort(keys)
    return found, order[np.searchsorted(keys, wanted[found], sorter=order)]


def values_at(matrix: Entries, pattern: Entries, width: int) -> Array:
    """The sum of the entries of `matrix` at each place of `pattern`."""
    found, places = places_in(pattern, matrix.rows, matrix.columns, width)
    values = matrix.values if len(found) == len(matrix.values) else getitem(matrix.values, found)
    return summed_into(len(pattern.rows), places, values)


@beneath(tools.csr_sum_duplicates)
def sum_duplicates(height: int, width: int, pointers: Any, indices: Any, values: Array) -> None:
    matrix, counts = compressed(pointers, indices, values), np.ones(values.shape)
    run_on_pattern(tools.csr_sum_duplicates, (height, width, pointers, indices, values), {4: counts})
    kept = counts[: int(indices_of(pointers)[-1])].astype(np.intp)  # Each is the sum of so many neighbours.
    sums = summed_into(len(kept), np.repeat(np.arange(len(kept)), kept), matrix.values)
    values[: len(sums)] = sums


@beneath(tools.csr_eliminate_zeros)
def eliminate_zeros(height: int, width: int, pointers: Any, indices: Any, values: Array) -> None:
    note_zeros(values)
    numbers = _numbered(values) * observe(values != 0)
    run_on_pattern(tools.csr_eliminate_zeros, (height, width, pointers, indices, values), {4: numbers})
    values[...] = _picked(values, numbers)


@beneath(tools.csr_sample_values)
def sample_values(
    height: int, width: int, pointers: Any, indices: Any, values: Array, count: int, rows: Any, columns: Any, out: Any
) -> None:
    keys, repeats = np.unique(indices_of(rows) % height * width + indices_of(columns) % width, return_inverse=True)
    out[...] = values_at(compressed(pointers, indices, values), Entries(None, *np.divmod(keys, width)), width)[repeats]


@beneath(tools.csr_diagonal)
def diagonal(offset: int, height: int, width: int, pointers: Any, indices: Any, values: Array, out: Any) -> None:
    rows = np.arange(len(out)) + max(-offset, 0)
    out[...] = values_at(compressed(pointers, indices, values), Entries(None, rows, rows + offset), width)


@beneath(tools.csc_diagonal)  # SciPy 1.15 has it, and `csc_tocsr`.
def diagonal_by_columns(offset: int, height: int, width: int, *rest: Any) -> None:
    diagonal(-offset, width, height, *rest)


def _add_flat(out: Any, places: np.ndarray, values: Array) -> None:
    out += summed_into(out.size, places, values).reshape(out.shape)


@beneath(tools.csr_todense)
def compressed_to_dense(height: int, width: int, pointers: Any, indices: Any, values: Array, out: Any) -> None:
    matrix = compressed(pointers, indices, values)
    _add_flat(out, matrix.rows * width + matrix.columns, matrix.values)


@beneath(tools.coo_todense)
def listed_to_dense(
    height: int, width: int, count: int, rows: Any, columns: Any, values: Array, out: Any, by_column: int
) -> None:
    rows, columns = indices_of(rows), indices_of(columns)
    _add_flat(out, columns * height + rows if by_column else rows * width + columns, values)


@beneath(tools.coo_todense_nd)
def listed_to_any_rank(strides: Any, count: int, rank: int, places: Any, values: Array, out: Any, _: int) -> None:
    _add_flat(out, indices_of(strides) @ indices_of(places).reshape(rank, count), values)


@beneath(_coo_base.__init__)
def from_dense(self: Any, arg1: Any, *args: Any, **kwargs: Any) -> None:
    if isinstance(arg1, tuple) or not is_active(arg1) or as_array(arg1).dtype.kind not in "fc":
        return follow(_coo_base.__init__, self, arg1, *args, **kwargs)
    dense, dtype = as_array(arg1), args[1] if len(args) > 1 else kwargs.get("dtype")
    if dtype is not None and np.dtype(dtype).kind not in "fc":  # Whole numbers take no gradient, so zeros may go.
        if np.dtype(dtype).kind == "b":
            return follow(_coo_base.__init__, self, observe(dense.astype(bool)), *args, **kwargs)
        return follow(_coo_base.__init__, self, dense, *args, **kwargs)
    note_zeros(dense)
    if dense.size > _KEPT_DENSE:
        return follow(_coo_base.__init__, self, dense, *args, **kwargs)
    follow(_coo_base.__init__, self, np.ones(dense.shape, dense.dtype), *args, **kwargs)
    self.data = np.ravel(dense).astype(self.data.dtype)
    return None


@beneath(lists.lil_insert)
def insert(height: int, width: int, rows: Any, values: Any, row: int, column: int, x: Any) -> None:
    if isinstance(x, Traced):
        note_zeros(x)
    row, column = int(row), int(column)
    lists.lil_insert(height, width, rows, values, row, column, 1.0)  # It checks the indices and makes room.
    values[row][bisect.bisect_left(rows[row], column % width)] = x


@beneath(_dok_base._set_intXint)
def insert_by_key(self: Any, row: int, column: int, x: Array) -> None:
    note_zeros(x)
    self._dict[row, column] = x


@beneath(_dok_base._set_arrayXarray)
def insert_many_by_key(self: Any, rows: Any, columns: Any, x: Array) -> None:
    for row, column, value in zip(np.ravel(rows).tolist(), np.ravel(columns).tolist(), np.ravel(x)):
        insert_by_key(self, row, column, value)


@beneath(lists.lil_fancy_set)
def insert_many(height: int, width: int, rows: Any, values: Any, row: Any, column: Any, x: Array) -> None:
    for at in np.ndindex(x.shape):
        insert(height, width, rows, values, row[at], column[at], x[at])


@beneath(lists.lil_flatten_to_array, always=True)
def flatten(rows: Any, out: Any) -> None:
    items = [item for row in rows for item in row]
    if items:
        out[...] = as_array(items)


for _name in ("ne", "lt", "gt", "le", "ge"):
    for _comparison in (getattr(tools, f"{form}_{_name}_{form}") for form in ("csr", "csc")):
        beneath(_comparison)(lambda *args, function=_comparison: run_on_pattern(function, args, {}))
