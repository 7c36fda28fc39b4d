"""The `poly1d` functions, whose coefficients start with the highest power."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np

from gradients.base.arithmetic import cast
from gradients.base.shapes import laid_out
from gradients.declare import composite
from gradients.numpy_ops.core.checks import holds, note_tie
from gradients.plain import mind_gaps
from gradients.traced import Array, is_complex

_FEW_POWERS = 32


def _coefficients(draw: Any, count: int = 0) -> Array:
    return draw.array((count or draw.pick(2, 3, 4),), 0.5, 2, complex=True)


def _sample_two(f: Any, draw: Any) -> Any:
    return f(_coefficients(draw), _coefficients(draw))


@composite(np.polyval, sample=lambda f, draw: f(_coefficients(draw), draw.array(complex=True)))
def polyval(p: Array, x: Array) -> Array:
    value = np.zeros(x.shape, x.dtype)[()] if len(p) < 2 else p[0]
    for coefficient in p if len(p) < 2 else p[1:]:
        value = value * x + coefficient
    return value


@composite(np.vander, sample=lambda f, draw: f(draw.array((3,), complex=True), draw.pick(None, 1, 4), draw.pick(0, 1)))
def vander(x: Array, N: int | None = None, increasing: bool = False) -> Array:
    if x.ndim != 1:
        raise ValueError("x must be a one-dimensional array or sequence.")
    count, powers = len(x) if N is None else N, [np.ones(x.shape, np.promote_types(x.dtype, int))]
    if count > _FEW_POWERS:
        factors = np.concatenate([powers[0][:, None], np.broadcast_to(x[:, None], (len(x), count - 1))], 1)
        return laid_out(np.cumprod(factors, 1)[:, :: 1 if increasing else -1])
    while len(powers) < count:
        powers.append(powers[-1] * x)
    return np.stack(powers if increasing else powers[::-1], 1)[:, :count]


def _aligned(a1: Array, a2: Array) -> list[Array]:
    return [np.pad(np.atleast_1d(a), (max(a1.size, a2.size) - a.size, 0)) for a in (a1, a2)]


@composite(np.polyadd, sample=_sample_two)
def polyadd(a1: Array, a2: Array) -> Array:
    return np.add(*_aligned(a1, a2))


@composite(np.polysub, sample=_sample_two)
def polysub(a1: Array, a2: Array) -> Array:
    return np.subtract(*_aligned(a1, a2))


def _trimmed(p: Array) -> Array:
    p = np.atleast_1d(p)
    return trimmed if len(trimmed := np.trim_zeros(p, "f")) else p[-1:]


@composite(np.polymul, sample=_sample_two)
def polymul(a1: Array, a2: Array) -> Array:
    return np.convolve(_trimmed(a1), _trimmed(a2))


def _sample_division(f: Any, draw: Any) -> Any:
    quotient, rest = _sample_two(f, draw)
    return quotient, rest[-1]  # Rounding decides how many leading zeros the remainder keeps.


@composite(np.polydiv, sample=_sample_division)
def polydiv(u: Array, v: Array) -> tuple[Array, Array]:
    u, v = np.atleast_1d(u + 0.0, v + 0.0)
    rest, terms = cast(u, np.result_type(u.dtype, v.dtype)), []
    for at in range(len(u) - len(v) + 1):
        terms.append(1 / v[0] * rest[at])
        rest = rest - np.pad(terms[-1] * v, (at, len(u) - len(v) - at))
    while len(rest) > 1 and np.allclose(rest[0], 0):
        if len(rest) < len(v):  # The terms before these vanish at every point.
            note_tie(rest)
        rest = rest[1:]
    return np.stack(terms) if terms else np.zeros(1, rest.dtype), rest


@composite(np.polyder, handles=True, sample=lambda f, draw: f(_coefficients(draw, 4), draw.pick(0, 1, 2)))
def polyder(p: Array, m: int = 1) -> Array:
    if m < 0:
        raise ValueError("Order of derivative must be positive (see polyint)")
    return polyder(p[:-1] * np.arange(len(p) - 1, 0, -1), m - 1) if m else p


@composite(
    np.polyint, handles=True, sample=lambda f, draw: f(_coefficients(draw), 2, draw.pick(None, draw.array((2,))))
)
def polyint(p: Array, m: int = 1, k: Array | None = None) -> Array:
    constants = np.zeros(m) if k is None else np.broadcast_to(k, m) if k.size == 1 else k
    if len(constants) < m:
        raise ValueError("k must be a scalar or a rank-1 array of length 1 or >m.")
    for at in range(m):
        p = np.concatenate([p / np.arange(len(p), 0, -1), constants[at : at + 1]])
    return p


@composite(np.poly, sample=lambda f, draw: (f(_coefficients(draw)), f(draw.array((3, 3)))))
def poly(seq_of_zeros: Array) -> Array:
    given = np.atleast_1d(seq_of_zeros)
    given = cast(given, np.mintypecode(given.dtype.char))
    zeros = np.linalg.eigvals(given) if given.ndim == 2 else given
    if not len(zeros):
        return 1.0
    found, gap = np.ones(1, zeros.dtype), np.zeros(1, zeros.dtype)
    for zero in zeros:
        found = np.concatenate([found, gap]) - zero * np.concatenate([gap, found])
    if not is_complex(given):
        return np.real(found)
    # NumPy drops the imaginary parts if the zeros come in conjugate pairs.
    return found.real if np.array_equal(np.sort(zeros), np.sort(zeros.conj())) else found


mind_gaps(np.poly)


@composite(np.roots, sample=lambda f, draw: f(draw.array((4,), -0.1, 0.1, True) + np.array([1, -2, 3, -8], np.float32)))
def roots(p: Array) -> Array:
    if p.ndim > 1:
        raise ValueError("Input must be a rank-1 array.")
    p = _trimmed(p)
    kept = np.trim_zeros(p, "b")
    if len(kept) < 2:
        return np.zeros(max(len(p) - 1, 0))
    companion = np.concatenate([-kept[None, 1:] / kept[0], np.eye(len(kept) - 2, len(kept) - 1, dtype=p.dtype)])
    return np.pad(np.linalg.eigvals(companion), (0, len(p) - len(kept)))


def _sample_fit(f: Any, draw: Any) -> Any:
    x, y = np.cumsum(draw.array((5,), 0.3, 0.6)) - 1, draw.array(draw.pick((5,), (5, 2)))
    return f(x, y, 2, w=draw.array((5,), 0.5, 1), cov=draw.pick(False, True, "unscaled")), f(x, y, 1, full=True)[:4]


@composite(np.polyfit, sample=_sample_fit)
def polyfit(
    x: Array, y: Array, deg: int, rcond: Any = None, full: bool = False, w: Array | None = None, cov: Any = False
) -> Any:
    if deg < 0 or x.ndim != 1 or y.ndim not in (1, 2) or len(x) != len(y):
        raise TypeError("expected deg >= 0, a vector x, and a vector or a matrix y of the same length")
    x, y, count, column = x + 0.0, y + 0.0, int(deg) + 1, (-1, *(1,) * (y.ndim - 1))
    rcond = len(x) * np.finfo(x.dtype).eps if rcond is None else rcond
    design, y = (vander(x, count), y) if w is None else (vander(x, count) * w[:, None], y * w.reshape(column))
    scale = np.linalg.norm(design, axis=0)
    design = design / scale
    scaled, residuals, rank, s = np.linalg.lstsq(design, y, rcond)
    found = scaled / scale.reshape(column)
    if full:
        return found, residuals, rank, s, rcond
    if not holds(rank == count, usually=True):
        warnings.warn("Polyfit may be poorly conditioned", np.exceptions.RankWarning, stacklevel=2)
    if not cov:
        return found
    if cov != "unscaled" and len(x) <= count:
        raise ValueError("the number of data points must exceed order to scale the covariance matrix")
    base = np.linalg.inv(design.T @ design) / np.outer(scale, scale)
    return found, (base if y.ndim == 1 else base[..., None]) * (
        1 if cov == "unscaled" else residuals / (len(x) - count)
    )
