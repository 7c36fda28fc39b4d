"""The screen: which of a run's decisions may have confined its path to a thin region round the point.

A recorded slope is that of the path which ran. It misleads if the point sits exactly on a wall of that path, or is
walled in on both sides. One near wall is chance. The screen looks at margins alone, and keeps few decisions:

    if v > 0               at v = 0              a tie
    if angle < 1e-12       at angle = 0          a guard that holds
    if f(mid) > 0          margins that halve    a search

`replay` then finds out whether they really flip nearby, and `transforms.decisions` what that does to the derivative.
"""

from __future__ import annotations

import enum
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from autodiff.tape.records import WIDTH, Records
from autodiff.tensor.batched import Batched
from autodiff.tensor.deciding import COMPARING_OPS, ORDERINGS, Test, Tolerance
from autodiff.tensor.value import PLAIN, Layer, innermost
from gradients import Op, Spec, Traced
from gradients.base.arithmetic import astype, greater
from gradients.base.reductions import all_of, any_of, argmax, argmin
from gradients.base.selection import kink
from gradients.errors import PINNED_SITE, Site, line_of, user_site
from gradients.families.batching import align
from gradients.traced import shape_of

Numbers = np.ndarray | np.generic | float

THIN = 1e-3
"""A bound this close to a whole number is a tolerance. A wider one marks a piece that the function is meant to have."""
NEGLIGIBLE = 1e-6
"""A margin this small, relative to what is compared, is no chance. A constant this small only keeps a divisor off 0."""
FINE = 10_000
"""The number of entries from which a table stands in for a continuum."""
MANY_DIGITS = 1e5
"""Rounding a number this large keeps five digits, which is done to make a key rather than a step."""
FADING, CLOSING, CLOSED = 0.8, 1 / 16, 4
"""A line searches if `CLOSED` margins in a row are under `CLOSING` of its recent ones, which fade at that rate."""
ROUNDED, MOST_ROUNDED = 1e-11, 1e-9
"""What is left of a line's largest margin once an iteration has converged is rounding: this share, and at most this."""
_FEW = 64
_FLOATS = float, np.floating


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
    test: Callable[..., Any]
    parents: Sequence[int]
    constants: Sequence[Numbers | None]
    outcome: Numbers
    site: Site | None
    shape: tuple[int, ...] = ()
    entries: np.ndarray | None = None
    noise: float = 0.0  # A comparison that changes its outcome by no more than this margin has not flipped.

    def pick(self, x: Any) -> Any:
        return x if self.entries is None else _picked(x, self.shape, self.entries)

    def flips(self, known: dict[int, Any]) -> np.ndarray:
        """Where the outcome differs, given other values for the parents."""
        there = [known[parent] for parent in self.parents if parent]
        supply = iter(there if type(self.test) is _Lookup else as_numbers(there) or ())
        operands = [self.pick(next(supply)) if parent else x for parent, x in zip(self.parents, self.constants)]
        flips = self.test(*operands) != self.outcome
        return np.atleast_1d(flips & ~(abs(operands[0] - operands[1]) <= self.noise) if self.noise else flips)

    @property
    def holds_throughout(self) -> bool:
        """Whether this is as good as a branch on an exact value. A mask that is only partly true is a selection."""
        whole = self.entries is None or len(self.entries) == math.prod(self.shape)
        return self.kind is Kind.KEY or (self.kind is Kind.EQUALITY and whole)


def unrecorded(x: Any) -> Any:
    """`x` with no layer but its batches."""
    if type(x) is Batched:
        return Batched(unrecorded(x.data), x.level)
    return unrecorded(x.data) if isinstance(x, Layer) else x


def as_numbers(values: Sequence[Any]) -> Sequence[Any] | None:
    """Plain operands that broadcast as `values` do, with their batches in front. None for the nodes of a graph."""
    if PLAIN.issuperset(map(type, values)):
        return values
    values = list(map(unrecorded, values))
    while level := max((x.level for x in values if type(x) is Batched), default=0):
        mapped = tuple(type(x) is Batched and x.level == level for x in values)
        values = align([x.data if flag else x for x, flag in zip(values, mapped)], mapped)
    return None if any(isinstance(x, (Traced, Spec)) for x in values) else values


def tests_truth(op: Op, params: dict[str, Any]) -> bool:
    """Whether `op` asks if its operands are zero."""
    if op is astype:
        return np.dtype(params["dtype"]).kind == "b"
    return op.evaluate in _TRUTH_TESTS or op is any_of or op is all_of


def window(bound: object) -> tuple[float, float]:
    """The centre and half-width of what a constant such as `1e-12` or `1 - 1e-9` fences off. The width is else 0."""
    if not issubclass(type(bound), _FLOATS) or not 0 < abs(bound) < 4:
        return 0.0, 0.0
    centre = round(float(bound)) if abs(bound) < 2 else math.copysign(math.pi, bound)
    width = abs(float(bound) - centre)
    return centre, width if width <= THIN else 0.0


class _Line:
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

    def end_run(self) -> None:
        if self.run >= CLOSED:
            self.searches.append(self.walls)
        self.run, self.walls = 0, self.walls[-CLOSED:] if self.run < CLOSED else []


class Decisions:
    """The decisions of one recording that pass the screen."""

    __slots__ = ("allowance", "closed", "comparisons", "detached", "estimated", "found", "lines", "loops", "searches")

    def __init__(self) -> None:
        self.found: list[Decision] = []
        self.lines: dict[object, _Line] = {}
        self.searches: list[list[Decision]] = []
        self.loops: list[int] = []
        """The records of `scan` and its kin, whose bodies hide decisions of their own."""
        self.closed = self.comparisons = 0
        self.estimated = False
        """Whether an inner transform gave a limit for its result, which is less exact than rounding."""
        self.detached = False
        """Whether the user has cut a gradient, so that slopes need not explain values."""
        self.allowance = math.inf
        """How many comparisons may be made: a loop that ends on an equality never ends at another point."""

    def note(self, op: Op, parents: Sequence[int], operands: Sequence[Any], params: dict[str, Any]) -> None:
        """Screen an op whose result jumps. Those of a sweep, and the comparisons of our composites, are our own."""
        is_asked = isinstance(pinned := PINNED_SITE.get(), Test)
        if not is_asked and (pinned or op in COMPARING_OPS) or (numbers := as_numbers(operands)) is None:
            return
        if op in COMPARING_OPS:
            self.compared(op, parents, *numbers, user_site(3))
        elif tests_truth(op, params):
            for parent, x in zip(parents, numbers):
                if parent:
                    self._tied(Kind.EQUALITY, (parent, 0), x, 0.0, user_site(3))
        elif op.evaluate in _ROUNDINGS or op is astype:
            self.rounded(np.trunc if op is astype else op.evaluate, parents, numbers)
        elif is_asked and _is_fine_lookup(op, _first_example(unrecorded(operands[0])), params):
            self._add(Kind.LOOKUP, _Lookup(op, params), parents, list(map(unrecorded, operands)), user_site(3))

    def compared(self, op: Op, parents: Sequence[int], x: Any, y: Any, site: Site | None) -> None:
        self.comparisons += 1
        if self.comparisons > self.allowance:
            raise RuntimeError("The function does not end at this point.")
        if parents[0] == parents[1]:
            return
        if op not in ORDERINGS:
            self._tied(Kind.EQUALITY, parents, x, y, site)
        elif type(x) is np.ndarray or type(y) is np.ndarray:
            self._ordered_arrays(op, parents, x, y, site)
        elif not isinstance(x, (complex, np.complexfloating)) and not isinstance(y, (complex, np.complexfloating)):
            self._ordered_scalars(op, parents, x, y, site)

    def _line(self, site: Site | None) -> _Line:
        key = site and (id(site[0]), site[1])  # A code object hashes all that it holds.
        return self.lines.get(key) or self.lines.setdefault(key, _Line(site))

    def _ordered_scalars(self, op: Op, parents: Sequence[int], x: Any, y: Any, site: Site | None) -> None:
        left, right = float(x), float(y)
        margin = abs(left - right)
        line = self._line(site)
        if left == right:
            self._add(Kind.TIE, np.equal, parents, (x, y), site)
        elif _is_guarded(parents, left, right) or (type(site) is Tolerance and left < right):
            self.found.append(_decision(Kind.GUARD, op.evaluate, parents, (x, y), site)._replace(noise=line.noise))
            line.residual = max(line.residual, min(abs(left), abs(right)))
        if line.closes_in(margin):
            line.walls.append(_decision(Kind.SEARCH, op.evaluate, parents, (x, y), site)._replace(noise=line.noise))

    def _ordered_arrays(self, op: Op, parents: Sequence[int], x: Any, y: Any, site: Site | None) -> None:
        shape, count = self._tied(Kind.TIE, parents, x, y, site), len(self.found)
        if not (size := math.prod(shape)):
            return
        (a, b, c), (d, e, f) = _sample(x, shape, size), _sample(y, shape, size)
        value, bound = (x, y) if parents[0] else (y, x)
        if type(site) is Tolerance:
            self._add(Kind.GUARD, op.evaluate, parents, (x, y), site, op.evaluate(x, y))
        elif type(bound) is not np.ndarray and not (parents[0] and parents[1]):
            if bound:
                self._fenced(op.evaluate, parents, (x, y), value, bound, site)
        elif 0 < abs(a) + abs(d) <= THIN or 0 < abs(b) + abs(e) <= THIN or 0 < abs(c) + abs(f) <= THIN:
            sizes = np.maximum(abs(x), abs(y))
            self._add(Kind.GUARD, op.evaluate, parents, (x, y), site, (sizes <= THIN) & (sizes > 0))
        line = self._line(site)
        line.residual = min(abs(b), abs(e)) if len(self.found) > count else 0.0
        if line.closes_in(sorted((abs(a - d), abs(b - e), abs(c - f)))[1]):
            entries = np.array([0, size // 2, size - 1])
            wall = _decision(Kind.SEARCH, op.evaluate, parents, (x, y), site, shape, entries)
            line.walls.append(wall._replace(noise=line.noise))

    def _fenced(
        self, test: Any, parents: Sequence[int], operands: Sequence[Any], value: Any, bound: Any, site: Site | None
    ) -> None:
        centre, width = window(bound)
        if width:
            self._add(Kind.GUARD, test, parents, operands, site, abs(value - centre if centre else value) < width)

    def _tied(self, kind: Kind, parents: Sequence[int], x: Any, y: Any, site: Site | None) -> tuple[int, ...]:
        same = x == y
        if np.count_nonzero(same) if same.shape else same:
            self._add(kind, np.equal, parents, (x, y), site, same)
        return same.shape

    def _add(
        self, kind: Kind, test: Any, parents: Sequence[int], operands: Sequence[Any], site: Site | None, at: Any = True
    ) -> None:
        """Keep a decision for the entries where `at` holds, if there are any."""
        if type(at) is not np.ndarray or not at.shape:
            if at:
                self.found.append(_decision(kind, test, parents, operands, site))
        elif np.count_nonzero(at):
            self.found.append(_decision(kind, test, parents, operands, site, at.shape, np.flatnonzero(at)))

    def rounded(self, how: Any, parents: Sequence[int], operands: Sequence[Any]) -> None:
        x = operands[0]
        if len(operands) == 2:
            with np.errstate(all="ignore"):
                x = np.divide(*operands)
        if not x.size or x.dtype.kind != "f":
            return
        if how is np.ceil:  # At a whole number it meets `floor`, and leaves no interval to interpolate in.
            self._add(Kind.TIE, _is_whole, parents, operands, user_site(3), _is_whole(x))
        sizes = list(map(abs, x.flat[:: x.size // _FEW + 1].tolist()))
        least = 1 / THIN if how is np.rint and x.size <= _FEW else MANY_DIGITS
        if max(sizes) >= least or (how is not np.floor and not any(sizes)):  # A zero does not show its scale.
            self._add(Kind.ROUNDING, how, parents, operands, user_site(3))

    def added(self, parents: Sequence[int], operands: Sequence[Any]) -> None:
        """Screen a sum, in case it is `0 + 1e-12`."""
        constant = operands[at := 1 if parents[0] else 0]
        if not parents[at] and isinstance(constant, float) and 0.0 < constant <= NEGLIGIBLE and not PINNED_SITE.get():
            for x in as_numbers([operands[1 - at]]) or ():
                if type(unrecorded(operands[1 - at])) is Batched:
                    self._add(Kind.OFFSET, _is_below, (parents[1 - at], 0), (x, constant), user_site(3), x == 0)
                elif x.size and not x.flat[x.size // 3] and not x.any():  # A few zeros are a diagonal or a padding.
                    self._add(Kind.OFFSET, _is_below, (parents[1 - at], 0), (x, constant), user_site(3))

    def wall_in(self, kind: Kind, parent: int, value: Any, site: Site | None) -> None:
        """Note a decision of which nothing is known but that it turns on `value`."""
        if numbers := as_numbers([value]):
            self._add(kind, np.positive, (parent,), numbers, site)

    def close(self, records: Records) -> bool:
        """Once the function has run, screen the short records that select. True if anything has passed."""
        ops = records.cells[::WIDTH]
        if selecting := [op for op in set(ops) if op and op.evaluate in SELECTING]:
            for index in itertools.compress(itertools.count(), map(set(selecting).__contains__, ops)):
                op, first, second, x, y = records.cells[index * WIDTH : index * WIDTH + 5]
                if op.evaluate not in SIGNS and ((first and second) or not window(y if first else x)[1]):
                    continue
                is_of_a_rule = index + 1 < len(ops) and records[index + 1][0] is kink  # The slope of `abs` is a sign.
                if index >= self.closed and not is_of_a_rule:
                    op, parents, operands, _, _, site = records[index]
                    self.selected(op, parents, operands, site)
        self.closed = len(ops)
        return bool(self.found or self.searches or self.lines and self.groups())

    def selected(self, op: Op, parents: Sequence[int], operands: Sequence[Any], site: Site | None = None) -> None:
        if op.evaluate in SIGNS:
            at = SIGNS[op.evaluate]
            if parents[at] and (numbers := as_numbers(operands[at : at + 1])) and numbers[0].dtype.kind == "f":
                self.compared(greater, (parents[at], 0), numbers[0], 0.0, site or user_site(3))
        elif not all(parents) and window(bound := operands[parents.index(0)])[1]:
            for x in as_numbers([operands[1 - parents.index(0)]]) or ():
                self._fenced(np.greater, (max(parents), 0), (x, bound), x, bound, site or user_site(3))

    def adopt(self, group: list[Decision]) -> None:
        if group[0].kind is Kind.SEARCH:
            self.searches.append(group)
        else:
            self.found += group

    def clear(self) -> None:
        self.found, self.lines, self.searches = [], {}, []

    def groups(self) -> list[list[Decision]]:
        """What has passed the screen. The walls of one guard, or of one search, go together."""
        for line in self.lines.values():
            line.end_run()
        groups = [*self.searches, *(walls for line in self.lines.values() for walls in line.searches)]
        guards: dict[object, list[Decision]] = {}
        for decision in self.found:
            if decision.kind is Kind.GUARD:  # As in `-eps < x < eps`.
                guards.setdefault((max(decision.parents), np.shape(decision.outcome)), []).append(decision)
            else:
                groups.append([decision])
        return [*groups, *guards.values()]

    def _on_line_of(self, site: Site | None) -> tuple[list[_Line], bool]:
        """What has been compared on that line of source, where `while` has two tests; and whether a guard failed."""
        lines = [x for x in self.lines.values() if x.site and site and x.site[0] is site[0]]
        lines = [x for x in lines if x.site and site and line_of(x.site) == line_of(site)]
        held = sum(found.kind is Kind.GUARD and any(found.site == x.site for x in lines) for found in self.found)
        return lines, 0 < held < sum(x.count for x in lines)

    def iterates(self, site: Site | None) -> bool:
        """Whether the guard at `site` is a test of convergence, which failed before it held."""
        return self._on_line_of(site)[1]

    def unconverged(self, site: Site | None) -> float:
        """How much of its first residual an iteration that ended at `site` has left. Its slope lacks about as much."""
        lines, iterates = self._on_line_of(site)
        return max(x.residual for x in lines) / (max(x.largest for x in lines) or 1) if iterates else 0.0


def _decision(
    kind: Kind,
    test: Any,
    parents: Sequence[int],
    operands: Sequence[Any],
    site: Site | None,
    shape: tuple[int, ...] = (),
    entries: np.ndarray | None = None,
) -> Decision:
    picked = operands if entries is None else [_picked(x, shape, entries) for x in operands]
    constants = [None if at else x.copy() if type(x) is np.ndarray else x for at, x in zip(parents, picked)]
    with np.errstate(all="ignore"):
        return Decision(kind, test, parents, constants, test(*picked), site, shape, entries)


def _picked(x: Any, shape: tuple[int, ...], entries: np.ndarray) -> Any:
    if not shape_of(x):
        return x
    return (x if x.shape == shape else np.broadcast_to(x, shape))[np.unravel_index(entries, shape)]


def _is_guarded(parents: Sequence[int], left: float, right: float) -> bool:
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


def _sample(x: Any, shape: tuple[int, ...], size: int) -> tuple[Any, Any, Any]:
    """The first, middle and last entries as Python's numbers, whose arithmetic is quick and raises no warning."""
    if type(x) is not np.ndarray:
        return (x.item() if isinstance(x, np.generic) else x,) * 3
    item = (x if x.shape == shape else np.broadcast_to(x, shape)).item
    return item(0), item(size // 2), item(size - 1)


def _is_whole(x: Any) -> Any:
    return x == np.ceil(x)


def _is_below(x: Any, bound: float) -> Any:
    return abs(x) < bound


class _Lookup(NamedTuple):
    op: Op
    params: dict[str, Any]

    def __call__(self, *operands: Any) -> Any:
        return innermost(self.op(*operands, **self.params))


def _first_example(x: Any) -> Any:
    return (
        innermost(x)[(0,) * (np.ndim(innermost(x)) - len(x.shape))] if type(x) is Batched and innermost(x).size else x
    )


def _is_fine_lookup(op: Op, table: Any, params: dict[str, Any]) -> bool:
    if op is argmin or op is argmax:
        return table.size > 0 and table.shape[params["axis"][0]] >= FINE and _best_is_close(op, table, params)
    return op.name in ("searchsorted", "digitize") and np.size(table) >= FINE


def _best_is_close(op: Op, table: np.ndarray, params: dict[str, Any]) -> bool:
    """Whether the first row's best entry has neighbours that are nearly as good, as on a fine grid."""
    row = table[tuple(slice(None) if axis in params["axis"] else 0 for axis in range(table.ndim))]
    best = int(np.argmin(row) if op is argmin else np.argmax(row))
    with np.errstate(all="ignore"):
        return 0 < best < len(row) - 1 and bool(np.ptp(row[best - 1 : best + 2]) * FINE < 10 * np.ptp(row))


_TRUTH_TESTS = frozenset({np.logical_and, np.logical_or, np.logical_xor, np.logical_not})
_ROUNDINGS = frozenset({np.floor, np.ceil, np.trunc, np.rint, np.floor_divide})
SIGNS: dict[object, int] = {np.sign: 0, np.heaviside: 0, np.copysign: 1}
SELECTING = frozenset({np.maximum, np.minimum, np.fmax, np.fmin, *SIGNS})
"""What is recorded, and yet chooses a side: by a sign, or as `maximum(r, 1e-15)` does."""
