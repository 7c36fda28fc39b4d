"""Conversions, copies, and the functions that read only a shape or a dtype."""

from __future__ import annotations

import enum
from typing import Any

import numpy as np

from gradients.base.arithmetic import cast
from gradients.base.shapes import reshape
from gradients.declare import composite
from gradients.registry import Entry, add, name_of
from gradients.traced import Array, Traced, map_nested


def _sample_nested(f: Any, draw: Any) -> Any:
    x = draw.array((2,), complex=True)
    return f([[x[0], 1.0], x * x]), f(x)


@composite(np.copy, handles=True, sample=lambda f, draw: f(draw.array(complex=True)))
def copy(a: Array, order: str | None = "K", subok: bool = False) -> Array:
    if not a.shape:
        return reshape(a.copy(), shape=())  # A 0-d array, where `a` may be a scalar.
    return a.copy(order or "K")


@composite(np.array, handles=True, sample=_sample_nested)
def array(
    object: Array,
    dtype: Any = None,
    *,
    copy: bool | None = True,
    order: str | None = "K",
    subok: bool = False,
    ndmin: int = 0,
    like: Any = None,
) -> Array:
    if isinstance(copy, enum.Enum):  # NumPy's _CopyMode, which SciPy passes.
        copy = copy.name == "ALWAYS"
    if dtype is not None and np.dtype(dtype).kind == "O":
        entries = np.empty(object.shape, dtype)
        for place in np.ndindex(object.shape):
            entries[place] = object[place]
        return entries
    x = object if dtype is None else cast(object, dtype)
    order = order and order.upper()
    in_order = order not in ("C", "F") or x.flags[f"{order}_CONTIGUOUS"]
    if (copy and x is object) or not in_order:
        x = x.copy(order or "K")
    if x.ndim < ndmin or np.isscalar(x):
        x = reshape(x, shape=(1,) * (ndmin - x.ndim) + x.shape)
    return x


@composite(np.asarray, np.asanyarray, handles=True, sample=_sample_nested)
def asarray(
    a: Any, dtype: Any = None, order: Any = None, *, device: Any = None, copy: bool | None = None, like: Any = None
) -> Array:
    return array(a, dtype, copy=copy, order=order)


@composite(np.astype, handles=True, sample=lambda f, draw: f(draw.array(), draw.pick(np.float64, np.complex128)))
def astype(x: Array, dtype: Any, *, copy: bool = True, device: Any = None) -> Array:
    return x.copy("K") if copy and x.dtype == dtype else cast(x, dtype)


def _hollow(x: Any) -> Any:
    return np.broadcast_to(np.zeros((), x.dtype), x.shape) if isinstance(x, Traced) else x


def structural(*functions: Any) -> None:
    """Enter functions that read nothing of their arguments but shapes and dtypes."""
    for function in functions:

        def call(*args: Any, _function: Any = function, **kwargs: Any) -> Any:
            return _function(*map_nested(_hollow, args), **map_nested(_hollow, kwargs))

        add(Entry(function, name_of(function), call, "discrete"))


def _declare_like(function: Any) -> None:
    def call(a: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(a, Traced):
            return function(map_nested(_hollow, a), *args, **kwargs)
        return a.adopt(function(a.layout(), *args, **kwargs))

    add(Entry(function, name_of(function), call, "discrete", handles=True))


structural(np.shape, np.ndim, np.size, np.result_type, np.iscomplexobj, np.isrealobj, np.can_cast, np.common_type)
for _function in (np.zeros_like, np.ones_like, np.empty_like):
    _declare_like(_function)
