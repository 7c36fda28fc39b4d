"""Leibniz's rule: the integrand's slopes are integrated, to the same tolerances, and the limits add its end values.

That integral is of the same kind as the first, so the rule holds to any order.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import numpy as np
from scipy import integrate

from autodiff.solvers.attached import Pull, attach
from autodiff.solvers.kernels import Kernel
from autodiff.solvers.slopes import TIGHT, Difference, Linearized, cotangents, direction_count, moving_jump
from gradients import Error, Op, Spec, UnsupportedError
from gradients.base.selection import where
from gradients.op import Flags
from gradients.traced import Array, spec_of

_CUTS = (np.arange(1, 12) + 0.3 * np.sin(np.arange(1, 12))) / 12
_ROUNDING = 1e-7  # A relative error that is still believed where SciPy says that rounding stopped it.


def is_trusted(messages: Sequence[Any], error: Any, size: Any) -> bool:
    """Whether a run of `quad` that ended with these messages, if any, has converged."""
    return not messages or "roundoff" in messages[0].lower() and bool(abs(error) <= _ROUNDING * abs(size))


def _entry_by_entry(f: Callable[[float], Any], a: Any, b: Any, spec: Spec, options: dict[str, Any]) -> Any:
    """`quad` for each real entry, which keeps its weights and its extrapolation. The entries share most nodes."""
    entries = functools.cache(lambda t: np.array(f(t), spec.dtype, order="C").reshape(-1).view(float))
    count = direction_count([spec])
    runs = [integrate.quad(lambda t, at=at: entries(t)[at], a, b, full_output=1, **options) for at in range(count)]
    values = np.array([run[0] for run in runs])
    size = np.max(np.abs(values), initial=0)
    return values.view(spec.dtype).reshape(spec.shape), all(is_trusted(run[3:], run[1], size) for run in runs)


def _all_at_once(f: Callable[[float], Any], a: Any, b: Any, spec: Spec, options: dict[str, Any]) -> Any:
    value, _, report = integrate.quad_vec(f, a, b, full_output=True, **options)
    return np.asarray(value, spec.dtype), report.status in (0, 2)  # 2: rounding allows no better.


@dataclasses.dataclass(eq=False)
class Integral:
    """The integral of `integrand(t, *values)` as a function of `(a, b, points, *values)`."""

    solver: str
    integrand: Kernel
    spec: Spec
    options: dict[str, Any]

    def attached(self, value: Array, operands: Sequence[Any]) -> Array:
        return attach(value, *operands, rule=self._rule, lasting=self.integrand.lasting)

    def _of_time(self, values: Sequence[Any]) -> Callable[[float], Any]:
        f = self.integrand.plain
        return lambda t: np.array(f(np.float64(t), *values))[()]

    def _run(self, a: Any, b: Any, points: Any, values: Sequence[Any], **overrides: Any) -> tuple[Any, bool]:
        options = {**self.options, "points": list(points) if len(points) else None, **overrides}
        method = _entry_by_entry if self.solver == "quad" else _all_at_once
        with np.errstate(all="ignore"):
            return method(self._of_time(values), a, b, self.spec, options)

    def _tightly(self, a: Any, b: Any, values: Sequence[Any]) -> Any:
        """The integral with its jumps resolved, as far as can be.

        Extrapolation takes a jump for one at a nearby round number, and no rule has a node at the very edge of its
        piece. So this bisects, from pieces whose edges lie nowhere special.
        """
        tight = {"epsabs": 1e-300, "epsrel": TIGHT, "limit": max(self.options["limit"], 400)}
        if self.options.get("weight") is not None:
            return self._run(a, b, (), values, **tight | {"epsabs": self.options["epsabs"] / 100})[0]
        low, high = sorted([a, b])
        if np.isfinite(high - low):
            cuts = low + (high - low) * _CUTS
        else:
            centre = low if np.isfinite(low) else high if np.isfinite(high) else 0
            cuts = centre + np.outer([-1, 1], _CUTS / (1 - _CUTS)).reshape(-1)
        with np.errstate(all="ignore"):
            value, converged = _all_at_once(self._of_time(values), low, high, self.spec, tight | {"points": cuts})
        if not converged:  # A singularity, which does need extrapolation.
            return self._run(a, b, (), values, **tight)[0]
        return value if a <= b else -value

    def _slopes(self, needed: Flags, operands: Sequence[Any]) -> Array:
        values = operands[3:]
        count = direction_count(list(compress(values, needed)))
        integrand = self.integrand.derived(
            needed,
            lambda t, *values: Linearized(self.integrand, [t, *values], [False, *needed]).slopes(),
            [np.float64(0), *map(spec_of, values)],
        )
        # A slope is often a little more singular than its function.
        options = {**self.options, "limit": 4 * self.options["limit"]}
        derived = Integral(self.solver, integrand, Spec((count, *self.spec.shape), self.spec.dtype), options)
        may_jump = self.integrand.may_jump([False, *needed])

        def evaluate(a: Any, b: Any, points: Any, *values: Any) -> np.ndarray:
            slopes, converged = derived._run(a, b, points, values)
            if not (converged and np.all(np.isfinite(slopes))):
                raise Error(
                    f"The integral of the integrand's derivative did not converge in {self.solver}.",
                    "raise limit, name the difficult places in points, or substitute the singularity away.",
                )
            if may_jump:
                difference = Difference(lambda *moved: self._tightly(a, b, moved), values, needed)
                if not difference.agrees(slopes, self.options["epsrel"]):
                    raise moving_jump(self.solver, "split the integral there, so that the place is a limit")
            return slopes

        op = Op(f"{self.solver} (its slopes)", evaluate, infer=lambda *_: derived.spec, differentiable=False)
        return derived.attached(op(*operands), operands)

    def _at_limit(self, limit: Array, values: Sequence[Any], other: Array) -> Array:
        if self.options.get("weight") is not None:
            raise UnsupportedError(
                "A limit of quad is being differentiated, and it has a weight.", "put the weight in the integrand."
            )
        is_finite = np.isfinite(limit)
        place = where(is_finite, limit, where(np.isfinite(other), other + np.sign(limit), 0.0))
        return where(is_finite, self.integrand(place, *values), 0)

    def _rule(self, needed: Flags, out: Array, operands: Sequence[Any]) -> Pull:
        a, b, _, *values = operands
        ends = [
            -self._at_limit(a, values, b) if needed[0] else None,
            self._at_limit(b, values, a) if needed[1] else None,
        ]
        slopes = self._slopes(needed[3:], operands) if any(needed[3:]) else None

        def pull(g: Array) -> list[Any]:
            inside = [None] * len(values) if slopes is None else cotangents(g, slopes, needed[3:], values)
            return [*[None if end is None else np.sum(np.real(g * end)) for end in ends], None, *inside]

        return pull
