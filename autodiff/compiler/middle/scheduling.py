"""Orders, tiles, fuses and schedules the steps of a block and of the blocks within it."""

from __future__ import annotations

from collections import Counter
from itertools import groupby
from typing import cast

from autodiff.compiler.middle.clustering import clustered
from autodiff.compiler.middle.coalescing import share_with_outputs
from autodiff.compiler.middle.collapsing import collapsed
from autodiff.compiler.middle.costs import CALLBACK_CYCLES, duration, work
from autodiff.compiler.middle.fusion import fuse, read_roots, without_dead_stores
from autodiff.compiler.middle.kernels import Kernels, Setting
from autodiff.compiler.middle.program import Access, Block, FlowStep, Nest, Step
from autodiff.compiler.middle.spaces import Spaces
from autodiff.compiler.middle.tiling import Group, Tiling, are_threads_worthwhile, groups_for, weight

# Code takes time to compile. This many more instructions are worth it only if they halve the plan's running time.
INSTRUCTIONS_PER_RUN = 10_000


def schedule(block: Block, spaces: Spaces) -> None:
    _schedule(Setting(block, (duration(block) + CALLBACK_CYCLES) / INSTRUCTIONS_PER_RUN), spaces)
    share_with_outputs(block)


def _schedule(setting: Setting, spaces: Spaces) -> None:
    block = setting.block
    runs: list[tuple[Group | None, list[Step]]] = []
    clusters = list(clustered([*map(collapsed, block.steps)], weight, groups_for))
    for grouped, found in groupby(clusters, lambda each: isinstance(each, Group)):
        if grouped:
            runs += [(group, fuse(group.nests)) for group in cast(list[Group], found)]
        else:
            runs.append((None, fuse(cast(list[Step], list(found)))))
    read = read_roots(step for _, steps in runs for step in steps)
    runs = [(group, without_dead_stores(steps, block, read)) for group, steps in runs]
    users = Counter(root for _, steps in runs for root in {x.buffer.root for step in steps for x in step.accesses})
    elsewhere = {root for root, count in users.items() if count > 1}
    serial = sum(work(each) for each in clusters if isinstance(each, Nest) and each.variables)
    threaded = are_threads_worthwhile([group for group, _ in runs if group], serial)
    block.steps = []
    for group, steps in runs:
        if group and steps:
            block.steps += Tiling(group, cast(list[Nest], steps), setting, elsewhere, spaces, threaded).steps()
            continue
        kernels = Kernels(setting)
        for step in steps:
            if isinstance(step, FlowStep):
                block.steps += kernels.scheduled(_schedule_bodies(step, setting, spaces))
            block.steps += kernels.scheduled([step]) if isinstance(step, Nest) else [step]


def _schedule_bodies(flow: FlowStep, outer: Setting, spaces: Spaces) -> list[Nest]:
    """Returns the nests that must now run before the loop."""
    changes = {access.buffer.root for access in flow.accesses if access.writes}
    before: list[Nest] = []
    for body in flow.bodies:
        _schedule(Setting(body, outer.price / flow.trips, outer if flow.trips > 2 else None, changes, before), spaces)
    flow.accesses += [Access(nest.statements[0].buffer, None, False) for nest in before]
    return before
