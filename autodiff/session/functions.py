"""Part of a graph as a function. A call builds or runs its ops on the arguments, so gradients pass through it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np

from autodiff.graph.function import replay
from autodiff.graph.leaves import placeholder
from autodiff.graph.node import Node, topological_order
from autodiff.session import frozen
from autodiff.session.assignment import assign
from autodiff.session.builder import Builder
from autodiff.session.errors import DTypeError, ShapeError
from autodiff.session.expansion import Expansion
from autodiff.session.unsized import UnsizedNode, defer, dims_of, fits, spell
from autodiff.tape.boundary import export, live_value, numeric
from autodiff.tensor.trees import flatten
from gradients import Error, Spec, Traced
from gradients.base.arithmetic import cast
from gradients.traced import spec_of


class GraphFunction:
    """Called with one value for each input, it gives the outputs in their nesting, or in a dict by `output_names`."""

    def __init__(
        self,
        graph: Builder,
        inputs: object,
        outputs: object,
        name: str,
        output_names: Sequence[str] | None = None,
        keeps_plain: bool = False,
    ) -> None:
        """With `keeps_plain`, an output may be a plain value, which a call gives back as it is."""
        self.graph, self.__name__ = graph, name
        self.inputs = [graph.node_of(x, "An input") for x in flatten(inputs)[0]]
        if output_names is not None:
            outputs = _by_name(output_names, flatten(outputs)[0])
        leaves, self._nest = flatten(outputs)
        self._plain = {at: y for at, y in enumerate(leaves) if keeps_plain and not isinstance(y, Traced)}
        self._outputs = [graph.node_of(y, "An output") for at, y in enumerate(leaves) if at not in self._plain]
        seen: set[Node] = set()
        for node in self.inputs:
            if node in seen:
                raise Error(f"{node!r} is an input of {name} more than once.", "list each input once.")
            seen.add(node)
        body = topological_order(self._outputs, seen)
        for node in body:
            if node.op is placeholder and not node.params:
                raise Error(
                    f"{name} reads {node!r}, which is neither an input nor computed in it.", "make it an input."
                )
            if node.op is assign or node in graph.after:
                cause = f"{name} holds {node!r}, an assignment or a node with control dependencies."
                raise Error(cause, "return the new value, and assign it where the function is called.")
        self._reads = [node for node in body if node.op is placeholder and "variable" in node.params]
        self._expansions: dict[tuple[Spec, ...], Expansion] = {}

    def _rebuild(self, results: Iterable[object]) -> Any:
        supply, count = iter(results), len(self._plain) + len(self._outputs)
        return self._nest([self._plain[at] if at in self._plain else next(supply) for at in range(count)])

    def nested_outputs(self) -> object:
        return self._rebuild(self._outputs)

    def __reduce__(self) -> tuple[object, ...]:
        inputs, outputs = (list(map(self.graph.name_of, nodes)) for nodes in (self.inputs, self._outputs))
        return GraphFunction, (self.graph, inputs, self._rebuild(outputs), self.__name__)

    def __call__(self, *args: object) -> Any:
        if len(args) != len(self.inputs):
            raise Error(f"{self.__name__} takes {len(self.inputs)} values, not {len(args)}.", "pass one per input.")
        values = [live_value(numeric(x, "An argument")) for x in args]
        values += [node.params["variable"].value for node in self._reads]
        if any(type(x) is UnsizedNode for x in values):
            return self._rebuild(defer(call_function, [self, *values], {}, self.__name__))
        graph: Any = next((x.stage for x in values if isinstance(x, Node) and x.stage.is_public), None)
        with graph.scope(self.__name__) if graph else nullcontext() as scope:
            results = self._call(*values)
            if scope and len(results) == 1 and getattr(results[0], "name", "").startswith(scope.prefix):
                scope.result(results[0])
        return self._rebuild(results)

    def _call(self, *args: object) -> list[Any]:
        nodes = [*self.inputs, *self._reads]
        values = [self._fitted(node, live_value(x)) for node, x in zip(nodes, args)]
        specs = tuple(map(spec_of, values))
        if specs not in self._expansions:
            self._expansions[specs] = Expansion(self.graph, dict(zip(nodes, specs)), self._outputs)
        frozen.refuse_stale(self._expansions[specs].suspects, {})
        return export(replay(self._expansions[specs].function, values))

    def _fitted(self, node: Node, value: Any) -> Any:
        if not fits(value.shape, dims_of(node)):
            raise ShapeError(f"{self.__name__} got shape {value.shape} for {node!r}.", f"pass {spell(node)}.")
        if not np.can_cast(value.dtype, node.dtype, "same_kind"):
            raise DTypeError(f"{self.__name__} got {value.dtype} for {node!r}.", f"pass {node.dtype}.")
        return cast(value, node.dtype)

    def __repr__(self) -> str:
        return f"<GraphFunction {self.__name__}({', '.join(map(self.graph.name_of, self.inputs))})>"


def call_function(function: GraphFunction, *args: object) -> list[Any]:
    """The flat results, given the arguments and then the value of each variable that it reads."""
    return function._call(*args)


def _by_name(names: Sequence[str], outputs: Sequence[object]) -> dict[str, Any]:
    if len(names) != len(outputs) or len(set(names)) != len(names):
        raise Error(
            f"The output names {list(names)} do not tell {len(outputs)} outputs apart.",
            "give each output one name, and repeat none.",
        )
    return dict(zip(names, outputs))
