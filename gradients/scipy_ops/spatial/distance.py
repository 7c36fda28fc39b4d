"""Distances. Each metric is one formula on the last axis, which serves a pair of vectors and all pairs of rows."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import spatial
from scipy.spatial import distance

from gradients.arrays import as_array
from gradients.base.arithmetic import cast, is_eager, stop_gradient
from gradients.base.indexing import updated
from gradients.base.selection import where
from gradients.declare import composite
from gradients.errors import UnsupportedError
from gradients.families import Elementwise
from gradients.numpy_ops.core.checks import holds
from gradients.scipy_ops.following import follow, followed
from gradients.traced import Array, Operand, observe

_MANY = 2**16
_CLOSE = 1e-4
"""A squared distance above this share of the squared radius loses at most two digits of its slope to a product."""


def _total(terms: Array, w: Array | None) -> Array:
    return np.sum(terms if w is None else w * terms, -1)


def _root(squared: Array, u: Array, v: Array) -> Array:
    """The root of a quadratic form in `u - v`, which has a kink where that is zero, as a norm has."""
    zero = squared == 0
    return where(zero, np.sum(np.abs(u - v), -1) * 0, np.sqrt(where(zero, 1, squared)))


def sqeuclidean(u: Array, v: Array, w: Array | None = None) -> Array:
    return _total(np.square(u - v), w)


def euclidean(u: Array, v: Array, w: Array | None = None) -> Array:
    return np.linalg.norm(u - v if w is None else np.sqrt(w) * (u - v), axis=-1)


def cityblock(u: Array, v: Array, w: Array | None = None) -> Array:
    return _total(np.abs(u - v), w)


def chebyshev(u: Array, v: Array, w: Array | None = None) -> Array:
    return np.max(np.abs(u - v) if w is None else where(w > 0, np.abs(u - v), 0), -1)


def minkowski(u: Array, v: Array, p: Operand = 2, w: Array | None = None) -> Array:
    if type(p) not in (int, float):
        return _total(np.abs(u - v) ** p, w) ** (1 / p)
    if p == np.inf:
        return chebyshev(u, v, w)
    return np.linalg.norm(u - v if w is None else w ** (1 / p) * (u - v), p, axis=-1)


def seuclidean(u: Array, v: Array, V: Array) -> Array:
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


def _converted(options: dict[str, Any]) -> dict[str, Any]:
    arrays = {name: as_array(options[name]) for name in ("w", "V", "VI") if options.get(name) is not None}
    return options | arrays | ({"w": cast(arrays["w"], float)} if "w" in arrays else {})


def _options(name: str, draw: Any) -> dict[str, Any]:
    if name in ("mahalanobis", "seuclidean"):
        return {"VI": draw.positive_definite()} if name == "mahalanobis" else {"V": draw.array(3, 0.5, 2)}
    weights = draw.pick({}, {"w": draw.array(3, 0.5, 2)})
    return weights | {"p": draw.pick(1.5, 3)} if name == "minkowski" else weights


def _declare_metric(metric: Callable[..., Array]) -> None:
    def sample(f: Any, draw: Any) -> Any:
        return f(draw.array(3), draw.array(3), **_options(metric.__name__, draw))

    @composite(getattr(distance, metric.__name__), sample=sample)
    def between(u: Array, v: Array, *args: Any, **options: Any) -> Array:
        return metric(u, v, **_converted(dict(zip(metric.__code__.co_varnames[2:], args)) | options))


_METRICS: dict[str, Callable[..., Array]] = {
    metric.__name__: metric
    for metric in (sqeuclidean, euclidean, cityblock, chebyshev, minkowski, seuclidean, mahalanobis, cosine)
    + (correlation, braycurtis, canberra)
}
for _metric in _METRICS.values():
    _declare_metric(_metric)


_valued = Elementwise("valued", lambda formula, exact: exact, 1, 0)
"""The slope of the first operand with the value of the second, which differs from it by rounding."""


def _by_products(a: Array, b: Array, pairs: Any, metric: Callable[..., Array]) -> Array:
    """Euclidean distances, with a gradient that is a matrix product and needs no array of all the differences."""
    plain_a, plain_b = observe(stop_gradient(a)), observe(stop_gradient(b))
    centre, exact = plain_a.mean(0), distance.cdist(plain_a, plain_b, "sqeuclidean")
    left, right = (np.column_stack([x, sqeuclidean(x, 0), np.ones(len(x))]) for x in (a - centre, b - centre))
    squared = _valued(left @ np.column_stack([-2 * right[:, :-2], right[:, :-3:-1]]).T, exact)
    # That product cancels for rows that are close beside their distance from the centre, so those are subtracted.
    close = exact <= _CLOSE * sqeuclidean(plain_a, centre)[:, None]
    if pairs is not None:
        squared, close = squared[pairs], close[pairs]
    places = np.unravel_index(np.flatnonzero(close), close.shape)
    first, second = places if pairs is None else (side[places] for side in pairs)
    if not len(first):
        return squared if metric is sqeuclidean else np.sqrt(squared)
    found = squared if metric is sqeuclidean else np.sqrt(updated(squared, places, 1.0))
    return updated(found, places, metric(a[first], b[second]))


def _between_rows(a: Array, b: Array, pairs: Any, metric: str, options: dict[str, Any]) -> Array:
    """The table of distances from the rows of `a` to those of `b`, or its entries at the indices `pairs`."""
    known = getattr(distance, "_METRIC_ALIAS", {}).get(metric.lower())  # Without it, only full names are known.
    name = getattr(known, "canonical_name", metric)
    if name not in _METRICS:
        raise UnsupportedError(f"The metric {metric!r} has no gradient rule.", "pass a function that computes it.")
    a, b, options, formula = cast(a, float), cast(b, float), _converted(options), _METRICS[name]
    rows = [a, b] if pairs is None else [a]
    if name == "seuclidean" and options.get("V") is None:
        options["V"] = np.var(np.concatenate(rows), 0, ddof=1)
    if name == "mahalanobis" and options.get("VI") is None:
        options["VI"] = np.linalg.inv(np.atleast_2d(np.cov(np.concatenate(rows).T))).T
    large = len(a) * b.size > _MANY and is_eager(a) and is_eager(b) and np.isfinite(a).all() and np.isfinite(b).all()
    if large and formula in (euclidean, sqeuclidean) and not options:
        return _by_products(a, b, pairs, formula)
    if pairs is None or (large and formula in (cosine, correlation)):
        table = formula(a[:, None], b, **options)
        return table if pairs is None else table[pairs]
    return formula(a[pairs[0]], b[pairs[1]], **options)


def _sample_rows(*counts: int) -> Any:
    def sample(f: Any, draw: Any) -> Any:
        sets = [draw.array((count, 3)) for count in counts]
        name = draw.pick(*_METRICS)
        return f(*sets), f(*sets, name, **_options(name, draw)), f(*sets, draw.pick("seuclidean", "sqeuclid"))

    return sample


@composite(distance.cdist, handles=True, sample=_sample_rows(2, 4))
def cdist(XA: Array, XB: Array, metric: Any = "euclidean", **options: Any) -> Array:
    if callable(metric) or XA.ndim != 2 or XB.ndim != 2 or XA.shape[1] != XB.shape[1]:
        return follow(distance.cdist, XA, XB, metric, **options)
    if XA is XB and metric == "euclidean":  # Then the diagonal is a constant, and no kink.
        return squareform(pdist(XA, metric, **options))
    return _between_rows(XA, XB, None, metric, options)


@composite(distance.pdist, handles=True, sample=_sample_rows(4))
def pdist(X: Array, metric: Any = "euclidean", **options: Any) -> Array:
    if callable(metric) or X.ndim != 2:
        return follow(distance.pdist, X, metric, **options)
    return _between_rows(X, X, np.triu_indices(len(X), 1), metric, options)


@composite(distance.squareform, sample=lambda f, draw: (f(draw.array(6)), f(draw.array((3, 3)), checks=False)))
def squareform(X: Array, force: str = "no", checks: bool = True) -> Array:
    if X.ndim == 2:
        if checks and not holds(np.all(X == X.T) & np.all(np.diagonal(X) == 0), usually=True):
            raise ValueError("Distance matrix 'X' must be symmetric, with a zero diagonal.")
        return X[np.triu_indices(len(X), 1)]
    # Position 0 is the diagonal's. SciPy checks the length as it lays the other positions out.
    return np.concatenate([np.zeros(1, X.dtype), X])[distance.squareform(np.arange(1, X.size + 1), force)]


@composite(spatial.distance_matrix, sample=lambda f, draw: f(draw.array((2, 3)), draw.array((4, 3)), draw.pick(1, 2)))
def distance_matrix(x: Array, y: Array, p: Operand = 2, threshold: int = 0) -> Array:
    return cdist(x, y) if p == 2 else cdist(x, y, "minkowski", p=p)


followed(distance.jensenshannon, lambda f, draw: f(draw.array(3, 0.5, 2), draw.array(3, 0.5, 2)))
