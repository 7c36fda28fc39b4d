"""Whether a solver's result is a simple root, judged by Newton's method.

A solver's own flag cannot show that: it reports success at a pole, a jump and a double root. The first step must be
short, the second much shorter, and the Jacobian must hardly change.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from autodiff.solvers.attached import Checking
from gradients import Error
from gradients.traced import Array

MOST_DRIFT = 0.1  # The Jacobian changes by a half or more over the steps towards a multiple root.
LEAST_RECIPROCAL_CONDITION = 1e-13
_NOISE, _NOISE_AT_ZERO = 1e-7, 1e-11


def singular(solver: str) -> Error:
    return Error(
        f"The Jacobian (for an optimiser, the Hessian) is singular at the solution of {solver}, or is not continuous "
        "there, so the solution has no derivative. It may be a multiple root, a pole or a kink, or not be unique.",
        "remove the redundant unknowns or constraints, add a small regulariser, or move off this point.",
    )


def newton_steps(
    residual: Callable[[Array], Array], solve: Callable[[Array], Array], x: Array, at_x: Array
) -> list[Array]:
    """Three steps with one Jacobian, each to be subtracted."""
    steps = [solve(at_x)]
    for _ in range(2):
        steps.append(solve(residual(x - sum(steps))))
    return steps


def _tests(slack: Array, sizes: Array, step: Array, next_step: Array, drift: Array) -> tuple[Array, Array, Array]:
    """All but `slack` have a row for each independent system. `sizes` say how large `x` is, in its own units."""
    # Solvers' tolerances are partly absolute, so whether one converged is judged in the same way.
    is_short = np.abs(step) <= slack * (1 + sizes)
    length, next_length = (np.max(np.abs(s) / (_NOISE * sizes + _NOISE_AT_ZERO), axis=-1) for s in (step, next_step))
    return np.all(is_short), np.all(drift <= MOST_DRIFT), np.all((next_length <= length / 2) | (length <= 1))


def verify(x: Any, slack: Any, sizes: Any, step: Any, next_step: Any, drift: Any, solver: str) -> Any:
    is_short, is_steady, is_closing = _tests(slack, sizes, step, next_step, drift)
    if not is_short and np.all(np.isfinite(step)):
        raise Error(
            f"{solver} did not converge: a Newton step would still move its solution by {np.max(np.abs(step)):.3g}.",
            "give it a better start, more iterations, a tighter tolerance or an exact jac.",
        )
    if not (is_short and is_steady):
        raise singular(solver)
    if not is_closing:
        raise Error(f"{solver} stopped at a jump of the function, not at a solution.", "make the function continuous.")
    return x


def _passes(x: Array, *evidence: Array) -> Array:
    is_short, is_steady, is_closing = _tests(*evidence)
    return is_short & is_steady & is_closing


verified = Checking(verify, _passes, pullback=lambda g, *_, solver: [g, *[None] * 5])
"""`verified(x, slack, sizes, step, next_step, drift, solver=)` is `x`, or an error."""
