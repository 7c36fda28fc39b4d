"""Searches and short sorts, without branches. As in NumPy, NaN sorts last."""

from __future__ import annotations

import numpy as np

from autodiff.compiler.front.algebra import apply, cast, is_nan, reduce
from autodiff.compiler.front.indexing import SelectedTerms, gather
from autodiff.compiler.front.reals import NoKernel, add, both, either, equal, less, where
from autodiff.compiler.front.terms import INDEX, Term
from autodiff.compiler.front.views import constant, full, place

LONGEST_RANKED = 32


def _precedes(a: Term, b: Term) -> Term:
    return either(less(a, b), both(is_nan(b), apply("invert", is_nan(a))))


def short_order(x: Term, axis: int) -> tuple[Term, Term]:
    """A stable argsort by comparing all pairs, and whether there were no ties."""
    n, rank = x.shape[axis], len(x.shape)
    if n > LONGEST_RANKED or x.size == 0:
        raise NoKernel
    shape, across = (*x.shape, n), [rank if at == axis else at for at in range(rank)]
    own, other = place(x, range(rank), shape), place(x, across, shape)
    here, there = (place(constant(x.scope.table, np.arange(n, dtype=INDEX)), [at], shape) for at in (axis, rank))
    before, after = _precedes(other, own), _precedes(own, other)
    ranks = reduce("add", cast(either(before, both(less(there, here), apply("invert", after))), INDEX), [rank])
    order = reduce("maximum", where(equal(place(ranks, across, shape), here), there, 0), [rank])
    return order, equal(reduce("add", cast(before, INDEX)), x.size * (n - 1) // 2)


def search_sorted(table: Term, x: Term, side: str) -> Term:
    """A binary search in a fixed number of steps."""
    count, found = table.size, full(x.scope.table, x.shape, 0, INDEX)
    for power in reversed(range(count.bit_length())):
        further = apply("minimum", add(found, 2**power), count)
        entry = gather(table, SelectedTerms(x.shape, (0,), (add(further, -1),)))
        passed = _precedes(entry, x) if side == "left" else apply("invert", _precedes(x, entry))
        found = where(passed, further, found)
    return found
