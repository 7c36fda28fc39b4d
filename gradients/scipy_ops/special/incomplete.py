"""The regularised incomplete gamma and beta functions, with derivatives of any order in their shape parameters.

Such a derivative is the integral, up to `x`, of the same derivative of the density. Over the whole support that is
zero, so it is taken over the nearer tail, where little cancels, by a double-exponential rule in `log(t)` or `logit(t)`.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import special
from scipy.special import polygamma, xlog1py, xlogy

from gradients.base.selection import where
from gradients.declare import elementwise
from gradients.families import Elementwise
from gradients.scipy_ops.special.extrapolation import extrapolated
from gradients.scipy_ops.special.gamma import digamma_gap
from gradients.scipy_ops.special.pieces import POSITIVE, UNIT, quadrature
from gradients.traced import Array, Operand

Orders = tuple[int, ...]

_STEP = 0.1
_GRID = np.arange(-3.7, 22, _STEP)
_NODES = np.exp(_GRID - np.exp(-_GRID))
_WEIGHTS = _STEP * _NODES * (1 + np.exp(-_GRID))


def gamma_density(a: Operand, x: Operand) -> Array:
    return np.exp(xlogy(a - 1, x) - x - special.gammaln(a))


def beta_density(a: Operand, b: Operand, x: Operand) -> Array:
    return np.exp(xlogy(a - 1, x) + xlog1py(b - 1, -x) - special.betaln(a, b))


def _relative(of_logarithm: Callable[[Orders], Array], orders: Orders) -> Array:
    """A derivative of a function over the function itself, from the derivatives of its logarithm (Leibniz's rule)."""
    if not any(orders):
        return 1.0
    unit = [int(at == np.flatnonzero(orders)[0]) for at in range(len(orders))]
    rest = [order - one for order, one in zip(orders, unit)]
    return sum(
        math.prod(map(math.comb, rest, part))
        * of_logarithm(tuple(taken + one for taken, one in zip(part, unit)))
        * _relative(of_logarithm, tuple(order - taken for order, taken in zip(rest, part)))
        for part in itertools.product(*[range(order + 1) for order in rest])
    )


def _gamma_factor(a: Operand, log_t: Array, orders: Orders) -> Array:
    return _relative(lambda n: log_t - special.digamma(a) if n == (1,) else -polygamma(n[0] - 1, a), orders)


def _beta_factor(a: Operand, b: Operand, log_t: Array, log_rest: Array, orders: Orders) -> Array:
    def of_logarithm(n: Orders) -> Array:
        if sum(n) == 1:
            return log_t + digamma_gap(a, b) if n[0] else log_rest + digamma_gap(b, a)
        return polygamma(sum(n) - 1, a + b) - (0 if all(n) else polygamma(sum(n) - 1, a if n[0] else b))

    return _relative(of_logarithm, orders)


def _offsets(
    upper: np.ndarray, slope: np.ndarray, curvature: np.ndarray, decay: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Nodes, as offsets from the end of the range, and signed weights.

    The logarithm of the integrand has this `slope` and `curvature` at that end, and far from it falls by `decay`.
    """
    scale = np.where(upper, 1, -1) / np.maximum(np.abs(slope) + np.sqrt(curvature), 1)
    needed = ~(np.max(60 / np.minimum(decay, 1) / np.abs(scale)) < _NODES)
    return scale * _NODES[needed], -scale * _WEIGHTS[needed]


def _gamma_tail(a: np.ndarray, x: np.ndarray, orders: Orders) -> np.ndarray:
    offset, weights = _offsets(x > a + 1, a - x, x, a)
    mass = np.exp(a * (np.log(x) + offset) - x - special.gammaln(a) - x * np.expm1(offset))
    terms = weights * mass * _gamma_factor(a, np.log(x) + offset, orders)
    return np.where((x == 0) | (x == np.inf), 0, terms)


def _beta_tail(a: np.ndarray, b: np.ndarray, x: np.ndarray, orders: Orders) -> np.ndarray:
    offset, weights = _offsets(x > (a + 1) / (a + b + 2), a - (a + b) * x, (a + b) * x * (1 - x), np.minimum(a, b))
    logit = special.logit(x) + offset
    log_t, log_rest = special.log_expit(logit), special.log_expit(-logit)
    mass = np.exp(a * log_t + b * log_rest - special.betaln(a, b))
    return np.where((x == 0) | (x == 1), 0, weights * mass * _beta_factor(a, b, log_t, log_rest, orders))


def _steps(*operands: np.ndarray) -> list[np.ndarray]:
    spread = np.sqrt(np.maximum(np.min(operands[:-1], 0), 1))
    return [x / spread for x in operands]


def _beyond_quadrature(by_quadrature: Callable[..., Any], below: np.ufunc, above: np.ufunc) -> Callable[..., Any]:
    """For a shape that is tiny or huge the integrand cancels, and the smaller tail is differenced instead."""

    def evaluate(*operands: Any, orders: Orders) -> Any:
        arrays = np.broadcast_arrays(*operands)
        extreme = np.any([(shape < 1e-5) & (shape > 0) | (shape > 1e7) for shape in arrays[:-1]], 0)
        if not extreme.any():
            return by_quadrature(*operands, orders=orders)
        out = np.empty(extreme.shape, np.result_type(*operands, 1.0))
        if not extreme.all():
            out[~extreme] = by_quadrature(*[x[~extreme] for x in arrays], orders=orders)
        vectors = [x[extreme].astype(float) for x in arrays]
        with np.errstate(all="ignore"):
            lower, upper = (extrapolated(tail, vectors, (*orders, 0), _steps(*vectors)) for tail in (below, above))
        out[extreme] = np.where(below(*vectors) < 0.5, lower, -upper)
        return out[()]

    return evaluate


def _weighted(density: Array, factor: Array) -> Array:
    return density * where(density == 0, 0, factor)  # At the ends a logarithm in the factor is infinite.


gammainc_in_shape: Elementwise = Elementwise(
    "gammainc_in_shape",
    _beyond_quadrature(quadrature(_gamma_tail), special.gammainc, special.gammaincc),
    lambda a, x, _out, orders: gammainc_in_shape(a, x, orders=(orders[0] + 1,)),
    lambda a, x, _out, orders: _weighted(gamma_density(a, x), _gamma_factor(a, np.log(x), orders)),
)
betainc_in_shape: Elementwise = Elementwise(
    "betainc_in_shape",
    _beyond_quadrature(quadrature(_beta_tail), special.betainc, special.betaincc),
    lambda a, b, x, _out, orders: betainc_in_shape(a, b, x, orders=(orders[0] + 1, orders[1])),
    lambda a, b, x, _out, orders: betainc_in_shape(a, b, x, orders=(orders[0], orders[1] + 1)),
    lambda a, b, x, _out, orders: _weighted(beta_density(a, b, x), _beta_factor(a, b, np.log(x), np.log1p(-x), orders)),
)


def gamma_in_a(a: Operand, x: Operand) -> Array:
    return gammainc_in_shape(a, x, orders=(1,))


def beta_in_a(a: Operand, b: Operand, x: Operand) -> Array:
    return betainc_in_shape(a, b, x, orders=(1, 0))


def beta_in_b(a: Operand, b: Operand, x: Operand) -> Array:
    return betainc_in_shape(a, b, x, orders=(0, 1))


def _declare_gamma(function: Any, inverse: Any, sign: int) -> None:
    elementwise(
        function,
        lambda a, x, _out: sign * gamma_in_a(a, x),
        lambda a, x, _out: sign * gamma_density(a, x),
        domain=(0.4, 5),
    )
    elementwise(
        inverse,
        lambda a, _p, out: -gamma_in_a(a, out) / gamma_density(a, out),
        lambda a, _p, out: sign / gamma_density(a, out),
        domain=[POSITIVE, UNIT],
    )


def _declare_beta(function: Any, inverse: Any, sign: int) -> None:
    elementwise(
        function,
        lambda a, b, x, _out: sign * beta_in_a(a, b, x),
        lambda a, b, x, _out: sign * beta_in_b(a, b, x),
        lambda a, b, x, _out: sign * beta_density(a, b, x),
        domain=[POSITIVE, POSITIVE, UNIT],
    )
    elementwise(
        inverse,
        lambda a, b, _p, out: -beta_in_a(a, b, out) / beta_density(a, b, out),
        lambda a, b, _p, out: -beta_in_b(a, b, out) / beta_density(a, b, out),
        lambda a, b, _p, out: sign / beta_density(a, b, out),
        domain=[(0.8, 3), (0.8, 3), UNIT],
    )


_declare_gamma(special.gammainc, special.gammaincinv, 1)
_declare_gamma(special.gammaincc, special.gammainccinv, -1)
_declare_beta(special.betainc, special.betaincinv, 1)
_declare_beta(special.betaincc, special.betainccinv, -1)
