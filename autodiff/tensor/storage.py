"""Writing to the value that a tensor holds.

A write replaces the value by `update(value, ...)`, which reuses the buffer when nothing else can see it. A plain buffer
may be lent to code that we cannot follow; while that code keeps it, a traced write needs `shadows`.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable
from sys import getrefcount
from typing import Any

import numpy as np

from autodiff.tensor import dispatch, escapes, shadows
from autodiff.tensor.mutators import Mutators
from autodiff.tensor.ownership import SOLE, all_eager, owns_buffer
from autodiff.tensor.signatures import Numeric, ShapeLike
from autodiff.tensor.value import Value, innermost
from gradients import LostGradientError, Traced, UnsupportedError
from gradients.base import shapes
from gradients.base.indexing import update
from gradients.keys import Key
from gradients.traced import may_vary

WHOLE = ((Ellipsis,), (slice(None),))
"""The keys that select everything."""

_LENT = (
    "A value being differentiated was written into an array that other code still holds, and that would not see it.",
    "write into a copy of the array, or hand the other code a copy.",
)


class Storage:
    """What a tensor and its views share. It is made at the first view or write, and marks a 0-d array as mutable."""

    __slots__ = ("layout", "lent", "on_write", "written")

    def __init__(self) -> None:
        self.layout: np.ndarray | None = None
        self.lent = self.written = False
        self.on_write: Callable[[Stored], None] | None = None  # Told of a tensor that is about to change.


class Stored(Mutators):
    """The part of a tensor that owns a value. One whose value is a plain array is `passive`."""

    __slots__ = ("storage", "value")
    storage: Any
    value: Any

    @property
    def is_scalar(self) -> bool:
        return self.storage is None and not self.value.ndim

    @property
    def is_padded(self) -> bool:  # type: ignore[override]
        return isinstance(self.value, Value) and self.value.is_padded

    @property
    def ndim(self) -> int:
        return self.value.ndim

    @property
    def passive(self) -> bool:
        return not isinstance(self.root.value, Traced)

    @property
    def root(self) -> Any:
        return self

    def layout(self) -> np.ndarray:
        if self.storage is not None and self.storage.layout is not None:
            return self.storage.layout
        value = self.value
        layout = value.layout() if isinstance(value, Value) else np.empty_like(value)
        if self.storage is not None:
            self.storage.layout = layout
        return layout

    def write(self, key: Key, indices: tuple[object, ...], new: Numeric) -> None:
        """Set the entries at `key` to the value `new`, which has this tensor's dtype."""
        storage = self.storage = self.storage or Storage()
        storage.written = True
        if not self.layout().flags.writeable:
            raise ValueError("assignment destination is read-only")
        if storage.on_write is not None:
            storage.on_write(self)
        traced = isinstance(new, Traced) or any(isinstance(index, Traced) for index in indices)
        if storage.lent and not self._reclaim() and not (isinstance(new, Traced) and self._shadows_its_loan(new)):
            if traced and (may_vary(new) or not all_eager(new, *indices)):
                raise escapes.remember(LostGradientError(*_LENT))
            self.tell_readers()
            update.in_place.evaluate(self.value, innermost(new), *indices, key=key)
        elif key in WHOLE and isinstance(new, Traced) and (self.shape or key == WHOLE[0]) and self._lies_like(new):
            self.value = new if new.shape == self.shape else shapes.broadcast(new, self.shape)
        elif getrefcount(self.value) == SOLE and owns_buffer(self.value) and (not traced or all_eager(new, *indices)):
            self.value = update.in_place(self.value, new, *indices, key=key)
        else:
            self.value = update(self.value, new, *indices, key=key)

    def overwrite(self, new: Numeric) -> None:
        """Set all the entries to a value with this tensor's dtype and lengths, without asking what those are."""
        if not self.is_padded:
            return self.write((Ellipsis,), (), new)
        if self.storage is not None:
            self.storage.written = True
            if self.storage.on_write is not None:
                self.storage.on_write(self)
        self.value = new

    def _lies_like(self, new: Numeric) -> bool:
        """Whether `new` can take the place of the buffer: later results get their order in memory from it."""
        data = innermost(new)
        return len(self.shape) < 2 or isinstance(data, Traced) or data.strides == self.layout().strides

    def tell_readers(self) -> None:
        for listener in dispatch.WRITE_LISTENERS:
            listener(self.value)

    def lend(self) -> np.ndarray:
        """The buffer of a passive tensor, for code that we cannot follow. It may be written to, and kept."""
        storage = self.storage = self.storage or Storage()
        if storage.on_write is not None:
            storage.on_write(self)
        if storage.lent:
            self.tell_readers()
        elif getrefcount(self.value) != SOLE or not owns_buffer(self.value):
            layout = self.layout()
            layout[...] = self.value
            self.value = layout.copy("K")
        if not storage.lent and (scope := shadows.current.get()) is not None:
            scope.lenders[id(self.value)] = weakref.ref(self)  # type: ignore[arg-type]
        storage.lent = storage.written = True
        return self.value

    def _shadows_its_loan(self, new: Traced) -> bool:
        """Go on as the shadow of the lent buffer, so that the borrower's followed code sees what is written."""
        scope = shadows.current.get()
        return scope is not None and scope.takes(new) and scope.cover(self.value, self)  # type: ignore[arg-type]

    def take_back(self, copy: np.ndarray) -> None:
        """Hold `copy` in place of a buffer that others keep."""
        storage = self.storage = self.storage or Storage()
        self.value, storage.lent, storage.written = copy, False, True

    def _reclaim(self) -> bool:
        """End a loan if the borrower kept nothing."""
        self.tell_readers()  # Tapes take their own copies, and so let go.
        self.storage.lent = getrefcount(self.value) != SOLE
        return not self.storage.lent

    def resize(self, *shape: ShapeLike, refcheck: bool = True) -> None:
        sizes = shapes.as_shape(shape[0] if len(shape) == 1 else shape)
        if self.root is not self:
            raise ValueError("cannot resize this array: it does not own its data")
        flat = np.concatenate([self.value.reshape(-1), np.zeros(max(math.prod(sizes) - self.size, 0), self.dtype)])
        self.value, self.storage = flat[: math.prod(sizes)].reshape(sizes), Storage()

    def _reshape_in_place(self, shape: ShapeLike) -> None:
        shape = self.layout().reshape(shape, copy=False).shape
        if self.root is not self or (self.storage and getrefcount(self.storage) != SOLE):
            raise UnsupportedError("The shape of an array that has views was set.", "write x = x.reshape(...).")
        self.value, self.storage = self.value.reshape(shape), Storage()

    def setflags(self, write: bool | None = None) -> None:
        if write is not None and not self.is_scalar:
            self.storage = self.storage or Storage()
            self.layout().setflags(write=write)
