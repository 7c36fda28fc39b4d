"""Entering a function of `scipy.linalg`, with the two conventions that they share: `check_finite`, `overwrite_a`."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from gradients.arguments import F, library_accepts
from gradients.base.arithmetic import stop_gradient
from gradients.declare import composite
from gradients.numpy_ops.core.checks import fails
from gradients.op import is_inexact
from gradients.overwriting import allow_overwriting
from gradients.registry import Sample, lookup
from gradients.traced import Traced


def _has_non_finite(x: Any) -> bool:
    if type(x) in (list, tuple):
        return any(map(_has_non_finite, x))
    is_float = isinstance(x, (float, np.ndarray, np.generic, Traced)) and is_inexact(x)
    return is_float and fails(np.isfinite(stop_gradient(x)).all())


def routine(function: Any, sample: Sample) -> Callable[[F], F]:
    """As `composite`. Where an argument is not finite, SciPy itself is asked whether that is an error."""
    names = list(inspect.signature(function).parameters)
    place = names.index("check_finite") if "check_finite" in names else len(names)

    def declare(body: F) -> F:
        unchecked = composite(function, sample=sample)(body)
        entry = lookup(function)
        call = entry.call

        @functools.wraps(call)
        def checked(*args: Any, **kwargs: Any) -> Any:
            checks = args[place] if place < len(args) else kwargs.get("check_finite", True)
            if checks and _has_non_finite((*args, *kwargs.values())):
                library_accepts(function, args, kwargs)
            return call(*args, **kwargs)

        entry.call = checked
        allow_overwriting(function)
        return unchecked

    return declare
