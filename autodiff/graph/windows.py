"""Slices whose start and length are run-time values, in a graph whose shapes are all static.

    x[i, a:b]   becomes   read_window(x, i, a, b - a, key=(INDEX, Span(size, 1)))

The result is padded with zeros to `size`, the most that the length can be. Whoever computes with it keeps the padding
out by `np.where(iota(count, length=size) < count, ...)`. The compiler knows such masks, and ends its loops there.

A key has one entry for each axis: an int, a slice, `INDEX` for a scalar operand, or a `Span` for two, its start and its
count. The count is clipped to the size, and the start is moved if the window would not fit.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from autodiff.graph.control.scan import one_by_one
from autodiff.tape.data import Data
from autodiff.tensor.value import innermost
from gradients import INDEX, Op, Spec
from gradients.base.indexing import Write
from gradients.families import IndexMap
from gradients.families.batching import with_batch
from gradients.keys import Key
from gradients.op import Flags, Params
from gradients.traced import Shape, dtype_of, shape_of, spec_of, zeros


class Span(NamedTuple):
    """At most `size` entries, `step` apart. So many must fit in the axis."""

    size: int
    step: int = 1


class Iota(Op):
    """`iota(anchor, length=)` is `np.arange(length)`.

    The anchor is never read. It only keeps the result in the graph, where that takes no memory.
    """

    def __call__(self, *operands: object, **params: object) -> Any:
        return super().__call__(innermost(operands[0]), **params)  # The result is the same for a whole batch.


iota = Iota(
    "iota",
    lambda anchor, length: np.arange(length, dtype=np.int64),
    infer=lambda anchor, length: Spec((length,), np.dtype(np.int64)),
    differentiable=False,
    jumps=False,
    cheap=True,
    kernel="iota",
)


def window_shape(shape: Shape, key: Key) -> Shape:
    sizes = [
        len(range(*x.indices(n))) if type(x) is slice else x.size if type(x) is Span else None
        for x, n in zip(key, shape)
    ]
    return tuple(size for size in sizes if size is not None)


def _resolved(shape: Shape, indices: Sequence[Any], key: Key) -> tuple[Key, Key]:
    """NumPy's keys for the window's entries, in the array and in the padded window."""
    supply, outer, inner = iter(indices), [], []
    for entry, extent in zip(key, shape, strict=True):
        if type(entry) is Span:
            start, count = int(next(supply)), min(max(int(next(supply)), 0), entry.size)
            reach = max(count - 1, 0) * entry.step
            start = min(max(start, -reach, 0), extent - 1 - max(reach, 0))
            stop = start + count * entry.step
            outer.append(slice(start, stop if stop >= 0 else None, entry.step))
            inner.append(slice(count))
        else:
            outer.append(next(supply) if entry is INDEX else entry)
            inner += [slice(None)] * (type(entry) is slice)
    return tuple(outer), tuple(inner)


def _read(x: np.ndarray, *indices: Data, key: Key) -> np.ndarray:
    outer, inner = _resolved(x.shape, indices, key)
    window = np.zeros_like(x[outer], shape=window_shape(x.shape, key))
    window[inner] = x[outer]
    return window


def _assign(x: np.ndarray, values: ArrayLike, *indices: Data, key: Key) -> np.ndarray:
    outer, inner = _resolved(x.shape, indices, key)
    x[outer] = np.broadcast_to(values, window_shape(x.shape, key))[inner]
    return x


def _accumulate(x: np.ndarray, values: ArrayLike, *indices: Data, key: Key) -> np.ndarray:
    outer, inner = _resolved(x.shape, indices, key)
    x[outer] += np.broadcast_to(values, window_shape(x.shape, key))[inner]
    return x


def _batch(op: Op, arrays: int, operands: Sequence[Any], mapped: Flags, size: int, key: Key) -> Data:
    """The op over a batch. Its first operands are `arrays`, and the others are indices."""
    if any(mapped[arrays:]):
        return one_by_one(op, operands, mapped, size, {"key": key})[0]
    x, *values = operands[:arrays]
    shape = shape_of(x)[mapped[0] :]
    if values and mapped[1]:
        missing = len(window_shape(shape, key)) + 1 - len(values[0].shape)
        values = [values[0].reshape(size, *(1,) * missing, *values[0].shape[1:])]
    return op(with_batch(x, mapped[0], size), *values, *operands[arrays:], key=(slice(None), *key))


class WindowRead(IndexMap):
    """Its cotangent is added to the array's total in place, at a cost that follows the count."""

    family = "window"

    def family_infer(self, *operands: Any, **params: Any) -> Spec:
        return Spec(window_shape(shape_of(operands[0]), params["key"]), dtype_of(operands[0]))

    def family_batch(self, operands: Sequence[Any], mapped: Flags, size: int, **params: Any) -> Data:
        return _batch(self, 1, operands, mapped, size, **params)

    def _find_reads(self, needed: Flags) -> tuple[Flags, bool]:
        return (False, *[True] * (len(needed) - 1)), False

    def pull(self, g: Any, needed: Flags, operands: Sequence[Any], out: object, params: Params) -> Sequence[Any]:
        return self.accumulate(g, [None] * len(operands), needed, operands, out, params)

    def accumulate(  # type: ignore[override]
        self,
        g: Data,
        totals: Sequence[Data | None],
        needed: Flags,
        operands: Sequence[Data],
        out: object,
        params: Params,
    ) -> Sequence[object]:
        total = zeros(Spec(operands[0].shape, g.dtype)) if totals[0] is None else totals[0]
        return [add_window(total, g, *operands[1:], **params), *totals[1:]]

    def accumulate_with_care(  # type: ignore[override]
        self,
        g: Data,
        live: Data | None,
        totals: Sequence[tuple[Data, Data] | None],
        needed: Flags,
        operands: Sequence[Any],
        params: Params,
        _: bool,
    ) -> Sequence[object]:
        pairs = zip((g, np.broadcast_to(True if live is None else live, g.shape)), totals[0] or (None, None))
        return [tuple(self.accumulate(x, [old], needed, operands, None, params)[0] for x, old in pairs), *totals[1:]]


class WindowWrite(Write):
    """`op(x, values, *indices, key=)`. The padding of `values` is not written."""

    family = "window"
    accessors = property(lambda self: (read_window, update_window))  # For `control.undo`.

    def family_infer(self, *operands: object, **params: object) -> Spec:
        return spec_of(operands[0])

    def family_batch(self, operands: Sequence[Any], mapped: Flags, size: int, **params: Any) -> Data:
        return _batch(self, 2, operands, mapped, size, **params)


def _pull_update(g: Data, needed: Flags, operands: Sequence[Data], out: object, key: Key) -> list[Data | None]:
    _, to_values, *rest = _pull_add(g, needed, operands, out, key)
    return [update_window(g, g.dtype.type(0), *operands[2:], key=key) if needed[0] else None, to_values, *rest]


def _pull_add(g: Data, needed: Flags, operands: Sequence[Data], out: object, key: Key) -> list[Data | None]:
    indices = operands[2:]
    return [g if needed[0] else None, read_window(g, *indices, key=key) if needed[1] else None, *[None] * len(indices)]


read_window: WindowRead = WindowRead("read_window", _read, may_fail=True, keeps_order=True)
update_window: WindowWrite = WindowWrite("update_window", _assign, _pull_update)
add_window = WindowWrite("add_window", _accumulate, _pull_add)
