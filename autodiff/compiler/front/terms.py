"""Terms, the compiler's own form of a graph.

Equal terms are one object, and each belongs to the outermost scope in which it can be computed, so building a term
eliminates common subexpressions and hoists loop invariants. A term is real, integer or boolean, never complex.

kind         inputs                  params
literal      -                       a NumPy scalar
constant     -                       a contiguous array
input        -                       its position
argument     -                       None; a loop's carry or counter
iota         -                       None; 0, 1, 2...
unset        -                       None; the start of a write whose other entries are never read
view         x                       `Axes`: slices, transposes, broadcasts and splits of axes
reshape      x                       None; merges axes
map          operands of one shape   the name of a scalar function
concatenate  pieces                  the axis
roll         x                       (axis, shift)
gather       x, *indices             `Axes`; the indices are in range and have the result's shape
write        x, values, *indices     (`Axes`, None to overwrite or "add")
reduce       x                       (the name of a binary function, axes)
cumulate     x, *factor              (the name of a binary function, axis); the factor scales the result so far
call         operands                a `Routine` or a `PythonCall`; `pick` reads the results
control      see `ControlFlow`           a `ControlFlow`; `pick` reads the results
pick         call or control         the result's position
check        failed, *payload        a `Failure`
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

Shape = tuple[int, ...]
BOOL, INDEX, BYTE = np.dtype(bool), np.dtype(np.int64), np.dtype(np.uint8)
STATUS = np.dtype(np.int32)  # a routine's last result may be what it returns, in this dtype


class Axis(NamedTuple):
    """An operand's index along one axis: `offset + sum(step * index[axis] for axis, step in steps)`."""

    offset: int
    steps: tuple[tuple[int, int], ...] = ()


class Shifted(NamedTuple):
    """A window along one axis: `start + step * index[axis]`, of which only the first `length` entries are written.

    `start` and `length` are the positions of index operands, which are broadcast scalars.
    """

    start: int
    length: int
    steps: tuple[tuple[int, int], ...]


# One entry for each axis of the operand. An int is the position of the index operand that supplies it.
Axes = tuple[Axis | Shifted | int, ...]


class Term:
    __slots__ = ("kind", "inputs", "params", "shape", "dtype", "size", "scope", "site", "serial")

    def __init__(
        self, kind: str, inputs: tuple[Term, ...], params: Any, shape: Shape, dtype: np.dtype, scope: TermScope
    ):
        self.kind, self.inputs, self.params, self.shape, self.dtype = kind, inputs, params, shape, dtype
        self.size = math.prod(shape)
        self.scope = scope
        self.site = scope.table.site
        self.serial = scope.table.count

    def __repr__(self) -> str:
        return f"<{self.kind} {self.params if self.kind == 'map' else ''} {self.dtype}{list(self.shape)}>"


class TermScope:
    """The top level, a loop's body or a branch. `effects` run even if no result reads them."""

    def __init__(self, table: Table, parent: TermScope | None, conditional: bool = False) -> None:
        self.table, self.parent = table, parent
        self.depth: int = parent.depth + 1 if parent else 0
        # Work is never hoisted out of a branch, which might not be taken.
        self.floor: TermScope = self if conditional or parent is None else parent.floor
        self.terms: list[Term] = []
        self.effects: list[Term] = []
        self.arguments: list[Term] = []
        self.results: list[Term] = []
        self.captured: list[Term] = []

    def close(self, results: list[Term]) -> None:
        """Drop the terms that nothing needs, and list those of outer scopes that are read here."""
        self.results = results
        live = dict.fromkeys(results + self.effects)
        for term in reversed(self.terms):
            if term in live:
                live.update(dict.fromkeys(term.inputs))
        self.terms = [term for term in self.terms if term in live]
        self.captured = [term for term in live if term.scope is not self]


class Table:
    """All the terms of one program."""

    def __init__(self) -> None:
        self.root = self.scope = TermScope(self, None)
        self.site: Any = None
        self.count = 0
        self.known: dict[Hashable, Term] = {}
        self.cuts: set[tuple[Shape, int]] = set()  # shapes that are assembled from pieces, and along which axis
        self.slabs: dict[Term, tuple[int, dict[int, Term]]] = {}  # see `indexing._assembled`
        self.noughts: set[Term] = set()  # the zero parts of complex products
        self.contracted: set[int] = set()  # the lengths of the axes that products sum over

    def make(
        self,
        kind: str,
        inputs: tuple[Term, ...],
        params: Any,
        shape: Shape,
        dtype: np.dtype,
        key: Hashable = None,
        scope: TermScope | None = None,
    ) -> Term:
        """The one term of this description. `key` stands for `params` where those do not compare by value."""
        if scope is None:
            scope = self.scope.floor if inputs else self.root
            for term in inputs:
                if term.scope.depth > scope.depth:
                    scope = term.scope
        identity = kind, inputs, params if key is None else key, shape, dtype, scope
        found = self.known.get(identity)
        if found is None:
            self.count += 1
            found = self.known[identity] = Term(kind, inputs, params, shape, dtype, scope)
            scope.terms.append(found)
        return found

    def has(self, kind: str, x: Term, params: Hashable, shape: Shape) -> bool:
        """Whether this term of the one input `x` has been made beside it."""
        return (kind, (x,), params, shape, x.dtype, x.scope) in self.known

    def argument(self, shape: Shape, dtype: np.dtype, limit: int | None = None) -> Term:
        """A new argument of the current scope. A counter gives the `limit` that it stays below."""
        return self.make("argument", (), limit, shape, dtype, key=object(), scope=self.scope)

    def check(self, failure: Failure, failed: Term, *payload: Term) -> None:
        """Stop the run here if the scalar `failed` is true."""
        if failed.kind != "literal" or failed.params:
            check = self.make("check", (failed, *payload), failure, (), BOOL, scope=self.scope)
            self.scope.effects.append(check)

    def pick(self, source: Term, position: int, shape: Shape, dtype: np.dtype) -> Term:
        return self.make("pick", (source,), position, shape, dtype, scope=source.scope)


class Failure(NamedTuple):
    """Why a run stops: the position of a guard, or an exception whose `message` is formatted with the payload."""

    guard: int | None = None
    exception: type[Exception] = Exception
    message: str = ""


Layout = tuple[Shape, np.dtype]


@dataclass(frozen=True)
class Routine:
    """A native routine, run once for each entry of the `batch` axes that lead its operands and results.

    `cycles` is a rough cost, for a routine that does not grow as the matrix routines do.
    """

    name: str
    options: tuple[Any, ...]
    batch: Shape
    results: tuple[Layout, ...]
    cycles: float | None = None


@dataclass(eq=False)
class PythonCall:
    """`bind` takes the operands' arrays and then the results', and gives a function that fills the latter."""

    name: str
    bind: Callable[..., Callable[[], None]]
    results: tuple[Layout, ...]
    is_fallback: bool = False  # for the rare inputs that a kernel does not serve


@dataclass(eq=False)
class ControlFlow:
    """A "scan", "while" or "cond". Its term's inputs are the carries' first values, then all else that it reads.

    Each body's arguments are the carries, and its results their next values, then a scan's rows. A "while" runs as
    long as its first carry is true, and a "cond" runs the first body if its first carry is true, else the second.
    The second carry of a "while" may be a `counter`. It then has rows, and at most `length` passes unless that is 0.
    """

    name: str
    bodies: list[TermScope]
    results: tuple[Layout, ...]
    length: int = 1
    reverse: bool = False
    counter: Term | None = None
    count: Term | None = None  # of a "while", what its counter stays below
    unset: set[int] = field(default_factory=set)  # carries whose first value is never read

    @property
    def carries(self) -> int:
        return len(self.bodies[0].arguments)
