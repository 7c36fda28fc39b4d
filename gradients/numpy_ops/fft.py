"""`numpy.fft`, as three transforms along one axis. Cropping and padding happen outside them."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from gradients.base.shapes import laid_out
from gradients.declare import composite
from gradients.families import AlongAxis
from gradients.numpy_ops.core.running import cut
from gradients.traced import Array, Operand, Spec, is_complex, zeros

OPPOSITE_NORM = {None: "forward", "backward": "forward", "ortho": "ortho", "forward": "backward"}


def _copies(n: int, axis: int, like: Array) -> np.ndarray:
    """How often each bin of a real transform occurs in the full one."""
    bins = np.arange(n // 2 + 1).reshape(-1, *(1,) * (like.ndim - axis - 1))
    return np.where((bins == 0) | (2 * bins == n), 1, 2).astype(np.finfo(like.dtype).dtype)


def _pull_rfft(g: Array, x: Spec, *, axis: int, norm: Any) -> Array:
    n = x.shape[axis]
    return irfft(np.conjugate(g) * (1 / _copies(n, axis, g)), n=n, axis=axis, norm=OPPOSITE_NORM[norm])


def _pull_irfft(g: Array, x: Spec, *, n: int, axis: int, norm: Any) -> Array:
    return np.conjugate(rfft(g, axis=axis, norm=OPPOSITE_NORM[norm])) * _copies(n, axis, g)


fft: AlongAxis = AlongAxis(
    "fft",
    lambda x, axis, norm, inverse: (np.fft.ifft if inverse else np.fft.fft)(x, None, axis, norm),
    lambda g, _x, **params: fft(g, **params),  # The matrix is symmetric.
)
rfft: AlongAxis = AlongAxis("rfft", np.fft.rfft, _pull_rfft)
irfft: AlongAxis = AlongAxis("irfft", np.fft.irfft, _pull_irfft)


def resized(x: Array, n: int | None, axis: int) -> Array:
    """`x` cropped, or padded with zeros, to `n` entries along a non-negative axis."""
    if n is None or (missing := operator.index(n) - x.shape[axis]) == 0:
        return x
    if n < 1:
        raise ValueError(f"Invalid number of FFT data points ({n}) specified.")
    if missing < 0:
        return cut(x, axis, stop=n)
    return np.concatenate([x, zeros(Spec((*x.shape[:axis], missing, *x.shape[axis + 1 :]), x.dtype))], axis)


def _forward(x: Array, n: Any, axis: int, norm: Any) -> Array:
    return fft(resized(x, n, axis), axis=axis, norm=norm, inverse=False)


def _inverse(x: Array, n: Any, axis: int, norm: Any) -> Array:
    return fft(resized(x, n, axis), axis=axis, norm=norm, inverse=True)


def _from_real(x: Array, n: Any, axis: int, norm: Any) -> Array:
    if is_complex(x):
        raise TypeError("a real transform takes no complex input")
    return rfft(resized(x, n, axis), axis=axis, norm=norm)


def _to_real(x: Array, n: Any, axis: int, norm: Any) -> Array:
    n = 2 * (x.shape[axis] - 1) if n is None else operator.index(n)
    return irfft(resized(x, n // 2 + 1, axis), n=n, axis=axis, norm=norm)


def _from_hermitian(x: Array, n: Any, axis: int, norm: Any) -> Array:
    return _to_real(x.conj(), n, axis, OPPOSITE_NORM[norm])


def _to_hermitian(x: Array, n: Any, axis: int, norm: Any) -> Array:
    return _from_real(x, n, axis, OPPOSITE_NORM[norm]).conj()


def _draw_signal(draw: Any, transform: Any) -> Array:
    return draw.array(draw.pick((3, 4), (2, 4, 5)), complex=transform not in (_from_real, _to_hermitian))


def _declare_one_axis(function: Any, transform: Any) -> None:
    def sample(f: Any, draw: Any) -> Any:
        return f(_draw_signal(draw, transform), draw.pick(None, 2, 3, 6, 7), draw.axis(2), draw.pick(*OPPOSITE_NORM))

    @composite(function, sample=sample)
    def along_axis(a: Array, n: Any = None, axis: int = -1, norm: Any = None, out: None = None) -> Array:
        return laid_out(transform(a, n, normalize_axis_index(axis, a.ndim), norm), "K", a)


def _declare_several_axes(function: Any, last: Any, others: Any, default_axes: Any) -> None:
    def sample(f: Any, draw: Any) -> Any:
        options = draw.pick({}, {"axes": (1, 0)}, {"s": (2, 5), "axes": (0, -1)})
        return f(_draw_signal(draw, last), norm=draw.pick(*OPPOSITE_NORM), **options)

    @composite(function, sample=sample)
    def along_axes(a: Array, s: Any = None, axes: Any = default_axes, norm: Any = None, out: None = None) -> Array:
        if axes is None:
            axes = range(a.ndim) if s is None else range(-len(s), 0)
        sizes = (
            [None] * len(axes) if s is None else [a.shape[at] if n == -1 else n for n, at in zip(s, axes, strict=True)]
        )
        steps = list(zip([*[others] * (len(axes) - 1), last], sizes, axes))
        for transform, n, axis in steps if last is _to_real else reversed(steps):
            a = transform(a, n, normalize_axis_index(axis, a.ndim), norm)
        return a


for _name, _last, _others in (
    ("fft", _forward, _forward),
    ("ifft", _inverse, _inverse),
    ("rfft", _from_real, _forward),
    ("irfft", _to_real, _inverse),
):
    _declare_one_axis(getattr(np.fft, _name), _last)
    _declare_several_axes(getattr(np.fft, f"{_name}2"), _last, _others, (-2, -1))
    _declare_several_axes(getattr(np.fft, f"{_name}n"), _last, _others, None)
_declare_one_axis(np.fft.hfft, _from_hermitian)
_declare_one_axis(np.fft.ihfft, _to_hermitian)


def _declare_shift(function: Any, direction: int) -> None:
    @composite(function, sample=lambda f, draw: f(draw.array((3, 4)), draw.pick(None, 0, (-1, 0))))
    def shift(x: Array, axes: Any = None) -> Array:
        for axis in range(x.ndim) if axes is None else np.atleast_1d(axes).tolist():
            x = np.roll(x, direction * (x.shape[axis] // 2), axis)
        return x


def _declare_frequencies(function: Any) -> None:
    @composite(function, sample=lambda f, draw: f(draw.pick(4, 5), draw.array((), 0.5, 2)))
    def frequencies(n: int, d: Operand = 1.0, device: Any = None) -> Array:
        return np.rint(function(n) * n) * (1.0 / (n * d))


_declare_shift(np.fft.fftshift, 1)
_declare_shift(np.fft.ifftshift, -1)
_declare_frequencies(np.fft.fftfreq)
_declare_frequencies(np.fft.rfftfreq)
