"""What one trace of a function passes on to the next."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field

from autodiff.trace.guards.containers import Floats


@dataclass
class Style:
    floats: Floats = Floats.NAMED
    generalises: bool = True  # Whether loops, branches and Python's ints are traced, or only the path that runs.
    blurs: bool = True  # Whether one value may stand for an int and a float.
    identifies: bool = False  # Whether a plan works out which object a loop or a branch has picked.
    room: int = 1  # How many times the usual room a list gets, whose loop has no known bound.
    hopeful: bool = True  # Until a flag that a trace took for granted has turned out otherwise.
    has_missed: bool = False  # Whether a plan's guards on the data have failed before.
    unstructured: set[Hashable] = field(default_factory=set)  # The loops to unroll, and the branches to guard.
