"""Eigenvalues and eigenvectors. The rules work on conjugated cotangents, as the textbooks do; see `degenerate`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.linalg._linalg import EighResult, EigResult

from gradients.base.arithmetic import cast, stop_gradient
from gradients.base.selection import where
from gradients.declare import composite
from gradients.numpy_ops.linalg.degenerate import (
    Decomposition,
    either,
    epsilon,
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
from gradients.numpy_ops.linalg.matrices import adjoint, conj, fold, require_matrix, unless
from gradients.numpy_ops.linalg.solving import inv, regular_or_identity, solved_dtype
from gradients.op import Flags
from gradients.traced import Array, Spec, is_complex


def _across_gaps(top: Array, g: Array, values: Array, used: Sequence[Array]) -> Array:
    apart, off_diagonal = conj(gaps(values)), ~np.eye(values.shape[-1], dtype=bool)
    unknown = either(used[0]) & either(np.any(used[1], -2)) & off_diagonal
    return quotient(where(off_diagonal, top, 0), apart, negligible(apart, values), unknown, largest(g))


def pull_eigh(g: list[Any], needed: Flags, operands: Any, out: Any, lower: bool, live: Any = None) -> list[Array]:
    values, vectors = out
    left = 0 if g[0] is None else vectors * shared(g[0], values)[..., None, :]
    if g[1] is not None:
        pulled = conj(g[1])
        if is_complex(vectors):
            pulled = with_real_row(pulled, vectors, np.sum(conj(vectors) * pulled, -2).imag, 0 if lower else -1)
        left = left + vectors @ _across_gaps(skew(adjoint(vectors) @ pulled), pulled, values, usage(g, live, out))
    return [fold(conj(left) @ vectors.mT, lower)]


def _infer_eigh(a: Any, lower: bool) -> tuple[Spec, Spec]:
    return Spec(a.shape[:-1], np.finfo(solved_dtype(a)).dtype), Spec(a.shape, solved_dtype(a))


eigh = Decomposition(
    "eigh",
    lambda a, lower: tuple(np.linalg.eigh(a, "L" if lower else "U")),
    pullback=pull_eigh,
    infer=_infer_eigh,
    triangular=True,
    multiple=True,
)


def _sample_hermitian(f: Any, draw: Any) -> Any:
    a = draw.positive_definite(3, draw.pick((), (2,)), complex=True)
    return f(a + 0.7 * (1 - np.eye(3, dtype=np.float32)) + draw.array((3, 3), 0, 0.2), draw.pick("L", "U"))


@composite(np.linalg.eigh, sample=_sample_hermitian)
def hermitian_pairs(a: Array, UPLO: str = "L") -> Any:
    if UPLO.upper() not in ("L", "U"):
        raise ValueError("UPLO argument must be 'L' or 'U'")
    return EighResult(*eigh(require_matrix(a), lower=UPLO.upper() == "L"))


@composite(np.linalg.eigvalsh, sample=_sample_hermitian)
def hermitian_values(a: Array, UPLO: str = "L") -> Array:
    return hermitian_pairs(a, UPLO)[0]


def _defective(values: Array, dual: Array) -> Array:
    """The eigenvalues whose vectors have all but merged: rounding alone moves them by much of the way to the next."""
    sensitivity = np.max(magnitude(dual), -1)
    nearest = np.min(where(np.eye(values.shape[-1], dtype=bool), np.inf, magnitude(gaps(values))), -1)
    noise = epsilon(values) * sensitivity * largest(values[..., None])[..., 0]
    return ~(sensitivity < epsilon(values) ** -0.25) & ~(noise < epsilon(values) ** 0.25 * nearest)


def pull_eig(g: list[Any], needed: Flags, operands: Any, out: Any, live: Any = None) -> list[Array]:
    (values, vectors), used = out, usage(g, live, out)
    singular = np.linalg.slogdet(vectors).sign == 0
    dual = inv(regular_or_identity(vectors, singular))
    right = 0 if g[0] is None else conj(shared(g[0], values))[..., None] * adjoint(vectors)
    if g[1] is not None:
        # Each vector has length 1, and its largest entry is real.
        along = np.sum(conj(vectors * g[1]), -2, keepdims=True)
        is_pivot = np.arange(values.shape[-1])[:, None] == np.argmax(magnitude(vectors.real), -2, keepdims=True)
        turned = where(is_pivot, 1j * along.imag / where(is_pivot, vectors.real, 1), 0)
        pulled = conj(g[1]) - vectors * along.real - turned
        right = right + _across_gaps(adjoint(vectors) @ pulled, g[1], values, used) @ adjoint(vectors)
    undefined = singular | np.any(_defective(values, dual) & (used[0] | np.any(used[1], -2)), -1)
    return [unless(undefined[..., None, None], dual.mT @ conj(right))]


def _complex_dtype(a: Any) -> np.dtype:
    return np.result_type(solved_dtype(a), np.complex64)


eig = Decomposition(
    "eig",
    lambda a: tuple(cast(part, _complex_dtype(a)) for part in np.linalg.eig(a)),
    pullback=pull_eig,
    infer=lambda a: (Spec(a.shape[:-1], _complex_dtype(a)), Spec(a.shape, _complex_dtype(a))),
    multiple=True,
)
"""Always complex, since a shape rule cannot know whether the spectrum is real."""


def _sample_general(f: Any, draw: Any) -> Any:
    centre = draw.pick([[1, 1, 0], [0, 4, 1], [1, 0, 8]], [[1, -4, 0], [1, 1, 1], [1, 0, 6]])
    return f(draw.array((*draw.pick((), (2,)), 3, 3), -0.2, 0.2, complex=True) + np.array(centre, np.float32))


@composite(np.linalg.eig, sample=_sample_general)
def general_pairs(a: Array) -> Any:
    values, vectors = eig(require_matrix(a))
    narrows = not is_complex(a) and not is_complex(np.linalg.eigvals([[1.0]]))  # Newer NumPys never do.
    if narrows and not np.any(np.imag(stop_gradient(values)).astype(bool)):
        return EigResult(values.real, vectors.real)
    return EigResult(values, vectors)


@composite(np.linalg.eigvals, sample=_sample_general)
def general_values(a: Array) -> Array:
    return general_pairs(a)[0]
