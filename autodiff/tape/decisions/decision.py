"""One decision that has passed the screen, in a form that can be made again at another point."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from autodiff.tape.data import Data
from autodiff.tensor.batched import Batched
from autodiff.tensor.deciding import Tolerance
from autodiff.tensor.value import PLAIN, Layer, innermost
from gradients import Op, Spec, Traced
from gradients.errors import Site
from gradients.families.batching import align
from gradients.op import Params
from gradients.traced import Operand, shape_of

STEADY = 0.05
"""A bound that varies is a tolerance only if it changes by less than this nearby, as a running minimum does not."""


class Kind(enum.Enum):
    TIE = "compared values that are exactly equal"
    EQUALITY = "tested for equality, which held"
    GUARD = "found a value within a tiny tolerance"
    OFFSET = "added a tiny constant to zero"
    SEARCH = "closed in on a number by comparisons"
    LOOKUP = "picked one entry of a fine grid"
    ROUNDING = "rounded a value to many digits"
    KEY = "used an exact equality that held, or a number's text as a key"


class Decision(NamedTuple):
    """`test(*operands)` gave `outcome`. An operand is a record's index in `parents`, or else one of `constants`.

    With `entries`, the operands are broadcast to `shape`, and only those flat entries count.
    """

    kind: Kind
    test: Callable[..., Data]
    parents: Sequence[int]
    constants: Sequence[Operand | None]
    outcome: Data
    site: Site | None
    shape: tuple[int, ...] = ()
    entries: np.ndarray | None = None
    noise: float = 0.0  # A comparison that changes its outcome by no more than this margin has not flipped.
    bound: np.ndarray | None = None  # A guard's, if it varies.

    def pick(self, x: Data) -> Data:
        return x if self.entries is None else _picked(x, self.shape, self.entries)

    def flips(self, known: dict[int, Data]) -> np.ndarray:
        """Where the outcome differs, given other values for the parents."""
        there = [known[parent] for parent in self.parents if parent]
        supply = iter(there if type(self.test) is Lookup else as_numbers(there) or ())
        operands: list[Operand] = [
            self.pick(next(supply)) if parent else x for parent, x in zip(self.parents, self.constants)
        ]
        flips = self.test(*operands) != self.outcome
        if self.bound is not None:
            flips &= abs(np.minimum(*map(abs, operands)) - self.bound) <= STEADY * self.bound
        return np.atleast_1d(flips & ~(abs(operands[0] - operands[1]) <= self.noise) if self.noise else flips)

    @property
    def holds_throughout(self) -> bool:
        """Whether this is as good as a branch on an exact value. A mask that is only partly true is a selection."""
        whole = self.entries is None or len(self.entries) == math.prod(self.shape)
        return self.kind is Kind.KEY or (self.kind is Kind.EQUALITY and whole)


def unrecorded(x: object) -> Any:
    """`x` with no layer but its batches."""
    if type(x) is Batched:
        return Batched(unrecorded(x.data), x.level)
    return unrecorded(x.data) if isinstance(x, Layer) else x


def as_numbers(values: Sequence[Data]) -> Sequence[Any] | None:
    """Plain operands that broadcast as `values` do, with their batches in front. None for the nodes of a graph."""
    if PLAIN.issuperset(map(type, values)):
        return values
    values = list(map(unrecorded, values))
    while level := max((x.level for x in values if type(x) is Batched), default=0):
        mapped = tuple(type(x) is Batched and x.level == level for x in values)
        values = align([x.data if type(x) is Batched and flag else x for x, flag in zip(values, mapped)], mapped)
    return None if any(isinstance(x, (Traced, Spec)) for x in values) else values


def decided(
    kind: Kind,
    test: Callable[..., Data],
    parents: Sequence[int],
    operands: Sequence[Data],
    site: Site | None,
    shape: tuple[int, ...] = (),
    entries: np.ndarray | None = None,
) -> Decision:
    picked = operands if entries is None else [_picked(x, shape, entries) for x in operands]
    constants = [None if at else x.copy() if type(x) is np.ndarray else x for at, x in zip(parents, picked)]
    with np.errstate(all="ignore"):
        is_free = kind is Kind.GUARD and len(parents) == 2 and all(parents) and type(site) is not Tolerance
        bound = np.maximum(*map(abs, picked)) if is_free else None
        return Decision(kind, test, parents, constants, test(*picked), site, shape, entries, bound=bound)


def _picked(x: Data, shape: tuple[int, ...], entries: np.ndarray) -> Data:
    if not shape_of(x):
        return x
    return (x if x.shape == shape else np.broadcast_to(x, shape))[np.unravel_index(entries, shape)]


@dataclass
class Lookup:
    """A test that is no elementwise op, and so gets its operands with their batches as they are."""

    op: Op
    params: Params

    def __call__(self, *operands: Data) -> Data:
        return innermost(self.op(*operands, **self.params))
