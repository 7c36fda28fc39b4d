"""Eigenpairs of a long tridiagonal matrix. Each one that stands apart costs a banded solve, and no dense matrix."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import linalg

from gradients.base.arithmetic import stop_gradient
from gradients.numpy_ops.core.checks import holds
from gradients.op import Flags, Op
from gradients.scipy_ops.linalg.banded import solve_band
from gradients.traced import Array, Spec, observe

_LONG = 64


def _count_simple(d: np.ndarray, e: np.ndarray, **options: Any) -> np.intp:
    """How many eigenvalues are selected, or 0 if one of them is all but equal to any other."""
    values = linalg.eigvalsh_tridiagonal(d, e, **options)
    gap = np.finfo(values.dtype).eps ** 0.75 * (np.abs(d).max() + 2 * np.abs(e).max())
    if not len(values) or np.diff(values).min(initial=np.inf) <= gap:
        return np.intp(0)
    ends = [(value - gap, value + gap) for value in values[[0, -1]]]
    return np.intp(len(values) * all(len(linalg.eigvalsh_tridiagonal(d, e, "v", around)) == 1 for around in ends))


_count = Op(
    "simple_eigenvalues", _count_simple, infer=lambda *_, **options: Spec((), np.dtype(np.intp)), differentiable=False
)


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


_pairs = Op(
    "eigh_tridiagonal",
    lambda d, e, count, **options: linalg.eigh_tridiagonal(d, e, **options),
    pullback=_pull,
    infer=lambda d, e, count, **options: (Spec((count,), d.dtype), Spec((d.shape[0], count), d.dtype)),
    multiple=True,
)


def simple_pairs(d: Array, e: Array, **options: Any) -> tuple[Array, Array] | None:
    """The selected values and vectors, if the matrix is long and they all stand apart."""
    if len(d) <= _LONG or not holds((count := _count(d, e, **options)) > 0, usually=True):
        return None
    return _pairs(d, e, count=int(observe(count)), **options)
