"""The variables of modules and classes that a function can reach.

A pickle names an importable function and leaves the worker to import it, so `model.RATE = 5` on the client would go
unseen. These variables therefore travel beside the function. They are found by the names in its code.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, FunctionType, MethodType, ModuleType

import numpy as np

from autodiff.parallel.draws import source_of
from autodiff.tensor.objects import attributes
from autodiff.transforms.transformed import Transformed

Place = tuple[ModuleType | type, str]

_WITHOUT_SETTINGS = frozenset(
    {"autodiff", "gradients", "numpy", "scipy", "dask", "distributed", *sys.stdlib_module_names}
)
_PLAIN = (type(None), bool, int, float, complex, str, bytes, np.generic, np.ndarray)
_LONGEST_SEARCHED = 1000  # Longer containers are taken to be data, with no functions in them.


def places_behind(*roots: object) -> list[Place]:
    """Each variable that code which `roots` lead to may read."""
    owners: list[ModuleType | type] = []
    names: set[str] = set()
    places: dict[Place, None] = {}
    seen, pending = dict[int, object](), list(roots)
    while pending:
        while pending:
            if id(thing := pending.pop()) in seen or isinstance(thing, _PLAIN):
                continue
            seen[id(thing)] = thing
            if isinstance(thing, ModuleType | type):
                owners += [thing] * _has_settings(thing)
            elif type(thing) is FunctionType and _is_searched(thing.__globals__.get("__name__")):
                names.update(own := set(_names_in(thing.__code__)))
                pending += [thing.__globals__[name] for name in own if name in thing.__globals__]
                pending += [sys.modules.get(name) for name in thing.__code__.co_names]  # What it imports.
                if "<" not in thing.__qualname__:  # A lambda or an inner function takes its globals along.
                    pending.append(sys.modules.get(thing.__globals__["__name__"]))
            pending += _parts(thing)
        # Which attribute belongs to which owner is not known, so each name is looked for in all of them.
        new = [(x, name) for x in owners for name in vars(x) if _is_read(name, names) and (x, name) not in places]
        places.update(dict.fromkeys(new))
        pending += [vars(owner)[name] for owner, name in new]
    return [(owner, name) for owner, name in places if not name.startswith("__") and _is_imported(owner)]


def values_at(places: list[Place]) -> list[tuple[Place, object]]:
    """Those that are to travel. An installed library's private state and live objects are each process's own."""
    found = [((owner, name), vars(owner)[name]) for owner, name in places if name in vars(owner)]
    return [
        ((owner, name), x)
        for (owner, name), x in found
        if not (isinstance(x, ModuleType) or _is_defined_at(x, owner, name))
        and (not _is_installed(owner) or (not name.startswith("_") and _is_plain(x)))
    ]


def _is_read(name: str, names: set[str]) -> bool:
    return name in names or name in ("__call__", "__init__", "__getitem__", "__getattr__")


def _module_of(owner: ModuleType | type) -> str:
    return owner.__name__ if isinstance(owner, ModuleType) else owner.__module__


def _is_searched(module: object) -> bool:
    return isinstance(module, str) and module.partition(".")[0] not in _WITHOUT_SETTINGS


def _has_settings(owner: ModuleType | type) -> bool:
    return _is_searched(_module_of(owner))


def _is_imported(owner: ModuleType | type) -> bool:
    """Whether a worker imports it. What a script or a function defines is part of the pickle."""
    module = _module_of(owner)
    return module != "__main__" and module in sys.modules and "<locals>" not in getattr(owner, "__qualname__", "")


def _is_installed(owner: ModuleType | type) -> bool:
    return "-packages" in (getattr(sys.modules[_module_of(owner)], "__file__", None) or "")


def _is_defined_at(x: object, owner: ModuleType | type, name: str) -> bool:
    """Whether `x` is code that importing the owner puts there too."""
    if hasattr(type(x), "__get__") and type(x) is not FunctionType:
        return True
    return callable(x) and getattr(x, "__name__", None) == name and getattr(x, "__module__", "") != "__main__"


def _is_plain(x: object) -> bool:
    if isinstance(x, list | tuple | dict):
        return all(map(_is_plain, x.items() if isinstance(x, dict) else x))
    return isinstance(x, _PLAIN) or source_of(x) is not None


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
        elif isinstance(constant, str):  # For getattr.
            yield constant


def _parts(thing: object) -> list[object]:
    """What `thing` may lead to without naming it."""
    if isinstance(thing, ModuleType):
        return []
    if isinstance(thing, type):
        return list(thing.__mro__)
    if isinstance(thing, Transformed):
        return [thing.function, *thing.options]
    if isinstance(thing, FunctionType):
        parts = [*(thing.__defaults__ or ()), getattr(thing, "__wrapped__", None)]
        for cell in thing.__closure__ or ():
            with suppress(ValueError):  # The variable has no value yet.
                parts.append(cell.cell_contents)
        return parts
    if isinstance(thing, MethodType | staticmethod | classmethod):
        return [thing.__func__, getattr(thing, "__self__", None)]
    if isinstance(thing, functools.partial):
        return [thing.func, thing.args, thing.keywords]
    if isinstance(thing, property | functools.cached_property):
        return [thing.fget if isinstance(thing, property) else thing.func]
    if isinstance(thing, list | tuple | dict):
        return [type(thing), *(thing.values() if isinstance(thing, dict) else thing)][:_LONGEST_SEARCHED]
    return [type(thing), *attributes(thing).values()] if _has_settings(type(thing)) else []
