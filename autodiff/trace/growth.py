"""Getting a list ready for a loop or a branch that changes its length, or the kind of its items.

Only a run of the code shows that it does. The list is then packed, with room enough, and the code runs again.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple, cast

from autodiff.trace import lists
from autodiff.trace.integers import bounds, form_of
from autodiff.trace.linear import Form
from autodiff.trace.lists import Layout, Rows
from autodiff.trace.merging import State
from autodiff.trace.region import Region
from autodiff.trace.signals import Unstructured
from autodiff.trace.state import Snapshot

# The room in a list whose loop has no known bound. A guard says when that is too little.
_GUESSED_BYTES, _FEWEST_GUESSED, _MOST_GUESSED = 1 << 20, 64, 1024
_SPARE_BYTES = 1 << 24  # Room up to this is given even if it may not be needed.


class _Seen(NamedTuple):
    """A list as a run has left it."""

    is_packed: bool
    layout: Layout | None
    growth: float  # The most by which it may be longer than before.
    is_empty: bool


def _length(items: list[object]) -> Form:
    is_packed = lists.is_packed(items)
    return form_of(cast(Rows, items[0]).length if is_packed else 0).plus(Form({}, len(items) - is_packed))


def _seen(state: State, items: list[object], before: Form) -> _Seen:
    with state.installed():
        growth = state.recorder.tracing.integers.bounds(_length(items).plus(before, -1))[1]
        needs_layout = lists.is_packed(items) or bool(growth)
        return _Seen(lists.is_packed(items), lists.layout_of(items) if needs_layout else None, growth, not items)


def _changed_lists(base: Snapshot, states: Sequence[State]) -> list[list[object]]:
    """The lists in `base` that a state has changed, or whose rows it has."""
    changed = {key for state in states for key in state.changes}
    found = [cast(list[object], x) for x in base.objects.values() if type(x) is list]
    return [x for x in found if id(x) in changed or lists.is_packed(x) and id(x[0]) in changed]


def _fit(region: Region, items: list[object], ends: Sequence[_Seen], growth: float, is_exact: bool = True) -> bool:
    """Pack `items` so that it can hold what `ends` do, and at most `growth` more. Returns whether it changed."""
    style = region.tracing.style
    before = cast(Rows, items[0]).layout if lists.is_packed(items) and len(items) == 1 else None
    layouts = [end.layout for end in ends if not end.is_empty and (end.layout or end.is_packed or end.growth)]
    layout = layouts[0] if layouts else None
    for other in layouts[1:]:
        layout = layout and other and layout.join(other)
    if layout is None or lists.PACKING in style.unstructured or (layout := lists.layout_of(items, layout)) is None:
        raise Unstructured("keeps items in a list that are not all alike")
    rows = lists.pack(items, layout)
    lists.rows_of(items)
    size = sum(math.prod(kind.shape) * kind.dtype.itemsize for kind in layout.kinds)
    least, most = bounds(rows.length)
    if math.isinf(growth) or not is_exact and growth * size > _SPARE_BYTES * style.room:
        guess = min(max(_GUESSED_BYTES // max(size, 1), _FEWEST_GUESSED), _MOST_GUESSED) * style.room
        growth, region.tracing.has_guessed_room = min(guess, growth), True
    most = max(least, 0) if most > rows.capacity else most  # Its room has been guessed before.
    return lists.reserve(rows, max(most + growth, 1), region) | (layout != before)


def align_arms(region: Region, base: Snapshot, sides: Sequence[State]) -> bool:
    """Pack the lists that the arms of a branch leave at different lengths. Returns whether they have to run again."""
    is_news = False
    # A look at an arm puts the whole heap back, so every look comes before the first list is packed.
    seen = [(items, [_seen(side, items, _length(items)) for side in sides]) for items in _changed_lists(base, sides)]
    for items, ends in seen:
        first, second = ends
        if lists.is_packed(items) or first.is_packed or second.is_packed or first.growth != second.growth:
            is_news |= _fit(region, items, ends, max(first.growth, second.growth, 0))
    return is_news


def align_loop(
    region: Region,
    passes: int | None,
    is_exact: bool,
    base: Snapshot,
    end: State,
    head: dict[str, object],
    entered: dict[int, object],
) -> bool:
    """Pack the lists that a pass lengthens, with room for up to `passes`. Returns whether the loop has to start again.

    Python is as at the `head` of the pass, and the loop began at `base`. `entered` has the originals of copied lists.
    """
    wanted = []
    for items in _changed_lists(end.base, [end]):
        seen = _seen(end, items, _length(items))
        if items in base and (lists.is_packed(items) or seen.is_packed or seen.growth):
            wanted.append(
                (items, seen, seen.growth * (math.inf if passes is None else passes) if seen.growth > 0 else 0)
            )
    for name, old in head.items():
        new = end.variables.get(name)
        if type(old) is type(new) is list and new is not old and not lists.is_packed(old):
            seen = _seen(end, cast(list[object], new), Form({}))
            wanted += [(cast(list[object], entered.get(id(old), old)), seen, 0)] * seen.is_packed
    if not wanted:
        return False
    changes = base.restore()
    is_news = any([_fit(region, items, [seen], growth, is_exact) for items, seen, growth in wanted])  # noqa: C419  (All of them.)
    if not is_news:
        base.install(changes)
    return is_news
