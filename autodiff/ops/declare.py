"""Entering a function of `autodiff.ops` in the table, which enrols it in the property tests; checking its input."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from gradients.arguments import F, converting
from gradients.declare import composite
from gradients.errors import Error
from gradients.registry import Sample
from gradients.traced import Array

IMAGES = ("batch", "height", "width", "channels")


def operation(sample: Sample) -> Callable[[F], F]:
    def declare(body: F) -> F:
        public = converting(body)
        composite(public, sample=sample, name=f"autodiff.ops.{body.__name__}")(body)
        return public

    return declare


def require_axes(x: Array, role: str, *axes: str) -> None:
    """Refuse `x` unless it has one axis for each name. A name that starts with `*` stands for any number."""
    fixed = sum(not name.startswith("*") for name in axes)
    if x.ndim < fixed or x.ndim > fixed == len(axes):
        raise Error(f"The shape of {role} is {x.shape}, not ({', '.join(axes)}).", "reshape it to those axes.")


def as_sizes(sizes: Any, role: str, count: int) -> np.ndarray:
    """One positive integer for each of `count` axes of space, or one for them all."""
    given = np.asarray(sizes)
    if given.dtype.kind not in "iu" or given.shape not in ((), (1,), (count,)) or (given < 1).any():
        raise Error(
            f"{role}={sizes!r} does not fit {count} axes of space.",
            f"pass one positive integer or {count} of them, with none for the batch and the channels.",
        )
    return np.broadcast_to(given.astype(int), count)


def require_choice(given: Any, role: str, *choices: str) -> None:
    if given not in choices:
        raise Error(f"There is no {role} {given!r}.", f"use one of {', '.join(map(repr, choices))}.")
