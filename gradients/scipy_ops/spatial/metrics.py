"""Each metric as one formula on the last axis, which serves a pair of vectors and all pairs of rows."""

from __future__ import annotations

import numpy as np
from scipy import special

from gradients.base.arithmetic import cast, stop_gradient
from gradients.base.selection import where
from gradients.numpy_ops.core.moments import squared_size
from gradients.traced import Array, Operand, fails


def _total(terms: Array, w: Array | None) -> Array:
    return np.sum(terms if w is None else w * terms, -1)


def _root(total: Array, u: Array, v: Array, p: Operand = 2) -> Array:
    """The `p`th root of a form in `u - v`, which has a kink where that is zero, as a norm has."""
    zero = stop_gradient(total) == 0
    safe = where(zero, 1, total)
    return where(zero, np.sum(np.abs(u - v), -1) * 0, np.sqrt(safe) if type(p) is int and p == 2 else safe ** (1 / p))


def sqeuclidean(u: Array, v: Array, w: Array | None = None) -> Array:
    return _total(np.square(u - v), w)


def euclidean(u: Array, v: Array, w: Array | None = None) -> Array:
    return np.linalg.norm(u - v, axis=-1) if w is None else _root(_total(squared_size(u - v), w), u, v)


def cityblock(u: Array, v: Array, w: Array | None = None) -> Array:
    return _total(np.abs(u - v), w)


def chebyshev(u: Array, v: Array, w: Array | None = None) -> Array:
    return np.max(np.abs(u - v) if w is None else where(w > 0, np.abs(u - v), 0), -1)


def minkowski(u: Array, v: Array, p: Operand = 2, w: Array | None = None) -> Array:
    if fails(stop_gradient(p) > 0):
        raise ValueError("p must be greater than 0")
    if fails(np.isfinite(p)):
        return chebyshev(u, v, w)
    if w is None and type(p) in (int, float):
        return np.linalg.norm(u - v, p, axis=-1)
    return _root(_total(np.abs(u - v) ** p, w), u, v, p)


def seuclidean(u: Array, v: Array, V: Array) -> Array:
    if fails(~np.any(V < 0)):
        raise ValueError("Input weights should be all non-negative")
    return euclidean(u, v, 1 / V)


def mahalanobis(u: Array, v: Array, VI: Array) -> Array:
    return _root(np.sum(((u - v) @ np.atleast_2d(VI)) * (u - v), -1), u, v)


def cosine(u: Array, v: Array, w: Array | None = None) -> Array:
    distance = 1 - np.vecdot(u, v if w is None else w * v) / (np.sqrt(_total(u * u, w)) * np.sqrt(_total(v * v, w)))
    # SciPy clips to [0, 2], which only rounding can leave; the clip must not flatten the curvature at the ends.
    return distance + stop_gradient(np.clip(distance, 0, 2) - distance)


def correlation(u: Array, v: Array, w: Array | None = None, centered: bool = True) -> Array:
    if centered:
        u, v = (x - _total(x, w)[..., None] / (x.shape[-1] if w is None else np.sum(w)) for x in (u, v))
    return cosine(u, v, w)


def braycurtis(u: Array, v: Array, w: Array | None = None) -> Array:
    return cityblock(u, cast(v, float), w) / cityblock(u, -cast(v, float), w)


def canberra(u: Array, v: Array, w: Array | None = None) -> Array:
    v = cast(v, float)
    size = np.abs(u) + np.abs(v)
    return _total(np.abs(u - v) / where(size == 0, 1, size), w)


def jensenshannon(u: Array, v: Array) -> Array:
    u, v = (x / np.sum(x, -1, keepdims=True) for x in (u, v))
    middle = (u + v) / 2
    return _root(np.sum(special.rel_entr(u, middle) + special.rel_entr(v, middle), -1) / 2, u, v)
