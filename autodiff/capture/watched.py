"""The hooks of the twin that runs under an observer. They hand out stand-ins far more often, so that it sees all."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import CellType
from typing import Any

from autodiff.capture import eager, once
from autodiff.capture.attributes import Owner
from autodiff.capture.eager import SCALARS_AND_TENSORS
from autodiff.capture.flags import is_flag
from autodiff.capture.handles import TENSORS
from autodiff.capture.leftovers import note_items, note_key
from autodiff.capture.observer import Observer, Use, current
from autodiff.capture.operators import Operand, iterate
from autodiff.capture.origins import special
from autodiff.capture.protocols import SIMPLE, Compared, Entered, Searched, Shown, Tested
from autodiff.capture.resolver import resolve
from autodiff.tensor.tensor import Tensor

_NOBODY = Observer()  # A generator may be resumed after its trace has ended.


callee = resolve
as_dict, delegated = eager.as_dict, eager.delegated


def _observer() -> Observer:
    return current.get() or _NOBODY


def left(x: object, y: object) -> object:
    is_plain = type(x) in SCALARS_AND_TENSORS and type(y) in SCALARS_AND_TENSORS
    return x if is_plain and not (is_flag(y) and is_flag(x)) else Operand(x)


def updated(x: object, y: object) -> object:
    once.before_write(x)
    return left(x, y)


def operand(x: object) -> object:
    return x if type(x) in SCALARS_AND_TENSORS else Operand(x)


def container(x: Any, key: object) -> object:
    parts = key if type(key) is tuple else (key,)
    has_traced_ends = any(type(part) is slice and Tensor in (type(part.start), type(part.stop)) for part in parts)
    is_padded = any(type(part) in TENSORS and part.is_padded for part in (x, *parts))
    is_plain = not (has_traced_ends or is_padded or eager.may_hold_python(key))
    return x if type(x) in TENSORS and is_plain else Operand(x)


def target(x: object, value: object) -> object:
    return Operand(x)


def owner(x: object, name: str) -> object:
    if type(x) in TENSORS and name in ("shape", "size"):
        return _observer().measure(x)
    return x if type(x) in SCALARS_AND_TENSORS else Owner(x)


def inherited(make: Callable[[type, object], object], kind: type, instance: object, name: str) -> object:
    return getattr(Owner(make(kind, instance)), name)


def assignee(x: object, name: str) -> object:
    return Owner(x)


def iterator(x: object) -> object:
    return _observer().iterator(x, iterable)


def iterable(x: object) -> object:
    return iterate(_observer().iterate(x))


def tested(x: object) -> object:
    return _observer().iterate(x) if type(x) is list else eager.tested(x)


def compared(x: object, y: object, is_tested: bool) -> object:
    _expose_text(x, y)
    return x if type(x) in SIMPLE and type(y) in SIMPLE else Tested(x) if is_tested else Compared(x)


def searched(x: object, item: object) -> object:
    _expose_text(x, item)
    return x if type(x) in SIMPLE and type(item) in SIMPLE else Searched(x)


def _expose_text(*operands: object) -> None:
    for x in operands:
        if type(x) is str and _observer().defers_text:
            _observer().expose(x)


class _Converted(Shown):
    """A field of an f-string, whose conversion the observer sees as a call."""

    __slots__ = ()

    def __str__(self) -> str:
        return resolve(str)(self.subject)

    def __repr__(self) -> str:
        return resolve(repr)(self.subject)

    def __format__(self, spec: str) -> str:
        return resolve(format)(self.subject, spec)


def shown(x: object) -> object:
    if _observer().defers_text:
        return _Converted(x)
    return x if type(x) in SIMPLE else Shown(x)


def entered(x: object) -> object:
    """Locks and files too are entered and left by calls that the observer sees."""
    return Entered(x) if all(special(type(x), name) for name in ("__enter__", "__exit__")) else x


def used(x: object, use: Use) -> None:
    eager.used(_observer().iterate(x) if type(x) is list else x, use)
    if not (use is Use.ITEMS and type(x) in eager.WITHOUT_PROPERTIES):  # A builtin container only hands its items on.
        _observer().expose(x, use)


def formatted(y: object, x: object) -> object:
    if isinstance(x, str) and _observer().defers_text:
        return y
    if type(x) is str:
        used(y, Use.TEXT)
        if current.get() is not None:  # It sees the `%`, and knows which of the numbers are Python's.
            return y
    return eager.formatted(y, x)


def imported(value: object, module: object, name: str) -> object:
    return _observer().read_attribute(module, name, value)


def read_variable(value: object, variable: str | CellType) -> object:
    if isinstance(variable, str):
        return _observer().read_global(sys._getframe(1).f_globals, variable, value)
    return _observer().read_cell(variable, value)


def store_variable(value: object, variable: str | CellType) -> object:
    if isinstance(variable, str):
        note_key(namespace := sys._getframe(1).f_globals, variable)
        return _observer().store_global(namespace, variable, value)
    note_items(variable)
    return _observer().store_cell(variable, value)


def identical(x: object, y: object) -> None:
    _observer().compare_identities(x, y)
