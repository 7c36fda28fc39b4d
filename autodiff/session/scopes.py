"""Unique names, and the blocks that say under which name and after which nodes new nodes are built."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple, Protocol, TypeVar

from autodiff.graph.node import Node
from autodiff.tape.variable import open_tapes
from autodiff.tape.variable_expr import GraphBuilder, open_graph
from autodiff.tensor.tensor import unwrap
from gradients import Error

T = TypeVar("T")


class Names:
    """Nodes and scopes draw on the same names. A name that is taken gets the next free number: add, add_1, add_2."""

    def __init__(self) -> None:
        self.of: dict[Node, str] = {}
        self.nodes: dict[str, Node] = {}
        self._counts: dict[str, int] = {}
        self._lock = threading.Lock()

    def reserve(self, wish: str) -> str:
        name, counts = wish, self._counts
        with self._lock:
            while name in counts:
                counts[wish] += 1
                name = f"{wish}_{counts[wish]}"
            counts[name] = 0
        return name

    def reserve_scopes_of(self, name: str) -> None:
        while name := name.rpartition("/")[0]:
            self._counts.setdefault(name, 0)

    def give(self, node: Node, name: str) -> None:
        """Give `node` a name that has been reserved, in place of any that it had."""
        if node in self.of:
            del self.nodes[self.of[node]]
        self.of[node], self.nodes[name] = name, node


def checked_name(name: object) -> str:
    if not isinstance(name, str) or "" in name.split("/"):
        raise Error(f"{name!r} is not a name.", "use a string with text on both sides of each '/'.")
    return name


class Named(GraphBuilder, Protocol):
    """A graph, as its scopes see it."""

    names: Names
    top: Scope

    def node_of(self, x: object, what: str) -> Node: ...


class Scope(NamedTuple):
    """An open block of a graph. Blocks nest, and belong to the thread that opened them."""

    graph: Named
    prefix: str
    after: tuple[Node, ...]
    outer: Scope | None
    built: list[Node] | None = None
    """If someone asks: the nodes that are given a name in the block."""

    @property
    def name(self) -> str:
        return self.prefix[:-1]

    def result(self, tensor: T) -> T:
        """Give `tensor` the name of the scope itself, as the result of a composite whose parts lie inside it."""
        node = self.graph.node_of(unwrap(tensor), "The result of a scope")
        if not self.name or self.name in self.graph.names.nodes:
            raise Error("This scope has no name left to give.", "open a named scope, and give it one result.")
        self.graph.names.give(node, self.name)
        return tensor


innermost: ContextVar[Scope | None] = ContextVar("innermost_scope", default=None)


def scope_of(graph: Named) -> Scope:
    scope = innermost.get()
    while scope is not None and scope.graph is not graph:
        scope = scope.outer
    return scope or graph.top


class _Watcher:
    """Stands among the open tapes, so that `jit` runs no plan that would read a variable behind the graph's back."""

    def read_variable(self, variable: object, value: T) -> T:
        return value


@contextmanager
def opened(graph: Named, prefix: str, after: tuple[Node, ...], built: list[Node] | None = None) -> Iterator[Scope]:
    scope = Scope(graph, prefix, after, innermost.get(), scope_of(graph).built if built is None else built)
    token, graph_token = innermost.set(scope), open_graph.set(graph)
    open_tapes.stack.append(watcher := _Watcher())
    try:
        yield scope
    finally:
        open_tapes.stack.remove(watcher)
        innermost.reset(token)
        open_graph.reset(graph_token)
