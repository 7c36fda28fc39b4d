"""Looking along an integrand or an ODE's path for what the mesh of the value is too coarse to show.

A value hardly notices a steep edge, but its derivative there is a narrow peak that holds the whole answer. So the mesh
is refined until each edge is resolved. At a true jump the peak is a delta function, which is given as a `Jump`.
"""

from __future__ import annotations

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
from autodiff.solvers.places import Gap, Places
from autodiff.solvers.slopes import Linearized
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
        self.features = Features(function.graph, [True, True], [False, state > 0, *needed]) if function.graph else None
        self.places = Places(function, self.features, needed, state > 0, solver)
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
        found = self._refined(path, stops, gaps, values)
        if found[:, 2].any():  # The many splits that led up to those jumps are not needed once they are known.
            gaps = _widened(found[found[:, 2] > 0, :2], mesh, sign, gaps)
            found = self._refined(path, stops := _merged(mesh, gaps, sign), gaps, values)
        if len(found):
            stops = _merged(stops, found[:, 1], sign)
        return stops, self._jumps(path, mesh, gaps, values) if len(gaps) else []

    def _refined(self, path: Path | None, stops: np.ndarray, gaps: np.ndarray, values: Sequence[Any]) -> np.ndarray:
        """What `scans.refine` finds outside the gaps."""
        if not self._slopes:
            return np.empty((0, 3))
        sign, rows = np.sign(stops[-1] - stops[0]), np.ones(len(stops), np.int64)
        if len(gaps):
            rows -= np.searchsorted(sign * gaps.ravel(), sign * stops, "right") % 2
        with self._slopes.lend(values) as frame:
            frame.borrow(frame.solver, rows=rows)
            frame.solver.tolerance = _UNSEEN if self.features else _UNSEEN_WITHOUT_GRAPH
            return self._listed(frame, "refine", path, stops, 3)

    def _sample(self, frames: Frames[Scanner], path: Path | None, times: np.ndarray, values: Sequence[Any]) -> Any:
        with frames.lend(values) as frame:
            return frame.fill("sample", path, times.ravel(), times.size).reshape(*times.shape, -1)

    def _jumps(self, path: Path | None, mesh: np.ndarray, gaps: np.ndarray, values: Sequence[Any]) -> list[Jump]:
        """A gap holds a jump if the function changes across it by much more than its slopes on either side allow."""
        width, (low, high) = gaps[:, 1:] - gaps[:, :1], sorted(mesh[[0, -1]])
        around = np.clip(np.hstack([gaps[:, :1] - width * [2, 1], gaps, gaps[:, 1:] + width * [1, 2]]), low, high)
        samples = self._sample(self._functions, path, around, values)
        changes = np.diff(samples, axis=1) * (width / np.diff(around))[..., None]  # NaN beyond an end.
        most, least = (f.reduce(changes[:, [0, 1, 3, 4]], axis=1) for f in (np.fmax, np.fmin))
        drops = (most + least) / 2 - changes[:, 2]
        typical = np.abs(self._sample(self._functions, path, mesh[:-1] + np.diff(mesh) / 2, values))
        noise = 1e-13 * (np.median(typical, axis=0) + np.abs(samples[:, 2]))
        drops = np.where(np.abs(drops) > 30 * (most - least) + noise, drops, 0)
        found = []
        for at in np.flatnonzero(drops.any(axis=1)):
            states = [path.at(t) if path else np.zeros(1) for t in gaps[at]]
            gap = Gap(gaps[at], states, samples[at, 2:4] if path else np.zeros((2, 1)), drops[at], values)
            flips = np.diff(self._sample(self._outcomes, path, gaps[at], values), axis=0)[0] if self._outcomes else ()
            if (slopes := self.places.slopes(gap, np.flatnonzero(flips))) is not None:
                found.append(Jump(gaps[at, 0], drops[at], *np.split(slopes, [self.y.size])))
        return found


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
