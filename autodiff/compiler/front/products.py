"""Contractions. Only large matrix products go to BLAS; the rest are sums of products, which fuse like any other."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence

from autodiff.compiler.front.algebra import for_dtype, reduce
from autodiff.compiler.front.terms import Routine, Term
from autodiff.compiler.front.views import full, place, reshape, swap_last

Labels = Sequence[Hashable]
THINNEST_BLAS_SIDE = 16
SMALLEST_BLAS_MATRIX = 64 * 64  # loops do as well while one matrix of the three stays in the first cache


def contract(x: Term, y: Term, x_labels: Labels, y_labels: Labels, out: Labels) -> Term:
    """`einsum` of two operands of one dtype, whose axes of length 1 broadcast."""
    extents: dict[Hashable, int] = {}
    for label, extent in [*zip(x_labels, x.shape), *zip(y_labels, y.shape)]:
        if extents.get(label, 1) == 1:
            extents[label] = extent
    shape = tuple(extents[label] for label in out)
    if 0 in extents.values():
        return full(x.scope.table, shape, 0, x.dtype)

    def arranged(term: Term, labels: Labels, order: Labels) -> Term:
        positions = [order.index(label) if label in order else None for label in labels]
        return place(term, positions, tuple(extents[label] for label in order))

    in_x = [label for label, extent in zip(x_labels, x.shape) if extent > 1]
    in_y = [label for label, extent in zip(y_labels, y.shape) if extent > 1]
    batch = [label for label in out if label in in_x and label in in_y]
    rows = [label for label in out if label in in_x and label not in in_y]
    columns = [label for label in out if label in in_y and label not in in_x]
    inner = [label for label in in_x if label not in out]
    m, n, k = (math.prod(extents[label] for label in labels) for labels in (rows, columns, inner))
    if x.dtype.kind == "f" and min(m, n, k) >= THINNEST_BLAS_SIDE and min(m * n, n * k, m * k) >= SMALLEST_BLAS_MATRIX:
        if out.index(columns[0]) < out.index(rows[0]) and all(
            label in in_y for label in inner
        ):  # the result then comes out in its own order
            return contract(y, x, y_labels, x_labels, out)
        leading = tuple(extents[label] for label in batch)
        a = reshape(arranged(x, x_labels, batch + rows + inner), (*leading, m, k))
        b = reshape(arranged(y, y_labels, batch + inner + columns), (*leading, k, n))
        order = batch + rows + columns
        return arranged(reshape(_gemm(a, b), tuple(extents[label] for label in order)), order, out)

    # Summed axes keep their places in the largest array, so that the loops match those of its other readers.
    arrays = sorted([(x.size, in_x), (y.size, in_y), (math.prod(shape), out)], key=lambda pair: -pair[0])
    joint = list(dict.fromkeys(label for _, labels in arrays for label in labels if extents[label] > 1))
    kept = (label for label in out if label in joint)
    joint = [next(kept) if label in out else label for label in joint]
    if len(joint) > 2 and not {extents[label] for label in inner}.isdisjoint(shape):
        # Loops of one extent are named in order, and the result's readers will give the first name to its axis.
        joint.sort(key=lambda label: label not in out)
    x.scope.table.contracted.update(extents[label] for label in inner)
    factors = arranged(x, x_labels, joint), arranged(y, y_labels, joint)
    name = for_dtype("multiply", x.dtype) if x.dtype.kind == "b" else "product"
    products = x.scope.table.make("map", factors, name, factors[0].shape, x.dtype)
    total = reduce("add", products, [axis for axis, label in enumerate(joint) if label not in out])
    return arranged(total, [label for label in joint if label in out], out)


def _gemm(a: Term, b: Term) -> Term:
    *leading, m, k = a.shape
    n = b.shape[-1]
    results, cycles = (((*leading, m, n), a.dtype),), a.size * n * a.dtype.itemsize / 128
    return call(Routine("gemm", (m, n, k), tuple(leading), results, cycles), a, b)[0]


def turned(x: Term) -> Term:
    """`x`, made directly if it is the transpose of a large product. That repays only if nothing reads the product."""
    if x.kind == "view" and len(x.shape) > 1 and (product := swap_last(x)).kind == "pick":
        routine, operands = product.inputs[0].params, product.inputs[0].inputs
        if isinstance(routine, Routine) and routine.name == "gemm":
            return _gemm(*map(swap_last, reversed(operands)))
    return x


def call(routine: Routine, *operands: Term) -> list[Term]:
    table = operands[0].scope.table
    term = table.make("call", operands, routine, (), operands[0].dtype)
    return [table.pick(term, position, *layout) for position, layout in enumerate(routine.results)]
