"""What a trace leaves behind."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from autodiff.trace.guards.checks import Miss

Run = Callable[[tuple[Any, ...], dict[str, Any]], Any]


class PathMiss(Miss):
    """Python's guards held, but one inside the plan did not."""


class Refusal(Miss):
    """The call belongs on the tape. `text` says what the function does; an empty one is not worth a warning."""

    def __init__(self, text: str, site: Any, passing: bool) -> None:
        super().__init__(text, site)
        self.passing = passing


RAISED = Refusal("", None, passing=True)  # The plain function raises the same error, or catches it.
MISSES = frozenset({Miss, PathMiss, Refusal})


@dataclass(eq=False)
class Entry:
    """`run(args, kwargs)` gives the function's result or a `Miss`. `rehearse` is the same, but writes nothing."""

    run: Run
    rehearse: Run
    guards: Sequence[Miss]
    plan: Any = None
    refusal: Refusal | None = None
    inputs: Sequence[str] = ()
    assumed: bool = False
    work: float = 0  # See `Tracing`.
    raises_off_path: bool = False  # The plan has raised an error where the function does not.
    failures: int = 0  # How many calls in a row got past Python's guards, and still went unserved.
