"""From the calls in a file to a graph.

Compiled code trusts the shapes of nodes, so none is taken from the file: each is worked out again as the call is made,
and then held against what the file says.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from autodiff.graph.function import Function
from autodiff.graph.node import Node, Results
from autodiff.graph.stage import Stage
from autodiff.session.builder import Builder
from autodiff.session.control import DEFERRED_CONTROL
from autodiff.session.functions import GraphFunction, call_function
from autodiff.session.gradients import add_gradients
from autodiff.session.saving import operations
from autodiff.session.saving.archive import GraphFileError, Json
from autodiff.session.saving.values import decode, read_dtype
from autodiff.session.scopes import Names, checked_name, opened
from autodiff.session.sizes import Size, SizeOf
from autodiff.session.unsized import METHODS, Callee, Method, UnsizedNode, add_deferred, dims_of, size_as_node
from autodiff.tape.variable import Variable
from autodiff.tensor.tensor import unwrap
from autodiff.tensor.trees import flatten
from gradients import Entry, Op, Spec
from gradients.traced import spec_of

_MOST_ENTRIES = 2**40
_OWN_CALLS: dict[str, Callee] = {
    "autodiff.call": call_function,
    "autodiff.size": size_as_node,
    **{f"autodiff.{name}": function for name, function in DEFERRED_CONTROL.items()},
    **{f"numpy.ndarray.{name}": Method(name) for name in METHODS},
}


def read_graph(graph: Builder, document: Json, arrays: list[np.ndarray], variables: Sequence[Variable] | None) -> None:
    """Fill an empty `graph`. Any `variables` stand in for those of the document."""
    if variables is None:
        values = [(_operand(decode(x["value"], arrays, _unknown)), x) for x in document["variables"]]
        variables = [Variable(value, x["trainable"] is True, x["name"]) for value, x in values]
    readers: list[_GraphReader] = []
    first, *others = document["graphs"]
    readers.append(_GraphReader(graph, first, arrays, variables, readers))
    readers += [_GraphReader(type(graph)(), each, arrays, variables, readers) for each in others]
    for reader in readers:
        reader.build_up_to(None)
    for reader in readers:
        reader.finish()


def _unknown(tag: str, _: Json) -> object:
    raise ValueError(f"{tag!r:.40} is no kind of value here")


def _spec(result: Json) -> Spec:
    shape = result["shape"]
    sizes = [size for size in shape or () if size is not None]
    if not all(type(size) is int and size >= 0 for size in sizes) or math.prod(filter(None, sizes)) > _MOST_ENTRIES:
        raise ValueError(f"{shape!r:.60} is no shape")
    return Spec(shape if shape is None else tuple(shape), read_dtype(result["dtype"]))  # type: ignore[arg-type]


def _callee(name: str) -> Callee:
    callee = _OWN_CALLS.get(name) or operations.RETIRED.get(name) or operations.listed_op(name)
    if callee := callee or operations.library_entry(name):
        return callee
    raise GraphFileError(
        f"The saved graph calls {name!r:.80}, for which this installation has no built-in rule.",
        "upgrade autodiff-tape, NumPy and SciPy to the releases that saved it.",
    )


class _BodyReader:
    """Builds calls whose shapes are all known on `stage`."""

    def __init__(self, stage: Stage, arrays: list[np.ndarray]) -> None:
        self.stage, self.arrays = stage, arrays
        self.nodes: dict[str, Node] = {}

    def value(self, x: Json) -> Any:
        return decode(x, self.arrays, self._other)

    def _other(self, tag: str, content: Json) -> object:
        if tag != "body":
            return self.nodes[content] if tag == "node" else _unknown(tag, content)
        inner = _BodyReader(Stage(), self.arrays)
        inputs = [inner.stage.placeholder(_known(_spec(x))) for x in content["inputs"]]
        inner.enter(content["inputs"], inputs)
        for record in content["nodes"]:
            inner.enter(record["results"], inner.call(record))
        return Function(inputs, [inner.stage.lift(_operand(y)) for y in inner.value(content["outputs"])])

    def enter(self, results: Json, nodes: Sequence[Node]) -> None:
        for result, node in zip(results, nodes, strict=True):
            if (dims_of(node), node.dtype) != _spec(result):
                raise ValueError(f"{result['name']!r:.60} comes out as {node.describe()}, against what the file says")
            if self.nodes.setdefault(checked_name(result["name"]), node) is not node:
                raise ValueError(f"{result['name']!r:.60} names two nodes")

    def arguments(self, record: Json) -> tuple[list[Any], dict[str, Any]]:
        return list(self.value(record["args"])), {key: self.value(x) for key, x in record.get("keywords", {}).items()}

    def call(self, record: Json) -> Sequence[Node]:
        return self.apply(record, *self.arguments(record))

    def apply(self, record: Json, args: list[Any], keywords: dict[str, Any]) -> Sequence[Node]:
        name, callee = record["op"], _callee(record["op"])
        op = callee.op if isinstance(callee, Entry) else callee
        if name in _OWN_CALLS or not keywords.keys() <= operations.KEYWORDS.get(name, frozenset()):
            raise ValueError(f"{name} cannot take these arguments")
        operands = list(map(_operand, args))
        if not isinstance(op, Op):  # It was a primitive in the release that saved it.
            made = (callee.call if isinstance(callee, Entry) else callee)(*operands, **keywords)
            return [self.stage.lift(unwrap(y)) for y in flatten(made)[0]]
        if name in operations.CONTROL:
            _check_control(name, list(map(spec_of, operands)), [type(x) in (int, float) for x in operands], keywords)
        made = self.stage.apply(op, operands, keywords)
        return made if op.multiple else [made]


class _GraphReader(_BodyReader):
    """Graphs may call each other's functions, so each is built as far as the others need it."""

    def __init__(
        self,
        graph: Builder,
        document: Json,
        arrays: list[np.ndarray],
        variables: Sequence[Variable],
        peers: list[_GraphReader],
    ) -> None:
        self.graph = graph
        super().__init__(self.graph, arrays)
        self._document, self._variables, self._peers = document, variables, peers
        self._records: Iterator[Json] = iter(document["nodes"])
        self._group_names: dict[Node, str] = {}
        self._scopes: list[str] = []

    def build_up_to(self, name: str | None) -> None:
        while name not in self.nodes and (record := next(self._records, None)) is not None:
            prefix = checked_name(record["scope"]) + "/" if record["op"] == "gradient" else ""
            after = tuple(map(_node, self.value(record.get("after", []))))
            with opened(self.graph, prefix, after):
                nodes = self.call(record)
            self.enter(record["results"], nodes)
            if "name" in record and nodes and isinstance(whole := nodes[0].inputs[0], Results):
                self._group_names[whole] = checked_name(record["name"])

    def _other(self, tag: str, content: Json) -> object:
        match tag:
            case "node":
                return self.nodes[content]
            case "size":
                return SizeOf(_node(self.value(content[0])), int(content[1]))
            case "arithmetic" if isinstance(entry := _callee(content[0]), Entry) and entry.op:
                return Size.of(entry.op, self.value(content[1]))
            case "function":
                peer = self._peers[content["graph"]]

                def node(tag: str, name: Json) -> object:
                    peer.build_up_to(name)
                    return peer.nodes[name] if tag == "node" else _unknown(tag, name)

                inputs, outputs = (decode(content[key], self.arrays, node) for key in ("inputs", "outputs"))
                return GraphFunction(peer.graph, inputs, outputs, checked_name(content["name"]), keeps_plain=True)
        return super()._other(tag, content)

    def call(self, record: Json) -> Sequence[Node]:
        graph, name, specs = self.graph, record["op"], list(map(_spec, record["results"]))
        if name == "placeholder":
            return [graph.leaf(specs[0], {}, name)]
        args, keywords = self.arguments(record)
        if name == "constant":
            return [graph.constant(_operand(args[0])).value]
        if name == "read":
            return [graph.new_read(self._variables[record["variable"]])]
        if name == "assign":
            return [graph.assign(self._variables[record["variable"]], _operand(args[0])).value]
        if name == "gradient":
            targets, weights, groups = args
            weights = [w if w is None else graph.lift(_operand(w)) for w in weights]
            if len(weights) != len(targets):
                raise ValueError("a gradient has not one weight for each target")
            self._scopes.append(record["scope"])
            return add_gradients(graph, list(map(_node, targets)), weights, [list(map(_node, x)) for x in groups])
        leaves = flatten((args, keywords))[0]
        parts = [part for x in leaves for part in ((x.start, x.stop, x.step) if type(x) is slice else [x])]
        if any(isinstance(x, UnsizedNode | Size) for x in parts) or name in _OWN_CALLS:
            return add_deferred(graph, _callee(name), args, keywords, specs)[0]
        return self.apply(record, args, keywords)

    def finish(self) -> None:
        """Give the nodes their saved names. Those inside gradients keep the ones that they were built with."""
        graph, names = self.graph, Names()
        saved = {node: name for name, node in reversed(self.nodes.items())} | self._group_names
        for name in {*saved.values(), *self._scopes}:
            names.reserve(name)
        for node, name in graph.names.of.items():
            names.give(node, saved.get(node) or names.reserve(name))
        for name in list(names.nodes):
            names.reserve_scopes_of(name)
        graph.names, graph.suspicions.of = names, {}
        for record in self._document["frozen"]:
            graph.suspicions.restore(self.nodes[record["node"]], [self._variables[at] for at in record["variables"]])


def _node(x: object) -> Node:
    if not isinstance(x, Node):
        raise ValueError(f"{x!r:.40} stands where a node is due")
    return x


def _operand(x: object) -> Any:
    if not isinstance(x, Node | int | float | complex | np.ndarray | np.generic):
        raise ValueError(f"{x!r:.40} is no operand")
    return x


def _known(spec: Spec) -> Spec:
    if spec.shape is None or None in spec.shape:
        raise ValueError("an input of a body has an unknown shape")
    return spec


def _check_control(name: str, operands: list[Spec], weak: list[bool], keywords: dict[str, Any]) -> None:
    """The ops of loops and branches take it on trust that their operands and their functions go together."""
    functions = [x for x in keywords.values() if isinstance(x, Function)]
    inputs, outputs = ([list(map(spec_of, getattr(x, side))) for x in functions] for side in ("inputs", "outputs"))
    flag = Spec((), np.dtype(bool))
    if name == "cond":
        fits = len(functions) == 2 and operands.pop(0) == flag and outputs[0] == outputs[1]
        weak.pop(0)
    else:
        carries, rows, length = (keywords.get(key, 0) for key in ("carries", "sequences", "length"))
        results = list(map(spec_of, keywords["body"].outputs))
        if name == "for_loop":  # Its first carry is the count, for which the body gives a flag.
            if not carries or results[0] != flag or inputs[0][0] != Spec((), np.dtype(np.int64)):
                raise ValueError("a for_loop has no counter")
            results[0] = inputs[0][0]
            length = 0 if length is None and not rows and len(results) == carries else length
        fits = all(type(n) is int and n >= 0 for n in (carries, rows, length)) and carries + rows <= len(operands)
        fits = fits and results[:carries] == inputs[0][:carries]
        for at in range(carries, carries + rows) if fits else ():
            fits = fits and operands[at].shape[:1] == (length,)
            operands[at] = Spec(operands[at].shape[1:], operands[at].dtype)
        if name == "while_loop":
            fits = fits and len(results) == carries and list(map(spec_of, keywords["test"].outputs)) == [flag]
    for expected in inputs:
        pairs = zip(operands, expected, weak, strict=True)
        fits = fits and all(x.shape == y.shape and (x.dtype == y.dtype or is_weak) for x, y, is_weak in pairs)
    if not fits:
        raise ValueError(f"the operands and the functions of a {name} do not go together")
