"""The places in a callback's graph where it can change abruptly.

    np.where(t < stop, 1.0, 0.0) + expit(y / width)

has one switch, whose outcome is `t < stop` and whose level is `t - stop`, and one feature, `expit(y / width)`. Each is
watched on its own, so that a small one cannot hide beside a large term.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from typing import Any

import numpy as np

from autodiff.graph.control.scan import scan
from autodiff.graph.flow import around_loop, downstream, outputs_reached
from autodiff.graph.function import Function, replay
from autodiff.graph.leaves import constant, output
from autodiff.graph.node import Node
from autodiff.graph.stage import stage_function
from autodiff.solvers.rewrites import without_branches
from gradients.base.arithmetic import cast
from gradients.base.indexing import getitem
from gradients.base.selection import where
from gradients.traced import Array, is_complex

_Switch = Callable[..., tuple[Array, Array]]
"""From an op's result and operands, its outcome and its level: what passes through a threshold as that changes."""


def _nearest_knot(index: Array, knots: Array, x: Array) -> tuple[Array, Array]:
    below, above = (x - getitem(knots, np.clip(index - back, 0, len(knots) - 1)) for back in (1, 0))
    return index, where(np.abs(below) < np.abs(above), below, above)


def _named(names: str, switch: _Switch) -> dict[str, _Switch]:
    return dict.fromkeys(names.split(), switch)


_SWITCHES = {
    **_named("less less_equal greater greater_equal", lambda out, x, y: (out, x - y)),
    **_named("maximum minimum fmax fmin", lambda out, x, y: (x > y, x - y)),
    **_named("floor ceil rint trunc sign signbit astype heaviside", lambda out, x, *others: (out, x)),
    **_named("absolute fabs", lambda out, x: (x > 0, x)),
    **_named("floor_divide remainder", lambda out, x, y: (x // y, x / y)),
    "fmod": lambda out, x, y: (np.rint((x - out) / y), x / y),
    "copysign": lambda out, x, y: (np.signbit(y), y),
    "arctan2": lambda out, y, x: (np.signbit(y), y),
    **_named("searchsorted digitize", _nearest_knot),
}
# No sample of these can look smooth while an edge lies between the samples.
_GENTLE = frozenset({"add", "subtract", "multiply", "negative", "positive", "square", "sin", "cos", "where", "astype"})
_GENTLE |= {"conjugate", "real", "imag", "stop_gradient", "sum", "prod", "cumsum"}


def _op_of(node: Node) -> Any:
    return node.inputs[0].op if node.op is output else node.op


def _is_switch(node: Node) -> bool:
    if node.dtype is None or not any(x.dtype is not None and x.dtype.kind == "f" for x in node.inputs):
        return False
    if any(map(is_complex, node.inputs)) or node.op.name in ("equal", "not_equal"):
        return False
    return node.dtype.kind in "iu" if node.op.name == "astype" else node.op.name in _SWITCHES or node.op.jumps


def _is_feature(node: Node, varying: set[Node]) -> bool:
    op = _op_of(node)
    if op is scan:
        return False
    if node.dtype is None or _is_switch(node) or node.dtype.kind not in "fc" and node.op is not output:
        return False
    if op.name == "power" and node.inputs[1].op is constant:
        return not np.all(np.isin(node.inputs[1].params["value"], range(9)))
    if op.name == "divide":
        return node.inputs[1] in varying
    return not (op.name in _GENTLE or op.moves or op.family == "contraction")


def flat(parts: Sequence[Array]) -> Array:
    """Their real numbers, as one vector of doubles."""
    reals = [y for x in parts for y in ([np.real(x), np.imag(x)] if is_complex(x) else [x])]
    return np.concatenate([cast(x, np.float64).reshape(-1) for x in reals])


class Features:
    """Of a graph that is followed `along` some inputs, and differentiated in the `moving` ones.

    Those within a `scan` are had for every pass, as further rows of its results.
    """

    def __init__(self, graph: Function, along: Sequence[bool], moving: Sequence[bool]) -> None:
        graph = without_branches(graph)
        varying, moved = (downstream(graph, compress(graph.inputs, flags)) for flags in (along, moving))
        nodes = [node for node in graph.nodes if node in varying and node.dtype is not None and node.size]
        self._graph, self._switches = graph, list(filter(_is_switch, nodes))
        # What has no slope to explain its changes is no feature, such as the iterates of a solver within.
        watched = moved & downstream(graph, compress(graph.inputs, along), smooth=True)
        self._features = [node for node in nodes if node in watched and _is_feature(node, varying)]
        self._loops = {
            node: Features(node.params["body"], _in_body(node, varying), _in_body(node, moved))
            for node in graph.nodes
            if node.op is scan and node in varying and node.params["length"]
        }
        self.count: int = sum(node.size * (1 + is_complex(node)) for node in self._features)
        # For each entry of the outcomes: whether its place may move, and whether it has a level.
        sizes = [node.size for node in self._switches]
        self.moves: np.ndarray = np.repeat([node in moved for node in self._switches], sizes)
        self.has_level: np.ndarray = np.repeat([node.op.name in _SWITCHES for node in self._switches], sizes)
        for node, inner in self._loops.items():
            self.count += inner.count * node.params["length"]
            self.moves = np.append(self.moves, np.tile(inner.moves, node.params["length"]))
            self.has_level = np.append(self.has_level, np.tile(inner.has_level, node.params["length"]))

    def _values(self, nodes: Sequence[Node], inputs: Sequence[Any]) -> list[Any]:
        return replay(Function(self._graph.inputs, nodes), inputs)

    def _of_passes(self, loop: Node, read: Callable[..., Array], inputs: Sequence[Any]) -> Array:
        graph = self._loops[loop]._graph
        body, _ = stage_function(lambda *values: [*replay(graph, values), read(*values)], graph.inputs)
        return scan(*self._values(loop.inputs, inputs), **loop.params | {"body": body})[-1]

    def features(self, *inputs: Any) -> Array:
        inner = [self._of_passes(loop, x.features, inputs) for loop, x in self._loops.items() if x.count]
        return flat([*self._values(self._features, inputs), *inner])

    def _switch_parts(self, part: int, *inputs: Any) -> Array:
        values, found = iter(self._values([x for node in self._switches for x in (node, *node.inputs)], inputs)), []
        for node in self._switches:
            out, *operands = (next(values) for _ in range(1 + len(node.inputs)))
            switch = _SWITCHES.get(node.op.name, lambda out, *operands: (out, np.zeros(out.shape)))
            found.append(np.broadcast_to(switch(out, *operands)[part], node.shape))
        loops = [(loop, partial(x._switch_parts, part)) for loop, x in self._loops.items() if len(x.moves)]
        return flat([*found, *[self._of_passes(loop, read, inputs) for loop, read in loops]])

    def outcomes(self, *inputs: Any) -> Array:
        return self._switch_parts(0, *inputs)

    def levels(self, *inputs: Any) -> Array:
        return self._switch_parts(1, *inputs)


def _in_body(loop: Node, reached: set[Node]) -> list[bool]:
    """Which inputs of a loop's body depend on the `reached` operands in some pass."""
    flags = [x in reached for x in loop.inputs]
    return around_loop(flags, loop.params["carries"], partial(outputs_reached, loop.params["body"]))
