"""Values that are worked out only if Python asks for them."""

from collections.abc import Callable, Sequence
from typing import Any


class Deferred:
    """`function(*operands, **params)`, where operands may be deferred too. Once known, it lets go of them."""

    __slots__ = ("function", "operands", "params", "value")

    def __init__(self, function: Callable[..., Any], operands: Sequence[Any], params: dict[str, Any]) -> None:
        self.function, self.params = function, params
        self.operands: Sequence[Any] | None = operands
        self.value: Any = None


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
