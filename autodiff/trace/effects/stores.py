"""The lines that make a trace's assignments to outer places and containers, entry by entry.

state["step"] += 1; history.append(loss)    end each call with    v4['step'] = r0; v6.extend((r1,))
"""

from __future__ import annotations

from collections import OrderedDict, deque
from collections.abc import Iterator
from types import FunctionType

from autodiff.capture.observer import DELETED
from autodiff.capture.reach import Reach
from autodiff.trace import lists
from autodiff.trace.effects.conflicts import changed_objects, changed_within
from autodiff.trace.effects.results import Results
from autodiff.trace.guards import containers, kinds
from autodiff.trace.guards.checks import Declined
from autodiff.trace.guards.growing import GROWING, Growing
from autodiff.trace.guards.hints import Retrace
from autodiff.trace.guards.outside import Adopted, Outside, is_changed


def require_settled(outside: Outside) -> None:
    """Trace again if the function changes what was guarded by value or length, since no later call would match."""
    hints, places, news = outside.hints, outside.places, False
    changes = [(places.labels[key], places.read[key]) for key in places.changed() if key in places.read]
    for known in filter(is_changed, outside.known()):
        before, now = _items(known), _items(known, now=True)
        is_packed = lists.is_packed(known.stand_in) or known.packed
        is_growing = _may_have_grown(known) or getattr(known.original, "maxlen", None) == len(now)
        if is_growing and type(known.original) in GROWING and id(known.original) not in hints.growing:
            hints.growing[id(known.original)] = news = True
        elif not is_packed and not isinstance(known.original, set):
            altered = [key for key, x in before.items() if not kinds.same(x, now.get(key, x))]
            changes += [(containers.item_label(known.source, key), before[key]) for key in altered]
    for label, old in changes:
        if type(old) is float or type(old) is int and abs(old) < kinds.LARGEST_INT:
            news |= hints.note_varying(label)
    if news:
        raise Retrace


def _may_have_grown(known: Adopted) -> bool:
    length = lists.length(known.stand_in)
    return type(length) is not int or length > len(known.original)


def _items(known: Adopted, now: bool = False) -> dict[object, object]:
    items = containers.contents(known.stand_in) if now else known.contents or ()
    if isinstance(known.original, dict):
        return dict(zip(items[: len(items) // 2], items[len(items) // 2 :]))
    return dict(enumerate(items))


def store_lines(outside: Outside, results: Results) -> list[str]:
    changed = changed_objects(outside)
    for found in outside.inputs if outside.reached else ():
        if found.current() is not found.initial and (label := outside.label_of_memory(found.original)):
            raise Declined(f"writes to {found.source.label}, which code that cannot be followed may read as {label}")
    # Such code ran before the assignment was made, or read it by another way than the overlay.
    stale = next((label for x, label in changed.items() if x in outside.reached or x in outside.opened), None)
    if changed and outside.reached and not stale:
        stale = changed_within(Reach([x for x, _ in outside.reached.values() if type(x) is FunctionType]), outside)
    if stale:
        raise Declined(f"changes {stale}, which code that cannot be followed may read", passing=True)
    lines = [
        found.statement(None if found.place.value is DELETED else results.code(found.place.value))
        for found in outside.places.changed().values()
    ]
    for known in outside.known():
        if id(known.original) in changed and known.is_copy:
            lines += _container_lines(known, results, outside)
    return lines


def _container_lines(known: Adopted, results: Results, outside: Outside) -> Iterator[str]:
    target, original = known.source.code, known.original
    # A subclass's own methods have been followed already, and must not run again.
    kind = next(kind for kind in (OrderedDict, dict, list, deque, set) if isinstance(original, kind))
    base = outside.checks.constant(kind)
    extend = f"{base}.{'extend' if kind in (list, deque) else 'update'}"
    if type(known.stand_in) is Growing:
        yield f"{extend}({target}, {results.code(known.stand_in.added)})"
        return
    if lists.is_packed(known.stand_in) or known.packed:
        yield f"{target}[:] = {results.code(list(known.stand_in))}"
        return
    before, now = _items(known), _items(known, now=True)
    if kind is set:
        old, new = set(before.values()), set(now.values())
        yield f"{base}.difference_update({target}, {results.code(list(old - new))})"
        yield f"{extend}({target}, {results.code(list(new - old))})"
        return
    kept = [key for key in before if key in now]
    if kept != list(now)[: len(kept)]:  # The keys of a dict are in another order.
        yield f"{base}.clear({target})"
        before = {}
    for key in reversed([key for key in before if key not in now]):
        yield f"{base}.__delitem__({target}, {results.code(key)})"
    for key, item in now.items():
        if key not in before and kind in (list, deque):
            yield f"{base}.append({target}, {results.code(item)})"
        elif key not in before or not kinds.same(item, before[key]):
            yield f"{base}.__setitem__({target}, {results.code(key)}, {results.code(item)})"
