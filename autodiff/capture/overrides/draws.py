"""Random draws whose parameters are differentiated, as functions of a standard draw.

Each takes from the generator exactly what the plain call would, so the numbers and the state afterwards are the same.
A distribution that has no such form is refused, like any other compiled code.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from autodiff.capture.handles import TRACED, survey_call
from autodiff.capture.overrides.language import is_traced
from autodiff.capture.unfollowed import call_compiled
from gradients.arrays import as_array


def _size(size: Any, *parameters: Any) -> Any:
    return (np.broadcast_shapes(*[x.shape for x in parameters]) or None) if size is None else size


def _scaled(standard: Callable[[Any], Any], loc: Any, scale: Any, size: Any) -> Any:
    loc, scale = as_array(loc), as_array(scale)
    if np.any(scale < 0):
        raise ValueError("scale < 0")
    return loc + scale * as_array(standard(_size(size, loc, scale)))


def _location_and_scale(method: Any, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
    return _scaled(lambda shape: method(0.0, 1.0, shape), loc, scale, size)


def _scale(method: Any, scale: Any = 1.0, size: Any = None) -> Any:
    return _scaled(lambda shape: method(1.0, shape), 0.0, scale, size)


def _lognormal(method: Any, mean: Any = 0.0, sigma: Any = 1.0, size: Any = None) -> Any:
    return np.exp(_location_and_scale(method.__self__.normal, mean, sigma, size))


def _uniform(method: Any, low: Any = 0.0, high: Any = 1.0, size: Any = None) -> Any:
    low, high = as_array(low), as_array(high)
    return low + (high - low) * as_array(method(0.0, 1.0, _size(size, low, high)))


def _gamma(method: Any, shape: Any, scale: Any = 1.0, size: Any = None) -> Any:
    size = _size(size, as_array(shape), as_array(scale))
    return _scaled(lambda _: call_compiled(method, (shape, 1.0, size), {}), 0.0, scale, size)


def _multivariate_normal(draw: Any, mean: Any, cov: Any, size: Any = None, *args: Any, **kwargs: Any) -> Any:
    mean, cov = as_array(mean), as_array(cov)
    if is_traced(cov) and kwargs.get("method") == "cholesky":
        return mean + draw(np.zeros(mean.shape), np.eye(mean.size), size, *args, **kwargs) @ np.linalg.cholesky(cov).T
    return mean + call_compiled(draw, (np.zeros(mean.shape), cov, size, *args), kwargs)


def _pick(method: Any, a: Any, *args: Any, axis: int = 0, **kwargs: Any) -> Any:
    if not survey_call((a,), {}) & TRACED:
        return call_compiled(method, (a, *args), kwargs)
    a = as_array(a)
    return np.take(a, call_compiled(method, (a.shape[axis], *args), kwargs), axis)


def _shuffle(method: Any, x: Any) -> None:
    order = method.__self__.permutation(len(x))
    x[:] = [x[at] for at in order] if type(x) is list else x[order]


_REPARAMETERISED: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("normal", "laplace", "logistic", "gumbel"), _location_and_scale),
    **dict.fromkeys(("exponential", "rayleigh"), _scale),
    **dict.fromkeys(("choice", "permutation"), _pick),
    "gamma": _gamma,
    "lognormal": _lognormal,
    "multivariate_normal": _multivariate_normal,
    "shuffle": _shuffle,
    "uniform": _uniform,
}


def generator_method(method: Any) -> Callable[..., Any] | None:
    traced = _REPARAMETERISED.get(method.__name__)
    if traced is None:
        return None
    return lambda *args, **kwargs: (
        traced(method, *args, **kwargs) if survey_call(args, kwargs) & TRACED else call_compiled(method, args, kwargs)
    )
