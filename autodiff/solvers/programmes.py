"""Linear programmes. A solution is a vertex: it solves the constraints that are tight there, as equations."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg, optimize, sparse

from autodiff.solvers.attached import pinned, provided
from autodiff.solvers.calls import Call, plain, solver
from autodiff.solvers.kernels import doubles
from autodiff.solvers.minima import bounds_of
from gradients import Traced
from gradients.scipy_ops.sparse.entries import Entries, entries_of, product, summed_into
from gradients.scipy_ops.sparse.solves import joined, scaled_identity, solve
from gradients.traced import Array, may_vary

_TIGHT = 1e-9


class Rows(NamedTuple):
    """`matrix @ x` may not pass `limit`, on whichever side. An `is_fixed` row is an equation."""

    matrix: Entries
    limit: Array
    is_fixed: Any = False


def _rows(matrix: Any, limit: Any, is_fixed: Any = False) -> Rows:
    if matrix is None or not np.size(plain(doubles(limit))):
        return Rows(scaled_identity(np.float64(1), 0), np.zeros(0))
    matrix = matrix if sparse.issparse(matrix) else np.atleast_2d(doubles(matrix))
    values, *places = entries_of(matrix)
    return Rows(
        Entries(doubles(values), *places), np.broadcast_to(doubles(limit).reshape(-1), matrix.shape[0]), is_fixed
    )


def _stacked(blocks: Sequence[Rows]) -> Rows:
    starts = np.cumsum([0, *[len(block.limit) for block in blocks]])
    matrix = joined(*[block.matrix._replace(rows=block.matrix.rows + start) for block, start in zip(blocks, starts)])
    is_fixed = np.concatenate([np.broadcast_to(block.is_fixed, len(block.limit)) for block in blocks])
    return Rows(matrix, np.concatenate([block.limit for block in blocks]), is_fixed)


def _independent(matrix: Any, tight: np.ndarray) -> np.ndarray:
    """As many of the `tight` rows as have full rank. Those with one entry are taken first, which leaves few."""
    rows = matrix[tight]
    singles = np.flatnonzero(np.diff(rows.indptr) == 1)
    settled, first = np.unique(rows.indices[rows.indptr[singles]], return_index=True)
    others = np.flatnonzero(np.diff(rows.indptr) > 1)
    rest = rows[others][:, np.setdiff1d(np.arange(matrix.shape[1]), settled)].toarray()
    if not rest.size:
        return tight[singles[first]]
    rest /= np.max(np.abs(rest), axis=0, keepdims=True) + 1e-300
    triangle, order = linalg.qr(
        (rest / (np.max(np.abs(rest), axis=1, keepdims=True) + 1e-300)).T, mode="r", pivoting=True
    )
    return tight[np.append(singles[first], others[order[: np.count_nonzero(np.abs(np.diag(triangle)) > _TIGHT)]])]


def _vertex(call: Call, cost: Array, blocks: Sequence[Rows], found: np.ndarray) -> tuple[Array, list[Array]]:
    """The solution, and for each block the slopes of the optimal cost in its limits."""
    size, identity = len(found), scaled_identity(np.float64(1), len(found))
    is_integer = np.broadcast_to(call.setting("integrality", 0), size) % 2 == 1
    # A semi-continuous unknown may be zero, outside its bounds.
    is_chosen = is_integer | (np.broadcast_to(call.setting("integrality", 0), size) == 2) & (found == 0)
    rows, limit, is_fixed = _stacked([Rows(identity, np.where(is_chosen, found, np.inf), is_chosen), *blocks])
    matrix = sparse.csr_array((plain(rows.values), (rows.rows, rows.columns)), (len(limit), size))
    matrix.eliminate_zeros()
    gap = np.abs(matrix @ found - plain(limit))
    tight = np.flatnonzero(is_fixed | (gap <= _TIGHT * (abs(matrix) @ (np.abs(found) + 1e-3 * np.max(np.abs(found))))))
    basis = _independent(matrix, tight)
    if len(basis) < size:
        why = f"The solution of {call.name} is not at a vertex, so it is not unique or not accurate."
        x = provided(pinned(found, np.broadcast_to(call.source(), size)), np.False_, why, 'use method="highs-ds".')
        return x, [np.broadcast_to(x[0], len(block.limit)) for block in blocks]
    places = np.full(len(limit), -1)
    places[basis] = np.arange(size)
    kept = np.flatnonzero(places[rows.rows] >= 0)
    square = Entries(rows.values[kept], places[rows.rows[kept]], rows.columns[kept])
    x, prices = pinned(found, solve(square, limit[basis])), solve(square, cost, transposed=True)
    # At a degenerate vertex there may be no derivative. Whether there is depends on which way the data move.
    is_free = np.abs(plain(prices)) * abs(matrix[basis]).max(axis=1).toarray() <= _TIGHT * np.max(np.abs(plain(cost)))
    doubts = [cost] * bool(np.any(is_free & ~is_fixed[basis])) + [limit, rows.values] * (len(tight) > size)
    for value in doubts:
        if isinstance(value, Traced) and may_vary(value):
            value.note_tie()
    slopes = summed_into(len(limit), basis, prices)
    if len(tight) > size:
        slopes = provided(
            slopes, np.False_, f"The marginals of {call.name} are not unique here.", "move off this point."
        )
    return x, np.split(slopes, np.cumsum([size, *[len(block.limit) for block in blocks[:-1]]]))[1:]


def _bound_rows(bounds: Any, size: int) -> list[Rows]:
    found = bounds_of(bounds, in_pairs=True)
    limits = (found[0].lower, found[0].upper) if found else (-np.inf, np.inf)
    return [Rows(scaled_identity(np.float64(1), size), np.broadcast_to(doubles(x), size)) for x in limits]


@solver(optimize.linprog)
def _linprog(call: Call) -> Any:
    call.on_tape_only()
    result, cost, bounds = call.run(), doubles(call["c"]).reshape(-1), call["bounds"]
    if not result.success:
        return call.fields(result, call.source())
    bounds = (0, None) if bounds is None or not isinstance(bounds, optimize.Bounds) and not len(bounds) else bounds
    bounds = [bounds] if not isinstance(bounds, optimize.Bounds) and not np.iterable(bounds[0]) else bounds
    blocks = [
        _rows(call["A_ub"], call["b_ub"]),
        _rows(call["A_eq"], call["b_eq"], True),
        *_bound_rows(bounds, len(cost)),
    ]
    x, prices = _vertex(call, cost, blocks, result.x)
    gaps = [block.limit - product(block.matrix, x, len(block.limit)) for block in blocks]
    fields = call.updated(result, x, fun=lambda: cost @ x, slack=lambda: gaps[0], con=lambda: gaps[1])
    for name, gap, price in zip(("ineqlin", "eqlin", "lower", "upper"), gaps, prices):
        if name in result and not np.any(call.setting("integrality", 0)):
            fields[name].residual = pinned(result[name].residual, -gap if name == "lower" else gap)
            fields[name].marginals = pinned(result[name].marginals, price)
    return fields


@solver(optimize.milp)
def _milp(call: Call) -> Any:
    call.on_tape_only()
    result, cost, bounds, given = call.run(), doubles(call["c"]).reshape(-1), call["bounds"], call["constraints"]
    if not result.success:
        return call.fields(result, call.source())
    is_one = (
        isinstance(given, optimize.LinearConstraint)
        or given
        and not isinstance(given[0], (optimize.LinearConstraint, tuple))
    )
    blocks: list[Rows] = []
    for part in [given] if is_one else given or ():
        matrix, lower, upper = (part.A, part.lb, part.ub) if isinstance(part, optimize.LinearConstraint) else part
        is_equation = plain(doubles(lower)) == plain(doubles(upper))
        blocks += _rows(matrix, lower, is_equation), _rows(matrix, np.where(is_equation, np.inf, doubles(upper)))
    limits = (
        (0, np.inf) if bounds is None else (bounds.lb, bounds.ub) if isinstance(bounds, optimize.Bounds) else bounds
    )
    identity = scaled_identity(np.float64(1), len(cost))
    blocks += [Rows(identity, np.broadcast_to(doubles(x), len(cost))) for x in limits]
    x, _ = _vertex(call, cost, blocks, result.x)
    return call.updated(result, x, fun=lambda: cost @ x)
