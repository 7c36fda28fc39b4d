"""What a function's bytecode says about a loop: which variables outlive a pass, and what is done with its counters.

Every answer errs on the safe side. An instruction that is not recognised makes a variable live or its use unknown.
"""

from __future__ import annotations

import dis
import inspect
from collections.abc import Iterator, Sequence
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple

from autodiff.capture.origins import SEES_LOCALS

_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_JUMPS = frozenset(dis.hasjrel + dis.hasjabs)
_ENDS = frozenset({"RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE"})
_GOTOS = frozenset({"JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"})
_COLLECTS = frozenset({"LIST_APPEND", "SET_ADD", "MAP_ADD"})
_SILENT = frozenset({"EXTENDED_ARG", "NOP", "NOT_TAKEN"})


class Instruction(NamedTuple):
    """One instruction in terms that Python versions share. Fused instructions are taken apart."""

    kind: str  # load, store, global, constant, item, operator, or else the name of the opcode
    value: Any
    raw: dis.Instruction


def is_resumable(code: CodeType) -> bool:
    return bool(code.co_flags & _RESUMABLE)


def _normalised(raw: dis.Instruction) -> Iterator[tuple[str, Any]]:
    name = raw.opname
    if "_FAST" in name or name in ("LOAD_DEREF", "STORE_DEREF"):
        verbs = [word for word in name.split("_") if word in ("LOAD", "STORE", "DELETE")]
        names = raw.argval if isinstance(raw.argval, tuple) else [raw.argval]
        yield from zip(["load" if verb == "LOAD" else "store" for verb in verbs], names)
    elif name in ("LOAD_CONST", "LOAD_SMALL_INT", "LOAD_COMMON_CONSTANT"):
        yield "constant", raw.argval
    elif name == "LOAD_GLOBAL":
        yield "global", raw.argval
    elif name in ("BINARY_SUBSCR", "STORE_SUBSCR") or (name == "BINARY_OP" and raw.argrepr == "[]"):
        yield "item", name
    elif name == "BINARY_OP":
        yield "operator", raw.argrepr.rstrip("=")
    else:
        yield name, raw.argval


class Code:
    def __init__(self, code: CodeType) -> None:
        self.code = code
        self.instructions: list[Instruction] = []
        self._numbers: dict[int, int] = {}
        for raw in dis.get_instructions(code):
            self._numbers[raw.offset] = len(self.instructions)
            if raw.opname not in _SILENT:
                self.instructions += [Instruction(kind, value, raw) for kind, value in _normalised(raw)]

    def _loads(self, name: str, within: range | None = None) -> list[int]:
        return [at for at in within or range(len(self.instructions)) if self.instructions[at][:2] == ("load", name)]

    def _run(self, at: int, count: int) -> list[Instruction]:
        """Up to `count` instructions from `at`, as far as nothing jumps in between them."""
        run = self.instructions[at : at + count]
        return run[: next((n for n in range(1, len(run)) if run[n].raw.is_jump_target), count)]

    def for_loop(self, line: int | None) -> range | None:
        """The instructions of the `for` statement on this line, if there is just one and it is no comprehension."""
        heads = [(at, x.raw.positions) for at, x in enumerate(self.instructions) if x.kind == "FOR_ITER"]
        found = [at for at, positions in heads if positions and positions.lineno == line]
        if len(found) != 1:
            return None
        loop = range(found[0], self._numbers[self.instructions[found[0]].value])
        return None if any(self.instructions[at].kind in _COLLECTS for at in loop) else loop

    def targets(self, loop: range) -> list[str] | None:
        """The variables that a `for` loop assigns, if it assigns nothing else and its body leaves them alone."""
        names, expected = [], 1
        for at in loop[1:]:
            kind, value, _ = self.instructions[at]
            if not expected:
                if kind == "store" and value in names:
                    return None
            elif kind == "store":
                names.append(value)
                expected -= 1
            elif kind == "UNPACK_SEQUENCE":
                expected += value - 1
            else:
                return None
        return names

    def unread_from(self, start: int) -> set[str]:
        """The variables whose value at this instruction nothing will read."""
        if self.code.co_exceptiontable:
            return set()
        plain = set(self.code.co_varnames) - set(self.code.co_cellvars)
        return {name for name in plain if not self._is_read(name, start)}

    def _is_read(self, name: str, start: int) -> bool:
        pending, seen = [start], set()
        while pending:
            at = pending.pop()
            if at in seen or at >= len(self.instructions):
                continue
            seen.add(at)
            kind, value, raw = self.instructions[at]
            if kind in ("load", "store") and value == name:
                if kind == "load":
                    return True
                continue
            if raw.opcode in _JUMPS:
                pending.append(self._numbers[value])
            if kind not in _ENDS and kind not in _GOTOS:
                pending.append(at + 1)
        return False

    def limits(self, counter: str, sign: int) -> list[Instruction] | None:
        """All that a counter is compared with; None if it is read for more than that, counting, and error messages."""
        if counter not in self.code.co_varnames or counter in self.code.co_cellvars:
            return None
        limits = []
        for at in self._loads(counter):
            match self._run(at, 4):
                case [_, ("constant", int(step), _), ("operator", "+" | "-" as symbol, _), ("store", name, _)] if (
                    name == counter and step * sign * (1 if symbol == "+" else -1) > 0
                ):
                    pass
                case [_, limit, ("COMPARE_OP", _, _), *_] if self._is_settled(limit):
                    limits.append(limit)
                case _:
                    if not self._only_raises(at):
                        return None
        return limits

    def _is_settled(self, x: Instruction) -> bool:
        """Whether the instruction gives one value throughout a call."""
        if x.kind != "load":
            return x.kind in ("constant", "global")
        stores = self._stores(x.value)
        is_single = len(stores) == 1 and x.value not in self._arguments()
        once = is_single and self.instructions[stores[0] - 1].kind == "constant"
        return not stores or (once and not self.instructions[stores[0]].raw.is_jump_target)

    def _only_raises(self, at: int) -> bool:
        stop = next(x for x in self.instructions[at:] if x.kind in _ENDS or x.raw.opcode in _JUMPS)
        return stop.kind == "RAISE_VARARGS" and not self.code.co_exceptiontable

    def _scope(self, loop: range) -> range:
        """The instructions that may run within the loop. Exception handlers can lie anywhere."""
        return range(len(self.instructions)) if self.code.co_exceptiontable else loop

    def subscripts(self, counter: str, loop: range) -> list[dis.Positions | None] | None:
        """Where the loop indexes by `counter` plus a constant; None if it does more with it than that and counting."""
        if counter not in self.code.co_varnames or counter in self.code.co_cellvars:
            return None
        places, counts = [], 0
        for at in self._loads(counter, self._scope(loop)):
            match self._run(at, 16):
                case [_, ("constant", int(), _), ("operator", "+" | "-", _), ("store", name, _), *_] if name == counter:
                    counts += at in loop
                case [_, *rest] if (item := _subscript(rest)) is not None:
                    places.append(item.raw.positions)
                case _:
                    return None
        return places if len(self._stores(counter, loop)) == counts + (counter in (self.targets(loop) or ())) else None

    def _reach(self, name: str, scope: range | None = None) -> int | None:
        """How far from its end a list is read, as in `name[-2]`. None if it is not just so read and appended to."""
        if name not in self.code.co_varnames or name in self.code.co_cellvars:
            return None
        reach = 0
        for at in self._loads(name, scope):
            match self._run(at, 3):
                case [_, ("LOAD_METHOD" | "LOAD_ATTR", "append", _), *_]:
                    pass
                case [_, ("constant", int(place), _), ("item", "BINARY_SUBSCR" | "BINARY_OP", _)] if place < 0:
                    reach = max(reach, -place)
                case _:
                    return None
        return reach

    def _stores(self, name: str, within: range | None = None) -> list[int]:
        return [at for at in within or range(len(self.instructions)) if self.instructions[at][:2] == ("store", name)]

    def only_appends(self, name: str, loop: range) -> bool:
        """Whether the loop does nothing with a list but append to it and read its last item."""
        is_used = bool(self._loads(name, loop)) and not self._stores(name, loop)
        return is_used and self._reach(name, self._scope(loop)) in (0, 1)

    def tail(self, name: str) -> int | None:
        """For a list that no other code can reach: how many of its last items are all that is ever read of it."""
        stores = self._stores(name)
        is_own = stores and name not in self._arguments() and all(map(self._stores_new_list, stores))
        return self._reach(name) if is_own and SEES_LOCALS.isdisjoint(self.code.co_names) else None

    def _stores_new_list(self, at: int) -> bool:
        """Follow the stored value back through the stack, as for `xs, ys = [x], [y]`."""
        depth = 1
        for x, following in zip(self.instructions[at - 1 :: -1], self.instructions[at::-1]):
            if following.raw.is_jump_target:
                break
            if x.kind == "SWAP":
                depth = {1: x.value, x.value: 1}.get(depth, depth)
            elif x.kind == "store":
                depth += 1
            elif depth == 1 or x.kind not in ("load", "constant", "BUILD_LIST"):
                return depth == 1 and x.kind == "BUILD_LIST"
            else:
                depth += x.value - 1 if x.kind == "BUILD_LIST" else -1
        return False

    def _arguments(self) -> tuple[str, ...]:
        starred = (self.code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)).bit_count()
        return self.code.co_varnames[: self.code.co_argcount + self.code.co_kwonlyargcount + starred]


def _subscript(following: Sequence[Instruction]) -> Instruction | None:
    """The subscript that takes the value just loaded, give or take a constant, as its index or as part of one."""
    above: list[Instruction | None] = []
    for x in following:
        if x.kind in ("load", "global", "constant"):
            above.append(x)
        elif x.kind == "operator" and len(above) >= 2:
            above[-2:] = [None]
        elif x.kind == "operator" and x.value in "+-" and above and above[0] and type(above.pop().value) is int:  # type: ignore[union-attr]
            continue
        elif x.kind == "BUILD_SLICE" and len(above) >= x.value:
            above[-x.value :] = [None]
        elif x.kind == "BUILD_TUPLE" and len(above) < x.value:
            above.clear()
        elif above or x.kind not in ("item", "COPY") or (x.kind == "COPY" and x.value != 2):
            return None
        elif x.kind == "item":
            return x
    return None


code_of = lru_cache(maxsize=256)(Code)
