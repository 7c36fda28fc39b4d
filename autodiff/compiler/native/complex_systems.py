"""Complex linear systems, by LAPACK. A matrix is stored by columns, and each entry is a pair of doubles."""

from numpy.typing import DTypeLike

from autodiff.compiler.native.assembler import Array, IrValue, Module, Type
from autodiff.compiler.native.foreign import call_lapack
from autodiff.compiler.native.tiles import NativeRoutine, routine


def _copy(source: Array, target: Array, pairs: int) -> None:
    with source.function.loop(0, 2 * pairs, 2) as at:
        (target + at).store((source + at).load(2))


def complex_lu(module: Module, dtype: DTypeLike, n: int) -> NativeRoutine:
    """`(a, factors)`, where `factors` has room for the row swaps after the matrix. A singular matrix fails."""

    def write(a: Array, factors: Array, *_: object) -> IrValue:
        _copy(a, factors, n * n)
        return call_lapack("getrf", a.element, n, n, factors, n, factors + 2 * n * n, letter="z") > 0

    return routine(module, ("complex_lu", n), Type.of(dtype), 2, write)


def complex_solve(module: Module, dtype: DTypeLike, n: int, columns: int, transposed: bool) -> NativeRoutine:
    """`(factors, b, x)`: solve with the factorised matrix, or its transpose."""

    def write(factors: Array, b: Array, x: Array, *_: object) -> None:
        _copy(b, x, n * columns)
        arguments = "NT"[transposed], n, columns, factors, n, factors + 2 * n * n, x, n
        call_lapack("getrs", x.element, *arguments, letter="z")

    return routine(module, ("complex_solve", n, columns, transposed), Type.of(dtype), 3, write)
