"""`solve` and `inv`, which read only the part of a matrix that `assume_a` names."""

from __future__ import annotations

import inspect
from typing import Any

import numpy as np
from scipy import linalg

from gradients.base.selection import where
from gradients.numpy_ops.linalg import solving
from gradients.numpy_ops.linalg.matrices import eye_like, mirrored, require_matrix, triangle
from gradients.scipy_ops.linalg.banded import solve_band
from gradients.scipy_ops.linalg.routine import routine
from gradients.scipy_ops.linalg.systems import cho_solve, cholesky, sample_definite, sample_right_side, solve_triangular
from gradients.traced import Array

_SMALL = 32
"""Up to this size a dense solve is as quick as a banded one, and it compiles."""


def _as_assumed(a: Array, assume_a: str | None, lower: bool) -> Array:
    """The matrix that SciPy takes `a` for, of which it reads only a part."""
    match assume_a:
        case None | "gen" | "general" | "banded":
            return a
        case "diagonal" | "tridiagonal":
            reach = int(assume_a == "tridiagonal")
            return np.tril(np.triu(a, -reach), reach)
        case "upper triangular" | "lower triangular":
            return triangle(a, assume_a == "lower triangular")
        case "sym" | "symmetric":
            return where(np.tri(a.shape[-1], dtype=bool), *((a, a.mT) if lower else (a.mT, a)))
        case "her" | "hermitian":
            return mirrored(a, lower)
    raise ValueError(f"{assume_a} is not a recognized matrix structure")


def _sample_solve(f: Any, draw: Any) -> Any:
    kinds = [None, "pos", "sym", "her", "diagonal", "tridiagonal", "upper triangular", "lower triangular"]
    a, b = sample_definite(draw), sample_right_side(draw)
    return [f(a, b, lower=draw.pick(False, True), assume_a=kind) for kind in kinds], f(a.real, b.real, transposed=True)


@routine(linalg.solve, sample=_sample_solve)
def solve(
    a: Array,
    b: Array,
    lower: bool = False,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
    assume_a: str | None = None,
    transposed: bool = False,
) -> Array:
    a, b = a if a.ndim > 1 else a.reshape(1, -1), b if b.shape else b.reshape(1)
    if assume_a in ("pos", "positive definite"):
        return cho_solve((cholesky(a, lower), lower), b)
    if require_matrix(a).shape[-1] > _SMALL and assume_a in ("diagonal", "tridiagonal"):
        a, reach = a.mT if transposed else a, int(assume_a == "tridiagonal")
        columns = np.arange(a.shape[-1])
        rows = np.clip(columns + np.arange(-reach, reach + 1)[:, None], 0, columns[-1])
        return solve_band(a[..., rows, columns], b, reach)
    if a.size > 1 and assume_a in ("upper triangular", "lower triangular"):
        return solve_triangular(a, b, int(transposed), assume_a == "lower triangular")
    a = _as_assumed(a, assume_a, lower)
    if a.size == 1 and b.shape[0] != 1:  # SciPy lets one number stand for a multiple of the identity.
        return b / a.reshape(())
    return solving.solved(a.mT if transposed else a, b)


def _sample_inv(f: Any, draw: Any) -> Any:
    a = sample_definite(draw)
    if "assume_a" not in inspect.signature(linalg.inv).parameters:  # Before SciPy 1.17.
        return f(a)
    return [f(a, assume_a=kind, lower=draw.pick(False, True)) for kind in (None, "pos", "upper triangular")]


@routine(linalg.inv, sample=_sample_inv)
def inv(
    a: Array, overwrite_a: bool = False, check_finite: bool = True, *, assume_a: str | None = None, lower: bool = False
) -> Array:
    if assume_a == "pos":
        return cho_solve((cholesky(a, lower), lower), eye_like(a))
    return solving.inv(_as_assumed(require_matrix(a), assume_a, lower))
