"""NumPy's functions on padded values: reductions, products and joins, where the table's own would ask for the shape.

Each gives None for a call that it does not know, which is then left to the table.
"""

from __future__ import annotations

import inspect
import math
import sys
from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import cast

import numpy as np

from autodiff.graph.windows import Span, update_window
from autodiff.tape.data import Data, DataOrNumber
from autodiff.tensor.tensor import unwrap
from autodiff.trace.integers import bounds
from autodiff.trace.padded import ALL, STAND_INS, Padded, axes_of, common_axis, cut, masked, padded
from autodiff.trace.slices import Integer, innermost, integer
from autodiff.trace.tracer import Tracer
from gradients import Spec
from gradients.arrays import as_array
from gradients.base import arithmetic
from gradients.base.products import matmul
from gradients.base.reductions import as_axes
from gradients.registry import lookup
from gradients.traced import Array, zeros

StandIn = Callable[..., Array]


def if_it_binds(stand_in: StandIn) -> StandIn:
    signature = inspect.signature(stand_in)

    @wraps(stand_in)
    def call(*args: object, **kwargs: object) -> Array:
        try:
            signature.bind(*args, **kwargs)
        except TypeError:
            return None
        return stand_in(*args, **kwargs)

    return call


def _reduction(
    name: str, function: StandIn, x: Data, axis: int | tuple[int, ...] | None = None, *, keepdims: bool = False
) -> Data | None:
    if type(x) is not Padded or name.startswith("arg") and axis is None and x.ndim > 1:
        return None
    return x.reduced(name, lambda data: function(data, axis=axis, keepdims=keepdims), as_axes(axis, x.ndim), keepdims)


def _entries(x: Padded, axis: int | tuple[int, ...] | None, like: Array) -> Data | int:
    """How many entries a reduction takes, in the precision of `like`."""
    count = math.prod(x.lengths[at] for at in as_axes(axis, x.ndim))
    return count if type(count) is int else arithmetic.cast(count, np.finfo(like.dtype).dtype)


def _mean(x: Padded, axis: int | tuple[int, ...] | None = None, *, keepdims: bool = False) -> Data:
    total = np.sum(x if x.dtype.kind in "fc" else arithmetic.cast(x, float), axis, keepdims=keepdims)
    return total / _entries(x, axis, total)


def _variance(
    x: Padded, axis: int | tuple[int, ...] | None = None, *, ddof: int = 0, keepdims: bool = False
) -> Data | None:
    if x.dtype.kind != "f":
        return None
    total = np.sum((x - _mean(x, axis, keepdims=True)) ** 2, axis, keepdims=keepdims)
    return total / np.maximum(_entries(x, axis, total) - ddof, 0).astype(x.dtype)


def _deviation(
    x: Padded, axis: int | tuple[int, ...] | None = None, *, ddof: int = 0, keepdims: bool = False
) -> Data | None:
    if x.dtype.kind != "f" or len(as_axes(axis, x.ndim)) > 2:
        return None
    length = _norm(x - _mean(x, axis, keepdims=True), None, axis, keepdims)  # It has the same kink at zero.
    return length / np.sqrt(np.maximum(_entries(x, axis, length) - ddof, 0)).astype(x.dtype)


def _norm(
    x: Padded, ord: object = None, axis: int | tuple[int, ...] | None = None, keepdims: bool = False
) -> Data | None:
    is_of_vectors = len(as_axes(axis, x.ndim)) == 1
    if not (ord is None or is_of_vectors and ord in (1, 2, np.inf) or not is_of_vectors and ord == "fro"):
        return None
    return x.reduced("sum", lambda data: np.linalg.norm(data, ord, axis, keepdims), as_axes(axis, x.ndim), keepdims)


def _log_sum_exp(x: Padded, axis: int | tuple[int, ...] | None = None, *, keepdims: bool = False) -> Data | None:
    logsumexp = lookup(sys.modules["scipy.special"].logsumexp).call
    return _reduction("max", logsumexp, x, axis, keepdims=keepdims) if x.dtype.kind == "f" else None


def _running(function: StandIn, x: Padded, axis: int | None = None) -> Data | None:
    if axis is None and x.ndim > 1:
        return None
    axes = as_axes(axis, x.ndim)
    found = Padded(function(x.masked(function is np.cumprod, axes), axes[0]), x.counts)
    return Padded(found.masked(0, axes), x.counts)


def _dot(x: object, y: object) -> Data | None:
    x, y = as_array(x), as_array(y)
    return matmul(x, y) if x.ndim in (1, 2) and y.ndim in (1, 2) else None


def _of_vectors(function: Callable[[Array, Array], Array], x: object, y: object) -> Data | None:
    x, y = as_array(x), as_array(y)
    return function(x, y) if x.ndim == y.ndim == 1 else None


def _outer(x: Data, y: Data) -> Data:
    return (x.picked((ALL, None)) if type(x) is Padded else x[:, None]) * y


def _side_by_side(pieces: Sequence[Data], axis: int) -> Data | None:
    """Concatenation along an axis whose lengths are static."""
    every = enumerate(zip(*map(axes_of, pieces)))
    axes = [(None, max(size for _, size in lengths)) if at == axis else common_axis(lengths) for at, lengths in every]
    if any(x is None for x in axes):
        return None
    counts, sizes = zip(*axes)
    return padded(np.concatenate([cut(x, sizes) for x in pieces], axis), counts)


def _with_new_axis(x: Data, axis: int) -> Data:
    key = (*[ALL] * axis, None)
    return x.picked(key) if type(x) is Padded else x[key]


def _stacked(arrays: Sequence[object], axis: int = 0) -> Array:
    if type(arrays) not in (list, tuple):
        return None
    pieces = [unwrap(as_array(x)) for x in arrays]
    (axis,) = as_axes(axis, pieces[0].ndim + 1)
    return _concatenated([_with_new_axis(x, axis) for x in pieces], axis)


def _columns(arrays: Sequence[object]) -> Data | None:
    pieces = [unwrap(as_array(x)) for x in arrays]
    return _concatenated([_with_new_axis(x, 1) if x.ndim == 1 else x for x in pieces], 1)


def _concatenated(arrays: Sequence[object], axis: int | None = 0) -> Data | None:
    if type(arrays) not in (list, tuple) or axis is None:
        return None
    pieces = [unwrap(as_array(x)) for x in arrays]
    if len({x.ndim for x in pieces}) > 1 or not pieces[0].ndim:
        return None
    (axis,) = as_axes(axis, pieces[0].ndim)
    if all(axes_of(x)[axis][0] is None for x in pieces):
        return _side_by_side(pieces, axis)
    data = [x.data if type(x) is Padded else x for x in pieces]
    others = [x.counts[1:] for x in pieces if type(x) is Padded]
    if axis != 0 or any(count is not None for counts in others for count in counts):
        return None
    if not all(x.shape for x in data) or len({x.shape[1:] for x in data}) > 1:
        return None
    dtype, row = np.result_type(*[x.dtype for x in data]), data[0].shape[1:]
    lengths = [x.lengths[0] if type(x) is Padded else len(x) for x in pieces]
    size = max(int(min(sum(map(len, data)), bounds(sum(lengths))[1])), *map(len, data))
    joined, start = own(zeros(Spec((size, *row), dtype))), cast(Integer, 0)
    for length, values in zip(lengths, data):
        if len(values):
            key = (Span(len(values)), *[ALL] * len(row))
            joined = update_window(joined, arithmetic.cast(values, dtype), *map(own, (start, length)), key=key)
        start = integer(start + length)
    counts = (cast(Tracer, start), *[None] * len(row))
    return Padded(masked(joined, counts, joined.shape), counts)


def _flat_pieces(*pieces: object) -> Data | None:
    arrays = [unwrap(as_array(x)) for x in pieces]
    return _concatenated([x if x.ndim else x[None] for x in arrays]) if all(x.ndim <= 1 for x in arrays) else None


def own(value: DataOrNumber) -> Tracer:
    return innermost().own(np.int64(value) if type(value) is int else value)


_REDUCTIONS: dict[StandIn, str] = {np.sum: "sum", np.prod: "prod", np.argmax: "argmax", np.argmin: "argmin"}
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
    np.stack: _stacked,
    np.column_stack: _columns,
    np.hstack: lambda arrays: _concatenated(arrays, 1) if as_array(arrays[0]).ndim > 1 else _flat_pieces(*arrays),
    np.append: lambda array, values: _flat_pieces(array, values),
}
STAND_INS.update({function: if_it_binds(stand_in) for function, stand_in in _ON_VALUES.items()})
