"""Merges nests over the same loops into one. A value that one stores and another loads then stays in a register."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace

from autodiff.compiler.middle.clustering import clustered
from autodiff.compiler.middle.expressions import Expr, Index, variables_of
from autodiff.compiler.middle.gates import mask_of
from autodiff.compiler.middle.program import Access, Block, Buffer, Nest, Step

MOST_EXPRESSIONS = 800
MOST_ACCUMULATORS = 24
LARGE_PRODUCT = 2**22
LEAVES = ("load", "literal", "variable", "index")


def _manner(access: Access) -> Hashable:
    """Accesses in one manner meet only within one pass of the body, or else are sums whose order does not matter."""
    assert access.at is not None
    return access.buffer.shape, access.combine or tuple(affine.terms and affine for affine in access.at)


class Fused:
    def __init__(self, variables: tuple[Expr, ...]) -> None:
        self.nest = Nest(variables, [])
        self.exprs: set[Expr] = set()
        self.manners: dict[Buffer, set[Hashable]] = {}
        self.written: set[Buffer] = set()
        self.started: set[Buffer] = set()
        self.values: dict[tuple[Buffer, Index], Expr] = {}

    def add(self, nest: Nest) -> bool:
        if nest.serial or set(nest.variables) != set(self.nest.variables) or (self.exprs and not self._admits(nest)):
            return False
        for expr in nest.loads:
            buffer, index = expr.data
            if (buffer.root, index) in self.values:
                self.nest.forward[expr] = self.values[buffer.root, index]
        for access in nest.accesses:
            self.manners.setdefault(access.buffer.root, set()).add(_manner(access))
        for statement in nest.statements:
            self.written.add(statement.buffer.root)
            self.values[statement.buffer.root, statement.at] = statement.value
            if statement.fresh and statement.combine:
                self.started.add(statement.buffer.root)
        self.exprs.update(nest.exprs)
        self.nest.statements += nest.statements
        self.nest.sites += nest.sites
        return True

    def _admits(self, nest: Nest) -> bool:
        sums = sum(bool(statement.combine) for statement in self.nest.statements + nest.statements)
        if len(self.exprs) + len(nest.exprs) > MOST_EXPRESSIONS or sums > MOST_ACCUMULATORS:
            return False
        if mask_of(nest.statements[0].value) is not mask_of(self.nest.statements[0].value):
            return False
        # Products have only loads to share. Those that keep different axes want different loop orders, and a large
        # one wants all the registers.
        kept = {variables_of(each.at) for each in self.nest.statements + nest.statements if each.combine}
        if (
            len(nest.variables) > 2
            and (len(kept) > 1 or (sums > 2 and math.prod(x.extent for x in nest.variables) > LARGE_PRODUCT))
            and all(x.op in LEAVES for x in self.exprs.intersection(nest.exprs))
        ):
            return False
        for access in nest.accesses:
            root = access.buffer.root
            shared = root in self.manners and (access.writes or root in self.written)
            if shared and (self.manners[root] != {_manner(access)} or root in self.started):
                return False
        # One load cannot stand both for an entry's old value and for its new one.
        return not any(
            expr in self.exprs
            and (new := self.values.get((expr.data[0].root, expr.data[1])))
            and self.nest.forward.get(expr) is not new
            for expr in nest.loads
        )

    def score(self) -> float:
        return 0


def fuse(steps: Sequence[Step]) -> list[Step]:
    found = clustered(steps, lambda nest: math.prod(x.extent for x in nest.variables), lambda x: [Fused(x.variables)])
    return [each.nest if isinstance(each, Fused) else each for each in found]


def read_roots(steps: Iterable[Step]) -> set[Buffer]:
    return {access.buffer.root for step in steps for access in step.accesses if not access.writes}


def without_dead_stores(steps: Sequence[Step], block: Block, read: set[Buffer]) -> list[Step]:
    """Drop the stores to the block's own buffers that are not among those `read`."""
    kept: list[Step] = []
    for step in steps:
        if isinstance(step, Nest):
            live = [each for each in step.statements if each.buffer.root in read or not block.owns(each.buffer.root)]
            if not live:
                continue
            step = step if len(live) == len(step.statements) else replace(step, statements=live)
        kept.append(step)
    return kept
