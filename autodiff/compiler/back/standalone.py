"""A plan as one C function that needs no Python: `int name(const T *argument..., T *result...)`.

Its constants are part of the module, it runs on the calling thread, and it stops with a status where a plan in Python
would call back for a rare input.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from autodiff.compiler.back import interface as abi
from autodiff.compiler.back.memory import ALIGNMENT, PADDING
from autodiff.compiler.back.module import ModuleWriter
from autodiff.compiler.back.polling import NoPolling
from autodiff.compiler.front.terms import Failure, PythonCall
from autodiff.compiler.middle.program import CallStep, Step
from autodiff.compiler.native import foreign, workers
from autodiff.compiler.native.assembler import IrValue, where
from autodiff.compiler.native.precision import horner
from autodiff.compiler.native.special import BERNOULLI
from autodiff.compiler.native.writer import FunctionWriter
from gradients import UnsupportedError
from gradients.errors import Site

NO_MEMORY = -1
_LARGEST_STATIC = 2**30  # The small code model reaches 2 GB of data in all.


class StandaloneWriter(ModuleWriter):
    """Writes `i64 run(ptr frame, ptr *pointers)`, with a pointer for each input and then for each output."""

    signature = "internal i64 @plan.run(ptr %frame, ptr %pointers)"

    def read_arguments(self) -> None:
        out, interface, external = self.out, self.interface, self.memory.external
        self.frame = "%frame"
        self.read_header()
        keys = [("input", at) for at in range(len(interface.inputs))]
        for position, key in enumerate(keys + [("output", at) for at in range(len(interface.outputs))]):
            external[key] = out.let(f"load ptr, ptr {out.offset('%pointers', position, 'ptr')}")
        for position, array in enumerate(interface.constants):
            external["constant", position] = self.library.declare(_data(f"constant{position}", array))
        # A symbol keeps its first text, so these stand in for the declarations that the steps would add.
        self.library.declare(_serial_pool())
        for name, write in (("gammaln", _gammaln), ("psi", _psi)):
            if special := foreign.special_function(name):
                self.library.substitutes[special[0]] = write

    def start_polling(self) -> NoPolling:
        return NoPolling()

    def releases_gil(self, block: object) -> bool:
        return False

    def step(self, step: Step) -> None:
        super().step(step)
        if symbol := next((x for x in self.library.symbols if foreign.SYMBOL.match(x)), None):
            nests = getattr(step, "nests", [step])
            raise _refusal(f"SciPy's {symbol.rpartition('.')[2]}", [x for nest in nests for x in nest.sites])

    def call_back(self, call: CallStep, pointers: list[str]) -> None:
        assert isinstance(call.callee, PythonCall)
        if not call.callee.is_fallback:
            raise _refusal(f"Python for {call.callee.name}", call.sites)
        self.fail(Failure(None, NotImplementedError, f"{call.callee.name} needs NumPy for this input"))

    def c_function(self, name: str, captured: Mapping[int, np.ndarray], arguments: Sequence[int | None]) -> str:
        """The entry. `arguments` gives the input, if any, of each parameter; the other inputs are `captured`."""
        interface, count = self.interface, len(self.interface.inputs)
        parameters = [f"%argument{at}" for at in range(len(arguments))]
        results = [f"%result{at}" for at in range(len(interface.outputs))]
        linkage = "dllexport " * ("windows" in self.library.host.triple)
        out = FunctionWriter(f"{linkage}i32 @{name}({', '.join(f'ptr {x}' for x in parameters + results)})")
        inputs = {at: f"@plan.captured{at}" for at in captured} | dict(zip(arguments, parameters))
        pointers = out.slot(f"[{count + len(results)} x ptr]")
        for position, pointer in enumerate([*(inputs[at] for at in range(count)), *results]):
            out.do(f"store ptr {pointer}, ptr {out.offset(pointers, position, 'ptr')}")
        scratch = interface.arena_offset + interface.arena_bytes
        size = scratch + interface.scratch_bytes
        texts = [_data(f"captured{at}", array) for at, array in captured.items()]

        def run(frame: str) -> str:
            out.do(f"store i64 1, ptr {out.offset(frame, abi.THREADS, 'i64')}")
            out.do(f"store ptr {out.offset(frame, scratch)}, ptr {out.offset(frame, abi.SCRATCH, 'i64')}")
            status = out.let(f"call i64 @plan.run(ptr {frame}, ptr {pointers})")
            return out.let(f"trunc i64 {status} to i32")

        # One call at a time has the module's own frame, so a program with one thread never allocates.
        if size <= _LARGEST_STATIC:
            texts += [f"@plan.frame = internal global [{size} x i8] zeroinitializer, align {ALIGNMENT}"]
            texts += ["@plan.busy = internal global i32 0"]
            with out.when(out.let(f"icmp eq i32 {out.let('atomicrmw xchg ptr @plan.busy, i32 1 acquire')}, 0")):
                status = run("@plan.frame")
                out.do("store atomic i32 0, ptr @plan.busy release, align 4")
                _return(out, status)
        block = out.let(f"call ptr {self.library.declare('declare ptr @malloc(i64)')}(i64 {size + ALIGNMENT})")
        with out.when(out.let(f"icmp eq ptr {block}, null")):
            _return(out, NO_MEMORY)
        behind = out.let(f"sub i64 0, {out.let(f'ptrtoint ptr {block} to i64')}")
        status = run(out.offset(block, out.let(f"and i64 {behind}, {ALIGNMENT - 1}")))
        out.do(f"call void {self.library.declare('declare void @free(ptr)')}(ptr {block})")
        out.do(f"ret i32 {status}")
        return "\n".join([*texts, out.text()])


def _return(out: FunctionWriter, status: int | str) -> None:
    out.lines += [f"ret i32 {status}", f"{out.name('b')}:"]


def _refusal(what: str, sites: Sequence[Site | None]) -> UnsupportedError:
    return UnsupportedError(
        f"The plan calls {what} here, which an exported function cannot.",
        "write this step with functions that have kernels; `.explain(*args)` lists the calls that a plan makes.",
        next(filter(None, sites), None),
    )


def _data(name: str, array: np.ndarray) -> str:
    data = array.tobytes() + bytes(PADDING)
    escaped = "\\" + data.hex("\\")
    return f'@plan.{name} = private constant [{len(data)} x i8] c"{escaped}", align {ALIGNMENT}'


def _serial_pool() -> str:
    out = FunctionWriter(f"internal void @{workers.PARALLEL_FOR}(ptr %task, ptr %context, i64 %count, i64 %threads)")
    with out.loop(0, "%count") as index:
        out.do(f"call void %task(ptr %context, i64 {index}, i64 0)")
    out.do("ret void")
    return out.text()


# Our formulas leave these two to SciPy where x is not positive, or is beyond 1e±300.


def _gammaln(x: IrValue, _: IrValue) -> IrValue:
    return where(x.equals(-math.inf), x, x.function.external(x.type, "@lgamma", x))


def _psi(x: IrValue, _: IrValue) -> IrValue:
    """By reflection, the recurrence and the asymptotic series."""

    def c(name: str, y: IrValue) -> IrValue:
        return x.function.external(x.type, f"@{name}", y)

    y = where(x < 0, 1 - x, x)
    total, inverse = c("log", y + 16) - 1 / y, 1 / (y + 16)
    for k in range(1, 16):
        total = total - 1 / (y + k)
    series = horner(inverse * inverse, [b / (2 * k) for k, b in enumerate(BERNOULLI, 1)])
    total = total - inverse * (0.5 + inverse * series)
    fraction = x - c("rint", x)
    reflected = where(fraction.equals(0), math.nan, total - math.pi / c("tan", fraction * math.pi))
    return where(x < 0, reflected, total)
