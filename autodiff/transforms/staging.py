"""The one door through which a transform reaches the user's function."""

from collections.abc import Callable
from typing import Any


def call_flat(function: Callable[[list[Any]], list[Any]], values: list[Any]) -> list[Any]:
    """`function(values)`: a flat list of values in, a flat list out."""
    return function(values)
