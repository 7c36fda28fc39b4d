"""Matrices that are built from a few vectors, and systems in them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import linalg

from gradients.arrays import as_array
from gradients.base.selection import where
from gradients.base.shapes import laid_out
from gradients.declare import composite
from gradients.families import Matrix
from gradients.numpy_ops.core.joining import hankel_matrix
from gradients.numpy_ops.linalg.matrices import conj
from gradients.numpy_ops.linalg.solving import solved_dtype
from gradients.op import Flags
from gradients.scipy_ops.following import followed
from gradients.scipy_ops.linalg.routine import one_by_one, routine
from gradients.scipy_ops.linalg.systems import by_columns, sample_right_side
from gradients.traced import Array, Spec, is_complex, zeros


def _vector(x: Any) -> Array:
    x = as_array(x)
    return x if x.shape else x.reshape(1)


def _diagonals(c: Array, r: Array) -> Array:
    """The value on each diagonal of a Toeplitz matrix, from the top right corner to the bottom left."""
    batch = np.broadcast_shapes(c.shape[:-1], r.shape[:-1])
    return np.concatenate([np.broadcast_to(x, (*batch, x.shape[-1])) for x in (r[..., :0:-1], c)], -1)


def _sample_two(f: Any, draw: Any) -> Any:
    c = draw.array(3, complex=True)
    return f(c), f(c, draw.array(4))


@composite(linalg.toeplitz, sample=_sample_two)
def toeplitz(c: Array, r: Array | None = None) -> Array:
    c = _vector(c)
    r = conj(c) if r is None else _vector(r)
    return laid_out(hankel_matrix(_diagonals(c, r), c.shape[-1], r.shape[-1])[..., ::-1])


@composite(linalg.hankel, sample=_sample_two)
def hankel(c: Array, r: Array | None = None) -> Array:
    r = zeros(c) if r is None else r
    return laid_out(hankel_matrix(np.concatenate([np.ravel(c), np.ravel(r)[1:]]), c.size, r.size))


@composite(linalg.circulant, sample=lambda f, draw: f(draw.array(draw.pick((3,), (2, 4)), complex=True)))
def circulant(c: Array) -> Array:
    return toeplitz(c, np.roll(_vector(c)[..., ::-1], 1, -1))


def _evaluate_toeplitz_solve(diagonals: np.ndarray, b: np.ndarray) -> np.ndarray:
    main = b.shape[-2] - 1
    x = linalg.solve_toeplitz((diagonals[..., main:], diagonals[..., main::-1]), b, check_finite=False)
    return x.astype(solved_dtype(diagonals, b), copy=False)


def _pull_toeplitz_solve(g: Array, needed: Flags, operands: Sequence[Any], out: Array) -> list[Array]:
    to_b = _toeplitz_solve(operands[0][..., ::-1], g)
    if not needed[0]:
        return [None, to_b]
    length = operands[0].shape[-1]
    spectrum = np.sum(np.fft.fft(to_b, length, -2) * np.fft.fft(out[..., ::-1, :], length, -2), -1)
    sums = np.fft.ifft(spectrum)  # Of `to_b @ out.T` along each diagonal.
    return [-sums if is_complex(out) else -np.real(sums), to_b]


_toeplitz_solve: Matrix = Matrix(
    "solve_toeplitz",
    one_by_one(_evaluate_toeplitz_solve, 1, 2),
    pullback=_pull_toeplitz_solve,
    infer=lambda d, b: Spec(np.broadcast_shapes(d.shape[:-1], b.shape[:-2]) + b.shape[-2:], solved_dtype(d, b)),
    cores=(1, 2),
)


def _dominant(draw: Any) -> Array:
    return draw.array(3, -1, 1, complex=True) + np.array([5, 0, 0], np.float32)


def _sample_toeplitz_solve(f: Any, draw: Any) -> Any:
    c, b = _dominant(draw), sample_right_side(draw)
    return f(c, b), f((c, draw.array(3, -1, 1)), b)


@routine(linalg.solve_toeplitz, sample=_sample_toeplitz_solve)
def solve_toeplitz(c_or_cr: Any, b: Array, check_finite: bool = True) -> Array:
    c, r = map(_vector, c_or_cr if isinstance(c_or_cr, tuple) else (c_or_cr, conj(as_array(c_or_cr))))
    diagonals = _diagonals(c, r)
    return by_columns(lambda b: _toeplitz_solve(diagonals.astype(np.result_type(diagonals.dtype, float)), b), b)


@routine(linalg.fiedler, sample=lambda f, draw: f(draw.array(3, 0, 0.5) + np.arange(3, dtype=np.float32)))
def fiedler(a: Array) -> Array:
    a = _vector(a)
    # The diagonal is identically zero: masking it keeps the kink of abs out of second derivatives.
    return where(np.eye(a.shape[-1], dtype=bool), 0, np.abs(a[..., None] - a[..., None, :]))


followed(linalg.block_diag, lambda f, draw: f(draw.array((2, 3), complex=True), 1.0, draw.array(2)))
followed(linalg.companion, lambda f, draw: f(_dominant(draw)))
followed(linalg.fiedler_companion, lambda f, draw: f(draw.array(5, 1, 2)))
followed(linalg.leslie, lambda f, draw: f(draw.array(3), draw.array(2)))
followed(linalg.convolution_matrix, lambda f, draw: f(draw.array(3), 4, draw.pick("full", "same", "valid")))
followed(linalg.khatri_rao, lambda f, draw: f(draw.array((2, 3)), draw.array((2, 3))))
followed(linalg.solve_circulant, lambda f, draw: f(_dominant(draw), draw.array(3)))
followed(linalg.matmul_toeplitz, lambda f, draw: f((draw.array(3), draw.array(4)), draw.array((4, 2))))
