"""The entries for integrals over an interval."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy import integrate

from autodiff.solvers import samples
from autodiff.solvers.batches import SolverOp
from autodiff.solvers.calls import Call, solver
from autodiff.solvers.kernels import Callback, doubles, packed, unpacked, value_of
from autodiff.solvers.quadrature import NO_STATE, TIME, Integral, is_trusted, origin_of
from gradients import Spec, UnsupportedError
from gradients.base.arithmetic import cast
from gradients.base.selection import where
from gradients.traced import Array, may_vary, traced_within

_MESH = 64  # A graph needs a fixed size.
_FLOAT = np.dtype(float)


def _mesh(edges: Sequence[float], a: float, b: float, points: Any) -> np.ndarray:
    """The places where SciPy split an integral, padded with NaN. On an infinite one it splits `u`, not `x`."""
    mesh, (low, high) = np.full(_MESH, np.nan), sorted([a, b])
    if len(edges) > 1 and high - low == np.inf:
        distances = [(1 - abs(u)) / abs(u) for u in edges if u]
        edges = [origin_of(low, high) + sign * x for x in distances for sign in (1, -1)]
    edges = sorted({x for x in edges if low < x < high})
    edges = [*([] if points is None else np.ravel(points)), *edges[:: len(edges) // _MESH + 1]][:_MESH]
    mesh[: len(edges)] = edges
    return mesh


def close_integral(call: Call, f: Callable[[Array], Array], like: Any, tolerance: float) -> tuple[Integral, list[Any]]:
    """The integral of `f`, whose result is like `like`, and the values that it closed over."""
    dtype = np.result_type(like.dtype, _FLOAT)
    kernel, values = call.close(lambda t, y: packed(cast(f(t), dtype).reshape(like.size)), [TIME, NO_STATE])
    is_weighted = call.setting("weight") is not None
    weight = {name: call.setting(name) for name in ("weight", "wvar", "maxp1", "limlst")} if is_weighted else {}
    return Integral(call.name, kernel, like.size * (1 + (dtype.kind == "c")), tolerance, weight), values


def integrated(integral: Integral, value: Array, operands: Sequence[Any]) -> Array:
    return unpacked(integral.attached(packed(value.reshape(-1)), operands), value.dtype).reshape(value.shape)


def _run_quad(full_output: Any = False, **arguments: Any) -> tuple[Any, bool, np.ndarray]:
    """What `quad` returns, whether that converged, and its mesh."""
    result = integrate.quad(full_output=1, **arguments)
    parts = list(result[2].values()) if arguments.get("complex_func") and "real" in result[2] else [result[2:]]
    for message in () if full_output else [message for part in parts for message in part[1:2]]:
        warnings.warn(message, integrate.IntegrationWarning, stacklevel=2)
    edges = [x for report, *_ in parts if "alist" in report for x in report["alist"][: report["last"]].tolist()]
    mesh = _mesh(edges, arguments["a"], arguments["b"], arguments.get("points"))
    return result if full_output else result[:2], all(is_trusted(x[1:2], result[1], result[0]) for x in parts), mesh


def _compiled_quad(integral: Integral, options: dict[str, Any], a: Any, b: Any, points: Any, *values: Any) -> Any:
    with integral.frames.lend(values) as frame:
        f = frame.integrand or (lambda t: integral.integrand.plain(t, NO_STATE, *values)[0])
        result, converged, mesh = _run_quad(func=f, a=a, b=b, points=points if len(points) else None, **options)
        if frame.solver.failure:
            frame.raise_failure()
    return np.float64(result[0]), np.float64(result[1]), np.bool_(converged), mesh


@functools.cache
def _sorts_complex_limits() -> bool:
    return bool(integrate.quad(lambda t: 1 + 0j, 1, 0, complex_func=True)[0].real > 0)


@solver(integrate.quad, sample=samples.quad)
def _quad(call: Call) -> Any:
    if any(map(may_vary, traced_within(call["wvar"]))):
        raise UnsupportedError("The wvar of quad is being differentiated.", "put the weight in the integrand.")
    f, a, b = call.bind("func", call.take_args()), doubles(call["a"]), doubles(call["b"])
    if type(f) is not Callback:
        raise UnsupportedError("The integrand of quad is compiled code.", "give it as a Python function.")
    like = Spec((), np.dtype(complex if call["complex_func"] else float))
    is_native = call.is_staged and not (call["full_output"] or call["complex_func"])
    if not is_native:
        result, converged, mesh = call.run(_run_quad)
    integral, values = close_integral(call, f, like, call.setting("epsrel"))
    if is_native:
        options = {name: call.setting(name) for name in call.given.keys() - {"func", "a", "b", "points"}}
        specs = like, like, Spec((), np.dtype(bool)), Spec((_MESH,), _FLOAT)
        op = SolverOp(call.name, functools.partial(_compiled_quad, integral, options), specs)
        *result, converged, mesh = op(a, b, doubles(() if call["points"] is None else call["points"]), *values)
    if call["complex_func"] and _sorts_complex_limits():
        a, b = where(b < a, b, a), where(b < a, a, b)
    value = integrated(integral, cast(value_of(result[0]), like.dtype), [a, b, value_of(mesh), *values])
    value = call.if_converged(value, converged, "raise limit, or name the difficult places in points.")
    return value, *call.fields(result[1:], value)


def _run_quad_vec(full_output: Any = False, **arguments: Any) -> tuple[Any, bool, np.ndarray]:
    result = integrate.quad_vec(full_output=True, **{**arguments, "workers": 1})
    mesh = _mesh(result[2].intervals[:, 0].tolist(), arguments["a"], arguments["b"], arguments.get("points"))
    return result if full_output else result[:2], result[2].status in (0, 2), mesh  # 2: rounding allows no better.


@functools.cache
def _sorts_infinite_limits(a: float, b: float) -> bool:
    return bool(integrate.quad_vec(lambda t: np.exp(-t * t), a, b)[0] > 0)


@solver(integrate.quad_vec, sample=samples.quad_vec)
def _quad_vec(call: Call) -> Any:
    f, a, b = call.bind("f", call.take_args()), doubles(call["a"]), doubles(call["b"])
    result, converged, mesh = call.run(_run_quad_vec)
    value = value_of(result[0])
    integral, values = close_integral(call, f, value, call.setting("epsrel"))
    for start, end in (np.inf, 0.0), (0.0, -np.inf):  # From these SciPy may not change the sign.
        if _sorts_infinite_limits(start, end):
            is_turned = (a == start) & np.isfinite(b) if start else (b == end) & np.isfinite(a)
            a, b = where(is_turned, b, a), where(is_turned, a, b)
    value = integrated(integral, value, [a, b, value_of(mesh), *values])
    value = call.if_converged(value, converged, "raise limit, or name the difficult places in points.")
    return value, *call.fields(result[1:], value)


@solver(integrate.tanhsinh)
def _tanhsinh(call: Call) -> Any:
    call.on_tape_only()
    if call["log"] or call["preserve_shape"]:
        raise UnsupportedError("tanhsinh has no rule with log or preserve_shape.", "use quad_vec.")
    f, args = call.bind("f", ()), call["args"]
    args = list(map(value_of, args if np.iterable(args) else [args]))
    result = call.run()
    found = np.asarray(result.integral)
    a, b, *args = (np.broadcast_to(x, found.shape).reshape(-1) for x in (doubles(call["a"]), doubles(call["b"]), *args))
    dtype, likes = np.result_type(found.dtype, _FLOAT), [TIME, NO_STATE, *[x[0] for x in args]]
    kernel, values = call.close(lambda t, y, *own: packed(cast(f(t, *own), dtype).reshape(1)), likes)
    integral = Integral(call.name, kernel, 1 + (dtype.kind == "c"), call.setting("rtol", 1e-10), {})
    entries = [
        integrated(integral, value, [a[at], b[at], np.empty(0), *[x[at] for x in args], *values])
        for at, value in enumerate(found.reshape(-1))
    ]
    value = call.if_converged(np.stack(entries).reshape(found.shape), np.all(result.success), "raise maxlevel.")
    fields = call.fields(result, value)
    fields.integral = value
    return fields
