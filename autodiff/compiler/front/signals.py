"""Correlations, short Fourier transforms and searches, in terms of products and gathers."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from autodiff.compiler.front.algebra import apply, is_nan
from autodiff.compiler.front.indexing import Selection, gather
from autodiff.compiler.front.products import contract
from autodiff.compiler.front.reals import NoKernel, add, both, either, less, where
from autodiff.compiler.front.terms import INDEX, Axis, Term
from autodiff.compiler.front.values import Value, constant_value, each, parts
from autodiff.compiler.front.views import full, identity, view

LONGEST_DENSE_TRANSFORM = 64


def correlate(x: Term, kernel: Term) -> Term:
    """`out[k] = sum(x[k + n] * kernel[n])` on the last axis, wherever the kernel fits."""
    *batch, length = x.shape
    rank, taps = len(batch), kernel.shape[-1]
    axes = *identity(tuple(batch)), Axis(0, ((rank, 1), (rank + 1, 1)))
    windows = view(x, axes, (*batch, length - taps + 1, taps))
    left, right = range(-rank, 0), range(1 - len(kernel.shape), 0)
    return contract(windows, kernel, [*left, "k", "n"], [*right, "n"], [*max(left, right, key=len), "k"])


def dense_transform(x: Value, axis: int, transform: Callable[[np.ndarray], np.ndarray]) -> Value:
    """A short `transform` of rows, linear over the reals, as a product with its matrix."""
    first = parts(x)[0]
    length, labels = first.shape[axis], list(range(len(first.shape)))
    if not 0 < length <= LONGEST_DENSE_TRANSFORM:
        raise NoKernel
    out = [*labels[:axis], "new", *labels[axis + 1 :]]
    results = []
    for part, unit in zip(parts(x), (1, 1j)):
        matrix = transform(unit * np.eye(length))
        matrix = matrix.astype(np.result_type(part.dtype, 1j) if matrix.dtype.kind == "c" else part.dtype)
        weights = constant_value(part.scope.table, matrix)
        results.append(each(lambda w, part=part: contract(part, w, labels, [axis, "new"], out), weights))
    return each(add, *results) if len(results) == 2 else results[0]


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
