"""Python's builtins and `operator`: conversions that would drop a gradient, and special methods called from C."""

from __future__ import annotations

import functools
import inspect
import operator
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import CodeType, FunctionType, UnionType
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from autodiff.capture import attributes, once, operators, protocols
from autodiff.capture.eager import INERT, SCALARS_AND_TENSORS
from autodiff.capture.handles import NUMBERS, TENSORS, peek
from autodiff.capture.origins import special
from autodiff.capture.resolver import DELEGATES, Transparent, is_followed, override, report, resolve
from autodiff.capture.twins import twin
from autodiff.capture.unfollowed import call_compiled
from autodiff.tape.decisions import window
from autodiff.tensor.mirror import Mirror
from autodiff.tensor.signatures import Function, Named
from autodiff.tensor.tensor import Tensor, as_python, unwrap, wrap
from gradients import Traced
from gradients.base.arithmetic import cast

_MISSING: object = object()
_ARRAY = np.zeros(1)


def is_traced(x: object) -> bool:
    return issubclass(type(x), Traced) and isinstance(unwrap(x), Traced)


def as_scalar(x: object, dtype: DTypeLike) -> object:
    """The single number in the traced `x`, as an immutable scalar of `dtype`."""
    value = unwrap(x)
    if value.shape:
        if value.size != 1:
            raise TypeError("only 0-dimensional arrays can be converted to Python scalars")
        value = value.reshape(())
    return as_python(wrap(value if value.dtype == dtype else cast(value, dtype)))


@override(float)
def to_float(x: Any = 0.0, /) -> Any:
    if is_traced(x):
        return as_scalar(x.real if x.dtype.kind == "c" else x, np.float64)
    convert = None if type(x) in INERT else special(type(x), "__float__")
    return to_float(resolve(convert)(x)) if is_followed(convert) or isinstance(x, Mirror) else float(x)


@override(complex)
def to_complex(*args: Any, **kwargs: Any) -> Any:
    if len(args) == 1 and not kwargs and type(args[0]) not in INERT:
        convert = special(type(args[0]), "__complex__") or special(type(args[0]), "__float__")
        args = (resolve(convert)(args[0]),) if is_followed(convert) else args
    if not any(map(is_traced, (*args, *kwargs.values()))):
        return complex(*args, **kwargs)
    parts = dict(zip(("real", "imag"), args)) | kwargs
    return as_scalar(parts.get("real", 0) + 1j * parts["imag"] if "imag" in parts else parts["real"], np.complex128)


@override(type)
def type_of(*args: object, **kwargs: object) -> object:
    return (
        args[0].__class__ if len(args) == 1 and issubclass(type(args[0]), (Tensor, Mirror)) else type(*args, **kwargs)
    )


@override(isinstance)
def is_instance(x: Any, kinds: type | tuple[type, ...] | UnionType, /) -> bool:
    """A tensor has the methods of an array even if it is a scalar, which would make that an `Iterable`."""
    found = isinstance(x, kinds)
    if found and type(x) in TENSORS and x.is_scalar and not isinstance(x.__class__(), kinds):
        return not isinstance(_ARRAY, kinds)
    return found


@override(len)
def length(x: Any, /) -> int:
    return len(x) if type(x) in INERT else protocols.length(x)


@override(bool)
def truth(x: object = False, /) -> bool:
    return bool(x) if type(x) in INERT else protocols.truth(x)


def _delegates(builtin: Function, name: str, finish: Callable[[Any], Any] = lambda x: x) -> None:
    """Follow the special method by which `builtin` asks its first argument for the answer."""

    @override(builtin)
    def run(*args: object, **kwargs: object) -> object:
        method = special(type(args[0]), name) if args and type(args[0]) not in INERT else None
        return finish(resolve(method)(*args, **kwargs)) if is_followed(method) else builtin(*args, **kwargs)

    DELEGATES[id(builtin)] = (name,)


def _shows(builtin: Any, *names: str) -> None:
    @override(builtin)
    def run(*args: Any, **kwargs: Any) -> str:
        is_shown = len(args) in (1, 1 + (builtin is format)) and not kwargs and type(args[0]) not in INERT
        return protocols.text(builtin, *args) if is_shown else builtin(*args, **kwargs)

    DELEGATES[id(builtin)] = names


def _tests_items(builtin: Function) -> None:
    override(builtin)(lambda items, /: builtin(map(truth, operators.iterate(items))))


@override(abs)
def absolute(x: Any, /) -> object:
    return abs(x) if type(x) in SCALARS_AND_TENSORS else operators.unary(operator.abs, x)


@override(pow)
def power(base: Any, exp: Any, mod: Any = None) -> object:
    return _arithmetic(operator.pow, base, exp) if mod is None else pow(base, exp, mod)


def _arithmetic(function: Callable[[object, object], object], x: object, y: object) -> object:
    if type(x) in SCALARS_AND_TENSORS and type(y) in SCALARS_AND_TENSORS:
        return function(x, y)
    return operators.binary(function, x, y)


@override(sum)
def total(iterable: Iterable[object], /, start: Any = 0) -> object:
    items = iter(operators.iterate(iterable))
    numbers: list[Any] = []
    for item in items:
        if type(item) not in NUMBERS:
            # Each item is added as it comes: a generator may refill one buffer, and its loop is re-rolled as a whole.
            start = _arithmetic(operator.add, sum(numbers, start), item)
            return functools.reduce(functools.partial(_arithmetic, operator.add), items, start)
        numbers.append(item)
    return sum(numbers, start)


def _extreme(builtin: Any, ufunc: np.ufunc, beats: Callable[[Any, Any], Any]) -> None:
    def better(best: Any, other: Any) -> Any:
        x, y = peek(best), peek(other)
        if x is None or y is None:
            return np.where(np.isnan(other), best, ufunc(best, other))[()]  # No branch, so nothing to guard.
        if x == y:
            return ufunc(best, other)  # A tie shares the gradient.
        if window(best)[1] or window(other)[1]:  # As in `max(r, 1e-15)`, a guard that the tape has to see.
            x, y = best, other
        return other if beats(y, x) else best

    def best_of_many(items: Sequence[Any]) -> object:
        """Taken two at a time, three that tie would not get equal shares."""
        values: list[Any] = list(map(peek, items))
        if any(x is None for x in values):
            row = np.stack(items)
            worst = -np.inf if builtin is max else np.inf  # Python passes over every NaN but a leading one.
            return ufunc.reduce(np.where(np.isnan(row) & (np.arange(len(row)) > 0), worst, row))
        best = builtin(range(len(items)), key=values.__getitem__)
        tied = [x for x, value in zip(items, values) if value == values[best]]
        return ufunc.reduce(np.stack(tied)) if len(tied) > 1 and any(map(is_traced, tied)) else items[best]

    @override(builtin)
    def run(*args: Any, **kwargs: Any) -> object:
        if kwargs.get("key") is not None:
            return builtin(*args, **kwargs | {"key": resolve(kwargs["key"])})
        if len(args) == 1:
            args = (list(operators.iterate(args[0])),)
        items = args[0] if len(args) == 1 else args
        if NUMBERS.issuperset(map(type, items)) or not any(map(is_traced, items)):
            return builtin(*args, **kwargs)
        if all(type(x) in SCALARS_AND_TENSORS and not getattr(x, "shape", ()) for x in items):
            is_float = len(items) > 2 and all(x.dtype == float for x in items if is_traced(x))
            return best_of_many(items) if is_float else functools.reduce(better, items)
        return builtin(*args, **kwargs)


@override(next)
def next_item(iterator: object, default: object = _MISSING, /) -> object:
    once.before_advance(iterator)
    try:
        return operators.advance(iterator)
    except StopIteration:
        if default is _MISSING:
            raise
        return default


@override(getattr)
def get_attribute(owner: object, name: str, default: object = _MISSING, /) -> object:
    try:
        return attributes.get_attribute(owner, name)
    except AttributeError:
        if default is _MISSING:
            raise
        return default


@override(hasattr)
def has_attribute(owner: object, name: str, /) -> bool:
    absent = object()
    return get_attribute(owner, name, absent) is not absent


@functools.lru_cache(maxsize=256)
def _compiled(source: str | bytes, mode: str) -> CodeType:
    blanks: Any = " \t" if isinstance(source, str) else b" \t"
    return compile(source.lstrip(blanks) if mode == "eval" else source, "<string>", mode, dont_inherit=True)


def _evaluates(builtin: Named) -> None:
    @override(builtin)
    def run(
        source: str | bytes | CodeType,
        /,
        globals: dict[str, object] | None = None,
        locals: Mapping[str, object] | None = None,
        **options: object,
    ) -> object:
        if globals is None:
            caller = sys._getframe(1)
            globals, locals = caller.f_globals, caller.f_locals if locals is None else locals
        code = _compiled(source, builtin.__name__) if isinstance(source, (str, bytes)) else source
        if isinstance(code, CodeType) and not code.co_freevars:
            code = twin(FunctionType(code, globals), False).__code__
        return builtin(code, globals, locals, **options)


def _reads_buffer(builtin: Function) -> None:
    @override(builtin)
    def run(*args: object, **kwargs: object) -> object:
        if len(args) == 1 and isinstance(args[0], Tensor) and args[0].shape:
            return builtin(args[0].lend() if args[0].passive else args[0].escape("read as bytes"))
        return builtin(*args, **kwargs)


def _collects(builtin: Function, run: Function) -> None:
    """It reads the items of its argument and no more: of a dict only the keys."""

    def collect(*args: object, **kwargs: object) -> object:
        if args and builtin is dict:
            args = (protocols.as_dict(args[0]), *args[1:])
        if args and builtin is not dict and (type(args[0]) is dict or is_followed(special(type(args[0]), "__iter__"))):
            args = (list(operators.iterate(args[0])), *args[1:])
        return report(builtin, run, *args, **kwargs)

    override(builtin)(Transparent(collect))


def _sorted(items: Any, /, *, key: Function | None = None, reverse: bool = False) -> list[object]:
    return sorted(items, key=key and resolve(key), reverse=reverse)


def _consumes(function: Function) -> None:
    override(function)(lambda *args, **kwargs: function(*map(operators.iterate, args), **kwargs))


_function: object
for _function in (set, frozenset, dict):
    _collects(_function, _function)
_collects(sorted, _sorted)
for _function in (inspect.signature, inspect.getfullargspec, inspect.isclass, inspect.isfunction, inspect.ismethod):
    override(_function)(Transparent(_function))  # They read the code of a method, and nothing of its object.
for _function in (inspect.Signature.bind, inspect.Signature.bind_partial, inspect.BoundArguments.apply_defaults):
    override(_function)(Transparent(_function))  # They only sort arguments by name.
_reads_buffer(bytes)
_reads_buffer(bytearray)
_evaluates(eval)
_evaluates(exec)
_extreme(max, np.maximum, operator.gt)
_extreme(min, np.minimum, operator.lt)
override(setattr)(attributes.set_attribute)
override(object.__getattribute__)(Transparent(attributes.get_past_class))
override(object.__setattr__)(attributes.set_past_class)
override(operator.getitem)(Transparent(operators.get_item))
override(operator.setitem)(Transparent(operators.set_item))
override(memoryview)(lambda x: call_compiled(memoryview, (x,), {}))
override(operator.truth)(truth)
override(operator.not_)(lambda x, /: not truth(x))
override(operator.contains)(Transparent(protocols.contains))
for _name in protocols.REFLECTIONS:
    override(getattr(operator, _name))(Transparent(protocols.compare, _name))
_delegates(int, "__int__", int)
_delegates(hash, "__hash__", operator.index)
_delegates(iter, "__iter__")
_delegates(round, "__round__")
_delegates(reversed, "__reversed__", operators.iterate)
_shows(repr, "__repr__")
_shows(str, "__str__", "__repr__")
_shows(format, "__format__", "__str__", "__repr__")
_tests_items(all)
_tests_items(any)
DELEGATES.update({id(len): ("__len__",), id(bool): ("__bool__", "__len__"), id(float): ("__float__",)})
DELEGATES.update({id(abs): ("__abs__",), id(next): ("__next__",)})
for _function in (list, tuple, zip, enumerate):
    _consumes(_function)
DELEGATES.update({id(list): ("__iter__",), id(tuple): ("__iter__",)})
for _function in operators.BINARY | operators.IN_PLACE:
    override(_function)(Transparent(_arithmetic, _function))
for _function in operators.UNARY:
    override(_function)(Transparent(operators.unary, _function))
