"""Reading and making instances without running their classes' code."""

from __future__ import annotations

from types import MemberDescriptorType, SimpleNamespace

_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8


def is_python_class(kind: type) -> bool:
    return kind.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE and "__pyx_vtable__" not in vars(kind)


def holds_only_attributes(kind: type) -> bool:
    """Whether instances have no state in compiled code, beyond the reach of `attributes`."""
    return all(
        base in (object, SimpleNamespace) or is_python_class(base) and "__setstate_cython__" not in vars(base)
        for base in kind.__mro__
    )


def attributes(thing: object) -> dict[str, object]:
    """An instance's own attributes, slots included."""
    found = dict(getattr(thing, "__dict__", ()))
    for kind in filter(is_python_class, type(thing).__mro__):
        slots = [name for name, member in vars(kind).items() if type(member) is MemberDescriptorType]
        found.update({name: getattr(thing, name) for name in slots if hasattr(thing, name)})
    return found


def with_attributes(kind: type, values: dict[str, object]) -> object:
    """An instance of `kind` that has `values`, made without running its code."""
    thing = SimpleNamespace.__new__(kind) if issubclass(kind, SimpleNamespace) else object.__new__(kind)
    for name, value in values.items():
        object.__setattr__(thing, name, value)
    return thing
