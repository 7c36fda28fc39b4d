"""Passive handles, and a survey of what a call's arguments hold.

A float array that nothing else refers to is adopted: the program gets a `Tensor` on it, so that a differentiated
value can be written into it later. An array with any other reference stays plain, since a write to the handle would
not reach that alias; it gets a shadow if such a write comes.
"""

from __future__ import annotations

from collections.abc import Iterable
from datetime import date, timedelta, tzinfo
from pathlib import PurePath
from sys import getrefcount
from types import EllipsisType, NoneType
from typing import Any

import numpy as np

from autodiff.capture.blocks import blocks_in, role_of
from autodiff.capture.origins import per_class
from autodiff.tensor.mirror import Mirror, bare, is_subclass
from autodiff.tensor.ownership import SOLE
from autodiff.tensor.shadows import SHADOWS, owner_of
from autodiff.tensor.tensor import Tensor, View
from autodiff.tensor.value import innermost
from gradients import Traced

TRACED = 1  # A value that only the table can compute with.
PASSIVE = 2  # A handle on a plain array.
OPAQUE = 4  # A function or another object, which may lead to tensors.
HOLDER = 8  # Another library's array, with arithmetic of its own. It is opaque too, unless it is known to be plain.

NUMBERS = frozenset({bool, int, float, complex, *(kind for kind in np.ScalarType if issubclass(kind, np.generic))})
DATA = NUMBERS | {np.ndarray, str, bytes, slice, range, type, NoneType, EllipsisType, type(np._NoValue)}  # type: ignore[attr-defined]
TENSORS = frozenset({Tensor, View})
_INERT = (np.dtype, np.ufunc, PurePath, date, timedelta, tzinfo)
DATA_AND_TENSORS = DATA | TENSORS


def survey(values: Iterable[Any]) -> int:
    """The flags above for all that `values` hold, within lists, tuples and dicts too."""
    found = 0
    for x in values:
        kind: type = type(x)
        if kind in DATA:
            if kind is np.ndarray:
                found |= OPAQUE if x.dtype.hasobject else TRACED if SHADOWS and id(owner_of(x)) in SHADOWS else 0
            continue
        if kind is Tensor:
            found |= TRACED if isinstance(x.value, Traced) else PASSIVE
        elif issubclass(kind, Tensor):
            found |= PASSIVE if x.passive else TRACED
        elif issubclass(kind, (list, tuple)):
            found |= 0 if len(x) > 8 and NUMBERS.issuperset(map(type, x)) else survey(x)
        elif kind is dict:
            found |= survey(x.values())
        else:
            flags = _flags_of(kind)
            found |= flags if flags >= 0 else _look_into(x, kind)
    return found


def survey_call(args: tuple[Any, ...], kwargs: dict[str, object]) -> int:
    return survey(args) | survey(kwargs.values()) if kwargs else survey(args)


@per_class
def _flags_of(kind: type) -> int:
    """The flags of every instance of `kind`, or -1 if they depend on what it holds."""
    module = str(kind.__module__)  # That of a Cython function type may be a descriptor.
    if issubclass(kind, Traced) or module.startswith("gradients.scipy_ops"):
        return TRACED
    if issubclass(kind, (np.ndarray, Mirror)) or role_of(kind):
        return -1
    if getattr(kind, "__array_ufunc__", None) or hasattr(kind, "__array_function__") or hasattr(kind, "__array_wrap__"):
        return HOLDER | OPAQUE
    return 0 if issubclass(kind, _INERT) or module.startswith("numpy.random") else OPAQUE


def _look_into(x: Any, kind: type) -> int:
    if issubclass(kind, Mirror):
        return HOLDER | OPAQUE | TRACED
    if issubclass(kind, np.ndarray):
        return HOLDER * is_subclass(kind) | survey((bare(x),))
    found = HOLDER * hasattr(kind, "__array_ufunc__")
    for block in blocks_in(x):  # If one is missed, pandas meets the tensor unfollowed, and is refused.
        if block is None:
            found |= OPAQUE
        elif type(values := block.values) is np.ndarray and values.dtype.hasobject:
            found |= 0 if TENSORS.isdisjoint(map(type, values.flat)) else OPAQUE
        elif isinstance(values, np.ndarray) and (inside := survey((values,))):
            found |= OPAQUE | inside & TRACED
    return found


def within(x: Any) -> list[Any]:
    """All that is not a list, a tuple or a dict in nested ones."""
    if type(x) is dict or issubclass(type(x), (list, tuple)):
        return [found for item in (x.values() if type(x) is dict else x) for found in within(item)]
    return [x]


def adopt(box: list[Any], at: int = 0) -> Any:
    """`box[at]`, with handles on its fresh float arrays. The box lets references be counted alike on all Pythons."""
    kind = type(box[at])
    if kind is np.ndarray:
        if box[at].dtype.kind in "fc" and getrefcount(box[at]) == SOLE and _has_memory_to_itself(box[at]):
            return Tensor(box[at])
    elif _is_plain_sequence(kind) and getrefcount(box[at]) == SOLE and np.ndarray in map(type, box[at]):
        return getattr(kind, "_make", kind)([adopt(box[at], place) for place in range(len(box[at]))])
    return box[at]


def _is_plain_sequence(kind: type) -> bool:
    # SciPy's result tuples carry further attributes, which rebuilding would lose.
    return kind is tuple or kind is list or (issubclass(kind, tuple) and kind.__module__.startswith("numpy.linalg"))


def _has_memory_to_itself(array: np.ndarray) -> bool:
    if array.base is None:
        return array.flags.owndata and array.flags.writeable
    if type(array.base) is not np.ndarray or getrefcount(array.base) != SOLE:
        return False
    return array.flags.forc and array.flags.writeable and array.base.flags.owndata


def peek(x: object) -> Any:
    """The number behind scalar `x` if it is at hand, or None if it is one of a batch or is being compiled."""
    if not isinstance(x, Tensor):
        return None if isinstance(x, Traced) else x
    inner = innermost(x.value)
    return None if isinstance(inner, Traced) or inner.shape != x.shape else inner
