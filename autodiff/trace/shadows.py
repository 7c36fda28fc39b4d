"""Shadows within a trace: for arrays that the traced code made itself, but that pandas or `np.ma` came to hold.

series = pd.Series(0.0, index); series.iloc[3] = x    is traced as    update(zeros, x, 3)
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from autodiff.graph.function import Function, subfunctions
from autodiff.tensor import shadows
from autodiff.tensor.tensor import Tensor
from autodiff.tensor.value import innermost
from autodiff.trace.guards.checks import Declined
from gradients import Traced

if TYPE_CHECKING:
    from autodiff.trace.tracing import Tracing


class TraceShadows(shadows.Shadows):
    """Their buffers are thrown away with the trace, so they are never restored."""

    def __init__(self, tracing: Tracing) -> None:
        super().__init__()
        self._tracing, self._token = tracing, shadows.current.set(self)

    def takes(self, value: Traced) -> bool:
        inner = innermost(value)
        return isinstance(inner, Traced) and inner.shape == value.shape

    def cover(self, array: np.ndarray, blank: Tensor) -> bool:
        outside = self._tracing.outside
        outside.on_effect("writes into an array that other code holds")  # A loop could not take that back.
        if outside.label_of(array) or outside.label_of(shadows.owner_of(array)) or not super().cover(array, blank):
            return False
        outside.on_mutable(self.made[-1].tensor)
        return True

    def require_unread(self, graph: Function) -> None:
        """Give up if a buffer has found its way into the plan, in place of its shadow."""
        if not self.made:
            return
        constants = [*self._tracing.outside.checks.namespace.values(), *_constants(graph)]
        numbers = [np.asarray(x) for x in constants if type(x) is np.ndarray or isinstance(x, (float, np.inexact))]
        was_read = any(x.dtype.kind in "fc" and shadows.is_marked(x.reshape(-1)).any() for x in numbers)
        if was_read or not all(shadows.is_marked(shadow.buffer).all() for shadow in self.made):
            raise Declined("writes into an array that other code holds, and that outlives the call", self.made[0].site)

    def close(self) -> None:
        shadows.current.reset(self._token)
        self.drop()


def _constants(graph: Function) -> list[object]:
    found = [node.params.get("value") for node in graph.nodes]
    return found + [x for node in graph.nodes for inner in subfunctions(node.params) for x in _constants(inner)]
