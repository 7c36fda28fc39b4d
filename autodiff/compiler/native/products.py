"""Matrix products of any strides.

Our own kernel runs on our pool, so a plan's threads are not left competing with those of BLAS, which spin long after a
call.
"""

from functools import partial

from numpy.typing import DTypeLike

from autodiff.compiler.native.assembler import INDEX, VOID, Array, IrValue, IrVariable, Module, Type, at_most, where
from autodiff.compiler.native.tiles import PARALLEL_WORK, NativeRoutine, Tile, blocks, routine
from autodiff.compiler.native.transposition import transposer
from autodiff.compiler.native.workers import parallel_for

Strides = tuple[int, int]

_DEPTH = 128  # The rows of a packed panel.
_TASKS, _WIDEST_STRIP = 16, 4
_FEWEST_ROWS, _MOST_ROWS = 48, 264  # Of a task. More rows share the packing; fewer keep `a` in the second-level cache.
_SHALLOWEST_PART = 2048


def gemm(
    module: Module, dtype: DTypeLike, m: int, n: int, k: int, a_strides: Strides, b_strides: Strides
) -> NativeRoutine:
    """`(a, b, c)`: set the contiguous m by n `c` to the product of the m by k `a` and `b`. Strides count elements.

    No size may be zero.
    """
    element, name = Type.of(dtype), ("gemm", m, n, k, *a_strides, *b_strides)
    tile, parallel = _tile_for(module, element, n), m * n * k >= PARALLEL_WORK
    # Wide strips write whole pages of `c` and read each part of `a` for several panels. Narrow ones make more tasks.
    panels, chunks = blocks(n, tile.width), blocks(m, _MOST_ROWS)
    strips = blocks(panels, max(1, min(_WIDEST_STRIP, 2 * panels * chunks // _TASKS)))
    chunks = max(chunks, min(_TASKS // strips, m // _FEWEST_ROWS) if parallel else 1)
    strip, height = tile.width * blocks(panels, strips), tile.rows * blocks(m, chunks * tile.rows)
    tasks = strips * blocks(m, height)
    # A small result of a long sum has too few tiles to share out, so the sum is cut into parts.
    parts = max(1, min(_TASKS // tasks, k // _SHALLOWEST_PART))

    def write(a: Array, b: Array, c: Array, scratch: Array, threads: IrValue | None) -> None:
        function = a.function
        out = c if parts == 1 else scratch
        sizes = m, n, k, *a_strides, *b_strides, height, strip, strips, tasks, blocks(k, parts)
        shared = a.pointer, b.pointer, out.pointer, *(function.constant(INDEX, size) for size in sizes)
        turned = b_strides[0] == 1 != b_strides[1]
        parallel_for(
            f"gemm.task.{tile.row.suffix}.{turned}", partial(_task, tile, turned), tasks * parts, threads, *shared
        )
        if parts > 1:
            with function.loop(0, m) as i, function.loop(0, n) as j:
                first = scratch + (i * n + j)
                c[i * n + j] = sum((first[part * m * n] for part in range(1, parts)), first[0])

    return routine(module, name, element, 3, write, (parts > 1) * parts * m * n * element.bits // 8, parallel)


def _tile_for(module: Module, element: Type, n: int) -> Tile:
    """The usual tile, or one of three vectors if that leaves much less of the last panel empty."""
    usual = Tile.fitting(module, element, n)
    other = Tile(module.host.registers // 4, Type(element.element, 3 * module.host.vector_bytes * 8 // element.bits))
    return other if blocks(n, other.width) * other.width < 0.85 * blocks(n, usual.width) * usual.width else usual


def _task(tile: Tile, turned: bool, index: IrValue, *shared: IrValue) -> None:
    """Some rows of one strip of one part. The sizes are values, so the products in a module share this code."""
    a, b, c = (Array(pointer, tile.element) for pointer in shared[:3])
    m, n, k, a_down, a_across, b_down, b_across, height, strip, strips, tasks, part_depth = shared[3:]
    function, width = index.function, tile.width
    part, left, top = index // tasks, index % strips * strip, index % tasks // strips * height
    columns, bottom = at_most(n - left, strip), at_most(top + height, m)
    start, stop = part * part_depth, at_most((part + 1) * part_depth, k)
    packed = function.allocate(tile.element, _DEPTH * width * _WIDEST_STRIP)
    with function.loop(start, stop, _DEPTH) as p:
        depth = at_most(stop - p, _DEPTH)
        _pack(tile, turned, b + (p * b_down + left * b_across), b_down, b_across, depth, columns, packed)
        with function.loop(top, bottom, tile.rows) as i, function.loop(0, columns, width) as j:
            rows, corner = at_most(bottom - i, tile.rows), c + ((part * m + i) * n + left + j)
            with function.loop(0, rows) as row:
                (corner + row * n).prefetch(width)
            sums = tile.product(
                a + (i * a_down + p * a_across), (a_down, a_across), rows, packed + j * _DEPTH, width, depth
            )
            with function.loop(0, at_most(columns - j, width), tile.lanes) as at:
                _store(sums + at, width, corner + at, n, rows, columns - j - at, tile.lanes, p > start)


def _store(
    sums: Array, width: int, c: Array, step: IrValue, rows: IrValue, columns: IrValue, lanes: int, adds: IrValue
) -> None:
    """Put one vector of each of a tile's rows in place. Masks are slow on some processors, so only edges have one."""
    function = c.function
    for is_whole in function.either(columns >= lanes):
        mask = None if is_whole else function.first_lanes(lanes, columns)
        with function.loop(0, rows) as row:
            target, total = c + row * step, IrVariable((sums + row * width).load(lanes))
            with function.when(adds):
                total.set(target.load(lanes, mask) + total.get())
            target.store(total.get(), mask)


def _pack(
    tile: Tile, turned: bool, b: Array, down: IrValue, across: IrValue, rows: IrValue, columns: IrValue, packed: Array
) -> None:
    """Copy a strip into panels of contiguous rows, padded with zeros. It is `turned` if its columns are contiguous."""
    function, width, contiguous = b.function, tile.width, across.equals(1)
    with (
        function.loop(0, rows) as row,
        function.loop(where(contiguous, 0, columns // width * width), columns, width) as j,
    ):
        for at in tile.pieces:
            mask = function.first_lanes(tile.lanes, where(contiguous, columns - j - at, 0))
            (packed + (j * _DEPTH + row * width + at)).store((b + (row * down + j + at)).load(tile.lanes, mask))
    with function.loop(0, where(contiguous, 0, columns), width) as j:
        source, panel, count = b + j * across, packed + j * _DEPTH, at_most(columns - j, width)
        if turned:
            sizes = across, across.like(width), count, rows
            function.call(VOID, transposer(function.module, tile.element), source.pointer, panel.pointer, *sizes)
        else:
            with function.loop(0, count) as column, function.loop(0, rows) as row:
                panel[row * width + column] = source[row * down + column * across]
