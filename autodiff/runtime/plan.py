"""A compiled graph, ready to call.

Each running call has a frame of its own, which holds its scalars and temporaries, so a plan may be called from many
threads and from within its own callbacks. Frames are kept for later calls. `compiler.back.interface` has the layout.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import time
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from autodiff.compiler.back import interface as abi
from autodiff.compiler.back.memory import ALIGNMENT
from autodiff.compiler.front.translate import Layouts
from autodiff.compiler.middle.program import Buffer, CallStep
from autodiff.compiler.pipeline import compile_graph
from autodiff.graph.function import Function
from autodiff.runtime import pool
from autodiff.runtime.loader import load
from autodiff.runtime.pacing import Pacer
from autodiff.runtime.strided import Strided

Result = tuple[Any, ...] | int
MANY_SHORT_JOBS, SHORT_PLAN = 20, 1_000_000  # The second is in cycles.

# The generated code releases the GIL itself when that is worth it, and leaves a callback's exception set.
_Entry = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.py_object)

# A call of a small plan takes under a microsecond, so its Python is written out, with no loop over the arguments.
_CALL = """
def call({inputs} *, deadline=None):
    try:
        frame = frames.pop()
    except IndexError:
        frame = new_frame()
    memory, header, {scalars} = frame
    {before}
    status = entry((memory, handler if deadline is None else partial(handle, deadline), {arrays}))
    {after}
    result = stopped(status, header) if status else ({results})
    frames.append(frame)
    return strided(call, deadline, {inputs}) if result is None else result
"""


def compile_function(function: Function) -> Plan:
    """Compile a graph whose shapes are all known."""
    return Plan(function)


class Plan:
    """`call(*inputs)` gives a tuple of new arrays and NumPy scalars, or the position of the first guard that failed.

    The caller answers for the inputs: an ndarray of the right shape and dtype for each, or a number for a scalar.
    `steps` says what the plan does.
    """

    def __init__(self, function: Function, timed: bool = False, layouts: Layouts | None = None) -> None:
        text, interface, self.steps = compile_graph(function, timed, layouts or {})
        self.code = load(text)
        handle = partial(_handle, [*map(_binding, interface.callbacks)])
        self.interface, self.handle = interface, handle
        self.needs_gil = bool(interface.callbacks) or "@PyEval_SaveThread" in text
        variant = None if timed or layouts else partial(Plan, function, False)
        is_paced = interface.short_jobs >= MANY_SHORT_JOBS or interface.cycles < SHORT_PLAN
        pacer = Pacer() if interface.threaded and is_paced and not timed else None
        self.call = _caller(interface, self.code, handle, Strided(interface.inputs, variant), pacer)

    def run(self, inputs: Sequence[Any], timeout: float | None = None, threads: int | None = None) -> Result:
        """As `call`. Raises TimeoutError at the first pause between steps that comes after `timeout` seconds."""
        deadline = None if timeout is None else time.monotonic() + timeout
        with contextlib.nullcontext() if threads is None else pool.limit(threads):
            return self.call(*inputs, deadline=deadline)


class BoundPlan:
    """A plan without scalars, tied to fixed arrays, which machine code runs as `entry(argument)`.

    `arrays` are its inputs and then its outputs. The caller must hold the GIL if the plan `needs_gil`.
    """

    def __init__(self, plan: Plan, arrays: Sequence[np.ndarray]) -> None:
        memory, self._header = _new_frame(plan.interface)
        self._plan, self._items = plan, (memory, partial(plan.handle, None), *arrays)
        self.entry, self.argument = plan.code.address(abi.ENTRY), id(self._items)

    def prepare(self) -> None:
        """Call this before each series of runs."""
        if self._plan.interface.threaded:
            self._header[abi.THREADS] = pool.thread_count()

    def explain(self, status: int) -> int | None:
        """Raise the error for a status other than 0, or return the guard that failed."""
        return _stopped(self._plan.interface, status, self._header)


class TimedPlan:
    """A plan with a clock around each of its `steps`."""

    def __init__(self, function: Function) -> None:
        self._plan = Plan(function, timed=True)
        self.steps = self._plan.steps

    def profile(
        self, inputs: Sequence[Any], timeout: float | None = None, threads: int | None = None
    ) -> tuple[Result, list[tuple[float, int]]]:
        """As `Plan.run`, with each step's seconds and number of runs. A loop's or branch's time includes its body's."""
        table = np.zeros((len(self.steps), 2), np.int64)
        result = self._plan.run([*inputs, table], timeout, threads)
        return result, [(nanoseconds / 1e9, runs) for nanoseconds, runs in table.tolist()]


def _caller(
    interface: abi.Interface, code: Any, handle: Callable[..., None], strided: Strided, pacer: Pacer | None
) -> Callable[..., Result]:
    inputs = [f"input{at}" for at in range(len(interface.inputs))]
    before = [f"{kind}{at}_slot[0] = {kind}{at}" for kind, at in interface.scalars if kind == "input"]
    before += [f"output{at} = empty(shape{at}, dtype{at})" for kind, at in interface.arrays if kind == "output"]
    before += [f"header[{abi.THREADS}] = thread_count()"] * interface.threaded

    def listed(names: Any) -> str:
        return "".join(f"{name}, " for name in names)

    source = _CALL.format(
        inputs=listed(inputs),
        scalars=listed(f"{kind}{at}_slot" for kind, at in interface.scalars),
        before="; ".join(before),
        after="if pacer.started: pacer.stop()" if pacer else "",
        arrays=listed(f"{kind}{at}" for kind, at in interface.arrays),
        results=listed(f"output{at}{'' if spec.shape else '_slot[0]'}" for at, spec in enumerate(interface.outputs)),
    )
    names: dict[str, Any] = {
        **{
            f"{name}{at}": getattr(spec, name)
            for at, spec in enumerate(interface.outputs)
            for name in ("shape", "dtype")
        },
        "code": code,  # keeps the machine code mapped for as long as `call` lives
        "entry": _Entry(code.address(abi.ENTRY)),
        "frames": [],
        "new_frame": partial(_new_frame, interface),
        "handler": partial(handle, None),
        "handle": handle,
        "partial": partial,
        "stopped": partial(_stopped, interface),
        "thread_count": pacer.threads if pacer else pool.thread_count,
        "pacer": pacer,
        "empty": np.empty,
        "strided": strided,
    }
    exec(compile(source, "<autodiff plan>", "exec"), names)
    return names["call"]


def _new_frame(interface: abi.Interface) -> tuple[Any, ...]:
    scratch = interface.arena_offset + interface.arena_bytes
    size = scratch + interface.scratch_bytes * (os.cpu_count() or 1)
    raw = np.zeros(size + ALIGNMENT, np.uint8)  # pages cost nothing until they are touched
    memory = raw[-raw.ctypes.data % ALIGNMENT :]
    header = memory[: 8 * (abi.HEADER_WORDS + len(interface.constants))].view(np.int64)
    header[abi.THREADS], header[abi.SCRATCH] = 1, memory.ctypes.data + scratch
    header[abi.HEADER_WORDS :] = [array.ctypes.data for array in interface.constants]
    specs = {"input": interface.inputs, "output": interface.outputs}
    slots = [np.ndarray(1, specs[kind][at].dtype, memory, offset) for (kind, at), offset in interface.scalars.items()]
    return memory, header.data, *slots


def _stopped(interface: abi.Interface, status: int, header: memoryview) -> int | None:
    """The guard that failed, or None if an input is not contiguous."""
    if status == abi.NOT_CONTIGUOUS:
        return None
    failure = interface.failures[status - 1]
    if failure.guard is None:
        raise failure.exception(failure.message.format(header[abi.PAYLOAD]))
    return failure.guard


def _array_at(address: int, buffer: Buffer) -> np.ndarray:
    return np.ndarray(buffer.shape, buffer.dtype, memoryview((ctypes.c_char * buffer.nbytes).from_address(address)))


def _binding(call: CallStep) -> Callable[[int], Callable[[], None]]:
    """Gives the callback for a table of addresses. These seldom change, so its arrays are seldom made again."""
    arrays = call.operands + call.results

    @lru_cache(maxsize=8)
    def bound(addresses: bytes) -> Callable[[], None]:
        memory = [_array_at(address, x.buffer) for address, x in zip(memoryview(addresses).cast("P"), arrays)]
        return call.callee.bind(*memory)  # type: ignore[union-attr]

    return lambda table: bound(ctypes.string_at(table, 8 * len(arrays)))


def _handle(
    bindings: list[Callable[[int], Callable[[], None]]], deadline: float | None, number: int, table: int
) -> None:
    """Merely entering Python runs its signal handlers, which is how Ctrl-C stops a plan."""
    if deadline is not None and time.monotonic() > deadline:
        raise TimeoutError("The compiled graph did not finish within its timeout.")
    if number != abi.POLL:
        bindings[number](table)()
