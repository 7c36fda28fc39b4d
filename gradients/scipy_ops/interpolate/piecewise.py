"""Piecewise polynomials in the power basis: `PPoly`, and so `CubicSpline`, `PchipInterpolator` and their kin."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from scipy import interpolate

from gradients.base.indexing import getitem
from gradients.base.selection import where
from gradients.numpy_ops.core.checks import holds
from gradients.private import private
from gradients.scipy_ops.following import beneath, followed, on_values
from gradients.traced import Array, fails

_ppoly = private("scipy.interpolate._ppoly")


@on_values
def interval_of(x: Array, breaks: Array) -> Array:
    """The interval between ascending `breaks` that holds `x`, or else the nearest one."""
    return np.searchsorted(breaks[1:-1], x, "right")


def _horner(c: Array, offset: Array, derivative: int) -> Array:
    """A derivative, or for -1 the integral, of polynomials whose coefficients lie along axis 0, highest first."""
    total: Any = 0 * offset
    for at, power in enumerate(range(len(c) - 1, max(derivative, 0) - 1, -1)):
        factor = 1 / (power + 1) if derivative < 0 else math.perm(power, derivative)
        term = c[at] if factor == 1 else c[at] * factor
        total = total * offset + term if at else term
    return total * offset if derivative < 0 else total


@on_values
def _located(breaks: Array, x: Array) -> tuple[Array, Array]:
    """The interval of each `x`, and whether it lies outside them all. The breaks may descend."""
    if not holds(breaks[-1] >= breaks[0], usually=True):
        breaks, x = -breaks, -x
    return interval_of(x, breaks), (x < breaks[0]) | (x > breaks[-1])


@beneath(_ppoly.evaluate)
def evaluate(c: Array, breaks: Array, x: Array, derivative: int, extrapolate: bool, out: Any) -> None:
    piece, outside = _located(breaks, x)
    if derivative < 0:
        raise ValueError("Order of derivative cannot be negative")
    values = _horner(getitem(c, (slice(None), piece)), (x - getitem(breaks, piece))[:, None], int(derivative))
    out[...] = values if extrapolate else where(outside[:, None], np.nan, values)


@beneath(_ppoly.evaluate_bernstein)
def evaluate_bernstein(c: Array, breaks: Array, x: Array, derivative: int, extrapolate: bool, out: Any) -> None:
    piece, outside = _located(breaks, x)
    start, points = getitem(breaks, piece), getitem(c, (slice(None), piece))
    width = (getitem(breaks, piece + 1) - start)[:, None]
    for _ in range(min(derivative, len(c) - 1)):
        points = (len(points) - 1) * np.diff(points, axis=0) / width
    while len(points) > 1:  # De Casteljau's steps.
        points = points[:-1] + np.diff(points, axis=0) * ((x - start)[:, None] / width)
    values = points[0] * (derivative < len(c))
    out[...] = values if extrapolate else where(outside[:, None], np.nan, values)


def _sums_before(terms: Array) -> Array:
    return np.concatenate([np.zeros((1, *terms.shape[1:]), terms.dtype), np.cumsum(terms[:-1], 0)])


@beneath(_ppoly.integrate)
def integrate(c: Array, breaks: Array, a: Array, b: Array, extrapolate: bool) -> Array:
    if fails(a <= b):
        raise ValueError("Integral bounds not in order")
    ends = np.stack([a, b])
    piece, outside = _located(breaks, ends)
    # A difference of two running sums would lose a small area that comes after a large one.
    pieces = np.arange(len(breaks) - 1)[:, None]
    signs = 1.0 * (pieces < piece[1]) - (pieces < piece[0])
    between = np.sum(where(signs != 0, _horner(c, np.diff(breaks)[:, None], -1), 0) * signs, 0)
    within = _horner(getitem(c, (slice(None), piece)), (ends - getitem(breaks, piece))[:, None], -1)
    area = between + (within[1] - within[0])
    return area if extrapolate else where(np.any(outside), np.nan, area)


@beneath(_ppoly.fix_continuity)
def join_pieces(c: Array, breaks: Array, order: int) -> None:
    """Set the last `order + 1` coefficients, zero so far, so that as many derivatives are continuous."""
    for derivative in range(order, -1, -1):
        rises = _horner(c, np.diff(breaks)[:, None], derivative)
        c[len(c) - 1 - derivative] = _sums_before(rises) / math.factorial(derivative)


def _sample(f: Any, draw: Any) -> Any:
    return f(np.cumsum(draw.array(5, 0.8, 1.2)), draw.array(5), draw.array(3, 1.5, 4))


followed(interpolate.pchip_interpolate, _sample)
