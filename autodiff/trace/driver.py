"""Steering one frame of traced Python: which of its loops and branches become native, and where each of them ends.

A region is given up if its code needs a number that only a run will tell, or leaves states that cannot be merged.
Python then simply goes on from where it was: the loop makes a pass as usual, or the branch becomes a guard.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, cast

import numpy as np

from autodiff.capture.flow import Loop as SourceLoop
from autodiff.capture.observer import Driver, Position
from autodiff.capture.resumable import Point
from autodiff.tape.variable import open_tapes
from autodiff.tensor.tensor import Tensor
from autodiff.trace import lists
from autodiff.trace.branches import Branch, Variables, flag_of
from autodiff.trace.cursors import Cursor
from autodiff.trace.guards.checks import Declined
from autodiff.trace.guards.hints import Retrace
from autodiff.trace.integers import bounds, difference
from autodiff.trace.loops import EXIT, Constant, Loop
from autodiff.trace.recorder import Recorder
from autodiff.trace.region import Region
from autodiff.trace.signals import Abandon, DeadArm, Unstructured, must_surface, retrace_without
from autodiff.trace.tracer import Tracer

if TYPE_CHECKING:
    from autodiff.trace.tracing import Tracing

_RESULT = ".result"
_EXHAUSTED = iter(())
_SHORT, _SHORT_NEST = 8, 24  # Loops of so few passes, in nests of so few, run faster unrolled.
_SHORT_WHILE = 3
_PEELS = 2  # The passes that may be made as usual, before a loop's variables have the types that they keep.
_CONSTANT_PASSES = 2000
_MOST_FAILURES = 8
# An arm that the data do not take may never end, and arms within arms multiply.
_DEEPEST, _DEEPEST_OF_ONE, _MOST_ARMS, _MOST_PASSES = 48, 5, 4000, 20_000
_MOST_UNROLLED = 200_000
_MOST_NESTING = 1200  # Enough for one chain of `elif` as deep as may be.
_NESTING = "nesting"  # Stands in `Style.unstructured` if, outside native loops, no branch may hold another.


@dataclass
class _Arrival:
    """Where code has stopped: at one `point`, at the end of a pass (one of `exits`), or else at a `return`."""

    variables: Variables
    point: Point | None = None
    exits: frozenset[Point] = frozenset()


@dataclass
class FrameDriver(Driver):
    """A resumed frame runs to `stop`, or to the end of a pass of `loop`. A generator's items go to `sink`."""

    tracing: Tracing
    sink: Callable[[object], None] | None = None
    stop: Point | None = None
    loop: SourceLoop | None = None
    is_resumed: bool = False
    in_arm: bool = False
    passes: dict[Point, int] = field(default_factory=dict)  # Of each `while` loop, since it was entered.
    tries: dict[Point, int] = field(default_factory=dict)  # The pass from which to try it again.
    last: int = -1
    skips: bool = False
    error: BaseException | None = None

    def takes(self, item: object) -> bool:
        if self.sink is not None:
            self.sink(item)
        elif self.is_resumed:
            raise Unstructured("yields from a loop or a branch")
        return self.sink is not None

    def pauses(self, point: Point, operand: object) -> bool:
        if self.error is not None:
            error, self.error = self.error, None
            raise error
        last, self.last = self.last, point.index
        if self.skips:
            self.skips = False
            return False
        if point is self.stop or self._ends_pass(point):
            return True
        tracing = self.tracing
        if not point.is_test and not point.loop or type(tracing.innermost) is not Recorder:
            return False
        if point.is_test:
            return lists.is_packed(operand) or type(operand) is Tensor and flag_of(operand) is not None
        self._count_pass(point)
        if not self._may_structure(point):
            return False
        if cast(SourceLoop, point.loop).is_for:
            return isinstance(operand, Cursor) and self._is_long(operand, point)
        if last not in cast(SourceLoop, point.loop).body:
            self.passes[point], self.tries[point] = 0, 0
        passes = self.passes[point] = self.passes.get(point, 0) + 1
        return passes >= self.tries.get(point, 0) and (self.in_arm or passes > _SHORT_WHILE)

    def _ends_pass(self, point: Point) -> bool:
        return self.loop is not None and (point.index == self.loop.head or point.index not in self.loop.body)

    def _may_structure(self, point: Point) -> bool:
        tracing = self.tracing
        is_barred = point in tracing.style.unstructured or tracing.trials.failures[point] >= _MOST_FAILURES
        return tracing.style.generalises and not is_barred and not open_tapes.stack

    def _count_pass(self, point: Point) -> None:
        tracing = self.tracing
        tracing.trials.passes += 1
        if tracing.regions and tracing.trials.passes - tracing.trials.passes_outside > _MOST_PASSES:
            raise Abandon("has a long loop that cannot be traced once", tracing.regions[0])
        if not tracing.regions:
            tracing.trials.passes_outside, tracing.trials.arms = tracing.trials.passes, 0
        if tracing.trials.passes > _MOST_UNROLLED:
            why = tracing.trials.reasons.get(point)
            raise Declined(f"has a long loop that cannot be traced once{f', as it {why}' if why else ''}")

    def _is_long(self, cursor: Cursor, head: Point) -> bool:
        if cursor in self.tracing.trials.unrolled or type(cursor.position) is not int or cursor.position > _PEELS:
            return False
        count = cursor.remaining()
        unrolled = [x for recorder in self.tracing.innermost.within() for x in recorder.trace.open_loops()]
        sizes = [(x.position, x.remaining()) for x in unrolled if x is not cursor and x.spent_at is None]
        around = math.prod(done + left for done, left in sizes if type(done) is int and type(left) is int)
        most = 2 if head.may_break else min(_SHORT, _SHORT_NEST // max(around, 1))  # A break would nest the passes.
        is_short = type(count) is int and count <= max(most, 1)
        if count is None or is_short or not cursor.is_worth_rolling():
            self.tracing.trials.unrolled.add(cursor)
            return False
        return True

    def steer(self, position: Position) -> tuple[Position | None, object]:
        point = cast(Point, position.point)
        if point is self.stop or self._ends_pass(point):
            return None, self._arrival(position)
        if not self.tracing.regions:
            self.tracing.trials.passes_outside, self.tracing.trials.arms = self.tracing.trials.passes, 0
        try:
            arrival = self._test(position) if point.is_test else self._roll(position)
        except BaseException as error:  # It is raised again from the point itself, where the handlers can see it.
            self.error = error
            return position, None
        if arrival is None:
            self.skips = True
            return position, None
        if arrival.point is not None:
            return Position(arrival.point, arrival.variables, position.globals), None
        return None, arrival if arrival.exits else arrival.variables[_RESULT]

    def _arrival(self, position: Position) -> _Arrival:
        point, variables = cast(Point, position.point), _live(position)
        if not self._ends_pass(point):
            return _Arrival(variables, point)
        goes_on = point.index == cast(SourceLoop, self.loop).head
        return _Arrival(variables | {EXIT: 0 if goes_on else point.index}, exits=frozenset([point]))

    def _run(self, position: Position, driver: FrameDriver) -> _Arrival:
        result = cast(Point, position.point).machine.resume(driver, position)
        return result if type(result) is _Arrival else _Arrival({_RESULT: result})

    def _inner(self, **changes: object) -> FrameDriver:
        fresh = {"passes": dict(self.passes), "tries": dict(self.tries), "is_resumed": True, "skips": True}
        return replace(self, **fresh | changes)  # type: ignore[arg-type]

    def _attempt(self, region: Region, trace: Callable[[], _Arrival]) -> _Arrival | BaseException:
        """What `trace` gives, or why it has failed, if Python can go on from before it."""
        tracing = self.tracing
        try:
            with region.trial():
                arrival = trace()
            if not tracing.regions:
                tracing.journal.close_rows()
        except (Exception, Declined) as error:
            if type(error) is Retrace or type(error) is Abandon and error.region is not region:
                raise error.renewed() from None
            if must_surface(error):
                raise
            is_hopeless = type(error) is Abandon and type(region) is Branch
            tracing.trials.failures[region.point] += _MOST_FAILURES if is_hopeless else type(error) is not Constant
            tracing.trials.reasons[region.point] = getattr(error, "reason", f"raises {type(error).__name__}")
            return error
        if type(region) is Loop:
            tracing.trials.failures[region.point] = 0
        return arrival

    # Branches

    def _test(self, position: Position) -> _Arrival | None:
        point, variables = cast(Point, position.point), position.variables
        operand = variables[point.operand]
        if lists.is_packed(operand) and not point.keeps_operand:
            operand = variables[point.operand] = lists.length(cast(list[object], operand)) > 0
        if (flag := flag_of(operand)) is None:
            return None
        if point.keeps_operand and getattr(operand, "dtype", None) != np.dtype(bool) or getattr(operand, "shape", ()):
            return None
        truth = bool if getattr(getattr(operand, "value", None), "weak", True) else np.bool_

        def given(holds: object) -> Position:
            return Position(point, variables | {point.operand: truth(holds)}, position.globals)

        doomed = [side in point.machine.flow.doomed for side in point.sides]
        if any(doomed):
            answer = flag.assume(doomed[1])
        else:
            stop = self._meeting(point, point.sides)
            arms = [partial(self._arm, given(holds), stop) for holds in (True, False)]
            outcome = self._branch(point, flag, _live(position), arms)
            if type(outcome) is _Arrival:
                return outcome
            answer = bool(outcome)
        variables[point.operand] = truth(answer)
        return None

    def _arm(self, start: Position, stop: Point | None) -> _Arrival:
        return self._run(start, self._inner(stop=stop, in_arm=True))

    def _meeting(self, point: Point, places: list[int]) -> Point | None:
        return point.machine.point_at(point.machine.flow.meeting(places, self.loop))

    def _branch(
        self,
        point: Point,
        flag: Tracer,
        variables: Variables,
        arms: Sequence[Callable[[], _Arrival]],
        usual: bool | None = None,
    ) -> _Arrival | bool:
        """Where both arms lead; or else the truth of `flag`, which is then guarded."""
        tracing, arrivals = self.tracing, list[_Arrival]()
        if not self._may_structure(point):
            return self._guarded(flag, tracing.trials.usual.get(point))
        branches = [x for x in tracing.regions if type(x) is Branch]
        alike = [x for x in branches if x.point is point]
        tracing.trials.arms += 2
        if len(alike) >= _DEEPEST_OF_ONE or len(branches) >= _DEEPEST or branches and tracing.trials.arms > _MOST_ARMS:
            raise Abandon("has branches within branches without end", (alike or branches)[0])
        if branches and len(branches) == len(tracing.regions) and not tracing.innermost.batched:
            self._spend_on_nesting(branches)
        region = Branch(tracing, point, [*variables.values(), self.sink])

        def run(arm: Callable[[], _Arrival]) -> Variables:
            arrivals.append(arm())
            return arrivals[-1].variables

        def trace() -> _Arrival:
            merged = region.trace(flag, [partial(run, arm) for arm in arms])
            first, second = arrivals[-2:]
            if first.point is not second.point or bool(first.exits) != bool(second.exits):
                raise Unstructured("has a branch whose arms do not meet again")
            return _Arrival(merged, first.point, first.exits | second.exits)

        outcome = self._attempt(region, trace)
        if type(outcome) is _Arrival:
            return outcome
        lacking = getattr(outcome, "lacking", None)
        usual = usual if lacking is None else bool(lacking)
        if type(outcome) is DeadArm:  # To try again would double the work of every branch around it.
            tracing.trials.failures[point], tracing.trials.usual[point] = _MOST_FAILURES, bool(lacking)
        return self._guarded(flag, usual)

    def _spend_on_nesting(self, around: list[Branch]) -> None:
        """A branch is differentiated again with each one `around` it, so a trace can afford only so many.

        Past that, only the innermost stay branches. A loop or a batch is exempt: it has no one path to guard.
        """
        tracing = self.tracing
        if _NESTING in tracing.style.unstructured:
            raise Abandon("has too many branches within branches", around[0])
        tracing.trials.nesting += len(around)
        if tracing.trials.nesting > _MOST_NESTING:
            raise retrace_without(_NESTING)

    def _guarded(self, flag: Tracer, usual: bool | None) -> bool:
        return flag.assume(usual) if usual is not None and self.tracing.style.hopeful else bool(flag)

    # Loops

    def _roll(self, position: Position) -> _Arrival | None:
        point, entry = cast(Point, position.point), _live(position)
        source = cast(SourceLoop, point.loop)
        cursor = cast(Cursor, entry[point.operand]) if source.is_for else None
        count = cursor and cursor.remaining()
        region = Loop(self.tracing, point, [*entry.values(), self.sink])
        region.is_early = self.passes.get(point, 0) < _CONSTANT_PASSES
        exits: set[Point] = set()
        if cursor is not None:
            entry[point.operand] = _EXHAUSTED
            if bounds(count)[0] >= 1:  # What every pass assigns before it reads it need not go in.
                flow = point.machine.flow
                unread = flow.live[point.index] - flow.live[flow.successors[point.index][0]]
                entry = {name: x for name, x in entry.items() if name not in unread or name in point.machine.cells}

        def body(variables: Variables, counter: Tensor) -> Variables:
            if cursor is not None:
                variables = variables | {point.operand: iter([cursor.ahead(counter)])}
            driver = self._inner(stop=None, loop=source, in_arm=False)
            arrival = self._run(Position(point, variables, position.globals), driver)
            if not arrival.exits:
                raise Unstructured("returns from a handler within a loop")
            if cursor is not None and difference(cursor.remaining(), count) != 0:
                raise Unstructured("changes the length of what it loops over")
            exits.clear()
            exits.update(arrival.exits)
            return arrival.variables | ({point.operand: _EXHAUSTED} if cursor else {})

        def trace() -> _Arrival:
            if cursor is not None:
                region.snapshot()
                cursor.spend(point)
            return _Arrival(region.trace(entry, count, body))

        outcome = self._attempt(region, trace)
        if type(outcome) is _Arrival:
            ways = sorted(exits - {point}, key=lambda x: x.index) + [point] * source.is_for
            variables = outcome.variables
            return self._leave(point, variables.pop(EXIT), ways, Position(point, variables, position.globals))
        if cursor is not None and type(outcome) is Constant:
            self.tracing.trials.unrolled.add(cursor)
        elif cursor is None:
            is_over = type(outcome) is Constant or self.passes[point] > (0 if self.in_arm else _SHORT_WHILE) + _PEELS
            self.tries[point] = max(_CONSTANT_PASSES, 2 * self.passes[point]) if is_over else 0
        return None

    def _leave(self, head: Point, code: object, ways: list[Point], after: Position) -> _Arrival:
        """Go on from the one of `ways` by which the loop at `head` was left, as `code` says."""
        first, *others = ways
        number = 0 if first is head else first.index
        low, high = bounds(code)
        if not others or low == high == number:
            return _Arrival(after.variables, first)
        if not low <= number <= high:
            return self._leave(head, code, others, after)
        # An exhausted loop is left from its head.
        flow = head.machine.flow
        stop = self._meeting(head, [flow.successors[x.index][1] if x is head else x.index for x in ways])

        def go_on(some: list[Point]) -> _Arrival:
            driver = self._inner(stop=stop, in_arm=True, skips=False)
            arrival = driver._leave(head, code, some, after)
            if arrival.point is None:
                return arrival
            return self._run(Position(arrival.point, arrival.variables, after.globals), driver)

        flag = cast(Tracer, flag_of(cast(Tensor, code) == number))
        outcome = self._branch(first, flag, after.variables, [lambda: go_on([first]), lambda: go_on(others)], True)
        return outcome if type(outcome) is _Arrival else self._leave(head, code, [first] if outcome else others, after)


def _live(position: Position) -> Variables:
    live = cast(Point, position.point).live
    return {name: value for name, value in position.variables.items() if name in live}
