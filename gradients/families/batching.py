"""Lining up operands whose batch is axis 0 with operands that have none."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from gradients.op import Flags
from gradients.traced import shape_of


def example_shape(x: Any, is_mapped: bool) -> tuple[int, ...]:
    return shape_of(x)[is_mapped:]


def with_batch(x: Any, is_mapped: bool, size: int) -> Any:
    """`x` with a batch axis, which repeats it if it had none."""
    return x if is_mapped else np.broadcast_to(x, (size, *shape_of(x)))


def raise_rank(x: Any, rank: int) -> Any:
    """Insert axes after the batch axis of `x` until each example has `rank` of them."""
    missing = rank + 1 - len(x.shape)
    return x.reshape((x.shape[0], *(1,) * missing, *x.shape[1:])) if missing > 0 else x


def align(operands: Sequence[Any], mapped: Flags, cores: Sequence[int] = ()) -> list[Any]:
    """Operands that broadcast with the batch as axis 0. The last `cores[i]` axes of each take no part."""
    cores = cores or [0] * len(operands)
    rank = max([len(shape_of(x)) - is_mapped - core for x, is_mapped, core in zip(operands, mapped, cores)])
    return [raise_rank(x, rank + core) if is_mapped else x for x, is_mapped, core in zip(operands, mapped, cores)]
