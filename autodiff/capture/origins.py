"""Whose code a callable is, which decides whether it is followed, and whether it may be handed tensors."""

from __future__ import annotations

import builtins
import enum
import inspect
import sys
import types
from collections.abc import Callable
from functools import lru_cache
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, TypeVar

import numpy as np

from gradients.errors import is_standard_file

KNOWN_BYTECODE = sys.implementation.name == "cpython" and (3, 11) <= sys.version_info[:2] <= (3, 15)
# These call the user's code or do arithmetic for it. The rest of the standard library only moves values about.
FOLLOWED_STANDARD = frozenset({"contextlib", "copy", "dataclasses", "functools", "random", "statistics"})
# The functions of the standard library that `overrides.libraries` stands in for.
REPLACED = {
    "logging": {"critical", "debug", "error", "exception", "info", "log", "warning"},
    "statistics": {"mean", "pstdev", "pvariance", "stdev", "variance"},
}
CONCURRENT = ("asyncio", "concurrent", "multiprocessing", "threading")
# These keep data in arrays of their own, where a tensor cannot go.
CLOSED_PACKAGES = frozenset(
    {"dask", "distributed", "h5py", "jax", "llvmlite", "matplotlib", "mpmath", "numba"}
    | {"numexpr", "polars", "sympy", "tensorflow", "torch", "yaml"}
)
NUMERIC_PACKAGES = ("numpy", "pandas", "scipy")
# The packages of the standard library that take an array as they would any object, and never as a buffer.
MOVERS = frozenset(
    {"abc", "bisect", "builtins", "cmath", "collections", "collections_abc", "contextvars", "enum", "functools", "gc"}
    | {"heapq", "inspect", "itertools", "math", "numbers", "operator", "re", "sys", "thread", "time", "types", "typing"}
    | {"warnings", "weakref"}
)
TOOL_PACKAGES = frozenset(
    {"_pytest", "autodiff", "bytecode", "gradients", "hypothesis", "optree", "rich", "threadpoolctl"} | {"tqdm"}
)
SEES_LOCALS = frozenset({"locals", "vars", "eval", "exec"})
"""Code that names one of these may read any of its variables."""
T = TypeVar("T")
ANONYMOUS = ""
"""The package of a compiled class that does not name its module, and so claims to be from `builtins`."""
_INTERPRETERS_OWN = frozenset(x for module in (builtins, types) for x in vars(module).values() if type(x) is type)
_HEAP_TYPE = 1 << 9


class Treatment(enum.Enum):
    FOLLOW = "always runs as its twin"
    NUMERIC = "NumPy's, SciPy's and pandas' own: runs as its twin unless its arguments are plain data"
    STANDARD = "runs as it is, on the tensors themselves, and may write to any array"
    CLOSED = "runs like compiled code"
    DIRECT = "runs as it is, on the tensors themselves"


def treatment_of(function: FunctionType) -> Treatment:
    code = function.__code__
    package = _top(function.__globals__.get("__name__"))
    if not KNOWN_BYTECODE or code.co_flags & (inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR):
        return Treatment.DIRECT
    if is_standard_file(code.co_filename):
        return _treatment_of_standard(code, package)
    if package in TOOL_PACKAGES:
        return Treatment.DIRECT
    if package in CLOSED_PACKAGES:
        return Treatment.CLOSED
    return Treatment.NUMERIC if package in NUMERIC_PACKAGES else Treatment.FOLLOW


def _treatment_of_standard(code: types.CodeType, package: str) -> Treatment:
    if package in CONCURRENT or code.co_name in REPLACED.get(package, ()):
        return Treatment.CLOSED
    if code.co_qualname == "singledispatch.<locals>.dispatch":  # It only looks up a class.
        return Treatment.DIRECT
    # The methods of `UserDict` and of the abstract containers run those of the user's subclass.
    if package in FOLLOWED_STANDARD or package == "collections" and code.co_qualname[0].isupper():
        return Treatment.FOLLOW
    return Treatment.DIRECT if only_moves_values(package) else Treatment.STANDARD


def per_class(function: Callable[[type], T]) -> Callable[[type], T]:
    """Remember what `function` says about each class."""
    return lru_cache(maxsize=1024)(function)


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


def _top(module: object) -> str:
    return str(module).partition(".")[0]


def takes_tensors(function: object, package: str) -> bool:
    """Whether `function` is Python's or ours. These only move tensors about, or take a way out that a tensor guards."""
    is_native = type(function).__module__ in ("ctypes", "_ctypes") or type(function).__name__ == "fortran"
    return (package in sys.stdlib_module_names or package in TOOL_PACKAGES) and not is_native


def only_moves_values(package: str) -> bool:
    """Whether a package that `takes_tensors` never reads or fills the memory of an array."""
    return package.lstrip("_") in MOVERS or package in TOOL_PACKAGES


def is_permanent(function: object) -> bool:
    """Whether this is a compiled function or class, rather than something that a program makes and drops."""
    if type(function) is BuiltinFunctionType:
        return type(function.__self__) is ModuleType
    return type(function) is type and not function.__flags__ & _HEAP_TYPE
