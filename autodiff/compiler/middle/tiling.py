"""Runs nests that share a long axis tile by tile, which joins a forward pass to its backward pass.

What passes between them shrinks to one tile and stays in cache. Runs of tiles are the threads' tasks. A sum across
tiles has one partial result for each task or tile, and their number depends only on shapes, so no result depends on
the number of threads.
"""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import cast

from autodiff.compiler.front.algebra import neutral
from autodiff.compiler.middle.costs import FEW_SUMS, FIRST_CACHE_BYTES, lanes_of, work
from autodiff.compiler.middle.expressions import (
    OVER_PARTS,
    Affine,
    Expr,
    atom,
    just,
    literal,
    load,
    variable,
    variables_of,
)
from autodiff.compiler.middle.fusion import fuse
from autodiff.compiler.middle.kernels import Kernels, Setting
from autodiff.compiler.middle.program import Access, Buffer, Nest, Statement, Step, Tiles
from autodiff.compiler.middle.rows import stride_along
from autodiff.compiler.middle.spaces import Spaces

LIGHTEST_TILED, LIGHTEST_TASK, LONG_TASK = 2500, 6000, 200_000  # cycles
MOST_NESTS, USUAL_TASKS, MOST_TASKS, FEWEST_TILES, LONG_ROW = 300, 16, 1024, 4, 512
SECOND_CACHE_BYTES, CACHE_LINES_BYTES = 512 * 1024, 128


@dataclass
class StorageUse:
    """How a group uses a storage: the ways in which all accesses keep to their tile, and how they write."""

    places: set[tuple[tuple[int, ...], int, Affine]]
    manners: set[Hashable]
    written: bool

    @property
    def is_shared_sum(self) -> bool:
        return self.written and not self.places


class Group:
    def __init__(self, along: Expr, preference: float) -> None:
        self.along, self.preference = along, preference
        self.nests: list[Nest] = []
        self.cycles = 0.0
        self.uses: dict[Buffer, StorageUse] = {}

    def _use(self, access: Access, before: StorageUse | None) -> StorageUse:
        shape, index = access.buffer.shape, access.at or ()
        places = {
            (shape, axis, at) for axis, at in enumerate(index) if len(at.terms) == 1 and at.terms[0][0] is self.along
        }
        manners: set[Hashable] = {access.combine and (shape, access.combine)}
        if before is None:
            return StorageUse(places, manners, access.writes)
        return StorageUse(places & before.places, manners | before.manners, access.writes or before.written)

    def add(self, nest: Nest) -> bool:
        if (
            nest.limited
            or self.along not in nest.variables
            or self.along is nest.serial
            or len(self.nests) == MOST_NESTS
        ):
            return False
        if self.nests and work(nest) > 20 * self.cycles:  # light nests must not choose a bad axis for a heavy one
            preferences = _preferences(nest)
            if preferences[self.along] < max(preferences.values()) / 2:
                return False
        uses: dict[Buffer, StorageUse] = {}
        for access in nest.accesses:
            root = access.buffer.root
            uses[root] = self._use(access, uses.get(root) or self.uses.get(root))
        if any(use.is_shared_sum and (len(use.manners) > 1 or None in use.manners) for use in uses.values()):
            return False
        self.uses.update(uses)
        self.nests.append(nest)
        self.cycles += work(nest)
        return True

    @property
    def shared_size(self) -> int:
        return sum(root.size for root, use in self.uses.items() if use.is_shared_sum)

    def score(self) -> float:
        return self.preference * self.cycles - self.shared_size


def weight(nest: Nest) -> float:
    cycles = work(nest)
    return cycles if cycles >= LIGHTEST_TILED else 0


def _runs_along(nest: Nest, along: Expr) -> bool:
    """Whether a cut along this loop would divide the rows of one of the nest's largest arrays."""
    arrays = [(variables_of(index or ()), buffer.address(index or ())) for buffer, index, _, _ in nest.accesses]
    most = max(2, *(len(variables) for variables, _ in arrays))
    return any(len(variables) == most and stride_along(address, along) == 1 for variables, address in arrays)


def _preferences(nest: Nest) -> dict[Expr, float]:
    """Outer axes are better to cut along, unless they are too short to give many tiles."""
    enough = [LONG_ROW if _runs_along(nest, x) else 32 for x in nest.variables]
    return {x: min(1, x.extent / enough[at]) * 0.95**at for at, x in enumerate(nest.variables)}


def groups_for(nest: Nest) -> list[Group]:
    return [Group(*pair) for pair in _preferences(nest).items()]


def are_threads_worthwhile(groups: list[Group], serial: float) -> bool:
    """For a block with `serial` cycles in other nests. What those touch has to cross between the cores' caches."""
    serial += sum(group.shared_size for group in groups)
    heaviest = max((group.cycles for group in groups), default=0)
    return heaviest >= LIGHTEST_TASK * (2 if serial < heaviest / 20 else 6)


class Tiling:
    """Turns a group's fused nests into steps. `elsewhere` has the storages that other steps touch."""

    def __init__(
        self, group: Group, nests: list[Nest], setting: Setting, elsewhere: set[Buffer], spaces: Spaces, threaded: bool
    ) -> None:
        self.along, self.nests, self.setting, self.spaces = group.along, nests, setting, spaces
        touched = {access.buffer.root for nest in nests for access in nest.accesses}
        self.uses = {root: use for root, use in group.uses.items() if root in touched}
        self.local: dict[Buffer, int] = {}
        for root, use in self.uses.items():
            axes = [axis for shape, axis, at in use.places if shape == root.shape and at == just(self.along)]
            if axes and setting.block.owns(root) and root not in elsewhere and root.shape[axes[0]] == self.along.extent:
                self.local[root] = min(axes)
        self.size = self._tile_size()
        self.count = -(-self.along.extent // self.size)
        cycles = sum(map(work, nests))
        # Next to threaded work, even light work is split, or its data would have to cross between the cores' caches.
        tasks = max(cycles / LIGHTEST_TASK, 2) if threaded else 1
        # More tasks serve more processors, and keep each task's running sums short.
        more = min(max(cycles / LONG_TASK, self.count / USUAL_TASKS), cycles / (200 * group.shared_size + 1))
        useful = min(max(USUAL_TASKS, more), MOST_TASKS)
        most = min(self.count, useful, tasks, cycles / (4 * group.shared_size + 1))
        self.tasks = 2 ** int(math.log2(most)) if most >= 2 else 1

    def _tile_size(self) -> int:
        rows: dict[Buffer, float] = {}
        for nest in self.nests:
            spans = {(x.buffer.root, x.at): variables_of(x.at or ()) for x in nest.accesses}
            sizes: dict[Buffer, float] = {}
            for (root, _), variables in spans.items():
                if self.along in variables:
                    sizes[root] = sizes.get(root, 0) + root.dtype.itemsize * math.prod(x.extent for x in variables)
            rows.update({root: max(rows.get(root, 0), min(size, root.nbytes)) for root, size in sizes.items()})
        extent, lanes = self.along.extent, max(map(lanes_of, self.nests))
        row, kept = (sum(rows[root] for root in roots if root in rows) / extent or 1 for roots in (rows, self.local))
        # Short rows need a tile wide enough for vectors across them, and products one that repays fetching the other
        # operand, even if it outgrows the first cache.
        others = [[x.extent for x in nest.variables if x is not self.along] for nest in self.nests]
        wide = any(len(extents) > 1 or 0 < sum(extents) < 8 * lanes for extents in others)
        cuts_rows = any(_runs_along(nest, self.along) for nest in self.nests)
        least = min(4 * lanes if wide or cuts_rows else 4, SECOND_CACHE_BYTES / kept)
        # A tile that took only part of each cache line would fetch every line several times.
        least = max(least, lanes) if cuts_rows else least
        return 2 ** int(math.log2(max(1, min(max(FIRST_CACHE_BYTES / row, least), extent / FEWEST_TILES))))

    def _lay_out(self, across: bool) -> None:
        for root, tiled in self.local.items():
            looped = self.spaces[root.shape].looped
            order = sorted(range(len(root.shape)), key=lambda axis: (across and axis == tiled, axis in looped))
            root.tiled_axis = tiled
            root.lay_out(order, tuple(self.size if axis == tiled else n for axis, n in enumerate(root.shape)))

    def _choose_layout(self) -> None:
        """Local buffers have the tiled axis innermost, for vectors across rows, if that makes the nests cheaper."""

        def cycles(across: bool) -> float:
            self._lay_out(across)
            return Kernels(self.setting, {self.along: self.size}).cycles(self.nests)

        matters = any(len(self.spaces[root.shape].looped) > 1 for root in self.local)
        self._lay_out(matters and min(False, True, key=cycles))

    def _split_sums(self) -> tuple[list[Nest], list[Nest]]:
        """Redirect sums across tiles. Returns the nests that start a task's sums, and those that add them up."""
        first: dict[Buffer, Statement] = {}
        for each in (each for nest in self.nests for each in nest.statements):
            if self.uses[each.buffer.root].is_shared_sum:
                first.setdefault(each.buffer.root, each)
        starts: dict[str, list[Nest]] = {"task": [], "tile": []}
        ends, partials = [], {}
        for root, each in first.items():
            buffer, _, _, name, fresh = each
            assert name is not None
            # A running sum over many tiles would lose more digits than NumPy's does.
            is_long = each.is_rounded_sum and root.size <= FEW_SUMS and self.count > 2 * self.tasks
            owner, count = ("tile", self.count) if is_long else ("task", self.tasks)
            which = (just(atom(owner, (), count, count - 1)),) if count > 1 else ()
            # Starting and adding up need not know the layout, so they run over flat storage.
            space, partial, size = self.spaces[(root.size,)], buffer, root.size
            flat = total = buffer.alias((size,))
            if which:
                lines = -(-root.nbytes // CACHE_LINES_BYTES)
                apart = size if is_long else lines * CACHE_LINES_BYTES // root.dtype.itemsize
                partial = Buffer((count, *buffer.shape), buffer.dtype, self.setting.block)
                partial.own_strides, partial.size = (apart, *buffer.strides), count * apart
                flat = partial.alias((count, apart)) if partial.shape != (count, size) else partial
                owners = variable(count, OVER_PARTS)
                sums = [Statement(total, at, load(flat, (just(owners), *at)), name, fresh) for at in space.indices]
                ends.append(Nest((owners, *space.variables), sums))
            if which or fresh:
                start = literal(neutral(name, buffer.dtype), buffer.dtype)
                if is_long and space.variables:  # within a tile, a loop named like the tiled one would be cut too
                    entries = variable(size, OVER_PARTS)
                    space = space._replace(variables=(entries,), indices=[(just(entries),)])
                fills = [Statement(flat, which + at, start) for at in space.indices]
                starts[owner].append(Nest(space.variables, fills))
            partials[root] = partial, which

        def redirected(each: Statement) -> Statement:
            partial, which = partials.get(each.buffer.root, (None, ()))
            return each._replace(buffer=partial, at=which + each.at, fresh=False) if partial else each

        nests = [replace(nest, statements=[*map(redirected, nest.statements)]) for nest in self.nests]
        self.nests = cast(list[Nest], fuse(starts["tile"])) + nests
        return cast(list[Nest], fuse(starts["task"])), cast(list[Nest], fuse(ends))

    def steps(self) -> list[Step]:
        starts, ends = self._split_sums()
        self._choose_layout()
        inside, outside = Kernels(self.setting, {self.along: self.size}), Kernels(self.setting)
        nests = inside.scheduled(self.nests)
        prologue = outside.scheduled(starts)
        tiles = Tiles(self.along, self.size, self.tasks, prologue, nests, [*self.local, *inside.local])
        return [*outside.scheduled(inside.hoisted), tiles, *outside.scheduled(ends)]
