"""Picking entries by index or by mask."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from gradients.arrays import as_array, as_operand, promoted
from gradients.base.arithmetic import cast
from gradients.base.indexing import getitem, nonzero_indices
from gradients.base.selection import where
from gradients.base.shapes import laid_out, lanes_of, ravel
from gradients.declare import composite
from gradients.numpy_ops.core.running import cut
from gradients.traced import Array, Operand, Shape, fails, map_nested, observe


def bounded(indices: Array, size: int, mode: str) -> Array:
    """`indices` after the `mode` of `take`, `put` and `choose`."""
    indices = indices if indices.dtype.kind in "iu" else cast(indices, np.intp)
    if mode not in ("raise", "wrap", "clip"):
        raise ValueError(f"clipmode must be one of 'clip', 'raise', or 'wrap' (got {mode!r})")
    return indices if mode == "raise" else indices % size if mode == "wrap" else np.clip(indices, 0, size - 1)


def _sample_take(f: Any, draw: Any) -> Any:
    x = draw.array((2, 3))
    return f(x, draw.pick(1, [[0, -1], [1, 1]]), draw.pick(None, 0, -1)), f(
        x, [-4, 7], 1, mode=draw.pick("wrap", "clip")
    )


@composite(np.take, sample=_sample_take)
def take(a: Array, indices: Array, axis: int | None = None, out: None = None, mode: str = "raise") -> Array:
    a, axis = lanes_of(a, axis)
    found = getitem(a, (*(slice(None),) * axis, bounded(indices, a.shape[axis], mode)))
    return found if a.ndim == indices.ndim == 1 else laid_out(found)


def key_along(shape: Shape, indices: Array, axis: int) -> tuple[Array, ...]:
    if len(shape) != indices.ndim:
        raise ValueError("`indices` and `arr` must have the same number of dimensions")
    axis = normalize_axis_index(axis, len(shape))
    grids = [np.arange(size).reshape(-1, *(1,) * (len(shape) - at - 1)) for at, size in enumerate(shape) if at != axis]
    return (*grids[:axis], indices, *grids[axis:])


@composite(np.take_along_axis, sample=lambda f, draw: f(draw.array((2, 3)), np.array([[1, 1, 0]]), draw.axis(2)))
def take_along_axis(arr: Array, indices: Array, axis: int | None = -1) -> Array:
    arr, axis = lanes_of(arr, axis)
    return getitem(arr, key_along(arr.shape, indices, axis))


@composite(np.compress, sample=lambda f, draw: f([False, True], draw.array((2, 3)), draw.pick(None, 0, 1)))
def compress(condition: Array, a: Array, axis: int | None = None, out: None = None) -> Array:
    if condition.ndim != 1:
        raise ValueError("condition must be a 1-d array")
    return take(a, nonzero_indices(condition)[0], axis)


@composite(np.extract, sample=lambda f, draw: f(np.eye(2, 3), draw.array((2, 3))))
def extract(condition: Array, arr: Array) -> Array:
    return compress(ravel(condition), arr)


@composite(np.choose, sample=lambda f, draw: f([2, 0, 1], [draw.array((3,)), draw.array((2, 1)), 1.0]))
def choose(a: Array, choices: Any, out: None = None, mode: str = "raise") -> Array:
    options = [as_operand(x) for x in choices]
    a = bounded(a, len(options), mode)
    if fails(np.all((a >= 0) & (a < len(options)))):
        raise ValueError("invalid entry in choice array")
    return select([a == at for at in range(len(options))], options, options[0])


@composite(np.select, sample=lambda f, draw: f([*draw.mask((2, 3))], [draw.array((2, 3)), 1.0], draw.array(())))
def select(condlist: Any, choicelist: Any, default: Operand = 0) -> Array:
    choices = [as_operand(x) for x in choicelist]
    dtype = promoted(*choices, default)
    found = cast(default, dtype)
    for condition, choice in reversed(list(zip(map(as_array, condlist), choices, strict=True))):
        if condition.dtype != bool:
            raise TypeError("invalid entry in condlist: should be boolean ndarray")
        found = where(condition, cast(choice, dtype), found)
    return laid_out(found)


def _take_runs(a: Array, places: np.ndarray, axis: int) -> Array:
    """`take`, as a few slices where `places` are a few long runs."""
    breaks = np.flatnonzero(np.diff(places) != 1) + 1
    if len(breaks) >= min(len(places) // 64, 16):
        return getitem(a, (*(slice(None),) * axis, places))
    return np.concatenate([cut(a, axis, int(run[0]), int(run[-1]) + 1) for run in np.split(places, breaks)], axis)


@composite(np.delete, sample=lambda f, draw: f(draw.array((3, 3)), draw.pick(1, [0, -1], slice(2)), draw.pick(None, 1)))
def delete(arr: Array, obj: Any, axis: int | None = None) -> Array:
    (arr, axis), obj = lanes_of(arr, axis), map_nested(observe, obj)
    kept = np.delete(np.arange(arr.shape[axis]), obj)
    if isinstance(obj, slice) or (np.size(obj) == 1 and np.asarray(obj).dtype != bool):
        return laid_out(_take_runs(arr, kept, axis), "A", arr)
    return getitem(arr, (*(slice(None),) * axis, kept))  # As in NumPy, which gives its order in memory.


def _sample_insert(f: Any, draw: Any) -> Any:
    return f(draw.array((2, 2)), draw.pick(1, [1], [0, 2]), draw.array(draw.pick((), (2,))), draw.pick(None, 0, 1))


@composite(np.insert, sample=_sample_insert)
def insert(arr: Array, obj: Any, values: Array, axis: int | None = None) -> Array:
    (arr, axis), obj = lanes_of(arr, axis), map_nested(observe, obj)
    size = arr.shape[axis]
    places = np.arange(*obj.indices(size)) if isinstance(obj, slice) else np.asarray(obj)
    starts = np.zeros(np.count_nonzero(places) if places.dtype == bool else places.shape, int)[()]
    # NumPy lays the new entries out, in an array that has none of its own.
    hollow = np.empty((*arr.shape[:axis], 0, *arr.shape[axis + 1 :]), int)
    new = take(cast(values, arr.dtype), np.insert(hollow, starts, np.arange(values.size).reshape(values.shape), axis))
    order = np.insert(np.arange(size), obj, np.arange(size, size + new.shape[axis]))
    return laid_out(_take_runs(np.concatenate([arr, new], axis), order, axis), "A", arr)


def _up_to_diagonal(m: Array, k: int) -> np.ndarray:
    return np.tri(m.shape[-2:][0], m.shape[-1], k, bool)


def _sample_triangle(f: Any, draw: Any) -> Any:
    return f(draw.array(draw.pick((3,), (2, 3), (2, 3, 2)), complex=True), draw.pick(0, 1, -1))


@composite(np.tril, sample=_sample_triangle)
def tril(m: Array, k: int = 0) -> Array:
    return where(_up_to_diagonal(m, k), m, m.dtype.type(0))


@composite(np.triu, sample=_sample_triangle)
def triu(m: Array, k: int = 0) -> Array:
    return where(_up_to_diagonal(m, k - 1), m.dtype.type(0), m)
