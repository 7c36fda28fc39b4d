"""NumPy's functions on padded arrays, and those that make an array of a traced length.

Each gives None for a call that it does not know, which then takes its usual way and asks for the lengths.
"""

from __future__ import annotations

import inspect
import math
import sys
from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any, cast

import numpy as np

from autodiff.graph.windows import Span, iota, update_window
from autodiff.tensor.tensor import Tensor, View, unwrap, wrap
from autodiff.trace import active
from autodiff.trace.integers import bounds
from autodiff.trace.numbers import holds
from autodiff.trace.padded import ALL, STAND_INS, Padded, masked, padded
from autodiff.trace.slices import Integer, add_at, at_least, integer, is_padded, lengths_of, subscript
from autodiff.trace.tracer import Tracer
from gradients import Spec, find
from gradients.arrays import as_array
from gradients.base import arithmetic
from gradients.base.products import matmul
from gradients.base.reductions import as_axes
from gradients.traced import Array, zeros

StandIn = Callable[..., Array]
DONE = object()  # In place of a result that is None.
_LARGEST_MADE = 2**26  # Entries. A looser bound on a new array's size is no use.


def _if_it_binds(stand_in: StandIn) -> StandIn:
    signature = inspect.signature(stand_in)

    @wraps(stand_in)
    def call(*args: object, **kwargs: object) -> Array:
        try:
            signature.bind(*args, **kwargs)
        except TypeError:
            return None
        return stand_in(*args, **kwargs)

    return call


# On values


def _reduction(name: str, function: StandIn, x: Array, axis: Any = None, *, keepdims: bool = False) -> Array:
    if type(x) is not Padded or name.startswith("arg") and axis is None and x.ndim > 1:
        return None
    return x.reduced(name, lambda data: function(data, axis=axis, keepdims=keepdims), as_axes(axis, x.ndim), keepdims)


def _entries(x: Padded, axis: Any, like: Array) -> Array:
    """How many entries a reduction takes, in the precision of `like`."""
    count = math.prod(x.lengths[at] for at in as_axes(axis, x.ndim))
    return count if type(count) is int else arithmetic.cast(count, np.finfo(like.dtype).dtype)


def _mean(x: Padded, axis: Any = None, *, keepdims: bool = False) -> Array:
    total = np.sum(x if x.dtype.kind in "fc" else arithmetic.cast(x, float), axis, keepdims=keepdims)
    return total / _entries(x, axis, total)


def _variance(x: Padded, axis: Any = None, *, ddof: int = 0, keepdims: bool = False) -> Array:
    if x.dtype.kind != "f":
        return None
    total = np.sum((x - _mean(x, axis, keepdims=True)) ** 2, axis, keepdims=keepdims)
    return total / np.maximum(_entries(x, axis, total) - ddof, 0).astype(x.dtype)


def _deviation(x: Padded, axis: Any = None, *, ddof: int = 0, keepdims: bool = False) -> Array:
    if x.dtype.kind != "f" or len(as_axes(axis, x.ndim)) > 2:
        return None
    length = _norm(x - _mean(x, axis, keepdims=True), None, axis, keepdims)  # It has the same kink at zero.
    return length / np.sqrt(np.maximum(_entries(x, axis, length) - ddof, 0)).astype(x.dtype)


def _norm(x: Padded, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Array:
    is_of_vectors = len(as_axes(axis, x.ndim)) == 1
    if not (ord is None or is_of_vectors and ord in (1, 2, np.inf) or not is_of_vectors and ord == "fro"):
        return None
    return x.reduced("sum", lambda data: np.linalg.norm(data, ord, axis, keepdims), as_axes(axis, x.ndim), keepdims)


def _log_sum_exp(x: Padded, axis: Any = None, *, keepdims: bool = False) -> Array:
    logsumexp = find(sys.modules["scipy.special"].logsumexp).call
    return _reduction("max", logsumexp, x, axis, keepdims=keepdims) if x.dtype.kind == "f" else None


def _running(function: StandIn, x: Padded, axis: int | None = None) -> Array:
    if axis is None and x.ndim > 1:
        return None
    axes = as_axes(axis, x.ndim)
    found = Padded(function(x.masked(function is np.cumprod, axes), axes[0]), x.counts)
    return Padded(found.masked(0, axes), x.counts)


def _dot(x: Array, y: Array) -> Array:
    x, y = as_array(x), as_array(y)
    return matmul(x, y) if x.ndim in (1, 2) and y.ndim in (1, 2) else None


def _of_vectors(function: Callable[[Array, Array], Array], x: Array, y: Array) -> Array:
    x, y = as_array(x), as_array(y)
    return function(x, y) if x.ndim == y.ndim == 1 else None


def _outer(x: Array, y: Array) -> Array:
    return (x.picked((ALL, None)) if type(x) is Padded else x[:, None]) * y


def _concatenated(arrays: Sequence[Array], axis: int = 0) -> Array:
    pieces = [unwrap(as_array(x)) for x in arrays]
    data = [x.data if type(x) is Padded else x for x in pieces]
    others = [x.counts[1:] for x in pieces if type(x) is Padded]
    if axis != 0 or any(count is not None for counts in others for count in counts):
        return None
    if not all(x.shape for x in data) or len({x.shape[1:] for x in data}) > 1:
        return None
    dtype, row = np.result_type(*[x.dtype for x in data]), data[0].shape[1:]
    lengths = [x.lengths[0] if type(x) is Padded else len(x) for x in pieces]
    size = max(int(min(sum(map(len, data)), bounds(sum(lengths))[1])), *map(len, data))
    joined, start = _own(zeros(Spec((size, *row), dtype))), cast(Integer, 0)
    for length, values in zip(lengths, data):
        if len(values):
            key = (Span(len(values)), *[ALL] * len(row))
            joined = update_window(joined, arithmetic.cast(values, dtype), *map(_own, (start, length)), key=key)
        start = integer(start + length)
    counts = (cast(Tracer, start), *[None] * len(row))
    return Padded(masked(joined, counts, joined.shape), counts)


def _flat_pieces(*pieces: Array) -> Array:
    arrays = [unwrap(as_array(x)) for x in pieces]
    return _concatenated([x if x.ndim else x[None] for x in arrays]) if all(x.ndim <= 1 for x in arrays) else None


def _own(value: Array) -> Tracer:
    return cast(Tracer, cast(Any, active.get()).innermost.own(np.int64(value) if type(value) is int else value))


def _like(fill: object, x: Padded, dtype: Any = None) -> Array:
    return _filled(x.lengths, fill, x.dtype if dtype is None else dtype)


_REDUCTIONS = {np.sum: "sum", np.prod: "prod", np.argmax: "argmax", np.argmin: "argmin"}
_REDUCTIONS |= {np.max: "max", np.amax: "max", np.min: "min", np.amin: "min"}
_ON_VALUES: dict[object, StandIn] = {
    **{function: partial(_reduction, name, function) for function, name in _REDUCTIONS.items()},
    np.mean: _mean,
    np.var: _variance,
    np.std: _deviation,
    np.linalg.norm: _norm,
    "scipy.special.logsumexp": _log_sum_exp,
    np.cumsum: partial(_running, np.cumsum),
    np.cumprod: partial(_running, np.cumprod),
    np.dot: _dot,
    np.inner: partial(_of_vectors, matmul),
    np.vdot: partial(_of_vectors, lambda x, y: matmul(x.conjugate(), y)),
    np.outer: partial(_of_vectors, _outer),
    np.concatenate: _concatenated,
    np.hstack: lambda arrays: _flat_pieces(*arrays),
    np.append: lambda array, values: _flat_pieces(array, values),
}
STAND_INS.update({function: _if_it_binds(stand_in) for function, stand_in in _ON_VALUES.items()})


# On what the program holds


def _filled(shape: object, fill: object, dtype: Any = None) -> Array:
    lengths = [integer(x) for x in (shape if type(shape) in (tuple, list) else [shape])]  # type: ignore[attr-defined]
    sizes = [bounds(x)[1] for x in lengths]
    fill = unwrap(as_array(fill))
    if all(type(x) is int for x in lengths) or not 0 < min(sizes) <= math.prod(sizes) <= _LARGEST_MADE or fill.ndim:
        return None
    if not all(bounds(x)[0] >= 0 or holds(x >= 0) for x in lengths):
        return None
    counts, sizes = [None if type(x) is int else x for x in lengths], tuple(map(int, sizes))
    data = np.broadcast_to(fill if dtype is None else arithmetic.cast(fill, dtype), sizes)
    return padded(masked(data, counts, sizes) if type(data) is Tracer else _own(data), counts)


def _range(start: object, stop: object = None, step: int = 1, *, dtype: Any = None) -> Array:
    ends = (0, start) if stop is None else (start, stop)
    if type(step) is not int or not step or any(as_array(x).dtype.kind != "i" or as_array(x).ndim for x in ends):
        return None
    first, last = map(integer, ends)
    span = integer(last - first if step > 0 else first - last)
    count = at_least(span if abs(step) == 1 else integer((span + (abs(step) - 1)) // abs(step)), 0)
    if not 0 < (size := bounds(count)[1]) <= _LARGEST_MADE or type(count) is int:
        return None
    numbers = first + step * iota(count, length=int(size))
    return padded(numbers if dtype is None else arithmetic.cast(numbers, dtype), [count])


def _identity(size: object, *, dtype: Any = float) -> Array:
    numbers = _range(size)
    return None if numbers is None else arithmetic.cast(numbers.picked((ALL, None)) == numbers, dtype)


def _copied(x: Tensor, dtype: Any = None) -> Array:
    return x.value if dtype is None else arithmetic.cast(x.value, dtype)


def _flipped(x: Tensor, axis: Any = None) -> Array:
    return subscript(x, tuple(slice(None, None, -1) if at in as_axes(axis, x.ndim) else ALL for at in range(x.ndim)))


def _differences(x: Tensor, n: int = 1, axis: int = -1) -> Array:
    if x.dtype == bool or n < 0:
        return None
    leading = (ALL,) * as_axes(axis, x.ndim)[0]
    for _ in range(n):
        later, earlier = (cast(Tensor, subscript(x, (*leading, part))) for part in (slice(1, None), slice(-1)))
        x = later - earlier
    return x


def _best(function: StandIn, x: Tensor) -> Array:
    """Python's `max` or `min`, which would pass over a NaN."""
    return found if x.ndim == 1 and holds(~np.isnan(found := function(x.value))) else None


def _sum(x: Tensor) -> Array:
    """Python's `sum`, which gives a plain 0 for no rows."""
    return (
        np.sum(x.value, axis=0) if x.dtype.kind in "fc" and (x.ndim == 1 or bounds(lengths_of(x)[0])[0] > 0) else None
    )


_OF_PADDED: dict[Any, StandIn] = {
    np.zeros_like: lambda x, dtype=None: _like(0, x.value, dtype),
    np.empty_like: lambda x, dtype=None: _like(0, x.value, dtype),
    np.ones_like: lambda x, dtype=None: _like(1, x.value, dtype),
    np.full_like: lambda x, fill_value, dtype=None: _like(fill_value, x.value, dtype),
    np.array: _copied,
    np.copy: lambda x: x.value,
    np.asarray: lambda x, dtype=None: x if dtype is None or x.dtype == dtype else _copied(x, dtype),
    np.flip: _flipped,
    np.diff: _differences,
    np.transpose: lambda x: x.T,
    np.ndim: lambda x: x.ndim,
    sum: _sum,
    max: partial(_best, np.max),
    min: partial(_best, np.min),
}
_OF_LENGTHS: dict[Any, StandIn] = {
    np.zeros: lambda shape, dtype=float: _filled(shape, 0, dtype),
    np.empty: lambda shape, dtype=float: _filled(shape, 0, dtype),
    np.ones: lambda shape, dtype=float: _filled(shape, 1, dtype),
    np.full: lambda shape, fill_value, dtype=None: _filled(shape, fill_value, dtype),
    np.arange: _range,
    np.eye: _identity,
    np.identity: _identity,
}
_ON_ARRAYS, _ON_LENGTHS = ({id(f): _if_it_binds(x) for f, x in table.items()} for table in (_OF_PADDED, _OF_LENGTHS))


def call(function: object, args: Sequence[object], kwargs: dict[str, object]) -> object:
    """`function(*args, **kwargs)` without a look at traced lengths, or None."""
    if args and id(function) in _ON_ARRAYS and is_padded(args[0]):
        return wrap(_ON_ARRAYS[id(function)](*args, **kwargs))
    if getattr(function, "__self__", None) is np.add and function == np.add.at and len(args) == 3:
        return DONE if type(args[0]) in (Tensor, View) and add_at(*args) else None
    if id(function) in _ON_LENGTHS:
        numbers = [x for arg in args for x in (arg if type(arg) in (tuple, list) else [arg])]  # type: ignore[attr-defined]
        if any(type(x) is Tensor and type(x.value) is Tracer and x.dtype.kind == "i" for x in numbers):
            return wrap(_ON_LENGTHS[id(function)](*args, **kwargs))
    return None
