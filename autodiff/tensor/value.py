"""The surface of an ndarray, spelt out once for every traced value.

A `Value` is not an ndarray and has no buffer, so NumPy reaches its data only through the methods here. Every way out
is either `observe` (discrete: it carries no gradient) or `escape` (an error while a gradient could be lost).
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import ModuleType
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from autodiff.tensor import dispatch
from autodiff.tensor.operator_types import WithOperators
from autodiff.tensor.signatures import Function, Named, Numeric, ShapeLike
from gradients import Entry, Op, Traced, UnsupportedError
from gradients.arrays import PYTHON_NUMBERS, as_array
from gradients.base import arithmetic, creation, selection, shapes
from gradients.base.indexing import gather, getitem, split_key
from gradients.keys import Key
from gradients.op import is_inexact
from gradients.registry import UFUNC_OPS
from gradients.traced import detached

PLAIN = PYTHON_NUMBERS | {np.ndarray, np.float64, np.float32, np.complex128, np.complex64, np.int64, np.bool_}


def foreign_operand(other: object) -> Any:
    """`other` as an operand, or NotImplemented for an object that may have its own reflected operator."""
    if isinstance(other, (Traced, list, tuple, range, np.generic, int, float, complex)):
        return as_array(other)
    return as_array(other) if hasattr(other, "__array__") and not has_own_arithmetic(other) else NotImplemented


def has_own_arithmetic(x: Any) -> bool:
    """Whether `x` is another library's array, whose labels, units or mask an op on its entries would drop."""
    kind = type(x)
    if issubclass(kind, (Traced, np.generic)) or kind in (np.ndarray, np.memmap, np.recarray):
        return False
    return hasattr(kind, "__array_ufunc__") or (hasattr(kind, "__array_priority__") and x.__array_priority__ > 0)


class Value(WithOperators):
    """An immutable traced value. A subclass gives `level`, `shape`, `dtype` and `apply`."""

    __slots__ = ()
    __array_priority__ = 100.0
    __pandas_priority__ = 5000  # Above DataFrame's, so that an operator which is not followed comes to us first.

    is_padded = False
    """Whether some of its lengths are traced. It then knows `ndim`, but asking for its `shape` fixes them."""

    def concrete(self) -> Any:
        raise UnsupportedError(
            f"Python asked for the number in a {type(self).__name__}, which has none yet.",
            "use np.where or ad.cond in place of a branch, and ad.while_loop in place of a loop on values.",
        )

    def escape(self, how: str) -> Any:
        """The NumPy value, for a use that no trace can follow. `how` completes "the value was ..."."""
        return self.observe()

    def observe_coarsely(self, coarsen: Callable[[np.ndarray], object]) -> Any:
        """As `observe`, for a caller that needs only `coarsen(self)`, and will take either. `jit` guards no more."""
        return self.observe()

    def as_strong(self) -> Any:
        """This value with a dtype of its own, if it stands for a Python float."""
        return self

    def pick_from(self, x: Numeric) -> Numeric:
        """`x[self]`, for a mask over its leading axes. `jit` puts off counting it."""
        return getitem(x, self)

    def spread(self, mask: Value) -> Value | None:
        """An array `x` for which this is `x[mask]`, if one is at hand."""
        return None

    def is_like(self, other: object) -> bool:
        """Whether `other` is known to have this shape and dtype, where asking for the shape would count a mask."""
        return False

    def adopt(self, fresh: np.ndarray) -> Numeric:
        """A plain array that was made after this value, in a form that values like this one can be written into."""
        return fresh

    # Shorter routes than `apply` for the commonest calls; the tape overrides them.

    def unary(self, op: Op) -> object:
        return self.apply(op, (self,), {})

    def binary(self, op: Op, x: object, y: object) -> object:
        """`op(x, y)`, where `self` is one of the two."""
        return op(x, y)

    def picked(self, key: Key) -> Any:
        """`self[key]`, for a key of `gather` with no index operands."""
        return self.apply(gather, (self,), {"key": key})

    def __getitem__(self, key: object) -> Any:
        entries, indices = split_key(key, self.shape)
        return gather(self, *indices, key=entries) if indices else self.picked(entries)

    # NumPy's protocols

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: object, **kwargs: object) -> object:
        op = UFUNC_OPS.get(ufunc)
        if op is not None and not kwargs and method == "__call__":
            if len(inputs) == 1:
                return self.unary(op)
            x, y = inputs
            if type(x) in PLAIN or type(y) in PLAIN or type(x) is type(y):
                return self.binary(op, x, y)
        if any(has_own_arithmetic(x) and not isinstance(x, np.ndarray) for x in inputs if type(x) not in PLAIN):
            return NotImplemented
        return dispatch.call_ufunc_method(ufunc, method, inputs, kwargs)

    def __array_function__(
        self, function: Function, types: Iterable[type], args: Sequence[object], kwargs: dict[str, object]
    ) -> object:
        if not all(issubclass(kind, (Traced, np.ndarray)) for kind in types):
            return NotImplemented  # Another library's array has its own version of the function.
        if dispatch.top_of(args, kwargs) is None:  # Given only as `like=`, or inside a container of another kind.
            args = [list(x) if hasattr(x, "__iter__") and not isinstance(x, (np.ndarray, str)) else x for x in args]
        return dispatch.call_function(function, args, kwargs)

    def __array_namespace__(self, api_version: str | None = None) -> ModuleType:
        return np

    def call_known(self, entry: Entry, args: Sequence[object], kwargs: dict[str, object]) -> object:
        """Run a table entry for a call in which this value has the highest level."""
        return entry.call(*args, **kwargs)

    def call_unknown(self, function: Function, args: Sequence[object], kwargs: dict[str, object]) -> object:
        return dispatch.call_without_rule(function, args, kwargs)

    # Ways out

    def _leave(self, how: str) -> Any:
        return self.escape(how) if is_inexact(self) else self.observe()

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self._leave("converted to a plain array"), dtype)

    def __float__(self) -> float:
        return float(self._leave("converted to a Python float or written into a plain array"))

    def __complex__(self) -> complex:
        return complex(self._leave("converted to a Python complex"))

    def __hash__(self) -> int:
        return hash(self._leave("used as the key of a dict or a cache"))

    def __bool__(self) -> bool:
        truth = bool(self.observe_coarsely(lambda x: x != 0))
        if not truth and is_inexact(self):
            self.note_tie()
        return truth

    def __int__(self) -> int:
        return int(self.observe_coarsely(np.trunc))

    def __index__(self) -> int:
        if self.dtype.kind not in "iu" or self.shape:
            raise TypeError(f"a value of dtype {self.dtype} and shape {self.shape} cannot be interpreted as an integer")
        return operator.index(self.observe())

    def __round__(self, ndigits: int | None = None) -> Any:
        return round(self.observe_coarsely(np.rint)) if ndigits is None else np.round(self, ndigits)

    def __floor__(self) -> int:
        return math.floor(self.observe_coarsely(np.floor))

    def __ceil__(self) -> int:
        return math.ceil(self.observe_coarsely(np.ceil))

    def __trunc__(self) -> int:
        return int(self)

    def __format__(self, spec: str) -> str:
        return format(self.observe(), spec) if spec else str(self)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(shape={self.shape}, dtype={self.dtype})"

    # Attributes

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    def layout(self) -> np.ndarray:
        """An array laid out in memory as NumPy would have this one. Its entries mean nothing."""
        return np.empty(self.shape, self.dtype)

    flags = property(lambda self: self.layout().flags)
    strides = property(lambda self: self.layout().strides)
    device = "cpu"
    T = property(shapes.transposed)
    mT = property(lambda self: self.T if len(self.shape) == 2 else shapes.swapaxes(self, -1, -2))
    real = property(arithmetic.real_part)
    imag = property(arithmetic.imaginary_part)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of unsized object")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        if not self.shape:
            raise TypeError("iteration over a 0-d array")
        return map(self.__getitem__, range(self.shape[0]))

    def __contains__(self, item: object) -> bool:
        return bool(np.any(self == item))

    # Methods whose signatures differ from those of NumPy's functions; the rest are made below.

    def copy(self, order: str = "C") -> Any:
        return self

    def reshape(self, *shape: ShapeLike, order: str = "C", copy: bool | None = None) -> Any:
        return shapes.reshaped(self, shape[0] if len(shape) == 1 else shape, order, copy=copy)

    def transpose(self, *axes: ShapeLike | None) -> Any:
        return shapes.transposed(self, axes[0] if len(axes) == 1 else axes or None)

    def flatten(self, order: str = "C") -> Any:
        return np.ravel(self, order).copy()  # type: ignore[call-overload]

    def astype(
        self, dtype: DTypeLike, order: str = "K", casting: str = "unsafe", subok: bool = True, copy: bool = True
    ) -> Any:
        dtype = np.dtype(dtype)
        arithmetic.require_castable(self, dtype, casting)
        if dtype.kind not in "biufcO":
            return np.asarray(self).astype(dtype)
        if order != "K" or dtype.kind == "O":
            return creation.array(self, dtype, copy=copy or None, order=order)
        return creation.astype(self, dtype, copy=copy)

    def conjugate(self) -> Any:
        return np.conjugate(self) if self.dtype.kind == "c" else self

    conj = conjugate

    def clip(self, min: ArrayLike | None = None, max: ArrayLike | None = None, out: Any = None) -> Any:
        return np.clip(self, min, max, out=out)

    def compress(self, condition: Any, axis: int | None = None, out: Any = None) -> Any:
        return np.compress(condition, self, axis, out)

    is_settled = False
    """Whether it has its numbers and no derivative to lose, so that `item` and `tolist` give Python's own."""

    def _settled(self) -> Value | None:
        value = getattr(self, "value", self)
        return value if isinstance(value, Value) and value.is_settled else None

    def item(self, *index: SupportsIndex | tuple[SupportsIndex, ...]) -> Any:
        if (value := self._settled()) is not None:
            return np.asarray(value).item(*index)  # type: ignore[arg-type]
        if not index and self.size != 1:
            raise ValueError("can only convert an array of size 1 to a Python scalar")
        place = index[0] if len(index) == 1 else index or 0
        picked = self[place] if isinstance(place, tuple) else self.reshape(-1)[place]
        return picked if is_inexact(self) else np.asarray(picked).item()

    def tolist(self) -> Any:
        if (value := self._settled()) is not None:
            return np.asarray(value).tolist()
        return [row.tolist() for row in self] if self.shape else self.item()

    def __neg__(self) -> Any:
        return self.unary(arithmetic.negative)

    def __pos__(self) -> Any:
        return self.unary(arithmetic.positive)

    def __abs__(self) -> Any:
        return self.unary(selection.absolute)

    def __invert__(self) -> Any:
        return np.invert(self)

    def __pow__(self, other: object) -> Any:
        if type(other) in (int, float) and other == 2 and (type(other) is int or is_inexact(self)):
            return self.unary(selection.square)
        return _power(self, other)

    def __divmod__(self, other: ArrayLike) -> Any:
        return np.floor_divide(self, other), np.remainder(self, other)

    def __rdivmod__(self, other: ArrayLike) -> Any:
        return np.floor_divide(other, self), np.remainder(other, self)


class Layer(Value):
    """A value that wraps `data`, an array or a value of a lower level."""

    __slots__ = ("data",)
    data: Any

    dtype = property(operator.attrgetter("data.dtype"))

    def detached(self) -> Layer:
        self.data = detached(self.data)
        return self


def innermost(x: object) -> Any:
    """What lies under all the layers of `x`: an array or a graph value, with the axes of every batch."""
    while isinstance(x, Layer):
        x = x.data
    return x


ARITHMETIC = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "truediv": np.divide,
    "floordiv": np.floor_divide,
    "mod": np.remainder,
    "pow": np.power,
    "matmul": np.matmul,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "lshift": np.left_shift,
    "rshift": np.right_shift,
}
COMPARISONS = {
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
    "ne": np.not_equal,
}


def _operator(ufunc: np.ufunc, reflected: bool) -> Callable[[Value, object], object]:
    def method(self: Value, other: object) -> object:
        if type(other) not in PLAIN and type(other) is not type(self):
            other = foreign_operand(other)
            if other is NotImplemented:
                return other
        op = UFUNC_OPS.get(ufunc)
        if op is None:
            return ufunc(other, self) if reflected else ufunc(self, other)
        return self.binary(op, other, self) if reflected else self.binary(op, self, other)

    return method


def _method(function: Named) -> Function:
    def method(*args: object, **kwargs: object) -> object:
        return dispatch.call_function(function, args, kwargs)

    method.__name__ = function.__name__  # pint decides a result's unit by this name.
    return method


_power = _operator(np.power, False)
for _name, _ufunc in ARITHMETIC.items():
    setattr(Value, f"__r{_name}__", _operator(_ufunc, True))
for _name, _ufunc in (ARITHMETIC | COMPARISONS).items():
    if _name != "pow":
        setattr(Value, f"__{_name}__", _operator(_ufunc, False))
for _name in (
    *("all", "any", "argmax", "argmin", "argpartition", "argsort", "choose", "cumprod", "cumsum", "diagonal", "dot"),
    *("max", "mean", "min", "nonzero", "prod", "ravel", "repeat", "round", "searchsorted", "squeeze", "std", "sum"),
    *("swapaxes", "take", "trace", "var"),
):
    setattr(Value, _name, _method(getattr(np, _name)))
