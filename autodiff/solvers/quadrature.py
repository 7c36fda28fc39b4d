"""Leibniz's rule: the integrand's slopes are integrated, and the limits and moving jumps add their own terms.

That integral is of the same kind as the first, so the rule holds to any order.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np
from scipy import integrate

from autodiff.solvers.attached import Pull, Unresolved, attach, provided
from autodiff.solvers.batches import SolverOp
from autodiff.solvers.kernels import Kernel
from autodiff.solvers.machine.frames import Frames
from autodiff.solvers.slopes import Linearized, cotangents, direction_count
from autodiff.solvers.survey import Scanner, Survey
from gradients import Error, Spec, UnsupportedError
from gradients.base.selection import where
from gradients.op import Flags
from gradients.traced import Array, may_vary, spec_of

TIME, NO_STATE = np.float64(0), np.zeros(1)
_ROUNDING = 1e-7  # A relative error that is still believed where SciPy says that rounding stopped it.
_TAIL = np.array([8.0, 64.0, 512.0])  # The value's last piece has samples so many times further out than its start.
_LOOSEST, _TIGHTEST = 1e-6, 1e-13
_FINEST_WITH_WEIGHT = 1e-3


def is_trusted(messages: Sequence[Any], error: Any, size: Any) -> bool:
    """Whether a run of `quad` that ended with these messages, if any, has converged."""
    return not messages or "roundoff" in messages[0].lower() and bool(abs(error) <= _ROUNDING * abs(size))


def origin_of(low: float, high: float) -> float:
    """The point from which SciPy measures an infinite interval."""
    return low if low > -np.inf else high if high < np.inf else 0.0


def _finite_mesh(low: float, high: float, mesh: np.ndarray) -> np.ndarray:
    points = {low, high, *[x for x in mesh.tolist() if low < x < high]}
    if high - low == np.inf:
        origin = origin_of(low, high)
        points = points - {-np.inf, np.inf} | {origin}
        reach = max(1, *[abs(x - origin) for x in points]) * _TAIL
        points = points.union(origin - reach if low == -np.inf else (), origin + reach if high == np.inf else ())
    return np.array(sorted(points))


@dataclasses.dataclass(eq=False)
class Integral:
    """Of `integrand(t, NO_STATE, *values)`, a vector of `size` doubles, as a function of `(a, b, mesh, *values)`.

    `mesh` has the places where the value's integral was split. `weight` has `quad`'s options for one, if any.
    """

    solver: str
    integrand: Kernel
    size: int
    tolerance: float
    weight: dict[str, Any]

    def __post_init__(self) -> None:
        self.frames = Frames(functools.partial(Scanner, self.integrand, self.size, 1, False))
        self.tolerance = min(max(self.tolerance, _TIGHTEST), _LOOSEST)

    def attached(self, value: Array, operands: Sequence[Any]) -> Array:
        return attach(value, *operands, rule=self._rule, lasting=self.integrand.lasting)

    def _unresolved(self) -> Error:
        return Unresolved(
            f"The integral of the integrand's derivative did not converge in {self.solver}.",
            "name the difficult places in points, substitute a singularity away, or put a weight in the integrand.",
        )

    def _by_quadpack(self, low: float, high: float, values: Sequence[Any], sizes: np.ndarray) -> np.ndarray:
        """For a weight, or a singularity that needs extrapolation. The entries share most nodes."""
        entries = functools.cache(lambda t: np.array(self.integrand.plain(np.float64(t), NO_STATE, *values)))
        found = np.zeros(self.size)
        for at in np.flatnonzero(sizes):
            tolerances = {"epsabs": self.tolerance * sizes[at] / 10, "epsrel": self.tolerance, "limit": 400}
            run = integrate.quad(lambda t, at=at: entries(t)[at], low, high, full_output=1, **tolerances, **self.weight)
            if run[3:] and not ("divergent" not in run[3] and run[1] <= _LOOSEST * sizes[at]):
                raise self._unresolved()
            found[at] = run[0]
        return found

    def _over(self, low: float, high: float, stops: np.ndarray, values: Sequence[Any]) -> np.ndarray:
        unit = stops[-1] - stops[0]
        if high - low == np.inf and not self.weight:
            stops = np.unique(np.append(stops, [low, high]))
        with self.frames.lend(values) as frame:
            # With a weight, only the magnitudes are wanted.
            frame.solver.tolerance, frame.solver.h = 1e9 if self.weight else self.tolerance, unit
            frame.borrow(frame.solver, rows=np.empty(len(stops), np.int64))
            pieces, sizes = frame.fill("integrate", None, stops, len(stops) - 1), frame.peaks.copy()
        if not np.isfinite(sizes).all():
            raise self._unresolved()
        if self.weight:
            return self._by_quadpack(
                low, high, values, sizes / (unit if self.weight["weight"] == "cauchy" else 1) / 1e4
            )
        for at in np.flatnonzero(np.isnan(pieces[:, 0])):
            pieces[at] = self._by_quadpack(stops[at], stops[at + 1], values, sizes)
        return pieces.sum(axis=0)

    def _surveyed(self, survey: Survey, a: Any, b: Any, mesh: np.ndarray, *values: Any) -> tuple[Any, ...]:
        """The slopes of the integral that `survey` is of, which are this one, and whether a jump moved."""
        low, high = sorted([float(a), float(b)])
        if low == high:
            return np.zeros(self.size), np.False_
        probed = mesh = _finite_mesh(low, high, mesh)
        if self.integrand.graph is None:  # The user's own code may raise at a singular limit, which SciPy never tries.
            probed = mesh + 1e-11 * np.append(np.diff(mesh), mesh[-2] - mesh[-1])
        stops, jumps = survey.run(None, probed, values)
        if probed is not mesh:
            stops = np.union1d(np.setdiff1d(stops, probed), mesh)
        if self.weight and (jumps or self._has_edge(mesh, stops)):
            raise self._unresolved()
        total = self._over(low, high, stops, values)
        for jump in jumps:
            total += np.outer(jump.of_values, jump.drop).reshape(-1)
        if not np.isfinite(total).all():
            raise self._unresolved()
        return total if a < b else -total, np.bool_(bool(jumps))

    def _has_edge(self, mesh: np.ndarray, stops: np.ndarray) -> bool:
        """Whether a smooth edge inside the interval is too narrow for QUADPACK to be sure to meet it."""
        widths, span = np.diff(stops), np.diff(mesh)[np.searchsorted(mesh[1:-1], stops[:-1], "right")]
        is_inner = np.minimum(stops[:-1] - mesh[0], mesh[-1] - stops[1:]) > 10 * widths
        is_fine = is_inner & (widths < _FINEST_WITH_WEIGHT * span)
        return bool(np.any(is_fine[1:] & is_fine[:-1]))

    def _derived(self, needed: Flags, likes: Sequence[Spec]) -> tuple[Integral, Survey]:
        def slopes(t: Array, y: Array, *values: Any) -> Array:
            return Linearized(self.integrand, [t, y, *values], [False, False, *needed]).slopes().reshape(-1)

        kernel = self.integrand.derived(needed, slopes, [TIME, NO_STATE, *likes])
        size = self.size * direction_count(list(compress(likes, needed)))
        survey = Survey(self.integrand, self.size, 0, needed, likes, self.solver)
        return dataclasses.replace(self, integrand=kernel, size=size), survey

    def _slopes(self, needed: Flags, operands: Sequence[Any]) -> Array:
        likes = list(map(spec_of, operands[3:]))
        derived, survey = self._derived(needed, likes)
        saturated = functools.cache(lambda kernel: dataclasses.replace(self, integrand=kernel)._derived(needed, likes))

        @np.errstate(all="ignore")
        def evaluate(*operands: Any) -> tuple[Any, ...]:
            try:
                return derived._surveyed(survey, *operands)
            except Unresolved:
                if not self.integrand.saturated:
                    raise
            return Integral._surveyed(*saturated(self.integrand.saturated), *operands)

        specs = Spec((derived.size,), NO_STATE.dtype), Spec((), np.dtype(bool))
        found, has_jump = SolverOp(f"{self.solver} (its slopes)", evaluate, specs)(*operands)
        if any(map(may_vary, operands)):
            found = provided(
                derived.attached(found, operands),
                ~has_jump,
                f"The function given to {self.solver} jumps at a moving place, so only first derivatives are taken.",
                "split the integral there, so that the place is a limit.",
            )
        return found.reshape(-1, self.size)

    def _at_limit(self, limit: Array, values: Sequence[Any], other: Array) -> Array:
        if self.weight:
            raise UnsupportedError(
                "A limit of quad is being differentiated, and it has a weight.", "put the weight in the integrand."
            )
        is_finite = np.isfinite(limit)
        place = where(is_finite, limit, where(np.isfinite(other), other + np.sign(limit), 0.0))
        return where(is_finite, self.integrand(place, NO_STATE, *values), 0)

    def _rule(self, needed: Flags, out: Array, operands: Sequence[Any]) -> Pull:
        a, b, _, *values = operands
        ends = [
            -self._at_limit(a, values, b) if needed[0] else None,
            self._at_limit(b, values, a) if needed[1] else None,
        ]
        slopes = self._slopes(needed[3:], operands) if any(needed[3:]) else None

        def pull(g: Array) -> list[Any]:
            inside = [None] * len(values) if slopes is None else cotangents(g, slopes, needed[3:], values)
            return [*[None if end is None else np.sum(g * end) for end in ends], None, *inside]

        return pull
