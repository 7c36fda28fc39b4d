"""Keeping the plain arrays that a rule will read as they were when the op read them.

A small array is copied at once. A large one is borrowed where capture reports every write, and copied only if a write
comes. Elsewhere it is copied, and the copy is shared for as long as the array stays the same.
"""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any

import numpy as np

from autodiff.tensor.dispatch import WRITE_LISTENERS
from autodiff.tensor.shadows import owner_of
from gradients import Error

SMALL = 512
"""Entries up to which keeping or copying an array is cheaper than finding out whether that is needed."""


def _owner(array: object) -> int:
    return id(owner_of(array) if isinstance(array, np.ndarray) else array)


def _sample(array: np.ndarray) -> bytes:
    return array.flat[:: array.size // 16 + 1].tobytes()


def compact(array: np.ndarray) -> np.ndarray:
    """`array` without the repeats of a broadcast."""
    return array[tuple([slice(None) if stride else slice(1) for stride in array.strides])]


_borrowers: ContextVar[tuple[Constants, ...]] = ContextVar("borrowers", default=())


class Constants:
    """The large plain operands of one recording. Within a `with` block, writes to them are reported."""

    __slots__ = ("copies", "depth", "loans", "records", "samples")

    def __init__(self, records: Any) -> None:
        self.records, self.depth = records, 0
        self.loans: dict[int, list[int]] = {}
        self.samples: dict[int, tuple[np.ndarray, bytes, int]] = {}
        self.copies: dict[object, np.ndarray] = {}

    def __enter__(self) -> None:
        self.depth += 1
        _borrowers.set((*_borrowers.get(), self))

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        self.depth -= 1
        _borrowers.set(_borrowers.get()[:-1])
        if kind is None and self.samples:
            self._check(list(self.samples))

    def release(self) -> None:
        self.loans, self.samples, self.copies = {}, {}, {}

    def _check(self, lenders: list[int]) -> None:
        """Raise if a write that nobody reported has changed what was borrowed, as far as a sample shows."""
        for array, sample, index in filter(None, [self.samples.pop(lender, None) for lender in lenders]):
            if _sample(array) != sample:
                raise Error(
                    "An array that this line read was later changed by code that cannot be followed (another thread, "
                    "or compiled code that holds its address), so its gradient would use the new contents.",
                    "use a copy of the array on this line.",
                    self.records[index][5],
                )

    def keep(self, array: np.ndarray) -> np.ndarray:
        """What the next record should hold for `array`."""
        if array.size <= SMALL or not self.depth:
            return self.snapshot(array)
        lender, index = _owner(array), len(self.records)
        if lender not in self.samples:
            self.samples[lender] = array, _sample(array), index
        self.loans.setdefault(lender, []).append(index)
        return array

    def snapshot(self, array: np.ndarray) -> np.ndarray:
        if array.size <= SMALL:
            return array.copy()
        core = compact(array)
        place = (array.__array_interface__["data"][0], array.shape, array.strides, array.dtype)
        copy = self.copies.get(place)
        if copy is None or not (np.array_equal(copy, core) or np.array_equal(copy, core, equal_nan=True)):
            copy = self.copies[place] = core.copy("K")
        return copy if core.shape == array.shape else np.broadcast_to(copy, array.shape)

    def settle(self, owner: int | None = None) -> None:
        """Replace what was borrowed from `owner`, or from anyone, with copies."""
        taken: dict[int, tuple[np.ndarray, np.ndarray]] = {}

        def own(x: object, lender: int) -> Any:
            if type(x) is not np.ndarray or _owner(x) != lender:
                return x
            if id(x) not in taken:
                taken[id(x)] = x, self.snapshot(x)
            return taken[id(x)][1]

        lenders = list(self.loans) if owner is None else [owner]
        self._check(lenders)
        for lender in lenders:
            for index in self.loans.pop(lender, ()):
                op, parents, operands, *rest = self.records[index]
                self.records[index] = (op, parents, tuple([own(x, lender) for x in operands]), *rest)


def before_write(array: np.ndarray | None = None) -> None:
    """Say that `array` is about to be written. With no argument: that any array may be."""
    for constants in _borrowers.get():
        if constants.loans:
            constants.settle(None if array is None else _owner(array))


WRITE_LISTENERS.append(before_write)
