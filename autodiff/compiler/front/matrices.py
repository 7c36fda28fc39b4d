"""Solves, inverses and determinants. All of them on one matrix share one LU factorisation.

Small matrices are eliminated entry by entry, which vectorises over a batch; larger ones go to native routines.
"""

from __future__ import annotations

from functools import reduce as fold
from typing import NamedTuple

import numpy as np

from autodiff.compiler.front.algebra import apply, cast, is_map, reduce
from autodiff.compiler.front.products import call
from autodiff.compiler.front.reals import (
    NoKernel,
    absolute,
    add,
    both,
    divide,
    either,
    equal,
    greater,
    multiply,
    negative,
    real_function,
    subtract,
    where,
)
from autodiff.compiler.front.terms import BOOL, BYTE, STATUS, Failure, Routine, Shape, Term
from autodiff.compiler.front.values import (
    Pair,
    Tentative,
    Value,
    choose,
    conjugate,
    convert,
    each,
    from_memory,
    magnitude,
    minus,
    over,
    parts,
    times,
    to_memory,
)
from autodiff.compiler.front.views import (
    broadcast,
    concatenate,
    constant,
    full,
    piece,
    reshape,
    swap_last,
    varying_axes,
)
from autodiff.compiler.native.library import Library

LARGEST_UNROLLED, LARGEST_EMBEDDED = 4, 32
SINGULAR = Failure(None, np.linalg.LinAlgError, "Singular matrix")
INDEFINITE = Failure(None, np.linalg.LinAlgError, "Matrix is not positive definite")


class Elimination(NamedTuple):
    """Every entry has the shape (..., 1, 1). `swaps[k]` says, for each row below `k`, if it was exchanged with it."""

    upper: list[list[Value]]
    swaps: list[dict[int, Term]]
    factors: list[dict[int, Value]]

    @property
    def pivots(self) -> list[Value]:
        return [row[k] for k, row in enumerate(self.upper)]


def _slice(x: Value, axis: int, position: int) -> Value:
    return each(lambda part: piece(part, axis, position, 1), x)


def _is_zero(x: Value) -> Term:
    return fold(both, [equal(part, 0) for part in parts(x)])


def _or_one(x: Value) -> Value:
    return each(lambda part: where(_is_zero(x), 1, part), x)


def _check(failure: Failure, failed: Term, excused: Term | None = None) -> None:
    if excused is not None:
        failed = both(failed, apply("invert", reshape(excused, failed.shape)))
    failed.scope.table.check(failure, reduce("bitwise_or", failed))


def _eliminate(a: Value) -> Elimination:
    n = a.shape[-1]
    rows = [[_slice(_slice(a, -2, i), -1, j) for j in range(n)] for i in range(n)]
    done = Elimination(rows, [], [])
    for k in range(n):
        swaps = {}
        for i in range(k + 1, n):
            swap = swaps[i] = greater(*(fold(add, map(absolute, parts(rows[at][k]))) for at in (i, k)))
            for j in range(k, n):
                rows[k][j], rows[i][j] = choose(swap, rows[i][j], rows[k][j]), choose(swap, rows[k][j], rows[i][j])
        factors = {i: over(rows[i][k], _or_one(rows[k][k])) for i in swaps}
        for i, factor in factors.items():
            rows[i][k + 1 :] = [minus(rows[i][j], times(factor, rows[k][j])) for j in range(k + 1, n)]
        done.swaps.append(swaps)
        done.factors.append(factors)
    return done


def _solve_small(a: Value, b: Value, excused: Term | None = None) -> Value:
    done, n = _eliminate(a), a.shape[-1]
    _check(SINGULAR, fold(either, map(_is_zero, done.pivots)), excused)
    rows = [_slice(b, -2, i) for i in range(n)]
    for k in range(n):
        for i, swap in done.swaps[k].items():
            rows[k], rows[i] = choose(swap, rows[i], rows[k]), choose(swap, rows[k], rows[i])
        for i, factor in done.factors[k].items():
            rows[i] = minus(rows[i], times(factor, rows[k]))
    for k in reversed(range(n)):
        for j in range(k + 1, n):
            rows[k] = minus(rows[k], times(done.upper[k][j], rows[j]))
        rows[k] = over(rows[k], done.upper[k][k])
    return each(lambda *pieces: concatenate(pieces, -2), *rows)


def _signed_product(done: Elimination, factors: list[Value], batch: Shape) -> Value:
    product = fold(times, factors)
    for swap in (swap for swaps in done.swaps for swap in swaps.values()):
        product = choose(swap, each(negative, product), product)
    return each(lambda part: reshape(add(part, 0.0), batch), product)


def _is_small(a: Value) -> bool:
    if 0 in a.shape:
        raise NoKernel
    return a.shape[-1] <= LARGEST_UNROLLED


def real_matrix(a: Value) -> Term:
    if not isinstance(a, Term) or a.size == 0:
        raise NoKernel
    return a


def _untransposed(a: Term) -> tuple[Term, bool]:
    flipped = a.kind == "view" and swap_last(a) is a.inputs[0]
    return (a.inputs[0] if flipped else a), flipped


def run_routine(name: str, options: tuple, operands: list[Term], *cores: Shape) -> list[Term]:
    """Call a routine on operands with two trailing axes each. Its results end in `cores`; last is whether it failed."""
    batch, dtype = np.broadcast_shapes(*(x.shape[:-2] for x in operands)), options[0]
    results = [((*batch, *core), BYTE if name == "lu" else dtype) for core in cores]
    routine = Routine(name, options, batch, (*results, (batch, STATUS)))
    *outputs, status = call(routine, *(broadcast(x, (*batch, *x.shape[-2:])) for x in operands))
    return [*outputs, apply("not_equal", status, 0)]


class FactorTerms(NamedTuple):
    """The LU factors of a matrix, or if `flipped`, of its transpose."""

    packed: Term
    singular: Term
    flipped: bool
    options: tuple[np.dtype, int]


def _factorise(a: Value) -> FactorTerms:
    matrix, flipped = _untransposed(real_matrix(a))
    options = matrix.dtype, matrix.shape[-1]
    packed, singular = run_routine("lu", options, [matrix], (1, Library().lu_bytes(*options)))
    return FactorTerms(packed, singular, flipped, options)


def solve(a: Value, b: Value) -> Value:
    if _is_small(a):
        return _solve_small(a, b)
    if isinstance(a, Pair):
        return _solve_complex(a, b)
    packed, singular, flipped, options = _factorise(a)
    _check(SINGULAR, singular)
    return run_routine("lu_solve", (*options, b.shape[-1], flipped), [packed, real_matrix(b)], b.shape[-2:])[0]


def _solve_complex(a: Pair, b: Value) -> Value:
    """A solve with a transpose, as in a gradient, shares the factors of the matrix that was there first."""
    turned = Pair(*map(swap_last, a))
    flipped = sum(part.serial for part in turned) < sum(part.serial for part in a)
    (real, imag), (n, columns) = turned if flipped else a, b.shape[-2:]
    if n > LARGEST_EMBEDDED and 0 not in b.shape:
        options, matrix = (real.dtype, n), _by_columns(Pair(real, imag))
        packed, singular = run_routine("complex_lu", options, [matrix], (1, 2 * n * n + n))
        _check(SINGULAR, singular)
        x = run_routine("complex_solve", (*options, columns, flipped), [packed, _by_columns(b)], (columns, 2 * n))[0]
        return each(swap_last, from_memory(reshape(x, (*x.shape[:-1], n, 2)), np.result_type(x.dtype, 1j)))
    # A real system of twice the size, whose transpose stands for the conjugate transpose.
    matrix = concatenate([concatenate([real, negative(imag)], -1), concatenate([imag, real], -1)], -2)
    x = real_matrix(
        solve(swap_last(matrix) if flipped else matrix, concatenate(parts(conjugate(b) if flipped else b), -2))
    )
    found = Pair(piece(x, -2, 0, n), piece(x, -2, n, n))
    return conjugate(found) if flipped else found


def _by_columns(x: Value) -> Term:
    """A complex matrix as LAPACK takes it."""
    stored = to_memory(each(swap_last, x))
    return reshape(stored, (*stored.shape[:-2], 2 * stored.shape[-2]))


def _is_identity(x: Term) -> bool:
    source = x.inputs[0] if x.kind == "view" else x
    eye = np.eye(x.shape[-1])
    return source.kind == "constant" and x is broadcast(source, x.shape) and np.array_equal(source.params, eye)


def inv(a: Value, excused: Term | None = None) -> Value:
    first, rank = parts(a)[0], len(a.shape)
    chosen = first.inputs[0] if is_map(first, "astype") else first
    if a is first and is_map(chosen, "where") and excused is None:
        # A determinant's gradient puts the identity in a singular matrix's place. That needs no second factorisation.
        singular, eye, matrix = chosen.inputs
        if varying_axes(singular).isdisjoint([rank - 2, rank - 1]) and _is_identity(eye):
            inverse = inv(cast(matrix, first.dtype), piece(piece(singular, -1, 0, 1), -2, 0, 1))
            return choose(singular, cast(eye, first.dtype), inverse)
    if _is_small(a):
        eye = constant(first.scope.table, np.eye(a.shape[-1], dtype=first.dtype))
        return _solve_small(a, eye if a is first else convert(eye, np.result_type(first.dtype, 1j)), excused)
    packed, singular, flipped, options = _factorise(a)
    _check(SINGULAR, singular, excused)
    found = run_routine("lu_inverse", options, [packed], a.shape[-2:])[0]
    return swap_last(found) if flipped else found


def det(a: Value) -> Value:
    if _is_small(a):
        done = _eliminate(a)
        return _signed_product(done, done.pivots, a.shape[:-2])
    factors = _factorise(a)
    return run_routine("lu_det", factors.options, [factors.packed], ())[0]


def slogdet(a: Value) -> list[Value]:
    if not _is_small(a):
        factors = _factorise(a)
        return [*run_routine("lu_slogdet", factors.options, [factors.packed], (), ())[:2]]
    done = _eliminate(a)
    sizes = [magnitude(pivot) for pivot in done.pivots]
    phases = [
        real_function("sign", [pivot]) if isinstance(pivot, Term) else over(pivot, where(equal(size, 0), 1, size))
        for pivot, size in zip(done.pivots, sizes)
    ]
    logarithm = fold(add, [apply("log", size) for size in sizes])
    return [_signed_product(done, phases, a.shape[:-2]), reshape(logarithm, a.shape[:-2])]


def cofactors(a: Value) -> Tentative:
    """The determinant times the transposed inverse, unless a matrix is too near to singular for that."""
    determinant, first = det(a), parts(a)[0]
    inverse = inv(a, full(first.scope.table, a.shape[:-2], True, BOOL))
    weight = each(lambda part: reshape(part, (*part.shape, 1, 1)), determinant)
    found = times(weight, each(swap_last, inverse))
    normal = apply("greater_equal", magnitude(determinant), np.finfo(first.dtype).tiny)
    finite = fold(both, [real_function("isfinite", [part]) for part in parts(found)])
    return Tentative([found], both(reduce("bitwise_and", normal), reduce("bitwise_and", finite)))


def cholesky(a: Value) -> Value:
    matrix, n = real_matrix(a), a.shape[-1]
    if not _is_small(a):
        lower, failed = run_routine("cholesky", (matrix.dtype, n), [matrix], a.shape[-2:])
        _check(INDEFINITE, failed)
        return lower
    rows = [[piece(piece(matrix, -2, i, 1), -1, j, 1) for j in range(i + 1)] for i in range(n)]
    for i, row in enumerate(rows):
        for j in range(i + 1):
            rest = fold(subtract, [multiply(row[p], rows[j][p]) for p in range(j)], row[j])
            if i == j:
                _check(INDEFINITE, apply("less_equal", rest, 0))
            row[j] = apply("sqrt", rest) if i == j else divide(rest, rows[j][j])
    zero = full(matrix.scope.table, rows[0][0].shape, 0, matrix.dtype)
    return concatenate([concatenate(row + [zero] * (n - len(row)), -1) for row in rows], -2)


def solve_triangular(a: Value, b: Value, lower: bool, unit_diagonal: bool = False) -> Value:
    if not _is_small(a):
        matrix, flipped = _untransposed(real_matrix(a))
        options = matrix.dtype, *b.shape[-2:], lower != flipped, flipped, unit_diagonal
        x, failed = run_routine("solve_triangular", options, [matrix, real_matrix(b)], b.shape[-2:])
        _check(SINGULAR, failed)
        return x
    rows: dict[int, Value] = {}
    for i in range(a.shape[-1])[:: 1 if lower else -1]:
        entries = _slice(a, -2, i)
        rest = fold(minus, [times(_slice(entries, -1, j), row) for j, row in rows.items()], _slice(b, -2, i))
        if not unit_diagonal:
            _check(SINGULAR, _is_zero(_slice(entries, -1, i)))
        rows[i] = rest if unit_diagonal else over(rest, _slice(entries, -1, i))
    return each(lambda *pieces: concatenate(pieces, -2), *(rows[i] for i in sorted(rows)))
