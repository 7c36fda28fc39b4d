"""Calls to native routines, once or for each matrix of a batch. Threads share a batch of small matrices by matrix."""

from __future__ import annotations

import math

from autodiff.compiler.back.memory import MainMemory, aligned
from autodiff.compiler.back.polling import LONG_STEP, Polling
from autodiff.compiler.front.terms import STATUS, Routine
from autodiff.compiler.middle.costs import duration
from autodiff.compiler.middle.program import CallStep
from autodiff.compiler.middle.tiling import USUAL_TASKS
from autodiff.compiler.native import tiles
from autodiff.compiler.native.assembler import INDEX, INT32, POINTER, Array, IrValue, Type, at_most
from autodiff.compiler.native.library import Library
from autodiff.compiler.native.workers import parallel_for

LIGHTEST_SHARE, HEAVIEST_UNSHARED = 15_000, 1_000_000  # cycles of a task, and of a matrix that one thread takes


def write_routine(call: CallStep, pointers: list[str], memory: MainMemory, polling: Polling) -> bool:
    """Returns whether the call uses the pool."""
    routine, out, library = call.callee, memory.out, memory.library
    assert isinstance(routine, Routine)
    native, count, cycles = _native(library, routine, call), math.prod(routine.batch), duration(call)
    # LAPACK has threads of its own, and so has a routine on a large matrix.
    is_shared = cycles / count <= HEAVIEST_UNSHARED and not routine.name.startswith("complex")
    tasks = int(max(1, min(count, USUAL_TASKS, cycles / LIGHTEST_SHARE))) if is_shared else 1
    tasks = 1 if native.parallel and tasks < USUAL_TASKS // 2 else tasks
    offset = memory.arena.take(aligned(native.scratch) * tasks)
    scratch = out.offset("%arena", offset)
    if count == 1:
        status = pointers.pop() if _has_status(routine) else None
        result = out.let(f"call i32 {native.symbol}({_listed([*pointers, scratch])}, i64 %threads)")
        if status:
            out.do(f"store i32 {result}, ptr {status}")
    else:
        symbol, chunk = _batched(library, native, routine, call, tasks), max(tasks, int(count * LONG_STEP / cycles))
        with out.loop(0, count, chunk) as start:
            stop = out.least(out.let(f"add i64 {start}, {chunk}"), count)
            out.do(f"call void {symbol}({_listed([*pointers, scratch])}, i64 {start}, i64 {stop}, i64 %threads)")
            if chunk < count:
                polling.spend(LONG_STEP)
    memory.arena.give_back(offset)
    return native.parallel or tasks > 1


def _listed(pointers: list[str]) -> str:
    return ", ".join(f"ptr {pointer}" for pointer in pointers)


def _has_status(routine: Routine) -> bool:
    return routine.results[-1] == (routine.batch, STATUS)


def _native(library: Library, routine: Routine, call: CallStep) -> tiles.NativeRoutine:
    if routine.name != "gemm":
        return getattr(library, routine.name)(*routine.options)
    (m, n, k), (left, right) = routine.options, ((x.strides[-2], x.strides[-1]) for x in call.operands)
    return library.gemm(call.results[0].buffer.dtype, m, n, k, left, right)


def _batched(library: Library, native: tiles.NativeRoutine, routine: Routine, call: CallStep, tasks: int) -> str:
    """A `void(*arrays, scratch, start, stop, threads)` that runs the routine on this part of the batch."""
    batch, byte = routine.batch, Type("i8")
    steps = [[step * x.buffer.dtype.itemsize for step in x.strides[: len(batch)]] for x in call.operands + call.results]
    name = ".".join(map(str, ["batch", native.symbol[1:], tasks, *batch, *(step for row in steps for step in row)]))

    def task(index: IrValue, *shared: IrValue) -> None:
        *firsts, scratch, start, stop, threads = shared
        function, share = index.function, (stop - start + (tasks - 1)) // tasks
        with function.loop(start + index * share, at_most(start + (index + 1) * share, stop)) as at:
            arrays = [Array(pointer, byte) for pointer in firsts]
            for axis, extent in enumerate(batch):
                position = at // math.prod(batch[axis + 1 :]) % extent
                arrays = [array + position * row[axis] for array, row in zip(arrays, steps)]
            status = arrays.pop() if _has_status(routine) else None
            arrays.append(Array(scratch, byte) + index * aligned(native.scratch))
            result = function.call(
                INT32, native.symbol, *(x.pointer for x in arrays), threads.like(1) if tasks > 1 else threads
            )
            if status:
                Array(status.pointer, INT32)[0] = result

    def write(*parameters: IrValue) -> None:
        parallel_for(f"{name}.task", task, tasks, parameters[-1] if tasks > 1 else None, *parameters)

    return library.define(name, [POINTER] * (len(steps) + 1) + [INDEX] * 3, write)
