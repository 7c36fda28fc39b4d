"""Interpolation in several variables: on a regular grid, and by radial basis functions."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import interpolate
from scipy.interpolate import _interpnd, _rbfinterp_np, _rbfinterp_xp, _rgi_cython

from gradients.arrays import as_array
from gradients.base.arithmetic import cast
from gradients.base.indexing import getitem
from gradients.scipy_ops.following import beneath, followed, redirect
from gradients.scipy_ops.interpolate.piecewise import interval_of
from gradients.traced import Array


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
