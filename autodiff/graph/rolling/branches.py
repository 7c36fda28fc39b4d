"""Branches on traced values inside a `for` loop, once both sides have been seen.

Any pass may take either side on a later call, so each side has to be known for passes in which it did not run. It is
if the plain state is the same at every head, every read of an earlier pass is plainly the read of one variable, and
counters serve only to index traced arrays, so that those indices count evenly too. Otherwise the outcomes stay guards.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from itertools import islice
from typing import Any

from autodiff.graph.leaves import constant, guard
from autodiff.graph.node import Node
from autodiff.graph.rolling.code import is_resumable
from autodiff.graph.rolling.heads import Heads, Row, Unknown
from autodiff.graph.rolling.passes import KEYED, Pass, same_value
from autodiff.graph.rolling.splice import Splicer
from autodiff.graph.rolling.template import BranchTemplate, rolled
from autodiff.graph.rolling.wiring import INTEGER, Column, Register, operand_dtype, turn_of
from gradients import Spec
from gradients.traced import spec_of

MOST_PATHS = 16


def roll_branches(splicer: Splicer, heads: Heads, cuts: list[int], bodies: list[list[Node]]) -> list[Node] | None:
    """The nodes for a `for` loop that ran to its end, or None if its branches have to stay guards."""
    first = min(heads.heads)
    if heads.loop is None or len(bodies) - first < 2 or len({tuple(map(turn_of, body)) for body in bodies[first:]}) < 2:
        return None
    passes = [splicer.forms.split(body) for body in bodies[first:]]
    try:
        _check_counters(heads, first, splicer.nodes[cuts[first] : cuts[-1]])
        loop = _Paths(heads, first, passes).splice(splicer, cuts[-1])
    except Unknown:
        return None
    return [node for body in bodies[:first] for node in body] + loop


def _check_counters(heads: Heads, first: int, nodes: list[Node]) -> None:
    """Each use of a counter must be a subscript that was seen to index a traced array."""
    counters = heads.counters(first)
    if counters is None or heads.loop is None:
        raise Unknown
    sites = {node.site for node in nodes if node.op in KEYED and node.site}
    traced = {(code.co_filename, next(islice(code.co_positions(), offset // 2, None))) for code, offset in sites}
    for name in counters:
        places = heads.code.subscripts(name, heads.loop)
        if places is None or any((heads.code.code.co_filename, place) not in traced for place in places):
            raise Unknown


class _Paths:
    """The passes as a tree of paths, which fork at guards. Times count passes from the first that is rolled."""

    def __init__(self, heads: Heads, first: int, passes: list[Pass]) -> None:
        self.passes = passes
        self.heads = [heads.heads[first + time] for time in range(len(passes) + 1)]
        self.made = {node: (time, step) for time, one in enumerate(passes) for step, node in enumerate(one.nodes)}
        self.scanned: dict[Any, Column] = {}
        self.fixed: list[Column] = []
        self.variants: list[tuple[Any, ...]] = []
        # Variables that are equal at every head are equal after any path, and share a register.
        histories = list(zip(*[head.nodes for head in self.heads]))
        shared: dict[tuple[int, ...], Register] = {}
        self.histories: dict[Register, tuple[Node, ...]] = {}
        self.logs: dict[Register, int] = {}
        for place, history in enumerate(histories):
            lengths = [head.logs.get(place, 0) for head in self.heads]
            if any(x is not history[0] for x in history) or len(set(lengths)) > 1:
                register = shared.setdefault(tuple(map(id, history)), Register(spec_of(history[0]), {}, history[0]))
                self.histories[register] = history
                if len(set(lengths)) > 1:
                    self._add_log(register, lengths)
        self.holders: list[dict[Node, set[Register]]] = [defaultdict(set) for _ in self.heads]
        for register, history in self.histories.items():
            for holders, node in zip(self.holders, history):
                holders[node].add(register)
        self._fork(list(range(len(passes))), 0, [], ())

    def _add_log(self, register: Register, lengths: list[int]) -> None:
        """Every pass must append one item, which only it could have made."""
        own = all(self.made.get(x, (None,))[0] == time for time, x in enumerate(self.histories[register][1:]))
        if lengths != list(range(lengths[0], lengths[0] + len(lengths))) or not own:
            raise Unknown
        self.logs.setdefault(register, len(self.logs))

    def _fork(self, times: list[int], step: int, sources: list[Any], turns: tuple[tuple[int, bool], ...]) -> None:
        """Follow these passes, which are alike before `step`, to their next fork or their end."""
        passes = [self.passes[time] for time in times]
        form, forms = passes[0].form, {one.form for one in passes}
        while step < len(form.steps):
            if any(other.signature[step : step + 1] != form.signature[step : step + 1] for other in forms):
                raise Unknown
            slots = [~reference for reference in form.steps[step].references if reference < 0]
            if form.steps[step].op is guard and len({turn_of(one.nodes[step]) for one in passes}) > 1:
                return self._split(times, step, sources + [self._source(times, slot) for slot in slots[:-1]], turns)
            sources = sources + [self._source(times, slot) for slot in slots]
            step += 1
        if len(forms) > 1 or len(self.variants) == MOST_PATHS:
            raise Unknown
        results = {x: self._result(times, history) for x, history in self.histories.items()}
        self.variants.append((form, sources, [*results.values(), *map(results.get, self.logs)], turns))
        return None

    def _split(self, times: list[int], step: int, sources: list[Any], turns: tuple[tuple[int, bool], ...]) -> None:
        site = self.passes[times[0]].nodes[step].site
        if site is None or is_resumable(site[0]):  # A generator has state that no head shows.
            raise Unknown
        if not turns:
            self._check_targets(step)
        unread = self._fixed(Spec((), INTEGER), 0)
        for side in (True, False):
            taken = [time for time in times if turn_of(self.passes[time].nodes[step]) is side]
            if not taken:
                raise Unknown
            self._fork(taken, step + 1, [*sources, unread], (*turns, (step, side)))

    def _check_targets(self, fork: int) -> None:
        """The loop's own variables must be counters, or come from ops that every pass runs alike."""
        for name in self.heads[0].targets:
            values = [head.targets[name] for head in self.heads[1:]]
            if all(type(x) is Row and x.parent == values[0].parent for x in values):
                known = len({after.index - before.index for before, after in zip(values, values[1:])}) == 1
            elif all(type(x) is Node for x in values):
                step = self.made.get(values[0], (0, fork))[1]
                known = step < fork and all(self.made.get(x) == (time, step) for time, x in enumerate(values))
            else:
                known = all(type(x) is int for x in values)
            if not known:
                raise Unknown

    def _source(self, times: list[int], slot: int) -> Register | Column:
        column = [self.passes[time].operands[slot] for time in times]
        if type(column[0]) is int:
            return self._position(times, column)
        specs = {Spec(x.shape, operand_dtype(self.passes[time], slot)) for time, x in zip(times, column)}
        if len(specs) > 1:
            raise Unknown
        reader = self.passes[times[0]].form.steps[self.passes[times[0]].form.readers[slot][0]]
        if reader.op is rolled and column[0].op is constant and column[0].dtype.kind in "iu":
            return self._inner_position(times, column, specs.pop())
        return self._variable(times, column, specs.pop())

    def _position(self, times: list[int], column: list[int]) -> Column:
        spec = Spec((), INTEGER)
        if len(times) < len(self.passes):
            if len(times) < 2:
                raise Unknown
            slope = (column[1] - column[0]) // (times[1] - times[0])
            seen, column = column, [column[0] + slope * (time - times[0]) for time in range(len(self.passes))]
            if seen != [column[time] for time in times]:
                raise Unknown
        if len(set(column)) == 1:
            return self._fixed(spec, column[0])
        return self.scanned.setdefault(tuple(column), Column(spec, column))

    def _inner_position(self, times: list[int], column: list[Node], spec: Spec) -> Register | Column:
        """An integer operand of an inner loop, which may be an index that counts."""
        if len(times) < 2:
            raise Unknown
        return self._variable(times, column, spec)

    def _variable(self, times: list[int], column: Sequence[Node], spec: Spec) -> Register | Column:
        """The one thing that these passes can have read, each at its own head."""
        registers = set.intersection(*[self.holders[time].get(x, set()) for time, x in zip(times, column)])
        outside = not any(x in self.made for x in column)
        is_fixed = outside and all(same_value(column[0], x) for x in column)
        if len(registers) + is_fixed == 1:
            return self._fixed(spec, column[0]) if is_fixed else registers.pop()
        if registers or not outside or len(times) < len(self.passes):
            raise Unknown
        return self.scanned.setdefault((*map(id, column), spec), Column(spec, list(column)))

    def _fixed(self, spec: Spec, value: Any) -> Column:
        self.fixed.append(Column(spec, [value]))
        return self.fixed[-1]

    def _result(self, times: list[int], history: tuple[Node, ...]) -> int | Register | Column:
        """What a variable holds after the passes of one path."""
        column = [history[time + 1] for time in times]
        origin, step = self.made.get(column[0], (None, 0))
        if origin != times[0]:
            return self._variable(times, column, spec_of(column[0]))
        if any(self.made.get(x) != (time, step) for time, x in zip(times, column)):
            raise Unknown
        return step

    def splice(self, splicer: Splicer, end: int) -> list[Node]:
        if any(x not in self.made and splicer.last_read.get(x, 0) >= end for x in self.holders[-1]):
            raise Unknown  # Later code may have read the variable, or what it happened to hold still.
        rows = {x: (stack, time) for log, stack in self.logs.items() for time, x in enumerate(self.histories[log][1:])}
        if len(rows) != len(self.logs) * len(self.passes):
            raise Unknown
        exports: dict[Node, Any] = {}
        for node in (node for node in self.made if splicer.last_read.get(node, 0) >= end):
            holders = self.holders[-1].get(node, set())
            places = [*(holders - set(self.logs)), *([rows[node]] if node in rows else [])]
            if len(places) != 1 or any(x is node for x in self.heads[-1].targets.values()):
                raise Unknown
            exports[node] = places[0]
        stacks = [log.spec for log in self.logs]
        columns = list(self.scanned.values()), self.fixed
        return splicer.splice(
            BranchTemplate, list(self.histories), *columns, self.variants, stacks, len(self.passes), exports, end
        )
