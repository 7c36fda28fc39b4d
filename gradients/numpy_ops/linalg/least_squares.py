"""`pinv` and `lstsq`. Their rules need no gap between singular values; at deficient rank they keep that rank."""

from __future__ import annotations

from typing import Any

import numpy as np

from gradients.base.arithmetic import cast
from gradients.base.selection import where
from gradients.declare import composite
from gradients.families import Matrix
from gradients.numpy_ops.core.checks import holds
from gradients.numpy_ops.core.moments import squared_size
from gradients.numpy_ops.linalg.matrices import adjoint, conj, inexact, mirrored, require_matrix
from gradients.numpy_ops.linalg.singular import draw_full_rank, pull_svd, svd
from gradients.numpy_ops.linalg.solving import solved_dtype
from gradients.op import Flags, Op
from gradients.traced import Array, Spec, observe


def _without_cut_values(a: Array, cutoff: float) -> Array:
    """`a` less the singular values under `cutoff`, if they can be more than rounding: the rules take them for 0."""
    if cutoff <= np.finfo(a.dtype).eps ** 0.75:
        return a
    _, s, vh = svd(a, full=False)
    kept = where((s > cutoff * s[..., :1])[..., None], vh, 0)
    return a @ adjoint(kept) @ kept


def _pull_pinv(g: Array, a: Array, out: Array, *, cutoff: float) -> Array:
    if a.shape[-2] < a.shape[-1]:  # The products below are square in the columns.
        return _pull_pinv(g.mT, a.mT, out.mT, cutoff=cutoff).mT
    back, turned = adjoint(out), g.mT
    beside, across = turned @ (out @ back), out @ turned
    return conj(beside - a @ (out @ beside) + back @ (across - across @ (out @ a) - adjoint(across)))


pinv = Matrix(
    "pinv",
    lambda a, cutoff: np.linalg.pinv(a, cutoff),
    _pull_pinv,
    infer=lambda a, cutoff: Spec((*a.shape[:-2], a.shape[-1], a.shape[-2]), solved_dtype(a)),
)


def _sample_pinv(f: Any, draw: Any) -> Any:
    low_rank = draw_full_rank(draw, (4, 2)) @ draw_full_rank(draw, (2, 3))
    square, noise = draw_full_rank(draw, (3, 3)), 1e-12 if draw.dtype.char in "dD" else 1e-5
    return f(draw_full_rank(draw)), f(low_rank, noise), f(square, rtol=0.4), f(square, hermitian=True)


@composite(np.linalg.pinv, sample=_sample_pinv)
def pseudo_inverse(a: Array, rcond: Any = None, hermitian: bool = False, *, rtol: Any = 1e-15) -> Array:
    a = inexact(require_matrix(a, square=hermitian))
    rtol = max(a.shape[-2:]) * np.finfo(a.dtype).eps if rtol is None else rtol
    cutoff = float(observe(rtol if rcond is None else rcond))
    return pinv(_without_cut_values(mirrored(a) if hermitian else a, cutoff), cutoff=cutoff)


def _pull_lstsq(g: list[Any], needed: Flags, operands: Any, out: Any, cutoff: float) -> list[Array]:
    (a, b), x = operands, out[0]
    to_a = to_b = None
    if g[0] is not None:
        inverse, pulled = pinv(a, cutoff=cutoff), conj(g[0])
        to_b = inverse.mT @ g[0]
        if needed[0]:
            residual, free = b - a @ x, pulled - inverse @ (a @ pulled)
            to_a = conj(residual) @ (inverse @ conj(to_b)).mT - to_b @ x.mT + inverse.mT @ conj(x) @ free.mT
    if g[2] is not None and needed[0]:
        (of_values,) = pull_svd([None, g[2], None], needed, (a,), svd(a, full=False))
        to_a = of_values if to_a is None else to_a + of_values
    return [to_a, to_b]


def _evaluate_lstsq(a: np.ndarray, b: np.ndarray, cutoff: float) -> tuple[Any, ...]:
    x, _, rank, s = np.linalg.lstsq(a, b, cutoff)
    return x, np.int32(rank), s


def _infer_lstsq(a: Any, b: Any, cutoff: float) -> tuple[Spec, ...]:
    dtype = solved_dtype(a, b)
    return (
        Spec((a.shape[1], b.shape[1]), dtype),
        Spec((), np.dtype(np.int32)),
        Spec((min(a.shape),), np.finfo(dtype).dtype),
    )


lstsq = Op("lstsq", _evaluate_lstsq, pullback=_pull_lstsq, infer=_infer_lstsq, multiple=True, kernel="lstsq")


def _sample_lstsq(f: Any, draw: Any) -> Any:
    a = draw_full_rank(draw, draw.pick((4, 2), (3, 3), (2, 4)))
    return f(a, draw.array((len(a), *draw.pick((), (2,))), complex=True), draw.pick(None, 1e-3))


@composite(np.linalg.lstsq, sample=_sample_lstsq)
def least_squares(a: Array, b: Array, rcond: Any = None) -> tuple[Array, ...]:
    if a.ndim != 2 or b.ndim not in (1, 2) or len(a) != len(b):
        raise np.linalg.LinAlgError("Incompatible dimensions")
    dtype = solved_dtype(a, b)
    a, columns, eps = cast(a, dtype), cast(b if b.ndim == 2 else b[:, None], dtype), float(np.finfo(dtype).eps)
    cutoff = eps * max(a.shape) if rcond is None else float(observe(rcond))
    cutoff = cutoff if 0 < cutoff < 1 else eps  # As in LAPACK.
    x, rank, s = lstsq(a, columns, cutoff=cutoff)
    if cutoff > eps**0.75 and not holds(rank == min(a.shape), usually=True):
        x = lstsq(_without_cut_values(a, cutoff), columns, cutoff=cutoff)[0]
    residuals = np.empty(0, s.dtype)
    if len(a) > a.shape[1] and holds(rank == a.shape[1], usually=True):
        residuals = np.sum(squared_size(columns - a @ x), 0)
    return x if b.ndim == 2 else x[:, 0], residuals, rank, s
