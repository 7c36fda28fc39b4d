"""Recursive filters. The transpose of a filter is the same filter run backwards in time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import signal

from gradients.base.arithmetic import cast, stop_gradient
from gradients.declare import composite
from gradients.numpy_ops.core.calculus import zero_padded
from gradients.op import Flags, Op
from gradients.plain import mind_gaps
from gradients.scipy_ops.following import follow, followed
from gradients.scipy_ops.signal.convolutions import along
from gradients.scipy_ops.sliding import convolution, slide
from gradients.traced import Array, Spec, fails


def _lagged_products(late: Array, early: Array, count: int) -> Array:
    """For each lag below `count`, the sum of `late[..., n] * early[..., n - lag]`."""
    size = late.shape[-1]
    if count <= 16:
        return np.stack(
            [np.einsum("...n,...n", late[..., lag:], early[..., : max(size - lag, 0)]).sum() for lag in range(count)]
        )
    backwards = early.reshape(-1, size)[::-1, ::-1]
    return convolution(zero_padded(late.reshape(-1, size), 0, count - 1), backwards, mode="valid", method="auto")[0]


def _pull(g: Array, needed: Flags, operands: Sequence[Any], out: Array) -> list[Array]:
    b, a, x = operands
    to_drive = _from_rest(np.ones(1, a.dtype), a, g[..., ::-1])[..., ::-1] if needed[0] or needed[1] else None
    to_x = None
    if needed[2] and to_drive is not None and x.size:
        to_x = slide(zero_padded(to_drive, 0, len(b) - 1), along(b, g.ndim))
    elif needed[2]:
        to_x = _from_rest(b, a, g[..., ::-1])[..., ::-1]
    return [
        _lagged_products(to_drive, x, len(b)) if needed[0] else None,
        -_lagged_products(to_drive, out, len(a)) if needed[1] else None,
        to_x,
    ]


def _batch(operands: Sequence[Any], mapped: Flags, size: int) -> Array:
    return _from_rest.family_batch(operands, mapped, size) if any(mapped[:2]) else _from_rest(*operands)


_from_rest: Op = Op(
    "lfilter", signal.lfilter, pullback=_pull, infer=lambda b, a, x: Spec(x.shape, x.dtype), batch=_batch
)
"""`lfilter(b, a, x)` along the last axis, where all three have one dtype."""


def _spill(taps: Array, x: Array, order: int) -> Array:
    """The `order` entries of the convolution of `taps` and `x` that lie beyond the end of `x`."""
    recent = x[..., -order:]
    taps = along(zero_padded(taps, 0, order + 1 - len(taps)), x.ndim)
    return convolution(recent, taps, mode="full", method="direct")[..., recent.shape[-1] :]


def _sample(f: Any, draw: Any) -> Any:
    b, x = draw.array(draw.pick(1, 3, 18), complex=True), draw.array((2, 6), complex=True)
    a = draw.array(3, -0.4, 0.4)[: draw.pick(1, 2, 3)]
    a = a + 1.5 * (np.arange(len(a)) == 0).astype(np.float32)
    return f(b, a, x, draw.axis(2)), f(b, [1, 0.5], x, zi=draw.array((2, max(len(b), 2) - 1))), f(b[:1], a, x[0])


@composite(signal.lfilter, sample=_sample)
def lfilter(b: Array, a: Array, x: Array, axis: int = -1, zi: Array | None = None) -> Any:
    dtype = np.result_type(*[part.dtype for part in (b, a, x, zi) if part is not None])
    b, a, x = cast(np.atleast_1d(b), dtype), cast(np.atleast_1d(a), dtype), np.moveaxis(cast(x, dtype), axis, -1)
    y = _from_rest(b, a, x)
    if zi is None:
        return np.moveaxis(y, -1, axis)
    size, order = x.shape[-1], max(len(a), len(b)) - 1
    # The state acts as a drive at the first samples; what is left of every term is the final state.
    drive = zero_padded(np.broadcast_to(np.moveaxis(cast(zi, dtype), axis, -1), (*x.shape[:-1], order)), 0, size)
    y = y + _from_rest(a[:1], a, drive[..., :size])
    state = drive[..., size:]
    if order:
        state = state + (_spill(b, x, order) - _spill(a, y, order)) / a[0]
    return np.moveaxis(y, -1, axis), np.moveaxis(state, -1, axis)


def _sample_sections(draw: Any) -> Array:
    return np.concatenate([draw.array((2, 3)), np.ones((2, 1), np.float32), draw.array((2, 2), -0.4, 0.4)], 1)


def _sample_sosfilt(f: Any, draw: Any) -> Any:
    sections, x = _sample_sections(draw), draw.array((5, 3), complex=True)
    return f(sections, x), f(sections, x, 0, draw.array((2, 2, 3)))


@composite(signal.sosfilt, sample=_sample_sosfilt)
def sosfilt(sos: Array, x: Array, axis: int = -1, zi: Array | None = None) -> Any:
    if fails(np.all(stop_gradient(sos)[..., 3] == 1)):
        raise ValueError("sos[:, 3] should be all ones")
    states = []
    for at, section in enumerate(np.atleast_2d(sos)):
        # SciPy never reads the leading coefficient of a denominator, which has to be 1.
        b, a = section[:3], np.concatenate([np.ones(1, section.dtype), section[4:]])
        if zi is None:
            x = lfilter(b, a, x, axis)
        else:
            x, state = lfilter(b, a, x, axis, zi[at])
            states.append(state)
    return x if zi is None else (x, np.stack(states))


def _sample_coefficients(draw: Any) -> tuple[Array, Array]:
    return draw.array(3), draw.array(3, -0.3, 0.3) + np.array([1.2, 0, 0], np.float32)


followed(signal.lfilter_zi, lambda f, draw: f(*_sample_coefficients(draw)))
followed(
    signal.filtfilt,
    lambda f, draw: f(*_sample_coefficients(draw), draw.array((2, 12)), padtype=draw.pick("odd", "even", None)),
)
followed(signal.sosfiltfilt, lambda f, draw: f(_sample_sections(draw), draw.array(18)))
followed(
    signal.savgol_filter,
    lambda f, draw: f(draw.array((2, 8)), 5, 2, draw.pick(0, 1), mode=draw.pick("interp", "mirror", "nearest")),
)
followed(signal.decimate, lambda f, draw: f(draw.array(30), 2, ftype=draw.pick("iir", "fir")))
followed(signal.resample_poly, lambda f, draw: f(draw.array(8), 3, 2))


@composite(signal.medfilt2d, handles=True, sample=lambda f, draw: f(draw.array((4, 4), 1, 2))[1:-1, 1:-1])
def medfilt2d(input: Array, kernel_size: Any = 3) -> Array:
    return follow(signal.medfilt, input, kernel_size)


mind_gaps(signal.lfilter, signal.sosfilt, signal.medfilt2d)
followed(signal.medfilt, lambda f, draw: f(draw.array(6)))
