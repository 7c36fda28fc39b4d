"""The stage that `jit` traces onto: it notes where Python's loops begin and end, and rolls them up when it finishes."""

from collections.abc import Callable, Container, Iterable
from types import FrameType
from typing import Any

from autodiff import capture
from autodiff.graph.function import Function
from autodiff.graph.node import Node
from autodiff.graph.rolling.heads import Heads, Unknown
from autodiff.graph.rolling.roller import Span, roll
from autodiff.graph.simplify import simplify
from autodiff.graph.stage import Log


class Trace(Log):
    """Marks must nest. Those of a loop that was entered before this trace began are ignored.

    With frames, and keys that are capture's `Loop`s, guards in a loop may become native control flow. For that
    `outer_state` has to give the present values of the arrays that the traced code can reach without a variable,
    and `settled` has to hold the nodes whose values Python has used without a guard on them. `cut` gathers the
    loops that a test cut short at a length that stayed a guard, and may come from an earlier trace.
    """

    def __init__(
        self,
        outer_state: Callable[[], Iterable[Any]] = tuple,
        settled: Container[Node] = (),
        cut: set[Any] | None = None,
    ) -> None:
        super().__init__()
        self._outer_state, self._settled = outer_state, settled
        self._cut = set() if cut is None else cut
        self._spans: list[Span] = []
        self._open: list[Span] = []
        self._guards_before: list[int] = []
        self._range: range | None = None

    def iterate(self, iterable: Any) -> None:
        """A loop over `iterable` may be about to begin."""
        self._range = iterable if type(iterable) is range else None

    def enter_loop(self, key: Any, frame: FrameType | None = None) -> None:
        self._open.append(Span(key, [len(self.nodes)], [[]], self._range))
        self._guards_before.append(len(self.guards))
        self._range = None

    def next_iteration(self, key: Any, frame: FrameType | None = None) -> None:
        if not self._open or self._open[-1].key is not key:
            return
        span = self._open[-1]
        span.visits += 1
        if span.cuts[-1] < len(self.nodes):
            span.cuts.append(len(self.nodes))
            span.inner.append([])
        if span.is_watched and frame is not None and len(self.guards) > self._guards_before[-1]:
            self._note_head(span, frame)

    def is_in_tested_while(self, frame: FrameType) -> bool:
        """Whether the innermost loop is a `while` of this frame's code that has already tested a traced value."""
        loop = self._open[-1].key if self._open else None
        is_own = loop is not None and not loop.is_for and loop.code is capture.original(frame.f_code)
        return is_own and len(self.guards) > self._guards_before[-1]

    def is_in_cut_loop(self, iterable: range) -> bool:
        return bool(self._open) and self._open[-1].iterable is iterable and self._open[-1].key in self._cut

    def _note_head(self, span: Span, frame: FrameType) -> None:
        number = len(span.cuts) - 1
        try:
            if span.heads is None:
                span.heads, span.skipped = Heads(span.key, frame, self._outer_state), span.visits - 1 - number
            if span.visits - 1 - span.skipped != number:  # A pass that built nothing has no place of its own.
                raise Unknown
            span.heads.note(number, frame)
        except Unknown:
            span.heads, span.is_watched = None, False

    def exit_loop(self, key: Any, frame: FrameType | None = None) -> None:
        if self._open and self._open[-1].key is key:
            span = self._open.pop()
            self._guards_before.pop()
            if span.cuts[0] < len(self.nodes):
                span.cuts.append(len(self.nodes))
                (self._open[-1].inner[-1] if self._open else self._spans).append(span)

    def finish(self, inputs: Iterable[Node], outputs: Iterable[Any]) -> tuple[Function, list[Any]]:
        """The rolled and simplified function. The nodes of the trace are left as they were."""
        while self._open:
            self.exit_loop(self._open[-1].key)
        function, captured = super().finish(inputs, outputs)
        nodes, spans = self.nodes, self._spans
        self.nodes, self._spans = [], []  # Nodes refer to their stage. Without the cycle they are freed far sooner.
        return simplify(roll(nodes, spans, function, self._settled, self._cut)), captured
