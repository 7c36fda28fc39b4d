"""Building nodes.

A stage owns the nodes of one level. An operand from outside it becomes a constant if it is plain, and an extra input
if it is traced at a lower level, so the function that a stage ends in is always closed.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from autodiff.graph.function import Function, replay, subfunctions
from autodiff.graph.leaves import constant, guard, output, placeholder
from autodiff.graph.node import Node, Results, as_operand, is_smooth, topological_order
from autodiff.tape.data import Data
from autodiff.tensor.ownership import private  # noqa: F401
from gradients import Op, Traced, new_level
from gradients.errors import Site, user_site
from gradients.op import Params
from gradients.traced import may_vary, spec_of

NO_PARAMS: dict[str, Any] = {}
_WEAK = {kind: np.dtype(kind) for kind in (bool, int, float, complex)}


class Stage:
    """Builds nodes. Subclasses override `lift` to treat outside operands differently, and `add` to see each node."""

    is_public = False
    """Whether this is a `Graph`, whose nodes users name, feed and fetch."""

    def __init__(self) -> None:
        self.level = new_level()
        self.guards: list[Node] = []
        self.captured: dict[int, tuple[Traced, Node]] = {}
        self.varying: dict[Node, bool] = {}

    def add(self, op: Op, inputs: tuple[Node, ...], params: Params, spec: Any, site: Site | None) -> Any:
        """A node whose `spec` (anything with a shape and a dtype) is known; several of each if the op has several."""
        if not op.multiple:
            node = Node(op, inputs, params, spec.shape, spec.dtype, site, self)
            if op is guard:
                self.guards.append(node)
            return node
        results = Results(op, inputs, params, (), None, site, self)
        results.specs = tuple(map(spec_of, spec))
        if any(function.guards for function in subfunctions(params)):
            self.guards.append(results)
        return self.outputs_of(results)

    def outputs_of(self, results: Results) -> tuple[Node, ...]:
        return tuple(
            Node(output, (results,), {"index": index}, part.shape, part.dtype, results.site, self)
            for index, part in enumerate(results.specs)
        )

    def apply(self, op: Op, operands: Sequence[object], params: Params) -> Any:
        inputs = tuple([self.lift(x) for x in operands])
        return self.add(op, inputs, params, op.infer(*map(as_operand, inputs), **params), user_site())

    def copy(self, node: Node, inputs: Sequence[Any]) -> Any:
        """`node` of another stage, on new inputs. The results of an op that has several stand as a tuple."""
        if node.op is constant:
            return self.constant(node.params["value"])
        if node.op is output:
            return inputs[0][node.params["index"]]
        spec = node.specs if isinstance(node, Results) else node
        return self.add(node.op, tuple(inputs), node.params, spec, node.site)

    def placeholder(self, spec: Any, varies: bool = True) -> Node:
        """An input. One that never `varies` is sure to have no derivative taken through it."""
        node = Node(placeholder, (), NO_PARAMS, spec.shape, spec.dtype, None, self)
        if not varies:
            self.varying[node] = False
        return node

    def may_vary(self, node: Node) -> bool:
        known = self.varying
        for x in topological_order([node], known):
            known[x] = is_smooth(x) and (x.op is placeholder or any(known[y] for y in x.inputs))
        return known[node]

    def outside(self, node: Node) -> Any:
        """The node as a value of a lower level, if it depends only on values from there; else None."""
        origins = {inner: value for value, inner in self.captured.values()}
        function = Function(origins, [node])
        if any(x.op is placeholder for x in function.nodes):
            return None
        return replay(function, origins.values())[0]

    def constant(self, value: Any) -> Node:
        """A node for a plain value, which is not copied: nobody may write to it afterwards."""
        dtype = _WEAK.get(type(value))
        if dtype is None:
            return Node(constant, (), {"value": value}, value.shape, value.dtype, None, self)
        return Node(constant, (), {"value": value}, (), dtype, None, self)

    def lift(self, value: object) -> Node:
        """The node that stands for `value` here."""
        if not isinstance(value, Traced):
            return self.constant(value)
        if isinstance(value, Node):
            if value.stage is self:
                return value
            if value.op is constant:
                return self.constant(value.params["value"])
        if id(value) not in self.captured:
            self.captured[id(value)] = value, self.placeholder(value, may_vary(value))
        return self.captured[id(value)][1]

    def finish(self, inputs: Iterable[Node], outputs: Iterable[object]) -> tuple[Function, list[Any]]:
        """The closed function, and the outside values that it takes after `inputs`."""
        nodes = [self.lift(np.asarray(x)[()] if type(x) in _WEAK else x) for x in outputs]
        captured = self.captured.values()
        return Function([*inputs, *(node for _, node in captured)], nodes, self.guards), [x for x, _ in captured]


class Log(Stage):
    """A stage that lists the nodes it builds, leaves aside."""

    def __init__(self) -> None:
        super().__init__()
        self.nodes: list[Node] = []

    def add(self, op: Op, inputs: tuple[Node, ...], params: Params, spec: Any, site: Any) -> Any:
        if not op.multiple and op is not guard:  # Long loops spend their trace here, and `super` is slow.
            self.nodes.append(node := Node(op, inputs, params, spec.shape, spec.dtype, site, self))
            return node
        made = super().add(op, inputs, params, spec, site)
        if not op.multiple:
            self.nodes.append(made)
        elif made:
            self.nodes += made[0].inputs + made
        return made


def stage_function(build: Callable[..., Iterable[Any]], specs: Iterable[object]) -> tuple[Function, list[Data]]:
    """Call `build(*placeholders)`. Returns its function, and the traced values it closed over: the last inputs."""
    stage = Stage()
    inputs = [stage.placeholder(spec_of(spec)) for spec in specs]
    return stage.finish(inputs, build(*inputs))


def extract(inputs: Sequence[Node], outputs: Sequence[Node], guards: Sequence[Node] = ()) -> Function:
    """The part of a graph that lies between any nodes `inputs` and `outputs`, as a function of its own."""
    stage = Stage()
    placeholders = [stage.placeholder(x) for x in inputs]
    new: dict[Node, Any] = dict(zip(inputs, placeholders))
    for node in topological_order([*guards, *outputs], set(new)):
        new[node] = stage.copy(node, [new[x] for x in node.inputs])
    return Function(placeholders, [new[x] for x in outputs], stage.guards)
