"""Gives each nest its schedule, and adds the nests that the schedule calls for: packing and filling."""

from __future__ import annotations

import math
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from autodiff.compiler.front.algebra import neutral
from autodiff.compiler.middle.costs import choose
from autodiff.compiler.middle.expressions import Expr, just, literal, load, variables_of
from autodiff.compiler.middle.program import Block, Buffer, Nest, Schedule, Statement

LARGEST_KEPT_PACK = 4 * 1024 * 1024


def _is_finished_at_once(statement: Statement, schedule: Schedule) -> bool:
    """Whether all the loops that the statement sums over are inside those that pick its entry."""
    picking = variables_of(statement.at)
    return picking == set(schedule.order[: len(picking)])


@dataclass
class Setting:
    """The block that nests run in, and how many cycles of one run of it an instruction must save.

    A loop's body has the `outer` setting, the storages that the loop `changes`, and the nests to run `before` it.
    """

    block: Block
    price: float
    outer: Setting | None = None
    changes: Container[Buffer] = ()
    before: list[Nest] = field(default_factory=list)
    packs: dict[tuple[Expr, Expr | None], Expr] = field(default_factory=dict)

    def is_invariant(self, load: Expr) -> bool:
        root = load.data[0].root
        if self.outer is None or root.owner is self.block or root in self.changes or root.nbytes > LARGEST_KEPT_PACK:
            return False
        return all(arg.op == "variable" and not arg.args for arg in load.args)


class Kernels:
    """Schedules nests that run one after another, within the `tile` if there is one.

    It contains each (load, vector axis) that costs them nothing to pack.
    """

    def __init__(self, setting: Setting, tile: Mapping[Expr, int] | None = None) -> None:
        self.setting, self.tile = setting, tile or {}
        self.price = setting.price * math.prod(size / x.extent for x, size in self.tile.items())
        self.packs: dict[tuple[Expr, Expr | None], Expr] = {}
        self.local: list[Buffer] = []  # packs of one tile
        self.hoisted: list[Nest] = []  # nests that pack for all tiles, yet to be scheduled

    def __contains__(self, key: Any) -> bool:
        return key in self.packs or self.setting.is_invariant(key[0])

    def cycles(self, nests: Iterable[Nest]) -> float:
        """What the nests would cost. Only for an instance that then schedules nothing."""
        total = 0.0
        for nest in nests:
            choice = choose(nest, self.tile, self.price, self)
            total += choice.cycles
            self.packs.update({(expr, choice.schedule.vector): expr for expr in choice.packed})
        return total

    def scheduled(self, nests: Iterable[Nest]) -> list[Nest]:
        return [each for nest in nests for each in self._with_helpers(nest)]

    def _with_helpers(self, nest: Nest) -> list[Nest]:
        if not nest.variables:
            return [nest]
        _, schedule, packed = choose(nest, self.tile, self.price, self)
        helpers: list[Nest] = []
        forward = {**nest.forward, **{expr: self._packed(expr, schedule, helpers) for expr in packed}}
        fills: dict[frozenset[Expr], list[Statement]] = {}
        statements = []
        for each in nest.statements:
            if each.combine and each.fresh and not _is_finished_at_once(each, schedule):
                start = literal(neutral(each.combine, each.buffer.dtype), each.buffer.dtype)
                fills.setdefault(variables_of(each.at), []).append(Statement(each.buffer, each.at, start))
                each = each._replace(fresh=False)
            statements.append(each)
        helpers += [Nest(tuple(x for x in nest.variables if x in loops), fill) for loops, fill in fills.items()]
        for helper in helpers:
            helper.schedule = choose(helper, self.tile, self.price).schedule
        return [*helpers, replace(nest, statements=statements, forward=forward, schedule=schedule)]

    def _packed(self, expr: Expr, schedule: Schedule, helpers: list[Nest]) -> Expr:
        """A load of the same values from where they are contiguous. They are put there as seldom as can be."""
        setting, key = self.setting, (expr, schedule.vector)
        outer = setting.outer if setting.is_invariant(expr) else None
        packs = setting.packs if outer else self.packs
        if key not in packs:
            loops = sorted((x for x in schedule.order if x in expr.variables), key=lambda x: x is schedule.vector)
            buffer = Buffer(tuple(x.extent for x in loops), expr.dtype, (outer or setting).block)
            index, tiled = tuple(map(just, loops)), [axis for axis, x in enumerate(loops) if x in self.tile]
            if tiled and not outer:
                buffer.tiled_axis = tiled[0]
                buffer.lay_out(range(len(loops)), tuple(self.tile.get(x, x.extent) for x in loops))
                self.local.append(buffer)
            packs[key] = load(buffer, index)
            place = setting.before if outer else self.hoisted if self.tile and not tiled else helpers
            place.append(Nest(tuple(loops), [Statement(buffer, index, expr)]))
        return packs[key]
