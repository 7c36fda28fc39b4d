"""FITPACK's splines. Any of them can be evaluated; of the fits, only plain interpolation has a rule."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import interpolate

from gradients.arrays import as_array
from gradients.base.arithmetic import cast, stop_gradient
from gradients.base.selection import where
from gradients.errors import UnsupportedError
from gradients.plain import has_gaps
from gradients.private import private
from gradients.scipy_ops.following import beneath, follow, on_values
from gradients.scipy_ops.interpolate.splines import evaluate, evaluate_product, is_outside, stored
from gradients.traced import Array, fails, is_active

_fitpack_impl = private("scipy.interpolate._fitpack_impl")
_surface = private("scipy.interpolate._fitpack2", "_BivariateSplineBase")
_BEYOND = ("extrapolate", "zeros", "raise", "const")  # In the order of their codes.


def _require_interpolation(*fit_options: Any, s: Any) -> None:
    if s != 0 or any(option is not None for option in fit_options):
        raise UnsupportedError(
            "FITPACK has a rule only for plain interpolation (s=0), since smoothing chooses its knots by the data.",
            "use make_lsq_spline or make_smoothing_spline.",
        )


def _require_increasing(*axes: Array, strictly: bool = True) -> None:
    for x in axes:
        steps = np.diff(np.ravel(stop_gradient(x)))
        if fails(np.all(steps > 0 if strictly else steps >= 0)):
            raise ValueError("the points must be strictly increasing")


def _knots_and_coefficients(spline: Any) -> tuple[Array, Array]:
    return stored(spline, "t"), stored(spline, "c")


@on_values
def _clamped(knots: Array, degree: int, x: Array) -> Array:
    return where(x < knots[degree], knots[degree], where(x > knots[-degree - 1], knots[-degree - 1], x))


@beneath(_fitpack_impl.splev)
def splev(x: Array, tck: Any, der: int = 0, ext: int = 0) -> Any:
    knots, c, degree, der = as_array(tck[0]), as_array(tck[1]), tck[2], int(der)
    if not 0 <= der <= degree or ext not in range(len(_BEYOND)):
        raise ValueError(f"der={der} must be in 0..{degree}, and ext={ext} in 0..3")
    if c.ndim > 1:
        return [splev(x, (knots, row, degree), der, ext) for row in c]
    points = cast(np.ravel(x), float)
    outside = is_outside(knots, degree, points)
    if ext == 2 and fails(~np.any(outside)):
        raise ValueError("Found x value not in the domain")
    if ext == 3 and not der:
        points = _clamped(knots, degree, points)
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
    _require_interpolation(w, xb, xe, t, task or full_output or per or None, s=s or 0)
    _require_increasing(x)
    spline = follow(interpolate.make_interp_spline, x, y, int(k), check_finite=False)
    knots, c = _knots_and_coefficients(spline)
    return knots, np.concatenate([c, np.zeros(k + 1)]), k


@beneath(interpolate.UnivariateSpline.__init__)
def fit_curve(
    self: Any,
    x: Array,
    y: Array,
    w: Any = None,
    bbox: Any = (),
    k: int = 3,
    s: Any = None,
    ext: Any = 0,
    check_finite: Any = 0,
) -> None:
    _require_interpolation(w, *bbox, s=s)
    if check_finite and has_gaps((x, y)):
        raise ValueError("x and y array must not contain NaNs or infs.")
    if ext not in (*range(len(_BEYOND)), *_BEYOND):
        raise ValueError(f"Unknown extrapolation mode {ext}.")
    vars(self).update(vars(self._from_tck(splrep(x, y, k=k), _BEYOND.index(ext) if ext in _BEYOND else ext)))


@beneath(interpolate.InterpolatedUnivariateSpline.__init__)
def interpolate_curve(
    self: Any, x: Array, y: Array, w: Any = None, bbox: Any = (), k: int = 3, ext: Any = 0, check_finite: Any = 0
) -> None:
    fit_curve(self, x, y, w, bbox, k, 0, ext)


@beneath(_fitpack_impl.splint)
def splint(a: Array, b: Array, tck: Any, full_output: bool = False) -> Any:
    if full_output:
        raise UnsupportedError("splint has no rule with full_output.", "leave it out.")
    if as_array(tck[1]).ndim > 1:
        return [splint(a, b, (tck[0], row, tck[2])) for row in tck[1]]
    knots, c = as_array(tck[0]), as_array(tck[1])
    tck = knots, np.pad(c, (0, max(len(knots) - len(c), 0)))[: len(knots)], tck[2]
    areas = splev(np.stack([a, b]), follow(_fitpack_impl.splantider, tck), ext=3)
    return areas[1] - areas[0]


@beneath(interpolate.RectBivariateSpline.__init__)
def fit_surface(
    self: Any, x: Array, y: Array, z: Array, bbox: Any = (), kx: int = 3, ky: int = 3, s: Any = 0, maxit: int = 0
) -> None:
    _require_interpolation(*bbox, s=s)
    _require_increasing(x, y)
    x_knots, along_x = _knots_and_coefficients(
        follow(interpolate.make_interp_spline, np.ravel(x), z, kx, check_finite=False)
    )
    y_knots, c = _knots_and_coefficients(
        follow(interpolate.make_interp_spline, np.ravel(y), along_x.T, ky, check_finite=False)
    )
    self.tck, self.degrees, self.fp = (x_knots, y_knots, np.ravel(c.T)), (kx, ky), 0.0


@beneath(_surface.__call__, always=True)
def evaluate_surface(self: Any, x: Any, y: Any, dx: int = 0, dy: int = 0, grid: bool = True) -> Array:
    if not is_active(x, y, self.tck):
        return follow(_surface.__call__, self, x, y, dx, dy, grid)
    (*knots, c), dx, dy = self.tck[:3], int(dx or 0), int(dy or 0)
    places = [cast(as_array(place), float) for place in (x, y)]
    _require_increasing(*(places if grid else ()), strictly=False)
    places = [_clamped(*axis) for axis in zip(knots, self.degrees, places)]
    points = np.broadcast_arrays(*([places[0].reshape(-1, 1), np.ravel(places[1])] if grid else places))
    surface = follow(
        interpolate.NdBSpline, tuple(knots), c.reshape(len(knots[0]) - self.degrees[0] - 1, -1), self.degrees
    )
    return evaluate_product(surface, np.stack(points, -1), nu=(dx, dy))
