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


def one_by_one(evaluate: Callable[..., Any], *cores: int) -> Callable[..., Any]:
    """`evaluate` for a batch of problems, in the last `cores` axes of each operand. SciPy itself would loop too."""

    def looping(*operands: np.ndarray, **params: Any) -> Any:
        leading = np.broadcast_shapes(*[x.shape[: x.ndim - core] for x, core in zip(operands, cores)])
        if not leading or 0 in leading:
            return evaluate(*operands, **params)
        spread = [np.broadcast_to(x, leading + x.shape[x.ndim - core :]) for x, core in zip(operands, cores)]
        results = [evaluate(*[x[problem] for x in spread], **params) for problem in np.ndindex(leading)]
        several = isinstance(results[0], tuple)
        stacked = [np.reshape(part, leading + part[0].shape) for part in (zip(*results) if several else [results])]
        return tuple(stacked) if several else stacked[0]

    return looping


def routine(function: Any, sample: Sample) -> Callable[[F], F]:
    """As `composite`. What it returns, for other stand-ins to call, neither checks nor overwrites."""

    def declare(body: F) -> F:
        bare = composite(function, sample=sample if TAKES_BATCHES else _without_batches(sample))(body)
        mind_gaps(function)
        allow_overwriting(function)
        return bare

    return declare
