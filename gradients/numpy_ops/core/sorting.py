"""Sorting, and the statistics of sorted data. Entries that tie share their gradient equally."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from gradients.arrays import as_array
from gradients.base.arithmetic import cast, is_eager, stop_gradient
from gradients.base.indexing import added_at, getitem, updated
from gradients.base.reductions import as_axes, share_among_ties
from gradients.base.selection import convention, where
from gradients.base.shapes import as_shape, laid_out, lanes_of, ravel
from gradients.declare import composite, question
from gradients.errors import UnsupportedError
from gradients.families import AlongAxis
from gradients.families.axes import kept_shape
from gradients.numpy_ops.core.moments import with_gaps
from gradients.numpy_ops.core.picking import key_along, take_along_axis
from gradients.op import Flags, Op, Params
from gradients.overwriting import allow_overwriting
from gradients.traced import Array, Operand, Spec, Traced, fails, may_vary, observe, zeros

_SHORT = 32
"""Lanes up to this length are sorted stably, which compiles to a kernel without branches."""
_PICKING = ("lower", "higher", "nearest", "inverted_cdf", "closest_observation")

argsort = AlongAxis("argsort", np.argsort, differentiable=False)
argpartition = AlongAxis("argpartition", np.argpartition, differentiable=False)
_sorted = AlongAxis("sorted", np.sort, differentiable=False)
_partitioned = AlongAxis("partition", np.partition, differentiable=False)


def _mean_over_ties(g: Array, x: Array, axis: int) -> tuple[Array, Any]:
    """`g` averaged over each run of equal entries of `x`, and the length of that run (`None` if all are 1)."""
    lanes = np.moveaxis(stop_gradient(x), axis, -1)
    differs = lanes[..., 1:] != lanes[..., :-1]
    if not isinstance(differs, Traced) and differs.all():
        return g, None
    runs = np.cumsum(np.concatenate([np.ones((*lanes.shape[:-1], 1), bool), differs], -1)) - 1
    runs, empty = np.moveaxis(runs.reshape(lanes.shape), -1, axis), zeros(Spec((x.size,), g.dtype))
    counts = getitem(added_at(empty, runs, g.dtype.type(1)), runs)
    return getitem(added_at(empty, runs, g), runs) / counts, np.real(counts)


def _share(g: Array, x: Array, *, axis: int) -> Array:
    mean, counts = _mean_over_ties(g, x, axis)
    return g if counts is None else mean * convention(counts.dtype.type(1), x, lambda: counts > 1)


class ShareTies(AlongAxis):
    """The identity on sorted lanes. Its rule evens out the cotangents of equal entries."""

    @staticmethod
    def expand(x: Array, axis: int) -> Array:
        return x

    def pull_with_care(
        self, g: Any, live: Any, needed: Flags, operands: Any, out: Any, params: Params, thorough: bool
    ) -> tuple[Any, Any]:
        (pulled,) = self.pull(g, needed, operands, out, params)
        if live is None:
            return [pulled], [None]
        reach = _mean_over_ties(cast(np.broadcast_to(live, g.shape), float), operands[0], params["axis"])[0] > 0
        return [where(reach, pulled, 0)], [reach]


share_ties = ShareTies("share_ties", ShareTies.expand, _share)


_backwards_order = AlongAxis("argsort_descending", np.argsort, differentiable=False)
"""From NumPy 2.6 on. It is not the ascending order reversed: NaNs still come last, and a stable sort keeps its ties."""


@question(np.argsort)
def sorting_order(
    a: Array, axis: Any = -1, kind: Any = None, order: None = None, *, stable: Any = None, descending: bool = False
) -> Array:
    a, axis = lanes_of(a, axis)
    if descending:
        return _backwards_order(a, axis=axis, stable=bool(stable), descending=True)
    return argsort(a, axis=axis, kind="stable" if stable else kind)


@question(np.argpartition)
def partitioning_order(
    a: Array, kth: Any, axis: Any = -1, kind: str = "introselect", order: None = None, **options: Any
) -> Array:
    a, axis = lanes_of(a, axis)
    return argpartition(a, kth=as_shape(kth), axis=axis, **options)


@composite(np.sort, sample=lambda f, draw: f(draw.array((3, 4), complex=True), draw.pick(None, 0, -1)))
def sort(
    a: Array, axis: Any = -1, kind: Any = None, order: None = None, *, stable: Any = None, descending: bool = False
) -> Array:
    if descending:
        return -sort(-a, axis) if a.dtype.kind in "fc" else ~sort(~a, axis)
    a, axis = lanes_of(a, axis)
    if axis < a.ndim - 1 and a.shape[axis] > _SHORT and is_eager(a):  # A contiguous lane is permuted in the cache.
        return laid_out(np.moveaxis(sort(laid_out(np.moveaxis(a, axis, -1))), -1, axis), "K", a)
    kind = "stable" if a.shape[axis] <= _SHORT else None  # The order of ties does not show.
    return laid_out(share_ties(take_along_axis(a, argsort(a, axis=axis, kind=kind), axis), axis=axis), "K", a)


@composite(np.sort_complex, sample=lambda f, draw: f(draw.array((4,), complex=True)))
def sort_complex(a: Array) -> Array:
    return cast(sort(a), np.sort_complex(np.zeros(0, a.dtype)).dtype)


@composite(np.partition, sample=lambda f, draw: f(draw.array((3, 4)), draw.pick(1, (0, 2)), draw.pick(None, 0, -1)))
def partition(
    a: Array, kth: Any, axis: int | None = -1, kind: str = "introselect", order: None = None, **options: Any
) -> Array:
    a, axis = lanes_of(a, axis)
    # np.argpartition may order the two sides differently, so the ranks are read from np.partition itself.
    places = sorting_order(_partitioned(a, kth=as_shape(kth), axis=axis, **options), axis)
    return laid_out(updated(zeros(a), key_along(a.shape, places, axis), sort(a, axis)), "K", a)


def _as_rows(a: Array, axes: tuple[int, ...]) -> Array:
    """`a` with `axes` joined into a last axis."""
    rest = [size for at, size in enumerate(a.shape) if at not in axes]
    return np.moveaxis(a, axes, range(-len(axes), 0)).reshape(*rest, math.prod(a.shape[at] for at in axes))


def _count(rows: Array, skips_nan: bool) -> Array:
    """How many entries of each row take part, and at least one. NaNs sort last."""
    return np.maximum(np.sum(~np.isnan(rows), -1), 1) if skips_nan else np.broadcast_to(rows.shape[-1], rows.shape[:-1])


def _pull_ranked(g: Array, rows: Array, value: Array, *, axis: int) -> Array:
    return share_among_ties(g, rows, value, axis=(axis,), keepdims=True)


class Ranked(AlongAxis):
    """`op(rows, value, axis=)` is `value`, an entry of each row, whose gradient goes to the entries equal to it."""

    @staticmethod
    def expand(rows: Array, value: Array, axis: int) -> Array:
        return value

    def pull_with_care(
        self, g: Any, live: Any, needed: Flags, operands: Any, out: Any, params: Params, thorough: bool
    ) -> tuple[Any, Any]:
        attained = operands[0] == operands[1]
        return self.pull(g, needed, operands, out, params), [attained if live is None else attained & live, None]


_ranked = Ranked("ranked", Ranked.expand, _pull_ranked, None)


def _order_statistics(rows: Array, *ranks: Array) -> list[Array]:
    """Each row's entries at `ranks`, which broadcast against the leading axes of `rows`; then its largest entry."""
    lanes, last = np.indices(rows.shape[:-1], sparse=True), rows.ndim - 1
    if rows.shape[-1] <= _SHORT or any(rank.ndim > last for rank in ranks):
        ordered = sort(rows)
        return [*(getitem(ordered, (*lanes, rank)) for rank in ranks), ordered[..., -1]]
    # A comparison finds one entry far sooner than `argsort` finds them all.
    ordered = _sorted(rows, axis=last)
    values = [getitem(ordered, (*lanes, rank))[..., None] for rank in ranks]
    return [*(_ranked(rows, value, axis=last)[..., 0] for value in values), ordered[..., -1]]


def _finished(found: Array, largest: Array, skips_nan: bool, shape: Any) -> Array:
    found = found if skips_nan or found.dtype.kind != "f" else where(np.isnan(largest), np.nan, found)
    return found if shape is None else found.reshape(shape)


def _declare_median(function: Any, skips_nan: bool) -> None:
    def sample(f: Any, draw: Any) -> Any:
        return f(with_gaps(draw) if skips_nan else draw.array((3, 4)), draw.axes(2) or None, keepdims=draw.pick(0, 1))

    @composite(function, sample=sample)
    def median(
        a: Array, axis: Any = None, out: None = None, overwrite_input: bool = False, keepdims: bool = False
    ) -> Array:
        if not a.size:
            return np.mean(a, axis, keepdims=keepdims)
        axes = as_axes(axis, a.ndim)
        rows = _as_rows(a if a.dtype.kind in "fc" else cast(a, float), axes)
        count = _count(rows, skips_nan)
        low, high, largest = _order_statistics(rows, (count - 1) // 2, count // 2)
        return _finished((low + high) / 2, largest, skips_nan, kept_shape(a.shape, axes) if keepdims else None)


def _positions(rows: Array, q: Array, method: str, weights: Any, skips_nan: bool) -> Array:
    """Where each quantile lies in each row once that is sorted, as a fractional index."""
    if method == "linear" and weights is None:
        return q.reshape(q.shape + (1,) * (rows.ndim - 1)) * (_count(rows, skips_nan) - 1)
    ranks = np.arange(rows.shape[-1], dtype=float)
    gaps = np.sort(observe(np.isnan(rows))) if skips_nan else np.broadcast_to(False, rows.shape)
    ranks = np.where(gaps, np.nan, ranks)
    options: Any = {"method": method, "weights": observe(weights)}
    positions = np.nan_to_num((np.nanquantile if skips_nan else np.quantile)(ranks, observe(q), -1, **options))
    return _fixed_in(positions, q) if may_vary(q) else positions


def _refuse_level(g: Array, positions: Spec, q: Spec) -> Array:
    raise UnsupportedError("A quantile has a gradient in its level only with method='linear'.", "use that method.")


_fixed_in = Op("quantile_position", lambda positions, q: positions, None, _refuse_level)


def _declare_quantile(function: Any, whole: int, skips_nan: bool) -> None:
    def sample(f: Any, draw: Any) -> Any:
        x, axis = with_gaps(draw) if skips_nan else draw.array((3, 4)), draw.pick(None, 0, -1, (0, 1))
        return (
            f(x, whole * draw.array(draw.pick((), (2,)), 0.1, 0.9), axis, keepdims=draw.pick(False, True)),
            f(x, [0, 0.3 * whole, whole], axis, method=draw.pick("nearest", "midpoint", "hazen", "weibull")),
            f(x, 0.4 * whole, 1, method="inverted_cdf", weights=np.tile([1, 2, 3, 5], (3, 1))),
        )

    @composite(function, sample=sample)
    def quantile(
        a: Array,
        q: Operand,
        axis: Any = None,
        out: None = None,
        overwrite_input: bool = False,
        method: str = "linear",
        keepdims: bool = False,
        *,
        weights: Array | None = None,
    ) -> Array:
        level = zeros(q) if hasattr(q, "dtype") else type(q)(0)
        dtype, q = function(np.zeros(1, a.dtype), level, method=method).dtype, as_array(q)
        if fails(np.all((q >= 0) & (q <= whole))):
            raise ValueError(f"Quantiles must be in the range [0, {whole}]")
        if not a.size:
            return function(zeros(a), observe(q), axis, method=method, keepdims=keepdims)
        axes = as_axes(axis, a.ndim)
        rows = _as_rows(a, axes)
        if weights is not None:
            weights = _as_rows(weights, axes) if weights.shape == a.shape else ravel(weights)
            weights = take_along_axis(np.broadcast_to(weights, rows.shape), sorting_order(rows))
        positions, last = _positions(rows, q / whole, method, weights, skips_nan), _count(rows, skips_nan) - 1
        below = np.minimum(cast(np.floor(positions), np.intp), np.maximum(last - 1, 0))
        (low, high, largest), share = _order_statistics(rows, below, np.minimum(below + 1, last)), positions - below
        if method not in _PICKING:
            low, high = low + (high - low) * share, high - (high - low) * (1 - share)
        found = where(share < 0.5, low, high)
        return _finished(
            cast(found, dtype), largest, skips_nan, q.shape + kept_shape(a.shape, axes) if keepdims else None
        )


_declare_median(np.median, skips_nan=False)
_declare_median(np.nanmedian, skips_nan=True)
_declare_quantile(np.quantile, 1, skips_nan=False)
_declare_quantile(np.nanquantile, 1, skips_nan=True)
_declare_quantile(np.percentile, 100, skips_nan=False)
_declare_quantile(np.nanpercentile, 100, skips_nan=True)
for _function in (np.median, np.nanmedian, np.quantile, np.nanquantile, np.percentile, np.nanpercentile):
    allow_overwriting(_function, sorts=True)
