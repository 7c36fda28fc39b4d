"""The calls that make an array of a traced length, or a copy or a view of a padded one. They act on tensors.

Each gives None for a call that it does not know, which then takes its usual way and asks for the lengths.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from types import MethodType
from typing import Any, cast

import numpy as np
from numpy.typing import DTypeLike

from autodiff.graph.windows import iota
from autodiff.tape.data import Data, DataOrNumber
from autodiff.tensor.links import Link
from autodiff.tensor.tensor import Tensor, View, unwrap, wrap
from autodiff.tensor.value import Value
from autodiff.trace.guards.checks import Declined
from autodiff.trace.integers import bounds, difference
from autodiff.trace.numbers import holds
from autodiff.trace.padded import ALL, Padded, contracted, masked, padded
from autodiff.trace.padded_functions import StandIn, if_it_binds, own
from autodiff.trace.slices import as_counts, at_least, integer, is_padded, lengths_of, subscript
from autodiff.trace.subscripts import add_at
from autodiff.trace.tracer import Tracer
from gradients.arrays import as_array
from gradients.base import arithmetic
from gradients.base.reductions import as_axes
from gradients.traced import Array

DONE = object()  # In place of a result that is None.
_LARGEST_MADE = 2**26  # Entries. A looser bound on a new array's size is no use.


def _filled(shape: object, fill: object, dtype: DTypeLike | None = None) -> Data | None:
    lengths = [integer(x) for x in (shape if type(shape) in (tuple, list) else [shape])]  # type: ignore[attr-defined]
    most = [bounds(x)[1] for x in lengths]
    fill = unwrap(as_array(fill))
    if all(type(x) is int for x in lengths) or not 0 < min(most) <= math.prod(most) <= _LARGEST_MADE or fill.ndim:
        return None
    if not all(bounds(x)[0] >= 0 or holds(x >= 0) for x in lengths):
        return None
    counts, sizes = as_counts(lengths), tuple(map(int, most))
    data = np.broadcast_to(fill if dtype is None else arithmetic.cast(fill, dtype), sizes)
    return padded(masked(data, counts, sizes) if type(data) is Tracer else own(data), counts)


def _like(fill: object, x: Padded, dtype: DTypeLike | None = None) -> Array:
    return _filled(x.lengths, fill, x.dtype if dtype is None else dtype)


def _range(start: object, stop: object = None, step: int = 1, *, dtype: DTypeLike | None = None) -> Array:
    ends = (0, start) if stop is None else (start, stop)
    if type(step) is not int or not step or any(as_array(x).dtype.kind != "i" or as_array(x).ndim for x in ends):
        return None
    first, last = map(integer, ends)
    span = integer(last - first if step > 0 else first - last)
    count = at_least(span if abs(step) == 1 else integer((span + (abs(step) - 1)) // abs(step)), 0)
    if not 0 < (size := bounds(count)[1]) <= _LARGEST_MADE or type(count) is int:
        return None
    numbers = first + step * iota(count, length=int(size))
    return padded(numbers if dtype is None else arithmetic.cast(numbers, dtype), as_counts([count]))


def _identity(size: object, *, dtype: object = float) -> Data | None:
    numbers = _range(size)
    return None if numbers is None else arithmetic.cast(numbers.picked((ALL, None)) == numbers, dtype)


def _einsum(subscripts: object, *operands: object, optimize: object = False) -> Data | None:
    """With explicit labels for the result, and none that stand for several axes."""
    if type(subscripts) is not str or "->" not in subscripts or "." in subscripts:
        return None
    *labels, out = subscripts.replace(" ", "").replace("->", ",").split(",")
    return contracted(
        lambda *factors: np.einsum(subscripts, *factors), [unwrap(as_array(x)) for x in operands], labels, out
    )


def _copied(x: Tensor, dtype: DTypeLike | None = None) -> Data:
    return x.value if dtype is None else arithmetic.cast(x.value, dtype)


def _reshaped(x: Tensor, *shape: Any) -> Data | None:
    """A view with the same rows, if only their number is traced."""
    value, [first, *wanted] = x.value, shape[0] if len(shape) == 1 and type(shape[0]) in (tuple, list) else shape
    if any(count is not None for count in value.counts[1:]) or not all(type(size) is int for size in wanted):
        return None
    if type(first) is int:
        is_same = first == -1 and -1 not in wanted and math.prod(wanted) == math.prod(value.data.shape[1:])
    else:
        is_same = difference(first, value.counts[0]) == 0
    if not is_same:
        return None
    held, may_copy = x.root.value, type(x) is View and value.ndim > 1

    def with_rows(whole: Padded, row: Sequence[int]) -> Padded:
        if may_copy and (x.root.value is not held or row is not wanted):
            raise Declined("writes to an array of traced length, of which NumPy may have made a copy to reshape it")
        return Padded(whole.data.reshape(len(whole.data), *row), (whole.counts[0], *[None] * len(row)))

    def write_back(parent: Tensor, new: DataOrNumber) -> None:
        parent.overwrite(
            with_rows(new, value.data.shape[1:])
            if type(new) is Padded
            else np.broadcast_to(new, view.shape).reshape(parent.shape)
        )

    read = partial(with_rows, row=wanted)
    view = View.of_padded(
        x, Link(read, lambda layout: layout.reshape(len(layout), *wanted), write_back, is_fixed=False), {}
    )
    return view


def _flipped(x: Tensor, axis: int | tuple[int, ...] | None = None) -> Data | None:
    return subscript(x, tuple(slice(None, None, -1) if at in as_axes(axis, x.ndim) else ALL for at in range(x.ndim)))


def _differences(x: Tensor, n: int = 1, axis: int = -1) -> Data | None:
    if x.dtype == bool or n < 0:
        return None
    leading = (ALL,) * as_axes(axis, x.ndim)[0]
    for _ in range(n):
        later, earlier = (cast(Tensor, subscript(x, (*leading, part))) for part in (slice(1, None), slice(-1)))
        x = later - earlier
    return x


def _best(function: StandIn, x: Tensor) -> Data | None:
    """Python's `max` or `min`, which would pass over a NaN."""
    return found if x.ndim == 1 and holds(~np.isnan(found := function(x.value))) else None


def _sum(x: Tensor) -> Data | None:
    """Python's `sum`, which gives a plain 0 for no rows."""
    return (
        np.sum(x.value, axis=0) if x.dtype.kind in "fc" and (x.ndim == 1 or bounds(lengths_of(x)[0])[0] > 0) else None
    )


_OF_PADDED: dict[Callable[..., object], StandIn] = {
    np.zeros_like: lambda x, dtype=None: _like(0, x.value, dtype),
    np.empty_like: lambda x, dtype=None: _like(0, x.value, dtype),
    np.ones_like: lambda x, dtype=None: _like(1, x.value, dtype),
    np.full_like: lambda x, fill_value, dtype=None: _like(fill_value, x.value, dtype),
    np.array: _copied,
    np.copy: lambda x: x.value,
    np.asarray: lambda x, dtype=None: x if dtype is None or x.dtype == dtype else _copied(x, dtype),
    np.flip: _flipped,
    np.reshape: _reshaped,
    np.ravel: lambda x: _reshaped(x, -1),
    Tensor.reshape: _reshaped,
    vars(Value)["ravel"]: lambda x: _reshaped(x, -1),
    np.diff: _differences,
    np.transpose: lambda x: x.T,
    np.ndim: lambda x: x.ndim,
    sum: _sum,
    max: partial(_best, np.max),
    min: partial(_best, np.min),
}
_OF_LENGTHS: dict[Callable[..., object], StandIn] = {
    np.zeros: lambda shape, dtype=float: _filled(shape, 0, dtype),
    np.empty: lambda shape, dtype=float: _filled(shape, 0, dtype),
    np.ones: lambda shape, dtype=float: _filled(shape, 1, dtype),
    np.full: lambda shape, fill_value, dtype=None: _filled(shape, fill_value, dtype),
    np.arange: _range,
    np.eye: _identity,
    np.identity: _identity,
}
_ON_ARRAYS, _ON_LENGTHS = ({id(f): if_it_binds(x) for f, x in table.items()} for table in (_OF_PADDED, _OF_LENGTHS))


def call(function: Any, args: Sequence[Any], kwargs: dict[str, object]) -> object:
    """`function(*args, **kwargs)` without a look at traced lengths, or None."""
    if type(function) is MethodType and is_padded(function.__self__):
        function, args = function.__func__, (function.__self__, *args)
    if args and id(function) in _ON_ARRAYS and is_padded(args[0]):
        return wrap(_ON_ARRAYS[id(function)](*args, **kwargs))
    if getattr(function, "__self__", None) is np.add and function == np.add.at and len(args) == 3:
        return DONE if type(args[0]) in (Tensor, View) and add_at(*args) else None
    if function is np.einsum and len(args) > 2 and any(map(is_padded, args)):  # With one operand it may give a view.
        return wrap(if_it_binds(_einsum)(*args, **kwargs))
    if id(function) in _ON_LENGTHS:
        numbers = [x for arg in args for x in (arg if type(arg) in (tuple, list) else [arg])]  # type: ignore[attr-defined]
        if any(type(x) is Tensor and type(x.value) is Tracer and x.dtype.kind == "i" for x in numbers):
            return wrap(_ON_LENGTHS[id(function)](*args, **kwargs))
    return None
