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
    """Where the single entry at `key` of a view lies in its root, so that reading or writing it costs O(1)."""
    if len(key) != view.ndim or view.dtype != root.dtype or any(type(entry) is not int for entry in key):
        return None
    offset = view[(*key, Ellipsis)].__array_interface__["data"][0] - root.__array_interface__["data"][0]
    return tuple([offset // stride % size for stride, size in zip(root.strides, root.shape)])
