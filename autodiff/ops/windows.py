"""Convolution and pooling of (batch, *space, channels) arrays, as sums over the offsets within a window.

`padding` is "VALID" (none) or "SAME" (one output per stride, with the odd pixel of padding at the end).
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from autodiff.ops.declare import IMAGES, as_sizes, operation, require_axes, require_choice
from gradients.base.indexing import added_at
from gradients.errors import Error
from gradients.traced import Array, Shape


class Grid:
    """Where a window lands on an input of `shape`. A single stride or dilation serves every axis."""

    def __init__(self, shape: Shape, window: Any, strides: Any, padding: str, dilations: Any = 1) -> None:
        require_choice(padding, "padding", "VALID", "SAME")
        sizes = np.array(shape[1:-1])
        self.window = as_sizes(window, "window", len(sizes))
        self.strides = as_sizes(strides, "strides", len(sizes))
        self.dilations = as_sizes(dilations, "dilations", len(sizes))
        spans = (self.window - 1) * self.dilations + 1
        self.counts = -(-(sizes if padding == "SAME" else sizes - spans + 1) // self.strides)
        if (self.counts < 1).any():
            raise Error(
                f"A window that spans {spans.tolist()} does not fit an input of shape {shape}.",
                'use a smaller window, or padding="SAME".',
            )
        extra = np.maximum((self.counts - 1) * self.strides + spans - sizes, 0)
        self.margins = [(0, 0), *zip((extra // 2).tolist(), (extra - extra // 2).tolist()), (0, 0)]

    def offsets(self) -> Iterator[tuple[Shape, Any]]:
        """Each offset within the window, with the entries of the padded input that it meets."""
        for offset in np.ndindex(*self.window):
            starts = self.dilations * offset
            stops = starts + (self.counts - 1) * self.strides + 1
            yield offset, (slice(None), *map(slice, starts.tolist(), stops.tolist(), self.strides.tolist()))

    def taps(self, x: Array, fill: float = 0) -> list[tuple[Shape, Array]]:
        padded = np.pad(x, self.margins, constant_values=fill)
        return [(offset, padded[key]) for offset, key in self.offsets()]


def _total(terms: Iterator[Array]) -> Array:
    return functools.reduce(np.add, terms)


def _require_filters(x: Array, filters: Array, axis: int) -> None:
    """`axis` of the filters meets the channels of `x`."""
    require_axes(x, "x", *IMAGES)
    require_axes(filters, "filters", "height", "width", "in", "out")
    if x.shape[3] != filters.shape[axis]:
        raise Error(
            f"The images have {x.shape[3]} channels, but filters of shape {filters.shape} take {filters.shape[axis]}.",
            "put the channels last in the images, and give the filters the axes (height, width, in, out).",
        )


def _sample_convolution(f: Any, draw: Any) -> Any:
    options = draw.pick(1, (2, 1)), draw.pick("VALID", "SAME"), draw.pick(1, 2)
    return f(draw.array((2, 4, 3, 2)), draw.array((2, 2, 2, 2)), *options)


@operation(_sample_convolution)
def conv2d(x: Array, filters: Array, strides: Any = 1, padding: str = "VALID", dilations: Any = 1) -> Array:
    """Cross-correlate images with (height, width, in, out) filters."""
    _require_filters(x, filters, 2)
    taps = Grid(x.shape, filters.shape[:2], strides, padding, dilations).taps(x)
    return _total(np.tensordot(part, filters[offset], 1) for offset, part in taps)


@operation(_sample_convolution)
def depthwise_conv2d(x: Array, filters: Array, strides: Any = 1, padding: str = "VALID", dilations: Any = 1) -> Array:
    """Cross-correlate each channel with its own (height, width, in, multiplier) filters."""
    _require_filters(x, filters, 2)
    taps = Grid(x.shape, filters.shape[:2], strides, padding, dilations).taps(x)
    found = _total(part[..., None] * filters[offset] for offset, part in taps)
    return found.reshape(*found.shape[:3], -1)


@operation(
    lambda f, draw: f(draw.array((1, 2, 2, 2)), draw.array((2, 3, 1, 2)), *draw.pick(((4, 3), 2, "SAME"), ((3, 4),)))
)
def conv2d_transpose(
    x: Array, filters: Array, output_size: Any, strides: Any = 1, padding: str = "VALID", dilations: Any = 1
) -> Array:
    """The transpose of `conv2d` with the same filters, which gives images of `output_size`, a (height, width)."""
    _require_filters(x, filters, 3)
    shape = (len(x), *as_sizes(output_size, "output_size", 2).tolist(), filters.shape[2])
    grid = Grid(shape, filters.shape[:2], strides, padding, dilations)
    if tuple(grid.counts) != x.shape[1:3]:
        raise Error(
            f"conv2d would turn images of size {shape[1:3]} into {tuple(grid.counts.tolist())}, not {x.shape[1:3]}.",
            "pass the output_size, strides and padding of the convolution that gave x.",
        )
    found = np.pad(np.zeros(shape, np.result_type(x.dtype, filters.dtype)), grid.margins)
    for offset, key in grid.offsets():
        found = added_at(found, key, np.tensordot(x, filters[offset].T, 1))
    return found[tuple(slice(before, before + size) for (before, _), size in zip(grid.margins, shape))]


def _sample_pool(f: Any, draw: Any) -> Any:
    return f(draw.array(draw.pick((2, 4, 3, 2), (1, 2, 3, 2, 1))), 2, draw.pick(None, 1), draw.pick("VALID", "SAME"))


@operation(_sample_pool)
def max_pool(x: Array, window: Any, strides: Any = None, padding: str = "VALID") -> Array:
    """The maximum of each window, over any number of space axes. Strides default to the window."""
    require_axes(x, "x", "batch", "*space", "channels")
    lowest = -np.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min
    taps = Grid(x.shape, window, window if strides is None else strides, padding).taps(x, lowest)
    return np.max(np.stack([part for _, part in taps]), 0)


@operation(_sample_pool)
def avg_pool(x: Array, window: Any, strides: Any = None, padding: str = "VALID") -> Array:
    """As `max_pool`, for means. Padding does not count."""
    require_axes(x, "x", "batch", "*space", "channels")
    grid = Grid(x.shape, window, window if strides is None else strides, padding)
    sums, counts = (_total(part for _, part in grid.taps(y)) for y in (x, np.ones((1, *x.shape[1:-1], 1), x.dtype)))
    return sums / counts
