"""Subclasses of ndarray with traced entries: masked arrays, `np.matrix`, astropy's `Quantity`, a library's own.

    tensor.view(MaskedArray)    gives an instance of a class with all of MaskedArray's Python, over `ArrayBase`

`ArrayBase` does in Python what ndarray does in C for a subclass: it computes on the bare entries, and calls
`__array_finalize__` and `__array_wrap__`. Its methods also serve true instances that meet a traced operand.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator
from types import FunctionType, MemberDescriptorType, MethodType
from typing import SupportsIndex

import numpy as np
from numpy._core import _methods, umath  # type: ignore[attr-defined]
from numpy.typing import DTypeLike

from autodiff.capture.operators import ARRAY_OPERATORS
from autodiff.capture.origins import special
from autodiff.capture.resolver import Resolved, Run, follow, is_followed, override, resolve
from autodiff.tensor import escapes
from autodiff.tensor.mirror import ENTRIES, STATE, Mirror, bare, instance_like, is_subclass
from autodiff.tensor.signatures import ShapeLike
from autodiff.tensor.tensor import Tensor
from gradients import Traced, UnsupportedError
from gradients.traced import Array, map_nested


def _split_view_options(dtype: DTypeLike | None, kind: type | None) -> tuple[object, type | None]:
    return (None, dtype) if isinstance(dtype, type) and issubclass(dtype, np.ndarray) else (dtype, kind)


class ArrayBase(Mirror):
    __slots__ = ()
    __array_priority__ = 0.0
    __hash__ = None  # type: ignore[assignment]
    base = None

    def __array_finalize__(self, parent: object) -> None:
        pass

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(bare(self), dtype, copy=copy)

    def __array_wrap__(self, array: np.ndarray, context: object = None, return_scalar: bool = False) -> object:
        return array if array.__class__ is self.__class__ else hold(array, self.__class__, self)

    def __array_namespace__(self, api_version: str | None = None) -> object:
        return np

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Array, **kwargs: Array) -> object:
        function = ufunc if method == "__call__" else getattr(ufunc, method)
        outs = kwargs.get("out") or (None,) * ufunc.nout
        options = map_nested(bare, kwargs | ({"out": outs[0]} if "out" in kwargs and len(outs) == 1 else {}))
        function = np.clip if function is vars(umath)["clip"] else function  # The table has it by its public name.
        results = resolve(function)(*map(bare, inputs), **options)
        owners = [x for x in inputs[: None if method in ("__call__", "outer") else 1] if is_subclass(type(x))]
        owner = highest(owners) if kwargs.get("subok", True) else None
        operands = inputs + (outs if "out" in kwargs else ())

        def wrapped(place: int, result: object) -> object:
            out, context = outs[place], (ufunc, operands, place) if method == "__call__" else None
            if out is not None:
                wraps = is_followed(special(type(out), "__array_wrap__"))
                return resolve(out.__array_wrap__)(out, context, False) if wraps else out
            return result if owner is None else wrap_like(owner, result, context)

        if method == "at":
            return None
        return tuple(map(wrapped, range(ufunc.nout), results)) if type(results) is tuple else wrapped(0, results)

    def __array_function__(
        self, function: Run, types: object, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> object:
        return resolve(past_handlers)(function, args, kwargs)

    def __getitem__(self, key: object) -> object:
        return like(self, resolve(operator.getitem)(bare(self), map_nested(bare, key)))

    def __setitem__(self, key: object, new: object) -> None:
        resolve(operator.setitem)(bare(self), map_nested(bare, key), map_nested(bare, new))

    def __iter__(self) -> Iterator[object]:
        return (resolve(operator.getitem)(self, index) for index in range(len(bare(self))))

    def __contains__(self, item: object) -> bool:
        return bool(resolve(np.any)(resolve(operator.eq)(self, item)))

    def __copy__(self) -> object:
        return like(self, resolve(bare(self).copy)("K"))

    def __deepcopy__(self, memo: object) -> object:
        return ArrayBase.__copy__(self)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Array:
        return instance_like(self, np.asarray(bare(self).escape("pickled"))).__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return f"{self.__class__.__name__}({bare(self)})"

    def view(self, dtype: Array = None, type: type | None = None) -> Array:
        dtype, kind = _split_view_options(dtype, type)
        return hold(bare(self).view() if dtype is None else bare(self).view(dtype), kind or self.__class__, self)

    def _set_shape(self, shape: ShapeLike) -> None:
        vars(ArrayBase)["shape"].__set__(self, shape)

    def _set_dtype(self, dtype: DTypeLike | None) -> None:
        vars(ArrayBase)["dtype"].__set__(self, dtype)

    def cumsum(self: object, axis: int | None = None, dtype: DTypeLike | None = None, out: object = None) -> object:
        return _accumulated(np.add, self, axis, dtype, out)

    def cumprod(self: object, axis: int | None = None, dtype: DTypeLike | None = None, out: object = None) -> object:
        return _accumulated(np.multiply, self, axis, dtype, out)

    def trace(
        self, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: DTypeLike | None = None, out: object = None
    ) -> object:
        return resolve(np.add.reduce)(like(self, bare(self).diagonal(offset, axis1, axis2)), -1, dtype, out)

    def round(self, decimals: int = 0, out: object = None) -> object:
        if not decimals:
            return resolve(np.rint)(self, out=out)
        rounded = resolve(np.round)(bare(self), decimals, bare(out))
        return out if out is not None else rounded

    def dot(self, other: object, out: object = None) -> object:
        return past_handlers(np.dot, (self, other), {} if out is None else {"out": out})


def past_handlers(function: Run, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
    """One of NumPy's functions, once no `__array_function__` has taken the call over."""
    return resolve(function._implementation)(*args, **kwargs)  # type: ignore[attr-defined]


def _accumulated(ufunc: np.ufunc, x: object, axis: int | None, dtype: DTypeLike | None, out: object) -> object:
    flat = like(x, resolve(bare(x).ravel)()) if axis is None else x
    return resolve(ufunc.accumulate)(flat, -1 if axis is None else axis, dtype, out)


def priority_of(x: object) -> float:
    return 0.0 if isinstance(x, Tensor) else getattr(x, "__array_priority__", 0.0)


def highest(owners: list[object]) -> Array:
    """The first of `owners` with the highest priority, whose class NumPy gives to a result; or None."""
    return max(owners, key=priority_of, default=None)


def method_of(x: object, name: str) -> Run:
    """The method `name` of `x`, with `ArrayBase`'s in place of ndarray's own."""
    found = special(type(x), name)
    if found is None:
        return lambda array, *_: array
    return resolve(MethodType(getattr(ArrayBase, name) if found is special(np.ndarray, name) else found, x))


def wrap_like(owner: object, result: object, context: object = None) -> object:
    return method_of(owner, "__array_wrap__")(array := resolve(np.asanyarray)(result), context, not array.ndim)


@functools.cache
def _mirror_class(kind: type) -> type:
    mirror = type(kind.__name__, (ArrayBase,), {"__class__": property(lambda self: kind), "__slots__": ()})
    for name in {name for base in kind.__mro__ for name in vars(base)} - _NOT_MIRRORED:
        member = special(kind, name)
        if type(member) is MemberDescriptorType:
            cause = f"{kind.__name__} is a subclass of ndarray with __slots__, and was given differentiated entries."
            raise escapes.remember(UnsupportedError(cause, "take its entries out first, with np.asarray(...)."))
        if name not in vars(np.ndarray) | vars(object) or member is not special(np.ndarray, name):
            setattr(mirror, name, _mirrored(kind, name, member))
    return mirror


def _mirrored(kind: type, name: str, member: Array) -> object:
    """A method is followed whoever calls it, since only followed code can use `super()` on a mirror."""
    if type(member) is classmethod:
        return staticmethod(getattr(kind, name))
    if type(member) is property:
        get, store, delete = (part and Resolved(part) for part in (member.fget, member.fset, member.fdel))
        return property(get, store, delete)
    return Resolved(member) if is_followed(member) else member


_NOT_MIRRORED = {"__class__", "__dict__", "__weakref__", "__slots__", "__new__", "__init_subclass__", "__orig_bases__"}


def mirror_on(entries: Tensor, kind: type, state: dict[str, object] | None = None) -> Array:
    """A mirror that has `state` for its attributes, made without running the code of `kind`."""
    x: Mirror = object.__new__(_mirror_class(kind))
    ENTRIES.__set__(x, entries)
    if state is not None:
        STATE.__set__(x, state)
    return x


def hold(entries: object, kind: type, parent: object) -> Array:
    """`entries` as a new instance of `kind` that derives from `parent`."""
    entries = bare(entries)
    if not is_subclass(kind):
        return entries
    if isinstance(entries, Traced) and not entries.passive:
        x = mirror_on(resolve(np.asarray)(entries), kind)
        resolve(x.__array_finalize__)(parent)
        return x
    x = np.asarray(entries).view(kind)
    if is_followed(special(kind, "__array_finalize__")) and is_subclass(type(parent)):
        resolve(x.__array_finalize__)(parent)
    return x


def like(parent: object, result: object) -> Array:
    """`result` in the class of `parent`, unless it is a scalar."""
    return hold(result, parent.__class__, parent) if isinstance(result, np.ndarray) else result


@override(Tensor.view)
def _view_of_tensor(self: Tensor, dtype: Array = None, type: type | None = None) -> object:
    dtype, kind = _split_view_options(dtype, type)
    return hold(Tensor.view(self, dtype), kind or np.ndarray, self)


def _on_entries(name: str, finish: Callable[[object, object], object]) -> Run:
    def method(self: object, *args: object, **kwargs: object) -> Array:
        return finish(self, resolve(getattr(bare(self), name))(*map_nested(bare, args), **map_nested(bare, kwargs)))

    return method


def _following(source: FunctionType) -> Run:
    return lambda *args, **kwargs: follow(source)(*args, **kwargs)


def _attribute(name: str, finish: Callable[[object, object], object]) -> property:
    def store(self: Mirror, new: Array) -> None:
        if name == "shape":  # Other views of the entries keep theirs.
            ENTRIES.__set__(self, bare(self).reshape(new, copy=False))
        elif name != "dtype" or new != bare(self).dtype:
            resolve(setattr)(bare(self), name, bare(new))

    return property(lambda self: finish(self, getattr(bare(self), name)), store)


def _as_it_is(parent: object, result: object) -> object:
    return result


def _install_methods() -> None:
    methods: dict[str, object] = dict(ARRAY_OPERATORS)
    unary = {"__neg__": np.negative, "__pos__": np.positive, "__abs__": np.absolute, "__invert__": np.invert}
    for name, ufunc in (unary | {"conj": np.conjugate, "conjugate": np.conjugate}).items():
        methods[name] = lambda self, ufunc=ufunc: resolve(ufunc)(self)
    for name in ("astype", "compress", "copy", "diagonal", "flatten", "ravel", "repeat", "reshape", "squeeze"):
        methods[name] = _on_entries(name, like)
    for name in ("argsort", "argpartition", "choose", "swapaxes", "take", "transpose"):
        methods[name] = _on_entries(name, like)
    for name in ("argmax", "argmin", "fill", "item", "nonzero", "partition", "put", "searchsorted", "setflags", "sort"):
        methods[name] = _on_entries(name, _as_it_is)
    for name in ("tobytes", "tolist", "__len__", "__bool__", "__int__", "__index__", "__format__", "__str__"):
        methods[name] = _on_entries(name, _as_it_is)
    for convert in (float, complex):
        methods[f"__{convert.__name__}__"] = lambda self, convert=convert: resolve(convert)(bare(self))
    for name in ("all", "any", "clip", "max", "mean", "min", "prod", "std", "sum", "var"):  # NumPy's are Python too.
        methods[name] = _following(getattr(_methods, f"_a{name}" if name in ("max", "min") else f"_{name}"))
    for name in ("shape", "dtype", "ndim", "size", "flags", "strides", "itemsize", "nbytes", "flat", "device"):
        methods[name] = _attribute(name, _as_it_is)
    for name in ("T", "mT", "real", "imag"):
        methods[name] = _attribute(name, like)
    for name, method in methods.items():
        setattr(ArrayBase, name, method)


_install_methods()
