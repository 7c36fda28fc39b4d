"""NumPy's real, integer and boolean ufuncs, spelled in the few scalar functions that the back end knows."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from autodiff.compiler.front.algebra import COMPARISONS, apply, cast, for_dtype, integer_power, is_nan
from autodiff.compiler.front.terms import BOOL, Term
from autodiff.compiler.front.views import uniform
from autodiff.compiler.native.library import Library
from autodiff.compiler.native.special import BERNOULLI

add, subtract, multiply, divide, negative = (
    partial(apply, name) for name in ("add", "subtract", "multiply", "divide", "negative")
)
where, equal, not_equal, less, greater = (
    partial(apply, name) for name in ("where", "equal", "not_equal", "less", "greater")
)
both, either = partial(apply, "bitwise_and"), partial(apply, "bitwise_or")


class NoKernel(Exception):
    """The op, or this use of it, is left to its own `evaluate`."""


def absolute(x: Term) -> Term:
    if x.dtype.kind == "i":
        return where(less(x, 0), negative(x), x)
    return apply("absolute", x) if x.dtype.kind == "f" else x


def _signs_differ(rest: Term, y: Term) -> Term:
    return both(not_equal(rest, 0), not_equal(less(rest, 0), less(y, 0)))


def _integer_floor_divide(x: Term, y: Term) -> Term:
    quotient = apply("quotient", x, y)
    rounded_up = _signs_differ(subtract(x, multiply(quotient, y)), y)
    return where(equal(y, 0), 0, subtract(quotient, cast(rounded_up, x.dtype)))


def _integer_power(x: Term, y: Term) -> Term:
    exponent = uniform(y)
    if exponent is None or exponent < 0:
        raise NoKernel
    return integer_power(x, int(exponent))


def _remainder(x: Term, y: Term) -> Term:
    rest = apply("fmod", x, y)
    return where(equal(rest, 0), apply("copysign", 0, y), where(_signs_differ(rest, y), add(rest, y), rest))


def _floor_divide(x: Term, y: Term) -> Term:
    rest, ratio = apply("fmod", x, y), divide(x, y)
    whole = apply("rint", subtract(divide(subtract(x, rest), y), cast(_signs_differ(rest, y), x.dtype)))
    return where(equal(y, 0), ratio, where(equal(whole, 0), apply("copysign", 0, ratio), whole))


def trigamma(x: Term) -> Term:
    """For positive `x`: ten steps of the recurrence, then the asymptotic series."""
    inverse = divide(1, add(x, 10))
    square = multiply(inverse, inverse)
    series = multiply(square, BERNOULLI[-1])
    for coefficient in reversed(BERNOULLI[:-1]):
        series = multiply(add(series, coefficient), square)
    total = add(multiply(add(series, 1), inverse), multiply(square, 0.5))
    for step in reversed(range(10)):
        total = add(total, integer_power(divide(1, add(x, step)), 2))
    return total


def _logical(name: str) -> Callable[..., Term]:
    return lambda *operands: apply(name, *(cast(x, BOOL) for x in operands))


def _ignoring_nan(name: str) -> Callable[..., Term]:
    return lambda x, y: where(is_nan(x), y, where(is_nan(y), x, apply(for_dtype(name, x.dtype), x, y)))


Rules = dict[str, Callable[..., Term]]
_ANY_KIND: Rules = {
    **{name: partial(apply, name) for name in (*COMPARISONS, "subtract", "negative", "where")},
    **dict.fromkeys(("positive", "conjugate", "real"), lambda x: x),
    **{f"logical_{name}": _logical(f"bitwise_{name}") for name in ("and", "or", "xor")},
    "logical_not": _logical("invert"),
    "absolute": absolute,
    "square": lambda x: multiply(x, x),
    "isnan": is_nan,
    "fmax": _ignoring_nan("maximum"),
    "fmin": _ignoring_nan("minimum"),
}
_INTEGER: Rules = {
    **{name: partial(apply, name) for name in ("bitwise_and", "bitwise_or", "bitwise_xor", "invert")},
    **dict.fromkeys(("floor", "ceil", "trunc"), lambda x: x),
    "isinf": is_nan,
    "isfinite": lambda x: apply("invert", is_nan(x)),
    "sign": lambda x: subtract(cast(greater(x, 0), x.dtype), cast(less(x, 0), x.dtype)),
    "floor_divide": _integer_floor_divide,
    "remainder": lambda x, y: where(equal(y, 0), 0, subtract(x, multiply(_integer_floor_divide(x, y), y))),
    "power": _integer_power,
}
_FLOAT: Rules = {
    **{
        name: partial(apply, name)
        for name in ("divide", "sqrt", "floor", "ceil", "trunc", "rint", "copysign", "signbit")
    },
    **dict.fromkeys(("deg2rad", "radians"), lambda x: multiply(x, math.pi / 180)),
    **dict.fromkeys(("rad2deg", "degrees"), lambda x: multiply(x, 180 / math.pi)),
    "fabs": absolute,
    "reciprocal": lambda x: divide(1, x),
    "isinf": lambda x: equal(absolute(x), np.inf),
    "isfinite": lambda x: less(absolute(x), np.inf),
    "sign": lambda x: where(greater(x, 0), 1, where(less(x, 0), -1, add(x, 0.0))),
    "heaviside": lambda x, y: where(equal(x, 0), y, where(greater(x, 0), 1, where(less(x, 0), 0, x))),
    "float_power": partial(apply, "power"),
    "remainder": _remainder,
    "floor_divide": _floor_divide,
}


def real_function(name: str, operands: list[Term]) -> Term:
    """The ufunc `name` of operands that have its loop's dtypes."""
    dtype = operands[-1].dtype
    if name != "where" and any(x.dtype != dtype for x in operands):
        raise NoKernel
    if name in ("add", "multiply", "maximum", "minimum"):
        return apply(for_dtype(name, dtype), *operands)
    rule = _ANY_KIND.get(name) or (_FLOAT if dtype.kind == "f" else _INTEGER).get(name)
    if rule:
        return rule(*operands)
    if dtype.kind == "f" and Library.has_math(name):
        return apply(name, *operands)
    raise NoKernel
