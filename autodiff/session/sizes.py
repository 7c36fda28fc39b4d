"""What `x.shape[0]` is while that size is unknown: a Python number that is worked out once the feeds are known."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from autodiff.graph.node import Node, UnknownShapeError
from autodiff.tensor.value import Value
from gradients import Entry, Op
from gradients.arrays import PYTHON_NUMBERS

Sized = Mapping[Node, Node]
"""For each node of unknown shape, one that stands for it and whose shape is known."""


class Size(Value):
    """`compute(sized)` is the number, which depends on the shapes of `nodes`. It equals `None`, and prints as that.

    Arithmetic with Python numbers gives another size, so it can serve in a new shape or a slice. Anything else is
    a pending node of the graph.
    """

    __slots__ = ("compute", "dtype", "nodes")
    level, shape = sys.maxsize + 1, ()

    def __init__(self, nodes: Sequence[Node], compute: Callable[[Sized], Any], dtype: Any = int) -> None:
        self.nodes, self.compute, self.dtype = nodes, compute, np.dtype(dtype)

    def apply(self, op: Op, operands: Sequence[Any], params: dict[str, Any]) -> Any:
        if op.family != "elementwise" or params or not all(type(x) in (Size, int, float) for x in operands):
            return self.nodes[0].apply(op, operands, params)

        def compute(sized: Sized) -> Any:
            number = op.operator(*[resolved(sized, x) for x in operands])
            return number if type(number) in PYTHON_NUMBERS else number.item()

        numbers = [x.dtype.type(1).item() if type(x) is Size else x for x in operands]
        return Size(nodes_behind(operands), compute, op.infer(*numbers).dtype)

    def call_known(self, entry: Entry, args: Any, kwargs: dict[str, Any]) -> Any:
        return self.nodes[0].call_known(entry, args, kwargs)

    def concrete(self) -> NoReturn:
        raise UnknownShapeError(
            f"Python needs a size of {self.nodes[0]!r} as a number, but that is known only once it is fed.",
            "give the placeholder that size. Or use np.zeros_like(x) for a new array, and scan to loop over rows.",
        )

    def __eq__(self, other: Any) -> Any:
        return True if other is None or other is self else Value.__eq__(self, other)

    def __ne__(self, other: Any) -> Any:
        return False if other is None or other is self else Value.__ne__(self, other)

    def __hash__(self) -> int:
        return hash(None)

    def __repr__(self) -> str:
        return "None"


def shape_with_sizes(node: Node) -> tuple[Any, ...]:
    def along(axis: int, sized: Sized) -> int:
        return sized[node].shape[axis]

    return tuple(Size([node], functools.partial(along, at)) if n is None else n for at, n in enumerate(node.shape))


def _parts(x: Any) -> Sequence[Any]:
    return (x.start, x.stop, x.step) if type(x) is slice else (x,)


def nodes_behind(arguments: Sequence[Any]) -> list[Node]:
    """The nodes whose shapes the sizes among `arguments` depend on."""
    return [node for x in arguments for part in _parts(x) if type(part) is Size for node in part.nodes]


def resolved(sized: Sized, x: Any) -> Any:
    """An argument with numbers in place of its sizes."""
    if type(x) is slice:
        return slice(*[resolved(sized, part) for part in _parts(x)])
    return x.compute(sized) if type(x) is Size else x
