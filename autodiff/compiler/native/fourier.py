"""Fourier transforms of many sequences at once, one in each lane of a vector.

A task copies a strip of sequences to its stack, transforms them in place by decimation in frequency, and copies them
out in order. Real and imaginary parts are separate arrays throughout, so the arithmetic needs no shuffles.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from autodiff.compiler.native.assembler import INDEX, POINTER, VOID, Array, IrValue, Module, Type, at_most
from autodiff.compiler.native.tiles import NativeRoutine, blocks, routine
from autodiff.compiler.native.transposition import transposed
from autodiff.compiler.native.workers import parallel_for

LONGEST = 1024  # a strip then takes at most 128 KiB
RADICES = (4, 2, 3, 5, 7, 11, 13)
_PARALLEL_ENTRIES, _TASK_ENTRIES = 2**14, 2**11

Complex = tuple[IrValue, IrValue]


class Side(NamedTuple):
    """The operand or the result: one array for each of its `parts`, holding the first `length` entries of a sequence.

    An array is laid out as (groups, columns, length) if the sequences are `contiguous`, else (groups, length, columns).
    """

    parts: int
    length: int
    contiguous: bool


def radices(n: int) -> list[int]:
    """The factors of `n` that have a butterfly."""
    found = []
    for radix in RADICES:
        while n % radix == 0:
            found.append(radix)
            n //= radix
    return found


def positions(n: int) -> np.ndarray:
    """Where the passes leave each frequency."""
    return np.arange(n, dtype=np.int64).reshape(radices(n)).T.ravel()


def fourier(
    module: Module, dtype: DTypeLike, groups: int, columns: int, n: int, source: Side, target: Side, scale: float
) -> NativeRoutine:
    """`(roots, positions, *source, *target)`, where `roots` has `exp(-2j * pi * k / n)` as pairs of reals.

    What the source lacks is zero, and what the target lacks is dropped.
    """
    element, width = Type.of(dtype), module.host.lanes(dtype)
    vector, strips = Type(element.element, width), blocks(columns, width)
    name = "fourier", groups, columns, n, *source, *target, scale.hex().replace("+", "")
    share = blocks(_TASK_ENTRIES, n * width)

    def call(label: str, write: Callable[..., None], *operands: Array | IrValue | int) -> None:
        function = next(x.function for x in operands if not isinstance(x, int))
        values = [x.pointer if isinstance(x, Array) else function.constant(INDEX, x) for x in operands]

        def typed(*parameters: IrValue) -> None:
            write(width, *(Array(x, element) if x.type == POINTER else x for x in parameters))

        function.call(VOID, module.define(f"fourier.{label}.{vector.suffix}", [x.type for x in values], typed), *values)

    def task(index: IrValue, roots: IrValue, order: IrValue, *pointers: IrValue) -> None:
        function, arrays = index.function, [Array(pointer, element) for pointer in pointers]
        strip = function.allocate(element, 2 * width * width * blocks(n, width))
        with function.loop(index * share, at_most((index + 1) * share, groups * strips)) as number:
            group, left = number // strips, number % strips * width
            count = at_most(columns - left, width)

            def start(array: Array, side: Side) -> tuple[Array | IrValue | int, ...]:
                first = group * (columns * side.length) + left * (side.length if side.contiguous else 1)
                return array + first, side.length, count, columns

            for part in range(2):
                if part < source.parts:
                    copy = _read_across if source.contiguous else _read_down
                    call(copy.__name__, copy, strip + part * width, *start(arrays[part], source))
                with function.loop(source.length * (part < source.parts), n) as row:
                    (strip + (2 * row + part) * width).store(function.constant(vector, 0))
            block = n
            for radix in radices(n):
                call(f"pass{radix}", partial(_pass, radix), strip, roots, block // radix, n // block)
                block //= radix
            for part, array in enumerate(arrays[source.parts :]):
                back = _write_across if target.contiguous else _write_down
                call(
                    back.__name__,
                    back,
                    strip + part * width,
                    order,
                    function.constant(element, scale),
                    *start(array, target),
                )

    def write(*parameters: Any) -> None:
        *arrays, _, threads = parameters
        symbol, tasks = ".".join(map(str, (*name, element, "task"))), blocks(groups * strips, share)
        parallel_for(symbol, task, tasks, threads, *(array.pointer for array in arrays))

    parallel = groups * columns * n >= _PARALLEL_ENTRIES
    return routine(module, name, element, 2 + source.parts + target.parts, write, parallel=parallel)


def _read_down(width: int, strip: Array, x: Array, length: IrValue, count: IrValue, columns: IrValue) -> None:
    mask = x.function.first_lanes(width, count)
    with x.function.loop(0, length) as row:
        (strip + row * (2 * width)).store((x + row * columns).load(width, mask))


def _read_across(width: int, strip: Array, x: Array, length: IrValue, count: IrValue, _: IrValue) -> None:
    starts = [x + at_most(count - 1, lane) * length for lane in range(width)]
    with x.function.loop(0, length, width) as top:
        mask, rows = x.function.first_lanes(width, length - top), strip + top * (2 * width)
        for row, value in enumerate(transposed([(start + top).load(width, mask) for start in starts])):
            (rows + row * 2 * width).store(value)


def _frequency(width: int, strip: Array, order: Array, scale: IrValue, k: IrValue) -> IrValue:
    return (strip + Array(order.pointer, INDEX)[k] * (2 * width)).load(width) * scale


def _write_down(
    width: int,
    strip: Array,
    order: Array,
    scale: IrValue,
    out: Array,
    length: IrValue,
    count: IrValue,
    columns: IrValue,
) -> None:
    mask, scale = out.function.first_lanes(width, count), scale.splat(width)
    with out.function.loop(0, length) as k:
        (out + k * columns).store(_frequency(width, strip, order, scale, k), mask)


def _write_across(
    width: int, strip: Array, order: Array, scale: IrValue, out: Array, length: IrValue, count: IrValue, _: IrValue
) -> None:
    starts, scale = [out + at_most(count - 1, lane) * length for lane in range(width)], scale.splat(width)
    with out.function.loop(0, length, width) as top:
        mask = out.function.first_lanes(width, length - top)
        rows = [_frequency(width, strip, order, scale, at_most(top + k, length - 1)) for k in range(width)]
        # Spare lanes go to the last sequence's place, so it must be written after them.
        for start, value in reversed(list(zip(starts, transposed(rows)))):
            (start + top).store(value, mask)


def _pass(radix: int, width: int, strip: Array, roots: Array, apart: IrValue, turn: IrValue) -> None:
    """Split each block into `radix` transforms of length `apart`. There are `turn` blocks."""
    function, step = strip.function, apart * (2 * width)
    with function.loop(0, turn) as block, function.loop(0, apart) as j:
        first = strip + (block * apart * radix + j) * (2 * width)
        rows = [first + step * k for k in range(radix)]
        found = _butterfly([(row.load(width), (row + width).load(width)) for row in rows])
        for plain in function.either(j.equals(0)):
            for k, (row, (a, b)) in enumerate(zip(rows, found)):
                if k and not plain:
                    root = roots + j * turn * (2 * k)
                    c, d = root[0].splat(width), root[1].splat(width)
                    a, b = a.intrinsic("fmuladd", c, -(b * d)), a.intrinsic("fmuladd", d, b * c)
                row.store(a)
                (row + width).store(b)


def _sum_and_difference(x: Complex, y: Complex) -> tuple[Complex, Complex]:
    return (x[0] + y[0], x[1] + y[1]), (x[0] - y[0], x[1] - y[1])


def _quarter_turns(x: Complex, y: Complex) -> tuple[Complex, Complex]:
    """`x - 1j * y` and `x + 1j * y`."""
    return (x[0] + y[1], x[1] - y[0]), (x[0] - y[1], x[1] + y[0])


def _butterfly(x: list[Complex]) -> list[Complex]:
    """The transform of 2, 4 or an odd number of points."""
    n = len(x)
    if n == 2:
        return [*_sum_and_difference(*x)]
    if n == 4:
        (a, b), (c, d) = _sum_and_difference(x[0], x[2]), _sum_and_difference(x[1], x[3])
        (zero, two), (one, three) = _sum_and_difference(a, c), _quarter_turns(b, d)
        return [zero, one, two, three]
    sums, differences = zip(*(_sum_and_difference(x[j], x[n - j]) for j in range(1, n // 2 + 1)))

    def weighted(total: Complex, terms: tuple[Complex, ...], weights: list[float]) -> Complex:
        for (a, b), weight in zip(terms, weights):
            total = a.intrinsic("fmuladd", weight, total[0]), b.intrinsic("fmuladd", weight, total[1])
        return total

    out, nothing = [weighted(x[0], sums, [1.0] * n)] * n, x[0][0].like(-0.0)
    for k in range(1, n // 2 + 1):
        angles = [2 * math.pi * math.remainder(j * k, n) / n for j in range(1, n // 2 + 1)]
        even = weighted(x[0], sums, [*map(math.cos, angles)])
        out[k], out[n - k] = _quarter_turns(even, weighted((nothing, nothing), differences, [*map(math.sin, angles)]))
    return out
