"""Among many solves, a few start next to their solution by chance, and so end sooner than they would nearby.

    residuals here      1e-6  1e-13      the test holds after one pass
    residuals nearby    1e-3  1e-7       it would not, so the path is confined

The slope of such a solve lacks about the share of its residual that is left. `screen` lets it pass if that share is
small, and on average over the test's solves no more than a converged one may lack. This holds for first derivatives:
one of Newton's steps from the solution has the right slope, but not the right curvature.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from itertools import islice

import numpy as np

from autodiff.graph.shadows import State
from autodiff.tape.replay import DOUBLE
from gradients.base.arithmetic import cast
from gradients.base.selection import where
from gradients.errors import Site
from gradients.traced import Operand

_MOST_LEFT, _MOST_LEFT_NEARBY = 1e-3, 3e-2
"""The share of its largest residual that any one solve may have left."""
_MOST_ALLOWED = 1e-4
"""However loose the tolerance, the solves may lack no more than this on average."""
_NAMES = "peak", "peak nearby", "lack"
_TINY = 1e-300


def _place(site: Site | None) -> Hashable:
    """The comparison's place in the source. A `while` makes its first test from other bytecode than the rest."""
    return site and (site[0].co_filename, next(islice(site[0].co_positions(), site[1] // 2, None), None))


def first_state(sites: Iterable[Site | None]) -> State:
    return {(_place(site), name): np.float64(0) for site in sites for name in _NAMES}


def is_followed(state: State, site: Site | None) -> bool:
    return (_place(site), "lack") in state


def unless_by_chance(
    state: State, site: Site | None, at: int, confined: Operand, here: Sequence[Operand], there: Sequence[Operand]
) -> Operand:
    """`confined`, but for a solve that ended early by luck. Operand `at` is the residual, the other its tolerance."""
    residual, tolerance, nearby = (cast(np.abs(x), np.float64) for x in (here[at], here[1 - at], there[at]))
    peak_key, nearby_key, lack_key = ((_place(site), name) for name in _NAMES)
    peak = np.maximum(state[peak_key], residual + _TINY)
    peak_nearby = np.maximum(state[nearby_key], nearby + _TINY)
    has_ended, left_nearby = residual <= tolerance, nearby / peak_nearby
    # Two of Newton's steps raise the luck to the fourth power. Any more was brought in by the move, and scales with it.
    luck = peak / np.maximum(peak_nearby, peak)
    is_lucky = nearby * np.square(luck * luck) <= 16 * tolerance
    lack = where(is_lucky, left_nearby, left_nearby / DOUBLE.wide)
    passes = (residual <= _MOST_LEFT * peak) & (lack <= where(is_lucky, _MOST_LEFT_NEARBY, _MOST_ALLOWED))
    allowed = np.clip(tolerance / (DOUBLE.wide * np.maximum(peak, tolerance)), DOUBLE.accuracy, _MOST_ALLOWED)
    state[lack_key] = state[lack_key] + where(confined, lack, where(has_ended, -allowed, 0.0))
    state[peak_key], state[nearby_key] = where(has_ended, 0.0, peak), where(has_ended, 0.0, peak_nearby)
    return confined & ~passes


def lacks_too_much(state: State) -> list[Operand]:
    """For each test, once the function has run."""
    return [x > 0 for key, x in state.items() if isinstance(key, tuple) and key[1] == "lack"]
