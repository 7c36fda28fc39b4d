"""What sort of thing an object is, as far as guards care."""

import operator
import random
import re
import sys
from contextvars import ContextVar
from dataclasses import fields, is_dataclass
from datetime import date, timedelta
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from functools import cache
from pathlib import PurePath
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from autodiff.tensor.objects import attributes, holds_only_attributes, is_python_class, with_attributes  # noqa: F401
from gradients.errors import IS_USER_FILE

_TOOLKIT = ("autodiff", "gradients")
_VALUES = (
    *(type(None), type(...), type(NotImplemented), bool, int, float, complex, str, bytes, range),
    *(np.number, np.bool_, np.str_, np.datetime64, np.dtype, Decimal, Fraction, PurePath, re.Pattern, CodeType),
    *(date, timedelta),
)
_CODE = (FunctionType, type, ModuleType, np.ufunc, type(np.sum), type(list.append), type(object.__init__))
GETTERS = (operator.attrgetter, operator.itemgetter)
_COMPILED = {"cython_function_or_method", "fused_cython_function", "fortran", "_Function"}  # The last is scipy.fft's.
LARGEST_INT = 2**31  # Traced ints stay below it, so that no one op on them can overflow.


def is_value(thing: Any) -> bool:
    """Whether it can never change, so that an equal one is as good."""
    kind = type(thing)
    if kind is tuple or kind is frozenset:
        return all(map(is_value, thing))
    if kind is slice:
        return is_value((thing.start, thing.stop, thing.step))
    return issubclass(kind, _VALUES) and not issubclass(kind, Enum)


def is_code(thing: object) -> bool:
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
    if issubclass(type(b), (float, complex, np.inexact, date)):
        return repr(a) == repr(b)
    return is_value(b) and bool(a == b)


def is_generator(thing: object) -> bool:
    """Whether it draws random numbers from a state that can be saved and put back."""
    kind = type(thing)
    if kind.__module__ in ("numpy.random._generator", "numpy.random.mtrand", "numpy.random"):
        return kind in (np.random.Generator, np.random.RandomState)
    return kind is random.Random


def is_table(thing: object) -> bool:
    """Whether it is a frame, a series or an index of pandas."""
    kind = type(thing)
    return module_name(kind).partition(".")[0] == "pandas" and hasattr(kind, "to_numpy") and hasattr(kind, "ndim")


def is_record(thing: Any) -> bool:
    """Whether it is a dataclass instance, which transforms take apart as they do a dict."""
    return is_dataclass(type(thing)) and bool(fields(thing))


def module_name(thing: object) -> str:
    if isinstance(thing, ModuleType):
        return thing.__name__
    if type(thing) is FunctionType:  # `__module__` may have been copied from a wrapped function.
        return thing.__globals__.get("__name__") or ""
    name = getattr(thing, "__module__", None)
    return name if type(name) is str else ""  # The type of Cython's functions has a descriptor there.


def in_toolkit(thing: object) -> bool:
    thing = thing.__func__ if type(thing) is MethodType else thing
    # A transformed function bears the module of the one that it wraps.
    return is_toolkit(module_name(thing if is_code(thing) else type(thing)))


def is_toolkit(module: str) -> bool:
    return module.partition(".")[0] in _TOOLKIT


def is_library_global(thing: object) -> bool:
    """Whether it is a library's function or class, and not one that a call has made."""
    return is_code(thing) and is_library(module_name(thing)) and "<locals>" not in name_of(thing)


def is_filled(cell: CellType) -> bool:
    try:
        cell.cell_contents  # noqa: B018
    except ValueError:
        return False
    return True


@cache
def is_library(module: str) -> bool:
    """Whether `module` is Python's, NumPy's, SciPy's, pandas' or ours, whose functions nobody redefines."""
    package = module.partition(".")[0]
    if package in (*_TOOLKIT, "numpy", "scipy", "pandas", *sys.builtin_module_names):
        return True
    path = getattr(sys.modules.get(module), "__file__", None)
    return package in sys.stdlib_module_names and path is not None and not IS_USER_FILE[path]


def is_stateless(thing: object) -> bool:
    """Whether it is an object that nobody changes, such as one that SciPy made for everyone: `scipy.stats.norm`."""
    if type(thing) is ContextVar:
        return thing.name.startswith("numpy")  # What `np.errstate` sets and resets.
    if type(thing).__name__ == "SuperLU":  # A finished factorisation.
        return True
    module = module_name(type(thing))
    if module.startswith(("numpy", "scipy")) and not module.startswith("numpy.random"):
        return any(thing is x for x in vars(sys.modules[module]).values())
    return type(thing) in GETTERS


def name_of(thing: object) -> str:
    return getattr(thing, "__qualname__", None) or getattr(thing, "__name__", None) or type(thing).__name__
