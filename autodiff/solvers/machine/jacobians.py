"""The Jacobian that steers an implicit method.

SciPy estimates it by differences unless it is given one. Those can be rough enough to change which steps are taken, so
a value that is to match SciPy's takes the same differences. Derivatives use the exact Jacobian.
"""

from __future__ import annotations

import numpy as np

from autodiff.compiler.native.assembler import IrValue, IrVariable, at_least, where
from autodiff.solvers.machine.language import Vector, View, copy, is_set, subroutine
from autodiff.solvers.machine.records import invoke

_EPS = float(np.finfo(float).eps)
FIRST_FACTOR = _EPS**0.5


def room(size: int, nonzeros: int) -> int:
    """In `band.estimates`: each column's relative step, the point, its rates, a second step, and two `differences`."""
    return 4 * size + 2 * (3 * size + nonzeros)


@subroutine
def differences(solver: View, t: IrValue, factors: Vector, rows: Vector) -> None:
    """Fill `rows` with each column's step, largest change, and rate where that is, and after them the quotients."""
    function, band, trial, result = solver.function, solver.band, solver.trial, solver.rate.result
    size, columns, colours = band.size, band.columns, band.colours
    _, y, f = band.estimates.rows(3, size)
    steps, largest, scale, quotients = rows.rows(4, size)
    with function.loop(0, size) as j:
        steps[j] = y[j] + factors[j] * where(f[j] >= 0, t.like(1), -1) * at_least(abs(y[j]), solver.atol[j]) - y[j]
        largest[j], scale[j] = 0, abs(f[0])
    with function.loop(0, band.colour_count) as colour:
        with function.loop(0, size) as j:
            trial[j] = y[j] + where(colours[j].equals(colour), steps[j], 0)
        invoke(solver, solver.rate, t)
        with function.loop(band.colour_starts[colour], band.colour_starts[colour + 1]) as at:
            i, j = band.picks[at] - colour * size, columns[at]
            quotients[at] = (change := result[i] - f[i]) / steps[j]
            with function.when(abs(change) > largest[j]):
                largest[j], scale[j] = abs(change), at_least(abs(f[i]), abs(result[i]))


def _estimate(solver: View, t: IrValue) -> None:
    function, band = solver.function, solver.band
    size, values = band.size, band.values
    factors, y, f, larger, first = band.estimates.rows(5, size)
    second = first.after(size * 3 + band.nonzeros)
    (_, largest, scale, quotients), (_, new_largest, new_scale, new_quotients) = (
        first.rows(4, size),
        second.rows(4, size),
    )
    copy(y, solver.trial, size)
    invoke(solver, solver.rate, t)
    copy(f, solver.rate.result, size)
    differences(solver, t, factors, first)
    copy(values, quotients, band.nonzeros)
    is_any_lost = IrVariable(size < 0)
    with function.loop(0, size) as j:
        larger[j] = where(is_lost := largest[j] < scale[j] * _EPS**0.875, factors[j] * 10, 0)
        is_any_lost.set(is_any_lost.get() | is_lost)
    with function.when(is_any_lost.get()):
        differences(solver, t, larger, second)
        with function.loop(0, size) as j:
            is_better = is_set(larger[j]) & (largest[j] * new_scale[j] < new_largest[j] * scale[j])
            larger[j] = where(is_better, larger[j], 0)
            with function.when(is_better):
                factors[j], largest[j], scale[j] = larger[j], new_largest[j], new_scale[j]
        with function.loop(0, band.nonzeros) as at:
            values[at] = where(is_set(larger[band.columns[at]]), new_quotients[at], values[at])
    with function.loop(0, size) as j:
        change = where(
            largest[j] < scale[j] * _EPS**0.75, 10, where(largest[j] > scale[j] * _EPS**0.25, t.like(0.1), 1)
        )
        factors[j] = at_least(factors[j] * change, 1e3 * _EPS)


@subroutine
def update_jacobian(solver: View, t: IrValue) -> None:
    """At `t` and `solver.trial`, which it may change."""
    function, band = solver.function, solver.band
    values, picks = band.values, band.picks
    for is_exact in function.either(solver.jacobian.size > 0):
        if not is_exact:
            _estimate(solver, t)
            continue
        invoke(solver, solver.jacobian, t)
        with function.loop(0, band.nonzeros) as at:
            values[at] = solver.jacobian.result[picks[at]] * band.sign
    with function.loop(0, band.nonzeros) as at:
        values[at] = where((values[at] - values[at]).equals(0), values[at], 0)  # A rough one still steers.
    solver.njev += 1
    solver.has_factors = 0
