"""What is known about traced integers before they have values: their ranges, and their differences.

    for i in range(n):          # bounds(i) is (0, n - 1)
        x[2 * i : 2 * i + 3]    # difference(stop, start) is 3

Each is written as a linear form over atoms, which are the nodes that are no sum or multiple of others.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from autodiff.graph.leaves import constant
from autodiff.graph.node import Node
from autodiff.graph.rolling.passes import freeze

Bounds = tuple[float, float]
"""The least and the greatest value. Each is an int, or infinite."""
UNKNOWN: Bounds = (-math.inf, math.inf)
_DEEPEST = 64


class Form(NamedTuple):
    terms: dict[Node, int]
    offset: int = 0

    def plus(self, other: Form, times: int = 1) -> Form:
        terms = dict(self.terms)
        for atom, factor in other.terms.items():
            terms[atom] = terms.get(atom, 0) + times * factor
        return Form({atom: factor for atom, factor in terms.items() if factor}, self.offset + times * other.offset)


_ZERO = Form({})


def product(x: Bounds, y: Bounds) -> Bounds:
    corners = [a * b if a and b else 0 for a in x for b in y]
    return min(corners), max(corners)


def hull(x: Bounds, y: Bounds) -> Bounds:
    return min(x[0], y[0]), max(x[1], y[1])


def _quotient(x: Bounds, y: Bounds) -> Bounds:
    if y[0] < 1:
        return UNKNOWN
    low, high = (a if math.isinf(a) else a // y[0] for a in x)
    return (low, high) if y[0] == y[1] else (min(low, 0), max(high, 0))


_RANGES: dict[str, Callable[..., Bounds]] = {
    "multiply": product,
    "square": lambda x: (0, product(x, x)[1]),
    "floor_divide": _quotient,
    "remainder": lambda x, y: (0, y[1] - 1) if y[0] > 0 else UNKNOWN,
    "minimum": lambda x, y: (min(x[0], y[0]), min(x[1], y[1])),
    "maximum": lambda x, y: (max(x[0], y[0]), max(x[1], y[1])),
    "absolute": lambda x: (0, max(-x[0], x[1])),
    "bitwise_and": lambda x, y: (0, min(a[1] for a in (x, y) if a[0] >= 0)) if max(x[0], y[0]) >= 0 else UNKNOWN,
    "where": lambda _, x, y: hull(x, y),
    "gather": lambda x, *_: x,
    "astype": lambda x: x,
}


class Integers:
    """The facts of one trace. Arithmetic on int64 is taken not to overflow, which holds for Python's ints."""

    def __init__(self) -> None:
        self._forms: dict[Node, Form] = {}
        self._bounds: dict[Node, Bounds] = {}
        self._origins: dict[Node, Node] = {}
        self._atoms: dict[object, Node] = {}

    def note_same(self, node: Node, origin: Node) -> None:
        self._origins[node] = origin

    def define(self, node: Node, bounds: Bounds, base: Form = _ZERO) -> None:
        """`node` is `base` plus something within `bounds`."""
        self._forms[node], self._bounds[node] = base.plus(Form({node: 1})), bounds

    def form(self, node: Node, depth: int = 0) -> Form:
        if node not in self._forms:
            self._forms[node] = self._find_form(node, depth + 1) if depth < _DEEPEST else Form({node: 1})
        return self._forms[node]

    def _find_form(self, node: Node, depth: int) -> Form:
        if node in self._origins:
            return self.form(self._origins[node], depth)
        if node.dtype is None or node.dtype.kind not in "biu":
            return Form({node: 1})
        if node.op is constant and not node.shape:
            return Form({}, int(node.params["value"]))
        if node.op is constant and node.size:
            self._bounds[node] = int(node.params["value"].min()), int(node.params["value"].max())
        if node.op.name in ("argmax", "argmin") or node.op.name == "sum" and node.inputs[0].dtype == bool:
            self._bounds[node] = 0, node.inputs[0].size - (node.op.name != "sum")
        if node.dtype != np.int64 or node.op.name not in (*_RANGES, "add", "subtract", "negative"):
            return Form({node: 1})
        forms = [self.form(x, depth) for x in node.inputs]
        match node.op.name, forms:
            case "add" | "subtract", [x, y]:
                return x.plus(y, 1 if node.op.name == "add" else -1)
            case "negative", [x]:
                return _ZERO.plus(x, -1)
            case "multiply", [x, y] if not (x.terms and y.terms):
                return _ZERO.plus(x, y.offset) if x.terms else _ZERO.plus(y, x.offset)
            case "astype", [x] if node.inputs[0].dtype == np.int64:
                return x
        # An atom that is spelt out twice, as `ends[i]` may be, is one atom.
        spelling = (
            node.op,
            freeze(node.params),
            *((frozenset((id(x), n) for x, n in terms.items()), offset) for terms, offset in forms),
        )
        atom = self._atoms.setdefault(spelling, node)
        self._bounds.setdefault(atom, _RANGES[node.op.name](*map(self.bounds, forms)))
        return Form({atom: 1})

    def bounds(self, form: Form) -> Bounds:
        low: float = form.offset
        high: float = form.offset
        for atom, factor in form.terms.items():
            least, most = product(self._bounds.get(atom, (0, 1) if atom.dtype == bool else UNKNOWN), (factor, factor))
            low, high = low + least, high + most
        return low, high

    def define_either(self, node: Node, x: Form, y: Form) -> None:
        """`node` is one of `x` and `y`."""
        base = Form({atom: factor for atom, factor in x.terms.items() if y.terms.get(atom) == factor})
        self.define(node, hull(self.bounds(x.plus(base, -1)), self.bounds(y.plus(base, -1))), base)
