"""The hooks of the ordinary twin. Each returns its operand if the instruction can run as it is, else a stand-in.

They run at nearly every instruction, so the common cases cost a set lookup or two and no further call.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import lru_cache
from types import CellType, FunctionType, ModuleType
from typing import Any, TypeVar

import numpy as np

from autodiff.capture import aliases, once, protocols
from autodiff.capture.attributes import HIDDEN, Owner, read_runs_python, store_needs_care
from autodiff.capture.handles import NUMBERS, TENSORS
from autodiff.capture.leftovers import note_attribute, note_items, note_key
from autodiff.capture.observer import Use
from autodiff.capture.operators import Operand, iterate
from autodiff.capture.origins import Treatment, special
from autodiff.capture.protocols import Compared, Entered, Searched, Shown, Tested, truth
from autodiff.capture.resolver import route
from autodiff.capture.twins import know
from autodiff.tape.borrowed import before_write
from autodiff.tensor.shadows import SHADOWS
from gradients.traced import map_nested, observe

T = TypeVar("T")

SCALARS_AND_TENSORS = NUMBERS | TENSORS
BUILTIN = frozenset({list, tuple, dict, str, set, frozenset, range, bytes})
# An array is missing: what it makes without a tensor's help has to be adopted, and writes to it reported.
INERT = SCALARS_AND_TENSORS | BUILTIN
WITHOUT_PROPERTIES = INERT | {np.ndarray, ModuleType, type}
ITERABLES = INERT | {zip, enumerate, map}
_QUICK = INERT - {np.bool_}  # See `flags`.
_UPDATED = _QUICK - {list, dict}  # A tensor may be left in one.
_ndarray, _OBJECT = np.ndarray, np.dtype(object)
_standing_for_many = once.current.get

callee = route
as_dict, delegated = protocols.as_dict, protocols.delegated


def left(x: object, y: object) -> object:
    if type(x) in _QUICK:
        if type(y) in _QUICK or (type(y) is _ndarray and type(x) in TENSORS and not (SHADOWS or y.dtype is _OBJECT)):
            return x
    elif type(x) is _ndarray and type(y) in TENSORS and not (SHADOWS or x.dtype is _OBJECT):
        return x
    return Operand(x)


def updated(x: object, y: object) -> object:
    if _standing_for_many() and type(x) in TENSORS:
        once.before_write(x)
    if type(x) in _UPDATED and (
        type(y) in _QUICK or (type(y) is _ndarray and type(x) in TENSORS and not (SHADOWS or y.dtype is _OBJECT))
    ):
        return x
    return Operand(x)


def formatted(y: object, x: object) -> object:
    """The right side of `x % y`. Text carries no gradient, but `"%f" % y` would ask for a float."""
    return map_nested(lambda item: observe(aliases.current(item)), y) if type(x) is str else y


def operand(x: object) -> object:
    return x if type(x) in INERT else Operand(x)


def container(x: object, key: object) -> object:
    if type(x) in INERT or (type(x) is _ndarray and not SHADOWS and _is_basic(key)):
        return x
    return Operand(x)


def may_hold_python(key: object) -> bool:
    """Whether an index may be a holder, whose entries have to be fetched by followed code."""
    return not _INDICES.issuperset(map(type, key) if type(key) is tuple else (type(key),))


def _is_basic(key: Any) -> bool:
    kind = type(key)
    return kind is int or kind is slice or key is None or (kind is tuple and _BASIC.issuperset(map(type, key)))


_BASIC = frozenset({int, slice, type(None), type(...), np.intp})
_INDICES = _BASIC | INERT | {np.ndarray}


def target(x: object, value: object) -> object:
    if type(x) in TENSORS:
        is_ready = type(value) in SCALARS_AND_TENSORS or (type(value) is _ndarray and not SHADOWS)
        return x if is_ready and not _standing_for_many() else Operand(x)
    if type(x) not in BUILTIN:
        return Operand(x)
    if type(value) not in NUMBERS:
        note_items(x)
    elif _standing_for_many():
        once.before_change(x)
    return x


def owner(x: object, name: str) -> object:
    kind: type = type(x)
    if kind in WITHOUT_PROPERTIES:
        return Owner(x) if name in HIDDEN or (SHADOWS and kind is _ndarray) else x
    return Owner(x) if read_runs_python(kind, name) else x


def inherited(make: Callable[[type, object], object], kind: type, instance: object, name: str) -> object:
    """`super().name`, which is one instruction from Python 3.12 on."""
    return getattr(owner(make(kind, instance), name), name)


def assignee(x: object, name: str) -> object:
    kind: type = type(x)
    if store_needs_care(kind, name):
        return Owner(x)
    note_attribute(x, name)
    return x


def iterable(x: object) -> object:
    return x if type(x) in ITERABLES else iterate(x)


iterator = iterable


def compared(x: object, y: object, is_tested: bool) -> object:
    if type(x) in _WITHOUT_METHODS and type(y) in _WITHOUT_METHODS and not (SHADOWS and _ndarray in (type(x), type(y))):
        return x
    return Tested(x) if is_tested else Compared(x)


def searched(x: object, item: object) -> object:
    return x if type(x) in _WITHOUT_METHODS and type(item) in _WITHOUT_METHODS and not SHADOWS else Searched(x)


def tested(x: object) -> object:
    return x if type(x) in _TESTED else truth(x)


def shown(x: object) -> object:
    return x if type(x) in _TESTED else Shown(x)


def entered(x: object) -> object:
    methods = [special(type(x), name) for name in ("__enter__", "__exit__")]
    return Entered(x) if all(methods) and any(map(_is_always_followed, methods)) else x


def store_variable(value: T, variable: str | CellType) -> T:
    if isinstance(variable, str):
        note_key(sys._getframe(1).f_globals, variable)
    else:
        note_items(variable)
    return value


def used(x: object, use: Use) -> None:
    """A special method of `x` is about to run unfollowed. If it is Python, it may write to any array."""
    kind: Any = type(x)
    if kind not in _WITHOUT_METHODS and _has_python_methods(kind, use):
        before_write()


_WITHOUT_METHODS = WITHOUT_PROPERTIES | {type(None)}
_TESTED = _WITHOUT_METHODS - {np.ndarray}


def _is_always_followed(method: object) -> bool:
    return type(method) is FunctionType and know(method).treatment is Treatment.FOLLOW


@lru_cache(maxsize=1024)
def _has_python_methods(kind: type, use: Use) -> bool:
    return any(_is_always_followed(special(kind, name)) for name in use.value)
