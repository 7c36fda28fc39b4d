"""The entries for `odeint` and `solve_ivp`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy import integrate

from autodiff.solvers import samples
from autodiff.solvers.attached import pinned, provided, unknown_in
from autodiff.solvers.batches import SolverOp
from autodiff.solvers.calls import Call, plain, solver
from autodiff.solvers.implicit import slack_for, zero_of
from autodiff.solvers.kernels import Callback, Kernel, doubles, packed, unpacked, value_of
from autodiff.solvers.ode.compiled import CompiledSolve, can_compile
from autodiff.solvers.ode.flow import Flow, Problem
from autodiff.solvers.ode.solving import Method
from autodiff.solvers.ode.stepping import EXPLICIT, IMPLICIT, TIME, System
from autodiff.solvers.rehearsal import NotKept
from autodiff.tensor.tensor import wrap
from autodiff.trace.guards.checks import Declined
from gradients import Spec, Traced
from gradients.base.arithmetic import cast, stop_gradient
from gradients.traced import Array, is_complex

ODEINT_TOLERANCE = 1.49012e-8
_LEAST_RTOL = 100 * np.finfo(float).eps
_OWN_TIMES = {
    "cause": "The result depends on the times that solve_ivp chose for its steps, which have no derivative.",
    "fix": "name the times with t_eval, or ask for dense_output and call sol at them.",
}


class Ode:
    """A user's ODE, whose state may be complex, as a `flow` of real states and the operands of that."""

    def __init__(
        self, call: Call, method: Method, f: Callable[[Array, Array], Array], t0: Array, y0: Array, is_own: bool = False
    ) -> None:
        self.dtype, self.shape = y0.dtype, y0.shape

        def rate(t: Array, y: Array) -> Array:
            return packed(np.broadcast_to(cast(f(t, unpacked(y, self.dtype)), self.dtype).reshape(-1), self.shape))

        self.t0, self.y0 = t0, packed(y0)
        kernel, self.values = call.close(rate, [TIME, self.y0])
        self.flow = Flow(System(kernel, self.y0.size), method.repeated(1 + is_complex(y0)), len(self.values), is_own)

    def pose(self, end: Array, atol: Any, is_stiff: Any) -> None:
        """Say how far it was solved, and how."""
        atol = np.broadcast_to(doubles(atol), self.shape)
        atol = np.tile(atol, 2) if self.dtype.kind == "c" else atol
        self.operands = [
            *Problem(self.t0, self.y0, stop_gradient(end), stop_gradient(atol), value_of(is_stiff)),
            *self.values,
        ]

    def attached(self, states: Array, times: Array, operands: Sequence[Any] = ()) -> Array:
        """`states`, a row for each of `times`, with their derivatives."""
        found = self.flow.attached(packed(cast(states, self.dtype)), times, operands or self.operands)
        return unpacked(found, self.dtype)


def relative_tolerance(given: Any) -> Any:
    return np.maximum(np.asarray(given, float), _LEAST_RTOL)[()]


def _run_odeint(full_output: Any = False, **arguments: Any) -> tuple[Any, bool, bool]:
    """What `odeint` returns, whether that converged, and whether it found the problem stiff."""
    states, report = integrate.odeint(full_output=True, **arguments)
    has_moved = not report["message"].startswith("Nothing was done")
    converged = report["message"] == "Integration successful." or not has_moved
    return (states, report) if full_output else states, converged, has_moved and bool(report["nje"][-1])


@solver(integrate.odeint, sample=samples.odeint)
def _odeint(call: Call) -> Any:
    f, times = call.bind("func Dfun", call.take_args()), doubles(call["t"])
    result, converged, is_stiff = call.run(_run_odeint)
    rtol = relative_tolerance(call.setting("rtol", ODEINT_TOLERANCE))
    method = Method(call.name, None, rtol, call.setting("hmax") or np.inf)
    ode = Ode(call, method, f if call["tfirst"] else lambda t, y: f(y, t), times[0], doubles(call["y0"]).reshape(-1))
    ode.pose(times[-1], call.setting("atol", ODEINT_TOLERANCE), is_stiff)
    states = ode.attached(value_of(result[0] if call["full_output"] else result), times)
    states = call.if_converged(states, converged, "raise mxstep, or see that the solution stays finite.")
    return (states, call.fields(result[1], states)) if call["full_output"] else states


class DenseOutput:
    """The `sol` of a result: the solver's interpolant, with the derivatives of the solution at the times asked for."""

    def __init__(self, ode: Ode, solution: Any, finish: Callable[[Array], Array]) -> None:
        """`solution` is SciPy's, or a `CompiledSolve`."""
        self._ode, self._solution, self._finish = ode, solution, finish
        # Tensors, so that another solver whose callback calls this can put other values in their place.
        self._tensors = list(map(wrap, ode.operands))
        if isinstance(solution, CompiledSolve):
            ends = ode.t0, solution.end
            self.t_min, self.t_max, self.ts = wrap(np.minimum(*ends)), wrap(np.maximum(*ends)), NotKept()
        else:
            self.t_min, self.t_max, self.ts = solution.t_min, solution.t_max, solution.ts
            self._numbers = list(map(plain, ode.operands))

    def _interpolate(self, times: np.ndarray, *operands: Any) -> tuple[np.ndarray]:
        if all(map(np.array_equal, operands, self._numbers)):
            return (packed(self._solution(times).T),)
        return (self._ode.flow.solve(operands).states_at(times),)

    def __call__(self, t: Any) -> Any:
        t, ode, operands = doubles(t), self._ode, list(map(value_of, self._tensors))
        times = t.reshape(-1)
        if isinstance(self._solution, CompiledSolve):
            states = self._solution.states_at(times)
        else:
            specs = [Spec((t.size, ode.y0.size), ode.y0.dtype)]
            [states] = SolverOp("dense output", self._interpolate, specs)(times, *operands)
        low, high = value_of(self.t_min), value_of(self.t_max)
        states = provided(
            self._finish(ode.attached(unpacked(states, ode.dtype), times, operands)),
            np.all((times >= low) & (times <= high)),
            "The dense output of solve_ivp was evaluated outside the interval that was solved.",
            "widen t_span.",
        )
        return wrap(states.T.reshape(*ode.shape, *t.shape))


def _event_times(call: Call, event: Callback, ode: Ode, times: Array, states: Array) -> Array:
    """`times`, as the roots of `event` along the solution."""
    condition, closed_over = call.close(lambda t, y: cast(event(t, y), np.float64).reshape(1), [TIME, states[0]])
    count = len(ode.operands)

    def residual(times: Array, *operands: Any) -> Array:
        path = ode.attached(states, times, operands[:count])
        return np.concatenate([condition(t, y, *operands[count:]) for t, y in zip(times, path)])

    kernel = Kernel(residual, ode.flow.system.rate.lasting and condition.lasting)
    return zero_of(kernel, times, [*ode.operands, *closed_over], slack_for(True), "an event of solve_ivp", True)


class _Ends(NotKept):
    """The `t` or `y` of a solve without `t_eval` under `jit`. Its length changes, so only its ends are kept."""

    reason = "uses more than the first and last step of a solve_ivp that has no t_eval"

    def __init__(self, ends: Any) -> None:
        self._ends = ends

    def __getitem__(self, key: Any) -> Any:  # type: ignore[override]
        key, rank = key if type(key) is tuple else (key,), self._ends.ndim
        if len(key) == rank and type(key[-1]) is int and key[-1] in (0, -1) and key[0] is not None:
            return self._ends[key]
        return _Ends(self._ends[key]) if len(key) < rank and type(key[0]) is int else self.decline()


def _run_for_the_ends(**arguments: Any) -> Any:
    result = integrate.solve_ivp(**arguments)
    result.t, result.y = result.t[[0, -1]], result.y[:, [0, -1]]
    return result


def _with_ends(steps: Array, ends: Array, source: Array) -> Array:
    """`steps`, whose first and last rows are `ends`. The rest depend on `source` in a way that is not known."""
    if len(steps) <= 2:
        return ends[: len(steps)]
    return np.concatenate([ends[:1], unknown_in(steps[1:-1], source, **_OWN_TIMES), ends[1:]])


def _method(call: Call) -> Method:
    given = call["method"]
    name = next((x for x in (*EXPLICIT, *IMPLICIT) if given == x or given is getattr(integrate, x)), None)
    limits = call.setting("max_step", np.inf), call.setting("first_step", 0.0)
    has_jacobian = name is None or call.given.get("jac") is not None
    return Method(call.name, name, relative_tolerance(call.setting("rtol", 1e-3)), *limits, has_jacobian)


def _attach_events(call: Call, ode: Ode, result: Any, events: Sequence[Callback], end: Array) -> Array:
    """Give the events of `result` their derivatives. Returns `end`, or the time of the event that came before it."""
    for at, event in enumerate(events):
        if len(result.t_events[at]):
            found, states = value_of(result.t_events[at]), value_of(result.y_events[at])
            times = _event_times(call, event, ode, found, states)
            result.t_events[at], result.y_events[at] = times, ode.attached(states, times)
            if result.status == 1 and getattr(event.function, "terminal", 0) == len(found):
                end = times[-1]
    return end


@solver(integrate.solve_ivp, sample=samples.solve_ivp)
def _solve_ivp(call: Call) -> Any:
    args, given = call.given.pop("args", None), call["events"]
    args, given = () if args is None else tuple(args), () if given is None else [given] if callable(given) else given
    f, events = call.bind("fun jac", args), [Callback(event, args, {}, False) for event in given]
    rate = (lambda t, y: f(t, y[:, None])) if call["vectorized"] else f
    method, y0, (t0, end) = _method(call), doubles(call["y0"]), map(doubles, call["t_span"])
    times, atol = None if call["t_eval"] is None else doubles(call["t_eval"]), call.setting("atol", 1e-6)
    if call.is_staged and can_compile(call, method, y0, times):
        ode = Ode(call, method, rate, t0, y0, is_own=True)
        ode.pose(end, atol, False)
        solve = CompiledSolve(call, ode.flow, ode.operands, events)
        result, reached = solve.result(times), solve.end
    else:
        if call.is_staged and (call["dense_output"] or call["events"] is not None):
            raise Declined("calls solve_ivp with events or dense output, and with LSODA or a complex state")
        call.given["events"] = None if call["events"] is None else events
        result = call.run(_run_for_the_ends if call.is_staged and times is None else None)
        ode, reached = Ode(call, method, rate, t0, y0), end
        if not call.is_staged and result.status == 1:
            reached = (max if plain(end) > plain(t0) else min)(np.concatenate(result.t_events))
    ode.pose(reached, atol, value_of(result.njev) > 0 if method.name is None else False)
    end = _attach_events(call, ode, result, events, end)

    def finish(x: Array, success: Any = result.success) -> Array:
        return call.if_converged(x, success, "see that the solution stays finite, or use a stiff method.")

    if result.sol is not None:
        result.sol = DenseOutput(ode, result.sol, finish)
    if times is None:
        steps, states = value_of(result.t), doubles(result.y).T
        ends = pinned(steps[[0, -1]], np.stack([t0, end]))
        at_ends = finish(ode.attached(states[[0, -1]], ends))
        result.t, result.y = _with_ends(steps, ends, at_ends), _with_ends(states, at_ends, at_ends).T
        if call.is_staged:
            result.t, result.y = _Ends(wrap(result.t)), _Ends(wrap(result.y))
    elif len(result.t):
        times = times[: len(result.t)]
        result.y = finish(ode.attached(doubles(result.y).T, times)).T
        result.t = times if isinstance(times, Traced) else result.t
    return result
