"""Entering a function of `scipy.linalg`, with the two conventions that they share: `check_finite`, `overwrite_a`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy

from gradients.arguments import F
from gradients.declare import composite
from gradients.overwriting import allow_overwriting
from gradients.plain import mind_gaps
from gradients.registry import Sample

TAKES_BATCHES = np.lib.NumpyVersion(scipy.__version__) >= "1.16.0"


def _without_batches(sample: Sample) -> Sample:
    def first_only(f: Any) -> Any:
        return lambda a, *args, **kwargs: f(a[0] if getattr(a, "ndim", 0) > 2 else a, *args, **kwargs)

    return lambda f, draw: sample(first_only(f), draw)


def routine(function: Any, sample: Sample) -> Callable[[F], F]:
    """As `composite`. What it returns, for other stand-ins to call, neither checks nor overwrites."""

    def declare(body: F) -> F:
        bare = composite(function, sample=sample if TAKES_BATCHES else _without_batches(sample))(body)
        mind_gaps(function)
        allow_overwriting(function)
        return bare

    return declare
