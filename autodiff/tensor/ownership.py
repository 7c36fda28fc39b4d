"""Whether a buffer may be written in place: only when nothing else refers to it, so that no one can tell."""

from __future__ import annotations

from sys import getrefcount
from typing import Any

import numpy as np

from autodiff.tensor.value import PLAIN, Layer, innermost
from gradients import Traced

SOLE = 2
"""`getrefcount(holder.slot)` when the slot has the only reference. A local variable would count differently from
one Python to the next, so always pass an attribute or a subscript."""


def owns_buffer(x: object) -> bool:
    """Whether the layers of `x` lead by sole references to a plain array with memory of its own."""
    while isinstance(x, Layer):
        if getrefcount(x.data) != SOLE:
            return False
        x = x.data
    return type(x) is np.ndarray and x.base is None and x.flags.writeable


def all_eager(*values: object) -> bool:
    """Whether an op on `values` is run at once, and not left in a graph to be run again."""
    for x in values:  # noqa: SIM110  (A generator would cost more than the test.)
        if type(x) not in PLAIN and isinstance(innermost(x), Traced):
            return False
    return True


def private(value: object) -> Any:
    """A plain value that the user can no longer write to. A broadcast stays one."""
    if type(value) is not np.ndarray:
        return value
    core = value[(*[slice(None) if stride else slice(1) for stride in value.strides], ...)].copy()
    return core if core.shape == value.shape else np.broadcast_to(core, value.shape)
