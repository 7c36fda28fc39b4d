"""`scan`, `while_loop` and `cond` as ops.

A callback runs once, on nodes. Whatever traced values it closes over become operands of the op, so derivatives reach
them, and the op then goes wherever its operands are: to NumPy, a tape, a graph or `jit`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import numpy as np

from autodiff import capture
from autodiff.graph.control import cond as cond_op
from autodiff.graph.control import while_loop as while_op
from autodiff.graph.control.fission import build_scan
from autodiff.graph.function import Function
from autodiff.tape.boundary import export, live_value, numeric
from autodiff.tape.data import Data, Shaped
from autodiff.tensor.tensor import Tensor
from autodiff.tensor.trees import children, flatten, flatten_like
from autodiff.trace import active
from autodiff.trace.control import stepwise
from autodiff.trace.control.callback import Callback
from gradients import Error, Spec, Traced
from gradients.arrays import PYTHON_NUMBERS
from gradients.base.arithmetic import cast
from gradients.traced import spec_of

if TYPE_CHECKING:
    from autodiff.trace.control.body import Body


def _new_stage() -> Callback | Body:
    if (tracing := active.get()) is None:
        return Callback()
    from autodiff.trace.control.body import Body  # It brings the compiler with it.

    return Body(tracing)


def _values(leaves: Sequence[object], what: str) -> list[Any]:
    return [live_value(numeric(leaf, what)) for leaf in leaves]


def _built(build: Callable[..., Sequence[object]], *args: object, **params: object) -> list[object]:
    """The results of a loop or a branch, which a trace does not work out unless Python asks for them."""
    with nullcontext() if (tracing := active.get()) is None else tracing.innermost.deferring():
        return export(list(build(*args, **params)))


def _describe(x: Shaped) -> str:
    return f"shape {x.shape} and dtype {x.dtype}"


def _paths(tree: object, path: str) -> list[str]:
    """How to reach each leaf, such as `carry[0]['mean']`."""
    branches = children(tree)
    if branches is None:
        return [path]
    if hasattr(tree, "__dataclass_fields__"):
        steps = [f".{name}" for name in tree.__dataclass_fields__]
    else:
        steps = [f"[{key!r}]" for key in (tree if isinstance(tree, dict) else range(len(branches)))]
    return [found for step, branch in zip(steps, branches) for found in _paths(branch, path + step)]


def _matched(model: object, tree: object, name: str, what: str) -> list[Any]:
    """The leaves of `tree` in the order of those of `model`, which must be nested alike."""
    expected, found = _paths(model, name), _paths(tree, name)
    if sorted(expected) != sorted(found):
        raise Error(
            f"{what}: {', '.join(found) or 'nothing'} against {', '.join(expected) or 'nothing'}.",
            "return the same number of values, nested in the same way.",
        )
    return flatten_like(model, tree)


def _stage_loop(
    step: Callable[[Callback | Body, Any, list[Tensor]], tuple[Any, list[Any]]], init: object, rows: Sequence[Spec]
) -> tuple[Function, list[Any], list[Any]]:
    """The body for `step(stage, carry, rows) -> (carry, rows)`, what it closed over, and the initial carries."""
    leaves, rebuild = flatten(init)
    state = _values(leaves, "A carried value")
    while True:
        stage = _new_stage()
        inputs, handles = stage.inputs_like([*state, *rows])
        carry, ys = step(stage, rebuild(handles), handles[len(state) :])
        returned = _matched(init, carry, "carry", "The loop's function returns other values than it carries")
        new = [
            old.dtype.type(leaf) if type(leaf) in PYTHON_NUMBERS and np.result_type(old.dtype, leaf) == old.dtype else x
            for leaf, x, old in zip(returned, _values(returned, "A carried value"), state)
        ]
        # A Python number takes the dtype that the loop gives it, as `total = 0` does in a plain loop.
        widened = [
            cast(old, np.result_type(old.dtype, x.dtype)) if type(leaf) in PYTHON_NUMBERS else old
            for leaf, old, x in zip(leaves, state, new)
        ]
        if all(x.dtype == old.dtype for x, old in zip(widened, state)):
            break
        state = widened
    for path, old, x in zip(_paths(init, "carry"), state, new):
        if spec_of(old) != spec_of(x):
            raise Error(
                f"{path} enters the loop with {_describe(old)}, but one step gives it {_describe(x)}.",
                "give the initial value the shape and dtype that the loop keeps.",
            )
    body, captured = stage.close(inputs, [*new, *_values(ys, "A result of the loop's function")])
    return body, captured, state


@stepwise.unless_effects(stepwise.scan)
def scan(
    f: Callable[..., object], init: object, xs: object = None, length: int | None = None, reverse: bool = False
) -> tuple[Any, Any]:
    leaves, rebuild_rows = flatten(xs)
    arrays = _values(leaves, "A scanned value")
    lengths = {x.shape[0] if x.shape else -1 for x in arrays} | ({int(length)} if length is not None else set())
    if len(lengths) != 1 or min(lengths) < 0:
        shapes = ", ".join(str(x.shape) for x in arrays) or "no arrays"
        raise Error(
            f"scan needs one number of steps, but got {shapes} and length={length}.",
            "give arrays whose first axes agree, or a length of 0 or more.",
        )
    rebuild_ys: Any = None

    def step(stage: Callback | Body, carry: object, rows: list[Tensor]) -> tuple[Any, list[Any]]:
        nonlocal rebuild_ys
        pair = stage.call(f, carry, rebuild_rows(rows))
        if not isinstance(pair, (tuple, list)) or len(pair) != 2:
            raise Error("The function given to scan did not return a pair.", "return (carry, y); y may be None.")
        ys, rebuild_ys = flatten(pair[1])
        return pair[0], ys

    body, captured, state = _stage_loop(step, init, [Spec(x.shape[1:], x.dtype) for x in arrays])
    results = _built(
        build_scan, body, [*state, *arrays, *captured], len(state), len(arrays), min(lengths), bool(reverse)
    )
    return flatten(init)[1](results), rebuild_ys(results[len(state) :])


def _predicate(value: object, what: str) -> Data:
    (flag,) = _values([value], what)
    if flag.shape or flag.dtype != bool:
        raise Error(f"{what} has {_describe(flag)}.", "make it one boolean, with a comparison, np.any or np.all.")
    return flag


@stepwise.unless_effects(stepwise.while_loop)
def while_loop(cond_fun: Callable[[Any], Any], body_fun: Callable[[Any], Any], init_val: object) -> Any:
    body, captured, state = _stage_loop(lambda stage, carry, _: (stage.call(body_fun, carry), []), init_val, [])
    rebuild = flatten(init_val)[1]
    stage = _new_stage()
    inputs, handles = stage.inputs_like(state)
    test = stage.close(inputs, [_predicate(stage.call(cond_fun, rebuild(handles)), "The condition of while_loop")])
    return rebuild(_built(while_op.loop_on, test, (body, captured), state))


@stepwise.unless_effects(stepwise.cond)
def cond(true_fun: Callable[..., object], false_fun: Callable[..., object], pred: object, *operands: object) -> Any:
    (flag,) = _values([pred], "The predicate of cond")
    flag = _predicate(flag if flag.dtype == bool else flag != 0, "The predicate of cond")
    leaves, rebuild = flatten(operands)
    values = _values(leaves, "An operand of cond")
    if not isinstance(flag, Traced):
        # Copies, so that a write to an operand stays inside the function here too.
        private = [Tensor(x if isinstance(x, Traced) else x.copy()) for x in values]
        results, rebuild_results = flatten(capture.call(true_fun if flag else false_fun, *rebuild(private)))
        return rebuild_results(export(_values(results, "A result of cond")))
    stages = _new_stage(), _new_stage()
    inputs, handles = zip(*[stage.inputs_like(values) for stage in stages])
    first, second = (stage.call_side(f, *rebuild(x)) for stage, f, x in zip(stages, (true_fun, false_fun), handles))
    results, rebuild_results = flatten(first)
    pairs = zip(results, _matched(first, second, "result", "The two sides of cond return different values"))
    outputs = [_alike(path, pair) for path, pair in zip(_paths(first, "result"), pairs)]
    sides = [stage.close(inputs[at], [pair[at] for pair in outputs]) for at, stage in enumerate(stages)]
    functions, captured = cond_op.join_sides(sides, len(values))
    return rebuild_results(_built(cond_op.cond, flag, *values, *captured, **functions))


def _alike(path: str, pair: tuple[Any, Any]) -> list[Data]:
    """One result of both sides. A Python number takes the other side's dtype."""
    values = _values(pair, "A result of cond")
    dtype = np.result_type(*[leaf if type(leaf) in PYTHON_NUMBERS else x.dtype for leaf, x in zip(pair, values)])
    first, second = (cast(x, dtype) if type(leaf) in PYTHON_NUMBERS else x for leaf, x in zip(pair, values))
    if spec_of(first) != spec_of(second):
        raise Error(
            f"{path} has {_describe(first)} on the true side of cond, but {_describe(second)} on the false side.",
            "return the same shape and dtype from both.",
        )
    return [first, second]
