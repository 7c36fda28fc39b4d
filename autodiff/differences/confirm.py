"""Whether a window that contradicts the claim should be believed. No single step size can be.

A window is dismissed if the claim itself varies inside it, if a second window does not repeat it, or if f is a
staircase and the window sits on one tread.
"""

import numpy as np

from autodiff.differences.line import SIGNIFICANT, Line, Window
from autodiff.differences.problem import median, norm
from autodiff.differences.staircase import departure, jump, scan_for_solver

OVERWHELMING = 100  # Error bars; beyond this, bad luck in the noise estimate is ruled out.


def confirm(line: Line, window: Window) -> bool:
    """True if the claim is wrong on this line. Otherwise the window is dismissed, and the search can go on."""
    slack = norm(line.problem.slack(line.indices) * line.direction)
    believed = (
        abs(window.error) > SIGNIFICANT * line.bar(window) + slack + allowance(line, window)
        and _outweighs_finer(line, window)
        and (line.evidence(window) > OVERWHELMING or _repeats(line, window))
        and _holds_further_out(line, window)
        and not _within_tolerance(line, window)
    )
    window.dismissed = not believed
    return believed


def allowance(line: Line, window: Window) -> float:
    """The error that a right claim could show here: its rounding, and its kinks or ripples inside the window."""
    problem, indices, direction = line.problem, line.indices, line.direction
    eps = problem.claim_precision.eps
    nudge = np.copysign(4 * eps * np.abs(problem.x[indices]), direction)
    nudge += eps**2 * window.step * direction * (problem.x[indices] == 0)
    # The claim beside x stands in for the claim at x, so that a wrong special case at x excuses nothing.
    beside = [problem.claim_change(indices, side * nudge) * direction for side in (1, 2 if line.one_sided else -1)]
    nodes = line.nodes(window.rung)
    slopes = np.array([np.mean(beside, 0), *(problem.claim_change(indices, t * direction) * direction for t in nodes)])
    powers = np.vander(np.array([0.0, *nodes]) / window.step, 4)
    bend = max(map(norm, slopes - powers @ (np.linalg.pinv(powers) @ slopes)))
    return 2 * norm(beside[0] - beside[1]) + (12 if line.one_sided else 4) * bend


def _outweighs_finer(line: Line, window: Window) -> bool:
    """A finer window that sides with the claim has the last word, unless it sits on one tread of a staircase."""
    size = abs(window.error)
    for finer in line.fitted():
        if finer.rung < window.rung and line.resolution(finer) < size / 2:
            height = jump(line, finer, 0.0, departure(line, finer, window.step, size), size)
            line.note_jump(height)
            return height > 0 and line.suspect(window)
    return True


def _repeats(line: Line, window: Window) -> bool:
    witness = line.window(window.rung - 0.5)
    return witness is not None and abs(witness.error - window.error) < 0.3 * abs(window.error) and line.suspect(window)


def _holds_further_out(line: Line, window: Window) -> bool:
    problem, size = line.problem, abs(window.error)
    # A slight error may be a solver's, which shows only when a long step changes its count of iterations.
    slight = size < 3e-3 * norm(problem.g[line.indices] * line.direction)
    usual_span = median(problem.length[line.indices] / np.abs(line.direction))
    reach = min((0.3 if slight else 0.02) * usual_span, line.span / 2)
    if not (end := departure(line, window, reach, size)):
        return True
    # Within a few thousand ulps of the point there is no room to bisect, and a change of slope is rounding.
    height = size * end if end < 4096 * line.finest else jump(line, window, 0.0, end, size)
    if 0 < height < 30 * size * reach:  # A far larger jump is a feature of f: it cannot be making up for this slope.
        line.note_jump(height)
        return False
    return _repeats(line, window)


def _within_tolerance(line: Line, window: Window) -> bool:
    """A solver that stops early can be smooth, and slightly off, all along one entry. Other entries give it away."""
    problem, size = line.problem, abs(window.error)
    if size > 3e-4 * norm(problem.g[line.indices] * line.direction):
        return False
    least = size * line.span / 300  # Its slope's error is its value's, times the count of iterations.
    scan_for_solver(problem, least)
    return problem.jump > least
