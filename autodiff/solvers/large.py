"""Solving with the Jacobian of many equations: by sparse factors if its rows are short, and else without a matrix."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse import linalg

from autodiff.solvers.attached import like_first
from autodiff.solvers.kernels import Kernel
from autodiff.solvers.newton_check import LEAST_RECIPROCAL_CONDITION, newton_steps, singular, verify
from autodiff.solvers.slopes import Linearized
from autodiff.tensor.value import innermost
from autodiff.transforms.sparse import sparse_blocks
from gradients import Error, Op
from gradients.base.arithmetic import stop_gradient
from gradients.op import Flags
from gradients.scipy_ops.sparse.factors import Factors, factorise
from gradients.traced import Array

_SAMPLED_ROWS, _LONGEST_MEAN_ROW = 32, 200
_LARGEST_FACTORED = 2000  # If it is dense.
_TOLERANCE, _MOST_RESTARTS = 1e-10, 300
_ROUNDING = 1e-13


class _Jacobian:
    """At one point, on plain numbers."""

    def __init__(self, residual: Kernel, operands: Sequence[Any], solver: str) -> None:
        self.call = call = Linearized(residual, operands, [True, *[False] * (len(operands) - 1)])
        self.size, self.solver = len(call.value), solver
        self.factors: Factors | None = None
        rows = np.linspace(0, self.size - 1, _SAMPLED_ROWS).astype(int)
        if call.pattern(rows).nnz <= _SAMPLED_ROWS * _LONGEST_MEAN_ROW:
            with contextlib.suppress(Error):  # The rows that were not sampled may be too long.
                self._factorise(sparse_blocks(call.recording, [call.target], call.sources)[0][0])
        if self.factors is None and self.size <= _LARGEST_FACTORED:
            self._factorise(call.jacobian())

    def _factorise(self, matrix: Any) -> None:
        listed = sparse.coo_array(matrix)
        self.factors = factorise(listed.data, listed.row, listed.col, self.size)

    def times(self, v: np.ndarray, transposed: bool = False) -> np.ndarray:
        return np.array(self.call.pull(v)[0] if transposed else self.call.push([v[None]])[0])

    def solve(self, b: np.ndarray, transposed: bool = False, tolerance: float = _TOLERANCE) -> np.ndarray:
        if self.factors or not b.any() or not np.isfinite(b).all():
            return self.factors.solve(b, transposed) if self.factors else b
        operator = linalg.LinearOperator((self.size,) * 2, lambda v: self.times(v.reshape(-1), transposed), dtype=float)
        unit = np.max(np.abs(b))
        x, failure = linalg.lgmres(operator, b / unit, rtol=tolerance, maxiter=_MOST_RESTARTS)
        if failure:
            raise Error(
                f"The Jacobian at the solution of {self.solver} is too dense to factorise, and too badly conditioned "
                "to solve by iteration.",
                "precondition the equations themselves, or give a sum over all the unknowns an unknown of its own.",
            )
        return x * unit


class LargeSystem:
    """The Jacobian of `residual(x, *values)` in `x`, as ops. The last one that was used is kept."""

    def __init__(self, residual: Kernel, solver: str) -> None:
        self.residual, self.solver = residual, solver
        self.solve = Op(f"{solver} (its Jacobian)", self._solve, pullback=self._pull, infer=like_first)
        self._last: tuple[list[bytes], _Jacobian] | None = None

    def _at(self, *operands: Any) -> _Jacobian:
        key, last = [np.asarray(x).tobytes() for x in operands], self._last
        if last is None or last[0] != key:
            last = self._last = key, _Jacobian(self.residual, operands, self.solver)
        return last[1]

    def prepare(self, x: Array, values: Sequence[Any]) -> None:
        """Linearise now, for a residual that cannot be called later."""
        self._at(*map(innermost, [x, *values]))

    def _solve(self, b: np.ndarray, *operands: Any, transposed: bool) -> np.ndarray:
        return self._at(*operands).solve(b, transposed) if b.any() else b

    def _pull(self, g: Array, needed: Flags, operands: Sequence[Any], out: Array, transposed: bool) -> list[Any]:
        of_side = self.solve(g, *operands[1:], transposed=not transposed)
        if not any(needed[1:]):
            return [of_side, *[None] * len(needed[1:])]
        left, right = (out, of_side) if transposed else (of_side, out)

        def row(*point: Any) -> Array:
            return Linearized(self.residual, point, [True, *[False] * (len(point) - 1)]).pull(left)[0]

        found = iter(Linearized(row, operands[1:], needed[1:]).pull(-right))
        return [of_side, *[next(found) if flag else None for flag in needed[1:]]]

    def _correction(self, x: np.ndarray, slack: Any, *values: Any) -> np.ndarray:
        rough, signs = self._at(x, *values), np.random.default_rng(0).choice([-1.0, 1.0], len(x))
        # Rounding errors in the residual are about this large, and a singular Jacobian magnifies them past `x` itself.
        magnified = rough.solve(np.abs(rough.times(signs * np.abs(x))) * signs[::-1], tolerance=1e-3)
        if not np.max(np.abs(magnified)) * LEAST_RECIPROCAL_CONDITION <= np.max(np.abs(x)):
            raise singular(self.solver)
        steps = newton_steps(
            lambda z: self.residual(z, *values), lambda r: rough.solve(r, tolerance=1e-4), x, rough.call.value
        )
        total, sizes = np.sum(steps, axis=0), np.abs(x) + np.max(np.abs(x))
        moved = Linearized(self.residual, [x - total, *values], [True, *[False] * len(values)]).push([total[None]])[0]
        drift = np.max(np.abs(rough.solve(moved - rough.times(total), tolerance=1e-3))) / np.max(np.abs(total))
        verify(x, slack, sizes[None], steps[0][None], steps[1][None], drift if total.any() else 0, self.solver)
        return total if np.any(np.abs(total) > _ROUNDING * sizes) else 0 * total  # Which spares new factors.

    def correction(self, x: Array, slack: Array, values: Sequence[Any]) -> Array:
        """What to subtract from a solver's result to get the root. It raises if there is no simple root nearby."""
        op = Op("solver check", np.errstate(all="ignore")(self._correction), infer=like_first, differentiable=False)
        return op(*map(stop_gradient, [x, slack, *values]))
