"""Orders, tiles, fuses and schedules the steps of a block and of the blocks within it."""

from __future__ import annotations

from collections import Counter
from itertools import groupby
from typing import cast

from autodiff.compiler.middle.clustering import clustered
from autodiff.compiler.middle.costs import CALLBACK_CYCLES, duration
from autodiff.compiler.middle.fusion import fuse, read_roots, without_dead_stores
from autodiff.compiler.middle.kernels import Kernels
from autodiff.compiler.middle.program import Block, Flow, Nest, Step
from autodiff.compiler.middle.spaces import Spaces
from autodiff.compiler.middle.tiling import Group, Tiling, groups_for, weight

# Code takes time to compile. This many more instructions are worth it only if they halve the plan's running time.
INSTRUCTIONS_PER_RUN = 20_000


def schedule(block: Block, spaces: Spaces, price: float | None = None) -> None:
    """`price` is how many cycles of one run of the block an instruction must save."""
    if price is None:
        price = (duration(block) + CALLBACK_CYCLES) / INSTRUCTIONS_PER_RUN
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
    threaded = any(group and group.repays_threads for group, _ in runs)
    block.steps = []
    for group, steps in runs:
        if group and steps:
            block.steps += Tiling(group, cast(list[Nest], steps), block, elsewhere, spaces, threaded).steps(price)
            continue
        kernels = Kernels(block, price)
        for step in steps:
            block.steps += kernels.scheduled([step]) if isinstance(step, Nest) else [step]
            if isinstance(step, Flow):
                for body in step.bodies:
                    schedule(body, spaces, price / step.trips)
