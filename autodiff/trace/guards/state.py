"""The whole state of an object, for when code that no hook sees has been given it."""

import builtins
import dis
import sys
from array import array
from collections import deque
from enum import Enum
from functools import lru_cache, partial
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

import numpy as np

from autodiff.capture.reach import names_in
from autodiff.trace.guards import kinds, purity

_IMPORT_NAME, _STORE_GLOBAL = dis.opmap["IMPORT_NAME"], dis.opmap["STORE_GLOBAL"]


class Opaque(Exception):
    """Part of the state cannot be read. The argument says what it is."""


def state_of(thing: object, reached: list[object] | None = None) -> tuple[object, ...]:
    """All that can be reached from `thing`, flat. While two of these are `same`, so is what any code could read.

    The objects on the way that could change are added to `reached`.
    """
    state: list[object] = []
    seen: dict[int, int] = {}
    pending = [thing]
    visited = [] if reached is None else reached  # Also keeps each id in `seen` from being used again.
    while pending:
        thing = pending.pop()
        if kinds.is_value(thing):
            state.append(thing)
        elif id(thing) in seen:
            state.append(seen[id(thing)])
        else:
            seen[id(thing)] = len(seen)
            visited.append(thing)
            own, parts = _open(thing, vets=reached is not None)
            state += own, len(parts)
            pending += parts
    return tuple(state)


def _open(thing: Any, vets: bool) -> tuple[object, list[object]]:
    """What `thing` is in itself, and the objects that it holds."""
    kind = type(thing)
    if kinds.is_code(thing):
        if kinds.is_library(kinds.module_name(thing)) or kind is ModuleType:
            return thing, []
        if kind is FunctionType:
            cells = [cell.cell_contents for cell in thing.__closure__ or ()]
            named = _globals_named(thing)
            if vets:
                _require_pure(thing, [*cells, *(everything := _globals_named(thing, is_vetted=True))])
                libraries = [x for x in everything if not any(x is own for own in named)]
                state_of([x for x in libraries if not (kinds.is_code(x) or kinds.is_stateless(x))])  # It may be opaque.
            changing = [x for x in named if kinds.is_code(x) or not kinds.is_stateless(x)]
            return thing.__code__, [thing.__defaults__, thing.__kwdefaults__, *cells, *changing]
        members = vars(thing).items() if isinstance(thing, type) else ()
        return thing, [*getattr(thing, "__bases__", ()), *(x for name, x in members if _may_be_read(name, x))]
    if kind is object or isinstance(thing, Enum) or kind in kinds.GETTERS:
        return thing, []
    if kind is np.ndarray and not thing.dtype.hasobject:
        return (thing.shape, thing.dtype, thing.tobytes()), []
    if kind is np.ndarray:
        return thing.shape, list(thing.flat)
    if kind in (bytearray, array):
        return (kind, bytes(thing)), []
    if kind is MappingProxyType:
        return kind, [*thing, *thing.values()]
    if kinds.is_table(thing):
        return kind, _parts_of_table(thing)
    if kind is MethodType:
        return kind, [thing.__func__, thing.__self__]
    if kind is partial:
        return kind, [thing.func, thing.args, thing.keywords]
    if kind in (staticmethod, classmethod, property):
        return kind, [thing.fget if kind is property else thing.__func__]
    # Each of SciPy's distributions refers to a generator, which only `rvs` reads.
    own = [x for pair in kinds.attributes(thing).items() if pair[0] != "_random_state" for x in pair]
    if isinstance(thing, dict):
        return kind, [*thing, *thing.values(), *own]
    if isinstance(thing, (list, tuple, set, frozenset, deque)):
        return kind, [*thing, *own]
    if kinds.holds_only_attributes(kind):
        return None, [kind, *own]
    raise Opaque(f"the hidden state of a {kind.__name__}")


def _parts_of_table(table: Any) -> list[object]:
    """What a pandas object holds, without the caches that it keeps beside that."""
    if table.ndim == 2:
        return [table.columns, *(column for _, column in table.items())]
    return [str(table.dtype), table.to_numpy(), getattr(table, "name", None), getattr(table, "index", None)]


def _may_be_read(name: str, member: object) -> bool:
    """Whether a member of a class is the user's, and not Python's own bookkeeping."""
    if name.startswith(("__", "_abc_")):
        return type(member) is FunctionType and member.__code__.co_filename != "<string>"
    return type(member).__name__ not in ("member_descriptor", "_tuplegetter", "cached_property")


@lru_cache(maxsize=1024)
def _names(code: CodeType) -> tuple[list[str], bool]:
    """What `code` names, and whether it imports."""
    return list(dict.fromkeys(names_in(code))), _IMPORT_NAME in code.co_code[::2]


def _globals_named(function: FunctionType, is_vetted: bool = False) -> list[object]:
    """The globals and builtins that a function may read, and the attributes that it may read of modules among them."""
    names, imports = _names(function.__code__)
    found = [scope[name] for name in names for scope in (function.__globals__, vars(builtins)) if name in scope]
    found += [cell.cell_contents for cell in function.__closure__ or () if type(cell.cell_contents) is ModuleType]
    if imports:
        found += [sys.modules[name] for name in names if name in sys.modules]
    modules: set[ModuleType] = set()
    for thing in found:  # It grows, as in `np.random.normal`.
        if type(thing) is ModuleType and thing not in modules:
            modules.add(thing)
            if is_vetted or not kinds.is_library(thing.__name__):  # What a library holds does not change.
                found += [vars(thing)[name] for name in names if name in vars(thing)]
    return found


def _require_pure(function: FunctionType, named: list[object]) -> None:
    """`function` may run unfollowed, so it must change nothing, and call nothing that a guard could not vouch for."""
    if _STORE_GLOBAL in function.__code__.co_code[::2]:
        raise Opaque("an assignment to a global, in code that cannot be followed")
    for thing in named:
        is_compiled = kinds.is_code(thing) and not isinstance(thing, ModuleType) and not _is_users(thing)
        if is_compiled and (objection := purity.objection(thing, (), {})):
            raise Opaque(f"code that cannot be followed, and that {objection}")


def _is_users(code: object) -> bool:
    is_python = type(code) is FunctionType or isinstance(code, type) and kinds.is_python_class(code)
    return is_python and not kinds.is_library(kinds.module_name(code))
