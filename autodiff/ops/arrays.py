"""Scatters without mutation, bands, batched diagonals, block rearrangements and quantisation."""

from __future__ import annotations

from typing import Any

import numpy as np

from autodiff.ops.declare import IMAGES, operation, require_axes
from gradients.arrays import promoted
from gradients.base.arithmetic import cast, stop_gradient
from gradients.base.indexing import added_at
from gradients.base.selection import where
from gradients.errors import Error
from gradients.traced import Array, Operand


@operation(lambda f, draw: f(draw.array((3, 2)), [0, 2, 0], draw.array(draw.pick((), (3, 2)), complex=True)))
def scatter_add(x: Array, indices: Any, updates: Operand) -> Array:
    """A copy of `x` after `np.add.at(x, indices, updates)`, in the dtype of their sum."""
    dtype = promoted(x, updates)
    return added_at(cast(x, dtype), indices, cast(updates, dtype))


@operation(lambda f, draw: f(draw.array((2, 3, 4)), draw.pick(-1, 0, 1), draw.pick(-1, 0, 1)))
def band_part(x: Array, lower: int, upper: int) -> Array:
    """Each matrix with only `lower` diagonals below the main one and `upper` above it. A negative count keeps all."""
    require_axes(x, "x", "*batch", "rows", "columns")
    offset = np.arange(x.shape[-1]) - np.arange(x.shape[-2])[:, None]
    return where(((lower < 0) | (-offset <= lower)) & ((upper < 0) | (offset <= upper)), x, x.dtype.type(0))


@operation(lambda f, draw: f(draw.array(draw.shape(1), complex=True)))
def matrix_diag(x: Array) -> Array:
    """A diagonal matrix for each vector along the last axis. `np.linalg.diagonal` undoes it."""
    require_axes(x, "x", "*batch", "entries")
    return where(np.eye(x.shape[-1], dtype=bool), x[..., None], x.dtype.type(0))


@operation(lambda f, draw: f(draw.array((2, 4, 2, 3)), 2))
def space_to_depth(x: Array, block_size: int) -> Array:
    """Move each square block of pixels of (batch, height, width, channels) images into the channels."""
    require_axes(x, "x", *IMAGES)
    batch, height, width, channels = x.shape
    if block_size < 1 or height % block_size or width % block_size:
        raise Error(f"Blocks of {block_size} do not tile images of {height} by {width}.", "pad or crop the images.")
    rows, columns = height // block_size, width // block_size
    blocks = x.reshape(batch, rows, block_size, columns, block_size, channels).swapaxes(2, 3)
    return blocks.reshape(batch, rows, columns, block_size**2 * channels)


@operation(lambda f, draw: f(draw.array((2, 1, 2, 8)), 2))
def depth_to_space(x: Array, block_size: int) -> Array:
    """The inverse of `space_to_depth`."""
    require_axes(x, "x", *IMAGES)
    batch, rows, columns, depth = x.shape
    if block_size < 1 or depth % block_size**2:
        raise Error(
            f"{depth} channels do not fill blocks of {block_size}.", "use a multiple of block_size**2 channels."
        )
    channels = depth // block_size**2
    blocks = x.reshape(batch, rows, columns, block_size, block_size, channels).swapaxes(2, 3)
    return blocks.reshape(batch, rows * block_size, columns * block_size, channels)


# Only with steps below rounding is the straight-through gradient also the true one.
@operation(lambda f, draw: f(draw.array((6,)), draw.array((), -1.5, -1), draw.array((), 1, 1.5), 52))
def quantize(x: Array, low: Operand, high: Operand, bits: int = 8) -> Array:
    """`x` rounded to `2**bits` even levels from `low` to `high`. The gradient is that of the clipping alone."""
    clipped, step = np.clip(x, low, high), (high - low) / (2.0**bits - 1)
    return stop_gradient(low + np.rint((clipped - low) / step) * step) + (clipped - stop_gradient(clipped))
