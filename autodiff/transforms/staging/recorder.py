"""Recording ops as nodes while they run.

One `Tracing` is one run of a function under `jit`. It has a `Recorder` for the call itself, and one more inside it
for each transform in progress. Every op goes to the innermost, whichever recorder its operands came from, so that all
of a loop lies in one graph. What a recorder takes from outside becomes one of its inputs.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from autodiff.capture.guards.checks import Declined
from autodiff.capture.guards.outside import Input
from autodiff.capture.observer import observing
from autodiff.graph.function import Function, replay
from autodiff.graph.leaves import guard, placeholder
from autodiff.graph.node import Node, topological_order
from autodiff.graph.stage import spec_of
from autodiff.graph.trace import Trace
from autodiff.tape.taped import Taped
from autodiff.transforms.staging import active
from autodiff.transforms.staging.deferred import Deferred, force
from autodiff.transforms.staging.tracer import Tracer
from gradients import Error, Op, Traced
from gradients.errors import user_site

_LARGE = 2048  # From this size up it is cheaper to infer a result's shape than to compute it.
_NO_PARAMS: dict[str, Any] = {}
_DOUBLE = np.dtype(float)
_NARROW = frozenset(map(np.dtype, (np.float16, np.float32, np.complex64)))
_MAY_RAISE = frozenset({"cholesky", "solve", "inv", "gather"})
_RAISE_IN_PYTHON = frozenset({"divide", "power", "floor_divide", "remainder", "divmod"})
_TIES = {"equal": True, "not_equal": False}


class NeedsRealFloats(BaseException):
    """A traced float would not behave as Python's does here."""


class Tracing:
    """`inputs` lists what the call has read so far, and `pin(input)` guards the contents of one.

    While `hopeful`, a flag that has not been computed is taken to have its usual value.
    """

    def __init__(self, hopeful: bool) -> None:
        self.hopeful = hopeful
        self.assumed = False
        self.branched = False
        self.inputs: list[Input] = []
        self.pin: Callable[[Input], None]
        self.settled: set[Node] = set()  # Nodes whose value the guards so far fix.
        self.outermost = Recorder(self)
        self.innermost: Any = self.outermost

    def close(self) -> None:
        self.innermost = _Closed()

    def stage(self, function: Callable[[list[Any]], list[Any]], values: list[Any]) -> list[Any]:
        """`function(values)`, by way of its rolled graph."""
        outer, inner = self.innermost, Recorder(self)
        markers = [inner.stand_in(x) if isinstance(x, Traced) else x for x in values]
        self.innermost = inner
        try:
            results = list(function(markers))
            # What was written to outer arrays leaves with the results, so that it comes from the rolled loops too.
            written = [x for found in self.inputs if type(x := found.handle.value) is Tracer and x.recorder is inner]
            places = [at for at, x in enumerate(results) if isinstance(x, Traced)]
            graph = inner.finish([*(results[at] for at in places), *written])
        finally:
            self.innermost = outer
        inner.level_of_transform = max((x.level for x in values if isinstance(x, Traced)), default=0)
        inner.is_open = False
        outputs = outer.replay(graph, list(inner.origins.values()))
        for at, output in zip(places, outputs):
            results[at] = output
        for tracer, output in zip(written, outputs[len(places) :]):
            inner.outlived[tracer.node] = inner.as_constant(output)
        return results

    def settle(self, node: Node, recorder: Recorder) -> None:
        """Fix the value of `node`, by guarding the contents of each input that it depends on.

        A guard on the value itself would not do for floats, which compiled code may round another way.
        """
        ancestors = topological_order([node], self.settled)
        self.settled.update(ancestors)
        for leaf in ancestors:
            if leaf.op is not placeholder:
                continue
            if recorder is self.outermost:
                self.pin(self.inputs[recorder.origins[leaf]])
            elif type(origin := _innermost_value(recorder.origins[leaf])) is Tracer:
                self.settle(origin.node, origin.recorder)


class _Closed:
    def __getattr__(self, name: str) -> Any:
        raise Error(
            "A value from a finished jit trace was used.",
            "pass it as an argument to the function that reads it, and not through a closure.",
        )


def _innermost_value(x: Any) -> Any:
    while type(x) is Taped:
        x = x.value
    return x


class Recorder:
    def __init__(self, tracing: Tracing) -> None:
        self.tracing = tracing
        self.trace = Trace()
        self.is_open = True
        self.batched = False
        self.level_of_transform = 0
        self.origins: dict[Node, Any] = {}  # For each input, the outer value; in the outermost, its position.
        self.outlived: dict[Node, Any] = {}  # Once closed: the outer values that stand for its nodes.
        self._taken: dict[int, Tracer] = {}
        self._frozen: dict[int, Node] = {}
        self._risky: list[Tracer] = []
        self._replaying = False

    # Values from elsewhere

    def new_input(self, value: Any) -> Tracer:
        known = np.float64(value) if type(value) is float else value
        node = self.trace.placeholder(known)
        self.origins[node] = len(self.origins)
        return Tracer(node, known if known.shape else known[()], self)

    def stand_in(self, value: Traced) -> Tracer:
        """A new input for a traced value from outside."""
        node = self.trace.placeholder(value)
        self.origins[node] = value
        inner = _innermost_value(value)
        if type(inner) is Tracer:
            known = inner.known
            self.batched |= inner.recorder.batched
        elif isinstance(inner, Traced):  # A batch has no one value, and says so if it is asked.
            known, self.batched = Deferred(inner.observe, (), _NO_PARAMS), True
        else:
            known = inner
        return Tracer(node, known, self, value.may_vary(), type(value) is Tracer and value.weak)

    def own(self, value: Any) -> Tracer:
        """`value` as a tracer of this recorder."""
        if not isinstance(value, Traced):
            node = self._constant(value)
            return Tracer(node, node.params["value"], self)
        if type(value) is Tracer:
            if value.recorder is self:
                return value
            if value.recorder.tracing is not self.tracing:
                raise Declined("reads a value of another trace")
            if not value.recorder.is_open:
                return self.own(value.recorder.outer_value(value, self)).with_weakness(value.weak)
        if id(value) not in self._taken:
            if self is self.tracing.outermost:
                raise Declined("")  # A tape or a transform is at work around this call.
            self._taken[id(value)] = self.stand_in(value)
        return self._taken[id(value)]

    def outer_value(self, tracer: Tracer, innermost: Recorder) -> Any:
        """What a tracer stands for that has outlived its transform: the same value, now a constant."""
        if tracer.node not in self.outlived:
            origins = [self.as_constant(x) for x in self.origins.values()]
            [self.outlived[tracer.node]] = innermost.replay(Function(self.origins, [tracer.node]), origins)
        return self.outlived[tracer.node]

    def as_constant(self, value: Any) -> Any:
        return value.value if type(value) is Taped and value.level == self.level_of_transform else value

    def _constant(self, value: Any) -> Node:
        if type(value) is not np.ndarray:
            return self.trace.constant(value)
        if not value.shape:
            return self.trace.constant(value[()])
        # The program may go on to write to the array, so the graph gets a copy: one, while the array stays the same.
        distinct = value[tuple([slice(None if stride else 1) for stride in value.strides])]
        node = self._frozen.get(id(value))
        if node is not None and node.shape == value.shape and node.dtype == value.dtype:
            if node.params["value"].tobytes() == value.tobytes():
                return node
        frozen = distinct.copy() if distinct.shape == value.shape else np.broadcast_to(distinct.copy(), value.shape)
        node = self.trace.constant(frozen)
        if distinct.shape == value.shape:
            self._frozen[id(value)] = node
        return node

    # Ops

    def apply(self, op: Op, operands: Sequence[Any], params: dict[str, Any]) -> Any:
        nodes, values = [], []
        varies = some_weak = False
        deferred, all_weak = self._replaying, True
        for x in operands:
            if type(x) is float or type(x) is int:
                nodes.append(self.trace.constant(x))
                values.append(x)
                continue
            if type(x) is not Tracer or x.recorder is not self:
                x = self.own(x)
            nodes.append(x.node)
            values.append(known := x.known)
            varies |= x.varies
            if x.weak:
                some_weak = True
            else:
                all_weak = False
            if type(known) is Deferred or x.shape and math.prod(x.shape) >= _LARGE:
                deferred = True
        if some_weak and op.family == "elementwise":
            return self._apply_to_floats(op, operands, params, all_weak)
        known, spec = self._deferred(op, nodes, values, params) if deferred else self._evaluated(op, values, params)
        made = self.trace.add(op, tuple(nodes), params, spec, user_site(3))
        varies = varies and op.differentiable
        if op.multiple:
            return tuple(Tracer(x, part, self, varies and x.dtype.kind in "fc") for x, part in zip(made, known))
        result = Tracer(made, known, self, varies and made.dtype.kind in "fc")
        if op.name in _MAY_RAISE and not self._replaying and (op.name != "gather" or len(nodes) > 1):
            self._risky.append(result)
        return result

    def _evaluated(self, op: Op, values: list[Any], params: dict[str, Any]) -> tuple[Any, Any]:
        try:
            if op.family == "opaque":
                result = _unobserved(op.evaluate, *_unobserved(list, map(force, values)), **params)
            else:
                result = op.evaluate(*values, **params)
        except Exception as error:
            # Were the function to catch it, the rest of the trace would hold only where the op fails.
            raise Declined(f"gets {type(error).__name__} from {op.name}", passing=True) from error
        if op.multiple or hasattr(result, "dtype"):
            return result, result
        return (result := np.asarray(result)[()]), result

    def _deferred(self, op: Op, nodes: list[Node], values: list[Any], params: dict[str, Any]) -> tuple[Any, Any]:
        if op.family == "opaque" and op._infer is None and not self.batched:
            # Its shapes would be found by running it on made-up numbers, which it may not accept.
            return self._evaluated(op, values, params)
        spec = op.infer(*[node if type(x) is Deferred else x for node, x in zip(nodes, values)], **params)
        known = Deferred(op.evaluate, values, params)
        if op.multiple:
            return [Deferred(operator.getitem, (known, at), _NO_PARAMS) for at in range(len(spec))], spec
        return known, spec

    def _apply_to_floats(self, op: Any, operands: Sequence[Any], params: dict[str, Any], all_weak: bool) -> Any:
        """An elementwise op on traced Python floats, which follow Python's rules among themselves."""
        weak = [type(x) is Tracer and x.weak for x in operands]
        strong = [x.with_weakness(False) if is_weak else x for x, is_weak in zip(operands, weak)]
        if all_weak and any(is_weak and x.dtype != _DOUBLE for x, is_weak in zip(operands, weak)):
            if op.name in ("add", "subtract", "negative", "invert") and all(spec_of(x).dtype == bool for x in operands):
                raise NeedsRealFloats  # Python counts with booleans, and NumPy does logic.
        elif not _NARROW.isdisjoint([getattr(x, "dtype", _DOUBLE) for x in operands]):
            like = [0.0 if is_weak and x.dtype == _DOUBLE else x for x, is_weak in zip(operands, weak)]
            dtypes = op.dtypes(*like, **params)
            strong = [x.astype(dtype) if is_weak else x for x, is_weak, dtype in zip(strong, weak, dtypes)]
        result = self.apply(op, strong, params)
        if not all_weak or op.multiple or op.name == "astype":
            return result
        if op.name in _RAISE_IN_PYTHON:
            self.require_finite(result)
        return result.with_weakness(True)

    def require_finite(self, result: Tracer) -> None:
        """Where NumPy gives an infinity or NaN, arithmetic on Python floats raises an error or turns complex."""
        if not result.may_vary() and not np.isfinite(result.with_weakness(False)).observe():
            raise NeedsRealFloats

    def replay(self, graph: Function, values: list[Any]) -> list[Any]:
        """Run a graph on values, and compute none of its results until they are asked for."""
        before, self._replaying = self._replaying, True
        try:
            return replay(graph, values)
        finally:
            self._replaying = before

    # Guards

    def observe(self, tracer: Tracer) -> Any:
        tracer = self.own(tracer)
        value = self._force(tracer)
        if tracer.node not in self.tracing.settled:
            if tracer.dtype.kind in "fc" or tracer.node.op is placeholder and tracer.shape:
                self.tracing.settle(tracer.node, self)
            else:
                self.tracing.branched = True
                self._guard(tracer, value)
        if tracer.weak:
            return value.item()
        if tracer.shape:  # A write to it would be lost.
            value = value.copy(order="K")
            value.flags.writeable = False
        return value

    def assume(self, flag: Tracer, expected: bool) -> bool:
        flag = self.own(flag)
        if not (self.tracing.hopeful and type(flag.known) is Deferred):
            return bool(self.observe(flag))
        self.tracing.assumed = True
        self._guard(flag, np.bool_(expected))
        return expected

    def refuse_tie(self, tracer: Tracer) -> None:
        if tracer.may_vary():
            raise Declined("branches on an exact equality, where only the tape can confirm the gradient", passing=True)

    def _force(self, tracer: Tracer) -> Any:
        try:
            tracer.known = _unobserved(force, tracer.known)
        except Exception as error:
            raise Declined(f"gets {type(error).__name__} from an op", passing=True) from error
        return tracer.known

    def _guard(self, tracer: Tracer, value: Any) -> None:
        self.trace.add(guard, (tracer.node, self._constant(value)), _NO_PARAMS, np.True_, user_site())

    def finish(self, outputs: list[Any]) -> Function:
        """The rolled graph from `origins` to `outputs`."""
        nodes = [self.own(x).node for x in outputs]
        if self._risky:
            # An op whose result nothing reads may still be there for the error that it raises.
            live = set(topological_order([*nodes, *self.trace.guards]))
            for result in self._risky:
                if result.node not in live:
                    self.assume(np.any(result != result), False)
        return self.trace.finish(self.origins, nodes)[0]


def _unobserved(function: Callable[..., Any], /, *values: Any, **params: Any) -> Any:
    """Call code that may call the user's own, and that the plan will call again: what it reads needs no guard."""
    token = active.set(None)
    try:
        with observing(None):
            return function(*values, **params)
    finally:
        active.reset(token)
