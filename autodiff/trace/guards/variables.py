"""The observer that guards each read of an outer variable or attribute, and keeps assignments to them in an overlay."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable, Hashable
from functools import cached_property
from types import CellType, FunctionType, ModuleType
from typing import Any

from autodiff.capture import once
from autodiff.capture.observer import DELETED, UNSTORED, Observer
from autodiff.capture.origins import special
from autodiff.tensor.tensor import Tensor
from autodiff.trace.guards import kinds
from autodiff.trace.guards.checks import Declined, Source
from autodiff.trace.guards.containers import Floats
from autodiff.trace.guards.outside import Outside
from autodiff.trace.guards.places import Assigned, Place, key_of, only_keeps


class PlaceWatcher(Observer):
    def __init__(self, outside: Outside) -> None:
        self.outside = outside
        self.checks = outside.checks
        self.own_classes: set[type] = set()  # Made during the trace.
        self._adopted = outside.adopted
        self._places = outside.places

    # Reads. Nothing outside changes during a trace, so each place is adopted once.

    def _read(self, key: Hashable, label: str, adopt: Callable[[], object]) -> object:
        if key not in self._places.read:
            self._places.read[key], self._places.labels[key] = adopt(), label
        return self._places.read[key]

    def _found(self, key: Hashable) -> object:
        """What the trace already has for a place, or `UNSTORED`."""
        stored = self._places.stored(key)
        return self._places.read.get(key, UNSTORED) if stored is UNSTORED else stored

    def read_global(self, namespace: dict[str, object], name: str, value: object) -> object:
        found = self._found(key := (id(namespace), name))
        return self._read(key, name, lambda: self._global(namespace, name, value)) if found is UNSTORED else found

    def _global(self, namespace: dict[str, object], name: str, value: object) -> object:
        is_library, code = kinds.is_library(namespace.get("__name__") or ""), self.checks.constant(namespace)
        if name not in namespace:
            if not is_library:
                self.checks.miss_if(f"{name!r} in {code}", f"{name} is the builtin", routine=True)
            return value
        if is_library and kinds.is_code(value):
            return self.outside.register(value, name)
        source = Source(f"{code}[{name!r}]", name)
        return self.outside.adopt(value, source, Floats.NEVER if is_library else Floats.NAMED)

    def read_cell(self, cell: CellType, value: object) -> object:
        source = self.outside.cells.get(id(cell))
        if source is None:
            return value
        found = self._found(id(cell))
        return (
            self._read(id(cell), source.label, lambda: self.outside.adopt(value, source))
            if found is UNSTORED
            else found
        )

    def _source_of(self, owner: object) -> Source | None:
        """Where `owner` comes from, if it is an outer object that the traced code holds itself."""
        if id(owner) not in self._adopted and isinstance(owner, (ModuleType, type)):
            self.outside.register(owner, owner.__name__)
        known = self._adopted.get(id(owner))
        return known.source if known is not None and known.stand_in is known.original else None

    def stored_attribute(self, owner: Any, name: str) -> object:
        if name not in self._places.names:
            return UNSTORED
        value = self._places.stored(key_of(owner, name))
        is_class = isinstance(owner, type)
        if value is UNSTORED and (is_class or name not in getattr(owner, "__dict__", ())):
            for base in (owner if is_class else type(owner)).__mro__:
                if (value := self._places.stored((id(base), name))) is not UNSTORED or name in vars(base):
                    break
            if value is not UNSTORED and hasattr(owner, "__dict__") and (source := self._source_of(owner)):
                self.checks.miss_if(f"{name!r} in vars({source.code})", f"{source.label}.{name} is its class's")
        if value is DELETED:
            raise AttributeError(f"{type(owner).__name__!r} object has no attribute {name!r}")
        return value

    def read_attribute(self, owner: object, name: str, value: object) -> object:
        if isinstance(owner, Tensor):
            return value
        if (home := self._source_of(owner)) is None:
            return self._class_attribute(owner, name, value)
        if (found := self._found(key := key_of(owner, name))) is not UNSTORED and found is not DELETED:
            return found
        source = home.attribute(name)
        return self._read(key, source.label, lambda: self._attribute(owner, name, source, value))

    def read_attributes(self, owner: object) -> dict[str, object]:
        own = kinds.attributes(owner)
        if (source := self._source_of(owner)) is None:
            return own
        names = f"tuple({self.checks.constant(kinds.attributes)}({source.code}))"
        self.checks.miss_if(f"{names} != {tuple(own)!r}", f"{source.label} has the same attributes")
        stored = {name: self._places.stored(key_of(owner, name)) for name in self._places.names}
        own |= {name: value for name, value in stored.items() if value is not UNSTORED}
        return {name: self.read_attribute(owner, name, value) for name, value in own.items() if value is not DELETED}

    def _attribute(self, owner: Any, name: str, source: Source, value: object) -> object:
        if type(owner) is cached_property and type(value) is type(threading.RLock()):
            return threading.RLock()  # It only keeps two threads from filling one cache.
        if kinds.is_generator(owner) and not hasattr(owner, "__dict__") and getattr(value, "__self__", None) is owner:
            return value  # Its class is guarded, and cannot change.
        if name == "__dict__":
            self.outside.opened |= {id(owner), id(value)}
        home = owner if kinds.is_code(owner) else type(owner)
        is_constant = kinds.is_library(kinds.module_name(home)) and not source.changes
        is_constant &= home.__name__ not in ("SimpleNamespace", "Namespace")
        return self.outside.adopt(value, source, Floats.NEVER if is_constant else Floats.NAMED)

    def _class_attribute(self, owner: Any, name: str, value: object) -> object:
        """An object that was made during the trace may still find the attribute in an outer class."""
        kind = type(owner)
        if kind is super:
            bases = owner.__self_class__.__mro__
            bases = bases[bases.index(owner.__thisclass__) + 1 :]
        elif kinds.is_python_class(kind) and name not in getattr(owner, "__dict__", ()):
            bases = kind.__mro__
        else:
            return value
        base = next((base for base in bases if name in vars(base)), None)
        if base is None:
            return value
        member = vars(base)[name]
        if member is value or type(member) is FunctionType and not kinds.is_library(kinds.module_name(base)):
            is_stored = (id(base), name) in self._places.assigned
            found = self.read_attribute(base if kind is super or is_stored else kind, name, member)
            return found if member is value else value
        return value

    def probe(self, owner: object, name: str) -> bool:
        """Guard whether `owner` has that attribute, and tell."""
        present = inspect.getattr_static(owner, name, UNSTORED) is not UNSTORED or hasattr(owner, name)
        if id(owner) in self._adopted and (source := self._source_of(owner)):
            changed = f"hasattr({source.code}, {name!r}) is not {present}"
            self.checks.miss_if(changed, f"{source.label} has {'an' if present else 'no'} attribute {name}")
        return present

    # Assignments

    def is_outer(self, thing: object) -> bool:
        return id(thing) in self._adopted

    def _assign(self, key: Hashable, value: object, new: Assigned, read_old: Callable[[], object]) -> None:
        if value is not self._found(key):
            once.before_change(new.holder, is_outer=True)
        if key not in self._places.assigned:
            # Code that runs on trial may leave the place as it was, so then that has to be known.
            new.place.value = read_old() if self.outside.is_speculating else self._places.read.get(key, UNSTORED)
            self._places.assigned[key] = new
            self.outside.on_mutable(new.place)
        self._places.assigned[key].place.value = value

    def store_global(self, namespace: dict[str, object], name: str, value: object) -> object:
        """The interpreter goes on to store what this returns, so that is what is there already."""
        if name not in namespace or value is DELETED or kinds.is_library(namespace.get("__name__") or ""):
            raise Declined(f"{'deletes' if value is DELETED else 'assigns to'} the global {name}", passing=True)
        target, old = f"{self.checks.constant(namespace)}[{name!r}]", namespace[name]
        new = Assigned(Place(), namespace, name, lambda code: f"{target} = {code}")
        self._assign((id(namespace), name), value, new, lambda: self.read_global(namespace, name, old))
        return old

    def store_cell(self, cell: CellType, value: object) -> object:
        if (source := self.outside.cells.get(id(cell))) is None:
            return value
        if value is DELETED or not kinds.is_filled(cell):
            raise Declined(f"assigns to the outer variable {source.label}", passing=True)
        new = Assigned(Place(), cell, source.label, lambda code: f"{source.code} = {code}")
        self._assign(id(cell), value, new, lambda: self.read_cell(cell, cell.cell_contents))
        return cell.cell_contents

    def store_attribute(self, owner: object, name: str, value: object, past_class: bool = False) -> object:
        if isinstance(owner, Tensor):
            if id(owner) in self._adopted and name in ("shape", "dtype", "strides"):
                raise Declined(f"assigns to {self._adopted[id(owner)].source.label}.{name}", passing=True)
            return value
        if kinds.is_table(owner) and not self.outside.label_of(owner):
            return value  # A cache, or else a change that is found when the trace ends.
        is_own_class = isinstance(owner, type) and owner in self.own_classes
        if id(owner) not in self._adopted and (is_own_class or not isinstance(owner, (ModuleType, type))):
            self.forbid_change(owner, f"sets {name}")
            return value
        source = self._source_of(owner)
        key, label = key_of(owner, name), f"{self._adopted[id(owner)].source.label}.{name}"
        # `self.weights -= step` writes to the array, and then stores what the attribute already held.
        if source is None and isinstance(value, Tensor) and getattr(owner, name, None) is value:
            return value
        binds = isinstance(owner, type) and hasattr(type(value), "__get__")
        uncovers = value is DELETED and any(special(type(owner), x) is not None for x in (name, "__getattr__"))
        if source is None or is_own_class or binds or uncovers or not only_keeps(owner, name, past_class):
            raise Declined(f"assigns to {label}", passing=True)

        def read_old() -> object:
            if not self.probe(owner, name):
                return self._read(key, label, lambda: DELETED)
            return self.read_attribute(owner, name, getattr(owner, name))

        stored = self._places.stored(key)
        if value is DELETED and (stored is DELETED or stored is UNSTORED and not hasattr(owner, name)):
            raise Declined(f"deletes {label}, which is missing", passing=True)
        if value is DELETED and not self.probe(owner, name):
            self._read(key, label, lambda: DELETED)
        plain = self.checks.constant(object if past_class else type(owner))

        def statement(code: str | None) -> str:
            if code is None:
                return f"delattr({source.code}, {name!r})"
            if past_class or not name.isidentifier():
                return f"{plain}.__setattr__({source.code}, {name!r}, {code})"
            return f"{source.code}.{name} = {code}"

        self._places.names[name] = None
        holder = vars(owner) if isinstance(owner, ModuleType) else owner
        self._assign(key, value, Assigned(Place(), holder, label, statement), read_old)
        return UNSTORED

    def forbid_change(self, target: object, how: str) -> None:
        """Give up if a change to `target` would reach outside the trace at once."""
        known = self._adopted.get(id(target))
        if known is not None and known.is_copy:
            return once.before_change(target, is_outer=True)
        if target is None or isinstance(target, Tensor):
            return None
        if label := self.outside.label_of(target):
            raise Declined(f"changes {label} ({how})", passing=True)
