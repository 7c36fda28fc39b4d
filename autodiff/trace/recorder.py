"""Recording ops as nodes while they run. What a recorder takes from outside becomes one of its inputs."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from autodiff.graph.function import Function, replay, subfunctions
from autodiff.graph.leaves import guard, placeholder
from autodiff.graph.node import Node, topological_order
from autodiff.graph.trace import Trace
from autodiff.graph.windows import iota
from autodiff.tape.recording import Taped
from autodiff.tensor.batched import BatchObserved
from autodiff.trace import numbers
from autodiff.trace.deferred import Deferred, force, is_in_c_order, postponed, run_control
from autodiff.trace.guards.checks import Declined
from autodiff.trace.orders import model_of
from autodiff.trace.padded import Padded
from autodiff.trace.selection import Selection
from autodiff.trace.signals import Abandon, Lost, Trial, retrace_without
from autodiff.trace.tracer import LARGE, NO_PARAMS, Tracer
from gradients import INDEX, Op, Traced
from gradients.base.arithmetic import equal, not_equal
from gradients.errors import user_site
from gradients.families import Elementwise
from gradients.op import Params
from gradients.traced import spec_of, zeros

if TYPE_CHECKING:
    from autodiff.trace.tracing import Tracing

_ENTRIES_PER_OP = 1000  # Working on so many takes about as long as recording one op.


def _example_of(node: Node, known: object) -> object:
    """What lies in memory as `known` does, and can be worked out though a batch has no one value."""
    if type(known) is not Deferred:
        return known
    return Deferred(np.zeros, (node.shape, node.dtype), NO_PARAMS) if known.example is None else known.example


def untaped(x: object) -> object:
    while type(x) is Taped:
        x = x.data
    return x


class Recorder:
    """That of a transform, a loop's body or a branch's arm lies within `outer`. The last two have a `region`."""

    def __init__(self, tracing: Tracing, outer: Recorder | None = None, region: Trial | None = None) -> None:
        self.tracing, self.outer, self.region = tracing, outer, region
        self.trace = Trace()
        if region is not None and outer is not None:
            self.trace.level = outer.trace.level  # So that what outranks the values around it outranks its own.
        self.depth: int = 0 if outer is None else outer.depth + 1
        self.moving: set[Node] = set()  # The inputs that differ from one pass of a loop to the next.
        self.condition: tuple[Tracer, bool] | None = None  # For an arm, the flag and the value at which it runs.
        self.repeated = 0  # The ops that its loops run, roughly.
        self.is_open = True
        self.batched: bool = region is not None and outer is not None and outer.batched
        self.level_of_transform = 0
        self.origins: dict[Node, Any] = {}  # For each input, the outer value; in the outermost, its position.
        self.outlived: dict[Node, object] = {}  # Once closed: the outer values that stand for its nodes.
        self._taken: dict[int, Tracer] = {}
        self._frozen: dict[int, Node] = {}
        self._risky: list[Tracer] = []
        self.replaying = False

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Within this block, ops come here."""
        before, self.tracing.innermost = self.tracing.innermost, self
        try:
            yield
        finally:
            self.tracing.innermost = before

    @contextmanager
    def deferring(self) -> Iterator[None]:
        """Within this block, no op is computed until its result is asked for."""
        before, self.replaying = self.replaying, True
        try:
            yield
        finally:
            self.replaying = before

    def within(self) -> Iterator[Recorder]:
        """This recorder and those around it."""
        recorder: Recorder | None = self
        while recorder is not None:
            yield recorder
            recorder = recorder.outer

    # Values from elsewhere

    def new_input(self, value: object) -> Tracer:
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
            known = inner.known if self.region is None else postponed(inner.known)
            self.tracing.integers.note_same(node, inner.node)
            if self.tracing.blur:
                self.tracing.blur.note_same(node, inner)
            self.batched |= inner.recorder.batched
        elif isinstance(inner, Traced):  # A batch has no one value, and says so if it is asked.
            known, self.batched = Deferred(inner.observe, (), NO_PARAMS), True
            known.example = np.zeros_like(inner.layout()) if len(inner.shape) > 1 else None
            known.in_c_order = known.example is None or is_in_c_order(known.example)
        else:
            known = inner
        return Tracer(node, known, self, value.may_vary(), type(value) is Tracer and value.weak)

    def carry(self, first: Tracer) -> Tracer:
        """A new input that differs from pass to pass. What it holds in the first serves only to find shapes by."""
        self.moving.add(node := self.trace.placeholder(first))
        self.origins[node] = first
        return Tracer(node, postponed(first.known), self)

    def loop_of(self, tracer: Tracer) -> Trial | None:
        """The outermost loop from one pass of which to the next `tracer` may differ, if any."""
        found, seen, pending = None, set[Node](), [tracer]
        while pending:
            node, recorder = pending[-1].node, pending.pop().recorder
            if any(x.moving for x in recorder.within()):
                seen.update(ancestors := topological_order([node], seen))
                if not recorder.moving.isdisjoint(ancestors) and (found is None or recorder.depth < found.depth):
                    found = recorder
                origins = [untaped(recorder.origins[x]) for x in ancestors if x.op is placeholder]
                pending += [x for x in origins if type(x) is Tracer]
        return None if found is None else found.region

    def own(self, value: object) -> Tracer:
        """`value` as a tracer of this recorder."""
        if not isinstance(value, Traced):
            node = self._constant(value)
            return Tracer(node, node.params["value"], self)
        if type(value) in (Selection, Padded):
            return self.own(value.counted)
        if type(value) is Lost:
            value.concrete()
        if type(value) is Tracer:
            if value.recorder is self:
                return value
            if value.recorder.tracing is not self.tracing:
                raise Declined("reads a value of another trace")
            if value.recorder.region is not None and not any(value.recorder is x for x in self.within()):
                raise retrace_without(value.recorder.region.point)  # It has got out by a way that no snapshot covers.
            if not value.recorder.is_open:
                return self.own(value.recorder.outer_value(value, self)).with_weakness(value.weak)
        if id(value) not in self._taken:
            if self is self.tracing.outermost:
                raise Declined("")  # A tape or a transform is at work around this call.
            self._taken[id(value)] = self.stand_in(value)
        return self._taken[id(value)]

    def outer_value(self, tracer: Tracer, innermost: Recorder) -> object:
        """What a tracer stands for that has outlived its transform: the same value, now a constant."""
        if tracer.node not in self.outlived:
            origins = [self.as_constant(x) for x in self.origins.values()]
            # The node lies on the unrolled path, whose guards the rolled graph may have dropped.
            graph = Function(self.origins, [tracer.node], self.trace.guards)
            [self.outlived[tracer.node]] = innermost.replay(graph, origins)
        return self.outlived[tracer.node]

    def as_constant(self, value: object) -> object:
        return value.data if type(value) is Taped and value.level == self.level_of_transform else value

    def _constant(self, value: object) -> Node:
        if type(value) is not np.ndarray:
            return self.trace.constant(value)
        if not value.shape:
            return self.trace.constant(value[()])
        if value.size >= LARGE and value.flags.c_contiguous and not value.reshape(-1).view(np.uint8).any():
            return self.trace.constant(zeros(value))  # A buffer that a loop will fill, whose pages are still untouched.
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

    def apply(self, op: Op, operands: Sequence[object], params: Params) -> Any:
        nodes, values = [], []
        varies = some_weak = False
        deferred, all_weak = self.replaying or op.family in ("control", "window") or op is iota, True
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
            if type(known) is Deferred or x.shape and known.size >= LARGE and not (op.view and len(operands) == 1):
                deferred = True
        if len(nodes) == 2 and not deferred and nodes[0].shape != nodes[1].shape:
            deferred = nodes[0].size * nodes[1].size >= LARGE * 32  # It may be an outer product.
        if some_weak and op.family == "elementwise":
            result = numbers.apply(self, cast(Elementwise, op), operands, params, all_weak)
            return self._blurred(op, operands, result)
        known, spec = self._deferred(op, nodes, values, params) if deferred else self._evaluated(op, values, params)
        made = self.trace.add(op, tuple(nodes), params, spec, user_site(3))
        passes = varies and op.differentiable
        if op.multiple:
            return tuple(Tracer(x, part, self, passes and x.dtype.kind in "fc") for x, part in zip(made, known))
        result = Tracer(made, known, self, passes and made.dtype.kind in "fc")
        if not self.replaying and (op.may_fail or op.name == "reshape"):
            self._note(op, result)
            if op.name == "reshape" and len(nodes[0].shape) > 1 and not self.batched:
                self.tracing.trials.orders.note_reshape(values[0], self.work_out)
        return self._blurred(op, operands, result)

    def _blurred(self, op: Op, operands: Sequence[object], result: Tracer) -> Tracer:
        if self.tracing.blur.may_be_weak and op.family == "elementwise" and not (self.replaying or op.multiple):
            numbers.follow_blur(self.tracing.blur.may_be_weak, cast(Elementwise, op), operands, result)
        return result

    def _evaluated(self, op: Op, values: list[Any], params: Params) -> tuple[Any, Any]:
        try:
            if op.family == "opaque":
                if not op.pure:
                    self.tracing.journal.note_callback(op)
                result = self.tracing.as_callback(lambda: op.evaluate(*map(force, values), **params))
            else:
                result = op.evaluate(*values, **params)
        except Exception as error:
            # Were the function to catch it, the rest of the trace would hold only where the op fails.
            raise Declined(f"gets {type(error).__name__} from {op.name}", passing=True) from error
        if op.multiple or hasattr(result, "dtype"):
            return result, result
        return (result := np.asarray(result)[()]), result

    def _deferred(self, op: Op, nodes: list[Node], values: list[Any], params: Params) -> tuple[Any, Any]:
        if not op.pure and not (self.replaying or self.batched):
            # Its shapes would be found by running it on made-up numbers, which it may not accept.
            return self._evaluated(op, values, params)
        spec = op.infer(*[node if type(x) is Deferred else x for node, x in zip(nodes, values)], **params)
        keeps_order = op.keeps_order or op.name == "gather" and not any(x.shape for x in nodes[1:])
        evaluate = partial(run_control, op) if op.family == "control" else op.evaluate
        known = Deferred(evaluate, values, params, keeps_order and all(map(is_in_c_order, values)))
        if self.batched and not known.in_c_order and (keeps_order or op.view) and not op.multiple:
            known.example = Deferred(evaluate, list(map(_example_of, nodes, values)), params)
        if op.family == "control" and not self.tracing.regions and any(x.guards for x in subfunctions(params)):
            self.tracing.unchecked.append(known)
        if op.multiple:
            return [Deferred(operator.getitem, (known, at), NO_PARAMS) for at in range(len(spec))], spec
        return known, spec

    def _note(self, op: Op, result: Tracer) -> None:
        if op.name == "reshape":
            self.tracing.outside.inputs.reshaped = True
        elif "key" not in result.node.params or INDEX in result.node.params["key"]:
            self._risky.append(result)

    def replay(self, graph: Function, values: list[object]) -> list[Any]:
        """Run a graph on values, and compute none of its results until they are asked for."""
        with self.deferring():
            return replay(graph, values)

    # Guards

    def observe(self, tracer: Tracer, coarsen: Callable[[Any], Any] | None = None) -> Any:
        """What `tracer` holds, or just `coarsen` of that, which from now on is guarded."""
        tracer = self.own(tracer)
        if coarsen and tracer.dtype.kind in "fc" and tracer.node not in self.tracing.settled:
            tracer = coarsen(tracer.as_strong())
        if (loop := self.loop_of(tracer)) is not None:
            raise Abandon("needs the value of a number that differs from pass to pass", loop)
        if tracer.dtype.kind in "iu" and (lengths := self.tracing.outside.arrays.lengths):
            lengths.start_again()  # It may be one of them, and the plan would then serve only that length.
        if not self._is_reached():
            raise Declined("needs the value of a number on a path that the data do not take", passing=True)
        value = self._force(tracer)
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
            if self.batched and not is_in_c_order(tracer.known):
                with np.errstate(all="ignore"):
                    return np.empty_like(force(_example_of(tracer.node, tracer.known)))
            if not is_in_c_order(tracer.known):
                return np.empty_like(self.work_out(model_of(tracer.known)))
        return np.empty(tracer.shape, tracer.dtype)

    def assume(self, flag: Tracer, expected: bool) -> bool:
        flag = self.own(flag)
        if not (self.tracing.style.hopeful and type(flag.known) is Deferred or self._is_unknown(flag)):
            return bool(self.observe(flag))
        self.tracing.assumed |= self.tracing.style.hopeful
        self._guard(flag, np.bool_(expected))
        return expected

    def require(self, flag: Tracer) -> None:
        """Guard that `flag` holds, without a look at it."""
        self._guard(flag, np.True_)

    def _is_unknown(self, flag: Tracer) -> bool:
        return self.loop_of(flag) is not None or not self._is_reached()

    def _is_reached(self) -> bool:
        """False within an arm that is known not to run for the data of this call. Its numbers then mean nothing."""
        conditions = [x.condition for x in self.within() if x.condition is not None][::-1]
        return all(self.loop_of(flag) is not None or bool(self._force(flag)) == holds for flag, holds in conditions)

    def _force(self, tracer: Tracer) -> Any:
        tracer.known = self.work_out(tracer.known)
        return tracer.known

    def work_out(self, known: object) -> Any:
        if type(known) is not Deferred:
            return known
        try:
            with np.errstate(all="ignore"):  # It may be a sweep that is expected to meet a NaN.
                return self.tracing.as_callback(force, known)
        except BatchObserved:
            raise
        except Exception as error:
            raise Declined(f"gets {type(error).__name__} from an op", passing=True) from error

    def _guard(self, tracer: Tracer, value: object) -> None:
        self.trace.add(guard, (tracer.node, self._constant(value)), NO_PARAMS, np.True_, user_site())

    @property
    def work(self) -> int:
        return len(self.trace.nodes) + self.repeated

    def finish(self, outputs: list[Any], first: Sequence[Node] = ()) -> Function:
        """The rolled graph from `origins` to `outputs`. The inputs `first` are moved to the front."""
        nodes = [self.own(x).node for x in outputs]
        if self._risky:
            # An op whose result nothing reads may still be there for the error that it raises.
            live = set(topological_order([*nodes, *self.trace.guards]))
            for result in self._risky:
                if result.node not in live:
                    self.assume((not_equal(result, result) & equal(result, result)).any(), False)
            self._risky.clear()
        self.tracing.blur.require_doubles(self.trace.nodes)
        entries = sum(math.prod(node.shape) for node in self.trace.nodes if node.shape)
        self.tracing.work = max(self.tracing.work, self.work + entries / _ENTRIES_PER_OP)
        return self.trace.finish(dict.fromkeys([*first, *self.origins]), nodes)[0]
