"""Distances between two vectors, and between all pairs of rows."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import spatial
from scipy.spatial import distance

from gradients.arrays import as_array
from gradients.base.arithmetic import cast, is_eager
from gradients.base.indexing import getitem
from gradients.declare import composite
from gradients.errors import UnsupportedError
from gradients.plain import across_gaps, has_gaps, mind_gaps
from gradients.scipy_ops.following import follow, followed
from gradients.scipy_ops.spatial import metrics
from gradients.scipy_ops.spatial.tables import SLOPES, by_products, by_strips
from gradients.traced import Array, Operand, fails, is_complex, may_vary

_MANY = 2**16


def _converted(options: dict[str, Any]) -> dict[str, Any]:
    options = {name: x for name, x in options.items() if x is not None}
    options |= {name: as_array(options[name]) for name in ("V", "VI") if name in options}
    options |= {"w": cast(as_array(options["w"]), float)} if "w" in options else {}
    if "w" in options and fails(~np.any(options["w"] < 0)):
        raise ValueError("Input weights should be all non-negative")
    return options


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

    mind_gaps(getattr(distance, metric.__name__))


_NAMES = (
    "sqeuclidean euclidean cityblock chebyshev minkowski seuclidean mahalanobis cosine correlation braycurtis canberra"
)
_METRICS: dict[str, Callable[..., Array]] = {name: getattr(metrics, name) for name in _NAMES.split()}
for _metric in _METRICS.values():
    _declare_metric(_metric)


def _large_table(a: Array, b: Array, pairs: Any, name: str, options: dict[str, Any]) -> Array | None:
    """The table by a route that needs no more memory than it takes itself, if the metric has one."""
    p = options.get("p", 2)
    if name == "minkowski" and (may_vary(p) or p < 1):
        return None
    if name == "minkowski" and p in (1, 2, np.inf):
        name = {1: "cityblock", 2: "euclidean", np.inf: "chebyshev"}[p]
    if name in ("cosine", "correlation"):
        table = _METRICS[name](a[:, None], b, **options)
        return table if pairs is None else table[pairs()]
    if name in SLOPES:
        params = {"p": float(p)} if name == "minkowski" else {}
        return by_strips(a, b, options.get("w", np.ones(a.shape[1])), metric=name, condensed=bool(pairs), **params)
    form = 1 / options["V"] if "V" in options else np.atleast_2d(options["VI"]) if "VI" in options else options.get("w")
    return by_products(a, b, pairs and pairs(), form, root=name != "sqeuclidean")


def _between_rows(a: Array, b: Array | None, metric: str, **options: Any) -> Array:
    """The table of distances from the rows of `a` to those of `b`, or with None those between its own rows."""
    known = getattr(distance, "_METRIC_ALIAS", {}).get(metric.lower())  # Without it, only full names are known.
    name = getattr(known, "canonical_name", metric)
    if name not in _METRICS and name != "jensenshannon":
        raise UnsupportedError(f"The metric {metric!r} has no gradient rule.", "pass a function that computes it.")
    rows, options, formula = (
        [cast(x, float) for x in (a, b) if x is not None],
        _converted(options),
        getattr(metrics, name),
    )
    if unknown := options.keys() - formula.__code__.co_varnames[2 : formula.__code__.co_argcount]:
        raise TypeError(f"the metric {name} takes no {unknown.pop()}")
    if name == "seuclidean" and "V" not in options:
        options["V"] = np.var(np.concatenate(rows), 0, ddof=1)
    if name == "mahalanobis" and "VI" not in options:
        options["VI"] = np.linalg.inv(np.atleast_2d(np.cov(np.concatenate(rows).T))).T
    pairs = functools.partial(np.triu_indices, len(a), 1) if b is None else None
    a, b = rows[0], rows[-1]
    is_large = len(a) * b.size > _MANY and name in _METRICS and all(map(is_eager, (a, b, *options.values())))
    if is_large and not has_gaps(rows) and (table := _large_table(a, b, pairs, name, options)) is not None:
        return table
    if pairs is None:
        return formula(a[:, None], b, **options)
    first, second = pairs()
    return formula(getitem(a, first), getitem(a, second), **options)


def _between_own_rows(a: Array, metric: str, **options: Any) -> Array:
    return _between_rows(a, None, metric, **options)


def _table(function: Any, stand_in: Callable[..., Array], args: tuple[Any, ...], options: dict[str, Any]) -> Array:
    gaps = has_gaps((*args, *options.values()))
    return across_gaps(function, stand_in, args, options) if gaps else stand_in(*args, **options)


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
    if XA is XB and metric == "euclidean" and not has_gaps(XA):  # Then the diagonal is a constant, and no kink.
        return squareform(pdist(XA, metric, **options))
    return _table(distance.cdist, _between_rows, (XA, XB, metric), options)


@composite(distance.pdist, handles=True, sample=_sample_rows(4))
def pdist(X: Array, metric: Any = "euclidean", **options: Any) -> Array:
    if callable(metric) or X.ndim != 2:
        return follow(distance.pdist, X, metric, **options)
    return _table(distance.pdist, _between_own_rows, (X, metric), options)


@composite(distance.squareform, sample=lambda f, draw: (f(draw.array(6)), f(draw.array((3, 3)), checks=False)))
def squareform(X: Array, force: str = "no", checks: bool = True) -> Array:
    if X.ndim == 2:
        if checks and fails(np.all(X == X.T) & np.all(np.diagonal(X) == 0)):
            raise ValueError("Distance matrix 'X' must be symmetric, with a zero diagonal.")
        return X[np.triu_indices(len(X), 1)]
    # Position 0 is the diagonal's. SciPy checks the length as it lays the other positions out.
    return np.concatenate([np.zeros(1, X.dtype), X])[distance.squareform(np.arange(1, X.size + 1), force)]


@composite(spatial.distance_matrix, sample=lambda f, draw: f(draw.array((2, 3)), draw.array((4, 3)), draw.pick(1, 2)))
def distance_matrix(x: Array, y: Array, p: Operand = 2, threshold: int = 0) -> Array:
    if is_complex(x) or is_complex(y):
        return metrics.minkowski(x[:, None], y, p)
    return cdist(x, y) if type(p) is int and p == 2 else cdist(x, y, "minkowski", p=p)


followed(distance.jensenshannon, lambda f, draw: f(draw.array(3, 0.5, 2), draw.array(3, 0.5, 2)))
