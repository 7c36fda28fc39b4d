"""What reading and assigning a `Variable` mean once there are graphs.

Inside a graph's block both build nodes. Outside, `w.T` or `np.sum(w**2)` has no operand that belongs to a graph, yet
its result may meet one later, and must not then count as a constant. So it is computed at once and also remembers how:
a graph that meets such a `Reading` builds the same ops on its own read of the variable. Where the
value leaves as plain numbers, `snapshots` takes over.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from autodiff.capture.observer import current
from autodiff.graph.leaves import Structural, output
from autodiff.graph.node import Node
from autodiff.graph.stage import private
from autodiff.session import snapshots
from autodiff.session.scopes import innermost
from autodiff.tape.variable import Variable
from autodiff.tensor import escapes
from autodiff.tensor.value import Value
from gradients import Error, Op
from gradients.errors import user_site
from gradients.traced import spec_of, traced_within

if TYPE_CHECKING:
    from autodiff.session.graph import Graph

assign = Structural("assign", lambda value, **_: value, lambda g, x, **_: g, infer=lambda x, **_: spec_of(x))
"""`assign(value, variable=, order=)` is `value`. A run that needs it stores that in the variable when it ends."""

_MEMORY, _BYTES_PER_STEP = 8 << 20, 1000
"""A reading forgets its history beyond this, or an eager loop that adds up readings would hold on to every pass."""


class Step:
    """How a reading was computed: `op` on `inputs`, which are steps or private constants. With no `op`, a read."""

    __slots__ = ("inputs", "memory", "op", "params", "site")

    def __init__(self, op: Op | None, inputs: Sequence[Any], params: dict[str, Any], memory: int = 0) -> None:
        self.op, self.inputs, self.params, self.memory, self.site = op, inputs, params, memory, user_site()


class Reading(Value):
    """A plain value computed from `variables`, and its history, which is `None` if that grew too long."""

    __slots__ = ("data", "step", "variables")
    level = 0
    shape = property(lambda self: self.data.shape)
    dtype = property(lambda self: self.data.dtype)

    def __init__(self, data: Any, step: Step | None, variables: frozenset[Variable]) -> None:
        self.data, self.step, self.variables = data, step, variables

    def apply(self, op: Op, operands: Sequence[Any], params: dict[str, Any]) -> Any:
        out = op.evaluate(*[x.data if type(x) is Reading else x for x in operands], **params)
        step = _step(op, operands, params)
        variables = self.variables.union(*[x.variables for x in operands if type(x) is Reading])
        if not op.multiple:
            return Reading(np.asarray(out)[()], step, variables)
        steps = [step and Step(output, [step], {"index": at}, step.memory) for at in range(len(out))]
        return tuple(Reading(y, part, variables) for y, part in zip(out, steps))

    def concrete(self) -> Any:
        return self.data

    def layout(self) -> np.ndarray:
        return np.empty_like(self.data)

    def may_vary(self) -> bool:
        return False

    def escape(self, how: str = "") -> Any:
        for variable in self.variables:
            snapshots.take(variable)
        return self.data

    def as_strong(self) -> Any:
        return np.array(self.escape())[()]

    def call_unknown(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        for x in traced_within((args, kwargs)):
            x.escape("")
        return super().call_unknown(function, args, kwargs)


def _step(op: Op, operands: Sequence[Any], params: dict[str, Any]) -> Step | None:
    earlier = max(x.step.memory if x.step else _MEMORY for x in operands if type(x) is Reading)
    memory = earlier + _BYTES_PER_STEP + sum(x.nbytes for x in operands if type(x) is np.ndarray and all(x.strides))
    if memory > _MEMORY:
        return None
    return Step(op, [x.step if type(x) is Reading else private(x) for x in operands], params, memory)


def rebuild(graph: Graph, reading: Reading, built: dict[Step, Any]) -> Node:
    """The node for `reading`. `built` has the nodes of earlier steps, and gets the new ones."""
    if reading.step is None:
        raise Error(
            "A value that was computed from a Variable, at length and outside the graph, was used in the graph.",
            "compute it inside `with graph.scope():`, or pass it to graph.constant(...) to keep its present value.",
        )
    pending = [reading.step]
    while pending:
        step = pending.pop()
        if step in built:
            continue
        if waiting := [x for x in step.inputs if type(x) is Step and x not in built]:
            pending += step, *waiting
        elif step.op is None:
            built[step] = graph.read(step.params["variable"])
        elif step.op is output:
            built[step] = built[step.inputs[0]][step.params["index"]]
        else:
            inputs = tuple([built[x] if type(x) is Step else graph.plain(x) for x in step.inputs])
            built[step] = graph.build(step.op, inputs, step.params, step.site)
    return built[reading.step]


def read(variable: Variable) -> Any:
    is_tracing = current.get() is not None  # jit makes variables inputs of its own.
    if (scope := innermost.get()) and not is_tracing:
        return scope.graph.read(variable)
    if is_tracing or escapes.raised.get() is not None:  # A tape or a transform promises plain results.
        return read_plainly(variable)
    return Reading(variable.held, Step(None, (), {"variable": variable}), frozenset([variable]))


def read_plainly(variable: Variable) -> Any:
    """The value, for a use that no graph can follow."""
    snapshots.take(variable)
    return variable.held


def write(variable: Variable, value: Any) -> Any:
    """The tensor of an assignment in a graph, or the plain value to store now."""
    scope = innermost.get()
    if isinstance(value, Node) and value.stage.is_public:
        return value.stage.assign(variable, value)  # type: ignore[attr-defined]
    if scope and current.get() is None:
        return scope.graph.assign(variable, value)
    return value.data if type(value) is Reading else value
