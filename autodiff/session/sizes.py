"""What `x.shape[0]` is while that size is unknown: a Python number that is worked out once the feeds are known."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from autodiff.graph.node import Node, UnknownShapeError
from autodiff.tensor.value import Value
from gradients import Entry, Op
from gradients.arrays import PYTHON_NUMBERS

Counterparts = Mapping[Node, Node]


class Size(Value):
    """`op` on sizes and Python numbers, which depends on the shapes of `nodes`. It equals `None`, and prints as that.

    Arithmetic with Python numbers gives another size, so it can serve in a new shape or a slice. Anything else is
    a pending node of the graph.
    """

    __slots__ = ("dtype", "nodes", "op", "operands")
    level, shape = sys.maxsize + 1, ()
    op: Op
    operands: Sequence[Size | float]
    nodes: Sequence[Node]

    @staticmethod
    def of(op: Op, operands: Sequence[Size | float]) -> Size:
        size = Size()
        size.op, size.operands, size.nodes = op, operands, nodes_behind(operands)
        size.dtype = op.infer(*[x.dtype.type(1).item() if isinstance(x, Size) else x for x in operands]).dtype
        return size

    def number(self, sized: Counterparts) -> float:
        """`sized` has, for each of `nodes`, one that stands for it and whose shape is known."""
        number = self.op.operator(*[resolved(sized, x) for x in self.operands])
        return number if type(number) in PYTHON_NUMBERS else number.item()

    def moved(self, new: Counterparts) -> Size:
        return Size.of(self.op, [moved(new, x) for x in self.operands])

    def apply(self, op: Op, operands: Sequence[Any], params: dict[str, Any]) -> Any:
        is_arithmetic = all(isinstance(x, Size) or type(x) in (int, float) for x in operands)
        if op.family != "elementwise" or params or not is_arithmetic:
            return self.nodes[0].apply(op, operands, params)
        return Size.of(op, operands)

    def call_known(self, entry: Entry, args: Sequence[object], kwargs: dict[str, Any]) -> Any:
        return self.nodes[0].call_known(entry, args, kwargs)

    def concrete(self) -> NoReturn:
        raise UnknownShapeError(
            f"Python needs a size of {self.nodes[0]!r} as a number, but that is known only once it is fed.",
            "give the placeholder that size. Or use np.zeros_like(x) for a new array, and scan to loop over rows.",
        )

    def __eq__(self, other: object) -> Any:
        return True if other is None or other is self else Value.__eq__(self, other)

    def __ne__(self, other: object) -> Any:
        return False if other is None or other is self else Value.__ne__(self, other)

    def __hash__(self) -> int:
        return hash(None)

    def __repr__(self) -> str:
        return "None"


class SizeOf(Size):
    """The size of `node` along `axis`."""

    __slots__ = ("axis", "node")

    def __init__(self, node: Node, axis: int) -> None:
        self.node, self.axis, self.nodes, self.dtype = node, axis, [node], np.dtype(int)

    def number(self, sized: Counterparts) -> int:
        return sized[self.node].shape[self.axis]

    def moved(self, new: Counterparts) -> Size:
        return SizeOf(new[self.node], self.axis)


def shape_with_sizes(node: Node) -> tuple[int | Size, ...]:
    return tuple(SizeOf(node, at) if size is None else size for at, size in enumerate(node.shape))


def _parts(x: object) -> Sequence[object]:
    return (x.start, x.stop, x.step) if type(x) is slice else (x,)


def nodes_behind(arguments: Sequence[object]) -> list[Node]:
    """The nodes whose shapes the sizes among `arguments` depend on."""
    return [node for x in arguments for part in _parts(x) if isinstance(part, Size) for node in part.nodes]


def resolved(sized: Counterparts, x: object) -> Any:
    """An argument with numbers in place of its sizes."""
    if type(x) is slice:
        return slice(*[resolved(sized, part) for part in _parts(x)])
    return x.number(sized) if isinstance(x, Size) else x


def moved(new: Counterparts, x: object) -> Any:
    """An argument whose sizes are those of the `new` nodes."""
    if type(x) is slice:
        return slice(*[moved(new, part) for part in _parts(x)])
    return x.moved(new) if isinstance(x, Size) else x
