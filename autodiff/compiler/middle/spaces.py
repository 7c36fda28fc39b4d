"""Which axes become loops. A short axis is unrolled, so that each index along it is a constant."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from autodiff.compiler.front.terms import Shape
from autodiff.compiler.middle.expressions import Affine, Expr, Index, fixed, just, load, variable
from autodiff.compiler.middle.program import Block, Buffer, Nest, Statement

LONGEST_UNROLLED = 4
LONGEST_UNROLLED_IF_CUT = 12  # an axis made of pieces is a record of fields, each with its own formula
MOST_UNROLLED = 64


class Space(NamedTuple):
    """Loops, and the indices that one pass of their body covers."""

    variables: tuple[Expr, ...]
    indices: list[Index]
    looped: tuple[int, ...]  # the axis of each variable


def _space(shape: Shape, looped: tuple[int, ...]) -> Space:
    extents = [shape[axis] for axis in looped]
    variables = tuple(variable(extent, extents[:at].count(extent)) for at, extent in enumerate(extents))
    choices: list[Iterable[Affine]] = [
        [just(variables[looped.index(axis)])] if axis in looped else map(fixed, range(extent))
        for axis, extent in enumerate(shape)
    ]
    return Space(variables, list(itertools.product(*choices)) if 0 not in shape else [], looped)


def looped_space(shape: Shape) -> Space:
    """A space in which nothing is unrolled."""
    return _space(shape, tuple(axis for axis, extent in enumerate(shape) if extent > 1))


class Spaces:
    def __init__(self, cut_extents: Iterable[int]) -> None:
        self.short = {*range(LONGEST_UNROLLED + 1), *(n for n in cut_extents if n <= LONGEST_UNROLLED_IF_CUT)}
        self.known: dict[Shape, Space] = {}

    def __getitem__(self, shape: Shape) -> Space:
        if shape not in self.known:
            looped, copies = list[int](), 1
            for axis in reversed(range(len(shape))):
                if shape[axis] in self.short and copies * shape[axis] <= MOST_UNROLLED:
                    copies *= shape[axis]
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
