"""The implicit function theorem, for every root finder and optimiser: if F(x, p) = 0, then dx = -inv(dF/dx) dF/dp dp.

The rule is made of ops and reads its own result, so it holds to any order. It first takes one step of Newton's method
to see that the theorem applies: the step must be short, must bring F closer to zero, and must hardly change dF/dx.
A solver's own flag cannot show that: it reports success at a pole, a jump and a double root.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from autodiff.solvers.attached import Pull, attach, demanded, like_first
from autodiff.solvers.kernels import Closer, Kernel
from autodiff.solvers.slopes import Linearized
from gradients import Error, Op, UnsupportedError
from gradients.base.arithmetic import cast, stop_gradient
from gradients.base.selection import where
from gradients.op import Flags
from gradients.traced import Array, filled, is_complex

UNCLAIMED = 1e-5
"""The longest Newton step, relative to 1 + |x|, from a solution that its solver does not vouch for."""
_CLAIMED = 1e-2
_NOISE = 1e-7
_MOST_DRIFT = 0.1  # The Jacobian changes by a half or more over a step towards a multiple root.
_LEAST_RECIPROCAL_CONDITION = 1e-13


def slack_for(converged: Any) -> Array:
    return where(converged, np.float64(_CLAIMED), np.float64(UNCLAIMED))


def _singular(solver: str) -> Error:
    return Error(
        f"The Jacobian (for an optimiser, the Hessian) is singular at the solution of {solver}, or is not continuous "
        "there, so the solution has no derivative. It may be a multiple root, a pole or a kink, or not be unique.",
        "remove the redundant unknowns or constraints, add a small regulariser, or move off this point.",
    )


def _norms(matrices: np.ndarray) -> np.ndarray:
    return np.abs(matrices).sum(axis=-1).max(axis=-1)


def _invert(jacobian: np.ndarray, solver: str) -> np.ndarray:
    try:
        inverse = np.linalg.inv(jacobian)
    except np.linalg.LinAlgError:
        raise _singular(solver) from None
    # The spectral radius of |inverse| |jacobian| is the condition number in the best units of x and F.
    weights = np.ones((*jacobian.shape[:-1], 1))
    for _ in range(3):
        weights = np.abs(inverse) @ (np.abs(jacobian) @ (weights / weights.max(axis=-2, keepdims=True)))
    if not np.all(weights * _LEAST_RECIPROCAL_CONDITION < 1):
        raise _singular(solver)
    return inverse


def _verify(inverse: Any, x: Any, slack: Any, step: Any, next_step: Any, change: Any, solver: str) -> Any:
    """All but `slack` have one row for each independent system."""
    length, next_length = (np.max(np.abs(s) / (1 + np.abs(x)), axis=-1) for s in (step, next_step))
    drift = inverse @ change
    if not np.all(length <= slack):
        raise Error(
            f"{solver} did not converge: a Newton step would still move its solution by {np.max(np.abs(step)):.3g}.",
            "give it a better start, more iterations, a tighter tolerance or an exact jac.",
        )
    if not np.all(_norms(drift) <= _MOST_DRIFT) and not (
        np.all(np.isfinite(drift)) and np.all(np.abs(np.linalg.eigvals(drift)) <= _MOST_DRIFT)
    ):
        raise _singular(solver)
    if not np.all((next_length <= length / 2) | (length <= _NOISE)):
        raise Error(f"{solver} stopped at a jump of the function, not at a solution.", "make the function continuous.")
    return inverse


_inverse = Op("solver Jacobian", _invert, lambda g, jacobian, out, solver: -(out.mT @ g @ out.mT), infer=like_first)
_verified = Op("solver check", _verify, pullback=lambda g, *_, solver: [g, *[None] * 5], infer=like_first)


def _jacobian(call: Linearized, separate: bool) -> Array:
    """A stack of square matrices: one, or a 1 by 1 for each entry if the equations are `separate`."""
    if separate:
        return call.pull(filled(call.value, 1), slice(1))[0].reshape(-1, 1, 1)
    return call.jacobian()[None]


def _require_separate(call: Linearized, jacobian: Array, solver: str) -> Array:
    weights = np.random.default_rng(0).uniform(1, 2, call.value.shape)
    diagonal, weighted = jacobian.reshape(-1), call.pull(weights, slice(1))[0]
    return demanded(
        jacobian,
        ~(np.abs(weighted - weights * diagonal) > 1e-6 * np.abs(diagonal)),
        cause=f"{solver} treats the entries of an array as separate equations, but these depend on one another.",
        fix="use fsolve or root for a system.",
    )


def _rule(residual: Kernel, separate: bool, solver: str, needed: Flags, x: Array, operands: Sequence[Any]) -> Pull:
    slack, *values = operands
    here = Linearized(residual, [x, *values], [True, *needed[1:]])
    if here.recording.tie:
        raise UnsupportedError(
            f"The function given to {solver} branches on an exact equality, which holds at the solution.",
            "drop the special case; if it is harmless, compare stop_gradient(value).",
        )
    jacobian = _jacobian(here, separate)
    inverse = _inverse(_require_separate(here, jacobian, solver) if separate else jacobian, solver=solver)

    point, value, fixed, *constants = map(stop_gradient, [x, here.value, inverse, *values])
    rows = inverse.shape[:2]

    def newton_step(residuals: Array) -> Array:
        return (fixed @ residuals.reshape(*rows, 1)).reshape(rows)

    if residual.graph is None:
        residual(point, *constants)  # It raises if the callback reads a differentiated value that is no operand.
    step = newton_step(value)
    there = Linearized(residual, [point - step.reshape(-1), *constants], [True, *[False] * len(values)])
    change = _jacobian(there, separate) - stop_gradient(jacobian)
    inverse = _verified(inverse, point.reshape(rows), slack, step, newton_step(there.value), change, solver=solver)

    def pull(g: Array) -> list[Any]:
        found = iter(here.pull(-(g.reshape(rows[0], 1, -1) @ inverse).reshape(-1), slice(1, None)))
        return [None, *[next(found) if flag else None for flag in needed[1:]]]

    return pull


def zero_of(residual: Kernel, x: Array, values: Sequence[Any], slack: Any, solver: str, separate: bool) -> Array:
    """The real vector `x`, as the solution of `residual(x, *values) = 0`."""
    rule = functools.partial(_rule, residual, separate, solver)
    return attach(x, slack, *values, rule=rule, lasting=residual.lasting)


def solution(
    closer: Closer,
    solver: str,
    residual: Callable[..., Array],
    x: Array,
    slack: Any,
    extras: Sequence[Any] = (),
    separate: bool = False,
) -> Array:
    """`x`, of any shape and kind, as the solution of `residual(x, *extras) = 0`, which may close over tensors."""
    shape, dtype, is_pair = x.shape, x.dtype, is_complex(x)

    def packed(z: Array) -> Array:
        z = z.reshape(-1)
        return cast(np.concatenate([np.real(z), np.imag(z)]) if is_pair else z, np.float64)

    def unpacked(z: Array) -> Array:
        return cast(z[: len(z) // 2] + 1j * z[len(z) // 2 :] if is_pair else z, dtype).reshape(shape)

    flat = packed(x)
    kernel, closed_over = closer.close(lambda z, *values: packed(residual(unpacked(z), *values)), [flat, *extras])
    return unpacked(zero_of(kernel, flat, [*extras, *closed_over], slack, solver, separate and not is_pair))
