"""Finds the loops in a function's bytecode, and the places where control comes to their heads or leaves them."""

from types import CodeType
from typing import Any, NamedTuple

from bytecode import Instr, Label

from autodiff.capture.observer import Loop


class Mark(NamedTuple):
    inside: tuple[Loop, ...]  # The loops around this place, outermost first.
    at_head: bool  # Of the last of them.


def find_marks(code: CodeType, items: list[Any]) -> dict[int, Mark]:
    """The marks, by the index of the instruction that each goes before."""
    labels = {item: index for index, item in enumerate(items) if isinstance(item, Label)}
    jumps = {
        index: labels[item.arg]
        for index, item in enumerate(items)
        if isinstance(item, Instr) and isinstance(item.arg, Label)
    }
    # An exception handler is laid out last and jumps back too, but no ordinary path leads to it.
    ends = {head: end for end, head in jumps.items() if head < end and _reaches(items, jumps, head, end)}
    spans = {}
    for head, end in sorted(ends.items()):
        first = items[_next_instruction(items, head)]
        spans[Loop(code, first.lineno, first.name == "FOR_ITER")] = range(head, end + 1)

    exits = set()
    for span in spans.values():
        exits |= {jumps[index] for index in span if index in jumps and jumps[index] not in span}
        exits |= {index for index in span if getattr(items[index], "name", "") in ("RETURN_VALUE", "RETURN_CONST")}
        if not items[span[-1]].is_final():
            exits.add(span.stop)

    marks = {}
    for index in [*exits, *ends]:
        place = _next_instruction(items, index)
        if items[place].name == "END_FOR":
            # An exhausted FOR_ITER skips a fixed number of instructions, so nothing may come between them.
            place += 1 + (getattr(items[place + 1], "name", "") in ("POP_TOP", "POP_ITER"))
            if not isinstance(items[place], Instr):
                marks[place] = Mark(tuple(loop for loop, span in spans.items() if index in span), False)
                continue
        returns = items[place].name in ("RETURN_VALUE", "RETURN_CONST")
        inside = () if returns else tuple(loop for loop, span in spans.items() if index in span)
        marks[place] = Mark(inside, index in ends)
    return marks


def _next_instruction(items: list[Any], index: int) -> int:
    while not isinstance(items[index], Instr):
        index += 1
    return index


def _reaches(items: list[Any], jumps: dict[int, int], start: int, goal: int) -> bool:
    seen, waiting = set(), [start]
    while waiting:
        index = waiting.pop()
        if index not in seen and start <= index <= goal:
            seen.add(index)
            if index in jumps:
                waiting.append(jumps[index])
            if not (isinstance(items[index], Instr) and items[index].is_final()):
                waiting.append(index + 1)
    return goal in seen
