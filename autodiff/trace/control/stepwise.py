"""`scan`, `while_loop` and `cond` as plain Python, for functions that have effects or look at their arguments."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from autodiff import capture
from autodiff.capture import once
from autodiff.tape.boundary import export, live_value, numeric
from autodiff.tensor import escapes
from autodiff.tensor.tensor import wrap
from autodiff.tensor.trees import flatten
from autodiff.tensor.value import innermost
from autodiff.trace import with_stored
from gradients import Traced

Control = Callable[..., Any]


def is_in_graph(x: object) -> bool:
    """Whether `x` is, or wraps, a node of a graph that the user is building."""
    stage = getattr(innermost(live_value(x)), "stage", None)
    return stage is not None and stage.is_public


def unless_effects(stepwise: Control) -> Callable[[Control], Control]:
    """Run `stepwise` in place of the decorated function, if one call of its callbacks cannot stand for all."""

    def decorate(staged: Control) -> Control:
        @functools.wraps(staged)
        def run(*args: object) -> Any:
            with once.standing_for_many(with_stored(args)) as block:
                result = staged(*args)
            if block.stop is None:
                return result
            if any(map(is_in_graph, flatten(args)[0])):
                with once.building_graph():
                    return staged(*args)
            result = stepwise(*args)
            if any(map(is_in_graph, flatten(result)[0])):
                raise block.stop.as_error()
            return result

        return run

    return decorate


def _private(tree: object) -> object:
    """A copy, so that a function's writes to its arguments change nothing outside it."""
    leaves, rebuild = flatten(tree)
    values = [live_value(numeric(x, "A value of the loop")) for x in leaves]
    return rebuild(export([x if isinstance(x, Traced) else x.copy() for x in values]))


def _call(function: Callable[..., object], *args: object) -> Any:
    leaves, rebuild = flatten(_private(args))
    if (
        escapes.raised.get() is None
        and capture.current.get() is None
        and not any(isinstance(x, Traced) for x in leaves)
    ):
        return _private(function(*rebuild(leaves)))
    return _private(capture.call(function, *rebuild(map(wrap, leaves))))


def scan(
    f: Control, init: object, xs: object = None, length: int | None = None, reverse: bool = False
) -> tuple[Any, Any]:
    arrays, rebuild_row = flatten(_private(xs))
    steps = range(len(arrays[0]) if length is None else length)
    carry, rows = init, []
    for at in steps[::-1] if reverse else steps:
        carry, y = _call(f, carry, rebuild_row([x[at] for x in arrays]))
        rows.append(flatten(y))
    if not rows:
        return _private(init), None
    columns = zip(*[leaves for leaves, _ in (rows[::-1] if reverse else rows)], strict=True)
    return carry, rows[0][1]([np.stack(column) for column in columns])


def while_loop(cond_fun: Control, body_fun: Control, value: object) -> Any:
    while _call(cond_fun, value):
        value = _call(body_fun, value)
    return _private(value)


def cond(true_fun: Control, false_fun: Control, pred: object, *operands: object) -> Any:
    return _call(true_fun if pred else false_fun, *operands)
