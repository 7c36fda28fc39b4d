"""`reduce`, `accumulate`, `reduceat` and `at` of the binary ufuncs."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from gradients.base.arithmetic import cast, stop_gradient
from gradients.base.indexing import added_at, getitem, split_key, updated
from gradients.base.reductions import as_axes, sample_reduction
from gradients.base.selection import convention
from gradients.base.selection import where as select
from gradients.base.shapes import laid_out
from gradients.declare import composite
from gradients.families import AlongAxis
from gradients.families.axes import kept_shape
from gradients.numpy_ops.core.running import Running, cut, prefixed, pulled_through, recurrence
from gradients.numpy_ops.core.writes import writing
from gradients.op import Flags, Op
from gradients.registry import UFUNC_OPS
from gradients.traced import Array, Operand, observe, shape_of, spec_of, zeros

_REDUCTIONS: dict[np.ufunc, Any] = {
    np.add: np.sum,
    np.multiply: np.prod,
    np.maximum: np.max,
    np.minimum: np.min,
    np.fmax: np.nanmax,
    np.fmin: np.nanmin,
    np.logical_and: np.all,
    np.logical_or: np.any,
}
_RUNNING: dict[np.ufunc, Any] = {np.add: np.cumsum, np.multiply: np.cumprod}
_IN_ORDER = (np.subtract, np.divide)
_EXTREMES = (np.maximum, np.minimum, np.fmax, np.fmin)
_SCATTERED = (np.add, *_EXTREMES)
_LOGICAL = (np.logical_and, np.logical_or, np.logical_xor)


def _fold(ufunc: np.ufunc, rows: Array) -> Array:
    """`ufunc.reduce` over axis 0: by halves, unless the order matters."""
    if ufunc in _IN_ORDER:
        return ufunc(rows[0], np.sum(rows[1:], 0, rows.dtype) if ufunc is np.subtract else np.prod(rows[1:], 0))
    while len(rows) > 1:
        half = len(rows) // 2
        rows = np.concatenate([ufunc(rows[:half], rows[half : 2 * half]), rows[2 * half :]])
    return rows[0]


def _running_extreme(ufunc: np.ufunc, rows: Array) -> Array:
    """Each entry is the mean of the entries so far that attain it, so that ties share equally."""
    best = _accumulated(stop_gradient(rows), ufunc=ufunc, axis=0)
    attains = (rows == best) & np.isfinite(best)
    level = np.concatenate([np.zeros((1, *rows.shape[1:]), bool), best[1:] == best[:-1]])
    if type(attains) is np.ndarray and np.array_equal(attains, ~level):  # No ties, so each is one entry of `rows`.
        places = np.arange(len(rows)).reshape(-1, *[1] * (rows.ndim - 1))
        return np.take_along_axis(rows, np.maximum.accumulate(places * attains), 0)
    continues = cast(level, rows.dtype)
    counts = recurrence(continues, cast(attains, rows.dtype), axis=0)
    change = select(attains, rows - select(attains, best, 0), 0)
    found = best + recurrence(continues, change, axis=0) / np.maximum(counts, 1)
    return select(counts > 1, ufunc(found, found), found)  # The same value, but with no second derivative at a tie.


_accumulated = AlongAxis("accumulate", lambda x, ufunc, axis: ufunc.accumulate(x, axis), differentiable=False)


def _pull_running(g: Array, x: Array, out: Array, *, ufunc: np.ufunc, axis: int) -> Array:
    steps = cut(out, axis, stop=-1), cut(x, axis, 1)
    kept, added = UFUNC_OPS[ufunc].pull(g.dtype.type(1), (True, True), steps, cut(out, axis, 1), {})
    return pulled_through(prefixed(kept, axis, 0), g, axis) * prefixed(added, axis, 1)


_running = Running("running", _accumulated.evaluate, _pull_running)
_SHORT = 32
"""Up to this length a scan is a few elementwise passes, which compile; and this many segments are just slices."""


def _scan(ufunc: np.ufunc, rows: Array) -> Array:
    """`ufunc.accumulate` over axis 0."""
    if rows.dtype.kind in "biu" or ufunc in _LOGICAL or not rows.size:
        return _accumulated(rows, ufunc=ufunc, axis=0)
    if ufunc in _EXTREMES:
        return _running_extreme(ufunc, rows)
    if ufunc in _IN_ORDER:
        return np.concatenate(
            [rows[:1], ufunc(rows[0], (np.cumsum if ufunc is np.subtract else np.cumprod)(rows[1:], 0))]
        )
    if len(rows) > _SHORT and ufunc in UFUNC_OPS:
        return _running(rows, ufunc=ufunc, axis=0)
    for span in (1 << power for power in range(max(len(rows) - 1, 0).bit_length())):
        rows = np.concatenate([rows[:span], ufunc(rows[:-span], rows[span:])])
    return rows


def _declare_methods(ufunc: np.ufunc) -> None:
    def sampled(*arguments: Any) -> Any:
        if ufunc in _LOGICAL:
            return lambda f, draw: (x := draw.array((4, 3)))[0, 0] * f(x > -1, *arguments, axis=draw.axis(2))
        return lambda f, draw: f(draw.array((4, 3), 0.5, 2), *arguments, axis=draw.axis(2))

    @composite(ufunc.reduce, sample=sampled())
    def reduce(
        array: Array,
        axis: Any = 0,
        dtype: Any = None,
        out: None = None,
        keepdims: bool = False,
        initial: Operand | None = None,
        where: Operand = True,
    ) -> Array:
        array, start = array if dtype is None else cast(array, dtype), {} if initial is None else {"initial": initial}
        if ufunc in _REDUCTIONS:
            return _REDUCTIONS[ufunc](array, axis, keepdims=keepdims, where=where, **start)
        axes, shape = as_axes(axis, array.ndim), array.shape
        if where is not True:
            array = select(
                where, array, cast(int(ufunc is np.divide) if ufunc in _IN_ORDER else ufunc.identity, array.dtype)
            )
        rest = [size for at, size in enumerate(shape) if at not in axes]
        rows = np.moveaxis(array, axes, range(len(axes))).reshape(math.prod(shape[at] for at in axes), *rest)
        if initial is not None:
            rows = np.concatenate([np.broadcast_to(cast(initial, rows.dtype), (1, *rest)), rows])
        rows = cast(rows, bool) if ufunc in _LOGICAL else rows
        found = _fold(ufunc, rows) if len(rows) else ufunc.reduce(zeros(rows))
        return found.reshape(kept_shape(shape, axes)) if keepdims else found

    @composite(ufunc.accumulate, sample=sampled())
    def accumulate(array: Array, axis: int = 0, dtype: Any = None, out: None = None) -> Array:
        (axis,) = as_axes(axis, array.ndim)
        if ufunc in _RUNNING:
            return _RUNNING[ufunc](array, axis, dtype)
        return np.moveaxis(_scan(ufunc, np.moveaxis(array if dtype is None else cast(array, dtype), axis, 0)), 0, axis)

    @composite(ufunc.reduceat, sample=sampled([0, 2, 1]))
    def reduceat(array: Array, indices: Array, axis: int = 0, dtype: Any = None, out: None = None) -> Array:
        (axis,), starts = as_axes(axis, array.ndim), observe(indices)
        np.add.reduceat(np.zeros(array.shape[axis]), starts)  # NumPy judges the indices.
        sizes = np.maximum(np.diff(starts, append=array.shape[axis]), 1)
        few_and_long = 0 < len(starts) <= _SHORT and array.size > 1024 * len(starts)
        if few_and_long or ufunc not in _SCATTERED or array.dtype.kind not in "fc":
            spans = zip(starts.tolist(), sizes.tolist())
            return np.stack([reduce(cut(array, axis, start, start + size), axis, dtype) for start, size in spans], axis)
        rows = np.moveaxis(array if dtype is None else cast(array, dtype), axis, 0)
        owners = np.repeat(np.arange(len(starts)), sizes - 1)
        later = (starts + 1 - np.cumsum(sizes - 1) + sizes - 1)[owners] + np.arange(len(owners))
        return laid_out(np.moveaxis(combined_at(ufunc, rows[starts], owners, rows[later]), 0, axis))

    @composite(ufunc.at, handles=True, sample=_sample_at)
    def at(a: Array, indices: Any, b: Array) -> None:
        if not any(map(shape_of, split_key(indices, a.shape)[1])):
            a[indices] = ufunc(a[indices], b)  # No place comes twice, and only these are copied.
        else:
            a[...] = combined_at(ufunc, a, indices, b)


def _sample_at(f: Any, draw: Any) -> Any:
    key, shape = draw.pick((1, (3,)), ([0, 2, 0], (3, 1)), (([1, 1, 1], [0, 2, 0]), (3,)))
    return writing(key, draw.array(shape, 0.5, 2))(f, draw)


def _evaluate_extreme_at(x: np.ndarray, values: np.ndarray, places: np.ndarray, ufunc: np.ufunc) -> np.ndarray:
    out = np.array(x)
    ufunc.at(out, places, values)
    return out


def _pull_extreme_at(g: Array, needed: Flags, operands: Any, out: Array, ufunc: np.ufunc) -> list[Array]:
    x, values, places = operands
    stays, wins = x == out, values == getitem(out, places)
    counts = added_at(cast(stays, g.dtype), places, cast(wins, g.dtype))
    each = g / counts
    tied = counts > 1
    one = g.dtype.type(1)
    to_x = select(stays, each * convention(one, x, lambda: stays & tied), 0)
    to_values = getitem(each, places) * convention(one, values, lambda: wins & getitem(tied, places))
    return [to_x, select(wins, to_values, 0), None]


_extreme_at = Op("extreme_at", _evaluate_extreme_at, pullback=_pull_extreme_at, infer=lambda x, *_, ufunc: spec_of(x))


def combined_at(ufunc: np.ufunc, x: Array, key: Any, values: Array) -> Array:
    """A copy of `x` after `ufunc.at(x, key, values)`."""
    at_once = np.can_cast(values.dtype, x.dtype, "same_kind")  # Otherwise each step is rounded.
    values = cast(values, x.dtype) if at_once else values
    if at_once and ufunc in (np.add, np.subtract):
        return added_at(x, key, values if ufunc is np.add else -values)
    places = getitem(np.arange(x.size).reshape(x.shape), key)
    flat, values, places = x.reshape(-1), np.broadcast_to(values, places.shape).reshape(-1), places.reshape(-1)
    if at_once and ufunc in _EXTREMES:
        return _extreme_at(flat, values, places, ufunc=ufunc).reshape(x.shape)
    places, waiting = observe(places), np.arange(places.size)
    while waiting.size:  # Each round takes the earliest value that is left for each place.
        targets, first = np.unique(places[waiting], return_index=True)
        flat = updated(flat, targets, cast(ufunc(flat[targets], values[waiting[first]]), x.dtype))
        waiting = np.delete(waiting, first)
    return flat.reshape(x.shape)


for _ufunc in (*_REDUCTIONS, *_IN_ORDER, np.logical_xor, np.logaddexp, np.logaddexp2, np.hypot):
    _declare_methods(_ufunc)


if hasattr(np, "minmax"):  # From NumPy 2.6 on.

    @composite(np.minmax, sample=sample_reduction)
    def minmax(
        a: Array, axis: Any = None, out: None = None, keepdims: bool = False, initial: Any = None, where: Operand = True
    ) -> tuple[Array, Array]:
        low, high = initial if isinstance(initial, tuple) else (initial, initial)
        return np.min(a, axis, None, keepdims, low, where), np.max(a, axis, None, keepdims, high, where)
