"""`tensor.flat`, which reads and writes through to the tensor whatever its strides."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import Any

import numpy as np

from gradients import Traced
from gradients.arrays import as_array


class Flat:
    def __init__(self, base: Any) -> None:
        self.base = base

    def _places(self, key: Any) -> tuple[Any, ...]:
        size, shape = self.base.size, self.base.shape
        if isinstance(key, Traced) and key.dtype.kind in "iu" and shape:
            places = []
            for length in shape[:0:-1]:  # The first axis keeps the sign, and is the one that can be out of bounds.
                key, place = divmod(key, length)
                places.append(place)
            return key, *places[::-1]
        if isinstance(key, (int, np.integer)):
            return tuple(map(int, np.unravel_index(range(size)[operator.index(key)], shape)))
        return np.unravel_index(np.arange(size)[key], shape)

    def __len__(self) -> int:
        return self.base.size

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, key: Any) -> Any:
        return self.base[self._places(key)] if self.base.shape else self.base.flatten()[key]

    def __setitem__(self, key: Any, new: Any) -> None:
        places, new = self._places(key), as_array(new)
        if new.shape and places:  # NumPy repeats or cuts the values to fit.
            new = new.reshape(-1)[np.arange(np.size(places[0])).reshape(np.shape(places[0])) % new.size]
        self.base[places] = new

    def copy(self) -> Any:
        return self.base.flatten()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.copy(), dtype)
