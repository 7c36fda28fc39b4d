"""The value of each elementwise op as a SymPy expression, by the op's name. No derivative is written here."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np
import sympy as sp
from sympy import I, exp, log, pi, sqrt
from sympy.logic.boolalg import Boolean

_FACTORS = [
    (float(factor), factor)
    for base in (pi, pi**2, sqrt(pi), sqrt(2), sqrt(2 * pi), sqrt(3), log(2), log(10), sp.E, pi / 180, log(2 * pi))
    for factor in (base, 1 / base)
]
_SIMPLE = 16


def number(value: Any) -> Any:
    """A constant. A float that is a simple fraction, or one times pi, log(2) or the like, is written exactly."""
    if isinstance(value, bool | np.bool_):
        return sp.true if value else sp.false
    if isinstance(value, complex | np.complexfloating):
        return number(value.real) + I * number(value.imag)
    if not math.isfinite(value):
        return sp.nan if math.isnan(value) else sp.oo if value > 0 else -sp.oo
    if isinstance(value, int | np.integer) or (value == int(value) and abs(value) < 1e15):
        return sp.Integer(int(value))
    value = float(str(value))  # A float32 0.1 is meant as 0.1.
    for size, factor in [(1.0, sp.S.One), *_FACTORS]:
        ratio = Fraction(max(min(value / size, 1e6), -1e6)).limit_denominator(_SIMPLE)
        if abs(ratio.numerator) <= _SIMPLE and math.isclose(ratio * size, value, rel_tol=0 if size == 1 else 5e-16):
            return sp.Rational(ratio) * factor
    return sp.Float(value)


def is_truth(x: Any) -> bool:
    return isinstance(x, Boolean) and not isinstance(x, sp.Expr)


def as_truth(x: Any) -> Any:
    return x if is_truth(x) else sp.Ne(x, 0)


def as_number(x: Any) -> Any:
    return where(x, sp.S.One, sp.S.Zero) if is_truth(x) else x


def where(condition: Any, x: Any, y: Any) -> Any:
    condition = as_truth(condition)
    if is_truth(x) and is_truth(y):
        return sp.Or(condition & x, ~condition & y)
    return sp.Piecewise((as_number(x), condition), (as_number(y), True))


def _truncated(x: Any) -> Any:
    return sp.sign(x) * sp.floor(abs(x))


def _rounded(x: Any) -> Any:
    nearest = sp.floor(x + sp.S.Half)
    return where(sp.Eq(sp.Mod(x, 2), sp.S.Half), nearest - 1, nearest)


def _normal(x: Any) -> Any:
    return sp.erfc(-x / sqrt(2)) / 2


def _lower_gamma(a: Any, x: Any) -> Any:
    return sp.lowergamma(a, x) / sp.gamma(a)


def _box_cox(x: Any, power: Any) -> Any:
    return where(sp.Eq(power, 0), log(x), (x**power - 1) / power)


def _inverse_box_cox(y: Any, power: Any) -> Any:
    return where(sp.Eq(power, 0), exp(y), (1 + power * y) ** (1 / power))


def _faddeeva(z: Any) -> Any:
    return exp(-(z**2)) * sp.erfc(-I * z)


def _owens_t(h: Any, a: Any) -> Any:
    t = sp.Dummy("t", real=True)
    return sp.Integral(exp(-(h**2) * (1 + t**2) / 2) / (1 + t**2), (t, 0, a)) / (2 * pi)


ON_TRUTHS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("logical_and", "bitwise_and", "multiply", "minimum"), sp.And),
    **dict.fromkeys(("logical_or", "bitwise_or", "add", "maximum"), sp.Or),
    **dict.fromkeys(("logical_xor", "bitwise_xor"), sp.Xor),
    **dict.fromkeys(("logical_not", "invert"), sp.Not),
}
"""What ops with a boolean result do to booleans."""

SAME: dict[str, Any] = {
    **{name: getattr(sp, name) for name in ("exp", "log", "sin", "cos", "tan", "sinh", "cosh", "tanh", "sign")},
    **{f"arc{name}": getattr(sp, f"a{name}") for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
    **{name: getattr(sp, name) for name in ("floor", "conjugate", "erf", "erfc", "erfi", "erfinv", "erfcinv", "gamma")},
    **{"absolute": sp.Abs, "real": sp.re, "imag": sp.im, "ceil": sp.ceiling, "remainder": sp.Mod},
    **{"less": sp.Lt, "less_equal": sp.Le, "greater": sp.Gt, "greater_equal": sp.Ge},
    **{"equal": sp.Eq, "not_equal": sp.Ne, "beta": sp.beta, "binom": sp.binomial, "poch": sp.RisingFactorial},
    **{"jv": sp.besselj, "yv": sp.bessely, "iv": sp.besseli, "kv": sp.besselk, "expi": sp.Ei},
    **{"hankel1": sp.hankel1, "hankel2": sp.hankel2, "spherical_jn": sp.jn, "spherical_yn": sp.yn},
    **{"ellipk": sp.elliptic_k, "ellipkinc": sp.elliptic_f},
    **{"eval_legendre": sp.legendre, "eval_chebyt": sp.chebyshevt, "eval_chebyu": sp.chebyshevu},
    **{"eval_hermite": sp.hermite, "eval_hermitenorm": sp.hermite_prob, "eval_laguerre": sp.laguerre},
    **{"eval_genlaguerre": sp.assoc_laguerre, "eval_gegenbauer": sp.gegenbauer, "eval_jacobi": sp.jacobi},
}
"""The functions of NumPy and `scipy.special` that are one function of SymPy's, with the same arguments."""

FORMULAS: dict[str, Callable[..., Any]] = {
    **SAME,
    **dict.fromkeys(("positive", "stop_gradient"), lambda x: x),
    **dict.fromkeys(("maximum", "fmax"), sp.Max),
    **dict.fromkeys(("minimum", "fmin"), sp.Min),
    **dict.fromkeys(("ellipe", "ellipeinc"), sp.elliptic_e),
    # Symbols stand for finite numbers.
    "isnan": lambda x: sp.sympify(x is sp.nan),
    "isinf": lambda x: sp.sympify(x.is_infinite is True),
    "isfinite": lambda x: sp.sympify(x is not sp.nan and not x.is_infinite),
    "kink": lambda value, x, at: value,
    "sech_squared": lambda x: 1 - sp.tanh(x) ** 2,
    "where": where,
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "power": operator.pow,
    "negative": operator.neg,
    "square": lambda x: x**2,
    "reciprocal": lambda x: 1 / x,
    "sqrt": sqrt,
    "cbrt": lambda x: sp.real_root(x, 3),
    "fabs": sp.Abs,
    "signbit": lambda x: x < 0,
    "trunc": _truncated,
    "rint": _rounded,
    "floor_divide": lambda x, y: sp.floor(x / y),
    "fmod": lambda x, y: x - y * _truncated(x / y),
    "copysign": lambda x, y: where(y < 0, -abs(x), abs(x)),
    "heaviside": sp.Heaviside,
    "ldexp": lambda x, n: x * 2**n,
    "hypot": lambda x, y: sqrt(x**2 + y**2),
    "exp2": lambda x: 2**x,
    "exp10": lambda x: 10**x,
    "expm1": lambda x: exp(x) - 1,
    "exprel": lambda x: where(sp.Eq(x, 0), sp.S.One, (exp(x) - 1) / x),
    "powm1": lambda x, y: x**y - 1,
    "log2": lambda x: log(x, 2),
    "log10": lambda x: log(x, 10),
    "log1p": lambda x: log(1 + x),
    "_log1pmx": lambda x: log(1 + x) - x,
    "_log1mexp": lambda x: log(1 - exp(x)),
    "logaddexp": lambda x, y: log(exp(x) + exp(y)),
    "logaddexp2": lambda x, y: log(2**x + 2**y, 2),
    "sinc": lambda x: sp.sinc(pi * x),
    "cosm1": lambda x: sp.cos(x) - 1,
    "sindg": lambda x: sp.sin(pi * x / 180),
    "cosdg": lambda x: sp.cos(pi * x / 180),
    "tandg": lambda x: sp.tan(pi * x / 180),
    "cotdg": lambda x: sp.cot(pi * x / 180),
    "expit": lambda x: 1 / (1 + exp(-x)),
    "log_expit": lambda x: -log(1 + exp(-x)),
    "logit": lambda x: log(x / (1 - x)),
    "xlogy": lambda x, y: where(sp.Eq(x, 0), sp.S.Zero, x * log(y)),
    "xlog1py": lambda x, y: where(sp.Eq(x, 0), sp.S.Zero, x * log(1 + y)),
    "entr": lambda x: -x * log(x),
    "rel_entr": lambda x, y: x * log(x / y),
    "kl_div": lambda x, y: x * log(x / y) - x + y,
    "huber": lambda delta, r: where(abs(r) <= delta, r**2 / 2, delta * (abs(r) - delta / 2)),
    "pseudo_huber": lambda delta, r: delta**2 * (sqrt(1 + (r / delta) ** 2) - 1),
    "boxcox": _box_cox,
    "boxcox1p": lambda x, power: _box_cox(1 + x, power),
    "inv_boxcox": _inverse_box_cox,
    "inv_boxcox1p": lambda y, power: _inverse_box_cox(y, power) - 1,
    "erfcinv": lambda x: sp.erfinv(1 - x),  # SymPy cannot evaluate its own erfcinv.
    "poch": lambda x, m: sp.gamma(x + m) / sp.gamma(x),
    "erfcx": lambda x: exp(x**2) * sp.erfc(x),
    "wofz": _faddeeva,
    "dawsn": lambda x: sqrt(pi) / 2 * exp(-(x**2)) * sp.erfi(x),
    "ndtr": _normal,
    "log_ndtr": lambda x: log(_normal(x)),
    "ndtri": lambda p: sqrt(2) * sp.erfinv(2 * p - 1),
    "ndtri_exp": lambda y: sqrt(2) * sp.erfinv(2 * exp(y) - 1),
    "owens_t": _owens_t,
    "fresnel_s": sp.fresnels,
    "fresnel_c": sp.fresnelc,
    "gammaln": sp.loggamma,
    "loggamma": sp.loggamma,
    "gammasgn": lambda x: sp.sign(sp.gamma(x)),
    "rgamma": lambda x: 1 / sp.gamma(x),
    "psi": lambda x: sp.polygamma(0, x),
    "_zeta": sp.zeta,
    "betaln": lambda a, b: sp.loggamma(a) + sp.loggamma(b) - sp.loggamma(a + b),
    "gammainc": _lower_gamma,
    "gammaincc": lambda a, x: sp.uppergamma(a, x) / sp.gamma(a),
    "betainc": lambda a, b, x: sp.betainc_regularized(a, b, 0, x),
    "betaincc": lambda a, b, x: sp.betainc_regularized(a, b, x, 1),
    "exp1": sp.E1,
    "expn": sp.expint,
    "sici_si": sp.Si,
    "sici_ci": sp.Ci,
    "shichi_shi": sp.Shi,
    "shichi_chi": sp.Chi,
    "spence": lambda z: sp.polylog(2, 1 - z),
    "_lambertw": lambda z, branch, tolerance: sp.LambertW(z, branch),
    "wrightomega": lambda x: sp.LambertW(exp(x)),
    "ellipkm1": lambda p: sp.elliptic_k(1 - p),
    "hyp0f1": lambda b, z: sp.hyper([], [b], z),
    "hyp1f1": lambda a, b, z: sp.hyper([a], [b], z),
    "hyp2f1": lambda a, b, c, z: sp.hyper([a, b], [c], z),
    "eval_sh_legendre": lambda n, x: sp.legendre(n, 2 * x - 1),
    "airy_ai": sp.airyai,
    "airy_aip": sp.airyaiprime,
    "airy_bi": sp.airybi,
    "airy_bip": sp.airybiprime,
    "lpmv": lambda m, n, x: sp.assoc_legendre(n, m, x),
    "yn": sp.bessely,
    "kn": sp.besselk,
    "ive": lambda v, x: sp.besseli(v, x) * exp(-abs(sp.re(x))),
    "kve": lambda v, x: sp.besselk(v, x) * exp(x),
    "spherical_in": lambda n, z: sqrt(pi / (2 * z)) * sp.besseli(n + sp.S.Half, z),
    "spherical_kn": lambda n, z: sqrt(pi / (2 * z)) * sp.besselk(n + sp.S.Half, z),
}


def _of_order(general: Callable[..., Any], order: int) -> Callable[[Any], Any]:
    return lambda x: general(order, x)


for _order in (0, 1):
    FORMULAS |= {f"{letter}{_order}": _of_order(FORMULAS[f"{letter}v"], _order) for letter in "jyik"}
    FORMULAS |= {f"{letter}{_order}e": _of_order(FORMULAS[f"{letter}ve"], _order) for letter in "ik"}
