"""Attribute reads and stores as the interpreter does them, but with properties and their kin followed."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from autodiff.capture.observer import DELETED, current
from autodiff.capture.operators import plain_for
from autodiff.capture.origins import special
from autodiff.capture.resolver import is_followed, resolve
from autodiff.tape.borrowed import before_write


def _accessor(descriptor: Any, name: str, slot: str) -> tuple[Any, ...] | None:
    """The followed function behind a descriptor's method `name`, and what it takes before the object."""
    method = special(type(descriptor), name)
    if is_followed(method):
        return method, descriptor
    if method is property.__dict__[name] and is_followed(getattr(descriptor, slot)):
        return (getattr(descriptor, slot),)
    return None


# A class that is changed afterwards only loses the following of its new properties, which is safe.
@lru_cache(maxsize=4096)
def read_runs_python(kind: type, name: str) -> bool:
    found = special(kind, name)
    if found is None:
        return is_followed(special(kind, "__getattr__"))
    return _accessor(found, "__get__", "fget") is not None


@lru_cache(maxsize=4096)
def store_needs_care(kind: type, name: str) -> bool:
    return (
        issubclass(kind, np.ndarray)
        or is_followed(special(kind, "__setattr__"))
        or _accessor(special(kind, name), "__set__", "fset") is not None
    )


def get_attribute(owner: Any, name: str) -> Any:
    kind: Any = type(owner)
    if (
        not read_runs_python(kind, name)
        or issubclass(kind, type)
        or kind.__getattribute__ is not object.__getattribute__
    ):
        return _observed(getattr, owner, name)
    found = special(kind, name)
    accessor = _accessor(found, "__get__", "fget")
    try:
        if accessor is None or (not hasattr(found, "__set__") and name in getattr(owner, "__dict__", ())):
            return _observed(object.__getattribute__, owner, name)
        return resolve(accessor[0])(owner) if len(accessor) == 1 else resolve(accessor[0])(found, owner, kind)
    except AttributeError:
        fallback = special(kind, "__getattr__")
        if fallback is None:
            raise
    return resolve(fallback.__get__(owner, kind))(name)


def _observed(read: Callable[[Any, str], Any], owner: Any, name: str) -> Any:
    observer = current.get()
    if observer is None:
        return read(owner, name)
    try:
        value = read(owner, name)
    except AttributeError:
        observer.call(hasattr, lambda *_: False, (owner, name), {})  # The program may rely on its absence.
        raise
    return observer.read_attribute(owner, name, value)


def set_attribute(owner: Any, name: str, value: Any) -> None:
    """`setattr(owner, name, value)`, or `delattr` for the value `DELETED`."""
    method = special(type(owner), "__setattr__")
    if value is not DELETED and is_followed(method):
        resolve(method)(owner, name, value)
        return
    accessor = _accessor(special(type(owner), name), "__set__", "fset")
    if value is not DELETED and accessor is not None and method is object.__setattr__:
        resolve(accessor[0])(*accessor[1:], owner, value)
        return
    observer = current.get()
    if observer is not None:
        value = observer.store_attribute(owner, name, value)
    if value is DELETED:
        delattr(owner, name)
    elif issubclass(type(owner), np.ndarray) and hasattr(np.ndarray, name):
        before_write(owner)
        setattr(owner, name, plain_for(owner, value))
    else:
        setattr(owner, name, value)


def set_past_class(owner: Any, name: str, value: Any) -> None:
    """`object.__setattr__`, by which a frozen class sets its own fields."""
    accessor = _accessor(special(type(owner), name), "__set__", "fset")
    if accessor is None:
        object.__setattr__(owner, name, value)
    else:
        resolve(accessor[0])(*accessor[1:], owner, value)


class Owner:
    """Stands in for an object during one instruction, and sends that instruction to the functions above."""

    __slots__ = ("subject",)

    def __init__(self, subject: Any) -> None:
        _subject.__set__(self, subject)

    def __getattribute__(self, name: str) -> Any:
        return get_attribute(_subject.__get__(self), name)

    def __setattr__(self, name: str, value: Any) -> None:
        set_attribute(_subject.__get__(self), name, value)

    def __delattr__(self, name: str) -> None:
        set_attribute(_subject.__get__(self), name, DELETED)


_subject = Owner.__dict__["subject"]
