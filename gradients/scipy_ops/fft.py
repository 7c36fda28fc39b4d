"""`scipy.fft`: Fourier transforms by way of NumPy's, and cosine and sine transforms by their orthogonal forms."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from scipy import fft

from gradients.base.shapes import as_shape
from gradients.declare import composite
from gradients.families import AlongAxis
from gradients.numpy_ops.fft import OPPOSITE_NORM
from gradients.numpy_ops.linalg.matrices import inexact
from gradients.overwriting import allow_overwriting
from gradients.scipy_ops.following import followed
from gradients.traced import Array, Spec, is_complex

_NORMS = (None, "ortho", "forward")
_INVERSE_TYPE = {1: 1, 2: 3, 3: 2, 4: 4}


def _sizes_and_axes(x: Array, s: Any, axes: Any) -> tuple[Sequence[int | None], tuple[int, ...]]:
    """The length along each axis of a transform, or None where it is left to its default."""
    sizes = None if s is None else as_shape(s)
    if axes is None:
        axes = range(-(x.ndim if sizes is None else len(sizes)), 0)
    axes = normalize_axis_tuple(as_shape(tuple(axes) if isinstance(axes, range) else axes), x.ndim)
    if sizes is None:
        return [None] * len(axes), axes
    return [x.shape[axis] if size == -1 else size for size, axis in zip(sizes, axes, strict=True)], axes


def _declare_fourier(
    name: str, others: Callable[..., Array], real_input: bool = False, real_last: bool = False
) -> None:
    """`name` acts on the last of the axes, and `others` on the rest: before it if its result is real."""
    along_last = getattr(np.fft, name)

    def sample(f: Any, draw: Any) -> Any:
        return f(draw.array((3, 4), complex=not real_input), draw.pick(None, 3, 6), draw.axis(2), draw.pick(*_NORMS))

    def sample_axes(f: Any, draw: Any) -> Any:
        x = draw.array((2, 3, 4), complex=not real_input)
        return f(x), f(x, draw.pick(None, (3, 5), (4, 2)), draw.pick((0, 2), (-1, 1)), draw.pick(*_NORMS))

    @composite(getattr(fft, name), sample=sample)
    def transform(
        x: Array,
        n: int | None = None,
        axis: int = -1,
        norm: str | None = None,
        overwrite_x: bool = False,
        workers: int | None = None,
    ) -> Array:
        return along_last(x, n, axis, norm)

    def declare(suffix: str, default: Any) -> None:
        @composite(getattr(fft, name + suffix), gives_array=True, sample=sample_axes)
        def transform_axes(
            x: Array,
            s: Any = None,
            axes: Any = default,
            norm: str | None = None,
            overwrite_x: bool = False,
            workers: int | None = None,
        ) -> Array:
            steps = list(zip(*_sizes_and_axes(x, s, axes)))
            for at in range(len(steps)) if real_last else reversed(range(len(steps))):
                x = (along_last if at == len(steps) - 1 else others)(x, *steps[at], norm)
            return x

    declare("2", (-2, -1))
    declare("n", None)


_declare_fourier("fft", np.fft.fft)
_declare_fourier("ifft", np.fft.ifft)
_declare_fourier("rfft", np.fft.fft, real_input=True)
_declare_fourier("irfft", np.fft.ifft, real_last=True)
_declare_fourier("hfft", np.fft.fft, real_last=True)
_declare_fourier("ihfft", np.fft.ifft, real_input=True)

orthogonal: AlongAxis = AlongAxis(
    "trigonometric_transform",
    lambda x, axis, name, type: getattr(fft, name)(x, type, axis=axis, norm="ortho"),
    lambda g, _x, *, axis, name, type: orthogonal(g, axis=axis, name=name, type=_INVERSE_TYPE[type]),
    infer=lambda x, **params: Spec(x.shape, x.dtype),
)


def _resized(x: Array, size: int, axis: int) -> Array:
    if size <= x.shape[axis]:
        return x if size == x.shape[axis] else x[(*(slice(None),) * axis, slice(size))]
    return np.pad(x, [(0, size - x.shape[axis] if at == axis else 0) for at in range(x.ndim)])


def _trigonometric(name: str, x: Array, type: int, n: Any, axis: int, norm: str | None, orthogonalize: Any) -> Array:
    axis = normalize_axis_index(axis, x.ndim)
    size = x.shape[axis] if n is None else n
    x = _resized(inexact(x), size, axis)
    # The plain transforms differ from the orthogonal ones by a factor, and by sqrt(2) in some entries at the ends.
    ends = np.ones((size, *(1,) * (x.ndim - axis - 1)), np.finfo(x.dtype).dtype)
    ends[[0, -1] if type == 1 else 0 if name == "dct" else -1] = math.sqrt(2)
    orthogonalize = None if is_complex(x) else orthogonalize  # SciPy ignores it for complex input.
    plain = not (norm == "ortho" if orthogonalize is None else orthogonalize) and (name, type) != ("dst", 1)
    out = orthogonal(x / ends if plain and type in (1, 3) else x, axis=axis, name=name, type=type)
    out = out * ends if plain and type in (1, 2) else out
    if norm == "ortho":
        return out
    factor = math.sqrt(2 * (size + (0 if type != 1 else -1 if name == "dct" else 1)))
    return out / factor if OPPOSITE_NORM[norm] == "backward" else out * factor


def _declare_trigonometric(name: str, inverse: bool) -> None:
    def sample(f: Any, draw: Any) -> Any:
        x, options = draw.array((3, 4), complex=True), (draw.pick(None, 2, 5), draw.axis(2))
        return [
            f(x, type, *options, draw.pick(*_NORMS), orthogonalize=draw.pick(None, False, True))
            for type in (1, 2, 3, 4)
        ]

    def sample_axes(f: Any, draw: Any) -> Any:
        x = draw.array((2, 3, 4))
        return f(x), f(
            x, draw.pick(1, 2, 3, 4), draw.pick(None, (3, 2)), draw.pick((0, 2), (-1, 1)), draw.pick(*_NORMS)
        )

    @composite(getattr(fft, "i" * inverse + name), sample=sample)
    def transform(
        x: Array,
        type: int = 2,
        n: int | None = None,
        axis: int = -1,
        norm: str | None = None,
        overwrite_x: bool = False,
        workers: int | None = None,
        orthogonalize: bool | None = None,
    ) -> Array:
        type, norm = (_INVERSE_TYPE[type], OPPOSITE_NORM[norm]) if inverse else (type, norm)
        return _trigonometric(name, x, type, n, axis, norm, orthogonalize)

    @composite(getattr(fft, "i" * inverse + name + "n"), gives_array=True, sample=sample_axes)
    def transform_axes(
        x: Array,
        type: int = 2,
        s: Any = None,
        axes: Any = None,
        norm: str | None = None,
        overwrite_x: bool = False,
        workers: int | None = None,
        orthogonalize: bool | None = None,
    ) -> Array:
        for size, axis in zip(*_sizes_and_axes(x, s, axes)):
            x = transform(x, type, size, axis, norm, orthogonalize=orthogonalize)
        return x


for _name in ("dct", "dst"):
    _declare_trigonometric(_name, inverse=False)
    _declare_trigonometric(_name, inverse=True)
for _name in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft", "dct", "idct", "dst", "idst"):
    for _suffix in ("", "n", "2") if "fft" in _name else ("", "n"):
        allow_overwriting(getattr(fft, _name + _suffix))
for _shift in (fft.fftshift, fft.ifftshift):
    followed(_shift, lambda f, draw: f(draw.array((3, 4), complex=True), draw.pick(None, 0)))
