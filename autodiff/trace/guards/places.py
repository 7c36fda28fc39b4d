"""The outer variables and attributes that a trace reads and assigns to. An assignment goes to an overlay.

self.count += 1    is traced as    place.value = place.value + 1    and each call ends with    v3.count = o0.item()
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from types import MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any

from autodiff.capture.observer import UNSTORED
from autodiff.capture.origins import special
from autodiff.tensor.objects import is_python_class
from autodiff.trace.guards import kinds

_GENERIC_STORES = {kind.__setattr__ for kind in (object, type, ModuleType, SimpleNamespace)}


class Place:
    """What the traced code finds in a place now: `DELETED` for nothing, `UNSTORED` for what was there before."""

    def __init__(self, value: Any = UNSTORED) -> None:
        self.value = value


@dataclass
class Assigned:
    place: Place
    holder: object  # The namespace, cell or object that the real assignment changes.
    label: str
    statement: Callable[[str | None], str]  # The line that assigns this expression, or for None deletes.


class Places:
    """A key is the id of a cell, or the id of a namespace or an object and a name."""

    def __init__(self) -> None:
        self.read: dict[Hashable, Any] = {}  # The stand-in for what each place held when the call began.
        self.labels: dict[Hashable, str] = {}
        self.assigned: dict[Hashable, Assigned] = {}
        self.names: dict[str, None] = {}  # Of the attributes among those, in order.

    def stored(self, key: Hashable) -> object:
        found = self.assigned.get(key)
        return UNSTORED if found is None else found.place.value

    def changed(self) -> dict[Hashable, Assigned]:
        return {
            key: found
            for key, found in self.assigned.items()
            if found.place.value is not UNSTORED and found.place.value is not self.read.get(key, UNSTORED)
        }


def key_of(owner: object, name: str) -> tuple[int, str]:
    """A module's attributes are its globals."""
    return id(vars(owner) if isinstance(owner, ModuleType) else owner), name


def only_keeps(owner: object, name: str, past_class: bool) -> bool:
    """Whether assigning to that attribute does no more than keep the value. `past_class` skips `__setattr__`."""
    kind = type(owner)
    if not past_class and special(kind, "__setattr__") not in _GENERIC_STORES or name.startswith("__"):
        return False
    if isinstance(owner, (type, ModuleType)) and kinds.is_library(kinds.module_name(owner)):
        return False  # Code that is not followed reads these, as `print` reads `sys.stdout`.
    member = special(kind, name)
    if hasattr(type(member), "__set__"):
        return type(member) is MemberDescriptorType and is_python_class(member.__objclass__)
    return hasattr(owner, "__dict__") and not kinds.is_generator(owner)
