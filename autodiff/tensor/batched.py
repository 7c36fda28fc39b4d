"""A batch of values that acts as one of them. The batch is always axis 0 of `data`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NoReturn

import numpy as np

from autodiff.tensor import columns, escapes
from autodiff.tensor.signatures import Numeric
from autodiff.tensor.value import PLAIN, Layer, Value
from gradients import Op, Traced, UnsupportedError, new_level
from gradients.base.arithmetic import add
from gradients.families.batching import raise_rank, with_batch
from gradients.keys import Key
from gradients.traced import may_vary

_ndarray = np.ndarray
_ALL = slice(None)
_MANY = 1024


class Batched(Layer):
    __slots__ = ("level", "shape")

    def __init__(self, data: Any, level: int) -> None:
        self.data, self.level, self.shape = data, level, data.shape[1:]

    def apply(self, op: Op, operands: tuple[object, ...], params: dict[str, object]) -> Batched | tuple[Batched, ...]:
        try:
            return self._apply(op, operands, params)
        except Exception:
            _note_failure(self.level)
            raise

    def _apply(self, op: Op, operands: tuple[Any, ...], params: dict[str, object]) -> Batched | tuple[Batched, ...]:
        level = self.level
        if op.family == "elementwise" and not op.multiple and type(self.data) is _ndarray:
            if len(operands) == 1:
                return Batched(op.evaluate(self.data, **params), level)
            if len(operands) == 2 and not params and (out := self._on_plain(op, *operands)) is not None:
                return out
        if len(operands) == 1 and not op.multiple:
            return Batched(op.batch([self.data], (True,), self.data.shape[0], params), level)
        mapped = tuple([type(x) is Batched and x.level == level for x in operands])
        data = [x.data if is_mapped else x for x, is_mapped in zip(operands, mapped)]
        out = op.batch(data, mapped, self.data.shape[0], params)
        return tuple([Batched(part, level) for part in out]) if op.multiple else Batched(out, level)

    # Short routes for plain data, on which lining up the axes costs more than the op.

    def binary(self, op: Op, x: Any, y: Any) -> object:
        if op is add and not self.shape and _is_flag(x) and _is_flag(y):
            (x & y).assume(False)  # Two of Python's add up to 2, and two of NumPy's to True.
        try:
            out = self._on_plain(op, x, y) if op.family == "elementwise" and type(self.data) is _ndarray else None
        except Exception:
            out = None
        return op(x, y) if out is None else out

    def _on_plain(self, op: Op, x: Any, y: Any) -> Batched | None:
        own, other = self.data, y if x is self else x
        kind = type(other)
        if kind is Batched and other.level == self.level and type(other.data) is _ndarray:
            other, kind = other.data, _ndarray
            if other.ndim != own.ndim:
                own, other = raise_rank(own, other.ndim - 1), raise_rank(other, own.ndim - 1)
        elif kind not in PLAIN:
            return None
        elif kind is _ndarray and other.ndim >= own.ndim:
            own = raise_rank(own, other.ndim)
        x, y = (own, other) if x is self else (other, own)
        if kind is _ndarray and own.size + other.size > _MANY and own.ndim > 1:
            return Batched(columns.evaluate(op, x, y), self.level)
        return Batched(op.operator(x, y), self.level)

    def picked(self, key: Key) -> Numeric:
        if type(self.data) is _ndarray:
            return Batched(self.data[(_ALL, *key)], self.level)
        return super().picked(key)

    def layout(self) -> np.ndarray:
        rows = self.data.layout() if isinstance(self.data, Value) else self.data
        return np.empty_like(rows[0, ...]) if len(rows) else super().layout()

    def concrete(self) -> NoReturn:
        raise UnsupportedError(
            "Python asked for the number in a value that differs across a vmap batch.",
            "use np.where or ad.cond in place of a branch on it, and keep shapes independent of it.",
        )

    def observe(self) -> NoReturn:
        try:
            self.concrete()
        except UnsupportedError as error:
            raise escapes.remember(BatchObserved(error.cause, error.fix)) from None

    def assume(self, expected: bool) -> bool:
        """`expected`, if that is so for every example."""
        every = np.all(self.data) if expected else np.any(self.data)
        found = every.assume(expected) if isinstance(every, Traced) else bool(every)
        return expected if found == expected else bool(self.observe())

    def may_vary(self) -> bool:
        return may_vary(self.data)


def _is_flag(x: object) -> bool:
    return type(x) is bool or getattr(x, "dtype", None) == np.bool_ and not getattr(x, "shape", ())


failed_levels: ContextVar[set[int] | None] = ContextVar("failed_levels", default=None)
"""Those of the batches on which an op has raised. It may have done so for only some of the examples."""


def _note_failure(level: int) -> None:
    if (levels := failed_levels.get()) is not None:
        levels.add(level)


class BatchObserved(UnsupportedError):
    """The function looked at its example's values, so `vmap` has to call it once for each."""


def map_batch(function: Callable[[list[Any]], Sequence[object]], batches: Sequence[object], size: int) -> list[Any]:
    """`function` over axis 0 of `batches` at once. A `None`, among them or among the results, stays `None`."""
    level = new_level()
    results = function([None if data is None else Batched(data, level) for data in batches])
    return [
        out.data
        if type(out) is Batched and out.level == level
        else out
        if out is None
        else with_batch(out, False, size)
        for out in results
    ]
