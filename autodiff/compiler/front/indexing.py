"""NumPy's indexing as terms.

Every index that reaches a gather or a write is in range: one that may not be is checked, and clamped as well, so
memory is safe wherever the check is scheduled.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from autodiff.compiler.front.algebra import apply, cast, cumulate, for_dtype, is_map, keep_axes, neutral, reduce
from autodiff.compiler.front.terms import BOOL, INDEX, Axes, Axis, Failure, Shape, Term
from autodiff.compiler.front.views import (
    broadcast,
    concatenate,
    constant,
    full,
    identity,
    piece,
    place,
    reshape,
    stack,
    uniform,
    varying_axes,
    view,
)
from gradients import keys

SMALLEST_ASSEMBLED, MOST_SLABS = 4096, 64


class SelectedTerms(NamedTuple):
    """The entries that a key selects: their shape, and where each comes from."""

    shape: Shape
    axes: Axes
    indices: tuple[Term, ...]


def select(source: Shape, key: keys.Key, indices: Sequence[Term]) -> SelectedTerms:
    """Resolve `key`, in which each marker stands for the next of `indices`."""
    found = keys.select(key, source, [index.shape for index in indices])
    end = found.index_axis + len(found.index_shape)
    free = (axis for axis in range(len(found.shape)) if not found.index_axis <= axis < end)
    supply = iter(indices)
    axes: list[Axis | int] = []
    placed: list[Term] = []
    for entry in found.entries:
        if entry is None:
            next(free)
        elif isinstance(entry, range):
            axes.append(Axis(entry.start, ((next(free), entry.step),)[: len(entry) > 1]))
        elif entry is keys.INDEX:
            index = next(supply)
            index = cast(index, INDEX) if 0 in found.index_shape else in_range(index, len(axes), source[len(axes)])
            if (known := uniform(index)) is None:
                axes.append(len(placed))
                placed.append(place(index, range(end - len(index.shape), end), found.shape))
            else:
                axes.append(Axis(int(known)))
        else:
            axes.append(Axis(entry))
    return SelectedTerms(found.shape, tuple(axes), tuple(placed))


_INTERVALS: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "minimum": min,
    "maximum": max,
}


def _bounds(index: Term, depth: int = 6) -> tuple[int, int] | None:
    while index.kind in ("view", "gather", "reshape"):
        index = index.inputs[0]
    if index.kind in ("literal", "constant"):
        return int(index.params.min()), int(index.params.max())
    if index.kind == "iota":
        return 0, index.size - 1
    if index.kind == "map" and index.params in _INTERVALS and index.dtype == INDEX and depth:
        first, second = (_bounds(x, depth - 1) for x in index.inputs)
        ends = [_INTERVALS[index.params](x, y) for x in first or () for y in second or ()]
        return (min(ends), max(ends)) if ends and max(map(abs, ends)) < 2**62 else None
    return (0, index.params - 1) if index.kind == "argument" and index.params else None


def _extreme(name: str, index: Term, extent: int) -> Term:
    """The least or greatest index. Padding that is in range is left out, so that the search can stop short of it."""
    if is_map(index, "where") and (fill := uniform(index.inputs[2])) is not None and -extent <= fill < extent:
        index = apply("where", *index.inputs[:2], neutral(name, INDEX))
    return reduce(name, index)


def in_range(index: Term, axis: int, extent: int) -> Term:
    low, high = _bounds(index) or (-extent - 1, extent)
    index = cast(index, INDEX)
    if low >= 0 and high < extent:
        return index
    wrapped = apply("where", apply("less", index, 0), apply("add", index, extent), index)
    if low >= -extent and high < extent:
        return wrapped
    least, most = _extreme("minimum", index, extent), _extreme("maximum", index, extent)
    too_large = apply("greater_equal", most, extent)
    failure = Failure(None, IndexError, f"index {{}} is out of bounds for axis {axis} with size {extent}")
    failed = apply("bitwise_or", too_large, apply("less", least, -extent))
    index.scope.table.check(failure, failed, apply("where", too_large, most, least))
    return cast(apply("minimum", cast(wrapped, np.dtype(np.uint64)), max(extent - 1, 0)), INDEX)


def gather(x: Term, selection: SelectedTerms) -> Term:
    shape, axes, indices = selection
    if 0 in shape or x.size == 0 or uniform(x) is not None:
        return full(x.scope.table, shape, 0 if uniform(x) is None else uniform(x), x.dtype)
    if not indices:
        return view(x, [axis for axis in axes if isinstance(axis, Axis)], shape)
    if order := _transposition(x):
        return gather(x.inputs[0], selection._replace(axes=tuple(axes[at] for at in order)))
    table = x.scope.table
    if x.kind == "write" and x.params == (axes, None) and x.inputs[2:] == indices and uniform(x.inputs[0]) is not None:
        # A gradient finds in this way which of repeated indices won. Only what was just written is read.
        x = table.make(
            "write", (table.make("unset", (), None, x.shape, x.dtype), *x.inputs[1:]), x.params, x.shape, x.dtype
        )
    return table.make("gather", (x, *indices), axes, shape, x.dtype)


def _transposition(x: Term) -> list[int]:
    """If `x` only reorders the axes of another term, where each of them goes."""
    if x.kind != "view" or not all(len(axis.steps) == 1 for axis in x.params):
        return []
    order, source = [axis.steps[0][0] for axis in x.params], x.inputs[0]
    is_whole = sorted(order) == list(range(len(x.shape))) and source.shape == tuple(x.shape[at] for at in order)
    return order if is_whole and not any(axis.offset for axis in x.params) else []


def write(x: Term, values: Term, selection: SelectedTerms, accumulate: bool) -> Term:
    """`x` with the selected entries set to `values`, or increased by them."""
    shape, axes, indices = selection
    if 0 in shape or x.size == 0:
        return x
    if order := _transposition(x):  # write to what it is a view of, which can be done in place
        unturned = tuple(axes[at] for at in order)
        return view(write(x.inputs[0], values, selection._replace(axes=unturned), accumulate), x.params, x.shape)
    if (extra := len(values.shape) - len(shape)) > 0:  # NumPy drops leading axes of length 1
        values = place(values, [None] * extra + list(range(len(shape))), values.shape[extra:])
    values = broadcast(values, shape)
    moving = {target for axis in axes if not isinstance(axis, int) for target, _ in axis.steps}
    for loose in {at for at, extent in enumerate(shape) if extent > 1} - moving.union(*map(varying_axes, indices)):
        # Along this axis every value goes to the same entry.
        last = piece(values, loose, shape[loose] - 1, 1)
        values = keep_axes(reduce("add", values, [loose]), [loose], values) if accumulate else last
        indices = tuple(piece(index, loose, 0, 1) for index in indices)
    for position, (axis, extent) in enumerate(zip(axes, x.shape)):
        if not indices and isinstance(axis, Axis) and (not axis.steps or shape[axis.steps[0][0]] < extent):
            x.scope.table.cuts.add((x.shape, position))
    if not indices and x.size >= SMALLEST_ASSEMBLED and (assembled := _assembled(x, values, axes)):
        return assembled
    combine = for_dtype("add", x.dtype) if accumulate and (indices or uniform(x) != 0) else None
    return x.scope.table.make("write", (x, values, *indices), (axes, combine), x.shape, x.dtype)


def _assembled(x: Term, values: Term, axes: Axes) -> Term | None:
    """The write of a slab, if `x` is zeros but for other slabs along the same axis, as the gradient of slices is.

    Nothing need be added then, and once the slabs cover `x`, the zeros are not needed either.
    """
    table, (offsets, steps) = x.scope.table, zip(*(axis for axis in axes if isinstance(axis, Axis)))
    if any(step != 1 for each in steps for _, step in each):
        return None
    targets = [each[0][0] if each else None for each in steps]
    shape = tuple(1 if target is None else values.shape[target] for target in targets)
    cuts = [at for at, extent in enumerate(shape) if extent < x.shape[at]]
    if len(cuts) != 1:
        return None
    (cut,), start = cuts, offsets[cuts[0]]
    along, slabs = (cut, {}) if uniform(x) == 0 else table.slabs.get(x, (None, {}))
    overlaps = any(first < start + shape[cut] and start < first + slab.shape[cut] for first, slab in slabs.items())
    if along != cut or overlaps or len(slabs) == MOST_SLABS:
        return None
    positions = [targets.index(at) if at in targets else None for at in range(len(values.shape))]
    slabs = {**slabs, start: place(values, positions, shape)}
    if sum(slab.size for slab in slabs.values()) == x.size:
        return concatenate([slabs[first] for first in sorted(slabs)], cut)
    written = table.make("write", (x, values), (axes, None), x.shape, x.dtype)
    table.slabs[written] = cut, slabs
    return written


def row(x: Term, counter: Term) -> Term:
    """`x[counter]`, for a counter that is known to be in range."""
    shape = x.shape[1:]
    if x.kind == "iota":
        return counter
    return gather(x, SelectedTerms(shape, (0, *identity(shape)), (broadcast(counter, shape),)))


def nonzero(mask: Term, count: int) -> Term:
    """The coordinates of the `count` true entries of `mask`, one row for each of its axes."""
    table, flat = mask.scope.table, reshape(cast(mask, BOOL), (mask.size,))
    rank = apply("subtract", cumulate("add", cast(flat, INDEX), 0), 1)
    slots = apply("where", flat, apply("minimum", rank, count), count)  # the false entries share a spare slot
    positions = constant(table, np.arange(mask.size, dtype=INDEX))
    found = write(full(table, (count + 1,), 0, INDEX), positions, SelectedTerms(flat.shape, (0,), (slots,)), False)
    rest, rows = piece(found, 0, 0, count), list[Term]()
    for extent in reversed(mask.shape[1:]):
        outer = apply("quotient", rest, extent)
        rows.append(apply("subtract", rest, apply("multiply", outer, extent)))
        rest = outer
    return stack([rest, *reversed(rows)], 0)
