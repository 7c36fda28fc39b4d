"""The value that `jit` traces with: a node of the graph, and beside it what the node holds in this call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from autodiff.graph.node import Node
from autodiff.tensor.value import Value
from autodiff.trace.guards.checks import Declined
from autodiff.trace.selection import Selection
from gradients import Entry, Op
from gradients.op import Params

if TYPE_CHECKING:
    from autodiff.trace.recorder import Recorder

LARGE = 2048  # From this size up it is cheaper to infer a result's shape than to compute it.
NO_PARAMS: Params = {}
_NONZERO = (np.nonzero, np.flatnonzero, np.where)
TIE = "branches on an exact equality, where only the tape can confirm the gradient"


class Tracer(Value):
    """Python learns what a tracer holds only through `observe`, which makes that a guard.

    `known` is a NumPy value, or a `Deferred` one. `varies` says that it depends on what the transform that opened its
    recorder differentiates. A `weak` tracer stands for a Python float, which takes on the precision of an array.
    """

    __slots__ = ("node", "known", "recorder", "varies", "weak", "shape", "dtype", "level")

    def __init__(self, node: Node, known: Any, recorder: Recorder, varies: bool = False, weak: bool = False) -> None:
        self.node = node
        self.known = known
        self.recorder = recorder
        self.varies = varies
        self.weak = weak
        self.shape = node.shape
        self.dtype = node.dtype
        self.level = node.level

    def apply(self, op: Op, operands: Sequence[object], params: Params) -> Any:
        return self.recorder.tracing.innermost.apply(op, operands, params)

    def observe(self) -> Any:
        return self.recorder.tracing.innermost.observe(self)

    def plain_repr(self) -> str:
        """The `repr` of what it stands for, since a compiled function's text is the plain one's."""
        value = self.observe()
        return repr(value.item() if self.weak else value)

    def concrete(self) -> Any:
        return self.observe()

    def observe_coarsely(self, coarsen: Callable[[Any], Any]) -> Any:
        return self.recorder.tracing.innermost.observe(self, coarsen)

    def escape(self, how: str) -> Any:
        if self.may_vary():
            raise Declined(f"has a differentiated value {how}", passing=True)  # The tape has the error for that.
        return self.observe()

    def layout(self) -> np.ndarray:
        return self.recorder.tracing.innermost.layout(self)

    def assume(self, expected: bool) -> bool:
        return self.recorder.tracing.innermost.assume(self, expected)

    def may_vary(self) -> bool:
        return self.varies and (self.recorder.is_open or self.recorder.tracing.innermost.own(self).varies)

    def note_tie(self) -> None:
        if self.may_vary():
            raise Declined(TIE, passing=True)

    def pick_from(self, x: Any) -> Any:
        return (
            Selection.of(x, self)
            if x.ndim == self.ndim or self.recorder.tracing.puts_off_counts
            else super().pick_from(x)
        )

    def call_known(self, entry: Entry, args: Any, kwargs: dict[str, Any]) -> Any:
        finds_places = entry.function in _NONZERO and len(args) == 1 and not kwargs and self.dtype == bool
        tracing = self.recorder.tracing
        if finds_places and self.shape and tracing.puts_off_counts and tracing.innermost is self.recorder:
            return Selection.places(self.reshape(-1))[0] if entry.function is np.flatnonzero else Selection.places(self)
        return super().call_known(entry, args, kwargs)

    def as_constant(self) -> Tracer:
        return Tracer(self.node, self.known, self.recorder, False, self.weak)

    def as_strong(self) -> Tracer:
        return self.with_weakness(False) if self.weak else self

    def with_weakness(self, weak: bool) -> Tracer:
        return Tracer(self.node, self.known, self.recorder, self.varies, weak)
