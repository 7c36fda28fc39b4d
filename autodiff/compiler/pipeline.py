"""The compiler's stages, in order."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from autodiff.compiler.back.interface import Interface
from autodiff.compiler.back.module import write_module
from autodiff.compiler.description import Step, describe
from autodiff.compiler.front.translate import translate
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


def compile_graph(function: Function) -> Compiled:
    root = translate(function)
    spaces = Spaces(root.table)
    lowered = Lowering(root, spaces)
    schedule(lowered.block, spaces)
    inputs, outputs = ([Spec(x.shape, x.dtype) for x in nodes] for nodes in (function.inputs, function.outputs))
    interface = Interface(inputs, outputs, [np.require(array, requirements="CA") for array in lowered.constants])
    return Compiled(write_module(lowered.block, spaces, interface), interface, list(describe(lowered.block)))
