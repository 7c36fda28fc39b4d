"""Makes an observed twin a machine that can be paused, and resumed anywhere with other values in its variables.

    if x > 0:        becomes     test = x > 0
        ...                      if driver.pauses(point, test): <all variables>, goto = driver.steer(<all variables>)
                                 if test: ...

The points are each test of truth, each loop's head and exits, and each place where paths meet. A tracer can thus run
one arm of a branch, or one pass of a loop, by the function's real bytecode, as often as it likes: see `resume`.
The value stack travels with the variables, under the names `.0s`, `.1s` and so on.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from types import CellType, CodeType, FrameType, FunctionType
from typing import Any, cast

from bytecode import UNSET, CellVar, Instr, Label

from autodiff.capture import dialect
from autodiff.capture.flow import Flow, Item, Loop
from autodiff.capture.observer import Driver, Position, current
from autodiff.capture.origins import SEES_LOCALS
from gradients.lazy import cached_property

UNBOUND: object = object()
"""In place of the value of a variable that has none."""
_FROM_THE_START = object()  # A constant of the twin, which is None in the copy that `resume` runs.
_DRIVER, _POINT = ".driver", ".point"
_COMPREHENSIONS = ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>")
_Orders = tuple[tuple[object, ...] | None, object]  # The variables to go on with, or else the value to return.
_first_orders: ContextVar[_Orders] = ContextVar("first_orders")
Lines = list[tuple[str, Any] | Label]


def slot(depth: int) -> str:
    return f".{depth}s"


@dataclass(frozen=True, eq=False)
class Point:
    """The place just before an instruction, where the stack holds `depth` values."""

    machine: Machine
    index: int
    depth: int
    loop: Loop | None  # The one whose head this is.
    is_test: bool

    @property
    def operand(self) -> str:
        """The name of the value that is tested here, or of a `for` loop's iterator."""
        return slot(self.depth - (1 if self.is_test else dialect.ITERATOR_SLOTS))

    @property
    def live(self) -> frozenset[str]:
        """The variables that the rest of the function may read."""
        machine = self.machine
        return machine.flow.live[self.index].union(machine.cells, map(slot, range(self.depth)), machine.owner)

    @property
    def sides(self) -> list[int]:
        """Where control goes if the test holds, and where if not."""
        flow, index, holds = self.machine.flow, self.index, True
        # From 3.13 on, what follows TO_BOOL takes a real bool for granted, so the sides must not meet before it.
        while dialect.VERSION >= (3, 13) and not flow.instruction(index).is_cond_jump():
            after = flow.instruction(flow.successors[index][0])
            if after.name != "UNARY_NOT" and after.name not in ("POP_JUMP_IF_TRUE", "POP_JUMP_IF_FALSE"):
                break
            index, holds = flow.successors[index][0], holds != (after.name == "UNARY_NOT")
        following = flow.successors[index]
        jumps = ("TRUE" in flow.instruction(index).name) == holds
        return following * 2 if len(following) == 1 else following[:: -1 if jumps else 1]

    @property
    def may_break(self) -> bool:
        """Whether the `for` loop that starts here can end before its items do, other than by raising."""
        flow, body = self.machine.flow, self.loop.body if self.loop else frozenset()
        ends = {x for at in body - {self.index} for x in flow.successors[at]}
        return not ends <= body | flow.doomed

    @property
    def keeps_operand(self) -> bool:
        return self.machine.flow.instruction(self.index).name.endswith("_OR_POP")


class Machine:
    """The points of one function, and the code that the rewriter adds for them."""

    def __init__(self, code: CodeType, items: list[Item]) -> None:
        self.flow = flow = Flow(code, items)
        self.code = code
        places = {at for at, before in flow.predecessors.items() if len(before) > 1} | set(flow.loops)
        tests = {at for at in flow.successors if flow.instruction(at).name in dialect.TESTS_TRUTH}
        for at in tests:
            true, false = Point(self, at, 0, None, True).sides
            places |= {at, true} if true == false else {at}  # As for `y = not x`.
        for loop in flow.loops.values():
            places |= {self._past_end(x) for at in loop.body for x in flow.successors[at] if x not in loop.body}
        self.points = {at: Point(self, at, flow.depths[at], flow.loops.get(at), at in tests) for at in sorted(places)}
        # A cell that only comprehensions share is as good as a plain variable. The others travel as cells.
        shared = [name for name in code.co_cellvars if _is_captured(name, code)]
        self.cells = [*shared, *code.co_freevars]
        self.owner = code.co_varnames[:1] if "__class__.free" in code.co_freevars else ()  # `super()` reads it.
        self._own_cells = set(code.co_cellvars) - set(shared)
        deepest = max((point.depth for point in self.points.values()), default=0)
        self._spills = [Label() for _ in range(deepest + 1)]
        self._entries = {at: Label() for at in self.points}
        self._resumed = Label()
        self.names = list(dict.fromkeys([*code.co_varnames, *code.co_cellvars, *map(slot, range(deepest))]))
        self._first = next(at for at, x in enumerate(items) if getattr(x, "name", None) == "RESUME")
        self._twin: CodeType | None = None

    @classmethod
    def of(cls, code: CodeType, items: list[Item]) -> Machine | None:
        """None for code that has no branches, or whose variables must be left alone."""
        names = [x.name for x in items if isinstance(x, Instr)]
        makes_cells_late = "MAKE_CELL" in names[names.index("RESUME") :]
        has_points = any(name in dialect.TESTS_TRUTH or "JUMP" in name or name == "FOR_ITER" for name in names)
        if not has_points or makes_cells_late or SEES_LOCALS.intersection(code.co_names):
            return None
        return cls(code, items) if code.co_flags & inspect.CO_OPTIMIZED else None

    def _past_end(self, index: int) -> int:
        """An exhausted FOR_ITER skips a fixed number of instructions, so nothing may come between them."""
        flow = self.flow
        if flow.instruction(index).name != "END_FOR":
            return index
        [index] = flow.successors[index]
        return flow.successors[index][0] if dialect.VERSION >= (3, 13) else index

    def point_at(self, index: int | None) -> Point | None:
        return None if index is None else self.points.get(index)

    # The added code

    def before(self, index: int) -> Lines:
        point, lines = self.points.get(index), Lines()
        if point is not None:
            depth = 1 if point.is_test else dialect.ITERATOR_SLOTS if point.loop and point.loop.is_for else 0
            operand = ("COPY", depth + 3) if depth else ("LOAD_CONST", None)
            lines += [self._entries[index], ("LOAD_CONST", _pauses), ("LOAD_FAST", _DRIVER), ("LOAD_CONST", point)]
            lines += [operand, *dialect.call_hook(3), (dialect.JUMP_IF_TRUE, self._spills[point.depth])]
        if self._is_plain_yield(index):
            real = Label()
            lines += [("LOAD_CONST", _takes), ("LOAD_FAST", _DRIVER), ("COPY", 3), *dialect.call_hook(2)]
            lines += [(dialect.JUMP_IF_FALSE, real), ("POP_TOP", UNSET), ("LOAD_CONST", None)]
            lines += [("JUMP_FORWARD", self._entries.setdefault(~index, Label())), real]
        return lines

    def after(self, index: int) -> Lines:
        if index == self._first:
            lines: Lines = [("LOAD_CONST", _FROM_THE_START), (dialect.JUMP_IF_NONE, self._resumed)]
            lines += [("LOAD_CONST", _new_driver), ("LOAD_CONST", None), *dialect.call_hook(1)]
            return [*lines, ("STORE_FAST", _DRIVER)]
        yields = [at for at in self.flow.predecessors.get(index, ()) if ~at in self._entries]
        return [self._entries[~at] for at in yields]

    def _is_plain_yield(self, index: int) -> bool:
        if index not in self.flow.successors or self.flow.instruction(index).name != "YIELD_VALUE":
            return False
        return all(self.flow.instruction(at).name != "SEND" for at in self.flow.predecessors[index])

    def tail(self) -> Lines:
        """Empty the stack into variables, ask the driver, set the variables, fill the stack and jump."""
        lines, restore, go_on = Lines(), Label(), Label()
        for depth in reversed(range(len(self._spills))):
            lines += [self._spills[depth], *[("STORE_FAST", slot(depth - 1))] * bool(depth)]
        cells = [load for name in self.cells for load in self._load_cell(name)]
        lines += [("LOAD_CONST", _steer), ("LOAD_FAST", _DRIVER), *cells, ("BUILD_TUPLE", len(self.cells))]
        lines += [*dialect.call_hook(2), ("JUMP_FORWARD", restore), self._resumed]
        lines += [("LOAD_CONST", _begin), ("LOAD_CONST", None), *dialect.call_hook(1), restore]
        lines += [("UNPACK_SEQUENCE", 2), ("COPY", 1), (dialect.JUMP_IF_NOT_NONE, go_on)]
        lines += [("POP_TOP", UNSET), ("RETURN_VALUE", UNSET), go_on, ("SWAP", 2), ("POP_TOP", UNSET)]
        lines += [("UNPACK_SEQUENCE", len(self.names) + 2), ("STORE_FAST", _DRIVER), ("STORE_FAST", _POINT)]
        for name in self.names:
            lines += self._store(name)
        for depth in range(len(self._spills)):
            if depth:
                lines += [("LOAD_FAST", slot(depth - 1)), ("LOAD_CONST", UNBOUND), ("STORE_FAST", slot(depth - 1))]
                lines += [("COPY", 1), *_if_is(UNBOUND, [("POP_TOP", UNSET), ("PUSH_NULL", UNSET)])]
            for point in (point for point in self.points.values() if point.depth == depth):
                jump = ("JUMP_BACKWARD_NO_INTERRUPT", self._entries[point.index])
                lines += [("LOAD_FAST", _POINT), *_if_is(point, [jump])]
        return [*lines, ("LOAD_CONST", None), ("RETURN_VALUE", UNSET)]

    def _load_cell(self, name: str) -> dialect.Spelled:
        return dialect.load_cell(name) if name in self.code.co_freevars else [("LOAD_FAST", name)]

    def _store(self, name: str) -> Lines:
        kind, argument = ("DEREF", CellVar(name)) if name in self._own_cells else ("FAST", name)
        lines: Lines = [(f"STORE_{kind}", argument)]
        if name in self._may_be_missed and name not in self.cells:
            lines += [(f"LOAD_{kind}", argument), *_if_is(UNBOUND, [(f"DELETE_{kind}", argument)])]
        return lines

    @cached_property
    def _may_be_missed(self) -> set[str]:
        """The variables that the code might read while they have no value."""
        instructions = [x for x in self.flow.items if isinstance(x, Instr)]
        dropped = {name for x in instructions if "DELETE" in x.name for name, _ in dialect.accesses(x)}
        return dropped | self.flow.live[self._first]

    # Running

    def read(self, frame: FrameType, point: Point, cells: tuple[CellType, ...]) -> Position:
        self._twin, found = self._twin or frame.f_code, frame.f_locals
        names = self.names[: len(self.names) - len(self._spills) + 1 + point.depth]
        variables = {name: found.get(name, UNBOUND) for name in names} | dict(zip(self.cells, cells))
        if type(found) is dict:  # A copy that the frame keeps, with a reference to every value.
            found.clear()
        return Position(point, variables, frame.f_globals)

    def orders(self, driver: Driver, position: Position) -> _Orders:
        return (driver, position.point, *[position.variables.get(name, UNBOUND) for name in self.names]), None

    @cached_property
    def _resumable(self) -> CodeType:
        twin = self._twin
        assert twin is not None
        return twin.replace(
            co_consts=tuple(None if x is _FROM_THE_START else x for x in twin.co_consts),
            co_argcount=len(self.owner),
            co_posonlyargcount=0,
            co_kwonlyargcount=0,
            co_flags=twin.co_flags & ~(inspect.CO_VARARGS | inspect.CO_VARKEYWORDS),
        )

    def resume(self, driver: Driver, position: Position) -> object:
        """Run a new frame from `position` until it returns, which it does at once when `driver` says so."""
        closure = tuple(cast(CellType, position.variables[name]) for name in self.code.co_freevars)
        function: Callable[..., Any] = FunctionType(self._resumable, position.globals, None, None, closure)
        _first_orders.set(self.orders(driver, position))
        result = function(*[None] * len(self.owner))
        if getattr(result, "gi_code", None) is not self._resumable:
            return result
        try:
            next(result)
        except StopIteration as end:
            return end.value
        raise RuntimeError("a resumed frame cannot yield")


def _is_captured(name: str, code: CodeType) -> bool:
    """Whether a function within `code`, other than a comprehension, has the variable in its closure."""
    inner = [x for x in code.co_consts if isinstance(x, CodeType) and name in x.co_freevars]
    return any(x.co_name not in _COMPREHENSIONS or _is_captured(name, x) for x in inner)


def driver_of(frame: FrameType) -> Driver | None:
    """From 3.15 on, a generator expression has one before it starts."""
    return frame.f_locals.get(_DRIVER)


def _if_is(constant: object, lines: Lines) -> Lines:
    skip = Label()
    return [("LOAD_CONST", constant), ("IS_OP", 0), (dialect.JUMP_IF_FALSE, skip), *lines, skip]


def _new_driver(_: None) -> Driver:
    observer = current.get()
    return Driver() if observer is None else observer.driver(sys._getframe(1))


def _begin(_: None) -> _Orders:
    orders = _first_orders.get()
    _first_orders.set((None, None))
    return orders


def _pauses(driver: Driver, point: Point, operand: object) -> bool:
    driver.point = point
    return driver.pauses(point, operand)


def _takes(driver: Driver, item: object) -> bool:
    return driver.takes(item)


def _steer(driver: Driver, cells: tuple[CellType, ...]) -> _Orders:
    machine = driver.point.machine
    onward, result = driver.steer(machine.read(sys._getframe(1), driver.point, cells))
    return (None, result) if onward is None else machine.orders(driver, onward)
