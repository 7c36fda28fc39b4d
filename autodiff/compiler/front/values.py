"""A graph's value is one term, or a `Pair` of them if it is complex.

In memory a complex array is a real one with a last axis of length 2, and an array of a dtype that has no kernels is
its bytes, along a last axis too.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce as fold
from typing import NamedTuple

import numpy as np

from autodiff.compiler.front.algebra import apply, cast
from autodiff.compiler.front.reals import absolute, add, either, greater, negative, where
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
    """An op's results wherever the scalar `holds` is true. Where it is not, the op is called back."""

    results: list[Value]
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


def is_nought(x: Term) -> bool:
    """Whether each entry is known to be a zero of either sign, or else NaN."""
    return uniform(x) == 0 or _source(x) in x.scope.table.noughts


def _source(x: Term) -> Term:
    return x.inputs[0] if x.kind == "view" else x


def bilinear(product: Callable[[Term, Term], Term], x: Value, y: Value, signed_zeros: bool = False) -> Value:
    """A product of values. The zero part of a real or imaginary factor is left out, unless `signed_zeros` matter."""
    if isinstance(x, Term) and isinstance(y, Term):
        return product(x, y)
    (a, b), (c, d) = parts(x), parts(y)

    def total(*signed: tuple[int, Term, Term]) -> Term:
        live = [entry for entry in signed if not is_nought(entry[1]) and not is_nought(entry[2])]
        kept = signed if signed_zeros else live or signed[:1]
        found = fold(add, [product(p, q) if sign > 0 else negative(product(p, q)) for sign, p, q in kept])
        if not live:
            found.scope.table.noughts.add(_source(found))
        return found

    return Pair(total((1, a, c), (-1, b, d)), total((1, a, d), (1, b, c)))


def times(x: Value, y: Value) -> Value:
    return bilinear(lambda p, q: apply("multiply", p, q), x, y, signed_zeros=True)


def minus(x: Value, y: Value) -> Value:
    return each(lambda p, q: apply("subtract", p, q), x, y)


def choose(condition: Term, x: Value, y: Value) -> Value:
    return each(lambda p, q: where(condition, p, q), x, y)


def over(x: Value, y: Value) -> Value:
    if isinstance(y, Term):
        return each(lambda part: apply("divide", part, y), x)
    if uniform(y.imag) == 0:  # the zero still has a say in the signs of zeros
        zero = apply("copysign", 0, y.real)
        turn = Pair(full(zero.scope.table, (), 1, zero.dtype), zero if np.signbit(uniform(y.imag)) else negative(zero))
        return over(times(x, turn), y.real)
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


def conjugate(x: Value) -> Value:
    return Pair(x.real, negative(x.imag)) if isinstance(x, Pair) else x
