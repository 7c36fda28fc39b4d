"""What stands for an instance of an ndarray subclass whose entries are traced. `capture.holders` gives its methods."""

from __future__ import annotations

import numpy as np

from gradients.traced import Array


class Mirror:
    """It is no `Tensor`, so that nothing computes with its entries behind the back of the subclass's own arithmetic."""

    __slots__ = ("__dict__", "__weakref__", "_entries")


ENTRIES = Mirror.__dict__["_entries"]
"""The slot itself, which a subclass's `__getattribute__` or `__setattr__` cannot intercept."""
STATE = Mirror.__dict__["__dict__"]


def is_subclass(kind: type) -> bool:
    """Whether `kind` is a subclass of ndarray, or a mirror of one, that may have arithmetic of its own."""
    return issubclass(kind, (np.ndarray, Mirror)) and kind not in (np.ndarray, np.memmap, np.recarray)


def bare(x: Array) -> Array:
    """The entries of an instance of a subclass, or of its mirror, as a view. Anything else is returned as it is."""
    kind = type(x)
    if issubclass(kind, Mirror):
        return ENTRIES.__get__(x)
    return np.ndarray.view(x, np.ndarray) if kind is not np.ndarray and issubclass(kind, np.ndarray) else x


def instance_of(kind: type, entries: np.ndarray, state: dict[str, object]) -> np.ndarray:
    """A true instance of `kind` on `entries`, with `state` for its attributes."""
    instance: np.ndarray = np.asarray(entries).view(kind)
    if hasattr(instance, "__dict__"):
        object.__setattr__(instance, "__dict__", state)
    return instance


def instance_like(x: Mirror, entries: np.ndarray) -> np.ndarray:
    """A true instance on `entries` that shares the attributes of `x`."""
    return instance_of(x.__class__, entries, STATE.__get__(x))
