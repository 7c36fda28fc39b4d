"""Taking a value as a constant, and asking whether its numbers are at hand."""

from __future__ import annotations

from gradients.families import Elementwise
from gradients.traced import Array, dtype_of, is_active

stop_gradient = Elementwise(
    "stop_gradient", lambda x: x, 0, dtypes=lambda x: (dtype_of(x), dtype_of(x)), jumps=False, cheap=True
)


def is_eager(x: Array) -> bool:
    """Whether the ops on `x` run in NumPy one by one, rather than on a batch or in a graph."""
    return not is_active(stop_gradient(x))


valued = Elementwise("valued", lambda formula, exact: exact, 1, 0)
"""The slope of the first operand with the value of the second, which has its shape and differs from it by rounding."""
