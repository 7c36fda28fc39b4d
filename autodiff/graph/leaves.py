"""The ops that give a graph its structure and compute nothing.

`constant(value=)`      An array, a NumPy scalar or a (weak) Python scalar. Zero strides mean a broadcast.
`placeholder()`         An input.
`output(node, index=)`  One result of an op that has several.
`guard(x, expected)`    Stops the run with `GuardFailed` unless `x` equals `expected` in every entry.
"""

import numpy as np

from gradients import Op, Spec
from gradients.families.batching import align


class GuardFailed(Exception):
    """The values of this run would have taken Python down another path than the one that was traced."""


def _check(x: object, expected: object) -> np.bool_:
    if not np.all((x == expected) | ((x != x) & (expected != expected))):
        raise GuardFailed
    return np.True_


class Structural(Op):
    family = "structural"


constant = Structural("constant", lambda *, value: value)
placeholder = Structural("placeholder", lambda: None)
output = Structural("output", lambda results, *, index: results[index])
guard: Op = Structural(
    "guard",
    _check,
    infer=lambda x, expected: Spec((), np.dtype(bool)),
    batch=lambda operands, mapped, size: np.broadcast_to(guard(*align(operands, mapped)), (size,)),
    differentiable=False,
)
