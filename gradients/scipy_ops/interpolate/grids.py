"""Interpolation in several variables: on a regular grid, on triangles, and by radial basis functions."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import interpolate, spatial

from gradients.arrays import as_array
from gradients.base.arithmetic import cast
from gradients.base.indexing import getitem
from gradients.base.selection import where
from gradients.declare import composite
from gradients.op import Op
from gradients.private import private
from gradients.scipy_ops.following import beneath, follow, followed, redirect
from gradients.scipy_ops.interpolate.piecewise import interval_of
from gradients.traced import Array, Operand, Spec

_interpnd = private("scipy.interpolate._interpnd")
_rbfinterp_np = private("scipy.interpolate._rbfinterp_np")
_rbfinterp_xp = private("scipy.interpolate._rbfinterp_xp")
_rgi_cython = private("scipy.interpolate._rgi_cython")


@beneath(_interpnd._ndim_coords_from_arrays)
def as_points(points: Any, ndim: int | None = None) -> Array:
    if isinstance(points, tuple) and len(points) > 1:
        return cast(np.stack(np.broadcast_arrays(*map(as_array, points)), -1), float)
    points = as_array(points[0] if isinstance(points, tuple) else points)
    return points.reshape(-1, ndim or 1) if points.ndim == 1 else points


@beneath(_rgi_cython.find_indices)
def find_cells(grid: Any, points: Array) -> tuple[Array, Array]:
    cells, fractions = [], []
    for axis, x in zip(map(as_array, grid), points):
        cell = interval_of(x, axis) - (len(axis) == 1)
        start = getitem(axis, cell)
        cells.append(cell)
        fractions.append((x - start) / (getitem(axis, cell + 1) - start) if len(axis) > 1 else np.zeros(x.shape))
    return np.stack(cells), np.stack(fractions)


@beneath(_rgi_cython.evaluate_linear_2d)
def bilinear(values: Array, cells: Array, fractions: Array, grid: Any, out: Any) -> Array:
    def along_row(row: Array) -> Array:
        left, right = getitem(values, (row, cells[1])), getitem(values, (row, cells[1] + 1))
        return left * (1 - fractions[1]) + right * fractions[1]

    out[...] = along_row(cells[0]) * (1 - fractions[0]) + along_row(cells[0] + 1) * fractions[0]
    return out


redirect(_rbfinterp_np._build_and_solve_system, _rbfinterp_xp._build_and_solve_system)
redirect(_rbfinterp_np.compute_interpolation, _rbfinterp_xp.compute_interpolation)


def _sample(f: Any, draw: Any) -> Any:
    grid = np.cumsum(draw.array(3, 0.9, 1.1)), np.arange(4.0)
    return f(grid, draw.array(draw.pick((3, 4), (3, 4, 2))), draw.array((3, 2), 1.2, 2.6))


followed(interpolate.interpn, _sample)


def _sample_scattered(f: Any, draw: Any) -> Any:
    points = draw.array((5, 2), -0.1, 0.1) + np.array([[0, 0], [4, 0], [4, 4], [0, 4], [2, 2]], np.float32)
    return f(points, draw.array(5), draw.array((3, 2), 0.5, 3.5), draw.pick("linear", "nearest"))


def _find_cells(points: np.ndarray, x: np.ndarray) -> np.ndarray:
    """The corners of the simplex that holds each `x`, or -1 outside them all."""
    mesh = spatial.Delaunay(points)
    found = mesh.find_simplex(x)
    return np.where(found[:, None] < 0, np.int32(-1), mesh.simplices[found])


_cells = Op(
    "delaunay_cells",
    _find_cells,
    infer=lambda points, x: Spec((x.shape[0], x.shape[1] + 1), np.dtype(np.int32)),
    differentiable=False,
)
_nearest = Op("nearest_points", lambda points, x: spatial.KDTree(points).query(x)[1], differentiable=False)


@composite(interpolate.griddata, handles=True, sample=_sample_scattered)
def griddata(
    points: Any, values: Array, xi: Any, method: str = "linear", fill_value: Operand = np.nan, rescale: bool = False
) -> Array:
    corners = as_points(points)
    if corners.shape[-1] == 1 or method == "cubic" or rescale:
        return follow(interpolate.griddata, points, values, xi, method, fill_value, rescale)
    places = as_points(xi, corners.shape[-1])
    x, values = places.reshape(-1, corners.shape[-1]), cast(values, np.result_type(values.dtype, float))
    if method == "nearest":
        return getitem(values, _nearest(corners, x)).reshape(places.shape[:-1] + values.shape[1:])
    cells = _cells(corners, x)
    outside, near = cells[:, 0] < 0, getitem(corners, cells)
    edges = where(outside[:, None, None], np.eye(x.shape[1]), near[:, 1:] - near[:, :1])
    weights = np.linalg.solve(edges.mT, (x - near[:, 0])[..., None])
    heights = getitem(values.reshape(len(values), -1), cells)
    out = heights[:, 0] + np.sum(weights * (heights[:, 1:] - heights[:, :1]), 1)
    return where(outside[:, None], fill_value, out).reshape(places.shape[:-1] + values.shape[1:])
