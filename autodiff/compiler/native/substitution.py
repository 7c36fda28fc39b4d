"""Solves and inverses by substitution, on contiguous row-major matrices.

Columns of the right-hand side are independent, so a task copies one panel into scratch, sweeps it through each
triangle and writes it out. An upper triangle is a lower one read backwards, and a transpose only swaps the strides.
"""

from functools import partial
from typing import Any, NamedTuple

from numpy.typing import DTypeLike

from autodiff.compiler.native.assembler import (
    INDEX,
    POINTER,
    VOID,
    Array,
    IrValue,
    IrVariable,
    Module,
    Type,
    at_most,
)
from autodiff.compiler.native.factorizations import FactorStorage, has_zero
from autodiff.compiler.native.tiles import PARALLEL_WORK, NativeRoutine, Tile, blocks, routine
from autodiff.compiler.native.workers import parallel_for


class Triangle(NamedTuple):
    down: int
    across: int
    lower: bool
    unit: bool

    def transpose(self) -> "Triangle":
        return Triangle(self.across, self.down, not self.lower, self.unit)


def solve_triangular(
    module: Module, dtype: DTypeLike, n: int, columns: int, lower: bool, transposed: bool = False, unit: bool = False
) -> NativeRoutine:
    """`(a, b, x)`: solve with the lower or upper triangle of `a`, or its transpose. A zero on its diagonal fails."""
    triangle = Triangle(n, 1, lower, unit)
    name = "solve_triangular", n, columns, lower, transposed, unit
    return _solver(module, name, Type.of(dtype), n, columns, [triangle.transpose() if transposed else triangle])


def lu_solve(module: Module, dtype: DTypeLike, n: int, columns: int, transposed: bool = False) -> NativeRoutine:
    """`(factors, b, x)`: solve with the factorised matrix, or its transpose."""
    element = Type.of(dtype)
    form, name = FactorStorage.of(module, element, n), ("lu_solve", n, columns, transposed)
    return _solver(module, name, element, n, columns, _triangles(form, transposed), form, transposed)


def lu_inverse(module: Module, dtype: DTypeLike, n: int) -> NativeRoutine:
    """`(factors, out)`: the inverse of the factorised matrix."""
    element = Type.of(dtype)
    form = FactorStorage.of(module, element, n)
    return _solver(module, ("lu_inverse", n), element, n, n, _triangles(form, False), form, identity=True)


def _triangles(form: FactorStorage, transposed: bool) -> list[Triangle]:
    lower, upper = (Triangle(form.down, form.across, lower, unit=lower) for lower in (True, False))
    return [upper.transpose(), lower.transpose()] if transposed else [lower, upper]


def _solver(
    module: Module,
    name: tuple[object, ...],
    element: Type,
    n: int,
    columns: int,
    triangles: list[Triangle],
    pivoted: FactorStorage | None = None,
    transposed: bool = False,
    identity: bool = False,
) -> NativeRoutine:
    """A pivoted solve reorders the rows of `b` on the way in or, if transposed, those of `x` on the way out."""
    tile = Tile.fitting(module, element, columns)
    width, panels = tile.width, blocks(columns, tile.width)

    def row_order(scratch: Array) -> Array:
        return Array((scratch + panels * n * width).pointer, INDEX)

    def task(index: IrValue, *pointers: IrValue) -> None:
        function, left = index.function, index * width
        a, *b, x, scratch = (Array(pointer, element) for pointer in pointers)
        panel, order, mask = scratch + left * n, row_order(scratch), function.first_lanes(width, columns - left)
        # The identity's panel starts with rows of zeros, which the lower triangle leaves as they are.
        first = IrVariable(index.like(n if identity else 0))
        with function.loop(0, n) as i:
            row, source = panel + i * width, order[i] if pivoted and not transposed else i
            if identity:
                row.store(function.constant(tile.row, 0))
                with function.when((source >= left) & (source < left + width)):
                    row[source - left] = 1
                    first.set(at_most(first.get(), i))
            else:
                row.store((b[0] + (source * columns + left)).load(width, mask))
        for triangle in triangles:
            sweep(tile, triangle, a, panel, n, first.get())
        with function.loop(0, n) as i:
            (x + ((order[i] if transposed else i) * columns + left)).store((panel + i * width).load(width), mask)

    def write(*parameters: Any) -> IrValue | None:
        *arrays, threads = parameters
        if pivoted:
            _order_rows(pivoted, arrays[0], row_order(arrays[-1]))
        label = ".".join(map(str, (*name, element, "task")))
        parallel_for(label, task, panels, threads, *(array.pointer for array in arrays))
        return None if pivoted or triangles[0].unit else has_zero(arrays[0], n, n + 1)

    scratch_bytes = panels * n * width * element.bits // 8 + 8 * n
    parallel = panels > 1 and n * n * columns >= PARALLEL_WORK
    return routine(module, name, element, 2 if identity else 3, write, scratch_bytes, parallel)


def _order_rows(form: FactorStorage, factors: Array, order: Array) -> None:
    """Find which row of the matrix became each row of its factors."""
    with order.function.loop(0, form.n) as i:
        order[i] = i
    with order.function.loop(0, form.n) as i:
        other = form.swap(factors, i)
        order[i], order[other] = order[other], order[i]


def sweep(tile: Tile, triangle: Triangle, a: Array, panel: Array, n: IrValue | int, first: IrValue) -> None:
    """Solve in place. A lower triangle starts at row `first`."""
    function, direction = a.function, 1 if triangle.lower else -1
    start, rows = (first, n - first) if triangle.lower else (first.like(n - 1), n)
    pointers = (a + start * (triangle.down + triangle.across)).pointer, (panel + start * tile.width).pointer
    sizes = direction * triangle.down, direction * triangle.across, direction * tile.width, rows, int(triangle.unit)
    symbol = function.module.define(f"sweep.{tile.row.suffix}", [POINTER] * 2 + [INDEX] * 5, partial(_forward, tile))
    function.call(VOID, symbol, *pointers, *(first.like(size) for size in sizes))


def _forward(tile: Tile, *parameters: IrValue) -> None:
    a, panel = (Array(pointer, tile.element) for pointer in parameters[:2])
    down, across, step, n, unit = parameters[2:]
    function, width = a.function, tile.width
    with function.loop(0, n, tile.rows) as top:
        rows = at_most(n - top, tile.rows)
        sums = tile.product(a + top * down, (down, across), rows, panel, step, top)
        with function.loop(top, top + rows) as i:
            row = IrVariable((panel + i * step).load(width) - (sums + (i - top) * width).load(width))
            with function.loop(top, i) as j:
                row.set(row.get() - a[i * down + j * across].splat(width) * (panel + j * step).load(width))
            with function.when(unit.equals(0)):
                row.set(row.get() / a[i * (down + across)].splat(width))
            (panel + i * step).store(row.get())
