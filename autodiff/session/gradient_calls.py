"""What a graph remembers of each call of `symbolic_gradients`, to repeat it with more care and to save it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from autodiff.graph.node import Node, topological_order
from autodiff.graph.stage import Stage
from autodiff.tensor.trees import flatten, map_leaves
from gradients import Error

GradientArguments = tuple[list[Node], list[Node | None], list[list[Node]]]
Explain = Callable[[np.ndarray], Error]


class Gradient(NamedTuple):
    """One call of `symbolic_gradients`, which gave `outputs` for targets, weights and groups of sources.

    `with_care(stage, inputs, wanted)` builds the gradients at the positions `wanted` again, with all the care that a
    tape would take after a NaN. It also gives whether their targets are finite, some flags, and the function that
    makes of the flags' values the error for a NaN that remains.
    """

    order: int
    arguments: GradientArguments
    outputs: Sequence[Node]
    prefix: str
    nodes: Sequence[Node]
    """All that it built, which are named by `prefix` until users name them."""
    with_care: Callable[[Stage, list[Node], list[int]], tuple[list[Any], Any, Any, Explain]]

    @property
    def inputs(self) -> list[Node]:
        return flatten(self.arguments)[0]

    def moved(self, counterpart: Callable[[Node], Node]) -> Gradient:
        return self._replace(
            arguments=map_leaves(counterpart, self.arguments), outputs=list(map(counterpart, self.outputs)), nodes=()
        )


def between(arguments: GradientArguments) -> list[Node]:
    """The nodes on the way from the sources of a gradient to its targets and weights."""
    reached, found = {node for group in arguments[2] for node in group}, []
    for node in topological_order(flatten(arguments)[0]):
        if not reached.isdisjoint(node.inputs):
            reached.add(node)
            found.append(node)
    return found
