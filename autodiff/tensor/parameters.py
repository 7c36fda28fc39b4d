"""Parameters as people hold them: the containers of `trees`, and also objects, with constants that ride along.

    Model(w=array, name="fit", layers=2)   ->   leaves [array]; rebuilt as Model(w=new, name="fit", layers=2)

An object is copied without running its code. Within it, parts that were one object stay one, and methods and closures
that led back to it lead to the copy. `trees` is for values that have to arrive as the very objects they are.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
import numbers
import re
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from enum import Enum
from types import CellType, FunctionType, MethodType, SimpleNamespace
from typing import Any

import numpy as np

from autodiff.tensor import trees
from autodiff.tensor.objects import attributes, holds_only_attributes, with_attributes
from autodiff.tensor.tensor import Tensor
from autodiff.tensor.trees import Rebuild
from gradients import Traced

Path = tuple[Hashable, ...]

attribute_reader: ContextVar[Callable[[object], dict[str, object]]] = ContextVar("attribute_reader", default=attributes)
"""How an object is opened. A tracer has to see those reads, as it sees the function's own."""

_NUMBERS = frozenset({np.ndarray, float, int, complex, np.float64, np.float32})
_NOT_MODELS = frozenset({"autodiff", "gradients", "numpy", "scipy", "sympy", *sys.stdlib_module_names}) - {"argparse"}
_WHOLE_NUMBER = re.compile(r"\b(u?int[p_\d]*|integer|Integral|bool_?)\b")
_FRACTION = re.compile(r"float|complex|Real\b|\bNumber\b|inexact")


def is_object(x: object) -> bool:
    """Whether `x` is taken apart by its attributes."""
    kind = type(x)
    if kind in _NUMBERS or issubclass(kind, (Traced, list, tuple, dict, type, Enum)):
        return False
    if hasattr(kind, "__dataclass_fields__") or kind is SimpleNamespace:
        return True
    is_model = kind.__module__.partition(".")[0] not in _NOT_MODELS
    return is_model and holds_only_attributes(kind) and not _is_array_like(kind)


def _is_array_like(kind: type) -> bool:
    return hasattr(kind, "__array__") or hasattr(kind, "toarray") or issubclass(kind, numbers.Number)


def is_constant(x: object) -> bool:
    """Whether `x` is neither numbers nor a holder of any: text, a function, a generator, `None`."""
    kind = type(x)
    if issubclass(kind, (np.ndarray, np.generic)):
        return x.dtype.kind in "SUTMm"  # type: ignore[attr-defined]
    if issubclass(kind, Enum):
        return True
    return not (issubclass(kind, (Traced, list, tuple, dict, range)) or _is_array_like(kind) or is_object(x))


def _kind_of(x: object) -> str:
    return np.dtype(type(x)).kind if type(x) in (bool, int, float, complex) else getattr(x, "dtype", np.dtype("O")).kind


def has_no_fraction(x: object) -> bool:
    return _kind_of(x) not in "fc"


@functools.lru_cache(256)
def _declared_whole(kind: type) -> frozenset[str]:
    """The attributes that the class or its `__init__` declares as integers or booleans, or as containers of those."""
    found: dict[str, object] = {}
    for owner in (kind.__init__, *reversed(kind.__mro__)):  # type: ignore[misc]
        with suppress(NameError, TypeError):
            found |= inspect.get_annotations(owner)
    texts = {name: str(annotation) for name, annotation in found.items()}
    return frozenset(name for name, text in texts.items() if _WHOLE_NUMBER.search(text) and not _FRACTION.search(text))


def _fields(thing: object) -> tuple[dict[str, object], Iterable[str]]:
    """An object's attributes, and the names of those that may hold parameters."""
    kind = type(thing)
    # What a cached property holds was computed from the old values.
    found = {
        name: x
        for name, x in attribute_reader.get()(thing).items()
        if not isinstance(getattr(kind, name, None), functools.cached_property)
    }
    if not dataclasses.is_dataclass(kind):
        return found, found
    names = [field.name for field in dataclasses.fields(kind) if hasattr(thing, field.name)]
    return found | {name: getattr(thing, name) for name in names if name not in found}, names


def parts_of(tree: object) -> dict[Any, Any] | None:
    """All that a container or an object holds, by key, position or name. None for anything else."""
    if is_object(tree):
        return _fields(tree)[0]
    branches = None if tree is None else trees.children(tree)
    return None if branches is None else dict(zip(tree if isinstance(tree, dict) else range(len(branches)), branches))


class Part:
    """A leaf. The subclasses are the other things that a structure is made of."""

    def build(self, leaves: Iterator[object], copies: list[object]) -> object:
        return next(leaves)

    def match(self, given: object) -> list[object]:
        return [given]


class Constant(Part):
    def __init__(self, value: object, places: dict[int, int]) -> None:
        self.value, self.places = value, places

    def build(self, leaves: Iterator[object], copies: list[object]) -> object:
        return self._redirected(self.value, copies) if self.places else self.value

    def _redirected(self, x: Any, copies: list[object], depth: int = 0) -> object:
        """`x`, leading to the copies where it led to the objects themselves."""
        if id(x) in self.places:
            return copies[self.places[id(x)]]
        if depth > 3:  # A function may close over itself.
            return x
        old: list[object] = []
        if type(x) is MethodType:
            old = [x.__self__]
        elif type(x) is functools.partial:
            old = [x.func, *x.args, *x.keywords.values()]
        elif type(x) is FunctionType:
            old = [*(x.__defaults__ or ()), *map(_contents, x.__closure__ or ())]
        new: list[Any] = [self._redirected(part, copies, depth + 1) for part in old]
        if all(a is b for a, b in zip(old, new)):
            return x
        if type(x) is MethodType:
            return MethodType(x.__func__, new[0])
        if type(x) is functools.partial:
            return functools.partial(new[0], *new[1 : 1 + len(x.args)], **dict(zip(x.keywords, new[1 + len(x.args) :])))
        count = len(x.__defaults__ or ())
        cells = [cell if a is b else CellType(b) for cell, a, b in zip(x.__closure__ or (), old[count:], new[count:])]
        function = FunctionType(x.__code__, x.__globals__, x.__name__, tuple(new[:count]), tuple(cells))
        function.__kwdefaults__ = x.__kwdefaults__
        return function

    def match(self, given: object) -> list[object]:
        return []


def _contents(cell: CellType) -> object:
    with suppress(ValueError):  # The variable has no value yet.
        return cell.cell_contents
    return None


class Container(Part):
    def __init__(self, tree: object, parts: dict[Any, Part]) -> None:
        self.parts, self.kind = parts, type(tree)
        self.hollow = trees.with_children(tree, [None] * len(parts))  # So that the leaves are not kept alive.

    def build(self, leaves: Iterator[object], copies: list[object]) -> object:
        return trees.with_children(self.hollow, [part.build(leaves, copies) for part in self.parts.values()])

    def match(self, given: object) -> list[object]:
        found = parts_of(given)
        if found is None:
            found = dict.fromkeys(self.parts, given)
        elif isinstance(given, (list, tuple)) and dataclasses.is_dataclass(self.kind) and len(found) == len(self.parts):
            found = dict(zip(self.parts, found.values()))
        needed = {key for key, part in self.parts.items() if not isinstance(part, Constant)}
        if not needed <= found.keys() or not (found.keys() <= self.parts.keys() or is_object(given)):
            raise ValueError(
                f"a {type(given).__name__} of {len(found)} does not match a {self.kind.__name__} of {len(self.parts)}"
            )
        return [leaf for key, part in self.parts.items() for leaf in part.match(found.get(key))]


class _Object(Container):
    def __init__(self, kind: type, place: int) -> None:
        self.parts, self.kind, self.place = {}, kind, place

    def build(self, leaves: Iterator[object], copies: list[object]) -> object:
        for name, part in self.parts.items():
            object.__setattr__(copies[self.place], name, part.build(leaves, copies))
        return copies[self.place]


class _Again(Constant):
    """An object that stands earlier in the structure."""

    def __init__(self, place: int) -> None:
        self.place = place

    def build(self, leaves: Iterator[object], copies: list[object]) -> object:
        return copies[self.place]


_LEAF = Part()


class Structure:
    """`tree` as its `leaves`, with their `paths`, and the way back. What is no container at the top is one leaf.

    A boolean attribute, or one that is declared `int`, is a constant if its value `rides`.
    """

    def __init__(self, tree: object, rides: Callable[[object], bool] = has_no_fraction) -> None:
        self.leaves: list[Any] = []
        self.paths: list[Path] = []
        self._rides, self._kinds = rides, list[type]()
        self._open: set[int] = set()
        self._root = self.leaf(tree, ()) if tree is not None and is_constant(tree) else self.walk(tree, (), None)

    def leaf(self, x: object, path: Path) -> Part:
        self.leaves.append(x)
        self.paths.append(path)
        return _LEAF

    def walk(self, x: object, path: Path, places: dict[int, int] | None) -> Part:
        """`places` numbers the objects within the outermost one around `x`, by their ids."""
        if type(x) in _NUMBERS and (type(x) is not np.ndarray or x.dtype.kind in "fc"):
            return self.leaf(x, path)
        if is_constant(x):
            return Constant(x, {} if places is None else places)
        if is_object(x):
            return self._object(x, path, {} if places is None else places)
        found = parts_of(x)
        if found is None:
            return self.leaf(x, path)
        kind: type = type(x)
        names = getattr(x, "_fields", ()) if isinstance(x, tuple) else ()
        whole = {at for at, name in enumerate(names) if name in _declared_whole(kind) and self._may_ride(found[at])}
        parts = {
            key: Constant(y, {}) if key in whole else self.walk(y, (*path, key), places) for key, y in found.items()
        }
        return Container(x, parts)

    def _may_ride(self, x: object) -> bool:
        return not is_object(x) and all(map(self._rides, trees.flatten(x)[0]))

    def _object(self, thing: object, path: Path, places: dict[int, int]) -> Part:
        kind: type = type(thing)
        # A dataclass is a value, like a tuple: two mentions of one are two sets of parameters.
        if id(thing) in places and (id(thing) in self._open or not dataclasses.is_dataclass(kind)):
            return _Again(places[id(thing)])
        made = _Object(kind, len(self._kinds))
        places[id(thing)] = made.place
        self._kinds.append(kind)
        self._open.add(id(thing))
        (found, names), whole = _fields(thing), _declared_whole(kind)
        for name in dict.fromkeys([*names, *found]):
            x = found[name]
            is_whole = name in whole or name.lstrip("_") in whole or _kind_of(x) == "b"
            if name not in names or (is_whole and self._may_ride(x)):
                made.parts[name] = Constant(x, places)
            else:
                made.parts[name] = self.walk(x, (*path, name), places)
        self._open.remove(id(thing))
        return made

    def rebuild(self, leaves: Iterable[object]) -> Any:
        """The same structure around as many new leaves."""
        return self._root.build(iter(leaves), [with_attributes(kind, {}) for kind in self._kinds])

    def match(self, given: object) -> list[object]:
        """What `given` holds at each leaf. A leaf or `None` there stands for the whole branch below it."""
        return self._root.match(given)


def _is_plain(tree: Any) -> bool:
    """Whether it has only built-in containers and numbers, so that nothing rides along."""
    kind = type(tree)
    if kind is list or kind is tuple or kind is dict:
        return all(map(_is_plain, tree.values() if kind is dict else tree))
    return kind is Tensor or (tree.dtype.kind in "biufc" if kind is np.ndarray else kind in _NUMBERS)


def flatten(
    tree: object, rides: Callable[[object], bool] = has_no_fraction, kind: type[Structure] = Structure
) -> tuple[list[Any], Rebuild]:
    """The leaves of `tree` in order, and a function that puts as many new leaves in their places."""
    if type(tree) in _NUMBERS or (isinstance(tree, Tensor) and tree.bundle() is None):
        return [tree], trees.only
    if _is_plain(tree):  # The common case, at a quarter of the cost.
        return trees.flatten(tree)
    structure = kind(tree, rides)
    leaves, structure.leaves = structure.leaves, []
    return leaves, structure.rebuild


def flatten_like(model: object, tree: object) -> list[Any]:
    """What `tree` holds at each leaf of `model`, which may be a `Structure`. It raises `ValueError` if they differ."""
    if type(model) in _NUMBERS:
        return [tree]
    return (model if isinstance(model, Structure) else Structure(model)).match(tree)


def map_leaves(function: Callable[[Any], object], tree: object) -> Any:
    leaves, rebuild = flatten(tree)
    return rebuild([function(x) for x in leaves])
