"""The loops that repeat a method's step. A method is a module with `start`, `step` and `interpolant`."""

from __future__ import annotations

from types import ModuleType

from autodiff.compiler.native.assembler import IrValue, IrVariable, at_least, at_most, where
from autodiff.solvers.machine.language import View, copy, is_set, real, repeat
from autodiff.solvers.machine.records import (
    FAILED,
    FINISHED,
    PAUSED,
    RUNNING,
    evaluate,
    evaluate_at,
    interpolate,
    invoke,
    scaled_norm,
    seek,
)


def _first_step(solver: View) -> IrValue:
    """Hairer's rule, as SciPy has it."""
    size, y, f, span = solver.size, solver.y, solver.f, abs(solver.end - solver.t)
    scale, change = solver.work.rows(2, size)
    scale.set(solver.atol + abs(y) * solver.rtol, size)
    d0, d1 = scaled_norm(solver, y, scale, size), scaled_norm(solver, f, scale, size)
    h0 = at_most(where((d0 < 1e-5) | (d1 < 1e-5), 1e-6, d0 * 0.01 / d1), span)
    evaluate_at(solver, solver.t + h0 * solver.direction, y + f * (h0 * solver.direction), change)
    change.set(change - f, size)
    steepest = at_least(d1, scaled_norm(solver, change, scale, size) / h0)
    h1 = (0.01 / steepest).intrinsic("pow", 1.0 / real(solver.order + 1))
    h1 = where(steepest <= 1e-15, at_least(h0 * 1e-3, 1e-6), h1)
    return at_most(at_most(at_most(h0 * 100, h1), span), solver.max_step)


def _refresh(solver: View) -> None:
    copy(solver.trial, solver.y, solver.active)
    evaluate(solver, solver.t, solver.f)


def _note_peaks(solver: View) -> None:
    solver.peaks.set(solver.peaks.at_least(abs(solver.y)), solver.size)


def _crosses(solver: View) -> IrValue:
    """Whether an event changed sign. The two rows of `table` are then its values before and after the step."""
    events, crossed = solver.events, IrVariable(solver.size < 0)
    before, after = solver.table.rows(2, events.size)
    copy(before, after, events.size)
    copy(solver.trial, solver.y, solver.size)
    invoke(solver, events, solver.t)
    copy(after, events.result, events.size)
    with solver.function.loop(0, events.size) as at:
        old, new = before[at], after[at]
        crossed.set(crossed.get() | ((old <= 0) & (new >= 0)) | ((old >= 0) & (new <= 0)))
    return crossed.get()


def trace(method: ModuleType, solver: View) -> None:
    """Step towards `end` and add to `output`, until that is full or an event changes sign."""
    function, output = solver.function, solver.output
    with function.when(is_set(solver.is_stale)):
        _refresh(solver)
        solver.peaks.set(abs(solver.y), solver.size)
        with function.when(solver.h.equals(0)):
            solver.h = _first_step(solver)
        method.start(solver)
        solver.is_stale = 0
    with repeat(function) as leave:
        leave((output.steps >= solver.capacity) | (solver.budget <= 0))
        solver.budget -= 1
        start = solver.t
        method.step(solver)
        leave(solver.status.equals(FAILED))
        method.interpolant(solver, start, output.coefficients.after(output.steps * output.terms * output.size))
        output.steps += 1
        output.times[output.steps] = solver.t
        _note_peaks(solver)
        solver.status = where(solver.t.equals(solver.end), FINISHED, solver.status)
        with function.when(solver.events.size > 0):
            solver.status = where(_crosses(solver), PAUSED, solver.status)
        leave(~solver.status.equals(RUNNING))


def follow(method: ModuleType, solver: View) -> None:
    """Solve a linear equation along `path`, landing on each of `stops[position:count]`.

    A stop that has one of `rows` copies the unknowns to that row of `table`, or with `adds_rows` adds it to them.
    """
    function, path, active = solver.function, solver.path, solver.active
    with repeat(function) as leave:
        solver.status = where(solver.position >= solver.count, FINISHED, solver.status)
        leave(~solver.status.equals(RUNNING) | (solver.budget <= 0))
        solver.end = solver.stops[solver.position]
        with function.when(~solver.t.equals(solver.end)):
            solver.budget -= 1
            earlier = path.current
            seek(path, solver.t + (solver.end - solver.t) * 0.5)
            # BDF's polynomials do not quite meet, and a stiff rate magnifies the gap.
            with function.when(is_set(solver.is_stale) | ((solver.band.size > 0) & ~earlier.equals(path.current))):
                _refresh(solver)
            with function.when(is_set(solver.is_stale)):
                method.start(solver)
                solver.is_stale = 0
            method.step(solver)
            _note_peaks(solver)
        with function.when(solver.t.equals(solver.end)):
            with function.when((number := solver.rows[solver.position]) >= 0):
                row = solver.table.after(number * active)
                for adds in function.either(is_set(solver.adds_rows)):
                    if adds:
                        solver.y.set(solver.y + row, active)
                        solver.is_stale = 1
                    else:
                        copy(row, solver.y, active)
            solver.position += 1


def states_at(solver: View) -> None:
    """Fill the rows of `table` with `output` at `stops[:count]`."""
    path = solver.output
    with solver.function.loop(0, solver.count) as at:
        seek(path, solver.stops[at])
        interpolate(path, solver.stops[at], solver.table.after(at * path.size))
