"""One pass through a loop, split into its form and the operands that it takes from outside.

Two passes of one form run the same ops, wired alike, on values of the same shapes. They differ only in their outside
operands: nodes built before the pass, and the integers in their index keys.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from autodiff.graph.function import Function
from autodiff.graph.leaves import constant
from autodiff.graph.node import Node, Results
from autodiff.graph.rolling.keys import split_key
from gradients import Op, Spec
from gradients.base.indexing import gather, scatter_add, update

KEYED = frozenset((gather, update, scatter_add))


class Step(NamedTuple):
    """One op of a form. A reference `r >= 0` is an earlier step, and `~r` is an outside operand."""

    op: Op
    params: dict[str, Any]
    references: tuple[int, ...]
    pattern: tuple[Any, ...] | None
    spec: Any
    site: Any
    arity: int  # References past this many are the positions of the key.


class Form:
    """What passes have in common. Forms are interned, so equal ones are identical."""

    def __init__(self, steps: list[Step], signature: list[tuple[Any, ...]]) -> None:
        self.steps, self.signature = steps, signature
        # For each outside operand, the step that reads it and its place among that step's operands.
        self.readers = {
            ~reference: (number, place)
            for number, step in enumerate(steps)
            for place, reference in enumerate(step.references)
            if reference < 0
        }


class Pass(NamedTuple):
    form: Form
    nodes: list[Node]
    operands: list[Any]


class Forms:
    """The forms of one trace."""

    def __init__(self) -> None:
        self._known: dict[tuple[Any, ...], Form] = {}

    def split(self, nodes: list[Node]) -> Pass:
        local: dict[Node, int] = {}
        operands: list[Any] = []
        signature = []
        settings: Any
        for number, node in enumerate(nodes):
            references = []
            for x in node.inputs:
                reference = local.get(x)
                if reference is None:
                    reference = ~len(operands)
                    operands.append(x)
                references.append(reference)
            if node.op in KEYED:
                first = len(operands)
                settings = split_key(node.params["key"], node.inputs[0].shape, operands)
                references += range(~first, ~len(operands), -1)
            else:
                settings = freeze(node.params) if node.params else None
            signature.append((node.op, settings, tuple(references), node.shape, node.dtype))
            local[node] = number
        key = (*signature, *[() if type(x) is int else x.shape for x in operands])
        form = self._known.get(key)
        if form is None:
            form = self._known[key] = Form([_step(node, entry) for node, entry in zip(nodes, signature)], signature)
        return Pass(form, nodes, operands)


def _step(node: Node, entry: tuple[Any, ...]) -> Step:
    op, settings, references, shape, dtype = entry
    spec = node.specs if isinstance(node, Results) else Spec(shape, dtype)
    return Step(op, node.params, references, settings if op in KEYED else None, spec, node.site, len(node.inputs))


def freeze(value: Any) -> Any:
    """A hashable stand-in for a parameter or a constant. Equal stand-ins mean the same behaviour."""
    kind = type(value)
    if kind is int or kind is str or value is None:
        return value
    if kind is tuple or kind is list:
        return tuple([freeze(part) for part in value])
    if kind is dict:
        return tuple([(name, freeze(part)) for name, part in value.items()])
    if kind is slice:
        return slice, value.start, value.stop, value.step
    if isinstance(value, np.dtype):
        return np.dtype, value.str
    if isinstance(value, (bool, float, complex)):
        return kind, repr(value)  # Tells -0.0 from 0.0, and makes NaN equal to itself.
    if isinstance(value, (np.ndarray, np.generic)) and value.dtype != object:
        return kind, value.dtype.str, value.shape, value.tobytes()
    if kind is Function:
        return _freeze_function(value)
    return object, id(value)


def _freeze_function(function: Function) -> tuple[Any, ...]:
    numbers = {node: number for number, node in enumerate([*function.inputs, *function.nodes])}
    steps = [(x.op, freeze(x.params), tuple([numbers[y] for y in x.inputs]), x.shape, x.dtype) for x in numbers]
    return *steps, tuple([numbers[x] for x in function.outputs]), len(function.inputs), len(function.guards)


def same_value(x: Any, y: Any) -> bool:
    """Whether two outside operands are sure to be equal."""
    if x is y:
        return True
    if type(x) is int:
        return x == y
    if x.op is not constant or y.op is not constant:
        return False
    first, second = x.params["value"], y.params["value"]
    return first is second or freeze(first) == freeze(second)
