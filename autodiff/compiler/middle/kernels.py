"""Gives each nest its schedule, and adds the nests that the schedule calls for: packing and filling."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace

from autodiff.compiler.front.algebra import neutral
from autodiff.compiler.middle.costs import choose
from autodiff.compiler.middle.expressions import Expr, just, literal, load, variables_of
from autodiff.compiler.middle.program import Block, Buffer, Nest, Schedule, Statement


def _is_finished_at_once(statement: Statement, schedule: Schedule) -> bool:
    """Whether all the loops that the statement sums over are inside those that pick its entry."""
    picking = variables_of(statement.index)
    return picking == set(schedule.order[: len(picking)])


class Kernels:
    """Schedules nests that run one after another, within the `tile` if there is one."""

    def __init__(self, block: Block, price: float, tile: Mapping[Expr, int] | None = None) -> None:
        self.block, self.price, self.tile = block, price, tile or {}
        self.packs: dict[tuple[Expr, Expr | None], Expr] = {}
        self.local: list[Buffer] = []  # packs of one tile
        self.hoisted: list[Nest] = []  # nests that pack for all tiles, yet to be scheduled

    def scheduled(self, nests: Iterable[Nest]) -> list[Nest]:
        return [each for nest in nests for each in self._with_helpers(nest)]

    def _with_helpers(self, nest: Nest) -> list[Nest]:
        if not nest.variables:
            return [nest]
        _, schedule, packed = choose(nest, self.tile, self.price, self.packs)
        helpers: list[Nest] = []
        for expr in packed:
            if (expr, schedule.vector) not in self.packs:
                pack = self._pack(expr, nest, schedule)
                (self.hoisted if self.tile and expr.variables.isdisjoint(self.tile) else helpers).append(pack)
        forward = {**nest.forward, **{expr: self.packs[expr, schedule.vector] for expr in packed}}
        fills: dict[frozenset[Expr], list[Statement]] = {}
        statements = []
        for each in nest.statements:
            if each.combine and each.fresh and not _is_finished_at_once(each, schedule):
                start = literal(neutral(each.combine, each.buffer.dtype), each.buffer.dtype)
                fills.setdefault(variables_of(each.index), []).append(Statement(each.buffer, each.index, start))
                each = each._replace(fresh=False)
            statements.append(each)
        helpers += [Nest(tuple(x for x in nest.variables if x in loops), fill) for loops, fill in fills.items()]
        for helper in helpers:
            helper.schedule = choose(helper, self.tile, self.price).schedule
        return [*helpers, replace(nest, statements=statements, forward=forward, schedule=schedule)]

    def _pack(self, expr: Expr, nest: Nest, schedule: Schedule) -> Nest:
        loops = sorted((x for x in schedule.order if x in expr.variables), key=lambda x: x is schedule.vector)
        buffer, index = Buffer(tuple(x.extent for x in loops), expr.dtype, self.block), tuple(map(just, loops))
        for axis, x in enumerate(loops):
            if x in self.tile:
                buffer.tiled_axis = axis
                buffer.lay_out(range(len(loops)), tuple(self.tile.get(each, each.extent) for each in loops))
                self.local.append(buffer)
        self.packs[expr, schedule.vector] = load(buffer, index)
        return Nest(tuple(x for x in nest.variables if x in loops), [Statement(buffer, index, expr)])
