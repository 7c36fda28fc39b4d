"""Variances, averages and covariances, and the reductions that skip NaN."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from gradients.base.arithmetic import cast, is_eager, stop_gradient
from gradients.base.reductions import Axes, Extremum, as_axes, mean, reducing, share_among_ties, summed, total
from gradients.base.selection import convention
from gradients.base.selection import where as select
from gradients.declare import composite, question
from gradients.families import Reduction
from gradients.families.axes import restore_axes
from gradients.traced import Array, Operand, fails, is_complex


def squared_size(x: Array) -> Array:
    return np.square(x.real) + np.square(x.imag) if is_complex(x) else np.square(x)


class Length(Reduction):
    """The Euclidean norm. It is a primitive only for its slope at zero; `expand` gives its value in simpler ops."""

    @staticmethod
    def expand(x: Array, axis: Axes, keepdims: bool) -> Array:
        return np.sqrt(total(squared_size(x), axis=axis, keepdims=keepdims))


def _evaluate_length(x: Any, axis: Axes, keepdims: bool) -> Any:
    return np.linalg.norm(x) if len(axis) == x.ndim and not keepdims else Length.expand(x, axis, keepdims)


def _pull_length(g: Array, x: Array, out: Array, *, axis: Axes, keepdims: bool) -> Array:
    out = restore_axes(out, x.shape, axis)
    zero = stop_gradient(out) == 0
    scale = restore_axes(g, x.shape, axis) / select(zero, 1, out)
    return scale * convention(np.conjugate(x) if is_complex(x) else x, x, lambda: zero)


length = Length("norm", _evaluate_length, _pull_length)


def with_gaps(draw: Any, complex: bool = False) -> Array:
    """A (3, 4) sample in which no row or column is all NaN."""
    return np.where(np.eye(3, 4, dtype=bool), np.nan, draw.array((3, 4), complex=complex))


def sample_with_gaps(f: Any, draw: Any) -> Any:
    return f(with_gaps(draw), axis=draw.pick(None, 0, -1), keepdims=draw.pick(False, True))


def filled_in(a: Array, value: float) -> Array:
    return select(np.isnan(a), a.dtype.type(value), a) if a.dtype.kind in "fc" else a


def _declare_spread(function: Any, root: bool, skips_nan: bool) -> None:
    def sample(f: Any, draw: Any) -> Any:
        x = with_gaps(draw, True) if skips_nan else draw.array((3, 4), complex=True)
        options = draw.pick({}, {"ddof": 1}, {"correction": 1}, {"where": ~np.eye(3, 4, dtype=bool)})
        return f(x, draw.pick(None, 0, -1, (0, 1)), keepdims=draw.pick(False, True), **options)

    @composite(function, sample=sample)
    def spread(
        a: Array,
        axis: Any = None,
        dtype: Any = None,
        out: None = None,
        ddof: Operand = 0,
        keepdims: bool = False,
        *,
        where: Operand = True,
        mean: Array | None = None,
        correction: Operand | None = None,
    ) -> Array:
        if dtype is not None and np.dtype(dtype).kind not in "fc":
            raise TypeError("the dtype is not one of floats")
        axes = as_axes(axis, a.ndim)
        where = ~np.isnan(a) & where if skips_nan else where
        deviations = a - (np.mean(a, axes, dtype, keepdims=True, where=where) if mean is None else mean)
        real = np.finfo(deviations.dtype).dtype
        count = math.prod([a.shape[at] for at in axes])
        if where is not True:
            deviations = select(where, deviations, 0)
            count = np.sum(np.broadcast_to(where, a.shape), axes, keepdims=bool(keepdims))
        freedom = cast(np.maximum(count - (ddof if correction is None else correction), 0), real)
        freedom = select(freedom > 0, freedom, np.nan) if skips_nan else freedom
        if root:
            found = length(deviations, axis=axes, keepdims=bool(keepdims)) / np.sqrt(freedom)
        else:
            found = total(squared_size(deviations), axis=axes, keepdims=bool(keepdims)) / freedom
        return found if dtype is None else cast(found, dtype)


_declare_spread(np.var, root=False, skips_nan=False)
_declare_spread(np.std, root=True, skips_nan=False)
_declare_spread(np.nanvar, root=False, skips_nan=True)
_declare_spread(np.nanstd, root=True, skips_nan=True)


@composite(np.nansum, sample=sample_with_gaps)
def nansum(a: Array, axis: Any = None, dtype: Any = None, out: None = None, *args: Any, **kwargs: Any) -> Array:
    return summed(filled_in(a, 0), axis, dtype, None, *args, **kwargs)


@composite(np.nanmean, sample=sample_with_gaps)
def nanmean(
    a: Array, axis: Any = None, dtype: Any = None, out: None = None, keepdims: bool = False, *, where: Operand = True
) -> Array:
    return mean(a, axis, dtype, None, keepdims, where=~np.isnan(a) & where)


def _declare_nan_extreme(function: Any, plain: Any, position: Any, plain_position: Any, worst: float) -> None:
    skipping = Extremum(function.__name__, reducing(np.fmax if worst < 0 else np.fmin), share_among_ties)

    @composite(function, sample=sample_with_gaps)
    def extreme(
        a: Array, axis: Any = None, out: None = None, keepdims: bool = False, initial: Any = None, where: Operand = True
    ) -> Array:
        if initial is not None or where is not True or a.dtype.kind != "f":
            if initial is None or a.dtype.kind != "f":
                return plain(filled_in(a, worst), axis, None, keepdims, initial, where)
            start = cast(initial, a.dtype)  # It is skipped too, if it is NaN.
            found = plain(filled_in(a, worst), axis, None, keepdims, filled_in(start, worst), where)
            return select(np.isnan(start) & np.all(np.isnan(a), axis, keepdims=keepdims, where=where), np.nan, found)
        if is_eager(a):
            return skipping(a, axis=as_axes(axis, a.ndim), keepdims=bool(keepdims))
        gaps = np.isnan(a)
        found = plain(select(gaps, worst, a), axis, keepdims=keepdims)
        return select(np.all(gaps, axis, keepdims=keepdims), np.nan, found)

    @question(position)
    def place(a: Array, axis: int | None = None, out: None = None, *, keepdims: bool = False) -> Array:
        if fails(~np.any(np.all(np.isnan(a), axis))):
            raise ValueError("All-NaN slice encountered")
        return plain_position(filled_in(a, worst), axis, keepdims=keepdims)


_declare_nan_extreme(np.nanmax, np.max, np.nanargmax, np.argmax, -np.inf)
_declare_nan_extreme(np.nanmin, np.min, np.nanargmin, np.argmin, np.inf)


@composite(np.ptp, sample=lambda f, draw: f(draw.array((3, 4)), draw.axes(2), keepdims=draw.pick(False, True)))
def ptp(a: Array, axis: Any = None, out: None = None, keepdims: bool = False) -> Array:
    return np.max(a, axis, keepdims=keepdims) - np.min(a, axis, keepdims=keepdims)


def _sample_average(f: Any, draw: Any) -> Any:
    axis, shape = draw.pick((None, (2, 3)), (1, (3,)), (0, (2, 3)), ((1, 0), (3, 2)))
    x = draw.array((2, 3), complex=True)
    return f(x, axis, draw.array(shape, 0.5, 2), returned=True, keepdims=draw.pick(False, True)), f(x, axis, None, True)


@composite(np.average, sample=_sample_average)
def average(
    a: Array, axis: Any = None, weights: Array | None = None, returned: bool = False, *, keepdims: bool = False
) -> Any:
    if weights is None:
        found = mean(a, axis, keepdims=keepdims)
        scale = found.dtype.type(a.size / max(found.size, 1))
    else:
        if weights.shape != a.shape:
            if axis is None:
                raise TypeError("Axis must be specified when shapes of a and weights differ.")
            axes = normalize_axis_tuple(axis, a.ndim)
            if weights.shape != tuple(a.shape[at] for at in axes):
                raise ValueError("Shape of weights must be consistent with shape of a along specified axis.")
            weights = weights.transpose(np.argsort(axes).tolist())
            weights = weights.reshape([size if at in axes else 1 for at, size in enumerate(a.shape)])
        weights = cast(weights, np.result_type(a.dtype, weights.dtype, *[float] * (a.dtype.kind in "biu")))
        scale = summed(weights, axis, keepdims=keepdims)
        if fails(~np.any(scale == 0)):
            raise ZeroDivisionError("Weights sum to zero, can't be normalized")
        found = summed(a * weights, axis, keepdims=keepdims) / scale
    return (found, np.broadcast_to(scale, found.shape).copy()[()]) if returned else found


def _sample_cov(f: Any, draw: Any) -> Any:
    options = draw.pick({}, {"bias": True}, {"fweights": [1, 2, 1, 3]}, {"aweights": draw.array((4,), 0.5, 2)})
    x = draw.array((2, 4), complex=True)
    return f(x, draw.pick(None, draw.array((4,))), **options), f(x.T, rowvar=False), f(x[0])


@composite(np.cov, gives_array=True, sample=_sample_cov)
def cov(
    m: Array,
    y: Array | None = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: int | None = None,
    fweights: Array | None = None,
    aweights: Array | None = None,
    *,
    dtype: Any = None,
) -> Array:
    if m.ndim > 2 or (y is not None and y.ndim > 2):
        raise ValueError("m and y have at most 2 dimensions")
    rows = [np.atleast_2d(m if rowvar else m.T)]
    if not len(rows[0]):
        return np.empty((0, 0))
    if y is not None:
        y = np.atleast_2d(y)
        rows.append(y if rowvar or len(y) == 1 else y.T)
    x = cast(np.concatenate(rows) if y is not None else rows[0], dtype or np.result_type(*rows, float))
    ddof = int(not bias) if ddof is None else ddof
    weights = fweights if aweights is None else aweights if fweights is None else fweights * aweights
    centre, scale = average(x, 1, weights, returned=True)
    lost = ddof if aweights is None else ddof * np.sum(weights * aweights) / scale[0]
    x = x - centre[:, None]
    weighted = (x if weights is None else x * weights).T.conj()
    return np.squeeze(cast(x @ weighted / np.maximum(np.real(scale[0] - lost), 0), x.dtype))


@composite(np.corrcoef, sample=lambda f, draw: f(draw.array((2, 5), complex=True), draw.pick(None, draw.array((5,)))))
def corrcoef(x: Array, y: Array | None = None, rowvar: bool = True, *, dtype: Any = None) -> Array:
    c = cov(x, y, rowvar, dtype=dtype)
    if not c.shape:
        return c / c
    scale = np.sqrt(np.real(np.diagonal(c)))
    c = c / scale[:, None] / scale
    # NumPy clips what rounding pushed past 1. That is no kink, so only the value is moved.
    return c if is_complex(c) else c + stop_gradient(np.clip(c, -1, 1) - c)
