"""Subscripts that hold traced ends or padded arrays, or are applied to those. `slices` has the ones that give views.

    x[columns[a:b]]       gather(x, where(iota < b - a, columns_padded, 0))

A subscript that is not taken here is left to the tensor, which asks for the ends and the lengths themselves.
"""

from __future__ import annotations

from typing import NamedTuple, cast

import numpy as np

from autodiff.graph.control.for_loop import COUNT, for_loop
from autodiff.graph.stage import stage_function
from autodiff.tensor.tensor import Tensor, View, unwrap
from autodiff.trace import slices
from autodiff.trace.numbers import holds
from autodiff.trace.padded import ALL, Counts, Padded, aligned, masked, padded
from autodiff.trace.selection import Selection
from autodiff.trace.slices import fitted, innermost, integer, is_index, is_padded, spelt_out
from autodiff.trace.tracer import Tracer
from gradients import INDEX, Spec
from gradients.arrays import as_array
from gradients.base import arithmetic
from gradients.base.indexing import gather, scatter_add, update
from gradients.base.selection import where
from gradients.keys import Key, select
from gradients.traced import Array, Shape


def read(array: Tensor, key: object) -> Tensor | None:
    """`array[key]`, or None."""
    if (mask := _mask(array, key)) is not None:
        return Tensor(Selection.of(array.value.data, mask))
    chosen = _Chosen.of(array, key)
    return slices.subscript(array, key) if chosen is None else chosen.read()


def read_plain(array: np.ndarray, key: object) -> Tensor:
    """`array[key]`. A view is read-only, as a write to it could not reach the plain array."""
    whole = Tensor(array)
    whole.setflags(write=False)
    found = read(whole, key) if slices.is_handled(whole, key) else None
    return cast(Tensor, whole[key] if found is None else found)


def write(array: Tensor, key: object, new: object) -> bool:
    """Whether it has done `array[key] = new`."""
    if (mask := _mask(array, key)) is not None:
        return _write_where(array, mask, unwrap(as_array(new)))
    chosen = _Chosen.of(array, key)
    return slices.assign(array, key, new) if chosen is None else chosen.write(unwrap(as_array(new)), accumulates=False)


def add_at(array: Tensor, key: object, new: object) -> bool:
    """Whether it has done `np.add.at(array, key, new)`."""
    chosen = _Chosen.of(array, key)
    return chosen is not None and chosen.write(unwrap(as_array(new)), accumulates=True)


def _mask(array: Tensor, key: object) -> Tracer | None:
    """`key` without its padding, if it is a mask over leading axes of `array` that include all the padded ones."""
    if not (is_padded(array) and is_padded(key) and cast(Tensor, key).dtype == bool):
        return None
    whole, mask = array.value, cast(Tensor, key).value
    if whole.data.shape[: mask.ndim] != mask.data.shape or any(x is not None for x in whole.counts[mask.ndim :]):
        return None
    if [x is None for x in whole.counts[: mask.ndim]] != [x is None for x in mask.counts]:
        return None
    return None if aligned([mask, Padded(mask.data, whole.counts[: mask.ndim])]) is None else mask.masked(False)


def _write_where(array: Tensor, mask: Tracer, new: Array) -> bool:
    whole = array.value
    values = new.spread(mask) if type(new) is Selection else None if new.ndim else new
    if values is None or values.shape not in ((), whole.data.shape):
        return False
    flags = mask.picked((*[ALL] * mask.ndim, *[None] * (whole.ndim - mask.ndim)))
    array.overwrite(Padded(where(flags, arithmetic.cast(values, whole.dtype), whole.data), whole.counts))
    return True


def _is_indices(x: object) -> bool:
    return type(x) in (Tensor, View, np.ndarray) and cast(Tensor, x).dtype.kind in "iu" and bool(cast(Tensor, x).ndim)


def _is_static_slice(x: object) -> bool:
    return type(x) is slice and Tensor not in map(type, (x.start, x.stop, x.step))


def _within(index: Array, count: Tracer | None) -> Array:
    """An index along an axis that has this count, from the start. None if it lies outside."""
    index = arithmetic.cast(index, np.int64)
    if count is None:
        return index
    index = where(index < 0, index + count, index)
    return index if holds(np.all((index >= 0) & (index < count))) else None


class _Chosen(NamedTuple):
    """`array[key]`, where the key has arrays of indices. In their padding they point at the first entry."""

    array: Tensor
    key: Key
    indices: list[Tracer]
    counts: Counts
    sizes: Shape

    @classmethod
    def of(cls, array: Tensor, key: object) -> _Chosen | None:
        given = [
            np.array(x) if type(x) is list and x and {int} == set(map(type, x)) else x
            for x in (key if type(key) is tuple else [key])
        ]
        if not any(map(_is_indices, given)) or not any(map(is_padded, [array, *given])):
            return None
        if not all(x is None or x is ... or _is_static_slice(x) or _is_indices(x) or is_index(x) for x in given):
            return None
        whole, parts = array.value, spelt_out(tuple(given), array.ndim)
        data, own = (whole.data, whole.counts) if type(whole) is Padded else (whole, (None,) * array.ndim)
        if parts is None or type(data) not in (Tracer, np.ndarray) or not data.size:
            return None
        operands, others, supply = [], [], iter(own)
        for part in parts:
            count = None if part is None else next(supply)
            if part is None or type(part) is slice:
                if count is not None and part != ALL:
                    return None
                others.append(count)
            else:
                operands.append(_within(unwrap(part) if _is_indices(part) else integer(part), count))
        if any(x is None for x in operands) or (common := aligned(operands)) is None:
            return None
        shape = np.broadcast_shapes(*[x.shape for x in common[0]])
        indices = [masked(x, common[1], shape) if x.shape else x for x in common[0]]
        # Dots that stand for no axis still part the indices on either side.
        entries = tuple(x if x is None or x is ... or type(x) is slice else INDEX for x in given)
        found = select(entries, data.shape, [x.shape for x in indices])
        others[found.index_axis : found.index_axis] = common[1]
        return cls(array, entries, indices, tuple(others), found.shape)

    def _data(self) -> Tracer:
        whole = self.array.value
        return innermost().own(whole.data if type(whole) is Padded else whole)

    def read(self) -> Tensor:
        data = gather(self._data(), *self.indices, key=self.key)
        return Tensor(padded(masked(data, self.counts, self.sizes), self.counts))

    def write(self, new: Array, accumulates: bool) -> bool:
        data = self._data()
        if (values := fitted(new, data, self.counts, self.sizes)) is None:
            return False
        values = masked(np.broadcast_to(values, self.sizes), self.counts, self.sizes)
        if accumulates:
            data = scatter_add(data, values, *self.indices, key=self.key)
        elif self.counts[0] is None or self.key[0] is not INDEX or any(len(x.shape) > 1 for x in self.indices):
            return False
        else:
            data = self._one_by_one(data, values)
        self.array.overwrite(Padded(data, self.array.value.counts) if self.array.is_padded else data)
        return True

    def _one_by_one(self, data: Tracer, values: Tracer) -> Tracer:
        """No index would make a write of the padding harmless, so this is a loop that stops short of it."""
        rows: list[Array] = [values, *(np.broadcast_to(x, self.sizes[:1]) for x in self.indices)]
        specs = [COUNT, data, *(Spec(x.shape[1:], x.dtype) for x in rows)]
        body, _ = stage_function(lambda _, *operands: [np.False_, update(*operands, key=self.key)], specs)
        params = {"carries": 2, "sequences": len(rows), "length": self.sizes[0], "reverse": False}
        return cast(Tracer, for_loop(self.counts[0], data, *rows, body=body, **params)[1])
