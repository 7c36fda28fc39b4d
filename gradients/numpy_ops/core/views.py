"""The functions for which NumPy gives views. They get the tensors themselves, and build on the base's views."""

from __future__ import annotations

import itertools
import operator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from gradients.base.indexing import gather, update
from gradients.base.shapes import broadcast, moveaxis, swapaxes
from gradients.declare import composite
from gradients.keys import INDEX
from gradients.numpy_ops.core.checks import note_tie
from gradients.numpy_ops.core.running import cut
from gradients.traced import Array, Spec, Traced, observe, zeros


def _declare_at_least(function: Any, *keys: Any) -> None:
    """`keys[rank]` raises an array of that rank."""

    @composite(function, handles=True, sample=lambda f, draw: (f(draw.array()), f(draw.array(), draw.array(()))))
    def at_least(*arys: Array) -> Any:
        raised = tuple([x[keys[x.ndim]] if x.ndim < len(keys) else x for x in arys])
        return raised[0] if len(raised) == 1 else raised


_declare_at_least(np.atleast_1d, None)
_declare_at_least(np.atleast_2d, (None, None), None)
_declare_at_least(np.atleast_3d, (None, None, None), (None, ..., None), (..., None))


@composite(np.broadcast_arrays, handles=True, sample=lambda f, draw: f(*map(draw.array, draw.broadcast_shapes(3))))
def broadcast_arrays(*args: Array, subok: bool = False) -> tuple[Array, ...]:
    shape = np.broadcast_shapes(*[x.shape for x in args])
    return tuple([x if x.shape == shape else broadcast(x, shape) for x in args])


def _sample_cube(f: Any, draw: Any) -> Any:
    return f(draw.array((2, 3, 4)))


@composite(np.flip, handles=True, sample=lambda f, draw: f(draw.array((2, 3, 2)), draw.axes(3)))
def flip(m: Array, axis: Any = None) -> Array:
    axes = range(m.ndim) if axis is None else normalize_axis_tuple(axis, m.ndim)
    return m[tuple(slice(None, None, -1 if at in axes else None) for at in range(m.ndim))]


@composite(np.flipud, handles=True, sample=_sample_cube)
def flipud(m: Array) -> Array:
    return flip(m, 0)


@composite(np.fliplr, handles=True, sample=_sample_cube)
def fliplr(m: Array) -> Array:
    return flip(m, 1)


@composite(
    np.rot90, handles=True, sample=lambda f, draw: f(draw.array((2, 3, 4)), draw.axis(4), draw.pick((0, 1), (2, 0)))
)
def rot90(m: Array, k: int = 1, axes: Any = (0, 1)) -> Array:
    first, second = normalize_axis_tuple(axes, m.ndim)
    flipped = flip(m, [(), second, (first, second), first][k % 4])
    return swapaxes(flipped, first, second) if k % 2 else flipped


@composite(np.matrix_transpose, handles=True, sample=_sample_cube)
def matrix_transpose(x: Array) -> Array:
    return swapaxes(x, -1, -2)


@composite(np.rollaxis, handles=True, sample=lambda f, draw: f(draw.array((2, 3, 4)), draw.axis(3), draw.axis(3)))
def rollaxis(a: Array, axis: int, start: int = 0) -> Array:
    axis, start = normalize_axis_index(axis, a.ndim), start + a.ndim if start < 0 else start
    return moveaxis(a, axis, start - (axis < start))


@composite(np.unstack, handles=True, sample=lambda f, draw: f(draw.array((2, 3)), axis=draw.axis(2)))
def unstack(x: Array, *, axis: int = 0) -> tuple[Array, ...]:
    return tuple(moveaxis(x, axis, 0))


def _sample_split(f: Any, draw: Any) -> Any:
    return f(draw.array((4, 2, 4)), draw.pick(2, [1, 3]))


@composite(np.array_split, handles=True, sample=lambda f, draw: f(draw.array((2, 5)), draw.pick(3, [1, 7]), -1))
def array_split(ary: Array, indices_or_sections: Any, axis: int = 0) -> list[Array]:
    axis = normalize_axis_index(axis, ary.ndim)
    if np.ndim(indices_or_sections):
        edges = [0, *map(operator.index, indices_or_sections), ary.shape[axis]]
    else:
        if (count := int(indices_or_sections)) <= 0:
            raise ValueError("number sections must be larger than 0.")
        size, longer = divmod(ary.shape[axis], count)
        edges = [at * size + min(at, longer) for at in range(count + 1)]
    return [cut(ary, axis, start, stop) for start, stop in itertools.pairwise(edges)]


@composite(np.split, handles=True, sample=_sample_split)
def split(ary: Array, indices_or_sections: Any, axis: int = 0) -> list[Array]:
    if not np.ndim(indices_or_sections) and ary.shape[axis] % indices_or_sections:
        raise ValueError("array split does not result in an equal division")
    return array_split(ary, indices_or_sections, axis)


def _declare_split(function: Any, axis: int, rank: int) -> None:
    @composite(function, handles=True, sample=_sample_split)
    def split_along(ary: Array, indices_or_sections: Any) -> list[Array]:
        if ary.ndim < rank:
            raise ValueError(f"{function.__name__} only works on arrays of {rank} or more dimensions")
        return split(ary, indices_or_sections, min(axis, ary.ndim - 1))


_declare_split(np.vsplit, 0, 2)
_declare_split(np.hsplit, 1, 1)
_declare_split(np.dsplit, 2, 3)


def sample_diagonal(f: Any, draw: Any) -> Any:
    return f(draw.array((3, 2, 4), complex=True), draw.pick(0, 1, -1, 5), *draw.pick((), (2, 0), (-2, -1)))


@composite(np.diagonal, handles=True, sample=sample_diagonal)
def diagonal(a: Array, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Array:
    if not isinstance(a, Traced):
        return np.diagonal(a, offset, axis1, axis2)
    offset = operator.index(offset)
    places = np.arange(np.broadcast_to(False, a.shape).diagonal(offset, axis1, axis2).shape[-1])
    rows, columns = places + max(-offset, 0), places + max(offset, 0)

    def read(whole: Array) -> Array:
        moved = whole if (axis1, axis2, whole.ndim) == (0, 1, 2) else moveaxis(whole, (axis1, axis2), (-2, -1))
        return gather(moved, rows, columns, key=(..., INDEX, INDEX))

    return a.strided_view(lambda whole: whole.diagonal(offset, axis1, axis2), read)


@composite(np.diag, handles=True, sample=lambda f, draw: f(draw.array(draw.pick((3,), (3, 4))), draw.pick(0, 1, -2)))
def diag(v: Array, k: int = 0) -> Array:
    if v.ndim == 2:
        return diagonal(v, k)
    if v.ndim != 1:
        raise ValueError("Input must be 1- or 2-d.")
    places, size = np.arange(len(v)), len(v) + abs(k)
    return update(zeros(Spec((size, size), v.dtype)), v, places + max(-k, 0), places + max(k, 0), key=(INDEX, INDEX))


@composite(np.diagflat, sample=lambda f, draw: f(draw.array((2, 2)), draw.pick(0, -1)))
def diagflat(v: Array, k: int = 0) -> Array:
    return diag(v.reshape(-1), k)


@composite(np.trace, sample=sample_diagonal)
def trace(a: Array, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None, out: None = None) -> Array:
    return np.sum(diagonal(a, offset, axis1, axis2), -1, dtype)


@composite(
    np.trim_zeros,
    handles=True,
    sample=lambda f, draw: f(draw.array((5,)) * np.array([0, 1, 0, 1, 0], np.float32), "fb"),
)
def trim_zeros(filt: Array, trim: str = "fb", axis: Any = None) -> Array:
    present = observe(filt != 0)
    key = [slice(None)] * filt.ndim
    for at in range(filt.ndim) if axis is None else normalize_axis_tuple(axis, filt.ndim):
        places = np.nonzero(present)[at]
        front, back = (side in trim.lower() for side in "fb")
        key[at] = (
            slice(places.min() if front else None, places.max() + 1 if back else None) if places.size else slice(0)
        )
    trimmed = filt[tuple(key)]
    if trimmed.shape != filt.shape:
        note_tie(filt)
    return trimmed
