"""Outer arrays whose leading axis keeps changing between calls. One plan serves all lengths up to a power of two.

    x of 333 rows        a copy with 512 rows, and 333 as a traced length: a `Padded` array

A trace that needs such a length itself, or writes to such an array, starts again with exact shapes.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NoReturn

import numpy as np

from autodiff.tensor.tensor import Tensor
from autodiff.trace.guards.checks import Source
from autodiff.trace.guards.hints import Retrace
from autodiff.trace.padded import Padded
from autodiff.trace.tracer import Tracer

if TYPE_CHECKING:
    from autodiff.trace.guards.outside import Outside

_EXACT_LENGTHS = 3  # As for full batches, a last one, and the test set.
_LEAST_CAPACITY = 32


def _with_rows(array: np.ndarray, rows: int) -> np.ndarray:
    copy = np.empty((rows, *array.shape[1:]), array.dtype)
    copy[: len(array)], copy[len(array) :] = array, 0
    return copy


class VaryingLengths:
    def __init__(self, outside: Outside) -> None:
        self._outside, self._checks = outside, outside.checks
        self._arrays: list[tuple[np.ndarray, Source, Tensor, Padded]] = []
        self._counts: dict[int, tuple[Source, Tracer]] = {}

    def stand_in(self, array: np.ndarray, source: Source) -> Tensor | None:
        """A padded tensor for `array`, which is then guarded; or None, if its length is to be fixed."""
        # An axis of length 1 would broadcast.
        if not array.ndim or len(array) < 2 or not self._varies(source.label, len(array)):
            return None
        (code, label, _), constant = source, self._checks.constant
        capacity = max(1 << (len(array) - 1).bit_length(), _LEAST_CAPACITY)
        self._checks.miss_if(
            f"type({code}) is not {constant(np.ndarray)} or {code}.ndim != {array.ndim} "
            f"or {code}.shape[1:] != {array.shape[1:]} or {code}.dtype != {constant(array.dtype)}",
            f"{label} is an array of {array.dtype}[{', '.join(['n', *map(str, array.shape[1:])])}]",
        )
        copy = Source(f"{constant(_with_rows)}({code}, {capacity})", label)
        data = self._outside.inputs.given(_with_rows(array, capacity), copy).initial
        value = Padded(data, (self._count(len(array), capacity, source), *[None] * (array.ndim - 1)))
        self._arrays.append((array, source, tensor := Tensor(value), value))
        self._outside.on_mutable(tensor)
        return tensor

    def _varies(self, label: str, length: int) -> bool:
        hints = self._outside.hints
        seen = hints.rows.setdefault(label, set())
        seen.add(length)
        if len(seen) > _EXACT_LENGTHS and hints.is_restless:
            hints.padded.setdefault(label, True)
        return hints.padded.get(label, False)

    def _count(self, length: int, capacity: int, source: Source) -> Tracer:
        """Arrays of one length are taken to keep one length."""
        code, label, _ = source
        if length in self._counts:
            first, count = self._counts[length]
            self._checks.miss_if(f"len({code}) != len({first.code})", f"{label} is as long as {first.label}")
            return count
        least = 2 if capacity == _LEAST_CAPACITY else capacity // 2 + 1
        self._checks.miss_if(f"not {least} <= len({code}) <= {capacity}", f"{label} has {least} to {capacity} rows")
        count = self._outside.inputs.given(np.int64(length), Source(f"len({code})", f"len({label})")).initial
        count.recorder.tracing.integers.define(count.node, (least, capacity))
        self._counts[length] = source, count
        return count

    def __bool__(self) -> bool:
        return bool(self._arrays)

    def fix(self) -> None:
        """Let later traces have exact shapes."""
        self._outside.hints.padded |= {source.label: False for _, source, _, _ in self._arrays}

    def start_again(self) -> NoReturn:
        self.fix()
        raise Retrace

    def finish(self) -> None:
        """The plan reads a copy, so no write may reach the array."""
        inputs = self._outside.inputs
        written = [x for x in inputs if type(x.original) is np.ndarray and x.current() is not x.initial]
        for array, source, tensor, value in self._arrays:
            if tensor.value is not value or any(np.may_share_memory(array, x.original) for x in written):
                self.start_again()
            for x in written:
                overlap = f"{self._checks.constant(np.may_share_memory)}({source.code}, {x.source.code})"
                self._checks.miss_if(overlap, f"{x.source.label} shares no memory with {source.label}")
