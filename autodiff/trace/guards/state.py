"""The whole state of an object, for when code that no hook sees has been given it."""

from array import array
from collections import deque
from collections.abc import Iterator
from enum import Enum
from functools import partial
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

import numpy as np

from autodiff.trace.guards import kinds


class Opaque(Exception):
    """Part of the state cannot be read. The argument says what it is."""


_WORLDLY = frozenset({"print", "open", "input", "random", "rvs", "time", "datetime", "logging", "environ"})


def state_of(thing: Any, reached: list[Any] | None = None) -> tuple[Any, ...]:
    """All that can be reached from `thing`, flat. While two of these are `same`, so is what any code could read.

    The objects on the way that could change are added to `reached`.
    """
    state: list[Any] = []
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
            own, parts = _open(thing)
            state += own, len(parts)
            pending += parts
    return tuple(state)


def _open(thing: Any) -> tuple[Any, list[Any]]:
    """What `thing` is in itself, and the objects that it holds."""
    kind = type(thing)
    if kinds.is_code(thing):
        if kinds.is_installed(kinds.module_name(thing)) or kind is ModuleType:
            return thing, []
        if kind is FunctionType:
            cells = [cell.cell_contents for cell in thing.__closure__ or ()]
            return thing.__code__, [thing.__defaults__, thing.__kwdefaults__, *cells, *globals_named(thing)]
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


def _parts_of_table(table: Any) -> list[Any]:
    """What a pandas object holds, without the caches that it keeps beside that."""
    if table.ndim == 2:
        return [table.columns, *(column for _, column in table.items())]
    return [str(table.dtype), table.to_numpy(), getattr(table, "name", None), getattr(table, "index", None)]


def _may_be_read(name: str, member: Any) -> bool:
    """Whether a member of a class is the user's, and not Python's own bookkeeping."""
    if name.startswith(("__", "_abc_")):
        return type(member) is FunctionType and member.__code__.co_filename != "<string>"
    return type(member).__name__ not in ("member_descriptor", "_tuplegetter", "cached_property")


def globals_named(function: FunctionType) -> list[Any]:
    """The globals that a function may read, and the attributes that it may read of the user's modules among them."""
    names = list(dict.fromkeys(_names(function.__code__)))
    if worldly := _WORLDLY.intersection(names):
        raise Opaque(f"`{min(worldly)}`, in code that cannot be followed")
    found = [function.__globals__[name] for name in names if name in function.__globals__]
    modules = [x for x in found if type(x) is ModuleType and not kinds.is_installed(x.__name__)]
    return found + [vars(module)[name] for module in modules for name in names if name in vars(module)]


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names(inner)
