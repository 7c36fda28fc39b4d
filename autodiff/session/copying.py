"""A copy of a graph, to add to without touching the original. It shares its ops, constants and variables."""

from __future__ import annotations

import copy
import itertools

from autodiff.graph.leaves import constant, output, placeholder
from autodiff.graph.node import Node, Results
from autodiff.session.graph import Graph
from autodiff.session.scopes import Names
from autodiff.session.unsized import Pending


def copied(graph: Graph) -> tuple[Graph, dict[Node, Node]]:
    """The copy, and its node for each of the original's."""
    twin, new, names = Graph(), dict[Node, Node](), graph.names.of.copy()

    def counterpart(node: Node) -> Node:
        return twin.lift(node) if node.op is constant else new[node]

    for node in (x.inputs[0] if x.op is output else x for x in names):
        if node in new:
            continue
        op, inputs = node.op, tuple(map(counterpart, node.inputs))
        if isinstance(op, Pending):
            op = copy.copy(op)
            op.between = list(map(counterpart, op.between))
        if op is placeholder:
            new[node] = twin.leaf(node, node.params, "leaf")
        elif isinstance(node, Results):
            outputs = twin.add(op, inputs, node.params, node.specs, node.site)
            new.update(zip(graph.outputs_of(node), outputs))
            new[node] = outputs[0].inputs[0] if outputs else node
        else:
            new[node] = twin.add(op, inputs, node.params, node, node.site)
    twin.names, twin.clock = Names(), itertools.count(next(graph.clock))
    for node, name in names.items():
        twin.names.give(new[node], twin.names.reserve(name))
    twin.after = {new[x]: tuple(map(counterpart, graph.after[x])) for x in names if x in graph.after}
    twin.reads = {variable: [new[x] for x in reads if x in new] for variable, reads in graph.reads.copy().items()}
    twin.suspicions.of = {new[x]: found for x, found in graph.suspicions.of.copy().items() if x in new}
    for call in graph.gradient_calls:
        if all(x in new for x in call.outputs):
            own = call.moved(counterpart)
            twin.gradients.update({new[x]: own for x in call.outputs if graph.gradients.get(x) is call})
    return twin, new
