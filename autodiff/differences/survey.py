"""The plan of a check: test all entries on one line, then retest in smaller groups those that it left unresolved.

Start reading at `Survey.run`. Each entry's uncertainty is tracked, and a pass needs every entry vouched for.
"""

from collections import deque
from dataclasses import dataclass, field

import numpy as np

from autodiff.differences.line import SIGNIFICANT, Line, Window, aim
from autodiff.differences.locate import Explained, Fault, Reading, examine
from autodiff.differences.problem import Array, Problem, median
from autodiff.differences.windows import look_past_window

VOUCH = 0.05  # An entry known no better than this, relative to itself, makes the check inconclusive.
PATIENCE = 100  # Calls after which an entry that can be vouched for with room to spare is left alone.
BUDGET = 2000


@dataclass
class Survey:
    problem: Problem
    explained: Explained
    fault: Fault | None = None
    lines: list[Line] = field(default_factory=list)
    obstacles: dict[int, str] = field(default_factory=dict)  # Why an entry has no derivative to compare with.

    def __post_init__(self) -> None:
        problem = self.problem
        self.uncertainty = np.full(len(problem.x), np.inf)
        self.size = problem.size
        self.floor = problem.precision.negligible * problem.largest / problem.length
        self._floor_raised = self._all_zero = False
        self._reached = np.zeros(len(problem.x))  # The longest step at which each entry has agreed with the claim.

    @property
    def resolution(self) -> Array:
        """Each entry's uncertainty relative to itself; for zero and negligible entries, relative to the others."""
        return self.uncertainty / np.maximum(np.maximum(self.size, self.floor / VOUCH), 5e-324)

    def run(self) -> None:
        problem = self.problem
        finite = np.isfinite(problem.claimed)
        for index in np.flatnonzero(~finite)[:8]:
            self._test_non_finite(int(index))
            if self.fault:
                return
        groups = deque([np.flatnonzero(finite)] if finite.any() else [])
        while groups and not self.fault and problem.evaluations < BUDGET:
            group = groups.popleft()
            if problem.evaluations > PATIENCE:
                group = group[self.resolution[group] > VOUCH / 3]
            if len(group):
                groups += self._test(group)
        if not self.fault and finite.all():
            self._look_far()
            self.fault = self.fault or look_past_window(problem)

    def _examine(self, line: Line, goal: float) -> Window | None:
        self.lines.append(line)
        outcome = examine(line, goal, self.explained)
        if isinstance(outcome, Fault):
            self.fault = outcome
            self.uncertainty[outcome.proof.line.indices] = np.inf
            return None
        return outcome

    def _goal(self, line: Line) -> float:
        """The slope error that resolves the entries with a full say on this line."""
        says = self.size[line.indices] * np.abs(line.direction)
        claimed = self.problem.g[line.indices] != 0
        says = says[claimed] if claimed.any() else says
        return self.problem.precision.goal * median(says) if says.any() else 0.0

    def _test(self, group: Array) -> list[Array]:
        """Test a group on one line, and return the groups to test next."""
        line = aim(self.problem, group)
        goal = self._goal(line)
        window = self._examine(line, goal)
        for side in (1, -1):
            if window is None and not self.fault:  # On an edge of the domain, one side may be open to all entries.
                line = Line(self.problem, group, side * np.abs(line.direction), one_sided=True)
                window = self._examine(line, goal)
        if window is not None:
            self._record(line, window, goal)
        if self.fault:
            return []
        if len(group) == 1:
            if self.resolution[group[0]] > VOUCH and not line.one_sided:
                self._test_sides(line, goal)
            elif window is None:
                self.obstacles[int(group[0])] = "f has no finite value on either side of it"
            return []
        rest = group if window is None else group[~self._settled(line, window)]
        if len(rest) < 0.7 * len(group):
            return [rest] if len(rest) else []
        rest = rest[np.argsort(np.abs(self.problem.g[rest]) * self.problem.length[rest], kind="stable")]
        return np.array_split(rest, 2)

    def _record(self, line: Line, window: Window, goal: float) -> None:
        indices = line.indices
        found = line.resolution(window) / np.abs(line.direction)
        if np.any(found > VOUCH * np.maximum(self.size[indices], self.floor[indices] / VOUCH)):
            self._raise_floor(line, window)
        useful = found <= np.maximum(VOUCH * self.size[indices], self.floor[indices])
        if len(indices) > 1 and useful.any():
            # Errors in two entries can cancel along one line, but not also along one that scales them apart.
            factors = np.linspace(0.5, 1.25, len(indices))
            factors[::2] *= 1 if line.one_sided else -1
            direction = line.direction * self.problem.rng.permutation(factors)
            second = Line(self.problem, indices, direction, one_sided=line.one_sided)
            second.noise = line.noise_in(window)
            pair = second.pair(window.rung)
            if abs(pair.error) > line.resolution(window):  # That may be curvature, for which the claim can answer.
                pair.error = second.excess(0.0, pair.step) / pair.step
            check = pair if abs(pair.error) <= 2 * line.resolution(window) else second.window(window.rung)
            if check is None or second.suspect(check):
                second.noise = line.noise
                second.window(window.rung)
                check = self._examine(second, goal)
            if check is None:
                return
            found = np.maximum(found, (abs(check.error) + 2 * second.bar(check)) / np.abs(direction))
        self.uncertainty[indices] = np.minimum(self.uncertainty[indices], found)
        self._reached[indices] = window.step * np.abs(line.direction)

    def _settled(self, line: Line, window: Window) -> Array:
        """Which entries of the line need no further test."""
        problem, indices = self.problem, line.indices
        precision, resolution = problem.precision, self.resolution[indices]
        own = self.uncertainty[indices] / np.maximum(self.size[indices], 5e-324)
        says = self.size[indices] * np.abs(line.direction)
        full_say = says >= median(says) / 10
        hinted = line.evidence(window) > SIGNIFICANT / 2
        # Moving by half its length at the noise floor is the best that an entry could do alone.
        finest = line.fitted()[0]
        best = 8 * max(finest.rounding, line.noise) / problem.length[indices]
        hopeless = best > np.maximum(VOUCH * self.size[indices], self.floor[indices])
        at_limit = (self.uncertainty[indices] < 10 * best) & ((resolution < VOUCH / 2) | hopeless)
        negligible = (self.uncertainty[indices] < self.floor[indices]) & (
            problem.evaluations > PATIENCE / 2 or self.size[indices] * precision.goal < self.floor[indices] * 1e-9
        )
        limited = (full_say & (own < precision.enough)) | at_limit | negligible
        return (own < min(10 * precision.goal, precision.enough)) | (limited & (not hinted))

    def _raise_floor(self, line: Line, window: Window) -> None:
        """An entry that is zero but for rounding, as at a minimum, has no digits of its own to check.

        It is judged against how fast the claim changes nearby, and failing that against how much f does.
        """
        problem = self.problem
        everything = np.arange(len(problem.x))
        if not self._floor_raised:
            self._floor_raised = True
            nudges = [4 * problem.spacing * problem.signs(len(everything)) * (1 + n) for n in range(12)]
            jitter = np.max([np.abs(problem.claim_change(everything, nudge)) for nudge in nudges], axis=0)
            drift = np.abs(problem.claim_change(everything, 0.01 * problem.length * problem.signs(len(everything))))
            self.floor = np.maximum(self.floor, drift * 30 * np.sqrt(problem.precision.eps))
            self._all_zero = bool(np.all(np.abs(problem.g) <= 4 * jitter))
        if self._all_zero:
            flat = problem.variation < 30 * line.fitted()[0].rounding
            scale = 1.0 if flat else problem.variation
            self.floor = np.maximum(self.floor, 3 * np.sqrt(problem.precision.eps) * scale / problem.length)

    def _test_sides(self, line: Line, goal: float) -> None:
        """Tell a kink from a bug: at a kink, any claim between the one-sided slopes is a fair convention."""
        index, size = int(line.indices[0]), abs(float(line.direction[0]))
        sides = [Line(self.problem, line.indices, np.array([side * size]), one_sided=True) for side in (-1, 1)]
        outcomes = [examine(side, goal) for side in sides]
        windows = [outcome.proof.window if isinstance(outcome, Fault) else outcome for outcome in outcomes]
        if windows[0] is None or windows[1] is None:
            return
        errors = [-windows[0].error / size, windows[1].error / size]
        bars = [side.bar(window) / size for side, window in zip(sides, windows) if window]
        left, right = (self.problem.g[index] + error for error in errors)
        reached = [abs(error) + 3 * bar for error, bar in zip(errors, bars)]
        faults = [outcome for outcome in outcomes if isinstance(outcome, Fault)]
        if len(faults) == 2 and errors[0] * errors[1] > 0:
            self.fault = min(faults, key=lambda fault: abs(fault.proof.window.error))
            self.lines += sides
        finest = line.fitted()[0]
        if not finest.clean and finest.misfit > 1e-3 * abs(line.change(line.fitted()[-1].step)):
            self.obstacles[index] = "f jumps there, or is as rough at the smallest step as at the largest"
        elif abs(right - left) > SIGNIFICANT * sum(bars):
            slopes = f"{left:.6g} to the left and {right:.6g} to the right"
            self.obstacles[index] = f"f has a kink there, with slope {slopes}"
        elif not faults and self.resolution[index] < 1 and finest.clean:
            # Smooth at x but hemmed in by a kink nearby, the entry can take a long step on its free side.
            self.uncertainty[index] = min(self.uncertainty[index], *reached)

    def _test_non_finite(self, index: int) -> None:
        """A NaN is never a derivative. An infinity is wrong if f has a slope that settles as the step shrinks."""
        line = aim(self.problem, np.array([index]))
        window = line.search(0.0, trust_claim=False)
        smooth = window is not None and line.fitted()[0].clean
        smooth = smooth and all(
            abs(other.error - window.error) <= SIGNIFICANT * (line.bar(other) + line.bar(window))
            for other in line.fitted()
            if window and other.rung < window.rung
        )
        self.lines.append(line)
        if smooth or np.isnan(self.problem.claimed[index]):
            proof = Reading(line, window if window and smooth else Window(0, 1.0, np.nan, np.nan, 0.0, 0.0))
            self.fault = Fault(proof, [proof], [])
        else:
            self.obstacles[index] = "the claim is infinite, and f has no finite slope there to refute it"

    def _look_far(self) -> None:
        """Take one long step, to see a slope that hides in a staircase, such as a rounded or solved-for term."""
        problem = self.problem
        magnitude = np.abs(problem.x)
        size = 2e-3 * np.maximum(1.0, magnitude / 100)
        size = np.where(magnitude > 0, np.minimum(size, magnitude / 2), size)  # Many domains end at zero.
        size = np.maximum(size, 256 * problem.spacing)
        indices = np.flatnonzero((self.resolution <= VOUCH) & (self._reached < size))
        if not len(indices):
            return
        size = size[indices]
        noise = max((line.noise_in(line.fitted()[0]) for line in self.lines if line.fitted()), default=0.0)
        line = Line(problem, indices, size * problem.signs(len(indices)), noise=noise)
        t = line.step(0)
        ends = sum(problem.claim_change(indices, side * t * line.direction) for side in (1, -1)) * line.direction
        allowed = np.sum(np.abs(ends)) + np.sum(problem.slack(indices) * size) + SIGNIFICANT * line.bar(line.pair(0))
        if abs(line.chord(t) - np.sum(ends) / 6) > allowed:
            for rung in (0, 2, 4):
                line.window(min(rung, line.top))
            self._examine(line, np.inf)
