"""How a graph that users build gets its nodes: a stage whose nodes have names, and whose leaves may be fed.

Every leaf that is not a literal in an expression is a `placeholder` node, since only a run knows its value. Its params
say what it is when it is not fed: `value` for a constant, `variable` and `order` for a read, nothing for an input.
A graph only grows, so one thread may run it while another adds to it.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any
from typing import cast as cast_type

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from autodiff.graph.leaves import constant, output, placeholder
from autodiff.graph.node import Node, Results, as_operand
from autodiff.graph.stage import Stage, private
from autodiff.session.assignment import assign
from autodiff.session.errors import DTypeError, ShapeError, misfit
from autodiff.session.frozen import Suspicions
from autodiff.session.gradient_calls import Gradient
from autodiff.session.scopes import Names, Scope, checked_name, opened, scope_of
from autodiff.session.sizes import Size
from autodiff.session.unsized import UnsizedNode, defer, dims_of, fits, handle, node_like, size_as_node, spell
from autodiff.tape.boundary import live_value, numeric
from autodiff.tape.variable import Variable, present
from autodiff.tape.variable_expr import Numbers, Read, Step, VariableExpr, redo
from autodiff.tensor.tensor import Tensor, unwrap
from gradients import Error, Op, Spec, Traced
from gradients.base.arithmetic import cast
from gradients.errors import Site, user_site
from gradients.op import Params


class Builder(Stage):
    """All of a `Graph` that the rest of this package needs."""

    is_public = True

    def __init__(self) -> None:
        super().__init__()
        self.names = Names()
        self.top = Scope(self, "", (), None)
        self.after: dict[Node, tuple[Node, ...]] = {}
        """The control dependencies of the nodes that have any."""
        self.reads: dict[Variable, list[Node]] = {}
        self.suspicions = Suspicions()
        self.gradients: dict[Node, Gradient] = {}
        """For each node that `symbolic_gradients` gave, the call that it came from."""
        self.gradient_calls: list[Gradient] = []
        self.has_unsized = False
        self.clock = itertools.count(1)
        self._last_assignment = 0
        self._rebuilt: dict[tuple[int, ...], dict[Any, Node]] = {}
        self._outputs: dict[Node, tuple[Node, ...]] = {}

    def constant(self, value: ArrayLike, dtype: DTypeLike | None = None, name: str | None = None) -> Tensor:  # type: ignore[override]
        """A copy of `value`, as `dtype` if that is given, in a node that can be fetched, fed and differentiated for."""
        value = value.held if isinstance(value, Variable) else live_value(numeric(present(value), "A constant"))
        value = private(np.asarray(value, None if dtype is None else checked_dtype(dtype)))[()]
        return self.input(self.leaf(value, {"value": value}, "constant" if name is None else name))

    def scope(self, name: str = "") -> AbstractContextManager[Scope]:
        """A block whose nodes are named `name/...`. In any block of a graph, ops on variables build nodes too."""
        outer = scope_of(self)
        prefix = outer.prefix if name == "" else self.names.reserve(outer.prefix + checked_name(name)) + "/"
        return opened(self, prefix, outer.after)

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, name: str) -> Tensor:
        node = self.names.nodes.get(name) if isinstance(name, str) else None
        if node is None or isinstance(node, Results):
            outputs = "" if node is None else f" Its results are {name}:0, {name}:1 and so on."
            raise Error(f"The graph has no tensor named {name!r}.{outputs}", "iterate over the graph to see its names.")
        return handle(node)

    # Finding nodes

    def name_of(self, node: Node) -> str:
        return self.names.of.get(node, node.op.name)

    def node_of(self, x: object, what: str) -> Node:
        """The node for a tensor, a name or a variable that a user gave."""
        if type(x) is str:
            x = self[x]
        value = self.read(x) if isinstance(x, Variable) else unwrap(x)
        if isinstance(value, VariableExpr | Size):
            return self.lift(value)
        if not isinstance(value, Node):
            raise Error(
                f"{what} is of type {x.__class__.__name__}, not a node of a graph.",
                "use a tensor that was built from the graph's placeholders, constants and variables, or its name.",
            )
        if value.stage is not self:
            raise Error(f"{what}, {value!r}, belongs to another graph.", "use the nodes of one graph.")
        return value

    def target_of(self, x: object) -> Node:
        if isinstance(x, Variable):
            raise Error("A target is a Variable, which has no effect to run.", "pass the node of an assignment.")
        return self.node_of(x, "A target")

    # Building nodes

    def input(self, node: Node) -> Tensor:
        tensor = handle(node)
        if type(node) is Node:
            tensor.setflags(write=False)  # After `x += 1`, feeding `x` would feed the sum.
        return tensor

    def leaf(self, spec: Spec | Traced | Numbers, params: Params, name: str) -> Node:
        node = node_like(spec, placeholder, (), params, user_site(), self)
        if type(node) is UnsizedNode:
            self.has_unsized = True
        self._enter(node, checked_name(name))
        if "value" in params:  # A branch may have chosen it.
            self.suspicions.note(node)
        return node

    def _enter(self, node: Node, name: str) -> str:
        scope = scope_of(self)
        if scope.after:
            self.after[node] = scope.after
        if scope.built is not None:
            scope.built.append(node)
        self.names.give(node, name := self.names.reserve(scope.prefix + name))
        return name

    def plain(self, value: object) -> Node:
        return Stage.constant(self, private(value))

    def lift(self, value: object) -> Node:
        if not isinstance(value, Traced):
            return self.plain(value)
        if isinstance(value, Node) and (value.stage is self or value.op is constant):
            return value if value.stage is self else self.plain(value.params["value"])
        if isinstance(value, Variable):
            return self.read(value)
        if type(value) is VariableExpr:
            return self._follow(value)
        if isinstance(value, Size):
            return self.lift(defer(size_as_node, [value], {}).value)
        if not isinstance(live := live_value(value), Traced):
            return self.plain(live)
        raise Error(
            f"{value!r} does not belong to this graph.",
            "use the nodes of one graph, and make the graph before any tape or transform that is to follow its nodes.",
        )

    def _follow(self, expression: VariableExpr) -> Node:
        """The nodes of an expression that was computed from variables outside the graph."""
        if expression.step is None:
            raise Error(
                "A value that was computed from a Variable, at length and outside the graph, was used in the graph.",
                "compute it inside `with graph.scope():`, or pass it to graph.constant(...) to keep its present value.",
            )

        def read(step: Read) -> Node:
            if step.assigned:
                raise Error(
                    "This assignment was made at once, outside the graph, so it is no node that a session can run.",
                    "call it inside `with graph.scope():`, where it builds a node.",
                    step.site,
                )
            if step.level < self.level and step.is_stale:
                raise Error(
                    "This was computed from a Variable before the graph was made, and the variable has changed since. "
                    "The graph cannot tell whether to keep that value or to follow the variable.",
                    "pass it through graph.constant(...) to keep it, or compute it again to follow the variable.",
                    step.site,
                )
            return self.read(cast_type(Variable, step.variable))

        def apply(step: Step, inputs: list[Any]) -> Any:
            nodes = [x if isinstance(x, Node) else self.plain(x) for x in inputs]
            return step.op and self.build(step.op, tuple(nodes), step.params, step.site)

        return redo(expression.step, self._built_since_assignment(), read, apply)

    def _built_since_assignment(self) -> dict[Any, Node]:
        """The reads, and the steps of expressions, that give the same whenever they are built again."""
        return self._rebuilt.setdefault((self._last_assignment, *map(id, scope_of(self).after)), {})

    def read(self, variable: Variable) -> Node:
        """The variable's value, after those assignments of a run that were built before this read."""
        built = self._built_since_assignment()
        if variable not in built:
            built[variable] = self.new_read(variable)
        return built[variable]

    def new_read(self, variable: Variable) -> Node:
        node = self.leaf(variable, {"variable": variable, "order": next(self.clock)}, variable.name or "variable")
        self.reads.setdefault(variable, []).append(node)
        return node

    def assign(self, variable: Variable, value: object) -> Tensor:
        node = self.lift(value)
        if not fits(variable.shape, dims_of(node)):
            raise ShapeError(f"A Variable of shape {variable.shape} was assigned {spell(node)}.", "keep its shape.")
        node = self.lift(unwrap(cast(node, variable.dtype)))
        self._last_assignment = order = next(self.clock)
        return Tensor(self.add(assign, (node,), {"variable": variable, "order": order}, variable, user_site()))

    def apply(self, op: Op, operands: Sequence[object], params: Params) -> Any:
        self.check_same_graph(operands)
        return self.build(op, tuple([self.lift(x) for x in operands]), params, user_site())

    def check_same_graph(self, operands: Sequence[object]) -> None:
        for x in operands:
            if isinstance(x, Node) and x.stage is not self and x.stage.is_public:
                own = next(y for y in operands if isinstance(y, Node) and y.stage is self)
                raise Error(f"{own!r} and {x!r} belong to different graphs.", "use the nodes of one graph.")

    def build(self, op: Op, inputs: tuple[Node, ...], params: Params, site: Site | None) -> Any:
        try:
            spec = op.infer(*map(as_operand, inputs), **params)
        except (ValueError, TypeError) as error:
            raise misfit(op.name, inputs, error) from None
        return self.add(op, inputs, params, spec, site)

    def add(self, op: Op, inputs: tuple[Node, ...], params: Params, spec: Any, site: Site | None) -> Any:
        if not op.multiple:
            node = Node(op, inputs, params, spec.shape, spec.dtype, site, self)
            self._enter(node, op.name)
            self.suspicions.note(node)
            return node
        results = Results(op, inputs, params, (), None, site, self)
        results.specs = tuple(Spec(part.shape, part.dtype) for part in spec)
        self.suspicions.note(results)
        outputs = self._outputs[results] = tuple(
            node_like(part, output, (results,), {"index": at}, site, self) for at, part in enumerate(results.specs)
        )
        name = self._enter(outputs[0] if len(outputs) == 1 else results, op.name)
        for at, node in enumerate(outputs if len(outputs) > 1 else ()):
            self.names.give(node, self.names.reserve(f"{name}:{at}"))
        if len(outputs) > 1 and (built := scope_of(self).built) is not None:
            built += outputs
        return outputs

    def outputs_of(self, results: Results) -> tuple[Node, ...]:
        return self._outputs[results]

    def outside(self, node: Node) -> None:
        return None


def checked_dtype(given: DTypeLike) -> np.dtype:
    with suppress(TypeError, ValueError):
        if (dtype := np.dtype(given)).kind in "biufc" and dtype.isnative:
            return dtype
    raise DTypeError(
        f"A node cannot have the dtype {given!r}.",
        "use a native dtype of numbers, as in placeholder(float, (None, 3)).",
    )
