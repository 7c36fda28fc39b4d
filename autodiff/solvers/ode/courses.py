"""Carrying a derivative through the windows of a solution. Only a very long one has more than one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from autodiff.solvers.ode.linear import Course, Linearisation
from autodiff.solvers.ode.solving import Solution, Window


class Courses:
    def __init__(
        self, linear: Linearisation, solution: Solution, stepper: str, atol: np.ndarray, values: Sequence[Any]
    ):
        self.linear, self.solution, self.stepper, self.values = linear, solution, stepper, values
        peaks, rtol = solution.peaks, linear.method.rtol
        # Derivatives start at zero, where a purely relative tolerance cannot be met.
        self.atol = np.maximum(atol, (1e-8 * peaks + (1e-20 * peaks.max() or 1e-12 * (not atol.all()))) * rtol)
        self.sizes = peaks + self.atol / rtol

    def _course(self, window: Window) -> Course:
        path = window.path()
        stops, jumps = self.linear.survey.run(path, path.times, self.values)
        return Course(self.stepper, path, stops, jumps, self.atol, self.sizes, self.values)

    def push(self, times: np.ndarray, initial: np.ndarray, directions: np.ndarray) -> tuple[np.ndarray, np.bool_]:
        """As `Linearisation.push`, and whether a jump moved."""
        windows = self.solution.windows
        if len(windows) == 1:
            course = self._course(windows[0])
            return self.linear.push(course, times, initial, directions), np.bool_(bool(course.jumps))
        slopes, has_jump = np.empty((len(times), *initial.shape)), False
        for window, rows in zip(windows, self.solution.rows_by_window(times)):
            course = self._course(window)
            found = self.linear.push(course, np.append(times[rows], window.end), initial, directions)
            slopes[rows], initial, has_jump = found[:-1], found[-1], has_jump or bool(course.jumps)
        return slopes, np.bool_(has_jump)

    def pull(self, times: np.ndarray, weights: np.ndarray, wants_state: bool) -> np.ndarray:
        """As `Linearisation.pull`."""
        windows, size = self.solution.windows, weights.shape[1]
        if len(windows) == 1:
            return self.linear.pull(self._course(windows[0]), times, weights, wants_state)
        total = np.zeros(size + self.linear.count)
        for window, rows in reversed(list(zip(windows, self.solution.rows_by_window(times)))):
            if (own := np.vstack([weights[rows], total[:size]])).any():
                total[:size] = 0
                total += self.linear.pull(self._course(window), np.append(times[rows], window.end), own, wants_state)
        return total
