"""Comparisons, truth, `len`, `in`, `with` and text as the interpreter does them, but with special methods followed.

if a < b: ...    becomes    if Compared(a) < b: ...    which runs the twin of `type(a).__lt__`
"""

import functools
import numbers
import operator
from collections.abc import Callable
from types import ModuleType, NoneType

import numpy as np

from autodiff.capture import aliases
from autodiff.capture.blocks import role_of
from autodiff.capture.handles import HOLDER, NUMBERS, OPAQUE, TENSORS, TRACED, survey
from autodiff.capture.observer import Use, current
from autodiff.capture.operators import attempts_with_holder, bound, get_item, iterate
from autodiff.capture.origins import special
from autodiff.capture.resolver import Resolved, is_followed, resolve
from autodiff.tensor.tensor import Tensor
from gradients.traced import Array

SIMPLE = NUMBERS | TENSORS | {np.ndarray, str, bytes, range, type, ModuleType, NoneType}
"""Types that hold no objects, and have no special methods to follow."""
_NUMERIC = (np.ndarray, np.generic)
REFLECTIONS = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "eq": "eq", "ne": "ne"}


def _expose(*operands: object, use: Use = Use.TEST) -> None:
    """Tell an observer of operands whose methods are about to run unfollowed."""
    if (observer := current.get()) is not None:
        for x in operands:
            if type(x) not in SIMPLE:
                observer.expose(x, use)


def _whole(sequence: Array) -> Array:
    """`sequence`, whose items are about to be read one by one. An observer may have been holding them as a table."""
    observer = current.get()
    return sequence if observer is None else observer.iterate(sequence)


def truth(x: object) -> bool:
    """`bool(x)`."""
    method = special(type(x), "__bool__")
    if is_followed(method):
        answer = resolve(method)(x)
        # A comparison of Python's floats gives a bool, where that of tensors gives NumPy's.
        if type(answer) is not bool and not (isinstance(answer, np.bool_)):
            raise TypeError(f"__bool__ should return bool, returned {type(answer).__name__}")
        return bool(answer)
    if method is None and is_followed(special(type(x), "__len__")):
        return length(x) > 0
    if not isinstance(x, (list, tuple, dict, set)) and (method or special(type(x), "__len__")):
        _expose(x)
    return bool(aliases.current(x))


def length(x: object) -> int:
    """`len(x)`."""
    method = special(type(x), "__len__")
    if not is_followed(method):
        return len(x)  # type: ignore[arg-type]
    count = operator.index(resolve(method)(x))
    if count < 0:
        raise ValueError("__len__() should return >= 0")
    return count


def _comparison(x: object, name: str) -> Callable[[object], object] | None:
    """The bound method of `x` for a comparison, if it has Python to follow."""
    method = special(type(x), f"__{name}__")
    if is_followed(method):
        return resolve(method.__get__(x, type(x)))
    if method is object.__ne__ and (equals := _comparison(x, "eq")):
        return lambda y: NotImplemented if (answer := equals(y)) is NotImplemented else not truth(answer)
    return None


def compare(name: str, x: object, y: object) -> object:
    """`x < y` for the name "lt", and so on."""
    x, y = aliases.current(x), aliases.current(y)
    found = survey((x, y)) if isinstance(x, _NUMERIC) or isinstance(y, _NUMERIC) else 0
    if found & HOLDER and found & (TRACED | OPAQUE) and not isinstance(x, (list, tuple)):
        for method, owner, other in attempts_with_holder(("", f"__{name}__", f"__{REFLECTIONS[name]}__"), x, y):
            if method is not None and (answer := bound(method, owner)(other)) is not NotImplemented:
                return answer
    if name in ("eq", "ne") and type(x) is type(y) in (list, tuple) and not SIMPLE.issuperset(map(type, (*x, *y))):
        x, y = _whole(x), _whole(y)
        return (len(x) == len(y) and all(a is b or truth(compare("eq", a, b)) for a, b in zip(x, y))) == (name == "eq")
    attempts = [(x, name, y), (y, REFLECTIONS[name], x)]
    if type(y) is not type(x) and issubclass(type(y), type(x)):
        attempts.reverse()
    methods = [_comparison(owner, relation) for owner, relation, _ in attempts]
    if not any(methods):
        _expose(*[z for z in (x, y) if special(type(z), f"__{name}__") is not special(object, f"__{name}__")])
        return getattr(operator, name)(x, y)
    for method, (owner, relation, other) in zip(methods, attempts):
        if method is None:
            _expose(owner)
            method = functools.partial(special(type(owner), f"__{relation}__"), owner)
        if (answer := method(other)) is not NotImplemented:
            return answer
    if name in ("eq", "ne"):
        return (x is y) == (name == "eq")
    symbol = {"lt": "<", "le": "<=", "gt": ">", "ge": ">="}[name]
    raise TypeError(f"'{symbol}' not supported between instances of '{type(x).__name__}' and '{type(y).__name__}'")


def contains(container: Array, item: object) -> bool:
    """`item in container`."""
    kind = type(container)
    if _is_looked_up(container, item):  # Its hash would drop its gradient. A comparison is a decision like others.
        return any(truth(item == key) for key in iterate(container) if isinstance(key, numbers.Real))
    method = special(kind, "__contains__")
    if is_followed(method):
        return truth(resolve(method)(container, item))
    is_scanned = method is None and any(is_followed(special(kind, name)) for name in ("__iter__", "__getitem__"))
    if is_scanned or (kind in (list, tuple) and not SIMPLE.issuperset(map(type, (item, *container)))):
        return any(x is item or truth(compare("eq", x, item)) for x in iterate(_whole(container)))
    if issubclass(kind, (dict, set, frozenset)):
        _expose(item, use=Use.KEY)
    else:
        _expose(item, container)
    return item in aliases.current(container)


def _is_looked_up(container: object, item: object) -> bool:
    is_hashed = type(container) in (dict, set, frozenset) or role_of(type(container)) == "labels"
    return is_hashed and isinstance(item, Tensor) and item.is_scalar and item.dtype.kind == "f" and not item.passive


def as_dict(mapping: Array) -> object:
    """What `**mapping` spreads."""
    if type(mapping) is dict or not is_followed(special(type(mapping), "keys")) or isinstance(mapping, dict):
        return mapping
    return {key: get_item(mapping, key) for key in iterate(resolve(mapping.keys)())}


def delegated(iterable: object) -> object:
    """What `yield from iterable` takes its items from. A generator has to stay itself, to be sent values."""
    return iterate(iterable) if is_followed(special(type(iterable), "__iter__")) else iterable


def text(convert: Callable[..., str], x: object, *spec: str) -> str:
    """`str(x)`, `repr(x)` or `format(x, spec)`, as `convert` says."""
    kind = type(x)
    method = special(kind, f"__{convert.__name__}__")
    if method is object.__format__ and spec in ((), ("",)):
        return text(str, x)
    if method is object.__str__:
        return text(repr, x)
    if is_followed(method):
        return resolve(method)(x, *(spec or [""] * (convert is format)))
    _expose(x, use=Use.TEXT)
    return convert(aliases.current(x), *spec)


class StandIn:
    """Takes the place of `subject` during one instruction, and sends that instruction to the functions above."""

    __slots__ = ("subject",)

    def __init__(self, subject: object) -> None:
        self.subject = subject


class Compared(StandIn):
    __slots__ = ()


class Tested(StandIn):
    """For a comparison whose truth is taken at once, with no hook in between."""

    __slots__ = ()


class Searched(StandIn):
    __slots__ = ()

    def __contains__(self, item: object) -> bool:
        return contains(self.subject, item)


class Shown(StandIn):
    __slots__ = ()

    def __str__(self) -> str:
        return text(str, self.subject)

    def __repr__(self) -> str:
        return text(repr, self.subject)

    def __format__(self, spec: str) -> str:
        return text(format, self.subject, spec)


class Entered(StandIn):
    """The interpreter looks up both methods before it calls either, and keeps `__exit__` for later."""

    __slots__ = ()

    def _method(self, name: str) -> Resolved:
        kind = type(self.subject)
        method = special(kind, name)
        return Resolved(method.__get__(self.subject, kind) if hasattr(method, "__get__") else method)

    __enter__ = property(lambda self: self._method("__enter__"))
    __exit__ = property(lambda self: self._method("__exit__"))


def _add_comparison(name: str) -> None:
    setattr(Compared, f"__{name}__", lambda self, other: compare(name, self.subject, other))
    setattr(Tested, f"__{name}__", lambda self, other: truth(compare(name, self.subject, other)))


for _name in REFLECTIONS:
    _add_comparison(_name)
