"""Finds the branches whose arms only compute: from a comparison to the place where all its paths meet again.

Under `jit` such a branch need not be a guard, since `merging` can run every arm. The same goes for a search, such as a
lookup in a table: a loop that only computes, and that data may end early.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Container
from dataclasses import dataclass
from types import CodeType
from typing import Any

from bytecode import Bytecode, Instr, Label, TryBegin

from autodiff.capture.origins import SEES_LOCALS
from autodiff.capture.steps import RETURNED, Step, steps_of

MOST_STEPS = 200

_RAISE = Step("raise")


@dataclass(frozen=True, eq=False)
class Fork:
    steps: dict[int, list[Step]]  # By the index of their instruction.
    start: int
    operands: int  # How much of the stack it takes.
    join: int
    results: int  # How much it leaves on the stack.
    stored: list[str]  # The variables that an arm assigns and that may be read later.
    cells: list[str]
    carried: dict[int, list[str]]  # For the head of each loop within it, the variables that go from pass to pass.


class _Function:
    def __init__(self, items: list[Any]) -> None:
        self.items = items
        self.labels = {item: index for index, item in enumerate(items) if isinstance(item, Label)}
        jumps = [(at, x.arg) for at, x in enumerate(items) if isinstance(x, Instr) and isinstance(x.arg, Label)]
        self.loop_ends = {self.labels[label]: at for at, label in jumps if self.labels[label] < at}

    def name_at(self, index: int) -> str | None:
        return getattr(self.items[index], "name", None) if index < len(self.items) else None

    def steps(self, index: int, heads: Container[int] = ()) -> list[Step] | None:
        """A jump back leaves the fork, unless it is to one of `heads`."""

        def place(label: Label) -> int:
            target = self.labels[label]
            return target if target > index or target in heads else RETURNED + target

        return steps_of(self.items[index], place)

    def only_raises(self, index: int) -> bool:
        """Whether the code from `index` runs straight into a `raise`."""
        ends = (x for x in self.items[index:] if isinstance(x, Instr) and (x.is_final() or x.has_jump()))
        return next(ends).name == "RAISE_VARARGS"

    def fork(self, start: int, operands: int, heads: Container[int] = (), whole: bool = False) -> Fork | None:
        """Advance the earliest path until only one is left, or for the `whole` function until all have returned."""
        depths, steps = {start: operands}, dict[int, list[Step]]()
        has_forked = False
        while len(depths) > 1 or depths and (RETURNED not in depths if whole else not has_forked):
            index = min(depths)
            if index >= RETURNED or len(steps) >= MOST_STEPS:
                return None
            found = [_RAISE] if (heads or whole) and self.only_raises(index) else self.steps(index, heads)
            if found is None:
                return None
            steps[index] = found
            following = _following(found, index, depths.pop(index))
            if following is None:
                return None
            has_forked |= len(following) > 1
            if any(at not in steps and depths.setdefault(at, depth) != depth for at, depth in following):
                return None
        if len(depths) != 1:
            return None
        [(join, results)] = depths.items()
        if join != RETURNED and (join <= max(steps) or not isinstance(self.items[join % RETURNED], Label)):
            return None
        if self.name_at(join + 1) == "END_FOR":  # The iterator is still on the stack, and ours is no real one.
            return None
        loops = {head: range(head, end) for head, end in self.loop_ends.items() if head in steps and head in heads}
        carried = {head: self.read_at(head, _arguments(steps, "store", loop)) for head, loop in loops.items()}
        stored = self.read_at(join, _arguments(steps, "store", steps))
        return Fork(steps, start, operands, join, results, stored, _arguments(steps, "cell", steps), carried)

    def branch(self, index: int) -> Fork | None:
        """The fork at the comparison `index`. If it holds loops, or is the test of a `while`, it is a search."""
        tests = (self.steps(at) for at in range(index + 1, len(self.items)))
        if [step.kind for step in next((found for found in tests if found != []), None) or ()] != ["branch"]:
            return None
        operands = 2 + ([self.name_at(index - 2), self.name_at(index - 1)] == ["SWAP", "COPY"])
        heads = {head for head in self.loop_ends if head > index}
        around = max((head for head, end in self.loop_ends.items() if head < index < end), default=None)
        if around is not None and self.name_at(around + 1) != "FOR_ITER":
            heads.add(around)
        return self.fork(index, operands) or _as_search(self.fork(index, operands, heads) if heads else None)

    def search(self, index: int) -> Fork | None:
        """The fork of the `for` statement whose GET_ITER is at `index`, if a test may end it early."""
        start, missing = index, 1
        while missing:
            start -= 1
            found = self.steps(start) if isinstance(self.items[start], Instr) else None
            if found is None or any(step.kind in ("branch", "jump") for step in found):
                return None
            missing -= sum(step.gives - step.takes for step in found)
        fork = _as_search(self.fork(start, 0, {head for head in self.loop_ends if head > start}))
        return fork if fork and {"compare", "pop"} <= _kinds(fork) else None

    def read_at(self, start: int, names: list[str]) -> list[str]:
        return [name for name in names if self._is_read(name, start)]

    def _is_read(self, name: str, start: int) -> bool:
        """Whether some path from `start`, or from an exception handler, may use the variable before it assigns it."""
        handlers: list[Any] = [x.target for x in self.items if isinstance(x, TryBegin)]
        pending, seen = [self.labels[label] for label in handlers], set()
        pending += [] if start == RETURNED else [start % RETURNED]
        while pending:
            index = pending.pop()
            if index in seen or index >= len(self.items):
                continue
            seen.add(index)
            item = self.items[index]
            if isinstance(item, Instr):
                names: Any = item.arg if isinstance(item.arg, tuple) else [item.arg]
                if "FAST" in item.name and name in names:
                    if item.name.startswith("STORE") and (name == names[0] or "LOAD" not in item.name):
                        continue
                    return True
                if isinstance(item.arg, Label):
                    pending.append(self.labels[item.arg])
                if item.is_final():
                    continue
            pending.append(index + 1)
        return False


def _following(steps: list[Step], index: int, depth: int) -> list[tuple[int, int]] | None:
    """Where control may go after an instruction, with the depth of the stack there. None if it reaches too deep."""
    for step in steps:
        if depth < step.takes:
            return None
        depth += step.gives - step.takes
        match step.kind:
            case "raise":
                return []
            case "jump":
                return [(step.argument, depth)]
            case "branch":
                return [(index + 1, depth), (step.argument[1], depth)]
            case "next":
                return [(index + 1, depth), (step.argument[1], depth - 1 - step.argument[0])]
    return [(index + 1, depth)]


def _arguments(steps: dict[int, list[Step]], kind: str, within: Container[int]) -> list[str]:
    return sorted({x.argument for index, found in steps.items() for x in found if x.kind == kind and index in within})


def _kinds(fork: Fork) -> set[str]:
    return {step.kind for found in fork.steps.values() for step in found}


def _as_search(fork: Fork | None) -> Fork | None:
    """A search writes nothing, so that trying one costs no more than its time."""
    return fork if fork and fork.carried and not _kinds(fork) & {"write", "assign"} else None


@functools.lru_cache(maxsize=256)
def whole_function(code: CodeType) -> Fork | None:
    """A function that an arm calls, if it only computes too."""
    if code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS) or code.co_kwonlyargcount:
        return None
    function = _Function(list(Bytecode.from_code(code)))
    return function.fork(0, 0, function.loop_ends, whole=True)


def find_forks(code: CodeType, items: list[Any]) -> dict[int, Fork]:
    """The forks, by the index of their first instruction."""
    if SEES_LOCALS.intersection(code.co_names):
        return {}
    function = _Function(items)
    finders = {"COMPARE_OP": function.branch, "GET_ITER": function.search}
    found = [finders[name](index) for index in range(len(items)) if (name := function.name_at(index)) in finders]
    return {fork.start: fork for fork in found if fork}
