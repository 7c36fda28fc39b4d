"""The one walk over Python's heap: what a piece of traced code could change, what it did change, and undoing that.

A mutable object is seen as its `Contents`: keys, which give its form, and the values under them. An object whose state
cannot be read, such as a generator, is opaque. A region may hold one, but must not use it.
"""

from __future__ import annotations

from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Sequence
from enum import Enum
from functools import partial
from operator import is_
from types import BuiltinFunctionType, CellType, FunctionType, MethodType, MethodWrapperType, UnionType
from typing import Any, NamedTuple, TypeGuard, TypeVar, cast

import numpy as np

from autodiff.capture.observer import Observer
from autodiff.capture.resumable import Point
from autodiff.tape.variable import Variable
from autodiff.tensor.tensor import Tensor, View
from autodiff.trace.guards import kinds
from autodiff.trace.guards.growing import Growing
from gradients import Entry, Op, Traced


class Contents(NamedTuple):
    keys: object
    values: tuple[object, ...]

    def is_same(self, other: Contents) -> bool:
        alike = len(self.values) == len(other.values) and self.keys == other.keys
        return alike and all(map(is_, self.values, other.values))


class Fixed:
    """A base for the tracer's own immutable records, which the walk passes over."""

    __slots__ = ()


T = TypeVar("T")
_INERT = (Growing, Point, Traced, Observer, Op, Entry, Enum, Fixed)
_ATOMS = {bool, int, float, complex, str, bytes, range, type(None), object, np.float64, np.int64}


def _is(thing: object, kind: type[T] | UnionType) -> TypeGuard[T]:
    """`isinstance`, by the real type: a stand-in claims to be of the class that it stands for."""
    return issubclass(type(thing), kind)


def contents(thing: object) -> Contents | None:
    """What a mutable object holds now. None for one that cannot change, or cannot be read."""
    kind = type(thing)
    if kind is Tensor:
        tensor = cast(Tensor, thing)
        return None if tensor.is_scalar else Contents(None, (tensor.value,))
    if kind is Variable:
        return Contents(None, (cast(Variable, thing).held,))
    if issubclass(kind, _INERT):
        return None
    if _is(thing, np.ndarray):
        if not thing.flags.writeable:
            return None
        return Contents(thing.shape, tuple(thing.flat)) if thing.dtype == object else Contents(thing.tobytes(), ())
    if _is(thing, list | deque):
        return Contents(None, tuple(_base(thing).__iter__(thing)))
    if _is(thing, dict):
        return Contents(tuple(_base(thing).keys(thing)), tuple(_base(thing).values(thing)))
    if _is(thing, set):
        return Contents(frozenset(thing), ())
    if _is(thing, CellType):
        try:
            return Contents(True, (thing.cell_contents,))
        except ValueError:
            return Contents(False, ())
    if _is_users_class(thing):
        found = {name: x for name, x in vars(thing).items() if not name.startswith("__") or callable(x)}
    elif kinds.holds_only_attributes(kind):
        found = kinds.attributes(thing)
    else:
        return None
    return Contents(tuple(found), tuple(found.values()))


def _is_users_class(thing: object) -> TypeGuard[type]:
    return _is(thing, type) and kinds.is_python_class(thing) and not kinds.is_library(kinds.module_name(thing))


def assign(thing: object, new: Contents) -> None:
    """Make `thing` hold `new`, without running any of its own code."""
    keys = cast(tuple[str, ...], new.keys)
    if type(thing) is Tensor:
        hold(thing, new.values[0])
    elif type(thing) is Variable:
        thing.held = new.values[0]
    elif _is(thing, np.ndarray):
        if thing.dtype == object:
            for at, item in enumerate(new.values):
                thing.flat[at] = item
        else:
            np.asarray(thing)[...] = np.frombuffer(cast(bytes, new.keys), thing.dtype).reshape(thing.shape)
    elif _is(thing, list | deque):
        _base(thing).clear(thing)
        _base(thing).extend(thing, new.values)
    elif _is(thing, dict):
        _base(thing).clear(thing)
        for key, value in zip(keys, new.values):
            _base(thing).__setitem__(thing, key, value)
    elif _is(thing, set):
        set.clear(thing)
        set.update(thing, keys)
    elif _is(thing, CellType):
        if new.values:
            thing.cell_contents = new.values[0]
        else:
            del thing.cell_contents
    elif _is(thing, type):
        for name in set(cast(tuple[str, ...], cast(Contents, contents(thing)).keys)).difference(keys):
            type.__delattr__(thing, name)
        for name, value in zip(keys, new.values):
            if name not in vars(thing) or vars(thing)[name] is not value:
                type.__setattr__(thing, name, value)
    else:
        own = getattr(thing, "__dict__", {})
        for name in kinds.attributes(thing).keys() - own.keys():
            object.__delattr__(thing, name)
        own.clear()
        for name, value in zip(keys, new.values):
            if type(getattr(type(thing), name, None)).__name__ == "member_descriptor":
                object.__setattr__(thing, name, value)
            else:
                own[name] = value


def hold(tensor: Tensor, value: object) -> None:
    """Replace the value of a tensor, as a write would. Its views see the new one."""
    tensor.value = value
    if tensor.storage is not None:
        tensor.storage.written, tensor.storage.lent = True, tensor.storage.lent and type(value) is np.ndarray


def _base(container: object) -> Any:
    """The builtin class, whose methods a subclass may have overridden."""
    return next(base for base in (list, OrderedDict, dict, deque) if isinstance(container, base))


def _links(thing: object) -> Sequence[object] | None:
    """What an object leads to, beyond its contents. None if it is opaque."""
    kind = type(thing)
    if issubclass(kind, Tensor):
        tensor = cast(Tensor, thing)
        if kind is View:
            return [tensor.root]
        return [tensor.value] if kind is Tensor and tensor.storage and tensor.storage.lent else ()
    if issubclass(kind, _INERT) or issubclass(kind, np.ndarray):
        return ()
    if _is(thing, tuple | frozenset):
        return tuple(thing)
    if _is(thing, list | dict | deque | set):
        return [vars(thing)] if hasattr(thing, "__dict__") and vars(thing) is not thing else ()
    if _is(thing, FunctionType):
        return [*(thing.__closure__ or ()), thing.__defaults__, thing.__kwdefaults__, vars(thing)]
    if _is(thing, MethodType):
        return [thing.__self__, thing.__func__]
    if _is(thing, BuiltinFunctionType | MethodWrapperType):
        return [thing.__self__]
    if _is(thing, partial):
        return [thing.func, thing.args, thing.keywords]
    if _is_users_class(thing):
        return thing.__bases__
    if kinds.is_value(thing) or kinds.is_code(thing) or _is(thing, slice | CellType):
        return ()
    if kinds.holds_only_attributes(kind):
        return [kind] if _is_users_class(kind) else ()
    return () if kinds.is_stateless(thing) else None


class Snapshot:
    """All that can be reached from some roots, as it was. The walk stops at objects that are `outer`.

    `neighbours(tensor)` gives the tensors that a write to that one would change too.
    """

    def __init__(self, outer: Callable[[object], bool], neighbours: Callable[[Tensor], Iterable[Tensor]]) -> None:
        self._outer, self._neighbours = outer, neighbours
        self.objects: dict[int, object] = {}
        self.held: dict[int, Contents] = {}
        self.opaque: set[int] = set()

    def add(self, roots: Iterable[object]) -> None:
        pending = list(roots)
        while pending:
            thing = pending.pop()
            kind = type(thing)
            if kind in _ATOMS or id(thing) in self.objects:
                continue
            self.objects[id(thing)] = thing
            if kind is Tensor and (tensor := cast(Tensor, thing)).is_scalar or self._outer(thing):
                continue
            if (links := _links(thing)) is None:
                self.opaque.add(id(thing))
                continue
            pending += links
            if (found := contents(thing)) is not None:
                self.held[id(thing)] = found
                pending += self._neighbours(tensor) if kind is Tensor else found.values

    def __contains__(self, thing: object) -> bool:
        return id(thing) in self.objects

    def changes(self) -> dict[int, Contents]:
        """The present contents of each object that has changed, by its id."""
        found = {}
        for key, before in self.held.items():
            now = contents(self.objects[key])
            if now is not None and not now.is_same(before):
                found[key] = now
        return found

    def restore(self) -> dict[int, Contents]:
        """Undo the changes, and return them."""
        found = self.changes()
        self.install({key: self.held[key] for key in found})
        return found

    def install(self, changes: dict[int, Contents]) -> None:
        for key, new in changes.items():
            assign(self.objects[key], new)


def within(things: Iterable[object]) -> list[object]:
    """These objects, and what the builtin containers among them hold: all that compiled code is handed."""
    found, pending = dict[int, object](), list(things)
    while pending:
        thing = pending.pop()
        if type(thing) not in _ATOMS and id(thing) not in found:
            found[id(thing)] = thing
            if type(thing) in (list, tuple, dict, deque):
                pending += thing.values() if _is(thing, dict) else cast(Iterable[object], thing)
    return list(found.values())
