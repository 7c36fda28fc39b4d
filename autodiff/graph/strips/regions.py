"""Which nodes run strip by strip, in which pass over the strips, and how long a strip is."""

from __future__ import annotations

import math

from autodiff.graph.function import Function, subfunctions
from autodiff.graph.leaves import constant, output
from autodiff.graph.node import Node, Results
from autodiff.graph.strips.dimensions import CannotCut, Cut, Share

MOST_PASSES, FEWEST_STRIPS = 3, 3
MOST_REPEATED = 0.25  # of the work on parts, spent on what every strip does again
VECTOR = 8


def bytes_of(node: Node) -> int:
    """What the node would take to store. A view takes nothing."""
    if node.dtype is None or node.op is constant or (node.op.view and len(node.inputs) == 1):
        return 0
    return math.prod(node.shape) * node.dtype.itemsize


class StripRegion:
    """The `roles` of the nodes that are cut, and the pass in which each is first computed.

    A sum over the strips is known only in the next pass, which computes again the parts that it needs. So no part is
    kept between passes, and whatever follows from a part that has been put together runs whole.
    """

    def __init__(self, function: Function, cut: Cut, lightest: int) -> None:
        self.function, self.cut = function, cut
        self.roles: dict[Node, Share] = {}
        self.passes: dict[Node, int] = dict.fromkeys(function.inputs, 0)  # For a whole node, the passes before it.
        joined: set[Node] = set()
        for node in function.nodes:
            inside = any(self.roles.get(x, Share.SUMMAND) is not Share.SUMMAND for x in node.inputs)
            is_late = not joined.isdisjoint(node.inputs)
            role = None if is_late else self._role(node, inside, lightest)
            earliest = max((self.passes[x] + (self.roles.get(x) is Share.SUMMAND) for x in node.inputs), default=0)
            if role is not None and earliest < MOST_PASSES:
                self.roles[node], self.passes[node] = role, earliest
                continue
            if inside and node.op is output:
                raise CannotCut
            self.passes[node] = max((self.passes[x] + (x in self.roles) for x in node.inputs), default=0)
            if inside or is_late:
                joined.add(node)
        read = [x for node in function.nodes if node not in self.roles for x in node.inputs]
        read += [x for node in self.roles for x in node.inputs if self.roles.get(x) is Share.SUMMAND]
        self.results = [x for x in dict.fromkeys([*read, *function.outputs]) if x in self.roles]

    def _role(self, node: Node, inside: bool, lightest: int) -> Share | None:
        if node.op is constant or (node.op is output and not inside):
            return None
        try:
            role = self.cut.role(node)
        except CannotCut:
            return None
        if isinstance(node, Results):
            inner = [x for body in subfunctions(node.params) for x in body.inputs]
            return role if node in self.cut.results and (inside or any(map(self.cut.axes, inner))) else None
        return role if inside or (role is Share.PART and bytes_of(node) >= lightest) else None

    def work(self) -> tuple[float, float]:
        """Roughly the bytes that one pass touches in parts, over all strips, and those that each strip touches anew."""
        return _work(self.cut, list(self.roles))

    @property
    def held(self) -> int:
        """The bytes of the largest parts that are ever put aside, over all strips."""
        sizes = [bytes_of(x) for x, role in self.roles.items() if role is Share.PART and x.op is output]
        return max(sum(sizes), *(bytes_of(x) for x, role in self.roles.items() if role is Share.PART), 1)

    @property
    def gain(self) -> float:
        """How many bytes need no longer be stored."""
        parts = sum(bytes_of(x) for x, role in self.roles.items() if role is Share.PART)
        outputs = set(self.function.outputs)
        kept = sum(math.prod(x.shape) * x.dtype.itemsize for x in self.results if x not in outputs)
        return (parts - 2 * kept) / (1 + max(map(self.passes.__getitem__, self.roles), default=0))

    def strip_length(self, budget: int, shortest: int) -> int | None:
        """The length at which a strip holds about `budget` bytes, or more if that repeats too much; or None."""
        extent, (parts, repeated) = self.cut.extent, self.work()
        least = max(extent * repeated / (MOST_REPEATED * parts + 1), shortest)
        wanted = max(extent * budget / self.held, least)
        if wanted > extent / FEWEST_STRIPS:
            return None
        # A last, shorter strip needs code of its own.
        near = range(
            math.ceil(max(wanted / 2, least / 1.5, shortest)), min(int(2 * wanted), extent // FEWEST_STRIPS) + 1
        )
        return min(near, key=lambda n: (extent % n > 0, n % VECTOR > 0, abs(math.log(n / wanted))), default=None)


def _work(cut: Cut, nodes: list[Node]) -> tuple[float, float]:
    parts = repeated = 0.0
    for node in nodes:
        for body in subfunctions(node.params):
            inner, trips = _work(cut, body.nodes), node.params.get("length") or 1
            parts, repeated = parts + trips * inner[0], repeated + trips * inner[1]
        if cut.axes(node):
            parts += bytes_of(node)
        elif bytes_of(node):
            repeated += bytes_of(node)
        if node.op.family == "contraction":
            repeated += sum(math.prod(x.shape) * x.dtype.itemsize for x in node.inputs if not cut.axes(x))
    return parts, repeated
