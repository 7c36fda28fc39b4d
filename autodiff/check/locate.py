"""From a line that contradicts the claim to the entries at fault.

A line through many entries only raises suspicion. The verdict comes from confirming one entry on a line of its own,
where no other entry's kink or staircase can interfere.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from autodiff.check.confirm import OVERWHELMING, allowance, confirm
from autodiff.check.line import Line, Window

ONE_BY_ONE = 32  # Up to this many entries are each measured; more are bisected.
NAMING_CALLS = 160  # Once one entry is confirmed, the calls to spend on naming others.


class Reading(NamedTuple):
    """A measured slope of the residual along a line."""

    line: Line
    window: Window

    @property
    def suspect(self) -> bool:
        return self.line.suspect(self.window)

    @property
    def evidence(self) -> float:
        return self.line.evidence(self.window)


@dataclass
class Fault:
    """A confirmed disagreement. `named` holds the wrong entries found; `readings` all that was measured on the way."""

    proof: Reading
    named: list[Reading] = field(default_factory=list)
    readings: list[Reading] = field(default_factory=list)
    complete: bool = True  # False if suspect entries were left unnamed.


Explained = Callable[[list[Reading]], bool]


def examine(line: Line, goal: float, explained: Explained = lambda readings: False) -> Fault | Window | None:
    """A fault, or the best window that finds none, or None if no step stays inside the domain of f."""
    while (window := line.search(goal)) is not None and line.suspect(window):
        if len(line.indices) > 1:
            window.dismissed = abs(window.error) < allowance(line, window)
            if not window.dismissed and (fault := _locate(line, window, explained)):
                return fault
        if line.suspect(window) and confirm(line, window):
            proof = Reading(line, window)
            return Fault(proof, [proof] if len(line.indices) == 1 else [], [proof], len(line.indices) == 1)
    return window


def remeasure(line: Line, window: Window, other: Line) -> Window | None:
    """The slope along `other` at the step that suited `line`, from one pair of calls where that is enough."""
    other.noise = max(other.noise, line.noise_in(window))
    for rung in (window.rung, window.rung - 2):
        truncation = abs(line.chord(line.step(rung)) - window.error)
        allowed = max(3 * line.bar(window), abs(window.error) / 300)
        sharp = rung == window.rung or line.evidence(window) > 4 * OVERWHELMING
        if sharp and truncation < allowed and not line.one_sided:
            pair = other.pair(rung)
            pair.misfit = truncation * pair.step
            even = abs(other.residual(pair.step) + other.residual(-pair.step)) / (2 * pair.step)
            maybe_kink = len(other.indices) == 1 and other.suspect(pair) and even > abs(pair.error) / 2
            if np.isfinite(pair.error) and not maybe_kink:
                return pair
    return other.window(window.rung)


def _locate(line: Line, window: Window, explained: Explained) -> Fault | None:
    """Split the line's entries, following the disagreement down to single ones."""
    problem = line.problem
    readings, named = [Reading(line, window)], list[Reading]()
    pending: list[tuple[Line, float]] = [(line, window.error)]
    proof, deadline = None, np.inf

    def measure(part: Line) -> Reading | None:
        found = remeasure(line, window, part)
        readings.extend([Reading(part, found)] if found else [])
        return readings[-1] if found else None

    while pending and problem.evaluations < deadline and not (proof and explained(readings)):
        group, error = pending.pop()
        count = len(group.indices)
        if count == 1:
            reading = next((r for r in readings if r.line is group), None) or measure(group)
            if reading and proof is None and reading.suspect:
                proof = _retest(line, window, reading)
                if proof is None and not line.suspect(window):
                    return None
                named += [proof] if proof else []
                deadline = min(deadline, problem.evaluations + NAMING_CALLS)
            elif reading and reading.suspect:
                named.append(reading)
        elif group is line and count <= ONE_BY_ONE:
            pending += [(line.part(slice(at, at + 1)), np.nan) for at in reversed(range(count))]
        elif left := measure(group.part(slice(count // 2))):
            halves = [(left.line, left.window.error), (group.part(slice(count // 2, None)), error - left.window.error)]
            lesser, greater = sorted(halves, key=lambda half: abs(half[1]))
            threshold = 16 * left.line.bar(left.window) + line.slack + abs(error) / 100
            pending += [lesser, greater] if abs(lesser[1]) > threshold else [greater]
    singles = [reading for reading in readings if len(reading.line.indices) == 1]
    if singles and deadline == np.inf:  # No entry stands out at this step, but the likeliest may at a step of its own.
        proof = _retest(line, window, max(singles, key=lambda reading: reading.evidence))
        named += [proof] if proof else []
    return Fault(proof, named, readings, complete=not pending) if proof else None


def _retest(line: Line, window: Window, reading: Reading) -> Reading | None:
    """Confirm one entry on its own. A staircase found on the way is noise for the whole line."""
    entry, inherited = reading.line, reading.line.noise
    if window is line.fitted()[0] and reading.evidence > OVERWHELMING and confirm(entry, reading.window):
        return reading
    if entry.noise == inherited:
        entry.noise = 0.0
        entry.window(window.rung)
        outcome = examine(entry, abs(reading.window.error) / 30)
        if isinstance(outcome, Fault):
            return outcome.proof
    line.noise = max(line.noise, entry.noise)
    return None
