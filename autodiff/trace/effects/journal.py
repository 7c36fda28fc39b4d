"""The effects of one trace that have an order: steps before the plan, and calls after it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

from autodiff.capture import once
from autodiff.capture.handles import TRACED, survey
from autodiff.capture.reach import Reach
from autodiff.trace.effects.conflicts import may_draw_from, used_within
from autodiff.trace.effects.log import ArgumentChanged, Log
from autodiff.trace.effects.results import Snapshot
from autodiff.trace.guards import kinds
from autodiff.trace.guards.checks import Declined, Source
from autodiff.trace.guards.hints import Retrace
from autodiff.trace.guards.outside import Outside
from gradients.errors import line_of, user_site

_MOST_STEPS = 2000  # Each is a line of Python, and its result an input of the plan.
_MOST_STAGED = 8  # Steps that need a plan of their own, which computes again what it shares with the others.


@dataclass(eq=False)
class Effect:
    """A call: the `arguments` are built, and then `statement` runs."""

    description: str
    arguments: Snapshot
    statement: str
    site: Any


@dataclass(eq=False)
class Step(Effect):
    """An effect before the plan. It comes after so many `lines` of the guards, and can use so many `inputs`."""

    lines: int
    inputs: int
    is_final: bool = False  # It cannot be taken back, so it waits for every guard that can be tested by then.
    clock: str | None = None  # If it only reads a clock: the variable that takes the time.


@dataclass(eq=False)
class Postponed(Effect):
    """An effect after the plan. If a final step follows, it is made as `logged` before that."""

    logged: str
    reach: Reach | None


class Journal:
    def __init__(self, outside: Outside) -> None:
        self.outside = outside
        self.log = Log()
        self.steps: list[Step] = []
        self.postponed: list[Postponed] = []
        self.locks: list[Any] = []
        self.require_certain: Callable[[], None] = lambda: None  # Raises if the trace may be on a path by guesswork.

    def mark(self) -> int:
        """A point to `rewind` to. Steps are refused where that may happen, as the guards have taken their results."""
        return len(self.postponed)

    def rewind(self, mark: int) -> None:
        del self.postponed[mark:]

    def is_traced(self, thing: Any) -> bool:
        """Whether only a call of the plan can tell what `thing` holds."""
        return bool(survey((thing,)) & TRACED) or self.outside.texts.occur_in(thing)

    def require_outer(self, thing: Any, verb: str) -> Source:
        if (known := self.outside.adopted.get(id(thing))) is None:
            raise Declined(f"{verb} a {type(thing).__name__} of its own")
        return known.source

    def postpone(
        self,
        description: str,
        function: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        reaches: Any = None,
        through: Any = None,
    ) -> None:
        """Note a call whose result is not used. It may read or change what it `reaches`, and is made `through` that."""
        self.outside.on_effect(description)
        arguments, constant = Snapshot(self.outside), self.outside.checks.constant
        parts = arguments.code(function), arguments.code(args), arguments.code(kwargs)
        through = constant(through)
        call = "{}(*{}, **{})" if through == constant(None) else through + "({}, *{}, **{})"
        logged = "log.call({}, {}, {}, {})".format(*parts, through)
        reach = None if reaches is None else Reach(reaches)
        self.postponed.append(Postponed(description, arguments, call.format(*parts), user_site(), logged, reach))

    def step(
        self, description: str, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], generator: Any = None
    ) -> Any:
        """Make a call that can be taken back, as it changes nothing but the state of `generator`."""
        self.outside.on_effect(description)
        arguments = Snapshot(self.outside)
        call = arguments.call(function, args, kwargs)
        if generator is not None:
            once.before_effect(description)
            if any(effect.reach and may_draw_from(effect.reach, generator) for effect in self.postponed):
                self._keep_calls_in_place(f"{description} after other code that may do so")
            arguments.lines.append(f"log.save({arguments.code(generator)})")
        return self._result(self._add(description, arguments, call), function)

    def read_clock(self, function: Any, args: tuple[Any, ...]) -> Any:
        result = self.step("reads a clock", function, args, {})
        self.steps[-1].clock = f"s{len(self.steps) - 1}"
        return result

    def call_unseen(self, reason: Declined, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Make a call that cannot be taken back, after the output so far. If that is unsafe, give up for `reason`."""
        self.outside.on_effect(reason.reason)
        once.before_effect(reason.reason)
        for reach in (Reach((function, args, kwargs)), *(x.reach for x in self.postponed if x.reach)):
            if label := used_within(reach, self.outside):
                raise Declined(f"{reason.reason}, and which may use {label}", passing=reason.passing)
        arguments = Snapshot(self.outside)
        call = "log.call({}, {}, {})".format(*map(arguments.code, (function, args, kwargs)))
        self.require_certain()
        self.outside.require_same_aliases()
        earlier, self.postponed = self.postponed, []
        for effect in earlier:
            self._add(effect.description, effect.arguments, effect.logged, is_final=True)
        return self._result(self._add(f"calls {kinds.name_of(function)}", arguments, call, is_final=True), function)

    def _add(self, description: str, arguments: Snapshot, call: str, is_final: bool = False) -> Any:
        staged = sum(bool(step.arguments.outputs) for step in self.steps) + 1 if arguments.outputs else 0
        if len(self.steps) >= _MOST_STEPS or staged > _MOST_STAGED:
            raise Declined(f"{description} too often")
        position = len(self.outside.checks.lines), len(self.outside.inputs)
        self.steps.append(
            Step(description, arguments, f"s{len(self.steps)} = {call}", user_site(), *position, is_final)
        )
        try:
            return arguments.evaluate(call, log=self.log)
        except ArgumentChanged:
            raise Declined(f"{description}, which writes to its argument") from None
        except Exception as error:
            # Were the function to catch it, the rest of the trace would hold only where the call fails.
            raise Declined(f"{description}, and gets {type(error).__name__}", passing=True) from error

    def _result(self, result: Any, function: Any) -> Any:
        site = user_site()
        label = f"{kinds.name_of(function)}(...)" + (f" on line {line_of(site)}" if site else "")
        return self.outside.adopt(result, Source(f"s{len(self.steps) - 1}", label, changes=True))

    def finish(self) -> None:
        """Trace again if a call was put off that the rest of the function could have noticed."""
        for effect in self.postponed:
            if effect.reach and (label := used_within(effect.reach, self.outside)):
                self._keep_calls_in_place(f"{effect.description}, which may use {label}")

    def _keep_calls_in_place(self, reason: str) -> NoReturn:
        if not self.outside.hints.postpones_calls:
            raise Declined(reason)
        self.outside.hints.postpones_calls = False
        raise Retrace
