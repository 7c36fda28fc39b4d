"""Closed sub-graphs, and running them again on values of any kind."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from sys import getrefcount
from typing import Any

from autodiff.graph.leaves import constant, output
from autodiff.graph.node import Node, topological_order
from autodiff.tensor.ownership import SOLE, all_eager, owns_buffer
from gradients.base.indexing import Write
from gradients.errors import PINNED_SITE, Site
from gradients.lazy import cached_property

Run = Callable[[Node, list[Any]], Any]
_ENTRIES_PER_OP = 1000  # NumPy goes through so many in the time that it takes to call it.
_allowance: ContextVar[int | None] = ContextVar("allowance", default=None)


class Function:
    """A closed graph: every leaf under `outputs` and `guards` is a constant or one of the placeholders `inputs`.

    `guards` must run whether or not an output reads them: `guard` nodes, and loops and branches that hold some.
    An input may be unused, and an output may be an input, a constant, or the same node as another output.
    """

    def __init__(self, inputs: Iterable[Node], outputs: Iterable[Node], guards: Iterable[Node] = ()) -> None:
        self.inputs = tuple(inputs)
        self.outputs = tuple(outputs)
        self.guards = tuple(guards)
        self.extends: Function | None = None
        """A function of the same inputs whose outputs are the first of these, so that one loop can serve for both."""
        self.is_simple = False
        """Whether `simplify` has made it, and so has nothing more to do here or in the functions within."""
        self.inputs_needed: dict[tuple[bool, ...], list[bool]] = {}
        """What `simplify.inputs_needed` has found, by the outputs that were wanted."""

    @cached_property
    def nodes(self) -> list[Node]:
        """Every node but the inputs, in an order that can be run. Guards come as early as they can."""
        return topological_order(self.guards + self.outputs, set(self.inputs))

    @cached_property
    def last_reads(self) -> list[list[Node]]:
        """For each of `nodes`, the values that nothing needs once it has run."""
        seen = set(self.outputs)
        reads = []
        for node in reversed(self.nodes):
            reads.append([x for x in dict.fromkeys(node.inputs) if x not in seen])
            seen.update(node.inputs)
        return reads[::-1]

    @cached_property
    def cost(self) -> int:
        """Roughly what one `replay` takes, in ops on scalars. The functions within it count for themselves."""
        fresh = (x for x in self.nodes if x.op is not constant and x.op is not output and not isinstance(x.op, Write))
        return 1 + len(self.nodes) + sum(math.prod(x.shape) for x in fresh) // _ENTRIES_PER_OP

    def __repr__(self) -> str:
        return f"<Function: {len(self.inputs)} inputs, {len(self.nodes)} nodes, {len(self.outputs)} outputs>"


def subfunctions(params: dict[str, Any]) -> list[Function]:
    """The functions among an op's parameters."""
    return [value for value in params.values() if isinstance(value, Function)]


class pinned:
    """Within this block, ops count as made at `site`."""

    def __init__(self, site: Site | None) -> None:
        self.site = site

    def __enter__(self) -> None:
        self.token = PINNED_SITE.set(self.site)

    def __exit__(self, *exception: object) -> None:
        PINNED_SITE.reset(self.token)


class OverAllowance(BaseException):
    """It is no `Exception`, so that it passes through the handlers of a callback."""


@contextmanager
def allowing(cost: int) -> Iterator[None]:
    """Within this block, `replay` raises `OverAllowance` rather than spend more than `cost` in all."""
    token = _allowance.set(cost)
    try:
        yield
    finally:
        _allowance.reset(token)


def replay(function: Function, values: Iterable[Any], run: Run | None = None) -> list[Any]:
    """Call the function's ops on `values`: arrays run it, nodes inline it, taped or batched values transform it.

    An array to which the caller keeps no reference may be written in place. `run(node, operands)`, if given, is called
    in place of each op.
    """
    if (left := _allowance.get()) is not None:
        if left < function.cost:
            raise OverAllowance
        _allowance.set(left - function.cost)
    known = dict(zip(function.inputs, values, strict=True))
    with pinned(None):
        for node, finished in zip(function.nodes, function.last_reads):
            op = node.op
            if op is constant:
                known[node] = node.params["value"]
            elif op is output:
                known[node] = known[node.inputs[0]][node.params["index"]]
            elif run is not None:
                known[node] = run(node, [known[x] for x in node.inputs])
            else:
                if isinstance(op, Write) and _is_spare(node, finished, known):
                    op = op.in_place
                PINNED_SITE.set(node.site)
                known[node] = op(*[known[x] for x in node.inputs], **node.params)
            for x in finished:
                del known[x]
    return [known[node] for node in function.outputs]


def _is_spare(write: Node, finished: list[Node], known: dict[Node, Any]) -> bool:
    """Whether nothing else can see the array that `write` replaces."""
    base = write.inputs[0]
    if not finished or finished[0] is not base or not all_eager(*[known[x] for x in write.inputs]):
        return False
    return getrefcount(known[base]) == SOLE and owns_buffer(known[base])


def drain(values: list[Any]) -> Iterator[Any]:
    """Hand over the items of a list, which is left with no reference to them."""
    values.reverse()
    while values:
        yield values.pop()
