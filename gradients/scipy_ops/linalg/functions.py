"""Functions of a matrix. Their rules are Fréchet derivatives, which hold at repeated and defective eigenvalues."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import linalg

from gradients.base.arithmetic import cast
from gradients.errors import UnsupportedError
from gradients.families import Matrix
from gradients.numpy_ops.linalg.matrices import eye_like, inexact, require_matrix
from gradients.numpy_ops.linalg.solving import infer_same, solved_dtype
from gradients.op import Flags
from gradients.scipy_ops.following import followed
from gradients.scipy_ops.linalg.equations import sylvester
from gradients.scipy_ops.linalg.routine import one_by_one, routine
from gradients.traced import Array, Spec, may_vary, observe, zeros


def _evaluate(a: np.ndarray, function: str, arguments: tuple[float, ...]) -> np.ndarray:
    finite = np.isfinite(a).all((-2, -1), keepdims=True)
    if not finite.all():
        return np.where(finite, _evaluate(np.where(finite, a, eye_like(a)), function, arguments), np.nan)
    plain = getattr(linalg, function)
    out = plain(a) if function == "expm" else one_by_one(lambda matrix: plain(matrix, *arguments), 2)(a)
    if out.dtype.kind != a.dtype.kind:
        if np.abs(out.imag).max() > 1e3 * np.finfo(a.dtype).eps * np.abs(out).max():
            raise UnsupportedError(
                f"{function} of this real matrix is complex, since it has an eigenvalue on the negative axis.",
                "pass the matrix as a complex one, with .astype(complex).",
            )
        out = out.real
    return out.astype(a.dtype, copy=False)


def _upper_block(diagonal: Array, corner: Array) -> Array:
    """`[[diagonal, corner], [0, diagonal]]`. The corner of a function of this is its derivative along `corner`."""
    shape = np.broadcast_shapes(diagonal.shape, corner.shape)
    diagonal, corner = np.broadcast_to(diagonal, shape), np.broadcast_to(corner, shape)
    rows = np.concatenate([diagonal, corner], -1), np.concatenate([zeros(diagonal), diagonal], -1)
    return np.concatenate(rows, -2)


def _evaluate_frechet(a: np.ndarray, e: np.ndarray, **params: Any) -> np.ndarray:
    size = a.shape[-1]
    # A large direction would change how the function is scaled and squared, and so cost digits.
    scale = np.max(np.abs(e), (-2, -1), keepdims=True, initial=0)
    scale = np.where(scale > 0, scale, 1) * size
    if params["function"] != "expm":
        scale = scale / np.max(np.abs(a), (-2, -1), keepdims=True)
    return _evaluate(_upper_block(a, e / scale), **params)[..., :size, size:] * scale


def _pull_frechet(g: Array, needed: Flags, operands: Sequence[Any], out: Any, **params: Any) -> list[Array]:
    a, e = operands
    size, to_a = a.shape[-1], None
    if needed[0]:
        to_block = frechet(_upper_block(a, e).mT, _upper_block(zeros(g), g), **params)
        to_a = to_block[..., :size, :size] + to_block[..., size:, size:]
    return [to_a, frechet(a.mT, g, **params) if needed[1] else None]


frechet: Matrix = Matrix(
    "frechet",
    _evaluate_frechet,
    pullback=_pull_frechet,
    infer=lambda a, e, **params: Spec(np.broadcast_shapes(a.shape, e.shape), solved_dtype(a, e)),
    cores=(2, 2),
)
_function = Matrix("matrix_function", _evaluate, lambda g, a, **params: frechet(a.mT, g, **params), infer=infer_same)
_sqrtm = Matrix(
    "sqrtm", lambda a: _evaluate(a, "sqrtm", ()), lambda g, _a, out: sylvester(out.mT, out.mT, g), infer=infer_same
)


def _square(a: Array) -> Array:
    return inexact(require_matrix(a.reshape(1, 1) if a.size == 1 and a.ndim < 2 else a))


def _in_double(a: Array) -> Array:
    return _square(cast(a, np.result_type(a.dtype, float)))


def _sample(f: Any, draw: Any) -> Any:
    return f(draw.regular(draw.pick(1, 3), draw.pick((), (2,)), complex=True) / 3)


@routine(linalg.expm, sample=_sample)
def expm(A: Array) -> Array:
    return _function(_square(A), function="expm", arguments=())


@routine(linalg.logm, sample=_sample)
def logm(A: Array) -> Array:
    return _function(_in_double(A), function="logm", arguments=())


def _sample_root(f: Any, draw: Any) -> Any:
    root = _sample(f, draw)
    return root if draw.dtype.kind == "c" else np.real(root)  # SciPy 1.15 may give a real root a complex dtype.


@routine(linalg.sqrtm, sample=_sample_root)
def sqrtm(A: Array) -> Array:
    return _sqrtm(_square(A))


def _sample_power(f: Any, draw: Any) -> Any:
    a = draw.positive_definite(complex=True)
    return f(a, draw.pick(0.5, -1.3, 2)), f(a, draw.array((), 0.2, 0.8))


@routine(linalg.fractional_matrix_power, sample=_sample_power)
def fractional_matrix_power(A: Array, t: Array) -> Array:
    t = t if may_vary(t) or t.shape else np.asarray(observe(t))[()]
    if not isinstance(t, np.generic):
        return expm(t * logm(A))
    if t == int(t):
        return np.linalg.matrix_power(A, int(t))
    return _function(_in_double(A), function="fractional_matrix_power", arguments=(float(observe(t)),))


@routine(
    linalg.expm_frechet, sample=lambda f, draw: f(draw.array((3, 3), -1, 1, True), draw.array((3, 3), complex=True))
)
def expm_frechet(
    A: Array, E: Array, method: str | None = None, compute_expm: bool = True, check_finite: bool = True
) -> Any:
    A, E = np.broadcast_arrays(_in_double(A), _in_double(E))
    derivative = frechet(A, E, function="expm", arguments=())
    return (expm(A), derivative) if compute_expm else derivative


for _trigonometric in (linalg.cosm, linalg.sinm, linalg.tanm, linalg.coshm, linalg.sinhm, linalg.tanhm):
    followed(_trigonometric, lambda f, draw: f(draw.array((3, 3), -0.4, 0.4, complex=True)))
