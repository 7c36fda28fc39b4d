"""A record against the values alone, where the result moves in steps: after a search, a lookup or a rounding.

Each tread has a slope of its own, often 0. Only secants across many treads show the slope that the user means.
"""

from __future__ import annotations

import enum
from collections.abc import Sequence

import numpy as np

from autodiff.tape.decisions import Kind
from autodiff.tape.replay import Wall
from autodiff.transforms.decisions.line import Line

_ALLOWED = {Kind.SEARCH: 1e-5, Kind.LOOKUP: 1e-2, Kind.ROUNDING: 1e-4}
"""The share of the slope that may lie in the steps. A fine grid leaves some even if the answer is interpolated."""


class Secants(enum.Enum):
    AGREE = "with the record, or are too rough to show a slope of their own"
    AGREE_NEARBY = "with the neighbours' records only, as after a hit in a cache"
    STAIRCASE = "show a slope that no record has"


def hold_against_secants(line: Line, walls: Sequence[Wall]) -> Secants:
    kind, shortest = walls[0].kind, max(wall.step for wall in walls)
    rests: list[float] = []
    for step in sorted({min(shortest * factor, 0.3 if shortest > 0.05 else 0.1) for factor in (1, 10, 100)}):
        secant = line.value(step) - line.value(-step)
        if not np.isfinite(secant):
            break
        if _agrees(line, kind, secant, step) or (not rests and line.settle() and _agrees(line, kind, secant, step)):
            break
        rests.append((secant - line.slope_of_record(step)) / step)
        # Curvature grows with the step, and noise shrinks. Only a missing slope stays the same.
        if len(rests) > 1 and 0.5 < rests[-2] / rests[-1] < 2:
            return _blame(line, walls, step, secant, abs(rests[-1]) * step)
    return Secants.AGREE


def _agrees(line: Line, kind: Kind, secant: float, step: float) -> bool:
    allowed = max(_ALLOWED[kind], line.around.steps.accuracy) * abs(secant) + line.rounding(line.here)
    return abs(secant - line.slope_of_record(step)) <= allowed


def _blame(line: Line, walls: Sequence[Wall], step: float, secant: float, rest: float) -> Secants:
    ahead, behind = line.at(step), line.at(-step)
    if not (ahead and behind):
        return Secants.AGREE if walls[0].kind is Kind.ROUNDING else Secants.STAIRCASE
    span = ahead.offset - behind.offset
    if abs(secant - (ahead.gradient + behind.gradient) @ span / 2) <= 0.3 * rest:
        return Secants.AGREE_NEARBY
    if walls[0].kind is not Kind.ROUNDING:
        return Secants.STAIRCASE
    # Rounding is asked for, and has no slope, unless it keeps so many digits that the user cannot have meant a step.
    # In `x - floor(x)` the steps take a slope away, and the record is what is meant.
    is_invisible = any(line.around.confines(wall.group, 3e-6) for wall in walls)
    is_steady = all(abs((near.gradient - line.here.gradient) @ span) <= 0.3 * rest for near in (ahead, behind))
    adds_slope = abs(secant) > rest / 2 and not line.neighbours.call.overrides_slopes
    return Secants.STAIRCASE if is_invisible and is_steady and adds_slope else Secants.AGREE
