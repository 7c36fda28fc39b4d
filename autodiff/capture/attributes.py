"""Attribute reads and stores as the interpreter does them, but with properties and their kin followed."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Container
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

import numpy as np

from autodiff.capture import aliases
from autodiff.capture.handles import TENSORS
from autodiff.capture.leftovers import note_attribute
from autodiff.capture.observer import DELETED, UNSTORED, current
from autodiff.capture.operators import set_item
from autodiff.capture.origins import special
from autodiff.capture.resolver import is_followed, resolve
from autodiff.tape.borrowed import before_write
from autodiff.tensor import escapes
from autodiff.tensor.mirror import Mirror, bare
from autodiff.tensor.tensor import Tensor, View


def _accessor(descriptor: object, name: str, slot: str) -> tuple[object, ...] | None:
    """The followed function behind a descriptor's method `name`, and what it takes before the object."""
    method = special(type(descriptor), name)
    if is_followed(method):
        return method, descriptor
    if method is property.__dict__[name] and is_followed(getattr(descriptor, slot)):
        return (getattr(descriptor, slot),)
    return None


HIDDEN = frozenset(dir(View)) - {*dir(np.ndarray), *dir(np.float64), "name", "numpy"} | {"__array_interface__"}
"""A tensor's own attributes, which duck typing must not find: astropy, for one, reads `.value` wherever it can."""
_GENERIC_LOOKUPS = {kind.__getattribute__ for kind in (object, dict, list, tuple, set, float, SimpleNamespace, deque)}


# A class that is changed afterwards only loses the following of its new properties, which is safe.
@lru_cache(maxsize=4096)
def read_runs_python(kind: type, name: str) -> bool:
    if kind is super or name == "__array_interface__" or is_followed(special(kind, "__getattribute__")):
        return True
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
    observer = current.get()
    if observer is not None and (stored := observer.stored_attribute(owner, name)) is not UNSTORED:
        return stored
    owner = aliases.current(owner) if name not in _LAYOUT else owner
    kind: type = type(owner)
    if kind in TENSORS:
        return _of_tensor(owner, name)
    if name == "__array_interface__" and issubclass(kind, Mirror):
        return _of_tensor(bare(owner), name)
    if kind is super:
        return _inherited(owner, name)
    lookup = special(kind, "__getattribute__")
    if not read_runs_python(kind, name) or not (is_followed(lookup) or lookup in _GENERIC_LOOKUPS):
        return _observed(getattr, owner, name)
    try:
        return resolve(lookup)(owner, name) if is_followed(lookup) else get_past_class(owner, name)
    except AttributeError:
        fallback = special(kind, "__getattr__")
        if fallback is None:
            raise
    return resolve(fallback.__get__(owner, kind))(name)


_LAYOUT = frozenset({"base", "flags", "strides", "shape", "dtype", "ndim", "size", "__class__"})


def get_past_class(owner: object, name: str) -> object:
    """`object.__getattribute__`."""
    found = special(type(owner), name)
    accessor = _accessor(found, "__get__", "fget")
    if accessor is None or (not hasattr(found, "__set__") and name in _own_attributes(owner)):
        return _observed(object.__getattribute__, owner, name)
    return resolve(accessor[0])(owner) if len(accessor) == 1 else resolve(accessor[0])(found, owner, owner.__class__)


def _own_attributes(owner: object) -> Container[str]:
    return object.__getattribute__(owner, "__dict__") if type(owner).__dictoffset__ else ()


def _of_tensor(tensor: Tensor, name: str) -> object:
    """The attributes of the array or scalar that `tensor` stands for."""
    if name == "__array_interface__":
        return np.asarray(tensor).__array_interface__ if tensor.passive else _interface(tensor)
    if name == "__array_priority__":
        return -1e6 if tensor.is_scalar else 0.0
    if name not in ("name", "numpy") and not hasattr(tensor.__class__, name):
        raise AttributeError(f"'numpy.{tensor.__class__.__name__}' object has no attribute {name!r}")
    return _observed(getattr, tensor, name)


def _interface(tensor: Tensor) -> dict[str, object]:
    """Libraries compare addresses, to tell views from copies. An array cannot be made on this one."""
    interface = tensor.layout().__array_interface__
    return interface | {"data": (interface["data"][0], _UNREADABLE)}


class _Unreadable:
    """In place of the flag that NumPy tests before it uses an address."""

    def __bool__(self) -> bool:
        raise escapes.lost_gradient("read through its address")


_UNREADABLE = _Unreadable()


def _inherited(proxy: Any, name: str) -> object:
    """`super().name`. For a mirror, the search ends at its own version of ndarray."""
    instance, order = proxy.__self__, getattr(proxy.__self_class__, "__mro__", ())
    if instance is not proxy.__self_class__ and not name.startswith(("__self", "__thisclass", "__class__")):
        base = next((base for base in order[order.index(proxy.__thisclass__) + 1 :] if name in vars(base)), None)
        if base is np.ndarray and issubclass(type(instance), Mirror):
            found = special(type(instance).__mro__[1], name)
            return found.__get__(instance, type(instance)) if hasattr(found, "__get__") else found
        if base is not None and (accessor := _accessor(vars(base)[name], "__get__", "fget")):
            return resolve(accessor[0])(*accessor[1:], instance, *[instance.__class__] * (len(accessor) - 1))
    return _observed(getattr, proxy, name)


def _observed(read: Callable[[object, str], object], owner: object, name: str) -> object:
    observer = current.get()
    if observer is None:
        return read(owner, name)
    try:
        value = read(owner, name)
    except AttributeError:
        observer.call(hasattr, lambda *_: False, (owner, name), {})  # The program may rely on its absence.
        raise
    return observer.read_attribute(owner, name, value)


def set_attribute(owner: Any, name: str, value: object) -> None:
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
        if value is UNSTORED:
            return
    if value is DELETED:
        delattr(owner, name)
    elif issubclass(type(owner), np.ndarray) and special(type(owner), name) is vars(np.ndarray).get(name, DELETED):
        if name in ("real", "imag", "flat"):
            set_item(getattr(owner, name), slice(None) if name == "flat" else Ellipsis, value)
        else:
            before_write(owner)
            setattr(owner, name, value)
    else:
        note_attribute(owner, name)
        setattr(owner, name, value)


def set_past_class(owner: object, name: str, value: object) -> None:
    """`object.__setattr__`, by which a frozen class sets its own fields."""
    accessor = _accessor(special(type(owner), name), "__set__", "fset")
    if accessor is None:
        note_attribute(owner, name)
        object.__setattr__(owner, name, value)
    else:
        resolve(accessor[0])(*accessor[1:], owner, value)


class Owner:
    """Stands in for an object during one instruction, and sends that instruction to the functions above."""

    __slots__ = ("subject",)

    def __init__(self, subject: object) -> None:
        _subject.__set__(self, subject)

    def __getattribute__(self, name: str) -> object:
        return get_attribute(_subject.__get__(self), name)

    def __setattr__(self, name: str, value: Any) -> None:
        set_attribute(_subject.__get__(self), name, value)

    def __delattr__(self, name: str) -> None:
        set_attribute(_subject.__get__(self), name, DELETED)


_subject = Owner.__dict__["subject"]
