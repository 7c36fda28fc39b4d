"""The functions that write to their first argument. They get the tensor itself, and assign to it."""

from __future__ import annotations

from typing import Any

import numpy as np

from gradients.base.arithmetic import cast, cast_safely
from gradients.base.indexing import nonzero_indices
from gradients.base.selection import where as select
from gradients.declare import composite
from gradients.numpy_ops.core.picking import bounded, key_along, take
from gradients.traced import Array, Operand, dtype_of


def writing(*arguments: Any) -> Any:
    """A sample that writes to a (3, 3) array. A callable among the arguments is called with `draw`."""

    def sample(f: Any, draw: Any) -> Any:
        target = draw.array((3, 3)) * draw.array(())  # Traced whenever any argument is.
        given = [argument(draw) if callable(argument) else argument for argument in arguments]
        target = target + 0 * sum(np.sum(x) for x in given if np.ndim(x) and dtype_of(x).kind == "f")
        f(target, *given)
        return target

    return sample


def _values(*shape: int) -> Any:
    return lambda draw: draw.array(shape)


def _mask(draw: Any) -> np.ndarray:
    return draw.mask((3, 3))


def _cycled(values: Array, count: int) -> Array:
    return values.reshape(()) if values.size == 1 else take(values, np.arange(count) % values.size)


@composite(np.copyto, handles=True, sample=writing(_values(3), "same_kind", _mask))
def copyto(dst: Array, src: Operand, casting: Any = "same_kind", where: Operand = True) -> None:
    src = cast_safely(src, dst.dtype, casting)
    dst[...] = src if where is True else select(where, src, dst)


@composite(np.putmask, handles=True, sample=writing(_mask, _values(2)))
def putmask(a: Array, mask: Array, values: Array) -> None:
    if values.size:
        new = _cycled(values, a.size)
        copyto(a, new.reshape(a.shape) if new.shape else new, "unsafe", cast(mask, bool).reshape(a.shape))


@composite(np.place, handles=True, sample=writing(_mask, _values(2)))
def place(arr: Array, mask: Array, vals: Array) -> None:
    if vals.size == 1 or not arr.shape:
        return putmask(arr, mask, vals)
    places = nonzero_indices(mask.reshape(arr.shape))
    if len(places[0]) and not vals.size:
        raise ValueError("Cannot insert from an empty array!")
    arr[places] = _cycled(vals, len(places[0]))
    return None


@composite(np.put, handles=True, sample=writing([0, 4, -1, 4], _values(3)))
def put(a: Array, ind: Array, v: Array, mode: str = "raise") -> None:
    if v.size:
        places = bounded(ind.reshape(-1), a.size, mode)
        # The first index keeps its sign and its excess, so that a bad one raises.
        key = []
        for size in a.shape[:0:-1]:
            places, within = np.divmod(places, size)
            key.append(within)
        (a if a.shape else a[None])[(places, *reversed(key))] = _cycled(v, ind.size)


@composite(np.put_along_axis, handles=True, sample=writing(np.array([[0], [2], [2]]), _values(3, 1), 1))
def put_along_axis(arr: Array, indices: Array, values: Array, axis: int | None) -> None:
    if axis is None:
        put(arr, indices, np.broadcast_to(values, indices.shape))
    else:
        arr[key_along(arr.shape, indices, axis)] = values


@composite(np.fill_diagonal, handles=True, sample=writing(_values(3)))
def fill_diagonal(a: Array, val: Array, wrap: bool = False) -> None:
    if a.ndim < 2 or (a.ndim > 2 and len(set(a.shape)) > 1):
        raise ValueError("array must be at least 2-d, and beyond that have dimensions of equal length")
    wraps = wrap and a.ndim == 2
    key = np.divmod(np.arange(0, a.size, a.shape[1] + 1), a.shape[1]) if wraps else (np.arange(min(a.shape)),) * a.ndim
    a[key] = _cycled(val, len(key[0]))
