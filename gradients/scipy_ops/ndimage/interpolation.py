"""Spline interpolation on a grid, in both the values and the coordinates."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import ndimage

from gradients.base.arithmetic import cast
from gradients.base.indexing import getitem
from gradients.base.selection import where
from gradients.errors import UnsupportedError
from gradients.families import AlongAxis
from gradients.private import private
from gradients.scipy_ops.boundaries import extended, folded
from gradients.scipy_ops.following import beneath, followed, on_values
from gradients.scipy_ops.ndimage.windows import MODES
from gradients.traced import Array, Operand, Spec

_nd_image = private("scipy.ndimage._nd_image")
_KNOTS_BEYOND = {"nearest": "nearest", "reflect": "reflect", "grid-wrap": "wrap", "grid-constant": "nearest"}
_SHORT = 64
"""Along a shorter axis SciPy's filter feels both ends, and is not exactly symmetric."""


def _unfilter(g: Array, x: Spec, *, axis: int, order: int, mode: str) -> Array:
    size = x.shape[axis]
    if size < _SHORT:
        return np.moveaxis(
            np.moveaxis(g, axis, -1) @ _prefilter(np.eye(size), axis=0, order=order, mode=mode), -1, axis
        )
    weights = np.ones((size, *(1,) * (len(x.shape) - axis - 1)))
    if mode not in ("nearest", "reflect", "grid-wrap"):
        weights[[0, -1]] = 0.5  # A mirror counts its ends once and the rest twice; so weighted it is symmetric.
    return weights * _prefilter(g / weights, axis=axis, order=order, mode=mode)


_prefilter: AlongAxis = AlongAxis(
    "spline_filter", lambda x, axis, order, mode: ndimage.spline_filter1d(x, order, axis, mode=mode), _unfilter
)


@beneath(_nd_image.spline_filter1d)
def spline_filter1d(x: Array, order: int, axis: int, output: Any, mode: int) -> None:
    output[...] = _prefilter(x, axis=axis, order=order, mode=MODES[mode])


def _basis(fraction: Array, order: int) -> list[Array]:
    """The `order + 1` uniform B-splines that are not zero at `fraction` of a cell."""
    splines: list[Any] = [1.0]
    for degree in range(1, order + 1):
        rising = [(fraction + (degree - 1 - at)) / degree * spline for at, spline in enumerate(splines)]
        falling = [spline - part for spline, part in zip(splines, rising)]
        splines = [falling[0], *[down + up for down, up in zip(falling[1:], rising)], rising[-1]]
    return splines


def _stencil(place: Array, size: int, order: int, mode: str) -> list[tuple[Array, Array]]:
    """The index and the weight of each coefficient along one axis that counts at `place`."""
    if mode == "wrap" and size > 1:
        place = where((place < 0) | (place > size - 1), place % (size - 1), place)
    place = place + (0.5 if order % 2 == 0 else 0)
    cell = np.floor(place)
    if mode == "constant" and order % 2:
        cell = np.minimum(cell, size - 2)  # On the last sample, take the slope from within.
    first = cast(where(np.isfinite(cell), cell, 0), np.intp) - order // 2
    beyond = _KNOTS_BEYOND.get(mode, "mirror")
    return [(folded(first + at, size, beyond), weight) for at, weight in enumerate(_basis(place - cell, order))]


@on_values
def _interpolated(x: Array, places: Sequence[Array], order: int, mode: str, fill: Operand, separable: bool) -> Array:
    """The spline with coefficients `x` at `places`: an array per axis, or with `separable` the axes of a grid."""
    x = cast(x, float)
    if mode == "grid-constant":
        x, places = extended(x, [(1, 1)] * x.ndim, "constant", fill), [place + 1 for place in places]
    stencils = [_stencil(place, size, order, mode) for place, size in zip(places, x.shape)]
    if separable:
        out = x
        for axis, stencil in enumerate(stencils):
            before = (slice(None),) * axis
            out = sum(getitem(out, (*before, index.reshape(-1))) * weight for index, weight in stencil)
    else:
        out = 0
        for corner in itertools.product(*stencils):
            term = getitem(x, tuple(index for index, _ in corner))
            for _, weight in corner:
                term = term * weight
            out = out + term
    for place, size in zip(places, x.shape):
        if mode == "constant":
            out = where((place >= 0) & (place <= size - 1), out, fill)
        elif mode != "grid-constant":  # To SciPy, a NaN is outside whatever the mode.
            out = where(np.isnan(place), fill, out)
    return out


def _store(output: Any, values: Array) -> None:
    if output.dtype.kind in "iu":  # SciPy rounds halves away from zero, and saturates.
        limits = np.iinfo(output.dtype)
        values = np.clip(np.trunc(values + np.copysign(0.5, values)), limits.min, limits.max)
    output[...] = values


@beneath(_nd_image.geometric_transform)
def geometric_transform(
    x: Array,
    mapping: Any,
    coordinates: Array | None,
    matrix: Array | None,
    offset: Array | None,
    output: Any,
    order: int,
    mode: int,
    fill: Operand,
    margin: int,
    *extras: Any,
) -> None:
    if mapping is not None:
        raise UnsupportedError("geometric_transform has no gradient rule.", "pass coordinates to map_coordinates.")
    if coordinates is None:
        assert matrix is not None and offset is not None
        grid = np.indices(output.shape, float, sparse=True)
        coordinates = [
            sum((row[at] * axis for at, axis in enumerate(grid)), start) for row, start in zip(matrix, offset)
        ]
    places = [cast(place, float) + margin for place in coordinates]
    _store(output, _interpolated(x, places, order, MODES[mode], fill, separable=False))


@beneath(_nd_image.zoom_shift)
def zoom_shift(
    x: Array,
    zoom: Array | None,
    shift: Array | None,
    output: Any,
    order: int,
    mode: int,
    fill: Operand,
    margin: int,
    grid_mode: bool,
) -> None:
    places = []
    for axis, place in enumerate(np.indices(output.shape, float, sparse=True)):
        place = place if shift is None else place + shift[axis]
        if zoom is not None:
            place = (place + 0.5) * zoom[axis] - 0.5 if grid_mode else place * zoom[axis]
        places.append(place + margin)
    _store(output, _interpolated(x, places, order, MODES[mode], fill, separable=True))


def _declare(function: Any, arguments: Any) -> None:
    def sample(f: Any, draw: Any) -> Any:
        return f(draw.array((4, 5)), *arguments(draw), order=draw.pick(0, 1, 2, 3, 3), mode=draw.pick(*MODES), cval=0.5)

    followed(function, sample)


_declare(ndimage.map_coordinates, lambda draw: [draw.array((2, 4), -2, 6)])
_declare(ndimage.affine_transform, lambda draw: [draw.array(draw.pick(2, (2, 2)), 0.3, 1), draw.array(2)])
_declare(ndimage.shift, lambda draw: [draw.array(2)])
_declare(ndimage.zoom, lambda draw: [draw.pick(1.5, (2, 0.7))])
_declare(ndimage.rotate, lambda draw: [draw.array((), 20, 25)[()], (1, 0), False])
followed(ndimage.spline_filter, lambda f, draw: f(draw.array((3, 4)), draw.pick(2, 3, 5), mode=draw.pick(*MODES)))
followed(ndimage.spline_filter1d, lambda f, draw: [f(draw.array(_SHORT), mode=mode) for mode in MODES])
