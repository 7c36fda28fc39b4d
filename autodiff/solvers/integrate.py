"""The entries for the adaptive solvers of `scipy.integrate`."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import integrate

from autodiff.solvers import samples
from autodiff.solvers.attached import pinned, provided
from autodiff.solvers.calls import Call, plain, solver
from autodiff.solvers.flow import Flow, initial_value
from autodiff.solvers.implicit import slack_for, zero_of
from autodiff.solvers.kernels import Callback, Kernel, value_of
from autodiff.solvers.method import Method
from autodiff.solvers.quadrature import Integral, is_trusted
from autodiff.solvers.rehearsal import NotKept
from autodiff.tensor.tensor import wrap
from autodiff.trace.guards.checks import Declined
from gradients import Op, Spec, Traced, UnsupportedError
from gradients.base.arithmetic import cast
from gradients.traced import Array, may_vary, spec_of, traced_within

_TIME = np.float64(0)
_ODEINT_TOLERANCE = 1.49012e-8


def _double(x: Any) -> Array:
    x = value_of(x)
    return cast(x, np.result_type(x.dtype, np.float64))


def _if_converged(call: Call, x: Array, converged: Any, fix: str) -> Array:
    return provided(x, value_of(converged), cause=f"{call.name} did not converge, so it has no derivative.", fix=fix)


# Quadrature


def _integral(call: Call, f: Callback, value: Array, converged: Any, settings: str) -> Array:
    spec = spec_of(_double(value))
    kernel, values = call.close(lambda t: cast(f(t), spec.dtype).reshape(spec.shape), [_TIME])
    options = {name: call.setting(name) for name in f"epsabs epsrel limit {settings}".split()}
    points = _double(() if call["points"] is None else call["points"])
    operands = [_double(call["a"]), _double(call["b"]), points, *values]
    found = cast(Integral(call.name, kernel, spec, options).attached(_double(value), operands), value.dtype)
    return _if_converged(call, found, converged, "raise limit, or name the difficult places in points.")


def _quad_and_its_verdict(full_output: Any = False, **arguments: Any) -> tuple[Any, bool]:
    result = integrate.quad(full_output=1, **arguments)
    parts = [part[1:2] for part in result[2].values()] if arguments.get("complex_func") else [result[3:4]]
    for message in () if full_output else sum(parts, ()):
        warnings.warn(message, integrate.IntegrationWarning, stacklevel=2)
    return result if full_output else result[:2], all(is_trusted(part, result[1], result[0]) for part in parts)


@solver(integrate.quad, sample=samples.quad)
def _quad(call: Call) -> Any:
    if any(map(may_vary, traced_within(call["wvar"]))):
        raise UnsupportedError("The wvar of quad is being differentiated.", "put the weight in the integrand.")
    f = call.bind("func", call.take_args())
    if type(f) is not Callback:
        raise UnsupportedError("The integrand of quad is compiled code.", "give it as a Python function.")
    result, converged = call.run(_quad_and_its_verdict)
    value = _integral(call, f, value_of(result[0]), converged, "weight wvar maxp1 limlst")
    return value, *call.fields(result[1:], value)


def _quad_vec_and_its_verdict(full_output: Any = False, **arguments: Any) -> tuple[Any, bool]:
    result = integrate.quad_vec(full_output=True, **{**arguments, "workers": 1})
    return result if full_output else result[:2], result[2].status in (0, 2)


@solver(integrate.quad_vec, sample=samples.quad_vec)
def _quad_vec(call: Call) -> Any:
    f = call.bind("f", call.take_args())
    result, converged = call.run(_quad_vec_and_its_verdict)
    value = _integral(call, f, value_of(result[0]), converged, "quadrature")
    return value, *call.fields(result[1:], value)


# Ordinary differential equations


def _flow(call: Call, method: Method, f: Callable[[Array, Array], Array], t0: Array) -> tuple[Flow, list[Any]]:
    y0 = _double(call["y0"]).reshape(-1)
    state = spec_of(y0)

    def rate(t: Array, y: Array, t0: Array, y0: Array) -> Array:
        return np.broadcast_to(cast(f(t, y), state.dtype).reshape(-1), state.shape)

    kernel, values = call.close(rate, [_TIME, y0, t0, y0])
    return Flow(method, kernel, initial_value(state), state), [t0, y0, *values]


def _odeint_and_its_verdict(full_output: Any = False, **arguments: Any) -> tuple[Any, bool]:
    states, report = integrate.odeint(full_output=True, **arguments)
    converged = report["message"] == "Integration successful." or report["message"].startswith("Nothing was done")
    return (states, report) if full_output else states, converged


@solver(integrate.odeint, sample=samples.odeint)
def _odeint(call: Call) -> Any:
    f, time_first = call.bind("func Dfun", call.take_args()), call["tfirst"]
    result, converged = call.run(_odeint_and_its_verdict)
    rtol, atol = (np.asarray(call.setting(name, _ODEINT_TOLERANCE), float)[()] for name in ("rtol", "atol"))
    options = {name: call.setting(name) for name in ("tcrit", "h0", "hmax", "hmin")}
    times = _double(call["t"])
    method = Method(call.name, "LSODA", rtol, atol, options)
    flow, values = _flow(call, method, f if time_first else lambda t, y: f(y, t), times[0])
    states = flow.attached(value_of(result[0] if call["full_output"] else result), times, values)
    states = _if_converged(call, states, converged, "raise mxstep, or see that the solution stays finite.")
    return (states, call.fields(result[1], states)) if call["full_output"] else states


def _method(call: Call) -> Method:
    name = call["method"]
    name = name.__name__ if name in (integrate.LSODA, integrate.Radau, integrate.BDF) else name
    options = {"max_step": call.setting("max_step", np.inf)}
    if name == "LSODA":
        options = {"hmax": np.nan_to_num(options["max_step"], posinf=0), "hmin": call.setting("min_step", 0.0)}
    rtol = np.maximum(call.setting("rtol", 1e-3), 100 * np.finfo(float).eps)
    return Method(call.name, name, rtol, np.asarray(call.setting("atol", 1e-6), float)[()], options)


class DenseOutput:
    """The `sol` of a result: SciPy's interpolant, with the derivatives of the solution at the times asked for."""

    def __init__(self, solution: Any, flow: Flow, values: list[Any], finish: Callable[[Array], Array]) -> None:
        self.t_min, self.t_max, self.ts = solution.t_min, solution.t_max, solution.ts
        self._solution, self._flow, self._finish = solution, flow, finish
        # Tensors, so that another solver whose callback calls this can put other values in their place.
        self._tensors, self._numbers = list(map(wrap, values)), list(map(plain, values))

    def _evaluate(self, times: np.ndarray, *values: Any) -> np.ndarray:
        if all(map(np.array_equal, values, self._numbers)):
            return self._solution(times).T
        return self._flow.run(times, values, self._flow.method.tightened(1e-10))

    def __call__(self, t: Any) -> Any:
        t, values, state = _double(t), list(map(value_of, self._tensors)), self._flow.state
        times, spec = t.reshape(-1), Spec((t.size, *state.shape), state.dtype)
        states = Op("dense output", self._evaluate, infer=lambda *_: spec, differentiable=False)(times, *values)
        states = provided(
            self._finish(self._flow.attached(states, times, values)),
            (times >= self.t_min) & (times <= self.t_max),
            cause="The dense output of solve_ivp was evaluated outside the interval that was solved.",
            fix="widen t_span.",
        )
        return wrap(states.T.reshape(*state.shape, *t.shape))


def _event_times(call: Call, event: Callback, flow: Flow, values: list[Any], times: Array, states: Array) -> Array:
    """`times`, as the roots of `event` along the solution."""
    condition, closed_over = call.close(lambda t, y: cast(event(t, y), np.float64).reshape(1), [_TIME, flow.state])
    count = len(values)

    def residual(times: Array, *operands: Any) -> Array:
        path = flow.attached(states, times, operands[:count])
        return np.concatenate([condition(t, y, *operands[count:]) for t, y in zip(times, path)])

    kernel = Kernel(residual, flow.rate.lasting and condition.lasting)
    return zero_of(kernel, times, [*values, *closed_over], slack_for(True), "an event of solve_ivp", True)


def _steps(result: Any, t0: Array, end: Array) -> Array:
    """The times that the solver chose. Only the first and the last move."""
    if result.t_events is not None and result.status == 1:
        end = next(times[-1] for times in result.t_events if len(times) and plain(times)[-1] == result.t[-1])
    return pinned(result.t, np.concatenate([t0[None], result.t[1:-1], end[None]])[: len(result.t)])


def _solve_for_the_ends(**arguments: Any) -> Any:
    result = integrate.solve_ivp(**arguments)
    result.t, result.y = result.t[[0, -1]], result.y[:, [0, -1]]
    return result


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


@solver(integrate.solve_ivp, sample=samples.solve_ivp)
def _solve_ivp(call: Call) -> Any:
    if call.is_staged and (call["dense_output"] or call["events"] is not None):
        raise Declined("calls solve_ivp with events or dense output")
    ends_only = call.is_staged and call["t_eval"] is None
    args = call.given.pop("args", None)
    args = () if args is None else tuple(args)
    f, events = call.bind("fun jac", args), call["events"]
    if events is not None:
        events = call.given["events"] = [
            Callback(x, args, {}, False) for x in ([events] if callable(events) else events)
        ]
    result = call.run(_solve_for_the_ends if ends_only else None)
    t0, end = (_double(t) for t in call["t_span"])
    flow, values = _flow(call, _method(call), (lambda t, y: f(t, y[:, None])) if call["vectorized"] else f, t0)

    def finish(x: Array, success: Any = result.success) -> Array:
        return _if_converged(call, x, success, "see that the solution stays finite, or use a stiff method.")

    for at, event in enumerate(events or ()):
        if len(result.t_events[at]):
            states = result.y_events[at]
            times = _event_times(call, event, flow, values, result.t_events[at], states)
            result.t_events[at], result.y_events[at] = times, flow.attached(states, times, values)
    if result.sol is not None:
        result.sol = DenseOutput(result.sol, flow, values, finish)
    if len(result.t):
        times = _steps(result, t0, end) if call["t_eval"] is None else _double(call["t_eval"])[: len(result.t)]
        result.y = finish(flow.attached(_double(result.y).T, times, values)).T
        result.t = times if isinstance(times, Traced) else result.t
    if ends_only:
        result.t, result.y = _Ends(wrap(result.t)), _Ends(wrap(result.y))
    return result
