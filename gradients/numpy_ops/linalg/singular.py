"""The singular value and QR decompositions. The rules work on conjugated cotangents; see `degenerate`."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.linalg._linalg import QRResult, SVDResult

from gradients.base.arithmetic import stop_gradient
from gradients.base.selection import convention, where
from gradients.declare import composite, question
from gradients.errors import UnsupportedError
from gradients.numpy_ops.linalg.degenerate import (
    Decomposition,
    either,
    epsilon,
    feels_basis,
    gaps,
    largest,
    magnitude,
    negligible,
    quotient,
    shared,
    skew,
    usage,
    with_real_row,
)
from gradients.numpy_ops.linalg.eigen import hermitian_pairs
from gradients.numpy_ops.linalg.matrices import adjoint, conj, diagonal_of, mirrored, require_matrix, triangle, unless
from gradients.numpy_ops.linalg.solving import regular_or_identity, solve_triangular, solved_dtype
from gradients.op import Flags
from gradients.traced import Array, Spec, is_complex, zeros


def _weights(g: Array, s: Array, kinked: Array) -> Array:
    """The cotangent of `s`. Used without its vectors, a singular value is like an absolute value at 0."""
    at = kinked & (s == 0)
    return shared(g, s) * convention(where(at, 0, s.dtype.type(1)), s, lambda: at)


def _turn_tall(u: Array, s: Array, v: Array, to_u: Array, to_v: Array, used: list[Array]) -> Array:
    """What the vectors add to the cotangent of `a @ v`, where `a` has no fewer rows than columns."""
    count, (used_u, used_s, used_v) = s.shape[-1], used
    thin, to_thin, size = u[..., :count], to_u[..., :count], np.maximum(largest(to_u), largest(to_v))
    left, eye = adjoint(thin) @ to_thin, np.eye(count, dtype=bool)
    if is_complex(u):
        to_v = with_real_row(to_v, v, np.imag(diagonal_of(left) + np.sum(conj(v) * to_v, -2)), 0)
    right = skew(adjoint(v) @ to_v)
    columns = np.any(used_u[..., :count], -2)
    unknown = either(used_s) & either(columns | np.any(used_v, -2))
    apart, sums = gaps(s), s[..., None, :] + s[..., None]
    inner = quotient(where(eye, 0, skew(left) + right), apart, negligible(apart, s), unknown & ~eye, size)
    inner = inner + quotient(skew(left) - right, sums, negligible(sums, s), unknown & (is_complex(u) | ~eye), size)
    if u.shape[-2] == count:
        return thin @ inner
    outside = to_thin - thin @ left
    if u.shape[-1] > count:
        rest, to_rest = u[..., count:], to_u[..., count:]
        outside = unless(feels_basis(to_rest, rest, used_u[..., count:]), outside - rest @ (adjoint(to_rest) @ thin))
    row = s[..., None, :]
    return thin @ inner + quotient(outside, row, negligible(row, s), (used_s & columns)[..., None, :], size)


def pull_svd(g: list[Any], needed: Flags, operands: Any, out: Any, live: Any = None, **params: Any) -> list[Array]:
    (u, s, vh), (used_u, used_s, used_vh), count = out, usage(g, live, out), out[1].shape[-1]
    to_u, to_v = zeros(u) if g[0] is None else conj(g[0]), zeros(vh).mT if g[2] is None else g[2].mT
    sides = [(u, to_u, used_u), (adjoint(vh), to_v, used_vh.mT)]
    wide = u.shape[-2] < vh.shape[-1]
    (u, to_u, used_u), (v, to_v, used_v) = reversed(sides) if wide else sides
    left: Any = 0
    if g[1] is not None:
        alone = used_s & ~(np.any(used_u[..., :count], -2) | np.any(used_v, -2))
        left = u[..., :count] * _weights(g[1], s, alone)[..., None, :]
    if g[0] is not None or g[2] is not None:
        left = left + _turn_tall(u, s, v, to_u, to_v, [used_u, used_s, used_v])
    return [conj(v) @ left.mT if wide else conj(left) @ v.mT]


def _infer_svd(a: Any, full: bool) -> tuple[Spec, ...]:
    (*batch, rows, columns), count, dtype = a.shape, min(a.shape[-2:]), solved_dtype(a)
    return (
        Spec((*batch, rows, rows if full else count), dtype),
        Spec((*batch, count), np.finfo(dtype).dtype),
        Spec((*batch, columns if full else count, columns), dtype),
    )


svd = Decomposition(
    "svd", lambda a, full: tuple(np.linalg.svd(a, full)), pullback=pull_svd, infer=_infer_svd, multiple=True
)


def draw_full_rank(draw: Any, shape: Any = None, complex: bool = True) -> Array:
    """A matrix of any proportions, with singular values well apart and no zero in its vectors."""
    shape = shape or draw.pick((3, 3), (4, 2), (2, 3), (2, 3, 2), (2, 5))
    rows, columns = shape[-2:]
    centre = 1 + np.eye(rows, columns, dtype=np.float32) * np.arange(2, 2 + 2 * columns, 2, dtype=np.float32)
    return centre + draw.array(shape, -0.3, 0.3, complex)


def _sample_svd(f: Any, draw: Any) -> Any:
    hermitian = f(draw_full_rank(draw, (3, 3)) - 4 * np.eye(3, dtype=np.float32), compute_uv=False, hermitian=True)
    return f(draw_full_rank(draw), False), f(draw_full_rank(draw, draw.pick((3, 2), (2, 3)), False)), hermitian


@composite(np.linalg.svd, sample=_sample_svd)
def singular_triples(a: Array, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False) -> Any:
    if hermitian:
        values, vectors = hermitian_pairs(a)
        order = np.argsort(np.abs(values))[..., ::-1]
        values, u = np.take_along_axis(values, order, -1), np.take_along_axis(vectors, order[..., None, :], -1)
        s, vh = np.abs(values), adjoint(where(values[..., None, :] < 0, -u, u))
    else:
        u, s, vh = svd(require_matrix(a, square=False), full=bool(full_matrices and compute_uv))
    return SVDResult(u, s, vh) if compute_uv else s


@composite(np.linalg.svdvals, sample=lambda f, draw: f(draw_full_rank(draw)))
def singular_values(x: Array) -> Array:
    return singular_triples(x, compute_uv=False)


@question(np.linalg.matrix_rank)
def matrix_rank(A: Array, tol: Any = None, hermitian: bool = False, *, rtol: Any = None) -> Array:
    if A.ndim < 2:
        return np.any(A != 0).astype(int)
    s = singular_triples(stop_gradient(A), compute_uv=False, hermitian=hermitian)
    if tol is None:
        tol = np.max(s, -1, initial=0) * (max(A.shape[-2:]) * np.finfo(s.dtype).eps if rtol is None else rtol)
    return np.sum(s > np.expand_dims(tol, -1), -1)


def pull_qr(g: list[Any], needed: Flags, operands: Any, out: Any, live: Any = None, **params: Any) -> list[Array]:
    (a,), (q, r), count = operands, out, min(operands[0].shape[-2:])
    to_q, to_r = (zeros(x) if part is None else conj(part) for part, x in zip(g, out))
    thin, square = q[..., :count], r[..., :count, :count]
    to_thin, to_square = to_q[..., :count], triangle(to_r[..., :count, :count], lower=False)
    if a.shape[-1] > count:  # The other columns of `r` are `q.H @ a`.
        to_thin = to_thin + a[..., count:] @ adjoint(to_r[..., count:])
    top = to_thin + thin @ mirrored(square @ adjoint(to_square) - adjoint(to_thin) @ thin)
    if q.shape[-1] > count and g[0] is not None:
        rest, to_rest, used = q[..., count:], to_q[..., count:], usage(g, live, out)[0][..., count:]
        top = unless(feels_basis(to_rest, rest, used), top - rest @ (adjoint(to_rest) @ thin))
    pivots = diagonal_of(square)[..., None, :]
    singular = np.any(magnitude(pivots) <= count * epsilon(r) * largest(pivots), (-2, -1))
    found = solve_triangular(regular_or_identity(square, singular), adjoint(top), lower=False, unit_diagonal=False).mT
    found = unless(singular[..., None, None], found)
    return [np.concatenate([found, conj(q @ to_r[..., count:])], -1) if a.shape[-1] > count else found]


def _infer_qr(a: Any, full: bool) -> tuple[Spec, Spec]:
    q = _infer_svd(a, full)[0]
    return q, Spec((*a.shape[:-2], q.shape[-1], a.shape[-1]), q.dtype)


qr = Decomposition(
    "qr",
    lambda a, full: tuple(np.linalg.qr(a, "complete" if full else "reduced")),
    pullback=pull_qr,
    infer=_infer_qr,
    multiple=True,
)


def _sample_qr(f: Any, draw: Any) -> Any:
    return f(draw_full_rank(draw), draw.pick("reduced", "r")), f(draw_full_rank(draw, (3, 2), False), "complete")


@composite(np.linalg.qr, sample=_sample_qr)
def orthogonal_triangular(a: Array, mode: str = "reduced") -> Any:
    if mode not in ("reduced", "complete", "r"):
        raise UnsupportedError(f"numpy.linalg.qr has no gradient in mode {mode!r}.", 'use mode="reduced".')
    q, r = qr(require_matrix(a, square=False), full=mode == "complete")
    return r if mode == "r" else QRResult(q, r)
