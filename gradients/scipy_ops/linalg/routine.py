"""Entering a function of `scipy.linalg`, with the two conventions that they share: `check_finite`, `overwrite_a`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gradients.arguments import F
from gradients.declare import composite
from gradients.overwriting import allow_overwriting
from gradients.plain import mind_gaps
from gradients.registry import Sample


def routine(function: Any, sample: Sample) -> Callable[[F], F]:
    """As `composite`. What it returns, for other stand-ins to call, neither checks nor overwrites."""

    def declare(body: F) -> F:
        bare = composite(function, sample=sample)(body)
        mind_gaps(function)
        allow_overwriting(function)
        return bare

    return declare
