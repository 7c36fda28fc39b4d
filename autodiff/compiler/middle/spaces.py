"""Which axes become loops. A short axis is unrolled, so that each index along it is a constant."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from autodiff.compiler.front.terms import Shape, Table
from autodiff.compiler.middle.expressions import Affine, Expr, Index, fixed, just, load, variable
from autodiff.compiler.middle.program import Block, Buffer, Nest, Statement

LONGEST_UNROLLED, MOST_FIELDS, MOST_UNROLLED, MOST_UNROLLED_IN_ALL = 4, 12, 64, 15_000
MANY_AXES = 7


class Space(NamedTuple):
    """Loops, and the indices that one pass of their body covers."""

    variables: tuple[Expr, ...]
    indices: list[Index]
    looped: tuple[int, ...]  # the axis of each variable


def _space(shape: Shape, looped: tuple[int, ...], counts: Mapping[int, Expr] | None = None) -> Space:
    extents = [(shape[axis], counts.get(axis) if counts else None) for axis in looped]
    variables = tuple(
        variable(size, extents[:at].count((size, count)), count) for at, (size, count) in enumerate(extents)
    )
    choices: list[Iterable[Affine]] = [
        [just(variables[looped.index(axis)])] if axis in looped else map(fixed, range(extent))
        for axis, extent in enumerate(shape)
    ]
    return Space(variables, list(itertools.product(*choices)) if 0 not in shape else [], looped)


def looped_space(shape: Shape) -> Space:
    """A space in which nothing is unrolled."""
    return _space(shape, tuple(axis for axis, extent in enumerate(shape) if extent > 1))


def limited_space(shape: Shape, space: Space, counts: Mapping[int, Expr]) -> Space:
    """`space`, with a loop that ends at its count along each of these axes."""
    return _space(shape, tuple(sorted({*space.looped, *counts})), counts) if counts else space


def has_many_axes(shape: Iterable[int]) -> bool:
    """Such a shape is not unrolled. Its loops are joined instead."""
    return sum(1 < extent <= LONGEST_UNROLLED for extent in shape) >= MANY_AXES


def _could_be_fields(shape: Shape, axis: int) -> bool:
    return [at for at, extent in enumerate(shape) if LONGEST_UNROLLED < extent <= MOST_FIELDS] == [axis]


class Spaces:
    def __init__(self, table: Table) -> None:
        # An axis that is made of pieces is a record of fields, each with its own formula.
        self.records = {shape[axis] for shape, axis in table.cuts if _could_be_fields(shape, axis)} - table.contracted
        # Unrolling multiplies the length of the code, which a long graph cannot afford.
        small = [term.size for term in table.known.values() if term.kind == "map" and term.size <= MOST_UNROLLED]
        self.longest = LONGEST_UNROLLED if sum(small) - len(small) <= MOST_UNROLLED_IN_ALL else 2
        self.records = self.records if self.longest == LONGEST_UNROLLED else set()
        self.known: dict[Shape, Space] = {}

    def __getitem__(self, shape: Shape) -> Space:
        if shape not in self.known:
            looped, copies, most = list[int](), 1, 1 if has_many_axes(shape) else MOST_UNROLLED
            for axis, extent in reversed(list(enumerate(shape))):
                short = extent <= self.longest or (extent in self.records and _could_be_fields(shape, axis))
                # A batch of whole matrices gains nothing by unrolling.
                if extent <= 1 or (short and copies * extent <= most and len(looped) < 2):
                    copies *= extent
                else:
                    looped.insert(0, axis)
            self.known[shape] = _space(shape, tuple(looped))
        return self.known[shape]

    def buffer(self, shape: Shape, dtype: np.dtype, owner: Block) -> Buffer:
        """A temporary with its unrolled axes outermost, which leaves a looped one contiguous for vectors."""
        buffer, looped = Buffer(shape, dtype, owner), self[shape].looped
        if 0 < len(looped) < len(shape):
            buffer.lay_out(sorted(range(len(shape)), key=looped.__contains__), shape)
        return buffer

    def copy(self, target: Buffer, source: Buffer, sites: tuple[Any, ...]) -> Nest:
        space = self[target.shape]
        return Nest(space.variables, [Statement(target, at, load(source, at)) for at in space.indices], sites)
