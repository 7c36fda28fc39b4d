"""Turning a callback into a graph that holds for every argument.

The callback runs on symbols, which have no numbers. Where it branches on one it is run again for the other outcome,
and the results are joined by `where`. A callback that needs more than that of its numbers has no graph.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from autodiff.graph.function import Function
from autodiff.graph.node import Node
from autodiff.graph.simplify import simplify
from autodiff.graph.stage import Stage, private
from autodiff.solvers.closures import holding
from autodiff.tape.boundary import live_value
from autodiff.tensor import escapes
from autodiff.tensor.tensor import Tensor
from autodiff.tensor.value import Value
from gradients import Error, Op, Spec, UnsupportedError
from gradients.base.selection import where
from gradients.traced import shape_of

_MOST_PATHS = 16
_MOST_BRANCHES = 8


class Symbol(Value):
    """A node that can answer a branch."""

    __slots__ = ("dtype", "level", "node", "paths", "shape")

    def __init__(self, node: Node, paths: _Paths) -> None:
        self.node, self.paths = node, paths
        self.level, self.shape, self.dtype = node.level, node.shape, node.dtype

    @property
    def expired(self) -> bool:
        return self.paths.finished

    def apply(self, op: Op, operands: Sequence[Any], params: dict[str, Any]) -> Any:
        paths = self.paths
        if self.expired:
            raise _kept()
        made = paths.apply(op, [paths.node_of(x) for x in operands], params)
        return tuple(Symbol(node, paths) for node in made) if op.multiple else Symbol(made, paths)

    def concrete(self) -> Any:
        raise _kept() if self.expired else _needs_numbers()

    def observe(self) -> Any:
        if self.dtype != bool or self.size != 1 or self.expired:
            return self.concrete()
        return np.full(self.shape, self.paths.decide(self.node))[()]

    def assume(self, expected: bool) -> bool:
        return self.node.assume(expected)

    def may_vary(self) -> bool:
        return self.node.may_vary()


def _kept() -> Error:
    return Error(
        "A value that a solver's callback stored while it was being differentiated was used afterwards.",
        "keep no state in the callback, or compute what it stored from the solver's result.",
    )


def _needs_numbers() -> Error:
    # Remembered, so that a callback which catches it still gets no graph.
    return escapes.remember(UnsupportedError("A callback asked for the number in a symbol.", "use np.where."))


class _Paths(Stage):
    def __init__(self) -> None:
        super().__init__()
        self.finished = False
        self.script: list[bool] = []
        self.flags: list[Node] = []
        self.count = 0

    def constant(self, value: Any) -> Node:
        return super().constant(private(value))

    def node_of(self, x: Any) -> Any:
        if type(x) is Symbol and x.expired:
            raise _kept()
        return x.node if type(x) is Symbol and x.paths is self else x

    def decide(self, flag: Node) -> bool:
        depth = len(self.flags)
        if depth == _MOST_BRANCHES:
            raise _needs_numbers()
        self.flags.append(flag.reshape(()))
        return self.script[depth] if depth < len(self.script) else True

    def explore(self, run: Callable[[], Sequence[Any]], script: list[bool]) -> list[Any]:
        """The results over all paths that begin with the outcomes in `script`."""
        self.count += 1
        if self.count > _MOST_PATHS:
            raise _needs_numbers()
        self.script, self.flags = script, []
        results, flags = [self.node_of(y) for y in run()], self.flags
        for depth in reversed(range(len(script), len(flags))):
            others = self.explore(run, [*script, *[True] * (depth - len(script)), False])
            if list(map(shape_of, others)) != list(map(shape_of, results)):
                raise _needs_numbers()
            results = [where(flags[depth], x, y) for x, y in zip(results, others)]
        return results


def graph_of(
    function: Callable[..., Sequence[Any]], specs: Sequence[Spec], tensors: Sequence[Tensor]
) -> tuple[Function, list[Any]] | None:
    """The graph of `function` and the values that it closed over, if it has one. `tensors` are left as they were."""
    paths = _Paths()
    inputs = [paths.placeholder(spec) for spec in specs]

    def run() -> Sequence[Any]:
        with holding(tensors, [x.value for x in tensors]):
            return function(*[Symbol(node, paths) for node in inputs])

    try:
        # An error of the callback's own comes again when it runs on numbers.
        with contextlib.suppress(Exception), escapes.Watch(), np.errstate(all="ignore"):
            graph, captured = paths.finish(inputs, paths.explore(run, []))
            if not escapes.raised.get():
                return simplify(graph), list(map(live_value, captured))
    finally:
        paths.finished = True
    return None
