"""The effects of one trace that have an order: steps before the plan, events within it, and calls after it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import numpy as np

from autodiff.capture import once
from autodiff.capture.handles import TRACED, survey
from autodiff.capture.reach import Reach
from autodiff.trace.effects.conflicts import generators_within, may_draw_from, used_within
from autodiff.trace.effects.log import ArgumentChanged, Log, bits_of
from autodiff.trace.effects.repeated import Arguments, Chain, Rows, trial_draw
from autodiff.trace.effects.results import Snapshot
from autodiff.trace.guards import kinds
from autodiff.trace.guards.checks import Declined, Source
from autodiff.trace.guards.hints import Retrace
from autodiff.trace.guards.outside import Outside
from autodiff.trace.tracing import Tracing
from gradients import Op
from gradients.errors import line_of, user_site

_DRAWS = "draws random numbers"
_FEW_PASSES = 100  # A shorter loop is unrolled, so that draws from a fixed seed stay constants.
_MOST_STEPS = 2000  # Each is a line of Python, and its result an input of the plan.
_MOST_STAGED = 8  # Steps that need a plan of their own, which computes again what it shares with the others.


@dataclass(eq=False)
class Step:
    """An effect before the plan: the `arguments` are built, and then `statement` runs.

    It comes after so many `lines` of the guards, and can use so many `inputs`.
    """

    arguments: Snapshot
    statement: str
    lines: int
    inputs: int
    is_final: bool = False  # It cannot be taken back, so it waits for every guard that can be tested by then.
    clock: str | None = None  # If it only reads a clock: the variable that takes the time.


@dataclass(eq=False)
class Postponed:
    """An effect after the plan. If a final step follows, it is made as `logged` before that."""

    description: str
    arguments: Snapshot
    statement: str
    logged: str


class Journal:
    """It has to be told its `tracing`, and the `log` of the call, before the function runs."""

    tracing: Tracing

    def __init__(self, outside: Outside) -> None:
        self.outside = outside
        self.log = Log()
        self.steps: list[Step] = []
        self.postponed: list[Postponed] = []
        self.locks: list[object] = []
        self.described: list[tuple[str, Any]] = []  # What each effect does, and where.
        self._reaches: list[tuple[str, Reach]] = []  # Of the unseen calls that have been put off.
        self._callbacks: set[str] = set()
        self._drawn: set[object] = set()
        self._drawn_by_callbacks: set[object] = set()
        self._rows = Rows(outside)
        self._chain: Chain | None = None
        self._opening = Snapshot(outside)

    def mark(self) -> int:
        """A point to `rewind` to, if code that runs on trial is given up. Its events go with its graph."""
        return len(self._rows.pending)

    def rewind(self, mark: int) -> None:
        del self._rows.pending[mark:]

    def held(self) -> list[Any]:
        return [self._chain.latest.value.value] if self._chain else []

    def is_traced(self, thing: object) -> bool:
        """Whether only a call of the plan can tell what `thing` holds."""
        return bool(survey((thing,)) & TRACED) or self.outside.texts.occur_in(thing)

    def require_outer(self, thing: object, verb: str) -> Source:
        if (known := self.outside.adopted.get(id(thing))) is None:
            raise Declined(f"{verb} a {type(thing).__name__} of its own")
        return known.source

    def postpone(
        self,
        description: str,
        function: object,
        args: tuple[object, ...],
        kwargs: dict[str, object],
        reaches: object = None,
        through: object = None,
    ) -> None:
        """Note a call whose result is not used. It may read or change what it `reaches`, and is made `through` that."""
        arguments, constant = Arguments(self.outside), self.outside.checks.constant
        parts = arguments.code(function), arguments.code(args), arguments.code(kwargs)
        callee = parts[0] if through is None else f"{constant(through)}, {parts[0]}"
        call = f"{constant(partial)}({callee}, *{parts[1]}, **{parts[2]})"
        is_event = bool(self.tracing.regions or self._chain)
        if arguments.outputs or is_event:
            once.before_effect(description)
        self.described.append((description, user_site()))
        self._reaches += [] if reaches is None else [(description, Reach(reaches))]
        if is_event:
            self._events(description).add(arguments, call)
        else:
            logged = "log.call({}, {}, {}, {})".format(*parts, constant(through))
            self.postponed.append(Postponed(description, arguments, f"{call}()", logged))

    def step(self, description: str, function: Any, args: tuple[object, ...], kwargs: dict[str, Any]) -> Any:
        """Make a call that changes nothing, but need not give the same again."""
        self.outside.on_effect(description)
        arguments = Snapshot(self.outside)
        return self._result(self._add(description, arguments, arguments.call(function, args, kwargs)), function)

    def read_clock(self, function: object, args: tuple[object, ...]) -> object:
        if self.tracing.regions:
            once.before_effect("reads a clock")
            arguments = Arguments(self.outside)
            return self._events("reads a clock").add(arguments, arguments.call(function, args, {}), sample=0.0)
        result = self.step("reads a clock", function, args, {})
        self.steps[-1].clock = f"s{len(self.steps) - 1}"
        return result

    def draw(self, generator: object, function: object, args: tuple[object, ...], kwargs: dict[str, object]) -> Any:
        """Make a call that changes nothing but the state of `generator`."""
        once.before_effect(_DRAWS)
        if any(may_draw_from(reach, generator) for _, reach in self._reaches):
            self._keep_calls_in_place(f"{_DRAWS} after other code that may do so")
        arguments, regions, hints = Arguments(self.outside), self.tracing.regions, self.outside.hints
        call = arguments.call(function, args, kwargs)
        self._drawn.add(bits_of(generator))
        follows_events = self._chain is not None and bits_of(generator) in self._chain.generators
        if not regions and not follows_events:
            arguments.lines.append(f"log.save({arguments.code(generator)})")
            return self._result(self._add(_DRAWS, arguments, call), function)
        if not hints.repeats_effects or (sample := trial_draw(arguments, call, generator)) is None:
            self._unroll(_DRAWS)
        self.described.append((_DRAWS, user_site()))
        if hints.draws_rows and not follows_events and not arguments.outputs and all(x.passes for x in regions):
            return self._rows.add(regions, Snapshot(self.outside), (generator, function, args, kwargs), sample)
        if self._rows.draws_from(generator):
            hints.draws_rows = False
            raise Retrace
        return self._events(_DRAWS).add(arguments, call, generator, sample)

    def note_callback(self, op: Op) -> None:
        """The trace is about to call the user's code in `op`, as the plan will. Its draws may be taken back too."""
        self.outside.calls_back = True
        if op.name not in self._callbacks:  # Each call of a rule makes an op of its own.
            self._callbacks.add(op.name)
            for generator in generators_within(Reach(op)):
                self.log.save(generator)
                self._append(Snapshot(self.outside), f"log.save({self.outside.checks.constant(generator)})")
                self._drawn_by_callbacks.add(bits_of(generator))

    def close_rows(self) -> None:
        """The outermost loop has been traced, so the order of all the draws in it is known."""
        if not self._rows.is_exact():
            self.outside.hints.draws_rows = False
            raise Retrace
        if self._rows.pending:
            self._append(*self._rows.close(self.log))

    def note_own_generator(self, thing: object) -> None:
        """A loop that uses `thing`, which the function has made, is about to be unrolled for that."""
        hints, passes = (
            self.outside.hints,
            [x.passes or _FEW_PASSES for x in self.tracing.regions if x.counter is not None],
        )
        is_numpys = isinstance(thing, np.random.Generator | np.random.RandomState)
        if is_numpys and math.prod(passes) >= _FEW_PASSES and not hints.shares_generators:
            hints.shares_generators = True
            raise Retrace

    def _events(self, description: str) -> Chain:
        if not self.outside.hints.repeats_effects:
            self._unroll(description)
        if self._chain is None:
            self._append(self._opening, "link = events.start")
            self._chain = Chain(self.outside, self.log)
        return self._chain

    def _unroll(self, description: str) -> NoReturn:
        """Give up the loop or branch in progress, or else those with events that came before."""
        self.outside.on_effect(description)
        self.outside.hints.repeats_effects = False
        raise Retrace

    def call_unseen(
        self, reason: Declined, function: object, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> object:
        """Make a call that cannot be taken back, after the output so far. If that is unsafe, give up for `reason`."""
        self.outside.on_effect(reason.reason)
        once.before_effect(reason.reason)
        if self._chain is not None:  # Their output would have to come first.
            self._unroll(reason.reason)
        for reach in (Reach((function, args, kwargs)), *(reach for _, reach in self._reaches)):
            if label := used_within(reach, self.outside):
                raise Declined(f"{reason.reason}, and which may use {label}", passing=reason.passing)
        arguments = Snapshot(self.outside)
        call = "log.call({}, {}, {})".format(*map(arguments.code, (function, args, kwargs)))
        self.tracing.require_certain()
        self.outside.require_same_aliases()
        earlier, self.postponed, self._reaches = self.postponed, [], []
        for effect in earlier:
            self._add(effect.description, effect.arguments, effect.logged, is_final=True)
        return self._result(self._add(f"calls {kinds.name_of(function)}", arguments, call, is_final=True), function)

    def _add(self, description: str, arguments: Snapshot, call: str, is_final: bool = False) -> object:
        staged = sum(bool(step.arguments.outputs) for step in self.steps) + 1 if arguments.outputs else 0
        if len(self.steps) >= _MOST_STEPS or staged > _MOST_STAGED:
            raise Declined(f"{description} too often")
        for recorder in self.tracing.innermost.within() if is_final or arguments.outputs else ():
            recorder.trace.keep_unrolled()  # Or a test in an earlier pass would wait for the results of later steps.
        self.described.append((description, user_site()))
        self._append(arguments, f"s{len(self.steps)} = {call}", is_final)
        try:
            return arguments.evaluate(call, log=self.log)
        except ArgumentChanged:
            raise Declined(f"{description}, which writes to its argument") from None
        except Exception as error:
            # Were the function to catch it, the rest of the trace would hold only where the call fails.
            raise Declined(f"{description}, and gets {type(error).__name__}", passing=True) from error

    def _append(self, arguments: Snapshot, statement: str, is_final: bool = False) -> None:
        self.steps.append(
            Step(arguments, statement, len(self.outside.checks.lines), len(self.outside.inputs), is_final)
        )

    def _result(self, result: object, function: object) -> object:
        site = user_site()
        label = f"{kinds.name_of(function)}(...)" + (f" on line {line_of(site)}" if site else "")
        return self.outside.adopt(result, Source(f"s{len(self.steps) - 1}", label, changes=True))

    def finish(self) -> None:
        """Trace again if a call was put off that the rest of the function could have noticed."""
        for description, reach in self._reaches:
            if label := used_within(reach, self.outside):
                self._keep_calls_in_place(f"{description}, which may use {label}")
        if self._drawn & self._drawn_by_callbacks:
            raise Declined(f"{_DRAWS} from a generator that a custom rule may use too")
        if self._chain is not None:
            self._opening.lines += self._chain.opening()
            last = Snapshot(self.outside)
            last.lines.append(f"later = events.finish({last.code(self._chain.latest.value)})")
            self.postponed.append(Postponed("", last, "for call in later: call()", ""))

    def _keep_calls_in_place(self, reason: str) -> NoReturn:
        if not self.outside.hints.postpones_calls:
            raise Declined(reason)
        self.outside.hints.postpones_calls = False
        raise Retrace
