"""The iterators of traced `for` loops. Unlike Python's own, they can say how many items are left, and give any one.

for i, (a, b) in enumerate(zip(xs, ys))      item k is (k, (xs[k], ys[k])), for a traced k too
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from autodiff.capture.operators import get_item
from autodiff.tensor.tensor import Tensor, View, wrap
from autodiff.trace import lists
from autodiff.trace.integers import bounds, difference
from autodiff.trace.signals import retrace_without
from autodiff.trace.slices import is_padded, lengths_of
from autodiff.trace.state import Fixed
from autodiff.trace.tracer import Tracer

if TYPE_CHECKING:
    from autodiff.trace.tracing import Tracing

Index = int | Tensor  # A tensor stands for an int that is traced.


def as_index(x: object) -> Index:
    """`operator.index(x)`, which stays traced if its value is not known."""
    if type(x) is Tensor and type(x.value) is Tracer and not x.shape and x.dtype.kind in "iu":
        if (known := difference(x, 0)) is not None:
            return known
        return x if x.value.weak else Tensor(x.value.astype(np.int64).with_weakness(True))
    return operator.index(cast(int, x))


def _least(x: Index, y: Index) -> Index:
    low, high = bounds(x, y)
    return x if high <= 0 else y if low >= 0 else as_index(np.minimum(x, y))


def at_least_zero(x: Index) -> Index:
    return x if bounds(x)[0] >= 0 else 0 if bounds(x)[1] <= 0 else as_index(np.maximum(x, 0))


class Range(Fixed):
    """A `range` with traced ends. A `for` loop takes it as it is; anything else gets the real one."""

    def __init__(self, start: Index, stop: Index, step: int) -> None:
        self.start, self.stop, self.step = start, stop, step

    def length(self) -> Index:
        """It may be negative."""
        span = self.stop - self.start if self.step > 0 else self.start - self.stop
        return as_index(span if abs(self.step) == 1 else (span + (abs(self.step) - 1)) // abs(self.step))

    def real(self) -> range:
        return range(self.start, self.stop, self.step)

    def __iter__(self) -> Iterator[int]:
        return iter(self.real())

    def __len__(self) -> int:
        return len(self.real())

    def __getitem__(self, key: Any) -> Any:
        return self.real()[key]

    def __contains__(self, item: object) -> bool:
        return item in self.real()

    def __eq__(self, other: object) -> bool:
        return self.real() == (other.real() if isinstance(other, Range) else other)

    def __hash__(self) -> int:
        return hash(self.real())

    def __repr__(self) -> str:
        return repr(self.real())


def make_range(*ends: object) -> range | Range:
    start, stop, step = map(as_index, (0, *ends, 1) if len(ends) == 1 else (*ends, 1)[:3])
    is_plain = type(start) is int and type(stop) is int
    return range(start, stop, step) if is_plain or not step else Range(start, stop, operator.index(step))


class _Home(Fixed):
    def __init__(self, tracing: Tracing) -> None:
        self.tracing = tracing


class Cursor:
    """Runs through `parts`: sequences, or other cursors that it leads. Those of its subclasses differ in how."""

    def __init__(self, tracing: Tracing, *parts: Any) -> None:
        self.home, self.parts = _Home(tracing), parts
        self.position: Index = 0
        self.spent_at: object = None  # The loop that has taken its items, of which only that knows how many.

    def length(self) -> Index | None:
        """How many items it gives in all, if that can be said."""
        raise NotImplementedError

    def item(self, at: Index) -> object:
        raise NotImplementedError

    def is_worth_rolling(self) -> bool:
        return all(part.is_worth_rolling() for part in self.parts if isinstance(part, Cursor))

    def remaining(self) -> Index | None:
        length = self.length()
        return length if length is None or difference(self.position, 0) == 0 else as_index(length - self.position)

    def ahead(self, offset: Index) -> object:
        """The item that comes after `offset` more."""
        return self.item(offset if type(self.position) is int and not self.position else self.position + offset)

    def spend(self, point: object) -> None:
        self.require_unspent()
        self.spent_at = point
        for part in self.parts:
            if isinstance(part, Cursor):
                part.spend(point)

    def require_unspent(self) -> None:
        if self.spent_at is not None:
            raise retrace_without(self.spent_at)

    def __iter__(self) -> Cursor:
        return self

    def __next__(self) -> object:
        trace = getattr(self.home.tracing.innermost, "trace", None)
        if trace is None:
            return self.pull()
        trace.next_iteration(self)
        try:
            return self.pull()
        except StopIteration:
            trace.exit_loop(self)
            raise

    def pull(self) -> object:
        self.require_unspent()
        item = self.advance()
        self.position += 1
        return item

    def advance(self) -> object:
        low, high = bounds(self.length(), self.position)
        if high <= 0 or low <= 0 and not self.position < self.length():  # type: ignore[operator]
            raise StopIteration
        return self.item(self.position)


class _Opaque(Cursor):
    """Over any other iterator. Its loop is unrolled."""

    def length(self) -> None:
        return None

    def advance(self) -> object:
        self.home.tracing.touch(self.parts)
        return next(self.parts[0])


class _Counting(Cursor):
    def length(self) -> Index:
        [numbers] = self.parts
        return numbers.length() if type(numbers) is Range else len(numbers)

    def item(self, at: Index) -> object:
        [numbers] = self.parts
        scaled = at if numbers.step == 1 else at * numbers.step
        return scaled if type(numbers.start) is int and not numbers.start else numbers.start + scaled

    def is_worth_rolling(self) -> bool:
        return all(abs(end) < 2**61 for end in (self.parts[0].start, self.parts[0].stop) if type(end) is int)


class _Rows(Cursor):
    """Over an array."""

    def length(self) -> Index:
        [array] = self.parts
        return as_index(wrap(lengths_of(array)[0])) if is_padded(array) else len(array)

    def item(self, at: Index) -> object:
        [array] = self.parts
        if type(at) is int and not is_padded(array):
            return array[at]
        with self.home.tracing.innermost.deferring():
            return get_item(array, at)


class _Items(Cursor):
    """Over a list or a tuple."""

    def length(self) -> Index:
        return lists.length(self.parts[0])

    def item(self, at: Index) -> object:
        [items] = self.parts
        found = None if type(at) is int and not lists.is_packed(items) else lists.look_up(items, at)
        return items[at] if found is None else found

    def is_worth_rolling(self) -> bool:
        return lists.is_worth_rolling(self.parts[0])


class _Reversed(Cursor):
    """Over a cursor that nothing else has, and its length."""

    def length(self) -> Index:
        return self.parts[1]

    def item(self, at: Index) -> object:
        return self.parts[0].item(self.parts[1] - 1 - at)


class _Product(Cursor):
    """Over cursors of known lengths that nothing else has. The last runs fastest."""

    def length(self) -> Index:
        return functools.reduce(operator.mul, (part.length() for part in self.parts), 1)

    def item(self, at: Index) -> object:
        items = []
        for part in self.parts[:0:-1]:
            at, place = at // part.length(), at % part.length()
            items.append(part.item(place))
        return self.parts[0].item(at), *reversed(items)


class _Zip(Cursor):
    def remaining(self) -> Index | None:
        return functools.reduce(_least, (part.remaining() for part in self.parts))

    def ahead(self, offset: Index) -> object:
        return tuple([part.ahead(offset) for part in self.parts])

    def advance(self) -> object:
        return tuple([part.pull() for part in self.parts])


def cursor_of(tracing: Tracing, iterable: object) -> Cursor | None:
    """A cursor that can give any item of `iterable`, if there is one."""
    kind = type(iterable)
    if isinstance(iterable, Cursor):
        return None if kind is _Opaque else iterable
    if kind is range or kind is Range:
        return _Counting(tracing, iterable)
    if kind is list or kind is tuple:
        return _Items(tracing, iterable)
    array = cast(np.ndarray, iterable)
    if kind in (Tensor, View, np.ndarray) and array.ndim and array.dtype.kind in "biufc":
        return _Rows(tracing, iterable)
    return None


def opaque(tracing: Tracing, iterator: Iterator[object]) -> Cursor:
    return iterator if isinstance(iterator, Cursor) else _Opaque(tracing, iterator)


def _cursors(tracing: Tracing, iterables: Sequence[object]) -> list[Cursor] | None:
    found = [cursor_of(tracing, x) for x in iterables]
    return cast(list[Cursor], found) if found and all(found) and len(set(map(id, found))) == len(found) else None


def _zip(tracing: Tracing, *iterables: object, strict: bool = False) -> Cursor | None:
    parts = _cursors(tracing, iterables)
    if parts is None or strict and any(difference(x.remaining(), parts[0].remaining()) != 0 for x in parts):
        return None
    return _Zip(tracing, *parts)


def _enumerate(tracing: Tracing, iterable: object, start: object = 0) -> Cursor | None:
    part = cursor_of(tracing, iterable)
    first = as_index(start)
    return part and _Zip(tracing, _Counting(tracing, make_range(first, first + 2**60)), part)


def _reversed(tracing: Tracing, sequence: object, /) -> Cursor | None:
    part = None if isinstance(sequence, Cursor) else cursor_of(tracing, sequence)
    return part and _Reversed(tracing, part, at_least_zero(cast(Index, part.length())))


def _product(tracing: Tracing, *iterables: object, repeat: int = 1) -> Cursor | None:
    is_fixed = all(type(x) in (range, tuple) for x in iterables)  # `product` takes its items at once.
    parts = _cursors(tracing, iterables * repeat) if is_fixed else None
    return parts and _Product(tracing, *parts)  # type: ignore[return-value]


def _ndindex(tracing: Tracing, *shape: Any) -> Cursor | None:
    sizes = shape[0] if len(shape) == 1 and type(shape[0]) is tuple else shape
    return _product(tracing, *map(range, sizes)) if all(type(n) is int and n >= 0 for n in sizes) else None


ITERATORS: dict[int, Callable[..., Cursor | None]] = {
    id(zip): _zip,
    id(enumerate): _enumerate,
    id(reversed): _reversed,
    id(itertools.product): _product,
    id(np.ndindex): _ndindex,
}
"""What makes a cursor in place of each of Python's iterators, where it can."""
