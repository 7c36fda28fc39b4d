"""Recording ops as nodes while they run. What a recorder takes from outside becomes one of its inputs."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from autodiff.graph.function import Function, replay
from autodiff.graph.leaves import guard, placeholder
from autodiff.graph.node import Node, topological_order
from autodiff.graph.trace import Trace
from autodiff.tape.recording import Taped
from autodiff.tape.variable import open_tapes
from autodiff.tensor.batched import BatchObserved
from autodiff.tensor.deciding import COMPARING_OPS
from autodiff.trace import numbers
from autodiff.trace.deferred import Deferred, force, is_in_c_order
from autodiff.trace.guards.checks import Declined
from autodiff.trace.selection import Selection
from autodiff.trace.tracer import LARGE, NO_PARAMS, TIE, Tracer
from gradients import Op, Traced
from gradients.base.arithmetic import equal, not_equal
from gradients.custom import custom_op
from gradients.errors import user_site
from gradients.traced import filled, observe, spec_of

if TYPE_CHECKING:
    from autodiff.trace.tracing import Tracing

_ENTRIES_PER_OP = 1000  # Working on so many takes about as long as recording one op.
_NOTED = frozenset({"cholesky", "solve", "inv", "gather", "reshape"})
_VIEWS = frozenset({"gather", "reshape", "transpose", "broadcast_to"})
_KEEP_ORDER = frozenset(
    {"elementwise", "reduction", "matmul", "reshape", "broadcast_to", "roll", "concatenate", "update", "scatter_add"}
)


def _is_view(op: Op, operands: Sequence[Any]) -> bool:
    return op.name in _VIEWS and len(operands) == 1


def _runs_user_code(op: Op) -> bool:
    return op.family == "opaque" and getattr(op.evaluate, "__module__", None) == custom_op.__module__


def _says_it_twice(ordering: Node, equality: Node) -> bool:
    """Whether these are `norm > 0` and `norm != 0`, which `tensor.comparisons` joins since they mean the same."""
    compares = ordering.op in COMPARING_OPS and equality.op in (equal, not_equal)
    return compares and any(x is equality.inputs[0] for x in ordering.inputs)


def untaped(x: Any) -> Any:
    while type(x) is Taped:
        x = x.data
    return x


class Recorder:
    def __init__(self, tracing: Tracing) -> None:
        self.tracing = tracing
        self.trace = Trace(lambda: [found.current() for found in tracing.outside.inputs], tracing.settled, tracing.cut)
        self.is_open = True
        self.batched = False
        self.level_of_transform = 0
        self.origins: dict[Node, Any] = {}  # For each input, the outer value; in the outermost, its position.
        self.outlived: dict[Node, Any] = {}  # Once closed: the outer values that stand for its nodes.
        self._taken: dict[int, Tracer] = {}
        self._frozen: dict[int, Node] = {}
        self._risky: list[Tracer] = []
        self.replaying = False

    # Values from elsewhere

    def new_input(self, value: Any) -> Tracer:
        known: Any = np.float64(value) if type(value) is float else value
        node = self.trace.placeholder(known)
        self.origins[node] = len(self.origins)
        return Tracer(node, known if known.shape else known[()], self)

    def stand_in(self, value: Traced) -> Tracer:
        """A new input for a traced value from outside."""
        node = self.trace.placeholder(value)
        self.origins[node] = value
        inner = untaped(value)
        if type(inner) is Tracer:
            known = inner.known
            self.batched |= inner.recorder.batched
        elif isinstance(inner, Traced):  # A batch has no one value, and says so if it is asked.
            known, self.batched = Deferred(inner.observe, (), NO_PARAMS), True
        else:
            known = inner
        return Tracer(node, known, self, value.may_vary(), type(value) is Tracer and value.weak)

    def own(self, value: Any) -> Tracer:
        """`value` as a tracer of this recorder."""
        if not isinstance(value, Traced):
            node = self._constant(value)
            return Tracer(node, node.params["value"], self)
        if type(value) is Selection:
            return self.own(value.counted)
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
            # The node lies on the unrolled path, whose guards the rolled graph may have dropped.
            graph = Function(self.origins, [tracer.node], self.trace.guards)
            [self.outlived[tracer.node]] = innermost.replay(graph, origins)
        return self.outlived[tracer.node]

    def as_constant(self, value: Any) -> Any:
        return value.data if type(value) is Taped and value.level == self.level_of_transform else value

    def _constant(self, value: Any) -> Node:
        if type(value) is not np.ndarray:
            return self.trace.constant(value)
        if not value.shape:
            return self.trace.constant(value[()])
        # The program may go on to write to the array, so the graph gets a copy: one, while the array stays the same.
        distinct = value[tuple([slice(None if stride else 1) for stride in value.strides])]
        node = self._frozen.get(id(value))
        if node is not None and spec_of(node) == spec_of(value) and node.params["value"].tobytes() == value.tobytes():
            return node
        frozen = distinct.copy("K")  # Results take their order in memory from it.
        frozen = frozen if frozen.shape == value.shape else np.broadcast_to(frozen, value.shape)
        node = self.trace.constant(frozen)
        if distinct.shape == value.shape:
            self._frozen[id(value)] = node
        return node

    # Ops

    def apply(self, op: Op, operands: Sequence[Any], params: dict[str, Any]) -> Any:
        nodes, values = [], []
        varies = some_weak = False
        deferred, all_weak = self.replaying, True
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
            if type(known) is Deferred or x.shape and known.size >= LARGE and not _is_view(op, operands):
                deferred = True
        if len(nodes) == 2 and not deferred and nodes[0].shape != nodes[1].shape:
            deferred = nodes[0].size * nodes[1].size >= LARGE * 32  # It may be an outer product.
        if some_weak and op.family == "elementwise":
            return numbers.apply(self, op, operands, params, all_weak)
        known, spec = self._deferred(op, nodes, values, params) if deferred else self._evaluated(op, values, params)
        made = self.trace.add(op, tuple(nodes), params, spec, user_site(3))
        passes = varies and op.differentiable
        if op.multiple:
            return tuple(Tracer(x, part, self, passes and x.dtype.kind in "fc") for x, part in zip(made, known))
        result = Tracer(made, known, self, passes and made.dtype.kind in "fc")
        if not self.replaying:
            if op.name in _NOTED:
                self._note(op, result)
            if made.dtype.kind == "b" or made.dtype.kind == "i" and op.family in ("elementwise", "reduction"):
                self._note_flag(op, operands, params, made, varies)
        return result

    def _evaluated(self, op: Op, values: list[Any], params: dict[str, Any]) -> tuple[Any, Any]:
        try:
            if op.family == "opaque":
                self.tracing.outside.calls_back |= _runs_user_code(op)
                result = self.tracing.as_callback(lambda: op.evaluate(*map(force, values), **params))
            else:
                result = op.evaluate(*values, **params)
        except Exception as error:
            # Were the function to catch it, the rest of the trace would hold only where the op fails.
            raise Declined(f"gets {type(error).__name__} from {op.name}", passing=True) from error
        if op.multiple or hasattr(result, "dtype"):
            return result, result
        return (result := np.asarray(result)[()]), result

    def _deferred(self, op: Op, nodes: list[Node], values: list[Any], params: dict[str, Any]) -> tuple[Any, Any]:
        if _runs_user_code(op) and not (self.replaying or self.batched):
            # Its shapes would be found by running it on made-up numbers, which it may not accept.
            return self._evaluated(op, values, params)
        spec = op.infer(*[node if type(x) is Deferred else x for node, x in zip(nodes, values)], **params)
        keeps_order = op.family in _KEEP_ORDER or op.name in _KEEP_ORDER or op.name == "gather" and len(nodes) == 1
        known = Deferred(op.evaluate, values, params, keeps_order and all(map(is_in_c_order, values)))
        if op.multiple:
            return [Deferred(operator.getitem, (known, at), NO_PARAMS) for at in range(len(spec))], spec
        return known, spec

    def _note(self, op: Op, result: Tracer) -> None:
        if op.name == "reshape":
            self.tracing.outside.inputs.reshaped = True
        elif op.name != "gather" or len(result.node.inputs) > 1:
            self._risky.append(result)

    def _note_flag(self, op: Op, operands: Sequence[Any], params: dict[str, Any], flag: Node, varies: bool) -> None:
        """Keep what `flag` would be if no exact equality of differentiated values held."""
        untied, inputs = self.tracing.untied, flag.inputs
        if (op is equal or op is not_equal) and any(x.dtype.kind in "fc" for x in inputs):
            if (varies or open_tapes.stack) and inputs[0] is not inputs[1]:
                untied[flag] = filled(flag, op is not_equal)
        elif len(inputs) == 2 and inputs[1] in untied and _says_it_twice(*inputs):
            untied[flag] = untied[inputs[1]]
        elif untied and any(x in untied for x in inputs):
            untied[flag] = op(*[untied.get(node, x) for node, x in zip(inputs, operands)], **params)

    def replay(self, graph: Function, values: list[Any]) -> list[Any]:
        """Run a graph on values, and compute none of its results until they are asked for."""
        before, self.replaying = self.replaying, True
        try:
            return replay(graph, values)
        finally:
            self.replaying = before

    # Guards

    def observe(self, tracer: Tracer, coarsen: Callable[[Any], Any] | None = None) -> Any:
        """What `tracer` holds, or just `coarsen` of that, which from now on is guarded."""
        untied, tracer = self.tracing.untied.get(tracer.node), self.own(tracer)
        if coarsen and tracer.dtype.kind in "fc" and tracer.node not in self.tracing.settled:
            tracer = coarsen(tracer.as_strong())
        value = self._force(tracer)
        if untied is not None and not tracer.shape and (coarsen or tracer.dtype == bool) and observe(untied) != value:
            raise Declined(TIE, passing=True)
        if tracer.node not in self.tracing.settled:
            if tracer.dtype.kind in "fc" and not coarsen or tracer.node.op is placeholder and tracer.shape:
                self.tracing.settle(tracer)
            else:
                self.tracing.branched = True
                self._guard(tracer, value)
        if tracer.shape:  # A write to it would be lost.
            value = value.copy(order="K")
            value.flags.writeable = False
        return value

    def layout(self, tracer: Tracer) -> np.ndarray:
        if len(tracer.shape) > 1:
            self.tracing.outside.inputs.order_matters = True
            if not (is_in_c_order(tracer.known) or self.batched):
                return np.empty_like(self._force(tracer))
        return np.empty(tracer.shape, tracer.dtype)

    def assume(self, flag: Tracer, expected: bool) -> bool:
        flag = self.own(flag)
        if not (self.tracing.hopeful and type(flag.known) is Deferred):
            return bool(self.observe(flag))
        self.tracing.assumed = True
        self._guard(flag, np.bool_(expected))
        return expected

    def _force(self, tracer: Tracer) -> Any:
        if type(tracer.known) is Deferred:
            try:
                with np.errstate(all="ignore"):  # It may be a sweep that is expected to meet a NaN.
                    tracer.known = self.tracing.as_callback(force, tracer.known)
            except BatchObserved:
                raise
            except Exception as error:
                raise Declined(f"gets {type(error).__name__} from an op", passing=True) from error
        return tracer.known

    def _guard(self, tracer: Tracer, value: Any) -> None:
        self.trace.add(guard, (tracer.node, self._constant(value)), NO_PARAMS, np.True_, user_site())

    def finish(self, outputs: list[Any]) -> Function:
        """The rolled graph from `origins` to `outputs`."""
        nodes = [self.own(x).node for x in outputs]
        if self._risky:
            # An op whose result nothing reads may still be there for the error that it raises.
            live = set(topological_order([*nodes, *self.trace.guards]))
            for result in self._risky:
                if result.node not in live:
                    self.assume(not_equal(result, result).any(), False)
            self._risky.clear()
        self.tracing.blur.require_doubles(self.trace.nodes)
        entries = sum(math.prod(node.shape) for node in self.trace.nodes if node.shape)
        self.tracing.work = max(self.tracing.work, len(self.trace.nodes) + entries / _ENTRIES_PER_OP)
        return self.trace.finish(self.origins, nodes)[0]
