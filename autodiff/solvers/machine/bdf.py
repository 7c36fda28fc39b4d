"""SciPy's BDF, with an exact Jacobian. The work rows begin with the backward differences of the solution."""

from __future__ import annotations

import functools
from typing import Any

from scipy import integrate

from autodiff.compiler.native.assembler import IrValue, IrVariable, at_least, at_most, where
from autodiff.solvers.machine.band import factorise_real, solve_real
from autodiff.solvers.machine.jacobians import update_jacobian
from autodiff.solvers.machine.language import Vector, View, combine, copy, is_set, local, real, repeat, subroutine
from autodiff.solvers.machine.records import evaluate, limited_step, next_time, scaled_norm

MAX_ORDER, MOST_ITERATIONS, MIN_FACTOR, MAX_FACTOR = 5, 4, 0.2, 10.0
TERMS = MAX_ORDER + 1
_DIFFERENCES = MAX_ORDER + 3
ROWS = _DIFFERENCES + TERMS


@functools.cache
def _constants() -> Any:
    return integrate.BDF(lambda t, y: y, 0, [1.0], 1)


def _spare_rows(solver: View) -> list[Vector]:
    return solver.work.after(solver.size * _DIFFERENCES).rows(TERMS, solver.size)


def _transitions(factor: Any) -> list[list[Any]]:
    rows = [[1.0] * TERMS]
    for i in range(1, TERMS):
        rows.append([0.0, *[rows[-1][j] * ((i - 1 - factor * j) / i) for j in range(1, TERMS)]])
    return rows


@subroutine
def rescale(solver: View, factor: IrValue) -> None:
    """Make the differences those of a step that is `factor` times as long."""
    function, size, count, spare = solver.function, solver.size, solver.order + 1, _spare_rows(solver)[0]
    scaled, unit = _transitions(factor), _transitions(1.0)
    # `unit` is upper triangular, so the product for a lower order is a corner of this one.
    product = [sum(row[k] * unit[k][j] for k in range(j + 1)) for j in range(TERMS) for row in scaled]
    weights = local(function, product)
    with function.loop(0, count) as j:
        combine(spare.after(j * size), weights.after(j * TERMS), solver.work, count, size, size)
    copy(solver.work, spare, count * size)
    solver.equal_steps = 0


def _correct(solver: View, t: IrValue, c: IrValue) -> IrValue:
    """Newton's method from the prediction. Returns whether it converged."""
    size, trial, tolerance = solver.size, solver.trial, solver.newton_tolerance
    predicted, psi, scale, total, change, _ = _spare_rows(solver)
    copy(trial, predicted, size)
    total.set(0.0, size)
    converged, earlier = IrVariable(c > c), IrVariable(c.like(0))
    solver.iterations = 0
    with repeat(solver.function) as leave:
        leave(solver.iterations >= MOST_ITERATIONS)
        evaluate(solver, t, change)
        change.set(change * c - psi - total, size)
        solve_real(solver, change)
        norm, done = scaled_norm(solver, change, scale, size), solver.iterations
        solver.iterations = done + 1
        rate = norm / earlier.get()
        expected = rate.intrinsic("pow", real(MOST_ITERATIONS - done)) / (1 - rate) * norm
        leave(~(norm - norm).equals(0) | ((done > 0) & ((rate >= 1) | (expected > tolerance))))
        trial.set(trial + change, size)
        total.set(total + change, size)
        converged.set(norm.equals(0) | ((done > 0) & (rate / (1 - rate) * norm < tolerance)))
        leave(converged.get())
        earlier.set(norm)
    return converged.get()


def _advance(solver: View, error: IrValue, safety: IrValue, error_constants: Vector) -> None:
    """Take in an accepted step, and after enough equal ones choose the next order and length."""
    function, size, order = solver.function, solver.size, solver.order
    _, _, scale, total, _, _ = _spare_rows(solver)
    highest, next_higher, beyond = solver.work.after(order * size).rows(3, size)
    copy(solver.y, solver.trial, size)
    beyond.set(total - next_higher, size)
    copy(next_higher, total, size)
    with function.loop(0, order + 1) as back:
        row = solver.work.after((order - back) * size)
        row.set(row + row.after(size), size)
    solver.equal_steps += 1
    with function.when(solver.equal_steps > order):
        lower = abs(error_constants[order - 1]) * scaled_norm(solver, highest, scale, size)
        higher = abs(error_constants[at_most(order + 1, MAX_ORDER)]) * scaled_norm(solver, beyond, scale, size)
        down, same, up = (x.intrinsic("pow", -1.0 / real(order + at)) for at, x in enumerate([lower, error, higher]))
        down, up = where(order > 1, down, 0), where(order < MAX_ORDER, up, 0)
        best = at_least(at_least(down, same), up)
        solver.order = where(down.equals(best), order - 1, where(same.equals(best), order, order + 1))
        factor = at_most(safety * best, MAX_FACTOR)
        solver.h, solver.has_factors = solver.h * factor, 0
        rescale(solver, factor)


@subroutine
def step(solver: View) -> None:
    function, size, order, t = solver.function, solver.size, solver.order, solver.t
    predicted, psi, scale, total, _, _ = _spare_rows(solver)
    gamma, alpha, error_constants = (
        local(function, getattr(_constants(), x)) for x in ("gamma", "alpha", "error_const")
    )
    ones = local(function, [1.0] * TERMS)
    with function.when(~(limited := limited_step(solver)).equals(solver.h)):
        rescale(solver, limited / solver.h)
    solver.h, solver.is_jacobian_current = limited, 0
    with repeat(function) as leave:
        reached = next_time(solver, leave)
        h = reached - t
        with function.when((t + solver.h * solver.direction - solver.end) * solver.direction > 0):
            rescale(solver, abs(h) / solver.h)
            solver.has_factors = 0
        solver.h = abs(h)
        combine(predicted, ones, solver.work, order + 1, size, size)
        combine(psi, gamma.after(1), solver.work.after(size), order, size, size)
        psi.set(psi / alpha[order], size)
        scale.set(solver.atol + solver.rtol * abs(predicted), size)
        with repeat(function) as stop_trying:
            with function.when(~is_set(solver.has_factors)):
                factorise_real(solver, h.like(1), h / alpha[order])
                solver.has_factors = 1
            converged = _correct(solver, reached, h / alpha[order])
            stop_trying(converged | is_set(solver.is_jacobian_current))
            copy(solver.trial, predicted, size)
            update_jacobian(solver, reached)
            solver.is_jacobian_current = 1
        safety = 0.9 * (2 * MOST_ITERATIONS + 1) / real(solver.iterations + 2 * MOST_ITERATIONS)
        scale.set(solver.atol + solver.rtol * abs(solver.trial), size)
        error = abs(error_constants[order]) * scaled_norm(solver, total, scale, size)
        with function.when(is_accepted := converged & ~(error > 1)):
            solver.t, solver.taken = reached, h
            _advance(solver, error, safety, error_constants)
        leave(is_accepted)
        factor = where(converged, at_least(safety * error.intrinsic("pow", -1.0 / real(order + 1)), MIN_FACTOR), 0.5)
        solver.h, solver.has_factors = solver.h * factor, converged
        rescale(solver, factor)


def interpolant(solver: View, start: IrValue, out: Vector) -> None:
    """Newton's form, whose factor for difference `j + 1` is `((x - 1) * ratio + j) / (j + 1)`, multiplied out."""
    size, ratio = solver.size, abs(solver.taken) / solver.h
    products: list[list[Any]] = [[1.0, *[0.0] * MAX_ORDER]]
    for j in range(MAX_ORDER):
        constant, slope, last = (j - ratio) / (j + 1), ratio / (j + 1), products[-1]
        products.append([constant * same + slope * lower for same, lower in zip(last, [0.0, *last])])
    weights = local(solver.function, [product[power] for power in range(TERMS) for product in products])
    with solver.function.loop(0, TERMS) as power:
        combine(out.after(power * size), weights.after(power * TERMS), solver.work, solver.order + 1, size, size)


def start(solver: View) -> None:
    size = solver.size
    solver.work.set(0.0, size * _DIFFERENCES)
    copy(solver.work, solver.y, size)
    solver.work.after(size).set(solver.f * (solver.h * solver.direction), size)
    copy(solver.trial, solver.y, size)
    update_jacobian(solver, solver.t)
    solver.equal_steps = 0
