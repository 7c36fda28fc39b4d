"""Eigenvalues and singular values of small matrices, by the LAPACK routines that NumPy calls, so that signs agree.

At these sizes LAPACK starts no threads, and a call back to NumPy would cost more than the work. A batch is shared
among our threads. All matrices are stored by columns.
"""

from collections.abc import Callable
from typing import Any

from numpy.typing import DTypeLike

from autodiff.compiler.native.assembler import INT32, Array, IrValue, Module, Type, at_most
from autodiff.compiler.native.foreign import call_lapack, fortran_integer
from autodiff.compiler.native.tiles import NativeRoutine, blocks, routine
from autodiff.compiler.native.workers import parallel_for

LARGEST = 24
_WORK, _TASK_ENTRIES = 8192, 256  # the workspace is more than either routine asks for


def _batched(
    module: Module,
    name: tuple[object, ...],
    dtype: DTypeLike,
    count: int,
    sizes: list[int],
    one: Callable[..., IrValue],
) -> NativeRoutine:
    """`(a, *results, statuses)`, from `one(copy of a, *results, work, integer work)`, which gives a status."""
    element, share = Type.of(dtype), blocks(_TASK_ENTRIES, sizes[0])
    tasks = blocks(count, share)

    def task(index: IrValue, *pointers: IrValue) -> None:
        function = index.function
        copy, work = function.allocate(element, sizes[0]), function.allocate(element, _WORK)
        integers = function.allocate(fortran_integer(), 8 * LARGEST)
        with function.loop(index * share, at_most((index + 1) * share, count)) as at:
            a, *results = (Array(pointer, element) + at * size for pointer, size in zip(pointers, sizes))
            with function.loop(0, sizes[0]) as entry:
                copy[entry] = a[entry]
            Array(pointers[-1], INT32)[at] = (~one(copy, *results, work, integers).equals(0)).cast("zext", "i32")

    def write(*parameters: Any) -> None:
        *arrays, _, threads = parameters
        parallel_for(".".join(map(str, (*name, count, "task"))), task, tasks, threads, *(x.pointer for x in arrays))

    return routine(module, (*name, count), element, len(sizes) + 1, write, parallel=tasks > 1)


def eigh(module: Module, dtype: DTypeLike, count: int, n: int, lower: bool) -> NativeRoutine:
    """`(a, values, vectors, statuses)`."""

    def one(a: Array, values: Array, vectors: Array, work: Array, integers: Array) -> IrValue:
        status = call_lapack("syevd", a.element, "V", "UL"[lower], n, a, n, values, work, _WORK, integers, 8 * LARGEST)
        with a.function.loop(0, n * n) as entry:
            vectors[entry] = a[entry]
        return status

    return _batched(module, ("eigh", n, lower), dtype, count, [n * n, n, n * n], one)


def svd(module: Module, dtype: DTypeLike, count: int, m: int, n: int, full: bool) -> NativeRoutine:
    """`(a, u, s, vh, statuses)`."""
    columns, rows = (m, n) if full else (min(m, n),) * 2

    def one(a: Array, u: Array, s: Array, vh: Array, work: Array, integers: Array) -> IrValue:
        return call_lapack("gesdd", a.element, "SA"[full], m, n, a, m, s, u, m, vh, rows, work, _WORK, integers)

    return _batched(module, ("svd", m, n, full), dtype, count, [m * n, m * columns, min(m, n), rows * n], one)
