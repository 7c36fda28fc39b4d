"""Factors of a sparse matrix. Both they and the analysis of its pattern are kept, and found again by content.

So the backward pass uses the factors of the forward one, and each step of a fit or a time loop skips the ordering.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.linalg import get_lapack_funcs
from scipy.sparse import csgraph, linalg

_WIDEST_BAND = 130  # Up to so many diagonals, LAPACK's dense arithmetic beats SuperLU's bookkeeping.
_PIVOT_THRESHOLD = 0.1
_KEPT_BYTES = 64 << 20


class Factors(NamedTuple):
    """`solve(b, transposed)`. As with `spsolve`, the solution of a singular system is NaN."""

    solve: Callable[[np.ndarray, bool], np.ndarray]
    nbytes: int


_SINGULAR = Factors(lambda b, transposed: np.full_like(b, np.nan), 0)


def _summed(places: np.ndarray, values: np.ndarray, size: int) -> np.ndarray:
    if values.dtype.kind == "c":
        return (_summed(places, values.real, size) + 1j * _summed(places, values.imag, size)).astype(values.dtype)
    return np.bincount(places, values, size).astype(values.dtype, copy=False)


def _reordered(solve: Callable[[np.ndarray, bool], np.ndarray], ranks: np.ndarray, order: np.ndarray) -> Callable:
    return lambda b, transposed: solve(b[order], transposed)[ranks]


class _Compressed:
    """Compressed columns, with the unknowns and the equations both in the order of `ranks`."""

    def __init__(self, rows: np.ndarray, columns: np.ndarray, ranks: np.ndarray) -> None:
        self.size, self.ranks, self.order = len(ranks), ranks, np.argsort(ranks)
        keys, self.places = np.unique(ranks[columns] * self.size + ranks[rows], return_inverse=True)
        self.rows = (keys % self.size).astype(np.intc)
        self.pointers = np.searchsorted(keys, np.arange(self.size + 1) * self.size).astype(np.intc)

    def matrix(self, values: np.ndarray) -> sparse.csc_array:
        matrix = sparse.csc_array(
            (_summed(self.places, values, len(self.rows)), self.rows, self.pointers), (self.size,) * 2
        )
        matrix.has_canonical_format = True
        return matrix

    def factorise(self, values: np.ndarray, threshold: float) -> Factors:
        try:
            lu = linalg.splu(self.matrix(values), "NATURAL", threshold, options={"SymmetricMode": threshold < 1})
        except RuntimeError:
            return _SINGULAR
        solve = _reordered(lambda b, transposed: lu.solve(b, "T" if transposed else "N"), self.ranks, self.order)
        return Factors(solve, 2 * lu.nnz * values.itemsize)


class _Pattern:
    def __init__(self, rows: np.ndarray, columns: np.ndarray, size: int) -> None:
        self.rows, self.columns, self.size = rows, columns, size
        self.ones = sparse.csr_array((np.ones(len(rows)), (rows, columns)), (size, size))
        orders = [np.arange(size), csgraph.reverse_cuthill_mckee(self.ones).astype(np.intp)]
        offsets = [np.append((ranks := np.argsort(order))[rows] - ranks[columns], 0) for order in orders]
        best = np.argmin(list(map(np.ptp, offsets)))
        self.order, self.ranks = orders[best], np.argsort(orders[best])
        self.below, self.above = int(offsets[best].max()), int(-offsets[best].min())
        self.height = 2 * self.below + self.above + 1
        self.band_places = self.ranks[columns] * self.height + self.below + self.above + offsets[best][:-1]
        self.diagonal = np.flatnonzero(rows == columns)
        self._compressed: dict[str, _Compressed] = {}

    @functools.cached_property
    def is_nearly_symmetric(self) -> bool:
        return bool(self.ones.multiply(self.ones.T).nnz >= 0.8 * self.ones.nnz)

    def _ordered(self, ordering: str) -> _Compressed:
        if ordering not in self._compressed:
            # SuperLU gives its ordering only with factors, and incomplete ones of a dominant matrix are the cheapest.
            model = sparse.csc_array(self.ones + sparse.eye_array(self.size) * (10.0 * len(self.rows)))
            options = {"SymmetricMode": ordering != "COLAMD"}
            ranks = linalg.spilu(model, 1.0, 1, permc_spec=ordering, diag_pivot_thresh=0, options=options).perm_c
            self._compressed[ordering] = _Compressed(self.rows, self.columns, ranks.astype(np.intp))
        return self._compressed[ordering]

    def _banded(self, values: np.ndarray) -> Factors:
        factorise, substitute = get_lapack_funcs(("gbtrf", "gbtrs"), (values,))
        band = _summed(self.band_places, values, self.size * self.height).reshape(self.size, self.height).T
        lu, pivots, failure = factorise(band, self.below, self.above, overwrite_ab=True)

        def solve(b: np.ndarray, transposed: bool) -> np.ndarray:
            return substitute(lu, self.below, self.above, b, pivots, int(transposed), overwrite_b=True)[0]

        return _SINGULAR if failure else Factors(_reordered(solve, self.ranks, self.order), lu.nbytes)

    def factorise(self, values: np.ndarray) -> Factors:
        if self.below + self.above < _WIDEST_BAND:
            return self._banded(values)
        # An ordering for symmetric patterns fills in far less, provided that the pivots stay on the diagonal.
        sizes = np.abs(values)
        diagonal = np.bincount(self.columns[self.diagonal], sizes[self.diagonal], self.size)
        if self.is_nearly_symmetric and np.all(
            diagonal >= _PIVOT_THRESHOLD * np.bincount(self.columns, sizes, self.size)
        ):
            return self._ordered("MMD_AT_PLUS_A").factorise(values, _PIVOT_THRESHOLD)
        return self._ordered("COLAMD").factorise(values, 1.0)


@functools.lru_cache(maxsize=4)
def _pattern(rows: bytes, columns: bytes, size: int) -> _Pattern:
    return _Pattern(np.frombuffer(rows, np.intp), np.frombuffer(columns, np.intp), size)


_kept: dict[tuple[_Pattern, bytes, np.dtype], Factors] = {}
_lock = threading.Lock()


def factorise(values: np.ndarray, rows: np.ndarray, columns: np.ndarray, size: int) -> Factors:
    """Entries at the same place add up."""
    if len(values) >= size * size and 2 * np.count_nonzero(values) < len(values):  # A dense array of mostly zeros.
        values, rows, columns = (x[values != 0] for x in (values, rows, columns))
    if not (size and len(values) and np.isfinite(values).all()):
        return _SINGULAR
    pattern = _pattern(*[x.astype(np.intp, copy=False).tobytes() for x in (rows, columns)], size)
    key = pattern, values.tobytes(), values.dtype
    if (found := _kept.get(key)) is None:
        found = pattern.factorise(values)
        with _lock:
            _kept[key] = found
            while len(_kept) > 2 and (len(_kept) > 64 or sum(x.nbytes for x in _kept.values()) > _KEPT_BYTES):
                del _kept[next(iter(_kept))]
    return found
