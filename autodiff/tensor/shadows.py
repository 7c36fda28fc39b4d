"""Differentiated values in plain arrays that are older than the call, or that other code also holds.

    model.levels[t] = x        the array's buffer gets a shadow: a tensor with the same entries, which takes the write
    model.top = levels[-3:]    any array on that buffer, however old, now stands for the same view of the shadow

Capture swaps each such array for its tensor at every use. Meanwhile the buffer itself holds marked NaNs, so that a read
which capture misses cannot pass for a constant. When the call ends, the buffer gets the shadow's values.
"""

from __future__ import annotations

import mmap
import weakref
from contextvars import ContextVar
from typing import TYPE_CHECKING

import numpy as np

from autodiff.tensor import dispatch, escapes, links
from autodiff.tensor.value import innermost
from gradients import LostGradientError, Traced
from gradients.errors import Site, user_site

if TYPE_CHECKING:
    from autodiff.tensor.tensor import Tensor

SHADOWS: dict[int, Shadow] = {}
"""By the id of the array that owns the buffer. It is nearly always empty, and hooks test it before anything else."""

_MARK = np.uint64(0x7FFD_AC00_0000_0000).view(np.float64)  # A NaN whose bits survive arithmetic and casts to float16.


def owner_of(array: np.ndarray) -> np.ndarray:
    """The last array in the chain of bases, which all views of a buffer have in common."""
    base: object = array.base
    while base is not None:
        if issubclass(type(base), np.ndarray):
            array = base  # type: ignore[assignment]
        base = base.obj if type(base) is memoryview else getattr(base, "base", None)
    return array


def is_marked(array: np.ndarray) -> np.ndarray:
    return np.abs(array.real).astype(np.float64).view(np.uint64) == _MARK.view(np.uint64)


class Shadow:
    """The tensor that stands for the buffer of `owner`."""

    def __init__(self, owner: np.ndarray, tensor: Tensor) -> None:
        self.owner, self.tensor = owner, tensor
        self.buffer = np.ndarray.view(owner, np.ndarray)
        self.site: Site | None = user_site()
        self.views: dict[int, tuple[np.ndarray, Tensor]] = {}
        for listener in dispatch.WRITE_LISTENERS:
            listener(owner)
        tensor.take_back(self.buffer.copy("K"))
        self.buffer[...] = complex(_MARK, _MARK) if owner.dtype.kind == "c" else _MARK

    def view_for(self, array: np.ndarray) -> Tensor:
        if id(array) not in self.views:
            plain = np.ndarray.view(array, np.ndarray)
            view = self.tensor if array is self.owner else links.view_as(plain, self.buffer, self.tensor)
            self.views[id(array)] = array, view
        return self.views[id(array)][1]

    def restore(self) -> LostGradientError | None:
        """Give the buffer its values. Returns the error to raise, if they are not the whole truth."""
        tensor, was_overwritten = self.tensor, not is_marked(self.buffer).all()
        outlives, values = tensor.may_vary(), innermost(tensor.value)
        if type(values) is np.ndarray and values.shape == self.buffer.shape:
            np.copyto(self.buffer, values, where=is_marked(self.buffer))
        tensor.value, tensor.storage.lent = self.buffer, True
        if outlives:
            return escapes.write_to_plain_array(self.site)
        return missed("wrote to", self.site) if was_overwritten else None


def missed(access: str, site: Site | None) -> LostGradientError:
    return LostGradientError(
        f"This line put a differentiated value into an existing array, and code that cannot be followed {access} that "
        "array afterwards: another thread, or compiled code that had kept it.",
        "hand that code a copy of the array, or write into a copy.",
        site,
    )


class Shadows:
    """The shadows of one call of a transform, and the tensors whose buffers were lent during it."""

    __slots__ = ("lenders", "made")

    def __init__(self) -> None:
        self.made: list[Shadow] = []
        self.lenders: dict[int, weakref.ref[Tensor]] = {}

    def takes(self, value: Traced) -> bool:
        """Whether a write of `value` is worth a shadow, and can have one."""
        return value.may_vary() and fits(value)

    def cover(self, array: np.ndarray, blank: Tensor) -> bool:
        """Give the buffer of `array` a shadow, if it can have one. `blank` will do unless a tensor has lent it."""
        owner = owner_of(array)
        kinds = {owner.dtype.kind, array.dtype.kind}
        if not kinds <= {"f", "c"} or not owner.dtype.isnative or not links.is_dense(owner):
            return False
        if not owner.flags.writeable or isinstance(owner.base, mmap.mmap):  # Other processes would see the NaNs.
            return False
        lender = self.lenders[id(owner)]() if id(owner) in self.lenders else None
        shadow = SHADOWS[id(owner)] = Shadow(owner, lender if lender is not None and lender.value is owner else blank)
        self.made.append(shadow)
        return True

    def restore(self) -> LostGradientError | None:
        errors = [SHADOWS.pop(id(shadow.owner)).restore() for shadow in reversed(self.made)]
        return next(filter(None, errors), None)

    def drop(self) -> None:
        for shadow in self.made:
            del SHADOWS[id(shadow.owner)]

    def check(self, result: object) -> None:
        """Raise if `result` was computed from a buffer in place of its shadow."""
        values = innermost(result)
        is_inexact = isinstance(values, (np.ndarray, np.inexact)) and values.dtype.kind in "fc"
        if is_inexact and is_marked(np.asarray(values).reshape(-1)).any():
            raise missed("read", self.made[0].site)


current: ContextVar[Shadows | None] = ContextVar("shadows", default=None)


def fits(value: Traced) -> bool:
    """Whether a buffer could take the numbers of `value` in the end: it is neither a batch nor a node of a graph."""
    numbers = innermost(value)
    return not isinstance(numbers, Traced) and np.shape(numbers) == value.shape


def tensor_for(array: np.ndarray) -> Tensor | None:
    """What stands for `array`, if its buffer has a shadow."""
    shadow = SHADOWS.get(id(owner_of(array)))
    return None if shadow is None else shadow.view_for(array)
