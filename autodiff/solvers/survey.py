"""Looking along an integrand or an ODE's path for what the mesh of the value is too coarse to show.

A value hardly notices a steep edge, but its derivative there is a narrow peak that holds the whole answer. So the mesh
is refined until each edge is resolved. At a true jump the peak is a delta function, which is given as a `Jump`.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from autodiff.solvers.features import Features
from autodiff.solvers.kernels import Kernel
from autodiff.solvers.machine import scans
from autodiff.solvers.machine.frames import Frame, Frames
from autodiff.solvers.machine.paths import Path
from autodiff.solvers.machine.records import FAILED
from autodiff.solvers.slopes import Linearized, in_directions
from gradients import Error, Spec
from gradients.op import Flags
from gradients.traced import Array

_TIME = np.float64(0)
_MOST_FOUND = 200_000
_MARGIN = 1e-9  # Of a step. It covers the rounding in where a switch flips.
# The part of its change over an interval that a feature's slopes may leave unexplained. A callback without a graph is
# its own feature, in which a small edge lies beside the other terms.
_UNSEEN, _UNSEEN_WITHOUT_GRAPH = 1e-3, 1e-7


class Jump(NamedTuple):
    """At `time` the function falls by `drop`. That time has these slopes in the state and in the values' directions."""

    time: float
    drop: np.ndarray
    of_state: np.ndarray
    of_values: np.ndarray


class Scanner(Frame):
    """A frame for the loops of `scans`."""

    def __init__(self, kernel: Kernel, size: int, state: int, takes_slope: bool, values: Sequence[Any]) -> None:
        super().__init__("scans", state, state, values)
        self.bind("rate", kernel, [self.time, self.state, *[self.vector] * takes_slope, *self.values], size)
        self.solver.size, self.peaks = size // 2 if takes_slope else size, self.allocate(self.solver, "peaks", size)
        self.allocate(self.solver, "work", scans.ROWS, size)

    def fill(self, loop: str, path: Path | None, stops: np.ndarray, rows: int, width: int = 0) -> np.ndarray:
        """The table that a loop fills. Its rows are as long as the kernel's result, unless they have a `width`."""
        solver, table = self.solver, np.empty((rows, width or len(self.peaks)))
        if path:
            path.show(self, solver.path)
        self.borrow(solver, stops=np.ascontiguousarray(stops), table=table)
        solver.count, solver.capacity, solver.position, solver.found = len(stops), rows, 0, 0
        self.run(loop)
        return table


class Survey:
    """Of `function(t, y, *values)`, which gives `size` doubles and is differentiated in the `needed` values.

    Along a path, `y` has `state` entries and that function for its rate. An integrand has no path, and ignores `y`.
    """

    def __init__(self, function: Kernel, size: int, state: int, needed: Flags, likes: Sequence[Any], solver: str):
        self.function, self.size, self.needed, self.solver = function, size, needed, solver
        self.y = Spec((max(state, 1),), np.dtype(float))
        self.likes = likes
        self.features = function.graph and Features(function.graph, 2, [False, state > 0, *needed])
        count = self.features.count if self.features else size
        self._functions = self._scanners(lambda: function, size)
        self._slopes = self._scanners(self._with_slopes, 2 * count, True) if count else None
        self._outcomes = None
        if self.features and len(self.features.moves):
            outcomes = partial(function.derived, "outcomes", self.features.outcomes, [_TIME, self.y, *likes])
            self._outcomes = self._scanners(outcomes, len(self.features.moves))

    def _scanners(self, kernel: Callable[[], Kernel], size: int, takes_slope: bool = False) -> Frames[Scanner]:
        return Frames(lambda values: Scanner(kernel(), size, self.y.size, takes_slope, values))

    def _with_slopes(self) -> Kernel:
        features = self.features.features if self.features else self.function

        def build(t: Array, y: Array, slope: Array, *values: Any) -> Array:
            call = Linearized(features, [t, y, *values], [True, True, *[False] * len(values)])
            return np.concatenate([call.value, call.push([np.ones(1), slope[None]])[0]])

        return self.function.derived(("features", self.needed), build, [_TIME, self.y, self.y, *self.likes])

    def _listed(self, frame: Scanner, loop: str, path: Path | None, stops: np.ndarray, width: int) -> np.ndarray:
        for capacity in (1000, _MOST_FOUND):
            found = frame.fill(loop, path, stops, capacity, width)
            if frame.solver.status != FAILED:
                return found[: frame.solver.found]
        raise Error(
            f"The function given to {self.solver} changes abruptly too often for its derivative to be resolved.",
            "smooth it, or solve over a shorter interval.",
        )

    def run(self, path: Path | None, mesh: np.ndarray, values: Sequence[Any]) -> tuple[np.ndarray, list[Jump]]:
        """The refined `mesh`, and the jumps that move, both in its order. Each jump's time is in the mesh."""
        if not (self._outcomes or self._slopes):
            return mesh, []
        sign = 1.0 if mesh[-1] > mesh[0] else -1.0
        stops, gaps = mesh, np.empty((0, 2))
        if self._outcomes:
            with self._outcomes.lend(values) as frame:
                halves = np.append(np.stack([mesh[:-1], mesh[:-1] + np.diff(mesh) / 2], 1), mesh[-1])
                gaps = _widened(self._listed(frame, "find_switches", path, halves, 2), mesh, sign)
            stops = _merged(mesh, gaps, sign)
        if self._slopes:
            with self._slopes.lend(values) as frame:
                is_outside = np.searchsorted(sign * gaps.ravel(), sign * stops, "right") % 2 == 0
                frame.borrow(frame.solver, rows=is_outside.astype(np.int64))
                frame.solver.tolerance = _UNSEEN if self.features else _UNSEEN_WITHOUT_GRAPH
                found = self._listed(frame, "refine", path, stops, 3)
            if len(found):
                gaps = _widened(found[found[:, 2] > 0, :2], mesh, sign, gaps)
                stops = _merged(stops, np.append(found[:, 1], gaps), sign)
        if not len(gaps):
            return stops, []
        is_inside = np.searchsorted(sign * gaps.ravel(), sign * stops, "right") % 2 == 1
        stops = _merged(stops[~is_inside], np.append(gaps, mesh), sign)
        return stops, self._jumps(path, mesh, gaps, values)

    def _sample(self, frames: Frames[Scanner], path: Path | None, times: np.ndarray, values: Sequence[Any]) -> Any:
        with frames.lend(values) as frame:
            return frame.fill("sample", path, times.ravel(), times.size).reshape(*times.shape, -1)

    def _jumps(self, path: Path | None, mesh: np.ndarray, gaps: np.ndarray, values: Sequence[Any]) -> list[Jump]:
        """A gap holds a jump if the function changes far more across it than across as much on either side."""
        width, (low, high) = gaps[:, 1:] - gaps[:, :1], sorted(mesh[[0, -1]])
        around = np.clip(np.hstack([gaps[:, :1] - width, gaps, gaps[:, 1:] + width]), low, high)
        samples = self._sample(self._functions, path, around, values)
        left, change, right = np.abs(np.diff(samples, axis=1)).swapaxes(0, 1)
        typical = np.abs(self._sample(self._functions, path, mesh[:-1] + np.diff(mesh) / 2, values))
        noise = 1e-11 * np.median(typical, axis=0) + 1e-13 * np.abs(samples[:, 1])
        has_jumped = change > 100 * (left + right) + noise
        found = (
            self._jump(path, gaps[at], samples[at, 1:3], has_jumped[at], values)
            for at in np.flatnonzero(has_jumped.any(axis=1))
        )
        return [jump for jump in found if jump]

    def _jump(self, path: Path | None, gap: np.ndarray, sides: np.ndarray, jumped: np.ndarray, values: Any) -> Any:
        states = [path.at(t) if path else np.zeros(1) for t in gap]
        flipped = np.zeros(0, int)
        if self.features and self._outcomes:
            flipped = np.flatnonzero(np.diff(self._sample(self._outcomes, path, gap, values), axis=0)[0])
            if len(flipped) and not self.features.moves[flipped].any():
                return None
        if not (self.features and len(flipped) and self.features.has_level[flipped[0]]):
            return self._require_fixed(gap, states, sides, jumped, values, moves_with_state=path is not None)
        places = [self._place(at, gap, states, sides if path else 0 * sides[:, :1], values) for at in flipped]
        first, *others = [place for at, place in enumerate(places) if place is not None or at == 0]
        if first is None or not all(np.allclose(first, other, 1e-6, 1e-9 * np.abs(first).max()) for other in others):
            raise self._refusal(gap, "where two switches meet, or along which the solution slides", "move one a little")
        return Jump(gap[0], np.where(jumped, sides[0] - sides[1], 0), *np.split(first, [self.y.size]))

    def _place(self, switch: int, gap: np.ndarray, states: list[Any], rates: np.ndarray, values: Any) -> Any:
        """The slopes of the time at which a switch flips, or None if its level does not simply pass through."""
        assert self.features
        features, weights = self.features, np.zeros(len(self.features.moves))
        weights[switch] = 1

        def build(t: Array, y: Array, weights: Array, *values: Any) -> Array:
            call = Linearized(features.levels, [t, y, *values], [True, True, *self.needed])
            return np.concatenate(
                [np.sum(np.where(weights != 0, call.value, 0))[None], in_directions(call.pull(weights))]
            )

        kernel = self.function.derived(("levels", self.needed), build, [_TIME, self.y, weights, *self.likes])
        before, after = (kernel.plain(t, y, weights, *values) for t, y in zip(gap, states))
        slopes = before[2:]
        arriving, leaving = before[1] + rates @ slopes[: self.y.size]
        # A level that leaps was moved by an earlier switch. The path's own slope is somewhere near the two rates.
        is_leap = abs(after[0] - before[0]) > 1e4 * (abs(arriving) + abs(leaving)) * abs(gap[1] - gap[0])
        is_turned_back = arriving * leaving < -1e-6 * arriving**2
        return None if is_leap or is_turned_back or not arriving else -slopes / arriving

    def _require_fixed(
        self, gap: Any, states: Any, sides: Any, jumped: Any, values: Any, moves_with_state: bool
    ) -> None:
        """With no level to say how a jump moves, it must still be in its gap when each value has changed a little."""
        rng, size = np.random.default_rng(0), np.abs(sides[0] - sides[1])[jumped]
        moving = [moves_with_state, *self.needed]
        for at, floor in itertools.product(np.flatnonzero(moving), (0, 1e3 * abs(gap[1] - gap[0]))):
            x, found = [states[0], *values][at], []
            shift = np.maximum(1e-4 * np.where(x == 0, 1, np.abs(x)), floor) * rng.uniform(0.5, 1, x.shape)
            for t, y in zip(gap, states):
                operands = [y, *values]
                operands[at] = (operands[at] + shift).astype(x.dtype)[()]
                found.append(np.array(self.function.plain(t, *operands)))
            if np.any(np.abs(found[0] - found[1])[jumped] < 1e-3 * size):
                raise self._refusal(gap, "that no comparison marks", "write the jump with a comparison, in np.where")

    def _refusal(self, gap: np.ndarray, which: str, fix: str) -> Error:
        return Error(
            f"The function given to {self.solver} jumps at {gap[0]:.6g}, a moving place {which}. "
            "The derivative cannot be resolved there.",
            f"{fix}, or split the interval there.",
        )


def _merged(stops: np.ndarray, more: np.ndarray, sign: float) -> np.ndarray:
    return sign * np.unique(sign * np.append(stops, more))


def _widened(pairs: np.ndarray, mesh: np.ndarray, sign: float, others: np.ndarray | None = None) -> np.ndarray:
    """Narrow intervals with a margin, and joined with one another and with `others` where they overlap."""
    mesh, pairs = sign * mesh, sign * pairs
    steps = np.diff(mesh)[np.searchsorted(mesh[1:-1], pairs[:, 0])]
    margin = np.maximum(_MARGIN * steps, 64 * np.spacing(np.abs(pairs[:, 0])))
    pairs = np.clip(pairs + margin[:, None] * [-1, 1], mesh[0], mesh[-1])
    starts, ends = np.sort(pairs if others is None else np.concatenate([pairs, sign * others]), axis=0).T
    is_apart = np.flatnonzero(starts[1:] > ends[:-1])
    return sign * np.stack([np.append(starts[:1], starts[is_apart + 1]), np.append(ends[is_apart], ends[-1:])], 1)
