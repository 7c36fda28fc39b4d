"""The one door through which a transform reaches the user's function.

Under `jit` the function never sees the transform's values. It runs on fresh tracers, in a recorder of its own; the
loops of what it did are rolled up; and only that small graph is run on the transform's values. So a loop is rolled
before it is differentiated or batched. Read `tracing.py`, `recorder.py` and `tracer.py`.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from autodiff.trace.tracing import Tracing

active: ContextVar["Tracing | None"] = ContextVar("tracing", default=None)


def call_flat(function: Callable[[list[Any]], list[Any]], values: list[Any]) -> list[Any]:
    """`function(values)`: a flat list of values in, a flat list out."""
    tracing = active.get()
    return function(values) if tracing is None else tracing.stage(function, values)
