"""What one trace of a function passes on to the next."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field

from autodiff.trace.guards.containers import Floats

_MOST_ROOM = 4096


@dataclass
class Style:
    floats: Floats = Floats.NAMED
    generalises: bool = True  # Whether loops, branches and Python's ints are traced, or only the path that runs.
    blurs: bool = True  # Whether one value may stand for an int and a float.
    room: int = 1  # How many times the usual room a list gets, whose loop has no known bound.
    hopeful: bool = True  # Until a flag that a trace took for granted has turned out otherwise.
    unstructured: set[Hashable] = field(default_factory=set)  # The loops to unroll, and the branches to guard.

    def doubt(self, assumed: bool, has_guessed_room: bool) -> bool:
        """A plan has failed on the very call that it was traced for. Returns whether another trace might do better."""
        if has_guessed_room and self.room < _MOST_ROOM:
            self.room *= 16
        elif assumed:
            self.hopeful = False
        else:
            return False
        return True
