"""Exponential, trigonometric and elliptic integrals, hypergeometric functions, and Lambert's W."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from scipy import special
from scipy.special import ellipe, ellipeinc, ellipj, ellipk, ellipkinc, hyp2f1

from gradients.base.arithmetic import cast
from gradients.base.selection import where
from gradients.declare import composite, elementwise
from gradients.op import Rule
from gradients.private import private
from gradients.scipy_ops.special.extrapolation import EXTRAPOLATED, analytic
from gradients.scipy_ops.special.pieces import POSITIVE, UNIT, drawn, either, series, several_results
from gradients.traced import Array, Operand

_ufuncs = private("scipy.special._ufuncs")
_SINHC = [1 / math.factorial(2 * k + 1) for k in range(8)]
_LOG_RATIO = [-1 / (k + 1) for k in range(16)]


def _over_argument(function: Any, sign: int, x: Array) -> Array:
    """`sin(x) / x` or `sinh(x) / x`."""
    return either(np.abs(x) < 0.5, x, lambda x: series(sign * x * x, _SINHC), lambda x: function(x) / x, (0, 1))


def _spence_slope(x: Array, _out: Array) -> Array:
    return either(np.abs(x - 1) < 0.1, x, lambda x: series(1 - x, _LOG_RATIO), lambda x: np.log(x) / (1 - x), (1, 2))


def _ellipk_slope(m: Array) -> Array:
    def direct(m: Array) -> Array:
        return (ellipe(m) / (1 - m) - ellipk(m)) / (2 * m)

    return either(np.abs(m) < 0.25, m, lambda m: np.pi / 8 * hyp2f1(1.5, 1.5, 2.0, m), direct, (0, 0.5))


def _ellipe_slope(m: Array) -> Array:
    def direct(m: Array) -> Array:
        return (ellipe(m) - ellipk(m)) / (2 * m)

    return either(np.abs(m) < 0.25, m, lambda m: -np.pi / 8 * hyp2f1(0.5, 1.5, 2.0, m), direct, (0, 0.5))


def _delta(phi: Operand, m: Operand) -> Array:
    return np.sqrt(1 - m * np.square(np.sin(phi)))


def _ellipeinc_in_m(phi: Operand, m: Operand) -> Array:
    """`(E - F) / (2 m)`. Near 0 it is a series in `m`, whose terms are integrals of even powers of the sine."""
    near = np.abs(m) < 0.01
    sine, cosine, moment, terms = np.sin(phi), np.cos(phi), phi, []
    for k in range(1, 9):
        moment = ((2 * k - 1) * moment - sine ** (2 * k - 1) * cosine) / (2 * k)
        terms.append(-math.comb(2 * k - 2, k - 1) / 4 ** (k - 1) / 2 * moment)
    away = where(near, 0.5, m)
    return where(near, series(m, terms), (ellipeinc(phi, away) - ellipkinc(phi, away)) / (2 * away))


def _ellipkinc_in_m(phi: Operand, m: Operand) -> Array:
    edge = np.sin(2 * phi) / (2 * _delta(phi, m))
    return (2 * _ellipeinc_in_m(phi, m) + ellipkinc(phi, m) - edge) / (2 * (1 - m))


def _amplitude_in_m(u: Operand, m: Operand) -> Array:
    _, _, dn, phi = ellipj(u, m)
    return -dn * _ellipkinc_in_m(phi, m)


def _dn_in_m(u: Operand, m: Operand, out: Array) -> Array:
    sn, cn, _, _ = ellipj(u, m)
    return -sn * (sn / 2 + m * cn * _amplitude_in_m(u, m)) / out


elementwise(special.exp1, lambda x, _out: -np.exp(-x) / x, domain=POSITIVE, complex=True)
elementwise(special.expi, lambda x, _out: np.exp(x) / x, domain=POSITIVE, complex=True)
elementwise(
    special.expn,
    None,
    lambda n, x, _out: either(
        (n < 1) & (x == x),
        x,
        lambda x: -np.exp(-x) * (1 + x) / (x * x),
        lambda x: -special.expn(np.maximum(n - 1, 0), x),
        (1, 1),
    ),
    sample=drawn([0, 1, 3, np.arange(3)], POSITIVE),
)
elementwise(special.spence, _spence_slope, domain=(0.7, 1.4), complex=True)
several_results(
    special.sici,
    {"si": [lambda x, _out: _over_argument(np.sin, -1, x)], "ci": [lambda x, _out: np.cos(x) / x]},
    drawn((0.2, 2), complex=True),
)
several_results(
    special.shichi,
    {"shi": [lambda x, _out: _over_argument(np.sinh, 1, x)], "chi": [lambda x, _out: np.cosh(x) / x]},
    drawn((0.2, 2), complex=True),
)

elementwise(ellipk, lambda m, _out: _ellipk_slope(m), domain=(-0.8, 0.8))
elementwise(ellipe, lambda m, _out: _ellipe_slope(m), domain=(-0.8, 0.8))
elementwise(
    special.ellipkm1,
    lambda p, _out: either(
        p < 0.5,
        p,
        lambda p: (special.ellipkm1(p) - ellipe(1 - p) / p) / (2 * (1 - p)),
        lambda p: -_ellipk_slope(1 - p),
        (0.25, 1),
    ),
    domain=(0.2, 1.5),
)
elementwise(
    ellipkinc,
    lambda phi, m, _out: 1 / _delta(phi, m),
    lambda phi, m, _out: _ellipkinc_in_m(phi, m),
    domain=[(-3, 3), UNIT],
)
elementwise(
    ellipeinc,
    lambda phi, m, _out: _delta(phi, m),
    lambda phi, m, _out: _ellipeinc_in_m(phi, m),
    domain=[(-3, 3), UNIT],
)
several_results(
    ellipj,
    {
        "sn": [
            lambda u, m, _out: ellipj(u, m)[1] * ellipj(u, m)[2],
            lambda u, m, _out: ellipj(u, m)[1] * _amplitude_in_m(u, m),
        ],
        "cn": [
            lambda u, m, _out: -ellipj(u, m)[0] * ellipj(u, m)[2],
            lambda u, m, _out: -ellipj(u, m)[0] * _amplitude_in_m(u, m),
        ],
        "dn": [lambda u, m, _out: -m * ellipj(u, m)[0] * ellipj(u, m)[1], _dn_in_m],
        "ph": [lambda u, m, _out: ellipj(u, m)[2], lambda u, m, _out: _amplitude_in_m(u, m)],
    },
    drawn((-2, 2), (0.2, 0.8)),
)


def _hypergeometric(function: Any, slope: Rule, span: tuple[float, float], *spans: tuple[float, float]) -> None:
    """It has a closed `slope` in its argument alone. A parameter of -2 makes it a polynomial."""

    def sample(f: Any, draw: Any) -> Any:
        first = [-2.0] if len(spans) > 1 else [0.5]
        fixed = drawn(first, *[[high] for _, high in spans[1:]], span, complex=function is not special.hyperu)
        return drawn(*spans, span)(f, draw), fixed(f, draw)

    analytic(function, *[EXTRAPOLATED] * len(spans), slope, sample=sample)


_hypergeometric(special.hyp0f1, lambda b, x, _out: special.hyp0f1(b + 1, x) / b, (-2, 2), POSITIVE)
_hypergeometric(
    special.hyp1f1, lambda a, b, x, _out: a / b * special.hyp1f1(a + 1, b + 1, x), (-2, 2), (-2, 2), POSITIVE
)
_hypergeometric(
    hyp2f1,
    lambda a, b, c, x, _out: a * b / c * hyp2f1(a + 1, b + 1, c + 1, x),
    (-0.6, 0.6),
    (-2, 2),
    POSITIVE,
    POSITIVE,
)
_hypergeometric(
    special.hyperu, lambda a, b, x, _out: -a * special.hyperu(a + 1, b + 1, x), POSITIVE, POSITIVE, (1.2, 1.4)
)

_carlson_d = special.elliprd
elementwise(
    special.elliprf,
    lambda x, y, z, _out: -_carlson_d(y, z, x) / 6,
    lambda x, y, z, _out: -_carlson_d(z, x, y) / 6,
    lambda x, y, z, _out: -_carlson_d(x, y, z) / 6,
    domain=POSITIVE,
)
for _function, _count in (
    (special.elliprc, 2),
    (special.agm, 2),
    (_carlson_d, 3),
    (special.elliprg, 3),
    (special.elliprj, 4),
):
    analytic(_function, *[EXTRAPOLATED] * _count, domain=POSITIVE)
analytic(_ufuncs._scaled_exp1, EXTRAPOLATED, domain=POSITIVE)

# out / (z * (1 + out)) is the same, but 0 / 0 at z = 0.
_lambertw = elementwise(
    _ufuncs._lambertw, lambda _z, _k, _tol, out: np.exp(-out) / (1 + out), 0, 0, sample=drawn(POSITIVE, 0, 1e-12)
)
elementwise(special.wrightomega, lambda _x, out: out / (1 + out), complex=True)


@composite(special.lambertw, sample=drawn(POSITIVE, [0, -1], complex=True))
def lambertw(z: Operand, k: Array = 0, tol: float = 1e-8) -> Array:
    return _lambertw(z, cast(k, np.long), tol)
