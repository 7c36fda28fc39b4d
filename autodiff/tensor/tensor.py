"""The mutable handle that user code holds in place of an array.

A `Tensor` holds an immutable value, which a write replaces (`storage`). A `View` holds the way to read itself from its
parent and to write itself back (`links`). A tensor whose value is a plain array is passive: it converts freely until a
tracked value is written into it.
"""

from __future__ import annotations

import builtins
import functools
import math
import operator
from collections.abc import Callable, Sequence
from sys import getrefcount
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import DTypeLike

from autodiff.tensor import dispatch, links, promotion
from autodiff.tensor.bundle import Bundle
from autodiff.tensor.deciding import COMPARING_OPS, as_text, compare, deciding, role_of
from autodiff.tensor.mirror import is_subclass
from autodiff.tensor.operators import install_operators
from autodiff.tensor.ownership import SOLE
from autodiff.tensor.signatures import Function, Numeric, ShapeLike
from autodiff.tensor.storage import WHOLE, Storage, Stored
from autodiff.tensor.value import PLAIN, Value, innermost
from gradients import Entry, Op, Traced, UnsupportedError
from gradients.arrays import PYTHON_NUMBERS, as_array
from gradients.base import arithmetic, shapes
from gradients.base.indexing import BOUNDS, gather, split_key, update
from gradients.keys import Key
from gradients.substitution import NUMBERS_ONLY
from gradients.traced import detached, map_nested, traced_within

_new = object.__new__
_MANY_ENTRIES = 4096
_LONG_CHAIN = 12
_LEVEL = operator.attrgetter("level")


def wrap(x: object) -> Any:
    """A handle on `x` if it is traced or a float array; else `x`, which no tracked value could be written into."""
    if isinstance(x, Traced):
        return x if isinstance(x, Tensor) else Tensor(x)
    if type(x) is np.ndarray and x.dtype.kind in "fc":
        return Tensor(x)
    return tuple(map(wrap, x)) if type(x) is tuple else x


def unwrap(x: object) -> Any:
    return x.value if isinstance(x, Tensor) else x


def _unwrapped(items: Any, found: list[Traced]) -> list[object]:
    """`items` with values in place of tensors, at any depth. The traced values are added to `found`."""
    values = []
    for x in items:
        kind = type(x)
        if kind is list or kind is tuple:
            x = kind(_unwrapped(x, found))
        elif kind not in PLAIN and x is not None:
            x = x.value if isinstance(x, Tensor) else map_nested(unwrap, x)
            found += [x] if isinstance(x, Traced) else traced_within(x)
        values.append(x)
    return values


def _promoted(function: Function, args: Sequence[object], values: list[object]) -> list[object]:
    """The `values` of `args`, with each Python number in the precision that it has in `function`."""
    for x in args:
        if type(x) is Tensor and x.is_python:
            return promotion.narrowed(function, values, [type(x) is Tensor and x.is_python for x in args])
    return values


def as_python(x: object) -> Any:
    """`x`, as a Python number if it is a scalar tensor of floats."""
    if not (isinstance(x, Tensor) and x.is_scalar and x.dtype.kind in "fc"):
        return x
    number = Tensor(arithmetic.cast(x.value, np.result_type(x.dtype, float)))
    number.is_python = True
    return number


class Tensor(Stored):
    """An array that can be differentiated. NumPy's functions, operators, views and writes all work on it."""

    __slots__ = ("__weakref__", "is_python")
    is_python: bool
    """Whether it stands for a Python float or complex, and so promotes weakly: see `promotion`."""
    level = math.inf

    def __init__(self, value: object) -> None:
        self.value, self.is_python = value, False
        self.storage = Storage() if type(value) is np.ndarray and not value.shape else None

    shape = property(operator.attrgetter("value.shape"), lambda self, shape: self._reshape_in_place(shape))
    dtype = property(operator.attrgetter("value.dtype"))
    name = property(operator.attrgetter("value.name"))  # Only the nodes of a Graph have one.
    base = None

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # type: ignore[override]
        # This answers isinstance. C code looks at the real type, and is not fooled.
        return self.dtype.type if self.is_scalar else np.ndarray

    def bundle(self) -> Bundle | None:
        """The bundle that this tensor holds, if it holds one."""
        return self.value if isinstance(self.value, Bundle) else None

    def _is_ragged(self) -> bool:
        bundle = self.root.bundle()
        return bundle is not None and bundle.is_ragged()

    def _ask(question: str, plain: Function) -> Callable[..., Any]:  # type: ignore[misc]
        def method(self: Tensor, *args: object) -> object:
            value = self.value
            return getattr(value, question)(*args) if isinstance(value, Traced) else plain(value)

        return method

    concrete = _ask("concrete", lambda value: value)
    observe = _ask("observe", lambda value: value)
    observe_coarsely = _ask("observe_coarsely", lambda value: value)
    escape = _ask("escape", lambda value: value)
    assume = _ask("assume", bool)
    may_vary = _ask("may_vary", lambda value: False)
    note_tie = _ask("note_tie", lambda value: None)
    del _ask

    # Ops

    def apply(self, op: Op, operands: tuple[Any, ...], params: dict[str, object]) -> Any:
        x = operands[0]
        if op in links.VIEWING_OPS and len(operands) == 1:
            return x.viewed(op, params)
        return wrap(op(*[x.value if isinstance(x, Tensor) else x for x in operands], **params))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: object, **kwargs: object) -> object:
        # NumPy sends `array * tensor` here; the reflected operator is the short route.
        if not kwargs and method == "__call__" and type(inputs[0]) in PLAIN and ufunc in _REFLECTED:
            return _REFLECTED[ufunc](self, inputs[0])
        return Value.__array_ufunc__(self, ufunc, method, *inputs, **kwargs)

    def unary(self, op: Op) -> Numeric:
        x = self.value
        out = x.unary(op) if isinstance(x, Value) else op.evaluate(x)
        if type(out) is not type(x) or type(out) in PLAIN:
            return wrap(out)
        handle = _new(Tensor)
        handle.value, handle.storage, handle.is_python = out, None, False
        return handle

    def binary(self, op: Op, x: object, y: object) -> Numeric:
        x, y = _promoted(op.evaluate, (x, y), [unwrap(x), unwrap(y)])
        if op in COMPARING_OPS:
            return wrap(compare(op, x, y))
        out = x.binary(op, x, y) if isinstance(x, Value) else y.binary(op, x, y) if isinstance(y, Value) else op(x, y)
        return wrap(out)

    def _keeping_kind(method: Callable[[Tensor], object]) -> Callable[[Tensor], Any]:  # type: ignore[misc]
        def operator(self: Tensor) -> object:
            result = method(self)
            if self.is_python and type(result) is Tensor:
                result.is_python = True
            return result

        return operator

    __neg__, __pos__, __abs__ = map(_keeping_kind, (Value.__neg__, Value.__pos__, Value.__abs__))
    del _keeping_kind

    def __pow__(self, other: object) -> Any:
        result = Value.__pow__(self, other)
        is_python = type(other) in PYTHON_NUMBERS or type(other) is Tensor and other.is_python
        if is_python and self.is_python and type(result) is Tensor:
            result.is_python = True
        return result

    def item(self, *index: SupportsIndex | tuple[SupportsIndex, ...]) -> Any:
        return as_python(Value.item(self, *index))

    def call_known(self, entry: Entry, args: Sequence[object], kwargs: dict[str, object]) -> object:
        if entry.handles and not self._is_ragged():  # No one shape describes a view of ragged parts.
            return entry.call(*args, **kwargs)
        found: list[Traced] = []
        args = _promoted(entry.function, args, _unwrapped(args, found))
        kwargs = dict(zip(kwargs, _unwrapped(kwargs.values(), found))) if kwargs else kwargs
        if found:
            call = (found[0] if len(found) == 1 else max(found, key=_LEVEL)).call_known
            is_decision = entry.kind == "discrete"
            result = deciding(role_of(entry), call, entry, args, kwargs) if is_decision else call(entry, args, kwargs)
            return wrap(result) if isinstance(result, Traced) else map_nested(wrap, result)
        return map_nested(_wrap_plain, (entry.call if entry.always else entry.function)(*args, **kwargs))

    def call_unknown(self, function: Function, args: Sequence[object], kwargs: dict[str, object]) -> object:
        def hand_over(x: object) -> object:
            return x if not isinstance(x, Tensor) else x.lend() if x.passive else x.value

        results = dispatch.call_without_rule(function, map_nested(hand_over, args), map_nested(hand_over, kwargs))
        return map_nested(_wrap_plain, results)

    # Views

    def __getitem__(self, key: Any) -> Any:
        if type(key) is int:
            return self.picked((key,))
        if type(key) is slice and type(key.start) in BOUNDS and type(key.stop) in BOUNDS and type(key.step) in BOUNDS:
            return self.picked((key,))
        if self._is_mask(key):
            return wrap(key.value.pick_from(self.value))
        if self._starts_with_mask(key):
            return self[:, *key[1:]][key[0]]
        entries, indices = split_key(key, self.shape)
        if not indices:
            return self.picked(entries)
        indices = tuple(map(unwrap, indices))
        gives_array = len(entries) < len(self.shape) or any(x is None or x is ... or type(x) is slice for x in entries)
        if gives_array and not any(x.ndim for x in indices) and traced_within(indices):
            # NumPy would give a view for the plain values of these integers.
            link = links.at_traced_integers(entries, indices)
            return View(self, link, {}, link(self.value))
        return wrap(gather(self.value, *indices, key=entries))

    def _is_mask(self, key: object) -> bool:
        if not isinstance(key, Tensor) or key.dtype != bool or key.passive:
            return False
        return key.shape == self.shape[: key.ndim] != ()

    def _starts_with_mask(self, key: object) -> bool:
        """Whether `key` is as in `x[mask, 0]`, which is `x[:, 0][mask]`."""
        if type(key) is not tuple or not key or type(key[0]) is not Tensor or not self._is_mask(key[0]):
            return False
        return key[0].ndim == 1 and all(type(part) is slice or type(part) in BOUNDS for part in key[1:])

    def picked(self, key: Key) -> Numeric:
        """The entry or the view at a static key."""
        value = self.value
        out = value.picked(key) if isinstance(value, Value) else value[key]
        if out.shape or Ellipsis in key:
            return View(self, gather, {"key": key}, out) if self.storage or value.shape else _fresh(out)
        if type(out) is not type(value):
            return wrap(out)
        handle = _new(Tensor)
        handle.value, handle.storage, handle.is_python = out, None, False
        return handle

    def reshape(self, *shape: ShapeLike, order: str = "C", copy: bool | None = None) -> Any:
        reshaped: Function = np.reshape if self._is_ragged() else shapes.reshaped
        return reshaped(self, shape[0] if len(shape) == 1 else shape, order, copy=copy)

    def viewed(self, op: Op, params: dict[str, Any]) -> Numeric:
        """The result of an op for which NumPy may give a view."""
        if op is gather:
            return self.picked(params["key"])
        value = self.value
        out = value.apply(op, (value,), params) if isinstance(value, Traced) else op.evaluate(value, **params)
        if not out.shape and op is not shapes.reshape:
            return wrap(out)
        if (self.storage is None and not value.shape) or (
            op is shapes.reshape and not self._reshapes_in_place(params["shape"])
        ):
            return _fresh(out)
        return View(self, op, params, out)

    def _reshapes_in_place(self, shape: tuple[int, ...]) -> bool:
        try:
            self.layout().reshape(shape, copy=False)
        except ValueError:
            return False
        return True

    def strided_view(self, select: Callable[[np.ndarray], np.ndarray], read: Callable[[Numeric], Numeric]) -> View:
        return View(self, links.strided(select, read), {}, read(self.value))

    def view(self, dtype: DTypeLike | None = None, type: builtins.type | None = None) -> Any:
        if any(isinstance(kind, builtins.type) and is_subclass(kind) for kind in (dtype, type)):
            return np.asarray(self).view(dtype) if type is None else np.asarray(self).view(dtype or self.dtype, type)
        if dtype is None or dtype is np.ndarray or dtype == self.dtype:
            return shapes.reshaped(self, self.shape)
        if {np.dtype(dtype).char, self.dtype.char} not in ({"f", "F"}, {"d", "D"}):
            return np.asarray(self).view(dtype)
        link = links.as_pairs(dtype)
        return View(self, link, {}, link(self.value))

    def copy(self, order: str = "C") -> Any:
        if self.is_scalar or self._is_ragged() or self.is_padded:
            return wrap(self.value)
        value = self.value
        if type(value) is np.ndarray or not isinstance(value, Traced):
            return Tensor(np.array(value, order=order))  # type: ignore[call-overload]
        layout = np.empty_like(self.layout(), order=order)  # type: ignore[call-overload]
        if layout.ndim > 1 and layout.strides != self.layout().strides:
            value = shapes.laid_out(value, "K", layout)  # Later results take their order from the real data.
        return _fresh(value, layout)

    def __copy__(self) -> Numeric:
        return self.copy("K")

    def __deepcopy__(self, memo: dict[object, object]) -> Numeric:
        return np.array(self.concrete())[() if self.is_scalar else ...] if NUMBERS_ONLY in memo else self.copy("K")

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        return self.escape("pickled").__reduce_ex__(protocol)

    # Writes

    def __setitem__(self, key: Any, new: Any) -> None:
        if self.is_scalar:
            raise TypeError(f"'numpy.{self.dtype}' object does not support item assignment")
        if self._starts_with_mask(key):
            return self[:, *key[1:]].__setitem__(key[0], new)
        if self._is_mask(key):
            # No count of the mask is needed for these, so compiled code serves every mask.
            whole = part.spread(key.value) if isinstance(part := unwrap(new), Value) else None
            if whole.shape == self.shape if whole is not None else not np.shape(new):
                mask = key.value[..., *[None] * (self.ndim - key.ndim)] if self.ndim > key.ndim else key.value
                chosen = np.where(mask, self._fitted(new if whole is None else whole), self.value)
                return self.write((Ellipsis,), (), chosen)
        entries, indices = ((key,), ()) if type(key) is int else split_key(key, self.shape)
        if type(new) is View and new.parent is self and new.params == {"key": entries} and not indices:
            return None  # The last step of `x[key] += y`, which has already written through the view.
        new = self._fitted(new)
        if new.shape and new.shape[0] == 1:
            rank = len(gather.infer(self, *indices, key=entries).shape)
            new = new.reshape(new.shape[-rank:] if rank else ()) if len(new.shape) > rank else new
        return self.write(entries, tuple(map(unwrap, indices)), new)

    def _fitted(self, new: object) -> Numeric:
        return arithmetic.cast(unwrap(as_array(new)), self.dtype)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        if self.passive and not copy and not self.is_scalar:
            return np.asarray(self.lend(), dtype)
        return Value.__array__(self, dtype)

    def __array_wrap__(
        self, array: np.ndarray, context: object = None, return_scalar: bool = False
    ) -> np.ndarray | np.generic:
        return array[()] if return_scalar else array

    def adopt(self, fresh: np.ndarray) -> Numeric:
        return wrap(fresh)

    def numpy(self) -> Any:
        """A copy of the value as a plain array or NumPy scalar. It carries no gradient."""
        return np.array(self.observe())[()]

    @property
    def T(self) -> Any:  # type: ignore[override]
        params: dict[str, object] = {"axes": shapes.reversed_axes(self.ndim)}
        if self.is_padded:
            return View.of_padded(self, shapes.transpose, params)
        return self.viewed(shapes.transpose, params)

    def _plain_attribute(self, name: str) -> object:
        if not hasattr(self.__class__, name):
            raise AttributeError(f"'numpy.{self.__class__.__name__}' object has no attribute {name!r}")
        if self.is_scalar:
            return getattr(self.observe() if name == "is_integer" else self.escape(f"read by .{name}"), name)
        return getattr(self.lend() if self.passive else self.escape(f"read by .{name}"), name)

    def __hash__(self) -> int:
        # A graph's tensors are the keys of feeds.
        return id(self) if hasattr(self.value, "name") else Value.__hash__(self)

    def __str__(self) -> str:
        try:
            return as_text(str(self.observe()), self.value)
        except UnsupportedError:
            return repr(self.value)

    def __format__(self, spec: str) -> str:
        return as_text(format(self.observe(), spec), self.value) if spec else str(self)

    def __repr__(self) -> str:
        return self.value.plain_repr() if hasattr(type(self.value), "plain_repr") else f"Tensor({self})"


# The rest of ndarray and float (tobytes, ctypes, is_integer ...) is for plain data. A `__getattr__` would slow down
# every other attribute of a tensor.
for _name in {*dir(np.ndarray), *dir(np.float64), *dir(np.int64)} - set(dir(Tensor)):
    if not _name.startswith("_"):
        setattr(Tensor, _name, property(functools.partial(Tensor._plain_attribute, name=_name)))


def _wrap_plain(x: object) -> object:
    """Wrap a plain function's result, unless it is a view, whose base may be written behind our back."""
    return x if type(x) is np.ndarray and x.base is not None and getrefcount(x.base) != SOLE else wrap(x)


def _fresh(value: Numeric, layout: np.ndarray | None = None) -> Tensor:
    """A mutable tensor that shares nothing, in C order unless `layout` says otherwise."""
    tensor = Tensor(value)
    tensor.storage = Storage()
    tensor.storage.layout = np.empty(value.shape, value.dtype) if layout is None else layout
    return tensor


def _is_entry(key: Key, array: np.ndarray) -> bool:
    return len(key) == array.ndim and {int}.issuperset(map(type, key))


class View(Tensor):
    """A tensor that shares its parent's storage, through one of the `links`.

    Until the storage is first written, it keeps the value that it had when it was made. From then on it reads its
    parent at each use, so that it never holds on to a buffer which a write wants to reuse.
    """

    __slots__ = ("_layout", "_like", "depth", "first_value", "link", "may_overlap", "params", "parent")
    depth: float
    may_overlap: bool
    is_python = False  # type: ignore[misc]

    def __init__(self, parent: Tensor, link: links.Link | Op, params: dict[str, object], value: object) -> None:
        storage = parent.storage
        if storage is None:
            storage = parent.storage = Storage()
        self.parent, self.link, self.params = parent, link, params
        self.storage = storage
        self._layout: np.ndarray | None = None
        self._like: Value | None = None
        self.depth, self.may_overlap = (parent.depth + 1, parent.may_overlap) if type(parent) is View else (1, False)
        if type(link) is links.Link:
            self.depth, self.may_overlap = (
                self.depth if link.is_fixed else -math.inf,
                self.may_overlap or link.may_overlap,
            )
        if self.depth > _LONG_CHAIN:
            self._shorten_chain()
        self.first_value = None if storage.written else value

    def _shorten_chain(self) -> None:
        """Link this view to the root afresh, so that `u = u[1:]` in a loop costs the same at every pass."""
        root = self.root
        if root.bundle() is None and links.is_dense(root.layout()):
            direct = links.view_as(self.layout(), root.layout(), root)
            self.parent, self.link, self.params, self.depth = direct.parent, direct.link, direct.params, direct.depth

    def _positions(self) -> Numeric:
        """For each entry, its place in the flattened root."""
        parent = self.parent
        whole = parent._positions() if type(parent) is View else np.arange(parent.size).reshape(parent.shape)
        return self.link(whole, **self.params)

    @classmethod
    def of_padded(cls, parent: Tensor, link: Any, params: dict[str, object]) -> View:
        """A view that may have traced lengths, or whose parent may. It asks for no layout, which would fix them."""
        view = cls(parent, link, params, value := link(parent.value, **params))
        view._like = value
        return view

    @property
    def value(self) -> Any:  # type: ignore[override]
        if not self.storage.written:
            return self.first_value
        self.first_value = None
        whole = self.parent.value
        quick = self.link is gather and isinstance(whole, Value)
        part = whole.picked(self.params["key"]) if quick else self.link(whole, **self.params)
        return detached(part) if self._like is None and not self.storage.lent and 2 * part.size <= whole.size else part

    def _model(self) -> object:
        """Something with this view's shape and dtype."""
        return self._like if self._like is not None else self.layout() if self.storage.written else self.first_value

    shape = Tensor.shape.getter(lambda self: self._model().shape)
    dtype = property(lambda self: self._model().dtype)
    ndim = property(lambda self: self._model().ndim)
    is_padded = property(lambda self: self._like is not None and self._like.is_padded)
    root = base = property(lambda self: self.parent.root)  # type: ignore[assignment]

    def layout(self) -> np.ndarray:
        if self._layout is None:
            self._layout = links.select(self.link, self.params, self.parent.layout())
        return self._layout

    def lend(self) -> np.ndarray:
        return links.select(self.link, self.params, self.parent.lend())

    def write(self, key: Key, indices: tuple[object, ...], new: Numeric) -> None:
        if not self.layout().flags.writeable:
            raise ValueError("assignment destination is read-only")
        self.first_value, self.storage.written = None, True
        if self.may_overlap and _is_entry(key, self.layout()) and (place := self._place_in_root(key)) is not None:
            self.root.write(place, (), new)
        elif self.may_overlap and self.dtype == self.root.dtype:  # Entries that are not written must not be put back.
            places = gather(self._positions(), *indices, key=key)
            self.root.flat[places] = np.broadcast_to(new, places.shape)
        elif key in WHOLE and new.shape in (self.shape, ()):
            links.write_back(self.link, self.params, self.parent, new)
        elif self._is_costly_for(key) and (place := self._place_in_root(key)) is not None:
            self.root.write(place, (), new)
        else:
            links.write_back(self.link, self.params, self.parent, update(self.value, new, *indices, key=key))

    def overwrite(self, new: Numeric) -> None:
        if self._like is None or type(self.link) is not links.Link:
            return self.write((Ellipsis,), (), new)
        self.first_value, self.storage.written = None, True
        return self.link.write_back(self.parent, new)

    def picked(self, key: Key) -> Numeric:
        if self._is_costly_for(key) and (place := self._place_in_root(key)) is not None:
            return self.root.picked(place)
        return Tensor.picked(self, key)

    def _is_costly_for(self, key: Key) -> bool:
        """Whether going through this view would copy it, or give it a large cotangent, for the sake of a part."""
        if self.storage.written:
            layout = self.layout()
            return layout.size > _MANY_ENTRIES or _is_entry(key, layout)
        data = innermost(self.first_value)
        return type(data) is np.ndarray and data.size > _MANY_ENTRIES and _is_entry(key, data)

    def _place_in_root(self, key: Key) -> Key | None:
        tensor: Tensor = self
        is_entry = _is_entry(key, self.layout())  # Its address tells its place, whatever the strides.
        while type(tensor) is View and (type(tensor.link) is not links.Link or is_entry and tensor.link.may_overlap):
            tensor = tensor.parent
        return None if type(tensor) is View else links.place_in_root(self.layout(), tensor.layout(), key)


_REFLECTED = install_operators(Tensor, View, wrap)
