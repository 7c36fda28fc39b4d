"""NumPy's callables that its protocols do not bring to a tensor: methods of plain arrays, scalar types, iterators."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from types import GetSetDescriptorType, MethodDescriptorType, WrapperDescriptorType
from typing import Any

import numpy as np
from numpy._core._multiarray_umath import _array_converter  # type: ignore[attr-defined]
from numpy.typing import ArrayLike, DTypeLike

from autodiff.capture import aliases, leftovers, once, operators
from autodiff.capture.handles import (
    HOLDER,
    NUMBERS,
    OPAQUE,
    PASSIVE,
    TENSORS,
    TRACED,
    adopt,
    survey,
    survey_call,
    within,
)
from autodiff.capture.holders.functions import has_own_functions
from autodiff.capture.holders.subclasses import ArrayBase, highest, hold, wrap_like
from autodiff.capture.overrides.draws import generator_method
from autodiff.capture.resolver import (
    OVERRIDES_BY_PACKAGE,
    OVERRIDES_BY_TYPE,
    Transparent,
    call_library,
    follow,
    override,
    resolve,
)
from autodiff.capture.signatures import BoundMethod
from autodiff.capture.unfollowed import WRITERS, call_compiled, report_write
from autodiff.tensor import dispatch
from autodiff.tensor.mirror import Mirror, bare, is_subclass
from autodiff.tensor.signatures import Function, Numeric
from autodiff.tensor.tensor import Tensor
from autodiff.tensor.value import Value
from gradients import find
from gradients.arrays import PYTHON_NUMBERS, as_array
from gradients.registry import UFUNC_OPS
from gradients.traced import map_nested

_HELD = TRACED | PASSIVE | OPAQUE


def _ufunc(ufunc: np.ufunc) -> Callable[..., Any]:
    if find(ufunc) is None and "vectorized" in ufunc.__name__:  # np.frompyfunc keeps its function from us.
        return lambda *args, **kwargs: call_compiled(ufunc, args, kwargs)
    count, find_op = ufunc.nin, UFUNC_OPS.get

    def run(*args: Any, **kwargs: object) -> object:
        if len(args) == count and not kwargs:
            x = args[0]
            if count == 1 and type(x) in TENSORS and (op := find_op(ufunc)) is not None:
                return x.unary(op)
            if NUMBERS.issuperset(map(type, args)):
                return ufunc(*args)
        return call_library(ufunc, True, *args, **kwargs)

    return override(ufunc)(run)


def _ufunc_method(method: BoundMethod[np.ufunc], /, *args: object, **kwargs: object) -> object:
    found = survey_call(args, kwargs)
    if method.__name__ == "outer" and found & (TRACED | PASSIVE) and not found & HOLDER:
        return dispatch.call_ufunc_method(method.__self__, "outer", args, kwargs)
    return call_library(method, True, *args, **kwargs)


def _array_method(method: BoundMethod[np.ndarray], /, *args: object, **kwargs: object) -> object:
    array, name = method.__self__, method.__name__
    found = survey_call(args, kwargs) if name != "__deepcopy__" else 0
    if is_subclass(type(array)) or found & HOLDER:
        found |= survey((array,))
        if (found & TRACED or (found & HOLDER and found & OPAQUE)) and name in vars(ArrayBase):
            return getattr(ArrayBase, name)(array, *args, **kwargs)
    if name in ("fill", "put", "__setitem__") and (shadow := aliases.receiver(array, args)) is not array:
        return getattr(shadow, name)(*args, **kwargs)
    if name in WRITERS:
        report_write(array)
        if name in ("fill", "put"):
            args = map_nested(functools.partial(operators.plain_for, array), args)
    if (len(args) > (name == "dot") or kwargs) and name != "__deepcopy__":
        report_write((args[name == "dot" :], kwargs.get("out")))
    if name == "astype" and array.dtype == object and survey(array.ravel().tolist()) & TRACED:
        return as_array(array.tolist()).astype(*args, **kwargs)
    if not found & (TRACED | PASSIVE):
        return adopt([method(*args, **kwargs)])
    if name in ("choose", "clip", "dot", "repeat", "searchsorted", "take") and type(array) is np.ndarray:
        return call_library(getattr(np, name), True, array, *args, **kwargs)
    return call_compiled(method, args, kwargs)


def _numpy_method(method: Any) -> Callable[..., Any] | None:
    kind = type(getattr(method, "__self__", None))
    if kind is GetSetDescriptorType:
        return _accessor_of_array(method)
    if issubclass(kind, (np.ndarray, np.generic)):
        return functools.partial(_array_method, method)
    if kind is np.ufunc:
        return functools.partial(_ufunc_method, method)
    if kind.__module__.startswith("numpy.random"):
        once.before_draw(method.__self__)
        return generator_method(method)
    if str(getattr(method, "__module__", "")).startswith("numpy.random"):
        return once.noting_seed(functools.partial(call_library, method, True))
    return None


def _container_method(method: Function, container: object, /, *args: object, **kwargs: object) -> object:
    leftovers.note_items(container)
    return method(container, *args, **kwargs)


def _unbound_method(method: MethodDescriptorType) -> Callable[..., Any]:
    """`np.ndarray.sum(x)` and the like."""
    if issubclass(method.__objclass__, (dict, list)):
        return functools.partial(_container_method, method)
    if method.__objclass__.__module__ != "numpy":
        return method

    def run(x: object, /, *args: object, **kwargs: object) -> object:
        if issubclass(type(x), Mirror):
            return getattr(ArrayBase, method.__name__)(x, *args, **kwargs)
        bound = getattr(x, method.__name__) if isinstance(x, Tensor) else method.__get__(x)
        return resolve(bound)(*args, **kwargs)

    return run


def _accessor_of_array(method: Function) -> Function | None:
    """`np.ndarray.shape.__set__(x, shape)` and the like, by which a subclass gets past its own property."""
    slot = getattr(method, "__self__", None)
    if type(slot) is not GetSetDescriptorType or slot.__objclass__ is not np.ndarray:
        return None
    mirrored = getattr(getattr(ArrayBase, slot.__name__, slot), method.__name__)
    return lambda x, *args: (mirrored if issubclass(type(x), Mirror) else method)(x, *args)


@override(np.ndarray.__new__)
def new_array(
    kind: type, shape: Any, dtype: DTypeLike = float, buffer: object = None, *layout: object, **named: object
) -> object:
    """A subclass's `__new__` may take an array for its buffer."""
    entries = operators.as_entries(buffer)
    is_whole = isinstance(entries, Tensor) and entries.dtype == dtype and entries.size == np.prod(shape)
    if is_whole and not (entries.passive or layout or named) and entries.flags.c_contiguous:
        return hold(entries.reshape(shape), kind, None)
    return call_compiled(np.ndarray.__new__, (kind, shape, dtype, buffer, *layout), named)


def _scalar_type(kind: type) -> None:
    @override(kind)
    def run(*args: object) -> object:
        if len(args) != 1 or not survey(args) & (TRACED | HOLDER):
            return kind(*args) if NUMBERS.issuperset(map(type, args)) else call_compiled(kind, args, {})
        x = as_array(operators.as_entries(args[0])).astype(kind, copy=False)
        return x if x.shape else x[()]


@override(np.fromiter)
def from_iterator(iter: Iterable[object], dtype: DTypeLike, count: int = -1) -> object:
    items = list(iter) if count < 0 else [item for _, item in zip(range(count), iter)]
    if len(items) < count:
        raise ValueError(f"iterator too short: Expected {count} but iterator had only {len(items)} items.")
    if survey(items) & TRACED:
        return resolve(np.array)(items, dtype=np.dtype(dtype).base)
    return adopt([np.fromiter(items, dtype, count)])


@override(np.ndenumerate)
def enumerate_entries(arr: ArrayLike) -> object:
    return ((index, arr[index]) for index in np.ndindex(arr.shape)) if isinstance(arr, Tensor) else np.ndenumerate(arr)


class Broadcast:
    """What `np.broadcast` gives, for tensors."""

    def __init__(self, arrays: list[Numeric]) -> None:
        self.arrays, self.numiter = arrays, len(arrays)
        self.shape = np.broadcast_shapes(*[x.shape for x in arrays])
        self.size = math.prod(self.shape)
        self.ndim = self.nd = len(self.shape)

    def __iter__(self) -> Iterator[tuple[object, ...]]:
        return zip(*[np.broadcast_to(x, self.shape).flat for x in self.arrays])


@override(np.broadcast)
def broadcast(*arrays: Any) -> object:
    return (
        Broadcast([as_array(operators.as_entries(x)) for x in arrays])
        if survey(arrays) & _HELD
        else np.broadcast(*arrays)
    )


class Converter:
    """What NumPy's private `_array_converter` gives, for tensors. Many of its Python functions begin with one."""

    def __init__(self, given: tuple[object, ...]) -> None:
        self.given, self.arrays = given, tuple(map(resolve(np.asanyarray), given))
        self.scalar_input = tuple(not isinstance(x, np.ndarray) and not y.shape for x, y in zip(given, self.arrays))

    def __getitem__(self, at: int) -> object:
        return self.arrays[at]

    def as_arrays(self, subok: bool = True, pyscalars: str = "convert_if_no_array") -> tuple[Any, ...]:
        kept = () if pyscalars == "convert" else PYTHON_NUMBERS
        arrays = self.arrays if subok else map(bare, self.arrays)
        return tuple(x if type(x) in kept else array for x, array in zip(self.given, arrays))

    def result_type(self, extra_dtype: Any = None, ensure_inexact: bool = False) -> np.dtype:
        kinds = [x if type(x) in PYTHON_NUMBERS else x.dtype for x in self.as_arrays()]
        return np.result_type(*kinds, *[extra_dtype] * (extra_dtype is not None), *[0.0] * ensure_inexact)

    def wrap(self, array: np.ndarray, to_scalar: bool | None = None) -> object:
        wrappers = [x for x in self.given if survey((x,)) & HOLDER and hasattr(x, "__array_wrap__")]
        if wrappers:
            return array if array.__class__ is highest(wrappers).__class__ else wrap_like(highest(wrappers), array)
        return array[()] if not array.shape and (all(self.scalar_input) if to_scalar is None else to_scalar) else array


@override(_array_converter)
def convert_arrays(*given: object) -> object:
    return Converter(given) if survey(given) & _HELD else _array_converter(*given)


_VECTORIZED_CALL: Any = np.vectorize.__call__


@override(_VECTORIZED_CALL)
@Transparent
def vectorized(self: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A loop over the entries, since NumPy's own runs in C on arrays of objects."""
    given: dict[Any, Any] = dict(enumerate(args)) | kwargs
    mapped = {key: x for key, x in given.items() if key not in self.excluded}
    if (
        self.signature
        or "O" in (self.otypes or "")
        or not callable(self.pyfunc)
        or any(is_subclass(type(x)) for x in args)
    ):
        return follow(_VECTORIZED_CALL)(self, *args, **kwargs)
    spread = np.broadcast_arrays(*[as_array(operators.as_entries(x)) for x in mapped.values()])
    if not spread or not spread[0].size:
        return follow(_VECTORIZED_CALL)(self, *args, **kwargs)
    function, shape, columns = resolve(self.pyfunc), spread[0].shape, [x.reshape(-1) for x in spread]

    def at(entries: Any) -> Any:
        now = given | dict(zip(mapped, entries))
        return function(*[now.pop(place) for place in range(len(args))], **now)

    # As in NumPy, a first call on typed scalars decides the dtypes, and the rest are on Python's numbers.
    first = None if self.otypes else at([column[0] for column in columns])
    dtypes = self.otypes or [as_array(x).dtype.char for x in (first if isinstance(first, tuple) else [first])]
    rows = list(zip(*[column.tolist() for column in columns]))
    results = [first, *map(at, rows[1:])] if self.cache and not self.otypes else list(map(at, rows))
    outputs = list(zip(*results)) if isinstance(results[0], tuple) else [results]
    arrays = [resolve(np.array)(list(output), dtype).reshape(shape) for output, dtype in zip(outputs, dtypes)]
    return tuple(arrays) if isinstance(results[0], tuple) else arrays[0]


def _with_callback(function: Any) -> None:
    """NumPy's own Python is followed even if the table has an entry, so that the callback is followed too."""

    @override(function)
    def run(*args: object, **kwargs: object) -> object:
        if any(map(has_own_functions, within((args, kwargs)))):
            return call_library(function, True, *args, **kwargs)
        return follow(function._implementation)(*args, **kwargs)


override(vars(Value)["dot"])(lambda *args, **kwargs: resolve(np.dot)(*args, **kwargs))
override(ArrayBase.__array__)(lambda x, dtype=None, copy=None: resolve(np.asarray)(bare(x), dtype, copy=copy))
override(Tensor.__array__)(lambda x, dtype=None, copy=None: resolve(np.asarray)(x, dtype, copy=copy))
OVERRIDES_BY_TYPE[np.ufunc] = _ufunc
OVERRIDES_BY_TYPE[MethodDescriptorType] = OVERRIDES_BY_TYPE[WrapperDescriptorType] = _unbound_method
OVERRIDES_BY_PACKAGE["numpy"] = _numpy_method
for _kind in (np.float16, np.float32, np.float64, np.longdouble, np.complex64, np.complex128, np.clongdouble):
    _scalar_type(_kind)
for _code in np.typecodes["AllInteger"] + "?":
    _scalar_type(np.dtype(_code).type)
for _function in (np.apply_along_axis, np.apply_over_axes, np.piecewise):
    _with_callback(_function)
override(np.isscalar)(np.isscalar)
override(np.iterable)(np.iterable)
