"""Sampled functions: slopes, integrals, interpolation, unwrapping and convolution."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from gradients.arrays import promoted
from gradients.base.arithmetic import cast, stop_gradient
from gradients.base.indexing import getitem
from gradients.base.selection import where
from gradients.base.shapes import laid_out
from gradients.declare import composite
from gradients.errors import UnsupportedError
from gradients.families import Contraction
from gradients.families.batching import align
from gradients.numpy_ops.core.running import cut, prefixed
from gradients.op import Flags
from gradients.plain import across_gaps, has_gaps
from gradients.traced import Array, Operand, Spec, fails, is_complex, may_vary


def _end_slope(f: Array, axis: int, near: Array, far: Array) -> Array:
    """The starting slope of the parabola through the three samples `f`, which lie `near` and then `far` apart."""
    rises = np.diff(f, axis=axis)
    first, second = cut(rises, axis, stop=1) / near, cut(rises, axis, 1) / far
    return first - (second - first) * near / (near + far)


def _slopes(f: Array, axis: int, spacing: Array, edge_order: int) -> Array:
    """`np.gradient` along one non-negative axis."""
    if f.shape[axis] <= edge_order:
        raise ValueError("Shape of array too small to calculate a numerical gradient")
    if spacing.shape:
        if spacing.shape != (f.shape[axis],):
            raise ValueError("when 1d, distances must match the length of the corresponding dimension")
        steps = np.diff(spacing).reshape(-1, *(1,) * (f.ndim - axis - 1))
        rises, before, after = np.diff(f, axis=axis), steps[:-1], steps[1:]
        span = before + after
        inner = cut(rises, axis, stop=-1) * (after / before / span) + cut(rises, axis, 1) * (before / after / span)
        first, second, before_last, last = steps[:1], steps[1:2], steps[-2:-1], steps[-1:]
    else:
        inner = (cut(f, axis, 2) - cut(f, axis, stop=-2)) / (2 * spacing)
        first = second = before_last = last = spacing
    head, tail = cut(f, axis, stop=edge_order + 1), cut(f, axis, None, -edge_order - 2, -1)
    if edge_order == 1:
        ends = np.diff(head, axis=axis) / first, np.diff(tail, axis=axis) / -last
    else:
        ends = _end_slope(head, axis, first, second), _end_slope(tail, axis, -last, -before_last)
    return np.concatenate([ends[0], inner, ends[1]], axis)


def _knots(draw: Any, count: int) -> Array:
    return np.cumsum(draw.array((count,), 0.5, 1))


def _sample_gradient(f: Any, draw: Any) -> Any:
    x, order = draw.array((3, 4), complex=True), draw.pick(1, 2)
    return f(x), f(x, draw.array((), 0.5, 1), _knots(draw, 4), edge_order=order), f(x, 0.5, axis=-1, edge_order=order)


@composite(np.gradient, sample=_sample_gradient)
def gradient(f: Array, *varargs: Array, axis: Any = None, edge_order: int = 1) -> Any:
    axes = range(f.ndim) if axis is None else normalize_axis_tuple(axis, f.ndim)
    f = f if f.dtype.kind in "fc" else cast(f, float)
    spacings = [x if x.dtype.kind in "fc" else cast(x, float) for x in varargs] or [np.float32(1)]
    spacings = spacings * len(axes) if len(spacings) == 1 and not spacings[0].shape else spacings
    if len(spacings) != len(axes):
        raise TypeError("invalid number of arguments")
    if edge_order > 2:
        raise ValueError("'edge_order' greater than 2 not supported")
    edge_order = 1 if edge_order == 1 else 2
    found = [
        laid_out(cast(_slopes(f, at, spacing, edge_order), f.dtype), "K", f) for at, spacing in zip(axes, spacings)
    ]
    return found[0] if len(found) == 1 else tuple(found)


def _sample_trapezoid(f: Any, draw: Any) -> Any:
    y = draw.array((3, 3), complex=True)
    return f(y, draw.array(draw.pick((3,), (3, 3))), axis=draw.axis(2)), f(y, dx=draw.array(()))


@composite(np.trapezoid, sample=_sample_trapezoid)
def trapezoid(y: Array, x: Array | None = None, dx: Operand = 1.0, axis: int = -1) -> Array:
    along = normalize_axis_index(axis, y.ndim)
    if x is not None:
        dx = np.diff(x).reshape(-1, *(1,) * (y.ndim - along - 1)) if x.ndim == 1 else np.diff(x, axis=axis)
    return np.sum(dx * (cut(y, along, 1) + cut(y, along, stop=-1)) / 2.0, axis)


def _sample_interp(f: Any, draw: Any) -> Any:
    x, xp, fp = draw.array((2, 3), 0, 4), _knots(draw, 4), draw.array((4,), complex=True)
    return f(x, xp, fp), f(x, xp, fp, draw.array(()), 1.0), f(x, xp, fp, period=3.3)


@composite(np.interp, sample=_sample_interp)
def interp(
    x: Array, xp: Array, fp: Array, left: Operand | None = None, right: Operand | None = None, period: Any = None
) -> Array:
    if xp.ndim != 1 or xp.shape != fp.shape or not xp.size:
        raise ValueError("fp and xp must be vectors of the same length, and not empty")
    x, xp, fp = cast(x, float), cast(xp, float), cast(fp, complex if is_complex(fp) else float)
    if period is not None:
        x, xp, period, left, right = x % abs(period), xp % abs(period), abs(period), None, None
        order = np.argsort(xp)
        xp, fp = getitem(xp, order), getitem(fp, order)
        xp, fp = np.concatenate([xp[-1:] - period, xp, xp[:1] + period]), np.concatenate([fp[-1:], fp, fp[:1]])
    steps = np.diff(xp)
    if fails(np.all(stop_gradient(steps) >= 0)):
        raise UnsupportedError(
            "np.interp was given an xp that does not increase, for which NumPy's result is arbitrary.",
            "sort xp and fp together, with order = np.argsort(xp); or reverse both, if xp decreases.",
        )
    slopes = np.pad(np.diff(fp) / where(steps == 0, 1, steps), 1)
    piece = np.searchsorted(xp, x, "right")
    knot = np.maximum(piece - 1, 0)
    offset, slope = x - getitem(xp, knot), getitem(slopes, piece)
    if may_vary(offset):  # On a knot, its two pieces tie.
        slope = where(stop_gradient(offset) == 0, (slope + getitem(slopes, knot)) / 2, slope)
    rise = where(np.isinf(offset) | ((stop_gradient(offset) == 0) & ~np.isfinite(slope)), 0, slope * offset)
    found = getitem(fp, knot) + rise
    found = found if left is None else where(x < xp[0], left, found)
    return found if right is None else where(x > xp[-1], right, found)


@composite(
    np.unwrap, sample=lambda f, draw: f(draw.array((3, 4), -6, 6), axis=draw.axis(2), period=draw.array((), 3, 4))
)
def unwrap(p: Array, discont: Operand | None = None, axis: int = -1, *, period: Operand = 2 * np.pi) -> Array:
    axis = normalize_axis_index(axis, p.ndim)
    steps = np.diff(stop_gradient(p), axis=axis)
    # A step of exactly half a period keeps its sign.
    turns = np.sign(steps) * np.ceil(np.abs(steps) / period - 0.5)
    turns = where(np.abs(steps) < (period / 2 if discont is None else discont), 0, turns)
    return cast(p - prefixed(np.cumsum(turns, axis), axis, 0) * period, promoted(p, period))


class Correlation(Contraction):
    """`out[k] = sum(x[k + n] * kernel[n])` on the last axis, for each `k` at which the kernel fits."""

    family = "opaque"
    scales = False

    def family_infer(self, *operands: Any, **params: Any) -> Spec:
        x, kernel = operands
        batch = np.broadcast_shapes(x.shape[:-1], kernel.shape[:-1])
        return Spec((*batch, x.shape[-1] - kernel.shape[-1] + 1), np.result_type(x.dtype, kernel.dtype))

    def family_batch(self, operands: Sequence[Any], mapped: Flags, size: int, **params: Any) -> Array:
        return self(*align(operands, mapped, (1, 1)))


def _evaluate_correlation(x: np.ndarray, kernel: np.ndarray) -> np.ndarray:
    if x.ndim == kernel.ndim == 1:
        return np.correlate(x, kernel.conj())
    return np.einsum("...kn,...n->...k", np.lib.stride_tricks.sliding_window_view(x, kernel.shape[-1], -1), kernel)


def zero_padded(x: Array, before: int, after: int) -> Array:
    return np.pad(x, [(0, 0)] * (x.ndim - 1) + [(before, after)]) if before or after else x


def _pull_signal(g: Array, x: Spec, kernel: Array) -> Array:
    # The shorter of the two slides along the other.
    short, long = (g, kernel) if g.shape[-1] < kernel.shape[-1] else (kernel, g)
    return correlation(zero_padded(long, short.shape[-1] - 1, short.shape[-1] - 1), short[..., ::-1])


correlation: Correlation = Correlation(
    "correlate", _evaluate_correlation, _pull_signal, lambda g, x, _kernel: correlation(x, g), kernel="correlate"
)


def _slide(long: Array, short: Array, mode: str) -> Array:
    if long.ndim != 1 or short.ndim != 1 or not short.size:
        raise ValueError("a convolution takes two vectors that are not empty")
    reach = len(short) - 1
    margins = {"valid": (0, 0), "same": (reach - reach // 2, reach // 2), "full": (reach, reach)}
    if mode not in margins:
        raise ValueError(f"mode must be one of 'valid', 'same', or 'full' (got {mode!r})")
    return correlation(zero_padded(long, *margins[mode]), short)


def _edges_mind_gaps(function: Any, stand_in: Any, a: Array, v: Array, mode: str) -> Array:
    """NumPy leaves out the terms beyond the ends, where a zero of the padding times a NaN would be NaN."""
    if mode != "valid" and has_gaps(v if len(a) >= len(v) else a):
        return across_gaps(function, stand_in, (a, v, mode), {})
    return stand_in(a, v, mode)


def _convolve(a: Array, v: Array, mode: str) -> Array:
    return _slide(a, v[::-1], mode) if len(a) >= len(v) else _slide(v, a[::-1], mode)


def _correlate(a: Array, v: Array, mode: str) -> Array:
    return _slide(a, v.conj(), mode) if len(a) >= len(v) else _slide(v.conj(), a, mode)[::-1]


def _sample_slide(f: Any, draw: Any) -> Any:
    a, v = (draw.array((draw.pick(1, 2, 3, 4),), complex=True) for _ in range(2))
    return [f(a, v, mode) for mode in ("valid", "same", "full")]


@composite(np.convolve, sample=_sample_slide)
def convolve(a: Array, v: Array, mode: str = "full") -> Array:
    return _edges_mind_gaps(np.convolve, _convolve, np.atleast_1d(a), np.atleast_1d(v), mode)


@composite(np.correlate, sample=_sample_slide)
def correlate(a: Array, v: Array, mode: str = "valid") -> Array:
    return _edges_mind_gaps(np.correlate, _correlate, a, v, mode)
