"""Small pieces that the rules of linear algebra share. All act on the last two axes."""

from __future__ import annotations

from typing import Any

import numpy as np

from gradients.base.arithmetic import cast
from gradients.base.selection import where
from gradients.traced import Array, is_complex


def conj(x: Array) -> Array:
    return np.conjugate(x) if is_complex(x) else x


def adjoint(x: Array) -> Array:
    return conj(x).mT


def eye_like(a: Any) -> np.ndarray:
    return np.eye(*a.shape[-2:], dtype=a.dtype)


def diagonal_of(a: Array) -> Array:
    places = np.arange(min(a.shape[-2:]))
    return a[..., places, places]


def triangle(a: Array, lower: bool, strict: bool = False) -> Array:
    rows, columns = a.shape[-2:]
    inside = np.tri(rows, columns, -strict, bool) if lower else ~np.tri(rows, columns, strict - 1, bool)
    return where(inside, a, a.dtype.type(0))


def fold(g: Array, lower: bool) -> Array:
    """The cotangent of the one triangle that was read, given that of the Hermitian matrix it stands for."""
    both = triangle(g + adjoint(g), lower)
    return where(np.eye(g.shape[-1], dtype=bool), both / 2, both)


def mirrored(a: Array, lower: bool = True) -> Array:
    """The Hermitian matrix for which one triangle of `a` stands."""
    half = triangle(a, lower, strict=True)
    return where(np.eye(a.shape[-1], dtype=bool), np.real(a), half + adjoint(half))


def unless(undefined: Array, x: Array) -> Array:
    """`x`, but NaN where `undefined`. It is a product, so that a rule stays linear and spoils tangents too."""
    one = np.finfo(x.dtype).dtype.type(1)
    return x * where(undefined, one * np.nan, one)


def inexact(a: Array) -> Array:
    return a if a.dtype.kind in "fc" else cast(a, float)


def require_matrix(a: Array, square: bool = True) -> Array:
    if len(a.shape) < 2:
        raise np.linalg.LinAlgError(f"{a.ndim}-dimensional array given. Array must be at least two-dimensional")
    if square and a.shape[-1] != a.shape[-2]:
        raise np.linalg.LinAlgError("Last 2 dimensions of the array must be square")
    return a
