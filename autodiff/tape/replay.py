"""Whether screened decisions really confine the path: their recorded ancestors, run again at points nearby.

No Python of the user's runs, and every mask, index and trip count stays as it was. So a tie that is there by
construction (`x == x.max()`) stays a tie, and a loop that has truly converged has converged nearby too.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cache
from sys import getrefcount
from typing import Any, NamedTuple

import numpy as np

from autodiff.tape.data import Data
from autodiff.tape.decisions import Decision, Kind, unrecorded
from autodiff.tape.recording import FINISHED, Recording
from autodiff.tape.records import OUTSIDE, WIDTH, Record, Records
from autodiff.tape.sweep import Care
from autodiff.tensor import columns
from autodiff.tensor.batched import Batched
from autodiff.tensor.ownership import SOLE, all_eager, owns_buffer
from autodiff.tensor.value import innermost
from gradients import Error, Spec
from gradients.base.indexing import Write

Group = Sequence[Decision]
Direction = Sequence[np.ndarray]


class Steps(NamedTuple):
    """How far to move, relative to each entry; for a zero, absolutely."""

    fine: float  # It breaks a tie, and next to nothing else.
    usual: float  # It leaves a tolerance, and a slope that is extrapolated from there keeps most digits.
    wide: float  # It leaves the widest guard.
    widest: float  # It spans many treads of the coarsest search.
    accuracy: float  # The relative error that an extrapolated slope may have.


DOUBLE, SINGLE = Steps(1e-9, 1e-4, 3e-3, 3e-2, 1e-6), Steps(3e-5, 5e-3, 3e-2, 1e-1, 1e-3)
EXACT = frozenset({Kind.TIE, Kind.EQUALITY, Kind.KEY})


class Wall(NamedTuple):
    """Decisions that confine the path, and the shortest of the `Steps` that shows it."""

    group: Group
    step: float

    @property
    def kind(self) -> Kind:
        return self.group[0].kind


@cache
def _fixed_shares() -> np.ndarray:
    """Drawn once, since most replays are over sooner than a generator is made."""
    return _shares(np.random.default_rng(0), 4099)


def _shares(rng: np.random.Generator | None, size: int) -> np.ndarray:
    """Factors of either sign, none of them small."""
    if rng is None:
        fixed = _fixed_shares()
        return fixed[:size] if size <= len(fixed) else np.resize(fixed, size)
    share = rng.uniform(-0.5, 0.5, size)
    return share + np.copysign(0.5, share)


def _move(part: np.ndarray, share: np.ndarray, zero: float, upwards: bool) -> np.ndarray:
    """A move of each entry by about its size. Those up to `zero` move by about 1, and `upwards` all together, so that
    one side stays within the usual domains."""
    size = np.abs(part)
    if not size.size or (size.min() > zero and size.max() < np.inf):
        return share * size
    return np.where(size <= zero, np.abs(share) if upwards else share, share * np.where(size < np.inf, size, 0.0))


def moved(x: Data, shift: np.ndarray) -> Data:
    """`x + shift` in the dtype of `x`. For a batch, `shift` has the batch's axes too."""
    return Batched(moved(x.data, shift), x.level) if type(x) is Batched else x + shift.astype(x.dtype)[()]


class Replay:
    """The records that lead to the `wanted` ones."""

    def __init__(self, recording: Recording, wanted: Iterable[int]) -> None:
        records, needed = recording.records, set(wanted)
        cells, self.sources = records.cells, recording.source_indices
        self.steps: list[tuple[int, Any, Any, Any, Any, Any]] = []
        self.is_pure = True
        for index in range(max(needed), OUTSIDE, -1):
            if index in needed:
                op, first, second, x, y, out = cells[index * WIDTH : index * WIDTH + 6]
                if recording.all_small and op is not None and (second is not None or y is None) and op.pure:
                    self.steps.append((index, op.operator, first, second, x, y))
                    needed.add(first)
                    needed.add(second)
                elif (record := records[index])[1]:
                    self.steps.append((index, None, record, set(record[1]) - needed - {0}, None, None))
                    self.is_pure &= record[0].pure
                    needed.update(record[1])
        self.steps.reverse()

    def __call__(self, point: Sequence[Data]) -> dict[int, Data]:
        known = dict(zip(self.sources, point))
        with np.errstate(all="ignore"):
            for index, run, first, second, x, y in self.steps:
                if run is None:
                    known[index] = _evaluate(first, known, second)
                elif second is None:
                    known[index] = run(known[first])
                else:
                    known[index] = run(known[first] if first else x, known[second] if second else y)
        return known


def _evaluate(record: Record, known: dict[int, Data], finished: set[int]) -> Any:
    op, parents, operands, _, params, _ = record
    given: list[Any] = [known[parent] if parent else unrecorded(operands[at]) for at, parent in enumerate(parents)]
    if Spec in map(type, given):
        raise LookupError("A constant was not kept.")
    for parent in finished:
        del known[parent]
    if isinstance(op, Write):
        spare = bool(parents[0]) and getrefcount(given[0]) == SOLE and owns_buffer(given[0])
        op = op.copying.in_place if spare else op.copying
    if op.products and not params and len(given) == 2 and type(given[0]) is type(given[1]) is np.ndarray:
        return columns.evaluate(op, *given) if given[0].ndim > 1 or given[1].ndim > 1 else op.operator(*given)
    return op(*given, **params)


class Surroundings:
    """The `groups` of a recording's decisions, as they come out along one direction through the point."""

    def __init__(self, recording: Recording, groups: Sequence[Group], tiny: float = 0.0) -> None:
        """Entries up to `tiny` move as zeros do."""
        self.recording, self.groups, self.tiny = recording, groups, tiny
        self.point = list(map(unrecorded, recording.point))
        self.eps = max(float(np.finfo(x.dtype).eps) for x in self.point)
        self.steps = SINGLE if self.eps > 1e-10 else DOUBLE
        self.direction = self.draw(None)
        self.replay = Replay(recording, [0, *(at for group in groups for found in group for at in found.parents)])
        self._flips: dict[float, dict[int, list[np.ndarray]]] = {}

    def draw(self, rng: np.random.Generator | None, upwards: bool = True) -> Direction:
        point = [np.asarray(innermost(x)) for x in self.point]
        parts = [[x.real, x.imag] if x.dtype.kind == "c" else [x] for x in point]
        shares, start, direction = _shares(rng, sum(x.size for own in parts for x in own)), 0, []
        for own in parts:
            moves = [
                _move(x, shares[start : (start := start + x.size)].reshape(x.shape), self.tiny, upwards) for x in own
            ]
            direction.append(moves[0] + 1j * moves[1] if len(moves) == 2 else moves[0])
        return direction

    def has_tiny_entries(self) -> bool:
        sizes = [np.abs(innermost(x)) for x in self.point]
        return any(np.any((size > 0) & (size <= self.steps.usual)) for size in sizes)

    def at(self, step: float) -> list[Data]:
        return [moved(x, step * move) for x, move in zip(self.point, self.direction)]

    def flips(self, group: Group, step: float) -> list[np.ndarray]:
        """For each decision, where it comes out otherwise at `step`. If that cannot be told, everywhere."""
        if step not in self._flips:
            try:
                known = self.replay(self.at(step))
                with np.errstate(all="ignore"):
                    self._flips[step] = {id(each): [found.flips(known) for found in each] for each in self.groups}
            except Exception:  # Such as a matrix that is no longer positive definite.
                self._flips[step] = {
                    id(each): [np.ones(np.shape(found.outcome) or 1, bool) for found in each] for each in self.groups
                }
        return self._flips[step][id(group)]

    def count(self, group: Group, step: float) -> int:
        return sum(int(np.count_nonzero(flips)) for flips in self.flips(group, step))

    def confines(self, group: Group, step: float) -> bool:
        """Whether the path is left on both sides, by the same entry."""
        if not self.count(group, step):
            return False
        ahead, behind = self.flips(group, step), self.flips(group, -step)
        if len({flips.shape for flips in ahead}) > 1:
            return any(map(np.any, behind))
        both = np.any(ahead, 0) & np.any(behind, 0)
        if group[0].kind is Kind.SEARCH:  # Unlike samples that happen to lie near, its last steps all give way.
            both &= np.all(np.logical_or(ahead, behind)[-2:], 0)
        return bool(both.any())

    def walls(self) -> list[Wall]:
        kinds = {group[0].kind for group in self.groups}
        start = self.steps.usual if kinds <= EXACT else self._widest(Kind.SEARCH if Kind.SEARCH in kinds else None)
        steps = [(group, self._shortest_step(group)) for group in self.groups if self.count(group, start)]
        return [Wall(group, step) for group, step in steps if step]

    def _widest(self, kind: Kind | None) -> float:
        return self.steps.widest if kind is Kind.SEARCH else self.steps.wide

    def _shortest_step(self, group: Group) -> float:
        steps, kind, found = self.steps, group[0].kind, 0.0
        if kind in EXACT:
            if self.count(group, steps.fine):
                return steps.fine
            # A tie can outlast that step, as `cos(x) == 1` does. One that breaks by chance has a free side.
            return steps.usual if self.confines(group, steps.usual) else 0.0
        for step in (steps.widest, steps.wide, steps.usual):
            if step <= self._widest(kind):
                if not self.confines(group, step):
                    break
                found = step
        return found

    def support(self, walls: Sequence[Wall]) -> list[np.ndarray]:
        """For each source, the entries on which `walls` depend. It is taken nearby, since `v @ v` is flat at 0."""
        again, rng = Recording(), np.random.default_rng(1)
        sources = list(map(again.source, self.at(self.steps.usual)))
        try:
            known, targets, seeds = self.replay(sources), [], []
            for found in (found for wall in walls for found in wall.group):
                for parent in filter(None, found.parents):
                    targets.append(found.pick(known[parent]))
                    seeds.append(rng.uniform(1, 2, targets[-1].shape).astype(targets[-1].dtype)[()])
            again.state = FINISHED
            slopes = again.pullback(targets, seeds, sources, care=Care.MASKS)
            masks = [np.zeros(x.shape, bool) if g is None else np.asarray(g != 0) for g, x in zip(slopes, sources)]
        except Exception:
            masks = []
        finally:
            again.release()
        return masks if any(map(np.any, masks)) else [np.ones(x.shape, bool) for x in self.point]


def meets_convention(records: Records, walls: Sequence[Wall]) -> bool:
    """Whether a value that is tied in a comparison also goes through `abs`, `maximum` or the like.

    Their convention is the mean of two sides, and a comparison picks one, so together they give the slope of neither.
    """
    tied = {at for wall in walls if wall.kind in EXACT for found in wall.group for at in found.parents} - {0}
    kinked = (index for index, op in enumerate(records.ops()) if op.evaluate in KINKED)
    return bool(tied) and any(not tied.isdisjoint(records[index][1]) for index in kinked)


KINKED = frozenset({np.absolute, np.fabs, np.maximum, np.minimum, np.fmax, np.fmin})
_FIXES = {
    Kind.SEARCH: "use scipy.optimize.brentq or another solver, which is differentiated at its solution. Or compare "
    "stop_gradient(value), and end with one Newton step.",
    Kind.LOOKUP: "interpolate between the entries that enclose the answer, or use a solver. If the choice is meant as "
    "a constant, make it on stop_gradient(value).",
    Kind.ROUNDING: "do not round, or bypass the cache whose key this is. If the result is meant as a constant, round "
    "stop_gradient(value).",
}
_USUAL_FIX = (
    "bypass the cache, use a solver of SciPy's for the iteration, or give the special case a formula that also holds "
    "nearby. If it is harmless, decide on stop_gradient(value)."
)


def refusal(walls: Sequence[Wall], why: str, first_fix: str = "") -> Error:
    wall = min(walls, key=lambda wall: wall.kind is Kind.TIE)
    cause = f"This line {wall.kind.value}, so the path taken holds only in a tiny region round the point. {why}"
    return Error(cause, first_fix + _FIXES.get(wall.kind, _USUAL_FIX), wall.group[-1].site)


def require_open_path(recording: Recording) -> None:
    """For a bare tape, which cannot call the code again: refuse a confined path, unless one side of it is open."""
    if not recording.decisions.close(recording.records) or not all_eager(*recording.point):
        return
    groups = [x for x in recording.decisions.groups() if x[0].kind not in (Kind.OFFSET, Kind.ROUNDING, Kind.LOOKUP)]
    walls = Surroundings(recording, groups).walls()
    if any(wall.kind is not Kind.TIE for wall in walls) or meets_convention(recording.records, walls):
        why = "Its slope need not be the function's, and a bare tape cannot call your code again to find out."
        raise refusal(walls, why, "use ad.grad or another transform, which can. Or ")
    recording.decisions.clear()
