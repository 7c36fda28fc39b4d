"""The one order in which results are combined: neighbours in pairs, then pairs of those, and so on.

It depends on the number of terms alone, so neither the device nor who finished first can change a bit. Combining
aligned groups of a power of two, and then their results, gives this same tree.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from autodiff.parallel.errors import DeviceError
from autodiff.tensor.parameters import Structure
from autodiff.tensor.trees import flatten
from autodiff.transforms.derivatives import Gradient, HessianProduct
from autodiff.transforms.transformed import Transformed
from gradients.traced import shape_of


def pairwise(combine: Callable[[Any, Any], Any], terms: Sequence[object]) -> Any:
    while len(terms) > 1:
        terms = [*map(combine, terms[::2], terms[1::2]), *terms[len(terms) // 2 * 2 :]]
    return terms[0]


def outline(x: object, branches: list[Any] | None) -> Any:
    """What two containers have to agree in, given the branches of one. `None` for a leaf."""
    return None if branches is None else (type(x), set(x) if isinstance(x, dict) else len(branches))


def _structure(result: object, of_gradients: bool) -> Structure:
    """An integer field is a constant in a gradient. In any other result it is a count, to be added."""
    return Structure(result) if of_gradients else Structure(result, rides=lambda _: False)


def _add(x: object, y: object, of_gradients: bool) -> object:
    structure = _structure(x, of_gradients)
    if set(structure.paths) != set(_structure(y, of_gradients).paths):
        raise _mismatch("they differ in structure")
    if _texts(x) != _texts(y):
        raise _mismatch("they hold different text")
    return structure.rebuild([_add_leaves(a, b) for a, b in zip(structure.leaves, structure.match(y))])


def _texts(result: object) -> list[str]:
    return sorted(x for x in flatten(result)[0] if isinstance(x, str))


def _add_leaves(x: Any, y: Any) -> Any:
    if getattr(x, "dtype", np.dtype(float if hasattr(x, "shape") else type(x))).kind not in "iufc":
        raise _mismatch(f"they hold a {x.__class__.__name__}")
    if shape_of(x) != shape_of(y):
        raise _mismatch(f"one has shape {shape_of(x)} where another has {shape_of(y)}")
    return x + y


def _mismatch(why: str) -> DeviceError:
    return DeviceError(
        f"The shards' results cannot be added: {why}.",
        "return only numbers that add up over shards, in the same containers and shapes for each.",
    )


def add_results(*results: object, of_gradients: bool = False) -> Any:
    """The sum, leaf by leaf, of containers of arrays."""
    return pairwise(lambda x, y: _add(x, y, of_gradients), results)


class ShardTask(NamedTuple):
    """What `data_parallel` does with each shard, and with the sum."""

    function: Callable[..., Any]
    compiled: bool
    average: bool

    @property
    def gives_gradients(self) -> bool:
        function = self.function
        while isinstance(function, Transformed) and not isinstance(function, Gradient | HessianProduct):
            function = function.function
        return isinstance(function, Transformed)

    def term(self, result: object, shard: object) -> object:
        """For an average, the result weighted by the shard's rows, and that weight."""
        if not self.average:
            return result
        rows = next((x.shape[0] for x in flatten(shard)[0] if shape_of(x)), 1)
        return self._scaled(result, lambda x: x * rows), rows

    def finish(self, total: Any) -> Any:
        return self._scaled(total[0], lambda x: x / total[1]) if self.average else total

    def _scaled(self, result: object, scale: Callable[[Any], object]) -> object:
        structure = _structure(result, self.gives_gradients)
        return structure.rebuild(map(scale, structure.leaves))
