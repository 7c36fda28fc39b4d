"""Closed sub-graphs, and running them again on values of any kind."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

from autodiff.graph.leaves import constant, output
from autodiff.graph.node import Node, topological_order


class Function:
    """A closed graph: every leaf under `outputs` and `guards` is a constant or one of the placeholders `inputs`.

    `guards` must run whether or not an output reads them: `guard` nodes, and loops and branches that hold some.
    An input may be unused, and an output may be an input, a constant, or the same node as another output.
    """

    def __init__(self, inputs: Iterable[Node], outputs: Iterable[Node], guards: Iterable[Node] = ()) -> None:
        self.inputs = tuple(inputs)
        self.outputs = tuple(outputs)
        self.guards = tuple(guards)

    @cached_property
    def nodes(self) -> list[Node]:
        """Every node but the inputs, in an order that can be run. Guards come as early as they can."""
        return topological_order(self.guards + self.outputs, set(self.inputs))

    @cached_property
    def last_reads(self) -> list[list[Node]]:
        """For each of `nodes`, the values that nothing needs once it has run."""
        seen = set(self.outputs)
        reads = []
        for node in reversed(self.nodes):
            reads.append([x for x in dict.fromkeys(node.inputs) if x not in seen])
            seen.update(node.inputs)
        return reads[::-1]

    def __repr__(self) -> str:
        return f"<Function: {len(self.inputs)} inputs, {len(self.nodes)} nodes, {len(self.outputs)} outputs>"


def subfunctions(params: dict[str, Any]) -> list[Function]:
    """The functions among an op's parameters."""
    return [value for value in params.values() if isinstance(value, Function)]


def replay(function: Function, values: Sequence[Any]) -> list[Any]:
    """Call the function's ops on `values`: arrays run it, nodes inline it, taped or batched values transform it."""
    known = dict(zip(function.inputs, values, strict=True))
    for node, finished in zip(function.nodes, function.last_reads):
        op = node.op
        if op is constant:
            known[node] = node.params["value"]
        elif op is output:
            known[node] = known[node.inputs[0]][node.params["index"]]
        else:
            known[node] = op(*[known[x] for x in node.inputs], **node.params)
        for x in finished:
            del known[x]
    return [known[node] for node in function.outputs]
