"""Counting into bins. Counts are flat in the data; weights, and edges taken from the data's range, carry gradients."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from gradients.arrays import as_array
from gradients.base.arithmetic import cast
from gradients.base.indexing import added_at
from gradients.base.selection import where
from gradients.base.shapes import ravel
from gradients.declare import composite
from gradients.plain import across_gaps, has_gaps
from gradients.traced import Array, Spec, fails, is_complex, map_nested, observe, shape_of, zeros


def _totals(places: Array, weights: Array | None, size: int) -> Array:
    weights = np.intp(1) if weights is None else weights
    return added_at(zeros(Spec((size,), weights.dtype)), places, weights)


@composite(np.bincount, sample=lambda f, draw: f([1, 3, 1, 0], draw.array((4,)), draw.pick(0, 6)))
def bincount(x: Array, weights: Array | None = None, minlength: int = 0) -> Array:
    if x.ndim != 1 or (weights is not None and weights.shape != x.shape) or fails(np.all(x >= 0)):
        raise ValueError("bincount takes a vector of non-negative integers, and weights of the same length")
    x = x.astype(np.intp, casting="same_kind" if x.size else "unsafe", copy=False)
    size = int(observe(np.max(x, initial=minlength - 1) + 1))
    return _totals(x, None if weights is None else cast(weights, float), size)


@composite(np.histogram_bin_edges, sample=lambda f, draw: f(draw.array((6,)), draw.pick(3, "sturges")))
def bin_edges(a: Array, bins: Any = 10, range: Any = None, weights: Any = None) -> Array:
    if is_complex(a):
        raise TypeError("the data are complex")
    a = cast(a, np.uint8) if a.dtype == bool else a
    if isinstance(bins, str):
        bins = len(np.histogram_bin_edges(observe(a), bins, map_nested(observe, range))) - 1
    if np.ndim(bins):
        if fails(np.all(np.diff(edges := as_array(bins)) >= 0)):
            raise ValueError("`bins` must increase monotonically, when an array")
        return edges
    low, high = range if range is not None else (np.min(a), np.max(a)) if a.size else (0, 1)
    if operator.index(bins) < 1 or fails(np.isfinite(high - low) & (low <= high)):
        raise ValueError("`bins` must be positive, and the range finite and increasing")
    margin = where(high > low, 0, 0.5)
    return np.linspace(low - margin, high + margin, bins + 1, dtype=a.dtype if a.dtype.kind == "f" else float)


def _binned(columns: list[Array], edges: list[Array], weights: Array | None, density: Any) -> Array:
    shape = [len(edge) - 1 for edge in edges]
    places, inside = 0, True
    for column, edge, size in zip(columns, edges, shape):
        places = places * size + np.clip(np.searchsorted(edge, column, "right") - 1, 0, size - 1)
        inside = inside & (column >= edge[0]) & (column <= edge[-1])
    spare = math.prod(shape)
    counts = _totals(where(inside, places, spare), weights, spare + 1)[:spare].reshape(shape)
    if not density:
        return counts
    widths = [cast(np.diff(edge), float) for edge in edges]
    return counts / math.prod(np.meshgrid(*widths, indexing="ij", sparse=True)) / np.sum(counts)


def _sample_options(draw: Any) -> dict[str, Any]:
    return {"weights": draw.array((6,), 0.5, 2), "density": draw.pick(False, True)}


@composite(
    np.histogram, sample=lambda f, draw: f(draw.array((6,)), draw.pick(3, [-1.5, 0.0, 2.0]), **_sample_options(draw))
)
def histogram(
    a: Array, bins: Any = 10, range: Any = None, density: Any = None, weights: Array | None = None
) -> tuple[Array, Array]:
    def count(a: Array, bins: Any, range: Any, density: Any, weights: Array | None) -> tuple[Array, Array]:
        edges = bin_edges(a, bins, range)
        return _binned([ravel(a)], [edges], None if weights is None else ravel(weights), density), edges

    # Between given edges NumPy takes differences of a running sum, in which one NaN spoils every later bin.
    arguments = a, bins, range, density, weights
    return across_gaps(np.histogram, count, arguments, {}) if has_gaps(weights) else count(*arguments)


@composite(np.histogramdd, sample=lambda f, draw: f(draw.array((6, 2)), draw.pick(2, (2, 3)), **_sample_options(draw)))
def histogramdd(
    sample: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Array | None = None
) -> tuple[Array, list[Array]]:
    columns = list(sample.T if len(shape_of(sample)) == 2 else np.atleast_2d(as_array(sample)))
    each = bins if np.iterable(bins) else [bins] * len(columns)
    spans = [None] * len(columns) if range is None else range
    edges = [bin_edges(*arguments) for arguments in zip(columns, each, spans, strict=True)]
    return cast(_binned(columns, edges, weights, density), float), edges


@composite(np.histogram2d, sample=lambda f, draw: f(*draw.array((2, 6)), draw.pick(2, (2, 3)), **_sample_options(draw)))
def histogram2d(
    x: Array, y: Array, bins: Any = 10, range: Any = None, density: Any = None, weights: Array | None = None
) -> tuple[Array, ...]:
    counts, edges = histogramdd(
        [x, y], [bins, bins] if hasattr(bins, "__len__") and len(bins) > 2 else bins, range, density, weights
    )
    return counts, *edges
