"""LU factors of `shift * I - scale * J` for the implicit methods, in a band that may be the whole matrix.

LAPACK's banded routines make a BLAS call for each column, which costs more than the arithmetic in a narrow band.
A number here is a tuple of its parts: one if it is real, and two if it is complex.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from autodiff.compiler.native.assembler import IrValue, IrVariable, at_most, where
from autodiff.solvers.machine.language import Vector, View, is_set, subroutine

Number = Sequence[Any]
LANES = 4


def _times(x: Number, y: Number) -> Number:
    return [x[0] * y[0]] if len(x) == 1 else [x[0] * y[0] - x[1] * y[1], x[0] * y[1] + x[1] * y[0]]


def _inverse(x: Number) -> Number:
    if len(x) == 1:
        return [1 / x[0]]
    size = abs(x[0]) + abs(x[1])  # So that the squares neither overflow nor vanish.
    a, b = x[0] / size, x[1] / size
    divisor = (a * a + b * b) * size
    return [a / divisor, -b / divisor]


def _get(planes: Sequence[Vector], at: IrValue) -> Number:
    return [plane[at] for plane in planes]


def _put(planes: Sequence[Vector], at: IrValue, x: Number) -> None:
    for plane, part in zip(planes, x):
        plane[at] = part


def _swap(planes: Sequence[Vector], one: IrValue, other: IrValue) -> None:
    x, y = _get(planes, one), _get(planes, other)
    _put(planes, one, y)
    _put(planes, other, x)


def _factors(band: View, parts: int) -> tuple[list[Vector], Any]:
    planes = band.factors.after(band.offset).rows(3, band.storage)
    return (planes[:1], band.pivots) if parts == 1 else (planes[1:], band.pivots + band.size)


def _factorise(solver: View, shift: Number, scale: IrValue) -> None:
    function, band = solver.function, solver.band
    size, stride, below, above = band.size, band.stride, band.below, band.above
    planes, pivots = _factors(band, len(shift))
    planes[0].after(0 - band.offset).set(0.0, band.storage * len(shift))
    places, values = band.places, band.values
    with function.loop(0, band.nonzeros) as at:
        planes[0][places[at]] = -scale * values[at]
    with function.loop(0, size) as k:
        _put(planes, k * stride + k, [x + y for x, y in zip(_get(planes, k * stride + k), shift)])
    with function.loop(0, size) as k:
        bottom, right, diagonal = at_most(k + below + 1, size), at_most(k + above + 1, size), k * stride + k
        best, largest = IrVariable(k), IrVariable(scale.like(0))
        with function.loop(k, bottom) as i:
            first, *others = map(abs, _get(planes, i * stride + k))
            is_larger = (magnitude := sum(others, first)) > largest.get()
            best.set(where(is_larger, i, best.get()))
            largest.set(where(is_larger, magnitude, largest.get()))
        pivots[k] = best.get()
        with function.when(best.get() > k), function.loop(k, right) as j:
            _swap(planes, k * stride + j, best.get() * stride + j)
        _put(planes, diagonal, inverse := _inverse(_get(planes, diagonal)))
        with function.loop(k + 1, bottom) as i:
            _put(planes, i * stride + k, multiplier := _times(_get(planes, i * stride + k), inverse))
            with function.when(is_set(multiplier[0]) | is_set(multiplier[-1])):
                for plane, change in zip(planes, _times([x.after(diagonal + 1) for x in planes], multiplier)):
                    row = plane.after(i * stride + k + 1)
                    row.set(row - change, right - k - 1)
    solver.nlu += 1


def _substitute(band: View, x: Sequence[Vector], width: int) -> None:
    """Solve in place for `width` right-hand sides, whose entries lie side by side in `x`."""
    function, size, stride, below, above = band.function, band.size, band.stride, band.below, band.above
    planes, pivots = _factors(band, len(x))

    def get(row: IrValue) -> Number:
        return [part.at(row * width, width) for part in x]

    def put(row: IrValue, number: Number) -> None:
        for part, value in zip(x, number):
            (part.array + row * width).store(value)

    def factor(row: IrValue, column: IrValue) -> Number:
        return [part.splat(width) for part in _get(planes, row * stride + column)]

    with function.loop(0, size) as k:
        with function.when((pivot := pivots[k]) > k):
            mine, other = get(k), get(pivot)
            put(k, other)
            put(pivot, mine)
        known = get(k)
        with function.loop(k + 1, at_most(k + below + 1, size)) as i:
            put(i, [a - b for a, b in zip(get(i), _times(factor(i, k), known))])
    with function.loop(0, size) as done:
        k = size - 1 - done
        rest, right = list(map(IrVariable, get(k))), at_most(k + above + 1, size)
        with function.loop(1, right - k) as back:  # From the right, as the nearest unknown was found last.
            for part, term in zip(rest, _times(factor(k, right - back), get(right - back))):
                part.set(part.get() - term)
        put(k, _times([part.get() for part in rest], factor(k, k)))


def _solve(solver: View, sides: Sequence[Vector]) -> None:
    function, band = solver.function, solver.band
    size, order, blocks = band.size, band.order, solver.active // band.size
    for is_one in function.either(blocks.equals(1)):
        width = 1 if is_one else LANES
        x = band.scratch.rows(len(sides), size * width)
        with function.loop(0, blocks, width) as first:
            starts = [at_most(first + lane, blocks - 1) * size for lane in range(width)]  # Spare lanes repeat the last.
            with function.loop(0, size) as k:
                for lane, start in enumerate(starts):
                    _put(x, k * width + lane, _get(sides, start + order[k]))
            _substitute(band, x, width)
            with function.loop(0, size) as k:
                for lane, start in enumerate(starts):
                    _put(sides, start + order[k], _get(x, k * width + lane))


@subroutine
def factorise_real(solver: View, shift: IrValue, scale: IrValue) -> None:
    _factorise(solver, [shift], scale)


@subroutine
def factorise_complex(solver: View, real: IrValue, imaginary: IrValue) -> None:
    _factorise(solver, [real, imaginary], real.like(1))


@subroutine
def solve_real(solver: View, side: Vector) -> None:
    """In place, for each block of the active unknowns."""
    _solve(solver, [side])


@subroutine
def solve_complex(solver: View, real: Vector, imaginary: Vector) -> None:
    _solve(solver, [real, imaginary])
