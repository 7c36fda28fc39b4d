"""Parameters in other libraries' arrays. The leaves are their bare entries, and the way back restores their labels.

    {"p": Series([1., 2.], index=["a", "b"])}   ->   leaves [array([1., 2.])]

A new leaf of another shape, such as a block of a Jacobian, stays bare.
"""

from __future__ import annotations

import sys
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np

from autodiff.capture.holders import entries_of, is_holder, with_entries
from autodiff.capture.resolver import resolve
from autodiff.tensor import parameters
from autodiff.tensor.parameters import Container, Part, Path, Structure
from autodiff.tensor.tensor import Tensor
from autodiff.tensor.trees import Rebuild


def _is_dataset(x: object) -> bool:
    return type(x) is getattr(sys.modules.get("xarray"), "Dataset", None)


def _labels(holder: Any) -> list[object]:
    """What says which entry is which, and in what unit."""
    indexes = getattr(holder, "axes", None) or getattr(holder, "indexes", {}).values()
    units = getattr(holder, "unit", None) or getattr(type(holder), "units", None) and holder.units
    return [getattr(holder, "dims", None), [list(index) for index in indexes], str(units)]


class _Holder(Part):
    def __init__(self, holder: object, shape: tuple[int, ...]) -> None:
        self.holder, self.shape = holder, shape

    def build(self, leaves: Iterator[object], copies: list[object]) -> object:
        leaf = next(leaves)
        fits = isinstance(leaf, np.ndarray | np.generic | Tensor) and leaf.shape == self.shape
        return with_entries(self.holder, leaf) if fits else leaf

    def match(self, given: object) -> list[object]:
        if is_holder(given) and _labels(given) != _labels(self.holder):
            raise ValueError(f"a {type(given).__name__} has other labels or units than the one that it belongs to")
        return [entries_of(given) if is_holder(given) else given]


class _Dataset(Container):
    def __init__(self, dataset: Any, parts: dict[Any, Part]) -> None:
        self.dataset, self.parts, self.kind = dataset, parts, type(dataset)

    def build(self, leaves: Iterator[object], copies: list[object]) -> object:
        built = {name: part.build(leaves, copies) for name, part in self.parts.items()}
        if not all(map(is_holder, built.values())):
            return built
        return resolve(self.dataset.copy)(deep=False, data={name: entries_of(x) for name, x in built.items()})

    def match(self, given: object) -> list[object]:
        return super().match(_variables(given) if _is_dataset(given) else given)


def _variables(dataset: Any) -> dict[Hashable, object]:
    return {name: resolve(dataset.__getitem__)(name) for name in dataset.data_vars}


class LabelledStructure(Structure):
    def walk(self, x: object, path: Path, places: dict[int, int] | None) -> Part:
        if _is_dataset(x):
            return _Dataset(x, {name: self._variable(y, (*path, name)) for name, y in _variables(x).items()})
        if not is_holder(x) or type(x) is np.memmap:
            return super().walk(x, path, places)
        self.leaf(entries := entries_of(x), path)
        return _Holder(x, np.shape(entries))

    def _variable(self, array: Any, path: Path) -> Part:
        return self.walk(array, path, None) if array.dtype.kind in "iufc" else parameters.Constant(array, {})


def flatten(tree: object) -> tuple[list[Any], Rebuild]:
    """As `parameters.flatten`."""
    return parameters.flatten(tree, kind=LabelledStructure)


def flatten_result(tree: object) -> tuple[list[Any], Rebuild]:
    """The leaves of a function's result, whose derivatives have no labels. A Dataset counts as a dict."""
    leaves, rebuild = parameters.flatten(tree)
    if any(map(_is_dataset, leaves)):
        return parameters.flatten(rebuild([_variables(x) if _is_dataset(x) else x for x in leaves]))
    return leaves, rebuild
