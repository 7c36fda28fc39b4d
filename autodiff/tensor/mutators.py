"""The methods of ndarray that write in place, each said as an item assignment."""

from __future__ import annotations

from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from autodiff.tensor.flat import Flat
from autodiff.tensor.signatures import Indices
from autodiff.tensor.value import Value
from gradients.base import arithmetic


class Mutators(Value):
    __slots__ = ()

    def __setitem__(self, key: object, new: object) -> None:
        raise NotImplementedError

    def fill(self, value: ArrayLike) -> None:
        self[...] = value

    def sort(self, axis: int = -1, *args: Any, **kwargs: Any) -> None:
        self[...] = np.sort(self, axis, *args, **kwargs)

    def partition(self, kth: Indices, *args: Any, **kwargs: Any) -> None:
        self[...] = np.partition(self, kth, *args, **kwargs)

    def put(self: Any, indices: Indices, values: ArrayLike, mode: Literal["raise", "wrap", "clip"] = "raise") -> None:
        np.put(self, indices, values, mode)

    flat = property(Flat, lambda self, new: Flat(self).__setitem__(Ellipsis, new))
    real = property(arithmetic.real_part, lambda self, new: self.real.__setitem__(Ellipsis, new))
    imag = property(arithmetic.imaginary_part, lambda self, new: self.imag.__setitem__(Ellipsis, new))
