"""Chooses each nest's loop order, vector axis and width by a rough count of cycles.

The counts steer speed only. They depend on shapes and on the host's vectors, never on threads or on timings, so a
graph always gets the same code and the same rounding on one machine.
"""

from __future__ import annotations

import math
from collections.abc import Container, Iterator, Mapping
from typing import NamedTuple

from autodiff.compiler.middle.expressions import Affine, Expr, Index, variables_of
from autodiff.compiler.middle.program import Buffer, Nest, Schedule
from autodiff.compiler.native.host import host
from autodiff.compiler.native.library import Library

SIMPLE, MEMORY, LATENCY, ACROSS_LANES = 0.35, 0.55, 4, 4
CYCLES = {"divide": 5, "sqrt": 9, "quotient": 40, "div": 4, "mod": 5, "maximum": 1, "minimum": 1}
FREE = ("literal", "variable", "index", "task")
MATH_CYCLES, MATH_INSTRUCTIONS = 12, 30
WIDEST_SHUFFLED_STRIDE = 4
FIRST_CACHE_BYTES = 32 * 1024


def lanes_of(nest: Nest) -> int:
    """How many of the nest's values fill one register."""
    sizes = [expr.dtype.itemsize for expr in nest.exprs if expr.dtype.kind == "f"]
    return host().vector_bytes // max(sizes, default=8)


def cycles_of(expr: Expr) -> float:
    if expr.op in FREE:
        return 0
    return CYCLES.get(expr.op) or (MATH_CYCLES if Library.has_math(expr.op) else SIMPLE)


def work(nest: Nest) -> float:
    """About how many cycles the nest takes."""
    body = sum(cycles_of(expr) for expr in nest.exprs if expr.variables) + len(nest.statements)
    return body * math.prod(x.extent for x in nest.variables) / (lanes_of(nest) if nest.variables else 1)


def stride_along(address: Affine, variable: Expr) -> int | None:
    """None if the address is not linear in the variable."""
    if any(variable in expr.variables and expr is not variable for expr, _ in address.terms):
        return None
    return dict(address.terms).get(variable, 0)


def _access_cycles(address: Affine, vector: Expr | None, lanes: int) -> float:
    stride = 0 if vector is None else stride_along(address, vector)
    if stride in (0, 1):
        return MEMORY
    return 1 + abs(stride) if stride is not None and abs(stride) <= WIDEST_SHUFFLED_STRIDE else 2 * lanes


class Choice(NamedTuple):
    cycles: float
    schedule: Schedule
    packed: list[Expr]  # loads to be copied first to where they are contiguous along the vector axis


class Model:
    """The cost of a nest with one choice of vector axis. `repeats` is how often the nest runs in one call."""

    def __init__(self, nest: Nest, vector: Expr | None, extents: Mapping[Expr, int], repeats: float, packs: Container):
        self.nest, self.vector, self.extents, self.repeats = nest, vector, extents, repeats
        self.lanes = lanes_of(nest)
        self.body: dict[frozenset[Expr], list[float]] = {}  # cycles and instructions, by the loops that they need
        self.streams: list[tuple[frozenset[Expr], Expr]] = []  # large arrays, and the loop that runs along each
        self.packed: list[Expr] = []
        self.packing = 0.0
        for expr in nest.exprs:
            if expr.variables and expr not in nest.forward and expr.op not in FREE:
                cycles = self._load(expr, packs) if expr.op == "load" else cycles_of(expr)
                entry = self.body.setdefault(expr.variables, [0, 0])
                entry[0] += cycles
                entry[1] += MATH_INSTRUCTIONS if cycles == MATH_CYCLES else 1
        self.targets = [
            (variables_of(each.index), self._access(each.buffer, each.index), each) for each in nest.statements
        ]

    def _access(self, buffer: Buffer, index: Index) -> float:
        address = buffer.address(index)
        loops = [(abs(factor), expr.rank, expr) for expr, factor in address.terms if expr.op == "variable"]
        if len(loops) > 1 and buffer.root.nbytes > FIRST_CACHE_BYTES and buffer.root.tiled_axis is None:
            self.streams.append((variables_of(index), min(loops)[2]))
        return _access_cycles(address, self.vector, self.lanes)

    def _load(self, expr: Expr, packs: Container) -> float:
        buffer, index = expr.data
        strided = _access_cycles(buffer.address(index), self.vector, self.lanes) > MEMORY
        if strided and ((expr, self.vector) in packs or len(expr.variables) < len(self.nest.variables)):
            self.packed.append(expr)
            if (expr, self.vector) not in packs:
                once = all(self.extents[x] == x.extent for x in expr.variables)
                self.packing += 1.2 * math.prod(self.extents[x] for x in expr.variables) / (self.repeats if once else 1)
            return MEMORY
        return self._access(buffer, index)

    def cycles(self, schedule: Schedule) -> float:
        order, vector, width, jammed, copies = schedule
        depth = {x: at + 1 for at, x in enumerate(order)}
        registers = -(-width // self.lanes)
        levels, last = [0.0] * (len(order) + 1), len(order)

        def level(variables: frozenset[Expr]) -> int:
            return max([depth[x] for x in variables], default=0)

        def times(variables: Container[Expr]) -> int:
            return (registers if vector in variables else 1) * (copies if jammed in variables else 1)

        instructions, held, latency = 0.0, 0, 0
        for variables, (cycles, count) in self.body.items():
            levels[level(variables)] += cycles * times(variables)
            instructions += count * times(variables)
        for variables, fastest in self.streams:
            levels[level(variables)] += times(variables) * (level(variables) != depth[fastest])
        for variables, cycles, statement in self.targets:
            at = level(variables)
            instructions += 2 * registers * copies
            levels[at] += (2 + bool(statement.combine)) * cycles * times(variables)
            if statement.combine and vector is not None and vector not in variables:
                levels[at] += (ACROSS_LANES + registers / 2) * times(variables)
            if statement.combine and at < last:
                levels[last] += SIMPLE / 2 * registers * copies
                held += registers * (copies if jammed in variables else 1)
                latency = max(latency, LATENCY * (1 if jammed in variables else copies))
        # Short chains of additions overlap with the next pass of the enclosing loop.
        inner = self.extents[order[-1]] / (width if order[-1] is vector else 1)
        levels[last] = max(levels[last], latency * min(1, 0.4 + inner / 64))
        total, trips = levels[0] + self.packing, 1.0
        for at, x in enumerate(order):
            count = -(-self.extents[x] // (width if x is vector else copies if x is jammed else 1))
            total += trips * (count > 1) * (2 + count / 2) + trips * count * levels[at + 1]
            trips *= count
        spills = 1.5 if held > 0.6 * host().registers else 1
        # Longer code takes longer to compile and to fetch.
        return total * spills * (1 + instructions / 1500) + instructions / self.repeats


def _orders(nest: Nest) -> Iterator[tuple[Expr, ...]]:
    kept = frozenset().union(*(variables_of(each.index) for each in nest.statements if each.combine))
    for innermost in reversed(nest.variables):
        outer = [x for x in nest.variables if x is not innermost]
        yield (*outer, innermost)
        if (sums_inside := sorted(outer, key=lambda x: x not in kept)) != outer:
            yield (*sums_inside, innermost)


def choose(nest: Nest, tile: Mapping[Expr, int], repeats: float, packs: Container = ()) -> Choice:
    """The cheapest way to run `nest`. `tile` shortens a loop, and `packs` has the (load, axis) already packed."""
    if nest.ordered or not nest.variables:
        return Choice(work(nest), Schedule(nest.variables), [])
    extents = {x: tile.get(x, x.extent) for x in nest.variables}
    orders, options = list(_orders(nest)), []
    for vector in (*reversed(nest.variables), None):
        model = Model(nest, vector, extents, repeats, packs)
        widths = (
            [1] if vector is None else [model.lanes * n for n in (1, 2, 4) if model.lanes * n < 2 * extents[vector]]
        )
        for width in widths or [model.lanes]:
            plain = [Schedule(order, vector, width) for order in orders]
            options += [(model.cycles(schedule), schedule, model) for schedule in plain]
    if len(extents) > 1 and any(each.combine for each in nest.statements):
        for _, schedule, model in sorted(options, key=lambda option: option[0])[:6]:
            for jammed in schedule.order[:-1]:
                for copies in range(2, 6):
                    if jammed is not schedule.vector and jammed.extent % copies == extents[jammed] % copies == 0:
                        unrolled = schedule._replace(jammed=jammed, copies=copies)
                        options.append((model.cycles(unrolled), unrolled, model))
    cycles, schedule, model = min(options, key=lambda option: option[0])
    return Choice(cycles, schedule, model.packed)
