"""A plan for a long graph that may never be needed again."""

from typing import Any

import numpy as np

from autodiff.graph.function import Function, replay
from autodiff.graph.leaves import GuardFailed
from autodiff.runtime.plan import Plan, compile_function
from gradients.lazy import cached_property

LONG = 5000  # Nodes. Compiling takes a second or more from here up.
_REPLAYS = 2


class Probation:
    """Has `call` and `steps` as a `Plan` has. NumPy runs the graph until the data have taken its path again."""

    def __init__(self, graph: Function) -> None:
        self._graph = graph
        self._served = 0

    @cached_property
    def _plan(self) -> Plan:
        return compile_function(self._graph)

    @property
    def steps(self) -> Any:
        self._served = _REPLAYS
        return self._plan.steps

    def call(self, *inputs: Any) -> Any:
        if self._served >= _REPLAYS:
            return self._plan.call(*inputs)
        try:
            with np.errstate(all="ignore"):
                outputs = replay(self._graph, [np.asarray(x)[()] for x in inputs])
        except GuardFailed:
            return 0
        self._served += 1
        return tuple(np.array(output)[()] for output in outputs)
