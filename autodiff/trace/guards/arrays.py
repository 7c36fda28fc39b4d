"""The stand-ins for outer arrays of every kind, and for the holders that keep them. Each is guarded by its buffers.

plain array, memmap       an input
one whose length varies   see `lengths`
views of one buffer       if one is written to: one input for the buffer, and the same views of that
subclass of ndarray       a mirror on an input, with the stand-ins of its attributes
array of objects          a copy that holds the stand-ins of its items, and must stay as it is
pandas                    see `tables`
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from autodiff.capture.holders.subclasses import mirror_on
from autodiff.tensor import links
from autodiff.tensor.mirror import bare, is_subclass
from autodiff.tensor.shadows import owner_of
from autodiff.trace.guards import kinds, tables
from autodiff.trace.guards.checks import Declined, Source
from autodiff.trace.guards.containers import Floats
from autodiff.trace.guards.hints import Retrace
from autodiff.trace.guards.lengths import VaryingLengths
from gradients.traced import Array

if TYPE_CHECKING:
    from autodiff.trace.guards.outside import Outside


def _place_in_owner(array: np.ndarray) -> tuple[object, ...]:
    owner = owner_of(array)
    offset = links.address(array) - links.address(owner)
    return type(array), offset, array.shape, array.strides, array.dtype, array.flags.writeable, owner.strides


def _is_part(array: np.ndarray, owner: np.ndarray) -> bool:
    """Whether a view of a tensor for `owner` could stand for `array`."""
    return (
        owner_of(array) is owner and type(owner) is np.ndarray and array.dtype == owner.dtype and links.is_dense(owner)
    )


class Arrays:
    def __init__(self, outside: Outside) -> None:
        self._outside, self._checks = outside, outside.checks
        self.lengths = VaryingLengths(outside)
        self._unchanged: list[tuple[str, Callable[[], bool]]] = []

    def adopt(self, array: Array, source: Source) -> object:
        outside, kind = self._outside, type(array)
        if kind is np.ndarray:
            return self._plain(array, source)
        if kinds.is_stateless(array):  # Such as `np.ma.masked`, which is told by its identity.
            self._checks.require_same(source, self._checks.constant(array), f"{source.label} is the same object")
            return outside.register(array, source.label)
        if array.dtype.kind not in "biufc" or not hasattr(array, "__dict__"):
            raise Declined(f"reads {source.label}, a {kind.__name__} of {array.dtype}")
        source = self._checks.require_type(source, kind)
        entries = outside.adopt(bare(array), source._replace(code=f"{self._checks.constant(bare)}({source.code})"))
        if not is_subclass(kind):
            return outside.remember(array, source, entries[...], peers=kind)
        stand_in = outside.remember(array, source, mirror_on(entries, kind), peers=kind)
        state = outside.adopt(vars(array), Source(f"{source.code}.__dict__", source.label))
        object.__setattr__(stand_in, "__dict__", state)
        return stand_in

    def _plain(self, array: np.ndarray, source: Source) -> object:
        outside, checks = self._outside, self._checks
        if array.dtype.kind == "O":
            return self._objects(array, source)
        if array.dtype.hasobject or not array.dtype.isnative:
            raise Declined(f"reads {source.label}, an array of {array.dtype}")
        if array.dtype.kind not in "biufc":
            outside.pin(array, source)  # Text, dates and records stay as they are, and cannot be written to.
            return outside.remember(array, source, np.broadcast_to(array, array.shape))
        if (padded := self.lengths.stand_in(array, source)) is not None:
            return outside.remember(array, source, padded, (array.shape[1:], array.dtype))
        owner = owner_of(array)
        if owner is array or id(owner) not in outside.hints.shared_buffers or not _is_part(array, owner):
            return outside.remember(array, source, outside.inputs.array(array, source), (array.shape, array.dtype))
        moved = f"{checks.constant(_place_in_owner)}({source.code}) != {checks.constant(_place_in_owner(array))}"
        checks.miss_if(moved, f"{source.label} is the same view of its buffer")
        whole = outside.adopt(owner, Source(f"{checks.constant(owner_of)}({source.code})", f"{source.label}.base"))
        return outside.remember(array, source, links.view_as(array, owner, whole), (array.shape, array.dtype))

    def _objects(self, array: np.ndarray, source: Source) -> np.ndarray:
        source = self._checks.require_type(source, np.ndarray)
        self._checks.miss_if(f"{source.code}.shape != {array.shape}", f"{source.label} has the same shape")
        copy = self._outside.remember(array, source, np.empty(array.shape, object), peers=object)
        items = self._outside.adopt(tuple(array.flat), source._replace(code=f"tuple({source.code}.flat)"))
        copy.reshape(-1)[:] = np.fromiter(items, object, len(items))
        self._unchanged.append((source.label, lambda: all(map(operator.is_, copy.flat, items))))
        return copy

    def table(self, table: Array, source: Source) -> object:
        """pandas has many ways to write that no hook sees, so they meet a copy."""
        outside, checks = self._outside, self._checks
        source, blocks = checks.require_type(source, type(table)), tables.blocks_of(table)
        open = [tables.holds_floats(block) and outside.floats is not Floats.NONE for block in blocks]
        outline = tables.Outline(table, open)
        checks.miss_if(f"not {checks.constant(outline.fits)}({source.code})", f"{source.label} has the same labels")
        arrays = [
            outside.adopt(block.values, source._replace(code=f"{source.code}._mgr.blocks[{at}].values"))
            if open[at]
            else block.values.copy()
            for at, block in enumerate(blocks)
        ]
        outside.inputs.has_floats |= any(open)  # So that constants are tried, should pandas refuse a tensor.
        copy = tables.with_blocks(table, arrays)
        before = [x.root.value for x, flag in zip(arrays, open) if flag]

        def is_unchanged() -> bool:
            pairs = [(block.values, x) for block, x, flag in zip(tables.blocks_of(copy), arrays, open) if flag]
            return outline.fits(copy) and all(now is x and x.root.value is was for (now, x), was in zip(pairs, before))

        self._unchanged.append((source.label, is_unchanged))
        return outside.remember(table, source, copy, peers=type(table))

    def finish(self) -> None:
        self.lengths.finish()
        for label, is_unchanged in self._unchanged:
            if not is_unchanged():
                raise Declined(f"changes {label}", passing=True)

    def require_one_input_per_buffer(self) -> None:
        """Trace again if an input that was written to overlaps another, so that both become views of their buffer."""
        arrays = [found for found in self._outside.inputs if type(found.original) is np.ndarray]
        shared = self._outside.hints.shared_buffers
        for target in (found.original for found in arrays if found.current() is not found.initial):
            owner = owner_of(target)
            others = [
                x.original for x in arrays if x.original is not target and np.may_share_memory(x.original, target)
            ]
            if others and id(owner) not in shared and all(_is_part(x, owner) for x in (target, *others)):
                shared.add(id(owner))
                raise Retrace
