"""Choosing what the forward pass of a loop or branch saves for its backward pass.

The saved values separate what cannot be had again (carries, costly results) from what the rules read, and the rest is
recomputed. The cheapest such set is a minimum cut. It takes `buffer[i]` rather than the buffer, and one state rather
than the five arrays that follow from it by arithmetic.
"""

import math
from collections import defaultdict, deque
from collections.abc import Container, Iterable, Mapping

from autodiff.graph.leaves import constant
from autodiff.graph.node import Node, Results, topological_order

_SOURCE, _SINK = -1, -2


def size_of(node: Node) -> int:
    return math.prod(node.shape) * node.dtype.itemsize


def is_cheap(node: Node) -> bool:
    """Whether computing the node again costs about as much as loading it."""
    return node.op.cheap or node.op is constant


def choose_residuals(
    needed: Iterable[Node], prices: Mapping[Node, int], frugal: bool = False, pinned: Container[Node] = ()
) -> list[Node]:
    """The nodes to save so that `needed` can be had. `prices` has the cost, in bytes, of saving each input.

    A frugal choice recomputes anything, however costly, but for the nodes that are `pinned`.
    """
    needed = list(needed)
    nodes = topological_order(needed)
    numbers = {node: 2 * number for number, node in enumerate(nodes)}  # A node is an edge from n to n + 1.
    room: dict[int, dict[int, float]] = defaultdict(dict)

    def connect(tail: int, head: int, capacity: float) -> None:
        room[tail][head] = capacity
        room[head].setdefault(tail, 0)

    for node, number in numbers.items():
        connect(number, number + 1, math.inf if isinstance(node, Results) else prices.get(node, size_of(node) + 1))
        if node in prices or node in pinned or not (frugal or is_cheap(node)):
            connect(_SOURCE, number, math.inf)
        else:
            for x in node.inputs:
                connect(numbers[x] + 1, number, math.inf)
    for node in needed:
        connect(numbers[node] + 1, _SINK, math.inf)
    late = _sink_side(room)
    return [node for node, number in numbers.items() if number + 1 in late and number not in late]


def _sink_side(room: dict[int, dict[int, float]]) -> Mapping[int, int]:
    """Saturate the network, and return the vertices that still reach the sink: the cut with least to recompute."""
    while True:
        toward = {_SINK: _SINK}
        starts = []
        queue = deque([_SINK])
        while queue:
            head = queue.popleft()
            for tail in room[head]:
                if tail == _SOURCE:
                    starts.append(head)
                elif tail not in toward and room[tail][head]:
                    toward[tail] = head
                    queue.append(tail)
        if not starts:
            return toward
        for vertex in starts:
            path = []
            while vertex != _SINK:
                path.append((vertex, toward[vertex]))
                vertex = toward[vertex]
            flow = min(room[tail][head] for tail, head in path)
            for tail, head in path:
                room[tail][head] -= flow
                room[head][tail] += flow
