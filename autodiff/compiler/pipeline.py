"""The compiler's stages, in order."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from autodiff.compiler.back.interface import Interface
from autodiff.compiler.back.module import write_module
from autodiff.compiler.description import Step, describe
from autodiff.compiler.front.terms import INDEX
from autodiff.compiler.front.translate import Layouts, translate
from autodiff.compiler.middle.expressions import own_expressions
from autodiff.compiler.middle.lowering import Lowering
from autodiff.compiler.middle.scheduling import schedule
from autodiff.compiler.middle.spaces import Spaces
from autodiff.graph.function import Function
from gradients import Spec


class Compiled(NamedTuple):
    """LLVM IR that holds no address, how to call it, and what it does."""

    text: str
    interface: Interface
    steps: list[Step]


@own_expressions()
def compile_graph(function: Function, timed: bool, layouts: Layouts) -> Compiled:
    """A `timed` module takes one more input, to which it adds the time and the number of runs of each step."""
    root = translate(function, layouts)
    spaces = Spaces(root.table)
    lowered = Lowering(root, spaces)
    schedule(lowered.block, spaces)
    described = list(describe(lowered.block))
    inputs, outputs = ([Spec(x.shape, x.dtype) for x in nodes] for nodes in (function.inputs, function.outputs))
    inputs += [Spec((len(described), 2), INDEX)] * timed
    interface = Interface(inputs, outputs, [np.require(array, requirements=["C", "A"]) for array in lowered.constants])
    text = write_module(lowered.block, spaces, interface, [run for _, run in described if timed])
    return Compiled(text, interface, [step for step, _ in described])
