"""Where buffers live: in registers, on the stack, or at fixed offsets in one arena whose space is reused."""

from __future__ import annotations

import bisect
import math
from collections import Counter
from collections.abc import Iterator

from autodiff.compiler.back.transfers import MemoryLanes, write
from autodiff.compiler.middle.expressions import Index
from autodiff.compiler.middle.program import Block, Buffer, Nest, Step
from autodiff.compiler.middle.spaces import MOST_UNROLLED, Spaces
from autodiff.compiler.native.library import Library
from autodiff.compiler.native.writer import FunctionWriter, type_of

ALIGNMENT, PAGE, STAGGER = 64, 4096, 5 * 64
# Steps, in a long function. The time to allocate registers grows with the square of the number of values alive.
LONGEST_HELD = 32
PADDING = 64  # entries; the widest vector


def aligned(size: int, unit: int = ALIGNMENT) -> int:
    return -(-size // unit) * unit


class Arena:
    """First-fit allocation of offsets."""

    def __init__(self) -> None:
        self.size = 0
        self.ends: dict[int, int] = {}  # of what is taken
        self.gaps: list[tuple[int, float]] = [(0, math.inf)]

    def take(self, size: int) -> int:
        size = aligned(max(size, 1))
        # Buffers that lie whole pages apart share their sets of the cache, and a kernel on many of them thrashes.
        size += STAGGER * (size % (PAGE // 4) == 0)
        at, (start, end) = next(pair for pair in enumerate(self.gaps) if pair[1][1] - pair[1][0] >= size)
        self.gaps[at : at + 1] = [(start + size, end)] * (start + size < end)
        self.ends[start], self.size = start + size, max(self.size, start + size)
        return start

    def give_back(self, offset: int) -> None:
        first = last = bisect.bisect_left(self.gaps, (offset, 0))
        end: float = self.ends.pop(offset)
        if self.gaps[last][0] == end:
            end, last = self.gaps[last][1], last + 1
        if first and self.gaps[first - 1][1] == offset:
            offset, first = self.gaps[first - 1][0], first - 1
        self.gaps[first:last] = [(offset, end)]


def padded_bytes(root: Buffer) -> int:
    """A flat temporary ends in spare entries, so that whole vectors may be moved without masks."""
    return (aligned(root.size, PADDING) if len(root.shape) == 1 else root.size) * root.dtype.itemsize


class Memory:
    """The addresses that one function knows."""

    def __init__(self, out: FunctionWriter, library: Library) -> None:
        self.out, self.library = out, library
        self.pointers: dict[Buffer, str] = {}
        self.padded: set[Buffer] = set()
        self.tile_starts: dict[Buffer, str] = {}  # for these, `pointers` has an address that may not exist
        self.registers: dict[Buffer, dict[Index, str]] = {}

    def pointer(self, root: Buffer) -> str:
        return self.pointers[root]


class MainMemory(Memory):
    def __init__(self, out: FunctionWriter, library: Library, spaces: Spaces, uses_stack: bool) -> None:
        super().__init__(out, library)
        self.spaces, self.arena, self.uses_stack = spaces, Arena(), uses_stack
        self.spills: list[int] = []  # the offsets of copies of registers, which last for one step
        self.offsets: dict[Buffer, int] = {}
        self.slots: dict[Buffer, str] = {}  # where the addresses of storages that trade places are kept
        self.external: dict[tuple[str, int], str] = {}

    def pointer(self, root: Buffer) -> str:
        if root in self.slots:
            return self.out.let(f"load ptr, ptr {self.slots[root]}")
        if root in self.offsets:
            return self.out.offset("%arena", self.offsets[root])
        if root in self.registers:
            if not self.uses_stack:
                self.spills.append(self.arena.take(root.nbytes))
            slot = self._stack(root) if self.uses_stack else self.out.offset("%arena", self.spills[-1])
            for index, value in self.registers[root].items():
                pointer = self.out.offset(slot, root.address(index).offset * root.dtype.itemsize)
                write(self.out, self.library, MemoryLanes(pointer, root.dtype), value)
            return slot
        return self.pointers[root] if root.kind == "temporary" else self.external[root.kind, root.position]

    def _stack(self, root: Buffer) -> str:
        return self.out.slot(f"[{root.size} x {type_of(MemoryLanes('', root.dtype).stored)}]")

    def _allocate(self, root: Buffer) -> None:
        if self.uses_stack and not root.twin and root.size <= MOST_UNROLLED and not self.spaces[root.shape].variables:
            self.pointers[root] = self._stack(root)
            return
        for each in (root, root.twin) if root.twin else (root,):
            self.offsets[each] = self.arena.take(padded_bytes(root))
            if len(each.shape) == 1 == len(root.shape):
                self.padded.add(each)
            if root.twin:
                self.slots[each] = self.out.slot("ptr", self.out.offset("%arena", self.offsets[each]))

    def swap(self, carry: Buffer) -> None:
        assert carry.twin
        pair = carry, carry.twin
        for target, address in zip(pair, [self.pointer(each) for each in reversed(pair)]):
            self.out.do(f"store ptr {address}, ptr {self.slots[target]}")

    def steps(self, block: Block) -> Iterator[Step]:
        """Each step, while the block's buffers that it touches have their space."""
        first: list[list[Buffer]] = []
        last: dict[Buffer, int] = {}
        writers: Counter[Buffer] = Counter()
        for position, step in enumerate(block.steps):
            owned = [access for access in step.accesses if access.buffer.root.owner is block]
            roots = dict.fromkeys(access.buffer.root for access in owned)
            first.append([root for root in roots if root not in last])
            last.update(dict.fromkeys(roots, position))
            writers.update({access.buffer.root for access in owned if access.writes})
        ends: list[list[Buffer]] = [[] for _ in block.steps]
        for root, position in last.items():
            ends[position].append(root)
        for position, (step, born, dead) in enumerate(zip(block.steps, first, ends)):
            if not self.uses_stack and position % LONGEST_HELD == LONGEST_HELD - 1:
                self.out.enter(self.out.name("b"))
            for root in born:
                is_near = self.uses_stack or last[root] - position <= LONGEST_HELD
                if (
                    is_near
                    and writers[root] == 1
                    and isinstance(step, Nest)
                    and not step.variables
                    and _sets_all(step, root)
                ):
                    self.registers[root] = {}
                else:
                    self._allocate(root)
            yield step
            while self.spills:
                self.arena.give_back(self.spills.pop())
            for each in (each for root in dead for each in (root, root.twin)):
                if each in self.offsets:
                    self.arena.give_back(self.offsets.pop(each))


def _sets_all(nest: Nest, root: Buffer) -> bool:
    return len(nest.statements) == root.size and all(
        each.buffer is root and not each.combine and not any(affine.terms for affine in each.at)
        for each in nest.statements
    )
