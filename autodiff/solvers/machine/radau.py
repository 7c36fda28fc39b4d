"""SciPy's Radau IIA of order 5, with an exact Jacobian. It also solves the derivatives of every stiff problem.

Those are several copies of one linear system, which share the factors, followed by integrals, which need none.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from autodiff.compiler.native.assembler import IrValue, IrVariable, at_least, at_most, where
from autodiff.solvers.machine import band
from autodiff.solvers.machine.jacobians import update_jacobian
from autodiff.solvers.machine.language import Vector, View, combine, copy, is_set, local, real, repeat, subroutine
from autodiff.solvers.machine.records import evaluate, evaluate_at, grown_step, limited_step, next_time, scaled_norm
from gradients.private import private

MOST_ITERATIONS, MIN_FACTOR, MAX_FACTOR = 6, 0.2, 10.0
TERMS = 4
ROWS = 4 * 3 + TERMS + 3
_SCIPY = private("scipy.integrate._ivp.radau")


class Rows(NamedTuple):
    """The first four have a row for each stage."""

    offsets: Vector
    transformed: Vector
    rates: Vector
    change: Vector
    polynomial: Vector
    scale: Vector
    error: Vector
    defect: Vector


def _rows(solver: View) -> Rows:
    return Rows(*[solver.work.after(solver.size * at) for at in np.cumsum([0, 3, 3, 3, 3, TERMS, 1, 1]).tolist()])


def _product(solver: View, out: Vector, matrix: np.ndarray, stages: Vector, size: IrValue) -> None:
    weights, stride = local(solver.function, np.ravel(matrix).tolist()), solver.size
    with solver.function.loop(0, matrix.size // 3) as row:
        combine(out.after(row * stride), weights.after(row * 3), stages, 3, stride, size)


@subroutine
def evaluate_stages(solver: View, h: IrValue) -> None:
    rows, nodes = _rows(solver), local(solver.function, _SCIPY.C.tolist())
    with solver.function.loop(0, 3) as stage:
        offset, rates = rows.offsets.after(stage * solver.size), rows.rates.after(stage * solver.size)
        evaluate_at(solver, solver.t + h * nodes[stage], solver.y + offset, rates)


def _predict(solver: View, h: IrValue) -> None:
    """From the last step's polynomial, if there is one and it need not reach far."""
    function, size, active, rows = solver.function, solver.size, solver.active, _rows(solver)
    for is_near in function.either(abs(h) <= abs(solver.taken) * (2 * MAX_FACTOR)):
        for offset, node in zip(rows.offsets.rows(3, size), _SCIPY.C.tolist()):
            if is_near:
                x = h * node / solver.taken + 1
                combine(offset, local(function, [1.0, x, x * x, x * x * x]), rows.polynomial, TERMS, size, active)
            offset.set(offset - solver.y if is_near else 0.0, active)


def _collocate(solver: View, h: IrValue) -> IrValue:
    """Newton's method for the offsets of the stages. Returns whether it converged."""
    size, active, tolerance, rows = solver.size, solver.active, solver.newton_tolerance, _rows(solver)
    w, changes = rows.transformed.rows(3, size), rows.change.rows(3, size)
    shift, along, across = _SCIPY.MU_REAL / h, _SCIPY.MU_COMPLEX.real / h, _SCIPY.MU_COMPLEX.imag / h
    _predict(solver, h)
    _product(solver, rows.transformed, _SCIPY.TI, rows.offsets, active)
    converged, earlier = IrVariable(h > h), IrVariable(h.like(0))
    solver.iterations = 0
    with repeat(solver.function) as leave:
        leave(solver.iterations >= MOST_ITERATIONS)
        evaluate_stages(solver, h)
        _product(solver, rows.change, _SCIPY.TI, rows.rates, active)
        for change, known in zip(changes, [w[0] * shift, w[1] * along - w[2] * across, w[2] * along + w[1] * across]):
            change.set(change - known, active)
        band.solve_real(solver, changes[0])
        band.solve_complex(solver, *changes[1:])
        a, b, c = (scaled_norm(solver, change, rows.scale, active) for change in changes)
        norm, done = ((a * a + b * b + c * c) / 3).intrinsic("sqrt"), solver.iterations
        # A derivative's first iteration is judged by the rate of earlier steps, less trustingly each time.
        rate = where(done > 0, norm / earlier.get(), at_least(solver.convergence, 1e-6).intrinsic("pow", 0.8))
        solver.iterations, solver.convergence = done + 1, rate
        has_rate = (done > 0) | (is_set(solver.is_derivative) & (rate < 0.1))
        expected = rate.intrinsic("pow", real(MOST_ITERATIONS - done)) / (1 - rate) * norm
        # A derivative that hardly changes is predicted to rounding, and then the rate is noise.
        is_exact = norm <= where(is_set(solver.is_derivative), tolerance * 1e-2, 0)
        leave(~(norm - norm).equals(0) | (~is_exact & (done > 0) & ((rate >= 1) | (expected > tolerance))))
        for part, change in zip(w, changes):
            part.set(part + change, active)
        _product(solver, rows.offsets, _SCIPY.T, rows.transformed, active)
        converged.set(is_exact | (has_rate & (rate / (1 - rate) * norm < tolerance)))
        leave(converged.get())
        earlier.set(norm)
    return converged.get()


def _integrate_rest(solver: View, h: IrValue) -> None:
    rows, nodes, powers = _rows(solver), _SCIPY.C[:, None], np.arange(3)
    weights = nodes ** (powers + 1) / (powers + 1) @ np.linalg.inv(nodes**powers)
    offsets, count = rows.offsets.after(solver.active), solver.size - solver.active
    evaluate_stages(solver, h)
    _product(solver, offsets, weights, rows.rates.after(solver.active), count)
    for row in offsets.rows(3, solver.size):
        row.set(row * h, count)


@subroutine
def filtered_error(solver: View, rates: Vector, h: IrValue) -> IrValue:
    rows, size, active = _rows(solver), solver.size, solver.active
    rows.error.set(rates + rows.defect, size)
    band.solve_real(solver, rows.error)
    with solver.function.when(size > active):
        # The integrals' rows of the Jacobian are not stored. The system is linear, so a difference applies them.
        evaluate_at(solver, solver.t, solver.y + rows.error, rows.change)
        rest = rows.error.after(active)
        rest.set((rest + rows.change.after(active) - solver.f.after(active)) * (h / _SCIPY.MU_REAL), size - active)
    return scaled_norm(solver, rows.error, rows.scale, size)


def _error(solver: View, h: IrValue) -> IrValue:
    function, rows, size, y = solver.function, _rows(solver), solver.size, solver.y
    with function.when(size > solver.active):
        _integrate_rest(solver, h)
    _product(solver, rows.defect, _SCIPY.E, rows.offsets, size)
    rows.defect.set(rows.defect / h, size)
    rows.scale.set(solver.atol + abs(y).at_least(abs(y + rows.offsets.after(size * 2))) * solver.rtol, size)
    error = IrVariable(filtered_error(solver, solver.f, h))
    with function.when((is_set(solver.rejected) | is_set(solver.is_derivative)) & (error.get() > 1)):
        evaluate_at(solver, solver.t, y + rows.error, rows.rates)
        error.set(filtered_error(solver, rows.rates, h))
    return error.get()


def _factor(solver: View, length: IrValue, error: IrValue) -> IrValue:
    trend = length / solver.earlier_h * (solver.earlier_error / error).intrinsic("pow", 0.25)
    has_trend = (solver.earlier_h > 0) & (error > 0) & ~is_set(solver.is_derivative)
    safety = 0.9 * (2 * MOST_ITERATIONS + 1) / real(solver.iterations + 2 * MOST_ITERATIONS)
    return safety * (where(has_trend, at_most(trend, 1), 1) * error.intrinsic("pow", -0.25))


def _refresh_jacobian(solver: View) -> None:
    copy(solver.trial, solver.y, solver.active)
    update_jacobian(solver, solver.t)
    solver.is_jacobian_current = 1


def _advance(solver: View, reached: IrValue, error: IrValue, factor: IrValue, proposed: IrValue) -> None:
    rows, size, active, y, h = _rows(solver), solver.size, solver.active, solver.y, reached - solver.t
    is_slow = (solver.iterations > 2) & (solver.convergence > 1e-3)
    keeps_factors = ~is_slow & (factor < 1.2)
    solver.h = grown_step(solver, abs(h), where(keeps_factors, 1, at_most(factor, MAX_FACTOR)))
    solver.has_factors = keeps_factors | is_set(solver.is_derivative)
    solver.earlier_h, solver.earlier_error, solver.t, solver.taken = proposed, error, reached, h
    copy(rows.polynomial, y, active)
    _product(solver, rows.polynomial.after(size), _SCIPY.P.T, rows.offsets, active)
    y.set(y + rows.offsets.after(size * 2), size)
    copy(solver.trial, y, active)
    evaluate(solver, reached, solver.f)
    solver.is_jacobian_current = 0
    with solver.function.when(is_slow):
        _refresh_jacobian(solver)


@subroutine
def step(solver: View) -> None:
    function, rows, proposed = solver.function, _rows(solver), solver.h
    solver.h, solver.rejected = limited_step(solver), 0
    solver.earlier_h = where(solver.h.equals(proposed), solver.earlier_h, 0)
    with repeat(function) as leave:
        reached = next_time(solver, leave)
        h = reached - solver.t
        rows.scale.set(solver.atol + abs(solver.y) * solver.rtol, solver.active)
        with function.when(is_set(solver.is_derivative) & ~(abs(h / solver.factored_step - 1) < 1e-3)):
            solver.has_factors = 0
        with repeat(function) as stop_trying:
            with function.when(~is_set(solver.has_factors)):
                band.factorise_real(solver, _SCIPY.MU_REAL / h, h.like(1))
                band.factorise_complex(solver, _SCIPY.MU_COMPLEX.real / h, _SCIPY.MU_COMPLEX.imag / h)
                solver.has_factors, solver.factored_step = 1, h
            converged = _collocate(solver, h)
            stop_trying(converged | is_set(solver.is_jacobian_current))
            _refresh_jacobian(solver)
        solver.h = where(converged, solver.h, abs(h) * 0.5)
        with function.when(converged):
            error = _error(solver, h)
            factor = _factor(solver, abs(h), error)
            with function.when(error <= 1):
                _advance(solver, reached, error, factor, proposed)
            leave(error <= 1)
            solver.h, solver.rejected = abs(h) * where(factor > MIN_FACTOR, factor, MIN_FACTOR), 1
        solver.has_factors = 0


def interpolant(solver: View, start: IrValue, out: Vector) -> None:
    copy(out, _rows(solver).polynomial, solver.size * TERMS)


def start(solver: View) -> None:
    _refresh_jacobian(solver)
    solver.earlier_h, solver.taken, solver.convergence = 0, 0, 1
