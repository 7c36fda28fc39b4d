"""What arithmetic between pandas data and a differentiated value gives: a tensor that keeps its labels.

A bare tensor would not do, because pandas skips NaN, divides a variance by n - 1 and sums a table by columns. Whatever
is not spelt out here is refused, and so are operands whose labels differ.
"""

import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from autodiff.capture.resolver import resolve
from autodiff.tensor import escapes
from autodiff.tensor.value import ARITHMETIC, COMPARISONS
from gradients import Traced, UnsupportedError
from gradients.traced import map_nested

_FIX = "take the columns out as arrays first, with .to_numpy()."
_SELECTIONS = frozenset({"T", "head", "iloc", "loc", "squeeze", "tail", "transpose"})
_REDUCTIONS = frozenset({"max", "mean", "median", "min", "prod", "std", "sum", "var"})


def _refusal(cause: str) -> UnsupportedError:
    return escapes.remember(UnsupportedError(cause, _FIX))


class Labelled:
    """A Series or a DataFrame whose `values` are a tensor, and whose `axes` are pandas' own."""

    __slots__ = ("axes", "values")
    __pandas_priority__ = 5000
    __array_ufunc__ = None

    def __init__(self, values: Any, axes: list[Any]) -> None:
        self.values, self.axes = values, axes

    index = property(lambda self: self.axes[0])
    shape = property(lambda self: self.values.shape)
    ndim = property(lambda self: self.values.ndim)
    size = property(lambda self: self.values.size)

    def __len__(self) -> int:
        return len(self.values)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.values if self.ndim == 1 else self.axes[1])

    def __bool__(self) -> bool:
        raise ValueError("The truth value of a Series or DataFrame is ambiguous.")

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.values, dtype)

    def to_numpy(self, dtype: Any = None, copy: bool = False) -> Any:
        return self.values.astype(dtype or self.values.dtype)

    def __neg__(self) -> Any:
        return Labelled(-self.values, self.axes)

    def abs(self) -> Any:
        return Labelled(np.abs(self.values), self.axes)

    __abs__ = abs

    def pow(self, other: Any) -> Any:
        return self**other

    def dot(self, other: Any) -> Any:
        return self @ other

    def clip(self, lower: Any = None, upper: Any = None) -> Any:
        return _elementwise(np.clip, (self, lower, upper))

    def cumsum(self, axis: int = 0) -> Any:
        return Labelled(np.where(np.isnan(self.values), np.nan, np.nancumsum(self.values, axis)), self.axes)

    def _reduce(self, name: str, axis: int | None = 0, *, skipna: bool = True, **options: Any) -> Any:
        options = {"ddof": 1} | options if name in ("std", "var") else options
        reduced = getattr(np, "nan" * skipna + name)(self.values, axis=axis, **options)
        return reduced if axis is None or self.ndim == 1 else Labelled(reduced, [self.axes[1 - axis]])

    def _positions(self) -> Any:
        """pandas' own object with these labels, holding each entry's place, so that pandas can do the selecting."""
        return with_labels(np.arange(self.size).reshape(self.shape), self.axes)

    def __getitem__(self, key: Any) -> Any:
        return _selected(self.values, self._positions()[key])

    def __setitem__(self, key: Any, value: Any) -> None:
        raise _refusal("A pandas object that depends on a differentiated value cannot be written to.")

    def __getattr__(self, name: str) -> Any:
        if name in _REDUCTIONS:
            return lambda *args, **kwargs: self._reduce(name, *args, **kwargs)
        if name in _SELECTIONS or (self.ndim == 2 and name in self.axes[1]):
            return _selected(self.values, getattr(self._positions(), name))
        if name.startswith("_") or not hasattr(self._positions(), name):
            raise AttributeError(name)
        raise _refusal(f"pandas' .{name} cannot be followed on data that depends on a differentiated value.")


class _Selector:
    """`.loc`, `.iloc` or a selecting method."""

    def __init__(self, values: Any, select: Any) -> None:
        self.values, self.select = values, select

    def __getitem__(self, key: Any) -> Any:
        return _selected(self.values, self.select[key])

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _selected(self.values, self.select(*args, **kwargs))


def _selected(values: Any, positions: Any) -> Any:
    if callable(positions):
        return _Selector(values, positions)
    if np.asarray(positions).dtype.kind != "i":
        raise _refusal("This selection from a pandas object leaves gaps, and the object holds differentiated values.")
    picked = values.reshape(-1)[np.asarray(positions)]
    return Labelled(picked, positions.axes) if hasattr(positions, "axes") else picked


def with_labels(values: Any, axes: list[Any]) -> Any:
    pandas = sys.modules["pandas"]
    if not axes:
        return values
    if isinstance(values, Traced) and values.dtype.kind in "fc":
        return Labelled(values, axes)
    return (pandas.Series if len(axes) == 1 else pandas.DataFrame)(np.asarray(values), *axes)


def _axes(x: Any) -> list[Any]:
    return x.axes if type(x) is Labelled or (_is_pandas(x) and hasattr(x, "axes")) else []


def _is_pandas(x: Any) -> bool:
    return str(type(x).__module__).startswith("pandas") and hasattr(x, "__array__")


def strip_labels(x: Any) -> Any:
    return x.values if type(x) is Labelled else x


def _bare(x: Any) -> Any:
    return np.asarray(x) if _is_pandas(x) else strip_labels(x)


def _require_same(first: Any, second: Any) -> None:
    if not first.equals(second):
        raise _refusal("pandas objects with different labels met a differentiated value, and would need aligning.")


def _elementwise(function: Any, operands: tuple[Any, ...], **kwargs: Any) -> Any:
    axes = max(map(_axes, operands), key=len)
    for x in operands:
        for own, common in zip(reversed(_axes(x)), reversed(axes)):
            _require_same(own, common)
    return with_labels(resolve(function)(*map(_bare, operands), **kwargs), axes)


def binary(function: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
    if function not in (operator.matmul, np.matmul):
        return _elementwise(function, (left, right))
    first, second = _axes(left), _axes(right)
    if first and second:
        _require_same(first[-1], second[0])
    product = _bare(left) @ _bare(right)
    axes = first[:-1] + second[1:] if first else []
    if first and len(axes) < product.ndim:
        axes.append(sys.modules["pandas"].RangeIndex(product.shape[-1]))
    return with_labels(product, axes if len(first) == 2 or second else [])


def call_function(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A function of NumPy's or SciPy's on labelled and differentiated arguments."""
    name = getattr(function, "__name__", "")
    if function is np.matmul:
        return binary(function, *args)
    if (type(function) is np.ufunc and function.nout == 1) or function in (np.clip, np.round):
        return _elementwise(function, args, **kwargs)
    if args and type(args[0]) is Labelled and function is getattr(np, name, None):
        # NumPy hands these to pandas' methods, with its own defaults.
        if name == "cumsum":
            return args[0].cumsum(*args[1:], **kwargs)
        if name in _REDUCTIONS - {"median"}:
            defaults: dict[str, Any] = {"ddof": 0} if name in ("std", "var") else {}
            if args[0].ndim == 2 and len(args) == 1 and "axis" not in kwargs:
                raise _refusal(f"What numpy.{name} of a DataFrame means without an axis depends on pandas' version.")
            return args[0]._reduce(name, *args[1:], **defaults | kwargs)
    return resolve(function)(*map_nested(_bare, args), **map_nested(_bare, kwargs))


def _operator(function: Any, reflected: bool) -> Callable[[Any, Any], Any]:
    return lambda self, other: binary(function, other, self) if reflected else binary(function, self, other)


for _name in ARITHMETIC:
    setattr(Labelled, f"__r{_name}__", _operator(getattr(operator, f"__{_name}__"), True))
for _name in ARITHMETIC | COMPARISONS:
    setattr(Labelled, f"__{_name}__", _operator(getattr(operator, f"__{_name}__"), False))
