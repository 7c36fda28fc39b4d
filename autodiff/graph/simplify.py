"""Exact rewrites that need to know about loops: sharing equal nodes and loops, and dropping what nothing reads.

The rule of a loop runs the loop again, to save what its backward pass reads. `simplify` joins that run with the one
that gave the value, so it should come between differentiating a function and compiling it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np

from autodiff.graph.function import Function, subfunctions
from autodiff.graph.leaves import output
from autodiff.graph.node import Node, Results
from autodiff.graph.rolling.passes import freeze
from autodiff.graph.rows import has_long_run, stack_rows
from autodiff.graph.stage import Stage
from autodiff.tensor.deciding import Test
from gradients import Op
from gradients.base.shapes import stack

_SMALL = 512  # The tape copies constants up to this size, and a loop must still be seen to have the same operands.


def simplify(function: Function) -> Function:
    """A function of the same inputs that gives the same outputs and checks the same guards, with less work."""
    return function if function.is_simple else _simple(_pruned(_shared(function)))


def _simple(function: Function) -> Function:
    function.is_simple = True
    return function


class Sharing(Stage):
    """A stage that builds nothing twice."""

    def __init__(self) -> None:
        super().__init__()
        self._built: dict[Any, Any] = {}

    def constant(self, value: Any) -> Node:
        key = freeze(value) if np.size(value) <= _SMALL else id(value)
        if key not in self._built:
            self._built[key] = super().constant(value)
        return self._built[key]

    def add(self, op: Op, inputs: tuple[Node, ...], params: dict[str, Any], spec: Any, site: Any) -> Any:
        if op.family == "control":
            return self._add_control(op, inputs, params, spec, site)
        # A user's decision is screened and ours is not, so the one never stands in for the other.
        key = op, isinstance(site, Test) and type(site), freeze(params) if params else None, *map(id, inputs)
        if key not in self._built:
            if op is stack and params["axis"] == 0 and has_long_run(inputs, spec.dtype):
                self._built[key] = stack_rows(self, inputs, spec.dtype, site)
            else:
                self._built[key] = super().add(op, inputs, params, spec, site)
        return self._built[key]

    def _add_control(self, op: Op, inputs: tuple[Node, ...], params: dict[str, Any], spec: Any, site: Any) -> Any:
        """Loops or branches whose functions extend the same ones, on the same operands, become one."""
        roots = {name: _root(value) for name, value in params.items() if isinstance(value, Function)}
        key = op, freeze({**params, **{name: id(root) for name, root in roots.items()}}), *map(id, inputs)
        if key not in self._built or not spec:
            self._built[key] = super().add(op, inputs, params, spec, site)
            return self._built[key]
        common = len(spec) - min(len(params[name].outputs) - len(root.outputs) for name, root in roots.items())
        if common == len(spec):
            return self._built[key][:common]
        # The earlier node is still private to this stage, so it can grow.
        earlier = self._built[key][0].inputs[0]
        earlier.params = {**params, **{name: _joined(earlier.params[name], params[name], common) for name in roots}}
        more = [
            Node(output, (earlier,), {"index": len(earlier.specs) + index}, part.shape, part.dtype, site, self)
            for index, part in enumerate(spec[common:])
        ]
        earlier.specs += tuple(spec[common:])
        return *self._built[key][:common], *more


def _root(function: Function) -> Function:
    return function if function.extends is None else _root(function.extends)


def _inline(stage: Stage, function: Function, inputs: Sequence[Node]) -> list[Node]:
    new: dict[Node, Any] = dict(zip(function.inputs, inputs))
    for node in function.nodes:
        new[node] = stage.copy(node, [new[x] for x in node.inputs])
    return [new[x] for x in function.outputs]


def _shared(function: Function) -> Function:
    stage = Sharing()
    inputs = [stage.placeholder(x) for x in function.inputs]
    outputs = _inline(stage, function, inputs)
    return Function(inputs, outputs, stage.guards)


def _joined(first: Function, second: Function, common: int) -> Function:
    """The outputs of `first`, and then those of `second` past the `common` ones."""
    if len(first.outputs) == common:
        return second
    stage = Sharing()
    inputs = [stage.placeholder(x) for x in first.inputs]
    outputs = _inline(stage, first, inputs) + _inline(stage, second, inputs)[common:]
    return Function(inputs, outputs, stage.guards)


def _needs(function: Function, outputs: Sequence[bool]) -> tuple[set[Node], dict[Node, list[bool]]]:
    """The nodes that these outputs and the guards need, and the results that are needed of each loop or branch."""
    needed = {*compress(function.outputs, outputs), *function.guards}
    indices: dict[Node, set[int]] = defaultdict(set)
    wanted: dict[Node, list[bool]] = {}
    for node in reversed(function.nodes):
        if node not in needed:
            continue
        if node.op is output:
            indices[node.inputs[0]].add(node.params["index"])
        if isinstance(node, Results) and node.op.family == "control":
            wanted[node] = [index in indices[node] for index in range(len(node.specs))]
            needed.update(compress(node.inputs, node.op.kept(wanted[node], **node.params)[0]))  # type: ignore[attr-defined]
        else:
            needed.update(node.inputs)
    return needed, wanted


def inputs_needed(function: Function, outputs: Sequence[bool]) -> list[bool]:
    # Each loop around this function asks again and again, until its own answer settles.
    if (key := tuple(outputs)) not in function.inputs_needed:
        needed, _ = _needs(function, outputs)
        function.inputs_needed[key] = [x in needed for x in function.inputs]
    return function.inputs_needed[key].copy()


def restricted(function: Function, inputs: Sequence[bool], outputs: Sequence[bool]) -> Function:
    """The simplified function for some of the outputs, of some of the inputs, which must include all that they need."""
    if function.is_simple and all(inputs) and all(outputs):
        return function  # Or every branch around it would go through it again.
    smaller = Function(function.inputs, compress(function.outputs, outputs), function.guards)
    if not function.is_simple:
        smaller = simplify(smaller)
    elif not all(outputs):
        smaller = _pruned(smaller)
    return _simple(Function(compress(smaller.inputs, inputs), smaller.outputs, smaller.guards))


def _pruned(function: Function) -> Function:
    if not any(subfunctions(node.params) for node in function.nodes if node.op.multiple):
        return function
    needed, wanted = _needs(function, [True] * len(function.outputs))
    stage = Stage()
    inputs = [stage.placeholder(x) for x in function.inputs]
    new: dict[Node, Any] = dict(zip(function.inputs, inputs))
    for node in filter(needed.__contains__, function.nodes):
        if node not in wanted:
            new[node] = stage.copy(node, [new[x] for x in node.inputs])
            continue
        op: Any = node.op
        operands, results = op.kept(wanted[node], **node.params)
        params = op.restricted(operands, results, **node.params)
        specs = list(compress(node.specs, results))  # type: ignore[attr-defined]
        made = stage.add(op, tuple([new[x] for x in compress(node.inputs, operands)]), params, specs, node.site)
        new[node] = dict(zip(compress(range(len(results)), results), made))
    return Function(inputs, [new[x] for x in function.outputs], stage.guards)
