"""A claim that is the slope of a guard's tiny window, and not of the function around it.

`if angle < 1e-12: return identity` has slope 0 at 0, and steps that are short enough bear that out. But a user who
writes that means the function outside the window. A feature that is merely narrow, such as `clip(x, -1e-9, 1e-9)`, is
told apart by what it leaves behind: it has no jump, and shifts the function on either side.
"""

import numpy as np

from autodiff.differences.line import Line, Window
from autodiff.differences.locate import Fault, Reading
from autodiff.differences.problem import Problem

_REACH = 3e-3
"""Relative to each entry. A wider window is a piece that the function is meant to have."""
_OCTAVES = 90


def look_past_window(problem: Problem) -> Fault | None:
    """It costs two calls of the claim, unless that is steady around the point and yet another at the point itself."""
    everything = np.arange(len(problem.x))
    line = Line(problem, everything, np.where(problem.x == 0, 1, np.abs(problem.x)) * problem.signs(len(everything)))

    def shift(t: float) -> float:
        return float(problem.claim_change(everything, t * line.direction) @ line.direction)

    outside = shift(_REACH)
    if abs(outside) <= 1e-3 * line.say or not all(
        abs(shift(t * _REACH) - outside) < 0.1 * abs(outside) for t in (-1, 2, -2)
    ):
        return None
    rounding = problem.rounding(everything)
    if abs(outside) * _REACH < 100 * rounding or not abs(line.chord(_REACH) - outside) < 0.1 * abs(outside):
        return None
    inner, edge = _REACH * 2.0**-_OCTAVES, _REACH
    while edge > 1.0001 * inner:
        middle = (inner * edge) ** 0.5
        inner, edge = (inner, middle) if abs(shift(middle)) > abs(outside) / 2 else (middle, edge)
    if edge > 2 * _REACH * 2.0**-_OCTAVES and abs(shift(edge) - shift(inner)) < 0.02 * abs(outside):
        return None  # The claim changes smoothly, as across a narrow peak.
    height = abs(outside) * edge
    if height > 10 * rounding and edge > 2 * _REACH * 2.0**-_OCTAVES:
        jumps = abs(line.residual(1.001 * edge) - line.residual(0.999 * inner)) > 0.05 * height
        shifts = abs(line.chord(4 * edge) - outside) * 4 * edge > 0.2 * height
        if shifts and not jumps:
            return None
    elif edge > 1e-6:
        return None
    changes = np.mean([problem.claim_change(everything, t * _REACH * line.direction) for t in (1, -1)], 0)
    worst = int(np.argmax(np.abs(changes * line.direction)))
    entry = line.part(slice(worst, worst + 1))
    error = float(changes[worst] * line.direction[worst])
    proof = Reading(entry, Window(np.log2(_REACH), _REACH, error, 1 / _REACH, abs(error) * _REACH**2, rounding))
    return Fault(proof, [proof], [])
