"""Where a callable comes from, which decides whether it may be handed tensors."""

import builtins
import sys
import types
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import numpy as np

from autodiff.capture.twins import MOVERS, TOOL_PACKAGES

SEES_LOCALS = frozenset({"locals", "vars", "eval", "exec"})
"""Code that names one of these may read any of its variables."""
ANONYMOUS = ""
"""The package of a compiled class that does not name its module, and so claims to be from `builtins`."""
_INTERPRETERS_OWN = frozenset(x for module in (builtins, types) for x in vars(module).values() if type(x) is type)
_HEAP_TYPE = 1 << 9


def special(kind: type, name: str) -> Any:
    """The attribute `name` of class `kind` as the interpreter finds it: unbound, and never from the metaclass."""
    for base in kind.__mro__:
        if name in base.__dict__:
            return base.__dict__[name]
    return None


def package_of(function: Any) -> str:
    """The top-level package that defines a callable."""
    kind = type(function)
    if issubclass(kind, type):
        return _defining(function, "__new__", "__init__")
    if kind is FunctionType:
        return _top(function.__module__)
    if type(special(kind, "__call__")) is FunctionType or "__wrapped__" in getattr(function, "__dict__", ()):
        return _top(kind.__module__)  # Its own `__module__` may be that of a function which it wraps.
    owner = getattr(function, "__self__", None)
    is_slot = type(owner) is types.GetSetDescriptorType and owner.__objclass__ is np.ndarray
    if is_slot or (kind is BuiltinFunctionType and issubclass(type(owner), np.ndarray)):
        return "numpy"  # Also for `super().method` of a subclass.
    owner = getattr(function, "__objclass__", None) or owner
    if owner is None or type(owner) is ModuleType:
        return _top(getattr(function, "__module__", None) or getattr(owner, "__name__", None) or kind.__module__)
    return _defining(owner if issubclass(type(owner), type) else type(owner), getattr(function, "__name__", ""))


def _defining(kind: type, *names: str) -> str:
    # A subclass of list still appends as a list does.
    base = next((base for base in kind.__mro__ if base.__dict__.keys() & names), kind)
    is_own = base in _INTERPRETERS_OWN or base.__name__.startswith("dict_") or base.__name__.endswith("iterator")
    return _top(base.__module__) if is_own or base.__module__ != "builtins" else ANONYMOUS


def _top(module: Any) -> str:
    return str(module).partition(".")[0]


def takes_tensors(function: Any, package: str) -> bool:
    """Whether `function` is Python's or ours. These only move tensors about, or take a way out that a tensor guards."""
    is_native = type(function).__module__ in ("ctypes", "_ctypes") or type(function).__name__ == "fortran"
    return (package in sys.stdlib_module_names or package in TOOL_PACKAGES) and not is_native


def only_moves_values(package: str) -> bool:
    """Whether a package that `takes_tensors` never reads or fills the memory of an array."""
    return package.lstrip("_") in MOVERS or package in TOOL_PACKAGES


def is_permanent(function: Any) -> bool:
    """Whether this is a compiled function or class, rather than something that a program makes and drops."""
    if type(function) is BuiltinFunctionType:
        return type(function.__self__) is ModuleType
    return type(function) is type and not function.__flags__ & _HEAP_TYPE
