"""Hypothesis strategies for the points of gradient checks: small, finite, and shrinking towards simple values."""

from typing import Any

import numpy as np
from hypothesis import strategies as st
from hypothesis.extra import numpy as drawn

from gradients import Error

Shape = tuple[int, ...]


def shapes(min_rank: int = 0, max_rank: int = 3, max_side: int = 4) -> st.SearchStrategy[Shape]:
    """Shapes of `min_rank` to `max_rank` axes, each of 1 to `max_side` entries."""
    return drawn.array_shapes(min_dims=min_rank, max_dims=max_rank, max_side=max_side)


def broadcast_shapes(count: int = 2, max_rank: int = 3, max_side: int = 4) -> st.SearchStrategy[tuple[Shape, ...]]:
    """Tuples of `count` shapes that broadcast against each other, within `max_rank` and `max_side`."""
    together = drawn.mutually_broadcastable_shapes(num_shapes=count, max_dims=max_rank, max_side=max_side)
    return together.map(lambda found: found.input_shapes)


@st.composite
def arrays(
    draw: st.DrawFn,
    shape: int | Shape | st.SearchStrategy[Shape] | None = None,
    low: float = -3.0,
    high: float = 3.0,
    dtype: Any = np.float64,
) -> np.ndarray[Any, Any]:
    """Arrays of `dtype` with entries from `low` to `high`, and a `shape` that is given, or drawn, or any small one.

    Entries, or both their parts, are whole millionths of the larger bound. That keeps the round numbers at which
    special cases hide, and leaves out values like 1e-300, whose effect on a sum no float can show.
    """
    if not -np.inf < low < high < np.inf:
        raise Error(f"Entries cannot be drawn from {low} to {high}.", "give two finite bounds, the lower first.")
    shape = shapes() if shape is None else shape
    size = draw(shape) if isinstance(shape, st.SearchStrategy) else shape
    places = 6 - int(np.floor(np.log10(max(abs(low), abs(high)))))
    entries = st.floats(low, high).map(lambda value: min(max(round(value, places), low), high))
    parts = drawn.arrays(np.float64, size, elements=entries, fill=st.nothing())
    values = draw(parts) + 1j * draw(parts) if np.dtype(dtype).kind == "c" else draw(parts)
    return np.asarray(values, dtype)


def broadcast_arrays(
    count: int = 2, low: float = -3.0, high: float = 3.0, dtype: Any = np.float64
) -> st.SearchStrategy[tuple[np.ndarray[Any, Any], ...]]:
    """Tuples of `count` arrays that broadcast against each other. The other arguments are those of `arrays`."""
    return broadcast_shapes(count).flatmap(lambda found: st.tuples(*(arrays(s, low, high, dtype) for s in found)))
