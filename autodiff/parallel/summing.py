"""The one order in which results are combined: neighbours in pairs, then pairs of those, and so on.

It depends on the number of terms alone, so neither the device nor who finished first can change a bit. Combining
aligned groups of a power of two, and then their results, gives this same tree.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from autodiff.parallel.errors import DeviceError
from autodiff.tensor.trees import children, with_children
from gradients.traced import dtype_of, shape_of


def pairwise(combine: Callable[[Any, Any], Any], terms: Sequence[Any]) -> Any:
    while len(terms) > 1:
        terms = [*map(combine, terms[::2], terms[1::2]), *terms[len(terms) // 2 * 2 :]]
    return terms[0]


def outline(x: Any, branches: list[Any] | None) -> Any:
    """What two containers have to agree in, given the branches of one. `None` for a leaf."""
    return None if branches is None else (type(x), set(x) if isinstance(x, dict) else len(branches))


def _add(x: Any, y: Any) -> Any:
    ours, theirs = children(x), children(y)
    if outline(x, ours) != outline(y, theirs):
        raise _mismatch("they differ in structure")
    if ours is not None:
        return with_children(x, list(map(_add, ours, [y[key] for key in x] if isinstance(x, dict) else theirs or [])))
    if dtype_of(x).kind not in "iufc":
        raise _mismatch(f"they hold a {x.__class__.__name__}")
    if shape_of(x) != shape_of(y):
        raise _mismatch(f"one has shape {shape_of(x)} where another has {shape_of(y)}")
    return x + y


def _mismatch(why: str) -> DeviceError:
    return DeviceError(
        f"The shards' results cannot be added: {why}.",
        "return only numbers that add up over shards, in the same containers and shapes for each.",
    )


def add_results(*results: Any) -> Any:
    """The sum, leaf by leaf, of containers of arrays."""
    return pairwise(_add, results)
