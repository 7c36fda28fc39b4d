"""Which axes of a graph's nodes are the same dimension, and what cutting that dimension does to each node."""

from __future__ import annotations

import enum
from collections.abc import Iterator, Sequence
from itertools import compress
from typing import NamedTuple

from autodiff.graph.flow import around_loop
from autodiff.graph.function import Function, subfunctions
from autodiff.graph.leaves import constant, output
from autodiff.graph.node import Node, Results
from autodiff.tape.partials.axes import contraction_labels, kept_axes
from autodiff.tape.propagation import is_linear
from gradients.base.indexing import gather, scatter_add
from gradients.base.reductions import total
from gradients.keys import select

NodeAxis = tuple[Node, int]
_SPLITTABLE = frozenset({"index_map", "reduction", "along_axis", "contraction", "matrix"})


class Dimension(NamedTuple):
    """Axes along which an op can be cut: its result's, or None if it adds the parts up, and some operands'."""

    result: int | None
    operands: dict[int, int]


def dimensions_of(node: Node) -> list[Dimension]:
    op, inputs, rank = node.op, node.inputs, len(node.shape)
    if op.multiple or not op.pure or (op.family != "elementwise" and op.family not in _SPLITTABLE):
        return []
    found: dict[int | str, dict[int, int]] = {}  # by the result's axis, or by a name for one that is summed over

    def line_up(at: int, axes: Sequence[int | str], shape: Sequence[int]) -> None:
        """Operand `at` broadcasts to `shape`, which has these axes."""
        own = inputs[at].shape
        for axis in range(-len(own), 0):
            if own[axis] == shape[axis] > 1:
                found.setdefault(axes[axis], {})[at] = axis + len(own)

    for at in range(len(inputs)):
        if op.family == "elementwise":
            line_up(at, range(rank), node.shape)
        elif "key" not in node.params or at < (1 if op is gather else 2):
            for old, new in kept_axes((op, (), inputs, node, node.params, None), at).items():
                found.setdefault(new, {})[at] = old
    if op.name == "broadcast_to":
        found = {axis: found.get(axis, {}) for axis in range(rank)}
    elif op is total:
        found |= {str(axis): {0: axis} for axis in node.params["axis"]}
    elif op.family == "contraction":
        *sides, kept = contraction_labels([x.shape for x in inputs], node.params)
        for at, labels in enumerate(sides):
            for axis, label in enumerate(labels):
                if label not in kept and inputs[at].shape[axis] > 1:
                    found.setdefault(str(label), {})[at] = axis
    elif op is gather or op is scatter_add:
        first = 1 if op is gather else 2
        chosen = select(node.params["key"], inputs[0].shape, [x.shape for x in inputs[first:]])
        indexed = range(chosen.index_axis, chosen.index_axis + len(chosen.index_shape))
        for at in range(first, len(inputs)):
            line_up(at, indexed if op is gather else list(map(str, indexed)), chosen.index_shape)
        for axis in indexed if op is scatter_add else ():
            own = axis - len(chosen.shape) + len(inputs[1].shape)
            if own >= 0 and inputs[1].shape[own] > 1:
                found.setdefault(str(axis), {})[1] = own
    return [Dimension(None if isinstance(key, str) else key, operands) for key, operands in found.items()]


def bodies_of(node: Node) -> list[Function]:
    return [value for name, value in node.params.items() if isinstance(value, Function) and name != "test"]


def is_known_control(node: Node) -> bool:
    """Whether this is a loop or branch whose last operands are its functions' inputs, or sequences of them."""
    if node.op.family != "control" or node.op.name not in ("scan", "for_loop", "while_loop", "cond"):
        return False
    return all(x.shape[leading:] == inner.shape for x, inner, leading in operand_pairs(node))


def operand_pairs(node: Node) -> Iterator[tuple[Node, Node, int]]:
    """Each operand of a loop or branch, an input that stands for it, and how many leading axes that lacks."""
    carries, sequences = node.params.get("carries", 0), node.params.get("sequences", 0)
    for function in subfunctions(node.params):
        for at, pair in enumerate(zip(node.inputs[len(node.inputs) - len(function.inputs) :], function.inputs)):
            yield *pair, int(carries <= at < carries + sequences)


class Dimensions:
    """The axes of all the nodes in a function and within it, in classes that have to be cut alike."""

    def __init__(self, function: Function) -> None:
        self._parents: dict[NodeAxis, NodeAxis] = {}
        self.of_node: dict[Node, list[Dimension]] = {}
        self._link(function)

    def find(self, node: Node, axis: int) -> NodeAxis:
        path = [(node, axis)]
        while (parent := self._parents.get(path[-1])) is not None:
            path.append(parent)
        self._parents.update(dict.fromkeys(path[:-1], path[-1]))
        return path[-1]

    def _join(self, first: NodeAxis, second: NodeAxis) -> None:
        first, second = self.find(*first), self.find(*second)
        if first[0] is not second[0] or first[1] != second[1]:
            self._parents[first] = second

    def _join_trailing(self, outer: Node, inner: Node) -> None:
        for axis in range(len(inner.shape)):
            self._join((outer, axis + len(outer.shape) - len(inner.shape)), (inner, axis))

    def _link(self, function: Function) -> None:
        for node in function.nodes:
            if node.op is output and is_known_control(node.inputs[0]):
                for body in bodies_of(node.inputs[0]):
                    self._join_trailing(node, body.outputs[node.params["index"]])
            elif is_known_control(node):
                for inner in subfunctions(node.params):
                    self._link(inner)
                for outer, stand_in, _ in operand_pairs(node):
                    self._join_trailing(outer, stand_in)
                for body in bodies_of(node):
                    for pair in zip(body.inputs[: node.params.get("carries", 0)], body.outputs):
                        self._join_trailing(*pair)
                    for pair in zip(body.outputs, bodies_of(node)[0].outputs):
                        self._join_trailing(*pair)
            else:
                self.of_node[node] = dimensions_of(node)
                for result, operands in self.of_node[node]:
                    axes = [(node.inputs[at], axis) for at, axis in operands.items()]
                    for other in axes[1:] + [(node, result)] * (result is not None) if axes else ():
                        self._join(axes[0], other)  # type: ignore[arg-type]


class Share(enum.Enum):
    WHOLE = "is the same in every strip"
    PART = "is the strip's own part of the value"
    SUMMAND = "adds up to the value over all strips"


class CannotCut(Exception):
    """A node mixes the positions along the dimension."""


class Cut:
    """One class of axes, cut into strips."""

    def __init__(self, dimensions: Dimensions, node: Node, axis: int) -> None:
        self.dimensions, self.root, self.extent = dimensions, dimensions.find(node, axis), node.shape[axis]
        self.summands: set[Node] = set()  # Within loops and branches only.
        self.results: dict[Node, list[bool]] = {}  # For a loop or branch, which results are summands.

    def axes(self, node: Node) -> list[int]:
        roots = [(at, self.dimensions.find(node, at)) for at, extent in enumerate(node.shape) if extent == self.extent]
        return [at for at, root in roots if root[0] is self.root[0] and root[1] == self.root[1]]

    def role(self, node: Node) -> Share:
        """What an op gives when it runs on parts and whole values."""
        own, given = self.axes(node), {at: axes for at, x in enumerate(node.inputs) if (axes := self.axes(x))}
        if isinstance(node, Results) and is_known_control(node):
            self._enter(node, [False] * len(node.inputs))
            return Share.WHOLE
        if len(own) > 1 or not node.op.pure or node.op.name == "guard":
            raise CannotCut
        if node.op is output and node.inputs[0] in self.results:
            inner = bodies_of(node.inputs[0])[0].outputs[node.params["index"]]
            if len(own) != len(self.axes(inner)):
                raise CannotCut
            return (
                Share.PART
                if own
                else Share.SUMMAND
                if self.results[node.inputs[0]][node.params["index"]]
                else Share.WHOLE
            )
        if node.op is constant or not (own or given):
            return Share.PART if own else Share.WHOLE
        for result, operands in self.dimensions.of_node.get(node, ()):
            if own == [result] * (result is not None) and given == {at: [axis] for at, axis in operands.items()}:
                return Share.PART if own else Share.SUMMAND
        raise CannotCut

    def _enter(self, node: Node, summands: Sequence[bool]) -> None:
        """Find the summands within a loop or branch, given those among its operands."""
        bodies, carries = bodies_of(node), node.params.get("carries", 0)
        skipped = len(node.inputs) - len(bodies[0].inputs)
        if any(summands[:skipped]) or any(map(self.axes, node.inputs[:skipped])):
            raise CannotCut
        if any(len(self.axes(x)) != len(self.axes(inner)) for x, inner, _ in operand_pairs(node)):
            raise CannotCut

        def reached(flags: Sequence[bool]) -> list[bool]:
            return [any(each) for each in zip(*[self._through(body, flags) for body in bodies])]

        inputs = around_loop(summands[skipped:], carries, reached)
        self.results[node] = inputs[:carries] + reached(inputs)[carries:]
        if "test" in node.params and any(self._through(node.params["test"], inputs)):
            raise CannotCut

    def _through(self, function: Function, inputs: Sequence[bool]) -> list[bool]:
        self.summands.update(compress(function.inputs, inputs))
        if function.guards or any(len(self.axes(x)) > 1 for x in function.inputs):
            raise CannotCut
        for node in function.nodes:
            given = [x in self.summands for x in node.inputs]
            if isinstance(node, Results) and is_known_control(node):
                self._enter(node, given)
                continue
            role = self.role(node)
            if any(given) and not _keeps_summands(node, given, role):
                raise CannotCut
            if any(given) or role is Share.SUMMAND:
                self.summands.add(node)
        return [y in self.summands for y in function.outputs]


def _keeps_summands(node: Node, given: Sequence[bool], role: Share) -> bool:
    if node.dtype is None or node.dtype.kind not in "fc" or not is_linear(node.op, given):
        return False
    if any(flag and x.dtype.kind not in "fc" for x, flag in zip(node.inputs, given)):
        return False
    return role is Share.WHOLE or (role is Share.SUMMAND and node.op is scatter_add)
