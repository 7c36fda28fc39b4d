"""Square systems: `solve`, `inv`, `cholesky` and triangular solves."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.linalg import _umath_linalg

from gradients.base.selection import where
from gradients.base.shapes import laid_out
from gradients.declare import composite
from gradients.families import Matrix
from gradients.numpy_ops.linalg.matrices import (
    adjoint,
    conj,
    diagonal_of,
    eye_like,
    fold,
    inexact,
    require_matrix,
    triangle,
)
from gradients.op import Flags
from gradients.traced import Array, Spec

DOUBLE = np.dtype(float)
_BLOCK = 32
_WIDE = 256
"""With this many columns on the right, a Python loop over the rows of a block is quicker than LAPACK's copies."""


def _refuse_singular(*_: Any) -> None:
    raise np.linalg.LinAlgError("Singular matrix")


def _unwrapped(public: Any, kernel: np.ufunc) -> Callable[..., Any]:
    """`public`, which on checked doubles is just `kernel`. On a small matrix its wrapper takes most of the time."""
    checked = np.errstate(call=_refuse_singular, all="ignore", invalid="call")(kernel)
    return lambda *operands: (checked if operands[0].dtype is operands[-1].dtype is DOUBLE else public)(*operands)


def solved_dtype(*operands: Any) -> np.dtype:
    return np.result_type(*[x.dtype if x.dtype.kind in "fc" else float for x in operands])


def infer_same(a: Any, **params: Any) -> Spec:
    return Spec(a.shape, solved_dtype(a))


def _infer_solution(a: Any, b: Any, **params: Any) -> Spec:
    if a.shape[-1] != b.shape[-2]:
        raise ValueError(f"solve: shapes {a.shape} and {b.shape} are not aligned")
    return Spec((*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), *b.shape[-2:]), solved_dtype(a, b))


def _negated_outer(left: Array, right: Array) -> Array:
    return -left * right.mT if right.shape[-1] == 1 else -left @ right.mT


def _pull_solve(g: Array, needed: Flags, operands: Sequence[Any], out: Array) -> list[Array]:
    # Keeping the factors would take SciPy's LAPACK, whose threads fight NumPy's and cost more than factoring again.
    to_b = solve(operands[0].mT, g)
    return [_negated_outer(to_b, out) if needed[0] else None, to_b]


def _pull_solve_vector(g: Array, needed: Flags, operands: Sequence[Any], out: Array) -> list[Array]:
    to_b = solve_vector(operands[0].T, g)
    return [-to_b[:, None] * out if needed[0] else None, to_b]


class VectorSolve(Matrix):
    """One matrix and one vector: the commonest solve, which this spares two reshapes."""

    @staticmethod
    def expand(a: Array, b: Array) -> Array:
        return solve(a, b[..., None])[..., 0]

    def family_infer(self, *operands: Any, **params: Any) -> Spec:
        a, b = operands
        return Spec(b.shape, _infer_solution(a, Spec((*b.shape, 1), b.dtype)).dtype)

    def family_batch(self, operands: Sequence[Any], mapped: Flags, size: int, **params: Any) -> Array:
        return self.expand(*operands) if mapped[0] else solve(operands[0], operands[1].T).T


solve: Matrix = Matrix(
    "solve",
    _unwrapped(np.linalg.solve, _umath_linalg.solve),
    pullback=_pull_solve,
    infer=_infer_solution,
    cores=(2, 2),
    may_fail=True,
)
solve_vector: Matrix = VectorSolve(
    "solve_vector", _unwrapped(np.linalg.solve, _umath_linalg.solve1), pullback=_pull_solve_vector, cores=(2, 1)
)
inv = Matrix(
    "inv",
    _unwrapped(np.linalg.inv, _umath_linalg.inv),
    lambda g, _a, out: -(out.mT @ g @ out.mT),
    infer=infer_same,
    may_fail=True,
)


def regular_or_identity(a: Array, singular: Array) -> Array:
    """`a` with the identity for each matrix that is `singular`, so that a rule can give NaN there and not raise."""
    if type(singular) is np.bool_ and not singular:
        return a
    return where(singular[..., None, None], eye_like(a), a)


def _substitute_in_place(a: np.ndarray, x: np.ndarray, lower: bool, unit_diagonal: bool) -> None:
    if a.shape[-1] <= _BLOCK:
        x[...] = _substitute(a, x, lower, unit_diagonal)
        return
    halves = slice(a.shape[-1] // 2), slice(a.shape[-1] // 2, None)
    early, late = halves if lower else halves[::-1]
    _substitute_in_place(a[..., early, early], x[..., early, :], lower, unit_diagonal)
    x[..., late, :] -= a[..., late, early] @ x[..., early, :]
    _substitute_in_place(a[..., late, late], x[..., late, :], lower, unit_diagonal)


def _substitute(a: np.ndarray, b: np.ndarray, lower: bool, unit_diagonal: bool) -> np.ndarray:
    """By halves, in NumPy alone: SciPy's solver has its own threads, which fight NumPy's."""
    size = a.shape[-1]
    if size > _BLOCK or (b.shape[-1] >= _WIDE and (unit_diagonal or diagonal_of(a).all())):
        x = np.empty(*_infer_solution(a, b))
        x[...] = b
        if size > _BLOCK:
            _substitute_in_place(a, x, lower, unit_diagonal)
            return x
        for row in range(size) if lower else reversed(range(size)):
            known = slice(row) if lower else slice(row + 1, None)
            x[..., row, None, :] -= a[..., row, None, known] @ x[..., known, :]
            x[..., row, :] /= 1 if unit_diagonal else a[..., row, row, None]
        return x
    a = triangle(a, lower, strict=True) + eye_like(a) if unit_diagonal else triangle(a, lower)
    # Elimination finds nothing to pivot in an upper triangle, so this is plain substitution, batched.
    return np.linalg.solve(a[..., ::-1, ::-1], b[..., ::-1, :])[..., ::-1, :] if lower else np.linalg.solve(a, b)


def _pull_triangular(
    g: Array, needed: Flags, operands: Sequence[Any], out: Array, lower: bool, unit_diagonal: bool
) -> list[Array]:
    to_b = solve_triangular(operands[0].mT, g, lower=not lower, unit_diagonal=unit_diagonal)
    return [triangle(_negated_outer(to_b, out), lower, unit_diagonal) if needed[0] else None, to_b]


solve_triangular: Matrix = Matrix(
    "solve_triangular", _substitute, pullback=_pull_triangular, infer=_infer_solution, cores=(2, 2), triangular=True
)


def _pull_cholesky_by_halves(g: np.ndarray, out: np.ndarray) -> np.ndarray:
    """The steps of a factorisation by blocks, in reverse. It takes a fifth of the arithmetic of the formula."""
    top, bottom = slice(out.shape[-1] // 2), slice(out.shape[-1] // 2, None)
    corner, below = out[..., top, top], out[..., bottom, top]
    found = np.zeros(out.shape, np.result_type(g, out))
    found[..., bottom, bottom] = to_last = _pull_cholesky(g[..., bottom, bottom], out[..., bottom, bottom])
    to_below = g[..., bottom, top] - (to_last + adjoint(to_last)) @ conj(below)
    found[..., bottom, top] = to_below = _substitute(adjoint(corner), to_below.mT, False, False).mT
    found[..., top, top] = _pull_cholesky(g[..., top, top] - adjoint(to_below) @ conj(below), corner)
    return found


def _pull_cholesky(g: Array, out: Array) -> Array:
    if type(g) is type(out) is np.ndarray and out.shape[-1] > 2 * _BLOCK:
        return _pull_cholesky_by_halves(g, out)
    inner = triangle(out.mT @ g, lower=True)
    inner = where(np.eye(out.shape[-1], dtype=bool), inner / 2, inner)
    upper = adjoint(out)
    left = solve_triangular(conj(upper), inner, lower=False, unit_diagonal=False)
    return fold(solve_triangular(upper, left.mT, lower=False, unit_diagonal=False).mT, lower=True)


cholesky = Matrix(
    "cholesky",
    np.linalg.cholesky,
    lambda g, _a, out: _pull_cholesky(g, out),
    infer=infer_same,
    triangular=True,
    may_fail=True,
)


def sample_square(f: Any, draw: Any) -> Any:
    return f(draw.regular(draw.pick(1, 2, 3, 4), draw.pick((), (2,)), complex=True))


def _sample_solve(f: Any, draw: Any) -> Any:
    a = draw.regular(3, draw.pick((), (2,)), complex=True)
    return f(a, draw.array(draw.pick((3,), (3, 2), (2, 1, 3, 1)), complex=True))


@composite(np.linalg.solve, sample=_sample_solve)
def solved(a: Array, b: Array) -> Array:
    require_matrix(a)
    if len(b.shape) > 1:
        return solve(a, b)
    return solve_vector(a, b) if len(a.shape) == 2 else VectorSolve.expand(a, b)


@composite(np.linalg.inv, sample=sample_square)
def inverse(a: Array) -> Array:
    return inv(require_matrix(a))


def _sample_cholesky(f: Any, draw: Any) -> Any:
    a = draw.positive_definite(3, draw.pick((), (2,)), complex=True)
    return f(a + draw.array((3, 3), -0.2, 0.2, complex=True), upper=draw.pick(False, True))


@composite(np.linalg.cholesky, sample=_sample_cholesky)
def cholesky_factor(a: Array, *, upper: bool = False) -> Array:
    return laid_out(cholesky(require_matrix(a).mT).mT) if upper else cholesky(require_matrix(a))


@composite(np.linalg.tensorinv, sample=lambda f, draw: f(draw.regular(4).reshape(4, 2, 2), ind=1))
def tensorinv(a: Array, ind: int = 2) -> Array:
    if ind <= 0:
        raise ValueError("Invalid ind argument.")
    return inverse(a.reshape(math.prod(a.shape[ind:]), -1)).reshape(a.shape[ind:] + a.shape[:ind])


@composite(np.linalg.tensorsolve, sample=lambda f, draw: f(draw.regular(4).reshape(2, 2, 4), draw.array((2, 2))))
def tensorsolve(a: Array, b: Array, axes: Any = None) -> Array:
    if axes is not None:
        a = np.moveaxis(a, axes, range(-len(axes), 0))
    return solved(a.reshape(b.size, -1), b.reshape(-1)).reshape(a.shape[b.ndim :])


@composite(
    np.linalg.matrix_power,
    handles=True,
    sample=lambda f, draw: f(draw.regular(2, (2,), True) / 3, draw.pick(-2, 0, 1, 3, 6)),
)
def matrix_power(a: Array, n: int) -> Array:
    require_matrix(a)
    if (n := operator.index(n)) == 0:
        return np.broadcast_to(eye_like(a), a.shape).copy()
    if n < 0:
        return matrix_power(inv(inexact(a)), -n)
    if n == 1:
        return a
    half = matrix_power(a, n >> 1)
    return half @ half @ a if n & 1 else half @ half
