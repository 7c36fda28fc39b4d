"""Values that are worked out only if Python asks for them."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np


class Deferred:
    """`function(*operands, **params)`, where operands may be deferred too. Once known, it lets go of them."""

    __slots__ = ("function", "operands", "params", "value", "in_c_order")

    def __init__(
        self, function: Callable[..., Any], operands: Sequence[Any], params: dict[str, Any], in_c_order: bool = False
    ) -> None:
        self.function, self.params, self.in_c_order = function, params, in_c_order
        self.operands: Sequence[Any] | None = operands
        self.value: Any = None


def is_in_c_order(known: Any) -> bool:
    """Whether no axis of `known` has a longer stride than one before it. False may mean that this is not known."""
    if type(known) is Deferred:
        return known.in_c_order
    strides = [
        abs(stride) for stride, size in zip(getattr(known, "strides", ()), np.shape(known)) if stride and size > 1
    ]
    return strides == sorted(strides, reverse=True)


def force(known: Any) -> Any:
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
