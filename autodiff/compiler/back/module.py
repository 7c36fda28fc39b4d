"""The main function of a plan: its steps in order, with their loops, branches, calls and exits."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

from autodiff.compiler.back import interface as abi
from autodiff.compiler.back.evaluation import Evaluation
from autodiff.compiler.back.interface import Interface
from autodiff.compiler.back.memory import MainMemory
from autodiff.compiler.back.nests import NestWriter
from autodiff.compiler.back.parallel_loops import is_parallel, write_parallel
from autodiff.compiler.back.polling import LONG_STEP, NoPolling, Polling, handler
from autodiff.compiler.back.routines import write_routine
from autodiff.compiler.back.scalars import Scalars
from autodiff.compiler.back.tasks import Tasks
from autodiff.compiler.back.timers import Timers
from autodiff.compiler.back.transfers import MemoryLanes, read, write
from autodiff.compiler.front.terms import BOOL, INDEX, Failure, Routine
from autodiff.compiler.middle.costs import duration
from autodiff.compiler.middle.expressions import postorder
from autodiff.compiler.middle.program import Block, CallStep, CheckStep, FlowStep, Nest, Schedule, Step, Tiles
from autodiff.compiler.middle.spaces import Spaces
from autodiff.compiler.native.library import Library
from autodiff.compiler.native.writer import FunctionWriter

# In cycles.
LONGEST_WITH_GIL, SHORTEST_COUNTED, HOT, SHORT_JOB = 50_000, 1_000_000, 1_000, 150_000
CALL = 20
LONGEST_OPTIMISED = 10_000  # expressions
IDLE_SHARE = 0.01


def _own_cycles(step: Step | Block) -> float:
    """The time that the step spends in the main function itself."""
    if isinstance(step, Block):
        return sum(map(_own_cycles, step.steps))
    if isinstance(step, FlowStep):
        return step.trips * max(map(_own_cycles, step.bodies))
    return duration(step) if isinstance(step, Nest) else CALL


def _length(step: Step | Block) -> int:
    """How much the step adds to the main function."""
    if isinstance(step, (Block, FlowStep)):
        return sum(map(_length, step.steps if isinstance(step, Block) else step.bodies))
    return len(step.exprs) + 30 * len(step.variables) if isinstance(step, Nest) else 10


def _may_not_end(block: Block) -> bool:
    flows = [step for step in block.steps if isinstance(step, FlowStep)]
    return any(flow.control.name == "while" or any(map(_may_not_end, flow.bodies)) for flow in flows)


class ModuleWriter:
    """Writes the entry that Python calls. What the caller must know about the module is added to `interface`."""

    signature = f"i64 @{abi.ENTRY}(ptr %items)"

    def __init__(self, block: Block, spaces: Spaces, interface: Interface) -> None:
        is_long, is_idle = _length(block) > LONGEST_OPTIMISED, _own_cycles(block) < IDLE_SHARE * duration(block)
        self.interface, self.library, self.is_long = interface, Library(), is_long
        # Optimising one function takes more than linear time, so a long one is not optimised and its nests move out.
        # Nor is one that leaves nearly all the work to others, which makes it four times quicker to compile.
        self.out = FunctionWriter(self.signature + " noinline optnone" * (is_long or is_idle))
        self.memory, self.scalars = MainMemory(self.out, self.library, spaces, not is_long), Scalars(self.library)
        self.tasks = Tasks(self.memory, self.scalars)
        self.cycles = cache(duration)
        self.repeats = 1.0
        self.is_task = False  # whether the steps being written may run on any thread

    def write(self, block: Block, timed: Sequence[Sequence[Step]]) -> None:
        """Each run of steps in `timed` gets a clock."""
        out = self.out
        self.status = out.slot("i64", str(abi.DONE))
        self.is_timed = bool(timed)  # The clocks belong to one thread.
        self.read_arguments()
        self.polling = self.start_polling()
        table = self.memory.external["input", len(self.interface.inputs) - 1] if timed else ""
        self.timers = Timers(out, self.library, timed, table)
        releases_gil = self.releases_gil(block)
        if releases_gil:
            thread = out.let(f"call ptr {self.library.declare('declare ptr @PyEval_SaveThread()')}()")
            out.do(f"store ptr {thread}, ptr {self.word(abi.THREAD_STATE)}")
        self.block(block)
        out.enter("exit")
        if releases_gil:
            out.do(f"call void {self.library.declare('declare void @PyEval_RestoreThread(ptr)')}(ptr {thread})")
        out.do(f"ret i64 {out.let(f'load i64, ptr {self.status}')}")
        out.lines += ["stopped:", f"store i64 {abi.RAISED}, ptr {self.status}", "br label %exit"]
        out.lines += ["strided:", f"ret i64 {abi.NOT_CONTIGUOUS}"]
        self.interface.cycles = self.cycles(block)
        self.interface.arena_bytes, self.interface.scratch_bytes = self.memory.arena.size, self.tasks.scratch_bytes

    def text(self) -> str:
        return "\n".join([self.out.text(), self.tasks.text(), self.library.text()])

    def start_polling(self) -> Polling:
        return Polling(self.out, self.library, self.frame, "0")

    def releases_gil(self, block: Block) -> bool:
        return self.cycles(block) > LONGEST_WITH_GIL or _may_not_end(block)

    def word(self, position: int) -> str:
        return self.out.offset(self.frame, 8 * position)

    def read_header(self) -> None:
        out = self.out
        out.do(f"%arena = getelementptr i8, ptr {self.frame}, i64 {self.interface.arena_offset}")
        out.do(f"%threads = load i64, ptr {self.word(abi.THREADS)}")
        out.do(f"%scratch = load ptr, ptr {self.word(abi.SCRATCH)}")

    def read_arguments(self) -> None:
        out, interface, external = self.out, self.interface, self.memory.external

        def field(pointer: str, offset: int, type: str = "ptr") -> str:
            return out.let(f"load {type}, ptr {out.offset(pointer, offset)}")

        frame, python_handler, *arrays = (
            field("%items", abi.TUPLE_ITEMS + 8 * at) for at in range(2 + len(interface.arrays))
        )
        self.frame = field(frame, abi.ARRAY_DATA)
        out.do(f"store ptr {python_handler}, ptr {self.word(abi.HANDLER)}")
        self.read_header()
        flags = str(abi.CONTIGUOUS_AND_ALIGNED)
        for key, array in zip(interface.arrays, arrays):
            external[key] = field(array, abi.ARRAY_DATA)
            if key[0] == "input":
                flags = out.let(f"and i32 {flags}, {field(array, abi.ARRAY_FLAGS, 'i32')}")
        out.branch(out.let(f"icmp ne i32 {flags}, {abi.CONTIGUOUS_AND_ALIGNED}"), "strided")
        external.update({key: out.offset(self.frame, offset) for key, offset in interface.scalars.items()})
        for position in range(len(interface.constants)):
            external["constant", position] = field(self.frame, 8 * (abi.HEADER_WORDS + position))

    def block(self, block: Block) -> None:
        for step in self.memory.steps(block):
            self.timers.before(step)
            self.step(step)
            self.timers.after(step)
            if not isinstance(step, FlowStep) and self.cycles(step) > SHORTEST_COUNTED:
                self.polling.spend(self.cycles(step))
        for carry in block.swaps:
            self.memory.swap(carry)

    def step(self, step: Step) -> None:
        if isinstance(step, Nest):
            hot = self.repeats * self.cycles(step) > HOT
            if self.is_long and step.variables:
                self.tasks.nest(step, hot)
            else:
                NestWriter(step, self.memory, self.scalars, {}, hot and not self.is_long)
        elif isinstance(step, Tiles):
            polls = self.cycles(step) > LONG_STEP and not (self.is_task or isinstance(self.polling, NoPolling))
            self.tasks.tiles(step, self.frame if polls else None)
            self.interface.threaded |= step.tasks > 1
            self.interface.short_jobs += self.repeats * (step.tasks > 1 and self.cycles(step) < SHORT_JOB)
        elif isinstance(step, CheckStep):
            self.check(step)
        elif isinstance(step, FlowStep) and not (self.is_task or self.is_long or self.is_timed) and is_parallel(step):
            write_parallel(step, self)
        elif isinstance(step, FlowStep):
            self.flow(step)
        elif isinstance(step, CallStep):
            self.call(step)

    def check(self, check: CheckStep) -> None:
        out, state = self.out, Evaluation(self.memory, self.scalars, Schedule(), {}, self.repeats > HOT)
        state.compute(postorder(check.exprs, {}))
        failed, *payload = (state.get(expr).text for expr in check.exprs)
        with out.when(failed):
            for value in payload:
                out.do(f"store i64 {value}, ptr {self.word(abi.PAYLOAD)}")
            self.fail(check.failure)

    def fail(self, failure: Failure) -> None:
        self.interface.failures.append(failure)
        self.out.do(f"store i64 {len(self.interface.failures)}, ptr {self.status}")
        self.out.branch("true", "exit")

    def flow(self, flow: FlowStep) -> None:
        out, control, body = self.out, flow.control, flow.bodies[0]

        def first_carry() -> str:
            return read(out, self.library, MemoryLanes(self.memory.pointer(body.carries[0].root), BOOL))

        if control.name == "cond":
            for side in out.either(first_carry()):
                self.block(flow.bodies[not side])
            return
        repeats, self.repeats = self.repeats, self.repeats * flow.trips
        if flow.counter:
            with out.loop(*((control.length - 1, -1, -1) if control.reverse else (0, control.length, 1))) as position:
                write(out, self.library, MemoryLanes(self.memory.pointer(flow.counter), INDEX), position)
                self.block(body)
                if self.cycles(flow) > SHORTEST_COUNTED:
                    self.polling.spend(self.cycles(body))
        else:
            top = out.name("b")
            out.enter(top)
            with out.when(first_carry()):
                self.block(body)
                self.polling.spend(self.cycles(body))
                out.branch("true", top)
        self.repeats = repeats

    def call(self, call: CallStep) -> None:
        out, arrays = self.out, call.operands + call.results
        pointers = [out.offset(self.memory.pointer(x.buffer.root), x.offset * x.buffer.dtype.itemsize) for x in arrays]
        if isinstance(call.callee, Routine):
            self.interface.threaded |= write_routine(call, pointers, self.memory, self.polling)
        else:
            self.call_back(call, pointers)

    def call_back(self, call: CallStep, pointers: list[str]) -> None:
        out = self.out
        table = out.slot(f"[{len(pointers)} x ptr]")
        for position, pointer in enumerate(pointers):
            out.do(f"store ptr {pointer}, ptr {out.offset(table, position, 'ptr')}")
        address = out.let(f"ptrtoint ptr {table} to i64")
        arguments = f"ptr {self.frame}, i64 {len(self.interface.callbacks)}, i64 {address}"
        out.branch(out.let(f"call i1 {handler(self.library)}({arguments})"), "stopped")
        self.interface.callbacks.append(call)
