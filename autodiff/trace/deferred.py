"""Values that are worked out only if Python asks for them."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from autodiff.graph.function import OverAllowance, allowing
from autodiff.graph.leaves import GuardFailed
from autodiff.graph.stage import stage_function
from autodiff.runtime.plan import compile_function
from gradients import Op
from gradients.op import Params

_INTERPRETED = 20_000  # Ops on scalars, which take less time than compiling a small loop does.


class Deferred:
    """`function(*operands, **params)`, where operands may be deferred too. Once known, it lets go of them."""

    __slots__ = ("function", "operands", "params", "value", "in_c_order", "model", "example")

    def __init__(
        self, function: Callable[..., object], operands: Sequence[object], params: Params, in_c_order: bool = False
    ) -> None:
        self.function, self.params, self.in_c_order = function, params, in_c_order
        self.operands: Sequence[Any] | None = operands
        self.value: Any = None
        self.model: Any = None  # If any: what costs less to work out, and lies the same way in memory.
        self.example: Any = None  # Likewise for one example of a batch, which has no value to work out.

    def like(self, models: Sequence[object]) -> None:
        """Say that the value will be one of these."""
        self.in_c_order, self.model = all(map(is_in_c_order, models)), models[0]


def postponed(known: object) -> Deferred:
    """`known`, such that nothing that is made from it is worked out at once."""
    return known if type(known) is Deferred else Deferred(lambda x: x, (known,), {}, is_in_c_order(known))


def run_control(op: Op, *values: object, **params: object) -> object:
    """A loop or a branch on plain values. One that turns out to take NumPy long is compiled."""
    with suppress(OverAllowance), allowing(_INTERPRETED):
        return op.evaluate(*values, **params)
    arrays = [np.asarray(x)[()] for x in values]
    function, _ = stage_function(lambda *inputs: op(*inputs, **params), arrays)
    results = compile_function(function).call(*arrays)
    if type(results) is not tuple:
        raise GuardFailed
    return results


def is_in_c_order(known: Any) -> bool:
    """Whether no axis of `known` has a longer stride than one before it. False may mean that this is not known."""
    if type(known) is Deferred:
        return known.in_c_order
    strides = [
        abs(stride) for stride, size in zip(getattr(known, "strides", ()), np.shape(known)) if stride and size > 1
    ]
    return strides == sorted(strides, reverse=True)


def force(known: object) -> Any:
    """The value of `known`, if it is deferred. Chains are long, so this does not recurse."""
    if type(known) is not Deferred:
        return known
    pending = [known]
    while pending:
        top = pending[-1]
        if top.operands is None:
            pending.pop()
        elif waiting := [x for x in top.operands if type(x) is Deferred and x.operands is not None]:
            pending += waiting
        else:
            top.value = top.function(*[x.value if type(x) is Deferred else x for x in top.operands], **top.params)
            top.operands = None
    return known.value
