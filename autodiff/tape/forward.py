"""Forward mode. A backward sweep is linear in its seeds, so recording it and sweeping over that pushes tangents.

That serves every op. A recording whose ops are all real and elementwise, linear or bilinear needs no transposing, and
is gone through once instead.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from autodiff.tape import reverse
from autodiff.tape.direct import direct_steps, push_directly
from autodiff.tape.recording import Recording, State
from autodiff.tape.sweep import Care
from gradients import NaNGradientError
from gradients.traced import zeros


def _push(
    recording: Recording, sources: Sequence[Any], tangents: Sequence[Any], targets: Sequence[Any], care: Care
) -> list[Any]:
    if care is Care.NONE and (steps := direct_steps(recording, sources, targets)) is not None:
        return push_directly(steps, recording.indices(sources), tangents, recording.indices(targets))
    mirror = Recording(transposing=True)
    try:
        with mirror.constants:  # Only rules run here, and they write to nothing.
            seeds = [mirror.source(zeros(y)) if at else None for y, at in zip(targets, recording.indices(targets))]
            cotangents, _ = reverse.run(recording, targets, seeds, sources, care)
        mirror.state = State.FINISHED
        # A slope of zero is a constant to the mirror but no mask, so its sweep is never thorough.
        pushed, _ = reverse.run(
            mirror, cotangents, tangents, [s for s in seeds if s is not None], min(care, Care.MASKS)
        )
    finally:
        mirror.release()
    supply = iter(pushed)
    return [None if seed is None else next(supply) for seed in seeds]


def pushforward(
    recording: Recording,
    sources: Sequence[Any],
    tangents: Sequence[Any],
    targets: Sequence[Any],
    care: Care | None = None,
) -> list[Any]:
    """The tangent of each target, `None` for zero. `care` is as in `reverse.pullback`."""
    if recording.traced:
        tangents = [reverse.into_trace(x, sources) for x in tangents]
    pushed = _push(recording, sources, tangents, targets, reverse.first_care(recording) if care is None else care)
    if care is None and reverse.any_nan(pushed):
        pushed = _push(recording, sources, tangents, targets, Care.THOROUGH)
        if reverse.any_nan(pushed) and reverse.all_finite([*targets, *tangents]):
            raise _blame(recording, sources, targets)
    return pushed


def _blame(recording: Recording, sources: Sequence[Any], targets: Sequence[Any]) -> NaNGradientError:
    births = reverse.Births(recording.records)
    reverse.run(recording, targets, [zeros(y) + 1 for y in targets], sources, Care.THOROUGH, inspect=births)
    return births.error([*recording.indices(sources), *births.origins])


def can_push(recording: Recording) -> bool:
    return all(op.transposable for op in recording.records.ops())
