"""The derivatives of a solution, as linear ODEs along its path: tangents forwards, and the adjoint backwards.

Both land on every step of the path, and on what the survey adds. Their absolute tolerances come from a guess at their
size. If they turn out smaller than that, they are solved again.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from itertools import compress
from typing import Any

import numpy as np

from autodiff.solvers.attached import Unresolved
from autodiff.solvers.machine.frames import Frames
from autodiff.solvers.machine.paths import Path
from autodiff.solvers.machine.records import FAILED, FINISHED
from autodiff.solvers.ode.solving import Method
from autodiff.solvers.ode.stepping import IMPLICIT, Stepper, System
from autodiff.solvers.slopes import Linearized, direction_count, in_directions, magnitudes, tangents_of
from autodiff.solvers.survey import Jump, Survey
from autodiff.tensor.batched import map_batch
from gradients import Error, Spec
from gradients.op import Flags
from gradients.traced import Array

_GUESS = 3e-2  # Of the size that the units suggest. It is low, so that one solve is nearly always enough.
_TOO_SMALL = 0.1  # Of the guess.
_MOST_SOLVES = 3
_BATCH = 48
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


class _Follower(Stepper):
    allowance: float
    integrals: np.ndarray
    """The adjoint's cotangents of the directions."""


class Linearisation:
    """Of a `system` in its initial state, and in the directions of the `needed` values."""

    def __init__(self, system: System, method: Method, needed: Flags, likes: Sequence[Spec]) -> None:
        self.system, self.method, self.needed, self.likes = system, method, needed, likes
        self.moved = list(compress(likes, needed))
        self.count, self.rtol = direction_count(self.moved), float(np.min(method.rtol))
        self.survey = Survey(system.rate, system.size, system.size, needed, likes, method.solver)
        self._state = Spec((system.size,), _FLOAT)
        self._frames: dict[tuple[str, int], Frames[_Follower]] = {}
        self._edges = np.cumsum([0, *[direction_count([x]) for x in self.moved if x.size]])[:-1]
        # With far more integrals than states, as in a network, summing many points at once is a matrix product.
        has_many = system.rate.graph is not None and self.count > max(4 * system.size, 200)
        self._signs = np.random.default_rng(0).choice([-1, 1], self.count) / self.count**0.5 if has_many else None

    @cached_property
    def saturated(self) -> Linearisation | None:
        rate = self.system.rate.saturated
        return Linearisation(System(rate, self.system.size), self.method, self.needed, self.likes) if rate else None

    def tangent_rates(self, t: Array, y: Array, slopes: Array, directions: Array, *values: Any) -> Array:
        call = Linearized(self.system.rate, [t, y, *values], [False, True, *self.needed])
        return call.push([slopes.reshape(len(directions), -1), *tangents_of(directions, self.moved)])

    def _adjoint_rates(self, t: Array, y: Array, weights: Array, *values: Any) -> Array:
        return in_directions(Linearized(self.system.rate, [t, y, *values], [False, True, *self.needed]).pull(-weights))

    def _probed_rates(self, t: Array, y: Array, weights: Array, probe: Array, *values: Any) -> Array:
        """Of the adjoint, and of one sum of all the integrals, whose error stands for theirs."""
        of_state = Linearized(self.system.rate, [t, y, *values], [False, True, *[False] * len(values)]).pull(-weights)[
            0
        ]
        call = Linearized(self.system.rate, [t, y, *values], [False, False, *self.needed])
        return np.append(of_state, call.push(tangents_of(probe[None], self.moved))[0] @ -weights)

    def _summed_rates(self, times: Array, states: Array, weights: Array, *values: Any) -> Array:
        def rates(*values: Any) -> Array:
            return map_batch(lambda row: [self.system.rate(*row, *values)], [times, states], len(times))[0]

        return in_directions(Linearized(rates, values, self.needed).pull(-weights))

    def _frame(self, stepper: str, copies: int, given: Sequence[Any]) -> _Follower:
        """For so many tangents, or with none for the adjoint. `given` are any directions, and then the values."""
        size, rate, skipped = self.system.size, self.system.rate, len(given) - len(self.likes)
        active, is_batched = size * max(copies, 1), not copies and skipped > 0
        frame = _Follower(
            stepper, size, active + (0 if copies else 1 if is_batched else self.count), active, given, True
        )
        inputs, values = [frame.time, frame.state, frame.vector, *frame.values], frame.values[skipped:]
        build = self.tangent_rates if copies else self._probed_rates if is_batched else self._adjoint_rates
        frame.bind("rate", rate.derived((copies, is_batched, self.needed), build, inputs), inputs, len(frame.y))
        # Radau's estimate is of order 3 and its error of order 5, which Hairer's own code allows for in this way.
        frame.allowance = max(1, 0.1 * self.rtol ** (-1 / 3)) if stepper == "Radau" else 1
        frame.set_rtol(self.rtol * frame.allowance)
        frame.solver.max_step, frame.solver.adds_rows, frame.integrals = np.inf, not copies, frame.y[size:]
        if stepper in IMPLICIT:
            self.system.jacobian(given[skipped:]).install(frame, values, is_adjoint=not copies)
        if is_batched:
            samples, shapes = frame.solver.samples, {"times": (), "states": (size,), "weights": (size,)}
            inputs = [*[frame.allocate(samples, name, _BATCH, *shape) for name, shape in shapes.items()], *values]
            frame.bind(
                "samples.integrand",
                rate.derived(("summed", self.needed), self._summed_rates, inputs),
                inputs,
                self.count,
            )
            samples.capacity, frame.integrals = _BATCH, frame.allocate(samples, "total", self.count)
        return frame

    def _lend(self, stepper: str, copies: int, given: Sequence[Any]) -> Any:
        if (stepper, copies) not in self._frames:
            self._frames[stepper, copies] = Frames(partial(self._frame, stepper, copies))
        return self._frames[stepper, copies].lend(given)

    def _stepper(self, course: Course, times: np.ndarray) -> str:
        """BDF would start afresh at each output. With outputs far denser than the steps, a high order is wasted."""
        is_dense = course.stepper == "DOP853" and len(times) > 4 * len(course.stops) and self.rtol >= 1e-9
        return "Radau" if course.stepper in IMPLICIT else "RK45" if is_dense else course.stepper

    def _follow(
        self,
        frame: _Follower,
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
        frame.atol *= frame.allowance
        for solver.count, jump in [*breaks, (len(stops), None)]:
            while (status := frame.step("follow")) != FINISHED:
                if status == FAILED or solver.nfev > budget:
                    return False
            if jump:
                cross(jump)
                solver.is_stale = True
        return bool(np.isfinite(frame.y).all())

    def _failure(self) -> Error:
        return Unresolved(
            f"The sensitivity equations of {self.method.solver} could not be solved: they are not finite, or need "
            "ever smaller steps.",
            "see that the right-hand side has finite derivatives along the solution, and use a stiff method if needed.",
        )

    def _with_own_sizes(self, frame: Stepper, course: Course, attempt: Callable[[Any, int], Any]) -> np.ndarray:
        """`attempt(factor, budget)` gives a result, and its size over the guess with that `factor`, or None."""
        factor: Any = 1.0
        found, budget = None, _FIRST_BUDGET + _BUDGET_PER_STOP * len(course.stops)
        for _ in range(_MOST_SOLVES):
            if (outcome := attempt(factor, budget)) is None:
                break  # After a first success, this is what rounding errors look like when they are all there is.
            found, ratio = outcome
            is_small = (ratio < _TOO_SMALL) & (ratio > 0)
            if not is_small.any():
                break
            factor, budget = factor * np.where(is_small, np.maximum(ratio / 2, 1e-30), 1), 30 * frame.solver.nfev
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
        with self._lend(self._stepper(course, times), len(initial), [directions, *course.values]) as frame:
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
        size, stepper, units = self.system.size, self._stepper(course, times), self._units(course)
        guess = _GUESS * (np.abs(weights).max(axis=0) * course.sizes).max()
        is_batched, weights = self._signs is not None and stepper != "Radau", np.ascontiguousarray(weights)
        with self._lend(stepper, 0, [units * self._signs, *course.values] if is_batched else course.values) as frame:
            state, integrals = frame.y[:size], frame.integrals

            def cross(jump: Jump) -> None:
                weight = state @ jump.drop
                state[:] += weight * jump.of_state
                integrals[:] += weight * jump.of_values

            def attempt(factor: Any, budget: int) -> Any:
                frame.y[:] = integrals[:] = frame.solver.samples.count = 0
                tolerance = guess * self.rtol * factor
                frame.atol[:size], frame.atol[size:] = (
                    tolerance / course.sizes,
                    tolerance / (1 if is_batched else units),
                )
                if self._follow(frame, course, times, weights, cross, budget):
                    if is_batched:
                        frame.run("sum_samples")
                    sizes = np.maximum.reduceat(np.abs(integrals) * units, self._edges).tolist() if self.count else []
                    sizes += [(np.abs(state) * course.sizes).max()] * wants_state
                    if math.isfinite(sum(sizes)):
                        return np.concatenate([state, integrals]), np.float64(
                            min(filter(None, sizes), default=0) / (guess * factor)
                        )

            return self._with_own_sizes(frame, course, attempt)
