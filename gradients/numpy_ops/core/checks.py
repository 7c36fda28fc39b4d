"""Looking at values where NumPy does so: to raise an error, or to choose a result's size."""

from __future__ import annotations

from gradients.traced import Array, Traced


def holds(flag: Array, usually: bool) -> bool:
    """The truth of `flag`. Compiled code takes it to be as `usually`, and guards on that."""
    return flag.assume(usually) if isinstance(flag, Traced) else bool(flag)


def note_tie(*values: Array) -> None:
    """Say that what follows depends on an exact equality of `values`, so that the derivative has to be confirmed."""
    for x in values:
        if isinstance(x, Traced):
            x.note_tie()
