"""Types that annotations share, in this layer and those above it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Literal, Protocol, SupportsIndex

import numpy as np

from gradients.traced import Traced

Numeric = np.ndarray | np.generic | Traced
"""Numbers with a shape and a dtype."""

ShapeLike = SupportsIndex | Sequence[SupportsIndex]
Indices = int | np.integer | Sequence[int] | np.ndarray | Traced

Casting = Literal["no", "equiv", "safe", "same_kind", "unsafe"]

Function = Callable[..., object]
"""A callable whose result is only passed on."""


class Named(Protocol):
    """A function, a class or a ufunc."""

    @property
    def __name__(self) -> str: ...

    @property
    def __call__(self) -> Function: ...
