"""NumPy's and SciPy's functions on holders. NumPy would call the holder's Python from C, where it is not followed.

A rule computes on bare entries, so it serves only where the true function strips the holder too. Otherwise the
function's own source is followed, and reaches the holder's methods as it does in a plain call.
"""

from __future__ import annotations

import inspect
from collections import deque
from contextlib import suppress

import numpy as np
from numpy._core import fromnumeric

from autodiff.capture import unfollowed
from autodiff.capture.handles import HOLDER, OPAQUE, survey_call, within
from autodiff.capture.holders.entries import is_holder
from autodiff.capture.holders.stripping import stripping
from autodiff.capture.holders.subclasses import (
    ArrayBase,
    highest,
    hold,
    like,
    method_of,
    past_handlers,
    priority_of,
    wrap_like,
)
from autodiff.capture.observer import current
from autodiff.capture.operators import as_entries, as_nested_entries
from autodiff.capture.origins import special
from autodiff.capture.resolver import (
    ARRAY_FUNCTION,
    OVERRIDES_BY_OPERANDS,
    Run,
    Transparent,
    call_surveyed,
    follow,
    has_array_methods,
    is_followed,
    override,
    resolve,
)
from autodiff.tensor.mirror import bare, is_subclass
from gradients import Entry, Traced, find
from gradients.traced import Array, map_nested

Arguments = tuple[Array, ...]
Keywords = dict[str, Array]
_REDUCTION_OPTIONS = {
    "reduce": ("axis", "dtype", "out", "keepdims", "initial", "where"),
    "accumulate": ("axis", "dtype", "out"),
}
# NumPy's compiled functions whose result takes the class of an argument.
_KEEP_FIRST = (np.asanyarray, np.empty_like)
_FROM_NESTED = (np.array, np.asarray, np.asanyarray, np.ascontiguousarray)
_KEEP_HIGHEST = (np.dot, np.inner)


def call_with_objects(function: Run, args: Arguments, kwargs: Keywords, found: int) -> Array:
    """A call of code that is not followed, whose arguments have the flags `found`, and are not all arrays."""
    ufunc = function if type(function) is np.ufunc else getattr(function, "__self__", None)
    if type(ufunc) is np.ufunc and found & HOLDER:
        return _call_ufunc(ufunc, "__call__" if ufunc is function else function.__name__, args, kwargs)
    if function is ufunc and len(args) == 1 and not kwargs:  # NumPy's loop over objects calls their method.
        name = {"absolute": "__abs__", "negative": "__neg__"}.get(function.__name__, function.__name__)
        if is_followed(method := special(type(args[0]), name)) and not has_array_methods(type(args[0])):
            return resolve(method)(args[0])
    if type(function) is ARRAY_FUNCTION:
        owners = _with_handlers(within((args, kwargs)), "__array_function__")
        for owner in owners:
            kinds = tuple(x.__class__ for x in owners)
            if (result := method_of(owner, "__array_function__")(function, kinds, args, kwargs)) is not NotImplemented:
                return result
        arrays = [x for x in within((args, kwargs)) if hasattr(x, "__array_function__") and x.ndim] if owners else []
        if owners and not (
            all(isinstance(x, np.ndarray) for x in arrays) and np.ndarray in [x.__class__ for x in arrays]
        ):
            raise TypeError(f"no implementation found for '{function.__name__}' on {[x.__class__ for x in owners]}")
    return call_past_handlers(function, args, kwargs)


def has_own_functions(x: object) -> bool:
    return is_followed(special(type(x), "__array_function__"))


def _with_handlers(operands: list[object], name: str) -> list[object]:
    """One operand of each class that has the method `name` in Python. As in NumPy, subclasses come first."""
    owners: list[object] = []
    for x in operands:
        if is_followed(special(type(x), name)) and all(x.__class__ is not y.__class__ for y in owners):
            owners.insert(next((at for at, y in enumerate(owners) if isinstance(x, y.__class__)), len(owners)), x)
    return owners


def _call_ufunc(ufunc: np.ufunc, method: str, inputs: Arguments, kwargs: Keywords) -> object:
    if method == "__call__" and len(inputs) > ufunc.nin:
        inputs, kwargs = inputs[: ufunc.nin], kwargs | {"out": inputs[ufunc.nin :]}
    elif method in _REDUCTION_OPTIONS:
        inputs, kwargs = inputs[:1], dict(zip(_REDUCTION_OPTIONS[method], inputs[1:])) | kwargs
    kwargs = {name: x for name, x in kwargs.items() if x is not np._NoValue}  # type: ignore[attr-defined]
    outs = kwargs.pop("out", None)
    outs = outs if type(outs) is tuple else (None if outs is Ellipsis else outs,)
    if any(x is not None for x in outs):
        kwargs["out"] = outs
    owners = _with_handlers([*inputs, *outs], "__array_ufunc__")
    for owner in owners:
        if (result := method_of(owner, "__array_ufunc__")(ufunc, method, *inputs, **kwargs)) is not NotImplemented:
            return result
    if owners:
        raise TypeError(f"operand type(s) all returned NotImplemented from __array_ufunc__({ufunc!r}, {method!r}, ...)")
    wrappers = [x for x in inputs if not is_subclass(type(x)) and is_followed(special(type(x), "__array_wrap__"))]
    arrays = [x if is_subclass(type(x)) else map_nested(as_entries, x) for x in inputs]
    options = {name: x if name == "out" else as_entries(x) for name, x in kwargs.items()}
    if survey_call(tuple(map(bare, arrays)), map_nested(bare, options)) & HOLDER:  # One that is compiled throughout.
        return unfollowed.call_compiled(getattr(ufunc, method), inputs, kwargs)
    result = ArrayBase.__array_ufunc__(inputs[0], ufunc, method, *arrays, **options)
    return wrap_like(highest(wrappers), result) if wrappers and "out" not in kwargs else result


@override(past_handlers)
def call_past_handlers(function: Run, args: Arguments, kwargs: Keywords) -> object:
    """A call that no holder has taken over: by the function's source, or else by its rule on the bare entries."""
    while args and args[-1] is np._NoValue:  # type: ignore[attr-defined]
        args = args[:-1]
    entry, found = find(function), survey_call(args, kwargs)
    if entry is not None and (entry.kind in ("registered", "internal") or entry.always and not found & HOLDER):
        return _call_as_it_is(function, entry, args, kwargs)
    source: Array = inspect.unwrap(function) if type(function) is ARRAY_FUNCTION else function
    rewrapped: list[bool] = []
    if found & HOLDER and is_followed(source):
        if entry is None or (outcome := stripping(source, args, kwargs)) is None:
            return follow(source)(*args, **kwargs)
        rewrapped = outcome
    takes_arrays = found & HOLDER or entry is None or "numpy" in entry.name
    if not takes_arrays or entry is None and type(function) is not ARRAY_FUNCTION:
        return _call_as_it_is(function, entry, args, kwargs)
    if function in _FROM_NESTED and args and type(args[0]) in (list, tuple):
        args = (as_nested_entries(args[0]), *args[1:])
    entries, options = map_nested(_stripped, (args, kwargs))
    if (left := survey_call(entries, options)) & HOLDER or left == found:  # Nothing more can be taken out.
        return _call_as_it_is(function, entry, entries, options)
    result = resolve(function)(*entries, **options)
    if not any(rewrapped):
        return _in_class_of_arguments(function, result, args, kwargs)
    owner = [x for x in within((args, kwargs)) if is_holder(x)][-1]  # For `solve`, that is the right-hand side.
    parts = [wrap_like(owner, x) if flag else x for flag, x in zip(rewrapped, within(result))]
    return getattr(type(result), "_make", type(result))(parts) if isinstance(result, tuple) else parts[0]


def _in_class_of_arguments(function: Run, result: Array, args: Arguments, kwargs: Keywords) -> object:
    """What a compiled function of NumPy's gives for subclasses, if it gives `result` for their entries."""
    owners = [x for x in within(args) if is_subclass(type(x))]
    if not owners or kwargs.get("out") is not None:
        return result
    if owners[0] is args[0] and kwargs.get("subok", function in _KEEP_FIRST):
        is_same = function is not np.empty_like and np.may_share_memory(_memory(result), _memory(as_entries(args[0])))
        return args[0] if is_same and result.shape == args[0].shape else like(args[0], result)
    if function in _KEEP_HIGHEST:
        owner = highest([x for x in args[:2] if isinstance(x, np.ndarray)])
        return like(owner, result) if is_subclass(type(owner)) else result
    if function is np.concatenate and priority_of(highest(owners)) > 0:
        return hold(result, highest(owners).__class__, None)
    return result


def _call_as_it_is(function: Run, entry: Entry | None, args: Arguments, kwargs: Keywords) -> object:
    """An observer has not been told of this call yet, if a holder could have taken it over."""

    def run(*args: object, **kwargs: object) -> object:
        return call_surveyed(function, entry, args, kwargs, survey_call(args, kwargs))

    observer = current.get()
    if observer is None or not any(has_array_methods(type(x)) for x in within((args, kwargs))):
        return run(*args, **kwargs)
    return observer.call(function, run, args, kwargs)


def _memory(x: np.ndarray | Traced) -> np.ndarray:
    return x.layout() if isinstance(x, Traced) else x


def _stripped(x: object) -> object:
    return map_nested(as_entries, list(x)) if type(x) is deque else as_entries(x)


def _call_method(x: object, name: str, /, *args: object, **kwargs: object) -> object:
    """How `np.clip(x)` and its kin reach `x.clip`, or else ndarray's. From NumPy 2.6 on that step is compiled."""
    if (method := resolve(getattr)(x, name, None)) is not None:
        with suppress(TypeError):  # Its signature is not ndarray's.
            return resolve(method)(*args, **kwargs)
    result = resolve(getattr(resolve(np.asarray)(x), name))(*args, **kwargs)
    return wrap_like(x, result) if survey_call((x,), {}) & HOLDER and hasattr(x, "__array_wrap__") else result


if not is_followed(_wrapper := vars(fromnumeric).get("_wrapfunc")) and _wrapper is not None:
    override(_wrapper)(Transparent(_call_method))
OVERRIDES_BY_OPERANDS[HOLDER | OPAQUE] = call_with_objects
