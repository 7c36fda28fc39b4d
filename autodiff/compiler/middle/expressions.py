"""Scalar expressions at symbolic indices. Equal expressions are one object, so identity is equality.

An index is `Affine` in its atoms, which are loop variables or integer expressions of known range. A load is safe at
any index: it gives an arbitrary value outside its buffer, so both sides of a `where` may always be computed.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from autodiff.compiler.front.terms import BOOL, INDEX

if TYPE_CHECKING:
    from autodiff.compiler.middle.program import Buffer

NO_VARIABLES: frozenset[Expr] = frozenset()
UNBOUNDED = 2**62
USUAL_COUNT = 256  # the most that a run-time count is taken to be, in guessing costs
_serials = itertools.count()


class Expr:
    """Besides the scalar functions, `op` may be one of these.

    literal   data: a NumPy scalar        load    data: (buffer, index)
    variable  data: (extent, ordinal)     within  data: (affine, low, high); whether low <= affine < high
              with an argument, the loop ends at that count if it comes before the extent
    position  data: (affine,); its value
    task      the running task's number   index   its argument, as an atom
    div, mod  data: (affine, divisor)     fma     x * y + z, rounded once
    previous  what the nest stored on the last pass of its serial loop, or on the first pass its first argument
    """

    __slots__ = ("op", "dtype", "args", "data", "variables", "low", "high", "rank")

    def __init__(self, op: str, dtype: np.dtype, args: tuple[Expr, ...], data: Any) -> None:
        self.op, self.dtype, self.args, self.data = op, dtype, args, data
        self.variables = NO_VARIABLES
        for arg in args:
            if not arg.variables <= self.variables:
                self.variables = self.variables | arg.variables
        self.low, self.high = 0, UNBOUNDED
        self.rank: tuple[int, ...] = (1, next(_serials))

    @property
    def extent(self) -> int:
        return self.high + 1

    @property
    def usual_extent(self) -> int:
        return min(self.extent // 2 + 1, USUAL_COUNT) if self.args else self.extent

    def __repr__(self) -> str:
        return f"v{self.data}" if self.op == "variable" else f"<{self.op}>"


_known: ContextVar[dict[tuple, Expr]] = ContextVar("expressions")
TRUE, FALSE = (Expr("literal", BOOL, (), np.bool_(value)) for value in (True, False))


@contextmanager
def own_expressions() -> Iterator[None]:
    """Expressions are made within this block. They refer to their whole program, so none may outlast it."""
    token = _known.set({("literal", BOOL.char, (), x.data.tobytes()): x for x in (TRUE, FALSE)})
    try:
        yield
    finally:
        _known.reset(token)


def make(op: str, dtype: np.dtype, args: tuple[Expr, ...] = (), data: Any = None) -> Expr:
    key, known = (op, dtype.char, args, data.tobytes() if op == "literal" else data), _known.get()
    found = known.get(key)
    if found is None:
        found = known[key] = Expr(op, dtype, args, data)
    return found


def literal(value: Any, dtype: np.dtype) -> Expr:
    return make("literal", dtype, (), dtype.type(value))


def atom(op: str, args: tuple[Expr, ...], data: Any, high: int) -> Expr:
    expr = make(op, INDEX, args, data)
    expr.high = high
    return expr


OVER_PARTS = -1  # the ordinal of a loop over partial sums


def variable(extent: int, ordinal: int, count: Expr | None = None) -> Expr:
    """Nests name their loops alike, by extent, so that nests over one space can merge without renaming."""
    expr = atom("variable", (count,) if count else (), (extent, ordinal), extent - 1)
    if not expr.variables:
        expr.variables, expr.rank = frozenset([expr]), (0, -extent, ordinal, *(count.rank if count else ()))
    return expr


class Affine(NamedTuple):
    offset: int
    terms: tuple[tuple[Expr, int], ...] = ()

    @property
    def bounds(self) -> tuple[int, int]:
        low = high = self.offset
        for expr, factor in self.terms:
            low, high = low + min(factor * expr.high, 0), high + max(factor * expr.high, 0)
        return low, high

    def plus(self, offset: int) -> Affine:
        return Affine(self.offset + offset, self.terms)


Index = tuple[Affine, ...]


def fixed(offset: int) -> Affine:
    return Affine(offset)


def just(expr: Expr) -> Affine:
    return Affine(0, ((expr, 1),))


def combine(offset: int, scaled: Iterable[tuple[Affine, int]]) -> Affine:
    """`offset + sum(affine * factor)`."""
    factors: dict[Expr, int] = {}
    for affine, scale in scaled:
        offset += affine.offset * scale
        for expr, factor in affine.terms:
            factors[expr] = factors.get(expr, 0) + factor * scale
    if not factors:
        return Affine(offset)
    return Affine(offset, tuple(sorted((pair for pair in factors.items() if pair[1]), key=lambda pair: pair[0].rank)))


def atoms(index: Sequence[Affine]) -> tuple[Expr, ...]:
    return tuple([expr for affine in index for expr, _ in affine.terms])


def variables_of(index: Sequence[Affine]) -> frozenset[Expr]:
    return NO_VARIABLES.union(*(expr.variables for expr in atoms(index)))


def as_index(expr: Expr, extent: int) -> Affine:
    """An integer that is known to lie in `range(extent)`."""
    return Affine(int(expr.data)) if expr.op == "literal" else just(atom("index", (expr,), extent, extent - 1))


def divide(affine: Affine, divisor: int) -> tuple[Affine, Affine]:
    """Quotient and remainder. They are arbitrary where `affine` is negative, which is outside any array."""
    whole = Affine(affine.offset // divisor, tuple((e, f // divisor) for e, f in affine.terms if f % divisor == 0))
    rest = Affine(affine.offset % divisor, tuple((e, f) for e, f in affine.terms if f % divisor))
    if rest.bounds[0] >= 0 and rest.bounds[1] < divisor:
        return whole, rest
    low, high = affine.bounds
    quotient = atom("div", atoms([affine]), (affine, divisor), high // divisor if low >= 0 else UNBOUNDED)
    return just(quotient), just(atom("mod", atoms([affine]), (affine, divisor), divisor - 1))


def within(affine: Affine, low: int, high: int) -> Expr:
    least, most = affine.bounds
    if low <= least and most < high:
        return TRUE
    if most < low or least >= high:
        return FALSE
    data = Affine(0, affine.terms), max(low, least) - affine.offset, min(high, most + 1) - affine.offset
    return make("within", BOOL, atoms([affine]), data)


def _limits(buffer: Buffer, index: Index) -> list[Expr]:
    """The conditions under which `index` is inside `buffer`, less those that always hold."""
    conditions = [within(affine, 0, extent) for affine, extent in zip(index, buffer.shape) if affine.terms]
    return [condition for condition in conditions if condition is not TRUE]


def load(buffer: Buffer, index: Index) -> Expr:
    args = atoms(index)
    return make("load", buffer.dtype, (*args, *_limits(buffer, index)) if args else (), (buffer, index))


def all_of(conditions: Iterable[Expr]) -> Expr:
    result = TRUE
    for condition in conditions:
        if condition is FALSE:
            return FALSE
        if condition is not TRUE:
            result = condition if result is TRUE else make("bitwise_and", BOOL, (result, condition))
    return result


def select(condition: Expr, x: Expr, y: Expr) -> Expr:
    if condition.op == "literal" or x is y:
        return x if condition is TRUE else y
    return make("where", x.dtype, (condition, x, y))


def function(name: str, dtype: np.dtype, args: tuple[Expr, ...]) -> Expr:
    if name == "where":
        return select(*args)
    if name in ("multiply", "product"):
        for one, other in (args, args[::-1]):
            if one.op == "literal" and one.data == 1:
                return other
    return make(name, dtype, args)


def accumulate(name: str, total: Expr, value: Expr) -> Expr:
    """One more term of a reduction. As in BLAS, a contraction's product is not rounded before it is added."""
    if value.op == "product" and value.dtype.kind == "f":
        return make("fma", value.dtype, (*value.args, total))
    return make(name, value.dtype, (total, value))


def postorder(roots: Iterable[Expr], forward: Mapping[Expr, Expr]) -> list[Expr]:
    """Each expression after its arguments. A load in `forward` has the value that it stands for as its argument."""
    order: list[Expr] = []
    seen: set[Expr] = set()
    stack: list[tuple[Any, Any]] = [(None, iter(roots))]
    while stack:
        for expr in stack[-1][1]:
            if expr not in seen:
                seen.add(expr)
                stack.append((expr, iter((forward[expr],) if expr in forward else expr.args)))
                break
        else:
            order.append(stack.pop()[0])
    return order[:-1]
