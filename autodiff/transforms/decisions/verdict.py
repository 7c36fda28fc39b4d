"""What becomes of a record whose path is confined: it is kept, mended by a limit, or refused."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from autodiff.tape.decisions import Kind
from autodiff.tape.replay import EXACT, Surroundings, Wall, meets_convention, refusal
from autodiff.tensor.ownership import all_eager
from autodiff.tensor.tensor import unwrap
from autodiff.transforms.decisions.approach import Approach, Blend, Ending
from autodiff.transforms.decisions.line import Line
from autodiff.transforms.decisions.neighbours import Neighbours, reals
from autodiff.transforms.decisions.secants import Secants, hold_against_secants
from autodiff.transforms.recorded import Derive, RecordedCall
from gradients import Error, NaNGradientError
from gradients.base.selection import MARKS_KINKS

T = TypeVar("T")

_CROWD = 1000
"""Among so many compared entries, some would change sides by chance at the usual step."""
_FINER = (1e-6, 1e-9, 1e-12, 1e-15, 1e-18, 1e-21, 1e-24)
_COARSER = (3e-2, 1.0, 1e2, 1e4)
"""A zero does not show its scale, so the steps for one may go this far either way."""


def review(call: RecordedCall, derive: Derive | None, record: list[Any] | None) -> Blend | None:
    """How to mend `record`, which is `derive(call)`, or None to keep it. With neither, how to mend any pullback."""
    neighbours = Neighbours(call, derive)
    around, walls, is_lenient = find_walls(neighbours)
    if not walls or not all_eager(*call.targets, *map(unwrap, record or ())):
        return None
    line = Line(neighbours, around, walls, neighbours.derive(call) if record is None else record)
    if not line.here.size and not any(np.isfinite(reals(call.targets))):
        return None
    try:
        blend = _judge(line, is_lenient)
    except Error:
        if is_lenient:  # The record is the slope of the code as written, and only a clear limit overrules it.
            return None
        raise
    if blend is not None:
        if line.drifts():
            raise refusal(line.walls, _UNREPEATABLE)
        call.note_estimate()
    return blend


def find_walls(neighbours: Neighbours) -> tuple[Surroundings, list[Wall], bool]:
    """The decisions that confine the path, and whether they may well be meant as they stand."""
    recording = neighbours.call.recording
    around = Surroundings(recording, recording.decisions.groups())
    with neighbours.no_trace(unless=around.replay.is_pure):
        if walls := around.walls():
            return around, walls, all(wall.kind is Kind.OFFSET for wall in walls)
        # A step relative to an entry that is itself tiny never leaves a tolerance.
        guards = [group for group in around.groups if group[0].kind is Kind.GUARD]
        if guards and around.has_tiny_entries():
            loops = set(filter(recording.decisions.iterates, {group[0].site for group in guards}))
            guards = [group for group in guards if group[0].site not in loops]
            around = Surroundings(recording, guards, tiny=around.steps.usual)
            return around, around.walls(), True
    return around, [], False


def walls_of(call: RecordedCall) -> list[Wall]:
    return find_walls(Neighbours(call, None))[1]


def _judge(line: Line, is_lenient: bool) -> Blend | None:
    for kind in (Kind.SEARCH, Kind.LOOKUP, Kind.ROUNDING):
        if not (walls := [wall for wall in line.walls if wall.kind is kind]):
            continue
        found = hold_against_secants(line, walls)
        if found is Secants.STAIRCASE:
            raise refusal(walls, _UNEXPLAINED)
        if found is Secants.AGREE:
            line.walls = [wall for wall in line.walls if wall.kind is not kind]
    if not line.walls:
        return None
    kinds = {wall.kind for wall in line.walls}
    clashes = meets_convention(line.neighbours.call.recording.records, line.walls)
    if Kind.KEY in kinds and not line.matches_plain_call():
        raise refusal(line.walls, "The function gives another value when it is not differentiated.")
    approach = Approach(line, clashes=clashes, bridges=not is_lenient and not kinds <= EXACT)
    ending = _climb(line, approach)
    if ending is not Ending.KEEP and all(_is_meant(line, wall, approach.has_bridged) for wall in line.walls):
        return None
    if isinstance(ending, Blend) or ending is Ending.KEEP:
        return ending if isinstance(ending, Blend) else None
    only_ties = kinds == {Kind.TIE}
    if ending is Ending.ERRATIC:
        if only_ties and not clashes:
            return None
        raise refusal(line.walls, _UNREPEATABLE)
    if ending is Ending.STAIRCASE:
        raise refusal(line.walls, _UNEXPLAINED)
    if approach.agrees_roughly:
        return None
    if not line.has_neighbours:  # The function exists at this point alone, unless it is we who cannot follow it.
        if line.neighbours.failure and not isinstance(line.neighbours.failure, NaNGradientError):
            raise line.neighbours.failure
        return None
    # At a true jump or an infinite slope the branch that was taken decides, unless it is taken at this point alone.
    if any(found.holds_throughout for wall in line.walls for found in wall.group):
        raise refusal(line.walls, "The values or slopes nearby have no limit that agrees with it.")
    if approach.is_continuous and (clashes or not only_ties):
        raise refusal(line.walls, "The slopes nearby have no limit that could be found accurately.")
    return None


def _is_meant(line: Line, wall: Wall, is_off_centre: bool) -> bool:
    """Whether a guard fences off a narrow piece of the function, such as a contact, whose own slope is right."""
    if wall.kind is not Kind.GUARD or line.neighbours.call.recording.decisions.iterates(wall.group[0].site):
        return False
    with line.neighbours.no_trace(unless=line.around.replay.is_pure):
        is_wide = not line.around.confines(wall.group, line.around.steps.usual / 10)
    return (is_wide or is_off_centre) and line.is_seamless(wall)


def _climb(line: Line, approach: Approach) -> Blend | Ending:
    """Try steps until one settles the matter. Rounding noise falls as the step grows, and curvature as it shrinks."""
    steps, walls = line.around.steps, line.walls
    usual = max(steps.usual, *(wall.step for wall in walls))
    first = [usual, max(steps.wide, 3 * usual)]
    compared = sum(np.prod(found.shape) for wall in walls for found in wall.group)
    if compared >= _CROWD and all(wall.kind is Kind.TIE for wall in walls):
        first.insert(0, next((step for step in (1e-9, steps.fine) if line.leaves_path(step)), usual))
    for step in first:
        if line.leaves_path(step) and (ending := approach.try_step(step)) is not Ending.OPEN:
            return ending
    if approach.agrees_roughly:
        return Ending.KEEP
    if approach.blur.get(first[-1], np.inf) < approach.blur.get(usual, np.inf):
        further = [step for step in _COARSER if step > first[-1] and (step < 0.5 or line.moves_zeros)]
    else:
        further = [step for step in _FINER if (step > 1e3 * line.eps or line.moves_zeros) and line.leaves_path(step)]
        if not approach.blur and further and not approach.reaches(further[-1]):
            return Ending.OPEN  # A true jump.
    for step in further:
        if (ending := approach.try_step(step)) is not Ending.OPEN:
            return ending
    return Ending.OPEN


def repeat(call: RecordedCall, again: Callable[[], T]) -> T | None:
    """`again()`, which calls the function at the same point, with no trace. None if its value would be another."""
    neighbours = Neighbours(call, None)
    line = Line(neighbours, Surroundings(call.recording, []), [], None)
    if not line.settle() or line.drifts():
        return None
    with neighbours.no_trace():
        return again()


def repeat_if_confined(call: RecordedCall, again: Callable[[], T]) -> T | None:
    _, walls, is_lenient = find_walls(Neighbours(call, None))
    if not walls or not all_eager(*call.targets):
        return None
    is_harmless = is_lenient or _are_plain_ties(call, walls)
    if (found := repeat(call, again)) is None and not is_harmless:
        raise refusal(walls, _UNREPEATABLE)
    return found


def _are_plain_ties(call: RecordedCall, walls: Sequence[Wall]) -> bool:
    return all(wall.kind is Kind.TIE for wall in walls) and not meets_convention(call.recording.records, walls)


def limit_at_kink(call: RecordedCall, derive: Derive) -> list[Any] | None:
    """A higher derivative at a kink that the function as a whole does not have, as `norm(x)**2` has none at 0.

    No rule can know that. But a derivative that has a limit at a point equals that limit there.
    """
    if not call.is_outermost:
        return None
    neighbours = Neighbours(call, derive)
    around, walls, _ = find_walls(neighbours)
    line = Line(neighbours, around, [], None)
    eps, steps = line.eps, around.steps
    # A few roundings away, even a faint true kink shows. An inner limit or a tolerance needs the usual steps.
    is_rough = call.recording.decisions.estimated or any(wall.kind not in EXACT for wall in walls)
    ladder = [steps.usual, steps.wide] if is_rough else [eps**0.7, eps**0.9] + [eps**2] * line.moves_zeros
    blend = _first_limit(line, ladder)
    if blend is None and not line.at(steps.usual) and getattr(neighbours.failure, "at_kink", False):
        # The kink is met well away from the point too, as on the diagonal of a table of distances: it is never left.
        token = MARKS_KINKS.set(False)
        try:
            blend = _first_limit(Line(neighbours, around, [], None), ladder if is_rough else [eps**0.6])
        finally:
            MARKS_KINKS.reset(token)
    return None if blend is None or line.drifts() else blend.mend(None, [sample.leaves for sample in blend.samples])


def _first_limit(line: Line, ladder: Sequence[float]) -> Blend | None:
    approach = Approach(line, clashes=False, bridges=False)
    for step in ladder:
        if (ending := approach.try_step(step)) is not Ending.OPEN:
            return ending if isinstance(ending, Blend) else None
    return None


_UNEXPLAINED = "Nearby the value changes in a way that no recorded slope explains, so the derivative would miss a part."
_UNREPEATABLE = "The function gives other values each time that it is called, so its slope nearby cannot be found."
