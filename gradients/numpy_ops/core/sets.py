"""Unique values and set operations. Their sizes depend on exact equalities, so a tie has to be confirmed."""

from __future__ import annotations

from typing import Any

import numpy as np

from gradients.base.shapes import concatenated, ravel
from gradients.declare import composite
from gradients.numpy_ops.core.checks import note_tie
from gradients.numpy_ops.core.picking import take
from gradients.traced import Array, Operand, observe


def _sample_repeats(f: Any, draw: Any) -> Any:
    return f(draw.array((3,))[[0, 2, 0, 1]])


def _sample_overlap(f: Any, draw: Any) -> Any:
    x = draw.array((4,))
    return f(x[:3], x[[3, 1, 1]])


def _kept(ar: Array, places: np.ndarray, axis: int | None = None) -> Array:
    kept = take(ar, places, axis)
    if kept.size < ar.size:
        note_tie(ar)
    return kept


def _groups(ar: Array, axis: int | None = None, equal_nan: bool = True) -> tuple[np.ndarray, ...]:
    """`np.unique`'s first places, inverse and counts. Asked for the first, it sorts stably, five times slower."""
    _, inverse, counts = np.unique(observe(ar), False, True, True, axis, equal_nan=equal_nan)
    first = np.full(len(counts), inverse.size)
    np.minimum.at(first, inverse.reshape(-1), np.arange(inverse.size))
    return first, inverse, counts


@composite(np.unique, sample=lambda f, draw: (_sample_repeats(f, draw), f(draw.array((2, 2))[[1, 0, 1]], True, axis=0)))
def unique(
    ar: Array,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    *,
    equal_nan: bool = True,
    sorted: bool = True,
) -> Any:
    first, inverse, counts = _groups(ar, axis, equal_nan)
    values = _kept(ar, first, axis)
    extras = [x for x, wanted in zip((first, inverse, counts), (return_index, return_inverse, return_counts)) if wanted]
    return (values, *extras) if extras else values


def _declare_unique(function: Any, *wanted: bool) -> None:
    @composite(function, sample=_sample_repeats)
    def unique_with(x: Array) -> Any:
        found = unique(x, *wanted, equal_nan=False)
        return type(function([0]))(*found) if wanted else found


_declare_unique(np.unique_values)
_declare_unique(np.unique_inverse, False, True)
_declare_unique(np.unique_counts, False, False, True)
_declare_unique(np.unique_all, True, True, True)


@composite(np.union1d, sample=_sample_overlap)
def union1d(ar1: Operand, ar2: Operand) -> Array:
    return unique(concatenated([ar1, ar2], None))


@composite(np.intersect1d, sample=_sample_overlap)
def intersect1d(ar1: Array, ar2: Array, assume_unique: bool = False, return_indices: bool = False) -> Any:
    mine, theirs = (np.arange(x.size) if assume_unique else _groups(x)[0] for x in (ar1, ar2))
    _, first, second = np.intersect1d(np.take(observe(ar1), mine), np.take(observe(ar2), theirs), True, True)
    first, second = mine[first], theirs[second]
    if first.size:
        note_tie(ar1, ar2)
    values = take(ar1, first).astype(np.result_type(ar1.dtype, ar2.dtype))
    return (values, first, second) if return_indices else values


@composite(np.setdiff1d, sample=_sample_overlap)
def setdiff1d(ar1: Array, ar2: Array, assume_unique: bool = False) -> Array:
    values = ravel(ar1) if assume_unique else unique(ar1)
    return _kept(values, np.flatnonzero(~np.isin(observe(values), observe(ar2))))


@composite(np.setxor1d, sample=_sample_overlap)
def setxor1d(ar1: Array, ar2: Array, assume_unique: bool = False) -> Array:
    if not assume_unique:
        ar1, ar2 = unique(ar1), unique(ar2)
    values, counts = unique(np.concatenate([ravel(ar1), ravel(ar2)]), return_counts=True, equal_nan=False)
    return take(values, np.flatnonzero(counts == 1))
