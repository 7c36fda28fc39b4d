"""State that tapes watch whenever it is read."""

from __future__ import annotations

import threading
import weakref
from typing import Any, ClassVar

import numpy as np

from autodiff.tape.boundary import differentiable, live_value, numeric
from autodiff.tape.recording import State
from autodiff.tensor.bundle import Bundle
from autodiff.tensor.tensor import Storage, Tensor, wrap
from gradients import Error, Op, Traced
from gradients.base.arithmetic import cast
from gradients.base.indexing import update
from gradients.keys import Key
from gradients.traced import may_vary


class _OpenTapes(threading.local):
    def __init__(self) -> None:
        self.stack: list[Any] = []


open_tapes = _OpenTapes()


class Variable(Tensor):
    """A tensor that holds one value, which every open tape watches on use unless it is not `trainable`.

    An assignment replaces the value and leaves earlier reads as they were. It passes no gradient. In a graph, reads
    and assignments are nodes, and a session changes the same value that tapes see.

    Given a packed value, it holds a bundle of variables from then on, one for each component.
    """

    __slots__ = ("held", "name", "readers", "trainable")
    graphs: ClassVar[Any] = None
    """From the first `Graph` on, what reads and writes go through: see `autodiff.session.variables`."""

    def __init__(self, initial: Any, trainable: bool = True, name: str | None = None) -> None:
        value = differentiable(initial) if trainable else live_value(numeric(initial, "A variable's value"))
        self.storage, self.trainable, self.name = Storage(), trainable, name
        self.held: Any = None
        self.readers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._hold(value.concrete() if isinstance(value, Traced) and not value.level else value)

    def _hold(self, value: Any) -> None:
        value = live_value(value)
        if may_vary(value):
            raise Error(
                "A value being differentiated was assigned to a Variable, which would drop its gradient.",
                "assign stop_gradient(value), or assign after the tape's block.",
            )
        if isinstance(self.held, Bundle):
            for variable, part in zip(self.held.parts, self.held.parts_of(value)):
                variable._hold(part)
        elif isinstance(value, Bundle):
            self._split(value)
        else:
            self.held = value if isinstance(value, Traced) else np.array(value)[()]

    def _split(self, value: Bundle) -> None:
        if any(tape.recording.state is not State.FINISHED for tape in self.readers):
            raise Error(
                "A packed value was assigned to a plain Variable that a tape has read, and may still differentiate.",
                "make it packed from the start: Variable(device.pack([x] * len(device))).",
            )
        self.held = value.with_parts([Variable(part, self.trainable, self.name) for part in value.parts])

    def bundle(self) -> Bundle | None:
        return self.held if isinstance(self.held, Bundle) else None

    def _read(self) -> Any:
        if isinstance(self.held, Bundle):
            return self.held.with_parts(
                [part._read() if part.bundle() is not None else part.held for part in self.held.parts]
            )
        return self.held if self.graphs is None or isinstance(self.held, Traced) else self.graphs.read(self)

    def _store(self, value: Any) -> Any:
        value = value if self.graphs is None else self.graphs.write(self, value)
        if isinstance(value, Tensor):
            return value
        self._hold(cast(value, self.dtype))
        return self

    @property
    def value(self) -> Any:  # type: ignore[override]
        value = self._read()
        if isinstance(value, Bundle):
            return value.with_parts([part.value for part in self.held.parts]) if open_tapes.stack else value
        for tape in open_tapes.stack:
            self.readers.add(tape)
            value = tape.read_variable(self, value)
        return value

    shape = property(lambda self: self.held.shape)
    dtype = property(lambda self: self.held.dtype)
    passive = False  # type: ignore[assignment]

    def picked(self, key: Key) -> Any:
        return wrap(self.value[key])

    def viewed(self, op: Op, params: dict[str, Any]) -> Any:
        return wrap(op(self.value, **params))

    def write(self, key: Key, indices: tuple[Any, ...], new: Any) -> None:
        if self._store(update(self._read(), live_value(new), *indices, key=key)) is not self:
            raise Error(
                "A Variable was written in place in a graph, which leaves no node to run.",
                "use its assign, assign_add or assign_sub, and pass the result to Session.run as a target.",
            )

    def assign(self, new: Any) -> Any:
        """Replace the value with one of the same shape. In a graph, return the node that does so when it is run."""
        value = live_value(numeric(new, "A variable's value"))
        is_sized = not hasattr(value, "dims")  # A graph checks the others when their shapes are known.
        if (is_sized and value.shape != self.shape) or not np.can_cast(value.dtype, self.dtype, "same_kind"):
            raise Error(
                f"A Variable of shape {self.shape} and dtype {self.dtype} was assigned {value.shape}, {value.dtype}.",
                "assign a value of its shape and kind, or make a new Variable.",
            )
        return self._store(value)

    def assign_add(self, change: Any) -> Any:
        """`assign` the value plus `change`."""
        return self.assign(self._read() + live_value(change))

    def assign_sub(self, change: Any) -> Any:
        """`assign` the value minus `change`."""
        return self.assign(self._read() - live_value(change))

    def __hash__(self) -> int:
        return id(self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return Variable, (self.held, self.trainable, self.name)

    def __deepcopy__(self, memo: Any) -> Any:
        return Variable(self.held if self.bundle() is None else self._read(), self.trainable, self.name)

    def __repr__(self) -> str:
        return f"Variable({self.held})"
