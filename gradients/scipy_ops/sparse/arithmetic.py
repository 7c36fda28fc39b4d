"""Products and sums. They are gathers and scatters of the stored entries, so nothing is ever made dense."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from gradients.base.indexing import getitem
from gradients.private import private
from gradients.registry import lookup
from gradients.scipy_ops.following import beneath
from gradients.scipy_ops.sparse.entries import (
    Entries,
    compressed,
    diagonals,
    indices_of,
    note_zeros,
    product,
    summed_into,
)
from gradients.scipy_ops.sparse.storage import run_on_pattern, values_at
from gradients.traced import Array

tools = private("scipy.sparse._sparsetools")


def _swapped(matrix: Entries) -> Entries:
    return Entries(matrix.values, matrix.columns, matrix.rows)


def _blocks(height: int, width: int, pointers: Any, indices: Any, values: Array) -> Entries:
    blocks = compressed(pointers, indices, values.reshape(-1, height, width))
    within = np.indices((height, width))
    rows, columns = blocks.rows[:, None, None] * height + within[0], blocks.columns[:, None, None] * width + within[1]
    return Entries(blocks.values.reshape(-1), rows.reshape(-1), columns.reshape(-1))


def _listed(rows: Any, columns: Any, values: Array) -> Entries:
    return Entries(values, indices_of(rows), indices_of(columns))


def _declare_product(function: Any, read: Callable[..., Entries], count_at: int | None = None) -> None:
    """A function whose last two arguments are `x` and the `out` to which it adds the matrix times `x`.

    `read` gives the matrix from the other arguments, of which the one at `count_at` is the number of vectors.
    """

    @beneath(function)
    def multiply(*args: Any) -> None:
        *matrix, x, out = args
        if out.size and x.size:
            count = 1 if count_at is None else args[count_at]
            x = x if x.ndim == 1 == count else x.reshape(-1, count)
            result = product(read(*matrix), x, out.size // count)
            out += result if result.shape == out.shape else result.reshape(out.shape)


_declare_product(tools.csr_matvec, lambda *args: compressed(*args[2:]))
_declare_product(tools.csr_matvecs, lambda *args: compressed(*args[3:]), 2)
_declare_product(tools.csc_matvec, lambda *args: _swapped(compressed(*args[2:])))
_declare_product(tools.csc_matvecs, lambda *args: _swapped(compressed(*args[3:])), 2)
_declare_product(tools.coo_matvec, lambda *args: _listed(*args[1:]))
_declare_product(tools.coo_matmat_dense, lambda *args: _listed(*args[2:]), 1)
_declare_product(tools.dia_matvec, lambda *args: diagonals(args[:2], *args[4:6]))
_declare_product(tools.dia_matvecs, lambda *args: diagonals(args[:2], *args[4:6]), 6)
_declare_product(tools.bsr_matvec, lambda *args: _blocks(*args[2:]))
_declare_product(tools.bsr_matvecs, lambda *args: _blocks(*args[3:]), 2)


def _terms(left: Entries, right: Entries) -> Entries:
    """Every term of the product of two matrices."""
    order = np.argsort(right.rows, kind="stable")
    start, stop = (np.searchsorted(right.rows, left.columns, side, order) for side in ("left", "right"))
    counts = stop - start
    first = np.repeat(np.arange(len(counts)), counts)
    second = order[np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - stop, counts)]
    return Entries(getitem(left.values, first) * getitem(right.values, second), left.rows[first], right.columns[second])


def _declare_combination(function: Any, pattern_of: Any, combine: Callable[..., Array], blocked: bool = False) -> None:
    """A function of two compressed matrices that fills a third, whose pattern `pattern_of` finds when run on ones."""

    @beneath(function)
    def fill(*args: Any) -> None:
        start, width = len(args) - 9, args[1]
        block = args[2] * args[3] if blocked else 1
        stand_ins = {at: np.ones(args[at].size) for at in range(start + 2, len(args), 3)}
        run_on_pattern(pattern_of, args, stand_ins)
        left, right, pattern = (
            compressed(args[at], args[at + 1], args[at + 2].reshape(-1, block) if blocked else args[at + 2])
            for at in range(start, len(args), 3)
        )
        values = combine(left, right, lambda matrix: values_at(matrix, pattern, width))
        note_zeros(values)
        args[-1][: values.size] = np.ravel(values)


def _entrywise(ufunc: np.ufunc) -> Callable[..., Array]:
    return lambda left, right, laid_out: ufunc(laid_out(left), laid_out(right))


_declare_combination(tools.csr_matmat, tools.csr_matmat, lambda left, right, laid_out: laid_out(_terms(left, right)))
_declare_combination(tools.csr_elmul_csr, tools.csr_elmul_csr, _entrywise(np.multiply))
for _name, _ufunc in {"plus": np.add, "minus": np.subtract, "maximum": np.maximum, "minimum": np.minimum}.items():
    _declare_combination(getattr(tools, f"csr_{_name}_csr"), tools.csr_plus_csr, _entrywise(_ufunc))
    _declare_combination(getattr(tools, f"bsr_{_name}_bsr"), tools.bsr_plus_bsr, _entrywise(_ufunc), blocked=True)


def _declare_mirrored(by_columns: Any, by_rows: Any, swaps_factors: bool = False) -> None:
    """SciPy 1.15 has functions for compressed columns, which are those for rows on the transposes."""

    @beneath(by_columns)
    def call(height: int, width: int, *args: Any) -> None:
        lookup(by_rows).call(width, height, *((*args[3:6], *args[:3], *args[6:]) if swaps_factors else args))


_declare_mirrored(tools.csc_matmat, tools.csr_matmat, swaps_factors=True)
for _name in ("elmul", "plus", "minus", "maximum", "minimum"):
    _declare_mirrored(getattr(tools, f"csc_{_name}_csc"), getattr(tools, f"csr_{_name}_csr"))


@beneath(tools.dia_matmat)
def multiply_diagonals(*args: Any) -> tuple[np.ndarray, Array]:
    (height, inner), width = args[:2], args[6]
    terms = _terms(diagonals((height, inner), *args[4:6]), diagonals((inner, width), *args[9:11]))
    offsets, which = np.unique(terms.columns - terms.rows, return_inverse=True)
    return offsets, summed_into(len(offsets) * width, which * width + terms.columns, terms.values)
