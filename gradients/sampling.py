"""Turning an entry's `sample` into a function of arrays and a point at which it is smooth.

A sample is run many times with the same seed. The first run draws the point; later runs are handed other arrays, or
tensors, in its place. So a sample builds structured arguments (symmetric, positive) from `draw.array` with NumPy.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradients.registry import Entry
from gradients.traced import Array, Shape, dtype_of, map_nested, traced_within


class Draw:
    """Seeded arguments. What `array` returns is differentiated; everything else is constant."""

    def __init__(self, seed: int, dtype: Any, given: Sequence[Any] | None = None) -> None:
        self.rng = np.random.default_rng(seed)
        self.dtype = np.dtype(dtype)
        self.drawn: list[np.ndarray] = []
        self._given = given

    def pick(self, *options: Any) -> Any:
        return options[self.rng.integers(len(options))]

    def shape(self, min_rank: int = 0, max_rank: int = 3) -> Shape:
        return tuple(self.rng.integers(1, 4, self.rng.integers(min_rank, max_rank + 1)).tolist())

    def broadcast_shapes(self, count: int) -> list[Shape]:
        full = self.shape()
        tails = [full[self.pick(0, 0, min(1, len(full)), len(full)) :] for _ in range(count)]
        return [tuple(self.pick(size, size, 1) for size in tail) for tail in tails]

    def axis(self, rank: int) -> int:
        return int(self.rng.integers(-rank, rank))

    def axes(self, rank: int) -> Any:
        """An `axis` argument of a reduction: None, an int or a tuple."""
        several = tuple(axis for axis in range(rank) if self.pick(False, True))
        return self.pick(None, self.axis(rank), several) if rank else None

    def mask(self, shape: Shape) -> np.ndarray:
        return self.rng.random(shape) < 0.5

    def constant(self, shape: Any = None, low: float = -2.0, high: float = 2.0, complex: bool = False) -> np.ndarray:
        """Values in `(low, high)`. Complex ones, where the run's dtype allows, lie just off that interval."""
        shape = self.shape() if shape is None else shape
        values = self.rng.uniform(low, high, shape)
        if complex and self.dtype.kind == "c":
            return np.asarray(values + 1j * self.rng.uniform(0.1, 0.5, shape), self.dtype)
        return np.asarray(values, np.finfo(self.dtype).dtype)

    def array(self, shape: Any = None, low: float = -2.0, high: float = 2.0, complex: bool = False) -> Array:
        """As `constant`, but differentiated."""
        self.drawn.append(self.constant(shape, low, high, complex))
        return self.drawn[-1].copy() if self._given is None else self._given[len(self.drawn) - 1]

    def regular(self, size: int = 3, batch: Shape = (), complex: bool = False) -> Array:
        """A well-conditioned square matrix."""
        return self.array((*batch, size, size), -1, 1, complex) + (size + 1) * np.eye(size, dtype=np.float32)

    def positive_definite(self, size: int = 3, batch: Shape = (), complex: bool = False) -> Array:
        """A Hermitian matrix whose eigenvalues are positive and well apart."""
        a = self.array((*batch, size, size), -0.3, 0.3, complex)
        return a + np.conjugate(np.swapaxes(a, -1, -2)) + np.diag(np.arange(1, size + 1, dtype=np.float32) * 3)


def sample_case(entry: Entry, seed: int, dtype: Any = np.float64) -> tuple[Callable[..., Any], list[np.ndarray]]:
    """`(function, point)`: `function(*point)` calls the entry's function and gives its float results as one vector."""
    sample = entry.sample
    assert sample is not None

    def function(*arrays: Any) -> Array:
        def dispatched(*args: Any, **kwargs: Any) -> Any:
            # Samples are not captured, and many functions do not dispatch by themselves.
            traced: list[Any] = traced_within((args, kwargs))
            if traced:
                return traced[0].__array_function__(entry.function, (), args, kwargs)
            return (entry.call if entry.always and traced_within(arrays) else entry.function)(*args, **kwargs)

        results: list[Any] = []
        map_nested(results.append, sample(dispatched, Draw(seed, dtype, [x.copy() for x in arrays])))
        return np.concatenate([np.ravel(x) for x in results if x is not None and dtype_of(x).kind in "fc"])

    first = Draw(seed, dtype)
    sample(entry.function, first)
    return function, first.drawn
