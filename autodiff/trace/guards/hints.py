"""What a trace finds out too late to act on, and so leaves for the next attempt."""

from __future__ import annotations

from dataclasses import dataclass, field

from autodiff.trace.guards.checks import Declined


class Retrace(Declined):
    """The hints have changed, and the call is to be traced again with them."""

    def __init__(self) -> None:
        super().__init__("", passing=True)


@dataclass
class Hints:
    """Numbers go by their labels, such as `self.count`. A wrong hint costs speed, and never changes a result."""

    varying: dict[str, bool] = field(default_factory=dict)
    """True for a number that changes between calls. False if the trace needs its value even so."""
    integers: dict[str, set[int]] = field(default_factory=dict)
    """The ints that the last trace read."""
    lengths: dict[str, int] = field(default_factory=dict)
    """Those of the containers that traces have read."""
    rows: dict[str, set[int]] = field(default_factory=dict)
    """The lengths that each array has had."""
    padded: dict[str, bool] = field(default_factory=dict)
    """True for an array whose length keeps changing. False if the trace needs that length even so."""
    is_restless: bool = False  # Whether the plans so far have served few calls since the last trace.
    growing: dict[int, bool] = field(default_factory=dict)
    """By id, for one call: True for a container that gains items. False if the trace reads all of it even so."""
    unseen: list[object] = field(default_factory=list)
    """Library functions that turned out to seed a generator from the system."""
    shared_buffers: set[int] = field(default_factory=set)
    """The ids of arrays that are read and written through several views, and so have to be one input."""
    defers_text: bool = True
    postpones_calls: bool = True
    repeats_effects: bool = True  # Whether a loop or a branch that draws or prints is traced once too.
    draws_rows: bool = True  # Whether such a loop's draws may be made before the plan.
    shares_generators: bool = False  # Whether even a generator with a fixed seed is made anew on each call.

    def note_varying(self, label: str) -> bool:
        """Whether that is news."""
        is_new = label not in self.varying
        self.varying.setdefault(label, True)
        return is_new
