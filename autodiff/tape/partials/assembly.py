"""From the partials of the targets to one matrix, dense or by compressed rows."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from autodiff.tape.data import Data
from autodiff.tape.partials.forms import (
    MARK,
    MarkLists,
    NotSparse,
    Partial,
    SparseJacobian,
    Triplets,
    edges_of,
    identities,
    scattered,
    spread,
)
from autodiff.tape.partials.rules import NOTHING, SparseRules
from autodiff.tape.propagation import last_readers, propagate
from autodiff.tape.recording import Recording
from autodiff.tape.records import Record
from autodiff.tape.reverse import any_nan, first_care
from gradients.base.arithmetic import cast
from gradients.base.indexing import added_at, getitem
from gradients.traced import Array, Shape, is_complex, shape_of

_MOST_STEPS = 1000  # A loop over entries would copy whole partials for each write.
_MOST_SCALAR_STEPS = 200
_WIDEST_BLOCK = 256


class Nonzeros(NamedTuple):
    """A matrix by compressed rows."""

    values: Array
    columns: np.ndarray
    pointers: np.ndarray


class RowRun(NamedTuple):
    """A run of the matrix's rows: those of a value of `shape`, in row-major order."""

    shape: Shape
    jacobian: SparseJacobian


class JoinedRuns(NamedTuple):
    """Runs laid end to end. Ravelling and joining them at the end of a function need not move their partials."""

    runs: list[RowRun]
    joined: Callable[[], SparseJacobian]


def _runs_of(
    recording: Recording, targets: Sequence[Data], sources: Sequence[Data], pin: bool
) -> tuple[list[RowRun], MarkLists]:
    rules, readers = SparseRules(lambda index: pin), last_readers(recording, targets)
    steps = [record for record in map(recording.records.__getitem__, readers) if record[1]]
    is_nested = first_care(recording) or recording.indices(sources) != recording.source_indices
    if is_nested or len(steps) > _MOST_STEPS or any(map(is_complex, [*targets, *sources])):
        raise NotSparse
    if not all(map(rules.serves, steps)) or max(edges_of(sources)[-1], edges_of(targets)[-1]) >= 2**31 - 1:
        raise NotSparse
    if sum(not all(shape_of(x) for x in record[2][:2]) and "key" in record[4] for record in steps) > _MOST_SCALAR_STEPS:
        raise NotSparse

    def step(
        index: int, record: Record, given: Sequence[SparseJacobian | JoinedRuns | None]
    ) -> SparseJacobian | JoinedRuns:
        op, _, operands, _, params, _ = record

        def joined() -> SparseJacobian:
            if not found:
                found.append(rules.through(record, [x.joined() if isinstance(x, JoinedRuns) else x for x in given]))
            return found[0]

        found: list[SparseJacobian] = []
        if op.name == "reshape" or (op.name == "concatenate" and params["axis"] == 0):
            return JoinedRuns([run for x, own in zip(operands, given) for run in _as_runs(own, shape_of(x))], joined)
        return joined()

    ends = propagate(recording, dict(zip(recording.source_indices, identities(sources))), targets, step)
    return [run for y, own in zip(targets, ends) for run in _as_runs(own, y.shape)], rules.lists


def _as_runs(found: SparseJacobian | JoinedRuns | None, shape: Shape) -> list[RowRun]:
    return found.runs if isinstance(found, JoinedRuns) else [RowRun(shape, found or NOTHING)]


def _triplets(runs: Sequence[RowRun], lists: MarkLists) -> Iterator[Triplets]:
    for start, (shape, jacobian) in zip(itertools.accumulate([math.prod(run.shape) for run in runs], initial=0), runs):
        yield from (part._replace(rows=part.rows + start) for part in lists.as_triplets(jacobian, shape))


def _result_type(targets: Sequence[Data]) -> np.dtype:
    return np.result_type(np.float16, *[y.dtype for y in targets])


@np.errstate(all="ignore")
def dense_by_partials(recording: Recording, targets: Sequence[Data], sources: Sequence[Data]) -> Array | None:
    """The Jacobian as a flat vector. None if the recording is of another kind, or if a NaN came out."""
    try:
        runs, lists = _runs_of(recording, targets, sources, pin=False)
    except NotSparse:
        return None
    parts, height, width = list(_triplets(runs, lists)), edges_of(targets)[-1], edges_of(sources)[-1]
    places = [rows.astype(np.intp) * width + (marks - 1) for rows, marks, _ in parts]
    flat = scattered(parts, places, height * width, _result_type(targets))
    is_thin = 8 * sum(x.size for x in places) < height * width
    return None if any_nan([Partial(*x[1:]).masked() for x in parts] if is_thin else [flat]) else flat


@np.errstate(all="ignore")
def sparse_by_partials(recording: Recording, targets: Sequence[Data], sources: Sequence[Data]) -> Nonzeros | None:
    """Likewise, by compressed rows. Traced indices are looked at, as the pattern depends on them."""
    try:
        runs, lists = _runs_of(recording, targets, sources, pin=True)
    except NotSparse:
        return None
    dtype, width = _result_type(targets), edges_of(sources)[-1]
    found = [_compressed(run, lists, width, dtype) for run in runs if math.prod(run.shape)]
    if not any(len(x.columns) for x in found) or any_nan([x.values for x in found]):
        return None
    found = [x._replace(values=x.values.reshape(-1)) for x in found]
    if len(found) == 1:
        return found[0]
    starts = itertools.accumulate([len(x.columns) for x in found], initial=0)
    pointers = np.concatenate([[0], *[x.pointers[1:] + np.intp(start) for x, start in zip(found, starts)]])
    return Nonzeros(np.concatenate([x.values for x in found]), np.concatenate([x.columns for x in found]), pointers)


def _compressed(run: RowRun, lists: MarkLists, width: int, dtype: np.dtype) -> Nonzeros:
    partials = [x._replace(slopes=cast(x.slopes, dtype)) for x in run.jacobian.partials]
    if run.jacobian.triplets or not partials:
        return _from_triplets(lists.as_triplets(run.jacobian, run.shape), (math.prod(run.shape), width), dtype)
    return _in_blocks(partials, run.shape, lists) or _sorted_by_row(list(map(lists.spelt_out, partials)), run.shape)


def _in_blocks(partials: list[Partial], shape: Shape, lists: MarkLists) -> Nonzeros | None:
    """If all positions along the first axis have their nonzeros in one order, the slopes are stacked as they are."""
    if not shape or math.prod(shape[1:]) * len(partials) > _WIDEST_BLOCK:
        return None
    if any(x.axis is None and not x.marks.flat[0] for x in partials if x.marks.ndim == 1):
        return None
    listed = [lists.by_rows(x._replace(marks=spread(x.marks, shape)), 0) if x.axis is None else x for x in partials]
    if any(x.axis != 0 for x in listed):
        return None
    numbers, values, counts, ordered = list[int](), list[Array](), list[int](), set[tuple[int, int]]()
    for at in np.ndindex(shape[1:]):
        own: dict[int, Array] = {}
        for marks, slopes, _ in listed:
            if number := int(spread(marks, (1, *shape[1:]))[(0, *at)]):
                column = spread(slopes, shape)[(slice(None), *at)]
                own[number] = own[number] + column if number in own else column
        order = sorted(own, key=lambda number: lists.lists[number][0])
        for pair in set(itertools.pairwise(order)) - ordered:
            if not np.all(lists.lists[pair[0]] < lists.lists[pair[1]]):
                return None
            ordered.add(pair)
        numbers, values, counts = numbers + order, values + [own[number] for number in order], [*counts, len(order)]
    columns = np.stack([lists.lists[number] for number in numbers]).T.flatten()
    columns -= 1
    pointers = np.cumulative_sum(np.tile(counts, shape[0]), include_initial=True)
    return Nonzeros(np.stack(values, axis=1), columns, pointers)


def _sorted_by_row(partials: list[Partial], shape: Shape) -> Nonzeros:
    height = math.prod(shape)
    marks = np.concatenate([spread(x.marks, shape).reshape(-1) for x in partials]).reshape(-1, height).T
    slopes = np.concatenate([spread(x.slopes, shape).reshape(-1) for x in partials])
    order = np.argsort(marks, axis=1, kind="stable")
    marks = np.take_along_axis(marks, order, 1)
    present, first = marks > 0, np.diff(marks, axis=1, prepend=MARK(0)) > 0
    picks = (order * height + np.arange(height)[:, None]).astype(np.int32 if marks.size < 2**31 else np.intp)
    values = getitem(slopes, picks[first])
    if (again := present & ~first).any():  # Where a boundary folds back, two partials name one source.
        values = added_at(values, np.cumsum(first)[again.ravel()] - 1, getitem(slopes, picks[again]))
    return Nonzeros(values, marks[first] - 1, np.concatenate([[0], np.cumsum(first.sum(1))]))


def _from_triplets(parts: list[Triplets], shape: tuple[int, int], dtype: np.dtype) -> Nonzeros:
    from scipy import sparse  # Only a sparse result needs SciPy.

    pairs = [np.broadcast_arrays(rows, marks) for rows, marks, _ in parts]
    rows, marks = (np.concatenate([np.empty(0, MARK), *[pair[side].ravel() for pair in pairs]]) for side in (0, 1))
    present, places = marks > 0, np.zeros(len(marks), np.intp)
    rows, columns = rows[present], marks[present] - 1
    pattern = sparse.csr_array((np.ones(len(rows), bool), (rows, columns)), shape)
    if not pattern.nnz:
        return Nonzeros(np.zeros(0, dtype), pattern.indices, pattern.indptr)
    places[present] = sparse.csr_array((np.arange(pattern.nnz), pattern.indices, pattern.indptr), shape)[rows, columns]
    split = np.split(places, edges_of([pair[0] for pair in pairs])[1:-1])
    values = scattered(parts, [own.reshape(pair[0].shape) for own, pair in zip(split, pairs)], pattern.nnz, dtype)
    return Nonzeros(values, pattern.indices, pattern.indptr)
