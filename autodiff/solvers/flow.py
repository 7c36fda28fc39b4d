"""The derivatives of an ODE's solution, from its sensitivity equations.

The state and its slopes are integrated together, with the user's method and under the user's tolerances. That is an
ODE like the first, so the rule holds to any order. A derivative in an output time is the right-hand side there.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import numpy as np
from scipy import integrate, sparse

from autodiff.solvers.attached import Pull, attach, demanded
from autodiff.solvers.kernels import Kernel
from autodiff.solvers.slopes import (
    TIGHT,
    Difference,
    Linearized,
    basis,
    cotangents,
    direction_count,
    magnitudes,
    moving_jump,
)
from autodiff.tensor.batched import map_batch
from gradients import Error, Op, Spec
from gradients.base.arithmetic import cast, stop_gradient
from gradients.op import Flags
from gradients.traced import Array, spec_of

_TIME = np.float64(0)
_MOST_STEPS = 10**6
_MOST_ENTRIES = 2**28
_MOST_DISAGREEMENT = 0.1


@dataclasses.dataclass(frozen=True)
class Method:
    """How the user asked for the ODE to be solved. `options` are those of `odeint` if `name` is LSODA."""

    solver: str
    name: Any
    rtol: Any
    atol: Any
    options: dict[str, Any]

    def tightened(self, tolerance: float) -> Method:
        factor = min(tolerance / np.min(self.rtol), 1)
        return dataclasses.replace(self, rtol=self.rtol * factor, atol=self.atol * factor)

    def failure(self, why: str) -> Error:
        return Error(
            f"The sensitivity equations of {self.solver} could not be solved: {why}",
            "see that the right-hand side has finite derivatives along the solution, and use a stiff method if needed.",
        )

    def solve(
        self, f: Callable[..., Any], jacobian: Callable[..., Any], times: np.ndarray, start: np.ndarray, scales: Any
    ) -> np.ndarray:
        """The states at strictly monotonic `times`, from `start` at the first. Its last axis is the user's state.

        An implicit method needs only an approximate Jacobian, and gets the user's own for each row of the state.
        """
        shape, size = start.shape, start.shape[-1]
        copies = start.size // size
        atol = np.where(self.atol == 0, 1e-12 * self.rtol, self.atol) * scales
        rtol, atol = (np.broadcast_to(x, shape).reshape(-1) for x in (self.rtol, atol))
        tolerances = {"rtol": rtol if np.ndim(self.rtol) else self.rtol, "atol": atol}

        def rates(t: float, y: np.ndarray) -> np.ndarray:
            return f(np.float64(t), y.reshape(shape)).reshape(-1)

        def block(t: float, y: np.ndarray) -> np.ndarray:
            return np.nan_to_num(jacobian(np.float64(t), y[:size]), posinf=0, neginf=0)

        def bands(t: float, y: np.ndarray) -> np.ndarray:
            rows, columns = np.indices((size, size))
            packed = np.zeros((2 * size - 1, size))
            packed[size - 1 + rows - columns, columns] = block(t, y)
            return np.tile(packed, copies)

        if not np.all(np.isfinite(rates(times[0], start))):  # SciPy's search for a first step would never end.
            raise self.failure("a derivative of the right-hand side is not finite at the start.")
        if self.name == "LSODA":
            options = {"tcrit": times[-1:], **self.options, **tolerances, "mxstep": _MOST_STEPS, "tfirst": True}
            states, report = integrate.odeint(
                rates, start.reshape(-1), times, Dfun=bands, ml=size - 1, mu=size - 1, full_output=True, **options
            )
            success, message = report["message"] == "Integration successful.", report["message"]
        else:
            options = {**self.options, **tolerances}
            if self.name in ("Radau", "BDF"):
                join = np.kron if start.size <= 64 else functools.partial(sparse.kron, format="csc")
                options["jac"] = lambda t, y: join(np.eye(copies), block(t, y))
            result = integrate.solve_ivp(rates, times[[0, -1]], start.reshape(-1), self.name, times, **options)
            states, success, message = np.transpose(result.y), result.success, result.message
        if not (success and np.all(np.isfinite(states))):
            raise self.failure("they are not finite." if success else message)
        return states.reshape(len(times), *shape)


@dataclasses.dataclass(eq=False)
class Flow:
    """The states at `times`, as a function of `(times, *values)`, of which the first is the initial time.

    The state begins as `start(*values)` and changes at the rate `rate(t, state, *values)`. For sensitivities `base` is
    the user's own ODE, and `scales(*values)` turns its absolute tolerance into theirs.
    """

    method: Method
    rate: Kernel
    start: Callable[..., Array]
    state: Spec
    base: Flow | None = None
    scales: Callable[..., Any] = lambda *values: 1.0

    def attached(self, states: Array, times: Array, values: Sequence[Any]) -> Array:
        return attach(states, times, *values, rule=self._rule, lasting=self.rate.lasting)

    def _jacobian(self, t: Any, y: Any, values: Sequence[Any]) -> np.ndarray:
        def build(t: Array, y: Array, *values: Any) -> Array:
            call = Linearized(self.rate, [t, y, *values], [False, True, *[False] * len(values)])
            return call.push([np.eye(len(y), dtype=y.dtype)]).T

        return self.rate.derived("jacobian", build, [t, y, *values]).plain(t, y, *values)

    def run(self, times: np.ndarray, values: Sequence[Any], method: Method) -> np.ndarray:
        """On plain values. The times may come in any order, and on both sides of the initial one."""
        rate, base, origin = self.rate.plain, self.base or self, values[0]
        with np.errstate(all="ignore"):
            start = np.array(self.start(*values))
            states = np.repeat(start[None], len(times), axis=0)
            for sign in (1, -1):
                ahead = sign * (times - origin) > 0
                if ahead.any():
                    stops, places = np.unique(sign * times[ahead], return_inverse=True)
                    states[ahead] = method.solve(
                        lambda t, y: np.array(rate(t, y, *values)),
                        lambda t, y: base._jacobian(t, y, values),
                        np.concatenate([[origin], sign * stops]),
                        start,
                        self.scales(*values),
                    )[1:][places]
        return states

    def _with_slopes(self, needed: Flags, likes: Sequence[Spec]) -> Flow:
        """The flow whose state has this one's as its first row, and the slopes of that as the others."""
        moved = list(compress(likes, needed))
        count = direction_count(moved)
        if count * max(count, self.state.size) > _MOST_ENTRIES:
            raise Error(
                f"The sensitivities of {self.state.size:,} states to {count:,} values are too many to integrate.",
                "pass the few parameters that those values are made from through args, and use them in the function.",
            )
        directions = basis(moved)

        def rate(t: Array, state: Array, *values: Any) -> Array:
            call = Linearized(self.rate, [t, state[0], *values], [False, True, *needed])
            return np.concatenate([call.value[None], call.push([state[1:], *directions])])

        def start(*values: Any) -> Array:
            call = Linearized(self.start, values, needed)
            slopes = call.push(directions)
            if needed[0]:  # To start later is to start that far back along the solution.
                slopes = slopes - np.multiply.outer(directions[0], self.rate(values[0], call.value, *values))
            return np.concatenate([call.value[None], slopes])

        def scales(*values: Any) -> np.ndarray:
            # The slope in a large parameter is small, and must not vanish under the absolute tolerance.
            factors = 1 / np.maximum(np.concatenate([[1], magnitudes(list(compress(values, needed)))]), 1)
            return factors.reshape(-1, *[1] * self.state.ndim) * self.scales(*values)

        state = Spec((1 + count, *self.state.shape), self.state.dtype)
        kernel = self.rate.derived(needed, rate, [_TIME, state, *likes])
        return Flow(self.method, kernel, start, state, self.base or self, scales)

    def _slopes(self, needed: Flags, states: Array, times: Array, values: Sequence[Any]) -> Array:
        wider = self._with_slopes(needed, list(map(spec_of, values)))
        may_jump, method = self.rate.may_jump([False, True, *needed]), self.method

        def evaluate(times: np.ndarray, *values: Any) -> np.ndarray:
            found = wider.run(times, values, method)
            if not may_jump:
                return found
            difference = Difference(lambda *moved: self.run(times, moved, method.tightened(TIGHT)), values, needed)
            if difference.agrees(np.moveaxis(found[:, 1:], 1, 0), np.max(method.rtol), axis=0):
                return found
            found = wider.run(times, values, method.tightened(1e-8))  # Error control is poor across a kink.
            if difference.agrees(np.moveaxis(found[:, 1:], 1, 0), 0, axis=0):
                return found
            raise moving_jump(method.solver, "stop there, with t_span or a terminal event, and start a second solve")

        spec = Spec((len(times), *wider.state.shape), wider.state.dtype)
        found = Op(f"{method.solver} (its slopes)", evaluate, infer=lambda *_: spec, differentiable=False)(
            times, *values
        )
        if self.base is None:
            given = stop_gradient(states)
            allowed = _MOST_DISAGREEMENT * np.max(np.abs(given), axis=0) + 1e3 * np.max(method.atol)
            found = demanded(
                found,
                np.abs(found[:, 0] - given) <= allowed,
                cause=f"{method.solver} did not converge: solved again with other steps, the ODE has another solution.",
                fix="tighten rtol and atol, and limit the step size if the right-hand side has short pulses.",
            )
        return np.moveaxis(wider.attached(found, times, values)[:, 1:], 1, 0)

    def _rates(self, times: Array, states: Array, values: Sequence[Any]) -> Array:
        if self.rate.graph is None:
            return np.stack([self.rate(t, y, *values) for t, y in zip(times, states)])
        return map_batch(lambda row: [self.rate(*row, *values)], [times, states], len(times))[0]

    def _rule(self, needed: Flags, states: Array, operands: Sequence[Any]) -> Pull:
        times, *values = operands
        rates = self._rates(times, states, values) if needed[0] else None
        slopes = self._slopes(needed[1:], states, times, values) if any(needed[1:]) else None

        def pull(g: Array) -> list[Any]:
            of_times = None if rates is None else np.sum(np.real(g * rates).reshape(len(times), -1), axis=1)
            return [of_times, *([None] * len(values) if slopes is None else cotangents(g, slopes, needed[1:], values))]

        return pull


def initial_value(state: Spec) -> Callable[..., Array]:
    return lambda t0, y0, *others: cast(y0, state.dtype)
