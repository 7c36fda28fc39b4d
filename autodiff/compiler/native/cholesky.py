"""The Cholesky factor of one contiguous row-major matrix.

Only large ones go to LAPACK, whose threads would compete with ours for the processors.
"""

from functools import partial

from numpy.typing import DTypeLike

from autodiff.compiler.native.assembler import Array, IrValue, IrVariable, Module, Type, at_most, where
from autodiff.compiler.native.foreign import call_lapack
from autodiff.compiler.native.substitution import Triangle, sweep
from autodiff.compiler.native.tiles import NativeRoutine, Tile, blocks, routine

FEWEST_FOR_PANELS, LAPACK_CHOLESKY = 16, 1024


def cholesky(module: Module, dtype: DTypeLike, n: int) -> NativeRoutine:
    """`(a, lower)`: the lower Cholesky factor, read from the lower triangle of `a`."""
    element = Type.of(dtype)

    def by_lapack(a: Array, lower: Array, *_: object) -> IrValue:
        function = a.function
        with function.loop(0, n) as i, function.loop(0, n) as j:
            lower[i * n + j] = where(j <= i, a[i * n + j], 0)
        return call_lapack("potrf", element, "U", n, lower, n) > 0

    def by_loops(a: Array, lower: Array, *_: object) -> IrValue:
        function, failed = a.function, IrVariable(a.function.constant(Type("i1"), 0))
        with function.loop(0, n) as j, function.loop(j, n) as i:
            total = IrVariable(function.constant(element, 0))
            with function.loop(0, j) as p:
                total.set(total.get() + lower[i * n + p] * lower[j * n + p])
            rest = a[i * n + j] - total.get()
            with function.when(i.equals(j)):
                failed.set(failed.get() | (rest <= 0))
                lower[j * n + j] = rest.intrinsic("sqrt")
            with function.when(i > j):
                lower[i * n + j], lower[j * n + i] = rest / lower[j * n + j], 0
        return failed.get()

    if FEWEST_FOR_PANELS <= n < LAPACK_CHOLESKY:
        tile = Tile.fitting(module, element, n)
        scratch = blocks(n, tile.width) * tile.width**2 * element.bits // 8
        return routine(module, ("cholesky", n), element, 2, partial(_by_panels, tile, n), scratch)
    return routine(module, ("cholesky", n), element, 2, by_lapack if n >= LAPACK_CHOLESKY else by_loops)


def _by_panels(tile: Tile, n: int, a: Array, lower: Array, panel: Array, *_: object) -> IrValue:
    """Find a few rows of the factor at a time. The panel holds them transposed, so that they fill a vector's lanes."""
    function, width = a.function, tile.width
    failed = IrVariable(function.constant(Type("i1"), 0))
    with function.loop(0, n, width) as corner:
        rows, block = at_most(n - corner, width), panel + corner * width
        with function.loop(0, corner + rows) as i:
            (panel + i * width).store(function.constant(tile.row, 0))
        with function.loop(0, rows) as j, function.loop(0, corner + j + 1) as i:
            panel[i * width + j] = a[(corner + j) * n + i]
        sweep(tile, Triangle(n, 1, lower=True, unit=False), lower, panel, corner, corner.like(0))
        with function.loop(0, rows, tile.rows) as top:
            count = at_most(rows - top, tile.rows)
            sums = tile.product(panel + top, (1, width), count, panel, width, corner)
            with function.loop(top, top + count) as i:
                target = block + i * width
                row = IrVariable(target.load(width) - (sums + (i - top) * width).load(width))
                with function.loop(0, i) as p:
                    row.set(row.get() - block[p * width + i].splat(width) * (block + p * width).load(width))
                target.store(row.get())
                pivot = target[i]
                failed.set(failed.get() | (pivot <= 0))
                root = pivot.intrinsic("sqrt")
                target.store(row.get() / root.splat(width))
                target[i] = root
        with function.loop(0, rows) as j:
            with function.loop(0, corner + j + 1) as i:
                lower[(corner + j) * n + i] = panel[i * width + j]
            with function.loop(corner + j + 1, n) as i:
                lower[(corner + j) * n + i] = 0
    return failed.get()
