"""B-splines, in their coefficients, their knots and their argument."""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np
from scipy import interpolate
from scipy.interpolate import _dierckx, _fitpack_impl
from scipy.linalg import lapack

from gradients.arrays import as_array
from gradients.base.arithmetic import cast
from gradients.base.indexing import getitem
from gradients.base.selection import where
from gradients.errors import UnsupportedError
from gradients.numpy_ops.core.checks import holds
from gradients.scipy_ops.following import beneath, follow, is_active
from gradients.scipy_ops.interpolate.piecewise import interval_of
from gradients.scipy_ops.linalg.banded import solve_band
from gradients.traced import Array


def _span(knots: Array, degree: int, x: Array) -> Array:
    """The index of the last knot at or before `x`, within the spline's base interval."""
    return degree + interval_of(x, knots[degree : len(knots) - degree])


def _basis(knots: Array, degree: int, x: Array, span: Array, derivative: int = 0) -> Array:
    """The `degree + 1` B-splines that are not zero at each `x`, along a new last axis, by de Boor's recursion."""
    x, span = x[..., None], span[..., None]
    zero = np.zeros(x.shape)
    splines = zero + (derivative <= degree)
    for step in range(1, degree + 1):
        ahead = span + np.arange(1, step + 1)
        right, left = getitem(knots, ahead), getitem(knots, ahead - step)
        share = where(right == left, 0, splines / where(right == left, 1, right - left))
        down, up = (right - x, x - left) if step <= degree - derivative else (-step, step)
        splines = np.concatenate([share * down, zero], -1) + np.concatenate([zero, share * up], -1)
    return splines


def _outside(knots: Array, degree: int, x: Array) -> Array:
    return (x < knots[degree]) | (x > knots[-degree - 1])


@beneath(_dierckx.evaluate_spline)
def evaluate(knots: Array, c: Array, degree: int, x: Array, derivative: int, extrapolate: bool) -> Array:
    span = _span(knots, degree, x)
    near = getitem(c, span[:, None] + np.arange(-degree, 1))
    values = np.sum(_basis(knots, degree, x, span, derivative)[..., None] * near, 1)
    return values if extrapolate else where(_outside(knots, degree, x)[:, None], np.nan, values)


@beneath(_dierckx.find_interval)
def find_interval(knots: Array, degree: int, x: Array, guess: int, extrapolate: bool) -> int:
    return -1 if not extrapolate and _outside(knots, degree, x) else int(_span(knots, degree, x))


@beneath(_dierckx.evaluate_all_bspl)
def all_splines(knots: Array, degree: int, x: Array, span: Array, derivative: int = 0) -> Array:
    return _basis(knots, degree, x.reshape(1), span.reshape(1), derivative)[0]


@beneath(_dierckx._coloc)
def collocate(x: Array, knots: Array, degree: int, band_by_columns: Any, offset: int = 0) -> None:
    span = _span(knots, degree, x)
    columns = span[:, None] + np.arange(-degree, 1)
    rows = 2 * degree + offset + np.arange(len(x))[:, None] - columns
    band_by_columns[columns, rows] = _basis(knots, degree, x, span)


@beneath(lapack.dgbsv, lapack.zgbsv)
def solve_collocation(lower: int, upper: int, band: Array, b: Array, **overwriting: bool) -> tuple[Any, ...]:
    """The factors and pivots, which no interpolator reads, are left out."""
    return None, None, solve_band(band[lower:], b, upper), 0


@beneath(_fitpack_impl.splev)
def splev(x: Array, tck: Any, der: int = 0, ext: int = 0) -> Any:
    knots, c, degree = as_array(tck[0]), as_array(tck[1]), tck[2]
    if c.ndim > 1:
        return [splev(x, (knots, row, degree), der, ext) for row in c]
    points = cast(np.ravel(x), float)
    outside = _outside(knots, degree, points)
    if ext == 2 and holds(np.any(outside), usually=False):
        raise ValueError("Found x value not in the domain")
    if ext == 3 and not der:
        points = where(points < knots[degree], knots[degree], where(outside, knots[-degree - 1], points))
    values = evaluate(knots, c[:, None], degree, points, der, True)[:, 0]
    return (where(outside, 0, values) if ext == 1 else values).reshape(x.shape)


@beneath(_fitpack_impl.splrep)
def splrep(
    x: Array,
    y: Array,
    w: Any = None,
    xb: Any = None,
    xe: Any = None,
    k: int = 3,
    task: int = 0,
    s: Any = None,
    t: Any = None,
    full_output: bool = False,
    per: bool = False,
    quiet: bool = True,
) -> tuple[Any, ...]:
    if any(option is not None for option in (w, xb, xe, t)) or task or s or full_output or per:
        raise UnsupportedError(
            "splrep has a rule only for plain interpolation.",
            "use make_interp_spline, or fit the coefficients of a BSpline with lstsq.",
        )
    spline = follow(interpolate.make_interp_spline, x, y, k)
    return spline._t, np.concatenate([spline._c, np.zeros(k + 1)]), k


@beneath(interpolate.NdBSpline.__call__, always=True)
def evaluate_product(self: Any, xi: Any, *, nu: Any = None, extrapolate: Any = None) -> Array:
    if not is_active(xi, vars(self)):
        return follow(interpolate.NdBSpline.__call__, self, xi, nu=nu, extrapolate=extrapolate)
    xi, c = cast(as_array(xi), float), self._c
    points, stencils, outside = xi.reshape(-1, len(self.k)), [], np.False_
    for axis, degree in enumerate(map(int, self.k)):
        knots, x = self._t[axis, : self._len_t[axis]], points[:, axis]
        span = _span(knots, degree, x)
        weights = _basis(knots, degree, x, span, 0 if nu is None else nu[axis])
        stencils.append([(span - degree + at, weights[:, at]) for at in range(degree + 1)])
        outside = outside | _outside(knots, degree, x)
    values: Any = 0
    for corner in itertools.product(*stencils):
        indices, weights = zip(*corner)
        values = values + getitem(c, indices).T * math.prod(weights)
    if not (self.extrapolate if extrapolate is None else extrapolate):
        values = where(outside, np.nan, values)
    return values.T.reshape(xi.shape[:-1] + c.shape[len(self.k) :])
