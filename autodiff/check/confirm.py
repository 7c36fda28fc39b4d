"""Whether a window that contradicts the claim should be believed. No single step size can be.

A window is dismissed if the claim itself varies inside it, if a second window does not repeat it, or if f is a
staircase: between the jumps of a solver or of a rounding, f is perfectly smooth and has the wrong slope.
"""

import numpy as np

from autodiff.check.line import SIGNIFICANT, Line, Window
from autodiff.check.problem import norm

OVERWHELMING = 100  # Error bars; beyond this, bad luck in the noise estimate is ruled out.
SCANS = ((0.5, 0.0), (0.15, 1.0), (0.6, 1.0))  # How far to look for a solver's jumps, and the least length of an entry.


def confirm(line: Line, window: Window) -> bool:
    """True if the claim is wrong on this line. Otherwise the window is dismissed, and the search can go on."""
    slack = norm(line.problem.slack(line.indices) * line.direction)
    believed = (
        abs(window.error) > SIGNIFICANT * line.bar(window) + slack + allowance(line, window)
        and _outweighs_finer(line, window)
        and _repeats(line, window)
        and not _is_tread(line, window)
        and not _is_tolerance(line, window)
    )
    window.dismissed = not believed
    return believed


def allowance(line: Line, window: Window) -> float:
    """The error that a right claim could show here: its rounding, and its kinks or ripples inside the window."""
    problem, indices, direction = line.problem, line.indices, line.direction
    eps = problem.claim_precision.eps
    nudge = np.copysign(4 * eps * np.abs(problem.x[indices]), direction) + eps**2 * window.step * direction
    # The claim beside x stands in for the claim at x, so that a wrong special case at x excuses nothing.
    beside = [problem.claim_change(indices, side * nudge) * direction for side in (1, 2 if line.one_sided else -1)]
    nodes = line.nodes(window.rung)
    slopes = np.array([np.mean(beside, 0), *(problem.claim_change(indices, t * direction) * direction for t in nodes)])
    powers = np.vander(np.array([0.0, *nodes]) / window.step, 4)
    bend = max(map(norm, slopes - powers @ (np.linalg.pinv(powers) @ slopes)))
    return 2 * norm(beside[0] - beside[1]) + (12 if line.one_sided else 4) * bend


def _outweighs_finer(line: Line, window: Window) -> bool:
    """A finer window that sides with the claim has the last word, unless it sits on one tread of a staircase."""
    for finer in line.fitted():
        if finer.rung < window.rung and line.resolution(finer) < abs(window.error) / 2:
            size = abs(window.error)
            jump = _jump(line, finer, _departure(line, finer, window.step, size), size)
            line.noise = max(line.noise, jump / 3)
            return jump > 0 and line.suspect(window)
    return True


def _repeats(line: Line, window: Window) -> bool:
    if line.evidence(window) > OVERWHELMING:
        return True
    witness = line.window(window.rung - 0.5)
    return witness is not None and abs(witness.error - window.error) < 0.3 * abs(window.error) and line.suspect(window)


def _is_tread(line: Line, window: Window) -> bool:
    problem, size = line.problem, abs(window.error)
    # A slight error may be a solver's, which shows only when a long step changes its count of iterations.
    slight = size < 3e-3 * norm(problem.g[line.indices] * line.direction)
    usual_span = float(np.median(problem.length[line.indices] / np.abs(line.direction)))
    reach = min((0.3 if slight else 0.02) * usual_span, line.span / 2)
    jump = _jump(line, window, _departure(line, window, reach, size), size)
    if not 0 < jump < 30 * size * reach:  # A far larger jump is a feature of f: it cannot be making up for this slope.
        return False
    line.noise, problem.tolerance = max(line.noise, jump / 3), max(problem.tolerance, jump)
    return True


def _is_tolerance(line: Line, window: Window) -> bool:
    """A solver that stops early can be smooth, and slightly off, all along one entry. Other entries give it away."""
    problem, size = line.problem, abs(window.error)
    if size > 3e-4 * norm(problem.g[line.indices] * line.direction):
        return False
    least = size * line.span / 300
    everything = np.arange(len(problem.x))
    while problem.tolerance <= least and problem.scans < len(SCANS):
        # Steps in proportion to x stay inside most domains; steps in proportion to the length go further.
        reach, floor = SCANS[problem.scans]
        problem.scans += 1
        direction = np.maximum(np.abs(problem.x), np.where(problem.x == 0, 1.0, floor)) * problem.signs(len(everything))
        wide = Line(problem, everything, direction, noise=least / 4)
        problem.tolerance = max(problem.tolerance, _jump(wide, Window(0, 1e-3, 0.0, 1.0, 0.0, 0.0), reach, 0.0))
    return problem.tolerance > least


def _departure(line: Line, window: Window, reach: float, size: float) -> float:
    """The step at which the mean slope first leaves the window's by about `size`, or 0 if it holds out to `reach`."""

    def departs(rung: float) -> bool:
        step = line.step(rung)
        return not abs(line.excess(0.0, step, window.error)) < 0.3 * size * step

    near, far = window.rung, float(np.floor(np.log2(reach)))
    if far <= near or not departs(far):
        return 0.0
    while far - near > 1:
        middle = np.ceil((near + far) / 2 - 0.25)
        near, far = (near, middle) if departs(middle) else (middle, far)
    return line.step(far)


def _jump(line: Line, window: Window, end: float, size: float) -> float:
    """The height of a jump in f before step `end`, or 0 if none is found.

    Size alone cannot tell a jump from a ripple: only a jump fails to shrink as it is bisected.
    """
    start = 0.0
    heights: list[float] = []
    while end - start > max(window.step / 256, line.finest):
        middle = (start + end) / 2
        left, right = abs(line.excess(start, middle, window.error)), abs(line.excess(middle, end, window.error))
        if not left + right > 4 * line.noise_in(window):
            return 0.0
        start, end = (start, middle) if left > right else (middle, end)
        heights.append(max(left, right))
        if len(heights) > 8 and heights[-1] > 0.7 * heights[-9]:
            break
    held = len(heights) > 3 and heights[-1] > 0.5 * heights[-4] and heights[-1] > 4 * size * (end - start)
    return heights[-1] * (1 if line.one_sided else 2) if held else 0.0
