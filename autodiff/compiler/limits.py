"""Refuses what is too large to compile. LLVM ends the whole process when it runs out of memory."""

from __future__ import annotations

import contextlib
import mmap

from autodiff.graph.function import Function, subfunctions
from gradients import UnsupportedError

MOST_NODES, MOST_INSTRUCTIONS = 300_000, 1_000_000  # Either takes about a minute and two gigabytes.
BYTES_PER_INSTRUCTION, BYTES_TO_START = 2500, 64 << 20


class TooLargeError(UnsupportedError):
    """`size` completes "the graph has ..."."""

    def __init__(self, size: str) -> None:
        super().__init__(
            f"The graph has {size}, which is too large to compile.",
            "write its repeated steps as a loop or on whole arrays, or take high derivatives with jet.",
        )
        self.size = size


def _count(function: Function) -> int:
    inner = (body for node in function.nodes if node.op.multiple for body in subfunctions(node.params))
    return len(function.nodes) + sum(map(_count, inner))


def check_graph_size(function: Function) -> None:
    if (count := _count(function)) > MOST_NODES:
        raise TooLargeError(f"{count:,} ops")


def check_code_size(text: str) -> None:
    count = text.count("\n")
    if count > MOST_INSTRUCTIONS:
        raise TooLargeError(f"{count:,} instructions")
    # Untouched, this costs nothing, but it meets any limit on the process's memory as LLVM would.
    with contextlib.suppress(OSError), mmap.mmap(-1, BYTES_TO_START + count * BYTES_PER_INSTRUCTION):
        return
    raise TooLargeError(f"{count:,} instructions, and the process little memory left")
