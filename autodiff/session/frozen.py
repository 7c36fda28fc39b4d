"""Refusing a graph in which a `Variable` may have been frozen.

Outside a graph's block nothing can follow `math.exp(w)` or `if w > 0`. Each variable keeps such uses until it next
changes, and a node that is built meanwhile is a suspect:

    scale = math.exp(w); y = x * scale     # y holds a float that is no literal, and may have come from w
    y = x if w > 0 else -x                 # any later node may have been chosen by the branch

A suspicion is an error only where it matters: floats, in a gradient for the variable or once it has another value; a
decision, once it would come out otherwise.
"""

from __future__ import annotations

import linecache
import re
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import FrameType
from typing import NamedTuple

import numpy as np

from autodiff.graph.function import subfunctions
from autodiff.graph.leaves import constant
from autodiff.graph.node import Node
from autodiff.tape.variable import CLOCK, Variable, every_variable
from autodiff.tape.variable_expr import Numbers, Use, open_graph
from gradients import Error
from gradients.errors import PINNED_SITE, Site, describe_site, line_of
from gradients.op import is_inexact

_ONLY_LOOKS = re.compile(r"\s*(assert\b|print\(|np\.testing\.)[^;]*$")


class Suspicion(NamedTuple):
    """`use` was made of `variable` while it held `value`."""

    variable: Callable[[], Variable | None]
    value: object
    use: Use

    @property
    def has_changed(self) -> bool:
        variable = self.variable()
        return variable is not None and variable.held is not self.value


Suspects = dict[Node, list[Suspicion]]


class Suspicions:
    """Those of one graph, by node."""

    def __init__(self) -> None:
        self.of: Suspects = {}
        self._born, self._seen = CLOCK.now, -1
        self._floats: list[Suspicion] = []
        self._decisions: list[Suspicion] = []

    def _refresh(self) -> None:
        if self._seen != CLOCK.now:
            self._seen = CLOCK.now
            found = [x for variable in every_variable() for x in self._about(variable)]
            self._floats = [x for x in found if not x.use.decides]
            self._decisions = [x for x in found if x.use.decides]
        if any(x.has_changed for x in self._floats):
            self._floats = [x for x in self._floats if not x.has_changed]
        if any(x.has_changed for x in self._decisions):
            self._decisions = [x for x in self._decisions if not x.has_changed]

    def _about(self, variable: Variable) -> list[Suspicion]:
        uses = [use for use in variable.uses() if not _only_looks(use.site)]
        # What tapes and transforms gave before there was a graph is data, such as a gradient to compare with.
        if variable.last_plain_read() > self._born:
            uses.append(Use(None))
        return [Suspicion(weakref.ref(variable), variable.held, use) for use in uses]

    @property
    def any_floats(self) -> bool:
        self._refresh()
        return bool(self._floats)

    def note(self, node: Node) -> None:
        """Say that `node` has just been built."""
        if self.any_floats and _holds_computed_floats(node):
            self.of[node] = self._floats + self._decisions if self._decisions else self._floats
        elif self._decisions:
            self.of[node] = self._decisions

    def restore(self, node: Node, variables: Iterable[Variable]) -> None:
        """Say that `node` was a suspect when its graph was saved."""
        self.of[node] = [Suspicion(weakref.ref(variable), variable.held, Use(None)) for variable in variables]

    def among(self, nodes: Iterable[Node]) -> Suspects:
        """The suspects among `nodes`. Of those that share a list of suspicions, the first stands for all."""
        first: dict[int, Node] = {}
        for node in filter(self.of.__contains__, nodes) if self.of else ():
            first.setdefault(id(self.of[node]), node)
        return {node: self.of[node] for node in first.values()}


def _only_looks(site: Site | None) -> bool:
    """Whether the line is an assertion or a `print`, which hands nothing on."""
    return site is not None and bool(_ONLY_LOOKS.match(linecache.getline(site[0].co_filename, line_of(site))))


def floats_in(node: Node) -> Iterator[Numbers | float | complex]:
    """The plain floats and arrays of floats that a node works with."""
    constants = [x.params["value"] for x in node.inputs if x.op is constant]
    for value in (*constants, *getattr(node.op, "arguments", ())):
        if isinstance(value, float | complex | np.ndarray | np.generic) and is_inexact(value):
            yield value
    for function in subfunctions(node.params):
        yield from (x.params["value"] for x in function.outputs if x.op is constant)
        for inner in function.nodes:
            yield from floats_in(inner)


def _holds_computed_floats(node: Node) -> bool:
    values = floats_in(node)
    if PINNED_SITE.get() and open_graph.get():  # A rule in a block, with the seeds and the zeros of its sweep.
        values = (x for x in values if not np.all((x == 0) | (x == 1)))
    return not all(map(_is_literal, values))


def _is_literal(value: object) -> bool:
    """Whether this very object is a constant of some running code."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and not _is_among(value, frame.f_code.co_consts):
        frame = frame.f_back
    return frame is not None


def _is_among(value: object, literals: tuple[object, ...]) -> bool:
    return any(x is value or _is_among(value, getattr(x, "co_consts", ())) for x in literals)


def refuse_floats(suspects: Suspects, moving: Iterable[object] = ()) -> None:
    """Raise if a variable whose floats may be in `suspects` has changed, or is among those that are `moving`."""
    moved = set(map(id, moving))
    for node, suspicions in suspects.items():
        for x in suspicions:
            if not x.use.decides and (x.has_changed or id(x.variable()) in moved):
                raise Error(
                    f"{'This' if x.use.site else 'A tape, a transform or code that ran before saving'} turned a "
                    "Variable into plain numbers outside the graph's block. A constant that may come from them, and "
                    f"would not follow the variable, then entered the graph at\n{describe_site(node.site)}",
                    "compute it with graph.call(f, ...) or inside `with graph.scope():`. To only look at a variable, "
                    "or to keep its present value, use variable.numpy(). Unrelated data can enter by graph.constant.",
                    x.use.site or node.site,
                )


def refuse_stale(suspects: Suspects, fed: Mapping[int, Numbers]) -> None:
    """Raise if `suspects` do not hold for the variables as they are now, or as they are `fed`, by id."""
    refuse_floats(suspects)
    for node, suspicions in suspects.items():
        for x in suspicions:
            if x.use.decides and (x.has_changed or id(x.variable()) in fed) and not x.use.comes_out_the_same(fed):
                raise Error(
                    "Python took a branch or an integer from a Variable here, which would now come out otherwise. "
                    f"The graph was then built on, and cannot follow:\n{describe_site(node.site)}",
                    "decide inside the graph, with np.where, np.maximum or ad.cond. If the graph does not depend on "
                    "this decision, make it from variable.numpy().",
                    x.use.site,
                )
