"""Nested lists, tuples, dicts and dataclasses, taken apart into leaves and put together again.

optree would take dataclasses and dict subclasses for leaves, and sort keys; users' parameters come in all of these.
"""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from autodiff.tensor.tensor import Tensor, unwrap, wrap
from gradients import Traced

T = TypeVar("T")
Rebuild = Callable[[Iterable[Any]], Any]


def children(tree: Any) -> list[Any] | None:
    """The branches of a container, or None for a leaf. `None` is a container with no branches."""
    kind = type(tree)
    if issubclass(kind, (list, tuple)):
        return list(tree)
    if issubclass(kind, dict):
        return list(tree.values())
    if issubclass(kind, Tensor) and (bundle := tree.bundle()) is not None:
        return [wrap(x) if isinstance(x, Traced) else x for x in bundle.parts]
    if hasattr(kind, "__dataclass_fields__"):
        return [getattr(tree, field.name) for field in dataclasses.fields(tree)]
    return [] if tree is None else None


def with_children(tree: Any, branches: Sequence[object]) -> Any:
    """A container like `tree` that holds `branches`. A dataclass's `__init__` is not run again."""
    kind: type = type(tree)
    if kind is list or kind is tuple or tree is None:
        return None if tree is None else kind(branches)
    if issubclass(kind, tuple):
        return tuple.__new__(kind, branches)
    if issubclass(kind, Tensor):
        return Tensor(tree.bundle().with_parts(map(unwrap, branches)))
    twin = copy.copy(tree)
    if issubclass(kind, list):
        twin[:] = branches
    elif issubclass(kind, dict):
        for key, branch in zip(tree, branches):
            twin[key] = branch
    else:
        for field, branch in zip(dataclasses.fields(tree), branches):
            object.__setattr__(twin, field.name, branch)
    return twin


def _builder(tree: object, leaves: list[object]) -> Callable[[Iterator[object]], object]:
    branches = children(tree)
    if branches is None:
        leaves.append(tree)
        return next
    builders = [_builder(branch, leaves) for branch in branches]
    hollow = with_children(tree, [None] * len(branches))  # So that the leaves are not kept alive.
    return lambda supply: with_children(hollow, [build(supply) for build in builders])


def only(leaves: Iterable[T]) -> T:
    return next(iter(leaves))


def flatten(tree: object) -> tuple[list[Any], Rebuild]:
    """The leaves of `tree` in order, and a function that puts as many new leaves in their places."""
    if type(tree) is np.ndarray or (isinstance(tree, Tensor) and tree.bundle() is None):
        return [tree], only
    leaves: list[object] = []
    build = _builder(tree, leaves)
    return leaves, lambda new: build(iter(new))


def map_leaves(function: Callable[[Any], object], tree: object) -> Any:
    branches = children(tree)
    if branches is None:
        return function(tree)
    return with_children(tree, [map_leaves(function, branch) for branch in branches])


def flatten_like(model: object, tree: object) -> list[Any]:
    """What `tree` holds at each leaf of `model`. A leaf or `None` in `tree` stands for the whole branch below it."""
    branches = children(model)
    if branches is None:
        return [tree]
    given = children(tree) if tree is not None else None
    if given is None:
        given = [tree] * len(branches)
    elif isinstance(model, dict) and isinstance(tree, dict) and model.keys() == tree.keys():
        given = [tree[key] for key in model]
    elif len(given) != len(branches) or isinstance(model, dict) or isinstance(tree, dict):
        raise ValueError(
            f"a {type(tree).__name__} of {len(given)} does not match a {type(model).__name__} of {len(branches)}"
        )
    return [leaf for branch, part in zip(branches, given) for leaf in flatten_like(branch, part)]
