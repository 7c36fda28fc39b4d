"""The control flow of a function's bytecode: its loops, where its branches meet again, and its live variables.

Places are indices into the list of instructions. Only those that control reaches without an exception count.
"""

from __future__ import annotations

import inspect
from dataclasses import dataclass
from types import CodeType

from bytecode import Instr, Label, TryBegin, TryEnd

from autodiff.capture import dialect
from gradients.lazy import cached_property

Item = Instr | Label | TryBegin | TryEnd
_RETURNS = ("RETURN_VALUE", "RETURN_CONST")


@dataclass(frozen=True, eq=False)
class Loop:
    """One `for`, `while` or comprehension clause. Its `body` has the places from which control can come back."""

    head: int
    body: frozenset[int]
    is_for: bool


class Flow:
    def __init__(self, code: CodeType, items: list[Item]) -> None:
        self.items = items
        self._labels = {item: index for index, item in enumerate(items) if isinstance(item, Label)}
        self.start = self.instruction_at(0)
        self.successors: dict[int, list[int]] = {}
        self.predecessors: dict[int, list[int]] = {self.start: []}
        # Before 3.13 a generator starts with a value on its stack that no instruction has put there.
        self.depths = {self.start: int(bool(code.co_flags & inspect.CO_GENERATOR) and dialect.VERSION < (3, 13))}
        pending = [self.start]
        while pending:
            index = pending.pop()
            edges = self._edges(index)
            self.successors[index] = [target for target, _ in edges]
            for target, jumps in edges:
                self.predecessors.setdefault(target, []).append(index)
                if target not in self.depths:
                    self.depths[target] = self.depths[index] + self.instruction(index).stack_effect(jumps)
                    pending.append(target)
        self.loops = self._find_loops()
        self._post_dominators: dict[Loop | None, dict[int, int]] = {}

    def instruction(self, index: int) -> Instr:
        item = self.items[index]
        assert isinstance(item, Instr)
        return item

    def instruction_at(self, index: int) -> int:
        """The first instruction from `index` on."""
        while not isinstance(self.items[index], Instr):
            index += 1
        return index

    def _edges(self, index: int) -> list[tuple[int, bool]]:
        """Where control goes next, and whether by a jump. Falling through comes first."""
        item = self.instruction(index)
        edges = [] if item.is_final() else [(self.instruction_at(index + 1), False)]
        if isinstance(item.arg, Label) and item.has_jump():
            edges.append((self.instruction_at(self._labels[item.arg]), True))
        return edges

    def _find_loops(self) -> dict[int, Loop]:
        ends: dict[int, list[int]] = {}
        for index, targets in self.successors.items():
            for head in targets:
                if head <= index and self.instruction(head).name != "SEND":  # That is `yield from`.
                    ends.setdefault(head, []).append(index)
        loops = {}
        for head, tails in ends.items():
            body = _closure(tails, self.predecessors, head) & _closure([head], self.successors, head, leaves=True)
            if head in body:
                loops[head] = Loop(head, frozenset(body), self.instruction(head).name == "FOR_ITER")
        return loops

    @cached_property
    def doomed(self) -> set[int]:
        """The places from which control runs into a `raise` whatever happens."""
        ends = [at for at in self.successors if self.instruction(at).name in _RETURNS or at in self.loops]
        return set(self.successors) - _closure(ends, self.predecessors, -1)

    def meeting(self, places: list[int], loop: Loop | None) -> int | None:
        """The first place that all paths from `places` go through, within one pass of `loop` if that is given."""
        if loop not in self._post_dominators:
            self._post_dominators[loop] = self._find_post_dominators(loop)
        masks, common = self._post_dominators[loop], -1
        for place in places:
            common &= 0 if loop and place == loop.head else masks.get(place, 0)
        return next((place for place, mask in masks.items() if mask == common), None)

    def _find_post_dominators(self, loop: Loop | None) -> dict[int, int]:
        """For each place, a mask of those that lie on every path from it. Paths that raise do not count."""
        places = sorted((loop.body if loop else self.successors.keys()) - self.doomed, reverse=True)
        masks = dict.fromkeys(places, -1)
        is_settled = False
        while not is_settled:
            is_settled = True
            for place in places:
                following = [x for x in self.successors[place] if x not in self.doomed]
                mask = -1 if following else 0
                for x in following:
                    mask &= 0 if loop and x == loop.head else masks.get(x, 0)
                mask |= 1 << place
                if mask != masks[place]:
                    masks[place], is_settled = mask, False
        return {place: mask for place, mask in masks.items() if mask > 0}

    @cached_property
    def live(self) -> dict[int, frozenset[str]]:
        """For each place, the variables that may be read before they are assigned again, by a handler too."""
        steps, handler = [], None
        for index, item in enumerate(self.items):
            if isinstance(item, TryBegin | TryEnd):
                handler = item.target if isinstance(item, TryBegin) else None
            elif isinstance(item, Instr):
                caught = self.instruction_at(self._labels[handler]) if isinstance(handler, Label) else -1
                steps.append((index, [x for x, _ in self._edges(index)], caught, dialect.accesses(item)[::-1]))
        nothing = frozenset[str]()
        live = dict.fromkeys([-1, *(step[0] for step in steps)], nothing)
        is_settled = False
        while not is_settled:
            is_settled = True
            for index, following, caught, accesses in reversed(steps):
                names = live[following[0]] if len(following) == 1 else nothing.union(*[live[x] for x in following])
                for name, is_read in accesses:
                    names = names | {name} if is_read else names - {name}
                names = names | live[caught] if caught >= 0 else names
                if names != live[index]:
                    live[index], is_settled = names, False
        return live


def _closure(starts: list[int], edges: dict[int, list[int]], head: int, leaves: bool = False) -> set[int]:
    """What `edges` lead to from `starts`, at or after `head`. The way goes on from `head` only if it `leaves`."""
    found, pending = set(starts), list(starts)
    while pending:
        place = pending.pop()
        for other in edges[place] if leaves or place != head else ():
            if other not in found and other >= head:
                found.add(other)
                pending.append(other)
    return found
