"""What capture needs of the methods that it stands in for."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol, TypeVar

import numpy as np

Owner = TypeVar("Owner", covariant=True)
Draw = Callable[..., np.ndarray | float]


class BoundMethod(Protocol[Owner]):
    """A method, in Python or compiled, that is bound to an `Owner`."""

    @property
    def __self__(self) -> Owner: ...

    @property
    def __name__(self) -> str: ...

    def __call__(self, *args: object, **kwargs: object) -> object: ...


class Sampler(Protocol):
    """A method of one of NumPy's generators."""

    @property
    def __self__(self) -> np.random.Generator | np.random.RandomState: ...

    @property
    def __name__(self) -> str: ...

    @property
    def __call__(self) -> Draw: ...
