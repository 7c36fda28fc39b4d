"""State that tapes watch whenever it is read."""

from __future__ import annotations

import threading
import weakref
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import ArrayLike

from autodiff.tape.boundary import differentiable, live_value, numeric
from autodiff.tape.recording import State
from autodiff.tape.variable_expr import BYTES_PER_STEP, MOST_BYTES, Numbers, Read, Use, VariableExpr, open_graph
from autodiff.tensor import escapes
from autodiff.tensor.bundle import Bundle
from autodiff.tensor.tensor import Storage, Tensor, wrap
from autodiff.tensor.value import PLAIN
from gradients import Error, Op, Traced
from gradients.base.arithmetic import cast
from gradients.base.indexing import update
from gradients.keys import Key
from gradients.traced import may_vary


class _OpenTapes(threading.local):
    def __init__(self) -> None:
        self.stack: list[Any] = []


class _Clock:
    """Moves on whenever a variable is used as plain numbers, so that a graph knows when to look at the uses again."""

    now = 0


open_tapes, CLOCK = _OpenTapes(), _Clock()
_variables: weakref.WeakValueDictionary[int, Variable] = weakref.WeakValueDictionary()


def every_variable() -> list[Variable]:
    return [variable for reference in _variables.valuerefs() if (variable := reference()) is not None]


class _Uses:
    """The plain uses of one `value` of a variable."""

    __slots__ = ("found", "memory", "read_at", "value")

    def __init__(self, value: object) -> None:
        self.value, self.read_at, self.memory = value, 0, 0
        self.found: dict[object, Use] = {}


class Variable(Tensor):
    """A tensor that holds one value, which every open tape watches on use unless it is not `trainable`.

    An assignment replaces the value and leaves earlier reads as they were. It passes no gradient. In a graph, reads
    and assignments are nodes, and a session changes the same value that tapes see.

    Given a packed value, it holds a bundle of variables from then on, one for each component.
    """

    __slots__ = ("_uses", "held", "name", "readers", "trainable")
    is_python = False  # type: ignore[misc]

    def __init__(self, initial: ArrayLike, trainable: bool = True, name: str | None = None) -> None:
        initial = present(initial)
        value = differentiable(initial) if trainable else live_value(numeric(initial, "A variable's value"))
        self.storage, self.trainable, self.name = Storage(), trainable, name
        self.held: Any = None
        self.readers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._uses = _Uses(None)
        self._hold(value)
        _variables[id(self)] = self

    def _hold(self, value: object) -> None:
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
        if isinstance(self.held, Traced):
            return self.held
        if graph := open_graph.get():
            return graph.read(self)
        if escapes.raised.get() is not None:  # A tape or a transform promises plain results.
            return self.read_plainly()
        return VariableExpr(self.held, Read(self), frozenset([self]))

    def _store(self, value: Any) -> Tensor | None:
        """Assign now, or give the node that will."""
        stage = getattr(value, "stage", None)
        graph = stage if stage is not None and stage.is_public else open_graph.get()
        if graph and not isinstance(self.held, Traced):
            return graph.assign(self, value)
        self._hold(cast(present(value), self.dtype))
        return None

    # Uses that no graph can follow

    def _present_uses(self) -> _Uses:
        if self._uses.value is not self.held:
            self._uses = _Uses(self.held)
        return self._uses

    def read_plainly(self) -> Numbers | Traced:
        """The value, for a tape, a transform or a plan."""
        CLOCK.now += 1
        self._present_uses().read_at = CLOCK.now
        return self.held

    def note(self, use: Use) -> None:
        uses = self._present_uses()
        uses.memory += use.step.memory + BYTES_PER_STEP if use.step else 0
        if uses.memory > MOST_BYTES:  # Such a decision then counts as changed whenever the variable is.
            use = Use(use.site, use.decides)
        uses.found[use.step or (use.site, use.decides)] = use
        CLOCK.now += 1

    def uses(self) -> list[Use]:
        """Those of its present value."""
        return list(self._present_uses().found.values())

    def last_plain_read(self) -> int:
        """The time on `CLOCK` at which its present value was last read plainly, or 0."""
        return self._present_uses().read_at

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

    def picked(self, key: Key) -> Tensor | Numbers:
        return wrap(self.value[key])

    def viewed(self, op: Op, params: dict[str, object]) -> Tensor | Numbers:
        return wrap(op(self.value, **params))

    def write(self, key: Key, indices: tuple[object, ...], new: object) -> None:
        if self._store(update(self._read(), live_value(new), *indices, key=key)) is not None:
            raise Error(
                "A Variable was written in place in a graph, which leaves no node to run.",
                "use its assign, assign_add or assign_sub, and pass the result to Session.run as a target.",
            )

    def assign(self, new: ArrayLike) -> Tensor:
        """Replace the value with one of the same shape. In a graph, return the node that does so when it is run."""
        value = live_value(numeric(new, "A variable's value"))
        is_sized = not hasattr(value, "dims")  # A graph checks the others when their shapes are known.
        if (is_sized and value.shape != self.shape) or not np.can_cast(value.dtype, self.dtype, "same_kind"):
            raise Error(
                f"A Variable of shape {self.shape} and dtype {self.dtype} was assigned {value.shape}, {value.dtype}.",
                "assign a value of its shape and kind, or make a new Variable.",
            )
        node = self._store(value)
        if node is not None or isinstance(self.held, Traced) or escapes.raised.get() is not None:
            return self if node is None else node
        # Not the variable itself, so that a session can refuse to run what has already happened.
        return Tensor(VariableExpr(self.held, Read(self, assigned=True), frozenset([self])))

    def _to_change(self, change: object) -> object:
        """The value, with no history if the change is sure to be made at once."""
        is_at_once = type(change) in PLAIN and type(self.held) in PLAIN and open_graph.get() is None
        return self.held if is_at_once else self._read()

    def assign_add(self, change: ArrayLike) -> Tensor:
        """`assign` the value plus `change`."""
        return self.assign(self._to_change(change) + live_value(change))

    def assign_sub(self, change: ArrayLike) -> Tensor:
        """`assign` the value minus `change`."""
        return self.assign(self._to_change(change) - live_value(change))

    def numpy(self) -> Any:
        """A copy of the value as a plain array or NumPy scalar. No gradient and no graph follows it."""
        return super().numpy() if isinstance(self.held, Traced) else np.array(self.held)[()]

    def copy(self, order: str = "C") -> Any:
        value = self.value  # A copy is meant to stay as it is, so no graph may take it to follow the variable.
        return wrap(np.array(value, order=order)[()]) if type(value) is VariableExpr else super().copy(order)  # type: ignore[call-overload]

    def __str__(self) -> str:
        return super().__str__() if isinstance(self.held, Traced) else str(self.held)

    def __format__(self, spec: str) -> str:
        return super().__format__(spec) if isinstance(self.held, Traced) else format(self.held, spec)

    def __hash__(self) -> int:
        return id(self)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[object, ...]:
        return Variable, (self.held, self.trainable, self.name)

    def __deepcopy__(self, memo: object) -> Variable:
        return Variable(self.held if self.bundle() is None else self._read(), self.trainable, self.name)

    def __repr__(self) -> str:
        return f"Variable({self.held})"


def present(x: object) -> Any:
    """`x`, or just its numbers if it is an expression in variables."""
    value = x.value if isinstance(x, Tensor) else x
    return value.data if type(value) is VariableExpr else x
