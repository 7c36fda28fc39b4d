"""Looking for jumps in f. Between the jumps of a solver or of a rounding, f is smooth and has the wrong slope.

Size alone cannot tell a jump from a ripple: only a jump fails to shrink as it is bisected. A small jump, once found,
counts as noise on every line from then on.
"""

import numpy as np

from autodiff.differences.line import Line, Window
from autodiff.differences.problem import Problem

SCANS = ((0.8, 0.0), (0.4, 1.0), (0.1, 1.0))  # How far to look for a solver's jumps, and an entry's least length.


def departure(line: Line, window: Window, reach: float, size: float) -> float:
    """The step at which the mean slope first leaves the window's by about `size`, or 0 if it holds out to `reach`."""

    def departs(rung: float) -> bool:
        step = line.step(rung)
        # Where the claim swings widely its integral cannot be trusted, and could agree by chance.
        steady = np.max(np.abs(line.bends(0.0, step)[0])) < max(line.say, size) * np.sqrt(len(line.indices)) / 2
        return not (steady and abs(line.excess(0.0, step, window.error)) < 0.3 * size * step)

    near, far = window.rung, float(np.floor(np.log2(reach)))
    if far <= near or not departs(far):
        return 0.0
    while far - near > 1:
        middle = np.ceil((near + far) / 2 - 0.25)
        near, far = (near, middle) if departs(middle) else (middle, far)
    return line.step(far)


def jump(line: Line, window: Window, start: float, end: float, size: float) -> float:
    """The height of a jump between two steps, beyond what a slope of `size` explains; 0 if none is found."""
    heights: list[float] = []
    while end - start > max(window.step / 256, line.finest):
        middle = (start + end) / 2
        left, right = abs(line.excess(start, middle, window.error)), abs(line.excess(middle, end, window.error))
        if not left + right > 4 * line.noise_in(window):
            return 0.0
        start, end = (start, middle) if left > right else (middle, end)
        heights.append(max(left, right))
        if len(heights) > 8 and min(heights[-8:]) > 0.8 * max(heights[-8:]):
            break
    held = len(heights) > 3 and min(heights[-4:]) > 0.6 * max(heights[-4:]) and heights[-1] > 4 * size * (end - start)
    return heights[-1] * (1 if line.one_sided else 2) if held else 0.0


def _through_all(problem: Problem, least_length: float) -> Line:
    lengths = np.maximum(np.abs(problem.x), np.where(problem.x == 0, 1.0, least_length))
    return Line(problem, np.arange(len(lengths)), lengths * problem.signs(len(lengths)), one_sided=True)


def scan_for_solver(problem: Problem, least: float) -> None:
    """Look along lines through all entries, far and wide, for a jump higher than `least`."""
    while problem.jump <= least and problem.scans < len(SCANS):
        reach, least_length = SCANS[problem.scans]
        problem.scans += 1
        line, edges = _through_all(problem, least_length), np.linspace(0, reach, 9)
        line.noise = least / 4
        excesses = np.array([line.excess(start, end) for start, end in zip(edges, edges[1:])])
        beside = (excesses[:-2] + excesses[2:]) / 2
        at = int(np.argmax(np.nan_to_num(np.abs(excesses[1:-1] - beside))))
        if abs(excesses[at + 1] - beside[at]) > least:
            level = Window(0, 1e-3, beside[at] / edges[1], 1.0, 0.0, 0.0)
            problem.note_jump(jump(line, level, edges[at + 1], edges[at + 2], 0.0))


def measure_quantum(problem: Problem) -> None:
    """f did not change at all over some step. If that is because its result is rounded, find out by how much."""
    problem.quantum_measured = True
    line = _through_all(problem, 0.0)
    low, high = 0.0, 2.0 ** max(line.bottom + 4, -44)
    while line.change(high) == 0:
        if high > 1 / 2:
            return
        low, high = high, min(256 * high, 0.9)
    for _ in range(14 if low else 0):
        middle = (low + high) / 2
        low, high = (middle, high) if line.change(middle) == 0 else (low, middle)
    # Past a kink the change would now double at least.
    if low and abs(line.change(2 * high - low)) < 1.5 * abs(line.change(high)):
        problem.note_jump(abs(line.change(high)))
