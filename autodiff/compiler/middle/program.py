"""The loop IR: blocks of steps that read and write buffers.

A nest's body does all its loads before any of its stores, so a nest may overwrite the entry that it reads.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from autodiff.compiler.front.terms import BOOL, ControlFlow, Failure, PythonCall, Routine, Shape
from autodiff.compiler.front.views import strides_of
from autodiff.compiler.middle.expressions import USUAL_COUNT, Affine, Expr, Index, atoms, combine, postorder
from gradients.lazy import cached_property


class Buffer:
    """An array in memory. Buffers with one `root` share their storage, which only the root describes.

    `kind` is "temporary", or "input", "output" or "constant" with a `position` among those. A temporary lives only
    while the block that is its `owner` runs. A `twin` is the storage that a loop swaps with a carry's after each pass.
    """

    def __init__(self, shape: Shape, dtype: np.dtype, owner: Block | None, kind: str = "temporary", position: int = 0):
        self.shape, self.dtype, self.owner, self.kind, self.position = shape, dtype, owner, kind, position
        self.size = math.prod(shape)
        self.parent: Buffer | None = None
        self.twin: Buffer | None = None
        self.start = 0  # the entries of the storage that come before this buffer's first
        self.own_strides = strides_of(shape)
        self.pinned = kind != "temporary"
        self.tiled_axis: int | None = None  # set if only one tile along this axis is kept at a time

    @property
    def root(self) -> Buffer:
        root = self
        while root.parent:
            root = root.parent
        if root is not self:
            self.parent = root
        return root

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def strides(self) -> tuple[int, ...]:
        root = self.root
        return root.own_strides if root.shape == self.shape else strides_of(self.shape)

    def alias(self, shape: Shape, start: int = 0) -> Buffer:
        """The same storage, read in row-major order as `shape`. A part of it, from `start`, may only be written."""
        other = Buffer(shape, self.dtype, self.owner)
        other.parent, other.start = self.root, self.start + start
        return other

    def pin(self) -> Buffer:
        """Fix the layout as row-major."""
        root = self.root
        root.pinned, root.own_strides = True, strides_of(root.shape)
        return self

    def lay_out(self, order: Iterable[int], extents: Shape) -> None:
        """Store `extents` entries along the axes, the first in `order` outermost."""
        order = list(order)
        strides = strides_of(tuple(extents[axis] for axis in order))
        self.own_strides = tuple(strides[order.index(axis)] for axis in range(len(order)))
        self.size = math.prod(extents)

    def address(self, index: Index) -> Affine:
        return combine(self.start, zip(index, self.strides))


# Steps that can fail, or never end, keep their order by all writing this.
EFFECTS = Buffer((), BOOL, None, "effects")


class Access(NamedTuple):
    """`at` is None if any entry may be touched. `combine` names the function with which a write accumulates."""

    buffer: Buffer
    at: Index | None
    writes: bool
    combine: str | None = None


class Statement(NamedTuple):
    """`buffer[at] = value`, or `combine` it into that entry, which if `fresh` starts from the neutral value."""

    buffer: Buffer
    at: Index
    value: Expr
    combine: str | None = None
    fresh: bool = False

    @property
    def is_rounded_sum(self) -> bool:
        """Whether it must be as accurate as NumPy's sum. Products are left to round as in BLAS."""
        return self.combine == "add" and self.value.dtype.kind == "f" and self.value.op not in ("product", "fma")


class Schedule(NamedTuple):
    """Loops from the outermost in; the one that takes `width` entries at a time; the one unrolled `copies` times."""

    order: tuple[Expr, ...] = ()
    vector: Expr | None = None
    width: int = 1
    jammed: Expr | None = None
    copies: int = 1


def _loads(exprs: Iterable[Expr]) -> list[Access]:
    return [Access(expr.data[0], expr.data[1], False) for expr in exprs if expr.op == "load"]


@dataclass(eq=False)
class Nest:
    """`statements` for every value of the `variables`: in any order, or if `ordered`, in row-major order.

    `forward` maps a load to another expression for its value, which spares the trip through memory. A nest with a
    `serial` variable has one statement, and runs that loop innermost, in order and in one piece.
    """

    variables: tuple[Expr, ...]
    statements: list[Statement]
    sites: tuple[Any, ...] = ()
    ordered: bool = False
    serial: Expr | None = None
    forward: dict[Expr, Expr] = field(default_factory=dict)
    schedule: Schedule = Schedule()

    @cached_property
    def exprs(self) -> list[Expr]:
        roots = [expr for statement in self.statements for expr in (statement.value, *atoms(statement.at))]
        return postorder([*roots, *self.limited], self.forward)

    @property
    def limited(self) -> list[Expr]:
        """The loops that end at a run-time count."""
        return [x for x in self.variables if x.args]

    @cached_property
    def loads(self) -> list[Expr]:
        return [expr for expr in self.exprs if expr.op == "load" and expr not in self.forward]

    @cached_property
    def accesses(self) -> list[Access]:
        return _loads(self.loads) + [Access(each.buffer, each.at, True, each.combine) for each in self.statements]


@dataclass(eq=False)
class Copy:
    """A whole array is copied, unless the two buffers can be made one."""

    target: Buffer
    source: Buffer
    sites: tuple[Any, ...]

    @property
    def accesses(self) -> list[Access]:
        return [Access(self.source, None, False), Access(self.target, None, True)]


@dataclass(eq=False)
class CheckStep:
    failure: Failure
    exprs: list[Expr]  # whether it failed, then the payload

    @cached_property
    def accesses(self) -> list[Access]:
        return [*_loads(postorder(self.exprs, {})), Access(EFFECTS, None, True)]


class CallOperand(NamedTuple):
    """An operand of a call: its entry at `index` is at `offset + sum(index * strides)` in `buffer`."""

    buffer: Buffer
    shape: Shape
    offset: int
    strides: tuple[int, ...]


@dataclass(eq=False)
class CallStep:
    callee: Routine | PythonCall
    operands: list[CallOperand]
    results: list[CallOperand]
    sites: tuple[Any, ...]

    @property
    def accesses(self) -> list[Access]:
        written = [result.buffer for result in self.results] + [EFFECTS] * isinstance(self.callee, PythonCall)
        return [Access(x.buffer, None, False) for x in self.operands] + [Access(x, None, True) for x in written]


@dataclass(eq=False)
class Block:
    """Steps in order. At its end, each carry in `swaps` trades places with its twin."""

    carries: list[Buffer] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    swaps: list[Buffer] = field(default_factory=list)

    def owns(self, root: Buffer) -> bool:
        return root.owner is self and root.twin is None


@dataclass(eq=False)
class FlowStep:
    """A loop or a branch. `accesses` lists what its bodies do to the buffers of outer blocks."""

    control: ControlFlow
    bodies: list[Block]
    counter: Buffer | None
    accesses: list[Access]
    sites: tuple[Any, ...]

    @property
    def trips(self) -> int:
        """A guess, for a while loop."""
        if self.control.name != "while":
            return self.control.length
        return min(self.control.length // 2 + 1, USUAL_COUNT) if self.control.length else 30


@dataclass(eq=False)
class Tiles:
    """Nests that run one after another on each `size` values of `variable`.

    The tiles are dealt to `tasks` in runs. A task first runs `prologue`, and has the `local` buffers to itself.
    """

    variable: Expr
    size: int
    tasks: int
    prologue: list[Nest]
    nests: list[Nest]
    local: list[Buffer]

    @cached_property
    def accesses(self) -> list[Access]:
        every = [access for nest in self.prologue + self.nests for access in nest.accesses]
        return [access for access in every if access.buffer.root not in self.local]


Step = Nest | Copy | CheckStep | CallStep | FlowStep | Tiles
