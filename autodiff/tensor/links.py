"""How a view reads itself from its parent and writes itself back.

A link is an op and its params (a basic index, a reshape, a transpose, a broadcast, a complex part), or a `Link` for
the views that no single op gives.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gradients.base import arithmetic, shapes
from gradients.base.indexing import gather
from gradients.keys import Key

VIEWING_OPS = {gather, shapes.reshape, shapes.transpose, shapes.broadcast_to, arithmetic.real, arithmetic.imag}
_BASIC = frozenset({int, slice, type(Ellipsis)})


class Link(NamedTuple):
    read: Callable[[Any], Any]
    evaluate: Callable[[np.ndarray], np.ndarray]
    write_back: Callable[[Any, Any], None]

    def __call__(self, whole: Any) -> Any:
        return self.read(whole)


def at_traced_integers(key: Key, integers: tuple[Any, ...]) -> Link:
    return Link(
        lambda whole: gather(whole, *integers, key=key),
        lambda layout: gather.evaluate(layout, *[0] * len(integers), key=key),
        lambda parent, new: parent.write(key, integers, new),
    )


def strided(select: Callable[[np.ndarray], np.ndarray], read: Callable[[Any], Any]) -> Link:
    def write_back(parent: Any, new: Any) -> None:
        parent.flat[read(np.arange(parent.size).reshape(parent.shape))] = new

    return Link(read, select, write_back)


def _reinterpret(x: Any) -> Any:
    if x.dtype.kind == "c":
        return np.stack([x.real, x.imag], -1).reshape(*x.shape[:-1], -1)
    return x[..., ::2] + 1j * x[..., 1::2]


def as_pairs(dtype: Any) -> Link:
    """Complex entries seen as pairs of real ones, or the reverse."""

    def write_back(parent: Any, new: Any) -> None:
        parent.write((Ellipsis,), (), _reinterpret(np.broadcast_to(new, parent.layout().view(dtype).shape)))

    return Link(_reinterpret, lambda layout: layout.view(dtype), write_back)


def select(link: Any, params: dict[str, Any], array: np.ndarray) -> np.ndarray:
    """NumPy's own view of `array`."""
    return array.reshape(params["shape"]) if link is shapes.reshape else np.asarray(link.evaluate(array, **params))


def write_back(link: Any, params: dict[str, Any], parent: Any, new: Any) -> None:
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
    place: list[Any] = list(starts)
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


def address(array: np.ndarray) -> int:
    return array.__array_interface__["data"][0]
