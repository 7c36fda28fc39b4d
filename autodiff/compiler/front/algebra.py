"""Elementwise terms and reductions, simplified as they are built.

A rewrite here gives NumPy's result for infinities, NaN and signed zeros too. Only powers with a small constant
exponent, and one factoring of a sum, may round differently, and adding the gradient of a read keeps a negative zero.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from autodiff.compiler.front.terms import BOOL, INDEX, Term
from autodiff.compiler.front.views import broadcast, constant, full, place, uniform, varying_axes, view

COMPARISONS = {"less", "less_equal", "greater", "greater_equal", "equal", "not_equal"}
COMMUTATIVE = {"add", "multiply", "equal", "not_equal", "bitwise_and", "bitwise_or", "bitwise_xor"}
LARGEST_EXPANDED_POWER = 16


def apply(name: str, *operands: Term | float, dtype: np.dtype | None = None) -> Term:
    """An elementwise term. Operands broadcast, and a Python number takes the dtype of the last term among them."""
    like = next(x for x in reversed(operands) if isinstance(x, Term))
    table = like.scope.table
    inputs = [x if isinstance(x, Term) else full(table, (), x, like.dtype) for x in operands]
    if dtype is None:
        dtype = BOOL if name in COMPARISONS or name == "signbit" else like.dtype
    shape = like.shape
    if any(x.shape != shape for x in inputs):
        shapes = {x.shape for x in inputs} - {()}
        shape = shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes)
        inputs = [broadcast(x, shape) for x in inputs]
    if 0 in shape:
        return full(table, shape, 0, dtype)
    if shape:
        varying = sorted(set().union(*map(varying_axes, inputs)))
        if len(varying) < len(shape):  # compute first and broadcast afterwards
            positions = [varying.index(axis) if axis in varying else None for axis in range(len(shape))]
            core = tuple(shape[axis] for axis in varying)
            return place(apply(name, *(place(x, positions, core) for x in inputs), dtype=dtype), varying, shape)
    if name in COMMUTATIVE:
        inputs.sort(key=lambda x: (uniform(x) is not None, x.serial))
    return _simplified(name, inputs, dtype) or table.make("map", tuple(inputs), name, shape, dtype)


def is_map(x: Term, name: str) -> bool:
    return x.kind == "map" and x.params == name


def _is_lone_row(x: Term) -> bool:
    """Whether `x` is the gradient of a read at a variable index. Adding it need not touch the other entries."""
    if x.kind != "write" or x.params[1] != "add" or uniform(x.inputs[0]) != 0:
        return False
    return not any(map(varying_axes, x.inputs[2:]))


def _simplified(name: str, inputs: list[Term], dtype: np.dtype) -> Term | None:
    x, y, last = inputs[0], inputs[-1], uniform(inputs[-1])
    if name == "where":
        if (known := uniform(x)) is not None or inputs[1] is y:
            return inputs[1] if known else y
    elif all(term.kind == "literal" for term in inputs) and hasattr(np, name):
        with np.errstate(all="ignore"):
            value = last.astype(dtype) if name == "astype" else getattr(np, name)(*(term.params for term in inputs))
        return full(x.scope.table, (), value, dtype)
    elif name in ("negative", "invert") and is_map(x, name):
        return x.inputs[0]
    elif name == "add" and (is_map(y, "negative") or is_map(x, "negative")):
        x, y = (x, y) if is_map(y, "negative") else (y, x)
        return apply("subtract", x, y.inputs[0])
    elif name == "add" and (_is_lone_row(x) or _is_lone_row(y)):
        x, row = (x, y) if _is_lone_row(y) else (y, x)
        return x.scope.table.make("write", (x, *row.inputs[1:]), row.params, x.shape, dtype)
    elif name == "subtract" and is_map(y, "negative"):
        return apply("add", x, y.inputs[0])
    elif last is not None and len(inputs) == 2:
        return _with_literal(name, x, y, last)
    return None


def _with_literal(name: str, x: Term, y: Term, value: Any) -> Term | None:
    real = x.dtype.kind == "f"
    if name in ("multiply", "divide") and value in (1, -1):
        return x if value == 1 else apply("negative", x)
    if name == "divide" and abs(math.frexp(value)[0]) == 0.5 and 1e-30 < abs(value) < 1e30:
        return apply("multiply", x, 1 / value)
    if name in ("add", "subtract") and value == 0 and (not real or np.signbit(value) == (name == "add")):
        return x
    if name in ("bitwise_and", "bitwise_or") and x.dtype == BOOL:
        return x if value == (name == "bitwise_and") else y
    if name == "power" and real and abs(value) <= LARGEST_EXPANDED_POWER and 2 * value == round(2 * value):
        return _power(x, float(value))
    return None


def _power(x: Term, exponent: float) -> Term:
    if exponent == 0.5:  # as NumPy does
        return apply("sqrt", x)
    whole = int(abs(exponent))
    if whole == abs(exponent):
        result = integer_power(x, whole)
    else:  # pow treats -0.0 as 0.0 and -inf as inf here, and sqrt does not
        x = apply("add", apply("where", apply("equal", x, -np.inf), np.inf, x), 0.0)
        result = apply("multiply", integer_power(x, whole), apply("sqrt", x))
    return apply("divide", 1.0, result) if exponent < 0 else result


def integer_power(x: Term, exponent: int) -> Term:
    if exponent <= 1:
        return x if exponent else full(x.scope.table, x.shape, 1, x.dtype)
    half = integer_power(x, exponent // 2)
    square = apply("multiply", half, half)
    return apply("multiply", square, x) if exponent % 2 else square


def cast(x: Term, dtype: np.dtype) -> Term:
    if x.dtype == dtype:
        return x
    if x.kind == "view" and x.size == x.inputs[0].size:  # a matrix and its transpose then share one factorisation
        return view(cast(x.inputs[0], dtype), x.params, x.shape)
    return apply("not_equal", x, 0) if dtype == BOOL else apply("astype", x, dtype=dtype)


def is_nan(x: Term) -> Term:
    return apply("not_equal", x, x) if x.dtype.kind == "f" else full(x.scope.table, x.shape, False, BOOL)


def neutral(name: str, dtype: np.dtype) -> Any:
    """The value that a reduction starts from."""
    if name in ("maximum", "minimum"):
        low, high = (-np.inf, np.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        return low if name == "maximum" else high
    return name in ("multiply", "bitwise_and")


def for_dtype(name: str, dtype: np.dtype) -> str:
    """NumPy's arithmetic on booleans is logic."""
    if dtype != BOOL:
        return name
    if name in ("add", "maximum", "fmax"):
        return "bitwise_or"
    return "bitwise_and" if name in ("multiply", "minimum", "fmin") else name


def reduce(name: str, x: Term, axes: Sequence[int] | None = None) -> Term:
    """Combine the entries along `axes`, or all of them, with the binary function `name`."""
    table, name = x.scope.table, for_dtype(name, x.dtype)
    axes = tuple(range(len(x.shape)) if axes is None else sorted(axes))
    kept = [axis for axis in range(len(x.shape)) if axis not in axes]
    shape = tuple(x.shape[axis] for axis in kept)
    if x.size == 0:
        return full(table, shape, neutral(name, x.dtype), x.dtype)
    repeats = math.prod(x.shape[axis] for axis in axes)
    if repeats == 1 or (name != "multiply" and varying_axes(x).isdisjoint(axes)):
        first = place(x, [kept.index(axis) if axis in kept else None for axis in range(len(x.shape))], shape)
        return apply("multiply", first, cast(full(table, (), repeats, INDEX), x.dtype)) if name == "add" else first
    if name == "add" and is_map(x, "negative"):
        return apply("subtract", 0, reduce(name, x.inputs[0], axes))
    if name == "add" and is_map(x, "multiply"):
        # The gradient of a softmax sums its exponentials again, times a factor: that would cost a pass over them.
        for weights, factor in (x.inputs, x.inputs[::-1]):
            summed = is_map(weights, "exp") and table.has("reduce", weights, (name, axes), shape)
            if summed and varying_axes(factor).isdisjoint(axes):
                return apply("multiply", reduce(name, weights, axes), reduce("maximum", factor, axes))
    return table.make("reduce", (x,), (name, axes), shape, x.dtype)


def keep_axes(reduced: Term, axes: Sequence[int], source: Term) -> Term:
    """A reduction of `source` with its `axes` put back, at length 1."""
    shape = tuple(1 if axis in axes else extent for axis, extent in enumerate(source.shape))
    return place(reduced, [axis for axis in range(len(shape)) if axis not in axes], shape)


def position_of_extreme(name: str, x: Term, axis: int) -> Term:
    """argmax or argmin: the first position that holds the extreme or a NaN."""
    hit = apply("bitwise_or", apply("equal", x, keep_axes(reduce(name, x, [axis]), [axis], x)), is_nan(x))
    positions = place(constant(x.scope.table, np.arange(x.shape[axis], dtype=INDEX)), [axis], x.shape)
    return reduce("minimum", apply("where", hit, positions, x.shape[axis] - 1), [axis])


def cumulate(name: str, x: Term, axis: int, *factor: Term) -> Term:
    axis %= len(x.shape)
    if x.size == 0 or x.shape[axis] == 1:
        return x
    return x.scope.table.make("cumulate", (x, *factor), (for_dtype(name, x.dtype), axis), x.shape, x.dtype)
