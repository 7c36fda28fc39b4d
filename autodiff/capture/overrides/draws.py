"""Random draws whose parameters are differentiated, as functions of a standard draw.

Each takes from the generator exactly what the plain call would, so the numbers and the state afterwards are the same.
A shape parameter moves each draw along with its quantile. Any other distribution is refused, like all compiled code.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from autodiff.capture.handles import TRACED, survey_call
from autodiff.capture.overrides.language import is_traced
from autodiff.capture.signatures import Draw, Sampler
from autodiff.capture.unfollowed import call_compiled
from autodiff.tensor.signatures import Function, Named, Numeric, ShapeLike
from autodiff.tensor.value import Value
from gradients import Traced
from gradients.arrays import as_array
from gradients.base.shapes import as_shape
from gradients.constants import stop_gradient
from gradients.traced import may_vary, observe


def _size(size: ShapeLike | None, *parameters: Numeric) -> ShapeLike | None:
    return (np.broadcast_shapes(*[x.shape for x in parameters]) or None) if size is None else size


def _check_scale(scale: np.ndarray | Value) -> None:
    negative = np.any(scale < 0)
    if (not isinstance(negative, Traced) or negative.assume(False)) and negative:  # A traced loop cannot look at it.
        raise ValueError("scale < 0")


def _scaled(
    standard: Callable[[ShapeLike | None], object], loc: ArrayLike, scale: ArrayLike, size: ShapeLike | None
) -> np.ndarray | np.floating | Value:
    loc, scale = as_array(loc), as_array(scale)
    _check_scale(scale)
    return loc + scale * as_array(standard(_size(size, loc, scale)))


def _location_and_scale(
    method: Draw, loc: ArrayLike = 0.0, scale: ArrayLike = 1.0, size: ShapeLike | None = None
) -> np.ndarray | np.floating | Value:
    return _scaled(lambda shape: method(0.0, 1.0, shape), loc, scale, size)


def _scale(method: Sampler, scale: ArrayLike = 1.0, size: ShapeLike | None = None) -> np.ndarray | np.floating | Value:
    return _scaled(lambda shape: method(1.0, shape), 0.0, scale, size)


def _lognormal(
    method: Sampler, mean: ArrayLike = 0.0, sigma: ArrayLike = 1.0, size: ShapeLike | None = None
) -> np.ndarray | np.floating | Value:
    return np.exp(_location_and_scale(method.__self__.normal, mean, sigma, size))


def _uniform(
    method: Sampler, low: ArrayLike = 0.0, high: ArrayLike = 1.0, size: ShapeLike | None = None
) -> np.ndarray | np.floating | Value:
    low, high = as_array(low), as_array(high)
    return low + (high - low) * as_array(method(0.0, 1.0, _size(size, low, high)))


def _shaped(
    law: str, method: Draw, *shapes: ArrayLike, size: ShapeLike | None = None, **options: object
) -> np.ndarray | np.floating | Value:
    """A draw from `method`, with the slopes of `law` in its `shapes`."""
    from gradients.scipy_ops.special import draws  # It imports SciPy.

    shapes = tuple(map(as_array, shapes))
    drawn = np.asarray(method(*[observe(stop_gradient(x)) for x in shapes], size=size, **options))[()]
    return getattr(draws, law)(drawn, *shapes) if any(map(may_vary, shapes)) else drawn


def _standard_gamma(
    method: Draw, shape: ArrayLike, size: ShapeLike | None = None, dtype: DTypeLike | None = None
) -> np.ndarray | np.floating | Value:
    return _shaped("gamma", method, shape, size=size, **({} if dtype is None else {"dtype": dtype}))


def _gamma(
    method: Sampler, shape: ArrayLike, scale: ArrayLike = 1.0, size: ShapeLike | None = None
) -> np.ndarray | np.floating | Value:
    size = _size(size, as_array(shape), as_array(scale))
    _check_scale(as_array(scale))
    return as_array(scale) * _standard_gamma(method.__self__.standard_gamma, shape, size)


def _chisquare(method: Sampler, df: ArrayLike, size: ShapeLike | None = None) -> np.ndarray | np.floating | Value:
    return 2 * _standard_gamma(method.__self__.standard_gamma, _positive(df) / 2, size)


def _beta(
    method: Sampler, a: ArrayLike, b: ArrayLike, size: ShapeLike | None = None
) -> np.ndarray | np.floating | Value:
    return _shaped("beta", method, a, b, size=size)


def _student(method: Sampler, df: ArrayLike, size: ShapeLike | None = None) -> np.ndarray | np.floating | Value:
    return _shaped("student", method, df, size=size)


def _dirichlet(method: Sampler, alpha: ArrayLike, size: ShapeLike | None = None) -> np.ndarray | np.floating | Value:
    alpha = as_array(alpha)
    if alpha.ndim != 1 or np.max(alpha) < 0.1:  # There NumPy breaks sticks instead.
        return call_compiled(method, (alpha, size), {})
    shape = (*(() if size is None else as_shape(size)), len(alpha))
    parts = _standard_gamma(method.__self__.standard_gamma, alpha, shape)
    return parts * (1 / np.sum(parts, -1, keepdims=True))


def _positive(a: ArrayLike) -> np.ndarray | np.floating | Value:
    if np.any((a := as_array(a)) <= 0):
        raise ValueError("a parameter of the distribution is not positive")
    return a


def _root(method: Sampler, a: ArrayLike, size: ShapeLike | None = None) -> np.ndarray | np.floating | Value:
    return np.asarray(method(1.0, _size(size, a := _positive(a))))[()] ** (1 / a)


def _pareto(method: Sampler, a: ArrayLike, size: ShapeLike | None = None) -> np.ndarray | np.floating | Value:
    return np.expm1(np.log1p(method(1.0, _size(size, a := _positive(a)))) / a)


def _multivariate_normal(
    draw: Sampler, mean: ArrayLike, cov: ArrayLike, size: ShapeLike | None = None, *args: object, **kwargs: object
) -> np.ndarray | np.floating | Value:
    mean, cov = as_array(mean), as_array(cov)
    if is_traced(cov) and kwargs.get("method") == "cholesky":
        return mean + draw(np.zeros(mean.shape), np.eye(mean.size), size, *args, **kwargs) @ np.linalg.cholesky(cov).T
    return mean + call_compiled(draw, (np.zeros(mean.shape), cov, size, *args), kwargs)


def _pick(
    method: Sampler, a: ArrayLike, *args: object, axis: int = 0, **kwargs: object
) -> np.ndarray | np.floating | Value:
    if not survey_call((a,), {}) & TRACED:
        return call_compiled(method, (a, *args), kwargs)
    a = as_array(a)
    return np.take(a, call_compiled(method, (a.shape[axis], *args), kwargs), axis)


def _shuffle(method: Sampler, x: Any) -> None:
    order = method.__self__.permutation(len(x))
    x[:] = [x[at] for at in order] if type(x) is list else x[order]


_REPARAMETERISED: dict[str, Function] = {
    **dict.fromkeys(("normal", "laplace", "logistic", "gumbel"), _location_and_scale),
    **dict.fromkeys(("exponential", "rayleigh"), _scale),
    **dict.fromkeys(("choice", "permutation"), _pick),
    **dict.fromkeys(("weibull", "power"), _root),
    "beta": _beta,
    "chisquare": _chisquare,
    "dirichlet": _dirichlet,
    "gamma": _gamma,
    "pareto": _pareto,
    "standard_gamma": _standard_gamma,
    "standard_t": _student,
    "lognormal": _lognormal,
    "multivariate_normal": _multivariate_normal,
    "shuffle": _shuffle,
    "uniform": _uniform,
}


def generator_method(method: Named) -> Function | None:
    traced = _REPARAMETERISED.get(method.__name__)
    if traced is None:
        return None
    return lambda *args, **kwargs: (
        traced(method, *args, **kwargs) if survey_call(args, kwargs) & TRACED else call_compiled(method, args, kwargs)
    )
