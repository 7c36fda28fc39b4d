"""What one trace remembers of its attempts at loops and branches, so that failures cost a bounded time."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from weakref import WeakSet

from autodiff.trace.orders import Orders


@dataclass
class Trials:
    failures: Counter[Hashable] = field(default_factory=Counter)  # By the point of the loop or the test.
    reasons: dict[Hashable, str] = field(default_factory=dict)
    usual: dict[Hashable, bool] = field(default_factory=dict)  # For a branch with a dead arm, the other one.
    unrolled: WeakSet[object] = field(default_factory=WeakSet)  # The cursors whose loops Python is to run.
    orders: Orders = field(default_factory=Orders)
    passes: int = 0  # That Python has run,
    passes_outside: int = 0  # and had when the outermost open region began.
    arms: int = 0  # Since then.
    nesting: int = 0  # The sum of the depths of all the branches outside native loops.
