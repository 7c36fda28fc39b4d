"""Python's discrete choices as traced values, so that their outcomes need no guard: `int(x)`, `table[i]`, `sorted`.

Each function in `UNGUARDED` takes the ordinary way to make the call first, and falls back on that.
"""

import bisect
import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from types import GeneratorType, SimpleNamespace
from typing import Any

import numpy as np

from autodiff.capture.resolver import Run, resolve
from autodiff.tensor.tensor import Tensor, unwrap
from autodiff.trace.lists import look_up
from autodiff.trace.numbers import as_integer, holds
from autodiff.trace.selection import Selection
from autodiff.trace.slices import is_padded, lengths_of
from autodiff.trace.tracer import Tracer

_PYTHON_NUMBERS = (bool, int, float)
_LONGEST_TABLE = 1024
_MOST_TRACED_ITEMS = 64  # Each lookup stacks them anew.


def is_small(x: float) -> bool:
    return abs(x) < 2**31


def is_weak(x: Any) -> bool:
    return type(x) is Tensor and type(x.value) is Tracer and (x.value.weak or x.is_python)


def _is_real_scalar(x: Any) -> bool:
    return type(x) is Tensor and type(x.value) is Tracer and not x.shape and x.dtype.kind in "fib"


def _number(x: Any) -> Any:
    """A double, a small integer or a flag, as a traced or NumPy scalar; or else None."""
    if type(x) is Tensor and x.is_scalar and type(x.value) is Tracer:
        value: Any = x.value.as_strong()
    elif type(x) in (bool, float, np.bool_, np.float64) or (type(x) in (int, np.int64) and is_small(x)):
        value = np.asarray(x)[()]
    else:
        return None
    return value if value.dtype in (bool, np.int64, np.float64) else None


def _alike(items: Sequence[Any]) -> list[Any] | None:
    """The numbers in `items`, if one value can stand for any of them."""
    values = list(map(_number, items))
    is_mixed = any(x is None for x in values) or len({x.dtype == bool for x in values}) != 1
    return None if is_mixed else values


def _one_of(items: Sequence[Any], value: Any) -> Tensor:
    """`value`, which is one of `items`, as a Python number if they all are."""
    weakness, blur = {type(x) in _PYTHON_NUMBERS or is_weak(x) for x in items}, value.recorder.tracing.blur
    if len(weakness) > 1:
        blur.may_be_weak.add(value.node)
    if value.dtype.kind == "f" and any(type(x) is not float and blur.may_be_integer(x) for x in items):
        blur.note_integer(value.node)
    return Tensor(value.with_weakness(weakness == {True}))


def _keeps_types(x: object) -> bool:
    """Whether `x` is of a trace in which no double may stand for an int."""
    return type(x) is Tracer and not x.recorder.tracing.style.blurs


def _row(items: Sequence[Any]) -> Any:
    """A short sequence of numbers as an array, or None."""
    is_short = len(items) <= (_MOST_TRACED_ITEMS if Tensor in map(type, items) else _LONGEST_TABLE)
    values = _alike(items) if is_short else None
    return None if values is None else np.stack(values)


def measure(array: Any) -> Any:
    """`array`, or for one whose lengths are traced something with its `shape` and `size`."""
    if is_padded(array):
        shape = tuple(x if isinstance(x, int) else Tensor(as_integer(x)) for x in lengths_of(array))
        return SimpleNamespace(shape=shape, size=math.prod(shape))
    if type(chosen := unwrap(array)) is not Selection:
        return array
    count: Any = Tensor(as_integer(np.sum(chosen.mask)))
    return SimpleNamespace(shape=(count, *chosen.row), size=count * math.prod(chosen.row))


def _measured(read: Callable[[Any], Any], run: Run, *args: Any, **kwargs: Any) -> Any:
    is_traced = len(args) == 1 and not kwargs and (is_padded(args[0]) or type(unwrap(args[0])) is Selection)
    return read(measure(args[0])) if is_traced else run(*args, **kwargs)


def _rounded(rounding: np.ufunc, run: Run, *args: Any, **kwargs: Any) -> Any:
    if len(args) != 1 or kwargs or not _is_real_scalar(args[0]):
        return run(*args, **kwargs)
    value = args[0].value.as_strong()
    return Tensor(as_integer(rounding(value) if value.dtype.kind == "f" else value))


def _comparable(items: Sequence[Any]) -> Any:
    """The items as a traced row of doubles, or None. Python would leave a NaN wherever it happened to be."""
    row = _row(items)
    return row if type(row) is Tracer and row.dtype == float and not np.isnan(row).any() else None


def _sorted(run: Run, *args: Any, **kwargs: Any) -> Any:
    if len(args) != 1 or not kwargs.keys() <= {"reverse"} or type(args[0]) not in (list, tuple, GeneratorType):
        return run(*args, **kwargs)
    items = resolve(list)(args[0])
    if any(type(x) is int for x in items) or (row := _comparable(items)) is None:
        return run(items, **kwargs)
    ordered = row[np.argsort(-row if kwargs.get("reverse") else row, kind="stable")]
    return [_one_of(items, ordered[at]) for at in range(len(items))]


def _extreme(builtin: Any, ufunc: np.ufunc, find: Any, run: Run, *args: Any, **kwargs: Any) -> Any:
    """`max` or `min`, which gives one of its arguments: a Python number if they all are."""
    if kwargs or len(args) < 2 or Tensor not in map(type, args) or (values := _alike(args)) is None:
        return _best_by_key(builtin, find, run, *args, **kwargs)
    if all(x.dtype.kind == "i" for x in values):
        return _one_of(args, reduce(ufunc, values))
    if len({x.dtype for x in values}) > 1 and any(_keeps_types(x) for x in values):
        return builtin(*args)
    best = run(*args)
    return _one_of(args, best.value) if type(unwrap(best)) is Tracer and best.dtype == float else best


def _best_by_key(builtin: Any, find: Any, run: Run, *args: Any, **kwargs: Any) -> Any:
    """`max(range(k, n), key=lambda row: abs(a[row, k]))` and the like."""
    is_table = len(args) == 1 and type(args[0]) in (list, tuple, range) and 0 < len(args[0]) <= _LONGEST_TABLE
    if not is_table or kwargs.keys() != {"key"} or kwargs["key"] is None:
        return run(*args, **kwargs)
    items = list(args[0])
    keys = [resolve(kwargs["key"])(x) for x in items]
    row = _comparable(keys)
    best = None if row is None else look_up(items, Tensor(find(row)))
    return items[builtin(range(len(items)), key=keys.__getitem__)] if best is None else best


def _bisected(side: Any, run: Run, *args: Any, **kwargs: Any) -> Any:
    if len(args) != 2 or kwargs or not _is_real_scalar(args[1]):
        return run(*args, **kwargs)
    table, x = unwrap(args[0]), args[1].value.as_strong()
    row = _row(table) if type(table) in (list, tuple) else table
    if type(row) not in (np.ndarray, Tracer) or row.ndim != 1 or not row.dtype == x.dtype == float:
        return run(*args)
    if not holds(np.all(row[:-1] <= row[1:]) & ~np.isnan(x + np.sum(row[:1]))):  # Two searches might differ.
        return run(*args)
    return Tensor(as_integer(np.searchsorted(row, x, side)))


_ROUNDINGS: dict[Any, np.ufunc] = {int: np.trunc, round: np.rint, math.floor: np.floor, math.ceil: np.ceil}
UNGUARDED: dict[int, Run] = {
    **{id(function): partial(_rounded, rounding) for function, rounding in _ROUNDINGS.items()},
    id(len): partial(_measured, lambda x: x.shape[0]),
    id(np.shape): partial(_measured, lambda x: x.shape),
    id(np.size): partial(_measured, lambda x: x.size),
    id(sorted): _sorted,
    id(max): partial(_extreme, max, np.maximum, np.argmax),
    id(min): partial(_extreme, min, np.minimum, np.argmin),
    id(bisect.bisect_left): partial(_bisected, "left"),
    id(bisect.bisect_right): partial(_bisected, "right"),
}
