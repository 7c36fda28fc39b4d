"""The functions that carry no gradient. Where a result's shape is known they are ops, so `jit` needs no guard."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradients.arrays import as_array
from gradients.base.arithmetic import stop_gradient
from gradients.base.creation import structural
from gradients.base.indexing import getitem, nonzero_indices
from gradients.base.shapes import as_shape, ravel
from gradients.declare import discrete, question
from gradients.op import Flags, Op
from gradients.traced import Array, Operand, Spec, Traced, fails, may_vary, observe, shape_of

_INDEX = np.dtype(np.intp)


def _constant(x: Operand) -> Operand:
    return stop_gradient(x) if isinstance(x, Traced) else x


@question(np.isclose)
def isclose(a: Operand, b: Operand, rtol: Operand = 1e-5, atol: Operand = 1e-8, equal_nan: bool = False) -> Array:
    b = b * 1.0
    with np.errstate(invalid="ignore"):
        close = (np.abs(a - b) <= atol + rtol * np.abs(b)) & np.isfinite(b) | (a == b)
    return close | (np.isnan(a) & np.isnan(b)) if equal_nan else close


@question(np.allclose)
def allclose(a: Operand, b: Operand, rtol: Operand = 1e-5, atol: Operand = 1e-8, equal_nan: bool = False) -> bool:
    return bool(np.all(isclose(a, b, rtol, atol, equal_nan)))


def _all_equal(a: Array, b: Array, equal_nan: bool = False) -> bool:
    same = a == b
    return bool(np.all(same | (np.isnan(a) & np.isnan(b)) if equal_nan else same))


@question(np.array_equal)
def array_equal(a1: Array, a2: Array, equal_nan: bool = False) -> bool:
    return a1.shape == a2.shape and _all_equal(a1, a2, equal_nan)


@question(np.array_equiv)
def array_equiv(a1: Array, a2: Array) -> bool:
    fits = all(first == second or 1 in (first, second) for first, second in zip(a1.shape[::-1], a2.shape[::-1]))
    return fits and _all_equal(a1, a2)


@question(np.isposinf)
def isposinf(x: Array, out: None = None) -> Array:
    return _constant(x) == np.inf


@question(np.isneginf)
def isneginf(x: Array, out: None = None) -> Array:
    return _constant(x) == -np.inf


@question(np.isreal)
def isreal(x: Array) -> Array:
    return np.imag(x) == 0


@question(np.iscomplex)
def iscomplex(x: Array) -> Array:
    return np.imag(x) != 0


@question(np.count_nonzero, handles=True)
def count_nonzero(a: Array, axis: Any = None, *, keepdims: bool = False) -> Array:
    return np.sum(a if a.dtype == bool else a != 0, axis, keepdims=keepdims)


@question(np.flatnonzero)
def flatnonzero(a: Array) -> Array:
    return nonzero_indices(ravel(a))[0]


@question(np.argwhere)
def argwhere(a: Array) -> Array:
    return np.stack(nonzero_indices(a), -1) if a.shape else argwhere(a[None])[:, :0]


class Query(Op):
    """`op(table, queries)` answers each query alone, so a batch of queries is just more of them."""

    def family_batch(self, operands: Sequence[Any], mapped: Flags, size: int, **params: Any) -> Any:
        return super().family_batch(operands, mapped, size, **params) if mapped[0] else self(*operands, **params)


searchsorted = Query(
    "searchsorted",
    np.searchsorted,
    infer=lambda a, v, side: Spec(shape_of(v), _INDEX),
    differentiable=False,
    kernel="searchsorted",
)
_among = Query("isin", lambda table, x: np.isin(x, table)[()], differentiable=False)
_digitize = Query("digitize", lambda bins, x, right: np.digitize(x, bins, right), differentiable=False)
_lexsort = Op("lexsort", lambda *keys, axis: np.lexsort(keys, axis), differentiable=False)


@question(np.searchsorted)
def insertion_points(a: Array, v: Array, side: str = "left", sorter: Array | None = None) -> Array:
    return searchsorted(a if sorter is None else getitem(a, sorter), v, side=side)


@question(np.isin)
def isin(
    element: Array, test_elements: Array, assume_unique: bool = False, invert: bool = False, *, kind: Any = None
) -> Array:
    found = _among(test_elements, element)
    return ~found if invert else found


@question(np.digitize)
def digitize(x: Array, bins: Array, right: bool = False) -> Array:
    return _digitize(bins, x, right=right)


@question(np.lexsort)
def lexsort(keys: Any, axis: int = -1) -> Array:
    return _lexsort(*map(as_array, keys), axis=axis)


@question(np.unravel_index)
def unravel_index(indices: Array, shape: Any, order: str = "C") -> tuple[Array, ...]:
    if order == "F":
        return unravel_index(indices, as_shape(shape)[::-1])[::-1]
    if fails(np.all((indices >= 0) & (indices < math.prod(as_shape(shape))))):
        raise ValueError(f"index is out of bounds for array with shape {shape}")
    sizes = as_shape(shape)
    return tuple(indices // math.prod(sizes[at + 1 :]) % size for at, size in enumerate(sizes))


def _declare_overlap(function: Any) -> None:
    @question(function, handles=True)
    def overlaps(a: Any, b: Any, max_work: Any = None) -> bool:
        if all(isinstance(x, Traced) for x in (a, b)):
            return a is b or function(a.layout(), b.layout())
        return not (may_vary(a) or may_vary(b)) and function(observe(a), observe(b))


_declare_overlap(np.shares_memory)
_declare_overlap(np.may_share_memory)
discrete(np.ravel_multi_index, np.ix_, np.packbits, np.unpackbits, np.min_scalar_type)
discrete(np.array2string, np.array_repr, np.array_str, np.savetxt, np.save, np.savez, np.savez_compressed)
structural(np.diag_indices_from, np.tril_indices_from, np.triu_indices_from, np.einsum_path)
