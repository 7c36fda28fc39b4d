"""Python in, graph out. Read `docs/internals/tracer.md`, and then `tracing.py`, `recorder.py` and `driver.py`.

Under `jit` a transform's function never sees the transform's values. It runs on fresh tracers, in a recorder of its
own, and only its graph is run on those values. So a loop is built before it is differentiated or batched.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from autodiff.trace.tracing import Tracing

active: ContextVar["Tracing | None"] = ContextVar("tracing", default=None)


def with_stored(roots: object) -> object:
    """`roots`, and what the trace has stored outside so far. That is kept aside, so no root leads to it yet."""
    tracing = active.get()
    return roots if tracing is None else (roots, tracing.mutables)


def call_flat(function: Callable[[list[Any]], list[Any]], values: list[Any]) -> list[Any]:
    """`function(values)`: a flat list of values in, a flat list out."""
    tracing = active.get()
    return function(values) if tracing is None else tracing.stage(function, values)
