"""From the sweeps of a colouring to `scipy.sparse` matrices, whose `data` is a tensor while a trace follows it."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from scipy import sparse

from autodiff.tape import boundary
from autodiff.tape.jacobians import FORWARD_FAILURES, Sweeps, in_kind
from autodiff.tape.partials.assembly import Nonzeros, sparse_by_partials
from autodiff.tape.partials.forms import edges_of
from autodiff.tape.recording import Recording
from autodiff.tape.reverse import any_nan, first_care
from autodiff.transforms.sparse.colouring import Colouring, colourings
from autodiff.transforms.sparse.dependence import follow
from gradients.base.indexing import getitem


def _joined(parts: Sequence[Any], axis: int = 0) -> Any:
    return parts[0] if len(parts) == 1 else np.concatenate(parts, axis)


class _Layout:
    """A pattern, and the colourings that have been made for it."""

    def __init__(self) -> None:
        self.pattern: Any = None
        self.colourings: dict[bool, list[Colouring]] = {}


@functools.lru_cache(maxsize=4)
def _layout(digest: Any) -> _Layout:
    """A solver asks for the same Jacobian many times, and following the ops is cheap beside the rest."""
    return _Layout()


def _picked(sweeps: Sweeps, found: list[Colouring]) -> Any:
    """The values of the pattern's nonzeros, in its order."""
    values, places = [], []
    for forward, colours, total, nonzeros, picks in found:
        start = 0
        for results in (sweeps.forward if forward else sweeps.reverse)(colours, total):
            sums = _joined([x.reshape(len(x), x.size // len(x)) for x in results], 1).reshape(-1)
            here = slice(None) if len(results[0]) == total else (start <= picks) & (picks < start + sums.size)
            places.append(nonzeros[here])
            values.append(getitem(sums, picks[here] - start))
            start += sums.size
    if len(values) < 2:
        return values[0] if values else np.zeros(0, np.result_type(np.float16, *[x.dtype for x in sweeps.sources]))
    return getitem(_joined(values), np.argsort(_joined(places), kind="stable"))


def _nonzeros(sweeps: Sweeps, layout: _Layout) -> Any:
    def attempt(can_push: bool) -> Any:
        if can_push not in layout.colourings:
            layout.colourings[can_push] = colourings(layout.pattern, can_push)
        return _picked(sweeps, layout.colourings[can_push])

    if sweeps.can_push():
        with suppress(*FORWARD_FAILURES):
            return attempt(True)
    return attempt(False)


def _matrix(values: Any, columns: np.ndarray, pointers: np.ndarray, shape: tuple[int, int]) -> sparse.csr_array:
    narrow = sparse.get_index_dtype(maxval=max(len(columns), *shape))
    matrix = sparse.csr_array(shape)
    matrix.indices, matrix.indptr = columns.astype(narrow, copy=False), pointers.astype(narrow, copy=False)
    matrix.has_canonical_format = True
    [matrix.data] = boundary.export([values])
    return matrix


def _by_colours(recording: Recording, targets: Sequence[Any], sources: Sequence[Any]) -> Nonzeros:
    links, marks = follow(recording, targets, sources)
    layout = _layout(links.digest(marks))
    if layout.pattern is None:
        layout.pattern = links.pattern(marks)
    # Looking for NaNs among the nonzeros alone spares compiled code a pass over all the sums.
    values = _nonzeros(Sweeps(recording, targets, sources, first_care(recording)), layout)
    if any_nan([values]):
        values = _nonzeros(Sweeps(recording, targets, sources), layout)
    return Nonzeros(values, layout.pattern.indices.copy(), layout.pattern.indptr.copy())


def sparse_blocks(recording: Recording, targets: Sequence[Any], sources: Sequence[Any]) -> list[list[Any]]:
    """`blocks[t][s]`, a matrix of `targets[t].size` by `sources[s].size`."""
    found = sparse_by_partials(recording, targets, sources) or _by_colours(recording, targets, sources)
    shape = edges_of(targets)[-1], edges_of(sources)[-1]
    if len(targets) == len(sources) == 1:
        return [[_matrix(*found, shape)]]
    places = sparse.csr_array((np.arange(len(found.columns)), found.columns, found.pointers), shape)
    rows, columns = ([slice(*span) for span in itertools.pairwise(edges_of(side))] for side in (targets, sources))

    def block(within: sparse.csr_array, y: Any, x: Any) -> sparse.csr_array:
        return _matrix(in_kind(getitem(found.values, within.data), y, x), within.indices, within.indptr, within.shape)

    return [[block(places[i, j], y, x) for j, x in zip(columns, sources)] for i, y in zip(rows, targets)]
