"""The limit of the neighbours' derivatives at one step, entry by entry, and what it says about the record."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from autodiff.differences.limits import Limit, extrapolate, mean, tends_to
from autodiff.tape.decisions import Kind
from autodiff.transforms.decisions.line import Line
from autodiff.transforms.decisions.neighbours import Sample, reals

_KINK_DIRECTIONS, _SMOOTH_DIRECTIONS = 8, 12
"""One pair of neighbours cannot tell a tie of three from one of two, or the Hessian of `abs(x * y)` from `x * y`'s."""


class Ending(enum.Enum):
    OPEN = "this step settles nothing"
    KEEP = "the record is right, or is the convention at a true kink"
    STAIRCASE = "the neighbours' slopes do not explain their values either"
    ERRATIC = "no two calls give the same value"


class Blend(NamedTuple):
    """The sum of the derivatives of `samples` with `weights` replaces the entries that are `wrong`."""

    samples: Sequence[Sample]
    weights: Sequence[float]
    wrong: np.ndarray

    def mend(self, record: list[Any] | None, found: Sequence[list[Any]]) -> list[Any]:
        """`found` has the leaves of each sample."""
        mended, start = [], 0
        for at, (first, *others) in enumerate(zip(*found)):
            limit = first + sum(weight * (other - first) for weight, other in zip(self.weights[1:], others))
            end = start + len(reals([first]))
            wrong, start = self.wrong[start:end], end
            if record is not None and not wrong.all():
                if hasattr(limit, "tocsr"):
                    limit = limit if wrong.any() else record[at]
                else:
                    limit = np.where(
                        wrong.reshape(1 + (first.dtype.kind == "c"), *first.shape).any(0), limit, record[at]
                    )[()]
            mended.append(limit)
        return mended


class Approach:
    """`clashes`: a tie meets a convention too. `bridges`: the point may lie off the centre of a tolerance."""

    def __init__(self, line: Line, clashes: bool, bridges: bool) -> None:
        self.line, self.clashes, self.bridges = line, clashes, bridges
        self.only_ties = all(wall.kind is Kind.TIE for wall in line.walls)
        self.accuracy = line.around.steps.accuracy
        self.blur: dict[float, float] = {}
        """For each step from which the value reaches the point's: the limit's error, relative to the slopes."""
        self.is_continuous = self.agrees_roughly = self.has_bridged = False
        self._stairs = 0

    def try_step(self, step: float) -> Blend | Ending:
        line = self.line
        if line.record is not None and self._is_plainly_right(step):
            return Ending.KEEP
        if not line.settle():
            return Ending.ERRATIC
        sides = [side for side in (step, -step) if all(line.at(side * factor) for factor in (1, 2, 4))]
        rests = [line.unexplained(*self._samples(side)[:2]) / side for side in sides]
        if any(rests) and line.record is not None:
            self._stairs += all(rests) and 0.5 < rests[0] / rests[-1] < 2 and not self.only_ties
            return Ending.STAIRCASE if self._stairs == 2 else Ending.OPEN
        joined = self._joined(sides)
        if not joined or (line.record is None and len(joined) < len(sides)):
            return Ending.OPEN
        return self._weigh(step, joined)

    def _samples(self, side: float) -> list[Sample]:
        return [sample for factor in (1, 2, 4) if (sample := self.line.at(side * factor))]

    def _finite(self, derivative: np.ndarray) -> np.ndarray:
        """An infinite entry of the record is left as it is."""
        return derivative if self.line.record is None else np.where(np.isfinite(self.line.record), derivative, 0.0)

    def _is_plainly_right(self, step: float) -> bool:
        """Whether the record is the slope on one side, which two calls show. If the other differs, it is a kink."""
        line, here, found = self.line, self.line.here, []
        record = self._finite(here.derivative)
        for side in (step, -step):
            if not ((near := line.at(side)) and (far := line.at(2 * side))) or line.unexplained(near, far):
                continue
            first, second = self._finite(near.derivative), self._finite(far.derivative)
            change = np.abs(first - second)
            room = (
                self.accuracy * np.abs(record)
                + 1e-3 * change
                + 10 * line.eps * np.max(np.abs(first), where=change > 0, initial=0)
            )
            if np.all(np.abs(2 * first - second - record) <= room) and (
                self.only_ties or not line.unexplained(here, near)
            ):
                return True
            found.append((first, 2 * change + room))
        if len(found) < 2 or not self.only_ties or self.clashes:
            return False
        # Where many ties meet, each entry may side with another. Noise is told from that by not being steady.
        (ahead, ahead_room), (behind, behind_room) = found
        room = np.maximum(ahead_room, behind_room)
        is_steady = room.max() <= 1e-2 * np.abs(ahead - behind).max()
        return bool(
            is_steady
            and np.all((record >= np.minimum(ahead, behind) - room) & (record <= np.maximum(ahead, behind) + room))
        )

    def reaches(self, step: float) -> bool:
        """Whether the value at `step`, on either side, is about as near to the point's as its slope says."""
        line = self.line
        return any(
            abs(near.value - line.here.value) <= 10 * np.abs(near.gradient) @ np.abs(near.offset) + line.rounding(near)
            for near in filter(None, (line.at(step), line.at(-step)))
        )

    def _joined(self, sides: Sequence[float]) -> list[float]:
        """The sides from which the value tends to the point's."""
        line, ends = self.line, []
        for side in sides:
            near, middle, far = samples = self._samples(side)
            limit = extrapolate({at: np.array(x.value) for at, x in zip((1, 2, 4), samples)}, line.eps)
            change = max(abs(middle.value - near.value), abs(far.value - middle.value) / 2)
            room = min(4 * float(limit.error), change) + 1e-3 * change + line.rounding(near, line.here)
            ends.append((float(limit.value), room, float(np.abs(near.gradient) @ np.abs(near.offset))))
        if self.bridges and len(ends) == 2 and abs(ends[0][0] - ends[1][0]) <= ends[0][1] + ends[1][1]:
            # The function is whole but for a window, within which it stands still: a hit that is near but not exact.
            self.has_bridged = any(abs(value - line.here.value) > room for value, room, _ in ends)
            ends = [(value, room + reach, reach) for value, room, reach in ends]
        return [side for side, (value, room, _) in zip(sides, ends) if abs(value - line.here.value) <= room]

    def _limits(self, sides: Sequence[float]) -> tuple[Limit, list[Limit], np.ndarray, float]:
        """The limit, that of each side, the entries in which those differ, and how far the step changes any entry."""
        rows = [
            {side * at: self._finite(x.derivative) for at, x in zip((1, 2, 4), self._samples(side))} for side in sides
        ]
        each = [extrapolate(row, self.line.eps) for row in rows]
        spread = max(float(np.max(np.abs(row[side] - row[2 * side]), initial=0)) for row, side in zip(rows, sides))
        if len(each) == 1:
            return each[0], each, np.zeros(len(each[0].value), bool), spread
        kinked = np.abs(each[0].value - each[1].value) > 4 * (each[0].error + each[1].error) + 1e-3 * spread
        limit, across = mean(*each), extrapolate(rows[0] | rows[1], self.line.eps)
        is_better = not kinked.any() and across.error.max(initial=0) < limit.error.max(initial=0)
        return across if is_better else limit, each, kinked, spread

    def _weigh(self, step: float, sides: Sequence[float]) -> Blend | Ending:
        line = self.line
        limit, each, kinked, spread = self._limits(sides)
        limit = limit._replace(error=limit.error + self._unconverged(sides) * np.abs(limit.value))
        near, middle, far = (self._finite(sample.derivative) for sample in self._samples(sides[0]))
        record = np.zeros(len(near)) if line.record is None else self._finite(line.record)
        gap, size = np.abs(limit.value - record), np.abs(limit.value)
        # An entry that the step leaves alone, however large, sets no scale for the others.
        scale = np.max(np.abs([near, record]), where=(near != middle) | (near != record), initial=0.0)
        negligible = max(1e-3 * spread, max(1e-9, 30 * line.eps) * scale)
        self.blur[step] = float(limit.error.max(initial=0) / (scale or 1))
        self.is_continuous |= spread <= 0.3 * scale and step >= line.around.steps.usual
        wrong = gap > 4 * limit.error + 0.1 * self.accuracy * np.abs(record) + negligible
        for side in each if kinked.any() else ():
            wrong &= ~(kinked & (np.abs(side.value - record) <= 4 * side.error + negligible))
        if kinked.any() and not self.clashes:
            wrong &= ~(kinked & ((each[0].value - record) * (each[1].value - record) < 0))
        typical = np.median(gap[wrong]) if wrong.any() else 0.0
        allowed = np.where(
            wrong, self.accuracy * np.maximum(np.maximum(size, gap), typical), self.accuracy * size + negligible
        )
        is_resolved = bool(np.all(limit.error <= allowed))
        if line.record is None:
            is_smooth = is_resolved and not kinked.any() and self._is_same_from_everywhere(sides)
            return self._blend(limit, np.ones(len(near), bool)) if is_smooth else Ending.OPEN
        if not is_resolved:
            is_close = ~wrong & (limit.error <= 1e3 * self.accuracy * np.maximum(size, 1e-3 * scale))
            self.agrees_roughly |= bool(
                np.all(is_close | (~wrong & (limit.error <= allowed)) | tends_to(near, middle, far, record))
            )
            return Ending.OPEN
        if not wrong.any():
            return Ending.KEEP
        return self._across_directions(
            sides, limit, each, kinked, wrong, 10 * spread + 4 * limit.error + 0.01 * gap + negligible
        )

    def _unconverged(self, sides: Sequence[float]) -> float:
        """If the neighbours iterate until the same test holds, they may all stop too soon, and agree all the same."""
        sites = {found.site for wall in self.line.walls if wall.kind is Kind.GUARD for found in wall.group}
        calls = [sample.call for side in sides for sample in self._samples(side)]
        return max((call.recording.decisions.unconverged(site) for call in calls for site in sites), default=0.0)

    def _across_directions(
        self,
        sides: Sequence[float],
        limit: Limit,
        each: Sequence[Limit],
        kinked: np.ndarray,
        wrong: np.ndarray,
        room: np.ndarray,
    ) -> Blend | Ending:
        """The limit must not depend on the direction. At a kink with many faces it does: the convention stands."""
        line = self.line
        for _ in range(_KINK_DIRECTIONS if kinked.any() else 1):
            direction = line.another_direction(upwards=len(sides) == 1)
            samples = [line.neighbours.sample(side, direction) for side in sides]
            others = [self._finite(sample.derivative) for sample in samples if sample and line.is_usable(sample)]
            if len(others) < len(sides):
                continue
            unsteady = np.abs(np.mean(others, 0) - limit.value) > room
            if self.clashes:
                wrong &= ~unsteady
            elif unsteady.any():
                return Ending.KEEP if kinked.any() or self.only_ties else Ending.OPEN
            elif np.any(kinked & wrong & np.all([np.abs(others[0] - side.value) > room for side in each], 0)):
                wrong &= ~kinked
            if not wrong.any():
                return Ending.KEEP
        # An entry that is right by chance may still be wrong in the derivative that an outer transform takes of it.
        return self._blend(
            limit, wrong if line.neighbours.call.is_outermost or kinked.any() else np.isfinite(line.here.derivative)
        )

    def _is_same_from_everywhere(self, sides: Sequence[float]) -> bool:
        """Judged by the gradient of the weighted result, which costs one sweep however large the derivative is."""
        line, neighbours = self.line, self.line.neighbours
        near, middle, _ = (sample.gradient for sample in self._samples(sides[0]))
        room = 100 * np.abs(near - middle).max() + max(100 * abs(sides[0]), 100 * line.eps) * np.abs(near).max()
        for _ in range(_SMOOTH_DIRECTIONS):
            direction = line.another_direction(upwards=len(sides) == 1)
            for side in sides:
                other = neighbours.sample(side, direction, derive=neighbours.weighted_gradient)
                if other is None or not np.all(np.abs(other.gradient - near) <= room):
                    return False
        return True

    def _blend(self, limit: Limit, wrong: np.ndarray) -> Blend:
        return Blend(list(filter(None, map(self.line.at, limit.weights))), list(limit.weights.values()), wrong)
