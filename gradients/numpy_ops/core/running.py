"""Products, running products and differences. No rule here divides by an entry that may be zero."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from gradients.base.arithmetic import cast
from gradients.base.reductions import Axes, as_axes, cumsum, reducing, running_sum, sample_reduction
from gradients.base.selection import where as select
from gradients.base.shapes import inverse_permutation, lanes_of, ravel
from gradients.declare import composite
from gradients.families import AlongAxis, Reduction
from gradients.families.axes import restore_axes
from gradients.numpy_ops.core.moments import filled_in, sample_with_gaps, with_gaps
from gradients.op import Flags, Params
from gradients.traced import Array, Operand, Spec, Traced, filled


def cut(x: Array, axis: int, start: int | None = None, stop: int | None = None, step: int | None = None) -> Array:
    """A slice along one non-negative axis."""
    return x[(*(slice(None),) * axis, slice(start, stop, step))]


def backwards(x: Array, axis: int) -> Array:
    return cut(x, axis, step=-1)


def prefixed(x: Array, axis: int, first: float) -> Array:
    edge = filled(Spec((*x.shape[:axis], 1, *x.shape[axis + 1 :]), x.dtype), first)
    return np.concatenate([edge, x], axis)


def delayed(x: Array, axis: int, first: float) -> Array:
    """`x` moved one place along `axis`, with `first` in the gap."""
    return prefixed(cut(x, axis, stop=-1), axis, first) if x.shape[axis] else x


def _evaluate_recurrence(factors: np.ndarray, terms: np.ndarray, axis: int) -> np.ndarray:
    """Neighbours are joined in pairs, which leaves a recurrence of half the length for the odd places."""
    sums = terms.astype(np.result_type(factors, terms))
    if sums.shape[axis] > 1:
        first, second = cut(factors, axis, 0, -1, 2), cut(factors, axis, 1, None, 2)
        odd = _evaluate_recurrence(
            second * first, second * cut(terms, axis, 0, -1, 2) + cut(terms, axis, 1, None, 2), axis
        )
        cut(sums, axis, 1, None, 2)[...] = odd
        even = cut(sums, axis, 2, None, 2)
        even += cut(factors, axis, 2, None, 2) * cut(odd, axis, stop=even.shape[axis])
    return sums


def pulled_through(factors: Array, g: Array, axis: int) -> Array:
    """The cotangent of a recurrence's terms: the same recurrence, run from the end."""
    return backwards(recurrence(delayed(backwards(factors, axis), axis, 0), backwards(g, axis), axis=axis), axis)


def _pull_recurrence(g: Array, needed: Flags, operands: Sequence[Any], out: Array, axis: int) -> list[Array]:
    to_terms = pulled_through(operands[0], g, axis)
    return [to_terms * delayed(out, axis, 0) if needed[0] else None, to_terms]


recurrence: AlongAxis = AlongAxis("recurrence", _evaluate_recurrence, pullback=_pull_recurrence)
"""`out[i] = factors[i] * out[i - 1] + terms[i]`."""


def _divides_safely(out: Array) -> bool:
    """Whether a product is at hand and far from 0 and infinity, so that dividing gives the other factors' product."""
    if isinstance(out, Traced) or not out.size:
        return False
    sizes, limit = np.abs(out), math.sqrt(np.finfo(out.dtype).max)
    return bool(sizes.min() > 1 / limit and sizes.max() < limit)


def _pull_cumprod(g: Array, x: Array, out: Array, *, axis: int) -> Array:
    if _divides_safely(out):
        return backwards(cumsum(backwards(g * out, axis), axis=axis), axis) / x
    return delayed(out, axis, 1) * pulled_through(x, g, axis)


class Running(AlongAxis):
    """Each result is a function of the one before it and of one entry, so later entries do not reach it."""

    def pull_with_care(
        self, g: Any, live: Any, needed: Flags, operands: Any, out: Any, params: Params, thorough: bool
    ) -> tuple[Any, Any]:
        if live is None:
            return self.pull(g, needed, operands, out, params), [None]
        axis = params["axis"]
        reach = backwards(cumsum(backwards(np.broadcast_to(live, g.shape), axis), axis=axis), axis) > 0
        x, out = (select(reach, values, 1) for values in (operands[0], out))
        return [select(reach, self.pull(g, needed, [x], out, params)[0], 0)], [reach]


cumprod = Running("cumprod", lambda x, axis: x.cumprod(axis), _pull_cumprod)


def _pull_prod(g: Array, x: Array, out: Array, *, axis: Axes, keepdims: bool) -> Array:
    if _divides_safely(out):
        return restore_axes(g * out, x.shape, axis) / x
    order = (*axis, *[at for at in range(x.ndim) if at not in axis])
    moved = x.transpose(order)
    lanes = moved.reshape(math.prod(moved.shape[: len(axis)]), *moved.shape[len(axis) :])
    others = cumprod(delayed(lanes, 0, 1), axis=0) * cumprod(delayed(lanes[::-1], 0, 1), axis=0)[::-1]
    return restore_axes(g, x.shape, axis) * others.reshape(moved.shape).transpose(inverse_permutation(order))


prod = Reduction("prod", reducing(np.multiply), _pull_prod)


def _sample_prod(f: Any, draw: Any) -> Any:
    x = draw.array((2, 3)) * draw.mask((2, 3))
    return sample_reduction(f, draw, complex=True), f(x, 1, initial=2.0), f(x, 0, where=draw.mask((3,)))


@composite(np.prod, sample=_sample_prod)
def product(
    a: Array,
    axis: Any = None,
    dtype: Any = None,
    out: None = None,
    keepdims: bool = False,
    initial: Operand | None = None,
    where: Operand = True,
) -> Array:
    factors = a if where is True else select(where, a, a.dtype.type(1))
    factors = factors if dtype is None else cast(factors, dtype)
    found = prod(factors, axis=as_axes(axis, a.ndim), keepdims=bool(keepdims))
    found = found if dtype is None else cast(found, dtype)
    return found if initial is None else found * cast(initial, found.dtype)


@composite(np.nanprod, sample=sample_with_gaps)
def nanprod(a: Array, axis: Any = None, dtype: Any = None, out: None = None, *args: Any, **kwargs: Any) -> Array:
    return product(filled_in(a, 1), axis, dtype, None, *args, **kwargs)


def _sample_cumprod(f: Any, draw: Any) -> Any:
    x = draw.array((2, 5), complex=True)
    return f(x, draw.pick(None, 0, -1)), f(x * draw.mask((2, 5)), 1)


@composite(np.cumprod, sample=_sample_cumprod)
def running_product(a: Array, axis: int | None = None, dtype: Any = None, out: None = None) -> Array:
    a, axis = lanes_of(a, axis)
    return cumprod(a, axis=axis) if dtype is None else cast(cumprod(cast(a, dtype), axis=axis), dtype)


def _declare_variants(plain: Any, skipping: Any, standard: Any, identity: int) -> None:
    @composite(skipping, sample=lambda f, draw: f(with_gaps(draw), draw.pick(None, 0, -1)))
    def skip_nan(a: Array, axis: int | None = None, dtype: Any = None, out: None = None) -> Array:
        return plain(filled_in(a, identity), axis, dtype)

    @composite(
        standard, sample=lambda f, draw: f(draw.array((2, 3)), axis=draw.axis(2), include_initial=draw.pick(0, 1))
    )
    def cumulative(x: Array, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False) -> Array:
        if axis is None and x.ndim > 1:
            raise ValueError("For arrays which have more than one dimension ``axis`` argument is required.")
        found = plain(x, axis, dtype)
        return prefixed(found, (axis or 0) % found.ndim, identity) if include_initial else found


_declare_variants(running_sum, np.nancumsum, np.cumulative_sum, 0)
_declare_variants(running_product, np.nancumprod, np.cumulative_prod, 1)


def _sample_diff(f: Any, draw: Any) -> Any:
    x = draw.array((3, 4), complex=True)
    return f(x, draw.pick(0, 1, 2), draw.axis(2)), f(x, prepend=draw.array(()), append=draw.array((3, 2)))


@composite(np.diff, handles=True, sample=_sample_diff)
def diff(a: Array, n: int = 1, axis: int = -1, prepend: Array | None = None, append: Array | None = None) -> Array:
    if n < 0:
        raise ValueError(f"order must be non-negative but got {n!r}")
    axis = normalize_axis_index(axis, a.ndim)
    if n and (prepend is not None or append is not None):
        edge = (*a.shape[:axis], 1, *a.shape[axis + 1 :])
        a = np.concatenate(
            [x if x.shape else np.broadcast_to(x, edge) for x in (prepend, a, append) if x is not None], axis
        )
    for _ in range(n):
        later, earlier = cut(a, axis, 1), cut(a, axis, stop=-1)
        a = later != earlier if a.dtype == bool else later - earlier
    return a


@composite(np.ediff1d, sample=lambda f, draw: f(draw.array((2, 3)), draw.array((2,)), draw.pick(None, 1.0)))
def ediff1d(ary: Array, to_end: Array | None = None, to_begin: Array | None = None) -> Array:
    parts = (to_begin, diff(ravel(ary)), to_end)
    return np.concatenate([cast(ravel(x), ary.dtype) for x in parts if x is not None])
