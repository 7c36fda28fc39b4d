"""What a trace leaves behind."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from autodiff.trace.effects.log import Log
from autodiff.trace.guards.checks import Miss
from autodiff.trace.style import Style

Run = Callable[..., Any]


class PathMiss(Miss):
    """Python's guards held, but one inside the plan did not."""


class Refusal(Miss):
    """The call belongs on the tape. `text` says what the function does; an empty one is not worth a warning.

    If the trace has raised the error `fault` and the tape then raises none, the tracer is to blame.
    """

    def __init__(self, text: str, site: Any, passing: bool, fault: BaseException | None = None) -> None:
        super().__init__(text, site)
        self.passing, self.fault = passing, fault


@dataclass
class Interrupted:
    """A plan has met `miss` after it may have made steps, which are in `log`."""

    miss: Miss
    log: Log


RAISED = Refusal("", None, passing=True)  # The plain function raises the same error, or catches it.
MISSES = frozenset({Miss, PathMiss, Refusal, Interrupted})


@dataclass(eq=False)
class Entry:
    """`run(args, kwargs, log)` gives the function's result or a `Miss`. `rehearse` is the same, but has no effects."""

    run: Run
    rehearse: Run
    guards: Sequence[Miss]
    plan: Any = None
    refusal: Refusal | None = None
    inputs: Sequence[str] = ()
    effects: Sequence[str] = ()
    has_steps: bool = False
    next_style: Style | None = None  # See `Tracing.next_style`.
    raises_off_path: bool = False  # The plan has raised an error where the function does not.

    def run_with_steps(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """`run`, as the first attempt at a call."""
        result = self.run(args, kwargs, log := Log())
        return Interrupted(result, log) if type(result) in MISSES else result
