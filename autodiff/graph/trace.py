"""The stage that `jit` traces onto: it notes the passes of unrolled loops, and rolls them up when it finishes."""

from __future__ import annotations

import weakref
from collections.abc import Iterable

from autodiff.graph.function import Function
from autodiff.graph.node import Node
from autodiff.graph.rolling.roller import Span, roll
from autodiff.graph.simplify import simplify
from autodiff.graph.stage import Log


class Trace(Log):
    """A loop is known by its iterator, `key`. One that is left early is closed once that has been dropped."""

    def __init__(self) -> None:
        super().__init__()
        self._spans: list[Span] = []
        self._open: list[Span] = []
        self._unrolled: list[Span] = []

    def open_loops(self) -> list[object]:
        return [key for span in self._open if (key := span.key()) is not None]

    def keep_unrolled(self) -> None:
        """What has been traced so far has to be computable by itself, so the open loops must not be rolled."""
        self._unrolled = list(self._open)

    def next_iteration(self, key: object) -> None:
        while self._open and self._open[-1].key() is None:
            self._close()
        if not any(span.key() is key for span in self._open):
            self._open.append(Span(weakref.ref(key), [len(self.nodes)], [[]]))
        while self._open[-1].key() is not key:
            self._close()
        span = self._open[-1]
        if span.cuts[-1] < len(self.nodes):
            span.cuts.append(len(self.nodes))
            span.inner.append([])

    def exit_loop(self, key: object) -> None:
        while any(span.key() is key for span in self._open):
            self._close()

    def _close(self) -> None:
        span = self._open.pop()
        if span.cuts[0] < len(self.nodes):
            span.cuts.append(len(self.nodes))
            is_kept = any(span is x for x in self._unrolled)
            spans = [x for inner in span.inner for x in inner] if is_kept else [span]
            (self._open[-1].inner[-1] if self._open else self._spans).extend(spans)

    def finish(self, inputs: Iterable[Node], outputs: Iterable[object]) -> tuple[Function, list[object]]:
        """The rolled and simplified function. The nodes of the trace are left as they were."""
        while self._open:
            self._close()
        function, captured = super().finish(inputs, outputs)
        nodes, spans = self.nodes, self._spans
        self.nodes, self._spans = [], []  # Nodes refer to their stage. Without the cycle they are freed far sooner.
        return simplify(roll(nodes, spans, function)), captured
