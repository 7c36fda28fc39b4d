"""Convolutions and correlations, in each mode and with each boundary."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np
from scipy import signal

from gradients.base.arithmetic import cast
from gradients.declare import composite
from gradients.errors import UnsupportedError
from gradients.numpy_ops.core.views import flip
from gradients.numpy_ops.linalg.matrices import conj
from gradients.plain import mind_gaps
from gradients.scipy_ops.boundaries import extended
from gradients.scipy_ops.following import follow, followed
from gradients.scipy_ops.sliding import convolution, slide, window
from gradients.traced import Array, Operand, Shape, may_vary

_MODES = ("full", "same", "valid")
_BOUNDARIES = {"fill": "constant", "pad": "constant", "wrap": "wrap", "circular": "wrap"}
_BOUNDARIES |= {"symm": "reflect", "symmetric": "reflect"}


def _check(in1: Array, in2: Array, mode: str) -> None:
    if in1.ndim != in2.ndim:
        raise ValueError("in1 and in2 should have the same dimensionality")
    if mode not in _MODES:
        raise ValueError("acceptable mode flags are 'valid', 'same', or 'full'")


def _inputs_swap_needed(mode: str, first: Shape, second: Shape) -> bool:
    """Whether the first array is the one that slides within the other."""
    if mode != "valid" or all(map(operator.ge, first, second)):
        return False
    if not all(map(operator.le, first, second)):
        raise ValueError("For 'valid' mode, one must be at least as large as the other in every dimension")
    return True


def _sample(f: Any, draw: Any) -> Any:
    shapes = draw.pick([(5,), (2,)], [(3,), (12,)], [(4, 5), (2, 3)], [(2, 2, 3), (3, 4, 4)])
    x, y = (draw.array(shape, complex=True) for shape in shapes)
    return [f(x, y, mode) for mode in _MODES]


@composite(signal.convolve, sample=_sample)
def convolve(in1: Array, in2: Array, mode: str = "full", method: str = "auto") -> Array:
    _check(in1, in2, mode)
    if not in1.ndim:
        return in1 * in2
    if mode == "valid":
        x, kernel = (in2, in1) if _inputs_swap_needed(mode, in1.shape, in2.shape) else (in1, in2)
        return slide(x, flip(kernel), method)
    full = convolution(in1, in2, mode="full", method=method)
    return full if mode == "full" else window(full, [(size - 1) // 2 for size in in2.shape], in1.shape)


@composite(signal.correlate, sample=_sample)
def correlate(in1: Array, in2: Array, mode: str = "full", method: str = "auto") -> Array:
    return convolve(in1, flip(conj(in2)), mode, method)


def _sample_axes(f: Any, draw: Any) -> Any:
    return _sample(f, draw), f(draw.array((2, 5)), draw.array((1, 3)), draw.pick(*_MODES), axes=1)


followed(signal.fftconvolve, _sample_axes)


@composite(signal.oaconvolve, handles=True, sample=_sample_axes)
def oaconvolve(in1: Array, in2: Array, mode: str = "full", axes: Any = None) -> Array:
    return follow(signal.fftconvolve, in1, in2, mode, axes)


def _filter_image(image: Array, weights: Array, mode: str, boundary: str, fill: Operand, late: bool) -> Array:
    """`late` says on which side a kernel of even size has its centre."""
    _check(image, weights, mode)
    if image.ndim != 2:
        raise ValueError("the inputs must both be 2-D arrays")
    if _inputs_swap_needed(mode, image.shape, weights.shape):
        return slide(flip(weights), flip(image))
    margins = {
        "full": [(size - 1, size - 1) for size in weights.shape],
        "same": [((size - 1 + late) // 2, (size - late) // 2) for size in weights.shape],
        "valid": [],
    }[mode]
    image = cast(image, np.result_type(image.dtype, weights.dtype))
    return slide(extended(image, margins, _BOUNDARIES[boundary], fill), weights)


def _sample_image(f: Any, draw: Any) -> Any:
    image, kernel = draw.array((4, 5), complex=True), draw.array(draw.pick((2, 3), (3, 4), (6, 5)), complex=True)
    return [f(image, kernel, mode, draw.pick("fill", "wrap", "symm"), 0.5) for mode in _MODES]


@composite(signal.convolve2d, sample=_sample_image)
def convolve2d(in1: Array, in2: Array, mode: str = "full", boundary: str = "fill", fillvalue: Operand = 0) -> Array:
    return _filter_image(in1, flip(in2), mode, boundary, fillvalue, late=True)


@composite(signal.correlate2d, sample=_sample_image)
def correlate2d(in1: Array, in2: Array, mode: str = "full", boundary: str = "fill", fillvalue: Operand = 0) -> Array:
    out = _filter_image(in1, conj(in2), mode, boundary, fillvalue, late=False)
    return conj(out) if _inputs_swap_needed(mode, in1.shape, in2.shape) else out  # SciPy conjugates the smaller one.


def along(taps: Array, rank: int, axis: int = -1) -> Array:
    """A vector as a kernel that acts along one axis."""
    return taps.reshape([-1 if at == axis % rank else 1 for at in range(rank)])


@composite(
    signal.upfirdn,
    sample=lambda f, draw: f(draw.array(4), draw.array((5, 3)), draw.pick(1, 3), draw.pick(1, 2), draw.axis(2)),
)
def upfirdn(
    h: Array, x: Array, up: int = 1, down: int = 1, axis: int = -1, mode: str = "constant", cval: Operand = 0
) -> Array:
    if mode != "constant" or may_vary(cval) or cval != 0:
        raise UnsupportedError("upfirdn has a rule only for padding with zeros.", "pad with np.pad beforehand.")
    x = np.moveaxis(x, axis, -1)
    spaced = extended(x[..., None], [(0, 0)] * x.ndim + [(0, up - 1)], "constant").reshape(*x.shape[:-1], -1)
    full = convolution(spaced[..., : (x.shape[-1] - 1) * up + 1], along(h, x.ndim), mode="full", method="auto")
    return np.moveaxis(full[..., ::down], -1, axis)


mind_gaps(signal.convolve, signal.correlate, signal.convolve2d, signal.correlate2d, signal.oaconvolve, signal.upfirdn)
