"""How a view reads itself from its parent and writes itself back.

A link is an op and its params (a basic index, a reshape, a transpose, a broadcast, a complex part), or a `Link` for
the views that no single op gives.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import DTypeLike

from autodiff.tensor.signatures import Numeric
from autodiff.tensor.value import Value
from gradients.base import arithmetic, shapes
from gradients.base.indexing import gather
from gradients.keys import Key
from gradients.op import Op

VIEWING_OPS = {gather, shapes.reshape, shapes.transpose, shapes.broadcast_to, arithmetic.real, arithmetic.imag}
_BASIC = frozenset({int, slice, type(Ellipsis)})


class Link(NamedTuple):
    read: Callable[[Numeric], Numeric]
    evaluate: Callable[[np.ndarray], np.ndarray]
    write_back: Callable[[Any, Any], None]
    may_overlap: bool = False
    is_fixed: bool = True
    """Whether its place in the parent is known without the values of traced indices."""

    def __call__(self, whole: Numeric) -> Numeric:
        return self.read(whole)


def at_traced_integers(key: Key, integers: tuple[object, ...]) -> Link:
    return Link(
        lambda whole: gather(whole, *integers, key=key),
        lambda layout: gather.evaluate(layout, *[0] * len(integers), key=key),
        lambda parent, new: parent.write(key, integers, new),
        is_fixed=False,
    )


def strided(select: Callable[[np.ndarray], np.ndarray], read: Callable[[Numeric], Numeric]) -> Link:
    def write_back(parent: Value, new: Numeric) -> None:
        parent.flat[read(np.arange(parent.size).reshape(parent.shape))] = new

    return Link(read, select, write_back, may_overlap=True)


def _reinterpret(x: Any) -> Numeric:
    if x.dtype.kind == "c":
        return np.stack([x.real, x.imag], -1).reshape(*x.shape[:-1], -1)
    return x[..., ::2] + 1j * x[..., 1::2]


def as_pairs(dtype: DTypeLike) -> Link:
    """Complex entries seen as pairs of real ones, or the reverse."""

    def write_back(parent: Value, new: Numeric) -> None:
        parent.write((Ellipsis,), (), _reinterpret(np.broadcast_to(new, parent.layout().view(dtype).shape)))

    return Link(_reinterpret, lambda layout: layout.view(dtype), write_back)


def select(link: Link | Op, params: dict[str, Any], array: np.ndarray) -> np.ndarray:
    """NumPy's own view of `array`."""
    return array.reshape(params["shape"]) if link is shapes.reshape else np.asarray(link.evaluate(array, **params))


def write_back(link: Link | Op, params: dict[str, Any], parent: Value, new: Any) -> None:
    """Make the view of `parent` hold `new`, which has the view's shape or is a scalar."""
    if type(link) is Link:
        return link.write_back(parent, new)
    if link is gather:
        return parent.write(params["key"], (), new)
    if link is shapes.reshape and new.shape:
        new = new.reshape(parent.shape)
    elif link is shapes.transpose and new.shape:
        new = new.transpose(shapes.inverse_permutation(params["axes"]))
    elif link is arithmetic.real:
        new = new + 1j * parent.value.imag
    elif link is arithmetic.imag:
        new = parent.value.real + 1j * new
    return parent.write((Ellipsis,), (), new)


def place_in_root(view: np.ndarray, root: np.ndarray, key: Key) -> Key | None:
    """A key that selects from the root what `key` does from its view, so that the rest of the view is not touched."""
    if view.dtype != root.dtype or not root.size or not _BASIC.issuperset(map(type, key)):
        return None
    part = view[key if Ellipsis in key else (*key, Ellipsis)]
    offset = address(part) - address(root)
    starts = [offset // stride % size for stride, size in zip(root.strides, root.shape)]
    if not part.shape:
        return None if Ellipsis in key else tuple(starts)
    place: list[int | slice] = list(starts)
    for size, stride in zip(part.shape, part.strides):
        fitting = [at for at, unit in enumerate(root.strides) if root.shape[at] > 1 and unit <= abs(stride)]
        if not fitting or not view.flags.writeable:
            return None
        axis = max(fitting, key=root.strides.__getitem__)
        step = stride // root.strides[axis]
        stop = starts[axis] + size * step
        place[axis] = slice(starts[axis], stop if stop >= 0 else None, step)
    found = root[tuple(place)]  # A reshape or a transpose may have no such key.
    is_same = (found.shape, found.strides, address(found)) == (part.shape, part.strides, address(part))
    return tuple(place) if is_same else None


def _in_memory_order(array: np.ndarray) -> list[int]:
    return sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))


def is_dense(array: np.ndarray) -> bool:
    """Whether its entries fill a stretch of memory, in some order of its axes."""
    return array.transpose(_in_memory_order(array)).flags.c_contiguous


def view_as(part: np.ndarray, whole: np.ndarray, tensor: Value) -> Any:
    """The view of `tensor` that `part` is of the dense array `whole`: by a key, a reshape, or else by positions."""
    if part.dtype == whole.dtype and part.ndim and (key := place_in_root(part, whole, (Ellipsis,))):
        view = tensor[key]
    else:
        flat = (tensor.transpose(_in_memory_order(whole)) if whole.ndim > 1 else tensor).reshape(-1)
        flat = flat if part.dtype == whole.dtype else flat.view(part.dtype)
        view = _view_of_flat(part, flat, (address(part) - address(whole)) // part.itemsize)
    if not part.flags.writeable:
        view.layout().setflags(write=False)
    return view


def _view_of_flat(part: np.ndarray, flat: Any, start: int) -> Value:
    shape = part.shape
    if is_dense(part):
        order = _in_memory_order(part)
        block = flat[start : start + part.size].reshape([shape[axis] for axis in order])
        return block.transpose(np.argsort(order).tolist()) if part.ndim > 1 else block
    steps = [stride // part.itemsize for stride in part.strides]

    def pick(whole: np.ndarray) -> np.ndarray:
        return as_strided(whole[start:], shape, [step * whole.itemsize for step in steps])

    positions = pick(np.arange(flat.size)).copy()
    return flat.strided_view(pick, lambda whole: whole[positions])


def address(array: np.ndarray) -> int:
    return array.__array_interface__["data"][0]
