"""Correlations and searches, in terms of products and gathers."""

from __future__ import annotations

from autodiff.compiler.front.algebra import apply, is_nan
from autodiff.compiler.front.indexing import Selection, gather
from autodiff.compiler.front.products import contract
from autodiff.compiler.front.reals import add, both, either, less, where
from autodiff.compiler.front.terms import INDEX, Axis, Term
from autodiff.compiler.front.views import full, identity, view


def correlate(x: Term, kernel: Term) -> Term:
    """`out[k] = sum(x[k + n] * kernel[n])` on the last axis, wherever the kernel fits."""
    *batch, length = x.shape
    rank, taps = len(batch), kernel.shape[-1]
    axes = *identity(tuple(batch)), Axis(0, ((rank, 1), (rank + 1, 1)))
    windows = view(x, axes, (*batch, length - taps + 1, taps))
    left, right = range(-rank, 0), range(1 - len(kernel.shape), 0)
    return contract(windows, kernel, [*left, "k", "n"], [*right, "n"], [*max(left, right, key=len), "k"])


def search_sorted(table: Term, x: Term, side: str) -> Term:
    """A binary search in a fixed number of steps. As in NumPy, NaN sorts last."""

    def precedes(a: Term, b: Term) -> Term:
        return either(less(a, b), both(is_nan(b), apply("invert", is_nan(a))))

    count, found = table.size, full(x.scope.table, x.shape, 0, INDEX)
    for power in reversed(range(count.bit_length())):
        further = apply("minimum", add(found, 2**power), count)
        entry = gather(table, Selection(x.shape, (0,), (add(further, -1),)))
        passed = precedes(entry, x) if side == "left" else apply("invert", precedes(x, entry))
        found = where(passed, further, found)
    return found
