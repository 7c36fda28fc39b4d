"""Linear, extremum and rank filters."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy import ndimage

from gradients.base.arithmetic import cast, is_eager, stop_gradient
from gradients.base.selection import where
from gradients.private import private
from gradients.scipy_ops.boundaries import extended
from gradients.scipy_ops.following import beneath, followed
from gradients.scipy_ops.sliding import slide, window
from gradients.traced import Array, Operand, Shape, observe

_nd_image = private("scipy.ndimage._nd_image")
_rank_filter_1d = private("scipy.ndimage._rank_filter_1d")
_MODES = ("nearest", "wrap", "reflect", "mirror", "constant")  # In the order of SciPy's codes for them.


def _surrounded(x: Array, shape: Shape, origins: Sequence[int], mode: int, fill: Operand) -> Array:
    """`x`, with the margins that a window of `shape` needs."""
    margins = [(size // 2 + origin, (size - 1) // 2 - origin) for size, origin in zip(shape, origins)]
    return extended(x, margins, _MODES[mode], fill)


def _on_axis(value: int, otherwise: int, axis: int, rank: int) -> tuple[int, ...]:
    return tuple(value if at == axis else otherwise for at in range(rank))


@beneath(_nd_image.correlate)
def correlate(x: Array, weights: Array, output: Any, mode: int, fill: Operand, origins: Sequence[int]) -> None:
    output[...] = slide(_surrounded(cast(x, float), weights.shape, origins, mode, fill), weights)


@beneath(_nd_image.correlate1d)
def correlate1d(x: Array, weights: Array, axis: int, output: Any, mode: int, fill: Operand, origin: int) -> None:
    weights = weights.reshape(_on_axis(weights.size, 1, axis, x.ndim))
    correlate(x, weights, output, mode, fill, _on_axis(origin, 0, axis, x.ndim))


@beneath(_nd_image.uniform_filter1d)
def uniform_filter1d(x: Array, size: int, axis: int, output: Any, mode: int, fill: Operand, origin: int) -> None:
    correlate1d(x, np.full(size, 1 / size), axis, output, mode, fill, origin)


def _neighbours(x: Array, footprint: np.ndarray, origins: Sequence[int], mode: int, fill: Operand) -> Array:
    """The entries under `footprint` at each place, along a new first axis."""
    wide = _surrounded(x, footprint.shape, origins, mode, fill)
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


@beneath(_nd_image.min_or_max_filter)
def extremum_filter(
    x: Array,
    footprint: Array,
    structure: Array | None,
    output: Any,
    mode: int,
    fill: Operand,
    origins: Sequence[int],
    minimum: bool,
) -> None:
    footprint = np.array(observe(footprint), bool)
    values = _neighbours(x, footprint, origins, mode, fill)
    if structure is not None:
        heights = structure[footprint].reshape(-1, *(1,) * x.ndim)
        values = values - heights if minimum else values + heights
    extremum = functools.partial(np.min if minimum else np.max, axis=0)
    output[...] = _selected(values, extremum, _sources(x.shape, footprint, origins, mode))


@beneath(_nd_image.min_or_max_filter1d)
def extremum_filter1d(
    x: Array, size: int, axis: int, output: Any, mode: int, fill: Operand, origin: int, minimum: bool
) -> None:
    footprint = np.ones(_on_axis(size, 1, axis, x.ndim), bool)
    extremum_filter(x, footprint, None, output, mode, fill, _on_axis(origin, 0, axis, x.ndim), minimum)


@beneath(_nd_image.rank_filter)
def rank_filter(
    x: Array, rank: int, footprint: Array, output: Any, mode: int, fill: Operand, origins: Sequence[int]
) -> None:
    footprint = np.array(observe(footprint), bool)
    values = _neighbours(x, footprint, origins, mode, fill)
    output[...] = _selected(values, lambda x: np.sort(x, axis=0)[rank], _sources(x.shape, footprint, origins, mode))


@beneath(_rank_filter_1d.rank_filter)
def rank_filter1d(x: Array, rank: int, size: int, output: Any, mode: int, fill: Operand, origin: int) -> None:
    rank_filter(x, rank, np.ones(size, bool), output, mode, fill, [origin])


def _declare(names: str, arguments: Any = lambda draw: (), **options: Any) -> None:
    def sample(f: Any, draw: Any) -> Any:
        picked = {name: draw.pick(*choices) for name, choices in options.items()}
        return f(draw.array((4, 5)), *arguments(draw), mode=draw.pick(*_MODES), cval=0.5, **picked)

    for name in names.split():
        followed(getattr(ndimage, name), sample)


_ORIGINS = (0, -1)
_declare("correlate convolve", lambda draw: [draw.array(draw.pick((2, 3), (4, 3)))], origin=(0, (-1, 1)))
_declare("correlate1d convolve1d", lambda draw: [draw.array(draw.pick(3, 4, 11)), draw.axis(2)], origin=_ORIGINS)
_declare("gaussian_filter gaussian_filter1d", lambda draw: [draw.array((), 0.9, 1.1)[()]], order=(0, 1))
_declare("gaussian_laplace gaussian_gradient_magnitude", lambda draw: [0.7])
_declare("laplace sobel prewitt")
_declare("uniform_filter uniform_filter1d maximum_filter1d minimum_filter1d", size=(2, 3), origin=_ORIGINS)
_declare("maximum_filter minimum_filter median_filter", footprint=(np.ones((2, 3)), np.tri(3)), origin=_ORIGINS)
_declare("grey_dilation grey_erosion", structure=(np.tri(3), np.eye(2)))
_declare("rank_filter", lambda draw: [2], size=(2, 3))
followed(ndimage.percentile_filter, lambda f, draw: f(draw.array(7), 40, 4, mode=draw.pick(*_MODES), origin=-1))
followed(ndimage.center_of_mass, lambda f, draw: f(draw.array((3, 4), 0.5, 2)))
