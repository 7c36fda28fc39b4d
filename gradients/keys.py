"""Index keys. A key is a tuple of ints, slices, None, Ellipsis and `INDEX` markers, with NumPy's rules.

Each marker stands for the next of the op's index operands, so that arrays of indices are data and never params.
"""

from __future__ import annotations

import enum
import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gradients.traced import Shape


class Marker(enum.Enum):
    INDEX = "INDEX"

    def __repr__(self) -> str:
        return "INDEX"


INDEX = Marker.INDEX
Key = tuple[Any, ...]


def fill(key: Key, indices: Sequence[Any]) -> Key:
    """The key as NumPy takes it."""
    supply = iter(indices)
    return tuple([next(supply) if entry is INDEX else entry for entry in key])


class Selection(NamedTuple):
    """What a key selects.

    `entries` has one item per axis of the source, with `None` between them for new axes: a `range`, a
    non-negative int, or `INDEX`. The index operands broadcast to `index_shape`, whose axes start at `index_axis`
    of the result's `shape`; the ranges and new axes take the remaining axes in order. `in_place` says that
    the indexed axes are neighbours, so that NumPy did not move theirs to the front.
    """

    entries: Key
    shape: Shape
    index_shape: Shape
    index_axis: int
    in_place: bool


def select(key: Key, shape: Shape, index_shapes: Sequence[Shape] = ()) -> Selection:
    """Normalise `key` against an array of `shape`. A bad key raises IndexError, as in NumPy."""
    indexed = sum(entry is not None and entry is not Ellipsis for entry in key)
    if indexed > len(shape):
        raise IndexError(f"too many indices for array: array is {len(shape)}-dimensional, but {indexed} were indexed")
    entries: list[Any] = []
    sizes: list[int] = []
    picks: list[tuple[int, int]] = []
    axis = 0
    for place, entry in enumerate(key if Ellipsis in key else (*key, Ellipsis)):
        if entry is None:
            entries.append(None)
            sizes.append(1)
        elif entry is Ellipsis or isinstance(entry, slice):
            for span in [slice(None)] * (len(shape) - indexed) if entry is Ellipsis else [entry]:
                entries.append(range(*span.indices(shape[axis])))
                sizes.append(len(entries[-1]))
                axis += 1
        else:
            if entry is not INDEX and not -shape[axis] <= entry < shape[axis]:
                raise IndexError(f"index {entry} is out of bounds for axis {axis} with size {shape[axis]}")
            entries.append(entry if entry is INDEX else operator.index(entry) % shape[axis])
            picks.append((place, len(sizes)))
            axis += 1
    index_shape = np.broadcast_shapes(*index_shapes) if any(index_shapes) else ()
    in_place = not picks or picks[-1][0] - picks[0][0] == len(picks) - 1
    index_axis = picks[0][1] if picks and in_place else 0
    sizes[index_axis:index_axis] = index_shape
    return Selection(tuple(entries), tuple(sizes), index_shape, index_axis, in_place)


def flat_places(key: Key, shape: Shape, indices: Sequence[Any]) -> np.ndarray:
    """`np.arange(size).reshape(shape)[key]`, at a cost that depends only on the size of the selection."""
    selection = select(key, shape, [np.shape(index) for index in indices])
    rank, start = len(selection.shape), selection.index_axis
    stop = start + len(selection.index_shape)
    free, supply, axis, terms = iter([*range(start), *range(stop, rank)]), iter(indices), 0, []
    for entry in selection.entries:
        if entry is None:
            next(free)
            continue
        size, later = shape[axis], 0
        if entry is INDEX:
            entry, later = np.asarray(next(supply), np.intp), rank - stop
            low, high = entry.min(initial=0), entry.max(initial=-1)
            if low < -size or high >= size:
                raise IndexError(
                    f"index {low if low < -size else high} is out of bounds for axis {axis} with size {size}"
                )
            entry = entry % size if low < 0 else entry
        elif isinstance(entry, range):
            entry, later = np.arange(entry.start, entry.stop, entry.step), rank - 1 - next(free)
        axis += 1
        term = np.reshape(entry, np.shape(entry) + (1,) * later)
        terms.append(term if axis == len(shape) else term * math.prod(shape[axis:]))
    return np.broadcast_to(functools.reduce(np.add, sorted(terms, key=np.size)), selection.shape)
