"""`expm` and its Fréchet derivative in other ops: Taylor's series of a scaled matrix, then squarings.

A matrix that would need many squarings is left to SciPy, which finds how few will do when it is far from normal.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from autodiff.graph.control.fission import build_scan
from autodiff.graph.control.while_loop import repeat
from autodiff.graph.node import Node
from autodiff.graph.stage import stage_function
from gradients.traced import zeros

SERIES_NORM, LARGEST_NORM = 0.8, 200.0
# Three terms to a row, from the last. Below SERIES_NORM, the rest is under the rounding error, in the derivative too.
_SERIES = np.array([1 / math.factorial(power) for power in range(18)]).reshape(6, 3)[::-1]

Jet = list[Any]  # a matrix and, if it is wanted, its derivative


def is_exponential(node: Node) -> bool:
    return node.op.family == "matrix" and node.params.get("function") == "expm" and 0 not in node.shape


def _times(x: Jet, y: Jet) -> Jet:
    return [x[0] @ y[0], *(p @ y[0] + x[0] @ q for p, q in zip(x[1:], y[1:]))]


def exponential(*operands: Node) -> list[Node]:
    """Whether the result holds, and the result: of the first operand, or its derivative along the second."""
    dtype = np.result_type(*(x.dtype for x in operands))
    jet: Jet = [x.astype(np.result_type(dtype, float)) for x in operands]
    norm = np.max(np.sum(np.abs(jet[0]), -2, keepdims=True), -1, keepdims=True)
    is_moderate = norm <= LARGEST_NORM
    squarings = np.where(is_moderate, np.ceil(np.log2(np.maximum(norm / SERIES_NORM, 1))), 0)
    first = [x * np.exp2(-squarings) for x in jet]
    second = _times(first, first)
    third, eye = _times(second, first), np.eye(jet[0].shape[-1])

    def horner(*values: Node) -> Jet:
        *total, row = values
        value, *slope = (x + row[1] * p + row[2] * q for x, p, q in zip(_times(total, third), first, second))
        return [value + row[0] * eye, *slope]

    def square(left: Node, *total: Node) -> Jet:
        return [left - 1, *(np.where(left > 0, new, old) for new, old in zip(_times([*total], [*total]), total))]

    body, captured = stage_function(horner, [*third, _SERIES[0]])
    total = build_scan(body, [*map(zeros, third), _SERIES, *captured], len(third), 1, len(_SERIES))
    _, *total = repeat(lambda left, *_: np.any(left > 0), square, [squarings, *total])
    return [is_moderate.all(), total[-1].astype(dtype)]
