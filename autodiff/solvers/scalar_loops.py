"""Scalar root finders as loops of a graph, which compile together with the user's function.

Each takes the same steps as SciPy's, so that it finds the same root among several. A method is a `Search`: its first
state, and a step that ends by evaluating the function. What is not here is left to SciPy, as one op.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import optimize

from autodiff.graph.control.while_loop import repeat
from autodiff.solvers.attached import demanded
from autodiff.solvers.calls import Call
from autodiff.solvers.kernels import Callback, doubles, value_of
from autodiff.solvers.rehearsal import NotKept
from gradients.base.arithmetic import cast, stop_gradient
from gradients.base.selection import where
from gradients.traced import Array, is_complex

Function = Callable[[Array], Array]
RUNNING, CONVERGED, FAILED = map(np.int64, range(3))
_ZERO = np.float64(0)
_EPS = np.finfo(float).eps


class Search(NamedTuple):
    """A state is `(status, root, calls, *rest)`, and `step(*state[1:])` gives the next."""

    start: Sequence[Array]
    step: Callable[..., Sequence[Array]]
    is_valid: Array = np.True_


def _pick(condition: Array, first: Sequence[Array], second: Sequence[Array]) -> list[Array]:
    return [where(condition, x, y) for x, y in zip(first, second)]


def _status(is_done: Array, value: Array) -> Array:
    return where(is_done, CONVERGED, where(np.isnan(value), FAILED, RUNNING))


def _bracket(f: Function, a: Array, b: Array) -> tuple[Array, Array, list[Array], Array]:
    """The values at the ends, the start of a state, and whether the ends enclose a root."""
    fa, fb = f(a), f(b)
    is_at_end = (fa == 0) | (fb == 0)
    is_valid = (is_at_end | (np.signbit(fa) != np.signbit(fb))) & ~(np.isnan(fa) | np.isnan(fb))
    status = where(is_valid, where(is_at_end, CONVERGED, RUNNING), FAILED)
    return fa, fb, [status, where(fa == 0, a, b), np.int64(2)], is_valid


def _brent(f: Function, a: Array, b: Array, xtol: float, rtol: float, is_hyperbolic: bool) -> Search:
    def step(x: Array, calls: Array, fx: Array, last: Array, f_last: Array, *rest: Array) -> list[Array]:
        has_crossed = (fx != 0) & (f_last != 0) & (np.signbit(fx) != np.signbit(f_last))
        far, f_far, earlier, latest = _pick(has_crossed, [last, f_last, x - last, x - last], rest)
        points = _pick(np.abs(f_far) < np.abs(fx), [x, far, x, fx, f_far, fx], [last, x, far, f_last, fx, f_far])
        last, x, far, f_last, fx, f_far = points
        least, half = (xtol + rtol * np.abs(x)) / 2, (far - x) / 2
        is_done = (fx == 0) | (np.abs(half) < least)
        to_last, to_far = (f_last - fx) / (last - x), (f_far - fx) / (far - x)
        if is_hyperbolic:
            curved = -fx * (f_far - f_last) / (f_far * to_last - f_last * to_far)
        else:
            curved = -fx * (f_far * to_far - f_last * to_last) / (to_far * to_last * (f_far - f_last))
        trial = where(last == far, -fx * (x - last) / (fx - f_last), curved)
        is_good = (np.abs(earlier) > least) & (np.abs(fx) < np.abs(f_last))
        is_good &= 2 * np.abs(trial) < np.minimum(np.abs(earlier), 3 * np.abs(half) - least)
        earlier, latest = _pick(is_good, [latest, trial], [half, half])
        new = where(is_done, x, x + where(np.abs(latest) > least, latest, where(half > 0, least, -least)))
        value = f(new)
        return [_status(is_done, value), new, calls + ~is_done, value, x, fx, far, f_far, earlier, latest]

    fa, fb, start, is_valid = _bracket(f, a, b)
    return Search([*start, fb, a, fa, _ZERO, _ZERO, _ZERO, _ZERO], step, is_valid)


def _bisect(f: Function, a: Array, b: Array, xtol: float, rtol: float) -> Search:
    fa, _, start, is_valid = _bracket(f, a, b)

    def step(x: Array, calls: Array, low: Array, width: Array) -> list[Array]:
        x = low + (width := width / 2)
        value = f(x)
        is_done = (value == 0) | (np.abs(width) < xtol + rtol * np.abs(x))
        return [_status(is_done, value), x, calls + 1, where(np.signbit(value) == np.signbit(fa), x, low), width]

    return Search([*start, a, b - a], step, is_valid)


def _newton(f: Function, derivatives: Sequence[Function], x0: Array, tol: float, rtol: float) -> Search:
    def step(x: Array, calls: Array) -> list[Array]:
        value, slope = f(x), derivatives[0](x)
        change = value / slope
        for curvature in derivatives[1:]:
            adjustment = change * curvature(x) / slope / 2
            change = where(np.abs(adjustment) < 1, change / (1 - adjustment), change)
        new = where(value == 0, x, x - change)
        status = _status((value == 0) | (np.abs(new - x) <= tol + rtol * np.abs(x)), new - new)
        return [status, new, calls + where(value == 0, 1, 1 + len(derivatives))]

    return Search([RUNNING, x0, np.int64(0)], step)


def _secant(f: Function, x0: Array, x1: Array | None, tol: float, rtol: float) -> Search:
    def step(x: Array, calls: Array, fx: Array, last: Array, f_last: Array) -> list[Array]:
        near, far, ratio = _pick(np.abs(fx) > np.abs(f_last), [last, x, f_last / fx], [x, last, fx / f_last])
        new = (-ratio * far + near) / (1 - ratio)
        is_done = (np.abs(new - x) <= tol + rtol * np.abs(x)) & (fx != f_last)
        return [_status(is_done, new - new), new, calls + ~is_done, f(new), x, fx]

    x1 = x0 * (1 + 1e-4) + where(x0 >= 0, 1e-4, -1e-4) if x1 is None else x1
    f0, f1 = f(x0), f(x1)
    x, *rest = _pick(np.abs(f1) < np.abs(f0), [x0, f0, x1, f1], [x1, f1, x0, f0])
    return Search([RUNNING, x, np.int64(2), *rest], step)


def _real_function(call: Call, callback: Callback) -> Function | None:
    kernel, values = call.close(callback, [_ZERO])
    [result], constants = kernel.graph.outputs, list(map(stop_gradient, values))  # type: ignore[union-attr]
    return None if result.shape or is_complex(result) else lambda x: cast(kernel(x, *constants), np.float64)


def _arguments(call: Call) -> tuple[str, dict[str, Any]]:
    """The function of SciPy that does the work, and what it is given."""
    if call.function is not optimize.root_scalar:
        return call.name, {name: call[name] for name in call.parameters}
    name = call["method"] or ("brentq" if call["bracket"] is not None else "newton" if call["fprime"] else "")
    function = {"brentq": optimize.brentq, "brenth": optimize.brenth, "bisect": optimize.bisect}.get(name)
    if not function or call["options"] or call["f"].pair or not isinstance(call["bracket"], (list, tuple)):
        return "", {}
    given = {key: call[key] for key in ("f", "xtol", "rtol", "maxiter") if call[key] is not None}
    defaults = {key: x.default for key, x in inspect.signature(function).parameters.items()}
    return name, defaults | given | dict(zip("ab", call["bracket"])) | {"full_output": True}


def _search(call: Call, name: str, given: dict[str, Any]) -> Search | None:
    is_newton = name == "newton"
    starts = [given[key] for key in (("x0", "x1") if is_newton else "ab") if given[key] is not None]
    callbacks = [given[key] for key in (("func", "fprime", "fprime2") if is_newton else "f") if given[key] is not None]
    tol, rtol = (float(given[key]) for key in ("tol" if is_newton else "xtol", "rtol"))
    if any(value_of(x).shape or value_of(x).dtype.char not in "dl" for x in starts) or not given["disp"]:
        return None
    if not tol > 0 or rtol < 4 * _EPS * (not is_newton) or is_newton and given["fprime2"] and not given["fprime"]:
        return None
    f, *derivatives = functions = [_real_function(call, x) for x in callbacks]
    if f is None or None in functions:
        return None
    x0, x1, *_ = *[stop_gradient(doubles(x)) for x in starts], None
    if is_newton:
        return _newton(f, derivatives, x0, tol, rtol) if derivatives else _secant(f, x0, x1, tol, rtol)  # type: ignore[arg-type]
    return _bisect(f, x0, x1, tol, rtol) if name == "bisect" else _brent(f, x0, x1, tol, rtol, name == "brenth")


def run(call: Call) -> Any:
    """As `call.run`. A failure is an error, which under `jit` leaves the call to SciPy."""
    name, given = _arguments(call) if call.is_staged else ("", {})
    search = _search(call, name, given) if name in ("brentq", "brenth", "bisect", "newton") else None
    if search is None:
        return call.run()
    most = int(given["maxiter"])
    with np.errstate(all="ignore"):
        count, status, root, calls, *_ = repeat(
            lambda count, status, *_: (status == RUNNING) & (count < most),
            lambda count, status, *state: [count + 1, *search.step(*state)],
            [np.int64(0), *search.start],
        )
    root = demanded(root, search.is_valid, cause="f(a) and f(b) must have different signs.", fix="widen the bracket.")
    fix = "give it a better start or more iterations, and see that the function is finite."
    root = demanded(root, status == CONVERGED, cause=f"{call.name} did not converge.", fix=fix)
    if not given["full_output"]:
        return root
    report = optimize.RootResults(root, NotKept() if name == "newton" else count, calls, 0, name)
    report.method = NotKept() if name == "newton" else name
    return report if call.function is optimize.root_scalar else (root, report)
