"""From a NumPy call with traced arguments to the table's entry for it."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from autodiff.tensor import escapes
from autodiff.tensor.signatures import Casting, Function, Numeric
from gradients import Entry, NoRuleError, Op, Traced, UnsupportedError, find
from gradients.arrays import as_array, as_operand
from gradients.base.arithmetic import cast
from gradients.base.creation import asarray
from gradients.families.elementwise import loop_dtypes
from gradients.op import is_inexact
from gradients.registry import name_of
from gradients.traced import dtype_of, map_nested, may_vary, observe, shape_of, spec_of, traced_within

_HOLDS_NOTHING = frozenset({int, float, bool, str, type(None), np.ndarray})


def top_of(args: Iterable[object], kwargs: dict[str, object]) -> Any:
    """The traced value with the highest level among a call's arguments, or None."""
    top = None
    for x in (*args, *kwargs.values()) if kwargs else args:
        if type(x) in _HOLDS_NOTHING:
            continue
        for found in (x,) if isinstance(x, Traced) else traced_within(x):
            if top is None or found.level > top.level:
                top = found
    return top


def call_function(function: Function, args: Sequence[object], kwargs: dict[str, object]) -> object:
    """`function(*args, **kwargs)`, for any function of NumPy's."""
    entry = find(function)
    if entry is not None:
        return call_entry(entry, args, kwargs)
    top = top_of(args, kwargs)
    return function(*args, **kwargs) if top is None else top.call_unknown(function, args, kwargs)


def call_entry(entry: Entry, args: Sequence[object], kwargs: dict[str, Any]) -> object:
    """Run `entry` with the arguments of its function, `out=` and a ufunc's keywords included."""
    if kwargs:
        kwargs = {name: x for name, x in kwargs.items() if x is not np._NoValue}  # type: ignore[attr-defined]
        if type(kwargs.get("dtype")) is type(np.dtype):  # A class of dtypes, which `np.dtype` would take for `object`.
            kwargs["dtype"] = kwargs["dtype"].type
        if kwargs.get("out") is Ellipsis:  # No `out`, but an array even where the result is a scalar.
            return asarray(call_entry(entry, args, {**kwargs, "out": None}))
    if type(entry.function) is np.ufunc and (kwargs or len(args) > entry.function.nin):
        return _call_ufunc(entry, args, **kwargs)
    out = kwargs.pop("out", None) if entry.kind != "registered" else None
    if entry.out_position is not None and entry.out_position < len(args):
        out, args = args[entry.out_position], [None if at == entry.out_position else x for at, x in enumerate(args)]
    top = args[0] if args and isinstance(args[0], Traced) and args[0].level == math.inf else top_of(args, kwargs)
    try:
        if top is None:
            result = (entry.call if entry.always else entry.function)(*args, **kwargs)
        else:
            result = top.call_known(entry, args, kwargs)
    except TypeError:
        _check_signature(entry, args, kwargs)
        raise
    if entry.gives_array and isinstance(result, Traced) and result.level == math.inf and result.is_scalar:
        result = asarray(result)
    if entry.overwritten is not None:
        result = _overwrite(entry.overwritten(args, kwargs, result), result)
    return result if out is None else write_out(out, result)


def _overwrite(writes: list[tuple[object, object]], result: object) -> object:
    """Make the `writes`. A part of `result` that is written to an argument becomes that argument."""
    targets = {id(new): write_out(target, new) for target, new in writes}
    return map_nested(lambda part: targets.get(id(part), part), result) if writes else result


def _check_signature(entry: Entry, args: Sequence[object], kwargs: dict[str, object]) -> None:
    try:
        inspect.signature(entry.call).bind(*args, **kwargs)
    except TypeError as mismatch:
        raise _unsupported(entry, str(mismatch)) from None


def _unsupported(entry: Entry, why: str) -> UnsupportedError:
    cause = f"{entry.name} cannot be differentiated with these arguments: {why}."
    fix = "leave that argument out, or register a rule for the function with override=True."
    return escapes.remember(UnsupportedError(cause, fix))


def _call_ufunc(
    entry: Entry,
    args: Sequence[object],
    out: object = None,
    where: ArrayLike = True,
    dtype: DTypeLike | None = None,
    casting: Casting = "same_kind",
    order: str = "K",
    subok: bool = True,
    **rest: object,
) -> object:
    count = entry.function.nin
    inputs, outs = args[:count], args[count:] or (out if isinstance(out, tuple) else (out,))
    if dtype is not None:
        dtype = np.dtype(dtype)
        if dtype.hasobject:
            raise _unsupported(entry, "got dtype=object")
        inputs = _cast_for_result(entry.function, list(map(as_operand, inputs)), dtype, casting)
    if rest and (entry.function.signature is None or entry.kind != "composite"):
        raise _unsupported(entry, f"got the keyword {next(iter(rest))!r}")
    result = top_of(inputs, {}).call_known(entry, inputs, rest) if rest else call_entry(entry, inputs, {})
    results = result if isinstance(result, tuple) else (result,)
    written = []
    for part, target in zip(results, (*outs, *[None] * len(results))):
        if where is not True:
            part = np.where(where, part, part.dtype.type(0) if target is None else target)
        if target is None and order in ("C", "F") and len(shape_of(part)) > 1:
            part = asarray(part, order=order)
        written.append(part if target is None else write_out(target, part, casting))
    return tuple(written) if isinstance(result, tuple) else written[0]


def _cast_for_result(ufunc: np.ufunc, inputs: list[object], dtype: np.dtype, casting: str) -> list[Numeric]:
    """The inputs as NumPy casts them for a result of `dtype`. Where it has no such loop, its own error is raised."""
    signature = (*[None] * ufunc.nin, *[dtype] * ufunc.nout)
    return list(map(cast, inputs, loop_dtypes(ufunc, inputs, signature=signature, casting=casting)))


def write_out(target: Any, result: Any, casting: Casting = "same_kind") -> object:
    """Write `result` into `target`, as `out=` and `+=` do, and return `target`."""
    if result.dtype != target.dtype and not np.can_cast(result.dtype, target.dtype, casting):
        raise TypeError(f"Cannot cast output from {result.dtype!r} to {target.dtype!r} with casting rule {casting!r}")
    if shape_of(result) != target.shape and np.broadcast_shapes(shape_of(result), target.shape) != target.shape:
        raise ValueError(f"output operand with shape {target.shape} doesn't match the broadcast shape {result.shape}")
    if type(target) is np.ndarray:
        if may_vary(result) and is_inexact(result):
            raise escapes.write_to_plain_array()
        result = np.asarray(result)
        for listener in WRITE_LISTENERS:
            listener(target)
    target[...] = result
    return target


WRITE_LISTENERS: list[Callable[[np.ndarray], None]] = []
"""Told before a plain array is written, so that a tape which has read it can take a copy."""


def call_ufunc_method(ufunc: np.ufunc, method: str, inputs: Sequence[object], kwargs: dict[str, Any]) -> object:
    if method == "outer":
        first, second = map(as_array, inputs)
        return call_function(ufunc, (first.reshape(first.shape + (1,) * second.ndim), second), kwargs)
    if method == "__call__":
        return call_function(ufunc, inputs, kwargs)
    if "out" in kwargs:
        (kwargs["out"],) = kwargs["out"]
    return call_function(getattr(ufunc, method), inputs, kwargs)


def _refuse(g: object, needed: Sequence[bool], operands: Sequence[object], out: object, function: str) -> NoReturn:
    raise NoRuleError.about(function)


no_rule = Op(
    "no_rule",
    lambda result, *inputs, function: result,
    pullback=_refuse,
    infer=lambda result, *inputs, function: spec_of(result),
)


def _read_only(x: object) -> object:
    if not isinstance(x, Traced):
        return x
    return np.broadcast_to(observe(x), x.shape) if x.shape else observe(x)


def call_without_rule(function: Function, args: Sequence[object], kwargs: dict[str, object]) -> object:
    """Run `function` on the real values. It is an error only if a gradient later has to pass through its results."""
    name = name_of(function)
    inputs = [x for x in traced_within((args, kwargs)) if is_inexact(x) and x.may_vary()]
    try:
        results = function(*map_nested(_read_only, args), **map_nested(_read_only, kwargs))
    except ValueError as error:
        if "read-only" in str(error):
            raise escapes.remember(NoRuleError.about(name)) from None
        raise

    def mark(result: object) -> object:
        if not inputs or isinstance(result, (str, int, np.dtype, type)):
            return result
        numeric = type(result) is np.ndarray or isinstance(result, (np.generic, float, complex))
        if not numeric or dtype_of(result).kind in "OV":
            raise escapes.remember(NoRuleError.about(name))  # It wrote somewhere, or wrapped the value in an object.
        return no_rule(np.array(result)[()], *inputs, function=name) if is_inexact(result) else result

    return map_nested(mark, results)
