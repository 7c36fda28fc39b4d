"""Swapping plain arrays for the tensors that shadow them. See `tensor.shadows`."""

from __future__ import annotations

import gc
import operator
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from autodiff.capture.blocks import role_of
from autodiff.capture.handles import NUMBERS
from autodiff.tensor import shadows
from autodiff.tensor.shadows import SHADOWS, tensor_for
from autodiff.tensor.signatures import Function
from autodiff.tensor.tensor import Tensor, unwrap
from gradients import Traced
from gradients.traced import Array, traced_within


def current(x: Array) -> Array:
    """What holds the entries of `x` now: `x` itself, unless it is an array with a shadow."""
    return x if not SHADOWS or type(x) is not np.ndarray or (tensor := tensor_for(x)) is None else tensor


def receiver(array: object, written: object) -> Array:
    """What is to take a write into `array` of something that is computed from `written`."""
    array = current(array)
    if type(array) is not np.ndarray:
        return array
    scope = shadows.current.get()
    values = [unwrap(x) for x in traced_within(map_arrays(current, written))] if scope else ()
    values = [x for x in values if isinstance(x, Traced) and (x.may_vary() or scope.takes(x))]  # type: ignore[union-attr]
    if scope and values and all(map(scope.takes, values)) and scope.cover(array, Tensor(array)):
        return current(array)
    return array


def map_arrays(function: Callable[[Any], object], x: Array) -> Array:
    """As `map_nested`, but a container in which nothing changes is kept, since the callee may be meant to fill it."""
    if type(x) not in (list, tuple, dict):
        return function(x)
    old = x.values() if type(x) is dict else x
    if NUMBERS.issuperset(map(type, old)):
        return x
    new = [map_arrays(function, item) for item in old]
    if all(map(operator.is_, old, new)):
        return x
    return dict(zip(x, new)) if type(x) is dict else type(x)(new)


def holds_shadowed(objects: list[object]) -> bool:
    """Whether compiled code that is given `objects` would find an array with a shadow among their attributes."""
    objects = [x for x in objects if not issubclass(type(x), (type, ModuleType, FunctionType)) and not role_of(type(x))]
    parts = gc.get_referents(*objects)
    parts += [value for part in parts if type(part) is dict for value in part.values()]
    return any(current(x) is not x for x in parts)


def with_current_arguments(run: Function) -> Function:
    return lambda *args, **kwargs: run(*map(current, args), **{name: current(x) for name, x in kwargs.items()})
