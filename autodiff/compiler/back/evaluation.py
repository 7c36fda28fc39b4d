"""Expressions as instructions, inside the loops of one nest.

An expression is a vector if it depends on the vector loop, and has one value for each copy of the body if it depends
on the unrolled loop. Every other expression is computed once for all of them.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from autodiff.compiler.back.memory import PADDING, PAGE, Memory
from autodiff.compiler.back.scalars import Scalars
from autodiff.compiler.back.transfers import MemoryLanes, prefetch, read, read_fields
from autodiff.compiler.front.terms import BOOL, INDEX
from autodiff.compiler.middle.expressions import Affine, Expr, Index, just
from autodiff.compiler.middle.program import Buffer, Schedule
from autodiff.compiler.middle.rows import Row
from autodiff.compiler.native.writer import constant_of, type_of, vector_of

UNCACHED_BYTES = 8 << 20
NARROW_INDEX = np.dtype(np.int32)


class Computed(NamedTuple):
    text: str
    wide: bool = False


class Evaluation:
    """What is known at one point of a nest. `mask` marks the lanes inside the vector loop, if some may not be."""

    def __init__(self, memory: Memory, scalars: Scalars, schedule: Schedule, forward: Mapping[Expr, Expr], hot: bool):
        self.memory, self.out, self.scalars = memory, memory.out, scalars
        self.schedule, self.forward, self.hot = schedule, forward, hot
        self.mask: str | None = None
        self.may_overrun = True  # whether the lanes past the loop's end belong to nobody else
        self.previous: list[str] = []  # the slots of a serial loop's running value, one for each copy
        self.loops: dict[Expr, str] = {}
        self.values: dict[tuple[Expr, int], Computed] = {}
        self.known: dict[Any, Any] = {}
        self.rows: Mapping[Expr, Row[Expr]] = {}  # the loads that are made together with their neighbours

    def inside(self, variable: Expr, position: str) -> Evaluation:
        inner = copy.copy(self)
        inner.loops = {**self.loops, variable: position}
        inner.values, inner.known = dict(self.values), dict(self.known)
        return inner

    def copies(self, variables: frozenset[Expr]) -> range:
        return range(self.schedule.copies if self.schedule.jammed in variables else 1)

    def compute(self, exprs: Iterable[Expr]) -> None:
        """Compute expressions whose arguments come before them."""
        for expr in exprs:
            for number in self.copies(expr.variables):
                if expr.op != "variable" and (expr, number) not in self.values:
                    self.values[expr, number] = self._value(expr, number)

    def get(self, expr: Expr, number: int = 0) -> Computed:
        return self.values[expr, number if self.schedule.jammed in expr.variables else 0]

    def text(self, expr: Expr, number: int, wide: bool) -> str:
        return self.widened(self.get(expr, number), expr.dtype, wide)

    def widened(self, value: Computed, dtype: np.dtype, wide: bool = True) -> str:
        if value.wide or not wide:
            return value.text
        key = value.text, dtype
        if key not in self.known:
            self.known[key] = self.out.splat(type_of(dtype), value.text, self.schedule.width)
        return self.known[key]

    def once(self, instruction: str) -> str:
        """A pure instruction, which is not repeated if it has been written already."""
        if instruction not in self.known:
            self.known[instruction] = self.out.let(instruction)
        return self.known[instruction]

    def _value(self, expr: Expr, number: int) -> Computed:
        op, args = expr.op, expr.args
        if op == "literal":
            return Computed(constant_of(expr.data, expr.dtype))
        if op == "load":
            return self.get(self.forward[expr], number) if expr in self.forward else self._load(expr, number)
        if op in ("index", "rarely"):
            return self.get(args[0], number)
        if op == "previous":
            width = self.schedule.width
            return Computed(self.out.let(f"load {type_of(expr.dtype, width)}, ptr {self.previous[number]}"), width > 1)
        if op in ("task", "tile"):
            return Computed(f"%{op}")
        if op == "position":
            return self.integer(expr.data[0], number)[0]
        if op in ("within", "div", "mod"):
            return self._index_function(expr, number)
        values = [self.get(arg, number) for arg in args]
        if op == "where" and values[0].text in ("true", "false"):
            return values[1 if values[0].text == "true" else 2]
        if op == "bitwise_and" and Computed("true") in values:
            return values[values[0].text == "true"]
        wide = any(value.wide for value in values)
        width = self.schedule.width if wide else 1
        texts = [self.widened(value, arg.dtype, wide) for value, arg in zip(values, args)]
        if op == "where":
            type = type_of(expr.dtype, width)
            return Computed(
                self.out.let(f"select {type_of(BOOL, width)} {texts[0]}, {type} {texts[1]}, {type} {texts[2]}"), wide
            )
        return Computed(self.scalars.apply(self.out, op, args[0].dtype, expr.dtype, width, texts, self.hot), wide)

    def split(self, affine: Affine, number: int) -> tuple[str | None, int, int, str | None]:
        """An index as a scalar, a constant, a step from lane to lane, and a vector, which add up to it."""
        scalar, offset, step, vector = None, affine.offset, 0, None
        order, wide = self.schedule.order, type_of(INDEX, self.schedule.width)
        for expr, factor in sorted(affine.terms, key=lambda term: order.index(term[0]) if term[0] in order else -1):
            value = Computed(self.loops[expr]) if expr.op == "variable" else self.get(expr, number)
            offset += factor * number * (expr is self.schedule.jammed)
            step += factor * (expr is self.schedule.vector)
            if value.wide:
                term = self.once(f"mul {wide} {value.text}, splat (i64 {factor})") if factor != 1 else value.text
                vector = self.once(f"add {wide} {vector}, {term}") if vector else term
            elif not value.text.startswith("%"):
                offset += factor * int(value.text)
            else:
                term = self.once(f"mul i64 {value.text}, {factor}") if factor != 1 else value.text
                scalar = self.once(f"add i64 {scalar}, {term}") if scalar else term
        return scalar, offset, step, vector

    def integer(self, affine: Affine, number: int, narrow: bool = False) -> tuple[Computed, np.dtype]:
        """An index in one piece. `narrow` allows lanes of 32 bits, which take half the registers."""
        scalar, offset, step, vector = self.split(affine, number)
        if not step and not vector:
            return Computed(self.once(f"add i64 {scalar}, {offset}") if scalar else str(offset)), INDEX
        dtype = NARROW_INDEX if narrow and not vector and max(map(abs, affine.bounds)) < 2**30 else INDEX
        type = type_of(dtype, self.schedule.width)
        total = vector_of(type_of(dtype), (offset + step * lane for lane in range(self.schedule.width)))
        if scalar:
            scalar = scalar if dtype == INDEX else self.once(f"trunc i64 {scalar} to i32")
            total = self.once(f"add {type} {self.widened(Computed(scalar), dtype)}, {total}")
        return Computed(self.once(f"add {type} {vector}, {total}") if vector else total, True), dtype

    def _index_function(self, expr: Expr, number: int) -> Computed:
        if expr.op == "within":
            affine, low, high = expr.data
            instruction, affine, operand = "icmp ult", affine.plus(-low), high - low
        else:
            instruction, (affine, operand) = "udiv" if expr.op == "div" else "urem", expr.data
        value, dtype = self.integer(affine, number, narrow=expr.op == "within")
        width = self.schedule.width if value.wide else 1
        text = self.once(f"{instruction} {type_of(dtype, width)} {value.text}, {constant_of(operand, dtype, width)}")
        return Computed(text, value.wide)

    def base(self, root: Buffer) -> str:
        if root not in self.known:
            self.known[root] = self.memory.pointer(root)
        return self.known[root]

    def place(self, buffer: Buffer, index: Index, number: int) -> MemoryLanes:
        root, width = buffer.root, self.schedule.width
        scalar, offset, step, vector = self.split(buffer.address(index), number)
        pointer, type = self.base(root), type_of(MemoryLanes("", buffer.dtype).stored)
        for count in filter(None, (scalar, offset)):
            pointer = self.once(f"getelementptr {type}, ptr {pointer}, i64 {count}")
        if not step and not vector:
            return MemoryLanes(pointer, buffer.dtype)
        if vector and step:
            vector = self.once(f"add <{width} x i64> {vector}, {vector_of('i64', range(0, width * step, step))}")
        # A masked store cannot be forwarded to a later load, which stalls short recurrences.
        whole = (
            self.may_overrun and root in self.memory.padded and step == 1 and not vector and self._spans(root, index)
        )
        return MemoryLanes(pointer, buffer.dtype, width, step or 1, vector, None if whole else self.mask)

    def _spans(self, root: Buffer, index: Index) -> bool:
        vector = self.schedule.vector
        return vector is not None and index == (just(vector),) and root.shape == (vector.extent,)

    def _load(self, expr: Expr, number: int) -> Computed:
        buffer, index = expr.data
        held = self.memory.registers.get(buffer)
        if held and index in held:
            return Computed(held[index])
        tests = [arg for arg in expr.args if arg.op == "within" and self.get(arg, number).text != "true"]
        conditions = [self.get(test, number) for test in tests]
        if Computed("false") in conditions:
            return Computed(constant_of(0, expr.dtype))
        if not conditions and (row := self.rows.get(expr)):
            return self._load_row(row, number)[expr]
        place, root = self.place(buffer, index, number), buffer.root
        if place.width > 1 and place.stride == 1 and not place.offsets and (ahead := _next_row(buffer, index)):
            prefetch(self.out, self.memory.library, place, ahead)
        is_run = place.stride == 1 and not place.offsets and root.size >= place.width
        for condition in conditions:
            if place.width == 1 or (is_run and not condition.wide):
                place = place._replace(pointer=self._unless_outside(condition.text, place.pointer, root))
            else:
                mask, masks = self.widened(condition, BOOL), type_of(BOOL, place.width)
                place = place._replace(mask=self.once(f"and {masks} {place.mask}, {mask}") if place.mask else mask)
        if not place.is_scattered and any(x.wide and _strays(test) for x, test in zip(conditions, tests)):
            # A masked load from a page that is not mapped is harmless, but takes hundreds of cycles.
            bits = self.once(f"bitcast <{place.width} x i1> {place.mask} to i{place.width}")
            any_lane = self.once(f"icmp ne i{place.width} {bits}, 0")
            place = place._replace(pointer=self._unless_outside(any_lane, place.pointer, root))
        return Computed(read(self.out, self.memory.library, place), place.width > 1)

    def _unless_outside(self, is_inside: str, pointer: str, root: Buffer) -> str:
        """The storage's first entry stands in for one that does not exist."""
        first = self.memory.tile_starts.get(root) or self.base(root)
        return self.once(f"select i1 {is_inside}, ptr {pointer}, ptr {first}")

    def _load_row(self, row: Row[Expr], number: int) -> dict[Expr, Computed]:
        key = "row", row[0], number
        if key not in self.known:
            buffer, index = row[0].data
            fields = read_fields(self.out, self.memory.library, self.place(buffer, index, number), sorted(row))
            self.known[key] = {expr: Computed(fields[offset], True) for offset, expr in row.items()}
        return self.known[key]


def _next_row(buffer: Buffer, index: Index) -> int:
    """How far on a loop's next pass will read, if it reads short runs of a large array, which no processor foresees."""
    if buffer.root.nbytes < UNCACHED_BYTES:
        return 0
    terms = buffer.address(index).terms
    run = math.prod(x.extent for x, _ in terms if x.op == "variable") * buffer.dtype.itemsize
    steps = [step for x, step in terms if x.op == "index" and not x.variables and step * buffer.dtype.itemsize > PAGE]
    return min(steps, default=0) if run <= 2 * PAGE else 0


def _strays(test: Expr) -> bool:
    """Whether an index may lie further outside its range than the edge of a stencil does."""
    affine, low, high = test.data
    return max(low - affine.bounds[0], affine.bounds[1] - high) > PADDING
