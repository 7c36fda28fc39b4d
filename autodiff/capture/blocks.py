"""Where pandas keeps its arrays: in the blocks of a manager, which a Series or a DataFrame has."""

from __future__ import annotations

from collections.abc import Iterator
from types import FunctionType

from autodiff.capture.origins import per_class
from gradients.traced import Array

_ROLES = {
    "Block": "block",
    "BaseBlockManager": "manager",
    "NDFrame": "frame",
    "NDFrameIndexerBase": "indexer",
    "Index": "labels",
    "ExtensionArray": "labels",
}


@per_class
def role_of(kind: type) -> str | None:
    """What an object of pandas is for. A "helper", such as a window or a grouping, may refer to a frame."""
    names = [base.__name__ for base in kind.__mro__ if str(base.__module__).partition(".")[0] == "pandas"]
    return next((_ROLES[name] for name in names if name in _ROLES), "helper") if names else None


def blocks_in(x: Array, depth: int = 2) -> Iterator[Array]:
    """The blocks that an object of pandas leads to. None stands for one still to be made, or a callback."""
    match role_of(type(x)):
        case "block":
            yield x
        case "manager":
            yield from getattr(x, "blocks", None) or [None] * (not getattr(x, "axes", None))
        case "frame":
            yield from blocks_in(vars(x)["_mgr"]) if "_mgr" in vars(x) else [None]
        case "indexer":
            yield from blocks_in(x.obj)
        case "helper" if depth:
            for part in getattr(x, "__dict__", {}).values():
                for item in part if type(part) is list and len(part) < 1000 else [part]:
                    yield from [None] if type(item) is FunctionType else blocks_in(item, depth - 1)
