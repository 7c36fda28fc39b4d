"""Solving an ODE in machine code, step for step as `solve_ivp` does, and keeping its path or checkpoints."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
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
WINDOW_BYTES = 128 << 20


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


class Window(NamedTuple):
    """A part of a solution, up to `end`. Unless it is the last, its `path()` is solved again from a checkpoint."""

    end: float
    path: Callable[[], Path]


@dataclasses.dataclass
class Solution:
    """`status` is that of `solve_ivp`, `counts` are its `nfev`, `njev` and `nlu`, and `peaks` the largest of `|y|`."""

    windows: list[Window]
    end: float
    status: int
    counts: tuple[int, int, int]
    peaks: np.ndarray
    event_times: list[list[float]]

    def rows_by_window(self, times: np.ndarray) -> list[np.ndarray]:
        """The positions in `times` that each window holds."""
        ends = np.array([window.end for window in self.windows])
        sign = np.sign(ends[-1] - ends[0])
        places = np.searchsorted(sign * ends[:-1], sign * times)
        return [np.flatnonzero(places == at) for at in range(len(ends))]

    def states_at(self, times: np.ndarray) -> np.ndarray:
        if len(self.windows) == 1:
            return _states_at(self.windows[0].path(), times)
        states = np.empty((len(times), len(self.peaks)))
        for window, rows in zip(self.windows, self.rows_by_window(times)):
            if len(rows):
                states[rows] = _states_at(window.path(), times[rows])
        return states


class _Tracer(Stepper):
    capacity = _FIRST_CAPACITY
    levels: np.ndarray

    def make_room(self, capacity: int, earlier: Sequence[np.ndarray] = ()) -> Path:
        """For so many steps, which start with those of the `earlier` path or else at the present time."""
        path, output = Path(np.empty(capacity + 1), np.empty((capacity, self.terms, len(self.y)))), self.solver.output
        path.times[0], self.solver.capacity = self.solver.t, capacity
        for old, new in zip(earlier, path):
            new[: len(old)] = old
        output.steps, output.terms, output.size = output.steps if earlier else 0, self.terms, len(self.y)
        self.borrow(output, times=path.times, coefficients=path.coefficients)
        return path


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
            still = Path(np.array([t0, t0 + abs(t0) + 1]), y0[None, None].copy())
            return Solution([Window(end, lambda: still)], end, 0, (0, 0, 0), abs(y0), events)

        def begin(frame: _Tracer) -> None:
            frame.y[:], frame.solver.end, frame.solver.max_step = y0, bound, min(max_step, self.method.max_step)
            np.maximum(atol, _TINY, out=frame.atol)
            frame.start(t0, 1.0 if bound > t0 else -1.0, self.method.first_step)

        bound = end
        prepare: Callable[[_Tracer], None] = begin
        with self._frames[name].lend(values) as frame:
            begin(frame)
            solver, output, most = frame.solver, frame.solver.output, max(WINDOW_BYTES // (frame.terms * y0.nbytes), 4)
            if self.events:
                frame.levels[1] = self.events.values.plain(t0, y0, *values[self.count :])
            path, status = frame.make_room(min(frame.capacity, most)), 0
            windows: list[Window] = []
            while not status and solver.t != end:
                if output.steps == most:
                    windows.append(Window(solver.t, partial(self._resume, name, prepare, most, values)))
                    prepare, path.times[0], output.steps = (
                        partial(_Tracer.restore, checkpoint=frame.save()),
                        solver.t,
                        0,
                    )
                elif output.steps == solver.capacity:
                    path = frame.make_room(min(2 * output.steps, most), path)
                reason = frame.step("trace")
                if reason == FAILED:
                    status, end = -1, solver.t
                elif reason == PAUSED:
                    last = Path(path.times[output.steps - 1 :][:2], path.coefficients[output.steps - 1 :][:1])
                    if (stop := self._handle_events(last, frame.levels, events, values)) is not None:
                        status, end = 1, stop
            path = Path(path.times[: output.steps + 1], path.coefficients[: output.steps])
            frame.capacity = max(_FIRST_CAPACITY, output.steps + output.steps // 4)
            counts = solver.nfev, solver.njev, solver.nlu
            return Solution([*windows, Window(end, lambda: path)], end, status, counts, frame.peaks.copy(), events)

    def _resume(self, name: str, prepare: Callable[[_Tracer], None], steps: int, values: Sequence[Any]) -> Path:
        with self._frames[name].lend(values) as frame:
            prepare(frame)
            path = frame.make_room(steps)
            while frame.solver.output.steps < steps and frame.step("trace") != FAILED:
                pass
            return path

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


def _states_at(path: Path, times: np.ndarray) -> np.ndarray:
    states = np.empty((len(times), path.coefficients.shape[2]))
    with _READERS.lend(()) as frame:
        path.show(frame, frame.solver.output)
        frame.borrow(frame.solver, stops=np.ascontiguousarray(times), table=states)
        frame.solver.count = len(times)
        frame.run("states_at")
    return states
