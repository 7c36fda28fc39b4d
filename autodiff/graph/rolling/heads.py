"""The state of a Python function at the head of each pass of a loop that branches on traced values.

Dataflow shows what a trace did, but not what Python would do on a path that was not traced: a branch may also change
a counter, a flag or a list. So all that the function's variables lead to is noted, split into what is plain and what
is traced. If the plain part is the same at every head, the loop is a function of the traced part alone.
"""

from __future__ import annotations

import functools
import gc
import types
from collections import deque
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any, NamedTuple

import numpy as np

from autodiff import capture
from autodiff.graph.leaves import placeholder
from autodiff.graph.node import Node
from autodiff.graph.rolling.code import code_of, is_resumable
from autodiff.graph.rolling.passes import freeze
from autodiff.tensor.tensor import Tensor, View
from autodiff.trace.guards.kinds import module_name
from gradients import Traced
from gradients.base.indexing import gather

MOST_OBJECTS = 1000
MOST_BYTES = 1 << 20
MOST_CHANGES = 12
"""The first passes may differ, while variables are first assigned and numbers turn into traced values."""

_SCALARS = (bool, int, float, complex, str, bytes, type(None), np.generic, np.dtype, range, slice)
_UNCHANGING = (type, types.ModuleType, np.ufunc, type(np.sum), types.CodeType, type(Ellipsis))
_TRANSPARENT = (object, types.SimpleNamespace, functools.partial, types.MethodType, types.CellType, deque, list, tuple)
_PYTHON_CLASS = 1 << 9
_IMMUTABLE_CLASS = 1 << 8


class Unknown(Exception):
    """Something holds state that cannot be noted."""


class Head(NamedTuple):
    plain: list[Any]
    nodes: list[Node]  # The traced variables, in an order that depends on `plain` alone.
    integers: dict[str, int]  # Variables that may be counters, which `plain` leaves out.
    targets: dict[str, Any]  # The variables of a `for` loop, as the last pass left them.
    logs: dict[int, int]  # The length of each list that is only appended to, by the place of its last item in `nodes`.


class Heads:
    """`heads[number]` is the state before pass `number`, for the latest passes whose plain state is the same."""

    def __init__(self, key: Any, frame: FrameType, outer_state: Callable[[], Iterable[Any]]) -> None:
        self.code = code_of(capture.original(frame.f_code))
        self.globals, self.outer_state = frame.f_globals, outer_state
        self.heads: dict[int, Head] = {}
        self.changes = 0
        self.loop = self.code.for_loop(key.line) if key.is_for else None
        targets = self.code.targets(self.loop) if self.loop else None if key.is_for else []
        if targets is None or is_resumable(frame.f_code):
            raise Unknown
        self.targets = targets
        code = self.code.code
        unread = self.code.unread_from(self.loop.start) if self.loop else set()
        self.names = sorted({*code.co_varnames, *code.co_cellvars, *code.co_freevars} - unread - set(targets))
        self.tails = {name: length for name in self.names if (length := self.code.tail(name)) is not None}
        self.logs = {name for name in self.names if self.loop and self.code.only_appends(name, self.loop)}

    def note(self, number: int, frame: FrameType) -> None:
        variables = frame.f_locals
        walk = _Walk()
        integers, logs = {}, {}
        for name in filter(variables.__contains__, self.names):
            value = variables[name]
            walk.plain.append(name)
            if type(value) is int:
                integers[name] = value
            elif name in self.tails:
                walk.plain.append(length := min(len(value), self.tails[name]))
                for item in value[len(value) - length :]:
                    walk.visit(item)
            elif type(value) is list and name in self.logs and value and _is_traced(value[-1]):
                logs[len(walk.nodes)] = len(value)
                walk.visit_log(value)
            else:
                walk.visit(value)
        # A whole array can be overwritten without an op, so a write to an outer one shows nowhere else.
        for place, value in enumerate(self.outer_state()):
            node = getattr(value, "node", None)
            if node is not None and node.op is not placeholder:
                walk.plain.append(place)
                walk.nodes.append(node)
        head = Head(
            walk.plain, walk.nodes, integers, {name: _target(variables.get(name)) for name in self.targets}, logs
        )
        if self.heads and self.heads[number - 1].plain != head.plain:
            self.heads.clear()
            self.changes += 1
            if self.changes > MOST_CHANGES:
                raise Unknown
        self.heads[number] = head

    def counters(self, first: int) -> dict[str, tuple[int, int]] | None:
        """Each integer that changes from head `first` on, with its value there and its step; None if one is uneven."""
        heads = [head for number, head in self.heads.items() if number >= first]
        counters = {}
        for name in [*heads[0].integers, *(name for name, x in heads[0].targets.items() if type(x) is int)]:
            values = [head.integers[name] if name in head.integers else head.targets[name] for head in heads]
            if any(type(value) is not int for value in values):
                return None
            step = values[1] - values[0]
            if any(after - before != step for before, after in zip(values, values[1:])):
                return None
            if step:
                counters[name] = values[0], step
        return counters


class Row(NamedTuple):
    """A loop variable that is the view `parent[index]`."""

    parent: Identity
    index: int  # type: ignore[assignment]


def _target(value: Any) -> Any:
    """An int, the node of a scalar, a `Row`, or None for anything else."""
    if type(value) is int:
        return value
    if type(value) is View and value.link is gather and not value.passive:
        match value.params:
            case {"key": (int(index),)}:
                return Row(Identity(value.parent), index)
    return _node_of(value.value) if _is_traced(value) and value.is_scalar else None


def _is_traced(value: Any) -> bool:
    return type(value) is Tensor and _node_of(value.value) is not None


def _node_of(value: Any) -> Node | None:
    return value if type(value) is Node else getattr(value, "node", None) if isinstance(value, Traced) else None


class Identity:
    """Equal only for the same object, which it keeps alive so that no other can take its place."""

    __hash__ = None  # type: ignore[assignment]

    def __init__(self, thing: Any) -> None:
        self.thing = thing

    def __eq__(self, other: object) -> bool:
        return type(other) is Identity and other.thing is self.thing


class _Walk:
    def __init__(self) -> None:
        self.plain: list[Any] = []
        self.nodes: list[Node] = []
        self._seen: dict[int, int] = {}
        self._logs: set[int] = set()
        self._bytes = 0

    def visit_log(self, log: list[Any]) -> None:
        if id(log) in self._seen or id(log) in self._logs:
            raise Unknown
        self._logs.add(id(log))
        self.visit(log[-1])

    def visit(self, root: Any) -> None:
        pending = [root]
        while pending:
            if len(self.plain) + len(pending) > MOST_OBJECTS:
                raise Unknown
            pending += self._parts(pending.pop())

    def _parts(self, x: Any) -> Iterable[Any]:
        """Note what is plain about `x`, and return what it leads to."""
        kind, note = type(x), self.plain.append
        if issubclass(kind, _SCALARS):
            note((kind, repr(x) if kind is not np.float64 else x.tobytes()))
            return ()
        if issubclass(kind, Traced) and not issubclass(kind, Tensor):
            node = _node_of(x)
            if node is None:
                note(Identity(x))
            else:
                note((node.shape, node.dtype.str, getattr(x, "weak", False)))
                self.nodes.append(node)
            return ()
        if kind is Tensor and _is_traced(x) and x.is_scalar:
            return [x.value]
        if id(x) in self._logs:
            raise Unknown
        if id(x) in self._seen:
            note(("again", self._seen[id(x)]))
            return ()
        self._seen[id(x)] = len(self._seen)
        note(kind)
        return self._contents(x, kind)

    def _contents(self, x: Any, kind: type) -> Iterable[Any]:
        note = self.plain.append
        if kind is Tensor:
            return [x.value]
        if kind is View:
            note((Identity(x.link), freeze(x.params)))
            return [x.parent, None if x.storage.written else x.first_value]
        if kind is np.ndarray and x.dtype != object:
            self._bytes += x.nbytes
            if self._bytes > MOST_BYTES:
                raise Unknown
            note((x.shape, x.strides, x.dtype.str, hash(x.tobytes())))
            return ()
        if kind is types.FunctionType:
            return [x.__code__, x.__closure__, x.__defaults__, x.__kwdefaults__, x.__dict__]
        if kind is types.BuiltinFunctionType:
            return [x.__name__, x.__self__]
        if issubclass(kind, _UNCHANGING) or module_name(kind).startswith("autodiff.transforms"):
            note(Identity(x))
            return ()
        if kind is dict:
            parts = [*x, *x.values()]
        elif _shows_all(kind):
            parts = gc.get_referents(x)
        else:
            raise Unknown
        note(len(parts))
        return parts


def _shows_all(kind: type) -> bool:
    """Whether the objects that an instance refers to are all its state, as they are for a class written in Python."""
    written_in_python = [
        base.__flags__ & (_PYTHON_CLASS | _IMMUTABLE_CLASS) == _PYTHON_CLASS
        and not isinstance(vars(base).get("__new__"), types.BuiltinFunctionType)
        for base in kind.__mro__
        if base not in _TRANSPARENT
    ]
    return all(written_in_python) and not issubclass(kind, Tensor)
