"""Leaving a model with the plain values that a plain call would leave, so that it can be saved, plotted or run again.

Followed code notes where it stores things. When the outermost transform has run its function, each tensor in those
places is replaced by an array, and each array that had a shadow gets its values.
"""

from __future__ import annotations

import functools
import weakref
from collections import deque
from contextlib import suppress
from contextvars import ContextVar
from sys import getrefcount
from types import CellType, FunctionType, MethodType, SimpleNamespace

import numpy as np

from autodiff.capture import once
from autodiff.capture.blocks import blocks_in, role_of
from autodiff.capture.handles import DATA, TENSORS
from autodiff.capture.origins import special
from autodiff.tape.recording import FINISHED, Recording
from autodiff.tensor import shadows
from autodiff.tensor.mirror import STATE, Mirror, bare, instance_like
from autodiff.tensor.ownership import SOLE
from autodiff.tensor.tensor import Tensor
from autodiff.tensor.value import innermost
from gradients import Traced
from gradients.traced import Array

_WITHOUT_TENSORS = DATA - {np.ndarray}
_FEW = 16


class Stores:
    """The places that followed code has stored into. Nothing is kept alive for long by being one."""

    __slots__ = ("containers", "limit", "objects")

    def __init__(self) -> None:
        self.objects: dict[int, tuple[weakref.ref[object], set[str]]] = {}
        self.containers: dict[int, list[Array]] = {}
        """Each container, or object without weak references, and the keys stored in; for a list, where it grew from."""
        self.limit = _FEW

    def add_container(self, container: object, keys: set[object] | int) -> None:
        if len(self.containers) >= self.limit:
            self.containers = {at: x for at, x in self.containers.items() if getrefcount(x[0]) > SOLE}
            self.limit = 2 * len(self.containers) + _FEW
        self.containers[id(container)] = [container, keys]


_stores: ContextVar[Stores | None] = ContextVar("stores", default=None)


def note_attribute(owner: object, name: str) -> None:
    once.before_change(owner)
    if (stores := _stores.get()) is None:
        return
    known = stores.objects.get(id(owner))
    if known is not None and known[0]() is owner:
        known[1].add(name)
    elif type(owner).__weakrefoffset__:
        stores.objects[id(owner)] = weakref.ref(owner), {name}
    else:
        note_key(owner, name)


def note_key(container: object, key: object) -> None:
    """One name in a namespace, whose other entries are not to be searched, is about to be stored in."""
    once.before_change(container, is_outer=type(container) is dict)
    if (stores := _stores.get()) is not None:
        known = stores.containers.get(id(container))
        if known is None:
            stores.add_container(container, {key})
        elif type(known[1]) is set:
            known[1].add(key)


def note_items(container: object, start: int = 0) -> None:
    """A container is about to be changed. If it is a list, then only from `start` on."""
    once.before_change(container)
    if (stores := _stores.get()) is not None:
        known = stores.containers.get(id(container))
        if known is None:
            stores.add_container(container, start)
        elif type(known[1]) is set or start < known[1]:
            known[1] = start


class Cleaner:
    """Replaces tensors by plain values, each by the same one wherever it is found."""

    def __init__(self) -> None:
        self.done: dict[int, tuple[object, object]] = {}

    def plain(self, x: Array) -> object:
        """`x` without tensors. A container that can be changed is changed in place."""
        kind = type(x)
        if kind in _WITHOUT_TENSORS or kind is np.ndarray and not x.dtype.hasobject:
            return x
        if id(x) not in self.done:
            self.done[id(x)] = x, x
            self.done[id(x)] = x, self._plain(x, kind)
        return self.done[id(x)][1]

    def _plain(self, x: Array, kind: type) -> object:
        if kind in TENSORS:
            return _plain_tensor(x)
        if issubclass(kind, Mirror):
            self.items(STATE.__get__(x))
            entries = self.plain(bare(x))
            return x if isinstance(entries, Traced) else instance_like(x, np.asarray(entries))
        if issubclass(kind, tuple):
            items = x if _WITHOUT_TENSORS.issuperset(map(type, x)) else list(map(self.plain, tuple.__iter__(x)))
            is_same = items is x or all(a is b for a, b in zip(x, items))
            return x if is_same or not (kind is tuple or hasattr(kind, "_make")) else tuple.__new__(kind, items)
        if role_of(kind) in ("block", "manager"):
            for block in filter(None, blocks_in(x)):
                self.attribute(block, "values")
        elif kind is FunctionType:
            for cell in x.__closure__ or ():
                self.items(cell)
        elif kind is functools.partial:
            x.__setstate__((x.func, self.plain(x.args), self.plain(x.keywords), vars(x)))
        elif kind is MethodType and type(x.__self__) in TENSORS:
            return getattr(self.plain(x.__self__), x.__name__, x)
        else:
            self.items(vars(x) if kind is SimpleNamespace else x)
        return x

    def items(self, x: Array, start: int = 0) -> None:
        kind = type(x)
        if kind is CellType:
            with suppress(ValueError):  # The variable has no value.
                x.cell_contents = self.plain(x.cell_contents)
            return
        base: Array
        if issubclass(kind, dict):
            base, pairs = dict, list(dict.items(x))
        elif issubclass(kind, list):
            base, pairs = list, list(enumerate(list.__getitem__(x, slice(start, None)), start))
        elif issubclass(kind, deque):
            base, pairs = deque, list(enumerate(deque.__iter__(x)))
        elif issubclass(kind, np.ndarray) and x.dtype == object:
            base, pairs = np.ndarray, list(np.ndenumerate(x))
        else:
            return
        for key, item in pairs:
            if type(item) not in _WITHOUT_TENSORS and (new := self.plain(item)) is not item:
                base.__setitem__(x, key, new)

    def attribute(self, owner: object, name: str) -> None:
        """It is read and set where it is stored, so that no property or `__setattr__` runs a second time."""
        kind = type(owner)
        slot = special(kind, name)
        if type(slot).__name__ in ("member_descriptor", "getset_descriptor"):
            with suppress(AttributeError):
                if (new := self.plain(old := slot.__get__(owner, kind))) is not old:
                    slot.__set__(owner, new)
        elif issubclass(kind, type):
            if (new := self.plain(old := vars(owner).get(name))) is not old:
                type.__setattr__(owner, name, new)
        elif kind.__dictoffset__:
            self.key(object.__getattribute__(owner, "__dict__"), name)

    def key(self, namespace: dict[str, object], name: str) -> None:
        if (new := self.plain(old := namespace.get(name))) is not old:
            namespace[name] = new


def _plain_tensor(x: Tensor) -> object:
    """The tensor turns passive and lends its buffer, so that its views, found or not, stay views of that."""
    root = x.root
    if type(root) not in TENSORS:
        return x  # A view of a variable.
    if isinstance(root.value, Traced):
        if root.may_vary() or not shadows.fits(root.value):
            return x
        root.value = innermost(root.value)
        if root.storage is not None:
            root.value, root.storage.written = np.asarray(root.value), True
    if x.is_scalar:
        return x.__class__(x.value[()] if type(x.value) is np.ndarray else x.value)
    return x.lend()


def plain(x: object) -> object:
    """`x`, or a true instance if it is a mirror whose entries no transform follows any more."""
    return Cleaner().plain(x) if issubclass(type(x), Mirror) else x


class PlainAfterwards:
    """A block that ends `recording` and then cleans up. Within another, or while `jit` traces, it does nothing."""

    __slots__ = ("recording", "shadows", "stores", "tokens")

    def __init__(self, recording: Recording) -> None:
        self.recording = recording

    def __enter__(self) -> None:
        self.tokens = None
        if shadows.current.get() is None:
            self.stores, self.shadows = Stores(), shadows.Shadows()
            self.tokens = _stores.set(self.stores), shadows.current.set(self.shadows)

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        if self.tokens is None:
            return
        self.recording.state = FINISHED
        _stores.reset(self.tokens[0])
        shadows.current.reset(self.tokens[1])
        error = self.shadows.restore() if self.shadows.made else None
        if self.stores.objects or self.stores.containers:
            self._clean()
        if error is not None and kind is None:
            raise error

    def _clean(self) -> None:
        cleaner = Cleaner()
        for shadow in self.shadows.made:
            cleaner.done[id(shadow.tensor)] = (
                shadow.tensor,
                shadow.owner if type(shadow.owner) is np.ndarray else shadow.buffer,
            )
            cleaner.done |= {
                id(view): (view, array) for array, view in shadow.views.values() if type(array) is np.ndarray
            }
        for reference, names in self.stores.objects.values():
            if (owner := reference()) is not None:
                for name in names:
                    cleaner.attribute(owner, name)
        for place in self.stores.containers.values():
            if getrefcount(place[0]) <= SOLE:
                continue
            if type(place[1]) is int:
                cleaner.items(*place)
            else:
                for name in place[1]:
                    (cleaner.key if type(place[0]) is dict else cleaner.attribute)(place[0], name)
