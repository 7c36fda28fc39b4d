"""`scipy.fftpack`, the older spelling of the transforms in `scipy.fft`."""

from __future__ import annotations

from typing import Any

from scipy import fft, fftpack

from gradients.declare import composite
from gradients.overwriting import allow_overwriting
from gradients.registry import lookup
from gradients.traced import Array


def _declare_fourier(name: str) -> None:
    modern = lookup(getattr(fft, name)).call

    @composite(getattr(fftpack, name), sample=lambda f, draw: f(draw.array((3, 4), complex=True)))
    def transform(x: Array, *args: Any, overwrite_x: bool = False, **options: Any) -> Array:
        return modern(x, *args[:2], **{"s" if key == "shape" else key: value for key, value in options.items()})


def _declare_trigonometric(name: str) -> None:
    modern = lookup(getattr(fft, name)).call

    def sample(f: Any, draw: Any) -> Any:
        return [f(draw.array((3, 4)), draw.pick(1, 2, 3, 4), norm=norm) for norm in (None, "ortho")]

    @composite(getattr(fftpack, name), sample=sample)
    def transform(
        x: Array,
        type: int = 2,
        n: int | None = None,
        axis: int = -1,
        norm: str | None = None,
        overwrite_x: bool = False,
    ) -> Array:
        # Here an inverse is not scaled by default.
        return modern(x, type, n, axis, norm or ("forward" if name.startswith("i") else None))


for _name in ("fft", "ifft", "fft2", "ifft2", "fftn", "ifftn"):
    _declare_fourier(_name)
    allow_overwriting(getattr(fftpack, _name))
for _name in ("dct", "idct", "dst", "idst"):
    _declare_trigonometric(_name)
    allow_overwriting(getattr(fftpack, _name))
