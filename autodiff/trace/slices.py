"""Subscripts with traced ends, as windows of the array that they are taken from.

    row = a[i, k:]       read_window(a, i, k, n - k)         a view, whose value is `Padded`
    row[1:] -= y         update_window(a, ..., i, k + 1, n - k - 1)

A subscript of such a view goes straight to the array, so it costs what its own entries do.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np

from autodiff.graph.windows import Span, read_window, update_window
from autodiff.tensor.links import Link
from autodiff.tensor.tensor import Tensor, View, unwrap
from autodiff.trace import active
from autodiff.trace.integers import bounds, difference
from autodiff.trace.numbers import holds
from autodiff.trace.padded import ALL, Counts, Padded, aligned, padded
from autodiff.trace.tracer import Tracer
from gradients import INDEX
from gradients.arrays import as_array
from gradients.base import arithmetic
from gradients.base.indexing import gather, update
from gradients.base.selection import where
from gradients.keys import Key
from gradients.traced import Array, Shape

if TYPE_CHECKING:
    from autodiff.trace.recorder import Recorder
    from autodiff.trace.tracing import Tracing

_SHORT = 4  # So many entries are read one by one, which a loop can do for many passes at once.
Integer = int | Tracer


class Run(NamedTuple):
    """`length` entries of an axis, `step` apart from `start`. There are never more than `most`."""

    start: Integer
    length: Integer
    step: int
    most: int


Place = tuple[Run | Integer, ...]
"""What a view takes along each axis of its array."""


def is_traced_index(x: object) -> bool:
    return type(x) is Tensor and type(x.value) is Tracer and not x.shape and x.dtype.kind in "iu"


def has_traced_slice(key: object) -> bool:
    parts = key if type(key) is tuple else (key,)
    return any(type(x) is slice and (is_traced_index(x.start) or is_traced_index(x.stop)) for x in parts)


def is_traced_key(key: object) -> bool:
    parts = key if type(key) is tuple else (key,)
    return has_traced_slice(key) or has_padded_index(key) or any(map(is_traced_index, parts))


def is_handled(array: Tensor, key: object) -> bool:
    """Whether the tensor itself would have to look at traced numbers for this subscript, or would take a long way."""
    return array.is_padded or window_of(array) is not None or has_traced_slice(key) or has_padded_index(key)


def integer(x: object) -> Integer:
    """An index as an int if its value is known, and else as a traced int64."""
    value = unwrap(x)
    if type(value) is not Tracer or value.shape or value.dtype.kind not in "iu":
        return operator.index(cast(int, value))
    known = difference(value, 0)
    return arithmetic.cast(value.as_strong(), np.int64) if known is None else known


def as_counts(lengths: Sequence[Integer]) -> Counts:
    return tuple(x if isinstance(x, Tracer) else None for x in lengths)


def _plus(x: Integer, y: Integer, times: int = 1) -> Integer:
    if type(y) is int and not y:
        return x
    scaled = y if times == 1 else y * times
    return integer(scaled if type(x) is int and not x else x - y if times == -1 else x + scaled)


def at_least(x: Integer, limit: Integer) -> Integer:
    low, high = bounds(x, limit)
    return x if low >= 0 else limit if high <= 0 else integer(np.maximum(x, limit))


def _at_most(x: Integer, limit: Integer) -> Integer:
    low, high = bounds(x, limit)
    return x if high <= 0 else limit if low >= 0 else integer(np.minimum(x, limit))


def _from_the_end(x: Integer, length: Integer) -> Integer:
    low, high = bounds(x)
    return x if low >= 0 else _plus(x, length) if high < 0 else integer(where(x < 0, x + length, x))


def _sliced(run: Run, part: slice) -> Run:
    """As `range(...)[part]`."""
    step = 1 if part.step is None else operator.index(part.step)
    if not step:
        raise ValueError("slice step cannot be zero")
    if (whole := _whole_window(run, part, step)) is not None:
        return whole
    low, high = (0, run.length) if step > 0 else (-1, _plus(run.length, -1))
    start, stop = (
        usual if end is None else _at_most(at_least(_from_the_end(integer(end), run.length), low), high)
        for end, usual in zip((part.start, part.stop), (low, high) if step > 0 else (high, low))
    )
    span = at_least(_plus(stop, start, -1) if step > 0 else _plus(start, stop, -1), 0)
    length = span if abs(step) == 1 else integer((span + (abs(step) - 1)) // abs(step))
    most = int(min(-(-run.most // abs(step)), bounds(length)[1]))
    return Run(_plus(run.start, start, run.step), length if most else 0, run.step * step, most)


def _whole_window(run: Run, part: slice, step: int) -> Run | None:
    """A slice whose ends are always as far apart, unless it is likely to be cut short. A guard says if it ever is."""
    if part.start is None or part.stop is None or not has_traced_slice(part):
        return None
    start, span = integer(part.start), difference(part.stop, part.start)
    if span is None or not 0 < (length := len(range(0, span, step))) <= -(-run.most // abs(step)):
        return None
    if bounds(start)[1] + max(span, 0) < 0:
        start = _plus(start, run.length)
    least, most = max(0, -span), _plus(run.length, -max(span, 0) - (step < 0))
    low, high = bounds(start, least)[0], bounds(start, most)[1]
    if low < 0 or high > 0:
        # A counter takes all the values in its range, unless a branch keeps some from getting here.
        is_cut = math.isfinite(low + high) and all(x.condition is None for x in innermost().within())
        if is_cut or not innermost().tracing.style.hopeful or not holds((start >= least) & (start <= most)):
            return None
    return Run(_plus(run.start, start, run.step), length, run.step * step, length)


def innermost() -> Recorder:
    return cast("Tracing", active.get()).innermost


def _picked(run: Run, index: Integer, extent: int) -> Integer | None:
    """The place of one entry. None if it does not exist."""
    if _is_whole(run, extent):
        return index if type(index) is not int or -extent <= index < extent else None
    index = _from_the_end(index, run.length)
    if (
        bounds(index)[0] < 0
        and not holds(index >= 0)
        or bounds(index, run.length)[1] >= 0
        and not holds(index < run.length)
    ):
        return None
    return _plus(run.start, index, run.step)


def _is_whole(run: Run, extent: int) -> bool:
    return type(run.start) is type(run.length) is int and run[:3] == (0, extent, 1)


class Window:
    """The way from an array to a view of it. `key` is the subscript that made the view from `owner`."""

    def __init__(self, place: Place, owner: Tensor, key: object) -> None:
        self.place, self.owner, self.key = place, owner, key
        runs = [x for x in place if type(x) is Run]
        self.counts = as_counts([x.length for x in runs])
        self.sizes = tuple(x.most for x in runs)
        self._latest: tuple[object, ...] = (None, None, None)

    def _operands(self) -> tuple[list[Array], Key]:
        operands: list[Integer] = []
        key: list[object] = []
        for entry in self.place:
            if not isinstance(entry, Run):
                key.append(entry if type(entry) is int else INDEX)
                operands += [] if type(entry) is int else [entry]
            elif type(entry.start) is type(entry.length) is int:
                stop = entry.start + entry.length * entry.step
                key.append(slice(entry.start, stop if stop >= 0 else None, entry.step) if entry.length else slice(0))
            else:
                key.append(Span(entry.most, entry.step) if entry.most else slice(0))
                operands += [entry.start, entry.length] if entry.most else []
        return [np.int64(x) if type(x) is int else x for x in operands], tuple(key)

    def __call__(self, whole: Array) -> Array:
        recorder = innermost()
        if self._latest[0] is not whole or self._latest[1] is not recorder:  # A view is read again at each use.
            data = recorder.own(whole.data if type(whole) is Padded else whole)
            self._latest = whole, recorder, padded(self._read(data), self.counts)
        return self._latest[2]

    def _read(self, data: Tracer) -> Tracer:
        indices, key = self._operands()
        spans = [at for at, entry in enumerate(key) if type(entry) is Span]
        run = cast(Run, self.place[spans[0]]) if len(spans) == 1 else None
        if run is None or type(run.length) is not int or run.length > _SHORT:
            return cast(Tracer, (read_window if spans else gather)(data, *indices, key=key))
        before, after = self.place[: spans[0]], self.place[spans[0] + 1 :]
        places = [(*before, _plus(run.start, at * run.step), *after) for at in range(run.length)]
        axis = sum(type(entry) is Run for entry in before)
        return cast(Tracer, np.stack([Window(place, self.owner, None)._read(data) for place in places], axis))

    def layout(self, whole: np.ndarray) -> np.ndarray:
        return cast(np.ndarray, whole[(*(slice(int(x.length)) if type(x) is Run else 0 for x in self.place), ...)])

    def write(self, parent: Tensor, new: Array) -> None:
        whole, (indices, key) = parent.value, self._operands()
        data = innermost().own(whole.data if type(whole) is Padded else whole)
        values = fitted(new, data, self.counts, self.sizes)
        if values is None:  # NumPy has the error, or a length of 1 broadcasts.
            lengths = tuple(size if count is None else int(count) for count, size in zip(self.counts, self.sizes))
            values = np.pad(
                np.broadcast_to(new.as_strong() if type(new) is Padded else new, lengths),
                [(0, size - length) for size, length in zip(self.sizes, lengths)],
            )
        data = (update_window if Span in map(type, key) else update)(data, values, *indices, key=key)
        parent.overwrite(Padded(data, whole.counts) if type(whole) is Padded else data)


def fitted(new: Array, like: Tracer, counts: Sequence[Tracer | None], sizes: Shape) -> Array:
    """`new` as the values for entries of `like` with these counts and sizes; or None, if it has other lengths."""
    if new.ndim > len(sizes):
        return None
    new = arithmetic.cast(new.as_strong() if type(new) is Tracer else new, like.dtype)
    if not sizes:
        return new
    template = padded(like.recorder.own(np.broadcast_to(False, sizes)), counts)
    if (common := aligned([template, new])) is None:
        return None
    (own, values), found = common
    if np.broadcast_shapes(own.shape, values.shape) != own.shape or any(
        x is None and y is not None for x, y in zip(counts, found)
    ):
        return None
    if own.shape == sizes:
        return values
    return np.pad(np.broadcast_to(values, own.shape), [(0, size - cut) for size, cut in zip(sizes, own.shape)])


def window_of(x: object) -> Window | None:
    return x.link.read if type(x) is View and type(x.link) is Link and type(x.link.read) is Window else None


def is_padded(x: object) -> bool:
    return type(x) in (Tensor, View) and cast(Tensor, x).is_padded


def lengths_of(x: Tensor) -> tuple[Integer, ...]:
    if (window := window_of(x)) is not None:
        return tuple(entry.length for entry in window.place if type(entry) is Run)
    return x.value.lengths if is_padded(x) else x.shape


def is_index(x: object) -> bool:
    return is_traced_index(x) or type(x) is int or issubclass(type(x), np.integer)


def spelt_out(key: object, rank: int) -> list[object] | None:
    """The parts of `key`, with slices for its dots and for the axes that it leaves out."""
    parts = list(key) if type(key) is tuple else [key]
    spare = rank - sum(x is not None and x is not ... for x in parts)
    dots = [at for at, x in enumerate(parts) if x is ...]
    if spare < 0 or len(dots) > 1:
        return None
    at = dots[0] if dots else len(parts)
    parts[at : at + 1] = [ALL] * spare
    return parts


def _located(array: Tensor, key: object) -> tuple[Tensor, Window, Key] | None:
    """The array of which `array[key]` is a view, the way to it, and the key that then adds its new axes."""
    parts = spelt_out(key, array.ndim)
    if parts is None or not all(x is None or type(x) is slice or is_index(x) for x in parts):
        return None
    window = window_of(array)
    parent = array if window is None else cast(View, array).parent
    whole = parent.value
    if type(whole) not in (Tracer, Padded, np.ndarray):
        return None
    extents = whole.data.shape if type(whole) is Padded else whole.shape
    before = (
        [Run(0, length, 1, most) for length, most in zip(lengths_of(parent), extents)]
        if window is None
        else window.place
    )
    supply, place = iter([x for x in parts if x is not None]), list[Run | Integer]()
    for entry, extent in zip(before, extents):
        if not isinstance(entry, Run):
            place.append(entry)
        elif type(part := next(supply)) is slice:
            place.append(_sliced(entry, part))
        elif (index := _picked(entry, integer(part), extent)) is None:
            return None
        else:
            place.append(index)
    return parent, Window(tuple(place), array, key), tuple(x and ALL for x in parts if x is None or type(x) is slice)


def subscript(array: Tensor, key: object) -> Tensor | None:
    """`array[key]`, or None for a key that is not of ints, slices and new axes."""
    if (located := _located(array, key)) is None:
        return None
    parent, window, new_axes = located
    if not new_axes:
        return None if any(x is ... for x in (key if type(key) is tuple else [key])) else Tensor(window(parent.value))
    view = View.of_padded(parent, Link(window, window.layout, window.write, is_fixed=False), {})
    return View.of_padded(view, gather, {"key": new_axes}) if None in new_axes else view


def leading(array: Tensor, count: Tensor) -> Tensor:
    """A copy of `array[:count]`."""
    return Tensor(cast(Tensor, subscript(array, slice(count))).value)


def assign(array: Tensor, key: object, new: object) -> bool:
    """Do `array[key] = new`, if `subscript` knows such a key."""
    if (window := window_of(new)) is not None and window.owner is array and window.key is key:
        return True  # The last step of `x[key] += y`, which has already written through the view.
    if (located := _located(array, key)) is None or None in located[2]:
        return False
    located[1].write(located[0], unwrap(as_array(new)))
    return True


def has_padded_index(key: object) -> bool:
    return any(map(is_padded, key if type(key) is tuple else [key]))
