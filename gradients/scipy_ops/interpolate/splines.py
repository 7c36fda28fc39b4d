"""B-splines, in their coefficients, their knots and their argument."""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np
from scipy import interpolate
from scipy.linalg import lapack

from gradients.arguments import library_accepts
from gradients.arrays import as_array
from gradients.base.arithmetic import cast
from gradients.base.indexing import added_at, getitem
from gradients.base.selection import where
from gradients.constants import stop_gradient
from gradients.plain import confirmed, has_gaps
from gradients.private import private
from gradients.scipy_ops.following import beneath, follow, on_values
from gradients.scipy_ops.interpolate.piecewise import interval_of
from gradients.scipy_ops.linalg.banded import solve_band
from gradients.traced import Array, Spec, is_active, zeros

_dierckx = private("scipy.interpolate._dierckx")


def stored(spline: Any, name: str) -> Array:
    """A spline's `t` or `c` as it holds them. From SciPy 1.17 on, those attributes are properties that convert."""
    held = vars(vars(spline).get("_delegate_to") or spline)  # From 1.18 on, an inner spline holds them.
    return held.get(f"_{name}", held.get(name))


@on_values
def _span(knots: Array, degree: int, x: Array) -> Array:
    """The index of the last knot at or before `x`, within the spline's base interval."""
    return degree + interval_of(x, knots[degree : len(knots) - degree])


@on_values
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


@on_values
def is_outside(knots: Array, degree: int, x: Array) -> Array:
    return (x < knots[degree]) | (x > knots[-degree - 1])


@beneath(_dierckx.evaluate_spline)
def evaluate(
    knots: Array, c: Array, degree: int, x: Array, derivative: int, extrapolate: bool, out: Any = None
) -> Array:
    if out is not None:  # As SciPy 1.15 calls it.
        out[...] = evaluate(knots, c, degree, x, derivative, extrapolate)
        return None
    span = _span(knots, degree, x)
    near = getitem(c, span[:, None] + np.arange(-degree, 1))
    values = np.sum(_basis(knots, degree, x, span, derivative)[..., None] * near, 1)
    return values if extrapolate else where(is_outside(knots, degree, x)[:, None], np.nan, values)


@beneath(_dierckx.find_interval)
def find_interval(knots: Array, degree: int, x: Array, guess: int, extrapolate: bool) -> int:
    return -1 if not extrapolate and is_outside(knots, degree, x) else int(_span(knots, degree, x))


@beneath(_dierckx.evaluate_all_bspl)
def all_splines(knots: Array, degree: int, x: Array, span: Array, derivative: int = 0) -> Array:
    return _basis(knots, degree, x.reshape(1), span.reshape(1), derivative)[0]


@beneath(_dierckx._coloc)
def collocate(x: Array, knots: Array, degree: int, band_by_columns: Any, offset: int = 0) -> None:
    span = _span(knots, degree, x)
    columns = span[:, None] + np.arange(-degree, 1)
    rows = 2 * degree + offset + np.arange(len(x))[:, None] - columns
    band_by_columns[columns, rows] = _basis(knots, degree, x, span)


@beneath(_dierckx.data_matrix)
def design_rows(x: Array, knots: Array, degree: int, w: Array, extrapolate: bool = False) -> tuple[Any, ...]:
    span = _span(knots, degree, x)
    return _basis(knots, degree, x, span) * w[:, None], span - degree, len(knots) - degree - 1


def _by_normal_equations(rows: Array, columns: Array, count: int, y: Array, w: Array) -> Array:
    """They are banded, but square the condition number."""
    rows, k = rows * w[:, None], rows.shape[1] - 1
    within, terms = np.arange(k + 1), rows[:, :, None] * rows[:, None]
    band = zeros(Spec((2 * k + 1, count), terms.dtype))
    band = added_at(band, (k + within[:, None] - within, columns[:, None]), terms)
    loads = rows[..., None] * (y * w[:, None])[:, None]
    return solve_band(band, added_at(zeros(Spec((count, y.shape[1]), loads.dtype)), columns, loads), k)


def _with_residuals(rows: Array, columns: Array, count: int, y: Array, w: Array) -> Array:
    """With the weighted residuals as unknowns too. As a weight grows, its equation becomes a constraint."""
    from gradients.scipy_ops.sparse.entries import Entries, indices_of  # Few fits need scipy.sparse.linalg.
    from gradients.scipy_ops.sparse.solves import joined, solve

    sizes = np.abs(stop_gradient(w))
    squares, size = np.square(w / np.median(sizes[sizes > 0])), len(rows)
    points, unknowns = np.repeat(np.arange(size), rows.shape[1]), size + indices_of(columns).ravel()
    share = (squares / (1 + squares))[:, None]
    system = joined(
        Entries(1 / (1 + squares), np.arange(size), np.arange(size)),
        Entries(np.ravel(share * rows), points, unknowns),
        Entries(np.ravel(rows), unknowns, points),
    )
    return solve(system, np.pad(share * y, [(0, count), (0, 0)]))[size:]


def _plain_fit(*args: Any, **options: Any) -> np.ndarray:
    c = interpolate.make_lsq_spline(*args, **options).c
    return c.reshape(len(c), -1)


_plain_fit.__module__, _plain_fit.__qualname__ = "scipy.interpolate", "make_lsq_spline"  # For messages.


@beneath(interpolate.make_lsq_spline)
def fit(
    x: Array,
    y: Array,
    t: Array,
    k: int = 3,
    w: Array | None = None,
    axis: int = 0,
    check_finite: bool = True,
    **options: Any,
) -> Any:
    arguments = x, y, t, k, w, axis, check_finite
    if check_finite and has_gaps(arguments):
        library_accepts(_plain_fit, arguments, options)
    x, t, y = cast(x, float), cast(t, float), np.moveaxis(y, axis, 0)
    rows, first, count = design_rows(x, t, k, np.ones(len(x)))
    problem = rows, first[:, None] + np.arange(k + 1), count, y.reshape(len(x), -1), np.ones(len(x)) if w is None else w
    c = confirmed(
        _plain_fit, arguments, options, lambda: _by_normal_equations(*problem), lambda: _with_residuals(*problem)
    )
    return follow(interpolate.BSpline.construct_fast, t, c.reshape(count, *y.shape[1:]), k, axis=axis % y.ndim)


@beneath(lapack.dgbsv, lapack.zgbsv)
def solve_collocation(lower: int, upper: int, band: Array, b: Array, **overwriting: bool) -> tuple[Any, ...]:
    """The factors and pivots, which no interpolator reads, are left out."""
    return None, None, solve_band(band[lower:], b, upper), 0


@beneath(interpolate.NdBSpline.__call__, always=True)
def evaluate_product(self: Any, xi: Any, *, nu: Any = None, extrapolate: Any = None) -> Array:
    if not is_active(xi, vars(self)):
        return follow(interpolate.NdBSpline.__call__, self, xi, nu=nu, extrapolate=extrapolate)
    xi, c = cast(as_array(xi), float), stored(self, "c")
    points, stencils, outside = xi.reshape(-1, len(self.k)), [], np.False_
    for axis, degree in enumerate(map(int, self.k)):
        knots, x = self._t[axis, : self._len_t[axis]], points[:, axis]
        span = _span(knots, degree, x)
        weights = _basis(knots, degree, x, span, 0 if nu is None else nu[axis])
        stencils.append([(span - degree + at, weights[:, at]) for at in range(degree + 1)])
        outside = outside | is_outside(knots, degree, x)
    values: Any = 0
    for corner in itertools.product(*stencils):
        indices, weights = zip(*corner)
        values = values + getitem(c, indices).T * math.prod(weights)
    if not (self.extrapolate if extrapolate is None else extrapolate):
        values = where(outside, np.nan, values)
    return values.T.reshape(xi.shape[:-1] + c.shape[len(self.k) :])
