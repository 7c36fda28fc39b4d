"""`pdf`, `cdf` and the rest, for any distribution, users' own included.

SciPy picks out the points within the support, so its shapes depend on values and its writes are many. These entries
mask instead, and follow only the distribution's own formula, such as `_logpdf`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import stats
from scipy.stats import rv_continuous, rv_discrete

from gradients.arrays import as_array
from gradients.base.arithmetic import cast, stop_gradient
from gradients.base.selection import where
from gradients.declare import composite
from gradients.errors import UnsupportedError
from gradients.scipy_ops.following import call_method, follow
from gradients.traced import Array, is_complex

_BELOW_AND_ABOVE = {
    "pdf": (0.0, 0.0),
    "logpdf": (-np.inf, -np.inf),
    "cdf": (0.0, 1.0),
    "logcdf": (-np.inf, 0.0),
    "sf": (1.0, 0.0),
    "logsf": (0.0, -np.inf),
}
"""The value of each method on either side of the support."""


def _surely(flags: Array) -> bool:
    """Whether `flags` are all true, and known to be. That spares the eager tape its masks."""
    return type(flags) in (np.ndarray, np.bool_, bool, int) and bool(np.all(flags))


def _parsed(distribution: Any, args: Any, kwargs: Any) -> tuple[list[Array], Any, Any]:
    shapes, loc, scale = distribution._parse_args(*args, **kwargs)
    return list(map(as_array, shapes)), as_array(loc), scale if type(scale) is int else as_array(scale)


def _formula(distribution: Any, name: str, x: Array, shapes: Sequence[Array]) -> Array:
    """The private method for `name`. It takes vectors."""
    shape = np.broadcast_shapes(x.shape, *[part.shape for part in shapes])

    def vector(part: Array) -> Array:
        part = part if part.shape == shape else np.broadcast_to(part, shape)
        return part if len(shape) == 1 else part.reshape(-1)

    # SciPy broadcasts every parameter, and a formula that loops relies on that. Its own densities never do, and there
    # a parameter that is one number is best left so, since the normalising constant is then computed once.
    broadcasts = name.endswith(("pdf", "pmf")) and type(distribution).__module__.startswith("scipy.")
    vectors = [part.reshape(1) if broadcasts and part.size == 1 else vector(part) for part in shapes]
    out = cast(as_array(call_method(getattr(distribution, f"_{name}"), vector(x), *vectors)), float)
    out = out if out.shape == (math.prod(shape),) else np.broadcast_to(out, math.prod(shape))
    return out if len(shape) == 1 else out.reshape(shape) if shape else out[0]


def _masked(distribution: Any, name: str, x: Array, shapes: Sequence[Array], inside: Array, valid: Array) -> Array:
    if _surely(inside) and _surely(valid):
        return _formula(distribution, name, x, shapes)
    low, high = (stop_gradient(as_array(end)) for end in follow(distribution._get_support, *shapes))
    below, above = _BELOW_AND_ABOVE[name.replace("pmf", "pdf")]
    with np.errstate(all="ignore"):
        # The formula gets a harmless point in place of each one outside.
        middle = where(np.isfinite(low), low + np.minimum((high - low) / 2, 1), np.minimum(high - 1, 0))
        middle = np.floor(middle) if isinstance(distribution, rv_discrete) else middle
        out = _formula(distribution, name, where(inside, x, middle), shapes)
    out = where(inside, out, below if below == above else where(x >= high, above, below))
    return where(valid & ~np.isnan(x), out, distribution.badvalue)


def _valid(distribution: Any, shapes: Sequence[Array], scale: Any) -> Array:
    return cast(as_array(follow(distribution._argcheck, *shapes)), bool) & (scale > 0)


def _sample_continuous(f: Any, draw: Any) -> Any:
    x, scale = draw.array((2, 3), -1, 3), draw.array(3, 1, 2)
    return f(stats.norm, x, 0.5, scale), f(stats.gamma, x, draw.array((), 1, 3), loc=-0.5, scale=scale)


def _declare_continuous(name: str) -> None:
    is_density = name.endswith("pdf")

    @composite(getattr(rv_continuous, name), handles=True, sample=_sample_continuous)
    def method(self: Any, x: Array, *args: Any, **kwargs: Any) -> Array:
        shapes, loc, scale = _parsed(self, args, kwargs)
        if any(map(is_complex, (x, loc, scale))):
            raise UnsupportedError(f"{name} has no rule for complex arguments.", "take their real parts.")
        scaled = type(scale) is not int or scale != 1
        x = cast((x - loc) / scale if scaled else x - loc, float)
        inside = follow(self._support_mask if is_density else self._open_support_mask, x, *shapes)
        out = _masked(self, name, x, shapes, inside, _valid(self, shapes, scale))
        if not (is_density and scaled):
            return out
        scale = scale if _surely(scale > 0) else where(scale > 0, scale, 1)
        return out / scale if name == "pdf" else out - np.log(scale)


def _sample_quantile(f: Any, draw: Any) -> Any:
    q = draw.array((2, 3), 0.1, 0.9)
    return f(stats.norm, q, draw.array(3), draw.array(3, 1, 2)), f(stats.gamma, q, draw.array((), 1, 3))


def _declare_quantile(name: str) -> None:
    @composite(getattr(rv_continuous, name), handles=True, sample=_sample_quantile)
    def method(self: Any, q: Array, *args: Any, **kwargs: Any) -> Array:
        shapes, loc, scale = _parsed(self, args, kwargs)
        inside, valid = (q > 0) & (q < 1), _valid(self, shapes, scale)
        if _surely(inside) and _surely(valid):
            return _formula(self, name, q, shapes) * scale + loc
        with np.errstate(all="ignore"):
            x = _formula(self, name, where(inside, q, 0.5), shapes)
        first, last = follow(self._get_support, *shapes)[:: 1 if name == "ppf" else -1]
        x = where(inside, x, where(q == 0, first, last))
        return where(valid & (q >= 0) & (q <= 1), x * scale + loc, self.badvalue)


def _sample_discrete(f: Any, draw: Any) -> Any:
    counts = np.arange(4)
    return f(stats.poisson, counts, draw.array((2, 1), 0.5, 3)), f(stats.binom, counts, 5, draw.array((), 0.2, 0.8))


def _declare_discrete(name: str) -> None:
    @composite(getattr(rv_discrete, name), handles=True, sample=_sample_discrete)
    def method(self: Any, k: Array, *args: Any, **kwargs: Any) -> Array:
        shapes, loc, _ = _parsed(self, args, kwargs)
        k = k - loc
        low, high = follow(self._get_support, *shapes)
        if not name.endswith("pmf"):
            inside = (k >= low) & (k < high) & np.isfinite(k)
        else:
            inside = (k >= low) & (k <= high) & (hasattr(self, "xk") or follow(self._nonzero, k, *shapes))
        return _masked(self, name, k, shapes, inside, _valid(self, shapes, 1))


for _name in _BELOW_AND_ABOVE:
    _declare_continuous(_name)
    _declare_discrete(_name.replace("pdf", "pmf"))
_declare_quantile("ppf")
_declare_quantile("isf")
