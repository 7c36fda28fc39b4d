"""Solving an ODE in machine code, step for step as `solve_ivp` does, and keeping the whole path."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from autodiff.solvers.kernels import Kernel
from autodiff.solvers.machine.frames import Frame, Frames
from autodiff.solvers.machine.paths import Path
from autodiff.solvers.machine.records import FAILED, PAUSED
from autodiff.solvers.ode.stepping import EXPLICIT, IMPLICIT, Stepper, System
from gradients.private import private

_IVP = private("scipy.integrate._ivp.ivp")
_TINY = 1e-300  # In place of an absolute tolerance of zero, where SciPy would divide zero by zero.
_FIRST_CAPACITY = 32


@dataclasses.dataclass(frozen=True)
class Method:
    """How the user asked for the ODE to be solved. `name` is None for a method that we have no stepper for."""

    solver: str
    name: str | None
    rtol: Any
    max_step: float = np.inf
    first_step: float = 0.0
    has_jacobian: bool = True

    def repeated(self, copies: int) -> Method:
        """For a state that is so many times as long."""
        return dataclasses.replace(self, rtol=np.tile(self.rtol, copies)) if np.ndim(self.rtol) else self

    def stepper(self, is_stiff: Any) -> str:
        return self.name or ("Radau" if is_stiff else "DOP853" if np.min(self.rtol) < 1e-6 else "RK45")


class Events(NamedTuple):
    """`values(t, y, *closed)` has an entry for each event, which ends the solve on its `limits`-th time."""

    values: Kernel
    limits: np.ndarray
    directions: np.ndarray


@dataclasses.dataclass
class Solution:
    """`status` is that of `solve_ivp`, `counts` are its `nfev`, `njev` and `nlu`, and `peaks` the largest of `|y|`."""

    path: Path
    end: float
    status: int
    counts: tuple[int, int, int]
    peaks: np.ndarray
    event_times: list[list[float]]


class _Tracer(Stepper):
    capacity = _FIRST_CAPACITY
    levels: np.ndarray

    def grown(self, path: Path | None) -> Path:
        """Room for the steps to come, which starts with those of `path`."""
        self.capacity *= 1 if path is None else 2
        larger = Path(np.empty(self.capacity + 1), np.empty((self.capacity, self.terms, len(self.y))))
        for old, new in zip(path or (), larger):
            new[: len(old)] = old
        self.borrow(self.solver.output, times=larger.times, coefficients=larger.coefficients)
        self.solver.capacity = self.capacity
        return larger


class Solver:
    """Solves a `system`. Its values are the `count` that the rate takes, and then those that `events` take."""

    def __init__(self, system: System, method: Method, count: int, events: Events | None = None) -> None:
        self.system, self.method, self.count, self.events = system, method, count, events
        self._frames = {name: Frames(partial(self._frame, name)) for name in (*EXPLICIT, *IMPLICIT)}

    def _frame(self, name: str, values: Sequence[Any]) -> _Tracer:
        size, count = self.system.size, self.count
        frame = _Tracer(name, size, size, size, values, is_derivative=False)
        frame.set_rtol(self.method.rtol)
        frame.bind("rate", self.system.rate, [frame.time, frame.state, *frame.values[:count]], size)
        if name in IMPLICIT:
            self.system.jacobian(values[:count]).install(frame, frame.values[:count], is_exact=self.method.has_jacobian)
        if self.events:
            inputs = [frame.time, frame.state, *frame.values[count:]]
            frame.bind("events", self.events.values, inputs, len(self.events.limits))
            frame.levels = frame.allocate(frame.solver, "table", 2, len(self.events.limits))
        return frame

    def solve(
        self, name: str, t0: Any, end: Any, y0: np.ndarray, atol: Any, values: Sequence[Any], max_step: float = np.inf
    ) -> Solution:
        events: list[list[float]] = [[] for _ in self.events.limits] if self.events else []
        if t0 == end:
            return Solution(
                Path(np.array([t0, t0 + abs(t0) + 1]), y0[None, None].copy()), end, 0, (0, 0, 0), abs(y0), events
            )
        with self._frames[name].lend(values) as frame:
            solver, output, path = frame.solver, frame.solver.output, frame.grown(None)
            frame.y[:], path.times[0], solver.end = y0, t0, end
            np.maximum(atol, _TINY, out=frame.atol)
            frame.start(t0, 1.0 if end > t0 else -1.0, self.method.first_step)
            solver.max_step = min(max_step, self.method.max_step)
            output.steps, output.terms, output.size = 0, frame.terms, len(y0)
            if self.events:
                frame.levels[1] = self.events.values.plain(t0, y0, *values[self.count :])
            status = 0
            while not status and solver.t != end:
                if output.steps == frame.capacity:
                    path = frame.grown(path)
                reason = frame.step("trace")
                if reason == FAILED:
                    status, end = -1, solver.t
                elif reason == PAUSED:
                    last = Path(path.times[output.steps - 1 :][:2], path.coefficients[output.steps - 1 :][:1])
                    if (stop := self._handle_events(last, frame.levels, events, values)) is not None:
                        status, end = 1, stop
            path = Path(path.times[: output.steps + 1], path.coefficients[: output.steps])
            frame.capacity = max(_FIRST_CAPACITY, output.steps + output.steps // 4)
            return Solution(path, end, status, (solver.nfev, solver.njev, solver.nlu), frame.peaks.copy(), events)

    def _handle_events(self, step: Path, levels: np.ndarray, found: list[list[float]], values: Sequence[Any]) -> Any:
        """Add the events of one step to `found`, as SciPy finds them. Returns the time of one that ends the solve."""
        assert self.events
        kernel, limits, directions = self.events
        active = _IVP.find_active_events(*levels, directions)
        if not len(active):
            return None
        closed, counts = values[self.count :], np.array(list(map(len, found)))
        counts[active] += 1
        functions = [lambda t, y, at=at: kernel.plain(np.float64(t), y, *closed)[at] for at in range(len(limits))]
        active, roots, is_over = _IVP.handle_events(step.at, functions, active, counts, limits, *step.times)
        for at, root in zip(active, roots):
            found[at].append(root)
        return roots[-1] if is_over else None


_READERS = Frames(lambda values: Frame("reading", 0, 0, values))


def states_at(path: Path, times: np.ndarray) -> np.ndarray:
    states = np.empty((len(times), path.coefficients.shape[2]))
    with _READERS.lend(()) as frame:
        path.show(frame, frame.solver.output)
        frame.borrow(frame.solver, stops=np.ascontiguousarray(times), table=states)
        frame.solver.count = len(times)
        frame.run("states_at")
    return states
