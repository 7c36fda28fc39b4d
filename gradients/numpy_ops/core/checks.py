"""Looking at values where NumPy does so: to raise an error, or to answer a question."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gradients.declare import F, composite
from gradients.registry import lookup
from gradients.traced import Array, Traced


def holds(flag: Array, usually: bool) -> bool:
    """The truth of `flag`. Compiled code takes it to be as `usually`, and guards on that."""
    return flag.assume(usually) if isinstance(flag, Traced) else bool(flag)


def note_tie(*values: Array) -> None:
    """Say that what follows depends on an exact equality of `values`, so that the derivative has to be confirmed."""
    for x in values:
        if isinstance(x, Traced):
            x.note_tie()


def question(function: Any, handles: bool = False) -> Callable[[F], F]:
    """As `composite`, for a function whose answer is integers or booleans, and so has no gradient to sample."""

    def declare(body: F) -> F:
        call = composite(function, handles=handles)(body)
        lookup(function).kind = "discrete"
        return call

    return declare
