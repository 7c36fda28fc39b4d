"""From a line that contradicts the claim to the entries at fault.

A line through many entries only raises suspicion. The verdict comes from confirming one entry on a line of its own,
where no other entry's kink or staircase can interfere.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from autodiff.differences.confirm import OVERWHELMING, allowance, confirm
from autodiff.differences.line import Line, Window
from autodiff.differences.problem import SINGLE
from autodiff.differences.staircase import measure_quantum

ONE_BY_ONE = 32  # Up to this many entries are each measured; more are bisected.
NAMING_CALLS = 160  # Once one entry is confirmed, the calls to spend on naming others.


class Reading(NamedTuple):
    """A measured slope of the residual along a line."""

    line: Line
    window: Window

    @property
    def suspect(self) -> bool:
        return bool(self.line.suspect(self.window))

    @property
    def evidence(self) -> float:
        return self.line.evidence(self.window)


@dataclass
class Fault:
    """A confirmed disagreement. `named` holds the wrong entries found; `readings` all that was measured on the way."""

    proof: Reading
    named: list[Reading] = field(default_factory=list)
    readings: list[Reading] = field(default_factory=list)


Explained = Callable[[list[Reading]], bool]


def examine(line: Line, goal: float, explained: Explained = lambda readings: False) -> Fault | Window | None:
    """A fault, or the best window that finds none, or None if no step stays inside the domain of f."""
    while (window := line.search(goal)) is not None:
        if line.is_flat(window) and not line.problem.quantum_measured:
            measure_quantum(line.problem)
            continue
        if not line.suspect(window):
            break
        if not line.problem.variation:  # Nothing moves f: a float32 inside it may lose every effect.
            line.problem.note_jump(SINGLE.eps * line.problem.magnitude)
            if not line.suspect(window):
                continue
        readings = [whole := Reading(line, window)]
        if len(line.indices) > 1:
            window.dismissed = abs(window.error) < allowance(line, window)
            found = [] if window.dismissed else _locate(line, window, readings, explained)
            if named := [reading for reading in found if reading.suspect]:
                return Fault(named[0], named, readings)
        if whole.suspect and confirm(line, window):
            # An entry too faint to convict alone is still named if it accounts for the line's error.
            singles = [reading for reading in readings if len(reading.line.indices) == 1]
            return Fault(whole, [r for r in singles if abs(r.window.error / window.error - 1) < 0.3][:1], readings)
    return window


def _remeasure(line: Line, window: Window, other: Line) -> Window | None:
    """The slope along `other` at the step that suited `line`, from one pair of calls where that is enough."""
    other.noise = max(other.noise, line.noise_in(window))
    truncation, bar = abs(line.chord(window.step) - window.error), line.bar(window)
    # Each halving of the step quarters the truncation and doubles the noise.
    down = min(range(10), key=lambda down: truncation / 4**down + bar * 2**down)
    down = min(down * (truncation > 3 * bar), int(window.rung - line.bottom))
    truncation /= 4**down
    if not line.one_sided and truncation + bar * 2**down < max(4 * bar, abs(window.error) / 50):
        pair = other.pair(window.rung - down)
        pair.misfit = truncation * pair.step
        even = abs(other.residual(pair.step) + other.residual(-pair.step)) / (2 * pair.step)
        maybe_kink = len(other.indices) == 1 and other.suspect(pair) and even > abs(pair.error) / 2
        if np.isfinite(pair.error) and not maybe_kink:
            return pair
    return other.window(window.rung)


def _locate(line: Line, window: Window, readings: list[Reading], explained: Explained) -> list[Reading]:
    """Split the line's entries, following the disagreement down to single ones. The first is confirmed alone."""
    problem = line.problem
    proof, deadline = None, np.inf
    unsure: list[Reading] = []  # Single entries, measured but not yet confirmed.
    for reading in _split(line, window, readings):
        if proof is None and reading.suspect:
            reading = _retest(line, window, reading, patient=False)
            if reading.suspect:
                proof, deadline = reading, problem.evaluations + NAMING_CALLS
            elif not line.suspect(window):
                return []
        else:
            unsure.append(reading)
        if proof and explained(readings):
            return [proof, *unsure]
        if problem.evaluations + 2 * sum(other.suspect for other in unsure) > deadline:
            break
    unsure.sort(key=lambda reading: -reading.evidence)
    if proof is None:  # No entry stands out at this step, but the likeliest may at a step of its own.
        proof = _retest(line, window, unsure.pop(0), patient=False) if unsure else None
        if proof is None or not proof.suspect:
            return []
        deadline = problem.evaluations + NAMING_CALLS
    named = [proof]
    if _hold_together(line, window, suspects := [reading for reading in unsure if reading.suspect]):
        named, unsure = named + suspects, [reading for reading in unsure if not reading.suspect]
    for reading in unsure:
        blurred = reading.line.resolution(reading.window) > reading.line.say / 50
        if (reading.suspect or blurred) and problem.evaluations < deadline + NAMING_CALLS / 2:
            readings[readings.index(reading)] = retested = _retest(line, window, reading, patient=True)
            named += [retested] * retested.suspect
    # A jump found since an entry was confirmed may have cast doubt on the step that confirmed it.
    return [reading if reading.suspect else _retest(line, window, reading, patient=True) for reading in named]


def _hold_together(line: Line, window: Window, suspects: list[Reading]) -> bool:
    """Confirm several entries for the price of one, on a line along which their errors add up."""
    if len(suspects) < 2 or window is not line.fitted()[0] or min(r.evidence for r in suspects) < OVERWHELMING:
        return False
    indices = np.concatenate([reading.line.indices for reading in suspects])
    direction = np.concatenate([reading.line.direction * np.sign(reading.window.error) for reading in suspects])
    joint = Line(line.problem, indices, direction, noise=line.noise_in(window))
    total = sum(abs(reading.window.error) for reading in suspects)
    return not line.one_sided and confirm(joint, replace(suspects[0].window, error=total))


def _split(line: Line, window: Window, readings: list[Reading]) -> Iterator[Reading]:
    """The readings of single entries that may be wrong. Every reading taken on the way is added to `readings`."""

    def measure(part: Line) -> Reading | None:
        found = _remeasure(line, window, part)
        readings.extend([Reading(part, found)] if found else [])
        return readings[-1] if found else None

    if len(line.indices) <= ONE_BY_ONE:
        yield from filter(None, (measure(line.part(slice(at, at + 1))) for at in range(len(line.indices))))
        return
    pending: list[tuple[Line, float, Reading | None]] = [(line, window.error, None)]
    while pending:
        group, error, known = pending.pop()
        middle = len(group.indices) // 2
        if not middle:
            yield from filter(None, [known or measure(group)])
        elif left := measure(group.part(slice(middle))):
            # The other half's error follows by subtraction.
            right = group.part(slice(middle, None)), error - left.window.error, None
            lesser, greater = sorted([(left.line, left.window.error, left), right], key=lambda half: abs(half[1]))
            threshold = 16 * left.line.bar(left.window) + line.slack + abs(error) / 100
            pending += [lesser, greater] if abs(lesser[1]) > threshold else [greater]


def _retest(line: Line, window: Window, reading: Reading, patient: bool) -> Reading:
    """One entry on its own; the result is suspect only if confirmed.

    Unless `patient`, give up as soon as a staircase found on the way explains the whole line's disagreement.
    """
    entry = reading.line
    if window is line.fitted()[0] and reading.evidence > OVERWHELMING and confirm(entry, reading.window):
        return reading
    outcome = None
    if patient or line.suspect(window):
        entry.noise = 0.0
        entry.window(window.rung)
        outcome = examine(entry, entry.problem.precision.goal * entry.say)
    if isinstance(outcome, Fault):
        return outcome.proof
    reading.window.dismissed = True
    return Reading(entry, outcome or reading.window)
