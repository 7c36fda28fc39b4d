"""`solve_ivp` as ops of a graph, which step in machine code and never enter SciPy."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import integrate

from autodiff.solvers.batches import SolverOp
from autodiff.solvers.calls import Call
from autodiff.solvers.kernels import Callback
from autodiff.solvers.ode.flow import Flow, Problem, Recent
from autodiff.solvers.ode.solving import Events, Method, Solution, Solver
from autodiff.solvers.ode.stepping import IMPLICIT, TIME
from autodiff.trace.guards.checks import Declined
from gradients import Error, Spec
from gradients.base.arithmetic import cast, stop_gradient
from gradients.private import private
from gradients.traced import Array, is_complex, observe

_IVP = private("scipy.integrate._ivp.ivp")
_ARGUMENTS = {"fun", "t_span", "y0", "method", "t_eval", "dense_output", "events", "vectorized"}
_OPTIONS = {"rtol", "atol", "max_step", "first_step"}
_FLOAT, _INT, _OWN = np.dtype(float), np.dtype(np.int64), len(Problem._fields)


def can_compile(call: Call, method: Method, y0: Array, times: Array | None) -> bool:
    """If not, SciPy is left to solve it, or to say what is wrong with the call."""
    steering = {"jac", "jac_sparsity"} if method.name in IMPLICIT else set()
    if not method.name or call.given.keys() - _ARGUMENTS - _OPTIONS - steering or is_complex(y0):
        return False
    if y0.ndim != 1 or not y0.size or times is not None and (times.ndim != 1 or not times.size):
        return False
    try:
        integrate.RK45(
            lambda t, y: y, 0, np.ones(y0.size), np.inf, **{x: call.setting(x) for x in _OPTIONS & {*call.given}}
        )
    except (ValueError, TypeError):
        return False
    return True


def _failure(what: str) -> Error:
    """Under `jit` any error sends the call to the tape, where SciPy gives its own answer."""
    return Error(f"solve_ivp {what}.", "see that its arguments are valid, and that the solution stays finite.")


class CompiledSolve:
    """One call. `operands` are those of `flow`, and `end` is where the solve stops, which an event may decide."""

    def __init__(self, call: Call, flow: Flow, operands: Sequence[Any], events: Sequence[Callback]) -> None:
        self.flow, self.operands, self.end = flow, list(operands), operands[2]
        self.has_events, self.is_dense = call["events"] is not None, bool(call["dense_output"])
        self.solver, self.recent = flow.solver, flow.recent
        if events:
            if call.is_on_nodes:
                raise Declined("calls solve_ivp with events")
            kernel, closed_over = call.close(
                lambda t, y: np.concatenate([cast(event(t, y), _FLOAT).reshape(1) for event in events]),
                [TIME, operands[1]],
            )
            watched = Events(kernel, *_IVP.prepare_events([event.function for event in events])[1:])
            self.solver, self.recent = Solver(flow.system, flow.method, len(operands) - _OWN, watched), Recent()
            self.operands += closed_over
        self.operands = list(map(stop_gradient, self.operands))

    def _solve(self, operands: Sequence[Any]) -> Solution:
        t0, y0, end, atol, _ = operands[:_OWN]
        if not np.isfinite(y0).all() or self.flow.method.first_step > abs(end - t0):
            raise _failure("was given a y0 that is not finite, or a first_step beyond its t_span")
        solution = self.solver.solve(self.flow.method.stepper(False), t0, end, y0, atol, operands[_OWN:])
        if solution.status < 0:
            raise _failure("did not converge: its steps became too small")
        if self.flow.is_differentiated or self.is_dense or self.solver.events:
            self.recent.put(operands, solution)
        return solution

    def _again(self, operands: Sequence[Any]) -> Solution:
        return self.recent.get(operands, keep=True) or self._solve(operands)

    def _reached(self, times: np.ndarray, operands: Sequence[Any], solution: Solution) -> np.ndarray:
        """Those of `t_eval` that the solve got to."""
        t0, end = operands[0], operands[2]
        ahead = times if end > t0 else -times
        if not (
            (ahead[1:] > ahead[:-1]).all()
            and min(t0, end) <= min(times[0], times[-1])
            and max(times[0], times[-1]) <= max(t0, end)
        ):
            raise _failure("was given a t_eval that is not sorted, or not within t_span")
        return times[(times - solution.end) * (end - t0) <= 0] if solution.status else times

    def _plain(self, times: Array | None) -> tuple[Array, ...]:
        def evaluate(given: np.ndarray, *operands: Any) -> tuple[Any, ...]:
            solution = self._solve(operands)
            found = solution.states_at(given if times is None else self._reached(given, operands, solution))
            return found, np.array(solution.counts)

        given = stop_gradient(np.stack([self.operands[0], self.end]) if times is None else times)
        specs = Spec((len(given), self.flow.system.size), _FLOAT), Spec((3,), _INT)
        return given, *SolverOp("solve_ivp", evaluate, specs)(given, *self.operands)

    def _with_events(self, times: Array | None, count: int) -> tuple[int, list[Array], tuple[Array, ...]]:
        """The sizes of the results depend on the numbers, so a first op finds them, and `jit` guards them."""

        def measure(given: np.ndarray, *operands: Any) -> tuple[np.ndarray]:
            solution = self._solve(operands)
            length = 2 if times is None else len(self._reached(given, operands, solution))
            return (np.array([solution.status, length, *map(len, solution.event_times)]),)

        def read(sizes: np.ndarray, given: np.ndarray, *operands: Any) -> tuple[Any, ...]:
            solution = self._again(operands)
            self.recent.get(operands, keep=self.is_dense)
            if not solution.status:
                self.flow.recent.put(operands[: _OWN + self.solver.count], solution)
            first = [operands[0], solution.end] if times is None else given[:length]
            wanted = np.concatenate([first, *solution.event_times])
            return wanted, solution.states_at(wanted), np.array(solution.counts), np.float64(solution.end)

        given = np.zeros(1) if times is None else stop_gradient(times)
        [sizes] = SolverOp("solve_ivp", measure, [Spec((2 + count,), _INT)])(given, *self.operands)
        status, length, *lengths = observe(sizes).tolist()
        total = length + sum(lengths)
        specs = Spec((total,), _FLOAT), Spec((total, self.flow.system.size), _FLOAT), Spec((3,), _INT), Spec((), _FLOAT)
        wanted, states, counts, self.end = SolverOp("solve_ivp (its events)", read, specs)(sizes, given, *self.operands)
        edges = np.cumsum([length, *lengths]).tolist()
        found = [
            [x[start:stop] if stop > start else np.empty(0) for start, stop in zip(edges, edges[1:])]
            for x in (wanted, states)
        ]
        return status, found, (wanted[:length], states[:length], counts)

    def result(self, times: Array | None) -> Any:
        """SciPy's result, without derivatives. With no `times`, it has only the first step and the last."""
        if self.solver.events:
            status, (t_events, y_events), (t, y, counts) = self._with_events(times, len(self.solver.events.limits))
        else:
            status, (t, y, counts) = 0, self._plain(times)
            t_events, y_events = ([], []) if self.has_events else (None, None)
        found = {"t": t, "y": y.T} if len(t) else {"t": [], "y": []}
        found |= {"sol": self if self.is_dense else None, "t_events": t_events, "y_events": y_events}
        found |= dict(zip(("nfev", "njev", "nlu"), counts))
        return _IVP.OdeResult(found, status=status, message=_IVP.MESSAGES[status], success=True)

    def states_at(self, times: Array) -> Array:
        def evaluate(times: np.ndarray, *operands: Any) -> tuple[np.ndarray]:
            return (self._again(operands).states_at(times),)

        specs = [Spec((len(times), self.flow.system.size), _FLOAT)]
        return SolverOp("dense output", evaluate, specs)(stop_gradient(times), *self.operands)[0]
