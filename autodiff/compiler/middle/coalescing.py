"""Removes copies by giving source and target one storage. This is what makes writes and carries work in place.

Two storages merge only if neither is written while the other holds a value that is still to be read.
"""

from __future__ import annotations

import bisect
import math
from dataclasses import dataclass, field

from autodiff.compiler.middle.costs import transposed_loops
from autodiff.compiler.middle.expressions import variables_of
from autodiff.compiler.middle.program import Block, Buffer, Copy, Nest, Step, Tiles
from autodiff.compiler.middle.spaces import Spaces

SMALLEST_SHARED = 256 * 1024  # bytes


@dataclass
class Life:
    """The spans of steps over which a storage holds a value, and the steps that write it."""

    spans: list[list[float]]
    writes: list[int] = field(default_factory=list)


def _lives(block: Block) -> dict[Buffer, Life]:
    lives = {carry: Life([[-1, -1]]) for carry in block.carries}
    for position, step in enumerate(block.steps):
        for access in step.accesses:
            root = access.buffer.root
            if root not in lives and (root.owner is block or root.kind == "output"):
                lives[root] = Life([[position, position]])
            if life := lives.get(root):
                if isinstance(step, Copy) and access.writes and life.spans[-1][0] < position:
                    life.spans.append([position, position])
                life.spans[-1][1] = position
                if access.writes:
                    life.writes.append(position)
    for root, life in lives.items():
        if root.owner is not block:
            life.spans[-1][1] = math.inf
    return lives


def _overwrites_safely(step: Step, read: Buffer, written: Buffer) -> bool:
    """Whether the step reads from `read` only the entries that it is about to store in `written`."""
    if isinstance(step, Copy):
        return step.source.root is read
    if not isinstance(step, Nest) or step.ordered:
        return False
    stores = [each for each in step.statements if each.buffer.root is written]
    places = {(each.buffer.shape, each.at) for each in stores}
    reads = [access for access in step.accesses if access.buffer.root is read]
    return not any(each.combine for each in stores) and all(
        not access.writes and (access.buffer.shape, access.at) in places for access in reads
    )


def _clobbers(steps: list[Step], lives: dict[Buffer, Life], writer: Buffer, holder: Buffer, copy: int) -> bool:
    writes = lives[writer].writes
    for start, end in lives[holder].spans:
        for position in writes[bisect.bisect_left(writes, start) : bisect.bisect_right(writes, end)]:
            if position != copy and not (position == end and _overwrites_safely(steps[position], holder, writer)):
                return True
    return False


def _merge(block: Block, lives: dict[Buffer, Life], position: int, copy: Copy) -> bool:
    kept, gone = copy.source.root, copy.target.root
    if kept is gone:
        return True
    if not block.owns(gone):
        kept, gone = gone, kept
    if kept not in lives or not block.owns(gone):
        return False
    if _clobbers(block.steps, lives, kept, gone, position) or _clobbers(block.steps, lives, gone, kept, position):
        return False
    if gone.pinned or gone.shape != kept.shape:
        kept.pin()
    gone.parent = kept
    spans: list[list[float]] = []
    for start, end in sorted(lives[kept].spans + lives[gone].spans):
        if spans and start <= spans[-1][1]:
            spans[-1][1] = max(spans[-1][1], end)
        else:
            spans.append([start, end])
    writes = sorted(lives[kept].writes + lives.pop(gone).writes)
    writes.remove(position)
    lives[kept] = Life(spans, writes)
    return True


def _is_stencil(block: Block, spaces: Spaces, carry: Buffer) -> bool:
    """Whether a nest reads the carry's neighbouring entries. Overwriting it would then have to wait for all tiles."""
    return any(
        access.buffer.root is carry and access.at not in spaces[carry.shape].indices
        for step in block.steps
        if isinstance(step, Nest) and step.variables
        for access in step.accesses
    )


def coalesce(block: Block, spaces: Spaces, loops: bool) -> None:
    """Replace each `Copy` in `block` by nothing, by a swap of pointers if the block `loops`, or by a nest."""
    if not any(isinstance(step, Copy) for step in block.steps):
        return
    lives = _lives(block)

    def removed(position: int, copy: Copy) -> bool:
        swaps = loops and copy.target in block.carries and block.owns(copy.source.root)
        return not (swaps and _is_stencil(block, spaces, copy.target)) and _merge(block, lives, position, copy)

    left = [step for at, step in enumerate(block.steps) if not (isinstance(step, Copy) and removed(at, step))]
    block.steps = []
    for step in left:
        if not isinstance(step, Copy):
            block.steps.append(step)
        elif loops and step.target in block.carries and block.owns(step.source.root):
            step.target.pin().twin = step.source.pin().root
            step.source.root.owner = None
            block.swaps.append(step.target)
        else:
            block.steps.append(spaces.copy(step.target, step.source, step.sites))


def share_with_outputs(block: Block) -> None:
    """Keep in each large output, until it is written, the temporary from which it is computed entry by entry.

    This comes after tiling, which does better for the temporaries that it can shrink to a tile.
    """
    first: dict[Buffer, Step] = {}
    last: dict[Buffer, Step] = {}
    for step in block.steps:
        for root in {access.buffer.root: None for access in step.accesses}:
            first.setdefault(root, step)
            last[root] = step
    for output, step in first.items():
        if output.kind != "output" or output.nbytes < SMALLEST_SHARED or not isinstance(step, Tiles):
            continue
        for root in dict.fromkeys(access.buffer.root for access in step.accesses):
            alike = (root.shape, root.dtype, root.strides) == (output.shape, output.dtype, output.strides)
            if not (alike and block.owns(root) and last[root] is step and first[root] is not step):
                continue
            nests = [x for x in step.prologue + step.nests if any(y.buffer.root in (root, output) for y in x.accesses)]
            if len(nests) == 1 and _overwrites_each_entry_once(nests[0], root, output):
                root.parent = output
                break


def _overwrites_each_entry_once(nest: Nest, read: Buffer, written: Buffer) -> bool:
    stores = [each for each in nest.statements if each.buffer.root is written]
    is_once = all(variables_of(each.at) == set(nest.variables) for each in stores)
    is_read = any(access.buffer.root is written and not access.writes for access in nest.accesses)
    return (
        is_once and not (is_read or nest.serial or transposed_loops(nest)) and _overwrites_safely(nest, read, written)
    )
