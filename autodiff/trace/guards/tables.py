"""pandas' objects in a trace. Their blocks of floats are inputs, and all else about them is guarded by value.

df["rain"].to_numpy()    is traced as    input(df._mgr.blocks[0].values)[2]    while the labels stay the same
"""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from autodiff.trace.guards import kinds
from gradients.traced import Array


def blocks_of(table: Array) -> tuple[Array, ...]:
    """An index has none."""
    return table._mgr.blocks if hasattr(table, "_mgr") else ()


def holds_floats(block: Array) -> bool:
    return isinstance(block.values, np.ndarray) and block.values.dtype.kind in "fc"


def with_blocks(table: Array, arrays: Iterable[Array]) -> Array:
    """An object with the labels of `table`, whose blocks hold `arrays`."""
    copy = table.copy(deep=False)
    if blocks := blocks_of(table):  # New ones, or pandas would take them for views, and copy `table` at its next write.
        copy._mgr.blocks = tuple(type(old)(values, old.mgr_locs, old.ndim) for old, values in zip(blocks, arrays))
    return copy


def _names(axis: Array) -> object:
    return axis._name if axis.nlevels == 1 else tuple(axis.names)


def _bits(values: object) -> bytes | None:
    """For an array of objects these are their addresses, which tell as much while the objects are kept alive."""
    values = getattr(values, "_ndarray", values)
    return values.tobytes() if type(values) is np.ndarray else None


def _is_equal(values: Array, kept: Array) -> bool:
    if type(values) is np.ndarray:
        return values.dtype.hasobject and kinds.same(tuple(values.flat), tuple(kept.flat))
    return bool(values.equals(kept))


class Outline:
    """All of a frame, a series or an index, but for the entries of the blocks that are `open`."""

    def __init__(self, table: Array, open: list[bool]) -> None:
        self.is_index = not hasattr(table, "_mgr")
        self.axes = [(axis, axis.copy(), _names(axis)) for axis in ([table] if self.is_index else table._mgr.axes)]
        self.name, self.attrs = vars(table).get("_name"), dict(vars(table).get("_attrs", ()))
        self.places = [(block.mgr_locs, block.mgr_locs.as_array.tobytes()) for block in blocks_of(table)]
        kept = {at: block.values.copy() for at, block in enumerate(blocks_of(table)) if not open[at]}
        self.fixed = [(at, values, _bits(values)) for at, values in kept.items()]

    def fits(self, table: Array) -> bool:
        # An index never changes, but for its names.
        for axis, (first, copy, names) in zip([table] if self.is_index else table._mgr.axes, self.axes):
            if not (axis is first and _names(axis) == names or axis.identical(copy)):
                return False
        if self.is_index:
            return True
        blocks, own = table._mgr.blocks, table.__dict__
        if len(blocks) != len(self.places) or own.get("_name") != self.name or own["_attrs"] != self.attrs:
            return False
        for block, (first, places) in zip(blocks, self.places):
            if block.mgr_locs is not first and block.mgr_locs.as_array.tobytes() != places:
                return False
        for at, kept, bits in self.fixed:
            values = blocks[at].values
            if type(values) is not type(kept) or values.dtype != kept.dtype:
                return False
            if not (bits is not None and _bits(values) == bits or _is_equal(values, kept)):
                return False
        return True
