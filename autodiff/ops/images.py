"""Resampling (batch, height, width, channels) images."""

from __future__ import annotations

from typing import Any

import numpy as np

from autodiff.ops.declare import IMAGES, as_sizes, operation, require_axes, require_choice
from gradients.base.arithmetic import cast
from gradients.base.indexing import getitem
from gradients.base.selection import where
from gradients.errors import Error
from gradients.traced import Array, Operand

_KERNELS = {
    "bilinear": (1, lambda d: 1 - d),
    "bicubic": (2, lambda d: np.where(d < 1, (1.5 * d - 2.5) * d * d + 1, ((2.5 - 0.5 * d) * d - 4) * d + 2)),
}


def _resampled(x: Array, count: int, axis: int, method: str) -> Array:
    size = x.shape[axis]
    centres = (np.arange(count) + 0.5) * size / count
    if method == "nearest":
        return np.take(x, centres.astype(np.intp), axis)
    radius, kernel = _KERNELS[method]
    places = np.floor(centres - 0.5).astype(np.intp) + np.arange(1 - radius, radius + 1)[:, None]
    weights = np.where((places >= 0) & (places < size), kernel(np.abs(places + 0.5 - centres)), 0)
    weights = (weights / weights.sum(0)).astype(np.result_type(x.dtype, np.float32))
    weights = weights.reshape(*weights.shape, *(1,) * (-axis - 1))
    return sum(np.take(x, row, axis, mode="clip") * weight for row, weight in zip(places, weights))


@operation(lambda f, draw: f(draw.array((2, 3, 4, 1)), (5, 3), draw.pick("nearest", *_KERNELS)))
def resize(images: Array, size: Any, method: str = "bilinear") -> Array:
    """Images at `size`, a (height, width), by "nearest", "bilinear" or "bicubic". Pixel centres are at halves."""
    require_choice(method, "method", "nearest", *_KERNELS)
    require_axes(images, "images", "*batch", *IMAGES[1:])
    size = as_sizes(size, "size", 2).tolist()
    return _resampled(_resampled(images, size[0], -3, method), size[1], -2, method)


def _neighbours(start: Array, stop: Array, count: int, size: int) -> tuple[list[tuple[Array, Array]], Array]:
    """For the points across each box: the two nearest pixels with their weights, and whether it is in the image."""
    steps = cast(np.linspace(0, 1, count) if count > 1 else np.array([0.5]), start.dtype)
    points = (start[:, None] * (1 - steps) + stop[:, None] * steps) * (size - 1)
    below = np.clip(np.floor(points), 0, max(size - 2, 0))
    share, index = points - below, cast(below, np.intp)
    return [(index, 1 - share), (np.minimum(index + 1, size - 1), share)], (points >= 0) & (points <= size - 1)


@operation(lambda f, draw: f(draw.array((2, 3, 4, 2)), draw.array((3, 4), -0.1, 1), [1, 0, 1], (2, draw.pick(1, 3))))
def crop_and_resize(images: Array, boxes: Array, box_indices: Array, size: Any, fill: Operand = 0.0) -> Array:
    """Sample each box of image `box_indices[i]` bilinearly at `size` points. Boxes get gradients too.

    A box is (top, left, bottom, right), where 0 and 1 are the centres of the first and last pixels.
    """
    require_axes(images, "images", *IMAGES)
    size = as_sizes(size, "size", 2).tolist()
    if box_indices.ndim != 1 or boxes.shape != (len(box_indices), 4):
        raise Error(
            f"Boxes of shape {boxes.shape} do not fit box_indices of shape {box_indices.shape}.",
            "give each box a row (top, left, bottom, right) and the index of its image.",
        )
    top, left, bottom, right = np.unstack(boxes * 1.0, axis=1)
    rows, within_rows = _neighbours(top, bottom, size[0], images.shape[1])
    columns, within_columns = _neighbours(left, right, size[1], images.shape[2])
    found = sum(
        getitem(images, (box_indices[:, None, None], row[:, :, None], column[:, None]))
        * (down[:, :, None, None] * across[:, None, :, None])
        for row, down in rows
        for column, across in columns
    )
    return where(within_rows[:, :, None, None] & within_columns[:, None, :, None], found, fill)
