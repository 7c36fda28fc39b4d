"""Outer objects that reach code in which no hook runs. All of their state is guarded, as any of it may be read."""

from __future__ import annotations

from collections.abc import Iterable
from enum import Enum
from functools import partial
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MethodType
from typing import Any

from autodiff.capture.observer import Use
from autodiff.capture.origins import special
from autodiff.capture.resolver import is_followed, resolve
from autodiff.tensor.tensor import Tensor
from autodiff.trace.guards import kinds
from autodiff.trace.guards.checks import Declined
from autodiff.trace.guards.containers import CONTAINERS, contents
from autodiff.trace.guards.outside import Outside

_IMPLICIT = ("__index__", "__int__", "__float__", "__complex__", "__lt__", "__gt__", "__bool__")
_OF_KEYS = ("__eq__", "__hash__")


def _is_key(kind: type) -> bool:
    return is_followed(special(kind, "__hash__"))


def _refuse_effect(description: str) -> None:
    raise Declined(f"{description}, in the __hash__ or __eq__ of a key")


class Exposure:
    def __init__(self, outside: Outside) -> None:
        self._outside = outside
        self._adopted = outside.adopted
        self._keys: dict[int, object] = {}
        self._inner_code: set[int] = set()  # Of the functions that the code entered so far can make.

    def note_code(self, code: CodeType) -> None:
        for inner in code.co_consts:
            if isinstance(inner, CodeType):
                self._inner_code.add(id(inner))
                self.note_code(inner)

    def is_outer(self, function: FunctionType, code: CodeType) -> bool:
        return id(function) in self._adopted or id(code) not in self._inner_code

    def whole(self, thing: object) -> None:
        """Guard `thing`, if it is an outer object that has no stand-in."""
        known = self._adopted.get(id(thing))
        if known and known.stand_in is known.original and not (kinds.is_code(thing) or kinds.is_stateless(thing)):
            self._outside.pin(thing, known.source)

    def operand(self, thing: object, use: Use = Use.TEST) -> None:
        """`thing` is about to be put to this use, which runs its special methods if it has any."""
        kind = type(thing)
        if issubclass(kind, (str, tuple)):
            self._outside.texts.forbid(thing)
        if kinds.is_value(thing) or kinds.is_code(thing) or issubclass(kind, (Tensor, Enum)):
            return
        if issubclass(kind, CONTAINERS):
            for item in contents(thing):
                self.operand(item, use)
            return
        if hasattr(kind, "__array__"):
            self.within(thing)
        elif use in (Use.KEY, Use.TEST) and _is_key(kind):
            return self._key(thing)
        methods = [x for name in use.value if (x := getattr(kind, name, None)) is not getattr(object, name, None)]
        if methods:
            self.within((thing, *methods), calls=True)

    def _key(self, thing: object) -> None:
        """Guard what hashing and comparing `thing` reads, by doing both in followed code beforehand."""
        if id(thing) not in self._keys:
            self._keys[id(thing)] = thing
            on_effect, self._outside.on_effect = self._outside.on_effect, _refuse_effect
            try:
                resolve(hash)(thing)
                if is_followed(equals := special(type(thing), "__eq__")):
                    resolve(equals)(thing, thing)
            finally:
                self._outside.on_effect = on_effect

    def special_methods(self, arguments: tuple[object, ...]) -> None:
        """Compiled code is given these. It may convert, compare or hash them, or their items, by the user's methods."""
        items = [item for x in arguments if type(x) in CONTAINERS for item in contents(x)]
        for thing in (*arguments, *items):
            if _is_key(type(thing)) and not hasattr(type(thing), "__array__"):
                self._key(thing)
        for kind in {*map(type, arguments), *map(type, items)}:
            if not kinds.is_library(kinds.module_name(kind)) and not hasattr(kind, "__array_function__"):
                methods = [getattr(kind, name, None) for name in _IMPLICIT + _OF_KEYS * (not _is_key(kind))]
                self.within([x for x in methods if type(x) is FunctionType], calls=True)

    def within(self, thing: object, calls: bool = False) -> None:
        """Guard the outer objects in `thing`. With `calls`, its functions may be called, and not followed."""
        seen, pending = {}, [thing]
        while pending:
            thing = pending.pop()
            if issubclass(type(thing), (str, tuple)):
                self._outside.texts.forbid(thing)
            if not (isinstance(thing, Tensor) or kinds.is_value(thing) or id(thing) in seen):
                seen[id(thing)] = thing
                pending += self._parts(thing, calls)

    def _parts(self, thing: Any, calls: bool) -> Iterable[object]:
        kind = type(thing)
        if issubclass(kind, CONTAINERS):
            return contents(thing)
        if kind is MethodType:
            return thing.__self__, thing.__func__
        if kind is BuiltinFunctionType:
            return () if kinds.is_code(thing) else (thing.__self__,)
        if kind is partial:
            return thing.func, thing.args, thing.keywords
        if kind is FunctionType:
            return self._function(thing) if calls else ()
        if id(thing) in self._adopted:
            self.whole(thing)
        elif kinds.is_python_class(kind) and not kinds.is_code(thing):
            return kinds.attributes(thing).values()
        return ()

    def _function(self, function: FunctionType) -> list[object]:
        """Guard what is outer in a function, and return the rest of what it holds."""
        outside, cells = self._outside, function.__closure__ or ()
        is_outer = self.is_outer(function, function.__code__)
        if not kinds.is_library(kinds.module_name(function)):
            # The code and the globals are outer even if the function was made during the trace.
            empty = tuple(CellType(None) for _ in cells)
            outer = function if is_outer else FunctionType(function.__code__, function.__globals__, closure=empty)
            outside.pin(outer, outside.checks.root(outer, function.__name__))
        if is_outer:
            return []
        for cell in cells:
            if id(cell) in outside.cells:
                outside.pin(cell.cell_contents, outside.cells[id(cell)])
        return [function.__defaults__, *(cell.cell_contents for cell in cells if id(cell) not in outside.cells)]
