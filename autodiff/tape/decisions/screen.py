"""Where each op that decides is looked at, as the function runs."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from autodiff.tape.data import Data
from autodiff.tape.decisions.decision import Decision, Kind, Lookup, as_numbers, decided, unrecorded
from autodiff.tape.decisions.margins import (
    CLOSED,
    NEGLIGIBLE,
    THIN,
    Margins,
    first_example,
    is_fine_lookup,
    is_guarded,
    sample,
    window,
)
from autodiff.tape.records import WIDTH, Records
from autodiff.tensor.batched import Batched
from autodiff.tensor.deciding import COMPARING_OPS, ORDERINGS, Test, Tolerance
from gradients import Op
from gradients.base.arithmetic import astype, greater
from gradients.base.reductions import all_of, any_of
from gradients.base.selection import kink
from gradients.errors import PINNED_SITE, Site, line_of, user_site
from gradients.op import Params
from gradients.traced import Operand

MANY_DIGITS = 1e5
"""Rounding a number this large keeps five digits, which is done to make a key rather than a step."""
_FEW = 64
_TRUTH_TESTS = frozenset({np.logical_and, np.logical_or, np.logical_xor, np.logical_not})
_ROUNDINGS = frozenset({np.floor, np.ceil, np.trunc, np.rint, np.floor_divide})
SIGNS: dict[object, int] = {np.sign: 0, np.signbit: 0, np.heaviside: 0, np.copysign: 1}
SELECTING = frozenset({np.maximum, np.minimum, np.fmax, np.fmin, *SIGNS})
"""What is recorded, and yet chooses a side: by a sign, or as `maximum(r, 1e-15)` does."""


def tests_truth(op: Op, params: Params) -> bool:
    """Whether `op` asks if its operands are zero."""
    if op is astype:
        return np.dtype(params["dtype"]).kind == "b"
    return op.evaluate in _TRUTH_TESTS or op is any_of or op is all_of


class Decisions:
    """The decisions of one recording that pass the screen."""

    __slots__ = ("allowance", "closed", "comparisons", "detached", "estimated", "found", "lines", "loops", "searches")

    def __init__(self) -> None:
        self.found: list[Decision] = []
        self.lines: dict[object, Margins] = {}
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

    def note(self, op: Op, parents: Sequence[int], operands: Sequence[Data], params: Params) -> None:
        """Screen an op whose result jumps. Those of a sweep, and the comparisons of our composites, are our own."""
        is_asked = isinstance(pinned := PINNED_SITE.get(), Test)
        if not is_asked and (pinned or op in COMPARING_OPS) or (numbers := as_numbers(operands)) is None:
            return
        if op in COMPARING_OPS:
            self.compared(op, parents, numbers[0], numbers[1], user_site(3))
        elif op.evaluate in SIGNS:
            self.selected(op, parents, numbers)
        elif tests_truth(op, params):
            for parent, x in zip(parents, numbers):
                if parent:
                    self._tied(Kind.EQUALITY, (parent, 0), x, 0.0, user_site(3))
        elif op.evaluate in _ROUNDINGS or op is astype:
            self.rounded(np.trunc if op is astype else op.evaluate, parents, numbers)
        elif is_asked and is_fine_lookup(op, first_example(unrecorded(operands[0])), params):
            self._add(Kind.LOOKUP, Lookup(op, params), parents, list(map(unrecorded, operands)), user_site(3))

    def tested_for_nan(self, parent: int, value: Data) -> None:
        """A NaN that is replaced may be a `0 / 0`, which is no NaN nearby: `np.nan_to_num(np.sin(x) / x)`."""
        pinned = PINNED_SITE.get()
        for x in as_numbers([value]) or () if pinned is None or isinstance(pinned, Test) else ():
            self._add(Kind.TIE, np.isnan, (parent,), (x,), user_site(3), np.isnan(x))

    def compared(self, op: Op, parents: Sequence[int], x: Data, y: Operand, site: Site | None) -> None:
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

    def _line(self, site: Site | None) -> Margins:
        key = site and (id(site[0]), site[1])  # A code object hashes all that it holds.
        return self.lines.get(key) or self.lines.setdefault(key, Margins(site))

    def _ordered_scalars(self, op: Op, parents: Sequence[int], x: Data, y: Data, site: Site | None) -> None:
        left, right = float(x), float(y)
        margin = abs(left - right)
        line = self._line(site)
        if left == right:
            self._add(Kind.TIE, np.equal, parents, (x, y), site)
        elif is_guarded(parents, left, right) or (type(site) is Tolerance and left < right):
            self.found.append(decided(Kind.GUARD, op.evaluate, parents, (x, y), site)._replace(noise=line.noise))
            line.residual = max(line.residual, min(abs(left), abs(right)))
        if line.closes_in(margin):
            line.walls.append(decided(Kind.SEARCH, op.evaluate, parents, (x, y), site)._replace(noise=line.noise))

    def _ordered_arrays(self, op: Op, parents: Sequence[int], x: Data, y: Data, site: Site | None) -> None:
        shape, count = self._tied(Kind.TIE, parents, x, y, site), len(self.found)
        if not (size := math.prod(shape)):
            return
        (a, b, c), (d, e, f) = sample(x, shape, size), sample(y, shape, size)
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
            wall = decided(Kind.SEARCH, op.evaluate, parents, (x, y), site, shape, entries)
            line.walls.append(wall._replace(noise=line.noise))

    def _fenced(
        self,
        test: Callable[..., Data],
        parents: Sequence[int],
        operands: Sequence[Data],
        value: Data,
        bound: Operand,
        site: Site | None,
    ) -> None:
        centre, width = window(bound)
        if width:
            self._add(Kind.GUARD, test, parents, operands, site, abs(value - centre if centre else value) < width)

    def _tied(self, kind: Kind, parents: Sequence[int], x: Data, y: Operand, site: Site | None) -> tuple[int, ...]:
        same = x == y
        if np.count_nonzero(same) if same.shape else same:
            self._add(kind, np.equal, parents, (x, y), site, same)
        return same.shape

    def _add(
        self,
        kind: Kind,
        test: Callable[..., Data],
        parents: Sequence[int],
        operands: Sequence[Operand],
        site: Site | None,
        at: Data | bool = True,
    ) -> None:
        """Keep a decision for the entries where `at` holds, if there are any."""
        if type(at) is not np.ndarray or not at.shape:
            if at:
                self.found.append(decided(kind, test, parents, operands, site))
        elif np.count_nonzero(at):
            self.found.append(decided(kind, test, parents, operands, site, at.shape, np.flatnonzero(at)))

    def rounded(self, how: Callable[..., Data], parents: Sequence[int], operands: Sequence[Operand]) -> None:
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

    def added(self, parents: Sequence[int], operands: Sequence[Operand]) -> None:
        """Screen a sum, in case it is `0 + 1e-12`."""
        constant = operands[at := 1 if parents[0] else 0]
        if not parents[at] and isinstance(constant, float) and 0.0 < constant <= NEGLIGIBLE and not PINNED_SITE.get():
            for x in as_numbers([operands[1 - at]]) or ():
                if type(unrecorded(operands[1 - at])) is Batched:
                    self._add(Kind.OFFSET, _is_below, (parents[1 - at], 0), (x, constant), user_site(3), x == 0)
                elif x.size and not x.flat[x.size // 3] and not x.any():  # A few zeros are a diagonal or a padding.
                    self._add(Kind.OFFSET, _is_below, (parents[1 - at], 0), (x, constant), user_site(3))

    def wall_in(self, kind: Kind, parent: int, value: Data, site: Site | None) -> None:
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

    def selected(self, op: Op, parents: Sequence[int], operands: Sequence[Data], site: Site | None = None) -> None:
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
            line.end_run(CLOSED // 2)
        groups = [*self.searches, *(walls for line in self.lines.values() for walls in line.searches)]
        guards: dict[object, list[Decision]] = {}
        for decision in self.found:
            if decision.kind is Kind.GUARD:  # As in `-eps < x < eps`.
                guards.setdefault((max(decision.parents), np.shape(decision.outcome)), []).append(decision)
            else:
                groups.append([decision])
        return [*groups, *guards.values()]

    def _on_line_of(self, site: Site | None) -> tuple[list[Margins], bool]:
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


def _is_whole(x: Data) -> Data:
    return x == np.ceil(x)


def _is_below(x: Data, bound: float) -> Data:
    return abs(x) < bound


NAN_TESTS = frozenset({np.isnan, np.isfinite})
