"""Getting back the earlier versions of an array that a loop writes in place, by undoing the writes.

    forward:   y = x[:j] @ x[:j];  log[t] = x[j];  x[j] = f(y)
    backward:  x[j] = log[t];  ...the rules read x[:j] as it was...

So a pass saves the entries that it overwrites, and not the array or all that it reads of it. The array's *versions* are
the nodes from the body's input to its output. Each is made by a write, or by an inner loop or branch that writes in
place, whose own backward pass then hands back the version that it started from.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from autodiff.graph.control.residuals import size_of
from autodiff.graph.function import Function, pinned, subfunctions
from autodiff.graph.leaves import constant, output
from autodiff.graph.node import Node
from autodiff.graph.stage import Stage
from autodiff.tape.sweep import Care
from gradients import Op
from gradients.base.indexing import Write, gather, update
from gradients.op import Params

SMALLEST_RESTORED = 512
"""Bytes. A smaller array is as quickly saved whole."""

_MARGIN = 4
"""How many times smaller the log must be than what it replaces."""


def overwritten(node: Node) -> Node | None:
    """The array of which `node` is a later version."""
    if isinstance(node.op, Write):
        return node.inputs[0]
    if node.op is output and (results := node.inputs[0]).op.family == "control":
        at = results.op.origin(node.params["index"], **results.params)  # type: ignore[attr-defined]
        return None if at is None else results.inputs[at]
    return None


def versions(node: Node) -> list[Node]:
    """`node` and the versions before it, from the first."""
    found = [node]
    while (earlier := overwritten(found[-1])) is not None:
        found.append(earlier)
    return found[::-1]


def origin(function: Function, position: int) -> int | None:
    """The input of which this output is a later version."""
    first = versions(function.outputs[position])[0]
    return next((at for at, x in enumerate(function.inputs) if x is first), None)


def _accessors(write: Node) -> tuple[Op, Op]:
    """The ops that read and that set the entries at the key of this write."""
    return getattr(write.op, "accessors", (gather, update))


def log_bytes(last: Node) -> float:
    """What it takes to undo all the writes up to this version."""
    total = 0.0
    for node in versions(last)[1:]:
        if node.op is output:
            params, index = node.inputs[0].params, node.params["index"]
            once = sum(log_bytes(function.outputs[index]) for function in subfunctions(params))
            passes = params.get("length", 1)
            total += once and once * (math.inf if passes is None else passes)
        else:
            x, _, *indices = node.inputs
            total += _accessors(node)[0].infer(x, *indices, **node.params).size * node.dtype.itemsize
    return total


def worth_restoring(body: Function, carries: int) -> list[int]:
    """The carries of which one pass overwrites much less than it reads."""
    found = []
    for at, (first, last) in enumerate(zip(body.inputs[:carries], body.outputs)):
        if size_of(first) < SMALLEST_RESTORED or (chain := versions(last))[0] is not first:
            continue
        every, read = set(chain), 0
        for node in body.nodes:
            if not every.isdisjoint(node.inputs[isinstance(node.op, Write) :]):
                read += size_of(node if "key" in node.params and not isinstance(node.op, Write) else first)
        if _MARGIN * log_bytes(last) <= min(read, size_of(first)):
            found.append(at)
    return found


class Undoing(Stage):
    """The stage of a backward sweep that restores arrays. `restored` has the node that stands for each version.

    It tells the loops and branches in it what the loops around it can provide: the sweep has the `free` nodes without
    saving them for each pass, and what is saved in order to undo a write is saved `repeats` times.
    """

    def __init__(self, repeats: int) -> None:
        super().__init__()
        self.repeats = repeats
        self.free: set[Node] = set()
        self.chains: list[list[Node]] = []
        self.restored: dict[Node, Node] = {}

    def restore(self, last: Node) -> Node:
        """Start from this version, which is given as a new input."""
        self.chains.append(versions(last))
        self.free.update(self.chains[-1])
        self.restored[last] = self.placeholder(last)
        return self.restored[last]

    def version(self, chain: list[Node], wanted: Node) -> Node:
        """Undo the writes that come after the version `wanted`."""
        for later, earlier in zip(chain[::-1], chain[-2::-1]):
            if wanted in self.restored:
                break
            if earlier not in self.restored:
                self._undo(later, earlier)
        return self.restored[wanted]

    def _undo(self, later: Node, earlier: Node) -> None:
        with pinned(later.site):
            if later.op is output:  # No cotangent has come its way, so it goes back only to restore.
                results: Any = later.inputs[0]
                seeds, totals, needed = (
                    [None] * len(results.specs),
                    [None] * len(results.inputs),
                    [False] * len(results.inputs),
                )
                results.op.backward(seeds, totals, needed, results.inputs, Care.NONE, results.params)
                return
            indices, (read, write) = later.inputs[2:], _accessors(later)
            log = read(earlier, *indices, **later.params)
            self.restored[earlier] = write(self.restored[later], log, *indices, **later.params)


class Request:
    """The results of an inner loop or branch whose earlier versions the sweep around it wants back.

    `positions` are those of the results, and `finals` the arrays to start undoing from. `free` flags the operands that
    the backward pass has at no cost, and `repeats` is how many runs' residuals have to be kept at once.
    """

    def __init__(self, op: Op, operands: Sequence[object], params: Params) -> None:
        self.positions: list[int] = []
        self.finals: list[Node] = []
        self.free, self.repeats = [True] * len(operands), 1
        self._earlier: list[Node] = []
        stage = next((x.stage for x in operands if isinstance(x, Node)), None)
        if not isinstance(stage, Undoing):
            return
        self._stage = stage
        self.free = [not isinstance(x, Node) or x.op is constant or x in stage.free for x in operands]
        for chain in stage.chains:
            for earlier, later in zip(chain, chain[1:]):
                if (
                    later.op is output
                    and earlier not in stage.restored
                    and _is_call(later.inputs[0], op, operands, params)
                ):
                    self.positions.append(later.params["index"])
                    self.finals.append(stage.version(chain, later))
                    self._earlier.append(earlier)
                    self.repeats = stage.repeats

    def answer(self, restored: Iterable[Node]) -> None:
        for earlier, node in zip(self._earlier, restored):
            self._stage.restored[earlier] = node


def _is_call(node: Node, op: Op, operands: Sequence[object], params: Params) -> bool:
    return (
        node.op is op
        and node.params == params
        and all(x is y or x.op is constant for x, y in zip(node.inputs, operands))
    )


class Substitution:
    """Which versions a backward pass takes from undoing, and which of their readers it may then not compute again.

    What undoing needs cannot be had from the version that undoing gives, so it is `pinned`: saved if it is read.
    `backward` has the nodes that are no part of the forward pass.
    """

    def __init__(
        self, chains: Sequence[Sequence[tuple[Node, Node]]], backward: set[Node], nodes: Sequence[Node]
    ) -> None:
        self.aliases = {version: restored for chain in chains for version, restored in chain}
        self.pinned = {version.inputs[0] for version in self.aliases if version.op is output}
        readers: dict[Node, list[Node]] = {version: [] for version in self.aliases}
        for node in nodes:
            for x in node.inputs:
                if x in readers and node not in self.aliases:
                    readers[x].append(node)
        for chain in chains:
            for (later, _), (version, restored) in zip(chain[::-1], chain[-2::-1]):
                # Nor should a reader of the later version have to wait for this one: that would take a copy.
                early = self._ancestors([restored, *(x for x in readers[later] if x in backward)])
                self.pinned.update(x for x in readers[version] if x in early and x not in backward)
                if version in self._ancestors([restored]):
                    del self.aliases[version]
                    self.pinned.add(version)

    def inputs_of(self, node: Node) -> Sequence[Node]:
        return (self.aliases[node],) if node in self.aliases else () if node in self.pinned else node.inputs

    def _ancestors(self, roots: list[Node]) -> set[Node]:
        found = set(roots)
        while roots:
            for x in self.inputs_of(roots.pop()):
                if x not in found:
                    found.add(x)
                    roots.append(x)
        return found

    def extract(self, inputs: Sequence[Node], outputs: Sequence[Node]) -> Function:
        """As `stage.extract`, with each version taken from undoing. One that is among `inputs` goes unused."""
        stage = Stage()
        placeholders = [stage.placeholder(x) for x in inputs]
        new: dict[Node, Any] = {x: given for x, given in zip(inputs, placeholders) if x not in self.aliases}
        stack: list[tuple[Node | None, Iterator[Node]]] = [(None, iter(outputs))]
        while stack:
            node, pending = stack[-1]
            if (x := next((x for x in pending if x not in new), None)) is not None:
                stack.append((x, iter((self.aliases[x],) if x in self.aliases else x.inputs)))
                continue
            stack.pop()
            if node in self.aliases:
                new[node] = new[self.aliases[node]]
            elif node is not None:
                new[node] = stage.copy(node, [new[x] for x in node.inputs])
        return Function(placeholders, [new[x] for x in outputs], stage.guards)
