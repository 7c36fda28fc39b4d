"""The derivative of the function, where that of the path which ran is another.

    def sinc(x): return 1.0 + x if x == 0 else ...     the record has the slope of the special case
    the same call at x + h, x + 2h, x + 4h ...         the neighbours have that of the formula
    their limit at h = 0                               replaces the record, if the value is continuous

The tape screens the user's decisions (`tape.decisions`) and replays them nearby (`tape.replay`). Only if they confine
the path is the function called again (`neighbours`), in a way that leaves no trace (`reachable`, `capture.repeats`).
Then `verdict` keeps the record, mends it, or refuses. A second derivative that meets a kink takes the same way.

A limit is a sum of the neighbours' own results, so a transform around this one differentiates it like any other.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

from autodiff.transforms.recorded import Derive, RecordedCall
from gradients import NaNGradientError


def _verdict() -> ModuleType:
    """Most programs have no decision that passes the screen, and need not load the rest."""
    return importlib.import_module("autodiff.transforms.decisions.verdict")


def derivative(call: RecordedCall, derive: Derive) -> list[Any]:
    """`derive(call)`, which is a flat list of derivatives, or its limit where that is the right one."""
    try:
        record = derive(call)
    except NaNGradientError as error:
        if not error.at_kink or (limit := _verdict().limit_at_kink(call, derive)) is None:
            raise
        return limit
    if not call.is_screened or (blend := _verdict().review(call, derive, record)) is None:
        return record
    return blend.mend(record, [sample.leaves for sample in blend.samples])


def is_confined(call: RecordedCall) -> bool:
    """Whether the path of `call` holds only in a tiny region, so that each order of derivative needs a review."""
    return call.is_screened and bool(_verdict().walls_of(call))


def pullback_of(call: RecordedCall) -> Callable[[list[Any]], list[Any]]:
    """`call.flat_gradients`, mended if need be. The neighbours are called now, while the function's state is fresh."""
    if not call.is_screened or (blend := _verdict().review(call, None, None)) is None:
        return call.flat_gradients
    return lambda seeds: blend.mend(call.flat_gradients(seeds), [x.call.flat_gradients(seeds) for x in blend.samples])


def second_derivative(
    call: RecordedCall, in_one_level: Callable[[RecordedCall], Any], in_two: Callable[[], Any]
) -> Any:
    """`in_one_level(call)`, unless the point is special. Then each order needs a review, as a transform of its own."""
    if call.is_screened and (repeated := _verdict().repeat_if_confined(call, in_two)) is not None:
        return repeated
    try:
        return in_one_level(call)
    except NaNGradientError as error:
        if not error.at_kink or (repeated := _verdict().repeat(call, in_two)) is None:
            raise
        return repeated
