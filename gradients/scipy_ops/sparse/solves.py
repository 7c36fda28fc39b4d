"""Direct sparse solves, and exponentials. The rules for the iterative solvers are in `autodiff.solvers`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse import linalg

from gradients.arrays import as_array
from gradients.base.arithmetic import cast, stop_gradient
from gradients.base.indexing import getitem
from gradients.errors import UnsupportedError
from gradients.numpy_ops.linalg.matrices import conj
from gradients.op import Flags, Op
from gradients.private import private
from gradients.scipy_ops.following import beneath, follow
from gradients.scipy_ops.sparse import factors
from gradients.scipy_ops.sparse.entries import Entries, compressed, entries_of, inexact, product, summed_into
from gradients.traced import Array, Spec, is_active, observe

_superlu = private("scipy.sparse.linalg._dsolve._superlu")
_PROBED_COLUMNS = 2000
"""An operator with no more columns than this is turned into a matrix, one product a column."""


def _evaluate(values: np.ndarray, rows: np.ndarray, columns: np.ndarray, b: np.ndarray, transposed: bool) -> Any:
    return factors.factorise(values, rows, columns, len(b)).solve(b, transposed) if b.size else b


def _pull(g: Array, needed: Flags, operands: Sequence[Any], out: Array, transposed: bool) -> list[Array]:
    values, rows, columns, _ = operands
    to_b = _solve(values, rows, columns, g, transposed=not transposed)
    if not needed[0]:
        return [None, None, None, to_b]
    terms = getitem(to_b, columns if transposed else rows) * getitem(out, rows if transposed else columns)
    return [-(terms if terms.ndim == 1 else np.sum(terms, 1)), None, None, to_b]


def _batch(operands: Sequence[Any], mapped: Flags, size: int, **params: Any) -> Array:
    if any(mapped[:3]):
        return _solve.family_batch(operands, mapped, size, **params)
    b = np.moveaxis(operands[3], 0, -1)
    return np.moveaxis(_solve(*operands[:3], b.reshape(len(b), -1), **params).reshape(b.shape), -1, 0)


_solve: Op = Op(
    "sparse_solve",
    _evaluate,
    pullback=_pull,
    infer=lambda values, rows, columns, b, transposed: Spec(b.shape, b.dtype),
    batch=_batch,
)


def solve(matrix: Entries, b: Array, transposed: bool = False) -> Array:
    matrix = inexact(matrix, b)
    return _solve(*matrix, cast(b, matrix.values.dtype), transposed=transposed)


def joined(*parts: Entries) -> Entries:
    return Entries(*[np.concatenate(column) for column in zip(*parts)])


def scaled_identity(value: Array, size: int, start: int = 0) -> Entries:
    places = np.arange(start, start + size)
    return Entries(np.broadcast_to(value, size), places, places)


def holds_tensor(operand: Any) -> bool:
    """Whether a matrix, or whatever an operator closes over, is traced."""
    if isinstance(operand, linalg.LinearOperator):
        return is_active(follow(operand.matvec, np.ones(operand.shape[1])))
    if sparse.issparse(operand):
        return is_active(
            follow(getattr, operand, "data") if operand.format in ("csr", "csc") else follow(operand.tocoo).data
        )
    return is_active(operand)


def operator_entries(operand: Any) -> Entries:
    if not isinstance(operand, linalg.LinearOperator):
        return entries_of(operand)
    if operand.shape[1] > _PROBED_COLUMNS:
        raise UnsupportedError(
            f"A LinearOperator with more than {_PROBED_COLUMNS} columns cannot be differentiated here.",
            "pass a sparse matrix in its place.",
        )
    return entries_of(np.stack([follow(operand.matvec, unit) for unit in np.eye(operand.shape[1])], 1))


def on_matrix(function: Any) -> Callable[[Any], Any]:
    """Stand in for a function of a matrix, unless nothing that it is given is traced."""

    def declare(body: Any) -> Any:
        @beneath(function, always=True)
        def call(*args: Any, **kwargs: Any) -> Any:
            if any(map(holds_tensor, (*args, *kwargs.values()))):
                return body(*args, **kwargs)
            return follow(function, *args, **kwargs)

        return body

    return declare


@on_matrix(linalg.spsolve)
def spsolve(A: Any, b: Any, permc_spec: Any = None, use_umfpack: bool = True) -> Any:
    dense = follow(b.toarray) if sparse.issparse(b) else as_array(b)
    if not A.shape[0] == A.shape[1] == len(dense):
        raise ValueError(f"matrix - rhs dimension mismatch ({A.shape} - {len(dense)})")
    is_vector = dense.size == len(dense)
    x = solve(entries_of(A), np.ravel(dense) if is_vector else dense)
    return follow(type(A) if sparse.issparse(A) else sparse.csc_array, x) if sparse.issparse(b) and not is_vector else x


@on_matrix(linalg.spsolve_triangular)
def spsolve_triangular(
    A: Any,
    b: Any,
    lower: bool = True,
    overwrite_A: bool = False,
    overwrite_b: bool = False,
    unit_diagonal: bool = False,
) -> Array:
    matrix = entries_of(A)
    offsets = matrix.rows - matrix.columns if lower else matrix.columns - matrix.rows
    read = np.flatnonzero(offsets >= unit_diagonal)
    matrix = Entries(*[getitem(column, read) for column in matrix])
    if unit_diagonal:
        matrix = joined(matrix, scaled_identity(matrix.values.dtype.type(1), A.shape[0]))
    return solve(matrix, as_array(b))


_incomplete = Op("scipy.sparse.linalg.spilu", lambda values, b: b, infer=lambda values, b: Spec(b.shape, b.dtype))
"""It has no rule: an incomplete factorisation serves as a preconditioner, which a solution does not depend on."""


class Factors:
    """What `splu` and `spilu` give for a differentiated matrix."""

    def __init__(self, matrix: Entries, size: int, incomplete: Any) -> None:
        self._matrix, self._incomplete, self.shape = matrix, incomplete, (size, size)

    def solve(self, rhs: Any, trans: str = "N") -> Array:
        rhs = as_array(rhs)
        if self._incomplete:
            return _incomplete(self._matrix.values, self._incomplete.solve(np.asarray(observe(rhs)), trans))
        values = conj(self._matrix.values) if trans == "H" else self._matrix.values
        return solve(self._matrix._replace(values=values), rhs, transposed=trans != "N")

    def __getattr__(self, name: str) -> Any:
        if name in ("L", "U", "perm_r", "perm_c", "nnz"):
            raise UnsupportedError(f"The {name} of a sparse LU has no gradient rule.", "use scipy.linalg.lu.")
        raise AttributeError(name)


@beneath(_superlu.gstrf)
def factorise(size: int, count: int, values: Array, indices: Any, pointers: Any, *args: Any, **options: Any) -> Factors:
    plain = options["ilu"] and _superlu.gstrf(size, count, *map(observe, (values, indices, pointers)), *args, **options)
    transposed = compressed(pointers, indices, values.copy())
    return Factors(Entries(transposed.values, transposed.columns, transposed.rows), size, plain)


_factored: Op = Op(
    "factored_solve",
    lambda b, factors, trans: factors.solve(b, trans),
    lambda g, _b, *, factors, trans: _factored(g, factors=factors, trans="T" if trans == "N" else "N"),
)


@beneath(linalg.SuperLU.solve)
def solve_by_factors(self: Any, rhs: Array, trans: str = "N") -> Array:
    if trans == "H":
        return conj(_factored(conj(rhs), factors=self, trans="T"))
    return _factored(rhs, factors=self, trans=trans)


_TAYLOR_TERMS, _TAYLOR_REACH = 26, 2.0  # The first term left out is below rounding, and so is its derivative.


def _propagated(matrix: Entries, x: Array, time: Any) -> Array:
    """`expm(time * matrix) @ x`. SciPy stops adding terms once they are small, which their derivatives may not be."""
    size = len(x)
    mean = stop_gradient(np.sum(getitem(matrix.values, np.flatnonzero(matrix.rows == matrix.columns)))) / size
    keys, places = np.unique(
        np.append(matrix.rows * size + matrix.columns, np.arange(size) * (size + 1)), return_inverse=True
    )
    values = time * summed_into(len(keys), places, np.concatenate([matrix.values, np.broadcast_to(-mean, size)]))
    rows, columns = np.divmod(keys, size)
    steps = max(math.ceil(np.max(summed_into(size, columns, np.abs(stop_gradient(values)))) / _TAYLOR_REACH), 1)
    for _ in range(steps):
        term = x
        for power in range(1, _TAYLOR_TERMS):
            term = product(Entries(values, rows, columns), term, size) / (steps * power)
            x = x + term
        x = x * np.exp(time * mean / steps)
    return x


@on_matrix(linalg.expm_multiply)
def expm_multiply(
    A: Any, B: Any, start: Any = None, stop: Any = None, num: Any = None, endpoint: Any = None, traceA: Any = None
) -> Any:
    matrix = inexact(operator_entries(A))
    x = follow(B.toarray) if sparse.issparse(B) else as_array(B)
    if all(option is None for option in (start, stop, num, endpoint)):
        x = _propagated(matrix, x, 1.0)
        return follow(type(B), x) if sparse.issparse(B) else x
    count = 50 if num is None else num
    states = [_propagated(matrix, x, start)]
    for _ in range(count - 1):
        states.append(_propagated(matrix, states[-1], (stop - start) / (count - (endpoint is None or endpoint))))
    return np.stack(states)
