"""One choice of fetches, targets and feeds of a graph, compiled, with its reads and writes of variables."""

from __future__ import annotations

import numbers
import threading
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from autodiff.graph.function import Function, replay
from autodiff.graph.node import Node, Results
from autodiff.graph.simplify import simplify
from autodiff.graph.stage import Stage
from autodiff.runtime.plan import TimedPlan, compile_function
from autodiff.session import frozen
from autodiff.session.errors import MissingFeedError
from autodiff.session.expansion import Expansion
from autodiff.session.graph import Graph
from autodiff.session.profile import Kernel, kernels_of
from autodiff.tape.variable import Variable
from gradients import Error, Spec, Traced
from gradients.lazy import cached_property


class RunError(Error):
    """An op failed while a graph was run. What it raised is the `__cause__`."""


class RunTimeoutError(Error, TimeoutError):
    """A run was stopped at its timeout."""


_WRITERS: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
"""A lock for each variable that some run assigns, by the variable's id. Those runs keep both alive."""
_VALUES = threading.Lock()
"""Held while variables are read or stored, so that no run sees half of another's assignments."""


class Run:
    """A variable among `fed` starts the run with the fed value in place of its own.

    A run in which a gradient has a NaN is repeated by a `careful` one, as a tape repeats its sweep.
    """

    def __init__(
        self,
        graph: Graph,
        fed: Mapping[Any, Spec],
        results: Sequence[Node],
        targets: Sequence[Node],
        careful: bool = False,
    ) -> None:
        self._graph, self._count, self._request = graph, len(results), (fed, results, targets)
        nodes = {x: spec for x, spec in fed.items() if isinstance(x, Node)}
        self._expansion = expansion = Expansion(graph, nodes, results, targets, alarm=not careful, careful=careful)
        frozen.refuse_floats(expansion.suspects, [*fed, *expansion.written])
        self._function = simplify(expansion.function)
        self._plan = compile_function(self._function)
        places = {id(x): at for at, x in reversed(list(enumerate([*fed, *expansion.read])))}
        self._places = [places[id(x)] for x in [*nodes, *expansion.read]]
        self._is_pure = len(nodes) == len(fed) and not (expansion.read or expansion.written or expansion.suspects)
        self._has_alarm = expansion.has_alarm
        with _VALUES:
            self._locks = [_WRITERS.setdefault(key, threading.RLock()) for key in sorted(map(id, expansion.written))]

    def __call__(self, values: list[Any], timeout: float | None, threads: int | None) -> Sequence[Any]:
        if self._is_pure and timeout is None and threads is None:
            try:
                outputs: Any = self._plan.call(*values)
            except Exception as error:
                raise self._failure(error, values) from error
            if not (self._has_alarm and outputs[-1]):
                return outputs[: self._count]
            return self._with_care(values, None, None)
        return self._execute(self._plan.run, values, timeout, threads)

    @cached_property
    def _careful(self) -> Run:
        try:
            return Run(self._graph, *self._request, careful=True)
        except MissingFeedError as error:
            cause = f"A gradient is NaN. Whether it may be depends on the value that it belongs to. {error.cause}"
            raise MissingFeedError(cause, error.fix) from None

    def _with_care(self, values: list[Any], timeout: float | None, threads: int | None) -> Sequence[Any]:
        return self._careful._execute(self._careful._plan.run, values, timeout, threads)

    @cached_property
    def _timed_plan(self) -> TimedPlan:
        return TimedPlan(self._function)

    def profile(self, values: list[Any], timeout: float | None, threads: int | None) -> tuple[Any, list[Kernel]]:
        plan = self._timed_plan
        timings: list[tuple[float, int]] = []

        def timed(*arguments: Any) -> Any:
            outputs, timings[:] = plan.profile(*arguments)
            return outputs

        results = self._execute(timed, values, timeout, threads)
        named = {origin: self._name(origin) for origin in self._expansion.origins.values()}
        return results, kernels_of(plan.steps, timings, named)

    def _execute(self, run: Callable[..., Any], values: list[Any], timeout: float | None, threads: int | None) -> Any:
        if timeout is not None and not (isinstance(timeout, numbers.Real) and timeout > 0):
            raise Error(f"timeout is {timeout!r}.", "pass a positive number of seconds, or None.")
        deadline = None if timeout is None else time.monotonic() + timeout
        expansion, held = self._expansion, []
        if expansion.suspects:
            frozen.refuse_stale(expansion.suspects, dict(zip(map(id, self._request[0]), values)))
        try:
            for lock in self._locks:
                if not lock.acquire(timeout=-1 if deadline is None else min(_left(deadline), threading.TIMEOUT_MAX)):
                    raise _timed_out(timeout)
                held.append(lock)
            with _VALUES:
                given = values + list(map(_held, expansion.read))
            inputs = [given[at] for at in self._places]
            try:
                outputs = run(inputs, deadline and _left(deadline), threads)
            except Exception as error:
                if isinstance(error, TimeoutError) and deadline and not _left(deadline):
                    raise _timed_out(timeout) from None
                raise self._failure(error, inputs, timeout) from error
            if self._has_alarm and outputs[-1]:
                return self._with_care(values, timeout, threads)
            for at, explain in enumerate(expansion.explanations, -len(expansion.explanations)):
                if outputs[2 * at]:
                    raise explain(outputs[2 * at + 1])
            with _VALUES:
                for variable, value in zip(expansion.written, outputs[self._count :]):
                    variable.held = value
        finally:
            for lock in held:
                lock.release()
        return outputs[: self._count]

    def _name(self, origin: Node) -> str:
        is_single = isinstance(origin, Results) and len(origin.specs) == 1
        return self._graph.name_of(self._graph.outputs_of(origin)[0] if is_single else origin)  # type: ignore[arg-type]

    def _failure(self, error: Exception, inputs: Sequence[object], timeout: float | None = None) -> Error:
        """Kernels join many nodes, so the one at fault is found by running them again, one by one."""
        node = _first_to_fail(self._expansion.function, inputs, timeout)
        origin = self._expansion.origins.get(node) if node is not None else None
        name = "The run" if origin is None else f"The node {self._name(origin)!r}"
        cause = error.cause if isinstance(error, Error) else f"{type(error).__name__}: {error}"
        fix = error.fix if isinstance(error, Error) else "feed values for which this op is defined."
        return RunError(f"{name} failed. {cause}", fix, None if origin is None else origin.site)


def _held(variable: Variable) -> Any:
    if isinstance(variable.held, Traced):
        raise Error(f"A Variable holds {variable.held!r}, which a session cannot read.", "assign it a plain array.")
    return variable.held


def _left(deadline: float) -> float:
    return max(deadline - time.monotonic(), 0.0)


def _timed_out(timeout: float | None) -> Error:
    return RunTimeoutError(
        f"The run did not finish within {timeout} seconds. No variable has changed.",
        "check that its loops end, or pass a longer timeout.",
    )


def _first_to_fail(function: Function, inputs: Sequence[object], timeout: float | None) -> Node | None:
    running: list[Node] = []

    def run(node: Node, operands: list[Any]) -> object:
        running[:] = [node]
        return _evaluate(node, operands, timeout)

    try:
        with np.errstate(all="ignore"):
            replay(function, inputs, run)
    except Exception:
        return running[0]
    return None


def _evaluate(node: Node, operands: list[Any], timeout: float | None) -> Any:
    if node.op.family != "control":
        return node.op.evaluate(*operands, **node.params)
    stage = Stage()  # A long loop would take far too long in Python.
    inputs = [stage.placeholder(x) for x in node.inputs]
    arrays = [np.asarray(value, x.dtype)[()] for x, value in zip(inputs, operands)]
    return compile_function(Function(inputs, stage.copy(node, inputs))).run(arrays, timeout)
