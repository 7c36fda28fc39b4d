"""Chooses each nest's loop order, vector axis and width by a rough count of cycles.

The counts steer speed only. They depend on shapes and on the host's vectors, never on threads or on timings, so a
graph always gets the same code and the same rounding on one machine.
"""

from __future__ import annotations

import math
from collections.abc import Container, Iterator, Mapping
from functools import cache
from typing import NamedTuple

from autodiff.compiler.front.sparse_sums import FEWEST_RIVALS
from autodiff.compiler.front.terms import PythonCall
from autodiff.compiler.middle.expressions import Affine, Expr, Index, variables_of
from autodiff.compiler.middle.gates import gate_of
from autodiff.compiler.middle.program import Block, Buffer, CallStep, FlowStep, Nest, Schedule, Step, Tiles
from autodiff.compiler.middle.rows import WIDEST_SHUFFLED_STRIDE, loaded_rows, stored_rows, stride_along
from autodiff.compiler.native.host import Host, host
from autodiff.compiler.native.library import Library
from autodiff.compiler.native.transposition import LARGEST_BLOCK

SIMPLE, MEMORY, LATENCY, ACROSS_LANES, THROUGH_MEMORY, CALLBACK_CYCLES = 0.35, 0.55, 4, 6, 16, 10_000
CYCLES = {"divide": 5, "sqrt": 9, "quotient": 40, "div": 4, "mod": 5, "maximum": 1, "minimum": 1, "load": MEMORY}
FREE = ("literal", "variable", "index", "task", "tile", "rarely")
MATH_CYCLES, MATH_INSTRUCTIONS, HELPER_INSTRUCTIONS = 12, 40, 40
FOREIGN_CYCLES = 80  # for each lane of a function that C or SciPy computes
ROUTINE_CYCLES = 250  # for the smallest matrix
MATH_WAIT = 5  # cycles lost to a long formula's latency on each pass, however wide
MOST_COPIES, MOST_UNROLLINGS = 8, 24
FEW_SUMS = 32
IN_ROW = 0.3  # the share of its cost that is left to an access made together with its neighbours
LATENCIES = {"divide": 13, "sqrt": 18, "where": 1}
OVERLAPPED = 200  # instructions that a processor has in flight
PACKING, TRANSPOSING = 1.2, 0.7  # cycles for each entry
SMALLEST_TRANSPOSED = 4096  # entries; fewer do not repay compiling the routine
LARGEST_TURNED = 2**18  # entries of a pack that is read only once; more would leave the cache
FIRST_CACHE_BYTES = 32 * 1024


def lanes_of(nest: Nest) -> int:
    """How many of the nest's values fill one register."""
    sizes = [expr.dtype.itemsize for expr in nest.exprs if expr.dtype.kind == "f"]
    return host().vector_bytes // max(sizes, default=8)


@cache
def _cycles(op: str) -> float:
    return 0 if op in FREE else CYCLES.get(op) or (MATH_CYCLES if Library.has_math(op) else SIMPLE)


@cache
def _is_foreign(op: str, target: Host) -> bool:
    return _cycles(op) == MATH_CYCLES and not Library(target).formula(op)


def cycles_of(expr: Expr) -> float:
    return _cycles(expr.op)


def work(nest: Nest) -> float:
    """About how many cycles the nest takes."""
    body = sum(cycles_of(expr) for expr in nest.exprs if expr.variables or not nest.variables)
    body = (body + 2 * MEMORY * len(nest.statements)) / (lanes_of(nest) if nest.variables else 1)
    target = host()
    calls = sum(_is_foreign(expr.op, target) for expr in nest.exprs if expr.variables or not nest.variables)
    return (body + FOREIGN_CYCLES * calls) * math.prod(x.usual_extent for x in nest.variables)


def duration(step: Step | Block) -> float:
    """About how many cycles a step takes."""
    if isinstance(step, (Block, Tiles)):
        return 1 + sum(map(duration, step.steps if isinstance(step, Block) else step.nests))
    if isinstance(step, FlowStep):
        return max(map(duration, step.bodies)) * step.trips
    if isinstance(step, CallStep):
        if isinstance(step.callee, PythonCall):
            return CALLBACK_CYCLES
        count, size = math.prod(step.callee.batch), max(math.prod(x.shape) for x in step.operands + step.results)
        return step.callee.cycles or count * (ROUTINE_CYCLES + (size / max(count, 1)) ** 1.5 / 16)
    return work(step) if isinstance(step, Nest) else 1


def _access_cycles(address: Affine, vector: Expr | None, lanes: int) -> float:
    stride = 0 if vector is None else stride_along(address, vector)
    if stride in (0, 1):
        return MEMORY
    return 1 + abs(stride) if stride is not None and abs(stride) <= WIDEST_SHUFFLED_STRIDE else 2 * lanes


def _contiguous_loop(buffer: Buffer, index: Index) -> Expr | None:
    """The loop that runs along this access, if it is a plain one of floats, and is long enough for a block."""
    terms = buffer.address(index).terms
    if buffer.dtype.kind != "f" or any(x.op != "variable" for x, _ in terms):
        return None
    return next((x for x, factor in terms if factor == 1 and x.extent >= LARGEST_BLOCK), None)


def _loop_of_load(expr: Expr) -> Expr | None:
    return _contiguous_loop(*expr.data) if expr.op == "load" and all(x.op == "variable" for x in expr.args) else None


def transposed_loops(nest: Nest) -> tuple[Expr, Expr] | None:
    """If the nest only copies a large array into its transpose, the loops that run along its source and its target."""
    (buffer, at, value, combine, _), *others = nest.statements
    if others or combine or nest.ordered or nest.limited or not _is_transposable(value) or value in nest.forward:
        return None
    source, target = _loop_of_load(value), _contiguous_loop(buffer, at)
    return (source, target) if source and target and source is not target and target in value.variables else None


def _is_transposable(expr: Expr) -> bool:
    return bool(_loop_of_load(expr)) and math.prod(x.extent for x in expr.variables) >= SMALLEST_TRANSPOSED


def _longest_chain(nest: Nest) -> float:
    """The cycles that one pass of the body takes, however many instructions run at once."""
    ready: dict[Expr, float] = {}
    for expr in nest.exprs:
        if len(expr.variables) == len(nest.variables):
            if expr in nest.forward:
                ready[expr] = ready.get(nest.forward[expr], 0)
            elif expr.dtype.kind == "f" and expr.op != "load":
                own = LATENCIES.get(expr.op, MATH_INSTRUCTIONS if cycles_of(expr) == MATH_CYCLES else 3)
                ready[expr] = own + max((ready.get(arg, 0) for arg in expr.args), default=0)
    return max(ready.values(), default=0)


class Choice(NamedTuple):
    cycles: float
    schedule: Schedule
    packed: list[Expr]  # loads to be copied first to where they are contiguous along the vector axis


class Model:
    """The cost of a nest with one choice of vector axis. One instruction is worth `price` cycles of one run."""

    def __init__(self, nest: Nest, vector: Expr | None, extents: Mapping[Expr, int], price: float, packs: Container):
        self.nest, self.vector, self.extents, self.price = nest, vector, extents, price
        self.lanes = lanes_of(nest)
        self.body: dict[frozenset[Expr], list[float]] = {}  # cycles and instructions, by the loops that they need
        self.streams: list[tuple[frozenset[Expr], Expr]] = []  # large arrays, and the loop that runs along each
        self.packed: list[Expr] = []
        self.packing, self.chain = 0.0, _longest_chain(nest)
        self.rows = loaded_rows(nest, vector, self.lanes)
        self.waiting = MATH_WAIT * sum(
            cycles_of(x) == MATH_CYCLES and len(x.variables) == len(extents) for x in nest.exprs
        )
        for expr in nest.exprs:
            if expr.variables and expr not in nest.forward and expr.op not in FREE:
                cycles = self._load(expr, packs) if expr.op == "load" else cycles_of(expr)
                entry = self.body.setdefault(expr.variables, [0, 0])
                entry[0] += cycles
                entry[1] += MATH_INSTRUCTIONS if cycles == MATH_CYCLES else 1 if cycles < 1 else 4
        rows = stored_rows(nest, vector, self.lanes)
        self.targets = [
            (variables_of(each.at), self._access(each.buffer, each.at) * (IN_ROW / 2 if at in rows else 1), each)
            for at, each in enumerate(nest.statements)
        ]

    def _access(self, buffer: Buffer, index: Index) -> float:
        address = buffer.address(index)
        loops = [(abs(factor), expr.rank, expr) for expr, factor in address.terms if expr.op == "variable"]
        if len(loops) > 1 and buffer.root.nbytes > FIRST_CACHE_BYTES and buffer.root.tiled_axis is None:
            self.streams.append((variables_of(index), min(loops)[2]))
        return _access_cycles(address, self.vector, self.lanes)

    def _load(self, expr: Expr, packs: Container) -> float:
        cycles = _access_cycles(expr.data[0].address(expr.data[1]), self.vector, self.lanes)
        cycles *= (share_in_row := IN_ROW if expr in self.rows else 1)
        if cycles > MEMORY and (expr, self.vector) not in packs:
            # A pack that does not depend on the tile serves all tiles.
            share = math.prod(self.extents[x] / x.usual_extent for x in self.extents if x not in expr.variables)
            size, loops = math.prod(self.extents[x] for x in expr.variables), (_loop_of_load(expr), self.vector)
            is_turned = _is_transposable(expr) and all(x and self.extents[x] >= LARGEST_BLOCK for x in loops)
            packing = (TRANSPOSING if is_turned else PACKING) * share * size + HELPER_INSTRUCTIONS * self.price
            reused = len(expr.variables) < len(self.extents)
            if (
                not (reused or (is_turned and size <= LARGEST_TURNED))
                or packing > cycles * math.prod(self.extents.values()) / self.lanes
            ):
                return self._access(*expr.data) * share_in_row
            self.packing += packing
        if cycles > MEMORY:
            self.packed.append(expr)
            return MEMORY
        return self._access(*expr.data)

    def cycles(self, schedule: Schedule) -> float:
        order, vector, width, jammed, copies = schedule
        depth = {x: at + 1 for at, x in enumerate(order)}
        counts = [-(-self.extents[x] // (width if x is vector else copies if x is jammed else 1)) for x in order]
        registers, last = -(-width // self.lanes), len(order)
        levels, floors = [0.0] * (last + 1), [0.0] * (last + 1)  # cycles of one pass; the least that latency allows

        def level(variables: frozenset[Expr]) -> int:
            return max(map(depth.__getitem__, variables)) if variables else 0

        def times(variables: Container[Expr]) -> int:
            return (registers if vector in variables else 1) * (copies if jammed in variables else 1)

        ragged = vector is not None and (vector.extent % width != 0 or bool(vector.args))
        instructions, held, extra = 0.0, 0, self.packing
        for variables, (cycles, count) in self.body.items():
            levels[level(variables)] += cycles * times(variables)
            instructions += count * times(variables)
        levels[last] += self.waiting
        floors[last] = self.chain * min(1, instructions / OVERLAPPED)  # Only short passes overlap.
        for variables, fastest in self.streams:
            levels[level(variables)] += times(variables) * (level(variables) != depth[fastest])
        for variables, cycles, statement in self.targets:
            at = level(variables)
            instructions += (2 if cycles < 1 else 6) * times(variables)
            levels[at] += (2 + bool(statement.combine)) * cycles * times(variables)
            if not statement.combine:
                continue
            levels[last] += SIMPLE / 2 * registers * copies
            instructions += registers * copies
            if vector is not None and vector not in variables:
                levels[at] += (ACROSS_LANES + registers / 2) * times(variables)
                instructions += 6 * times(variables)
            if at < last:
                held += registers * (copies if jammed in variables else 1)
                # Short chains of additions overlap with the next pass of the enclosing loop.
                chain = LATENCY * (1 if jammed in variables else copies) * min(1, 0.4 + counts[-1] / 64)
                floors[last] = max(floors[last], chain)
            if summed := [depth[x] for x in order[:at] if x not in variables]:
                floors[summed[-1]] = max(floors[summed[-1]], THROUGH_MEMORY)
                # Short rows of masked stores overlap the next row's load, which must then wait for the cache.
                levels[at] += THROUGH_MEMORY * (ragged and vector in variables and self.extents[vector] < width)
                if statement.fresh:
                    extra += math.prod(self.extents[x] for x in variables) / self.lanes
                    instructions += HELPER_INSTRUCTIONS
        floors[last] = max(floors[last], LATENCY * bool(self.nest.serial))
        total = 0.0
        for at in range(last, 0, -1):
            count = counts[at - 1]
            overhead = 1.5 if ragged and order[at - 1] is vector else 0.5
            total = (count > 1) * (2 + count * overhead) + count * max(levels[at] + total, floors[at])
        spills = 1.5 if held > 0.6 * host().registers else 1
        instructions *= 1.7 if ragged else 1
        return (total + levels[0] + extra) * spills + instructions * self.price


def _orders(nest: Nest) -> Iterator[tuple[Expr, ...]]:
    kept = frozenset().union(*(variables_of(each.at) for each in nest.statements if each.combine))
    for innermost in [nest.serial] if nest.serial else reversed(nest.variables):
        outer = [x for x in nest.variables if x is not innermost]
        yield (*outer, innermost)
        if (sums_inside := sorted(outer, key=lambda x: x not in kept)) != outer:
            yield (*sums_inside, innermost)


def choose(nest: Nest, tile: Mapping[Expr, int], price: float, packs: Container = ()) -> Choice:
    """The cheapest way to run `nest`. `tile` shortens a loop, and `packs` has the (load, axis) already packed."""
    if nest.ordered or not nest.variables:
        return Choice(work(nest), Schedule(nest.variables), [])
    extents = {x: tile.get(x, x.usual_extent) for x in nest.variables}
    if transposed_loops(nest):
        return Choice(TRANSPOSING * math.prod(extents.values()), Schedule(nest.variables), [])
    if gate := gate_of(nest):
        outer = sorted(gate.mask.variables, key=lambda x: (x is gate.along, nest.variables.index(x)))
        inner = [x for x in nest.variables if x not in gate.mask.variables]
        vector, width = (inner[-1], lanes_of(nest)) if inner else (None, 1)
        visits = math.prod(extents.values()) / math.prod(x.extent for x in extents) / FEWEST_RIVALS
        return Choice(work(nest) * visits, Schedule((*outer, *inner), vector, width), [])
    orders, options = list(_orders(nest)), []
    if not nest.serial and all(each.is_rounded_sum for each in nest.statements):
        # A few long sums stay in registers, where their rounding errors are kept.
        loops, *others = {variables_of(each.at) for each in nest.statements}
        if not others and math.prod(x.extent for x in loops) <= FEW_SUMS:
            orders = [order for order in orders if set(order[: len(loops)]) == loops] or orders
    for vector in [x for x in reversed(nest.variables) if x is not nest.serial] + [None]:
        model = Model(nest, vector, extents, price, packs)
        widths = (
            [1] if vector is None else [model.lanes * n for n in (1, 2, 4) if model.lanes * n < 2 * extents[vector]]
        )
        for width in widths or [model.lanes]:
            plain = [Schedule(order, vector, width) for order in orders]
            options += [(model.cycles(schedule), schedule, model) for schedule in plain]
    options.sort(key=lambda option: option[0])
    if len(extents) > 1 and (sums := sum(bool(each.combine or nest.serial) for each in nest.statements)):
        # Unrolling hides latency and shares loads, so it can make a winner of a schedule that is well behind.
        for _, schedule, model in [option for option in options[:MOST_UNROLLINGS] if option[0] < 5 * options[0][0]]:
            most = min(MOST_COPIES, host().registers * 5 // 8 // (sums * -(-schedule.width // model.lanes)))
            for jammed in (x for x in schedule.order[:-1] if x is not schedule.vector):
                even = [n for n in range(2, most + 1) if extents[jammed] % n == 0]
                for copies in even[-2:] or [n for n in (4, 2) if n <= min(most, extents[jammed])][:1]:
                    unrolled = schedule._replace(jammed=jammed, copies=copies)
                    options.append((model.cycles(unrolled), unrolled, model))
    cycles, schedule, model = min(options, key=lambda option: option[0])
    return Choice(cycles, schedule, model.packed)
