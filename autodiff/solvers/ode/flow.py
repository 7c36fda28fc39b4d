"""The rule for the states of an ODE at given times.

A first derivative in many values is a pair of linear ops, the adjoint and the tangent, each the transpose of the other.
Otherwise the slopes in all directions are solved at once. The state and its slopes together obey an ODE like the
first, so that rule holds to any order. A derivative in an output time is the rate there.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from autodiff.solvers.attached import Pull, Unresolved, attach, provided
from autodiff.solvers.batches import SolverOp
from autodiff.solvers.ode.courses import Courses
from autodiff.solvers.ode.linear import Linearisation
from autodiff.solvers.ode.solving import Method, Solution, Solver
from autodiff.solvers.ode.stepping import IMPLICIT, TIME, System
from autodiff.solvers.slopes import cotangents, direction_count, from_directions
from autodiff.tensor.batched import Batched, map_batch
from autodiff.tensor.value import Layer
from gradients import Error, Op, Spec
from gradients.base.arithmetic import stop_gradient
from gradients.op import Flags
from gradients.traced import Array, may_vary, spec_of

_MOST_ENTRIES = 2**26
# Up to so many directions, tangents cost less than the adjoint, which has a fast transient to resolve at each output.
_FEW, _FEW_IF_STIFF, _FEW_ENTRIES = 6, 24, 32
_MOST_DISAGREEMENT = 0.1
_KEPT_BYTES = 64 << 20
_FLOAT = np.dtype(float)


class Problem(NamedTuple):
    """The operands of a solve, which the rate's values follow. No derivative depends on the last three."""

    t0: Array
    y0: Array
    end: Array
    atol: Array
    is_stiff: Array


_OWN = len(Problem._fields)


class Recent:
    """Solutions that a value's op has found, for the ops of the same call that need them too.

    Solving again would give the same bits, so a result never depends on what is found here.
    """

    def __init__(self) -> None:
        self._found: dict[tuple[bytes, ...], Solution] = {}
        self._bytes, self._lock = 0, threading.Lock()

    def put(self, operands: Sequence[Any], solution: Solution) -> None:
        key = tuple([x.tobytes() for x in operands])
        with self._lock:
            self._drop(key)
            while self._found and self._bytes > _KEPT_BYTES:
                self._drop(next(iter(self._found)))
            self._found[key] = solution
            self._bytes += self._size(key)

    def get(self, operands: Sequence[Any], keep: bool) -> Solution | None:
        key = tuple([x.tobytes() for x in operands])
        with self._lock:
            return self._found.get(key) if keep else self._drop(key)

    def _size(self, key: tuple[bytes, ...]) -> int:
        return 2 * self._found[key].windows[-1].path().coefficients.nbytes + sum(map(len, key)) + 10_000

    def _drop(self, key: tuple[bytes, ...]) -> Solution | None:
        self._bytes -= self._size(key) if key in self._found else 0
        return self._found.pop(key, None)


def _is_batch(x: Any) -> bool:
    while isinstance(x, Layer) and type(x) is not Batched:
        x = x.data
    return type(x) is Batched


class Flow:
    """Operands are `(times, *problem, *values)`. With `is_own`, the states come from the same stepper as the path."""

    def __init__(self, system: System, method: Method, count: int, is_own: bool = False) -> None:
        self.system, self.method, self.is_own = system, method, is_own
        self.solver, self.recent = Solver(system, method, count), Recent()
        self.is_differentiated = False
        self._linearisations: dict[Flags, Linearisation] = {}

    def attached(self, states: Array, times: Array, operands: Sequence[Any]) -> Array:
        return attach(states, times, *operands, rule=self._rule, lasting=self.system.rate.lasting)

    def solve(self, operands: Sequence[Any], max_step: float = np.inf) -> Solution:
        t0, y0, end, atol, is_stiff = operands[:_OWN]
        return self.solver.solve(self.method.stepper(is_stiff), t0, end, y0, atol, operands[_OWN:], max_step)

    def _agrees(self, solution: Solution, times: np.ndarray, states: np.ndarray, atol: np.ndarray) -> bool:
        allowed = _MOST_DISAGREEMENT * solution.peaks + 1e3 * atol
        return bool(np.all(np.abs(solution.states_at(times) - states) <= allowed))

    def _solution(self, states: np.ndarray, times: np.ndarray, operands: Sequence[Any]) -> Solution:
        """The path of the solution that the user got. Another method may have met a pulse that ours misses."""
        t0, _, end, atol, _ = operands[:_OWN]
        solution = self.recent.get(operands, keep=not self.system.rate.native) or self.solve(operands)
        for steps in (100, 3000, 0):
            if solution.status == 0 and (self.is_own or self._agrees(solution, times, states, atol)):
                return solution
            if solution.status or not steps:
                break
            solution = self.solve(operands, abs(end - t0) / steps)
        raise Error(
            f"{self.method.solver} did not converge: solved again with other steps, the ODE has another solution or "
            "one that is not finite.",
            "tighten rtol and atol, and limit the step size if the right-hand side has short pulses.",
        )

    def _along(self, linear: Linearisation, fixed: Sequence[Any], solve: Callable[[Courses], Any]) -> Any:
        """`fixed` are the states, their times and the operands."""
        states, times, t0, y0, end, atol, is_stiff, *values = fixed
        solution, stepper = self._solution(states, times, fixed[2:]), self.method.stepper(is_stiff)
        # A state that lies wholly under its absolute tolerance is too rough to linearise about.
        while 0 < (excess := (self.method.rtol * solution.peaks / (atol + 1e-300)).max()) < 0.1:
            atol = atol * excess
            solution = self.solve([t0, y0, end, atol, is_stiff, *values])
        try:
            return solve(Courses(linear, solution, stepper, atol, values))
        except Unresolved:
            if not linear.saturated:
                raise
        return solve(Courses(linear.saturated, solution, stepper, atol, values))

    def _linearisation(self, needed: Flags, values: Sequence[Any]) -> Linearisation:
        if needed not in self._linearisations:
            self._linearisations[needed] = Linearisation(self.system, self.method, needed, list(map(spec_of, values)))
        return self._linearisations[needed]

    def _op(self, name: str, evaluate: Any, *specs: Spec, pullback: Any) -> Op:
        return SolverOp(f"{self.method.solver} ({name})", np.errstate(all="ignore")(evaluate), specs, pullback)

    def _pushed(
        self, linear: Linearisation, initial: Array, directions: Array, fixed: Sequence[Any], pullback: Any = None
    ) -> Any:
        """The slopes, and whether a jump moved. `fixed` are the states and then the operands."""

        def evaluate(initial: np.ndarray, directions: np.ndarray, *fixed: Any) -> Any:
            return self._along(linear, fixed, lambda courses: courses.push(fixed[1], initial, directions))

        specs = Spec((len(fixed[1]), *initial.shape), _FLOAT), Spec((), np.dtype(bool))
        return self._op("its slopes", evaluate, *specs, pullback=pullback)(initial, directions, *fixed)

    def _adjoint(self, linear: Linearisation, wants_state: bool, g: Array, fixed: Sequence[Any]) -> Array:
        """The cotangents of the initial state and the directions. Its own derivative is taken only in `g`."""
        size, nothing = self.system.size, [None] * (1 + len(fixed))

        def evaluate(g: np.ndarray, *fixed: Any) -> Any:
            if not g.any():
                return (np.zeros(size + linear.count),)
            return (self._along(linear, fixed, lambda courses: courses.pull(fixed[1], g, wants_state)),)

        def push(tangents: Sequence[Array], needed: Flags, operands: Sequence[Any], out: Any) -> list[Any]:
            def pull(g: Sequence[Array], needed: Flags, operands: Sequence[Any], out: Any) -> list[Any]:
                return [*np.split(self._adjoint(linear, True, g[0][:, 0], operands[2:])[None], [size], 1), *nothing[1:]]

            slopes, _ = self._pushed(linear, tangents[0][None, :size], tangents[0][None, size:], operands[1:], pull)
            return [slopes[:, 0], *nothing[1:]]

        return self._op("its adjoint", evaluate, Spec((size + linear.count,), _FLOAT), pullback=push)(g, *fixed)[0]

    def _slopes(self, linear: Linearisation, needed: Flags, states: Array, operands: Sequence[Any]) -> Array:
        """In each direction of the needed ones among `t0`, `y0` and the values."""
        times, t0, y0, end, atol, is_stiff, *values = operands
        size, skipped = self.system.size, needed[0] + needed[1] * self.system.size
        count = skipped + linear.count
        if count * max(count, size) > _MOST_ENTRIES:
            raise Error(
                f"The sensitivities of {size:,} states to {count:,} values are too many to integrate.",
                "pass the few parameters that those values are made from through args, and use them in the function.",
            )
        directions, initial = np.eye(count, linear.count, -skipped), np.eye(count, size, -needed[0]) * needed[1]
        if needed[0]:  # To start later is to start that far back along the solution.
            initial = np.concatenate([-self.system.rate(t0, y0, *values)[None], initial[1:]])
        slopes, has_jump = self._pushed(linear, initial, directions, [states, *operands])
        if any(map(may_vary, operands)):

            def rate(t: Array, state: Array, *values: Any) -> Array:
                y = state[:size]
                return np.append(
                    self.system.rate(t, y, *values), linear.tangent_rates(t, y, state[size:], directions, *values)
                )

            start = np.append(y0, initial)
            kernel = self.system.rate.derived(("wider", needed), rate, [TIME, start, *values])
            wider = Flow(System(kernel, start.size), self.method.repeated(1 + count), len(values))
            sizes = np.max(np.abs(stop_gradient(states)), axis=0) + atol / self.method.rtol + 1e-300
            ratios = np.max(np.abs(slopes) / sizes, axis=(0, 2))
            tolerance = np.append(
                atol, np.outer(np.where(ratios > 0, ratios, 1), np.maximum(atol, 1e-8 * sizes * self.method.rtol))
            )
            both = np.concatenate([stop_gradient(states), slopes.reshape(len(times), -1)], axis=1)
            both = wider.attached(both, times, [t0, start, end, tolerance, is_stiff, *values])
            slopes = provided(
                both[:, size:].reshape(slopes.shape),
                ~has_jump,
                cause=f"The function given to {self.method.solver} jumps at a moving place, so only first "
                "derivatives are taken.",
                fix="stop there, with t_span or a terminal event, and start a second solve.",
            )
        return np.moveaxis(slopes, 1, 0)

    def _rates(self, times: Array, states: Array, values: Sequence[Any]) -> Array:
        rate = self.system.rate
        if rate.graph is None:
            return np.stack([rate(t, y, *values) for t, y in zip(times, states)])
        return map_batch(lambda row: [rate(*row, *values)], [times, states], len(times))[0]

    def _rule(self, needed: Flags, states: Array, operands: Sequence[Any]) -> Pull:
        times, t0, y0, *_ = operands
        values, wanted, size = operands[1 + _OWN :], (*needed[1:3], *needed[1 + _OWN :]), self.system.size
        likes, self.is_differentiated = [t0, y0, *values], True
        rates = self._rates(times, states, values) if needed[0] else None
        linear, count = self._linearisation(wanted[2:], values), direction_count(list(compress(likes, wanted)))
        slopes = functools.cache(lambda: self._slopes(linear, wanted, states, operands))
        few = _FEW_IF_STIFF if self.method.name in (None, *IMPLICIT) else min(_FEW, 1 + _FEW_ENTRIES // size)
        has_adjoint = count > few and self.system.rate.lasting and not any(map(may_vary, operands))
        if count and not has_adjoint:
            slopes()

        def pull(g: Array) -> list[Any]:
            found = [None] * len(likes)
            if has_adjoint and not (
                _is_batch(g) and not _is_batch(states) and count * max(count, size) <= _MOST_ENTRIES
            ):
                total = self._adjoint(linear, wanted[0] or wanted[1], g, [states, *operands])
                of_start = -total[:size] @ self.system.rate(t0, y0, *values) if wanted[0] else None
                found = [
                    of_start,
                    total[:size] if wanted[1] else None,
                    *from_directions(total[size:], wanted[2:], values),
                ]
            elif count:
                found = cotangents(g, slopes(), wanted, likes)
            return [None if rates is None else np.sum(g * rates, axis=1), *found[:2], None, None, None, *found[2:]]

        return pull
