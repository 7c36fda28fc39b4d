"""What the matrix routines share: their calling convention, and the product of one tile held in registers.

A panel is a strip of a matrix's columns, a few vectors wide. A tile is a few rows of a panel. Every routine gives each
element one fixed order of operations, so its results do not depend on the number of threads.
"""

from collections.abc import Callable
from typing import NamedTuple

from autodiff.compiler.native.assembler import (
    INDEX,
    INT32,
    POINTER,
    VOID,
    Array,
    IrValue,
    IrVariable,
    Module,
    Type,
    at_most,
)

# With fewer multiplications than this, handing work to other threads costs more than it saves.
PARALLEL_WORK = 2**18


class NativeRoutine(NamedTuple):
    """An `i32(ptr ..., ptr scratch, i64 threads)` that returns 0, or 1 for a singular or indefinite matrix.

    `scratch` is the bytes it needs, aligned to 64. `parallel` says whether it uses the pool. No arrays may overlap.
    """

    symbol: str
    scratch: int
    parallel: bool


def routine(
    module: Module,
    name: tuple[object, ...],
    element: Type,
    arrays: int,
    write: Callable[..., IrValue | None],
    scratch: int = 0,
    parallel: bool = False,
) -> NativeRoutine:
    """Define a routine as `write(*arrays, scratch, threads)`, which may return whether it failed.

    `name` must hold everything that the body depends on. `threads` is None unless the routine is parallel.
    """

    def body(*parameters: IrValue) -> IrValue:
        *pointers, threads = parameters
        failed = write(*(Array(pointer, element) for pointer in pointers), threads if parallel else None)
        return failed.cast("zext", "i32") if failed else threads.function.constant(INT32, 0)

    symbol = module.define(".".join(map(str, (*name, element))), [POINTER] * (arrays + 1) + [INDEX], body)
    return NativeRoutine(symbol, scratch, parallel)


def blocks(size: int, block: int) -> int:
    """How many blocks cover this size."""
    return -(-size // block)


class Tile(NamedTuple):
    """The shape of a tile: its rows, and the vector type of one row."""

    rows: int
    row: Type

    @staticmethod
    def fitting(module: Module, element: Type, columns: int) -> "Tile":
        """The widest tile that leaves registers for its operands, or a narrower one if that covers `columns`."""
        lanes, most = module.host.vector_bytes * 8 // element.bits, module.host.registers // 8
        vectors = min(most, 1 << (blocks(max(columns, 1), lanes) - 1).bit_length())
        return Tile(6 if vectors == most else 8, Type(element.element, vectors * lanes))

    @property
    def width(self) -> int:
        return self.row.width

    @property
    def lanes(self) -> int:
        """A row is moved in pieces of this many, as LLVM is slow with a width that is not a power of two."""
        return self.width & -self.width

    @property
    def pieces(self) -> range:
        return range(0, self.width, self.lanes)

    @property
    def element(self) -> Type:
        return Type(self.row.element)

    def product(
        self,
        a: Array,
        strides: tuple[IrValue | int, IrValue | int],
        rows: IrValue,
        b: Array,
        step: IrValue | int,
        depth: IrValue,
    ) -> Array:
        """A new tile that holds `a[:rows, :depth] @ b[:depth]`, where `b` is a panel whose rows are `step` apart."""
        function = a.function
        out = function.allocate(self.element, self.rows * self.width)
        sizes = [function.constant(INDEX, size) for size in (*strides, rows, step, depth)]
        symbol = function.module.define(f"tile.{self.row.suffix}", [POINTER] * 3 + [INDEX] * 5, self._multiply)
        function.call(VOID, symbol, a.pointer, b.pointer, out.pointer, *sizes)
        return out

    def _multiply(self, *parameters: IrValue) -> None:
        a, b, out = (Array(pointer, self.element) for pointer in parameters[:3])
        down, across, rows, step, depth = parameters[3:]
        function = a.function
        # Rows past the end repeat the last one, which keeps the reads in bounds without a second kernel.
        starts = [a + at_most(rows - 1, row) * down for row in range(self.rows)]
        lanes = self.lanes
        sums = [
            {at: IrVariable(function.constant(Type(self.row.element, lanes), 0)) for at in self.pieces} for _ in starts
        ]
        with function.loop(0, depth) as p:
            right, offset = {at: (b + p * step + at).load(lanes) for at in self.pieces}, p * across
            for start, totals in zip(starts, sums):
                left = start[offset].splat(lanes)
                for at, total in totals.items():
                    total.set(left.intrinsic("fmuladd", right[at], total.get()))
        for row, totals in enumerate(sums):
            for at, total in totals.items():
                (out + (row * self.width + at)).store(total.get())
