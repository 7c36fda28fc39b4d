"""How the tracing of a loop or a branch is given up. As kinds of `Declined`, they pass through the user's handlers."""

from __future__ import annotations

import os
import traceback
from collections.abc import Hashable, Sequence
from typing import NoReturn, Protocol

from autodiff.tensor.value import Value
from autodiff.trace import active
from autodiff.trace.guards.checks import Declined
from autodiff.trace.guards.hints import Retrace
from gradients import Op, Traced


def is_strict() -> bool:
    """Whether a fault in the tracer is an error, where otherwise the call goes on to the tape with a warning."""
    return bool(os.environ.get("AUTODIFF_STRICT"))


def must_surface(error: BaseException) -> bool:
    """Whether the tracer itself has slipped in strict mode, and not just met a stand-in that cannot go somewhere."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    is_slip = is_strict() and isinstance(error, (KeyError, AttributeError, NameError, AssertionError))
    return is_slip and frame.f_globals.get("__name__", "").startswith(("autodiff.trace", "autodiff.graph"))


class Unstructured(Declined):
    """The innermost loop has to be unrolled, or the innermost branch guarded.

    `lacking` is the side of a branch that has left no value where the other has left one.
    """

    def __init__(self, reason: str, lacking: int | None = None) -> None:
        super().__init__(reason, passing=True)
        self.lacking = lacking


class DeadArm(Unstructured):
    """The side `lacking` of a branch raises, or does what no plan can."""


class Trial(Protocol):
    """A loop or a branch that is being traced."""

    point: Hashable


class Abandon(Declined):
    """As `Unstructured`, for the loop or branch `region`, which may be further out."""

    def __init__(self, reason: str, region: Trial) -> None:
        super().__init__(reason, passing=True)
        self.region = region


def retrace_without(point: Hashable) -> Retrace:
    """What was built at `point` has turned out not to hold, so the whole trace has to start again without it."""
    if (tracing := active.get()) is not None:
        tracing.style.generalises &= point not in tracing.style.unstructured
        tracing.style.unstructured.add(point)
    return Retrace()


class Lost(Value):
    """The value of an array that may or may not have been written to."""

    level = 1e300

    def __init__(self, like: Traced, point: Hashable) -> None:
        self.shape, self.dtype, self.point = like.shape, like.dtype, point

    def concrete(self) -> NoReturn:
        raise retrace_without(self.point)

    def apply(self, op: Op, operands: Sequence[object], params: dict[str, object]) -> NoReturn:
        self.concrete()
