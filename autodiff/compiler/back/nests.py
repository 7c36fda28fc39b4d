"""A scheduled nest as loops. Each expression goes in the outermost loop that can compute it.

A sum stays in registers across all the loops inside the last one that picks its entry. The vector loop has a plain
body for its interior and a masked one for its edges and tail.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from autodiff.compiler.back.evaluation import Computed, Evaluation
from autodiff.compiler.back.memory import Memory
from autodiff.compiler.back.polling import LONG_STEP, Polling
from autodiff.compiler.back.scalars import Scalars
from autodiff.compiler.back.transfers import MemoryLanes, read, write, write_fields
from autodiff.compiler.front.algebra import neutral
from autodiff.compiler.front.terms import BOOL
from autodiff.compiler.middle.costs import cycles_of, transposed_loops, work
from autodiff.compiler.middle.expressions import OVER_PARTS, Expr, just, variables_of
from autodiff.compiler.middle.gates import gate_of
from autodiff.compiler.middle.program import Nest, Statement
from autodiff.compiler.middle.rows import loaded_rows, stored_rows, stride_along
from autodiff.compiler.native.assembler import Type
from autodiff.compiler.native.transposition import transposer
from autodiff.compiler.native.writer import constant_of, type_of, vector_of

DEAREST_REPEATED_BODY = 60  # cycles; in a longer body the masks are lost in the noise
FEWEST_PLAIN_PASSES, LONGEST_UNROLLED_BODY = 4, 24
LONGEST_CHAIN = 12  # of plain additions, as in NumPy's pairwise sum; a longer one is cut into thirds of this


class LoopSpan(NamedTuple):
    """The part of a loop that one tile covers. It has `size` values, unless it is the last."""

    start: int | str
    stop: int | str
    size: int


def _holds(condition: Expr, position: int) -> bool:
    affine, low, high = condition.data
    return low <= affine.terms[0][1] * position < high


def _interior(variable: Expr, conditions: list[Expr]) -> range:
    """The longest run of the variable's values over which none of the conditions changes."""
    edges = {0, variable.extent}
    for affine, low, high in (condition.data for condition in conditions):
        factor = affine.terms[0][1]
        edges.update(-(-bound // factor) if factor > 0 else bound // factor + 1 for bound in (low, high))
    ordered = sorted(edge for edge in edges if 0 <= edge <= variable.extent)
    return max((range(*pair) for pair in zip(ordered, ordered[1:])), key=len)


class NestWriter:
    def __init__(
        self,
        nest: Nest,
        memory: Memory,
        scalars: Scalars,
        tile: Mapping[Expr, LoopSpan],
        hot: bool,
        polling: Polling | None = None,
    ) -> None:
        self.nest, self.memory, self.out, self.scalars, self.tile = nest, memory, memory.out, scalars, tile
        self.polling, self.gate = polling, gate_of(nest)
        self.order, self.vector, self.width, self.jammed, self.copies = nest.schedule
        self.levels: list[list[Expr]] = [[] for _ in range(len(self.order) + 1)]
        for expr in nest.exprs:
            self.levels[self.level(expr.variables)].append(expr)
        self.picking = [variables_of(statement.at) for statement in nest.statements]
        # The level at which each statement goes to memory, and the accumulators that it uses below that level.
        self.flushes = [
            self.level(picking) if statement.combine else len(self.order)
            for statement, picking in zip(nest.statements, self.picking)
        ]
        self.sums: dict[int, list[str]] = {}
        self.errors: dict[int, list[str]] = {}
        start = Evaluation(memory, scalars, nest.schedule, nest.forward, hot)
        if nest.limited:
            start.compute(self.levels[0])
            stops = {x: self.out.least(start.get(x.args[0]).text, x.extent) for x in nest.limited}
            self.tile = {**tile, **{x: LoopSpan(0, stop, x.extent) for x, stop in stops.items()}}
        self.cut, self.block = self.longest_chains()
        start.rows, self.rows = loaded_rows(nest, self.vector, self.width), stored_rows(nest, self.vector, self.width)
        if self.order:
            for access in nest.accesses:
                if access.buffer not in memory.registers or any(affine.terms for affine in access.at or ()):
                    start.base(access.buffer.root)
        if loops := transposed_loops(nest):
            self.transpose(*loops, start)
        else:
            self.body(0, start)

    def transpose(self, along_source: Expr, along_target: Expr, state: Evaluation) -> None:
        out, ((buffer, at, value, _, _),) = self.out, self.nest.statements
        with ExitStack() as loops:
            for variable in self.order:
                start, stop, _ = self.span(variable)
                is_inner = variable in (along_source, along_target)
                state = state.inside(variable, str(start) if is_inner else loops.enter_context(out.loop(start, stop)))
            ends = (value.data, along_target), ((buffer, at), along_source)
            pointers = [f"ptr {state.place(array, index, 0).pointer}" for (array, index), _ in ends]
            steps = [f"i64 {stride_along(array.address(index), loop)}" for (array, index), loop in ends]
            spans = [self.span(loop) for _, loop in ends]
            sizes = [f"i64 {out.let(f'sub i64 {span.stop}, {span.start}')}" for span in spans]
            symbol = transposer(self.memory.library, Type.of(buffer.dtype))
            out.do(f"call void {symbol}({', '.join(pointers + steps + sizes)})")

    def level(self, variables: frozenset[Expr]) -> int:
        return max([self.order.index(x) + 1 for x in variables], default=0)

    def cycles(self, level: int) -> float:
        """About how long one pass of the body at this level takes."""
        shares = [self.step(x) / x.extent for x in self.order[:level]]
        return work(self.nest) * math.prod(shares + [self.span(x).size / x.extent for x in self.order[level:]])

    def body(self, level: int, state: Evaluation) -> None:
        state.compute(self.levels[level])
        copies = state.schedule.copies
        if level == len(self.order):
            for position, statement in enumerate(self.nest.statements):
                if row := self.rows.get(position):
                    for number in range(copies if row[0] == position else 0):
                        values = {at: state.text(self.nest.statements[x].value, number, True) for at, x in row.items()}
                        place = state.place(statement.buffer, statement.at, number)
                        write_fields(self.out, self.memory.library, place, values, bool(statement.combine))
                elif self.flushes[position] < level:
                    for number in range(copies):
                        self.accumulate(position, statement, number, state)
                elif self.jammed in self.picking[position] or copies == 1:
                    for number in range(copies):
                        self.flush(statement, state.get(statement.value, number), number, state)
                else:
                    total = state.text(statement.value, 0, self.width > 1)
                    for number in range(1, copies):
                        total = self.including(statement, total, number, state)
                    self.flush(statement, Computed(total, self.width > 1), 0, state)
            return
        if self.polling and level and self.cycles(level - 1) > LONG_STEP:
            self.polling.spend(self.cycles(level))
        held = [(at, each) for at, each in enumerate(self.nest.statements) if self.flushes[at] == level]
        for position, statement in held:
            type, start = type_of(statement.value.dtype, self.width), self.neutral(statement)
            self.sums[position] = [self.out.slot(type, start) for _ in state.copies(self.picking[position])]
            if self.is_blocked(position):
                self.errors[position] = [self.out.slot(type, start) for _ in self.sums[position]]
        if self.order[level] is self.nest.serial:
            first = next(expr.args[0] for expr in self.nest.exprs if expr.op == "previous")
            type, start = type_of(first.dtype, self.width), state.text(first, 0, self.width > 1)
            state.previous = [self.out.slot(type, start) for _ in range(copies)]
        self.loop(level, state)
        for position, statement in held:
            type, errors = type_of(statement.value.dtype, self.width), self.errors.pop(position, None)
            for number, slot in enumerate(self.sums[position]):
                total = self.out.let(f"load {type}, ptr {slot}")
                total = self.corrected(type, total, errors[number]) if errors else total
                self.flush(statement, Computed(total, self.width > 1), number, state)

    def neutral(self, statement: Statement) -> str:
        assert statement.combine
        return constant_of(neutral(statement.combine, statement.value.dtype), statement.value.dtype, self.width)

    def loop(self, level: int, state: Evaluation) -> None:
        variable = self.order[level]
        span, step = self.span(variable), self.step(variable)
        starts = range(0, span.size, step)
        with ExitStack() as stack:
            start, stop = span.start, span.stop
            if variable.args:
                stack.enter_context(self.out.when(self.out.let(f"icmp sgt i64 {stop}, 0")))
            if is_cut := level == self.cut and self.errors:
                start, limit = stack.enter_context(self.out.loop(start, stop, self.block)), stop
                stop = self.out.least(self.out.let(f"add i64 {start}, {self.block}"), limit)
                stack.enter_context(self.partial_sums())
            if self.gate and variable is self.gate.along:
                self.gated_loop(level, state, start, stop)
            elif variable is not self.vector:
                self.scalar_loop(level, state, start, stop)
            elif len(starts) == 1:
                self.vector_pass(level, state, str(start), span)
            elif not is_cut and self.is_unrolled(variable, len(starts)):
                for position in starts:
                    self.vector_pass(level, state, str(position), span)
            else:
                self.vector_pass(level, state, stack.enter_context(self.out.loop(start, stop, step)), span)

    def scalar_loop(self, level: int, state: Evaluation, start: int | str, stop: int | str) -> None:
        out, variable = self.out, self.order[level]
        step = self.step(variable)
        if step == 1 or (variable.extent % step == self.span(variable).size % step == 0 and not variable.args):
            with out.loop(start, stop, step) as position:
                self.body(level + 1, state.inside(variable, position))
            return
        rest = out.let(f"urem i64 {out.let(f'sub i64 {stop}, {start}')}, {step}")
        middle = out.let(f"sub i64 {stop}, {rest}")
        for first, last, copies in [(start, middle, step), (middle, stop, 1)]:
            with out.loop(first, last, copies) as position:
                inner = state.inside(variable, position)
                inner.schedule = inner.schedule._replace(copies=copies)
                self.body(level + 1, inner)

    def gated_loop(self, level: int, state: Evaluation, start: int | str, stop: int | str) -> None:
        """Reads the mask a word of bits at a time, and runs the body for each bit that is set."""
        assert self.gate
        out, library, variable = self.out, self.memory.library, self.order[level]
        buffer, index = self.gate.mask.data
        width = min(64, max(8, 1 << (self.span(variable).size - 1).bit_length()))
        with out.loop(start, stop, width) as first:
            pointer = state.inside(variable, first).place(buffer, index, 0).pointer
            left, word = out.let(f"sub i64 {stop}, {first}"), out.slot(f"i{width}")
            for is_whole in out.either(out.let(f"icmp sge i64 {left}, {width}")):
                mask = None
                if not is_whole:
                    count = out.splat("i8", out.let(f"trunc i64 {left} to i8"), width)
                    mask = out.let(f"icmp slt <{width} x i8> {vector_of('i8', range(width))}, {count}")
                flags = read(out, library, MemoryLanes(pointer, BOOL, width, mask=mask))
                out.do(f"store i{width} {out.let(f'bitcast <{width} x i1> {flags} to i{width}')}, ptr {word}")
            out.enter(top := out.name("b"))
            bits = out.let(f"load i{width}, ptr {word}")
            with out.when(out.let(f"icmp ne i{width} {bits}, 0")):
                rest = out.let(f"and i{width} {bits}, {out.let(f'sub i{width} {bits}, 1')}")
                out.do(f"store i{width} {rest}, ptr {word}")
                wide = out.let(f"zext i{width} {bits} to i64") if width < 64 else bits
                lane = out.let(
                    f"call i64 {library.declare('declare i64 @llvm.cttz.i64(i64, i1)')}(i64 {wide}, i1 true)"
                )
                inner = state.inside(variable, out.let(f"add i64 {first}, {lane}"))
                inner.values[self.gate.mask, 0] = Computed("true")
                self.body(level + 1, inner)
                out.branch("true", top)

    def span(self, variable: Expr) -> LoopSpan:
        return self.tile.get(variable) or LoopSpan(0, variable.extent, variable.extent)

    def step(self, variable: Expr) -> int:
        return self.width if variable is self.vector else self.copies if variable is self.jammed else 1

    def is_unrolled(self, variable: Expr, passes: int) -> bool:
        short = passes <= FEWEST_PLAIN_PASSES and passes * len(self.levels[-1]) <= LONGEST_UNROLLED_BODY
        return short and variable is self.order[-1] and variable not in self.tile

    def longest_chains(self) -> tuple[int, int]:
        """The loop that is cut into blocks, so that no sum adds a long chain of terms, and the size of a block."""
        if self.gate:  # Few terms are not zero.
            return -1, 0
        sums = [loops for each, loops in zip(self.nest.statements, self.picking) if each.is_rounded_sum]
        chain = self.copies if any(self.jammed not in loops for loops in sums) else 1
        for level, variable in reversed(list(enumerate(self.order))):
            step = self.step(variable)
            passes = -(-self.span(variable).size // step)
            longest = 3 if variable.data[1] == OVER_PARTS else LONGEST_CHAIN  # parts have had their chain already
            if chain * passes > longest and passes > 1:
                return level, step * max(1, longest // 3 // chain)
            chain *= passes
        return -1, 0

    def is_blocked(self, position: int) -> bool:
        return self.flushes[position] <= self.cut and self.nest.statements[position].is_rounded_sum

    @contextmanager
    def partial_sums(self) -> Iterator[None]:
        """Within the block, sums start from zero. They join the totals at its end, and what that rounds off is kept."""
        out, totals = self.out, {position: self.sums[position] for position in self.errors}
        types = {position: type_of(self.nest.statements[position].value.dtype, self.width) for position in totals}
        for position, slots in totals.items():
            self.sums[position] = [out.slot(types[position], "zeroinitializer") for _ in slots]
        yield
        for position, type in types.items():
            for trio in zip(totals[position], self.errors[position], self.sums[position]):
                before, error, part = (out.let(f"load {type}, ptr {slot}") for slot in trio)
                after = out.let(f"fadd {type} {before}, {part}")
                lost = out.let(f"fsub {type} {part}, {out.let(f'fsub {type} {after}, {before}')}")
                out.do(f"store {type} {after}, ptr {trio[0]}")
                out.do(f"store {type} {out.let(f'fadd {type} {error}, {lost}')}, ptr {trio[1]}")
        self.sums.update(totals)

    def corrected(self, type: str, total: str, slot: str) -> str:
        """An infinite total has no meaningful error."""
        out = self.out
        better = out.let(f"fadd {type} {total}, {out.let(f'load {type}, ptr {slot}')}")
        is_nan = out.let(f"fcmp uno {type} {better}, {better}")
        return out.let(f"select {type_of(BOOL, self.width)} {is_nan}, {type} {total}, {type} {better}")

    def is_whole(self, variable: Expr, span: LoopSpan) -> bool:
        return variable.extent % self.width == span.size % self.width == 0 and not variable.args

    def vector_pass(self, level: int, state: Evaluation, position: str, span: LoopSpan) -> None:
        variable, out = self.order[level], self.out
        conditions = [x for x in self.nest.exprs if x.op == "within" and x.args == (variable,)]
        interior, whole = _interior(variable, conditions), self.is_whole(variable, span)
        whole |= position.isdigit() and int(position) + self.width <= variable.extent and variable not in self.tile
        cycles = sum(cycles_of(expr) for expr in self.nest.exprs if variable in expr.variables)
        long = min(len(interior), span.size * (1 if conditions else self.width)) >= FEWEST_PLAIN_PASSES * self.width
        sides = [False]
        if (conditions or not whole) and long and cycles * self.copies <= DEAREST_REPEATED_BODY:
            end = out.let(f"add i64 {position}, {self.width}")
            inside = out.let(f"icmp sle i64 {end}, {span.stop}")
            for test in (
                (f"sge i64 {position}, {interior.start}", f"sle i64 {end}, {interior.stop}") if conditions else ()
            ):
                inside = out.let(f"and i1 {inside}, {out.let(f'icmp {test}')}")
            sides = out.either(inside)  # type: ignore[assignment]
        for plain in sides:
            inner = state.inside(variable, position)
            if plain:
                inner.values.update(
                    {(x, 0): Computed(constant_of(_holds(x, interior.start), BOOL)) for x in conditions}
                )
            elif not whole:
                lanes, dtype = inner.integer(just(variable), 0, narrow=True)
                stop = str(span.stop)
                stop = out.let(f"trunc i64 {stop} to i32") if dtype.itemsize == 4 else stop
                limit = inner.widened(Computed(stop), dtype)
                inner.mask = out.let(f"icmp slt {type_of(dtype, self.width)} {lanes.text}, {limit}")
                inner.may_overrun = variable not in self.tile or (span.size % self.width == 0 and not variable.args)
            self.body(level + 1, inner)

    def combined(self, statement: Statement, width: int, x: str, y: str) -> str:
        assert statement.combine
        dtype = statement.value.dtype
        return self.scalars.apply(self.out, statement.combine, dtype, dtype, width, (x, y), True)

    def including(self, statement: Statement, total: str, number: int, state: Evaluation) -> str:
        value, wide = statement.value, self.width > 1
        if statement.combine == "add" and value.op in ("multiply", "product") and value.dtype.kind == "f":
            factors = [state.text(factor, number, wide) for factor in value.args]
            return self.scalars.apply(self.out, "fma", value.dtype, value.dtype, self.width, (*factors, total), True)
        return self.combined(statement, self.width, state.text(value, number, wide), total)

    def accumulate(self, position: int, statement: Statement, number: int, state: Evaluation) -> None:
        slots, type = self.sums[position], type_of(statement.value.dtype, self.width)
        slot = slots[number % len(slots)]
        before = self.out.let(f"load {type}, ptr {slot}")
        after = self.including(statement, before, number, state)
        if state.mask and self.vector in self.order[self.flushes[position] :]:
            after = self.out.let(f"select {type_of(BOOL, self.width)} {state.mask}, {type} {after}, {type} {before}")
        self.out.do(f"store {type} {after}, ptr {slot}")

    def flush(self, statement: Statement, value: Computed, number: int, state: Evaluation) -> None:
        out, library, dtype, mask = self.out, self.memory.library, statement.value.dtype, state.mask
        if statement.buffer in self.memory.registers:
            self.memory.registers[statement.buffer][statement.at] = value.text
            return
        place, x = state.place(statement.buffer, statement.at, number), state.widened(value, dtype, self.width > 1)
        if self.nest.serial:
            out.do(f"store {type_of(dtype, self.width)} {x}, ptr {state.previous[number]}")
        if statement.combine and place.width < self.width:
            if mask:
                type = type_of(dtype, self.width)
                x = out.let(f"select {type_of(BOOL, self.width)} {mask}, {type} {x}, {type} {self.neutral(statement)}")
            x = self.scalars.across_lanes(out, statement.combine, dtype, self.width, x)
        if place.offsets:
            self.scatter(statement, place, x)
            return
        if statement.combine and not statement.fresh:
            x = self.combined(statement, place.width, read(out, library, place), x)
        write(out, library, place, x)

    def scatter(self, statement: Statement, place: MemoryLanes, x: str) -> None:
        """Accumulate lane by lane, as two lanes may have one target."""
        out, library, width = self.out, self.memory.library, self.width
        values, offsets = out.slot(type_of(place.stored, width)), out.slot(f"<{width} x i64>", place.offsets)
        write(out, library, MemoryLanes(values, place.dtype, width), x)
        count: int | str = width
        if place.mask:
            bits = out.let(f"bitcast <{width} x i1> {place.mask} to i{width}")
            bits = out.let(f"zext i{width} {bits} to i64") if width < 64 else bits
            count = out.let(f"call i64 {library.declare('declare i64 @llvm.ctpop.i64(i64)')}(i64 {bits})")
        with out.loop(0, count) as lane:
            type = type_of(place.stored)
            offset = out.let(f"load i64, ptr {out.offset(offsets, lane, 'i64')}")
            source, target = (
                MemoryLanes(out.offset(*pair, type), place.dtype) for pair in [(values, lane), (place.pointer, offset)]
            )
            write(
                out,
                library,
                target,
                self.combined(statement, 1, read(out, library, target), read(out, library, source)),
            )
