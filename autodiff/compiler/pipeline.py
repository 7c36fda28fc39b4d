"""The compiler's stages, in order."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from autodiff.compiler.back.interface import Interface
from autodiff.compiler.back.module import ModuleWriter
from autodiff.compiler.back.standalone import StandaloneWriter
from autodiff.compiler.description import PlanStep, describe
from autodiff.compiler.front.terms import INDEX
from autodiff.compiler.front.translate import Layouts, translate
from autodiff.compiler.limits import check_code_size, check_graph_size
from autodiff.compiler.middle.expressions import own_expressions
from autodiff.compiler.middle.lowering import Lowering
from autodiff.compiler.middle.scheduling import schedule
from autodiff.compiler.middle.spaces import Spaces
from autodiff.graph.function import Function
from autodiff.graph.strips.mining import around_loops, within_memory
from gradients import Spec

W = TypeVar("W", bound=ModuleWriter)
LARGE_ARENA = 40 << 20  # bytes


class Compiled(NamedTuple):
    """LLVM IR that holds no address, how to call it, and what it does."""

    text: str
    interface: Interface
    steps: list[PlanStep]


@own_expressions()
def compile_graph(function: Function, timed: bool, layouts: Layouts) -> Compiled:
    """A `timed` module takes one more input, to which it adds the time and the number of runs of each step."""
    writer, steps = _written(ModuleWriter, function, timed, layouts)
    check_code_size(text := writer.text())
    return Compiled(text, writer.interface, steps)


@own_expressions()
def compile_standalone(
    function: Function, name: str, captured: Mapping[int, np.ndarray], arguments: Sequence[int | None]
) -> Compiled:
    """A module whose one symbol is a C function. See `StandaloneWriter.c_function`."""
    writer, steps = _written(StandaloneWriter, function, False, {})
    check_code_size(text := writer.c_function(name, captured, arguments) + writer.text())
    return Compiled(text, writer.interface, steps)


def _written(kind: type[W], function: Function, timed: bool, layouts: Layouts) -> tuple[W, list[PlanStep]]:
    check_graph_size(function)
    function = around_loops(function)
    options = [_written_as_it_is(kind, function, timed, layouts)]
    # Only now is it known which large values the tiles could not do without.
    if _memory(options[0][0]) > LARGE_ARENA and (leaner := within_memory(function)) is not function:
        options.append(_written_as_it_is(kind, leaner, timed, layouts))
    return options[-1] if _memory(options[-1][0]) < 0.8 * _memory(options[0][0]) else options[0]


def _memory(writer: ModuleWriter) -> int:
    return writer.interface.arena_bytes + writer.interface.scratch_bytes


def _written_as_it_is(kind: type[W], function: Function, timed: bool, layouts: Layouts) -> tuple[W, list[PlanStep]]:
    root = translate(function, layouts)
    spaces = Spaces(root.table)
    lowered = Lowering(root, spaces)
    schedule(lowered.block, spaces)
    described = list(describe(lowered.block))
    inputs, outputs = ([Spec(x.shape, x.dtype) for x in nodes] for nodes in (function.inputs, function.outputs))
    inputs += [Spec((len(described), 2), INDEX)] * timed
    interface = Interface(inputs, outputs, [np.require(array, requirements=["C", "A"]) for array in lowered.constants])
    writer = kind(lowered.block, spaces, interface)
    writer.write(lowered.block, [run for _, run in described if timed])
    return writer, [step for step, _ in described]
