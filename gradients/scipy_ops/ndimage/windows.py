"""The windows that `scipy.ndimage`'s filters look through."""

from __future__ import annotations

from collections.abc import Sequence

from gradients.scipy_ops.boundaries import extended
from gradients.traced import Array, Operand, Shape

MODES = ("nearest", "wrap", "reflect", "mirror", "constant", "grid-wrap", "grid-constant")
"""In the order of SciPy's codes for them. To a filter, the last two mean the same as without their prefix."""


def surrounded(x: Array, shape: Shape, origins: Sequence[int], mode: int, fill: Operand) -> Array:
    """`x`, with the margins that a window of `shape` needs."""
    margins = [(size // 2 + origin, (size - 1) // 2 - origin) for size, origin in zip(shape, origins)]
    return extended(x, margins, MODES[mode].removeprefix("grid-"), fill)


def on_axis(value: int, otherwise: int, axis: int, rank: int) -> tuple[int, ...]:
    return tuple(value if at == axis else otherwise for at in range(rank))
