"""Python's builtins on sequences, done so that the loops around and within them can be traced once.

range(n), zip(a, b)       give a `Range` and a `Cursor`
sum(f(x) for x in xs)     runs the generator's loop with each item added on the spot
np.array(ys), len(ys)     read the tables of a packed list
"""

from __future__ import annotations

import inspect
import math
import operator
from collections.abc import Callable
from types import GeneratorType
from typing import TYPE_CHECKING, Any, cast

import numpy as np

import gradients
from autodiff.capture.origins import package_of
from autodiff.capture.resolver import resolve
from autodiff.capture.resumable import driver_of
from autodiff.capture.twins import is_twin
from autodiff.tensor.tensor import Tensor, View
from autodiff.trace import cursors, lists
from autodiff.trace.integers import difference
from autodiff.trace.numbers import holds
from autodiff.trace.slices import is_traced_index
from autodiff.trace.tracer import Tracer

if TYPE_CHECKING:
    from autodiff.trace.tracing import Tracing

AS_USUAL = object()
_LONG = 32  # Shorter arrays are added up as Python would.
_TAKE_ALL = {id(f) for f in (list, tuple, max, min, sorted, math.fsum, math.prod)}
_LEAVE_ALONE = {id(f) for f in (isinstance, type, id, callable, hasattr, getattr, setattr, object.__setattr__)}
_ARRAY_MAKERS = {id(np.array), id(np.asarray), id(np.asanyarray)}


def _concatenate(rows: Tensor, axis: int | None = 0, **options: object) -> Tensor | None:
    return None if axis != 0 or options or rows.ndim < 2 else rows.reshape(-1, *rows.shape[2:])


# What each gives for the array of a list's items, so that it need not take that apart into rows again.
_JOINERS: dict[int, Callable[..., Tensor | None]] = {
    id(np.stack): lambda rows, axis=0, **options: None if options else np.moveaxis(rows, 0, axis) if axis else rows,
    id(np.concatenate): _concatenate,
    id(np.vstack): lambda rows, **options: None if options else rows if rows.ndim == 2 else _concatenate(rows),
    id(np.hstack): lambda rows, **options: None if options or rows.ndim > 2 else rows.reshape(-1),
    id(np.column_stack): lambda rows: rows.T if rows.ndim == 2 else None,
}


class _Total:
    def __init__(self, start: object) -> None:
        self.total = start

    def __call__(self, item: object) -> None:
        self.total = resolve(operator.add)(self.total, item)


def call(
    tracing: Tracing, function: Any, args: tuple[Any, ...], kwargs: dict[str, object]
) -> tuple[Any, tuple[Any, ...]]:
    """The result of a call; or `AS_USUAL`, and the arguments with which it is then to be made."""
    key = id(function)
    owner: Any = getattr(function, "__self__", None)
    if function is range and Tensor in map(type, args) and 0 < len(args) < 4:
        return cursors.make_range(*args), args
    is_counting = function is np.arange and 0 < len(args) < 4 and not kwargs and any(map(is_traced_index, args))
    if is_counting and all(type(x) is int or is_traced_index(x) for x in args):
        return _arange(cursors.make_range(*args)), args
    if key in _LEAVE_ALONE or type(owner) is list and function.__name__ == "append":
        return AS_USUAL, args
    if key in cursors.ITERATORS and (cursor := _cursor(tracing, function, args, kwargs)) is not None:
        return cursor, args
    tracing.touch([function, owner, *args, *kwargs.values()])
    first: Any = args[0] if args else None
    if type(first) is cursors.Range and function is len:
        return cursors.at_least_zero(first.length()), args
    if _is_new_generator(first):
        if function is sum and len(args) + len(kwargs) <= 2 and kwargs.keys() <= {"start"}:
            _drain(tracing, first, total := _Total([*args[1:], *kwargs.values(), 0][0]))
            return total.total, args
        if key in _TAKE_ALL and len(args) == 1:
            _drain(tracing, first, (items := list[object]()).append)
            if function is list and not kwargs:
                return items, args
            first, args = items, (items,)
    if function is sum and len(args) == 1 and not kwargs and _is_long_array(first):
        return np.sum(first, axis=0), args
    if cursors.Range in map(type, args):
        args = tuple(x.real() if type(x) is cursors.Range else x for x in args)
    if not tracing.has_packed:
        return AS_USUAL, args
    if lists.is_packed(first) and len(args) == 1 and not kwargs and (result := _of_packed(function, first)) is not None:
        return result, args
    if (
        lists.is_packed(owner)
        and function.__name__ in ("extend", "copy")
        or function is operator.iadd
        and type(first) is list
    ):
        if function.__name__ == "copy":
            return lists.look_up(owner, slice(None)) or AS_USUAL, args
        owner, rest = None, args[function is operator.iadd :]
        lists.unpack_within(x for x in rest if lists.is_packed(x))
        return AS_USUAL, args
    array = lists.as_array(first) if key in _JOINERS and lists.is_packed(first) else None
    if array is not None and (joined := _JOINERS[key](array, *args[1:], **kwargs)) is not None:
        return joined.copy() if type(joined) is View else joined, args
    is_numpys = type(function) is np.ufunc or package_of(function) == "numpy"
    if key in _ARRAY_MAKERS or is_numpys and gradients.find(function) is not None:
        args = tuple(map(_as_array, args))
    lists.unpack_within([owner, *args, *kwargs.values()])
    return AS_USUAL, args


def _arange(numbers: range | cursors.Range) -> Tensor:
    if type(numbers) is cursors.Range and (span := difference(numbers.stop, numbers.start)) is not None:
        return Tensor(cast(Tensor, numbers.start).value.as_strong() + np.arange(0, span, numbers.step))
    return Tensor(np.arange(*map(operator.index, (numbers.start, numbers.stop, numbers.step))))


def _cursor(
    tracing: Tracing, function: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object]
) -> cursors.Cursor | None:
    try:
        return cursors.ITERATORS[id(function)](tracing, *args, **kwargs)
    except TypeError:  # The real one has the right message.
        return None


def _is_new_generator(x: object) -> bool:
    return type(x) is GeneratorType and is_twin(x.gi_code) and inspect.getgeneratorstate(x) == inspect.GEN_CREATED


def _drain(tracing: Tracing, generator: Any, sink: Callable[[object], None]) -> None:
    """The generator's driver hands its items to `sink` with no `yield`, where it can."""
    frame = generator.gi_frame
    tracing.sinks[frame] = sink
    if (driver := driver_of(frame)) is not None:
        driver.sink = sink
    try:
        for item in generator:
            sink(item)
    finally:
        tracing.sinks.pop(frame, None)


def _is_long_array(x: Any) -> bool:
    is_traced = type(x) in (Tensor, View) and type(x.value) is Tracer
    return bool(is_traced and x.dtype.kind in "fc" and x.ndim and len(x) > _LONG)


def _as_array(x: Any) -> object:
    """`x` as NumPy would take it, with arrays for the packed lists in it."""
    if lists.is_packed(x):
        return x if (array := lists.as_array(x)) is None else array
    has_packed = type(x) in (list, tuple) and len(x) <= _LONG and any(map(lists.is_packed, x))
    return type(x)(map(_as_array, x)) if has_packed else x


def _of_packed(function: Callable[..., object], items: list[object]) -> object:
    """`function(items)`, if that needs no unpacking."""
    if function is len:
        return lists.length(items)
    if id(function) in _ARRAY_MAKERS:
        return lists.as_array(items)
    if function is list:
        return lists.look_up(items, slice(None))
    if not any(function is x for x in (sum, math.fsum, max, min)) or (rows := lists.rows_of(items)) is None:
        return None
    [kind, *_] = rows.layout.kinds
    if rows.layout.nesting is not None or kind.dtype.kind not in "fi" or kind.is_array and function is not sum:
        return None
    if (array := lists.as_array(items)) is None or kind.weak and kind.dtype.kind == "i" and function is math.fsum:
        return None
    if function is max or function is min:
        # Python would pass over a NaN.
        result = (np.max if function is max else np.min)(array)
        if not holds(~np.isnan(result.value)):
            return None
    else:
        result = np.sum(array, axis=0)
    return kind.handle(kind.marked(result.value, result.may_vary()))
