"""Slices whose ends are traced.

    x[i : i + 3, 1]      a view of gather(x, i + arange(3), 1), if the length is always the same

A subscript that is not taken here is left to the tensor, which asks for the ends themselves.
"""

from __future__ import annotations

import operator
from typing import Any, cast

import numpy as np

from autodiff.tensor.links import Link
from autodiff.tensor.tensor import Tensor, View, unwrap
from autodiff.trace.integers import bounds, difference, form_of
from autodiff.trace.selection import Selection
from autodiff.trace.tracer import Tracer
from gradients import INDEX
from gradients.base.indexing import gather


def is_traced_index(x: object) -> bool:
    return type(x) is Tensor and type(x.value) is Tracer and not x.shape and x.dtype.kind in "iu"


def has_traced_slice(key: object) -> bool:
    parts = key if type(key) is tuple else (key,)
    return any(type(x) is slice and (is_traced_index(x.start) or is_traced_index(x.stop)) for x in parts)


def is_traced_key(key: object) -> bool:
    parts = key if type(key) is tuple else (key,)
    return has_traced_slice(key) or any(map(is_traced_index, parts))


def of_plain(array: np.ndarray, key: object) -> Tensor:
    """`array[key]`. A view is read-only, as a write to it could not reach the plain array."""
    whole = Tensor(array)
    whole.setflags(write=False)
    found = subscript(whole, key) if has_traced_slice(key) else None
    return cast(Tensor, whole[key] if found is None else found)


def is_same_view(view: Tensor, value: object) -> bool:
    """Whether these are as in the last step of `x[i : i + 3] += y`, which has already written through `value`."""
    if type(view) is not View or type(value) is not View or value.parent is not view.parent:
        return False
    return getattr(view.link.read, "places", 0) == getattr(getattr(value.link, "read", 0), "places", 1)


def leading(array: Tensor, count: Tensor) -> Tensor:
    """A copy of `array[:count]`, where `count` is traced and within the array."""
    return Tensor(Selection.of(array.value, np.arange(len(array)) < count.value.as_strong()))


def subscript(array: Tensor, key: object) -> Tensor | None:
    """The view `array[key]`, for a key of ints, slices and new axes."""
    parts = list(key) if type(key) is tuple else [key]
    if not all(x is None or x is ... or type(x) in (int, np.int64, slice) or is_traced_index(x) for x in parts):
        return None
    spare = array.ndim - sum(x is not None and x is not ... for x in parts)
    dots = [at for at, x in enumerate(parts) if x is ...]
    if spare < 0 or len(dots) > 1:
        return None
    at = dots[0] if dots else len(parts)
    parts[at : at + 1] = [slice(None)] * spare
    view = _windows(array, [x for x in parts if x is not None])
    new_axes = tuple(None if x is None else slice(None) for x in parts if x is None or type(x) is slice)
    return view if view is None or None not in new_axes else cast(Tensor, view[new_axes])


def _windows(array: Tensor, parts: list[Any]) -> Tensor | None:
    """All the axes from the first that is indexed to the last get an index, so that NumPy leaves them in place."""
    indexed = [at for at, x in enumerate(parts) if type(x) is not slice or has_traced_slice(x)]
    first, last = indexed[0], indexed[-1] + 1
    rows = [
        _window(x, size) if type(x) is slice else _strong(x) for x, size in zip(parts[first:last], array.shape[first:])
    ]
    if any(row is None for row in rows):
        return None
    indices, like, rank = [], [], 0
    for row in reversed(rows):
        indices.append(row.reshape(row.shape + (1,) * rank) if row.shape and rank else row)
        like.append(slice(row.shape[0]) if row.shape else 0)
        rank += bool(row.shape)
    key, operands = (*parts[:first], *[INDEX] * len(rows), *parts[last:]), tuple(indices[::-1])

    def read(whole: Any) -> Any:
        return gather(whole, *operands, key=key)

    read.places = [(*map(_identity, (x.start, x.stop, x.step)),) if type(x) is slice else _identity(x) for x in parts]  # type: ignore[attr-defined]
    link = Link(
        read,
        lambda layout: layout[(*parts[:first], *like[::-1], *parts[last:])],
        lambda parent, new: parent.write(key, operands, new),
    )
    return View(array, link, {}, link(array.value))


def _identity(index: object) -> object:
    """What is equal for two indices only if they are."""
    if not is_traced_index(index):
        return index if index is None else operator.index(cast(int, index))
    terms, offset = form_of(index)
    return {id(atom): factor for atom, factor in terms.items()}, offset


def _strong(index: object) -> Any:
    value = unwrap(index)
    return value.as_strong() if type(value) is Tracer else np.int64(value)


def _window(part: slice, size: int) -> Any:
    """The places that `part` selects on an axis of `size`, if there are always as many."""
    if not has_traced_slice(part):
        return np.arange(size)[part]
    step = 1 if part.step is None else part.step.__index__()
    if part.start is None or part.stop is None or not step or (span := difference(part.stop, part.start)) is None:
        return None
    count = len(range(0, span, step))
    start, (low, high) = _strong(part.start), bounds(part.start)
    if max(high, high + span) < 0:
        start, low, high = start + size, low + size, high + size
    least, most = max(0, -span), size - max(span, 0) - (step < 0)
    if not count or least > most or high < least or low > most:
        return None
    # Past either end a slice would wrap round or be cut short.
    if (low < least or high > most) and not ((start >= least) & (start <= most)).assume(True):
        return None
    return start + np.arange(0, span, step)
