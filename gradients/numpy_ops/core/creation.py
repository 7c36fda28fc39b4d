"""Arrays built from differentiated numbers: fills, ranges, grids and windows."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from gradients.arrays import as_array, promoted
from gradients.base.arithmetic import cast
from gradients.base.creation import array
from gradients.base.indexing import updated
from gradients.base.selection import where
from gradients.base.shapes import as_shape, broadcast, laid_out
from gradients.constants import stop_gradient
from gradients.declare import composite
from gradients.traced import Array, Operand, Traced, dtype_of, fails, observe


def _filled(empty: np.ndarray, value: Array) -> Array:
    value = broadcast(cast(value, empty.dtype), empty.shape)
    if empty.flags.c_contiguous:
        return laid_out(value).copy()
    return updated(np.zeros_like(empty), ..., value)


@composite(np.full, gives_array=True, sample=lambda f, draw: f((2, 3), draw.array(draw.pick((), (3,)), complex=True)))
def full(
    shape: Any, fill_value: Array, dtype: Any = None, order: Any = "C", *, device: Any = None, like: Any = None
) -> Array:
    return _filled(np.empty(as_shape(shape), fill_value.dtype if dtype is None else dtype, order), fill_value)


@composite(np.full_like, gives_array=True, sample=lambda f, draw: f(draw.array((2, 3)), draw.array(())))
def full_like(
    a: Array,
    fill_value: Array,
    dtype: Any = None,
    order: Any = "K",
    subok: bool = True,
    shape: Any = None,
    *,
    device: Any = None,
) -> Array:
    return _filled(np.empty_like(a.layout() if isinstance(a, Traced) else a, dtype, order, shape=shape), fill_value)


def _declare_ordered(function: Any, order: str) -> None:
    @composite(function, handles=True, sample=lambda f, draw: f(draw.array(complex=True).T))
    def ordered(a: Array, dtype: Any = None, *, like: Any = None) -> Array:
        return array(a, dtype, copy=None, order=order, ndmin=1)


_declare_ordered(np.ascontiguousarray, "C")
_declare_ordered(np.asfortranarray, "F")


@composite(np.require, handles=True, sample=lambda f, draw: f(draw.array((2, 3)), None, draw.pick(None, "F", "CO")))
def require(a: Array, dtype: Any = None, requirements: Any = None, *, like: Any = None) -> Array:
    wanted = {flag[0].upper() for flag in requirements or ()}
    copy = ("O" in wanted and getattr(a, "base", None) is not None) or ("W" in wanted and not a.flags.writeable)
    return array(a, dtype, copy=copy or None, order="F" if "F" in wanted else "C" if "C" in wanted else "K")


@composite(
    np.arange, sample=lambda f, draw: f(draw.array((), 0, 0.1), draw.array((), 2.4, 2.6), draw.array((), 1, 1.1))
)
def arange(
    start: Operand = 0,
    stop: Operand = None,
    step: Operand = None,
    dtype: Any = None,
    *,
    device: Any = None,
    like: Any = None,
) -> Array:
    start, stop = (0, start) if stop is None else (start, stop)
    step = 1 if step is None else step
    dtype = dtype or np.result_type(*map(dtype_of, (start, stop, step)), np.intp)
    # Only the count is looked at, so compiled code serves every range of that length.
    steps = np.ceil((stop - start) / step)
    if fails(np.isfinite(steps) & np.isfinite(step)):
        raise ValueError("arange: cannot compute length")
    count = max(int(observe(cast(steps, np.intp))), 0)
    return cast(start + np.arange(count) * step, dtype)


def _sample_range(f: Any, draw: Any) -> Any:
    start, stop = draw.array(draw.pick((), (2,)), 0.5, 1, complex=True), draw.array((), 1.5, 2)
    return f(start, stop, draw.pick(1, 4), endpoint=draw.pick(False, True), axis=draw.pick(0, -1))


@composite(np.linspace, sample=_sample_range)
def linspace(
    start: Operand,
    stop: Operand,
    num: int = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: Any = None,
    axis: int = 0,
    *,
    device: Any = None,
) -> Any:
    if (num := operator.index(num)) < 0:
        raise ValueError(f"Number of samples, {num}, must be non-negative.")
    working = promoted(start, stop, 1.0)
    start, stop = cast(start, working), cast(stop, working)
    span, steps = stop - start, num - bool(endpoint)
    counts = np.arange(num, dtype=np.finfo(working).dtype).reshape(-1, *(1,) * span.ndim)
    step = span / max(steps, 1)
    points = counts * step + start
    points = updated(points, -1, stop) if endpoint and num > 1 else points
    points = np.moveaxis(points, 0, axis) if axis else points
    if dtype is not None:
        points = cast(np.floor(points) if np.dtype(dtype).kind in "iu" else points, dtype)
    return (points, step if steps > 0 else np.nan) if retstep else points


@composite(np.logspace, sample=lambda f, draw: (_sample_range(f, draw), f(0, 1, 3, base=draw.array((2,), 2, 3))))
def logspace(
    start: Operand,
    stop: Operand,
    num: int = 50,
    endpoint: bool = True,
    base: Operand = 10.0,
    dtype: Any = None,
    axis: int = 0,
) -> Array:
    if np.ndim(base):
        start, stop, base = np.broadcast_arrays(start, stop, base)
    points = np.moveaxis(np.power(base, linspace(start, stop, num, endpoint)), 0, axis)
    return points if dtype is None else cast(points, dtype)


@composite(np.geomspace, sample=_sample_range)
def geomspace(
    start: Array, stop: Array, num: int = 50, endpoint: bool = True, dtype: Any = None, axis: int = 0
) -> Array:
    working = np.result_type(start.dtype, stop.dtype, float)
    start, stop = cast(start, working), cast(stop, working)
    if fails(np.all((stop_gradient(start) != 0) & (stop_gradient(stop) != 0))):
        raise ValueError("Geometric sequence cannot include zero")
    sign = np.sign(start)
    points = sign * logspace(np.log10(start / sign), np.log10(stop / sign), num, endpoint)
    counts = np.arange(num).reshape(-1, *(1,) * (points.ndim - 1))
    points = where(counts == 0, start, where((counts == num - 1) & bool(endpoint), stop, points))
    return cast(np.moveaxis(points, 0, axis), dtype or working)


@composite(np.kaiser, sample=lambda f, draw: f(draw.pick(4, 5), draw.array((), 1, 5)))
def kaiser(M: int, beta: Array) -> Array:
    if M == 1:
        return np.ones(1)
    half, beta = (M - 1) / 2, cast(beta, float)
    return np.i0(beta * np.sqrt(1 - ((np.arange(M) - half) / half) ** 2)) / np.i0(beta)


def _sample_grid(f: Any, draw: Any) -> Any:
    return f(draw.array((2,)), draw.array((3,)), indexing=draw.pick("xy", "ij"), sparse=draw.pick(False, True))


@composite(np.meshgrid, handles=True, sample=_sample_grid)
def meshgrid(*xi: Any, copy: bool = True, sparse: bool = False, indexing: str = "xy") -> tuple[Array, ...]:
    if indexing not in ("xy", "ij"):
        raise ValueError("Valid values for `indexing` are 'xy' and 'ij'.")
    axes = [1, 0, *range(2, len(xi))] if indexing == "xy" and len(xi) > 1 else range(len(xi))
    grids = [as_array(x).reshape([-1 if at == axis else 1 for at in range(len(xi))]) for x, axis in zip(xi, axes)]
    return tuple(x.copy() if copy else x for x in (grids if sparse else np.broadcast_arrays(*grids)))
