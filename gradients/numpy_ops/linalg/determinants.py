"""`det` and `slogdet`. The determinant is a polynomial, so its derivatives of every order hold at any rank."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.linalg import _umath_linalg
from numpy.linalg._linalg import SlogdetResult

from gradients.base.arithmetic import cast, stop_gradient
from gradients.base.selection import where
from gradients.declare import composite
from gradients.families import Matrix
from gradients.numpy_ops.linalg.matrices import adjoint, require_matrix, unless
from gradients.numpy_ops.linalg.solving import DOUBLE, infer_same, inv, regular_or_identity, sample_square, solved_dtype
from gradients.op import Flags
from gradients.traced import Array, Spec, is_complex


def _pull_slogdet(g: list[Any], needed: Flags, operands: Sequence[Any], out: Any) -> list[Array]:
    (a,), (sign, _), (to_sign, weight) = operands, out, g
    if to_sign is not None and is_complex(a):
        turn = np.imag(to_sign * sign) * 1j  # The other way round, a scalar would turn into a Python complex.
        weight = turn if weight is None else weight + turn
    if weight is None:
        return [None]
    if type(sign) is np.float64 and sign:
        return [weight * inv(a).T]
    singular = np.abs(stop_gradient(sign)) < 0.5  # It is 0 or of size 1.
    return [unless(singular, weight)[..., None, None] * inv(regular_or_identity(a, singular)).mT]


def _infer_det(a: Any) -> Spec:
    return Spec(a.shape[:-2], solved_dtype(a))


slogdet = Matrix(
    "slogdet",
    lambda a: _umath_linalg.slogdet(a) if a.dtype is DOUBLE else tuple(np.linalg.slogdet(a)),
    pullback=_pull_slogdet,
    infer=lambda a: (_infer_det(a), Spec(a.shape[:-2], np.finfo(solved_dtype(a)).dtype)),
    multiple=True,
)


def _products_without_one(s: np.ndarray) -> np.ndarray:
    ones = np.ones_like(s[..., :1])
    before = np.cumprod(np.concatenate([ones, s[..., :-1]], -1), -1)
    return before * np.cumprod(np.concatenate([ones, s[..., :0:-1]], -1), -1)[..., ::-1]


def _diagonalised(a: np.ndarray) -> tuple[np.ndarray, ...]:
    """The SVD, with det(u) det(vh) as the last item. That is NaN for a matrix which is not finite."""
    finite = np.isfinite(a).all((-2, -1), keepdims=True)
    u, s, vh = np.linalg.svd(np.where(finite, a, 0))
    return u, s, vh, unless(~finite, np.asarray(np.linalg.det(u @ vh))[..., None, None])


def _evaluate_cofactors(a: np.ndarray) -> np.ndarray:
    determinant = np.asarray(np.linalg.det(a))
    if np.all(np.abs(determinant) >= np.finfo(a.dtype).tiny):
        # The errors of the two cancel even next to a singular matrix, since both come from the same pivots.
        found = determinant[..., None, None] * np.linalg.inv(a).mT
        if np.isfinite(found).all():
            return found
    u, s, vh, phase = _diagonalised(a)
    return phase * np.conjugate((u * _products_without_one(s)[..., None, :]) @ vh)


def _evaluate_cofactor_slope(a: np.ndarray, direction: np.ndarray) -> np.ndarray:
    u, s, vh, phase = _diagonalised(a)
    eye = np.eye(s.shape[-1], dtype=bool)
    without_two = np.where(eye, 0, _products_without_one(np.where(eye, 1, s[..., None, :])))
    turned = adjoint(u) @ direction @ adjoint(vh)
    inner = np.where(eye, without_two @ np.diagonal(turned, 0, -2, -1)[..., None], -without_two * turned.mT)
    return phase * (np.conjugate(u) @ inner @ np.conjugate(vh))


def _third_derivative(g: Array, a: Array, direction: Array) -> Array:
    """The slope of a polynomial is an exact sum of its values around a circle."""
    count = a.shape[-1]
    size, reach = (np.max(np.abs(stop_gradient(x)), (-2, -1), keepdims=True) for x in (a, direction))
    radius = where(size == 0, 1, size) / where(reach == 0, 1, reach) / count
    turns = np.exp(2j * np.pi * np.arange(count) / count).tolist()
    return sum(cofactor_slope(a + turn * radius * direction, g) / turn for turn in turns) / (count * radius)


cofactor_slope: Matrix = Matrix(
    "cofactor_slope",
    _evaluate_cofactor_slope,
    _third_derivative,
    lambda g, a, _direction: cofactor_slope(a, g),
    infer=lambda a, direction: Spec(np.broadcast_shapes(a.shape, direction.shape), solved_dtype(a, direction)),
    cores=(2, 2),
)
cofactors = Matrix("cofactors", _evaluate_cofactors, lambda g, a: cofactor_slope(a, g), infer=infer_same)


def _pull_det(g: Array, a: Array) -> Array:
    size, weight = a.shape[-1], g[..., None, None]
    if size <= 1:
        return weight
    if size == 2:
        return weight * a[..., ::-1, ::-1] * cast(np.array([[1, -1], [-1, 1]]), a.dtype)
    if size > 3:
        return weight * cofactors(a)
    below, above = np.roll(a, -1, -2), np.roll(a, 1, -2)
    return weight * (np.roll(below, -1, -1) * np.roll(above, 1, -1) - np.roll(below, 1, -1) * np.roll(above, -1, -1))


det = Matrix("det", np.linalg.det, _pull_det, infer=_infer_det)


@composite(np.linalg.det, sample=sample_square)
def determinant(a: Array) -> Array:
    return det(require_matrix(a))


@composite(np.linalg.slogdet, sample=sample_square)
def sign_and_logarithm(a: Array) -> Any:
    return SlogdetResult(*slogdet(require_matrix(a)))
