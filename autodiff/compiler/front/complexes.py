"""NumPy's complex ufuncs, spelled in real ones. The sign of a zero imaginary part picks the side of a branch cut."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from autodiff.compiler.front.algebra import apply
from autodiff.compiler.front.reals import (
    NoKernel,
    absolute,
    add,
    both,
    divide,
    either,
    equal,
    greater,
    less,
    multiply,
    real_function,
    subtract,
    where,
)
from autodiff.compiler.front.terms import Term
from autodiff.compiler.front.values import (
    Pair,
    Value,
    choose,
    conjugate,
    is_nought,
    magnitude,
    over,
    parts,
    times,
)
from autodiff.compiler.front.views import full, uniform

LARGEST_EXPANDED_POWER = 99  # as in NumPy


def _number(like: Pair, value: complex) -> Pair:
    table, dtype = like.real.scope.table, like.real.dtype
    return Pair(full(table, like.shape, value.real, dtype), full(table, like.shape, value.imag, dtype))


def _scaled(size: Term, factor: Term) -> Term:
    """`size * factor`, where a zero factor wins over an overflowed size."""
    return where(equal(factor, 0), factor, multiply(size, factor))


def _exp(x: Pair) -> Pair:
    size = add(x.real, 1) if is_nought(x.real) else apply("exp", x.real)
    return Pair(multiply(size, apply("cos", x.imag)), _scaled(size, apply("sin", x.imag)))


def _expm1(x: Pair) -> Pair:
    half = apply("sin", multiply(x.imag, 0.5))
    real = subtract(multiply(apply("expm1", x.real), apply("cos", x.imag)), multiply(multiply(half, half), 2))
    return Pair(real, _exp(x).imag)


def _wave(x: Pair, first: str, second: str) -> Pair:
    return Pair(
        _scaled(apply("cosh", x.imag), apply(first, x.real)), _scaled(apply("sinh", x.imag), apply(second, x.real))
    )


def _swapped(x: Pair) -> Pair:
    return Pair(x.imag, x.real)


def _tanh(x: Pair) -> Pair:
    """Kahan's formula. Past the limit the real part is 1 to the last digit, and the squares could overflow."""
    limit, size = 20, absolute(x.real)
    tangent, sine = apply("tan", x.imag), apply("sinh", apply("minimum", size, limit))
    secant, square = add(multiply(tangent, tangent), 1), multiply(sine, sine)
    bottom = add(multiply(secant, square), 1)
    real = divide(multiply(multiply(secant, sine), apply("sqrt", add(square, 1))), bottom)
    decay = apply("exp", multiply(apply("maximum", subtract(size, limit), 0), -2))
    return Pair(apply("copysign", real, x.real), multiply(divide(tangent, bottom), decay))


def _log(x: Pair, base: float = math.e) -> Pair:
    """Near the unit circle, the logarithm of a rounded magnitude would have no digits left."""
    large, small = (real_function(name, [*map(absolute, x)]) for name in ("maximum", "minimum"))
    near, ratio = both(greater(large, 0.5), less(large, 2)), where(equal(large, small), 1, divide(small, large))
    excess = add(multiply(subtract(large, 1), add(large, 1)), multiply(small, small))
    rest = multiply(apply("log1p", where(near, excess, multiply(ratio, ratio))), 0.5)
    real = add(apply("log", where(near, 1, large)), rest)
    return Pair(multiply(real, 1 / math.log(base)), multiply(apply("arctan2", x.imag, x.real), 1 / math.log(base)))


def _sqrt(x: Pair) -> Pair:
    huge, one = greater(add(*map(absolute, x)), 1), _number(x, 1).real
    a, b = (multiply(absolute(part), where(huge, multiply(one, 2.0**-3), 2.0**53)) for part in x)
    large = multiply(apply("sqrt", add(a, apply("hypot", a, b))), where(huge, multiply(one, 2), 2.0**-27))
    unbounded = equal(b, np.inf)
    small = where(either(equal(large, 0), unbounded), b, divide(absolute(x.imag), multiply(large, 2)))
    large, left = where(unbounded, b, large), less(x.real, 0)
    return Pair(where(left, small, large), apply("copysign", where(left, large, small), x.imag))


def _whole_power(x: Value, exponent: int) -> Value:
    if exponent == 1:
        return x
    half = _whole_power(x, exponent // 2)
    return times(times(half, half), x) if exponent % 2 else times(half, half)


def _power(x: Pair, y: Pair) -> Value:
    exponent: Any = uniform(y.real) if uniform(y.imag) == 0 else None
    if exponent == 0.5:
        return _sqrt(x)
    if exponent in range(1, LARGEST_EXPANDED_POWER + 1):
        return _whole_power(x, int(exponent))
    if exponent in range(-LARGEST_EXPANDED_POWER, 0):
        return over(_number(x, 1), _whole_power(x, -int(exponent)))
    at_zero = choose(greater(y.real, 0), _number(x, 0), _number(x, complex(np.nan, np.nan)))
    found = choose(both(*(equal(part, 0) for part in x)), at_zero, _exp(Pair(*parts(times(y, _log(x))))))
    return choose(both(*(equal(part, 0) for part in y)), _number(x, 1), found)


def _by_parts(name: str, join: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *values: join(*(real_function(name, list(terms)) for terms in zip(*values)))


_COMPLEX: dict[str, Callable[..., Value]] = {
    **{name: _by_parts(name, Pair) for name in ("add", "subtract", "negative", "positive", "rint")},
    **{name: _by_parts(name, either) for name in ("not_equal", "isnan", "isinf")},
    **{name: _by_parts(name, both) for name in ("equal", "isfinite")},
    "multiply": times,
    "divide": over,
    "reciprocal": lambda x: over(_number(x, 1), x),
    "square": lambda x: times(x, x),
    "power": _power,
    "sqrt": _sqrt,
    "conjugate": conjugate,
    "real": lambda x: x.real,
    "imag": lambda x: x.imag,
    "absolute": magnitude,
    "where": choose,
    "exp": _exp,
    "exp2": lambda x: _exp(Pair(*(multiply(part, math.log(2)) for part in x))),
    "expm1": _expm1,
    "log": _log,
    "log2": partial(_log, base=2),
    "log10": partial(_log, base=10),
    "log1p": lambda x: _log(Pair(add(x.real, 1), x.imag)),
    "sin": lambda x: _wave(x, "sin", "cos"),
    "cos": lambda x: conjugate(_wave(x, "cos", "sin")),
    "tan": lambda x: _swapped(_tanh(_swapped(x))),
    "sinh": lambda x: _swapped(_wave(_swapped(x), "sin", "cos")),
    "cosh": lambda x: _wave(_swapped(x), "cos", "sin"),
    "tanh": _tanh,
}


def elementwise(name: str, operands: list[Any]) -> Value:
    if not any(isinstance(x, Pair) for x in operands):
        return real_function(name, operands)
    if name not in _COMPLEX:
        raise NoKernel
    return _COMPLEX[name](*operands)
