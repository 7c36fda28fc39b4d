"""One function against one claimed derivative, at one point: from nested arrays to the numerics, and on to a report.

An array result is never just summed, since a wrong softmax rule would pass. Its entries get random weights, scaled
so that each has an equal say, and the claim is the gradient of the weighted sum. That resolves each column of the
Jacobian. A row with an entry too small to show in its column is then checked on its own.
"""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np

from autodiff.capture.labelled import flatten
from autodiff.check.engines import Function
from autodiff.check.layout import Layout, to_numpy
from autodiff.check.patterns import Diagnoser, describe
from autodiff.check.report import CurvePoint, Entry, Report, Status
from autodiff.differences.line import SIGNIFICANT, Line
from autodiff.differences.locate import Fault, Reading
from autodiff.differences.problem import Array, Problem, median, norm, precision_of
from autodiff.differences.survey import BUDGET, VOUCH, Survey
from gradients import NaNGradientError

Claim = Callable[[Any], Function]
"""`claim(weights)(point)` is the claimed gradient of the outputs' weighted sum."""

DETAILED = 32  # Entries that a report describes in full.
_AGREES = "every {} of the claim agrees with the function's values"


class Comparison:
    def __init__(self, function: Function, inputs: Layout, x: Array, rng: np.random.Generator) -> None:
        """`function` takes a tree of NumPy values."""
        self.function, self.inputs, self.x, self.rng = function, inputs, x, rng
        self.evaluations, self.beside = 1, 0.0
        self.progress: Callable[[], Any] = lambda: None
        self.result = result = function(inputs.tree(x))
        self.outputs = Layout(result, "The function's result")
        self.value = self.outputs.flat(result)
        self.weights = np.ones(1) if self.outputs.size == 1 else self._balanced_weights()

    def change(self, point: Array) -> Array:
        self.evaluations += 1
        self.progress()
        return self.outputs.flat(self.function(self.inputs.tree(point))) - self.value

    def _balanced_weights(self) -> Array:
        step = np.sqrt(precision_of(int(self.inputs.bits.min())).eps) * self.rng.uniform(-1, 1, len(self.x))
        try:
            sensitivity = np.abs(self.change(self.x + step * np.where(self.x == 0, 1, self.x))) / np.abs(step).max()
        except Exception:  # The point is on an edge of the domain.
            sensitivity = np.zeros(len(self.value))
        scale = np.nan_to_num(np.abs(self.value), posinf=0) + np.nan_to_num(sensitivity, posinf=0)
        usual = median(scale[scale > 0]) if scale.any() else 1.0
        # An output near zero may be a difference of ordinary ones, with their noise, which must not drown the rest.
        scale = np.where(scale > 1e-9 * usual, np.maximum(scale, 1e-3 * usual), usual)
        weights = self.rng.choice([-1, 1], len(scale)) * self.rng.uniform(0.5, 1, len(scale)) * usual / scale
        return self.outputs.flat(self.outputs.tree(weights))

    def _flat_claim(self, claim: Function) -> Callable[[Array], Array]:
        return lambda point: self.inputs.join([to_numpy(leaf) for leaf in flatten(claim(self.inputs.tree(point)))[0]])

    def run(self, claim: Claim, transposed: Claim | None = None, *, diagnose: bool = True) -> Report:
        """Without `diagnose`, a failure ends at the first wrong entry, and its report holds only the verdict."""
        if not np.isfinite(self.value).all():
            if np.isnan(self.value).any():
                return Report("fail", "the function's value is NaN at the point", np.inf, pattern="undefined")
            return Report("inconclusive", "the function's value is infinite at the point", np.inf)
        self.claim, weights = claim, self.outputs.tree(self.weights)
        gradient = self._flat_claim(claim(weights))
        try:
            claimed = gradient(self.x)
        except NaNGradientError as error:
            return Report("fail", "the claim is NaN", np.inf, pattern="not finite", diagnosis=error.cause)
        self.problem = Problem(
            lambda point: float(self.weights @ self.change(point)),
            gradient,
            self.x,
            claimed=claimed,
            magnitude=norm(self.weights * self.value),
            bits=self.inputs.bits,
            output_bits=int(self.outputs.bits.min()),
            rng=self.rng,
            beside=self.beside,
        )
        other = self._flat_claim(transposed(weights))(self.x) if transposed else None
        diagnoser = Diagnoser(self.problem, self.inputs, other)
        survey = self.survey = Survey(
            self.problem, lambda readings: not diagnose or diagnoser.explain(readings) is not None
        )
        survey.run()
        if survey.fault and not diagnose:
            return Report("fail", "the claim is wrong", np.inf)
        status = np.where(survey.resolution <= VOUCH, Status.AGREES, Status.UNRESOLVED).astype(np.int8)
        report = self._failure(survey.fault, diagnoser, status) if survey.fault else self._agreement(survey, status)
        for leaf, (part, width) in enumerate(zip(np.split(status, self.inputs.offsets[1:-1]), self.inputs.widths)):
            report.status[self.inputs.leaf_label("x", leaf)] = part.reshape(*self.inputs.shapes[leaf], width).max(-1)
        line = survey.fault.proof.line if survey.fault else survey.lines[0]
        report.error_curve = lambda: _error_curve(line)
        return report

    def claim_is_random(self) -> bool:
        gradient = self._flat_claim(self.claim(self.outputs.tree(self.weights)))
        try:
            first = gradient(self.x)
            return not all(np.array_equal(first, gradient(self.x), equal_nan=True) for _ in range(3))
        except NaNGradientError:
            return False

    def resolve_rows(self, columns: Report) -> Report:
        """After `run` has passed the columns of a Jacobian: the report on its single entries."""
        resolutions = np.array([self._row_resolution(row) for row in range(self.outputs.size)])
        undecided = None
        for row in np.argsort(-resolutions).tolist():
            if resolutions[row] <= min(VOUCH, 1e3 * self.problem.precision.goal):
                break
            if self.evaluations > BUDGET:
                return undecided if undecided is not None else columns
            alone = copy.copy(self)
            alone.weights = np.eye(1, self.outputs.size, row)[0]
            alone.beside = self.problem.largest
            report = alone.run(self.claim)
            self.evaluations, resolutions[row] = alone.evaluations, min(resolutions[row], report.resolution)
            if report.verdict == "fail":
                return report
            if resolutions[row] > VOUCH and undecided is None:
                report.reason = f"in {self.outputs.label('f', row)}, {report.reason}"
                undecided = report
        columns.reason, columns.resolution = _AGREES.format("entry"), max(columns.resolution, float(resolutions.max()))
        return undecided if undecided is not None else columns

    def _row_resolution(self, row: int) -> float:
        """How well the columns' check has resolved the entries of a row, judged as those of a gradient are."""
        problem, weights = self.problem, np.where(np.arange(self.outputs.size) == row, self.weights, 0)
        sizes = np.abs(self._flat_claim(self.claim(self.outputs.tree(weights)))(self.x)) * problem.length
        beside = problem.largest * abs(self.weights[row])
        # A row that is zero but for the rounding of the others, as is the imaginary part of a real root, has no digits.
        if sizes.max() <= problem.precision.negligible * beside:
            return 0.0
        rounding = 1e3 * problem.precision.eps * beside
        floor = max(problem.precision.negligible * sizes.max(), rounding) / VOUCH
        sizes = np.where(sizes == 0, median(sizes[sizes > 0]), np.maximum(sizes, floor))
        return float(np.max(self.survey.uncertainty * problem.length / sizes))

    def _label(self, position: int) -> str:
        return ("weighted d/d" if self.outputs.size > 1 else "") + self.inputs.label("x", position)

    def _agreement(self, survey: Survey, status: Array) -> Report:
        resolution = float(survey.resolution.max())
        unresolved = np.flatnonzero(status)
        if not len(unresolved):
            return Report("pass", _AGREES.format("entry" if self.outputs.size == 1 else "column"), resolution)
        if survey.obstacles:
            position, obstacle = next(iter(survey.obstacles.items()))
            reason = f"{self.inputs.label('x', position)} cannot be checked: {obstacle}. Check at a nearby point"
        else:
            label = self.inputs.label("x", int(np.argmax(survey.resolution)))
            spent = self.problem.evaluations >= BUDGET
            cause = f"{BUDGET} evaluations did not suffice" if spent else "noise or rounding in f hides its effect"
            advice = "in float64" if self.problem.precision.eps > 1e-10 else "at another point, or with less noise"
            reason = f"{label} is not resolved to {VOUCH:.0%}, because {cause}. Check {advice}"
        indices = self.inputs.indices(unresolved)
        reason += f" ({len(indices)} entries are unresolved)" * (len(indices) > 1)
        entries = [
            Entry(self._label(at), float(self.problem.claimed[at]), np.nan, float(survey.uncertainty[at]))
            for at in unresolved[:DETAILED]
        ]
        return Report("inconclusive", reason, resolution, unresolved_entries=indices, entries=entries)

    def _failure(self, fault: Fault, diagnoser: Diagnoser, status: Array) -> Report:
        line, window = fault.proof
        named = sorted(fault.named, key=lambda reading: reading.line.indices[0])
        for reading in fault.readings:
            if not reading.suspect:
                sharp = reading.line.resolution(reading.window) / np.abs(reading.line.direction)
                status[reading.line.indices[sharp <= VOUCH * self.problem.size[reading.line.indices]]] = Status.AGREES
        pattern = diagnoser.explain(fault.readings)
        if fault.readings:
            self._mark_rest(fault, pattern.error if pattern else None, status)
        status[[reading.line.indices[0] for reading in named]] = Status.WRONG
        wrong = self.inputs.indices(np.flatnonzero(status == Status.WRONG))
        entries = [self._entry(reading) for reading in named[:DETAILED]]
        count = "at least " * bool(np.any(status == Status.UNRESOLVED)) + str(len(wrong))
        what = "entries" if self.outputs.size == 1 else "columns"
        total = sum(int(np.prod(shape)) for shape in self.inputs.shapes)
        reason = f"the claim is wrong in {count} of {total} {what}"
        if not wrong:
            reason = "the claim is wrong along a random direction, though by too little to show in any one entry"
        if self.outputs.size > 1 and named:
            wrong, entries = self._name_rows(named[:DETAILED], wrong, entries)
        pattern = pattern or describe(entries)
        scale = max(line.say, abs(window.error), 5e-324)
        return Report(
            "fail",
            reason,
            float(3 * line.bar(window) / scale),
            wrong_entries=wrong,
            entries=entries,
            pattern=pattern.kind if pattern else None,
            diagnosis=pattern.text if pattern else "",
        )

    def _mark_rest(self, fault: Fault, error: Array | None, status: Array) -> None:
        """If a pattern, or the entries named, account for the error on the first line, that settles its others."""
        wide, seen = fault.readings[0]
        margin = SIGNIFICANT * wide.bar(seen) + wide.slack
        if error is None:
            error = np.zeros(len(status))
            for line, window in fault.named:
                error[line.indices] = window.error / line.direction
            if not abs(error[wide.indices] @ wide.direction - seen.error) < margin + abs(seen.error) / 100:
                return
        sizes = np.abs(wide.direction)
        status[wide.indices[margin < VOUCH * self.problem.size[wide.indices] * sizes]] = Status.AGREES
        status[wide.indices[np.abs(error[wide.indices]) * sizes > margin]] = Status.WRONG

    def _entry(self, reading: Reading) -> Entry:
        line, window = reading
        position, scale = int(line.indices[0]), float(line.direction[0])
        measured = float(self.problem.g[position] + window.error / scale)
        uncertainty = float(3 * line.bar(window) / abs(scale))
        return Entry(self._label(position), float(self.problem.claimed[position]), measured, uncertainty)

    def _name_rows(
        self, named: list[Reading], columns: list[Any], weighted: list[Entry]
    ) -> tuple[list[Any], list[Entry]]:
        """Wrong columns as (output, input) entries. A column whose rows cannot be told apart keeps `...` for them."""
        wrong, entries, done = list[Any](), list[Entry](), set[Any]()
        for reading, fallback in zip(named, weighted):
            position = int(reading.line.indices[0])
            column = self.inputs.indices(np.array([position]))[0]
            rows = self._wrong_rows(reading) if len(wrong) < DETAILED else []
            entries += [entry for _, entry in rows] or [fallback]
            wrong += [(*row, *column) for row in self.outputs.indices(np.array([row for row, _ in rows], int))]
            done.update([column] if rows else [])
        return list(dict.fromkeys(wrong)) + [(..., *column) for column in columns if column not in done], entries

    def _wrong_rows(self, reading: Reading) -> list[tuple[int, Entry]]:
        """Measure one column, then bisect over its rows with calls of the claim alone."""
        line, window = reading
        position = int(line.indices[0])
        nodes = [0.0, *line.nodes(window.rung)]
        try:
            changes = [self.change(self.problem.moved(line.indices, t * line.direction)) for t in nodes[1:]]
        except Exception:
            return []
        steps = [self.problem.moved(line.indices, t * line.direction)[position] - self.x[position] for t in nodes]
        solver = np.linalg.pinv(np.vander(np.array(steps) / steps[1], 5, increasing=True))
        slopes = solver[1, 1:] @ np.array(changes) / steps[1]
        error, bar = np.abs([window.error, line.bar(window)]) / abs(line.direction[0])
        threshold = np.fmax(SIGNIFICANT * bar, error / 100)
        found: list[tuple[int, Entry]] = []
        pending = [np.arange(len(slopes))]
        while pending and len(found) < 8:
            rows = pending.pop()
            weights = np.zeros(len(slopes))
            weights[rows] = self.weights[rows]
            claimed = self._flat_claim(self.claim(self.outputs.tree(weights)))(self.x)[position]
            if abs(claimed - weights @ slopes) <= threshold or not np.isfinite(claimed):
                continue
            if len(rows) > 1:
                pending += np.array_split(rows, 2)[::-1]
                continue
            row, weight = int(rows[0]), weights[rows[0]]
            label = f"d{self.outputs.label('f', row)}/d{self.inputs.label('x', position)}"
            found.append((row, Entry(label, float(claimed / weight), float(slopes[row]), float(3 * bar / abs(weight)))))
        return found


def _error_curve(line: Line) -> list[CurvePoint]:
    """Steps are relative to the entry that moves furthest, and errors to the largest slope on the line."""
    problem = line.problem
    slope = line.say or np.abs(line.direction).max()
    steps = [line.step(rung) for rung in np.linspace(max(line.bottom - 4, line.top - 56), line.top, 30)]
    with np.errstate(all="ignore"):
        rounding = problem.rounding(line.indices)
        points = [CurvePoint(t / line.span, abs(line.chord(t)) / slope, rounding / t / slope) for t in steps]
    return [point for point in points if np.isfinite(point.error)]
