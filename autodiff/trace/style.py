"""What one trace of a function passes on to the next."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from autodiff.trace.guards.containers import Floats


@dataclass
class Style:
    floats: Floats = Floats.NAMED
    integers: bool = False  # Whether `int(x)` stays traced.
    hopeful: bool = True  # Until a flag that a trace took for granted has turned out otherwise.
    cut: set[Any] = field(default_factory=set)  # Loops whose counters have to be traced for `break` to be native.
    unmergeable: set[Any] = field(default_factory=set)
