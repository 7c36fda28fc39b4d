"""Second derivatives from one recording, which records its own backward sweep.

That is half the work of one transform inside another, since the function runs on a single level.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from autodiff.tape.recording import State
from autodiff.tape.reverse import any_nan
from autodiff.tape.sweep import Care
from autodiff.transforms.recorded import RecordedCall


def needs_two_levels(call: RecordedCall) -> bool:
    """A solver's rule has to be made while its callback is as it was."""
    return any(op.linearize for op in call.recording.records.ops())


def differentiate_twice(
    call: RecordedCall, first: Callable[[Care | None], list[Any]], second: Callable[[list[Any], Care | None], list[Any]]
) -> list[Any]:
    """`second(first(care), care)`, with the first sweep recorded. Both are made with care only if a NaN came out."""
    recording = call.recording

    def recorded(care: Care | None) -> list[Any]:
        recording.state, recording.sweeps_are_recorded = State.OPEN, True
        with recording.constants:
            slopes = first(care)
        recording.state, recording.sweeps_are_recorded = State.FINISHED, False
        return slopes

    if not recording.traced:
        slopes = recorded(Care.NONE)
        if not recording.traced and not any_nan(slopes):
            found = second(slopes, Care.NONE)
            if not any_nan(found):
                return found
    return second(recorded(None), None)
