"""The implicit function theorem, for every root finder and optimiser: if F(x, p) = 0, then dx = -inv(dF/dx) dF/dp dp.

The rule is made of ops and reads its own result, so it holds to any order. It is applied at the solution after a few
steps of Newton's method, so its accuracy is not that of the solver's tolerance. Those steps also show whether the
theorem applies: see `newton_check`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from autodiff.solvers.attached import Pull, attach, demanded, like_first
from autodiff.solvers.kernels import Closer, Kernel, packed, unpacked
from autodiff.solvers.large import LargeSystem
from autodiff.solvers.newton_check import LEAST_RECIPROCAL_CONDITION, MOST_DRIFT, newton_steps, singular, verified
from autodiff.solvers.slopes import Linearized
from gradients import Op, UnsupportedError
from gradients.base.arithmetic import cast, stop_gradient
from gradients.base.selection import where
from gradients.op import Flags
from gradients.traced import Array, filled, is_complex

UNCLAIMED = 1e-5
"""The longest Newton step, relative to 1 + |x|, from a solution that its solver does not vouch for."""
CLAIMED = 1e-2
LARGEST_DENSE = 200


def slack_for(converged: Any) -> Array:
    return where(converged, np.float64(CLAIMED), np.float64(UNCLAIMED))


def slack_within(*tolerances: Any) -> Any:
    """For a solver that only warns if it fails."""
    return np.float64(max(UNCLAIMED, *[10 * np.max(tolerance) for tolerance in tolerances]))


def _invert(jacobian: np.ndarray, solver: str) -> np.ndarray:
    try:
        inverse = np.linalg.inv(jacobian)
    except np.linalg.LinAlgError:
        raise singular(solver) from None
    # The spectral radius of |inverse| |jacobian| is the condition number in the best units of x and F.
    weights = np.ones((*jacobian.shape[:-1], 1))
    for _ in range(4):
        weights = weights / weights.max(axis=-2, keepdims=True) + np.finfo(float).tiny
        weights, earlier = np.abs(inverse) @ (np.abs(jacobian) @ weights), weights
    if not np.all(weights.max(axis=-2) * LEAST_RECIPROCAL_CONDITION < earlier.max(axis=-2)):
        raise singular(solver)
    return inverse


_inverse = Op("solver Jacobian", _invert, lambda g, _jacobian, out, solver: -(out.mT @ g @ out.mT), infer=like_first)


def _inverse_of(jacobian: Array, solver: str) -> Array:
    """Of a stack of matrices. A number that is zero is caught by the Newton step that follows."""
    return 1 / jacobian if jacobian.shape[-1] == 1 else _inverse(jacobian, solver=solver)


def _drift(jacobian: Array, moved: Array, inverse: Array) -> Array:
    """The spectral radius of `inverse @ (moved - jacobian)`, or a little more. It does not depend on units."""
    change = np.abs(inverse @ (moved - jacobian))
    if change.shape[-1] == 1:
        return change[:, 0]
    weights = np.ones((*change.shape[:-1], 1))
    for _ in range(3):
        weights = change @ weights + MOST_DRIFT / 10 * weights
    return (change @ weights / weights)[..., 0]


def _jacobian(call: Linearized, separate: bool) -> Array:
    """A stack of square matrices: one, or a 1 by 1 for each entry if the equations are `separate`."""
    if separate or call.value.size == 1:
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


def _linearized(residual: Kernel, values: Sequence[Any], needed: Sequence[bool], solver: str) -> Linearized:
    call = Linearized(residual, values, needed)
    if call.recording.tie:
        raise UnsupportedError(
            f"The function given to {solver} branches on an exact equality, which holds at the solution.",
            "drop the special case; if it is harmless, compare stop_gradient(value).",
        )
    return call


def _dense(
    residual: Kernel, separate: bool, solver: str, needed: Flags, x: Array, slack: Array, values: Sequence[Any]
) -> tuple[Linearized, Callable[[Array], Array]]:
    point, *constants = map(stop_gradient, [x, *values])
    rough = _linearized(residual, [point, *constants], [True, *[False] * len(values)], solver)
    slopes = _jacobian(rough, separate)
    fixed = _inverse_of(_require_separate(rough, slopes, solver) if separate and x.size > 1 else slopes, solver)
    rows = fixed.shape[:2]

    def apply(matrices: Array, vector: Array) -> Array:
        return (matrices @ vector.reshape(*rows, 1)).reshape(-1)

    steps = newton_steps(lambda z: residual(z, *constants), lambda r: apply(fixed, r), point, rough.value)
    here = _linearized(residual, [x - sum(steps), *values], [True, *needed], solver)
    jacobian = _jacobian(here, separate)
    sizes = apply(np.abs(fixed), apply(np.abs(slopes), np.abs(point)))
    evidence = [y.reshape(rows) for y in (sizes, *steps[:2])]
    drift = _drift(slopes, stop_gradient(jacobian), fixed)
    inverse = _inverse_of(verified(jacobian, slack, *evidence, drift, solver=solver), solver)
    return here, lambda g: (g.reshape(rows[0], 1, -1) @ inverse).reshape(-1)


def _large(
    residual: Kernel, solver: str, needed: Flags, x: Array, slack: Array, values: Sequence[Any]
) -> tuple[Linearized, Callable[[Array], Array]]:
    system = LargeSystem(residual, solver)
    x = x - system.correction(x, slack, values)
    here = _linearized(residual, [x, *values], [False, *needed], solver)
    if not residual.lasting:
        system.prepare(x, values)
    return here, lambda g: system.solve(g, x, *values, transposed=True)


def _rule(residual: Kernel, separate: bool, solver: str, needed: Flags, x: Array, operands: Sequence[Any]) -> Pull:
    slack, *values = operands
    if residual.graph is None:  # It raises if the callback reads a differentiated value that is no operand.
        residual(*map(stop_gradient, [x, *values]))
    is_large = x.size > LARGEST_DENSE and not separate
    with np.errstate(all="ignore"):
        method = functools.partial(_large, residual) if is_large else functools.partial(_dense, residual, separate)
        here, solve_transposed = method(solver, needed[1:], x, slack, values)

    def pull(g: Array) -> list[Any]:
        found = iter(here.pull(-solve_transposed(g), slice(not is_large, None)))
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
    shape, dtype, flat = x.shape, x.dtype, packed(x.reshape(-1))

    def equations(z: Array, *values: Any) -> Array:
        point = unpacked(z, dtype).reshape(shape)
        left = residual(point if shape else point[()], *values)  # A scalar solver passes a number.
        return packed(cast(left, np.result_type(dtype, float)).reshape(-1))

    kernel, closed_over = closer.close(equations, [flat, *extras])
    found = zero_of(kernel, flat, [*extras, *closed_over], slack, solver, separate and not is_complex(x))
    return unpacked(found, dtype).reshape(shape)
