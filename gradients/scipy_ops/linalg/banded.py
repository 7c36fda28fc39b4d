"""Banded systems, in LAPACK's storage: `band[upper + i - j, j]` is `a[i, j]`. Cost stays linear in the length."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import linalg

from gradients.arrays import as_array
from gradients.base.indexing import added_at
from gradients.base.selection import where
from gradients.errors import UnsupportedError
from gradients.families import Matrix
from gradients.numpy_ops.linalg.matrices import conj
from gradients.numpy_ops.linalg.solving import infer_same, solved_dtype
from gradients.op import Flags
from gradients.scipy_ops.linalg.routine import one_by_one, routine
from gradients.scipy_ops.linalg.systems import by_columns, sample_right_side
from gradients.scipy_ops.linalg.wide_bands import factor_change
from gradients.traced import Array, Spec, is_complex, zeros

_NARROW = 4
"""Up to this width, a system of all the changes of a Cholesky factor, of cubic size, is quicker than blocks."""


def _row_numbers(band: Any, upper: int) -> tuple[np.ndarray, np.ndarray]:
    """The row of the matrix in which each entry of `band` lies, and whether it lies in the matrix at all."""
    width, size = band.shape[-2:]
    rows = np.arange(size) + np.arange(width)[:, None] - upper
    return rows.clip(0, size - 1), (rows >= 0) & (rows < size)


def transposed_band(band: Array, upper: int) -> Array:
    """The band of the transpose, which has `upper` diagonals below the main one."""
    width = band.shape[-2]
    columns, inside = _row_numbers(band, width - 1 - upper)
    return where(inside, band[..., np.arange(width)[::-1, None], columns], 0)


def _evaluate_solve(band: np.ndarray, b: np.ndarray, upper: int, definite: bool) -> np.ndarray:
    if definite and band.shape[-1] > 1:
        return linalg.solveh_banded(band[..., : upper + 1, :], b, check_finite=False)
    band, b = (x.astype(solved_dtype(band, b), copy=False) for x in (band, b))
    if band.ndim == b.ndim == 2 and b.size and upper in (0, len(band) - 1) and band[upper].all():
        return linalg.get_lapack_funcs("tbtrs", (band, b))(band, b, "U" if upper else "L")[0]  # It need not factor.
    return linalg.solve_banded((band.shape[-2] - 1 - upper, upper), band, b, check_finite=False)


def _pull_solve(
    g: Array, needed: Flags, operands: Sequence[Any], out: Array, upper: int, definite: bool
) -> list[Array]:
    band = operands[0]
    to_b = _solve(transposed_band(band, upper), g, upper=band.shape[-2] - 1 - upper, definite=definite)
    if not needed[0]:
        return [None, to_b]
    rows, inside = _row_numbers(band, upper)
    return [where(inside, -np.sum(to_b[..., rows, :] * out[..., None, :, :], -1), 0), to_b]


def _infer_solve(band: Any, b: Any, **params: Any) -> Spec:
    if band.shape[-1] != b.shape[-2]:
        raise ValueError("shapes of ab and b are not compatible.")
    return Spec((*np.broadcast_shapes(band.shape[:-2], b.shape[:-2]), *b.shape[-2:]), solved_dtype(band, b))


_solve: Matrix = Matrix(
    "solve_banded", one_by_one(_evaluate_solve, 2, 2), pullback=_pull_solve, infer=_infer_solve, cores=(2, 2)
)


def solve_band(band: Array, b: Array, upper: int, definite: bool = False) -> Array:
    return by_columns(lambda b: _solve(band, b, upper=upper, definite=definite), b)


def _sample_band(draw: Any, width: int, main: int, complex: bool = True) -> Array:
    on_main = np.arange(width)[:, None] == main
    band = draw.array((width, 5), -1, 1, complex)
    return np.where(on_main, np.real(band) + 8, band)


def _sample_general(f: Any, draw: Any) -> Any:
    lower, upper = draw.pick((1, 1), (2, 1), (0, 2))
    return f((lower, upper), _sample_band(draw, lower + upper + 1, upper), sample_right_side(draw, 5))


@routine(linalg.solve_banded, sample=_sample_general)
def solve_banded(
    l_and_u: Any, ab: Array, b: Array, overwrite_ab: bool = False, overwrite_b: bool = False, check_finite: bool = True
) -> Array:
    lower, upper = map(int, l_and_u)
    if lower + upper + 1 != ab.shape[-2]:
        raise ValueError(f"l+u+1 ({lower + upper + 1}) does not equal ab.shape[0] ({ab.shape[-2]})")
    return solve_band(ab, b, upper)


def _both_halves(band: Array, lower: bool) -> tuple[Array, Array]:
    """The bands of a lower triangular matrix and of its adjoint, given one of them."""
    other = conj(transposed_band(band, 0 if lower else band.shape[-2] - 1))
    return (band, other) if lower else (other, band)


def _sample_half(draw: Any, complex: bool = True) -> tuple[Array, bool]:
    width, lower = draw.pick(2, 3, 5), draw.pick(False, True)
    return _sample_band(draw, width, 0 if lower else width - 1, complex), lower


def _sample_definite(f: Any, draw: Any) -> Any:
    band, lower = _sample_half(draw)
    return f(band, sample_right_side(draw, 5), lower=lower)


@routine(linalg.solveh_banded, sample=_sample_definite)
def solveh_banded(
    ab: Array,
    b: Array,
    overwrite_ab: bool = False,
    overwrite_b: bool = False,
    lower: bool = False,
    check_finite: bool = True,
) -> Array:
    below, above = _both_halves(ab, lower)
    band = np.concatenate([above[..., :-1, :], np.real(below[..., :1, :]), below[..., 1:, :]], -2)
    return solve_band(band, b, ab.shape[-2] - 1, definite=True)


@routine(linalg.cho_solve_banded, sample=lambda f, draw: f(_sample_half(draw), sample_right_side(draw, 5)))
def cho_solve_banded(cb_and_lower: Any, b: Array, overwrite_b: bool = False, check_finite: bool = True) -> Array:
    below, above = _both_halves(as_array(cb_and_lower[0]), cb_and_lower[1])
    return by_columns(lambda b: solve_band(above, solve_band(below, b, 0), above.shape[-2] - 1), b)


def _pull_cholesky(g: Array, band: Spec, out: Array) -> Array:
    """`dL L' + L dL' = dA` within the band is itself a banded triangular system; this solves its transpose."""
    *batch, width, size = out.shape
    if width > _NARROW:
        return factor_change(out, g, transposed=True)
    # Entry (offset, column) of A has the term L[offset + back, column - back] * L[back, column - back].
    offset, back, column = np.indices((width, width, size))
    real = (offset + back < width) & (back <= column) & (column + offset < size)
    offset, back, column = offset[real], back[real], column[real]
    equation, upper = column * width + offset, width * (width - 1)
    system = zeros(Spec((*batch, upper + 1, size * width), out.dtype))
    for varied, held in ((offset + back, back), (back, offset + back)):
        unknown = (column - back) * width + varied
        system = added_at(system, (..., upper + unknown - equation, equation), out[..., held, column - back])
    unused = ~_row_numbers(out, 0)[1].T.reshape(-1)  # LAPACK hands these entries back as they came.
    system = system + (np.arange(upper + 1)[:, None] == upper) * unused
    flat = _solve(system, g.mT.reshape(*batch, size * width, 1), upper=upper, definite=False)
    return flat.reshape(*batch, size, width).mT


_cholesky = Matrix(
    "cholesky_banded",
    one_by_one(lambda band: linalg.cholesky_banded(band, lower=True, check_finite=False), 2),
    _pull_cholesky,
    infer=infer_same,
)


def _sample_cholesky(f: Any, draw: Any) -> Any:
    band, lower = _sample_half(draw, complex=False)
    return f(band, lower=lower)


@routine(linalg.cholesky_banded, sample=_sample_cholesky)
def cholesky_banded(ab: Array, overwrite_ab: bool = False, lower: bool = False, check_finite: bool = True) -> Array:
    if is_complex(ab):
        raise UnsupportedError("cholesky_banded has no rule for complex matrices.", "use solveh_banded or cholesky.")
    if lower:
        return _cholesky(ab)
    upper = ab.shape[-2] - 1
    return where(_row_numbers(ab, upper)[1], transposed_band(_cholesky(transposed_band(ab, upper)), 0), ab)
