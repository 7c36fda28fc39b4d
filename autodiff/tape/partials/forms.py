"""How the Jacobian of one value is held. A mark names an entry of the sources, counted from 1; 0 is for none."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from autodiff.tape.borrowed import compact
from autodiff.tape.data import Data
from gradients.base.indexing import added_at
from gradients.traced import Array, Shape, Spec, shape_of, zeros

MARK = np.int32
MOST_PARTIALS = 48
_FEWEST_ROWS, _WIDEST_ROW = 16, 32


class NotSparse(Exception):
    """The recording has to be differentiated in whole directions."""


class Partial(NamedTuple):
    """For each entry of a value, one source and the slope in it. Where the mark is 0 the slope means nothing.

    `marks` has the value's rank, and it and `slopes` need only broadcast. With an `axis`, the marks do not vary along
    it, and each is the number of a list in `MarkLists` that runs along it. So marks cost nothing for each row.
    """

    marks: np.ndarray
    slopes: Array
    axis: int | None = None

    def masked(self) -> Array:
        return self.slopes if self.marks.all() else np.where(self.marks > 0, self.slopes, 0)


class Triplets(NamedTuple):
    """Nonzeros by the flat position of their entry, in no order, as a long sum leaves them.

    There is one for each of `rows`, to which the other two broadcast.
    """

    rows: np.ndarray
    marks: np.ndarray
    slopes: Array


class SparseJacobian(NamedTuple):
    """The sum of its parts, two of which may name one source for one entry."""

    partials: list[Partial]
    triplets: list[Triplets]


def edges_of(values: Sequence[Data]) -> list[int]:
    """Where each of `values` starts and ends when they are laid out as one vector."""
    return [0, *itertools.accumulate([x.size for x in values])]


def identities(sources: Sequence[Data]) -> list[SparseJacobian]:
    marks = [np.arange(start + 1, stop + 1, dtype=MARK) for start, stop in itertools.pairwise(edges_of(sources))]
    return [SparseJacobian([Partial(own.reshape(x.shape), x.dtype.type(1))], []) for own, x in zip(marks, sources)]


def shrunk(marks: np.ndarray) -> np.ndarray:
    """`marks`, with an extent of 1 along the axes that are seen at little cost not to change them."""
    marks = compact(marks) if marks.ndim else np.asarray(marks)
    for axis in range(marks.ndim if marks.size <= _WIDEST_ROW**2 else 0):
        if marks.shape[axis] > 1 and (marks == (first := marks.take([0], axis))).all():
            marks = first
    return marks


def spread(x: Array, shape: Shape) -> Array:
    return x if shape_of(x) == shape else np.broadcast_to(x, shape)


class MarkLists:
    """Long lists of marks, by number. Equal lists have one number, and none holds a 0."""

    def __init__(self) -> None:
        self.lists: list[np.ndarray] = [np.zeros(1, MARK)]
        self._numbers: dict[tuple[int, int, int], list[int]] = {}

    def _number(self, marks: np.ndarray) -> int:
        alike = self._numbers.setdefault((len(marks), int(marks[0]), int(marks[-1])), [])
        for number in alike:
            if np.array_equal(self.lists[number], marks):
                return number
        alike.append(len(self.lists))
        self.lists.append(np.ascontiguousarray(marks))
        return alike[-1]

    def by_rows(self, partial: Partial, axis: int) -> Partial:
        """`partial` in lists along `axis`, if its rows are many, short and all of one kind."""
        marks = partial.marks
        if partial.axis is not None or marks.shape[axis] < max(_FEWEST_ROWS, marks.size // _WIDEST_ROW):
            return partial
        if marks.size > marks.shape[axis] * _WIDEST_ROW:
            return partial
        lines = np.moveaxis(marks, axis, -1)
        numbers = np.zeros(lines.shape[:-1], MARK)
        for at in np.ndindex(numbers.shape):
            line = np.ascontiguousarray(lines[at])
            if line.all():
                numbers[at] = self._number(line)
            elif line.any():
                return partial
        return Partial(shrunk(np.expand_dims(numbers, axis)), partial.slopes, axis)

    def spelt_out(self, partial: Partial) -> Partial:
        """`partial` with a mark for each row."""
        numbers, slopes, axis = partial
        if axis is None:
            return partial
        lines = np.stack(np.broadcast_arrays(*[self.lists[number] for number in numbers.flat]), -1)
        rest = numbers.shape[:axis] + numbers.shape[axis + 1 :]
        return Partial(np.moveaxis(lines.reshape(len(lines), *rest), 0, axis), slopes)

    def as_triplets(self, jacobian: SparseJacobian, shape: Shape) -> list[Triplets]:
        rows = np.arange(np.prod(shape, dtype=int), dtype=MARK).reshape(shape) if jacobian.partials else None
        return [Triplets(rows, *self.spelt_out(x)[:2]) for x in jacobian.partials] + jacobian.triplets  # type: ignore[arg-type]


def merged(partials: list[Partial], more: Sequence[Partial]) -> list[Partial]:
    """The sum of two lists. Two partials become one if they never name different sources."""
    partials = list(partials)
    for new in more:
        if new.axis is not None:
            new = _absorbed(partials, new)
        if not new.marks.any():
            continue
        for at, old in enumerate(partials):
            if old.axis == new.axis and _agree(old.marks, new.marks):
                marks = shrunk(np.maximum(old.marks, new.marks))
                partials[at] = Partial(marks, old.masked() + new.masked(), old.axis)
                break
        else:
            partials.append(new)
    if len(partials) > MOST_PARTIALS:
        raise NotSparse
    return partials


def _absorbed(partials: list[Partial], new: Partial) -> Partial:
    """Add to `partials` the entries of `new` whose sources they name already. Returns the rest of it."""
    for at, old in enumerate(partials):
        if old.axis == new.axis and (same := (old.marks == new.marks) & (new.marks > 0)).any():
            both = old.slopes + new.slopes
            partials[at] = old._replace(slopes=both if same.all() else np.where(same, both, old.slopes))
            new = new._replace(marks=shrunk(np.where(same, MARK(0), new.marks)))
    return new


def _agree(first: np.ndarray, second: np.ndarray) -> bool:
    shape = np.broadcast_shapes(first.shape, second.shape)
    middle = tuple(extent // 2 for extent in shape)
    x, y = spread(first, shape)[middle], spread(second, shape)[middle]
    return (x == y or not x or not y) and bool(np.all((first == second) | (np.minimum(first, second) == 0)))


def scattered(parts: Sequence[Triplets], places: Sequence[np.ndarray], size: int, dtype: np.dtype) -> Array:
    """A vector with the slopes of each part added up at its `places`."""
    total = zeros(Spec((size,), dtype))
    for (_, marks, slopes), where in zip(parts, places):
        index = where if marks.all() else np.where(marks > 0, where, 0)
        values = spread(Partial(marks, slopes).masked(), index.shape)
        total = added_at(total, index.astype(np.int32 if size < 2**31 else np.intp, copy=False), values.astype(dtype))
    return total
