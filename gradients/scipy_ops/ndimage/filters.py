"""Linear filters, and the samples of all filters."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import ndimage

from gradients.base.arithmetic import cast
from gradients.base.selection import where
from gradients.plain import across_gaps, has_gaps, plain_result
from gradients.private import private
from gradients.scipy_ops.following import beneath, followed
from gradients.scipy_ops.ndimage.windows import MODES, on_axis, surrounded
from gradients.scipy_ops.sliding import slide
from gradients.traced import Array, Operand, Option

_nd_image = private("scipy.ndimage._nd_image")


def _correlated(x: Array, weights: Array, mode: int, fill: Operand, origins: Sequence[int]) -> Array:
    return slide(surrounded(cast(x, float), weights.shape, origins, mode, fill), weights)


def _plain_correlation(x: Any, weights: Any, mode: int, fill: Any, origins: Sequence[int]) -> np.ndarray:
    return ndimage.correlate(x, weights, float, MODES[mode], fill.item(), origins)


@beneath(_nd_image.correlate)
def correlate(x: Array, weights: Array, output: Any, mode: int, fill: Operand, origins: Option) -> None:
    arguments = x, weights, mode, np.atleast_1d(fill), tuple(origins)  # As an array, `fill` may be a gap too.
    # SciPy skips a weight of zero, so a NaN does not pass through it.
    gaps = has_gaps(arguments)
    output[...] = across_gaps(_plain_correlation, _correlated, arguments, {}) if gaps else _correlated(*arguments)


@beneath(_nd_image.correlate1d)
def correlate1d(x: Array, weights: Array, axis: int, output: Any, mode: int, fill: Operand, origin: int) -> None:
    weights = weights.reshape(on_axis(weights.size, 1, axis, x.ndim))
    output[...] = _correlated(x, weights, mode, fill, on_axis(origin, 0, axis, x.ndim))


@beneath(_nd_image.uniform_filter1d)
def uniform_filter1d(x: Array, size: int, axis: int, output: Any, mode: int, fill: Operand, origin: int) -> None:
    weights = np.full(on_axis(size, 1, axis, x.ndim), 1 / size)
    means = _correlated(x, weights, mode, fill, on_axis(origin, 0, axis, x.ndim))
    if has_gaps((x, np.atleast_1d(fill))):  # SciPy keeps a running sum, which never recovers from a NaN.
        plain = plain_result(means, ndimage.uniform_filter1d, x, size, axis, float, MODES[mode], fill, origin)
        means = where(np.isfinite(plain), means, plain)
    output[...] = means


def _declare(names: str, arguments: Any = lambda draw: (), **options: Any) -> None:
    def sample(f: Any, draw: Any) -> Any:
        picked = {name: draw.pick(*choices) for name, choices in options.items()}
        return f(draw.array((4, 5)), *arguments(draw), mode=draw.pick(*MODES), cval=0.5, **picked)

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
followed(ndimage.percentile_filter, lambda f, draw: f(draw.array(7), 40, 4, mode=draw.pick(*MODES), origin=-1))
followed(ndimage.center_of_mass, lambda f, draw: f(draw.array((3, 4), 0.5, 2)))
