"""`numpy.lib.stride_tricks`. Its views read the entries that NumPy's strides would reach."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib import stride_tricks
from numpy.lib.array_utils import normalize_axis_tuple

from gradients.base.indexing import getitem
from gradients.base.shapes import as_shape
from gradients.declare import composite
from gradients.errors import UnsupportedError
from gradients.numpy_ops.core.joining import hankel_matrix
from gradients.numpy_ops.core.running import cut
from gradients.traced import Array, Shape, Traced

_FEW_SLICES = 16


def windows(x: Array, size: int, axis: int) -> Array:
    """Every run of `size` entries along a non-negative axis, as a new last axis."""
    count = x.shape[axis] - size + 1
    if 0 < size <= _FEW_SLICES:  # Slices need no table of indices, and their gradient no scatter.
        return np.stack([cut(x, axis, start, start + count) for start in range(size)], -1)
    return np.moveaxis(hankel_matrix(np.moveaxis(x, axis, -1), count, size), -2, axis)


def _sample_windows(f: Any, draw: Any) -> Any:
    return f(draw.array((3, 4)), *draw.pick(((2, 3),), (2, 0), ((2, 2), (1, 1)))), f(draw.array((18,)), 17)


@composite(stride_tricks.sliding_window_view, handles=True, sample=_sample_windows)
def sliding_window_view(
    x: Array, window_shape: Any, axis: Any = None, *, subok: bool = False, writeable: bool = False
) -> Array:
    sizes = as_shape(window_shape)

    def select(whole: np.ndarray) -> np.ndarray:
        return stride_tricks.sliding_window_view(whole, sizes, axis, writeable=writeable)

    def read(whole: Array) -> Array:
        axes = range(whole.ndim) if axis is None else normalize_axis_tuple(axis, whole.ndim, allow_duplicate=True)
        for size, along in zip(sizes, axes):
            whole = windows(whole, size, along)
        return whole

    checked = select(np.empty(x.shape, bool) if isinstance(x, Traced) else x)
    return x.strided_view(select, read) if isinstance(x, Traced) else checked


def _offsets(shape: Shape, strides: Shape) -> np.ndarray:
    return np.asarray(
        sum(index * stride for index, stride in zip(np.indices(shape, sparse=True), strides, strict=True))
    )


@composite(
    stride_tricks.as_strided,
    handles=True,
    sample=lambda f, draw: f(x := draw.array((2, 3)), (4, 3), (x.itemsize, draw.pick(0, x.itemsize))),
)
def as_strided(x: Array, shape: Any = None, strides: Any = None, subok: bool = False, writeable: bool = True) -> Array:
    if not isinstance(x, Traced):
        return stride_tricks.as_strided(x, shape, strides, writeable=writeable)
    return _restrided(x, shape, strides, writeable)


def _places_within(root: Array, offsets: np.ndarray) -> np.ndarray:
    """The flat index of the entry of `root` at each offset in bytes from its first."""
    if root.flags.c_contiguous:
        places, between = np.divmod(offsets, root.itemsize)
        found = (between == 0) & (places >= 0) & (places < root.size)
    else:
        own = _offsets(root.shape, root.strides).ravel()
        order = np.argsort(own)
        places = order.take(np.searchsorted(own, offsets, sorter=order), mode="clip")
        found = own[places] == offsets
    if not found.all():
        raise UnsupportedError(
            "as_strided reaches memory that holds no entry of the array it was given.",
            "keep its shape and strides within that array, or use sliding_window_view.",
        )
    return places


def _restrided(x: Array, shape: Any, strides: Any, writeable: bool) -> Array:
    """The strides may leave `x` for the rest of the array that it views, so the result is a view of that."""
    base = getattr(x, "base", None)
    root = base if base is not None and base.dtype == x.dtype else x
    view = stride_tricks.as_strided(x.layout(), shape, strides)
    start = 0 if root is x else view.ctypes.data - root.layout().ctypes.data
    places = _places_within(root, start + _offsets(view.shape, view.strides))
    corner = [slice(at, None) for at in np.unravel_index(_places_within(root, np.array(start)), root.shape)]
    return root.strided_view(
        lambda whole: stride_tricks.as_strided(whole[(*corner, ...)], view.shape, view.strides, writeable=writeable),
        lambda whole: getitem(whole.reshape(-1), places),
    )
