"""How Python calls the generated code.

The entry is `i64 run(PyObject *items)`, called with the GIL held. `items` is a tuple: the frame, which is an array of
bytes; the handler; then each input and each output that is not a scalar. A frame starts with a header of 8-byte
words, followed by the constants' addresses, the scalars and the arena.

The handler is called as `handler(number, address)`, with the number of a callback and the address of its arrays'
addresses, or with `POLL` every few tens of milliseconds, so that Python can raise for a signal or a timeout.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from autodiff.compiler.back.memory import aligned
from autodiff.compiler.front.terms import Failure
from autodiff.compiler.middle.program import CallStep
from gradients import Spec

ENTRY = "run"
# Python sets the first two words of the header, and the code the others.
THREADS, SCRATCH, PAYLOAD, HANDLER, THREAD_STATE, POLLED_AT, STOPPED, HEADER_WORDS = range(8)
# The status is one of these, or one more than the position of a failure.
DONE, RAISED, NOT_CONTIGUOUS = 0, -1, -2
POLL = -1

# Offsets in CPython's tuple and NumPy's array, which are part of their binary interfaces.
TUPLE_ITEMS = tuple.__basicsize__
ARRAY_DATA = object.__basicsize__
ARRAY_FLAGS = ARRAY_DATA + 6 * np.dtype(np.intp).itemsize
CONTIGUOUS_AND_ALIGNED = 0x101


@dataclass
class Interface:
    inputs: Sequence[Spec]
    outputs: Sequence[Spec]
    constants: list[np.ndarray]
    failures: list[Failure] = field(default_factory=list)
    callbacks: list[CallStep] = field(default_factory=list)
    arena_bytes: int = 0
    scratch_bytes: int = 0  # for each thread
    threaded: bool = False
    cycles: float = 0  # roughly, of one call
    short_jobs: float = 0  # about how many times a call wakes the threads for a few microseconds of work

    def __post_init__(self) -> None:
        self.scalars: dict[tuple[str, int], int] = {}  # offsets in the frame
        self.arrays: list[tuple[str, int]] = []
        end = aligned(8 * (HEADER_WORDS + len(self.constants)))
        for kind, specs in [("input", self.inputs), ("output", self.outputs)]:
            for position, spec in enumerate(specs):
                if spec.shape:
                    self.arrays.append((kind, position))
                else:
                    self.scalars[kind, position] = end
                    end += aligned(spec.dtype.itemsize, 16)
        self.arena_offset = aligned(end)
