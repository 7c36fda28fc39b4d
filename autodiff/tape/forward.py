"""Forward mode. A backward sweep is linear in its seeds, so recording it and sweeping over that pushes tangents.

That serves every op. A recording whose ops are all real and elementwise, linear or bilinear needs no transposing, and
is gone through once instead.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from autodiff.tape import reverse
from autodiff.tape.data import Cotangent, Data
from autodiff.tape.direct import direct_steps, push_directly
from autodiff.tape.recording import Recording, State
from autodiff.tape.sweep import Care
from gradients.traced import zeros


def _push(
    recording: Recording, sources: Sequence[Data], tangents: Sequence[Cotangent], targets: Sequence[Data], care: Care
) -> list[Cotangent]:
    if care is Care.NONE and (steps := direct_steps(recording, sources, targets)) is not None:
        return push_directly(steps, recording.indices(sources), tangents, recording.indices(targets))
    transposed = Recording(transposing=True)
    try:
        with transposed.constants:  # Only rules run here, and they write to nothing.
            seeds = [transposed.source(zeros(y)) if at else None for y, at in zip(targets, recording.indices(targets))]
            cotangents, _ = reverse.run(recording, targets, seeds, sources, care)
        transposed.state = State.FINISHED
        # A thorough sweep takes constant zeros for masks. Here they are only slopes that happen to be zero.
        pushed, _ = reverse.run(
            transposed, cotangents, tangents, [s for s in seeds if s is not None], min(care, Care.MASKS)
        )
    finally:
        transposed.release()
    supply = iter(pushed)
    return [None if seed is None else next(supply) for seed in seeds]


def pushforward(
    recording: Recording,
    sources: Sequence[Data],
    tangents: Sequence[Cotangent],
    targets: Sequence[Data],
    care: Care | None = None,
) -> list[Cotangent]:
    """The tangent of each target, `None` for zero. `care` is as in `reverse.pullback`."""
    if recording.traced:
        tangents = [reverse.into_trace(x, sources) for x in tangents]
    push = partial(_push, recording, sources, tangents, targets)
    pushed = push(reverse.first_care(recording) if care is None else care)
    if care is not None or not reverse.any_nan(pushed):
        return pushed
    # The limits of `Care.FINITE` look at the cotangents, which are only placeholders when a sweep is transposed.
    ones = [zeros(y) + 1 for y in targets]
    return reverse.repeat_with_care(push, (Care.THOROUGH,), recording, targets, tangents, sources, ones)


def can_push(recording: Recording) -> bool:
    return all(op.transposable for op in recording.records.ops())
