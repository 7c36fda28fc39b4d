"""What the numerics see: a real scalar function of a flat real vector, and a claim about its gradient.

Points are rounded to the precision of their entries before use, and every displacement is the one actually
taken. Away from `x`, an exception or a non-finite value means only that the step was too long.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

Array = np.ndarray[Any, Any]


class Precision(NamedTuple):
    """What can be asked of a floating-point format."""

    eps: float
    goal: float  # Relative resolution sought for each entry.
    enough: float  # Resolution accepted when noise or curvature stands in the way of `goal`.
    slack: float  # Relative error that a right claim may have.
    negligible: float  # An error this far below the largest entry is not worth doubting.
    stride: int  # Halvings of the step per move down.


DOUBLE = Precision(2.0**-52, 1e-6, 1e-3, 1e-6, 1e-9, 7)
SINGLE = Precision(2.0**-23, 1e-3, 1e-2, 1e-5, 1e-5, 4)
HALF = Precision(2.0**-10, 3e-2, 4e-2, 1e-2, 1e-2, 2)


def precision_of(bits: int) -> Precision:
    return DOUBLE if bits >= 53 else SINGLE if bits >= 24 else HALF


def norm(values: Array) -> float:
    """The Euclidean norm, without overflow or underflow."""
    largest = float(np.abs(values).max(initial=0.0))
    return largest * math.sqrt(np.square(values / largest).sum()) if 0 < largest < np.inf else largest


def median(values: Array) -> float:
    """The upper median. `np.median` would import `numpy.ma`, which takes longer than a small check."""
    return float(np.partition(values, len(values) // 2)[len(values) // 2])


def round_to(values: Array, bits: Array | int) -> Array:
    fraction, exponent = np.frexp(values)
    return np.ldexp(np.rint(np.ldexp(fraction, bits)), exponent - bits)


class Problem:
    """`change(p)` is f(p) - f(x), `claim(p)` the claimed gradient, and `magnitude` the size at which f rounds.

    `beside` is the size of other slopes that were computed along with the claim, and whose rounding it may carry.
    """

    def __init__(
        self,
        change: Callable[[Array], float],
        claim: Callable[[Array], Array],
        x: Array,
        *,
        claimed: Array,
        magnitude: float,
        bits: Array,
        output_bits: int,
        rng: np.random.Generator,
        beside: float = 0.0,
    ) -> None:
        self._change, self._claim = change, claim
        self.x, self.claimed, self.magnitude, self.bits, self.rng = x, claimed, magnitude, bits, rng
        self.g = np.where(np.isfinite(claimed), claimed, 0.0)
        self.length = np.maximum(np.abs(x), 1.0)
        self.spacing = np.ldexp(np.abs(x), 1 - bits)
        self._narrow = bool(np.any(bits < 53))
        self.precision = precision_of(min(int(bits.min()), output_bits))
        # A claim computed in float32 shows in its digits, whatever dtype it is returned in.
        single = np.array_equal(round_to(self.g, 24), self.g) and not np.array_equal(round_to(self.g, 16), self.g)
        self.claim_precision = max(self.precision, SINGLE if single else DOUBLE)
        sizes = np.abs(self.g) * self.length
        # A steep entry near a pole cannot move by its length, so it must not set the scale for the others.
        self.largest = min(float(sizes.max()), max(magnitude, norm(self.g * x)) or np.inf)
        self.typical = min(median(sizes[sizes > 0]), self.largest) if sizes.any() else 0.0
        self.size = np.where(self.g == 0, self.typical / self.length, np.abs(self.g))  # To judge each error by.
        self.beside = beside
        self.evaluations = 0
        self.variation = 0.0  # The largest change in f seen so far.
        self.jump = 0.0  # The highest jump found in f that a solver or a rounding may have left.
        self.scans = 0  # How many searches for such jumps have been made.
        self.quantum_measured = False

    def displacement(self, indices: Array, step: Array) -> Array:
        """The step nearest to `step` that the entries can take exactly, in both directions."""
        start = np.abs(self.x[indices])
        end = start + np.abs(step)
        return np.copysign((round_to(end, self.bits[indices]) if self._narrow else end) - start, step)

    def moved(self, indices: Array, step: Array) -> Array:
        point = self.x.copy()
        point[indices] += self.displacement(indices, step)
        return round_to(point, self.bits) if self._narrow else point

    def residual(self, indices: Array, step: Array) -> tuple[float, float]:
        """f(p) - f(x) - g.(p - x), and f(p) - f(x)."""
        point = self.moved(indices, step)
        self.evaluations += 1
        try:
            change = self._change(point)
        except Exception:
            return np.nan, np.nan
        if not np.isfinite(change):
            return np.nan, np.nan
        self.variation = max(self.variation, abs(change))
        return change - float((self.g * (point - self.x)).sum()), change

    def claim_change(self, indices: Array, step: Array) -> Array:
        """How the claim for these entries changes with the step; zero where it has no finite value."""
        try:
            change = self._claim(self.moved(indices, step))[indices] - self.g[indices]
        except Exception:
            return np.zeros(len(indices))
        return np.where(np.isfinite(change), change, 0.0)

    def rounding(self, indices: Array) -> float:
        """The least noise in f when these entries move: its own rounding, and that of the entries inside it."""
        rounding = self.precision.eps / 2 * max(self.magnitude, norm(self.g[indices] * self.x[indices]))
        return max(rounding, self.jump / 3)

    def note_jump(self, height: float) -> None:
        if height < 1e-3 * max(self.magnitude, self.largest):  # A higher one is a step that f is meant to have.
            self.jump = max(self.jump, height)

    def slack(self, indices: Array) -> Array:
        """The error that each entry of a right claim may have."""
        cancellation = 16 * self.claim_precision.eps * max(self.typical, self.beside) / self.length[indices]
        return self.claim_precision.slack * np.abs(self.g[indices]) + cancellation

    def signs(self, count: int) -> Array:
        """Random factors of either sign, none of them small, so that no two errors cancel by design."""
        return self.rng.choice([-1.0, 1.0], count) * self.rng.uniform(0.5, 1.0, count)
