"""Dense square systems, and their Cholesky and LU factors."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import scipy
from scipy import linalg
from scipy.linalg import blas

from gradients.arrays import as_array
from gradients.base.arithmetic import cast, stop_gradient
from gradients.base.selection import where
from gradients.families import AlongAxis, Matrix
from gradients.numpy_ops.linalg import solving
from gradients.numpy_ops.linalg.matrices import adjoint, conj, eye_like, inexact, require_matrix, triangle
from gradients.op import Flags
from gradients.scipy_ops.following import beneath
from gradients.scipy_ops.linalg.routine import one_by_one, routine
from gradients.traced import Array, Spec, fails

_KEEPS_OTHER_TRIANGLE = np.lib.NumpyVersion(scipy.__version__) < "1.18.0"  # Of a copy, in `cho_factor`.


def by_columns(solve: Callable[[Array], Array], b: Array) -> Array:
    """`solve(b)`, where `solve` takes only matrices and `b` may be a vector."""
    if len(b.shape) > 1:
        return solve(b)
    x = solve(b.reshape(b.size, 1))
    return x.reshape(x.shape[:-1])


def substitute(a: Array, b: Array, lower: bool, unit_diagonal: bool = False) -> Array:
    return solving.solve_triangular(a, b, lower=bool(lower), unit_diagonal=bool(unit_diagonal))


def sample_right_side(draw: Any, size: int = 3, complex: bool = True) -> Array:
    return draw.array(draw.pick((size,), (size, 2)), complex=complex)


def sample_definite(draw: Any, complex: bool = True) -> Array:
    """A matrix whose two triangles stand for different positive definite ones."""
    noise = draw.array((3, 3), -0.2, 0.2, complex) * (1 - np.eye(3, dtype=np.float32))
    return draw.positive_definite(3, complex=complex) + noise


@routine(linalg.det, sample=solving.sample_square)
def det(a: Array, overwrite_a: bool = False, check_finite: bool = True) -> Array:
    return cast(np.linalg.det(a), np.result_type(a.dtype, np.float64))


@routine(
    linalg.norm, sample=lambda f, draw: f(draw.array((2, 3), complex=True), draw.pick(None, 1), draw.pick(None, 0))
)
def norm(a: Array, ord: Any = None, axis: Any = None, keepdims: bool = False, check_finite: bool = True) -> Array:
    found = np.linalg.norm(a, ord, axis, keepdims)
    if a.ndim != 1 or not a.size or axis is not None or keepdims or a.dtype.kind not in "fc" or ord not in (None, 2):
        return found
    # For a vector SciPy calls BLAS, which scales the entries so that their squares neither overflow nor vanish.
    limit, size = np.finfo(found.dtype).max ** 0.4, np.max(np.abs(stop_gradient(a)))
    if fails((size < limit) & ((size > 1 / limit) | (size == 0))):
        return size * np.linalg.norm(a / size)
    return found


def _transposed(a: Array, trans: int | str) -> Array:
    return a if trans in (0, "N") else a.mT if trans in (1, "T") else adjoint(a)


def _sample_triangular(f: Any, draw: Any) -> Any:
    a, b = draw.regular(complex=True), sample_right_side(draw)
    return [f(a, b, trans, draw.pick(False, True), draw.pick(False, True)) for trans in (0, "T", 2)]


@routine(linalg.solve_triangular, sample=_sample_triangular)
def solve_triangular(
    a: Array,
    b: Array,
    trans: int | str = 0,
    lower: bool = False,
    unit_diagonal: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Array:
    if trans not in (0, 1, 2, "N", "T", "C"):
        raise ValueError(f"trans is {trans!r}")
    lower = bool(lower) == (trans in (0, "N"))
    return by_columns(lambda b: substitute(_transposed(require_matrix(a), trans), b, lower, unit_diagonal), b)


@routine(linalg.cholesky, sample=lambda f, draw: f(sample_definite(draw), draw.pick(False, True)))
def cholesky(a: Array, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True) -> Array:
    return solving.cholesky_factor(a if a.ndim > 1 else a.reshape(1, -1), upper=not lower)


def _sample_cho_factor(f: Any, draw: Any) -> Any:
    factor, lower = f(sample_definite(draw), draw.pick(False, True))
    return np.tril(factor) if np.all(lower) else np.triu(factor)  # SciPy promises nothing of the other triangle.


@routine(linalg.cho_factor, sample=_sample_cho_factor)
def cho_factor(a: Array, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True) -> Any:
    factor = cholesky(a, lower)
    inside = np.tri(factor.shape[-1], dtype=bool)
    packed = where(inside if lower else inside.T, factor, a) if _KEEPS_OTHER_TRIANGLE or overwrite_a else factor
    return packed, np.full(a.shape[:-2], lower) if a.ndim > 2 else lower


def _sample_cho_solve(f: Any, draw: Any) -> Any:
    factor = sample_definite(draw)
    return f((factor, draw.pick(False, True)), sample_right_side(draw))


@routine(linalg.cho_solve, sample=_sample_cho_solve)
def cho_solve(c_and_lower: Any, b: Array, overwrite_b: bool = False, check_finite: bool = True) -> Array:
    factor, lower = require_matrix(as_array(c_and_lower[0])), np.all(c_and_lower[1])
    left, right = (factor, adjoint(factor)) if lower else (adjoint(factor), factor)
    return by_columns(lambda b: substitute(right, substitute(left, b, lower=True), lower=False), b)


def _order_of_swaps(swaps: np.ndarray, axis: int, rows: int) -> np.ndarray:
    """The order of the rows after LAPACK's interchanges."""
    swaps = np.moveaxis(swaps, axis, -1)
    orders = np.empty((*swaps.shape[:-1], rows), np.intp)
    for problem in np.ndindex(swaps.shape[:-1]):
        order = list(range(rows))
        for row, other in enumerate(swaps[problem].tolist()):
            order[row], order[other] = order[other], order[row]
        orders[problem] = order
    return np.moveaxis(orders, -1, axis)


_order = AlongAxis("order_of_swaps", _order_of_swaps, differentiable=False)


def _row_order(swaps: Array, size: int) -> Array:
    return _order(swaps, axis=swaps.ndim - 1, rows=size)


def _rows(a: Array, order: Array) -> Array:
    if order.ndim == 1:
        return a[..., order, :] if type(a) is not np.ndarray else np.take(a, order, -2)
    batch = np.broadcast_shapes(a.shape[:-2], order.shape[:-1])
    order = np.broadcast_to(order[..., None], (*batch, a.shape[-2], 1))
    return np.take_along_axis(np.broadcast_to(a, (*batch, *a.shape[-2:])), order, -2)


def _pull_lu(g: Sequence[Array], needed: Flags, operands: Sequence[Any], out: Sequence[Array]) -> list[Array]:
    (packed, swaps), to_packed = out, g[0]
    rows, columns = packed.shape[-2:]
    size = max(rows, columns)
    if rows != columns:  # A square matrix of which this is a corner has the same factors there.
        margins = [(0, 0)] * (packed.ndim - 2) + [(0, size - rows), (0, size - columns)]
        packed = np.pad(packed, margins) + np.diag(np.arange(size) >= min(rows, columns))
        to_packed = np.pad(to_packed, margins)
    left, right = triangle(packed, True, strict=True) + eye_like(packed), triangle(packed, False)
    inner = triangle(left.mT @ triangle(to_packed, True, strict=True), True, strict=True)
    inner = inner + triangle(triangle(to_packed, False) @ right.mT, False)
    to_rows = substitute(right, substitute(left.mT, inner, lower=False).mT, lower=False).mT[..., :rows, :columns]
    return [_rows(to_rows, np.argsort(_row_order(swaps, rows), axis=-1))]


def _infer_lu(a: Any) -> tuple[Spec, Spec]:
    return solving.infer_same(a), Spec((*a.shape[:-2], min(a.shape[-2:])), np.dtype(np.int32))


_lu = Matrix(
    "lu_factor",
    one_by_one(lambda a: tuple(linalg.lu_factor(a, check_finite=False)), 2),
    pullback=_pull_lu,
    infer=_infer_lu,
    multiple=True,
)


def _sample_any_shape(draw: Any) -> Array:
    rows, columns = draw.pick((3, 3), (4, 2), (2, 4))
    return draw.regular(4, draw.pick((), (2,)), complex=True)[..., [1, 2, 0, 3][:rows], :][..., [0, 1, 2, 3][:columns]]


@routine(linalg.lu_factor, sample=lambda f, draw: f(_sample_any_shape(draw))[0])
def lu_factor(a: Array, overwrite_a: bool = False, check_finite: bool = True) -> Any:
    return _lu(inexact(require_matrix(a, square=False)))


@routine(linalg.lu, sample=lambda f, draw: f(_sample_any_shape(draw), draw.pick(False, True)))
def lu(
    a: Array, permute_l: bool = False, overwrite_a: bool = False, check_finite: bool = True, p_indices: bool = False
) -> tuple[Array, ...]:
    packed, swaps = lu_factor(a)
    rows, rank = a.shape[-2], min(a.shape[-2:])
    left = triangle(packed[..., :rank], True, strict=True) + np.eye(rows, rank, dtype=packed.dtype)
    right = triangle(packed[..., :rank, :], False)
    order = np.argsort(_row_order(swaps, rows), axis=-1)
    if permute_l:
        return _rows(left, order), right
    matrix = cast(order[..., None] == np.arange(rows), np.finfo(packed.dtype).dtype)
    return cast(order, np.int32) if p_indices else matrix, left, right


def _sample_lu_solve(f: Any, draw: Any) -> Any:
    factors, b = (draw.regular(complex=True), np.array([2, 2, 2], np.int32)), sample_right_side(draw)
    return [f(factors, b, trans) for trans in range(3)]


@routine(linalg.lu_solve, sample=_sample_lu_solve)
def lu_solve(lu_and_piv: Any, b: Array, trans: int = 0, overwrite_b: bool = False, check_finite: bool = True) -> Array:
    (packed, swaps), trans = map(as_array, lu_and_piv), operator.index(trans)
    order = _row_order(swaps, packed.shape[-1])

    def solve(b: Array) -> Array:
        if not trans:
            return substitute(packed, substitute(packed, _rows(b, order), True, unit_diagonal=True), False)
        flipped = (conj(packed) if trans == 2 else packed).mT
        x = substitute(flipped, substitute(flipped, b, True), False, unit_diagonal=True)
        return _rows(x, np.argsort(order, axis=-1))

    return by_columns(solve, b)


@beneath(blas.dtrsm)
def solve_by_blas(
    alpha: Array,
    a: Array,
    b: Array,
    side: int = 0,
    lower: int = 0,
    trans_a: int = 0,
    diag: int = 0,
    overwrite_b: int = 0,
) -> Array:
    if side:
        return alpha * solve_triangular(a.T, b.T, trans_a, not lower, bool(diag)).T
    return alpha * solve_triangular(a, b, trans_a, bool(lower), bool(diag))
