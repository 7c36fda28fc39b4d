"""From the sweeps of a colouring to `scipy.sparse` matrices, whose `data` is a tensor while a trace follows it."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from scipy import sparse

from autodiff.tape import boundary
from autodiff.tape.jacobians import FORWARD_FAILURES, Sweeps, edges_of, in_kind
from autodiff.tape.recording import Recording
from autodiff.transforms.sparse.colouring import colourings, rows_of
from autodiff.transforms.sparse.dependence import pattern_of
from gradients.base.indexing import getitem


def _joined(parts: Sequence[Any], axis: int = 0) -> Any:
    return parts[0] if len(parts) == 1 else np.concatenate(parts, axis)


def _nonzeros(sweeps: Sweeps, pattern: sparse.csr_array, can_push: bool) -> Any:
    """The values of the pattern's nonzeros, in its order."""
    values, places, rows = [], [], rows_of(pattern)
    for forward, colours, total, nonzeros in colourings(pattern, can_push):
        lines, crossing = (pattern.indices, rows) if forward else (rows, pattern.indices)
        own, start = colours.take(lines.take(nonzeros)), 0
        for results in (sweeps.forward if forward else sweeps.reverse)(colours, total):
            sums = _joined([x.reshape(len(x), x.size // len(x)) for x in results], 1)
            here = (start <= own) & (own < start + len(sums))
            places.append(nonzeros[here])
            picks = (own[here] - start) * sums.shape[1] + crossing.take(places[-1])
            values.append(getitem(sums.reshape(-1), picks.astype(sparse.get_index_dtype(maxval=sums.size))))
            start += len(sums)
    if len(values) < 2:
        return values[0] if values else np.zeros(0, np.result_type(np.float16, *[x.dtype for x in sweeps.sources]))
    return getitem(_joined(values), np.argsort(_joined(places), kind="stable"))


def _matrix(values: Any, pattern: sparse.csr_array) -> sparse.csr_array:
    narrow = sparse.get_index_dtype(maxval=max(pattern.nnz, *pattern.shape))
    matrix = sparse.csr_array(
        (pattern.data, pattern.indices.astype(narrow), pattern.indptr.astype(narrow)), pattern.shape
    )
    matrix.has_canonical_format = True
    [matrix.data] = boundary.export([values])
    return matrix


def sparse_blocks(recording: Recording, targets: Sequence[Any], sources: Sequence[Any]) -> list[list[Any]]:
    """`blocks[t][s]`, a matrix of `targets[t].size` by `sources[s].size`."""
    sweeps, pattern = Sweeps(recording, targets, sources), pattern_of(recording, targets, sources)
    values = None
    if sweeps.can_push():
        with suppress(*FORWARD_FAILURES):
            values = _nonzeros(sweeps, pattern, True)
    if values is None:
        values = _nonzeros(sweeps, pattern, False)
    if len(targets) == len(sources) == 1:
        return [[_matrix(values, pattern)]]
    places = sparse.csr_array((np.arange(pattern.nnz), pattern.indices, pattern.indptr), pattern.shape)
    rows, columns = ([slice(*span) for span in itertools.pairwise(edges_of(side))] for side in (targets, sources))

    def block(within: sparse.csr_array, y: Any, x: Any) -> sparse.csr_array:
        return _matrix(in_kind(getitem(values, within.data), y, x), within)

    return [[block(places[i, j], y, x) for j, x in zip(columns, sources)] for i, y in zip(rows, targets)]
