"""Power series in one variable `t`, whose coefficients are computed when they are first asked for.

    before:  y = exp(x), with the rule  dy = dx * y
    as series:  y'(t) = x'(t) * y(t)
    after:   y[k] = sum(j * x[j] * y[k - j] for j in 1..k) / k

Only linear ops, products and quotients have formulas here. Any other op runs its own rule on series, which gives its
result's derivative, and so each coefficient from earlier ones. An op on the same operands is the same series, so rules
that call each other, as those of `sin` and `cos` do, close into a loop. That keeps the cost polynomial in the order.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from autodiff.tape.direct import data_operands
from autodiff.tape.forward import pushforward
from autodiff.tape.propagation import is_linear
from autodiff.tape.recording import Recording
from autodiff.tape.sweep import Care
from autodiff.tensor.value import Value
from gradients import Op, Spec, Traced, new_level
from gradients.base.arithmetic import add, cast, divide, multiply, subtract
from gradients.base.selection import where
from gradients.base.shapes import broadcast_to
from gradients.op import Params, is_inexact
from gradients.traced import Array, is_complex, observe, shape_of, zeros

Coefficient = Array | None
"""None is zero. Past the first, a coefficient need only broadcast to the shape of its series."""


class Series(Value):
    """`following(k)` gives coefficient `k`, and is called once the earlier ones are known."""

    __slots__ = ("dtype", "expansion", "following", "known", "level", "shape", "slope")

    def __init__(self, expansion: SeriesAlgebra, like: Spec | Array, following: Callable[[int], Coefficient]) -> None:
        self.expansion, self.level, self.following = expansion, expansion.level, following
        self.shape, self.dtype = like.shape, like.dtype
        self.known: dict[int, Coefficient] = {}
        self.slope: Series | None = None

    def coefficient(self, order: int) -> Coefficient:
        # The value is found only if it is read: a record may hold too little to compute one that no rule needs.
        for k in range(1, order + 1) if order else (0,):
            if k not in self.known:
                self.known[k] = self.following(k)
        return self.known[order]

    def derivative(self) -> Series:
        if self.slope is None:
            self.slope = Series(self.expansion, self, lambda k: scaled(self.coefficient(k + 1), k + 1))
        return self.slope

    def apply(self, op: Op, operands: Sequence[Array], params: Params) -> Any:
        return self.expansion.apply(op, operands, params)

    def concrete(self) -> np.ndarray:
        value = value_of(self)
        return value.concrete() if isinstance(value, Traced) else value

    def observe(self) -> np.ndarray:
        return observe(value_of(self))


def scaled(x: Coefficient, factor: float) -> Coefficient:
    return x if x is None or factor == 1 else x * factor


def total(terms: Iterable[Coefficient]) -> Coefficient:
    present = [x for x in terms if x is not None]
    return functools.reduce(operator.add, present) if present else None


def filled_out(x: Coefficient, like: Spec | Array) -> Array:
    """`x` with the shape and dtype of `like`."""
    if x is None:
        return zeros(like)
    return cast(x if shape_of(x) == like.shape else broadcast_to(x, shape=like.shape), like.dtype)


def coefficient_of(x: Array, order: int) -> Coefficient:
    """Anything but a series is a constant."""
    return x.coefficient(order) if type(x) is Series else None if order else x


def value_of(x: Array) -> Array:
    return filled_out(x.coefficient(0), x) if type(x) is Series else x


def _identity(x: object) -> tuple[type, object] | int:
    return (type(x), x) if isinstance(x, (int, float, complex, np.generic)) else id(x)


class SeriesAlgebra:
    """The series that one op and its rules give rise to."""

    def __init__(self) -> None:
        self.level = new_level()
        self._made: dict[Hashable, tuple[Any, Sequence[Array], Params]] = {}

    def given(self, value: Spec | Array, coefficients: Sequence[Coefficient]) -> Series:
        """A polynomial."""
        return Series(
            self, value, lambda k: value if not k else coefficients[k - 1] if k <= len(coefficients) else None
        )

    def apply(self, op: Op, operands: Sequence[Array], params: Params, out: Any = None) -> Any:
        """The series of the op's result, or a tuple of them. `out` is its value or `Spec`, if that is at hand."""
        op = getattr(op, "copying", op)
        key = op, *map(_identity, operands), *[(name, _frozen(value)) for name, value in params.items()]
        if key not in self._made:  # The operands are kept so that their ids stay theirs.
            self._made[key] = self._new(op, operands, params, out), operands, params
        return self._made[key][0]

    def _new(self, op: Op, operands: Sequence[Array], params: Params, out: Any) -> Any:
        @functools.cache
        def value() -> Any:
            return op(*map(value_of, operands), **params) if out is None or type(out) is Spec else out

        if not op.differentiable:
            return value()
        if op.multiple:
            return self._several(op, operands, params, value())
        like = op.infer(*operands, **params) if out is None else out
        if not is_inexact(like):
            return value()
        varying = [type(x) is Series for x in operands]
        if op is multiply or op.family == "contraction":
            formula: Callable[[int], Coefficient] = functools.partial(_product, op, operands, params)
        elif op is divide:
            formula = lambda k: _quotient(operands[0], operands[1], result, k)  # noqa: E731
        elif is_linear(op, varying):
            formula = functools.partial(_linear, op, operands, params)
        else:
            slope = functools.cache(lambda: _slopes(op, operands, params, [result])[0])
            formula = lambda k: scaled(coefficient_of(slope(), k - 1), 1 / k) if k else value()  # noqa: E731
        result = Series(self, like, lambda k: _as(formula(k), like) if k or out is None else value())
        return result

    def _several(self, op: Op, operands: Sequence[Array], params: Params, values: Sequence[Array]) -> tuple[Array, ...]:
        slopes = functools.cache(lambda: _slopes(op, operands, params, results))

        def following(at: int, k: int) -> Coefficient:
            return scaled(coefficient_of(slopes()[at], k - 1), 1 / k) if k else values[at]

        results = [
            Series(self, y, functools.partial(following, at)) if is_inexact(y) else y for at, y in enumerate(values)
        ]
        return tuple(results)

    def release(self) -> None:
        """Series refer to one another in loops, which would keep their arrays until the collector ran."""
        for made, operands, _ in self._made.values():
            for x in (*(made if type(made) is tuple else [made]), *operands):
                while type(x) is Series:
                    x.known.clear()
                    x.following, x = _released, x.slope
        self._made.clear()


def _released(order: int) -> Coefficient:
    raise RuntimeError("A series was read after its expansion had ended.")


def _frozen(value: object) -> Hashable:
    if type(value) is tuple:
        return tuple(map(_frozen, value))
    if type(value) is slice:
        return slice, value.start, value.stop, value.step
    return value if isinstance(value, (str, np.dtype)) else _identity(value)


def _as(x: Coefficient, like: Spec | Array) -> Coefficient:
    return x if x is None else cast(x, like.dtype)


def _linear(op: Op, operands: Sequence[Array], params: Params, order: int) -> Coefficient:
    first, last = (1, 3) if op is where else (0, data_operands(op, operands, params) if op.moves else len(operands))
    parts = [coefficient_of(x, order) for x in operands[first:last]]
    if all(x is None for x in parts):
        return None
    if op is add or op is subtract:
        x, y = parts
        return x if y is None else op(x, y) if x is not None else y if op is add else -y
    if op is where:
        return where(value_of(operands[0]), *[0 if x is None else x for x in parts])
    if op.moves:
        parts = [
            zeros(x) if part is None else filled_out(part, x) if type(x) is Series else part
            for part, x in zip(parts, operands)
        ]
    return op(*parts, *operands[last:], **params)


def _product(op: Op, operands: Sequence[Array], params: Params, order: int) -> Coefficient:
    x, y = operands

    def term(k: int) -> Coefficient:
        if (left := coefficient_of(x, k)) is None or (right := coefficient_of(y, order - k)) is None:
            return None
        if op is multiply:
            return left * right
        return op(*[filled_out(part, z) if type(z) is Series else z for part, z in ((left, x), (right, y))], **params)

    if x is y and op is multiply:
        middle = None if order % 2 else term(order // 2)
        return total([scaled(total(map(term, range((order + 1) // 2))), 2), middle])
    return total(map(term, [0] if type(x) is not Series else [order] if type(y) is not Series else range(order + 1)))


def _quotient(x: Array, y: Array, out: Series, order: int) -> Coefficient:
    """From `x = y * out`. The rules would make two quotients of each, and so twice as many at every order."""
    rest = None
    for k in range(1, order + 1 if type(y) is Series else 0):
        if (left := y.coefficient(k)) is not None and (right := out.coefficient(order - k)) is not None:
            rest = total([rest, left * right])
    top = coefficient_of(x, order)
    top = top if rest is None else -rest if top is None else top - rest
    return top if top is None else top / value_of(y)


def _slopes(op: Op, operands: Sequence[Array], params: Params, results: Sequence[Array]) -> list[Array | None]:
    """The derivative in `t` of each result."""
    varying = [x for x in operands if type(x) is Series]
    if op.family == "elementwise" and not op.multiple and not any(map(is_complex, [*varying, *results])):
        (out,) = results
        pairs = [(x, product) for x, product in zip(operands, op.products) if product and type(x) is Series]
        return [total([product(cast(x.derivative(), out.dtype), *operands, out, **params) for x, product in pairs])]
    recording = Recording()
    try:
        with recording.constants:
            sources = [recording.source(x) if type(x) is Series else x for x in operands]
            found = op(*sources, **params)
            sources = [source for source, x in zip(sources, operands) if type(x) is Series]
            targets = list(found) if op.multiple else [found]
            return pushforward(recording, sources, [x.derivative() for x in varying], targets, Care.NONE)
    finally:
        recording.release()
