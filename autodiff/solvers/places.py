"""How the place of a jump moves with the state and the differentiated values."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from autodiff.solvers.features import Features
from autodiff.solvers.kernels import Kernel
from autodiff.solvers.slopes import Linearized, direction_count, in_directions
from gradients import Error
from gradients.traced import Array, is_complex

_MOST_RELOCATED = 64
_WINDOW = 1e5  # In widths of the gap, which is about 1e-9 of a step.


class Gap(NamedTuple):
    """Two close times with a jump between them, the state and its rate at each, and how far the function drops."""

    times: np.ndarray
    states: list[np.ndarray]
    rates: np.ndarray
    drop: np.ndarray
    values: Sequence[Any]


@dataclass
class Places:
    function: Kernel
    features: Features | None
    needed: Sequence[bool]
    has_state: bool
    solver: str

    def slopes(self, gap: Gap, flipped: np.ndarray) -> np.ndarray | None:
        """Of the jump's time, in the state and then the values' directions, given the switches that flip there."""
        if not (self.features and len(flipped)):
            return self._unmarked(gap)
        if not self.features.moves[flipped].any():
            return None
        each = [self._by_level(gap, self.features, at) for at in flipped if self.features.has_level[at]]
        found = [slopes for slopes in each if slopes is not None]
        if not found:
            return self._unmarked(gap)
        if not all(np.allclose(found[0], other, 1e-6, 1e-9 * np.abs(found[0]).max()) for other in found):
            raise self._refusal(gap, "where two switches meet", "move one of them a little")
        return found[0]

    def _refusal(self, gap: Gap, which: str, fix: str) -> Error:
        return Error(
            f"The function given to {self.solver} jumps at {gap.times[0]:.6g}, a moving place {which}. "
            "The derivative cannot be resolved there.",
            f"{fix}, or split the interval there.",
        )

    def _by_level(self, gap: Gap, features: Features, switch: int) -> np.ndarray | None:
        """None if the level leaps, as it does when another switch has moved it."""
        weights = np.zeros(len(features.moves))
        weights[switch] = 1

        def build(t: Array, y: Array, weights: Array, *values: Any) -> Array:
            call = Linearized(features.levels, [t, y, *values], [True, True, *self.needed])
            return np.append(np.sum(np.where(weights != 0, call.value, 0)), in_directions(call.pull(weights)))

        kernel = self.function.derived(
            ("levels", self.needed), build, [gap.times[0], gap.states[0], weights, *gap.values]
        )
        before, after = (kernel.plain(t, y, weights, *gap.values) for t, y in zip(gap.times, gap.states))
        arriving, leaving = before[1] + gap.rates @ before[2:][: len(gap.states[0])]
        # The slope of the path itself is somewhere near the two rates.
        if abs(after[0] - before[0]) > 1e4 * (abs(arriving) + abs(leaving)) * abs(gap.times[1] - gap.times[0]):
            return None
        if not arriving or arriving * leaving < -1e-6 * arriving**2:
            raise self._refusal(gap, "along which the solution slides", "smooth the jump")
        return -before[2:] / arriving

    def _at(self, gap: Gap, t: float, operand: int, shift: Any) -> np.ndarray:
        """The entries that jump, with the state (operand 0) or a value shifted."""
        start, stop = gap.times
        operands = [gap.states[0] + (t - start) / (stop - start) * (gap.states[1] - gap.states[0]), *gap.values]
        operands[operand] = (operands[operand] + shift).astype(operands[operand].dtype)[()]
        return np.array(self.function.plain(np.float64(t), *operands))[gap.drop != 0]

    def _stays(self, gap: Gap, operand: int) -> bool:
        x, width = [gap.states[0], *gap.values][operand], abs(gap.times[1] - gap.times[0])
        weights = np.random.default_rng(0).uniform(0.5, 1, x.shape)
        for floor in (0, 1e3 * width):  # A time may be tiny beside the step.
            shift = np.maximum(1e-4 * np.where(x == 0, 1, np.abs(x)), floor) * weights
            before, after = (self._at(gap, t, operand, shift) for t in gap.times)
            if np.any(np.abs(before - after) < 1e-3 * np.abs(gap.drop[gap.drop != 0])):
                return False
        return True

    def _relocated(self, gap: Gap, operand: int, shift: Any) -> float:
        """The time of the jump after a shift, or NaN if it is no longer near."""
        drop, reach = gap.drop[gap.drop != 0], _WINDOW * (gap.times[1] - gap.times[0])

        def level(t: float) -> float:
            return float(np.mean(self._at(gap, t, operand, shift) / drop))

        low, high = gap.times[0] - reach, gap.times[1] + reach
        above, below = level(low), level(high)
        for _ in range(45):
            value = level(middle := low + (high - low) / 2)
            if abs(value - above) < abs(value - below):
                low, above = middle, value
            else:
                high, below = middle, value
        return low if abs(above - below - 1) < 0.1 else np.nan

    def _by_difference(self, gap: Gap, operand: int, unit: np.ndarray, size: float) -> float:
        """Believed if two steps agree. The first that keeps the jump near has the least rounding."""
        width, earlier = abs(gap.times[1] - gap.times[0]), np.nan
        for step in max(1e-4 * size, 1e4 * width if size < width else 0) / 4.0 ** np.arange(12):
            ahead, behind = (self._relocated(gap, operand, sign * step * unit) for sign in (1, -1))
            slope = (ahead - behind) / (2 * step)
            if abs(slope - earlier) <= 1e-6 * abs(slope):
                return slope
            earlier = slope
        raise self._refusal(gap, "that no comparison marks", "write the jump with a comparison")

    def _unmarked(self, gap: Gap) -> np.ndarray | None:
        """With no level to say how it moves, the jump is found again after a shift of each value that moves it."""
        moving = [flag and not self._stays(gap, at) for at, flag in enumerate([self.has_state, *self.needed])]
        moved = list(compress(gap.values, moving[1:]))
        if not any(moving):
            return None
        if moving[0] or direction_count(moved) > _MOST_RELOCATED or any(map(is_complex, moved)):
            raise self._refusal(gap, "that no comparison marks", "write the jump with a comparison")
        slopes = [np.zeros(len(gap.states[0]))]
        for at, x in compress(enumerate(gap.values, 1), self.needed):
            slopes.append(np.zeros(direction_count([x])))
            for entry, size in enumerate(np.abs(x).flat) if moving[at] else ():
                slopes[-1][entry] = self._by_difference(gap, at, np.eye(1, x.size, entry).reshape(x.shape), size or 1)
        return np.concatenate(slopes)
