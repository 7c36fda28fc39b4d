"""What depends on what, entry by entry.

Each entry of a value has a mark. 0 depends on nothing, 1 to n are the entries of the sources, and any higher mark is
the union of some lower ones. Moving entries only moves marks, and no set is formed before the end, when it is known
which ones are needed. So a sum of n terms costs n, whether one op or a Python loop forms it.
"""

from __future__ import annotations

import hashlib
import itertools
import math
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import breadth_first_order

from autodiff.tape.jacobians import physical_memory
from autodiff.tape.partials.forms import MARK
from gradients import Error

NOTHING = MARK(0)
_PAIR = np.array([2], MARK)
_BYTES_PER_NONZERO = 100  # At the peak, between the pattern, its colouring and the sweep.


def _with_room(array: np.ndarray, size: int) -> np.ndarray:
    return array if size <= len(array) else np.concatenate([array, np.zeros(size, array.dtype)])


def _refuse_if_too_many(count: int) -> None:
    if count * _BYTES_PER_NONZERO > physical_memory():
        raise Error(
            f"The pattern of this sparse derivative has {count:,} entries, too many for this machine's memory.",
            "look for a sum, a dense matrix or a solve that ties every entry to every other. Keep constant matrices "
            "in scipy.sparse, or use jvp, vjp or hvp for products with the derivative.",
        )


class Links:
    def __init__(self, sources: int) -> None:
        self.sources = sources
        self.count = sources + 1
        self._depths = np.zeros(self.count, MARK)  # A union is deeper than each of its members.
        self._sizes = [np.zeros(self.count, MARK)]
        self._members = [np.empty(0, MARK)]

    def _add(self, sizes: np.ndarray, members: np.ndarray) -> np.ndarray:
        """A new mark for each of `sizes`, which takes in the next so many `members`."""
        start, self.count = self.count, self.count + len(sizes)
        self._depths = _with_room(self._depths, self.count)
        self._depths[start : self.count] = self._depths.take(members).max(initial=0) + 1
        self._sizes.append(sizes)
        self._members.append(members)
        return np.arange(start, self.count, dtype=MARK)

    def join(self, first: Any, second: Any) -> Any:
        """Entry by entry, with broadcasting."""
        if type(first) is type(second) is MARK:  # A loop over entries comes here at every op.
            if first == second or not (first and second):
                return max(first, second)
            return self._add(_PAIR, np.array([first, second]))[0]
        joined = np.asarray(np.maximum(first, second, order="C"))
        lower = np.minimum(first, second)
        differ = (lower != joined) & (lower != 0)
        if count := np.count_nonzero(differ):
            members = np.empty(2 * count, MARK)
            members[::2], members[1::2] = lower[differ], joined[differ]
            joined[differ] = self._add(np.full(count, 2, MARK), members)
        return joined[()]

    def merge(self, marks: Any, axes: tuple[int, ...]) -> Any:
        """The unions over `axes`, which are kept with length 1."""
        shape = tuple(1 if axis in axes else size for axis, size in enumerate(marks.shape))
        if shape == marks.shape:
            return marks
        if not marks.any():
            return np.zeros(shape, MARK)
        count, members = math.prod(shape), np.moveaxis(marks, axes, range(-len(axes), 0)).flatten()
        return self._add(np.full(count, marks.size // count, MARK), members).reshape(shape)

    def absorb(self, marks: np.ndarray, places: np.ndarray, members: np.ndarray) -> None:
        """Have entry `places[i]` of the vector `marks` take in `members[i]`. Places may repeat."""
        touched, counts = np.unique(places, return_counts=True)
        order = np.argsort(np.concatenate([places, touched]), kind="stable")
        marks[touched] = self._add(counts.astype(MARK) + 1, np.concatenate([members, marks[touched]])[order])

    def digest(self, marks: np.ndarray) -> tuple[int, int, bytes]:
        """Equal digests mean equal patterns."""
        found = hashlib.sha256()
        for part in (*self._sizes, *self._members, marks):
            found.update(part.data)
        return self.sources, self.count, found.digest()

    def pattern(self, marks: np.ndarray) -> sparse.csr_array:
        """For each of `marks`, a sorted row of the sources under it."""
        unions, members = self._needed_links(marks)
        # A union that only one other reads is dissolved in that one.
        kept = np.bincount(members, minlength=self.count) != 1
        kept[marks] = kept[: self.sources + 1] = True
        owners, dissolved = np.arange(self.count, dtype=MARK), ~kept.take(members)
        owners[members[dissolved]] = unions[dissolved]
        while not np.array_equal(further := owners.take(owners), owners):
            owners = further
        unions, members = owners.take(unions[~dissolved]), members[~dissolved]

        order = np.flatnonzero(np.bincount(unions, minlength=self.count))
        order = order[np.argsort(self._depths[order], kind="stable")]
        numbers = np.zeros(self.count, MARK)  # A union of nothing is as good as mark 0.
        numbers[: self.sources + 1] = np.arange(self.sources + 1)
        numbers[order] = np.arange(len(order)) + self.sources + 1
        places = numbers.take(unions) - self.sources - 1, numbers.take(members)
        links = sparse.csr_array((np.ones(len(members), bool), places), (len(order), self.count))
        resolved = self._resolved(links, self._depths[order])
        _refuse_if_too_many(np.diff(resolved.indptr)[numbers[marks]].sum())
        pattern = resolved[numbers[marks]]
        pattern.sort_indices()
        return pattern

    def _needed_links(self, marks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        root = self.count
        sizes, members = np.concatenate([*self._sizes, [len(marks)]]), np.concatenate([*self._members, marks])
        graph = sparse.csr_array(
            (np.ones(len(members)), members, np.cumulative_sum(sizes, include_initial=True)), (root + 1,) * 2
        )
        needed = np.zeros(root + 1, bool)
        needed[breadth_first_order(graph, root, return_predecessors=False)[1:]] = True
        wanted = np.repeat(needed, sizes) & (members != 0)
        return np.repeat(np.arange(root + 1, dtype=MARK), sizes)[wanted], members[wanted]

    def _resolved(self, links: sparse.csr_array, depths: np.ndarray) -> sparse.csr_array:
        """The sources under mark 0, under each source and under each row of `links`, found one depth at a time."""
        done = self.sources + 1
        columns, pointers = np.arange(self.sources, dtype=MARK), np.zeros(done + len(depths) + 1, np.intp)
        pointers[1 : done + 1] = np.arange(done)
        for start, stop in itertools.pairwise([*np.unique(depths, return_index=True)[1], len(depths)]):
            bounds = links.indptr[start : stop + 1]
            members = links.indices[bounds[0] : bounds[-1]]
            firsts = pointers.take(members)
            lengths = pointers.take(members + 1) - firsts
            ends = np.concatenate([[0], np.cumsum(lengths)])
            _refuse_if_too_many(ends[-1])
            found = columns.take(np.repeat(firsts - ends[:-1], lengths) + np.arange(ends[-1]))
            shape = stop - start, self.sources
            level = sparse.csr_array((np.ones(len(found), bool), found, ends[bounds - bounds[0]]), shape)
            level.sum_duplicates()
            filled = pointers[done + start]
            columns = _with_room(columns, filled + level.nnz)
            columns[filled : filled + level.nnz] = level.indices
            pointers[done + start : done + stop + 1] = filled + level.indptr
        total = pointers[-1]
        return sparse.csr_array((np.ones(total, bool), columns[:total], pointers), (len(pointers) - 1, self.sources))
