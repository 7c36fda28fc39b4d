"""Lets Python raise for a signal or a timeout while long code runs.

Code counts its estimated cycles, and so knows when to read the clock. The clock says when to call Python, so that an
estimate may be wrong a thousandfold. Only the calling thread does that; the others see the frame's `STOPPED` word.
"""

from __future__ import annotations

from autodiff.compiler.back import interface as abi
from autodiff.compiler.native.assembler import INDEX, INT32, POINTER, VOID, Array, IrValue, Module, Type
from autodiff.compiler.native.writer import FunctionWriter

CYCLES_BETWEEN_LOOKS, NANOSECONDS_BETWEEN_POLLS = 200_000, 25_000_000
LONG_STEP = 10_000_000  # cycles


class Polling:
    """The count of one function, which jumps to the label `stopped` once the run is to stop."""

    def __init__(self, out: FunctionWriter, library: Module, frame: str, worker: str) -> None:
        self.out, self.library, self.frame, self.worker = out, library, frame, worker
        self.budget = out.slot("i64", "0")

    def spend(self, cycles: float) -> None:
        out = self.out
        charge = int(min(cycles + 4, CYCLES_BETWEEN_LOOKS + 1))
        left = out.let(f"sub i64 {out.let(f'load i64, ptr {self.budget}')}, {charge}")
        out.do(f"store i64 {left}, ptr {self.budget}")
        with out.when(out.let(f"icmp slt i64 {left}, 0"), rarely=True):
            out.do(f"store i64 {CYCLES_BETWEEN_LOOKS}, ptr {self.budget}")
            symbol = self.library.define("poll", [POINTER, INDEX], _poll, "noinline optnone")
            out.branch(out.let(f"call i1 {symbol}(ptr {self.frame}, i64 {self.worker})"), "stopped")


class NoPolling(Polling):
    """For code that runs without Python."""

    def __init__(self) -> None:
        pass

    def spend(self, cycles: float) -> None:
        pass


def clock(library: Module) -> str:
    """An `i64(ptr)` that gives the time of day in nanoseconds. It needs two words to work in."""

    def write(time: IrValue) -> IrValue:
        # On Windows the standard name exists only in a header.
        symbol = "@_timespec64_get" if "windows" in library.host.triple else "@timespec_get"
        time.function.external(INT32, symbol, time, time.function.constant(INT32, 1))
        seconds = Array(time, INDEX)
        part = Array((seconds + 1).pointer, INT32)[0]  # a C long, which may have only 32 bits
        return seconds[0] * 10**9 + part.cast("zext", "i64")

    return library.define("clock", [POINTER], write, "noinline optnone")


def handler(library: Module) -> str:
    """An `i1(ptr frame, i64 number, i64 address)` that calls the handler, and says whether it raised."""

    def write(frame: IrValue, number: IrValue, address: IrValue) -> IrValue:
        function, words, pointers = frame.function, Array(frame, INDEX), Array(frame, POINTER)
        released, letters = ~words[abi.THREAD_STATE].equals(0), function.allocate(INT32)
        letters[0] = int.from_bytes(b"LL", "little")
        with function.when(released):
            function.external(VOID, "@PyEval_RestoreThread", pointers[abi.THREAD_STATE])
        symbol = library.declare("declare ptr @PyObject_CallFunction(ptr, ptr, ...)")
        operands = f"{pointers[abi.HANDLER]}, {letters.pointer}, {number}, {address}"
        result = function.emit(POINTER, f"call ptr (ptr, ptr, ...) {symbol}({operands})")
        function.external(VOID, "@Py_DecRef", result)
        with function.when(released):
            function.external(POINTER, "@PyEval_SaveThread")
        return result.cast("ptrtoint", "i64").equals(0)

    return library.define("handler", [POINTER, INDEX, INDEX], write, "noinline optnone")


def _poll(frame: IrValue, worker: IrValue) -> IrValue:
    function, words = frame.function, Array(frame, INDEX)
    stopped = (words + abi.STOPPED).pointer

    def is_running() -> IrValue:
        return function.emit(INDEX, f"load atomic i64, {stopped} monotonic, align 8").equals(0)

    with function.when(worker.equals(0) & is_running()):
        now = function.call(INDEX, clock(function.module), function.allocate(INDEX, 2).pointer)
        passed = now - words[abi.POLLED_AT]
        # Once Python is shutting down, a thread that asks for the GIL is ended, while workers still read its stack.
        is_alive = ~function.external(INT32, "@Py_IsInitialized").equals(0)
        with function.when(((passed > NANOSECONDS_BETWEEN_POLLS) | (passed < 0)) & is_alive):
            words[abi.POLLED_AT] = now
            raised = function.call(Type("i1"), handler(function.module), frame, now.like(abi.POLL), now.like(0))
            function.do(f"store atomic {raised.cast('zext', 'i64')}, {stopped} monotonic, align 8")
    return ~is_running()
