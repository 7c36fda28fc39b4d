"""`check_gradient`: binds the user's arguments, chooses the claim for each order, and finishes the report.

Order k is checked by differences of the claim of order k - 1, which has passed by then.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from numbers import Integral
from typing import Any, Literal

import numpy as np

from autodiff import capture
from autodiff.check.advice import is_value_and_gradient, note_randomness, suggesting_an_engine, unflagged_pair
from autodiff.check.comparison import Claim, Comparison
from autodiff.check.engines import Derivative, Function, TapeEngine, choose_engine
from autodiff.check.layout import Layout
from autodiff.check.report import Report
from autodiff.differences.slopes import quietly
from autodiff.tensor.parameters import map_leaves, parts_of
from autodiff.tensor.tracebacks import without_our_frames
from gradients import Error


class Arguments:
    """Positional arguments, of which those at `argnums` make up the point."""

    def __init__(self, values: Sequence[Any], argnums: int | Sequence[int]) -> None:
        self.values, self.several = values, isinstance(argnums, Sequence)
        given = list(argnums) if isinstance(argnums, Sequence) else [argnums]
        count = len(values)
        self.positions = [int(at) % count for at in given if isinstance(at, Integral) and -count <= int(at) < count]
        if not given or len(set(self.positions)) < len(given):
            raise Error(
                f"argnums is {argnums!r}, but there are {count} arguments.", "count from 0, and name each once."
            )
        chosen = tuple(values[position] for position in self.positions)
        self.point = chosen if self.several else chosen[0]

    def bind(self, function: Callable[..., Any], traced: bool = False) -> Callable[..., Any]:
        """`function` of the point alone; further arguments go right after the point's. It gets copies to write to.

        Capture does not follow our own code, so a function that is to be `traced` is handed to it here.
        """
        function = functools.partial(capture.call, function) if traced else function
        values, positions, several = self.values, self.positions, self.several

        def bound(point: Any, *extra: Any) -> Any:
            given = dict(zip(positions, point if several else [point]))
            arguments = [
                given[at] if at in given else value.copy() if type(value) is np.ndarray else value
                for at, value in enumerate(values)
            ]
            return function(*arguments[: positions[-1] + 1], *extra, *arguments[positions[-1] + 1 :])

        return bound


def require_functions(f: Any, **optional: Any) -> None:
    for name, given in {"f": f, **{name: x for name, x in optional.items() if x is not None}}.items():
        if not callable(given):
            raise Error(f"{name} is {given!r:.60}.", "pass the function itself, and not its result.")


def require_count(name: str, given: Any, least: int) -> None:
    if not isinstance(given, Integral) or int(given) < least:
        raise Error(f"{name} is {given!r}.", f"pass a whole number of {least} or more.")


def finite_point(inputs: Layout, point: Any) -> Any:
    x = inputs.flat(point)
    if not np.isfinite(x).all():
        at = int(np.argmin(np.isfinite(x)))
        raise Error(f"The point has {inputs.label('x', at)} = {x[at]}.", "check at a point whose entries are finite.")
    return x


@without_our_frames
def check_gradient(
    f: Callable[..., Any],
    x: Any,
    *args: Any,
    grad: Callable[..., Any] | str | Literal[True] | None = None,
    argnums: int | Sequence[int] = 0,
    order: int = 1,
    compiled: bool = False,
    hessian: Callable[..., Any] | None = None,
    hvp: Callable[..., Any] | None = None,
    max_rows: int = 256,
    seed: int = 0,
    progress: Callable[[], Any] | None = None,
) -> Report:
    """Hold a claimed derivative of `f(x, *args)` against the values of `f`. There is no tolerance to choose.

    Args:
        f: The function, which may return a number, an array or nested ones. It gets copies of its arrays.
        x: Its first argument: numbers or arrays, real or complex, which may be nested.
        *args: Its further arguments.
        grad: The claim: a function with the arguments of `f` that returns its gradient (its Jacobian, if `f` returns
            an array), or `"torch"` or `"jax"`. The default is our tape, or the library whose arrays the point holds.
            With `True`, `f` returns `(value, gradient)`, as for SciPy's `jac=True`.
        argnums: The argument, or the tuple of arguments, to differentiate.
        order: The highest order of derivative to check.
        compiled: Whether to run the claim through `jit`.
        hessian: A hand-written `hessian(x, *args)`. It implies order 2.
        hvp: A hand-written `hvp(x, v, *args)`. It implies order 2.
        max_rows: A Jacobian or Hessian of up to this many rows is resolved entry by entry, for a call of the claim
            a row. A larger one is resolved by columns.
        seed: For the random directions.
        progress: Called at each evaluation of `f`.

    Returns:
        A report, which is truthy only for a pass.
    """
    options = {"grad": grad, "argnums": argnums, "order": order, "compiled": compiled, "hessian": hessian, "hvp": hvp}
    require_functions(f, hessian=hessian, hvp=hvp, progress=progress)
    require_count("order", order, 1)
    require_count("max_rows", max_rows, 0)
    require_count("seed", seed, 0)
    if hessian and hvp:
        raise Error("Both hessian and hvp were given.", "check one second derivative at a time.")
    arguments = Arguments((x, *args), argnums)
    engine = choose_engine(grad, arguments.point, compiled)
    given = Layout(arguments.point, "The point")
    start = engine.convert(given.tree(finite_point(given, arguments.point)))
    inputs = Layout(start, "The point")  # JAX may have narrowed it to float32.
    flat, rng = inputs.flat(start), np.random.default_rng(seed)
    ours = type(engine) is TapeEngine
    function, traceable = arguments.bind(f), arguments.bind(f, ours)
    if grad is True:
        function, traceable = _half(function, 0), _half(traceable, 0)
    evaluations, resolution = 0, 0.0

    with quietly(), suggesting_an_engine(f) if ours and grad is None else nullcontext():
        for level in range(1, max(order, 2 if hessian or hvp else 1) + 1):
            comparison = Comparison(_on_numpy(engine, function), inputs, flat, rng)
            comparison.progress = progress or comparison.progress
            if level == 1 and grad is None and is_value_and_gradient(comparison.result, inputs):
                raise unflagged_pair()
            written = {1: f if grad is True else grad if callable(grad) else None, 2: hessian or hvp}.get(level)
            transposed = None
            if written is None:
                source, claim = engine.name, _automatic(engine, traceable)
            else:
                source = _name(written, "the function given") + (" under jit" if compiled else "")
                is_product = level == 2 and written is hvp
                bound = arguments.bind(written, ours and compiled)
                bound = _half(bound, 1) if level == 1 and grad is True else bound
                claim, transposed = _written(engine, bound, source, comparison, is_product)
            report = comparison.run(_from_numpy(engine, claim), transposed and _from_numpy(engine, transposed))
            if report and 1 < comparison.outputs.size <= max_rows:
                report = comparison.resolve_rows(report)
            weights = comparison.outputs.tree(comparison.weights)
            if not report:
                note_randomness(report, comparison)
            if report.verdict == "fail" and written is None and ours:
                _blame(report, comparison, traceable, compiled)
            evaluations += comparison.evaluations
            if not report:
                break
            report.resolution = resolution = max(resolution, report.resolution)
            function, traceable = claim(weights), engine.gradient(traceable, weights)

    report.evaluations, report.order, report.source, report.seed = evaluations, level, source, seed
    report.point = inputs.tree(flat)
    report.reproduce = _call_text(f, (x, *args), arguments, {**options, "max_rows": max_rows, "seed": seed})
    return report


def _half(function: Function, position: int) -> Function:
    """The value, or the gradient, of a function that returns both."""

    def half(point: Any) -> Any:
        if type(pair := function(point)) not in (tuple, list) or len(pair) != 2:
            raise Error(f"grad=True, but the function returned {pair!r:.60}.", "return (value, gradient).")
        return pair[position]

    return half


def _on_numpy(engine: TapeEngine, function: Function) -> Function:
    return lambda point: function(engine.convert(point))


def _from_numpy(engine: TapeEngine, claim: Claim) -> Claim:
    return lambda weights: _on_numpy(engine, claim(weights))


def _automatic(engine: TapeEngine, function: Function) -> Claim:
    return lambda weights: engine.finish(engine.gradient(function, weights))


def _written(
    engine: TapeEngine, function: Callable[..., Any], name: str, comparison: Comparison, is_product: bool
) -> tuple[Claim, Claim | None]:
    """The claim that a hand-written function makes, and the one that its transpose would make."""
    inputs = comparison.inputs
    if is_product:  # A Hessian is symmetric, so its product with the weights is the gradient of their sum.

        def product(weights: Any) -> Function:
            def call(point: Any) -> Any:
                return function(point, engine.convert(map_leaves(np.copy, weights)))

            return Derivative(engine.finish(call), name, inputs, Layout(1.0, "")).weighted(1.0)

        return product, None
    derivative = Derivative(engine.finish(function), name, inputs, comparison.outputs)
    return derivative.weighted, (lambda weights: derivative.weighted(weights, True)) if derivative.is_square else None


def _blame(report: Report, comparison: Comparison, function: Function, compiled: bool) -> None:
    from autodiff.check.culprit import find_culprit

    if compiled and comparison.run(_automatic(TapeEngine(), function)):
        report.reason += "; the tape's own result is right, so the fault is in the compiled code"
    else:
        report.culprit = find_culprit(function, comparison.inputs.tree(comparison.x), comparison.rng)


def _name(function: Any, otherwise: str) -> str:
    name = getattr(function, "__name__", "")
    return name if name.isidentifier() else otherwise


def _literal(value: Any) -> str | None:
    """Source text for a small value, exact to the last bit."""
    if isinstance(value, np.ndarray | np.generic) and value.size <= 24 and value.dtype.kind in "biufc":
        return f"np.array({value.tolist()!r}" + (")" if value.dtype == float else f", '{value.dtype}')")
    if type(value) in (list, tuple, dict):
        parts = {key: _literal(part) for key, part in (parts_of(value) or {}).items()}
        if None in parts.values() or len(parts) > 24:
            return None
        inner = ", ".join(f"{key!r}: {part}" if type(value) is dict else str(part) for key, part in parts.items())
        return {"list": "[{}]", "tuple": "({},)" if parts else "()", "dict": "{{{}}}"}[type(value).__name__].format(
            inner
        )
    return repr(value) if type(value) in (bool, int, float, complex, str, type(None)) else None


def _call_text(f: Any, values: Sequence[Any], arguments: Arguments, options: dict[str, Any]) -> str:
    parts = [_name(f, "f")]
    for at, value in enumerate(values):
        name = f"args[{at - 1}]" if at else "x"
        parts.append(_literal(value) or ("report.point" if arguments.positions == [at] else name))
    defaults = inspect.unwrap(check_gradient).__kwdefaults__
    for name, value in options.items():
        if value != defaults[name]:
            parts.append(f"{name}={_name(value, name) if callable(value) else repr(value)}")
    return f"autodiff.check_gradient({', '.join(parts)})"
