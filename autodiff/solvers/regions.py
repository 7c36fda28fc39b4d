"""A callback as a graph under `jit`, where it is a region of the trace, and its own loops and branches are native.

lambda t, y: np.exp(p) * y    becomes    (t, y, rate) -> rate * y,    with `rate = exp(p)` computed once, outside
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import numpy as np

from autodiff.graph.flow import downstream
from autodiff.graph.function import Function, replay
from autodiff.graph.leaves import constant
from autodiff.graph.node import Node
from autodiff.graph.simplify import simplify
from autodiff.graph.stage import extract
from autodiff.tensor.tensor import Tensor
from autodiff.trace.control.body import Body
from autodiff.trace.guards.checks import Declined
from autodiff.trace.signals import Abandon, Unstructured
from gradients import Spec, Traced
from gradients.traced import Array

if TYPE_CHECKING:
    from autodiff.trace.tracing import Tracing


class _Callback(Body):
    def recording(self) -> AbstractContextManager[Any]:
        return self._inner.recording()

    def close(self, inputs: Sequence[Node], outputs: Sequence[object]) -> tuple[Function, list[Traced]]:
        self._inner.is_open = True
        return super().close(inputs, outputs)


def _hoisted(graph: Function, count: int, captured: Sequence[Any]) -> tuple[Function, list[Any]]:
    """`graph` without the work that depends on none of its first `count` inputs, and the results of that work."""
    inside = downstream(graph, graph.inputs[:count])
    read = [*(x for node in graph.nodes if node in inside for x in node.inputs), *graph.outputs]
    border = [x for x in dict.fromkeys(read) if x not in inside and x.op is not constant]
    outside = Function(graph.inputs[count:], border, [x for x in graph.guards if x not in inside])
    guards = [x for x in graph.guards if x in inside]
    return extract([*graph.inputs[:count], *border], graph.outputs, guards), replay(outside, captured)


def graph_in_trace(
    tracing: Tracing, function: Callable[..., Sequence[Array]], specs: Sequence[Spec]
) -> tuple[Function, list[Any]]:
    """The graph of `function`, and the values that it takes after its arguments. It may fill buffers, but no more."""
    body = _Callback(tracing)
    inputs, handles = body.inputs_like(specs)
    try:
        with body.trial(), body.recording():
            around = body.snapshot([function])
            results = function(*[x.value for x in handles])
            if not all(isinstance(around.objects[key], (Tensor, np.ndarray)) for key in around.changes()):
                raise Unstructured("changes something outside it")
            around.restore()
    except (Abandon, Unstructured) as error:
        if type(error) is Abandon and error.region is not body:
            raise error.renewed() from None
        raise Declined(f"gives a solver a callback that {error.reason}") from None
    graph, captured = body.close(inputs, results)
    return _hoisted(simplify(graph), len(specs), captured)
