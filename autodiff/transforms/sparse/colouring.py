"""Choosing few directions from which every nonzero of a pattern can be read.

Columns that share no row may share a colour, and so a forward direction; rows that share no column may share a reverse
one. A dense row gives every column its own colour, so long rows and long columns may each go the way that suits them.
"""

from __future__ import annotations

import itertools
from typing import NamedTuple

import numpy as np
from scipy import sparse

_SHORT_ROW = 32
_SLACK = 1.1


class Colouring(NamedTuple):
    """The `total` colours of the columns, if `forward`, or of the rows, and the nonzeros that they give.

    Nonzero number `nonzeros[i]` of the pattern is entry `picks[i]` of the sums, laid out one colour after another.
    """

    forward: bool
    colours: np.ndarray
    total: int
    nonzeros: np.ndarray
    picks: np.ndarray


def _periodic(pattern: sparse.csr_array, least: int) -> np.ndarray | None:
    """Colours that repeat, if they are about as few as can be. Bands and stencils have them."""
    if least > _SHORT_ROW:
        return None
    columns, rows = pattern.indices, _rows_of(pattern)
    gaps = np.zeros(pattern.shape[1], bool)
    for apart in range(1, least):
        gaps[(columns[apart:] - columns[:-apart])[rows[apart:] == rows[:-apart]]] = True
    for period in range(max(least, 1), int(_SLACK * least) + 2):
        if not gaps[::period].any():
            return np.arange(pattern.shape[1]) % period
    return None


def _greedy(pattern: sparse.csr_array) -> np.ndarray:
    """Each column takes the first colour that its rows lack. A row's colours are the bits of one integer."""
    by_column = pattern.tocsc()
    taken, colours, rows = [0] * pattern.shape[0], [], by_column.indices.tolist()
    for start, stop in itertools.pairwise(by_column.indptr.tolist()):
        own, used = rows[start:stop], 0
        for row in own:
            used |= taken[row]
        bit = ~used & (used + 1)
        for row in own:
            taken[row] |= bit
        colours.append(bit.bit_length() - 1)
    return np.array(colours)


def colour_columns(pattern: sparse.csr_array) -> np.ndarray:
    """No two columns of a row get the same colour. An empty column gets -1."""
    used, least = np.bincount(pattern.indices, minlength=pattern.shape[1]) > 0, _longest(pattern)
    if least == np.count_nonzero(used):
        return np.where(used, np.cumsum(used) - 1, -1)
    colours = _periodic(pattern, least)
    return np.where(used, _greedy(pattern) if colours is None else colours, -1)


def _rows_of(pattern: sparse.csr_array) -> np.ndarray:
    """The row of each nonzero."""
    return np.repeat(np.arange(pattern.shape[0], dtype=pattern.indices.dtype), np.diff(pattern.indptr))


def _longest(pattern: sparse.csr_array) -> int:
    return int(np.diff(pattern.indptr).max(initial=0))


def _best_cut(lines: np.ndarray, crossing: np.ndarray) -> tuple[int, np.ndarray]:
    """The nonzeros of the long lines, given each one's line and crossing line, and how many colours that needs."""
    lengths = np.bincount(lines).take(lines)
    classes = np.frexp(lengths)[1]
    cuts = [np.zeros(len(lines), bool), *(classes > size for size in np.flatnonzero(np.bincount(classes))[:-1])]
    costs = [lengths[~long].max() + 2 * long.any() + np.bincount(crossing[long]).max(initial=0) for long in cuts]
    return min(costs), cuts[np.argmin(costs)]


def colourings(pattern: sparse.csr_array, can_push: bool) -> list[Colouring]:
    """One or two colourings, which between them give each nonzero once."""
    if not pattern.nnz:
        return []
    rows, columns = _rows_of(pattern), pattern.indices
    forward = np.zeros(pattern.nnz, bool)
    if can_push:
        (by_rows, long_rows), (by_columns, long_columns) = _best_cut(rows, columns), _best_cut(columns, rows)
        forward = ~long_rows if by_rows < by_columns else long_columns
    found = []
    for is_forward, lines, crossing, shape in (
        (True, columns, rows, pattern.shape),
        (False, rows, columns, pattern.shape[::-1]),
    ):
        nonzeros = np.flatnonzero(forward == is_forward)
        if len(nonzeros):
            part = sparse.csr_array((np.ones(len(nonzeros), bool), (crossing[nonzeros], lines[nonzeros])), shape)
            colours = colour_columns(part)
            total, picks = int(colours.max()) + 1, colours.take(lines[nonzeros]) * shape[0] + crossing[nonzeros]
            picks = picks.astype(sparse.get_index_dtype(maxval=total * shape[0]))
            found.append(Colouring(is_forward, colours, total, nonzeros, picks))
    return found
