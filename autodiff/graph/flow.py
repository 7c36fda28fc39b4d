"""Which inputs of a function reach which of its outputs. An inner loop or branch passes all on to all."""

from collections.abc import Callable, Iterable, Sequence
from itertools import compress

from autodiff.graph.function import Function
from autodiff.graph.node import Node, is_smooth


def downstream(function: Function, inputs: Iterable[Node], smooth: bool = False) -> set[Node]:
    """These inputs and the nodes that depend on them; with `smooth`, only by ways that a derivative can take."""
    found = set(inputs)
    for node in function.nodes:
        if not found.isdisjoint(node.inputs) and (not smooth or is_smooth(node)):
            found.add(node)
    return found


def outputs_reached(function: Function, inputs: Sequence[bool], smooth: bool = False) -> list[bool]:
    found = downstream(function, compress(function.inputs, inputs), smooth)
    return [node in found for node in function.outputs]


def inputs_pulled(function: Function, outputs: Sequence[bool]) -> list[bool]:
    """The inputs that get a cotangent if these outputs have one."""
    found = set(compress(function.outputs, outputs))
    for node in reversed(function.nodes):
        if node in found and is_smooth(node):
            found.update(node.inputs)
    return [node in found for node in function.inputs]


def around_loop(flags: Sequence[bool], carries: int, step: Callable[[list[bool]], Sequence[bool]]) -> list[bool]:
    """`flags`, with each of the first `carries` raised that some number of steps would raise."""
    flags = list(flags)
    while True:
        raised = [old or new for old, new in zip(flags[:carries], step(flags))]
        if raised == flags[:carries]:
            return flags
        flags[:carries] = raised
