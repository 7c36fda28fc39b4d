"""A solution as a polynomial for each step."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from autodiff.solvers.machine.frames import Frame


class Path(NamedTuple):
    """`times` has one more entry than `coefficients`. The last step may reach past an event that ended the solve."""

    times: np.ndarray
    coefficients: np.ndarray

    @property
    def direction(self) -> float:
        return 1.0 if self.times[-1] > self.times[0] else -1.0

    def show(self, frame: Frame, record: Any) -> None:
        """Describe this in a `records.Path` of `frame`."""
        frame.borrow(record, times=self.times, coefficients=self.coefficients)
        record.steps, record.terms, record.size = self.coefficients.shape
        record.direction = self.direction

    def at(self, t: float) -> np.ndarray:
        """For one time now and then. `drivers.states_at` does many."""
        direction = self.direction
        step = np.searchsorted(direction * self.times[1:-1], direction * t)
        start, stop = self.times[step : step + 2]
        return ((t - start) / (stop - start)) ** np.arange(self.coefficients.shape[1]) @ self.coefficients[step]
