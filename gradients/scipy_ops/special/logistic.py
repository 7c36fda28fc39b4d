"""Logistic functions, entropies, losses, power transforms, and sums of exponentials."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from scipy import special
from scipy.special import expit, exprel

from gradients.base.arithmetic import cast, stop_gradient
from gradients.base.selection import where
from gradients.base.smooth import tanh_slope
from gradients.declare import alias, composite, elementwise
from gradients.private import private
from gradients.scipy_ops.special.pieces import POSITIVE, UNIT, drawn, either, ratio, series
from gradients.traced import Array, Operand, is_complex, may_vary

_ufuncs = private("scipy.special._ufuncs")
_EXPREL_SLOPE = [(k + 1) / math.factorial(k + 2) for k in range(14)]


def _exprel_slope(x: Array) -> Array:
    return either(np.abs(x) < 0.4, x, lambda x: series(x, _EXPREL_SLOPE), lambda x: (np.exp(x) - exprel(x)) / x, (0, 1))


def boxcox_in_power(logarithm: Array, power: Operand) -> Array:
    at_zero = np.isinf(logarithm) & (power > 0)  # There the transform is -1 / power.
    logarithm = where(at_zero, 0, logarithm)
    return where(at_zero, where(at_zero, power, 1) ** -2.0, logarithm * logarithm * _exprel_slope(power * logarithm))


def _inverse_in_power(y: Operand, power: Operand, logarithm: Array) -> Array:
    return -np.exp(logarithm) * boxcox_in_power(logarithm, power) / (1 + power * y)


def _log_ratio(x: Operand, y: Operand) -> Array:
    return np.log(x) - np.log(y)  # x / y may overflow.


def _in_weight(position: int, *operands: Operand) -> bool:
    """For `overflows`: in `x * log(y)` at `y = 0`, the slope in `x` is infinite all around, and that in `y` a pole."""
    return position == 0


def _pseudo_huber_in_delta(delta: Operand, r: Operand, _out: Array) -> Array:
    radius = np.hypot(delta, r)
    return np.square(r * (r / (radius + delta))) / radius


# out * (1 - out) is 0 from x = 37 on, where the slope is still 1e-16.
elementwise(expit, lambda x, out: tanh_slope(x / 2, out) / 4 if may_vary(x) else out * expit(-x))
elementwise(special.log_expit, lambda x, _out: expit(-x))
elementwise(special.logit, lambda x, _out: 1 / (x * (1 - x)), domain=UNIT)
elementwise(exprel, lambda x, _out: _exprel_slope(x))
elementwise(special.exp2, lambda _x, out: out * math.log(2))
elementwise(special.exp10, lambda _x, out: out * math.log(10))
elementwise(special.cosm1, lambda x, _out: -np.sin(x))
elementwise(_ufuncs._log1mexp, lambda x, _out: -1 / np.expm1(-x), domain=(-3, -0.3))
elementwise(_ufuncs._log1pmx, lambda x, _out: -x / (1 + x), domain=(-0.5, 2))
elementwise(special.sindg, lambda x, _out: special.cosdg(x) * (np.pi / 180))
elementwise(special.cosdg, lambda x, _out: special.sindg(x) * (-np.pi / 180))
elementwise(special.tandg, lambda _x, out: (1 + out * out) * (np.pi / 180))
elementwise(special.cotdg, lambda _x, out: (1 + out * out) * (-np.pi / 180), domain=(20, 70))
elementwise(
    special.powm1, lambda x, y, _out: y * x ** (y - 1), lambda x, y, _out: special.xlogy(x**y, x), domain=POSITIVE
)
for _name in ("log1p", "expm1", "cbrt"):
    alias(getattr(np, _name), getattr(special, _name))
alias(np.rint, special.round)

elementwise(
    special.xlogy,
    lambda _x, y, _out: np.log(y),
    lambda x, y, _out: ratio(x, y),
    domain=POSITIVE,
    complex=True,
    overflows=_in_weight,
)
elementwise(
    special.xlog1py,
    lambda _x, y, _out: np.log1p(y),
    lambda x, y, _out: ratio(x, 1 + y),
    domain=POSITIVE,
    overflows=_in_weight,
)
elementwise(special.entr, lambda x, _out: -1 - np.log(x), domain=POSITIVE)
elementwise(special.rel_entr, lambda x, y, _out: _log_ratio(x, y) + 1, lambda x, y, _out: -ratio(x, y), domain=POSITIVE)
elementwise(special.kl_div, lambda x, y, _out: _log_ratio(x, y), lambda x, y, _out: 1 - ratio(x, y), domain=POSITIVE)
elementwise(
    special.huber,
    lambda delta, r, _out: where(np.abs(r) <= delta, 0, np.abs(r) - delta),
    lambda delta, r, _out: where(np.abs(r) <= delta, r, delta * np.sign(r)),
    domain=[POSITIVE, (-3, 3)],
)
elementwise(
    special.pseudo_huber,
    _pseudo_huber_in_delta,
    lambda delta, r, _out: delta * (r / np.hypot(delta, r)),
    domain=[POSITIVE, (-3, 3)],
)
elementwise(
    special.boxcox,
    lambda x, power, _out: x ** (power - 1),
    lambda x, power, _out: boxcox_in_power(np.log(x), power),
    domain=[POSITIVE, (-2, 2)],
)
elementwise(
    special.boxcox1p,
    lambda x, power, _out: (1 + x) ** (power - 1),
    lambda x, power, _out: boxcox_in_power(np.log1p(x), power),
    domain=[POSITIVE, (-2, 2)],
)
elementwise(
    special.inv_boxcox,
    lambda y, power, out: out / (1 + power * y),
    lambda y, power, out: _inverse_in_power(y, power, np.log(out)),
    domain=[(-0.5, 0.5), (-1, 1)],
)
elementwise(
    special.inv_boxcox1p,
    lambda y, power, out: (1 + out) / (1 + power * y),
    lambda y, power, out: _inverse_in_power(y, power, np.log1p(out)),
    domain=[(-0.5, 0.5), (-1, 1)],
)


@composite(special.softplus, sample=drawn((-3, 3)))
def softplus(x: Operand) -> Array:
    return np.logaddexp(0, x)


def _shift(x: Array, axis: Any) -> Array:
    """The largest real part along `axis`, or 0 where that is not finite. It cancels, so it takes no gradient."""
    top = np.max(np.real(stop_gradient(x)), axis, keepdims=True)
    return where(np.isfinite(top), top, 0)


def _below_top(x: Array, top: Array, axis: Any) -> Array:
    """`x - top`, where a lone largest entry stands for `top`. Its gradient is then minus the sum of the others',
    which keeps its digits when that entry has all the weight."""
    largest = (x == top) & np.isfinite(top)
    alone = np.sum(largest, axis, keepdims=True) == 1
    pivot = where(alone, np.sum(where(largest, x, 0), axis, keepdims=True), top)
    return where(largest & alone, 0, x - pivot)


def _sample_axes(f: Any, draw: Any) -> Any:
    return f(draw.array((2, 3)), draw.pick(None, 0, -1, (0, 1)))


def _sample_logsumexp(f: Any, draw: Any) -> Any:
    x, weights = draw.array((2, 3), complex=True), draw.array((3,), 0.3, 2)
    signed = f(x, 1, weights * np.array([1, -20, 1], np.float32), return_sign=True)
    return _sample_axes(f, draw), f(x, draw.axis(2), weights, draw.pick(False, True)), signed


@composite(special.logsumexp, sample=_sample_logsumexp)
def logsumexp(
    a: Operand, axis: Any = None, b: Operand | None = None, keepdims: bool = False, return_sign: bool = False
) -> Any:
    a = cast(a, np.result_type(a, 1.0 if b is None else b, 1.0))
    a = a if a.shape else a.reshape(1)
    if b is not None:
        a = np.broadcast_to(a, np.broadcast_shapes(a.shape, np.shape(b)))
    if not a.size:
        return special.logsumexp(np.empty(a.shape, a.dtype), axis, None, keepdims, return_sign)
    shift = _shift(a if b is None else where(b == 0, -np.inf, a), axis)
    shifted = a - shift
    with np.errstate(over="ignore", invalid="ignore"):
        if b is None and not is_complex(a):
            # The largest term is exactly 1. Leaving it out of the sum keeps the digits of a result near 0.
            largest = shifted == 0
            count = cast(np.sum(largest, axis, keepdims=True), a.dtype)
            rest = np.sum(np.exp(shifted) - largest, axis, keepdims=True) + (count - 1)
            empty = rest == -1
            out = np.log1p(where(empty, 0, rest))
            sign = np.sign(stop_gradient(rest) + 1) if return_sign else None
        else:
            terms = (
                np.exp(shifted) if b is None else b * np.exp(where((b == 0) & np.isinf(np.exp(shifted)), 0, shifted))
            )
            total = np.sum(terms, axis, keepdims=True)
            empty = total == 0
            out = np.log(where(empty, 1, np.abs(total) if return_sign else total))
            sign = np.sign(total) if return_sign else None
    out = where(empty, -np.inf, out + shift)
    results = [x if keepdims else np.squeeze(x, axis)[()] for x in ([out] if sign is None else [out, sign])]
    return tuple(results) if return_sign else results[0]


@composite(special.softmax, sample=_sample_axes)
def softmax(x: Array, axis: Any = None) -> Array:
    terms = np.exp(_below_top(x, np.max(stop_gradient(x), axis, keepdims=True), axis))
    return terms / np.sum(terms, axis, keepdims=True)


@composite(special.log_softmax, sample=_sample_axes)
def log_softmax(x: Array, axis: Any = None) -> Array:
    shifted = _below_top(x, _shift(x, axis), axis)
    with np.errstate(divide="ignore"):
        return shifted - np.log(np.sum(np.exp(shifted), axis, keepdims=True))
