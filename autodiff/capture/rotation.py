"""Gives a `while` loop a second test at its end, as Python did before 3.14. A pass is then not one arm of a branch.

head: if not test: goto end                 if not test: goto end
      body; goto head         becomes       start: body; if not test: goto end; goto start
"""

from __future__ import annotations

from bytecode import Instr, Label

from autodiff.capture.flow import Item


def rotated(items: list[Item]) -> list[Item]:
    for head in [x for x in items if isinstance(x, Label)]:
        items = _rotate(items, head)
    return items


def _rotate(items: list[Item], head: Label) -> list[Item]:
    places = {x: at for at, x in enumerate(items) if isinstance(x, Label)}
    first = places[head] + 1
    tails = [at for at, x in enumerate(items) if isinstance(x, Instr) and x.name == "JUMP_BACKWARD" and x.arg is head]
    # An exception's handler would differ between the two tests.
    if not tails or not all(isinstance(x, Instr | Label) for x in items[first : tails[-1]]):
        return items
    end = _end_of_test(items, first, tails[-1], places)
    if end == first:
        return items
    again, start, last = Label(), Label(), items[tails[-1]]
    assert isinstance(last, Instr)
    copies = {x: Label() for x, at in places.items() if first <= at <= end}
    test: list[Item] = [copies[x] if isinstance(x, Label) else _copy(x, copies) for x in items[first:end]]
    test += [x for old, x in copies.items() if places[old] == end]
    body = [
        Instr("JUMP_FORWARD", again, location=last.location) if at in tails else items[at]
        for at in range(end, tails[-1])
    ]
    back = Instr("JUMP_BACKWARD", start, location=last.location)
    return [*items[:end], start, *body, again, *test, back, *items[tails[-1] + 1 :]]


def _end_of_test(items: list[Item], first: int, tail: int, places: dict[Label, int]) -> int:
    """The place after the last jump out of the loop that comes before any statement."""
    end, furthest = first, first
    for at, item in enumerate(items[first:tail], first):
        if not isinstance(item, Instr):
            continue
        if item.is_final() or item.name.startswith(("STORE", "POP_TOP", "FOR_ITER", "SEND")):
            break
        if isinstance(item.arg, Label):
            after = at + 1 + (getattr(items[at + 1], "name", None) == "NOT_TAKEN")
            if places[item.arg] < tail:
                furthest = max(furthest, places[item.arg])
            elif furthest <= after:
                end = after
    return end


def _copy(item: Item, labels: dict[Label, Label]) -> Instr:
    assert isinstance(item, Instr)
    copy = item.copy()
    if isinstance(item.arg, Label):
        copy.arg = labels.get(item.arg, item.arg)
    return copy
