"""What the table knows about values that are not arrays: a level, a shape, a dtype, and how to apply an op."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from gradients.op import Op

Array = Annotated[Any, "array"]
"""An ndarray, a NumPy scalar or a `Traced`. A composite's arguments with this annotation are converted to one."""

Operand = Annotated[Any, "operand"]
"""As `Array`, but a Python number stays one, so that it promotes weakly."""

Option = Annotated[Any, "option"]
"""An argument that selects what a function does. It arrives as Python's own values, as does an `int` or a `str`."""

Shape = tuple[int, ...]

new_level: Callable[[], int] = itertools.count(1).__next__
"""A level above all earlier ones, so that an inner transform always outranks the outer ones."""


class Spec(NamedTuple):
    """A shape and a dtype. A rule's operand with this annotation is not kept for the backward pass."""

    shape: Shape
    dtype: np.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Traced:
    """A value whose ops are intercepted. An op goes to the `apply` of its operand with the highest `level`."""

    __slots__ = ()

    if TYPE_CHECKING:
        level: Any
        shape: Any
        dtype: Any

        # Every subclass has ndarray's surface, from a layer that this package may not import.
        def __getattr__(self, name: str) -> Any: ...
        def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray: ...

    def apply(self, op: Op, operands: tuple[Any, ...], params: dict[str, Any]) -> Any:
        raise NotImplementedError

    def concrete(self) -> Any:
        """The NumPy value behind this one. Nothing is told that it was looked at: see `observe`."""
        raise NotImplementedError

    def observe(self) -> Any:
        """The NumPy value, for a discrete decision: a branch, a size, text. Under `jit` this becomes a guard."""
        return self.concrete()

    def assume(self, expected: bool) -> bool:
        """The truth of this flag. A value that is not computed yet may answer `expected`, and guard on it.

        A node of a graph has no guards, so it answers the opposite: the caller then takes its general route.
        """
        return bool(self.observe())

    def may_vary(self) -> bool:
        """Whether some derivative might be taken through this value."""
        return True

    def note_tie(self) -> None:
        """Say that Python is about to branch on an exact equality of this value, which holds."""

    def detached(self) -> Any:
        """This freshly made value, given a buffer of its own if it is a view of another's."""
        return self

    def strided_view(self, select: Callable[[np.ndarray], np.ndarray], read: Callable[[Any], Any]) -> Any:
        """`read(self)`, which a mutable value keeps as the live view that NumPy's `select` would give."""
        return read(self)


def shape_of(x: Any) -> Shape:
    return getattr(x, "shape", ())


def dtype_of(x: Any) -> np.dtype:
    return x.dtype if hasattr(x, "dtype") else np.dtype(type(x))


def spec_of(x: Any) -> Spec:
    return Spec(shape_of(x), dtype_of(x))


def is_complex(x: Any) -> bool:
    return dtype_of(x).kind == "c"


def may_vary(x: Any) -> bool:
    return isinstance(x, Traced) and x.may_vary()


def observe(x: Any) -> Any:
    return x.observe() if isinstance(x, Traced) else x


def fails(flag: Any) -> bool:
    """Whether a check that usually passes is known to fail. A node of a graph has no value to check, and so passes."""
    return not (flag.assume(True) or flag.assume(False)) if isinstance(flag, Traced) else not flag


def detached(x: Any) -> Any:
    """A fresh `x` that shares no memory, so that it neither sees nor hinders a write to what it was cut from."""
    if type(x) is np.ndarray:
        return x if x.base is None else x.copy("K")
    return x.detached() if isinstance(x, Traced) else x


def filled(spec: Any, value: Any) -> Any:
    """A read-only constant with the shape and dtype of `spec`. It takes no memory, and graphs see a broadcast."""
    shape, scalar = shape_of(spec), dtype_of(spec).type(value)
    return np.ndarray(shape, scalar.dtype, scalar, strides=(0,) * len(shape)) if shape else scalar


def zeros(spec: Any) -> Any:
    return filled(spec, 0)


def map_nested(function: Callable[[Any], Any], x: Any) -> Any:
    """Apply `function` to everything within the lists, tuples and dicts that NumPy's arguments and results use."""
    kind = type(x)
    if kind is list or kind is tuple:
        return kind([map_nested(function, item) for item in x])
    if kind is dict:
        return {name: map_nested(function, item) for name, item in x.items()}
    if issubclass(kind, tuple) and hasattr(kind, "_make"):
        return kind._make([map_nested(function, item) for item in x])  # type: ignore[attr-defined]
    return function(x)


def leaves_of(x: Any) -> list[Any]:
    """Everything that `map_nested` would reach."""
    found: list[Any] = []
    map_nested(found.append, x)
    return found


def traced_within(x: Any) -> list[Traced]:
    """The traced values in nested lists, tuples and dicts."""
    if isinstance(x, Traced):
        return [x]
    if isinstance(x, (list, tuple, dict)):
        return [found for item in (x.values() if isinstance(x, dict) else x) for found in traced_within(item)]
    return []


def is_active(*values: Any) -> bool:
    """Whether any of `values` is traced, as a handle on a plain array is not."""
    return any(not getattr(x, "passive", False) for x in traced_within(values))
