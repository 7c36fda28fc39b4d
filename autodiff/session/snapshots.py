"""Plain numbers that were taken from a `Variable` while a graph was being built.

Nothing can follow `math.exp(w)` or `np.array([w, v])` outside a graph's block. So each such conversion is noted, and
until the variable changes, every float that enters the graph and is no literal is suspected of coming from it. The
suspicion is an error only where it would matter: in a gradient for the variable, or in a run that gives it a new value.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import FrameType
from typing import Any, NamedTuple

import numpy as np

from autodiff.graph.function import subfunctions
from autodiff.graph.leaves import constant
from autodiff.graph.node import Node
from autodiff.session.scopes import innermost
from autodiff.tape.variable import Variable
from gradients import Error, new_level
from gradients.errors import PINNED_SITE, Site, describe_site, user_site
from gradients.op import is_inexact


class Snapshot(NamedTuple):
    variable: Callable[[], Variable | None]
    value: Any
    site: Site | None
    level: int
    """Above the level of each graph that existed when it was taken."""

    @property
    def is_stale(self) -> bool:
        variable = self.variable()
        return variable is not None and variable.held is not self.value


latest: dict[int, Snapshot] = {}
"""By the id of each variable that has been turned into plain numbers."""


def take(variable: Variable) -> None:
    key = id(variable)
    reference = latest[key].variable if key in latest else weakref.ref(variable, lambda _: latest.pop(key, None))
    latest[key] = Snapshot(reference, variable.held, user_site(), new_level())


def behind(node: Node) -> list[Snapshot]:
    """The snapshots that the plain operands of a new node may have been computed from."""
    fresh = [x for x in list(latest.values()) if x.level > node.level and not x.is_stale]
    values = floats_in(node) if fresh else iter(())
    if PINNED_SITE.get() and innermost.get():  # A rule in a block, with the seeds and the zeros of its sweep.
        values = (x for x in values if not np.all((x == 0) | (x == 1)))
    return fresh if any(map(_may_be_computed, values)) else []


def floats_in(node: Node) -> Iterator[Any]:
    """The plain floats and arrays of floats that a node works with."""
    constants = [x.params["value"] for x in node.inputs if x.op is constant]
    for value in (*constants, *getattr(node.op, "arguments", ())):
        if isinstance(value, float | complex | np.ndarray | np.generic) and is_inexact(value):
            yield value
    for function in subfunctions(node.params):
        yield from (x.params["value"] for x in function.outputs if x.op is constant)
        for inner in function.nodes:
            yield from floats_in(inner)


def _may_be_computed(value: Any) -> bool:
    frame: FrameType | None = sys._getframe()
    while frame is not None and not _is_among(value, frame.f_code.co_consts):
        frame = frame.f_back
    return frame is None


def _is_among(value: Any, literals: tuple[Any, ...]) -> bool:
    return any(x is value or _is_among(value, getattr(x, "co_consts", ())) for x in literals)


def refuse_any(suspects: Mapping[Node, list[Snapshot]], moving: Iterable[Any] = ()) -> None:
    """Raise if a variable behind `suspects` has changed, or is among those that are `moving`."""
    moved = set(map(id, moving))
    for node, snapshots in suspects.items():
        for snapshot in snapshots:
            if snapshot.is_stale or id(snapshot.variable()) in moved:
                raise Error(
                    "This turned a Variable into plain numbers outside the graph's block. A constant that may come "
                    f"from them, and would not follow the variable, then entered the graph at\n"
                    f"{describe_site(node.site)}",
                    "compute it with graph.call(f, ...) or inside `with graph.scope():`. To only look at a variable, "
                    "or to keep its present value, use variable.numpy().",
                    snapshot.site,
                )
