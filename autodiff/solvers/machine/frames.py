"""The Python side of a loop: its record, the arrays behind that, and the kernels that it calls."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import numpy as np
from scipy import LowLevelCallable

from autodiff.compiler.back.interface import ARRAY_DATA
from autodiff.compiler.native.assembler import POINTER, IrValue
from autodiff.graph.leaves import GuardFailed
from autodiff.solvers.machine import bdf, drivers, explicit, radau, scans
from autodiff.solvers.machine.language import Routines, View
from autodiff.solvers.machine.records import PROGRESS, RUNNING, Solver

if TYPE_CHECKING:
    from autodiff.runtime.plan import BoundPlan
    from autodiff.solvers.kernels import Kernel

Checkpoint = tuple[dict[str, float], list[np.ndarray]]
_LIBRARIES: dict[str, dict[str, Callable[[View], None]]] = {
    "explicit": {
        "trace": partial(drivers.trace, explicit),
        "follow": partial(drivers.follow, explicit),
        "sum_samples": explicit.sum_samples,
    },
    "bdf": {"trace": partial(drivers.trace, bdf)},
    "radau": {"trace": partial(drivers.trace, radau), "follow": partial(drivers.follow, radau)},
    "reading": {"states_at": drivers.states_at},
    "scans": {loop.__name__: loop for loop in (scans.sample, scans.find_switches, scans.refine, scans.integrate)},
}
_WORTH_COMPILING = 3000  # So many calls of a graph in Python take about as long as compiling it.
_STEPS_IN_PYTHON, _ENTRIES_AT_ONCE = 100, 2_000_000
_pointer_at = ctypes.c_void_p.from_address

# Python is entered as `PyObject_IsTrue(callee)`, which has a plan's signature: 0, or -1 with the exception set.
_PYTHON_ENTRY = ctypes.cast(ctypes.pythonapi.PyObject_IsTrue, ctypes.c_void_p).value


def _on_record(write: Callable[[View], None], pointer: IrValue) -> None:
    write(View(pointer, Solver))


@functools.cache
def _library(name: str) -> tuple[Any, dict[tuple[str, bool], Callable[[int], None]]]:
    """The code, and each loop in it by its name and by whether it keeps the GIL."""
    from autodiff.runtime.loader import load

    module, loops = Routines(), _LIBRARIES[name]
    for loop, write in loops.items():
        module.export(loop, [POINTER], partial(_on_record, write))
    if name == "scans":
        scans.as_integrand(module)
    code, prototypes = load(module.text()), {False: ctypes.CFUNCTYPE, True: ctypes.PYFUNCTYPE}
    return code, {
        (loop, keeps): prototype(None, ctypes.c_void_p)(code.address(loop))
        for loop in loops
        for keeps, prototype in prototypes.items()
    }


class _InPython:
    def __init__(self, kernel: Kernel, inputs: Sequence[np.ndarray], result: np.ndarray) -> None:
        self.function, self.inputs, self.result = kernel.plain, inputs, result
        self.calls = 0

    def __bool__(self) -> bool:
        self.calls += 1
        self.result[:] = self.function(*[x[()] for x in self.inputs]).reshape(-1)
        return False


class Frame:
    """One thread's memory for the loops of a `library`. Its kernels read `time`, `state`, `vector` and `values`."""

    def __init__(self, library: str, state: int, vector: int, likes: Sequence[Any]) -> None:
        self.solver: Any = Solver()
        self._loops = _library(library)[1]
        self.time, self.state, self.vector = np.zeros(()), np.zeros(state), np.zeros(vector)
        self.values = [np.zeros(x.shape, x.dtype) for x in likes]
        self._address = ctypes.addressof(self.solver)  # type: ignore[arg-type]
        self._kept: list[np.ndarray] = []
        self._allocated: list[np.ndarray] = []
        self.borrowed: list[np.ndarray] = []
        self._plans: dict[int, BoundPlan] = {}
        self._in_python: dict[str, tuple[Kernel, _InPython]] = {}
        self._plans_need_gil = False
        self.point(self.solver, time=self.time, state=self.state, vector=self.vector)

    def point(self, record: Any, **arrays: np.ndarray) -> None:
        """Make fields of `record` lead to contiguous arrays, for good."""
        self.borrow(record, **arrays)
        self._kept += arrays.values()

    def borrow(self, record: Any, **arrays: np.ndarray) -> None:
        """As `point`, until the frame is given back."""
        self.borrowed += arrays.values()
        for name, array in arrays.items():
            setattr(record, name, _pointer_at(id(array) + ARRAY_DATA))  # `array.ctypes` takes ten times as long.

    def allocate(self, record: Any, name: str, *shape: int, dtype: type = float) -> np.ndarray:
        array: np.ndarray = np.zeros(shape, dtype)
        self.point(record, **{name: array})
        self._allocated.append(array)
        return array

    def save(self) -> Checkpoint:
        return {name: getattr(self.solver, name) for name in PROGRESS}, [x.copy() for x in self._allocated]

    def restore(self, checkpoint: Checkpoint) -> None:
        """Go on from where a frame of the same kind was."""
        for name, number in checkpoint[0].items():
            setattr(self.solver, name, number)
        for array, saved in zip(self._allocated, checkpoint[1], strict=True):
            array[...] = saved

    def bind(self, name: str, kernel: Kernel, inputs: Sequence[np.ndarray], size: int) -> None:
        """Have the callee of this name evaluate `kernel`, whose result is `size` doubles, on some of the buffers."""
        callee = attrgetter(name)(self.solver)
        callee.size, in_python = size, _InPython(kernel, inputs, self.allocate(callee, "result", size))
        callee.entry, callee.argument = _PYTHON_ENTRY, id(in_python)
        self._in_python[name] = kernel, in_python
        if kernel.native:
            self._compile(name)

    def _compile(self, name: str) -> None:
        from autodiff.runtime.plan import BoundPlan

        kernel, replaced = self._in_python.pop(name)
        bound = BoundPlan(kernel.flat_plan, [x.reshape(-1) for x in (*replaced.inputs, replaced.result)])
        self._plans[bound.argument] = bound
        self._plans_need_gil |= kernel.flat_plan.needs_gil
        callee = attrgetter(name)(self.solver)
        callee.entry, callee.argument = bound.entry, bound.argument

    def load(self, values: Sequence[Any]) -> None:
        for buffer, value in zip(self.values, values):
            buffer[...] = value
        for plan in self._plans.values():
            plan.prepare()

    def run(self, loop: str) -> int:
        """Run a loop until it returns, and give its status."""
        solver = self.solver
        solver.status, solver.failure = RUNNING, 0
        self._loops[loop, self._plans_need_gil or bool(self._in_python)](self._address)
        if solver.failure:
            self.raise_failure()
        return solver.status

    def raise_failure(self) -> None:
        status, self.solver.failure = self.solver.failure, 0
        self._plans[self.solver.culprit].explain(status)
        raise GuardFailed

    @functools.cached_property
    def integrand(self) -> Any:
        """The `rate` of a frame for scans, as QUADPACK takes it, unless it may enter Python and raise there."""
        if self._in_python or self._plans_need_gil:
            return None
        prototype = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_double, ctypes.c_void_p)
        return LowLevelCallable(prototype(_library("scans")[0].address("integrand")), ctypes.c_void_p(self._address))

    def step(self, loop: str) -> int:
        """As `run`, for so many steps that Ctrl-C need not wait long."""
        for name, (kernel, callee) in list(self._in_python.items()):
            if kernel.graph is not None and callee.calls > _WORTH_COMPILING:
                self._compile(name)
        self.solver.budget = _STEPS_IN_PYTHON if self._in_python else _ENTRIES_AT_ONCE // (self.solver.size + 100) + 1
        return self.run(loop)


F = TypeVar("F", bound=Frame)


class Frames(Generic[F]):
    """Frames of one kind, kept between calls. `with frames.lend(values) as frame` gives one that holds `values`."""

    def __init__(self, make: Callable[[Sequence[Any]], F]) -> None:
        self.make = make
        self.spare: list[F] = []

    def lend(self, values: Sequence[Any]) -> _Loan[F]:
        try:
            frame: F | None = self.spare.pop()
        except IndexError:
            frame = None
        frame = frame or self.make(values)
        frame.load(values)
        return _Loan(frame, self.spare)


class _Loan(Generic[F]):
    def __init__(self, frame: F, spare: list[F]) -> None:
        self.frame, self.spare = frame, spare

    def __enter__(self) -> F:
        return self.frame

    def __exit__(self, *exception: object) -> None:
        self.frame.borrowed.clear()
        self.spare.append(self.frame)
