"""`pinv` and `lstsq` of real matrices that are far from singular, by two passes of Cholesky QR, which they share.

The second pass restores the digits that the first loses by squaring the matrix, so the results are as accurate as
those of an SVD. Any other matrix is left to NumPy.
"""

from __future__ import annotations

from functools import reduce as fold

import numpy as np

from autodiff.compiler.front.algebra import apply, reduce
from autodiff.compiler.front.matrices import real_matrix, run_routine
from autodiff.compiler.front.products import contract
from autodiff.compiler.front.reals import NoKernel, absolute, both, less, multiply, subtract
from autodiff.compiler.front.terms import Term
from autodiff.compiler.front.values import Tentative, Value
from autodiff.compiler.front.views import constant, full, swap_last
from autodiff.tape.partials.axes import contraction_labels

LARGEST_CONDITION = 1e6


def _product(x: Term, y: Term) -> Term:
    return contract(x, y, *contraction_labels([x.shape, y.shape], {}))


def _substituted(lower: Term, b: Term, transposed: bool = False) -> Term:
    return run_routine("solve_triangular", (b.dtype, *b.shape[-2:], True, transposed, False), [lower, b], b.shape[-2:])[
        0
    ]


def _squared_norm(x: Term) -> Term:
    return reduce("add", multiply(x, x), [len(x.shape) - 2, len(x.shape) - 1])


def _solution(a: Term, b: Term | None, cutoff: float) -> Tentative:
    """For a matrix that is not wide. `b` is the identity if it is None."""
    n, rows, factors, tests = a.shape[-1], swap_last(a), [], []
    for _ in range(2):
        lower, failed = run_routine("cholesky", (a.dtype, n), [_product(rows, swap_last(rows))], (n, n))
        rows = _substituted(lower, rows)
        factors.append(lower)
        tests.append(apply("invert", failed))
    eye = constant(a.scope.table, np.eye(n))
    # The product of these norms bounds the condition number. A NaN or an overflow on the way fails the tests.
    condition = multiply(_squared_norm(factors[0]), _squared_norm(_substituted(factors[0], eye)))
    tests.append(less(condition, max(2 * cutoff, 1 / LARGEST_CONDITION) ** -2))
    tests.append(less(absolute(subtract(factors[1], eye)), 0.1 / n))
    x = rows if b is None else _product(rows, b)
    for lower in reversed(factors):
        x = _substituted(lower, x, transposed=True)
    return Tentative([x], fold(both, [reduce("bitwise_and", test) for test in tests]))


def pinv(a: Value, cutoff: float) -> Tentative:
    matrix = real_matrix(a)
    if matrix.shape[-2] >= matrix.shape[-1]:
        return _solution(matrix, None, cutoff)
    (x,), holds = _solution(swap_last(matrix), None, cutoff)
    return Tentative([swap_last(real_matrix(x))], holds)


def lstsq(a: Value, b: Value, cutoff: float) -> Tentative:
    """For a graph that does not read the singular values."""
    matrix, (m, n) = real_matrix(a), a.shape
    if m < n:
        raise NoKernel
    (x,), holds = _solution(matrix, real_matrix(b), cutoff)
    table = matrix.scope.table
    return Tentative([x, full(table, (), n, np.dtype(np.int32)), full(table, (n,), np.nan, matrix.dtype)], holds)
