"""What a tracer may see of running code: its reads, stores, calls and loops.

Inside `observing(observer)`, `capture.call` runs a second twin of each function, with a hook at every event below.
The ordinary twin has none of them, so the eager tape pays nothing. An observer belongs to one thread, and its own
methods run as plain Python. The defaults change nothing, so a subclass overrides only what it needs.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from enum import Enum
from types import CellType, FrameType, FunctionType
from typing import Any

from autodiff.tensor.objects import attributes
from autodiff.tensor.parameters import attribute_reader
from autodiff.tensor.signatures import Function

DELETED: Any = object()  # The value that a `del` statement stores.
UNSTORED: Any = object()  # No value: an observer keeps a store to itself, or has kept none.


@dataclass
class Position:
    """A paused frame. See `resumable`."""

    point: Any
    variables: dict[str, object]
    globals: dict[str, object]


class Driver:
    """Steers one running frame, which asks it at each of its points whether to pause. This one never does."""

    point: Any = None  # Where the frame is.
    sink: Callable[[object], None] | None = None  # What takes its items, if it is a generator.

    def pauses(self, point: Any, operand: object) -> bool:
        """`operand` is the value that is about to be tested, or the iterator of a `for` loop."""
        return False

    def steer(self, position: Position) -> tuple[Position | None, object]:
        """Where the paused frame is to go on; or None, and the value that it is to return."""
        return position, None

    def takes(self, item: object) -> bool:
        """Whether it has taken an item that the frame is about to yield, so that the frame goes straight on."""
        return False


class Use(Enum):
    """The methods that the interpreter may call on an operand by itself, where capture does not follow."""

    TEST = (
        *("__bool__", "__len__", "__contains__", "__iter__", "__enter__", "__exit__", "__hash__"),
        *("__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__"),
    )
    ITEMS = ("__getitem__", "__iter__", "__len__", "get", "keys")
    KEY = ("__eq__", "__hash__")
    TEXT = ("__format__", "__repr__", "__str__")


class Observer:
    bookmark = 0
    """How far it is through the calls whose outcomes it supplies. A repeated call sets this back."""

    # Reads are reported once made. The program goes on with whatever the method returns.

    def read_global(self, namespace: dict[str, object], name: str, value: object) -> Any:
        """`name` is missing from `namespace` if it is a builtin."""
        return value

    def read_cell(self, cell: CellType, value: object) -> Any:
        """A variable of an enclosing function, which may itself have been called during this trace."""
        return value

    def read_attribute(self, owner: object, name: str, value: object) -> Any:
        """Also `getattr`. A property or `__getattr__` written in Python is entered instead."""
        return value

    def stored_attribute(self, owner: object, name: str) -> Any:
        """Asked before an attribute is read: what a store that the observer kept to itself has put there."""
        return UNSTORED

    def read_attributes(self, owner: object) -> dict[str, Any]:
        """All of an instance's own attributes, for a transform that takes it apart."""
        return {name: self.read_attribute(owner, name, value) for name, value in attributes(owner).items()}

    def read_item(self, owner: object, key: object, value: object) -> Any:
        """A `__getitem__` written in Python is entered instead."""
        return value

    def look_up(self, owner: object, key: object) -> Any:
        """`owner[key]`, if the observer has a way to it that needs no look at traced numbers; or else None."""

    def put(self, owner: object, key: object, value: object) -> bool:
        """Whether the observer has done `owner[key] = value` in such a way."""
        return False

    def shortcut(self, function: object, args: tuple[object, ...], kwargs: dict[str, object]) -> Any:
        """The result of a NumPy function whose source is about to be followed, if it has such a way to it; or None."""

    def measure(self, array: object) -> Any:
        """What to read `size` or `shape` from, in place of the tensor `array`."""
        return array

    def iterate(self, iterable: object) -> Any:
        """`iterable` is about to be looped over or unpacked."""
        return iterable

    def expose(self, value: object, use: Use = Use.TEST) -> None:
        """A special method of `value` may run unfollowed: it is compiled, or the interpreter hashes or spreads it."""

    # Stores are reported before they are made. The method returns the value to store.

    def is_outer(self, thing: object) -> bool:
        """Whether `thing` is what this observer has handed out in place of something from outside."""
        return False

    def store_global(self, namespace: dict[str, object], name: str, value: object) -> Any:
        return value

    def store_cell(self, cell: CellType, value: object) -> Any:
        return value

    def store_attribute(self, owner: object, name: str, value: object) -> Any:
        """If this returns `UNSTORED`, the object is left as it is."""
        return value

    def store_item(self, owner: object, key: object, value: object) -> Any:
        return value

    # Calls.

    defers_text = False
    """If so, f-strings arrive as calls of `format`, `str` and `repr`, and text that is compared is exposed."""

    def enter(self, function: FunctionType) -> FunctionType:
        """The twin of the returned function is about to run, with its defaults and closure."""
        return function

    def call(self, function: object, run: Function, args: tuple[Any, ...], kwargs: dict[str, object]) -> Any:
        """A call that is not followed: a builtin, compiled code, an entry of the table, or the toolkit itself.

        `run` is what capture would call in place of `function`. Operators arrive as `operator.add`, `operator.iadd`
        and so on, unless both operands are numbers or tensors. Making an instance of a Python class arrives as
        `object.__new__`, and then `__init__` is entered. A `with` block is two calls, of `__enter__` and `__exit__`.
        """
        return run(*args, **kwargs)

    def compare_identities(self, x: object, y: object) -> None:
        """The program asks whether `x` is `y`."""

    def leave(self, result: object) -> None:
        """`result` is about to go from followed code to the toolkit."""

    # Control flow.

    def driver(self, frame: FrameType) -> Driver:
        """What steers a frame that has just started."""
        return Driver()

    def iterator(self, iterable: object, usual: Callable[[object], object]) -> Any:
        """What a `for` loop is to run through. `usual(iterable)` is what it would without an observer."""
        return usual(iterable)


current: ContextVar[Observer | None] = ContextVar("observer", default=None)


@contextmanager
def observing(observer: Observer | None) -> Iterator[None]:
    """Show `observer` all that `capture.call` runs in this block; `None` suspends an outer observer."""
    token = current.set(observer)
    reader = attribute_reader.set(attributes if observer is None else observer.read_attributes)
    try:
        yield
    finally:
        attribute_reader.reset(reader)
        current.reset(token)
