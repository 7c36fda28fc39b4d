"""The stage that `jit` traces onto: it notes where Python's loops begin and end, and rolls them up when it finishes."""

from collections.abc import Iterable
from types import FrameType
from typing import Any

from autodiff.graph.function import Function
from autodiff.graph.node import Node
from autodiff.graph.rolling.roller import Log, Span, roll
from autodiff.graph.simplify import simplify


class Trace(Log):
    """Marks must nest. Those of a loop that was entered before this trace began are ignored."""

    def __init__(self) -> None:
        super().__init__()
        self._spans: list[Span] = []
        self._open: list[Span] = []

    def enter_loop(self, key: Any, frame: FrameType | None = None) -> None:
        self._open.append(Span(key, [len(self.nodes)], [[]]))

    def next_iteration(self, key: Any, frame: FrameType | None = None) -> None:
        if self._open and self._open[-1].key is key:
            span = self._open[-1]
            if span.cuts[-1] < len(self.nodes):
                span.cuts.append(len(self.nodes))
                span.inner.append([])

    def exit_loop(self, key: Any, frame: FrameType | None = None) -> None:
        if self._open and self._open[-1].key is key:
            span = self._open.pop()
            if span.cuts[0] < len(self.nodes):
                span.cuts.append(len(self.nodes))
                (self._open[-1].inner[-1] if self._open else self._spans).append(span)

    def finish(self, inputs: Iterable[Node], outputs: Iterable[Any]) -> tuple[Function, list[Any]]:
        """The rolled function. The nodes of the trace are left as they were."""
        while self._open:
            self.exit_loop(self._open[-1].key)
        function, captured = super().finish(inputs, outputs)
        return simplify(roll(self.nodes, self._spans, function)), captured
