"""`scan`, `while_loop` and `cond` as they are exported: they also take, and close over, values of unknown shape.

Then each callback runs once, now, into a graph of its own, and the loop or branch stays one pending node that calls
those graphs as functions.
"""

from __future__ import annotations

import contextlib
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from autodiff import capture
from autodiff.capture import once
from autodiff.graph.node import Node, UnknownShapeError, topological_order
from autodiff.session import frozen
from autodiff.session.builder import Builder
from autodiff.session.functions import GraphFunction
from autodiff.session.sizes import Size
from autodiff.session.unsized import Unsized, defer, dims_of, handle
from autodiff.tape.boundary import live_value, numeric
from autodiff.tensor.batched import map_batch
from autodiff.tensor.tensor import Tensor, unwrap
from autodiff.tensor.tracebacks import without_our_frames
from autodiff.tensor.trees import flatten, flatten_like, map_leaves
from autodiff.trace.control import staged
from gradients import Error, Spec, Traced
from gradients.arrays import PYTHON_NUMBERS

Closure = Sequence[object]
"""The values from outside that a body takes after its own arguments. Any that it has no input for are ignored."""


class _Body(Builder):
    """A callback's graph. Traced values from outside become its last inputs."""

    def __init__(self, function: Callable[..., object], arguments: object) -> None:
        super().__init__()
        specs, rebuild = flatten(arguments)
        inputs = [self.leaf(spec.spec, {}, "input") for spec in specs]
        with once.building_graph():
            self.result = capture.call(function, *rebuild(map(handle, inputs)))
        leaves, rebuild = flatten(self.result)
        results = [self.lift(y) if isinstance(y, Traced) else y for y in map(unwrap, leaves)]
        outputs = [y for y in results if isinstance(y, Node)]
        self.closure: list[Any] = [value for value, _ in self.captured.values()]
        if self.suspicions.any_floats:  # So that the graph around it can tell whether they came from a variable.
            self.closure += [x for node in topological_order(outputs) for x in frozen.floats_in(node)]
        inputs += [node for _, node in self.captured.values()]
        self.run = GraphFunction(self, inputs, rebuild(results), "function", keeps_plain=True)

    def lift(self, value: object) -> Node:
        if not isinstance(value, Traced) or (isinstance(value, Node) and value.stage is self):
            return super().lift(value)
        if id(value) not in self.captured:
            self.captured[id(value)] = value, self.leaf(value, {}, "closure")
        return self.captured[id(value)][1]

    def check_same_graph(self, operands: Sequence[object]) -> None:
        """Nodes of the graphs around it are welcome."""


def _closing_over(body: GraphFunction, closure: Sequence[object]) -> Callable[..., Any]:
    def call(*args: object) -> object:
        return body(*[*flatten(args)[0], *closure][: len(body.inputs)])

    return call


class _Like:
    """A spec as one leaf of a tree."""

    def __init__(self, x: object, skipped_axes: int = 0, dtype: object = None) -> None:
        value = live_value(numeric(x, "An operand of a loop or branch"))
        dims = dims_of(value)
        self.spec = Spec(dims and dims[skipped_axes:], dtype or value.dtype)  # type: ignore[arg-type]


def _loop_body(function: Callable[..., object], init: object, rows: list[Any], carry_of: Callable[[Any], Any]) -> Any:
    """The body, and the carry that it takes. A Python number takes the dtype that the loop gives it."""
    leaves, rebuild = flatten(init)
    likes = list(map(_Like, leaves))
    while True:
        body = _Body(function, [rebuild(likes), *rows])
        try:
            returned = flatten_like(init, carry_of(body.result))
        except (ValueError, TypeError, IndexError):  # The loop itself will say what is wrong.
            return body, rebuild(likes)
        dtypes = [
            np.result_type(like.spec.dtype, getattr(y, "dtype", y)) if type(x) in PYTHON_NUMBERS else like.spec.dtype
            for x, y, like in zip(leaves, returned, likes)
        ]
        if dtypes == [like.spec.dtype for like in likes]:
            return body, rebuild(likes)
        likes = [_Like(x, dtype=dtype) for x, dtype in zip(leaves, dtypes)]


# What the pending nodes call, once the shapes are known.


def _run_scan(body: GraphFunction, closure: Closure, init: object, xs: object, length: object, reverse: bool) -> object:
    return staged.scan(_closing_over(body, closure), init, xs, length, reverse)


def _run_while_loop(
    test: GraphFunction, tested: Closure, body: GraphFunction, closure: Closure, init: object
) -> object:
    return staged.while_loop(_closing_over(test, tested), _closing_over(body, closure), init)


def _run_cond(sides: list[GraphFunction], closures: list[Closure], pred: object, operands: Sequence[object]) -> object:
    if_true, if_false = map(_closing_over, sides, closures)
    return staged.cond(if_true, if_false, pred, *operands)


def _run_vmap(body: GraphFunction, closure: Closure, batches: list[Tensor]) -> object:
    size, *others = {len(x) for x in batches}
    if others:
        raise ValueError("the mapped axes differ in length")
    apply = _closing_over(body, closure)
    return map_batch(lambda examples: list(map(unwrap, apply(*examples))), list(map(unwrap, batches)), size)


DEFERRED_CONTROL: dict[str, Callable[..., object]] = {
    "scan": _run_scan,
    "while_loop": _run_while_loop,
    "cond": _run_cond,
    "vmap": _run_vmap,
}


def _scan(f: Any, init: object, xs: object, length: object, reverse: bool) -> Any:
    body, _ = _loop_body(f, init, [map_leaves(lambda x: _Like(x, 1), xs)], lambda pair: pair[0])
    return defer(_run_scan, (body.run, body.closure, init, xs, length, bool(reverse)), {}, "scan")


def _while_loop(cond_fun: Any, body_fun: Any, init_val: object) -> Any:
    body, carry = _loop_body(body_fun, init_val, [], lambda carry: carry)
    test = _Body(cond_fun, [carry])
    return defer(_run_while_loop, (test.run, test.closure, body.run, body.closure, init_val), {}, "while_loop")


def _cond(true_fun: Any, false_fun: Any, pred: object, *operands: object) -> Any:
    sides = [_Body(f, map_leaves(_Like, operands)) for f in (true_fun, false_fun)]
    return defer(_run_cond, ([x.run for x in sides], [x.closure for x in sides], pred, operands), {}, "cond")


def map_examples(function: Callable[[list[Any]], list[Any]], batches: Sequence[object]) -> list[Any]:
    """The values of `function` for each row of `batches`, stacked: what `vmap` does where a shape is unknown."""
    body = _Body(lambda *examples: function(list(map(unwrap, examples))), [_Like(x, 1) for x in batches])
    return defer(_run_vmap, (body.run, body.closure, list(batches)), {}, "vmap")


def _for_any_shape(sized: Callable[..., object], unsized: Callable[..., object], count: int, *args: object) -> Any:
    """The first `count` of `args` are the user's functions."""
    for function in args[:count]:
        if not callable(function):
            raise Error(
                f"{sized.__name__} was given {function!r:.60} where a function is due.",
                "pass the function itself, or a lambda, and not its result.",
            )
    if not any(isinstance(x, Unsized | Size) for x in flatten(args)[0]):
        with contextlib.suppress(UnknownShapeError):  # A callback closes over such a value.
            return sized(*args)
    return unsized(*args)


@without_our_frames
def scan(
    f: Callable[[Any, Any], tuple[Any, Any]],
    init: object,
    xs: object = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
) -> tuple[Any, Any]:
    """Run `carry, y = f(carry, x)` for each row `x` of `xs`, as one op.

    Args:
        f: One step. It runs once, on values without numbers, so it branches with `np.where` or `cond`.
        init: The first carry, which may be nested. Each step keeps its nesting, shapes and dtypes.
        xs: An array, or nested arrays, whose first axis is the step.
        length: The number of steps, if there is no `xs`.
        reverse: Whether to start from the last row.
        unroll: Accepted for JAX's sake; it changes nothing.

    Returns:
        The last carry, and the `y` of all steps, stacked in the order of the rows.
    """
    if not isinstance(length, numbers.Integral | Traced | None):
        raise Error(f"The length of scan is {length!r}.", "pass a whole number.")
    return _for_any_shape(staged.scan, _scan, 1, f, init, xs, length, reverse)


@without_our_frames
def while_loop(cond_fun: Callable[[Any], Any], body_fun: Callable[[Any], Any], init_val: object) -> Any:
    """Run `value = body_fun(value)` while `cond_fun(value)` holds, as one op.

    Args:
        cond_fun: Gives one boolean. Like `body_fun` it runs once, on values without numbers.
        body_fun: One step, which keeps the value's nesting, shapes and dtypes.
        init_val: The first value, which may be nested.

    Returns:
        The last value.
    """
    return _for_any_shape(staged.while_loop, _while_loop, 2, cond_fun, body_fun, init_val)


@without_our_frames
def cond(pred: object, true_fun: Callable[..., object], false_fun: Callable[..., object], *operands: object) -> Any:
    """`true_fun(*operands)` if `pred`, else `false_fun(*operands)`. Only that side is run and differentiated.

    Args:
        pred: One boolean or number.
        true_fun: The side for a true `pred`.
        false_fun: The other side, whose result has the same nesting, shapes and dtypes.
        *operands: Arguments for either side. They may close over values as well.
    """
    return _for_any_shape(staged.cond, _cond, 2, true_fun, false_fun, pred, *operands)
