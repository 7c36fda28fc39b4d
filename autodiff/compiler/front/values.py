"""A graph's value is one term, or a `Pair` of them if it is complex.

In memory a complex array is a real one with a last axis of length 2, and an array of a dtype that has no kernels is
its bytes, along a last axis too.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from autodiff.compiler.front.algebra import apply, cast
from autodiff.compiler.front.reals import NoKernel, absolute, add, both, either, greater, negative, real_function, where
from autodiff.compiler.front.terms import BOOL, BYTE, Axis, Layout, Shape, Table, Term
from autodiff.compiler.front.views import constant, full, identity, stack, uniform, view
from gradients import UnsupportedError

NATIVE = {np.dtype(code) for code in ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f4", "f8", "c8", "c16"]}


class Pair(NamedTuple):
    real: Term
    imag: Term

    @property
    def shape(self) -> Shape:
        return self.real.shape


Value = Term | Pair


class Tentative(NamedTuple):
    """An op's value wherever the scalar `holds` is true. Where it is not, the op is called back."""

    value: Value
    holds: Term


def parts(x: Value) -> tuple[Term, ...]:
    return x if isinstance(x, Pair) else (x,)


def each(function: Callable[..., Term], *values: Value) -> Value:
    """Apply a function that is linear over the reals to values that are all real or all complex."""
    results = [function(*terms) for terms in zip(*map(parts, values))]
    return Pair(*results) if len(results) == 2 else results[0]


def stored_layout(shape: Shape, dtype: np.dtype) -> Layout:
    if dtype.hasobject:
        raise UnsupportedError("An array of Python objects cannot be compiled.", "convert it to a numeric dtype.")
    if dtype not in NATIVE:
        return (*shape, dtype.itemsize), BYTE
    return ((*shape, 2), np.finfo(dtype).dtype) if dtype.kind == "c" else (shape, dtype)


def to_memory(x: Value) -> Term:
    return stack(x, -1) if isinstance(x, Pair) else x


def from_memory(stored: Term, dtype: np.dtype) -> Value:
    if stored.size == 0:
        stored = full(stored.scope.table, stored.shape, 0, stored.dtype)
    if dtype.kind != "c" or dtype not in NATIVE:
        return stored
    shape = stored.shape[:-1]
    return Pair(*(view(stored, (*identity(shape), Axis(part)), shape) for part in (0, 1)))


def constant_value(table: Table, array: np.ndarray) -> Value:
    if array.dtype not in NATIVE:
        shape, _ = stored_layout(array.shape, array.dtype)
        return constant(table, np.frombuffer(array.tobytes(), BYTE).reshape(shape))
    if array.dtype.kind == "c":
        return Pair(constant(table, array.real), constant(table, array.imag))
    return constant(table, array)


def convert(x: Value, dtype: np.dtype) -> Value:
    if dtype.kind == "c":
        real = np.finfo(dtype).dtype
        if isinstance(x, Pair):
            return each(lambda part: cast(part, real), x)
        return Pair(cast(x, real), full(x.scope.table, x.shape, 0, real))
    if isinstance(x, Pair):
        return either(cast(x.real, BOOL), cast(x.imag, BOOL)) if dtype == BOOL else cast(x.real, dtype)
    return cast(x, dtype)


def bilinear(product: Callable[[Term, Term], Term], x: Value, y: Value) -> Value:
    """A product of values. A part that is a constant zero, as in a real or imaginary factor, is left out."""
    if isinstance(x, Term) and isinstance(y, Term):
        return product(x, y)
    (a, b), (c, d) = parts(x), parts(y)

    def total(*signed: tuple[int, Term, Term]) -> Term:
        live = [entry for entry in signed if uniform(entry[1]) != 0 and uniform(entry[2]) != 0] or signed[:1]
        terms = [product(p, q) if sign > 0 else negative(product(p, q)) for sign, p, q in live]
        return add(*terms) if len(terms) == 2 else terms[0]

    return Pair(total((1, a, c), (-1, b, d)), total((1, a, d), (1, b, c)))


def times(x: Value, y: Value) -> Value:
    return bilinear(lambda p, q: apply("multiply", p, q), x, y)


def minus(x: Value, y: Value) -> Value:
    return each(lambda p, q: apply("subtract", p, q), x, y)


def choose(condition: Term, x: Value, y: Value) -> Value:
    return each(lambda p, q: where(condition, p, q), x, y)


def over(x: Value, y: Value) -> Value:
    if isinstance(y, Term) or uniform(y.imag) == 0:
        return each(lambda part: apply("divide", part, parts(y)[0]), x)
    # Smith's method, as in NumPy: it never squares the divisor, which could overflow.
    (a, b), (c, d) = parts(x), y
    tall = greater(absolute(d), absolute(c))
    a, b, c, d = where(tall, b, a), where(tall, negative(a), b), where(tall, d, c), where(tall, negative(c), d)
    ratio = where(apply("equal", c, 0), 0, apply("divide", d, c))
    scale = add(c, apply("multiply", d, ratio))
    top = Pair(add(a, apply("multiply", b, ratio)), apply("subtract", b, apply("multiply", a, ratio)))
    return over(top, scale)


def magnitude(x: Value) -> Term:
    return apply("hypot", *x) if isinstance(x, Pair) else absolute(x)


def _scaled(size: Term, factor: Term) -> Term:
    """`size * factor`, where a zero factor wins over an overflowed size."""
    return where(apply("equal", factor, 0), factor, apply("multiply", size, factor))


def _exp(x: Pair) -> Pair:
    size = apply("exp", x.real)
    return Pair(apply("multiply", size, apply("cos", x.imag)), _scaled(size, apply("sin", x.imag)))


def _wave(x: Pair, first: str, second: str) -> Pair:
    return Pair(
        _scaled(apply("cosh", x.imag), apply(first, x.real)), _scaled(apply("sinh", x.imag), apply(second, x.real))
    )


def _conjugate(x: Pair) -> Pair:
    return Pair(x.real, negative(x.imag))


def _power(x: Pair, y: Pair) -> Value:
    exponent = uniform(y.real)
    if uniform(y.imag) != 0 or exponent not in range(1, 9):
        raise NoKernel
    result: Value = x
    for _ in range(int(exponent) - 1):
        result = times(result, x)
    return result


def _by_parts(name: str, join: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *values: join(*(real_function(name, list(terms)) for terms in zip(*values)))


_COMPLEX: dict[str, Callable[..., Value]] = {
    **{name: _by_parts(name, Pair) for name in ("add", "subtract", "negative", "positive")},
    **{name: _by_parts(name, either) for name in ("not_equal", "isnan", "isinf")},
    **{name: _by_parts(name, both) for name in ("equal", "isfinite")},
    "multiply": times,
    "divide": over,
    "square": lambda x: times(x, x),
    "power": _power,
    "conjugate": _conjugate,
    "real": lambda x: x.real,
    "imag": lambda x: x.imag,
    "absolute": magnitude,
    "where": choose,
    "exp": _exp,
    "sin": lambda x: _wave(x, "sin", "cos"),
    "cos": lambda x: _conjugate(_wave(x, "cos", "sin")),
}


def elementwise(name: str, operands: list[Any]) -> Value:
    if not any(isinstance(x, Pair) for x in operands):
        return real_function(name, operands)
    if name not in _COMPLEX:
        raise NoKernel
    return _COMPLEX[name](*operands)
