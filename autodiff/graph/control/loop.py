"""Building the loop that a traced Python loop stands for."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from autodiff.graph.control.fission import build_scan
from autodiff.graph.control.while_loop import repeat
from autodiff.graph.function import Function, replay


def build_loop(
    body: Function, operands: Sequence[Any], carries: int, count: Any, bound: int | None, stops: bool
) -> list[Any]:
    """The final carries of a loop whose `body` takes `(*carries, counter, *fixed)`; `operands` lack the counter.

    `count` is the number of passes, which may be traced or negative, or None for no limit. `bound` is a static limit on
    it. With `stops`, the loop also ends after the pass that makes its first carry nonzero.
    """
    initial, fixed = operands[:carries], operands[carries:]
    if isinstance(count, (int, np.integer)) and not stops:
        length = max(int(count), 0)
        return build_scan(body, [*initial, np.arange(length), *fixed], carries, 1, length)

    def test(counter: Any, *state: Any) -> Any:
        within = np.True_ if count is None else counter < count
        return within & (state[0] == 0) if stops else within

    def step(counter: Any, *state: Any) -> list[Any]:
        return [counter + 1, *replay(body, [*state, counter, *fixed])]

    return list(repeat(test, step, [np.int64(0), *initial])[1:])
