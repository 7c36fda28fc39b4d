"""The LU factorisation of one contiguous row-major matrix, and the determinants that follow from it.

One LU serves any number of solves, transposed solves, inverses and determinants. Small and middling matrices are
factorised here; large ones by LAPACK.
"""

from functools import partial
from typing import NamedTuple

from numpy.typing import DTypeLike

from autodiff.compiler.native.assembler import INDEX, Array, IrValue, IrVariable, Module, Type, at_most, where
from autodiff.compiler.native.foreign import call_c, call_lapack, fortran_integer
from autodiff.compiler.native.tiles import NativeRoutine, Tile, blocks, routine
from autodiff.compiler.native.workers import parallel_for

LAPACK_LU = 2048
_PARALLEL_LU = 160


class FactorStorage(NamedTuple):
    """Where an LU lives in its buffer: L and U in one matrix with these strides, then LAPACK's 1-based row swaps."""

    n: int
    down: int
    across: int

    @staticmethod
    def of(module: Module, element: Type, n: int) -> "FactorStorage":
        if n >= LAPACK_LU:
            return FactorStorage(n, 1, n)
        # Rows are padded to whole panels, and to an odd number of cache lines so that a column spreads over the cache.
        width = Tile.fitting(module, element, n).width
        return FactorStorage(n, blocks(n, width) * width + (n > width) * 512 // element.bits, 1)

    @property
    def size(self) -> int:
        return self.n * max(self.down, self.across)

    def swaps(self, buffer: Array) -> Array:
        return Array((buffer + self.size).pointer, fortran_integer() if self.n >= LAPACK_LU else INDEX)

    def swap(self, buffer: Array, row: IrValue) -> IrValue:
        """The row that `row` was exchanged with."""
        other = self.swaps(buffer)[row]
        return (other if other.type == INDEX else other.cast("sext", "i64")) - 1


def lu_bytes(module: Module, dtype: DTypeLike, n: int) -> int:
    """The size of the buffer that `lu` fills."""
    element = Type.of(dtype)
    return FactorStorage.of(module, element, n).size * element.bits // 8 + 8 * n


def lu(module: Module, dtype: DTypeLike, n: int) -> NativeRoutine:
    """`(a, factors)`: LU with row pivoting. A singular matrix fails, but its factors still give its determinant."""
    element = Type.of(dtype)
    form, tile = FactorStorage.of(module, element, n), Tile.fitting(module, element, n)

    def write(a: Array, factors: Array, scratch: Array, threads: IrValue | None) -> IrValue:
        function = a.function
        if n >= LAPACK_LU:
            # Factorising the transpose would save this copy, but would find other matrices singular than NumPy does.
            with function.loop(0, n, 16) as left, function.loop(0, n) as i:
                stop = at_most(left + 16, n)
                with function.loop(left, stop) as j:
                    factors[j * n + i] = a[i * n + j]
            call_lapack("getrf", element, n, n, factors, n, form.swaps(factors))
        else:
            with function.loop(0, n) as i, function.loop(0, n, tile.width) as j:
                row = (a + (i * n + j)).load(tile.width, function.first_lanes(tile.width, n - j))
                (factors + (i * form.down + j)).store(row)
            with function.loop(0, n, tile.width) as corner:
                _factor_panel(tile, form, factors, corner)
                if n > tile.width:
                    name, later = f"lu.task.{n}.{element}", (n - 1 - corner) // tile.width
                    parallel_for(name, partial(_update_panel, tile, form), later, threads, factors.pointer, corner)
        return has_zero(factors, n, form.down + form.across)

    return routine(module, ("lu", n), element, 2, write, parallel=_PARALLEL_LU <= n < LAPACK_LU)


def _factor_panel(tile: Tile, form: FactorStorage, factors: Array, corner: IrValue) -> None:
    """Eliminate the columns of the panel that starts at `corner`, swapping whole rows."""
    function, width, (n, step, _) = factors.function, tile.width, form
    with function.loop(corner, at_most(corner + width, n)) as j:
        column, panel = factors + j, factors + corner
        best, largest = IrVariable(j), IrVariable(abs(column[j * step]))
        with function.loop(j + 1, n) as i:
            size = abs(column[i * step])
            with function.when(size > largest.get(), rarely=True):
                best.set(i)
                largest.set(size)
        form.swaps(factors)[j] = best.get() + 1
        with function.loop(0, n, width) as left:
            upper, lower = factors + (j * step + left), factors + (best.get() * step + left)
            held = upper.load(width)
            upper.store(lower.load(width))
            lower.store(held)
        pivot, pivot_row = column[j * step], (panel + j * step).load(width)
        finished = function.first_lanes(width, j - corner + 1)
        with function.loop(j + 1, where(pivot.equals(0), 0, j.like(n))) as i:
            multiplier, row = column[i * step] / pivot, (panel + i * step).load(width)
            # Not fused: rounding the product is what makes the last pivot of [[1, 2], [3, 6]] zero, as in NumPy.
            (panel + i * step).store(where(finished, row, row - multiplier.splat(width) * pivot_row))
            column[i * step] = multiplier


def _update_panel(tile: Tile, form: FactorStorage, index: IrValue, pointer: IrValue, corner: IrValue) -> None:
    """Bring a later panel up to date with the one at `corner`: solve for its rows of U, then reduce those below."""
    function, width, (n, step, _) = index.function, tile.width, form
    lower = Array(pointer, tile.element) + (corner * (step + 1))
    panel, upper = lower + (index + 1) * width, function.allocate(tile.element, width * width)
    with function.loop(0, width) as i:
        row = IrVariable((panel + i * step).load(width))
        with function.loop(0, i) as j:
            row.set(row.get() - lower[i * step + j].splat(width) * (upper + j * width).load(width))
        (panel + i * step).store(row.get())
        (upper + i * width).store(row.get())
    with function.loop(width, n - corner, tile.rows) as top:
        rows = at_most(n - corner - top, tile.rows)
        sums = tile.product(lower + top * step, (step, 1), rows, upper, width, index.like(width))
        with function.loop(0, rows) as i:
            target = panel + (top + i) * step
            target.store(target.load(width) - (sums + i * width).load(width))


def has_zero(values: Array, count: int, step: int) -> IrValue:
    found = IrVariable(values.function.constant(Type("i1"), 0))
    with values.function.loop(0, count) as i:
        found.set(found.get() | values[i * step].equals(0))
    return found.get()


def _slogdet(form: FactorStorage, factors: Array) -> tuple[IrValue, IrValue]:
    function, single = factors.function, factors.element.bits == 32
    sign, total = IrVariable(function.constant(factors.element, 1)), IrVariable(function.constant(Type("double"), 0))
    with function.loop(0, form.n) as i:
        pivot = factors[i * (form.down + form.across)]
        stayed = form.swap(factors, i).equals(i)
        sign.set(where(pivot.equals(0), 0, where(stayed ^ (pivot < 0), sign.get(), 0 - sign.get())))
        total.set(total.get() + call_c("log", abs(pivot.cast("fpext", "double") if single else pivot)))
    return sign.get(), total.get()


def _narrow(double: IrValue, element: Type) -> IrValue:
    return double.cast("fptrunc", "float") if element.bits == 32 else double


def lu_slogdet(module: Module, dtype: DTypeLike, n: int) -> NativeRoutine:
    """`(factors, sign, logarithm)`: the determinant's sign and the logarithm of its size."""
    element = Type.of(dtype)

    def write(factors: Array, sign: Array, logarithm: Array, *_: object) -> None:
        sign[0], total = _slogdet(FactorStorage.of(module, element, n), factors)
        logarithm[0] = _narrow(total, element)

    return routine(module, ("slogdet", n), element, 3, write)


def lu_det(module: Module, dtype: DTypeLike, n: int) -> NativeRoutine:
    """`(factors, out)`: the determinant. As in NumPy it goes through logarithms, so no partial product overflows."""
    element = Type.of(dtype)

    def write(factors: Array, out: Array, *_: object) -> None:
        sign, total = _slogdet(FactorStorage.of(module, element, n), factors)
        out[0] = sign * _narrow(call_c("exp", total), element)

    return routine(module, ("det", n), element, 2, write)
