"""Guarded arithmetic, segment reductions and running sums."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from autodiff.ops.declare import operation
from gradients.arrays import as_array
from gradients.base.arithmetic import cast, stop_gradient
from gradients.base.selection import where
from gradients.errors import Error
from gradients.numpy_ops.core.checks import holds
from gradients.numpy_ops.core.moments import squared_size
from gradients.numpy_ops.core.running import delayed
from gradients.numpy_ops.core.ufunc_methods import combined_at
from gradients.op import Flags, Op, Params
from gradients.traced import Array, Operand, spec_of


@operation(
    lambda f, draw: f(draw.array((2, 3), complex=True), draw.array((3,), 0.5, 2) * np.array([1, 0, 1], np.float32))
)
def div_no_nan(x: Operand, y: Operand) -> Array:
    """`x / y`, but 0 where `y` is 0, with no gradient there."""
    zero = stop_gradient(y) == 0
    return where(zero, 0, x / (y + zero))


@operation(lambda f, draw: f(draw.array(None, 0.5, 2, True)))
def rsqrt(x: Array) -> Array:
    """`1 / sqrt(x)`."""
    return 1 / np.sqrt(x)


@operation(lambda f, draw: f(draw.array((2, 3), complex=True), draw.array((3,))))
def squared_difference(x: Operand, y: Operand) -> Array:
    """`abs(x - y)**2`, which is smooth where they meet."""
    return squared_size(as_array(x - y))


@operation(lambda f, draw: f([draw.array((2,), complex=True) for _ in range(3)]))
def add_n(arrays: Any) -> Array:
    """The sum of a sequence of arrays."""
    if not len(arrays):
        raise Error("add_n got no arrays, so its result has no shape.", "pass at least one.")
    return functools.reduce(np.add, map(as_array, arrays))


def _by_segment(ufunc: np.ufunc, identity: Any, data: Array, ids: Array, count: int | None) -> Array:
    if ids.shape != data.shape[: ids.ndim] or ids.dtype.kind not in "iu":
        raise Error(
            f"Segment ids of shape {ids.shape} and dtype {ids.dtype} do not fit data of shape {data.shape}.",
            "give one integer for each row of the data.",
        )
    ids = cast(ids, np.intp)
    count = int(np.max(ids, initial=-1)) + 1 if count is None else count
    if holds(np.any(ids >= count), usually=False):
        raise Error(f"A segment id is not below num_segments={count}.", "raise num_segments, or leave it out.")
    start = np.full((count + 1, *data.shape[ids.ndim :]), identity, data.dtype)
    return combined_at(ufunc, start, np.where(ids < 0, 0, ids + 1), data)[1:]  # Row 0 takes what is dropped.


def _limits(data: Array) -> tuple[Any, Any]:
    return (-np.inf, np.inf) if data.dtype.kind == "f" else (np.iinfo(data.dtype).min, np.iinfo(data.dtype).max)


def _sample_segments(f: Any, draw: Any) -> Any:
    return f(draw.array((5, *draw.shape(0, 1))), [1, 0, -1, 1, 1], draw.pick(None, 2))


@operation(_sample_segments)
def segment_sum(data: Array, segment_ids: Array, num_segments: int | None = None) -> Array:
    """The sum of the rows with each id. Ids need not be sorted, and rows with a negative one are dropped."""
    return _by_segment(np.add, 0, data, segment_ids, num_segments)


@operation(_sample_segments)
def segment_max(data: Array, segment_ids: Array, num_segments: int | None = None) -> Array:
    """As `segment_sum`, for maxima. An empty segment gives -inf."""
    return _by_segment(np.maximum, _limits(data)[0], data, segment_ids, num_segments)


@operation(_sample_segments)
def segment_min(data: Array, segment_ids: Array, num_segments: int | None = None) -> Array:
    """As `segment_sum`, for minima. An empty segment gives inf."""
    return _by_segment(np.minimum, _limits(data)[1], data, segment_ids, num_segments)


@operation(lambda f, draw: f(draw.array((2, 3), complex=True), draw.axis(2), draw.pick(0, 1), draw.pick(0, 1)))
def cumsum(x: Array, axis: int = 0, exclusive: bool = False, reverse: bool = False) -> Array:
    """Running sums, which may leave out each entry itself and may run from the end."""
    if reverse:
        return np.flip(cumsum(np.flip(x, axis), axis, exclusive), axis)
    sums = np.cumsum(x, axis)
    return delayed(sums, axis % x.ndim, 0) if exclusive else sums


def _require_finite(x: Any, what: str, message: str) -> Any:
    if not np.isfinite(x).all():
        kind = "NaN" if np.isnan(x).any() else "an infinity"
        raise Error(f"check_numerics found {kind} in a {what}. {message}".strip(), f"find where that {what} is made.")
    return x


class Check(Op):
    """A first sweep only spoils a bad cotangent, since a mask may yet discard it. The thorough one then raises."""

    def pull_with_care(
        self, g: Any, live: Any, needed: Flags, operands: Any, out: Any, params: Params, thorough: bool
    ) -> tuple[Any, Any]:
        return [self(g, what="gradient", message=params["message"]) if thorough else _spoil(g, g)], [live]


def _spoil(g: Array, _x: Any, **params: Any) -> Array:
    return g * cast(np.where(np.isfinite(g), 1, np.nan), g.dtype)


_check: Check = Check(
    "check_numerics",
    _require_finite,
    _spoil,
    infer=lambda x, **params: spec_of(x),
    batch=lambda operands, mapped, size, **params: _check(*operands, **params),
)


@operation(lambda f, draw: f(draw.array(complex=True), "sample"))
def check_numerics(x: Array, message: str = "") -> Array:
    """`x`, after checking that it is finite. Its gradient is checked too."""
    return _check(x, what="value", message=message)
