"""Loops over the intervals between `stops`, for a `rate` that is a function of time alone, or of `path` too.

None keeps a stack. Each halves its interval until a test passes, and then tries one that is twice as long.
What they find is added to `table`, and they fail if it has no room.
"""

from __future__ import annotations

import numpy as np
from numpy.polynomial import legendre

from autodiff.compiler.native.assembler import POINTER, IrValue, IrVariable, at_least, where
from autodiff.solvers.machine.language import (
    DOUBLE,
    Leave,
    Routines,
    Vector,
    View,
    combine,
    copy,
    is_set,
    local,
    repeat,
    subroutine,
)
from autodiff.solvers.machine.records import FAILED, Solver, evaluate, interpolate, invoke, seek, spacing

_LOBATTO_NODES = (1 + np.sqrt(3 / 7) * np.array([-1, 0, 1])) / 2
_LOBATTO_WEIGHTS = np.array([9, 49, 64, 49, 9]) / 180
_COARSE, _FINE = legendre.leggauss(10), legendre.leggauss(15)
_NODES = (1 + np.concatenate([_FINE[0], _COARSE[0]])) / 2
ROWS = len(_NODES) + 3

_NOISE = 1e-10
# A feature that fails so often in one interval is noise. An edge takes about 150 failures, and a jump counts 100 more.
_MOST_FAILURES, _JUMP_FAILURES = 2000, 100
_NARROWEST = 1e-12
_MOST_PIECES = 2000


def _is_narrow(start: IrValue, stop: IrValue, length: IrValue) -> IrValue:
    return abs(stop - start) <= at_least(spacing(at_least(abs(start), abs(stop))) * 8, abs(length) * _NARROWEST)


def _emit(solver: View, give_up: Leave, *numbers: IrValue) -> None:
    is_full = solver.found >= solver.capacity
    solver.status = where(is_full | is_set(solver.failure), FAILED, solver.status)
    give_up(solver.status.equals(FAILED))
    for at, number in enumerate(numbers):
        solver.table[solver.found * len(numbers) + at] = number
    solver.found += 1


def _doubled(start: IrValue, stop: IrValue, end: IrValue) -> IrValue:
    reached = stop + (stop - start) * 2
    return where(abs(end - stop) <= abs(reached - stop) * 1.25, end, reached)


@subroutine
def evaluate_anywhere(solver: View, t: IrValue, out: Vector) -> None:
    seek(solver.path, t)
    evaluate(solver, t, out)


def sample(solver: View) -> None:
    """Fill the rows of `table` with `rate` at `stops[:count]`."""
    with solver.function.loop(0, solver.count) as at:
        evaluate_anywhere(solver, solver.stops[at], solver.table.after(at * solver.rate.size))


@subroutine
def differ(x: Vector, y: Vector, size: IrValue) -> IrValue:
    found = IrVariable(size < 0)
    with x.function.loop(0, size) as at:
        found.set(found.get() | (x[at] < y[at]) | (x[at] > y[at]))
    return found.get()


def find_switches(solver: View) -> None:
    """Find a narrow pair of times around each change of `rate`, which is piecewise constant."""
    function, size = solver.function, solver.rate.size
    here, there, between = solver.work.rows(3, size)
    evaluate_anywhere(solver, solver.stops[0], here)
    with repeat(function) as give_up:
        give_up(solver.position + 1 >= solver.count)
        start, end = solver.stops[solver.position], solver.stops[solver.position + 1]
        solver.t = start
        evaluate_anywhere(solver, end, there)
        with repeat(function) as leave:
            leave(~differ(here, there, size))
            solver.end = end
            with repeat(function) as stop_halving:
                stop_halving(_is_narrow(solver.t, solver.end, end - start))
                evaluate_anywhere(solver, middle := solver.t + (solver.end - solver.t) * 0.5, between)
                has_changed = differ(here, between, size)
                solver.t, solver.end = where(has_changed, solver.t, middle), where(has_changed, middle, solver.end)
            _emit(solver, give_up, solver.t, solver.end)
            solver.t = solver.end
            evaluate_anywhere(solver, solver.t, here)
        copy(here, there, size)
        solver.position += 1


@subroutine
def evaluate_with_slope(solver: View, t: IrValue, out: Vector) -> None:
    with solver.function.when(solver.path.steps > 0):
        interpolate(solver.path, t, solver.vector, slope=True)
    evaluate(solver, t, out)


def _is_explained(solver: View, rows: list[Vector], failures: Vector, is_narrow: IrValue) -> IrValue:
    """Whether each feature changed by the integral of its slope. Those that did not are counted."""
    function, size, length = solver.function, solver.size, solver.end - solver.t
    explained = IrVariable(size >= 0)
    with function.loop(0, size) as at:
        terms = [row[size + at] * (length * weight) for row, weight in zip(rows, _LOBATTO_WEIGHTS.tolist())]
        gap = abs(rows[-1][at] - rows[0][at] - sum(terms[1:], terms[0]))
        allowed = sum(map(abs, terms[1:]), abs(terms[0])) * solver.tolerance + solver.peaks[at] * _NOISE
        with function.when((gap > allowed) & (failures[at] < _MOST_FAILURES)):
            explained.set(size < 0)
            failures[at] += where(is_narrow, gap.like(_JUMP_FAILURES), 1)
    return explained.get()


def refine(solver: View) -> None:
    """Split the intervals whose entry of `rows` is set until samples show all that happens in them.

    `rate` gives some features and then their slopes. A steep edge between two samples changes a feature by more than
    the slopes explain, give or take `tolerance`. Each new interval is listed with its ends, and with 1 if it is a jump:
    too narrow to split again.
    """
    function, size = solver.function, solver.size
    *rows, failures = solver.work.rows(len(_LOBATTO_WEIGHTS) + 1, size * 2)
    solver.peaks.set(0.0, size)
    with function.loop(0, solver.count) as position:
        evaluate_anywhere(solver, solver.stops[position], rows[0])
        with function.loop(0, size) as at, function.when((magnitude := abs(rows[0][at])) < float("inf")):
            solver.peaks[at] = at_least(solver.peaks[at], magnitude)
    with repeat(function) as give_up:
        give_up(solver.position + 1 >= solver.count)
        start, end = solver.stops[solver.position], solver.stops[solver.position + 1]
        with function.when(is_set(solver.rows[solver.position]) & ~start.equals(end)):
            solver.t, solver.end = start, end
            failures.set(0.0, size)
            seek(solver.path, start + (end - start) * 0.5)
            evaluate_with_slope(solver, start, rows[0])
            with repeat(function) as leave:
                low, high = solver.t, solver.end
                for row, node in zip(rows[1:], _LOBATTO_NODES.tolist()):
                    evaluate_with_slope(solver, low + (high - low) * node, row)
                evaluate_with_slope(solver, high, rows[-1])
                is_narrow = _is_narrow(low, high, end - start)
                is_explained = _is_explained(solver, rows, failures, is_narrow)
                solver.end = low + (high - low) * 0.5
                with function.when(is_explained | is_narrow):
                    with function.when(~(is_explained & high.equals(end))):
                        _emit(solver, give_up, low, high, where(is_explained, low.like(0), 1))
                    leave(high.equals(end))
                    copy(rows[0], rows[-1], size * 2)
                    solver.t, solver.end = high, _doubled(low, high, end)
        solver.position += 1


def _enter(solver: View, position: IrValue) -> IrValue:
    """Start on an interval, and return its end. An infinite one becomes `[1, 0]`, with `taken` as its unit."""
    start, end = solver.stops[position], solver.stops[position + 1]
    is_below, is_above = start.equals(-np.inf), end.equals(np.inf)
    solver.origin = where(is_below, end, start)
    solver.taken = where(is_below, -solver.h, where(is_above, solver.h, 0))
    solver.t, solver.end = where(is_below | is_above, 1, start), where(is_below | is_above, 0, end)
    return solver.end


@subroutine
def apply_rules(solver: View) -> None:
    """The first work rows become the integral from `t` to `end` by two Gauss rules, and that of the magnitude."""
    function, size, low, high, unit = solver.function, solver.rate.size, solver.t, solver.end, solver.taken
    fine, coarse, magnitude, samples = solver.work.rows(4, size)
    nodes, count = local(function, _NODES.tolist()), len(_FINE[0])
    weights = local(function, (np.concatenate([_FINE[1], _COARSE[1]]) / 2).tolist())
    with function.loop(0, len(_NODES)) as at:
        u = low + (high - low) * nodes[at]
        evaluate(solver, where(is_set(unit), solver.origin + unit * (1 - u) / u, u), samples.after(at * size))
        weights[at] *= abs(high - low) * where(is_set(unit), abs(unit) / (u * u), 1)
    combine(fine, weights, samples, count, size, size)
    combine(coarse, weights.after(count), samples.after(size * count), len(_COARSE[0]), size, size)
    samples.set(abs(samples), size * count)
    combine(magnitude, weights, samples, count, size, size)


def _is_accurate(solver: View) -> IrValue:
    size = solver.rate.size
    (fine, coarse, magnitude), accurate = solver.work.rows(3, size), IrVariable(size >= 0)
    with solver.function.loop(0, size) as at:
        allowed = at_least(magnitude[at], solver.peaks[at] * 0.01) * solver.tolerance
        accurate.set(accurate.get() & (abs(fine[at] - coarse[at]) <= allowed))
    return accurate.get()


def integrate(solver: View) -> None:
    """Fill a row of `table` with the integral of `rate` over each of the rising intervals, or with NaN if it fails.

    Each entry's error is held to `tolerance` times the integral of its magnitude, of which `peaks` is an estimate.
    """
    function, size, peaks = solver.function, solver.rate.size, solver.peaks
    fine, _, magnitude = solver.work.rows(3, size)
    peaks.set(0.0, size)
    with function.loop(0, solver.count - 1) as position:
        _enter(solver, position)
        apply_rules(solver)
        peaks.set(peaks + magnitude, size)
        solver.rows[position] = _is_accurate(solver).cast("zext", "i64")
        copy(solver.table.after(position * size), fine, size)
    with function.loop(0, solver.count - 1) as position, function.when(solver.rows[position].equals(0)):
        end, total = _enter(solver, position), solver.table.after(position * size)
        total.set(0.0, size)
        solver.end, solver.budget = solver.t + (end - solver.t) * 0.5, _MOST_PIECES
        with repeat(function) as leave:
            low, high = solver.t, solver.end
            apply_rules(solver)
            solver.end, solver.budget = low + (high - low) * 0.5, solver.budget - 1
            with function.when(is_accurate := _is_accurate(solver)):
                total.set(total + fine, size)
                leave(high.equals(end))
                solver.t, solver.end = high, _doubled(low, high, end)
            is_narrow = abs(high - low) <= spacing(at_least(abs(low), abs(high))) * 1e6
            with function.when(has_failed := (~is_accurate & is_narrow) | (solver.budget < 0) | is_set(solver.failure)):
                total.set(np.nan, size)
            leave(has_failed)


def as_integrand(module: Routines) -> None:
    """Export `double integrand(double t, void *solver)`, which QUADPACK can call."""

    def write(t: IrValue, pointer: IrValue) -> IrValue:
        solver = View(pointer, Solver)
        invoke(solver, solver.rate, t)
        return solver.rate.result[0]

    module.export("integrand", [DOUBLE, POINTER], write)
