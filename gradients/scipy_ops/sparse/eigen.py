"""A few eigenpairs of a real symmetric sparse matrix. Each vector that is used costs one sparse solve."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse import linalg

from gradients.base.indexing import getitem
from gradients.errors import UnsupportedError
from gradients.numpy_ops.linalg.degenerate import gaps, negligible, shared
from gradients.numpy_ops.linalg.matrices import unless
from gradients.op import Flags, Op
from gradients.scipy_ops.sparse.entries import Entries, inexact, product
from gradients.scipy_ops.sparse.solves import joined, on_matrix, operator_entries, scaled_identity, solve
from gradients.traced import Array, Spec, is_complex, observe, spec_of


def _evaluate(*operands: np.ndarray, size: int, count: int, general: bool, options: Any) -> tuple[np.ndarray, ...]:
    a, mass = (sparse.csc_array((part[0], part[1:]), (size, size)) for part in (operands[:3], operands[3:]))
    # A seeded start makes the signs of the vectors the same on every call.
    settings = {"v0": np.random.default_rng(0).uniform(-1, 1, size)} | dict(options)
    return tuple(linalg.eigsh(a, count, mass if general else None, **settings))


def _pull(g: Sequence[Array], needed: Flags, operands: Sequence[Any], out: Any, size: int, **_: Any) -> list[Array]:
    (values, vectors), a, mass = out, Entries(*operands[:3]), Entries(*operands[3:])
    left: Any = 0 if g[0] is None else vectors * shared(g[0], values)
    rescaled: Any = 0
    if g[1] is not None:
        inside, border, solutions = np.arange(size), np.full(size, size), []
        for at, value in enumerate(values):
            edge = product(mass, vectors[:, at], size)
            parts = (
                a,
                mass._replace(values=-value * mass.values),
                Entries(edge, inside, border),
                Entries(edge, border, inside),
            )
            solutions.append(solve(joined(*parts), np.concatenate([g[1][:, at], np.zeros(1, values.dtype)])))
        repeated = np.sum(negligible(gaps(values), values), -1) > 1
        solution = unless(repeated, np.stack(solutions, 1))
        left, rescaled = left - solution[:size], vectors * solution[size] / 2

    def at_entries(matrix: Entries, left: Array) -> Array:
        return np.sum(getitem(left, matrix.rows) * getitem(vectors, matrix.columns), 1)

    to_mass = at_entries(mass, -left * values - rescaled) if needed[3] else None
    return [at_entries(a, left) if needed[0] else None, None, None, to_mass, None, None]


_eigsh = Op(
    "eigsh",
    _evaluate,
    pullback=_pull,
    infer=lambda values, *_, size, count, **params: (Spec((count,), values.dtype), Spec((size, count), values.dtype)),
    multiple=True,
)


def _pull_given(g: Sequence[Array], needed: Flags, operands: Sequence[Any], out: Any) -> list[Array]:
    return [None, None, *_pull(g, needed[2:], operands[2:], out, len(out[1]))]


eigenpairs = Op(
    "eigenpairs",
    lambda values, vectors, *entries: (values, vectors),
    pullback=_pull_given,
    infer=lambda values, vectors, *entries: (spec_of(values), spec_of(vectors)),
    multiple=True,
)
"""`eigenpairs(values, vectors, *matrix, *mass)` gives their derivatives to pairs that another solver found."""


@on_matrix(linalg.eigsh)
def eigsh(
    A: Any,
    k: int = 6,
    M: Any = None,
    sigma: Any = None,
    which: str = "LM",
    v0: Any = None,
    ncv: Any = None,
    maxiter: Any = None,
    tol: float = 0,
    return_eigenvectors: bool = True,
    mode: str = "normal",
    rng: Any = None,
) -> Any:
    a, size = inexact(operator_entries(A)), A.shape[0]
    if is_complex(a.values) or mode == "buckling":
        raise UnsupportedError("eigsh has a rule only for real definite problems.", "use scipy.linalg.eigh.")
    mass = scaled_identity(a.values.dtype.type(1), size) if M is None else inexact(operator_entries(M), a.values)
    options = {"sigma": observe(sigma), "which": which, "ncv": ncv, "maxiter": maxiter, "tol": tol, "mode": mode}
    if v0 is not None:
        options["v0"] = tuple(np.asarray(observe(v0)).tolist())
    values, vectors = _eigsh(*a, *mass, size=size, count=k, general=M is not None, options=(*options.items(),))
    if return_eigenvectors:
        return values, vectors
    # Without vectors ARPACK leaves the values in the order in which it ranks them.
    ranked = values if sigma is None else 1 / (values - observe(sigma))
    keys = {"LM": np.abs(ranked), "SM": -np.abs(ranked), "SA": -ranked}.get(which, ranked)
    return values if sigma is not None else getitem(values, np.argsort(keys))
