"""Decides which terms get a buffer. Every other term is recomputed wherever it is read.

Giving a term a buffer does not yet cost a store: if all its readers end up in its nest, fusion forwards the value.
"""

from __future__ import annotations

import heapq
import math
from collections import Counter

from autodiff.compiler.front.terms import Axis, PythonCall, Routine, Shifted, Term, TermScope
from autodiff.compiler.front.views import varying_axes
from autodiff.compiler.middle.limits import count_of
from autodiff.compiler.middle.spaces import Spaces
from autodiff.compiler.native.library import Library

LEAVES = ("literal", "constant", "input", "argument", "iota", "unset", "pick", "call", "control", "check")
MOST_INLINE_TERMS = 16  # of a reduction
MOST_INLINE_PIECES = 3
# Costs count simple operations.
CACHED_BYTES, HUGE_BYTES = 256 * 1024, 12 * 1024 * 1024
CHEAP_IF_CACHED, CHEAP_IF_LARGE, CHEAP_IF_HUGE, DEAREST_INLINE, DEEPEST_INLINE = 4, 16, 64, 120, 24


def _own_cost(term: Term) -> int:
    if term.kind != "map":
        return 1
    return 6 if term.params in ("divide", "sqrt") else 24 if Library.has_math(term.params) else 1


class Storing:
    def __init__(self, root: TermScope, spaces: Spaces) -> None:
        self.spaces = spaces
        self.stored: set[Term] = set()
        self.poured: set[Term] = set()  # reshapes whose operand is written straight into a concatenation
        self.reads: Counter[Term] = Counter()
        self.repeated: set[Term] = set()  # terms of which a loop would compute each entry many times
        self.costs: dict[Term, dict[Term, int]] = {}
        self.depths: dict[Term, int] = {}
        self.mark(root)
        self.weigh(root)

    def is_alias(self, term: Term) -> bool:
        """Whether this is a reshape that merges loops, and so reads its operand's buffer in another shape."""
        if term.kind != "reshape":
            return False
        x, y = (
            [(math.prod(shape[:axis]), shape[axis]) for axis in self.spaces[shape].looped]
            for shape in (term.shape, term.inputs[0].shape)
        )
        return x != y

    def is_free(self, term: Term) -> bool:
        """Whether the term only changes the index at which its first input is read."""
        if term.kind == "gather":
            return not any(map(varying_axes, term.inputs[1:]))
        return term.kind == "view" or (term.kind == "reshape" and not self.is_alias(term))

    def is_in_place(self, term: Term) -> bool:
        """Whether this is a write that touches only its own entries. The other way is a `where` over all of them."""
        if term.kind != "write":
            return False
        if len(term.inputs) > 2:
            return True
        looped, values = self.spaces[term.shape].looped, term.inputs[1]
        chosen: list[Axis] = [term.params[0][axis] for axis in looped]
        if any(len(axis.steps) != 1 or abs(axis.steps[0][1]) != 1 for axis in chosen):
            return True
        covered = math.prod(values.shape[axis.steps[0][0]] for axis in chosen)
        return 2 * covered <= math.prod(term.shape[axis] for axis in looped)

    def _can_be_poured(self, term: Term) -> list[Term]:
        """The pieces of a concatenation that would be stored only for the sake of a reshape."""
        is_flat = term.kind == "concatenate" and math.prod(term.shape[: term.params]) == 1
        return [x for x in term.inputs if self.is_alias(x) and x.scope is term.scope] if is_flat else []

    def needs_own_nest(self, term: Term) -> bool:
        if term.kind == "reduce":
            shape, axes = term.inputs[0].shape, term.params[1]
            looped = self.spaces[shape].looped
            return any(axis in looped for axis in axes) or term.inputs[0].size > MOST_INLINE_TERMS * term.size
        if term.kind == "concatenate":
            if self._can_be_poured(term):
                return True
            return term.params in self.spaces[term.shape].looped and len(term.inputs) > MOST_INLINE_PIECES
        return term.kind == "cumulate" or self.is_in_place(term) or self.is_alias(term)

    def overwritten_by(self, term: Term) -> tuple[Term, ...]:
        """The inputs whose buffers `term` would like to take over."""
        if term.kind == "control":
            return term.inputs[: term.params.carries]
        return term.inputs[:1] if self.is_in_place(term) else ()

    def mark(self, scope: TermScope) -> None:
        """From the results backwards, count how each term is read."""
        self.reads.update(scope.results)
        overwritten = {x for term in scope.terms for x in self.overwritten_by(term)}
        pieces: set[Term] = set()
        for term in reversed(scope.terms):
            pieces.update(self._can_be_poured(term))
            if term in pieces and self.reads[term] == 1:
                self.poured.add(term)
                self._count_reads(term)
                continue
            if term.kind == "control":
                self.repeated.update(term.inputs[term.params.carries :])
                for body in term.params.bodies:
                    self.mark(body)
            elif term.kind == "call":
                strided = isinstance(term.params, Routine) and term.params.name == "gemm"
                self.stored.update(x.inputs[0] if strided and x.kind == "view" else x for x in term.inputs)
            elif term.kind == "map" and term.params == "rarely":
                self.stored.add(term.inputs[0].inputs[0])
            elif self.is_alias(term):
                self.stored.add(term.inputs[0])
            elif term.kind in ("view", "gather") and term.inputs[0] in overwritten and self._is_read_now(term, scope):
                self.stored.add(term)
            if self.needs_own_nest(term):
                self.stored.add(term)
            self._count_reads(term)

    def _is_read_now(self, part: Term, scope: TermScope) -> bool:
        """Whether to store this part of an array that is about to be written, lest the write need a copy."""
        is_window = Shifted in map(type, part.params)
        return 2 * part.size <= part.inputs[0].size and not (is_window and self._is_summed_first(part, scope))

    def _is_summed_first(self, window: Term, scope: TermScope) -> bool:
        """Whether the window only goes into sums that every write to its array has to wait for."""
        inline, sums = {window}, set[Term]()
        awaited: dict[Term, set[Term]] = {}
        for term in scope.terms:
            awaited[term] = set().union(*(awaited.get(x, ()) for x in term.inputs))
            if not inline.isdisjoint(term.inputs):
                if term.kind == "reduce" and self.needs_own_nest(term):
                    sums.add(term)
                    awaited[term].add(term)
                elif term.kind in ("map", "view"):
                    inline.add(term)
                else:
                    return False
        writes = [term for term in scope.terms if window.inputs[0] in self.overwritten_by(term)]
        return inline.isdisjoint(scope.results) and all(sums <= awaited[term] for term in writes)

    def _count_reads(self, term: Term) -> None:
        if not self.is_free(term):
            self.reads.update(set(term.inputs))
            if term.kind in ("gather", "roll"):
                self.repeated.add(term.inputs[0])
            return
        inline = term not in self.stored
        for x in term.inputs:
            self.reads[x] += self.reads[term] if inline else 1
            if inline and term in self.repeated:
                self.repeated.add(x)
        if term.kind == "view":
            varying, (x,) = varying_axes(term), term.inputs
            overlaps = math.prod(term.shape[axis] for axis in varying) > x.size
            if overlaps or not varying.issuperset(self.spaces[term.shape].looped):
                self.repeated.add(x)

    def weigh(self, scope: TermScope) -> None:
        """From the inputs forwards, store the terms that would cost more to compute again."""
        for term in scope.terms:
            if term.kind == "control":
                for body in term.params.bodies:
                    self.weigh(body)
            if term.kind not in LEAVES and term not in self.stored and term not in self.poured:
                self.costs[term] = self._costs(term)
                self.depths[term] = 1 + max(self.depths[x] for x in term.inputs)
                if not self._worth_storing(term):
                    continue
                self.stored.add(term)
            self.costs[term], self.depths[term] = {term: int(term.kind != "literal")}, 0

    def _costs(self, term: Term) -> dict[Term, int]:
        """What one entry costs, by the term that incurs it, so that shared work counts once."""
        costs: dict[Term, int] = {}
        for x in term.inputs:
            costs.update(self.costs[x])
        if term.kind == "map":
            return {**costs, term: _own_cost(term)}
        copies = term.inputs[0].size // term.size if term.kind == "reduce" else 1
        return {term: copies * (sum(costs.values()) + (not self.is_free(term)))}

    def _worth_storing(self, term: Term) -> bool:
        if term.kind == "view" or (term.kind == "map" and term.params == "product") or count_of(term):
            return False
        cost = sum(self.costs[term].values())
        if cost > DEAREST_INLINE or self.depths[term] > DEEPEST_INLINE:
            return True
        if self.is_free(term):
            return False
        if term in self.repeated or self.reads[term] <= 1:
            return term in self.repeated
        if not self.spaces[term.shape].variables:
            return True
        size = term.size * term.dtype.itemsize
        if size > HUGE_BYTES and len(self.spaces[term.shape].variables) == 1:  # it has no rows to keep in a tile
            return cost > CHEAP_IF_HUGE
        return cost > (CHEAP_IF_LARGE if size > CACHED_BYTES else CHEAP_IF_CACHED)

    def order(self, scope: TermScope) -> list[Term]:
        """The scope's terms, with each that overwrites an input put off until that input's other readers are done."""
        terms = scope.terms
        late = [bool(self.overwritten_by(term)) for term in terms]
        if not any(late):
            return terms
        positions = {term: at for at, term in enumerate(terms)}
        before = [{positions[x] for x in term.inputs if x in positions} for term in terms]
        effects = [at for at, term in enumerate(terms) if has_effects(term)]
        for earlier, later in zip(effects, effects[1:]):
            before[later].add(earlier)
        after: list[list[int]] = [[] for _ in terms]
        for at, needs in enumerate(before):
            for need in needs:
                after[need].append(at)
        ready, order = sorted((late[at], at) for at, needs in enumerate(before) if not needs), []
        while ready:
            _, at = heapq.heappop(ready)
            order.append(terms[at])
            for follower in after[at]:
                before[follower].remove(at)
                if not before[follower]:
                    heapq.heappush(ready, (late[follower], follower))
        return order


def has_effects(term: Term) -> bool:
    """Whether the term may fail or never end, so that it must not run before the guards that precede it."""
    if term.kind == "control":
        return term.params.name == "while" or any(has_effects(x) for body in term.params.bodies for x in body.terms)
    return term.kind == "check" or isinstance(term.params, PythonCall)
