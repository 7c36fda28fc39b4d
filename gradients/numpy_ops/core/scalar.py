"""The elementwise functions that the base lacks."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from gradients.arrays import promoted
from gradients.base.arithmetic import POSITIVE, cast, imaginary_part, real_part, stop_gradient
from gradients.base.creation import asarray
from gradients.base.selection import convention, share_of
from gradients.base.selection import where as select
from gradients.declare import composite, elementwise
from gradients.families import Elementwise
from gradients.traced import Array, Operand, dtype_of, fails, is_complex

_WITHIN_A_STEP = [(2.1, 2.9), (1.0, 1.04)]


def _floating(x: Operand) -> Array:
    return x if dtype_of(x).kind in "fc" else cast(x, np.result_type(dtype_of(x), np.float16))


def _declare_scaling(factor: float, *functions: Any) -> None:
    @composite(*functions, sample=lambda f, draw: f(draw.array()))
    def scale(x: Array) -> Array:
        return _floating(x) * factor


_declare_scaling(math.pi / 180, np.deg2rad, np.radians)
_declare_scaling(180 / math.pi, np.rad2deg, np.degrees)

elementwise(
    np.copysign,
    lambda x, _y, out: convention(np.sign(x) * np.sign(out), x, lambda: x == 0),
    0,
    domain=[(-2, 2)] * 2,
    jumps=True,
)
elementwise(np.fmod, 1, lambda x, y, out: -np.rint((x - out) / y), domain=_WITHIN_A_STEP, jumps=True)
elementwise(np.nextafter, 1, 0)
elementwise(np.heaviside, 0, lambda g, x, _y, _out: select(x == 0, g, 0), domain=POSITIVE, jumps=True)
elementwise(
    np.ldexp,
    lambda g, _x, y, _out: np.ldexp(g, y),
    0,
    sample=lambda f, draw: f(draw.array((3,)), np.array([-2, 0, 3])),
)
for _flat in (np.spacing, np.gcd, np.lcm, np.bitwise_count):
    elementwise(_flat, *[0] * _flat.nin)


@composite(np.float_power, sample=lambda f, draw: f(draw.array((3,), *POSITIVE, True), draw.array((2, 1))))
def float_power(x1: Array, x2: Array) -> Array:
    dtype = np.result_type(x1.dtype, x2.dtype, np.float64)
    return cast(x1, dtype) ** cast(x2, dtype)


@composite(np.divmod, sample=lambda f, draw: f(*[draw.array((3,), *span) for span in _WITHIN_A_STEP]))
def quotient_and_remainder(x1: Operand, x2: Operand) -> tuple[Array, Array]:
    return np.floor_divide(x1, x2), np.remainder(x1, x2)


@composite(np.modf, sample=lambda f, draw: f(draw.array()))
def modf(x: Array) -> tuple[Array, Array]:
    whole = np.trunc(_floating(x))
    return select(np.isinf(x), 0, x - select(np.isinf(x), 0, whole)), whole


_exponent = Elementwise("exponent", lambda x: np.frexp(x)[1], 0)


@composite(np.frexp, sample=lambda f, draw: f(draw.array(None, 2.1, 3.9)))
def frexp(x: Array) -> tuple[Array, Array]:
    exponent = _exponent(x)
    return np.ldexp(x, -exponent), exponent


class Clip(Elementwise):
    """Clipping between two numbers, which as one op takes half the passes over memory."""

    @staticmethod
    def expand(x: Array, low: float, high: float) -> Array:
        return np.minimum(np.maximum(x, low), high)


def _clip_slope(x: Array, out: Array, low: float, high: float) -> Array:
    return share_of(x, out, (x == low) | (x == high), lambda: x)


_clip = Clip(
    "clip",
    lambda x, low, high: np.clip(x, low, high),
    _clip_slope,
    depends=lambda at, g, needed, operands, out, thorough: operands[0] == out,
)
_MANY = 1024


@composite(np.clip, sample=lambda f, draw: f(draw.array((2, 3)), draw.pick(None, -1.0), draw.array((3,), 0, 1)))
def clip(
    a: Array,
    a_min: Operand | None = None,
    a_max: Operand | None = None,
    out: None = None,
    *,
    min: Operand | None = None,
    max: Operand | None = None,
    dtype: Any = None,
) -> Array:
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    if a.size > _MANY and a.dtype == float and {type(low), type(high)} <= {int, float} and low < high:  # type: ignore[operator]
        a = _clip(a, low=low, high=high)
    else:
        a = cast(a, promoted(*[x for x in (a, low, high) if x is not None]))
        if a.dtype.kind in "iu":  # NumPy lets a Python bound lie beyond the range of the dtype.
            low = None if type(low) is int and low <= np.iinfo(a.dtype).min else low
            high = None if type(high) is int and high >= np.iinfo(a.dtype).max else high
        a = a if low is None else np.maximum(a, low)
        a = a if high is None else np.minimum(a, high)
    return a if dtype is None else cast(a, dtype)


@composite(np.round, np.around, sample=lambda f, draw: f(draw.array(complex=True), draw.pick(0, 1, -1)))
def rounded(a: Array, decimals: int = 0, out: None = None) -> Array:
    if decimals >= 0 and a.dtype.kind in "biu":
        return a
    if is_complex(a):
        return rounded(a.real, decimals) + 1j * rounded(a.imag, decimals)
    if decimals == 0:
        return np.rint(a)
    scale = 10.0 ** abs(int(decimals))
    return np.rint(a * scale) / scale if decimals > 0 else cast(np.rint(a / scale) * scale, a.dtype)


@composite(np.fix, sample=lambda f, draw: f(draw.array()))
def fix(x: Array, out: None = None) -> Array:
    return np.trunc(x)


@composite(np.angle, sample=lambda f, draw: f(draw.array(None, *POSITIVE, True), draw.pick(False, True)))
def angle(z: Array, deg: bool = False) -> Array:
    radians = np.arctan2(z.imag, z.real) if is_complex(z) else np.arctan2(0, stop_gradient(z))
    return radians * (180 / math.pi) if deg else radians


def _sample_not_finite(f: Any, draw: Any) -> Any:
    x = draw.array((4,), complex=True) + np.array([0, np.nan, np.inf, -np.inf], np.float32)
    return f(x, nan=1.0, posinf=2.0, neginf=-3.0)


@composite(np.nan_to_num, handles=True, sample=_sample_not_finite)
def nan_to_num(
    x: Array, copy: bool = True, nan: Operand = 0.0, posinf: Operand | None = None, neginf: Operand | None = None
) -> Array:
    if x.dtype.kind not in "fc":
        return x.copy() if copy else x
    limits = np.finfo(x.dtype)

    def clean(part: Array) -> Array:
        above = cast(limits.max if posinf is None else posinf, limits.dtype)
        below = cast(limits.min if neginf is None else neginf, limits.dtype)
        stand_in = select(np.isnan(part), cast(nan, limits.dtype), select(part > 0, above, below))
        return select(np.isfinite(part), part, stand_in)

    cleaned = clean(x.real) + 1j * clean(x.imag) if is_complex(x) else clean(x)
    if copy or not x.shape:
        return cleaned
    x[...] = cleaned
    return x


@composite(np.real_if_close, gives_array=True, handles=True, sample=lambda f, draw: f(draw.array((2,), complex=True)))
def real_if_close(a: Array, tol: float = 100) -> Array:
    if not is_complex(a):
        return a
    bound = tol * np.finfo(a.dtype).eps if tol > 1 else tol
    return real_part(a) if np.all(np.abs(imaginary_part(a)) < bound) else a


_SINC_SERIES = [(-1) ** k / math.factorial(2 * k + 1) for k in range(10)]


def _sinc_slope(x: Array, out: Array) -> Array:
    # The quotient cancels near 0, where the series is exact to rounding.
    near = np.abs(x) < 0.25
    turn, far = math.pi * select(near, x, 0), select(near, 1, x)
    square, series = turn * turn, 0.0
    for k in range(len(_SINC_SERIES) - 1, 0, -1):
        series = series * square + 2 * k * _SINC_SERIES[k]
    return select(near, math.pi * turn * series, (np.cos(math.pi * far) - out) / far)


class Sinc(Elementwise):
    @staticmethod
    def expand(x: Array) -> Array:
        turn = math.pi * select(x == 0, 1, x)
        return select(x == 0, 1, np.sin(turn) / turn)


sinc = Sinc("sinc", np.sinc, _sinc_slope)


@composite(np.sinc, sample=lambda f, draw: f(draw.array((4,), complex=True) * np.array([1, 1, 0.1, 0], np.float32)))
def cardinal_sine(x: Array) -> Array:
    return sinc(x)


@composite(np.i0, gives_array=True, sample=lambda f, draw: f(draw.array()))
def i0(x: Array) -> Array:
    return bessel(x if x.dtype.kind == "f" else cast(x, float), order=0)


def _evaluate_bessel(x: Any, order: int) -> Any:
    from scipy import special

    if order == 0:
        return np.i0(x)[()]
    return cast(special.i1(cast(x, float)) if order == 1 else special.iv(order, cast(x, float)), x.dtype)


def _bessel_slope(x: Array, _out: Any, order: int) -> Array:
    return bessel(x, order=1) if order == 0 else (bessel(x, order=order - 1) + bessel(x, order=order + 1)) / 2


bessel: Elementwise = Elementwise("bessel_i", _evaluate_bessel, _bessel_slope)


@composite(np.asarray_chkfinite, handles=True, sample=lambda f, draw: f(draw.array(complex=True)))
def asarray_chkfinite(a: Array, dtype: Any = None, order: Any = None) -> Array:
    if fails(np.all(np.isfinite(a))):
        raise ValueError("array must not contain infs or NaNs")
    return asarray(a, dtype, order)
