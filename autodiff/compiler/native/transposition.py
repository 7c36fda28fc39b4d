"""Copies a matrix into its transpose, by square blocks that are turned in registers."""

from collections.abc import Iterator
from functools import partial

from autodiff.compiler.native.assembler import INDEX, POINTER, Array, IrValue, Module, Type, at_most

LARGEST_BLOCK = 8


def transposer(module: Module, element: Type) -> str:
    """A `void(source, target, source step, target step, rows, columns)`, where the shape is the source's."""
    side = min(LARGEST_BLOCK, module.host.vector_bytes * 8 // element.bits)
    return module.define(f"transpose.{element}", [POINTER] * 2 + [INDEX] * 4, partial(_transpose, element, side))


def _transpose(element: Type, side: int, *parameters: IrValue) -> None:
    source, target = (Array(pointer, element) for pointer in parameters[:2])
    source_step, target_step, rows, columns = parameters[2:]
    function = source.function
    for has_blocks in function.either((rows >= side) & (columns >= side)):
        step = side if has_blocks else 1
        with function.loop(0, columns, step) as left, function.loop(0, rows, step) as top:
            # The last block overlaps the one before it.
            i, j = at_most(top, rows - step), at_most(left, columns - step)
            start, end = source + (i * source_step + j), target + (j * target_step + i)
            for at, vector in enumerate(transposed([(start + source_step * at).load(step) for at in range(step)])):
                (end + target_step * at).store(vector)


def exchanges(side: int, width: int) -> Iterator[list[tuple[int, int, list[int]]]]:
    """Rounds of shuffles that transpose each square within `side` vectors: for each, two vectors and the lanes to take.

    The side is a power of two. Each round exchanges one bit of the lane with that bit of the row.
    """
    for bit in (1 << power for power in range(side.bit_length() - 1)):
        low = [width + lane - bit if lane & bit else lane for lane in range(width)]
        high = [lane + bit for lane in low]
        yield [(at & ~bit, at | bit, high if at & bit else low) for at in range(side)]


def transposed(vectors: list[IrValue]) -> list[IrValue]:
    for pairs in exchanges(len(vectors), len(vectors)):
        vectors = [vectors[x].shuffle(lanes, vectors[y]) for x, y, lanes in pairs]
    return vectors
