"""Eigenpairs of a long tridiagonal matrix. Each one that stands apart costs a banded solve, and no dense matrix."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import linalg

from gradients.base.arithmetic import is_eager, stop_gradient
from gradients.op import Flags, Op
from gradients.scipy_ops.linalg.banded import solve_band
from gradients.traced import Array, observe

_LONG = 64


def are_simple(d: Array, e: Array, **options: Any) -> bool:
    """Whether the matrix is long and at hand, and no selected eigenvalue is all but equal to any other."""
    if d.ndim != 1 or len(d) <= _LONG or not (is_eager(d) and is_eager(e)):
        return False
    d, e = (observe(stop_gradient(x)) for x in (d, e))
    values = linalg.eigvalsh_tridiagonal(d, e, **options)
    gap = np.finfo(values.dtype).eps ** 0.75 * (np.abs(d).max() + 2 * np.abs(e).max())
    if not len(values) or np.diff(values).min(initial=np.inf) <= gap:
        return False
    ends = [(value - gap, value + gap) for value in values[[0, -1]]]
    return all(len(linalg.eigvalsh_tridiagonal(d, e, "v", around)) == 1 for around in ends)


def _turned(g: Array, d: Array, e: Array, values: Array, rows: Array) -> Array:
    """`pinv(T - value) @ g` for each eigenvector among `rows`."""

    def across(x: Array) -> Array:
        return x - rows * np.sum(rows * x, -1, keepdims=True)

    # Raising the diagonal where a vector is largest makes the system regular, and keeps one of its solutions.
    largest = np.arange(len(d)) == np.argmax(np.abs(stop_gradient(rows)), -1, keepdims=True)
    main = d - values[:, None] + largest * np.max(np.abs(stop_gradient(np.concatenate([d, e]))))
    band = np.stack(np.broadcast_arrays(np.pad(e, (1, 0)), main, np.pad(e, (0, 1))), 1)
    return across(solve_band(band, across(g)[..., None], 1)[..., 0])


def _pull(g: Sequence[Array], needed: Flags, operands: Any, out: Any, **options: Any) -> list[Array]:
    values, rows = out[0], out[1].T
    left: Any = 0 if g[0] is None else g[0][:, None] * rows
    left = left if g[1] is None else left - _turned(g[1].T, operands[0], operands[1], values, rows)
    return [np.sum(left * rows, 0), np.sum(left[:, 1:] * rows[:, :-1] + left[:, :-1] * rows[:, 1:], 0)]


simple_pairs = Op("eigh_tridiagonal", linalg.eigh_tridiagonal, pullback=_pull, multiple=True)
