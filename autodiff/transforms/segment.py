"""A stretch of ops that the tapes see as one, and that is run again for the backward pass.

A segment computes on bare data and notes each op as a node. When it is flushed, the values that are still alive
become the results of one `checkpoint` op, whose record keeps its operands and its graph. The graph has its own copy of
each constant, and the user's Python is never run again, so nothing that happens later can change the gradient.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from autodiff.graph.control.base import Control, Cotangents, parts, pull_through, take
from autodiff.graph.function import Function, replay, subfunctions
from autodiff.graph.node import Node
from autodiff.graph.stage import Stage
from autodiff.tape.borrowed import SMALL, compact
from autodiff.tape.decisions import NAN_TESTS, SELECTING, Decision, Decisions, as_numbers
from autodiff.tape.recording import Taped, open_layers
from autodiff.tape.sweep import Care
from autodiff.tape.tape import BareTape
from autodiff.tape.variable import open_tapes
from autodiff.tensor import escapes
from autodiff.tensor.batched import Batched, map_batch
from autodiff.tensor.ownership import all_eager
from autodiff.tensor.value import Layer, Value, innermost
from autodiff.trace.screen import has_decisions
from gradients import Op, Spec, Traced, UnsupportedError, new_level
from gradients.base.arithmetic import add, astype
from gradients.errors import PINNED_SITE, user_site
from gradients.op import Flags, Params, is_inexact
from gradients.traced import may_vary, observe, spec_of

_SAMPLES = 32
_COPIES: WeakValueDictionary[Any, np.ndarray] = WeakValueDictionary()


def _frozen(x: Any) -> Any:
    """A copy of a constant. Equal arrays share one, and an array of one number takes no memory."""
    if type(x) is not np.ndarray or x.size <= SMALL:
        return x.copy() if type(x) is np.ndarray else x
    core = compact(x)
    sample = core.flat[:: max(core.size // _SAMPLES, 1)]
    if np.all(sample == sample[0]) and np.all(core == sample[0]):
        return np.broadcast_to(sample[0], x.shape)
    key = core.shape, core.dtype, sample.tobytes()
    copy = _COPIES.get(key)
    if copy is None or not np.array_equal(copy, core):
        copy = _COPIES[key] = core.copy("K")
    return copy if core.shape == x.shape else np.broadcast_to(copy, x.shape)


def _bare(x: Any) -> Any:
    """`x` with no layer that would record an op."""
    while type(x) is Taped or type(x) is Transient:
        x = x.data
    return Batched(_bare(x.data), x.level) if type(x) is Batched else x


def _can_repeat(op: Op) -> bool:
    """Solvers and users' rules call Python, which might give something else the second time."""
    return op.pure and not op.linearize


def _hides_decisions(op: Op, params: Params) -> bool:
    """A user's loop that decides is screened by the tape, so the tape has to see it."""
    is_users_loop = op.multiple and "carries" in params and not PINNED_SITE.get()
    return is_users_loop and any(map(has_decisions, subfunctions(params)))


class Transient(Layer):
    """A value of a segment. It has a `node` until the segment is flushed, and from then on an `outer` value."""

    __slots__ = ("__weakref__", "level", "node", "outer", "segment", "shape", "varies")

    def __init__(self, data: Any, segment: Segment, node: Node | None, outer: Any, varies: bool) -> None:
        self.data, self.segment, self.node, self.outer, self.varies = data, segment, node, outer, varies
        self.level, self.shape = segment.level, data.shape
        segment.alive[next(segment.numbers)] = self

    def apply(self, op: Op, operands: tuple[Any, ...], params: Params) -> Any:
        return self.segment.apply(op, operands, params)

    def concrete(self) -> Any:
        return self.data.concrete() if isinstance(self.data, Traced) else self.data

    def layout(self) -> np.ndarray:
        return self.data.layout() if isinstance(self.data, Value) else np.empty_like(self.data)

    def observe(self) -> Any:
        return observe(self.data)

    def escape(self, how: str) -> Any:
        if self.may_vary():
            raise escapes.lost_gradient(how)
        return self.observe()

    def may_vary(self) -> bool:
        return self.varies if self.outer is None else may_vary(self.outer)

    def observe_coarsely(self, coarsen: Callable[[Any], Any]) -> Any:
        if type(coarsen) is np.ufunc and self.may_vary() and (numbers := as_numbers([self.data])):
            self.segment.decisions.rounded(coarsen, (_Operand(self),), numbers)
        return self.observe()

    def note_tie(self) -> None:
        for x in [self.outer] if self.outer is not None else [x for x, _ in self.segment.stage.captured.values()]:
            if isinstance(x, Traced):
                x.note_tie()


class _Operand(int):
    """Stands for a record's index in a decision, and keeps its value alive, so that a flush gives it a record."""

    value: Transient

    def __new__(cls, value: Transient) -> _Operand:
        made = super().__new__(cls, id(value))
        made.value = value
        return made


def _hand_down(groups: Sequence[Sequence[Decision]]) -> None:
    """Give the decisions of a segment that has been flushed to each tape or segment below."""

    def places(at: int) -> dict[Decisions, int]:
        outer = at.value.outer if isinstance(at, _Operand) else None
        if type(outer) is Transient:
            return {outer.segment.decisions: _Operand(outer)}
        return {layer.recording.decisions: layer.index for layer in open_layers(outer)}

    def seen_by(owner: Decisions, found: Decision) -> Decision:
        parents = [places(at).get(owner, 0) for at in found.parents]
        constants = [
            found.pick(innermost(at.value)) if isinstance(at, _Operand) and not parent else x
            for at, parent, x in zip(found.parents, parents, found.constants)
        ]
        return found._replace(parents=parents, constants=constants)

    for group in groups:
        for owner in {owner for found in group for at in found.parents for owner in places(at)}:
            owner.adopt([seen for found in group if any((seen := seen_by(owner, found)).parents)])


class Segment:
    def __init__(self) -> None:
        self.decisions = Decisions()
        self.level, self.stage = new_level(), Stage()
        self.alive: WeakValueDictionary[int, Transient] = WeakValueDictionary()
        self.numbers = itertools.count()
        self.is_open = True
        self.tapes = [(tape.recording, tape.recording.state) for tape in open_tapes.stack if isinstance(tape, BareTape)]

    def enter(self, x: Any) -> Any:
        """`x` as a value of this segment. A graph's value stays as it is: the compiler plans its own memory."""
        if not (self.is_open and hasattr(x, "dtype") and is_inexact(x) and all_eager(x)):
            return x
        return Transient(_bare(x), self, None, x, may_vary(x))

    def leave(self, x: Any) -> Any:
        """The outer value for `x`, after a flush."""
        return x.outer if self.owns(x) else x

    def owns(self, x: Any) -> bool:
        return type(x) is Transient and x.segment is self

    def _node(self, x: Any) -> Node:
        if not self.owns(x):
            return self.stage.lift(_frozen(x))
        return x.node if x.outer is None else self.stage.lift(x.outer)

    def apply(self, op: Op, operands: Sequence[Any], params: Params) -> Any:
        if not (self.is_open and _can_repeat(op) and all_eager(*operands)) or _hides_decisions(op, params):
            self.flush()
            out = getattr(op, "copying", op)(*map(self.leave, operands), **params)
            return tuple(map(self.enter, out)) if op.multiple else self.enter(out)
        if any(recording.state is not state for recording, state in self.tapes):
            raise UnsupportedError(
                "A tape was paused inside a checkpoint, whose ops it sees only at the end.", "use stop_gradient(...)."
            )
        if op.jumps or op is astype or op is add and float in map(type, operands) or op.evaluate in SELECTING:
            self._screen(op, operands, params)
        elif op.evaluate in NAN_TESTS and self.owns(operands[0]) and may_vary(operands[0]):
            self.decisions.tested_for_nan(_Operand(operands[0]), _bare(operands[0]))
        if not op.differentiable:
            return op(*map(_bare, operands), **params)
        inputs = tuple(map(self._node, operands))  # First, since a write may reuse the buffer of a constant.
        out = op(*map(_bare, operands), **params)
        made = self.stage.add(getattr(op, "copying", op), inputs, params, out, user_site())
        varies = any(map(may_vary, operands))
        values = [
            Transient(y, self, node, None, varies) if is_inexact(y) else y
            for y, node in (zip(out, made) if op.multiple else [(out, made)])
        ]
        return tuple(values) if op.multiple else values[0]

    def _screen(self, op: Op, operands: Sequence[Any], params: Params) -> None:
        parents = [_Operand(x if self.owns(x) else self.enter(x)) if may_vary(x) else 0 for x in operands]
        if any(parents) and op.evaluate in SELECTING:
            self.decisions.selected(op, parents, list(map(_bare, operands)))
        elif any(parents) and op is add:
            self.decisions.added(parents, list(map(_bare, operands)))
        elif any(parents) and (op is not astype or np.dtype(params["dtype"]).kind not in "fc"):
            self.decisions.note(op, parents, list(map(_bare, operands)), params)

    def flush(self) -> None:
        """Hand what has been computed so far to the levels below, as one op."""
        pending = [x for x in self.alive.values() if x.outer is None]
        stage, self.stage = self.stage, Stage()
        if pending:
            function, operands = stage.finish([], [x.node for x in pending])
            body = Body(function.inputs, function.outputs)
            body.known = [x.data for x in pending]
            for x, outer in zip(pending, checkpoint(*operands, body=body)):
                x.node, x.outer = None, outer
            body.known = None
        stage.captured.clear()

    def close(self) -> None:
        groups = self.decisions.groups()
        self.decisions.clear()
        self.flush()
        self.is_open = False
        _hand_down(groups)


def forgetting(function: Callable[[list[Any]], Sequence[Any]], values: Sequence[Any]) -> list[Any]:
    """`function(values)` in a segment of its own."""
    if not any(map(may_vary, values)):
        return list(function(list(values)))
    segment = Segment()
    results = function(list(map(segment.enter, values)))
    segment.close()
    return list(map(segment.leave, results))


class Body(Function):
    known: list[Any] | None = None
    """The results, while the segment that has just computed them hands them down."""


class Checkpoint(Control):
    """`checkpoint(*operands, body=)`. Its rules are segments too, so that higher derivatives save as much."""

    def run(self, operands: list[Any], body: Body) -> Sequence[Any]:  # type: ignore[override]
        return body.known or replay(body, operands)

    def family_infer(self, *operands: Any, **params: Any) -> tuple[Spec, ...]:
        return tuple(map(spec_of, params["body"].outputs))

    def family_batch(self, operands: Sequence[Any], mapped: Flags, size: int, **params: Any) -> Any:
        def on_batch(values: list[Any]) -> list[Any]:
            def on_examples(examples: list[Any]) -> list[Any]:
                return replay(params["body"], [x if one is None else one for x, one in zip(values, examples)])

            return map_batch(on_examples, [x if flag else None for x, flag in zip(values, mapped)], size)

        return tuple(forgetting(on_batch, operands))

    def backward(
        self, seeds: Cotangents, totals: Cotangents, needed: Flags, operands: Sequence[Any], care: Care, params: Params
    ) -> Cotangents:
        def pull(values: list[Any]) -> list[Any]:
            supply = iter(values[len(operands) :])
            given, running = take(supply, seeds, care), take(supply, totals, care)
            return parts(pull_through(params["body"], values[: len(operands)], needed, given, running, care)[1])

        return take(iter(forgetting(pull, [*operands, *parts(seeds), *parts(totals)])), needed, care)


checkpoint = Checkpoint("checkpoint")
