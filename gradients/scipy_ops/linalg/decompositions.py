"""Spectral and orthogonal decompositions, and least squares, with the rules of their NumPy twins."""

from __future__ import annotations

import inspect
from typing import Any

import numpy as np
from scipy import linalg

from gradients.base.arithmetic import cast, stop_gradient
from gradients.base.selection import where
from gradients.errors import UnsupportedError
from gradients.families import Matrix
from gradients.numpy_ops.linalg import eigen, singular
from gradients.numpy_ops.linalg.degenerate import Decomposition
from gradients.numpy_ops.linalg.matrices import adjoint, conj, inexact, mirrored, require_matrix, unless
from gradients.numpy_ops.linalg.singular import draw_full_rank
from gradients.numpy_ops.linalg.solving import regular_or_identity, solve, solved_dtype
from gradients.op import Op
from gradients.plain import confirmed
from gradients.scipy_ops.following import followed
from gradients.scipy_ops.linalg.equations import sylvester
from gradients.scipy_ops.linalg.routine import one_by_one, routine
from gradients.scipy_ops.linalg.systems import cholesky, sample_definite, substitute
from gradients.scipy_ops.linalg.tridiagonal import simple_pairs
from gradients.traced import Array, Option, Spec, is_complex, observe

_eigh = Decomposition(
    "scipy_eigh",
    one_by_one(lambda a, lower, driver: tuple(linalg.eigh(a, lower=lower, driver=driver, check_finite=False)), 2),
    pullback=lambda *arguments, driver, **params: eigen.pull_eigh(*arguments, **params),
    infer=lambda a, lower, driver: eigen.eigh.infer(a, lower=lower),
    multiple=True,
)
"""SciPy's drivers do not give the vectors the signs that NumPy's do, which also work only in double precision."""
_eig = Decomposition(
    "scipy_eig",
    one_by_one(lambda a: tuple(cast(part, np.result_type(a, np.complex64)) for part in linalg.eig(a)), 2),
    pullback=eigen.pull_eig,
    infer=eigen.eig.infer,
    multiple=True,
)
_svd = Decomposition(
    "scipy_svd",
    one_by_one(lambda a, full, driver: tuple(linalg.svd(a, full, lapack_driver=driver)), 2),
    pullback=singular.pull_svd,
    infer=lambda a, full, driver: singular.svd.infer(a, full=full),
    multiple=True,
)


def _evaluate_opposed(vectors: np.ndarray, *operands: np.ndarray, function: Any, options: Any) -> np.ndarray:
    return np.sum(vectors.conj() * function(*operands, **dict(options))[1], -2, keepdims=True).real < 0


_opposed = Op(
    "opposed_vectors",
    _evaluate_opposed,
    infer=lambda vectors, *operands, **params: Spec((*vectors.shape[:-2], 1, vectors.shape[-1]), np.dtype(bool)),
    differentiable=False,
)


def _signed_as(vectors: Array, function: Any, *operands: Array, **options: Any) -> Array:
    """`vectors`, each with the sign that SciPy's `function` gives it."""
    static = tuple((name, tuple(x) if isinstance(x, (list, np.ndarray)) else x) for name, x in options.items())
    return where(_opposed(vectors, *operands, function=function, options=static), -vectors, vectors)


def _selected(values: Array, indices: Any, interval: Any) -> Any:
    if interval is not None:
        return np.nonzero((values > interval[0]) & (values <= interval[1]))[0]
    return slice(None) if indices is None else slice(int(indices[0]), int(indices[1]) + 1)


def _sample_eigh(f: Any, draw: Any) -> Any:
    a, lower = sample_definite(draw) + 0.7, draw.pick(False, True)
    b = sample_definite(draw, complex=False)[::-1, ::-1]
    return f(a, lower=lower), f(a.real, subset_by_index=[1, 2]), f(a.real, b, lower=lower, type=draw.pick(1, 1, 3, 2))


@routine(linalg.eigh, sample=_sample_eigh)
def eigh(
    a: Array,
    b: Array | None = None,
    *,
    lower: bool = True,
    eigvals_only: bool = False,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    type: int = 1,
    check_finite: bool = True,
    subset_by_index: Option = None,
    subset_by_value: Any = None,
    driver: str | None = None,
) -> Any:
    a, lower = inexact(require_matrix(a)), bool(lower)
    if b is None:
        values, vectors = _eigh(a, lower=lower, driver=driver)
    else:
        factor = cholesky(b, True) if lower else adjoint(cholesky(b, False))
        if type == 1:
            reduced = substitute(factor, adjoint(substitute(factor, mirrored(a, lower), True)), True)
        else:
            reduced = adjoint(factor) @ mirrored(a, lower) @ factor
        values, vectors = eigen.eigh(reduced, lower=lower)
        vectors = factor @ vectors if type == 3 else substitute(adjoint(factor), vectors, False)
    chosen = _selected(values, subset_by_index, subset_by_value)
    values, vectors = values[..., chosen], vectors[..., chosen]
    if eigvals_only:
        return values
    if b is not None or subset_by_index is not None or subset_by_value is not None:
        options = {"subset_by_index": subset_by_index, "subset_by_value": subset_by_value, "driver": driver}
        vectors = _signed_as(vectors, linalg.eigh, *([a] if b is None else [a, b]), lower=lower, type=type, **options)
    return values, vectors


@routine(linalg.eigvalsh, sample=_sample_eigh)
def eigvalsh(a: Array, b: Array | None = None, *, driver: str | None = None, **options: Any) -> Array:
    return eigh(a, b, eigvals_only=True, driver=driver, **options)


def _sample_tridiagonal(f: Any, draw: Any) -> Any:
    d, e = draw.array(4, 0, 1) + np.arange(0, 8, 2, dtype=np.float32), draw.array(3, 0.5, 1)
    found = f(d, e), f(d, e, select="i", select_range=(0, 1))
    return [(part[0], part[1] ** 2) if isinstance(part, tuple) else part for part in found]  # Signs are arbitrary.


_SELECTIONS = {"a": "a", "all": "a", 0: "a", "v": "v", "value": "v", 1: "v", "i": "i", "index": "i", 2: "i"}


@routine(linalg.eigh_tridiagonal, sample=_sample_tridiagonal)
def eigh_tridiagonal(
    d: Array,
    e: Array,
    eigvals_only: bool = False,
    select: Option = "a",
    select_range: Option = None,
    check_finite: bool = True,
    tol: float = 0.0,
    lapack_driver: str = "auto",
) -> Any:
    if d.ndim != 1 or e.shape != (len(d) - 1,):
        raise ValueError("d and e are not the two diagonals of one matrix")
    d, e = cast(d, solved_dtype(d, e)), cast(e, solved_dtype(d, e))
    select = _SELECTIONS[select.lower() if isinstance(select, str) else select]
    span = None if select == "a" else tuple(np.asarray(select_range).tolist())
    options = {"select": select, "select_range": span, "tol": float(tol), "lapack_driver": lapack_driver}

    def solution() -> Any:
        if lapack_driver != "sterf" and (pairs := simple_pairs(d, e, **options)):  # That driver gives no vectors.
            return pairs[0] if eigvals_only else pairs
        values, vectors = eigen.eigh(np.diag(d) + np.diag(e, -1), lower=True)
        chosen = _selected(values, *[span if select == kind else None for kind in "iv"])
        if eigvals_only:
            return values[chosen]
        return values[chosen], _signed_as(vectors[:, chosen], linalg.eigh_tridiagonal, d, e, **options)

    # With a tolerance, SciPy stops bisecting short of the eigenvalues.
    return confirmed(linalg.eigh_tridiagonal, (d, e, eigvals_only), options, solution) if tol > 0 else solution()


followed(linalg.eigvalsh_tridiagonal, _sample_tridiagonal)
followed(linalg.orth, lambda f, draw: f(draw_full_rank(draw, (4, 2))))

_reference_values = Matrix(
    "generalised_eigenvalues",
    one_by_one(lambda a, b: linalg.eigvals(a, b).astype(np.result_type(a, b, np.complex64)), 2, 2),
    cores=(2, 2),
    differentiable=False,
)


def _sample_eig(f: Any, draw: Any) -> Any:
    centre = np.float32(draw.pick([[1, 1, 0], [0, 4, 1], [1, 0, 8]], [[1, -4, 0], [1, 1, 1], [1, 0, 6]]))
    return f(draw.array((3, 3), -0.2, 0.2, complex=True) + centre)


def _sample_pairs(f: Any, draw: Any) -> Any:
    values, vectors = _sample_eig(f, draw)
    order = np.argsort(values.real + values.imag / 4)  # The order and the signs change with the precision.
    return values[order], np.square(vectors[:, order])


@routine(linalg.eig, sample=_sample_pairs)
def eig(
    a: Array,
    b: Array | None = None,
    left: bool = False,
    right: bool = True,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
    homogeneous_eigvals: bool = False,
) -> Any:
    if homogeneous_eigvals:
        raise ValueError("homogeneous_eigvals=True")
    if left or (right and b is not None):
        raise UnsupportedError(
            "eig has no rule for left eigenvectors, nor for those of a generalised problem.",
            "use eig(a.T) or eig(solve(b, a)); for a symmetric pair, use eigh(a, b).",
        )
    values, vectors = _eig(inexact(require_matrix(a)) if b is None else solve(b, a))
    if b is not None:  # The QZ algorithm finds them in another order.
        misses = np.abs(_reference_values(a, b)[..., None] - stop_gradient(values)[..., None, :])
        values = np.take_along_axis(values, np.argmin(misses, -1), -1)
    if not right:
        return values
    real = not is_complex(a) and not np.any(np.imag(stop_gradient(values)).astype(bool))
    return values, vectors.real if real else vectors


def _sample_eigvals(f: Any, draw: Any) -> Any:
    a = draw.array((3, 3), -0.2, 0.2) + np.diag(np.array([1, 4, 9], np.float32))
    return _sample_eig(f, draw), f(a, draw.array((3, 3), -0.05, 0.05) + np.eye(3, dtype=np.float32))


@routine(linalg.eigvals, sample=_sample_eigvals)
def eigvals(a: Array, b: Array | None = None, *args: Any, **options: Any) -> Array:
    # The order of the options changes between SciPy's versions.
    return eig(a, b, right=False, **dict(zip(list(inspect.signature(linalg.eigvals).parameters)[2:], args)), **options)


@routine(linalg.svd, sample=lambda f, draw: f(draw_full_rank(draw), False))
def svd(
    a: Array,
    full_matrices: bool = True,
    compute_uv: bool = True,
    overwrite_a: bool = False,
    check_finite: bool = True,
    lapack_driver: str = "gesdd",
) -> Any:
    if not compute_uv:
        return singular.singular_values(a)
    if lapack_driver == "gesdd" and a.dtype.char in "dD":  # NumPy's very routine, which compiles.
        return tuple(singular.singular_triples(a, full_matrices))
    return _svd(inexact(require_matrix(a, square=False)), full=bool(full_matrices), driver=lapack_driver)


@routine(linalg.svdvals, sample=lambda f, draw: f(draw_full_rank(draw)))
def svdvals(a: Array, overwrite_a: bool = False, check_finite: bool = True) -> Array:
    return singular.singular_values(a)


_pivots = Matrix(
    "qr_pivots",
    one_by_one(lambda a: linalg.qr(a, mode="r", pivoting=True, check_finite=False)[1], 2),
    infer=lambda a: Spec((*a.shape[:-2], a.shape[-1]), np.dtype(np.int32)),
    differentiable=False,
)


def _sample_qr(f: Any, draw: Any) -> Any:
    a = draw_full_rank(draw, draw.pick((3, 2), (2, 3)), complex=False)
    return f(a, mode=draw.pick("full", "r")), f(draw_full_rank(draw), mode="economic", pivoting=draw.pick(False, True))


@routine(linalg.qr, sample=_sample_qr)
def qr(
    a: Array,
    overwrite_a: bool = False,
    lwork: int | None = None,
    mode: str = "full",
    pivoting: bool = False,
    check_finite: bool = True,
) -> tuple[Array, ...]:
    if mode not in ("full", "qr", "r", "economic"):
        raise UnsupportedError(f"scipy.linalg.qr has no gradient in mode {mode!r}.", 'use mode="economic".')
    pivots = [_pivots(require_matrix(a, square=False))] if pivoting else []
    a = np.take_along_axis(a, pivots[0][..., None, :], -1) if pivoting else a
    q, r = singular.qr(require_matrix(a, square=False), full=mode != "economic")
    return (r, *pivots) if mode == "r" else (q, r, *pivots)


def _sample_qr_multiply(f: Any, draw: Any) -> Any:
    a, conjugate = draw_full_rank(draw, (4, 2)), draw.pick(False, True)
    return f(a, draw.array((3, 4)), conjugate=conjugate), f(a, draw.array(2), "left", True, conjugate)


@routine(linalg.qr_multiply, sample=_sample_qr_multiply)
def qr_multiply(
    a: Array,
    c: Array,
    mode: str = "right",
    pivoting: bool = False,
    conjugate: bool = False,
    overwrite_a: bool = False,
    overwrite_c: bool = False,
) -> tuple[Array, ...]:
    q, *rest = qr(a, mode="economic", pivoting=pivoting)
    q, c = conj(q) if conjugate else q, cast(c, q.dtype)
    # With overwrite_c, SciPy takes `c` padded to the height of `a`.
    return q @ c[: q.shape[-1]] if mode == "left" else c @ q, *rest


def _pull_rotation(g: Array, a: Array, out: Array) -> Array:
    """By a Sylvester equation in the positive factor, which needs no gap between singular values."""
    if a.shape[-2] < a.shape[-1]:
        return _pull_rotation(g.mT, a.mT, out.mT).mT
    positive, within = mirrored(adjoint(out) @ a), adjoint(out) @ conj(g)
    spectrum = np.linalg.eigvalsh(stop_gradient(positive))
    undefined = ~(spectrum[..., 0] > a.shape[-2] * np.finfo(a.dtype).eps * spectrum[..., -1])
    positive = regular_or_identity(positive, undefined)
    turn = sylvester(positive, positive, within - adjoint(within))
    outside = adjoint(solve(positive, adjoint(conj(g) - out @ within)))
    return unless(undefined[..., None, None], conj(out @ turn + outside))


_rotation = Matrix("polar", lambda a: np.matmul(*np.linalg.svd(a, False)[::2]), _pull_rotation)


@routine(linalg.polar, sample=lambda f, draw: f(draw_full_rank(draw), draw.pick("left", "right")))
def polar(a: Array, side: str = "right") -> tuple[Array, Array]:
    u = _rotation(inexact(require_matrix(a, square=False)))
    positive = adjoint(u) @ a if side == "right" else a @ adjoint(u)
    return u, (positive + adjoint(positive)) / 2


@routine(
    linalg.orthogonal_procrustes, sample=lambda f, draw: f(draw_full_rank(draw, (4, 2)), draw_full_rank(draw, (4, 2)))
)
def orthogonal_procrustes(A: Array, B: Array, check_finite: bool = True) -> tuple[Array, Array]:
    u, positive = polar(adjoint(A) @ B)
    return u, np.real(np.trace(positive, axis1=-2, axis2=-1))


def _sample_lstsq(f: Any, draw: Any) -> Any:
    a = draw_full_rank(draw, draw.pick((4, 2), (3, 3), (2, 4)))
    return f(a, draw.array((len(a), *draw.pick((), (2,))), complex=True))


@routine(linalg.lstsq, sample=_sample_lstsq)
def lstsq(
    a: Array,
    b: Array,
    cond: float | None = None,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
    lapack_driver: str | None = None,
) -> tuple[Array, ...]:
    x, residuals, rank, s = np.linalg.lstsq(a, b, -1 if cond is None else cond)
    rank = cast(rank, np.intp)
    if lapack_driver == "gelsy":
        return x, np.empty(0, x.dtype), rank, None
    if not residuals.size:
        return x, np.empty(0, x.dtype), rank, s
    return x, residuals[0] if b.ndim == 1 else residuals, rank, s


@routine(linalg.pinv, sample=lambda f, draw: (f(draw_full_rank(draw)), f(draw_full_rank(draw, (3, 3)), rtol=0.4)))
def pinv(a: Array, *, atol: Any = None, rtol: Any = None, return_rank: bool = False, check_finite: bool = True) -> Any:
    rtol = max(a.shape[-2:]) * np.finfo(inexact(a).dtype).eps if rtol is None else rtol
    if atol:
        rtol = rtol + atol / float(observe(np.linalg.norm(stop_gradient(a), 2)))
    inverse = np.linalg.pinv(a, rtol)
    return (inverse, np.linalg.matrix_rank(a, rtol=rtol)) if return_rank else inverse


@routine(linalg.pinvh, sample=lambda f, draw: f(sample_definite(draw), lower=draw.pick(False, True)))
def pinvh(
    a: Array,
    atol: Any = None,
    rtol: Any = None,
    lower: bool = True,
    return_rank: bool = False,
    check_finite: bool = True,
) -> Any:
    return pinv(mirrored(a, lower), atol=atol, rtol=rtol, return_rank=return_rank)
