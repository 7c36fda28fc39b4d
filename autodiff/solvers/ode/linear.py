"""The derivatives of a solution, as linear ODEs along its path: tangents forwards, and the adjoint backwards.

Both land on every step of the path, and on what the survey adds. Their absolute tolerances come from a guess at their
size. If they turn out smaller than that, they are solved again.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from typing import Any

import numpy as np

from autodiff.solvers.machine.frames import Frames
from autodiff.solvers.machine.paths import Path
from autodiff.solvers.machine.records import FAILED, FINISHED
from autodiff.solvers.ode.solving import Method
from autodiff.solvers.ode.stepping import IMPLICIT, Stepper, System
from autodiff.solvers.slopes import Linearized, direction_count, in_directions, magnitudes, tangents_of
from autodiff.solvers.survey import Jump, Survey
from gradients import Error, Spec
from gradients.op import Flags
from gradients.traced import Array

_GUESS = 1e-3  # Of the size that the units suggest. It is low, so that one solve is nearly always enough.
_MOST_SOLVES = 3
_FIRST_BUDGET, _BUDGET_PER_STOP = 1_000_000, 10_000  # Evaluations of the rate.
_FLOAT = np.dtype(float)


@dataclasses.dataclass
class Course:
    """What a derivative follows. `stops` ends where the solve did. `atol` and `sizes` are the state's, and positive."""

    stepper: str
    path: Path
    stops: np.ndarray
    jumps: list[Jump]
    atol: np.ndarray
    sizes: np.ndarray
    values: Sequence[Any]


class Linearisation:
    """Of a `system` in its initial state, and in the directions of the `needed` values."""

    def __init__(self, system: System, method: Method, needed: Flags, likes: Sequence[Spec]) -> None:
        self.system, self.method, self.needed, self.likes = system, method, needed, likes
        self.moved = list(compress(likes, needed))
        self.count, self.rtol = direction_count(self.moved), float(np.min(method.rtol))
        self.survey = Survey(system.rate, system.size, system.size, needed, likes, method.solver)
        self._state = Spec((system.size,), _FLOAT)
        self._frames: dict[tuple[str, int], Frames[Stepper]] = {}

    def tangent_rates(self, t: Array, y: Array, slopes: Array, directions: Array, *values: Any) -> Array:
        call = Linearized(self.system.rate, [t, y, *values], [False, True, *self.needed])
        return call.push([slopes.reshape(len(directions), -1), *tangents_of(directions, self.moved)])

    def _adjoint_rates(self, t: Array, y: Array, weights: Array, *values: Any) -> Array:
        return in_directions(Linearized(self.system.rate, [t, y, *values], [False, True, *self.needed]).pull(-weights))

    def _frame(self, stepper: str, copies: int, given: Sequence[Any]) -> Stepper:
        """For so many tangents, whose directions are the first of `given`. With none, for the adjoint."""
        size, rate = self.system.size, self.system.rate
        active = size * max(copies, 1)
        frame = Stepper(stepper, size, active if copies else size + self.count, active, given, is_derivative=True)
        inputs = [frame.time, frame.state, frame.vector, *frame.values]
        kernel = rate.derived((copies, self.needed), self.tangent_rates if copies else self._adjoint_rates, inputs)
        frame.bind("rate", kernel, inputs, len(frame.y))
        frame.set_rtol(self.rtol)
        frame.solver.max_step, frame.solver.adds_rows = np.inf, not copies
        if stepper in IMPLICIT:
            skipped = min(copies, 1)
            self.system.jacobian(given[skipped:]).install(frame, frame.values[skipped:], is_adjoint=not copies)
        return frame

    def _lend(self, course: Course, copies: int, given: Sequence[Any]) -> Any:
        key = "Radau" if course.stepper in IMPLICIT else course.stepper, copies
        if key not in self._frames:
            self._frames[key] = Frames(partial(self._frame, *key))
        return self._frames[key].lend(given)

    def _follow(
        self,
        frame: Stepper,
        course: Course,
        times: np.ndarray,
        table: np.ndarray,
        cross: Callable[[Jump], None],
        budget: int,
    ) -> bool:
        """From `frame.y` along the course, as far as `times` need. Returns whether that could be done."""
        solver, sign, is_adjoint = frame.solver, course.path.direction, frame.solver.adds_rows
        everything = np.concatenate([times, course.stops])
        order = (sign * everything).argsort(kind="stable")
        order = order[: np.flatnonzero(order < len(times))[-1] + 1]
        stops, rows = everything[order], np.where(order < len(times), order, -1)
        # An output at a jump's time comes before the jump.
        places = (
            np.searchsorted(sign * stops, [sign * jump.time for jump in course.jumps], "right") if course.jumps else ()
        )
        breaks = [(int(place), jump) for place, jump in zip(places, course.jumps) if place < len(stops)]
        if is_adjoint:
            stops, rows = stops[::-1].copy(), rows[::-1].copy()
            breaks = [(len(stops) - place + 1, jump) for place, jump in reversed(breaks)]
        course.path.show(frame, solver.path)
        frame.borrow(solver, stops=stops, rows=rows, table=table)
        frame.start(stops[0], -sign if is_adjoint else sign, abs(stops[-1] - stops[0]))
        frame.peaks[:] = 0
        for solver.count, jump in [*breaks, (len(stops), None)]:
            while (status := frame.step("follow")) != FINISHED:
                if status == FAILED or solver.nfev > budget:
                    return False
            if jump:
                cross(jump)
                solver.is_stale = True
        return bool(np.isfinite(frame.y).all())

    def _failure(self) -> Error:
        return Error(
            f"The sensitivity equations of {self.method.solver} could not be solved: they are not finite, or need "
            "ever smaller steps.",
            "see that the right-hand side has finite derivatives along the solution, and use a stiff method if needed.",
        )

    def _with_own_sizes(self, frame: Stepper, course: Course, attempt: Callable[[Any, int], Any]) -> np.ndarray:
        """`attempt(factor, budget)` gives a result, and its size over the guess with that `factor`, or None."""
        factor, found, budget = 1.0, None, _FIRST_BUDGET + _BUDGET_PER_STOP * len(course.stops)
        for _ in range(_MOST_SOLVES):
            if (outcome := attempt(factor, budget)) is None:
                break  # After a first success, this is what rounding errors look like when they are all there is.
            found, ratio = outcome
            is_small = (ratio < 1) & (ratio > 0)
            if not is_small.any():
                break
            factor, budget = factor * np.where(is_small, np.maximum(ratio / 10, 1e-30), 1), 30 * frame.solver.nfev
        if found is None:
            raise self._failure()
        return found

    def _units(self, course: Course) -> np.ndarray:
        """How far each direction goes before it matters, as far as its value can say."""
        sizes = magnitudes(list(compress(course.values, self.needed)))
        sizes[sizes == 0] = 1
        return sizes

    def push(self, course: Course, times: np.ndarray, initial: np.ndarray, directions: np.ndarray) -> np.ndarray:
        """The slopes at `times`, with a row for each row of `initial` slopes and of `directions`."""
        reach = np.abs(np.concatenate([initial / course.sizes, directions / self._units(course)], axis=1))
        guess = _GUESS * reach.max(axis=1) + 1e-200
        with self._lend(course, len(initial), [directions, *course.values]) as frame:
            slopes, atol, peaks = (x.reshape(initial.shape) for x in (frame.y, frame.atol, frame.peaks))

            def cross(jump: Jump) -> None:
                slopes[:] += np.outer(slopes @ jump.of_state + directions @ jump.of_values, jump.drop)

            def attempt(factor: Any, budget: int) -> Any:
                slopes[:], atol[:] = initial, (guess * factor)[:, None] * course.atol
                table = np.empty((len(times), *initial.shape))
                if self._follow(frame, course, times, table, cross, budget):
                    return table, (peaks / course.sizes).max(axis=1) / (guess * factor)

            return self._with_own_sizes(frame, course, attempt)

    def pull(self, course: Course, times: np.ndarray, weights: np.ndarray, wants_state: bool) -> np.ndarray:
        """The cotangents of the initial state and then of the directions, from `weights` on the states at `times`."""
        size, units = self.system.size, np.concatenate([course.sizes, self._units(course)])
        guess = _GUESS * (np.abs(weights).max(axis=0) * course.sizes).max() / units
        edges = np.cumsum([0, size, *[direction_count([x]) for x in self.moved if x.size]])[:-1]
        with self._lend(course, 0, course.values) as frame:
            total = frame.y

            def cross(jump: Jump) -> None:
                total[:] += (total[:size] @ jump.drop) * np.concatenate([jump.of_state, jump.of_values])

            def attempt(factor: Any, budget: int) -> Any:
                total[:], frame.atol[:] = 0, guess * (self.rtol * factor)
                if self._follow(frame, course, times, np.ascontiguousarray(weights), cross, budget):
                    frame.peaks[:size] = np.abs(total[:size]) * wants_state
                    ratios = np.maximum.reduceat(frame.peaks / guess, edges) / factor
                    return total.copy(), ratios[ratios > 0].min(initial=1)

            return self._with_own_sizes(frame, course, attempt)
