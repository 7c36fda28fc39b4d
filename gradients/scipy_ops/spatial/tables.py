"""Large tables of distances on the tape. SciPy gives the values, and no array holds the differences of all pairs.

`pairs` is None for every pair of rows, or else the indices of those above the diagonal, where `a` is `b`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from scipy.spatial import distance

from gradients.base.arithmetic import stop_gradient
from gradients.base.indexing import updated
from gradients.base.selection import absolute, where
from gradients.constants import valued
from gradients.op import Flags, Op
from gradients.scipy_ops.spatial import metrics
from gradients.traced import Array, Spec, observe

_CLOSE = 1e-4
"""A squared distance above this share of the squared radius loses at most two digits of its slope to a product."""
_STRIP = 2**15  # Differences at a time, which stay in the cache.


def _plain(x: Array) -> np.ndarray:
    return observe(stop_gradient(x))


def by_products(a: Array, b: Array, pairs: Any, form: Array | None, root: bool) -> Array:
    """The quadratic `form` (a vector of weights, or a matrix) of each difference. Its gradient is a matrix product."""

    def weighed(x: Array) -> Array:
        return x if form is None else x * form if form.ndim == 1 else x @ ((form + form.T) / 2)

    plain_a, plain_b = _plain(a), _plain(b)
    if form is not None and form.ndim == 2:
        exact = np.square(distance.cdist(plain_a, plain_b, "mahalanobis", VI=_plain(form)))
    else:
        exact = distance.cdist(plain_a, plain_b, "sqeuclidean", w=None if form is None else _plain(form))
    left, right = a - plain_a.mean(0), b - plain_a.mean(0)
    radii = [np.sum(weighed(x) * x, 1) for x in (left, right)]
    left = np.column_stack([-2 * weighed(left), radii[0], np.ones(len(a))])
    squared = valued(left @ np.column_stack([right, np.ones(len(b)), radii[1]]).T, exact)
    # That product cancels for rows that are close beside their distance from the centre, so those are subtracted.
    close = exact <= _CLOSE * _plain(radii[0])[:, None]
    if pairs is not None:
        squared, close = squared[pairs], close[pairs]
    places = np.unravel_index(np.flatnonzero(close), close.shape)
    first, second = places if pairs is None else (side[places] for side in pairs)
    if not len(first):
        return np.sqrt(squared) if root else squared
    u, v = a[first], b[second]
    if not root:
        return updated(squared, places, np.sum(weighed(u - v) * (u - v), 1))
    near = metrics.mahalanobis if form is not None and form.ndim == 2 else metrics.euclidean
    return updated(np.sqrt(updated(squared, places, 1.0)), places, near(u, v, form))


# Each of these gives the cotangents of the entries of `u`, `v` and `w` for every pair, from that of its distance.
# Where the second is None, it is minus the first.
Slopes = tuple[Array, Array, Callable[[], Array]]


def _through_absolute(g: Array, x: Array) -> Array:
    return absolute.pull(g, (True,), (x,), None, {})[0]


def _cityblock(g: Array, u: Array, v: Array, w: Array, out: Array) -> Slopes:
    return _through_absolute(g * w, u - v), None, lambda: g * np.abs(u - v)


def _chebyshev(g: Array, u: Array, v: Array, w: Array, out: Array) -> Slopes:
    attained = (np.abs(stop_gradient(u - v)) == stop_gradient(out)) & (w > 0)
    each = g / np.maximum(np.sum(attained, -1, keepdims=True), 1)
    return _through_absolute(where(attained, each, 0), u - v), None, lambda: np.zeros(attained.shape)


def _minkowski(g: Array, u: Array, v: Array, w: Array, out: Array, p: float) -> Slopes:
    share = np.abs(u - v) / where(stop_gradient(out) == 0, 1, out)
    return _through_absolute(g * w * share ** (p - 1), u - v), None, lambda: g * out / p * share**p


def _canberra(g: Array, u: Array, v: Array, w: Array, out: Array) -> Slopes:
    size = np.abs(u) + np.abs(v)
    size = where(stop_gradient(size) == 0, 1, size)
    terms, scaled = np.abs(u - v) / size, g * w / size
    to_gap, to_size = _through_absolute(scaled, u - v), scaled * terms
    return to_gap - _through_absolute(to_size, u), -to_gap - _through_absolute(to_size, v), lambda: g * terms


def _braycurtis(g: Array, u: Array, v: Array, w: Array, out: Array) -> Slopes:
    sizes = np.abs(u + v)
    g = g / (sizes @ w)[..., None]
    to_gap, to_size = _through_absolute(g * w, u - v), _through_absolute(g * out * w, u + v)
    return to_gap - to_size, -to_gap - to_size, lambda: g * (np.abs(u - v) - out * sizes)


SLOPES: dict[str, Callable[..., Slopes]] = {
    slopes.__name__[1:]: slopes for slopes in (_cityblock, _chebyshev, _minkowski, _canberra, _braycurtis)
}


def _strips(a: Array, b: Array, condensed: bool) -> Iterator[tuple[slice, int, slice]]:
    """Some rows of `a`, the first row of `b` that they meet, and where their distances lie in the flat result."""
    height, start = 1 if condensed else max(_STRIP // b.size, 1), 0
    for row in range(0, len(a) - condensed, height):
        rows, first = slice(row, min(row + height, len(a))), (row + 1) * condensed
        stop = start + (rows.stop - row) * (len(b) - first)
        yield rows, first, slice(start, stop)
        start = stop


def _pull_table(
    g: Array, needed: Flags, operands: Sequence[Any], out: Array, metric: str, condensed: bool, **options: float
) -> list[Array]:
    (a, b, w), g, out = operands, g.reshape(-1), out.reshape(-1)
    to_a: list[Array] = []
    to_b: Any = 0
    to_w: Any = 0
    for rows, first, places in _strips(a, b, condensed):
        shape = rows.stop - rows.start, -1, 1
        weight, found = g[places].reshape(shape), out[places].reshape(shape)
        to_u, to_v, to_weights = SLOPES[metric](weight, a[rows, None], b[first:], w, found, **options)
        to_a.append(np.sum(to_u, 1))
        if needed[1]:
            part = -np.sum(to_u, 0) if to_v is None else np.sum(to_v, 0)
            to_b = to_b + (np.concatenate([np.zeros((first, b.shape[1])), part]) if first else part)
        if needed[2]:
            to_w = to_w + np.sum(to_weights(), (0, 1))
    last = np.zeros((int(condensed), a.shape[1]))
    return [np.concatenate([*to_a, last]), to_b if needed[1] else None, to_w if needed[2] else None]


def _evaluate_table(a: Any, b: Any, w: Any, metric: str, condensed: bool, **options: Any) -> np.ndarray:
    options = options if (w == 1).all() else options | {"w": w}
    return distance.pdist(a, metric, **options) if condensed else distance.cdist(a, b, metric, **options)


def _infer_table(a: Any, b: Any, w: Any, condensed: bool, **_: Any) -> Spec:
    height, width = a.shape[0], b.shape[0]
    return Spec((height * (height - 1) // 2,) if condensed else (height, width), np.dtype(float))


by_strips = Op("distances", _evaluate_table, pullback=_pull_table, infer=_infer_table)
"""`by_strips(a, b, w, metric=, condensed=)`, for a metric among `SLOPES`."""
