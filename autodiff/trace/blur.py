"""Values whose type the trace has had to guess.

`0 if x < 0 else y` is an int on one side and a float on the other, and one traced double stands for both. Few programs
can tell. One that might is traced again without such values.
"""

from typing import Any

import numpy as np

from autodiff.graph.node import Node, topological_order
from autodiff.tensor.tensor import unwrap
from autodiff.trace.numbers import NeedsRealNumbers

_NARROW = frozenset(map(np.dtype, (np.float16, np.float32, np.complex64)))


class Blur:
    def __init__(self) -> None:
        self.may_be_weak: set[Node] = set()  # Each stands for a Python number and for a NumPy one.
        self._may_be_integer: dict[Node, bool] = {}

    def note_integer(self, node: Node) -> None:
        """`node` holds doubles, where the program may have ints."""
        self._may_be_integer[node] = True

    def note_same(self, node: Node, outer: Any) -> None:
        """`node` stands for the tracer `outer`, within a loop or a branch."""
        if outer.node in self.may_be_weak:
            self.may_be_weak.add(node)
        if self._may_be_integer and node.dtype.kind == "f" and self.may_be_integer(outer):
            self.note_integer(node)

    def __bool__(self) -> bool:
        return bool(self.may_be_weak or self._may_be_integer)

    def may_be_integer(self, x: object) -> bool:
        node, known = getattr(unwrap(x), "node", None), self._may_be_integer
        if node is None or not known or node.dtype.kind != "f":
            return type(x) is int or type(x) is np.int64 or node is not None and node.dtype.kind in "iu"
        for part in topological_order([node], known):
            keeps = part.op.keeps_integers and all(known[operand] for operand in part.inputs)
            known[part] = keeps or part.dtype is not None and part.dtype.kind in "biu"
        return known[node]

    def require_float(self, x: Any) -> None:
        """The program is about to rely on the tensor `x` holding floats, if it holds them here."""
        if self._may_be_integer and x.dtype.kind == "f" and self.may_be_integer(x.root):
            raise NeedsRealNumbers

    def require_doubles(self, nodes: list[Node]) -> None:
        """A Python number takes on the precision of a narrow array, and a NumPy double widens it."""
        for node in nodes if self.may_be_weak else ():
            if not self.may_be_weak.isdisjoint(node.inputs):
                if any(x.dtype in _NARROW for x in node.inputs):
                    raise NeedsRealNumbers
                if not node.shape:
                    self.may_be_weak.add(node)
