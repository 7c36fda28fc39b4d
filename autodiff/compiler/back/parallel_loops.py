"""A loop that carries nothing from pass to pass, as a function whose runs of passes are the threads' tasks.

Each thread has an arena of its own for the body's buffers, in the scratch space.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import TYPE_CHECKING

from autodiff.compiler.back.memory import MainMemory
from autodiff.compiler.back.polling import LONG_STEP, NoPolling, Polling
from autodiff.compiler.back.tasks import Tasks
from autodiff.compiler.back.transfers import MemoryLanes, write
from autodiff.compiler.front.terms import INDEX, Routine
from autodiff.compiler.middle.costs import duration
from autodiff.compiler.middle.program import EFFECTS, Block, CallStep, FlowStep, Step, Tiles

if TYPE_CHECKING:
    from autodiff.compiler.back.module import ModuleWriter

FEWEST_PASSES, MOST_TASKS = 8, 256
LIGHTEST_TASK = 30_000  # cycles
LARGEST_ARENA = 8 << 20  # bytes for each thread


def _steps(block: Block) -> Iterator[Step]:
    for step in block.steps:
        yield step
        for body in step.bodies if isinstance(step, FlowStep) else ():
            yield from _steps(body)


def is_parallel(flow: FlowStep) -> bool:
    control, body = flow.control, flow.bodies[0]
    if (
        control.name != "scan"
        or control.carries
        or control.length < FEWEST_PASSES
        or duration(flow) < 4 * LIGHTEST_TASK
    ):
        return False
    steps = list(_steps(body))
    # What can fail keeps its order, and LAPACK has threads of its own.
    if any(access.buffer is EFFECTS for access in flow.accesses) or duration(body) > LONG_STEP:
        return False
    if any(
        isinstance(step, CallStep) and not (isinstance(step.callee, Routine) and step.callee.name == "gemm")
        for step in steps
    ):
        return False
    outer = {access.buffer.root for access in flow.accesses}
    own = {access.buffer.root for step in steps for access in step.accesses} - outer
    own.update(root for step in steps if isinstance(step, Tiles) for root in step.local)
    return sum(root.nbytes for root in own) <= LARGEST_ARENA


def write_parallel(flow: FlowStep, main: ModuleWriter) -> None:
    assert flow.counter
    steps = list(_steps(flow.bodies[0]))
    private = {flow.counter, *(x.twin for step in steps if isinstance(step, FlowStep) for x in step.bodies[0].swaps)}
    shared = [access for access in flow.accesses if access.buffer.root not in private]
    given, context, (scratch, frame) = main.tasks.open(shared, "%scratch", main.frame)
    inner, out, length = copy.copy(main), given.out, flow.control.length
    inner.out, inner.frame, inner.repeats = out, frame, main.repeats * length
    inner.memory = memory = MainMemory(out, main.library, main.memory.spaces, main.memory.uses_stack)
    memory.pointers = {**given.pointers, flow.counter: out.slot("i64")}
    memory.external = {(root.kind, root.position): pointer for root, pointer in given.pointers.items()}
    inner.tasks = Tasks(memory, main.scalars, main.tasks.names)
    inner.polling = NoPolling() if isinstance(main.polling, NoPolling) else Polling(out, main.library, frame, "%worker")
    inner.interface, inner.is_task = copy.copy(main.interface), True
    sizes = len(out.lines)
    count = int(min(length, MOST_TASKS, duration(flow) / LIGHTEST_TASK))
    first, last = (
        out.let(f"udiv i64 {out.let(f'mul i64 {task}, {length}')}, {count}")
        for task in ("%task", out.let("add i64 %task, 1"))
    )
    with out.loop(first, last) as position:
        write(out, main.library, MemoryLanes(memory.pointers[flow.counter], INDEX), position)
        inner.block(flow.bodies[0])
        inner.polling.spend(duration(flow.bodies[0]))
    size = memory.arena.size + inner.tasks.scratch_bytes
    out.lines[sizes:sizes] = [  # Only now is it known how far apart the threads' arenas lie.
        f"%skipped = mul i64 %worker, {size}",
        f"%arena = getelementptr i8, ptr {scratch}, i64 %skipped",
        f"%scratch = getelementptr i8, ptr %arena, i64 {memory.arena.size}",
        "%threads = add i64 0, 1",
    ]
    main.tasks.scratch_bytes = max(main.tasks.scratch_bytes, size)
    main.tasks.call(given, context, count)
    main.interface.threaded = True
    main.polling.spend(duration(flow))
