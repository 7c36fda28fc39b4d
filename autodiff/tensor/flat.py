"""`tensor.flat`, which reads and writes through to the tensor whatever its strides."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from autodiff.tensor.signatures import Numeric
from gradients import Traced
from gradients.arrays import as_array


class Writable(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def size(self) -> int: ...
    def flatten(self) -> Writable: ...
    def __getitem__(self, key: object, /) -> Numeric: ...
    def __setitem__(self, key: object, new: ArrayLike, /) -> None: ...


class Flat:
    def __init__(self, base: Writable) -> None:
        self.base = base

    def _places(self, key: Any) -> tuple[Numeric | int, ...]:
        size, shape = self.base.size, self.base.shape
        if isinstance(key, Traced) and key.dtype.kind in "iu" and shape:
            places = []
            for length in shape[:0:-1]:  # The first axis keeps the sign, and is the one that can be out of bounds.
                key, place = divmod(key, length)  # type: ignore[operator]
                places.append(place)
            return key, *places[::-1]
        if isinstance(key, (int, np.integer)):
            return tuple(map(int, np.unravel_index(range(size)[operator.index(key)], shape)))
        return np.unravel_index(np.arange(size)[key], shape)

    def __len__(self) -> int:
        return self.base.size

    def __iter__(self) -> Iterator[Numeric]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, key: object) -> Numeric:
        return self.base[self._places(key)] if self.base.shape else self.base.flatten()[key]

    def __setitem__(self, key: object, new: ArrayLike) -> None:
        places, entries = self._places(key), as_array(new)
        if entries.shape and places:  # NumPy repeats or cuts the values to fit.
            entries = entries.reshape(-1)[np.arange(np.size(places[0])).reshape(np.shape(places[0])) % entries.size]
        self.base[places] = entries

    def copy(self) -> Writable:
        return self.base.flatten()

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.copy(), dtype)
