"""Sums, means, extremes and their positions, and running sums."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from gradients.base.arithmetic import cast
from gradients.base.selection import convention
from gradients.base.selection import where as select
from gradients.base.shapes import broadcast_to, lanes_of, ravel, reshape
from gradients.base.summing import fast_sum
from gradients.declare import composite, question
from gradients.families import AlongAxis, Reduction
from gradients.families.axes import kept_shape, restore_axes
from gradients.op import Flags, Params
from gradients.traced import Array, Operand, Shape, Spec, may_vary, shape_of

Axes = tuple[int, ...]


def as_axes(axis: Any, rank: int) -> Axes:
    """NumPy's `axis` argument as the sorted tuple that a reduction takes."""
    if axis is None:
        return tuple(range(rank))
    if isinstance(axis, (tuple, list)):
        return tuple(sorted(normalize_axis_tuple(axis, rank)))
    # NumPy lets a scalar be reduced along its axis 0.
    return () if rank == 0 and axis in (0, -1) else (normalize_axis_index(operator.index(axis), rank),)


def reducing(ufunc: np.ufunc) -> Any:
    return lambda x, axis, keepdims: ufunc.reduce(x, axis, keepdims=keepdims)


def _spread(g: Array, x: Spec, out: Spec, *, axis: Axes, keepdims: bool) -> Array:
    if type(g) is np.float64:
        return broadcast_to.evaluate(g, x.shape)
    return broadcast_to(restore_axes(g, x.shape, axis), shape=x.shape)


def share_among_ties(g: Array, x: Array, out: Array, *, axis: Axes, keepdims: bool) -> Array:
    attained = x == restore_axes(out, x.shape, axis)
    if type(attained) is np.ndarray and np.count_nonzero(attained) == out.size and not np.isnan(out).any():
        return select(attained, restore_axes(g, x.shape, axis), 0)  # No ties, as is usual, so no need to count.
    count = total(attained, axis=axis, keepdims=True)
    each = restore_axes(g, x.shape, axis) / cast(count, x.dtype)
    if may_vary(x):
        each = each * convention(np.ones((), x.dtype)[()], x, lambda: attained & (count > 1))
    return select(attained, each, 0)


class Extremum(Reduction):
    def pull_with_care(
        self, g: Any, live: Any, needed: Flags, operands: Any, out: Any, params: Params, thorough: bool
    ) -> tuple[Any, Any]:
        (x,), axis = operands, params["axis"]
        reach = x == restore_axes(out, x.shape, axis)
        if live is not None:
            reach = reach & restore_axes(live, x.shape, axis)
        return self.pull(g, needed, operands, out, params), [reach]


def _position(function: Any) -> Any:
    return lambda x, axis, keepdims: function(x, axis[0], keepdims=keepdims)


total = Reduction("sum", fast_sum, _spread, moves=True, keeps_integers=True)
maximum = Extremum("max", reducing(np.maximum), share_among_ties)
minimum = Extremum("min", reducing(np.minimum), share_among_ties)
any_of = Reduction("any", reducing(np.logical_or), differentiable=False)
all_of = Reduction("all", reducing(np.logical_and), differentiable=False)
argmax = Reduction("argmax", _position(np.argmax), differentiable=False)
argmin = Reduction("argmin", _position(np.argmin), differentiable=False)


def _sum_from_the_end(g: Array, x: Spec, *, axis: int) -> Array:
    backwards = (*(slice(None),) * axis, slice(None, None, -1))
    return cumsum(g[backwards], axis=axis)[backwards]


cumsum = AlongAxis("cumsum", lambda x, axis: x.cumsum(axis), _sum_from_the_end, moves=True)


def sum_to(x: Array, shape: Shape) -> Array:
    """Undo broadcasting: `x` summed over the axes that `shape` lacks, and repeated along those that `x` lacks."""
    own = shape_of(x)
    extra = len(own) - len(shape)
    axis = tuple([at for at, size in enumerate(own) if at < extra or (size != 1 and shape[at - extra] == 1)])
    if axis:
        x = total(x, axis=axis, keepdims=axis[-1] >= extra)
        own = shape_of(x)
    if len(own) > len(shape):
        x = reshape(x, shape=own[len(own) - len(shape) :])
    return x if shape_of(x) == shape else broadcast_to(x, shape=shape)


def sample_reduction(f: Any, draw: Any, complex: bool = False) -> Any:
    x = draw.array(complex=complex)
    return f(x, axis=draw.axes(x.ndim), keepdims=draw.pick(False, True))


def _sample_masked(f: Any, draw: Any) -> Any:
    mask = draw.mask((2, 3)) | np.array([True, False, False])
    return sample_reduction(f, draw, complex=True), f(draw.array((2, 3)), axis=1, where=mask)


@composite(np.sum, sample=_sample_masked)
def summed(
    a: Array,
    axis: Any = None,
    dtype: Any = None,
    out: None = None,
    keepdims: bool = False,
    initial: Operand | None = None,
    where: Operand = True,
) -> Array:
    if dtype is None and initial is None and where is True:
        return total(a, axis=as_axes(axis, len(a.shape)), keepdims=bool(keepdims))
    terms = a if where is True else select(where, a, a.dtype.type(0))
    terms = terms if dtype is None else cast(terms, dtype)
    result = total(terms, axis=as_axes(axis, len(a.shape)), keepdims=bool(keepdims))
    result = result if dtype is None else cast(result, dtype)
    return result if initial is None else result + cast(initial, result.dtype)


@composite(np.mean, sample=_sample_masked)
def mean(
    a: Array, axis: Any = None, dtype: Any = None, out: None = None, keepdims: bool = False, *, where: Operand = True
) -> Array:
    if dtype is None and a.dtype == np.float16:  # As in NumPy: neither the sum nor the count need fit.
        return cast(mean(a, axis, np.float32, None, keepdims, where=where), a.dtype)
    result = summed(a, axis, dtype or (float if a.dtype.kind in "biu" else None), None, keepdims, None, where)
    if where is True:
        count = math.prod([a.shape[at] for at in as_axes(axis, a.ndim)])
    else:
        count = cast(np.sum(np.broadcast_to(where, a.shape), axis, keepdims=keepdims), result.dtype)
    return result / count if dtype is None else cast(result / count, dtype)


def _declare_extreme(op: Reduction, pairwise: np.ufunc, *functions: Any) -> None:
    @composite(*functions, sample=sample_reduction)
    def extreme(
        a: Array,
        axis: Any = None,
        out: None = None,
        keepdims: bool = False,
        initial: Operand | None = None,
        where: Operand = True,
    ) -> Array:
        axes = as_axes(axis, len(a.shape))
        if initial is None:
            if where is not True:
                raise ValueError("a reduction with no identity needs 'initial' to use a 'where' mask")
            return op(a, axis=axes, keepdims=bool(keepdims))
        start = cast(initial, a.dtype)
        if 0 in a.shape:
            return start + total(a, axis=axes, keepdims=bool(keepdims))
        if may_vary(a):  # As one more entry of each row, it shares a tie equally with the others.
            losing = -np.inf if op is maximum else np.inf
            rows = np.moveaxis(a if where is True else select(where, a, losing), axes, range(len(axes)))
            rows = rows.reshape(-1, *rows.shape[len(axes) :])
            found = op(
                np.concatenate([rows, broadcast_to(start, shape=(1, *rows.shape[1:]))]), axis=(0,), keepdims=False
            )
            return found.reshape(kept_shape(a.shape, axes)) if keepdims else found
        return pairwise(op(a if where is True else select(where, a, start), axis=axes, keepdims=bool(keepdims)), start)


def _declare_test(op: Reduction, function: Any, neutral: bool) -> None:
    @question(function, handles=True)  # So that the comparison with zero is seen as the user's own.
    def test(a: Array, axis: Any = None, out: None = None, keepdims: bool = False, *, where: Operand = True) -> Array:
        flags = a if a.dtype == bool else a != 0
        flags = flags if where is True else select(where, flags, neutral)
        return op(flags, axis=as_axes(axis, a.ndim), keepdims=bool(keepdims))


def _declare_position(op: Reduction, function: Any) -> None:
    @question(function)
    def position(a: Array, axis: int | None = None, out: None = None, *, keepdims: bool = False) -> Array:
        if axis is not None and a.shape:
            return op(a, axis=as_axes(axis, a.ndim), keepdims=keepdims)
        found = op(ravel(a), axis=(0,), keepdims=False)
        return reshape(found, shape=(1,) * a.ndim) if keepdims else found


_declare_extreme(maximum, np.maximum, np.max, np.amax)
_declare_extreme(minimum, np.minimum, np.min, np.amin)
_declare_test(any_of, np.any, False)
_declare_test(all_of, np.all, True)
_declare_position(argmax, np.argmax)
_declare_position(argmin, np.argmin)


@composite(np.cumsum, sample=lambda f, draw: f(draw.array((2, 3), complex=True), draw.pick(None, 0, -1)))
def running_sum(a: Array, axis: int | None = None, dtype: Any = None, out: None = None) -> Array:
    a, axis = lanes_of(a, axis)
    return cumsum(a, axis=axis) if dtype is None else cast(cumsum(cast(a, dtype), axis=axis), dtype)
