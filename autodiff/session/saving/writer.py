"""From a graph to the calls that would build it.

    loss = np.sum(x * w)   ->   {"op": "numpy.multiply", "args": [{"node": "x"}, {"node": "w"}], "results": [...]}, ...

A gradient is saved as its call of `symbolic_gradients`, and not as the nodes that our rules made of that.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from autodiff.graph.function import Function
from autodiff.graph.leaves import constant, output, placeholder
from autodiff.graph.node import Node, Results
from autodiff.session import frozen
from autodiff.session.assignment import assign
from autodiff.session.builder import Builder
from autodiff.session.control import DEFERRED_CONTROL
from autodiff.session.functions import GraphFunction, call_function
from autodiff.session.gradient_calls import Gradient
from autodiff.session.saving import operations
from autodiff.session.saving.archive import GraphFileError, Json
from autodiff.session.saving.values import Encoder, NoSpelling, spell_dtype
from autodiff.session.sizes import Size, SizeOf
from autodiff.session.unsized import Method, Pending, dims_of, size_as_node
from autodiff.tape.variable import Variable
from gradients import Entry, Op, Spec, Traced

_OWN_CALLS = {call_function: "autodiff.call", size_as_node: "autodiff.size"} | {
    function: f"autodiff.{name}" for name, function in DEFERRED_CONTROL.items()
}


class Writer:
    """`document` and `arrays` hold `graph`, the graphs whose functions it calls, and their `variables`."""

    def __init__(self, graph: Builder, with_values: bool = True) -> None:
        self.arrays: list[np.ndarray] = []
        self.variables: dict[Variable, int] = {}
        self._graphs, self._numbers = [graph], dict[int, Json]()
        graphs = [self._graph(each) for each in self._graphs]  # The list grows as functions are met.
        self.document = {
            "graphs": graphs,
            "variables": list(map(self._variable, self.variables)) if with_values else [],
        }

    def _variable(self, variable: Variable) -> Json:
        if isinstance(variable.held, Traced):
            raise GraphFileError("A Variable of the graph is packed, or traced.", "assign it a plain array first.")
        name = None if variable.name is None else str(variable.name)
        return {"name": name, "trainable": bool(variable.trainable), "value": self._encoder({})(variable.held)}

    def _graph(self, graph: Builder) -> Json:
        names, calls = graph.names.of.copy(), {call.prefix: call for call in list(graph.gradient_calls)}
        frozen.refuse_stale(graph.suspicions.among(names), {})
        inside = {node: call for call in calls.values() for node in call.nodes}
        kept = {node: name for node, name in names.items() if node not in inside or node in graph.gradients}
        encode, records, done = self._encoder(kept), [], set[object]()
        for node in names:
            whole = node.inputs[0] if node.op is output else node
            key = inside[node].prefix if node in inside else whole
            if key in done:
                continue
            done.add(key)
            try:
                record = (
                    self._gradient(inside[node], names, encode) if node in inside else self._node(whole, names, encode)
                )
                if after := graph.after.get(node):
                    record["after"] = list(map(encode, after))
            except NoSpelling as reason:
                raise GraphFileError(
                    f"The node {names[node]!r} cannot be saved: a file cannot hold {reason}.",
                    "build it from NumPy's and SciPy's own functions, or save the rest and add it after loading.",
                    node.site,
                ) from None
            records.append(record)
        return {"nodes": records, "frozen": self._frozen(graph, kept)}

    def _frozen(self, graph: Builder, names: Mapping[Node, str]) -> Json:
        """The nodes that may hold plain numbers which were taken from the graph's own variables."""
        found = []
        for node, suspicions in graph.suspicions.of.copy().items():
            suspected = {id(x.variable()) for x in suspicions}
            numbers = [number for variable, number in self.variables.items() if id(variable) in suspected]
            nodes = graph.outputs_of(node) if isinstance(node, Results) else [node]
            found += [{"node": names[y], "variables": numbers} for y in nodes if numbers and y in names]
        return found

    def _gradient(self, call: Gradient, names: Mapping[Node, str], encode: Encoder) -> Json:
        return {
            "op": "gradient",
            "scope": call.prefix[:-1],
            "args": encode(list(call.arguments)),
            "results": [_result(names[node], node) for node in call.outputs],
        }

    def _node(self, node: Node, names: Mapping[Node, str], encode: Encoder) -> Json:
        results = node.stage.outputs_of(node) if isinstance(node, Results) else [node]
        record = self._call(node, encode) | {"results": [_result(names[y], y) for y in results]}
        return record | {"name": names[node]} if isinstance(node, Results) and node in names else record

    def _call(self, node: Node, encode: Encoder) -> dict[str, Json]:
        op, params = node.op, node.params
        if "variable" in params and op in (placeholder, assign):
            number = self.variables.setdefault(params["variable"], len(self.variables))
            return {"op": "assign" if op is assign else "read", "variable": number, "args": encode([*node.inputs])}
        if op is placeholder:
            return {"op": "constant", "args": [encode(params["value"])]} if params else {"op": "placeholder"}
        callee, args, keywords = op.call if isinstance(op, Pending) and op.call else (op, node.inputs, params)
        record = {"op": _name(callee, keywords), "args": encode(list(args))}
        return record | {"keywords": {key: encode(x) for key, x in keywords.items()}} if keywords else record

    def _encoder(self, names: Mapping[Node, str]) -> Encoder:
        def other(x: object) -> Json:
            if isinstance(x, Node):
                if x.op is constant:
                    return encode(x.params["value"])
                if x not in names:
                    raise NoSpelling(f"a use of {x!r}, which lies inside a gradient")
                return {"node": names[x]}
            if isinstance(x, SizeOf):
                return {"size": [encode(x.node), x.axis]}
            if isinstance(x, Size):
                return {"arithmetic": [_name(x.op, {}), encode(list(x.operands))]}
            if isinstance(x, Function):
                return {"body": self._body(x)}
            if isinstance(x, GraphFunction):
                return {"function": self._function(x)}
            raise NoSpelling(f"an argument of type {type(x).__name__}")

        encode = Encoder(other, self.arrays, self._numbers)
        return encode

    def _body(self, function: Function) -> Json:
        if function.guards:
            raise NoSpelling("a loop or branch with guards")
        names = {node: str(at) for at, node in enumerate([*function.inputs, *function.nodes])}
        encode, parts = self._encoder(names), _outputs_by_whole(function.nodes)
        records = []
        for node in function.nodes:
            if node.op is constant or node.op is output:
                continue
            results = [_result(names[node], node)] if not isinstance(node, Results) else []
            for index, spec in enumerate(node.specs if isinstance(node, Results) else ()):
                results.append(_result(f"{names[node]}:{index}", spec))
                names.update(dict.fromkeys(parts.get((node, index), ()), f"{names[node]}:{index}"))
            records.append(self._call(node, encode) | {"results": results})
        inputs = [_result(names[x], x) for x in function.inputs]
        return {"inputs": inputs, "nodes": records, "outputs": encode(list(function.outputs))}

    def _function(self, function: GraphFunction) -> Json:
        graph = function.graph
        if not any(graph is known for known in self._graphs):
            self._graphs.append(graph)
        inside = {node for call in graph.gradient_calls for node in call.nodes if node not in graph.gradients}
        encode = self._encoder({node: name for node, name in graph.names.of.copy().items() if node not in inside})
        return {
            "graph": next(at for at, known in enumerate(self._graphs) if known is graph),
            "name": function.__name__,
            "inputs": encode(function.inputs),
            "outputs": encode(function.nested_outputs()),
        }


def _outputs_by_whole(nodes: Iterable[Node]) -> dict[tuple[Node, int], Sequence[Node]]:
    found: dict[tuple[Node, int], Sequence[Node]] = {}
    for node in nodes:
        if node.op is output:
            key = node.inputs[0], node.params["index"]
            found[key] = [*found.get(key, ()), node]
    return found


def _result(name: str, like: Node | Spec) -> Json:
    return {"name": name, "dtype": spell_dtype(like.dtype), "shape": dims_of(like)}


def _name(callee: object, keywords: Iterable[str]) -> str:
    if isinstance(callee, Method):
        return f"numpy.ndarray.{callee.name}"
    if not isinstance(callee, Op | Entry):
        return _OWN_CALLS[callee]  # type: ignore[index]
    name = operations.name_of(callee)
    if name is None:
        raise NoSpelling(f"the operation {callee.name}")
    if isinstance(callee, Op) and (unknown := set(keywords) - operations.KEYWORDS.get(name, frozenset())):
        raise NoSpelling(f"{name} with {', '.join(sorted(unknown))}")
    return name
