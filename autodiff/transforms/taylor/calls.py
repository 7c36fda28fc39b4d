"""The Taylor coefficients of a recorded call, where they can be had without one transform inside another."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from autodiff.tape.reverse import any_nan
from autodiff.transforms.decisions import is_confined
from autodiff.transforms.recorded import RecordedCall
from autodiff.transforms.second import needs_two_levels
from autodiff.transforms.taylor.propagation import taylor_coefficients
from autodiff.transforms.taylor.series import Coefficient
from gradients import NoRuleError
from gradients.base.arithmetic import cast
from gradients.traced import Array


def needs_nesting(call: RecordedCall) -> bool:
    """Whether only one transform inside another gives this call's higher derivatives."""
    if is_confined(call):
        return True
    return needs_two_levels(call) or not all(op.transposable for op in call.recording.records.ops())


def coefficients_of_call(
    call: RecordedCall, seeds: Sequence[Sequence[Coefficient]], order: int
) -> list[list[Array]] | None:
    """The Taylor coefficients of each target. None leaves them to nested transforms, which know about masks and ties,
    and name the op that is to blame for a NaN."""
    if needs_nesting(call):
        return None
    try:
        with np.errstate(all="ignore"):
            found = taylor_coefficients(call.recording, seeds, call.targets, order)
    except NoRuleError:
        return None
    return None if any_nan([x for own in found for x in own]) else found


def scalar_derivative(call: RecordedCall, order: int) -> Array | None:
    """That derivative of a real scalar in a real scalar, in the dtype of the latter. None for any other call."""
    if [(x.shape, x.dtype.kind) for x in (*call.sources, *call.targets)] != [((), "f")] * 2:
        return None
    (x,) = call.sources
    found = coefficients_of_call(call, [[x.dtype.type(1)]], order)
    return found and cast(found[0][-1] * float(math.factorial(order)), x.dtype)
