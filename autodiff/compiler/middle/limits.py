"""Finds the loops that may end at a run-time count, since the entries past it are padding.

    sum(where(iota < n, exp(x), 0))     for k in range(n): total += exp(x[k])

A term's *support* is the count past which it is known to hold one value, so that a sum may stop there. Its *demand* is
the count past which no reader looks at it, so that it need not be computed there. Both have a count for some axes.
"""

from __future__ import annotations

import math
from typing import Any

from autodiff.compiler.front.algebra import is_map, neutral
from autodiff.compiler.front.terms import Axis, Shifted, Term, TermScope
from autodiff.compiler.front.views import uniform

Counts = dict[int, Term]


def _scalar(x: Term) -> Term | None:
    """What `x` is a broadcast of."""
    source = x.inputs[0] if x.kind == "view" else x
    return None if source.shape else source


def count_of(mask: Term) -> Term | None:
    """`n`, if the term is `iota < n`."""
    return _scalar(mask.inputs[1]) if is_map(mask, "less") and mask.inputs[0].kind == "iota" else None


def _plain_axes(axes: Any) -> list[tuple[int, int]]:
    """The axes of an operand that a view or a gather takes from their start, each with its place in the result."""
    return [
        (source, axis.steps[0][0])
        for source, axis in enumerate(axes)
        if type(axis) is Axis and not axis.offset and len(axis.steps) == 1 and axis.steps[0][1] == 1
    ]


def support(x: Term, value: Any = 0, depth: int = 12) -> Counts:
    """Past these counts, every entry of `x` is `value`."""
    if not depth or x.kind not in ("view", "map"):
        return {}

    def inner(at: int, value: Any = value) -> Counts:
        return support(x.inputs[at], value, depth - 1)

    if x.kind == "view":
        found = inner(0)
        return {target: found[source] for source, target in _plain_axes(x.params) if source in found}
    if x.params == "where":
        outside = uniform(x.inputs[2])
        is_filled = outside is not None and (outside == value or (math.isnan(outside) and math.isnan(value)))
        return inner(1) | inner(0, 0) if is_filled else {}
    if math.isnan(value):
        return inner(0) | inner(-1) if x.params in ("add", "subtract", "absolute") else {}
    if value != 0:
        return {}
    if (count := count_of(x)) is not None:
        return {0: count}
    if x.params in ("equal", "less", "less_equal", "greater", "greater_equal") and x.inputs[0].dtype.kind == "f":
        return inner(0, math.nan) | inner(1, math.nan)
    if x.params == "bitwise_and":
        return inner(0) | inner(1)
    if x.params in ("product", "multiply", "bitwise_or"):  # One zero would not do: the other may be infinite.
        return _common(inner(0), inner(1))
    return inner(0) if x.params in ("astype", "negative", "absolute") else {}


def _common(first: Counts, second: Counts) -> Counts:
    return {axis: count for axis, count in first.items() if second.get(axis) is count}


def _window(term: Term) -> Counts:
    """The counts of the window that a write fills."""
    found: Counts = {}
    for axis in term.params[0]:
        if type(axis) is Shifted:
            target, count = axis.steps[0][0], _scalar(term.inputs[2 + axis.length])
            assert count is not None
            if uniform(count) is None or uniform(count) < term.inputs[1].shape[target]:
                found[target] = count
    return found


class Limits:
    def __init__(self, root: TermScope) -> None:
        self.demands: dict[Term, Counts] = {}
        self.ahead: dict[Term, frozenset[Term]] = {}  # the counts that are sure to be computed before each term
        self.passes: dict[Term | None, Term] = {}  # for a loop's counter, the count that it stays below
        terms = root.table.known.values()
        self.counts = {count for term in terms if (count := count_of(term)) is not None}
        if any(term.kind == "write" and _window(term) for term in terms) or self.counts:
            self.counts.update(count for term in terms if term.kind == "write" for count in _window(term).values())
            for term in terms:
                own = frozenset(self.counts.intersection(term.inputs))
                self.ahead[term] = own.union(*(self.ahead[x] for x in term.inputs))
            self._visit(root)

    def demanded(self, term: Term) -> Counts:
        """The counts along the term's own axes, past which it need not be computed."""
        # What runs only once gains more from tiles and threads, which need a fixed end.
        if term.scope.parent is None or term.kind not in ("map", "view", "gather", "reduce", "cumulate"):
            return {}
        return {axis: count for axis, count in self.demands.get(term, {}).items() if count in self.ahead[term]}

    def of(self, term: Term) -> Counts:
        """As `demanded`, but for a reduction along the axes of its operand, and for a write those of its values."""
        if not self.counts:
            return {}
        if term.kind == "write" and len(term.inputs) > 2:
            return (support(term.inputs[1]) if term.params[1] and term.scope.parent else {}) | _window(term)
        own = self.demanded(term)
        if term.kind != "reduce" or term.scope.parent is None:
            return own
        (x,), (name, axes) = term.inputs, term.params
        kept = [axis for axis in range(len(x.shape)) if axis not in axes]
        summed = {axis: count for axis, count in support(x, neutral(name, x.dtype)).items() if axis in axes}
        return summed | {kept[axis]: count for axis, count in own.items()}

    def may_be_unset(self, term: Term) -> bool:
        """Whether entries that nobody asks for may hold anything. They may be loaded, so an index needs a clamp."""
        return bool(self.ahead.get(term)) and _scalar(term) is None

    def _ask(self, term: Term, counts: Counts) -> None:
        self.demands[term] = _common(self.demands[term], counts) if term in self.demands else counts

    def _visit(self, scope: TermScope) -> None:
        for term in scope.results:
            self._ask(term, {})
        for term in reversed(scope.terms):
            counts, first, inputs = self.of(term), None, term.inputs
            if term.kind == "control":
                if term.params.count is not None:
                    self.passes[term.params.counter] = term.params.count
                for body in term.params.bodies:
                    self._visit(body)
                inputs = inputs[: term.params.carries]  # The bodies have asked for the rest.
            if term.kind in ("view", "gather"):
                first = {source: counts[target] for source, target in _plain_axes(term.params) if target in counts}
                for source, axis in enumerate(term.params):
                    if type(axis) is int and (counter := _scalar(term.inputs[1 + axis])) in self.passes:
                        first[source] = self.passes[counter]
            elif term.kind == "write":
                first = {}
            for at, x in enumerate(inputs):
                if at == 1 and is_map(term, "where"):
                    self._ask(x, counts | support(term.inputs[0]))
                else:
                    self._ask(x, counts if at or first is None else first)
