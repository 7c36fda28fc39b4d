"""Reading and writing by index: `gather`, `update` and `scatter_add`, each the transpose of another."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradients.arrays import as_array
from gradients.declare import question
from gradients.families import IndexMap
from gradients.families.batching import align, example_shape, raise_rank, with_batch
from gradients.keys import INDEX, Key, fill, flat_places, select
from gradients.op import Flags, Op
from gradients.traced import Array, Shape, Spec, Traced, detached, dtype_of, observe, shape_of, spec_of, zeros

nonzero = Op(
    "nonzero",
    lambda mask, size: np.array(np.nonzero(mask)),
    infer=lambda mask, size: Spec((len(mask.shape), size), np.dtype(np.intp)),
    differentiable=False,
    kernel="nonzero",
)


@question(np.nonzero)
def nonzero_indices(a: Array) -> tuple[Array, ...]:
    mask = a if a.dtype == bool else a != 0
    if not isinstance(mask, Traced):
        return np.nonzero(mask)
    # Only the count is looked at, so compiled code serves every mask that keeps as many.
    return tuple(nonzero(mask, size=int(observe(np.sum(mask)))))


BOUNDS = frozenset({int, type(None)})


def _static(bound: Any) -> int | None:
    return None if bound is None else operator.index(bound)


def split_key(key: Any, shape: Shape) -> tuple[Key, tuple[Array, ...]]:
    """A subscript as a user writes it, as a static key and its index operands. Masks become indices."""
    entries: list[Any] = []
    indices: list[Array] = []
    masks: list[tuple[int, Shape]] = []
    for entry in key if issubclass(type(key), tuple) else (key,):
        kind = type(entry)
        if kind is int or entry is None or entry is Ellipsis:
            entries.append(entry)
        elif kind is slice:
            start, stop, step = entry.start, entry.stop, entry.step
            plain = type(start) in BOUNDS and type(stop) in BOUNDS and type(step) in BOUNDS
            entries.append(entry if plain else slice(_static(start), _static(stop), _static(step)))
        elif hasattr(kind, "__index__") and not issubclass(kind, (Traced, np.ndarray, bool, np.bool_)):
            entries.append(operator.index(entry))
        else:
            index = as_array(entry)
            if index.dtype.kind == "b" and not index.shape:
                entries.append(None)  # A lone boolean adds an axis, which it keeps or empties.
                if not observe(index):
                    return _emptied(key, shape)
                continue
            if index.dtype.kind == "b":
                masks.append((len(entries), index.shape))
            elif index.dtype.kind not in "iu":
                if index.size:
                    raise IndexError("arrays used as indices must be of integer (or boolean) type")
                index = np.empty(index.shape, np.intp)
            found = nonzero_indices(index) if index.dtype.kind == "b" else [index]
            indices.extend(found)
            entries.extend([INDEX] * len(found))
    for place, mask_shape in masks:
        axis = _axis_of(entries, place, len(shape))
        if shape[axis : axis + len(mask_shape)] != mask_shape:
            raise IndexError(f"boolean index of shape {mask_shape} did not match indexed array of shape {shape}")
    return tuple(entries), tuple(indices)


def _axis_of(entries: Sequence[Any], place: int, rank: int) -> int:
    if Ellipsis in entries[:place]:
        return rank - sum(entry is not None for entry in entries[place:])
    return sum(entry is not None for entry in entries[:place])


def _emptied(key: Any, shape: Shape) -> tuple[Key, tuple[Array, ...]]:
    """A key with a lone False, which selects nothing: said with an empty index for each axis."""
    empty = np.empty(np.broadcast_to(False, shape)[key].shape, np.intp)
    return ((INDEX,) * len(shape), (empty,) * len(shape)) if shape else ((False,), ())


def _selection_shape(x: Any, indices: Sequence[Any], key: Key) -> Shape:
    return (0,) if key and key[0] is False else select(key, shape_of(x), [shape_of(index) for index in indices]).shape


def _batch_key(
    shape: Shape, indices: Sequence[Any], mapped: Flags, size: int, key: Key
) -> tuple[Key, list[Any], list[int], list[int]]:
    """The key and indices for a batch of arrays of `shape`, and the axes to move to put the selection in order."""
    shapes = [example_shape(index, is_mapped) for index, is_mapped in zip(indices, mapped)]
    selection = select(key, shape, shapes) if indices else None
    if selection is None or (selection.in_place and not any(mapped)):
        return (slice(None), *key), list(indices), [], []
    rank = len(selection.index_shape)
    rows = np.arange(size).reshape(size, *(1,) * rank)
    lined_up = [raise_rank(index, rank) if is_mapped else index for index, is_mapped in zip(indices, mapped)]
    found = list(range(1, 1 + rank))
    return (INDEX, *key), [rows, *lined_up], found, [axis + selection.index_axis for axis in found]


def _batch_gather(operands: Sequence[Any], mapped: Flags, size: int, key: Key) -> Array:
    x, *indices = operands
    if not mapped[0]:  # The batch is one more axis of the indices; repeating `x` would make its gradient quadratic.
        selection = select(key, shape_of(x), list(map(example_shape, indices, mapped[1:])))
        out = gather(x, *align(indices, mapped[1:]), key=key)
        return np.moveaxis(out, selection.index_axis, 0) if selection.index_axis else out
    key, indices, found, wanted = _batch_key(x.shape[1:], indices, mapped[1:], size, key)
    out = gather(x, *indices, key=key)
    return out if found == wanted else np.moveaxis(out, found, wanted)


def _ungather(g: Array, x: Spec, *indices: Array, key: Key) -> Array:
    return scatter_add(zeros(Spec(x.shape, g.dtype)), g, *indices, key=key)


gather: IndexMap = IndexMap(
    "gather",
    lambda x, *indices, key: x[fill(key, indices) if indices else key],
    _ungather,
    infer=lambda x, *indices, key: Spec(_selection_shape(x, indices, key), dtype_of(x)),
    batch=_batch_gather,
    view=True,
    may_fail=True,
)
gather.products = ()  # The sweep adds its cotangent to the total in place.


def _assign(x: np.ndarray, values: Any, *indices: Any, key: Key) -> np.ndarray:
    x[fill(key, indices) if indices else key] = values
    return x


_WORTH_FLATTENING = 1024
"""Entries from which it pays that `np.add.at` is five times faster on a vector."""


def _accumulate(x: np.ndarray, values: Any, *indices: Any, key: Key) -> np.ndarray:
    if not any(map(shape_of, indices)):
        x[fill(key, indices) if indices else key] += values
    elif x.ndim > 1 and x.flags.c_contiguous and max(np.size(values), indices[0].size) >= _WORTH_FLATTENING:
        places = flat_places(key, x.shape, indices)
        np.add.at(x.reshape(-1), places.reshape(-1), np.broadcast_to(values, places.shape).reshape(-1))
    else:
        np.add.at(x, fill(key, indices), values)
    return x


def _private_copy(x: Any) -> np.ndarray:
    broadcast = type(x) is np.ndarray and 0 in x.strides
    return np.array(x, order="C" if broadcast else "K")


def _surviving(g: Array, x: Any, indices: Sequence[Array], key: Key) -> Array:
    """The part of `g` that belongs to writes which no later write to the same place undid."""
    if not any(map(shape_of, indices)):
        return g
    order = np.arange(math.prod(g.shape)).reshape(g.shape)
    if any(isinstance(index, Traced) for index in indices):
        marks = update(zeros(Spec(shape_of(x), order.dtype)), order, *indices, key=key)
    else:
        marks = _assign(np.empty(shape_of(x), order.dtype), order, *indices, key=key)
    last = gather(marks, *indices, key=key) == order
    return g if type(last) is np.ndarray and last.all() else np.where(last, g, g.dtype.type(0))


def _picked(g: Array, indices: Sequence[Array], key: Key) -> Array:
    return detached(gather(g, *indices, key=key))


def pull_update(g: Array, needed: Flags, operands: Sequence[Any], out: Any, key: Key, erase: Any = None) -> list[Array]:
    x, _, *indices = operands
    to_values = _surviving(_picked(g, indices, key), x, indices, key) if needed[1] else None
    to_base = (erase or update)(g, g.dtype.type(0), *indices, key=key) if needed[0] else None
    return [to_base, to_values, *[None] * len(indices)]


def _pull_scatter_add(g: Array, needed: Flags, operands: Sequence[Any], out: Any, key: Key) -> list[Array]:
    indices = operands[2:]
    return [g if needed[0] else None, _picked(g, indices, key) if needed[1] else None, *[None] * len(indices)]


class Write(IndexMap):
    """`op(x, values, *indices, key=)`: `x` after a write. `values` has no more axes than the selection.

    `in_place` is the same op for a caller that holds the only reference to the buffer of `x`, and gives it up.
    """

    in_place: Write
    keeps_order = True

    def __init__(self, name: str, write: Any, pullback: Any, copies: bool = True) -> None:
        def on_copy(x: Any, *rest: Any, key: Key) -> Any:
            written = write(_private_copy(x), *rest, key=key)
            return written if written.shape else written[()]

        super().__init__(name, on_copy if copies else write, pullback=pullback)
        self.copying: Write = self
        if copies:
            self.in_place = Write(name, write, pullback, copies=False)
            self.in_place.copying = self

    def _find_reads(self, needed: Flags) -> tuple[Flags, bool]:
        return (False, False, *[True] * (len(needed) - 2)), False

    def family_infer(self, *operands: Any, **params: Any) -> Spec:
        x, values, *indices = operands
        shape = _selection_shape(x, indices, params["key"])
        if shape_of(values) not in (shape, ()) and np.broadcast_shapes(shape_of(values), shape) != shape:
            raise ValueError(f"could not broadcast input array from shape {shape_of(values)} into shape {shape}")
        return spec_of(x)

    def family_batch(self, operands: Sequence[Any], mapped: Flags, size: int, **params: Any) -> Array:
        x, values, *indices = operands
        shape = example_shape(x, mapped[0])
        rank = len(select(params["key"], shape, list(map(example_shape, indices, mapped[2:]))).shape)
        key, indices, found, wanted = _batch_key(shape, indices, mapped[2:], size, params["key"])
        if mapped[1] or found != wanted:
            values = raise_rank(with_batch(values, mapped[1], size), rank)
        if found != wanted:
            values = np.moveaxis(values, wanted, found)
        return (self if mapped[0] else self.copying)(with_batch(x, mapped[0], size), values, *indices, key=key)


update = Write("update", _assign, pull_update)
scatter_add = Write("scatter_add", _accumulate, _pull_scatter_add)


def getitem(x: Array, key: Any) -> Array:
    """`x[key]`, also where `x` is a plain array and only the key is traced."""
    entries, indices = split_key(key, shape_of(x))
    return gather(x, *indices, key=entries)


def updated(x: Array, key: Any, values: Any) -> Array:
    """A copy of `x` after `x[key] = values`, where `values` has the dtype of `x`."""
    entries, indices = split_key(key, shape_of(x))
    return update(x, values, *indices, key=entries)


def added_at(x: Array, key: Any, values: Any) -> Array:
    """A copy of `x` after `np.add.at(x, key, values)`, where `values` has the dtype of `x`."""
    entries, indices = split_key(key, shape_of(x))
    return scatter_add(x, values, *indices, key=entries)


def strided_view(x: Array, view: Any) -> Array:
    """What the NumPy function `view` selects of `x`, as a view that sees later writes where `x` is a tensor."""
    if not isinstance(x, Traced):
        return view(x)
    places = view(np.arange(math.prod(x.shape)).reshape(x.shape))
    return x.strided_view(view, lambda whole: gather(whole.reshape(-1), places, key=(INDEX,)))
