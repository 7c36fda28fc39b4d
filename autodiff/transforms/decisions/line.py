"""The neighbours along one line through the point. It moves only the entries on which the walls depend, so that a
large slope elsewhere hides nothing and stays exact."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, cached_property
from typing import Any

import numpy as np

from autodiff.tape.decisions import Kind
from autodiff.tape.replay import EXACT, Direction, Surroundings, Wall
from autodiff.transforms.decisions.neighbours import Neighbours, Sample, reals
from autodiff.transforms.recorded import RecordedCall


class Line:
    def __init__(
        self, neighbours: Neighbours, around: Surroundings, walls: Sequence[Wall], record: list[Any] | None
    ) -> None:
        """With no `record`, the derivative at the point is unknown."""
        self.neighbours, self.around, self.walls = neighbours, around, list(walls)
        call = neighbours.call
        self.here = neighbours.describe(call, record)
        self.record = None if record is None else self.here.derivative
        self.eps = max(around.eps, *(float(np.finfo(y.dtype).eps) for y in call.targets if y.dtype.kind in "fc"), 0.0)
        with neighbours.no_trace(unless=around.replay.is_pure):
            self._support = around.support(walls) if walls else [np.True_] * len(around.point)
        self.direction = self._restricted(around.direction)
        self._samples: dict[float, Sample | None] = {}
        self._rng = np.random.default_rng(1)
        self._is_widened = all(map(np.all, self._support))
        self._drifted = False
        self.value = cache(lambda step: neighbours.values([step], self.direction)[0])

    def _restricted(self, direction: Direction) -> Direction:
        return [move * mask for move, mask in zip(direction, self._support)]

    def another_direction(self, upwards: bool) -> Direction:
        return self._restricted(self.around.draw(self._rng, upwards))

    @cached_property
    def moves_zeros(self) -> bool:
        return any(np.any((np.abs(x) <= self.around.tiny) & mask) for x, mask in zip(self.around.point, self._support))

    @property
    def has_neighbours(self) -> bool:
        return any(self._samples.values())

    def at(self, step: float) -> Sample | None:
        if step not in self._samples:
            look = None if self._is_widened else self._widen_if_walled
            self._is_widened, direction = True, self.direction
            found = self.neighbours.sample(step, direction, look=look)
            if self.direction is not direction:
                found = self.neighbours.sample(step, self.direction)
            self._samples[step] = found if found and self.is_usable(found) else None
        return self._samples[step]

    def is_usable(self, sample: Sample) -> bool:
        if self.record is None:
            return bool(np.isfinite(sample.derivative).all())
        fits = sample.derivative.shape == self.record.shape
        return fits and bool(np.all(np.isfinite(sample.derivative) | ~np.isfinite(self.record)))

    def _widen_if_walled(self, near: RecordedCall) -> None:
        """Behind one wall there may be another, in entries that have not moved: `if a == 0 or b == 0`."""
        groups = [x for x in near.recording.decisions.groups() if x[0].kind in EXACT or x[0].kind is Kind.GUARD]
        if groups and (walls := (further := Surroundings(near.recording, groups)).walls()):
            support = [old | new for old, new in zip(self._support, further.support(walls))]
            if any(np.any(old != new) for old, new in zip(self._support, support)):
                self._support = support
                self.direction = self._restricted(self.around.direction)
                self.value.cache_clear()

    def leaves_path(self, step: float) -> bool:
        """Whether `step` changes each outcome that the step which found its wall changes."""
        around = self.around
        with self.neighbours.no_trace(unless=around.replay.is_pure):
            for wall in self.walls:
                reference = wall.step if wall.kind in EXACT else around.steps.wide
                if step < reference and around.count(wall.group, step) < around.count(wall.group, reference):
                    return False
        return True

    def is_seamless(self, wall: Wall) -> bool:
        """Whether the value is continuous where the line leaves this guard: a narrow feature, and no special case."""
        around, inside, outside = self.around, 1e-12 * wall.step, wall.step
        with self.neighbours.no_trace(unless=around.replay.is_pure):
            while outside > 1.0001 * inside:
                middle = (inside * outside) ** 0.5
                inside, outside = (inside, middle) if around.count(wall.group, middle) else (middle, outside)
        first, second, beyond = self.at(0.999 * inside), self.at(1.001 * outside), self.at(2 * outside)
        if not (first and second and beyond):
            return False
        missing = abs((beyond.gradient - self.here.gradient) @ second.offset)
        return abs(self.unexplained(first, second)) <= 0.02 * missing and missing > 100 * self.rounding(second)

    def rounding(self, *samples: Sample) -> float:
        return 30 * self.eps * max(sample.size for sample in samples)

    def unexplained(self, first: Sample, second: Sample) -> float:
        """The change in value between two samples beyond what their slopes account for; 0 if they do."""
        step = second.offset - first.offset
        rest = second.value - first.value - (first.gradient + second.gradient) @ step / 2
        room = (np.abs(second.gradient - first.gradient) + 1e-3 * np.abs(first.gradient)) @ np.abs(step)
        is_explained = abs(rest) <= room + self.rounding(first, second)
        return 0.0 if is_explained or self.neighbours.call.overrides_slopes else float(rest)

    # Whether calls can be compared at all

    def _is_same(self, first: float, second: float) -> bool:
        """Within the tolerance of an iteration that starts from its last result, and no more."""
        if abs(first - second) <= self.rounding(self.here):
            return True
        usual = max([self.around.steps.usual, *(wall.step for wall in self.walls)])
        change = np.fmax.reduce([abs(self.value(side * usual) - self.value(0.0)) for side in (1, -1)])
        room = 1e-2 * min(np.nan_to_num(change), usual * 10 * (self.here.size + 1)) + self.rounding(self.here)
        return abs(first - second) <= room

    def matches_plain_call(self) -> bool:
        return self._is_same(self.neighbours.plain_value(), self.value(0.0)) or not self.settle()

    def settle(self) -> bool:
        """Make `here` comparable with the neighbours, which start from later state. False if nothing can be."""
        if self._drifted or self._is_same(self.value(0.0), self.here.value):
            return True
        first, second = (self.neighbours.sample(0.0, self.direction) for _ in range(2))
        if not (first and second and self._is_same(first.value, second.value)):
            return False
        self._drifted = not self._is_same(first.value, self.here.value)
        self.here, self.record = first, None if self.record is None else first.derivative
        return True

    def drifts(self) -> bool:
        """Whether each call changes what the next one computes, as a counter in a schedule does."""
        if self._drifted:
            return True
        for step in (self.around.steps.usual, -self.around.steps.usual, 0.0):
            first, second = self.neighbours.values([step, step], self.direction)
            if np.isfinite(first):
                return not self._is_same(first, second)
        return False

    def slope_of_record(self, step: float) -> float:
        """The change in value from `-step` to `step` that the record implies."""
        return 2 * step * float(self.here.gradient @ reals(self.direction))
