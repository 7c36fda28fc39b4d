"""RK23, RK45 and DOP853. The method is data: see `records.Tableau`."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np
from numpy.polynomial import Polynomial
from scipy import integrate

from autodiff.compiler.native.assembler import IrValue, at_least, at_most, where
from autodiff.solvers.machine.language import Vector, View, combine, copy, is_set, real, repeat, subroutine
from autodiff.solvers.machine.records import (
    evaluate,
    grown_step,
    interpolate,
    invoke,
    limited_step,
    next_time,
    scaled_norm,
)

SAFETY, MIN_FACTOR, MAX_FACTOR = 0.9, 0.2, 10.0
_OWN_ROWS = 4  # The new point, the old one, the scale of errors, and an error. The stages follow.


class Coefficients(NamedTuple):
    stages: int
    order: int
    nodes: np.ndarray
    weights: np.ndarray
    errors: np.ndarray
    interpolant: np.ndarray

    @property
    def rows(self) -> int:
        return _OWN_ROWS + len(self.nodes)


@functools.cache
def coefficients(name: str) -> Coefficients:
    method: Any = getattr(integrate, name)
    count = method.n_stages
    nodes = np.concatenate([method.C, [1], getattr(method, "C_EXTRA", [])])

    def padded(rows: Any) -> np.ndarray:
        return np.array([np.pad(row, (0, len(nodes) - len(row))) for row in rows])

    weights = padded([*method.A, method.B, *getattr(method, "A_EXTRA", [])])
    if name != "DOP853":
        errors, interpolant = padded([method.E]), padded(method.P.T)
    else:
        # Its interpolant is nested, x (F0 + (1 - x) (F1 + x (F2 + ...))), and is multiplied out here.
        change, first, last = weights[count], *np.eye(len(nodes))[[0, count]]
        terms, x = [change, first - change, 2 * change - first - last, *method.D], Polynomial([0, 1])
        factors = [x ** (at // 2 + 1) * (1 - x) ** ((at + 1) // 2) for at in range(len(terms))]
        powers = np.array([np.pad(factor.coef[1:], (0, len(terms) - factor.degree())) for factor in factors])
        errors, interpolant = padded([method.E5, method.E3]), powers.T @ terms
    return Coefficients(count + 1, method.error_estimator_order, nodes, weights, errors, interpolant)


def _stages(solver: View, t: IrValue, y: Vector, h: IrValue, first: IrValue | int, last: IrValue) -> None:
    tableau, size, active, trial = solver.tableau, solver.size, solver.active, solver.trial
    slopes = solver.work.after(size * _OWN_ROWS)
    with solver.function.loop(first, last) as stage:
        combine(trial, tableau.weights.after(stage * tableau.total), slopes, stage, size, active)
        trial.set(y + trial * h, active)
        evaluate(solver, t + tableau.nodes[stage] * h, slopes.after(stage * size))


def _error(solver: View, h: IrValue) -> IrValue:
    tableau, size = solver.tableau, solver.size
    _, _, scale, error, slopes = solver.work.rows(_OWN_ROWS + 1, size)
    norms = Vector(solver.function.allocate(h.type, 2).pointer)
    norms[1] = 0
    with solver.function.loop(0, tableau.estimates) as at:
        combine(error, tableau.errors.after(at * tableau.total), slopes, tableau.stages, size, size)
        norms[at] = scaled_norm(solver, error, scale, size)
    high, low = norms[0], norms[1]
    return abs(h) * where(low > 0, high * high / (high * high + low * low * 0.01).intrinsic("sqrt"), high)


@subroutine
def step(solver: View) -> None:
    function, tableau, size, t, y = solver.function, solver.tableau, solver.size, solver.t, solver.y
    new, old, scale, _, slopes = solver.work.rows(_OWN_ROWS + 1, size)
    last = tableau.stages - 1
    solver.h, solver.rejected = limited_step(solver), 0
    copy(slopes, solver.f, size)
    with repeat(function) as leave:
        reached = next_time(solver, leave)
        h = reached - t
        _stages(solver, t, y, h, 1, tableau.stages)
        combine(new, tableau.weights.after(last * tableau.total), slopes, last, size, size)
        new.set(y + new * h, size)
        scale.set(solver.atol + abs(y).at_least(abs(new)) * solver.rtol, size)
        error = _error(solver, h)
        factor = error.intrinsic("pow", -1.0 / real(solver.order + 1)) * SAFETY
        with function.when(error < 1):
            most = where(is_set(solver.rejected), factor.like(1), MAX_FACTOR)
            solver.h = grown_step(solver, abs(h), at_most(factor, most))
            solver.t, solver.taken = reached, h
            copy(old, y, size)
            copy(y, new, size)
            copy(solver.f, slopes.after(last * size), size)
            with function.when(solver.samples.capacity > 0):
                take_samples(solver)
        leave(error < 1)
        solver.h, solver.rejected = abs(h) * where(error >= 1, at_least(factor, MIN_FACTOR), MIN_FACTOR), 1


def interpolant(solver: View, start: IrValue, out: Vector) -> None:
    tableau, size, h = solver.tableau, solver.size, solver.taken
    _, old, _, _, slopes = solver.work.rows(_OWN_ROWS + 1, size)
    _stages(solver, start, old, h, tableau.stages, tableau.total)
    copy(out, old, size)
    with solver.function.loop(1, solver.output.terms) as power:
        row = out.after(power * size)
        combine(row, tableau.interpolant.after((power - 1) * tableau.total), slopes, tableau.total, size, size)
        row.set(row * h, size)


@subroutine
def sum_samples(solver: View) -> None:
    """Places that were not filled get the first point, with no weight."""
    samples, active = solver.samples, solver.active
    with solver.function.loop(samples.count, samples.capacity) as at:
        samples.times[at] = samples.times[0]
        copy(samples.states.after(at * active), samples.states, active)
        samples.weights.after(at * active).set(0.0, active)
    with solver.function.when(samples.count > 0):
        invoke(solver, samples.integrand, solver.t)
        samples.total.set(samples.total + samples.integrand.result, samples.integrand.size)
    samples.count = 0


def take_samples(solver: View) -> None:
    """Add the stages of the last step, each with its weight in that step."""
    function, tableau, samples, size, active = (
        solver.function,
        solver.tableau,
        solver.samples,
        solver.size,
        solver.active,
    )
    (_, old, _, _, slopes), last, h = solver.work.rows(_OWN_ROWS + 1, size), tableau.stages - 1, solver.taken
    with (
        function.loop(0, last) as stage,
        function.when(is_set(weight := tableau.weights[last * tableau.total + stage])),
    ):
        samples.times[samples.count] = t = solver.t - h + tableau.nodes[stage] * h
        interpolate(solver.path, t, samples.states.after(samples.count * active))
        row = samples.weights.after(samples.count * active)
        combine(row, tableau.weights.after(stage * tableau.total), slopes, stage, size, active)
        row.set((old + row * h) * (weight * h), active)
        samples.count += 1
        with function.when(samples.count >= samples.capacity):
            sum_samples(solver)


def start(solver: View) -> None:
    """It keeps nothing from one step to the next but the rates."""
