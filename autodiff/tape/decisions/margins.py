"""What the margins of comparisons say: whether one is a guard, and whether a run of them is a search."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from autodiff.tape.data import Data
from autodiff.tape.decisions.decision import Decision
from autodiff.tensor.batched import Batched
from autodiff.tensor.value import innermost
from gradients import Op
from gradients.base.reductions import argmax, argmin
from gradients.errors import Site
from gradients.op import Params
from gradients.traced import Operand

THIN = 1e-3
"""A bound this close to a whole number is a tolerance. A wider one marks a piece that the function is meant to have."""
NEGLIGIBLE = 1e-6
"""A margin this small, relative to what is compared, is no chance. A constant this small only keeps a divisor off 0."""
FINE = 10_000
"""The number of entries from which a table stands in for a continuum."""
FADING, CLOSING, CLOSED = 0.8, 1 / 16, 8
"""A line searches if `CLOSED` margins in a row are under `CLOSING` of its recent ones, which fade at that rate.
Half as many will do if they are its last, which chance seldom brings about."""
ROUNDED, MOST_ROUNDED = 1e-11, 1e-9
"""What is left of a line's largest margin once an iteration has converged is rounding: this share, and at most this."""
_FLOATS = float, np.floating


def window(bound: Operand) -> tuple[float, float]:
    """The centre and half-width of what a constant such as `1e-12` or `1 - 1e-9` fences off. The width is else 0."""
    if not issubclass(type(bound), _FLOATS) or not 0 < abs(bound) < 4:
        return 0.0, 0.0
    centre = round(float(bound)) if abs(bound) < 2 else math.copysign(math.pi, bound)
    width = abs(float(bound) - centre)
    return centre, width if width <= THIN else 0.0


class Margins:
    """The margins that one line of code has met, and the comparisons with which it closed in."""

    __slots__ = ("count", "envelope", "largest", "residual", "run", "searches", "site", "walls")

    def __init__(self, site: Site | None) -> None:
        self.site = site
        self.envelope = self.largest = self.residual = 0.0
        self.run = self.count = 0
        self.walls: list[Decision] = []
        self.searches: list[list[Decision]] = []

    @property
    def noise(self) -> float:
        return min(ROUNDED * self.largest, MOST_ROUNDED)

    def closes_in(self, margin: float) -> bool:
        self.count += 1
        if margin > self.largest:
            self.largest = margin
        closing = margin < CLOSING * self.envelope
        self.envelope = max(FADING * self.envelope, margin if margin < math.inf else 0.0)
        if not closing and self.run:
            self.end_run()
        self.run += closing
        return closing

    def end_run(self, least: int = CLOSED) -> None:
        if self.run >= least:
            self.searches.append(self.walls)
        self.run, self.walls = 0, self.walls[-CLOSED:] if self.run < least else []


def is_guarded(parents: Sequence[int], left: float, right: float) -> bool:
    small, large = abs(left), abs(right)
    if small > large or not parents[0] and small == large:
        small, large, left, right, parents = large, small, right, left, parents[::-1]
    if abs(left - right) <= NEGLIGIBLE * large < math.inf:
        return True
    if parents[0] and (large <= THIN or small <= NEGLIGIBLE * large < math.inf):
        return True
    if all(parents) or not abs(left - right) <= 2 * THIN:
        return False
    value, bound = (left, right) if parents[0] else (right, left)
    centre, width = window(bound)
    return abs(value - centre) < width


def sample(x: Data, shape: tuple[int, ...], size: int) -> tuple[Any, Any, Any]:
    """The first, middle and last entries as Python's numbers, whose arithmetic is quick and raises no warning."""
    if type(x) is not np.ndarray:
        return (x.item() if isinstance(x, np.generic) else x,) * 3
    item = (x if x.shape == shape else np.broadcast_to(x, shape)).item
    return item(0), item(size // 2), item(size - 1)


def first_example(x: Data) -> Data:
    return (
        innermost(x)[(0,) * (np.ndim(innermost(x)) - len(x.shape))] if type(x) is Batched and innermost(x).size else x
    )


def is_fine_lookup(op: Op, table: Operand, params: Params) -> bool:
    if op is argmin or op is argmax:
        return table.size > 0 and table.shape[params["axis"][0]] >= FINE and _best_is_close(op, table, params)
    return op.name in ("searchsorted", "digitize") and np.size(table) >= FINE


def _best_is_close(op: Op, table: np.ndarray, params: Params) -> bool:
    """Whether the first row's best entry has neighbours that are nearly as good, as on a fine grid."""
    row = table[tuple(slice(None) if axis in params["axis"] else 0 for axis in range(table.ndim))]
    best = int(np.argmin(row) if op is argmin else np.argmax(row))
    with np.errstate(all="ignore"):
        return 0 < best < len(row) - 1 and bool(np.ptp(row[best - 1 : best + 2]) * FINE < 10 * np.ptp(row))
