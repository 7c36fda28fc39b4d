"""The derivatives of an ODE's solution, from its sensitivity equations.

The state and its slopes are integrated together, with the user's method and under the user's tolerances. That is an
ODE like the first, so the rule holds to any order. A derivative in an output time is the right-hand side there.
A first-order gradient in many values takes the `adjoint` route instead.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import numpy as np

from autodiff.solvers import adjoint
from autodiff.solvers.attached import Pull, attach, like_first
from autodiff.solvers.kernels import Kernel
from autodiff.solvers.method import Method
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
from autodiff.tensor.value import innermost
from gradients import Error, Op, Spec
from gradients.base.arithmetic import cast
from gradients.op import Flags
from gradients.traced import Array, is_complex, may_vary, spec_of

_TIME = np.float64(0)
_MOST_ENTRIES = 2**26
_WORTH_ADJOINT = 2**12


def _agree(found: np.ndarray, given: np.ndarray, method: Method) -> np.ndarray:
    method.require_agreement(found[:, 0], given, np.max(np.abs(given), axis=0))
    return found


_agreeing = Op("solver check", _agree, infer=like_first, differentiable=False)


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

    def jacobian(self, t: Any, y: Any, values: Sequence[Any]) -> np.ndarray:
        """Of the rates, in the user's own part of the state."""

        def build(t: Array, y: Array, *values: Any) -> Array:
            call = Linearized(self.rate, [t, y, *values], [False, True, *[False] * len(values)])
            size = y.shape[-1]
            return call.push([np.eye(size, y.size, dtype=y.dtype).reshape(size, *y.shape)]).reshape(size, -1).T

        t = np.float64(t)
        found = self.rate.derived("jacobian", build, [t, y, *values]).plain(t, y, *values)
        return np.nan_to_num(found, posinf=0, neginf=0)  # It only steers an implicit method's iterations.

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
                        lambda t, y: (base if y.ndim == 1 else self).jacobian(t, y, values),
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
            found = _agreeing(found, states, method=method)
        return np.moveaxis(wider.attached(found, times, values)[:, 1:], 1, 0)

    def _rates(self, times: Array, states: Array, values: Sequence[Any]) -> Array:
        if self.rate.graph is None:
            return np.stack([self.rate(t, y, *values) for t, y in zip(times, states)])
        return map_batch(lambda row: [self.rate(*row, *values)], [times, states], len(times))[0]

    def _suits_adjoint(self, needed: Flags, moved: Sequence[Any]) -> bool:
        count = direction_count(moved)
        if self.base or count * max(count, self.state.size) <= _WORTH_ADJOINT:
            return False
        return not any(map(is_complex, [self.state, *moved])) and not self.rate.may_jump([False, True, *needed])

    def _rule(self, needed: Flags, states: Array, operands: Sequence[Any]) -> Pull:
        times, *values = operands
        rates = self._rates(times, states, values) if needed[0] else None
        moved = list(compress(values, needed[1:]))
        slopes = functools.cache(lambda: self._slopes(needed[1:], states, times, values))
        has_adjoint = self._suits_adjoint(needed[1:], moved)
        if moved and not has_adjoint:
            slopes()

        def pull(g: Array) -> list[Any]:
            of_times = None if rates is None else np.sum(np.real(g * rates).reshape(len(times), -1), axis=1)
            if not moved:
                return [of_times, *[None] * len(values)]
            if has_adjoint and innermost(g).shape == g.shape and not any(map(may_vary, [g, *operands])):
                return [of_times, *adjoint.pull_back(self, needed[1:], g, times, states, values)]
            return [of_times, *cotangents(g, slopes(), needed[1:], values)]

        return pull


def initial_value(state: Spec) -> Callable[..., Array]:
    return lambda t0, y0, *others: cast(y0, state.dtype)
