"""Lets an entry hand part of its work back to SciPy's own Python, which capture then follows."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

FOLLOWERS: list[Callable[..., Any]] = []
"""Capture, which lies above the table, puts its `follow` here."""


def follow(function: Any, *args: Any, **kwargs: Any) -> Any:
    """Run the twin of a Python function or bound method, passing over any entry that the function itself has."""
    return FOLLOWERS[0](function, *args, **kwargs)
