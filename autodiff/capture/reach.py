"""All that some objects refer to, and so all that their code could read or change."""

from __future__ import annotations

import dis
import gc
import sys
from collections import deque
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType, FunctionType, GeneratorType, ModuleType

from autodiff.capture.handles import DATA, NUMBERS
from autodiff.capture.twins import original
from gradients import Traced
from gradients.errors import IS_USER_FILE

_MOST_OBJECTS = 100_000
_LEAVES = NUMBERS | {str, bytes, type(None), CodeType}
Global = tuple[int, str]
"""The id of a namespace, and a name in it."""


def names_in(code: CodeType) -> Iterator[str]:
    """The globals and attributes that `code` names, or the functions that it makes."""
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from names_in(inner)


@lru_cache(maxsize=4096)
def _names_and_stores(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    stores = (x.argval for x in dis.get_instructions(code) if x.opname == "STORE_GLOBAL")
    return frozenset(names_in(code)), frozenset(stores)


def _is_users(module: object) -> bool:
    """A module with no file is the user's too, unless it is built in."""
    space = getattr(module, "__dict__", {})
    return (
        IS_USER_FILE[space["__file__"]]
        if space.get("__file__")
        else space.get("__name__") not in sys.stdlib_module_names
    )


class Reach:
    """The search stops at the globals of Python, NumPy and SciPy, and takes those of other modules by name."""

    def __init__(self, roots: object) -> None:
        self.objects: dict[int, object] = {}
        self.globals: set[Global] = set()  # Those that Python code within reach may read,
        self.assigned: set[Global] = set()  # and those that it may assign to.
        pending = deque([roots])
        while pending and len(self.objects) < _MOST_OBJECTS:
            thing = pending.popleft()
            if type(thing) not in _LEAVES and id(thing) not in self.objects:
                self.objects[id(thing)] = thing
                pending += self._parts(thing)
        self.is_complete = not pending

    def _parts(self, thing: object) -> list[object]:
        kind = type(thing)
        if issubclass(kind, type):
            return gc.get_referents(thing) if _is_users(sys.modules.get(str(thing.__module__))) else []
        if kind in DATA or issubclass(kind, (Traced, ModuleType)):
            return []
        if isinstance(thing, FunctionType):
            own = [thing.__defaults__, thing.__kwdefaults__, *(thing.__closure__ or ()), *vars(thing).values()]
            return own + self._named(thing.__code__, thing.__globals__)
        if isinstance(thing, GeneratorType) and thing.gi_frame is not None:
            return gc.get_referents(thing) + self._named(thing.gi_code, thing.gi_frame.f_globals)
        if isinstance(thing, dict) and "__builtins__" in thing:
            return []
        parts = gc.get_referents(thing)
        return [] if len(parts) > 8 and _LEAVES.issuperset(map(type, parts)) else parts

    def _named(self, code: CodeType, namespace: dict[str, object]) -> list[object]:
        """The globals that `code` names, in its own module and in the user's modules among those."""
        if not IS_USER_FILE[code.co_filename]:
            return []
        names, stores = _names_and_stores(original(code))
        self.assigned |= {(id(namespace), name) for name in stores}
        modules = [x for name in names if type(x := namespace.get(name)) is ModuleType and _is_users(x)]
        spaces = [namespace, *map(vars, modules)]
        self.globals |= {(id(space), name) for space in spaces for name in names}
        return [space[name] for space in spaces for name in names if name in space]
