"""What sort of thing an object is, as far as guards care."""

import operator
import os
import re
import site
import sys
import sysconfig
from contextvars import ContextVar
from dataclasses import fields, is_dataclass
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from functools import cache
from pathlib import PurePath
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np

_TOOLKIT = ("autodiff", "gradients")
_INSTALLED = tuple(
    os.path.join(folder, "")
    for folder in (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"))
)
_VALUES = (
    *(type(None), type(...), type(NotImplemented), bool, int, float, complex, str, bytes, range),
    *(np.number, np.bool_, np.str_, np.datetime64, np.dtype, Decimal, Fraction, PurePath, re.Pattern, CodeType),
)
_CODE = (FunctionType, type, ModuleType, np.ufunc, type(np.sum), type(list.append), type(object.__init__))
GETTERS = (operator.attrgetter, operator.itemgetter)
_COMPILED = {"cython_function_or_method", "fused_cython_function", "fortran", "_Function"}  # The last is scipy.fft's.
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8


def is_value(thing: Any) -> bool:
    """Whether it can never change, so that an equal one is as good."""
    kind = type(thing)
    if kind is tuple or kind is frozenset:
        return all(map(is_value, thing))
    if kind is slice:
        return is_value((thing.start, thing.stop, thing.step))
    return issubclass(kind, _VALUES) and not issubclass(kind, Enum)


def is_code(thing: Any) -> bool:
    """Whether it is a function, a class or a module."""
    if type(thing) is BuiltinFunctionType:
        return thing.__self__ is None or isinstance(thing.__self__, (ModuleType, type))
    return issubclass(type(thing), _CODE) or type(thing).__name__ in _COMPILED


def same(a: Any, b: Any) -> bool:
    """Whether no program could tell `a` from `b` but by `is`: 1 is not 1.0, 0.0 is not -0.0, and NaN is NaN."""
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if type(b) is tuple:
        return len(a) == len(b) and all(map(same, a, b))
    if isinstance(b, (float, complex, np.inexact)):
        return repr(a) == repr(b)
    return is_value(b) and bool(a == b)


def is_python_class(kind: type) -> bool:
    return kind.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE and "__pyx_vtable__" not in vars(kind)


def holds_only_attributes(kind: type) -> bool:
    """Whether instances have no state in compiled code, beyond the reach of `attributes`."""
    return all(
        base in (object, SimpleNamespace) or is_python_class(base) and "__setstate_cython__" not in vars(base)
        for base in kind.__mro__
    )


def attributes(thing: Any) -> dict[str, Any]:
    """An instance's own attributes, slots included."""
    found = dict(getattr(thing, "__dict__", ()))
    for kind in filter(is_python_class, type(thing).__mro__):
        slots = [name for name, member in vars(kind).items() if type(member) is MemberDescriptorType]
        found.update({name: getattr(thing, name) for name in slots if hasattr(thing, name)})
    return found


def with_attributes(kind: type, values: dict[str, Any]) -> Any:
    """An instance of `kind` that has `values`, made without running its code."""
    thing = SimpleNamespace.__new__(kind) if issubclass(kind, SimpleNamespace) else object.__new__(kind)
    for name, value in values.items():
        object.__setattr__(thing, name, value)
    return thing


def is_table(thing: Any) -> bool:
    """Whether it is a frame, a series or an index of pandas."""
    return module_name(type(thing)).partition(".")[0] == "pandas" and hasattr(thing, "to_numpy")


def is_record(thing: Any) -> bool:
    """Whether it is a dataclass instance, which transforms take apart as they do a dict."""
    return is_dataclass(type(thing)) and bool(fields(thing))


def module_name(thing: Any) -> str:
    if isinstance(thing, ModuleType):
        return thing.__name__
    if type(thing) is FunctionType:  # `__module__` may have been copied from a wrapped function.
        return thing.__globals__.get("__name__") or ""
    name = getattr(thing, "__module__", None)
    return name if type(name) is str else ""  # The type of Cython's functions has a descriptor there.


def in_toolkit(thing: Any) -> bool:
    thing = thing.__func__ if type(thing) is MethodType else thing
    # A transformed function bears the module of the one that it wraps.
    return module_name(thing if is_code(thing) else type(thing)).partition(".")[0] in _TOOLKIT


@cache
def is_installed(module: str) -> bool:
    """Whether `module` belongs to Python or to an installed package, whose functions nobody redefines."""
    package = module.partition(".")[0]
    if package in _TOOLKIT or package in sys.builtin_module_names:
        return True
    return package != "__main__" and (getattr(sys.modules.get(module), "__file__", None) or "").startswith(_INSTALLED)


def is_stateless(thing: Any) -> bool:
    """Whether it is an object that nobody changes, such as one that SciPy made for everyone: `scipy.stats.norm`."""
    if type(thing) is ContextVar:
        return thing.name.startswith("numpy")  # What `np.errstate` sets and resets.
    if type(thing).__name__ == "SuperLU":  # A finished factorisation.
        return True
    module = module_name(type(thing))
    if module.startswith(("numpy", "scipy")) and not module.startswith("numpy.random"):
        return any(thing is x for x in vars(sys.modules[module]).values())
    return type(thing) in GETTERS


def name_of(thing: Any) -> str:
    return getattr(thing, "__qualname__", None) or getattr(thing, "__name__", None) or type(thing).__name__
