"""Copies of outer containers that hold the stand-ins of their items."""

from __future__ import annotations

import copy
from collections import OrderedDict, deque
from collections.abc import Collection, Iterable, Sequence
from enum import IntEnum
from operator import is_
from typing import TYPE_CHECKING, Any

import numpy as np

from autodiff.trace.guards import kinds
from autodiff.trace.guards.checks import Source

if TYPE_CHECKING:
    from autodiff.trace.guards.outside import Outside

CONTAINERS = (tuple, list, dict, set, frozenset, deque)
_FEW = 8  # Longer sequences are checked in bulk.
_RECORD = 64  # Up to this length a container may be a record, with a counter among its items.
_MANY = 1000  # A longer list of floats gets no tensor for each, until it is needed.
_NUMBERS = frozenset({float, int, np.float64})


class Floats(IntEnum):
    """Which Python floats are inputs. The others are guarded by value, and compiled in."""

    NONE = 0
    NAMED = 1  # Arguments, globals, cells, attributes and the values of dicts.
    ALL = 2  # Also defaults, and the items of captured lists and tuples, which mostly are tables of constants.
    NEVER = 3  # No trace reaches this level: the constants of Python, NumPy and SciPy.


def contents(container: Any) -> tuple[object, ...]:
    return (*container, *container.values()) if isinstance(container, dict) else tuple(container)


def holds(container: Collection[object], items: tuple[object, ...]) -> bool:
    return len(container) == len(items) and (all(map(is_, container, items)) or all(map(kinds.same, container, items)))


def has_numbers(items: tuple[object, ...]) -> bool:
    """Whether there is a float or a NumPy scalar in nested tuples."""
    if tuple not in (types := set(map(type, items))):
        return any(issubclass(kind, (float, np.number)) for kind in types)
    return any(has_numbers(x) if type(x) is tuple else isinstance(x, (float, np.number)) for x in items)


def item_label(container: Source, key: object) -> str:
    return f"{container.label}[{key!r}]"


def level_of_items(sequence: object, floats: Floats, argument: bool) -> Floats:
    return floats if argument or hasattr(sequence, "_fields") else max(floats, Floats.ALL)


def adopt(outside: Outside, container: Any, source: Source, floats: Floats, argument: bool) -> object:
    kind = type(container)
    source = outside.checks.require_type(source, kind)
    if hasattr(kind, "n_sequence_fields"):  # Such as `sys.float_info`. Only C can make one, so it has no copy.
        _fixed(outside, tuple(container), source, f"{source.label} holds the same items")
        return outside.remember(container, source, container)
    if not isinstance(container, dict):
        floats = level_of_items(container, floats, argument)
    if isinstance(container, tuple):
        items = _items(outside, tuple(container), source, None, floats, argument)
        stand_in = outside.remember(container, source, tuple.__new__(kind, items))
    else:
        # It is remembered before its items are adopted, as one of them may be the container itself.
        stand_in = outside.remember(container, source, copy.copy(container), peers=kind)
    if isinstance(container, dict):
        keys = _fixed(outside, tuple(container), source, f"{source.label} has the same keys")
        values = source._replace(code=f"{source.code}.values()")
        store = OrderedDict.__setitem__ if isinstance(container, OrderedDict) else dict.__setitem__
        for key, item in zip(keys, _items(outside, tuple(container.values()), values, keys, floats, argument)):
            store(stand_in, key, item)
    elif isinstance(container, (set, frozenset)):
        _fixed(outside, tuple(container), source, f"{source.label} holds the same items")
    elif kind is list and len(container) > _MANY and outside.may_pack and _are_inputs(outside, container, floats):
        stand_in[:] = [rows := outside.lists.of_floats(outside.inputs.floats(tuple(container), source))]
        outside.adopted[id(container)].packed = rows, rows.length, rows.tables[0].value
    elif not isinstance(container, tuple):
        for position, item in enumerate(_items(outside, tuple(container), source, None, floats, argument)):
            stand_in[position] = item
    if getattr(container, "__dict__", None) is container:
        stand_in.__dict__ = stand_in
    elif hasattr(container, "__dict__"):
        vars(stand_in).update(outside.adopt(vars(container), source.attribute("__dict__"), floats, argument))
    if not isinstance(container, (tuple, frozenset)):
        outside.adopted[id(container)].contents = contents(stand_in)
        outside.on_mutable(stand_in)
    return stand_in


def _are_inputs(outside: Outside, items: Iterable[object], floats: Floats) -> bool:
    return floats <= outside.floats and set(map(type, items)) == {float}


def _fixed(
    outside: Outside, items: tuple[object, ...], source: Source, text: str, on_floats: bool = False
) -> tuple[object, ...]:
    """Guard by one call that `source` yields these very items."""
    checks = outside.checks
    if all(type(x) is str for x in items):
        checks.miss_if(f"tuple({source.code}) != {checks.constant(items)}", text)
        return items
    checks.miss_if(f"not {checks.constant(holds)}({source.code}, {checks.constant(items)})", text, on_floats)
    pending = [] if _NUMBERS.issuperset(map(type, items)) else list(items)
    while pending:
        if isinstance(part := pending.pop(), (tuple, frozenset)):
            pending += part
        elif not kinds.is_value(part):
            outside.register(part, f"an item of {source.label}")
    return items


def _items(
    outside: Outside,
    items: tuple[Any, ...],
    source: Source,
    keys: Sequence[object] | None,
    floats: Floats,
    argument: bool,
) -> Sequence[object]:
    """The stand-ins for the items of a sequence, or for the values of a dict that has `keys`."""
    labels = (item_label(source, key) for key in keys or range(len(items)))
    if len(items) > _FEW:
        lifts, types = floats <= outside.floats, set(map(type, items))
        if lifts and types == {float}:
            return outside.inputs.each_of(outside.inputs.floats(items, source))
        is_fixed = types <= _NUMBERS or all(kinds.is_value(x) or kinds.is_code(x) for x in items)
        if is_fixed and len(items) <= _RECORD:
            sources = [Source("", item_label(source, key), source.changes) for key in keys or range(len(items))]
            is_fixed = not sum(map(outside.varies, items, sources))  # Each has to be noted.
        if is_fixed and not (lifts and has_numbers(items)):
            on_floats = floats is Floats.ALL and has_numbers(items)
            return _fixed(outside, items, source, f"{source.label} holds the same items", on_floats)
    names = outside.checks.unpack(source.code, len(items))
    return [
        outside.adopt(item, Source(name, label, source.changes), floats, argument)
        for name, label, item in zip(names, labels, items)
    ]
