"""Extremum and rank filters. Each result is an entry of its window, and the entries equal to it share its gradient.

A small window is a stack of shifted copies, which compiles. For a large one, and where SciPy's algorithm decides what
becomes of a NaN, SciPy finds the results, and a sort finds where each came from.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy import sparse

from gradients.base.arithmetic import is_eager, stop_gradient
from gradients.base.selection import where
from gradients.op import Op
from gradients.plain import plain_result
from gradients.private import private
from gradients.scipy_ops.following import beneath, on_values
from gradients.scipy_ops.ndimage.windows import on_axis, surrounded
from gradients.scipy_ops.sliding import window
from gradients.traced import Array, Operand, Option, Shape, Spec, fails, observe

_nd_image = private("scipy.ndimage._nd_image")
_rank_filter_1d = private("scipy.ndimage._rank_filter_1d")

_SMALL_WINDOW = 16
_CANDIDATES = 2**20  # At a time, which bounds the memory where many entries tie.


def _matches(wide: np.ndarray, out: np.ndarray, footprint: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each pair of a result and an entry of `wide` that equals it and lies in its window, as flat indices."""
    values, wanted = wide.ravel(), out.ravel()
    corners = np.arange(wide.size).reshape(wide.shape)[tuple(map(slice, out.shape))].ravel()
    offsets = np.ravel_multi_index(np.nonzero(footprint), wide.shape)
    is_offset = np.zeros(wide.size + 1, bool)
    is_offset[offsets] = True
    # Entries are keyed by the rank of their value and then by their place. Sorted queries are searched much sooner.
    distinct, keys = np.unique(values, return_inverse=True)
    keys, asking = np.sort(keys * wide.size + np.arange(wide.size)), np.argsort(wanted)
    starts, order = np.searchsorted(distinct, wanted[asking]) * wide.size + corners[asking], keys % wide.size
    first, last = np.searchsorted(keys, starts), np.searchsorted(keys, starts + offsets[-1], "right")
    # The candidates are the entries with that value between the window's ends, or the window if those are more.
    by_value = last - first <= len(offsets)
    counts = np.where(by_value, last - first, len(offsets))
    pairs = []
    for part in np.array_split(np.arange(out.size), counts.sum() // _CANDIDATES + 1):
        owners = np.repeat(part, counts[part])
        nth = np.arange(len(owners)) - np.repeat(np.cumsum(counts[part]) - counts[part], counts[part])
        places = asking[owners]
        entries = np.where(
            by_value[owners], order.take(first[owners] + nth, mode="clip"), corners[places] + offsets[nth]
        )
        found = is_offset[np.maximum(entries - corners[places], -1)] & (values[entries] == wanted[places])
        pairs.append((places[found], entries[found]))
    places, entries = map(np.concatenate, zip(*pairs))
    return places, entries


def _share(x: np.ndarray, wide: np.ndarray, out: np.ndarray, footprint: np.ndarray, backwards: bool) -> np.ndarray:
    places, entries = _matches(wide, out, footprint)
    weights = 1 / np.bincount(places, minlength=out.size)[places]
    shares = sparse.coo_array((weights.astype(x.dtype), (places, entries)), (out.size, wide.size))
    return ((shares.T if backwards else shares) @ x.ravel()).reshape(wide.shape if backwards else out.shape)


_shared: Op = Op(
    "shared_among_matches",
    _share,
    lambda g, _x, wide, found, footprint, *, backwards: _shared(g, wide, found, footprint, backwards=not backwards),
    None,
    None,
    None,
    infer=lambda x, wide, out, footprint, backwards: Spec((wide if backwards else out).shape, x.dtype),
)
"""At each place, the mean of `x` over the entries that match its result. `backwards` gives the transpose."""

_picked = Op(
    "picked_by_filter",
    lambda wide, found, footprint: found,
    lambda g, wide, found, footprint: _shared(g, stop_gradient(wide), found, footprint, backwards=True),
    None,
    None,
    infer=lambda wide, found, footprint: Spec(found.shape, found.dtype),
)


def _neighbours(x: Array, footprint: np.ndarray, origins: Sequence[int], mode: int, fill: Operand) -> Array:
    """The entries under `footprint` at each place, along a new first axis."""
    wide = surrounded(x, footprint.shape, origins, mode, fill)
    return np.stack([window(wide, at, x.shape) for at in np.argwhere(footprint).tolist()])


def _selected(values: Array, select: Callable[[Array], Array], sources: np.ndarray) -> Array:
    """`select(values)`, which picks one at each place. An entry that a boundary repeats is not in a tie with itself."""
    attained = values == select(stop_gradient(values))
    ranks = np.arange(len(values), dtype=np.min_scalar_type(len(values))).reshape(-1, *(1,) * (values.ndim - 1))
    last = np.max(attained * ranks, 0, keepdims=True)  # Many times sooner than `argmax` across rows.
    alone = np.any(attained, 0) & ~np.any(attained & (sources != np.take_along_axis(sources, last, 0)), 0)
    chosen = np.take_along_axis(values, last, 0)[0]
    if is_eager(values) and np.all(alone):
        return chosen
    return where(alone, chosen, select(where(alone, ranks.astype(values.dtype), values)))


def _sources(shape: Shape, footprint: np.ndarray, origins: Sequence[int], mode: int) -> np.ndarray:
    return _neighbours(np.arange(math.prod(shape)).reshape(shape), footprint, origins, mode, -1)


def _run_compiled(function: Any, output_at: int, x: np.ndarray, *args: Any) -> np.ndarray:
    output = np.empty(x.shape, x.dtype)
    function(x, *args[: output_at - 1], output, *args[output_at - 1 :])
    return output


@on_values
def _filtered(
    compiled: Any,
    before: tuple[Any, ...],
    after: tuple[Any, ...],
    x: Array,
    footprint: np.ndarray,
    origins: Sequence[int],
    select: Callable[[Array], Array],
    heights: Array | None = None,
) -> Array:
    """What `compiled(x, *before, output, *after)` writes. `after` starts with the mode and the fill.

    `select` picks among the entries under `footprint`, to which `heights` are added.
    """
    mode, fill = after[:2]
    has_nan = fails(~(np.any(np.isnan(x)) | np.isnan(fill)))
    if not has_nan and (heights is not None or np.count_nonzero(footprint) <= _SMALL_WINDOW):
        values = _neighbours(x, footprint, origins, mode, fill)
        return _selected(
            values if heights is None else values + heights, select, _sources(x.shape, footprint, origins, mode)
        )
    found = plain_result(x, _run_compiled, compiled, len(before) + 1, x, *before, *after)
    if heights is None:
        return _picked(surrounded(x, footprint.shape, origins, mode, fill), found, footprint)
    values = _neighbours(x, footprint, origins, mode, fill) + heights
    nearest = np.argmin(np.nan_to_num(np.abs(stop_gradient(values) - found), nan=np.inf), 0, keepdims=True)
    return where(np.isfinite(found), np.take_along_axis(values, nearest, 0)[0], found)


def _extremum(minimum: bool) -> Callable[[Array], Array]:
    return functools.partial(np.min if minimum else np.max, axis=0)


def _ranked(rank: int) -> Callable[[Array], Array]:
    return lambda values: np.sort(values, axis=0)[rank]


@beneath(_nd_image.min_or_max_filter)
def extremum_filter(
    x: Array,
    footprint: Array,
    structure: Array | None,
    output: Any,
    mode: int,
    fill: Operand,
    origins: Option,
    minimum: bool,
) -> None:
    footprint, heights = np.array(observe(footprint), bool), None
    if structure is not None:
        heights = (-1 if minimum else 1) * structure[footprint].reshape(-1, *(1,) * x.ndim)
    before, after = (footprint, structure), (mode, fill, tuple(origins), minimum)
    output[...] = _filtered(
        _nd_image.min_or_max_filter, before, after, x, footprint, origins, _extremum(minimum), heights
    )


@beneath(_nd_image.min_or_max_filter1d)
def extremum_filter1d(
    x: Array, size: int, axis: int, output: Any, mode: int, fill: Operand, origin: int, minimum: bool
) -> None:
    footprint, origins = np.ones(on_axis(size, 1, axis, x.ndim), bool), on_axis(origin, 0, axis, x.ndim)
    before, after = (size, axis), (mode, fill, origin, minimum)
    output[...] = _filtered(_nd_image.min_or_max_filter1d, before, after, x, footprint, origins, _extremum(minimum))


@beneath(_nd_image.rank_filter)
def rank_filter(x: Array, rank: int, footprint: Array, output: Any, mode: int, fill: Operand, origins: Option) -> None:
    footprint = np.array(observe(footprint), bool)
    before, after = (rank, footprint), (mode, fill, tuple(origins))
    output[...] = _filtered(_nd_image.rank_filter, before, after, x, footprint, origins, _ranked(rank))


@beneath(_rank_filter_1d.rank_filter)
def rank_filter1d(x: Array, rank: int, size: int, output: Any, mode: int, fill: Operand, origin: int) -> None:
    before, after = (rank, size), (mode, fill, origin)
    output[...] = _filtered(_rank_filter_1d.rank_filter, before, after, x, np.ones(size, bool), [origin], _ranked(rank))
