"""One gradient of an ODE's solution in many values, at a cost that does not grow with their number.

The state is solved forwards and kept as an interpolant, since solving it backwards is unstable. Its cotangent is then
solved backwards, with a step at each output time, and the cotangents of the values are integrated beside it.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import compress
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import integrate, sparse

from autodiff.solvers.slopes import Linearized
from gradients import Op
from gradients.op import Flags
from gradients.traced import Array, spec_of

if TYPE_CHECKING:
    from autodiff.solvers.flow import Flow

_FLOOR = 1e-3  # A cotangent is followed at the relative tolerance down to this fraction of its natural size.


class _Adjoint:
    """For the `needed` values after the first two, which are the initial time and state."""

    def __init__(self, flow: Flow, needed: Flags, values: Sequence[Any]) -> None:
        def pulled(t: Array, y: Array, weights: Array, *values: Any) -> Array:
            call = Linearized(flow.rate, [t, y, *values], [False, True, False, False, *needed])
            return np.concatenate([-c.reshape(-1) for c in call.pull(weights)])

        self.flow, self.values, self.method = flow, values, flow.method
        self.moved = list(compress(values[2:], needed))
        self.rates = flow.rate.derived(("adjoint", needed), pulled, [values[0], flow.state, flow.state, *values]).plain

    def _solve(self, f: Any, jacobian: Any, span: Any, start: np.ndarray, atol: Any, dense: bool) -> Any:
        method = self.method
        options = {"max_step": method.options.get("max_step") or method.options.get("hmax") or np.inf}
        name = "Radau" if method.name == "LSODA" else method.name  # LSODA takes no sparse Jacobian.
        if name in ("Radau", "BDF"):
            options["jac"] = jacobian
        method.require_finite(f(span[0], start))
        result = integrate.solve_ivp(
            f, span, start, name, None if dense else span[1:], dense, rtol=np.min(method.rtol), atol=atol, **options
        )
        if not (result.success and np.all(np.isfinite(result.y))):
            raise method.failure("they are not finite." if result.success else result.message)
        return result

    def along(self, times: np.ndarray, states: np.ndarray, g: np.ndarray) -> np.ndarray:
        """The cotangents of the initial state and the values, from `times` that lead away from the initial one."""
        flow, values, method, size = self.flow, self.values, self.method, self.flow.state.size
        forward = self._solve(
            lambda t, y: np.array(flow.rate.plain(np.float64(t), y, *values)),
            lambda t, y: flow.jacobian(t, y, values),
            (values[0], times[-1]),
            values[1],
            method.floor(),
            dense=True,
        )
        path, sizes = forward.sol, np.max(np.abs(forward.y), axis=1) + method.floor()
        method.require_agreement(path(times).T, states, sizes)
        scales = np.concatenate([sizes, *[np.maximum(np.abs(x).reshape(-1), 1) for x in self.moved]])
        atol = _FLOOR * np.min(method.rtol) * np.max(np.abs(g) * sizes) / scales
        rest = sparse.csc_array((len(scales) - size,) * 2)
        total = np.zeros(len(scales))
        for time, earlier, weights in zip(times[::-1], [*times[-2::-1], values[0]], g[::-1]):
            total[:size] += weights
            if earlier != time:
                total = self._solve(
                    lambda t, z: self.rates(np.float64(t), path(t), z[:size], *values),
                    lambda t, z: sparse.block_diag(
                        [sparse.csc_array(-flow.jacobian(t, path(t), values).T), rest], "csc"
                    ),
                    (time, earlier),
                    total,
                    atol,
                    dense=False,
                ).y[:, 0]
        return total


def pull_back(flow: Flow, needed: Flags, g: Array, times: Array, states: Array, values: Sequence[Any]) -> list[Any]:
    """The cotangent of each of `values`, or None. All are real, and nothing may differentiate the result."""
    likes = [spec_of(x) for x in compress(values, [True, True, *needed[2:]])]

    def evaluate(g: np.ndarray, times: np.ndarray, states: np.ndarray, *values: Any) -> tuple[Any, ...]:
        adjoint, elapsed = _Adjoint(flow, needed[2:], values), times - values[0]
        total = np.zeros(sum(x.size for x in likes[1:]))
        total[: flow.state.size] = g[elapsed == 0].sum(axis=0)
        order = np.argsort(np.abs(elapsed))
        with np.errstate(all="ignore"):
            for sign in (1, -1):
                rows = order[(sign * elapsed[order] > 0) & np.any(g[order] != 0, axis=1)]
                if len(rows):
                    total += adjoint.along(times[rows], states[rows], g[rows])
        parts = np.split(total, np.cumsum([x.size for x in likes[1:-1]], dtype=int))
        of_start = -parts[0] @ flow.rate.plain(values[0], values[1], *values)
        return tuple(np.asarray(c, x.dtype).reshape(x.shape)[()] for c, x in zip([of_start, *parts], likes))

    op = Op(f"{flow.method.solver} (its adjoint)", evaluate, infer=lambda *_: tuple(likes), multiple=True)
    of_start, of_state, *others = op(g, times, states, *values)
    supply = iter(others)
    return [of_start, of_state, *[next(supply) if flag else None for flag in needed[2:]]]
