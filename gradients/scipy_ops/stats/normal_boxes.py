"""`multivariate_normal.cdf`: the probability that a normal vector lies in a box.

Its slope in a limit is the density there times the probability of a box of one dimension fewer, and its slope in the
covariance is half its Hessian in the mean (Plackett, 1954). So in up to three dimensions the slopes are exact, and
beyond that as accurate as SciPy's value, which comes from quasi-Monte Carlo.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from scipy import special, stats

from gradients.base.arithmetic import cast, stop_gradient
from gradients.base.indexing import getitem
from gradients.base.selection import where
from gradients.numpy_ops.linalg.matrices import mirrored
from gradients.op import Flags, Op
from gradients.private import private
from gradients.scipy_ops.following import beneath
from gradients.scipy_ops.special.error import normal_density
from gradients.traced import Array, Spec, fails, observe

_cdf = private(type(stats.multivariate_normal))._cdf
_ERROR = 1e-6


def _evaluate(lower: np.ndarray, upper: np.ndarray, cov: np.ndarray) -> np.ndarray:
    seeded = type(stats.multivariate_normal)(seed=0)
    return np.reshape(seeded.cdf(upper, None, cov, True, abseps=_ERROR, lower_limit=lower), len(upper))


def _probability(lower: Array, upper: Array, cov: Array) -> Array:
    """For each row of the limits, about a mean of zero."""
    if cov.shape[0] > 1:
        return _box(lower, upper, cov)
    if not cov.shape[0]:
        return np.ones(len(upper))

    def below(limit: Array) -> Array:
        finite = np.isfinite(limit)
        return where(finite, special.ndtr(where(finite, limit, 0) / np.sqrt(cov[0, 0])), limit > 0)

    return below(upper[:, 0]) - below(lower[:, 0])


def _faces(lower: Array, upper: Array, cov: Array) -> Iterator[tuple[int, int, Array, Array, tuple[Array, ...]]]:
    """For each finite limit: its side, its axis, the limit, the signed density there, and the box of the other axes."""
    for side, limits in enumerate((lower, upper)):
        for axis in range(len(cov)):
            finite = np.isfinite(limits[:, axis])
            if fails(np.any(finite)):
                continue
            limit, width, rest = (
                where(finite, limits[:, axis], 0),
                np.sqrt(cov[axis, axis]),
                np.delete(np.arange(len(cov)), axis),
            )
            density = where(finite, (2 * side - 1) * normal_density(limit / width) / width, 0)
            lean = getitem(cov, (rest, axis)) / width
            mean, others = (limit / width)[:, None] * lean, getitem(cov, np.ix_(rest, rest)) - lean[:, None] * lean
            yield side, axis, limit, density, (*[getitem(x, (..., rest)) - mean for x in (lower, upper)], others)


def _pull(g: Array, needed: Flags, operands: Sequence[Any], out: Any) -> list[Array]:
    cov = operands[2]
    units = np.eye(len(cov))
    to_limits: list[Any] = [np.zeros(operands[0].shape)] * 2
    hessian: Any = np.zeros(cov.shape)
    for side, axis, limit, density, box in _faces(*operands):
        face = g * density * _probability(*box)
        to_limits[side] = to_limits[side] + face[:, None] * units[axis]
        if needed[2]:
            rest, row = np.delete(units, axis, 0), np.zeros(len(cov))
            for _, other, _, inner_density, inner_box in _faces(*box):
                row = row + np.sum(g * density * inner_density * _probability(*inner_box)) * rest[other]
            own = -(np.sum(face * limit) + row @ cov[axis]) / cov[axis, axis]
            hessian = hessian + units[axis][:, None] * (row + own * units[axis])
    return [*to_limits, hessian / 2]


_box = Op("normal_box", _evaluate, pullback=_pull, infer=lambda lower, upper, cov: Spec(upper.shape[:1], upper.dtype))
_known = Op(
    "normal_box_known",
    lambda lower, upper, cov, value: value,
    pullback=lambda g, needed, operands, out: [*_pull(g, needed, operands[:3], out), None],
    infer=lambda lower, upper, cov, value: Spec(value.shape, value.dtype),
)


@beneath(_cdf)
def cdf(
    self: Any,
    x: Array,
    mean: Array,
    cov: Array,
    maxpts: Any,
    abseps: Any,
    releps: Any,
    lower_limit: Array | None,
    *rng: Any,
) -> Array:
    size = len(cov)
    limits = np.broadcast_arrays(np.full(size, -np.inf) if lower_limit is None else lower_limit, x)
    lower, upper = (cast(limit - mean, float).reshape(-1, size) for limit in limits)
    # The triangle that SciPy reads. The upper one in two dimensions came with `rng`, in 1.16.
    symmetric = mirrored(cast(cov, float), lower=size != 2 or not rng)
    if size <= 2:
        found = _probability(lower, upper, symmetric)
    else:  # The value takes the same numbers from the user's generator as the plain call.
        plain = [None if part is None else observe(stop_gradient(part)) for part in (x, mean, cov, lower_limit)]
        value = _cdf(self, *plain[:3], maxpts, abseps, releps, plain[3], *rng)
        found = _known(lower, upper, symmetric, np.reshape(value, -1))
    found = np.squeeze(found.reshape(limits[1].shape[:-1]))
    return found if found.shape else found[()]
