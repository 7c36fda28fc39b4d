"""The Jacobian of an op's result from those of its operands.

before:  d = x[i] - x[j];  r = sum(d * d, axis=1)
after:   d has the partials (marks[i], 1) and (marks[j], -1)
         r has six, one for each coordinate of each end, with the slopes 2 * d[:, k] and -2 * d[:, k]
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from autodiff.tape import reverse
from autodiff.tape.data import Data
from autodiff.tape.direct import data_operands
from autodiff.tape.partials.axes import kept_axes, on_one_row
from autodiff.tape.partials.forms import (
    MARK,
    MOST_PARTIALS,
    MarkLists,
    NotSparse,
    Partial,
    SparseJacobian,
    Triplets,
    merged,
    shrunk,
    spread,
)
from autodiff.tape.recording import Recording
from autodiff.tape.records import Record
from autodiff.tape.sweep import Care, fit
from gradients import Spec, Traced
from gradients.base.arithmetic import cast
from gradients.base.indexing import gather, getitem, scatter_add, update
from gradients.base.reductions import sum_to, total
from gradients.keys import select
from gradients.traced import Array, Shape, dtype_of, is_complex, observe, shape_of, zeros

FAMILIES = frozenset({"elementwise", "index_map", "reduction", "contraction", "matrix"})
_LONGEST_SUM = 16

NOTHING = SparseJacobian([], [])


class SparseRules:
    """`is_readable(index)` says whether a traced index may be looked at. Under `jit` that guards its contents."""

    def __init__(self, is_readable: Callable[[Data], bool]) -> None:
        self.lists, self.is_readable = MarkLists(), is_readable

    def serves(self, record: Record) -> bool:
        """Whether the op is of a kind that may have a sparse Jacobian."""
        op, _, operands, out, params, _ = record
        if op.family not in FAMILIES or op.multiple or op.linearize or is_complex(out):
            return False
        if any(is_complex(x) or 0 in shape_of(x) for x in (*operands, out)):
            return False
        indices = operands[data_operands(op, operands, params) :] if op.family == "index_map" else ()
        return all(not isinstance(x, Traced) or self.is_readable(x) for x in indices)

    def through(self, record: Record, operands: Sequence[SparseJacobian | None]) -> SparseJacobian:
        given = [NOTHING if x is None else x for x in operands]
        op, parents, values, out, params, site = record
        if op.family == "elementwise":
            return _scaled(record, given)
        if op.family != "index_map":
            return self._combined(record, given)
        count = data_operands(op, values, params)
        values = (*values[:count], *map(observe, values[count:]))
        record, given = (getattr(op, "copying", op), parents, values, out, params, site), given[:count]
        triplets = [x for at, own in enumerate(given) for x in _carried(record, at, own.triplets)]
        if op.name != scatter_add.name:
            return SparseJacobian(self._moved(record, [own.partials for own in given]), triplets)
        if any(map(shape_of, values[2:])):
            added = self.lists.as_triplets(SparseJacobian(given[1].partials, []), shape_of(values[1]))
            return SparseJacobian(given[0].partials, triplets + _carried(record, 1, added))
        added_partials = self._moved((update, *record[1:]), [[], given[1].partials])
        return SparseJacobian(merged(given[0].partials, added_partials), triplets)

    def _moved(self, record: Record, given: list[list[Partial]]) -> list[Partial]:
        """Partials that keep their rows move together, one of each operand at a time. So do all the others."""
        op, _, operands, out, params, _ = record
        groups: dict[int | None, list[list[Partial]]] = {}
        for at, partials in enumerate(given):
            kept = kept_axes(record, at) if any(x.axis is not None for x in partials) else {}
            for x in partials:
                axis = None if x.axis is None else kept.get(x.axis)
                groups.setdefault(axis, [[] for _ in given])[at].append(self.lists.spelt_out(x) if axis is None else x)
        moved = [
            self._move(record, row, axis) for axis, group in groups.items() for row in itertools.zip_longest(*group)
        ]
        if op is gather and any(map(shape_of, operands[1:])):
            chosen = select(params["key"], shape_of(operands[0]), [shape_of(x) for x in operands[1:]])
            axis = chosen.index_axis + int(np.argmax(chosen.index_shape))
            moved = [self.lists.by_rows(x, axis) for x in moved]
        return [x for x in moved if x.marks.any()]

    def _move(self, record: Record, row: Sequence[Partial | None], axis: int | None) -> Partial:
        op, _, operands, out, params, _ = record
        shapes, indices = [shape_of(x) for x in operands[: len(row)]], operands[len(row) :]
        few, options = (shapes, params) if axis is None else on_one_row(record, len(row), axis)
        marks = [
            zeros(Spec(shape, np.dtype(MARK))) if x is None else spread(x.marks, shape) for x, shape in zip(row, few)
        ]
        found = shrunk(op.evaluate(*marks, *indices, **options))
        slopes = [x.slopes for x in row if x is not None]
        if len(slopes) == 1 and not shape_of(slopes[0]):
            return Partial(found, cast(slopes[0], out.dtype), axis)
        whole = [
            spread(out.dtype.type(0) if x is None else cast(x.slopes, out.dtype), shape)
            for x, shape in zip(row, shapes)
        ]
        return Partial(found, op(*whole, *indices, **params), axis)

    def _combined(self, record: Record, given: list[SparseJacobian]) -> SparseJacobian:
        """An op that combines the entries along some axes: a sum, a product of small matrices, a determinant."""
        op, _, operands, out, _, _ = record
        partials: list[Partial] = []
        triplets: list[Triplets] = []
        for at, own in enumerate(given):
            shape, kept, long = shape_of(operands[at]), kept_axes(record, at), []
            for x in own.partials:
                x = x if x.axis is None or x.axis in kept else self.lists.spelt_out(x)
                if math.prod(n for axis, n in enumerate(x.marks.shape) if axis not in kept) > _LONGEST_SUM:
                    long.append(x)
                else:
                    partials = merged(partials, _by_position(record, at, x, kept))
            if (long or own.triplets) and op is not total:
                raise NotSparse
            triplets += _carried(record, at, self.lists.as_triplets(SparseJacobian(long, own.triplets), shape))
        return SparseJacobian(partials, triplets)


def _scaled(record: Record, given: list[SparseJacobian]) -> SparseJacobian:
    op, _, operands, out, params, _ = record
    partials: list[Partial] = []
    triplets: list[Triplets] = []
    for x, own, product in zip(operands, given, op.products):
        if not product or own is NOTHING:
            continue
        extra, more = len(out.shape) - len(shape_of(x)), []
        for marks, slopes, axis in own.partials:
            if (scaled := product(cast(slopes, out.dtype), *operands, out, **params)) is not None:
                lined_up = marks.reshape((1,) * extra + marks.shape)
                more.append(Partial(lined_up, cast(scaled, out.dtype), None if axis is None else axis + extra))
        partials = merged(partials, more) if partials else more
        if own.triplets and (factor := product(out.dtype.type(1), *operands, out, **params)) is not None:
            if math.prod(shape_of(x)) != math.prod(out.shape):
                raise NotSparse
            flat = spread(factor, out.shape).reshape(-1) if shape_of(factor) else None
            for rows, marks, slopes in own.triplets:
                scaled = slopes * (factor if flat is None else getitem(flat, rows))
                triplets.append(Triplets(rows, marks, cast(scaled, out.dtype)))
    if len(triplets) > 4 * MOST_PARTIALS:
        raise NotSparse
    return SparseJacobian(partials, triplets)


def _carried(record: Record, at: int, parts: list[Triplets]) -> list[Triplets]:
    """The triplets of one operand, after an op that takes each of its entries to one place at most."""
    if not parts:
        return []
    op, _, operands, out, params, _ = record
    needed, specs = tuple(k == at for k in range(len(operands))), [Spec(shape_of(x), dtype_of(x)) for x in operands]
    count = data_operands(op, operands, params)

    def pulled(g: np.ndarray) -> np.ndarray:
        return np.ravel(
            sum_to(op.pull(g, needed, [*specs[:count], *operands[count:]], out, params)[at], specs[at].shape)
        )

    if pulled(np.ones(out.shape)).max() > 1:
        raise NotSparse
    places = pulled(np.arange(1.0, math.prod(out.shape) + 1).reshape(out.shape)).astype(MARK)
    moved = [(places[rows], marks, slopes) for rows, marks, slopes in parts]
    return [
        Triplets(rows - 1, marks, slopes)
        if rows.all()
        else Triplets(np.maximum(rows - 1, 0), marks * (rows > 0), slopes)
        for rows, marks, slopes in moved
    ]


def _by_position(record: Record, at: int, partial: Partial, kept: dict[int, int]) -> list[Partial]:
    """One partial of the result for each position, along the combined axes, that may have marks of its own."""
    op, _, operands, out, params, _ = record
    shape, marks, found = shape_of(operands[at]), partial.marks, []
    cut = [axis for axis, extent in enumerate(marks.shape) if axis not in kept and extent > 1]
    axis = None if partial.axis is None else kept[partial.axis]
    for position in itertools.product(*[range(shape[each]) for each in cut]):
        key = tuple(
            slice(p, p + 1) if (p := dict(zip(cut, position)).get(k)) is not None else slice(None)
            for k in range(len(shape))
        )
        if not (own := np.asarray(marks[key])).any():
            continue
        if op is total:
            slopes = total(spread(partial.slopes, shape)[key], **params)
        else:
            chosen = np.zeros(marks.shape, bool)
            chosen[key] = own > 0
            slopes = _pushed(record, at, spread(Partial(shrunk(chosen), partial.slopes).masked(), shape))
        found.append(Partial(shrunk(_placed(own, kept, len(out.shape))), slopes, axis))
    return found


def _placed(marks: np.ndarray, kept: dict[int, int], rank: int) -> np.ndarray:
    """`marks`, which vary along the `kept` axes only, with those axes in their new places."""
    shape: Shape = tuple(next((marks.shape[old] for old in kept if kept[old] == new), 1) for new in range(rank))
    return marks.transpose(sorted(range(marks.ndim), key=lambda old: kept.get(old, -1))).reshape(shape)


def _pushed(record: Record, at: int, tangent: Array) -> Array:
    op, _, operands, out, params, _ = record
    if op.family == "contraction":
        return op(*operands[:at], tangent, *operands[at + 1 :], **params)
    mirror = Recording(transposing=True)
    try:
        with mirror.constants:
            seed = mirror.source(zeros(out))
            pulled = op.pull(seed, tuple(k == at for k in range(len(operands))), operands, out, params)[at]
            target = fit(pulled, Spec(shape_of(tangent), dtype_of(tangent)))
        return reverse.run(mirror, [target], [tangent], [seed], Care.NONE)[0][0]
    finally:
        mirror.release()
