"""What an unseen call could read or change: all that its function and its arguments refer to."""

from __future__ import annotations

import dis
import gc
import random
import sys
from collections.abc import Hashable
from types import CodeType, FunctionType, GeneratorType
from typing import Any

import numpy as np

from autodiff.capture.twins import original
from autodiff.tape.variable import Variable
from autodiff.trace.guards import kinds
from autodiff.trace.guards.inputs import Input
from autodiff.trace.guards.outside import Outside
from autodiff.trace.guards.state import names_in
from gradients import Traced

_MOST_OBJECTS = 100_000
_PYTHON = (FunctionType, type)


class Reach:
    def __init__(self, roots: Any) -> None:
        self._objects: dict[int, Any] = {}
        self._globals: set[Hashable] = set()  # The keys of those that Python code within reach may read,
        self._assigned: set[Hashable] = set()  # and of those that it may assign to.
        pending = [roots]
        while pending and len(self._objects) <= _MOST_OBJECTS:
            thing = pending.pop()
            if id(thing) not in self._objects and not kinds.is_value(thing):
                self._objects[id(thing)] = thing
                pending += [] if issubclass(type(thing), Traced) else self._parts(thing)

    def _parts(self, thing: Any) -> list[Any]:
        kind = type(thing)
        if kinds.is_code(thing) and (kinds.is_library(kinds.module_name(thing)) or not isinstance(thing, _PYTHON)):
            return list(thing.__closure__ or ()) if kind is FunctionType else []
        if kind is FunctionType:
            own = [thing.__defaults__, thing.__kwdefaults__, *(thing.__closure__ or ())]
            return own + self._named(thing.__code__, thing.__globals__)
        if kind is GeneratorType and thing.gi_frame is not None:
            return gc.get_referents(thing) + self._named(thing.gi_code, thing.gi_frame.f_globals)
        is_namespace = kind is dict and getattr(sys.modules.get(str(thing.get("__name__"))), "__dict__", 0) is thing
        return [] if is_namespace else gc.get_referents(thing)

    def _named(self, code: CodeType, namespace: dict[str, Any]) -> list[Any]:
        """The globals that `code` names, in its own module and in the user's modules among those."""
        code = original(code)
        names = set(names_in(code))
        self._assigned |= {(id(namespace), x.argval) for x in dis.get_instructions(code) if x.opname == "STORE_GLOBAL"}
        modules = [
            x for name in names if type(x := namespace.get(name)) is type(sys) and not kinds.is_library(x.__name__)
        ]
        spaces = [namespace, *map(vars, modules)]
        self._globals |= {(id(space), name) for space in spaces for name in names}
        return [space[name] for space in spaces for name in names if name in space]

    def may_draw_from(self, generator: Any) -> bool:
        """Python code may name a global generator in a library, where the search does not go."""
        is_global = generator is random.random.__self__ or generator is np.random.mtrand._rand  # type: ignore[attr-defined]
        return (
            id(generator) in self._objects or is_global and any(type(x) is FunctionType for x in self._objects.values())
        )

    def changes(self, outside: Outside, changed: dict[int, str]) -> list[str]:
        """The labels of what is within reach, and has been `changed` or written to by the trace."""
        if len(self._objects) > _MOST_OBJECTS:
            return ["too much to check"]
        found = [label for holder, label in changed.items() if holder in self._objects]
        found += [assigned.label for key, assigned in outside.places.changed().items() if key in self._globals]
        return found + self._shared([x for x in outside.inputs if x.current() is not x.initial])

    def meets(self, outside: Outside, changed: dict[int, str]) -> str | None:
        """The label of something within reach that the trace has read or `changed`, and so holds its own version of."""
        objects, places = self._objects, outside.places
        found = self.changes(outside, changed) + self._shared(list(outside.inputs))
        for key, value in places.read.items():
            holder = objects.get(key[0] if type(key) is tuple else key)  # type: ignore[arg-type]
            is_constant = (
                callable(value) or isinstance(holder, type) or kinds.is_code(value) or kinds.is_generator(value)
            )
            if key in self._assigned or holder is not None and not is_constant:
                found.append(places.labels[key])
        for known in outside.known():
            has_stand_in = known.stand_in is not known.original and not callable(known.original)
            if has_stand_in and id(known.original) in objects or known.is_copy and id(known.stand_in) in objects:
                found.append(known.source.label)
        return found[0] if found else None

    def _shared(self, inputs: list[Input]) -> list[str]:
        held = [x.held if type(x) is Variable else x for x in self._objects.values()]
        arrays = [x for x in held if issubclass(type(x), (np.ndarray, np.number))]
        return [
            x.source.label for x in inputs if any(np.may_share_memory(x.original, y) or x.original is y for y in arrays)
        ]
