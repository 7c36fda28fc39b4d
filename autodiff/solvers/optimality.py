"""A minimum as the root of its optimality conditions.

Bounds are constraints like any other: `lower <= c(x) <= upper`, row by row. The unknowns are `x` and one multiplier
for each row. An active row keeps `c` on its limit, and any other keeps its multiplier at zero.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from autodiff.solvers.attached import provided
from autodiff.solvers.implicit import LARGEST_DENSE, zero_of
from autodiff.solvers.kernels import Closer, Kernel
from autodiff.solvers.slopes import Linearized, gradient
from gradients import Op, Spec
from gradients.base.arithmetic import cast, stop_gradient
from gradients.base.selection import where
from gradients.traced import Array

_NEAR = 1e-4  # Interior-point methods stop about this short of a limit.
TOUCHING = 1e-9
_MOST_EXCHANGES = 50
_ROUNDED_ZERO = 1e-15


class Constraint(NamedTuple):
    """`lower <= function(x, *data) <= upper`."""

    function: Callable[..., Array]
    lower: Array
    upper: Array
    data: tuple[Array, ...] = ()


def _stationarity(problem: Callable[[Array], Array], x: Array, multipliers: Array) -> tuple[Array, Array]:
    """The Lagrangian's gradient, and the rows of `problem`: the objective, `c`, `lower` and `upper`."""
    call = Linearized(problem, [x], [True])
    weights = np.concatenate([np.ones(1), -multipliers, np.zeros(2 * len(multipliers))])
    return call.pull(weights)[0], call.value[1:].reshape(3, -1)


def _sizes(x: np.ndarray) -> np.ndarray:
    """The scale of each unknown. Solvers take that of a zero to be 1, but all the unknowns may be in smaller units."""
    largest = np.max(np.abs(x))
    return np.abs(x) + (min(largest, 1) if largest > _ROUNDED_ZERO else 1)


def _nearest_side(c: np.ndarray, lower: np.ndarray, upper: np.ndarray, scale: np.ndarray) -> np.ndarray:
    return np.where(np.minimum(c - lower, upper - c) <= _NEAR * scale, np.where(c - lower <= upper - c, -1, 1), 0)


def _active_set(x: np.ndarray, *values: Any, problem: Kernel, count: int) -> tuple[Any, ...]:
    """The side (-1, 0 or 1) on which each row is held, the multipliers, and whether no row is about to change sides.

    Closeness to a limit cannot tell, at a solver's tolerance. So the quadratic model at `x` is solved exactly.
    """

    def at(z: Array) -> Array:
        return problem(z, *values)

    call = Linearized(lambda z: at(z)[: 1 + count], [x], [True])
    slopes, (c, lower, upper) = call.jacobian(), at(x)[1:].reshape(3, -1)
    slope, normals = slopes[0], slopes[1:]
    sizes, is_equality = _sizes(x), lower == upper
    side = _nearest_side(c, lower, upper, np.abs(normals) @ sizes)
    multipliers = np.zeros(count)
    if not np.all(np.isfinite(slopes)):
        return side, multipliers, np.False_
    multipliers[side != 0] = np.linalg.lstsq(normals[side != 0].T, slope)[0]
    hessian = Linearized(lambda z: _stationarity(at, z, multipliers)[0], [x], [True]).jacobian()
    for _ in range(_MOST_EXCHANGES):
        held = side != 0
        rows, gaps = normals[held], np.where(side < 0, lower, upper)[held] - c[held]
        try:
            inverse = np.linalg.inv(np.block([[hessian, -rows.T], [rows, np.zeros((len(rows), len(rows)))]]))
        except np.linalg.LinAlgError:
            return side, multipliers, np.True_  # The implicit function theorem has the error for that.
        step, forces = np.split(inverse @ np.concatenate([-slope, gaps]), [len(x)])
        multipliers, stiffness = np.zeros(count), np.zeros(count)
        multipliers[held], stiffness[held] = forces, np.abs(np.diag(inverse)[len(x) :])
        reached = c + normals @ step
        # How far inside its limits a free row is, or how far past its limit a held one would go if it were freed.
        scale = np.abs(normals) @ sizes
        pressed = -side * multipliers / np.maximum(stiffness, 1e-6 * (np.abs(slope) @ sizes) / scale**2)
        margin = np.where(held, pressed, np.minimum(reached - lower, upper - reached)) / scale
        margin = np.where(is_equality | (scale == 0), np.inf, np.nan_to_num(margin))
        worst = np.argmin(margin)
        if margin[worst] >= -TOUCHING:
            return side, multipliers, np.bool_(margin[worst] > TOUCHING)
        side[worst] = 0 if held[worst] else -1 if reached[worst] < lower[worst] else 1
    return side, multipliers, np.False_


def _infer_active_set(*operands: Any, problem: Kernel, count: int) -> tuple[Spec, ...]:
    return Spec((count,), np.dtype(int)), Spec((count,), np.dtype(float)), Spec((), np.dtype(bool))


active_set = Op(
    "active set", np.errstate(all="ignore")(_active_set), infer=_infer_active_set, multiple=True, differentiable=False
)


def itself(x: Array) -> Array:
    """The function of a constraint that is a bound."""
    return x


def _gradient_kernel(
    closer: Closer, objective: Callable[..., Array], x: Array, extras: Sequence[Any]
) -> tuple[Kernel, list[Any]]:
    """For `x` as a vector of doubles, and the values to pass after it. The objective's own graph is made first."""
    flat = Spec((x.size,), np.dtype(float))
    cost, closed_over = closer.close(
        lambda z, *values: objective(cast(z, x.dtype).reshape(x.shape), *values), [flat, *extras]
    )
    values = [*extras, *closed_over]
    return cost.derived("gradient", lambda z, *own: gradient(lambda y: cost(y, *own), z), [flat, *values]), values


def _within_many_bounds(
    closer: Closer, solver: str, objective: Callable[..., Array], x: Array, slack: Any, bounds: Constraint, extras: Any
) -> Array:
    """With no dense Hessian. An unknown is held if it is near a bound and pressed against it."""
    kernel, values = _gradient_kernel(closer, objective, x, extras)
    point, lower, upper, *constants = map(stop_gradient, [x, bounds.lower, bounds.upper, *values])
    slope, sizes = kernel(point, *constants), np.abs(point) + np.max(np.abs(point))
    call = Linearized(lambda z: kernel(z, *constants), [point], [True])
    # The slope that would move an unknown by about its own size. Random signs keep the neighbours from cancelling.
    signs = np.random.default_rng(0).choice([-1.0, 1.0], x.shape)
    force = np.maximum(*[np.abs(call.pull(sizes * s)[0]) for s in (signs, np.ones(x.shape))])
    is_low = ((point - lower) * force <= slope * sizes) & (point - lower <= _NEAR * sizes) & (slope > 0)
    is_high = ((upper - point) * force <= -slope * sizes) & (upper - point <= _NEAR * sizes) & (slope < 0)
    is_held = is_low | is_high | (lower == upper)

    def conditions(z: Array, is_held: Array, limit: Array, *values: Any) -> Array:
        return where(is_held, z - limit, kernel(z, *values))

    limit = where(is_low, bounds.lower, where(is_held, bounds.upper, 0))
    operands = [is_held, limit, *values]
    found = zero_of(Kernel(conditions, kernel.lasting), x, operands, slack, solver, False)
    is_inside = np.minimum(point - lower, upper - point) > TOUCHING * sizes
    return away_from_kinks(
        found, np.all(where(is_held, np.abs(slope) > TOUCHING * force, is_inside) | (lower == upper)), solver
    )


def minimum(
    closer: Closer,
    solver: str,
    objective: Callable[..., Array],
    x: Array,
    slack: Any,
    constraints: Sequence[Constraint],
    extras: Sequence[Any] = (),
) -> Array:
    """`x`, as the minimum of `objective(x, *extras)` under `constraints`. All may close over tensors."""
    if not constraints:
        kernel, values = _gradient_kernel(closer, objective, x, extras)
        found = zero_of(kernel, cast(x, np.float64).reshape(-1), values, slack, solver, False)
        return cast(found, x.dtype).reshape(x.shape)
    if x.size > LARGEST_DENSE and len(constraints) == 1 and constraints[0].function is itself:
        return _within_many_bounds(closer, solver, objective, x, slack, constraints[0], extras)
    shape, size = x.shape, x.size
    layout = [(part.function, 2 + len(part.data)) for part in constraints]

    def rows(z: Array, *values: Any) -> Array:
        z, start, parts = z.reshape(shape), len(extras), []
        for function, length in layout:
            lower, upper, *data = values[start : start + length]
            c = function(z, *data).reshape(-1)
            parts.append([np.broadcast_to(cast(y, np.float64).reshape(-1), c.shape) for y in (c, lower, upper)])
            start += length
        cost = cast(objective(z, *values[: len(extras)]), np.float64).reshape(1)
        return np.concatenate([cost, *[y for column in zip(*parts) for y in column]])

    flat = cast(x, np.float64).reshape(-1)
    values = [*extras, *[y for part in constraints for y in (part.lower, part.upper, *part.data)]]
    problem, closed_over = closer.close(rows, [flat, *values])
    values += closed_over
    count = (problem.graph.outputs[0] if problem.graph else problem(flat, *values)).size // 3
    side, multipliers, is_strict = active_set(flat, *values, problem=problem, count=count)

    def conditions(z: Array, side: Array, *values: Any) -> Array:
        slope, (c, lower, upper) = _stationarity(lambda y: problem(y, *values), z[:size], z[size:])
        return np.concatenate(
            [slope, where(side == 0, z[size:], c - where(side < 0, lower, where(side > 0, upper, 0)))]
        )

    unknowns = np.concatenate([flat, multipliers])
    found = zero_of(Kernel(conditions, problem.lasting), unknowns, [side, *values], slack, solver, False)
    return away_from_kinks(cast(found[:size], x.dtype).reshape(shape), is_strict, solver)


def away_from_kinks(x: Array, is_strict: Array, solver: str) -> Array:
    """`x`, whose derivative is an error unless each constraint is strictly active or strictly inactive."""
    return provided(
        x,
        is_strict,
        f"At the solution of {solver} a bound or constraint is just about to become active or inactive, so the "
        "solution has a kink there and no derivative.",
        "move off this point, or drop the constraint if it is never needed.",
    )
