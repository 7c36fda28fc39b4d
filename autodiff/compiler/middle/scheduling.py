"""Orders, tiles, fuses and schedules the steps of a block and of the blocks within it."""

from __future__ import annotations

from collections import Counter
from itertools import groupby
from typing import cast

from autodiff.compiler.middle.clustering import clustered
from autodiff.compiler.middle.fusion import fuse, read_roots, without_dead_stores
from autodiff.compiler.middle.kernels import Kernels
from autodiff.compiler.middle.program import Block, Flow, Nest, Step
from autodiff.compiler.middle.spaces import Spaces
from autodiff.compiler.middle.tiling import Group, Tiling, groups_for, weight

USUAL_WHILE_TRIPS = 30


def schedule(block: Block, spaces: Spaces, repeats: float = 1) -> None:
    """`repeats` is how often the block runs in one call."""
    runs: list[tuple[Group | None, list[Step]]] = []
    for grouped, found in groupby(clustered(block.steps, weight, groups_for), lambda each: isinstance(each, Group)):
        if grouped:
            runs += [(group, fuse(group.nests)) for group in cast(list[Group], found)]
        else:
            runs.append((None, fuse(cast(list[Step], list(found)))))
    read = read_roots(step for _, steps in runs for step in steps)
    runs = [(group, without_dead_stores(steps, block, read)) for group, steps in runs]
    users = Counter(root for _, steps in runs for root in {x.buffer.root for step in steps for x in step.accesses})
    elsewhere = {root for root, count in users.items() if count > 1}
    block.steps = []
    for group, steps in runs:
        if group and steps:
            block.steps += Tiling(group, cast(list[Nest], steps), block, elsewhere, spaces).steps(repeats)
            continue
        kernels = Kernels(block, repeats)
        for step in steps:
            block.steps += kernels.scheduled([step]) if isinstance(step, Nest) else [step]
            if isinstance(step, Flow):
                trips = USUAL_WHILE_TRIPS if step.control.name == "while" else step.control.length
                for body in step.bodies:
                    schedule(body, spaces, repeats * trips)
