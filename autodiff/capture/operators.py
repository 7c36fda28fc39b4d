"""Operators, subscripts and iteration as the interpreter does them, but with special methods followed."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterator
from types import FunctionType, GeneratorType
from typing import Any

import numpy as np

from autodiff.capture import aliases, flags, leftovers, once
from autodiff.capture.handles import HOLDER, NUMBERS, OPAQUE, PASSIVE, TRACED, adopt, survey
from autodiff.capture.observer import DELETED, current
from autodiff.capture.origins import special
from autodiff.capture.resolver import has_array_methods, is_followed, report, resolve
from autodiff.capture.twins import is_twin
from autodiff.capture.unfollowed import call_compiled
from autodiff.tape.borrowed import before_write
from autodiff.tensor import escapes
from autodiff.tensor.mirror import bare, is_subclass
from autodiff.tensor.shadows import SHADOWS
from autodiff.tensor.signatures import Function
from autodiff.tensor.tensor import Tensor, View, unwrap
from autodiff.tensor.value import ARITHMETIC, COMPARISONS
from gradients import Traced
from gradients.arrays import PYTHON_NUMBERS, as_array
from gradients.traced import map_nested, may_vary, observe, traced_within

BINARY = {getattr(operator, f"__{name}__"): (f"__{name}__", f"__r{name}__") for name in ARITHMETIC}
IN_PLACE = {
    getattr(operator, f"__i{name}__"): (f"__i{name}__", getattr(operator, f"__{name}__")) for name in ARITHMETIC
}
UNARY = {getattr(operator, name): f"__{name}__" for name in ("neg", "pos", "invert", "abs")}
SEQUENCES = (list, tuple, str, bytes)
ARRAYS_AND_NUMBERS = NUMBERS | {np.ndarray}


def _array_operator(ufunc: np.ufunc, form: str) -> Callable[[object, object], object]:
    """An operator of ndarray's, which is its ufunc unless the other operand asks to be deferred to."""

    def method(self: object, other: Any) -> object:
        if form == "r":
            return resolve(ufunc)(other, self)
        if hasattr(type(other), "__array_ufunc__"):
            defers = type(other).__array_ufunc__ is None and not form
        else:
            defers = hasattr(type(other), "__array_priority__") and other.__array_priority__ > 0
        return NotImplemented if defers else resolve(ufunc)(self, other, **{"out": (self,)} if form else {})

    return method


ARRAY_OPERATORS = {
    f"__{form}{name}__": _array_operator(ufunc, form)
    for name, ufunc in (ARITHMETIC | COMPARISONS).items()
    for form in (("", "r", "i") if name in ARITHMETIC else ("",))
}


def attempts_with_holder(
    names: tuple[str, str, str], left: object, right: object
) -> list[tuple[object, object, object]]:
    """The methods that Python tries for an operator with these in-place, forward and reflected `names`, in order.

    Each comes with its two operands. ndarray's and a tensor's own are replaced, as they would not follow the holder's.
    """

    def attempt(name: str, owner: object, other: object) -> tuple[object, object, object]:
        is_scalar = isinstance(owner, np.generic)
        method = special(np.ndarray if isinstance(owner, Tensor) or is_scalar else type(owner), name)
        if is_scalar and (name == names[0] or not is_subclass(type(other))):
            method = None  # It may stand for a Python float, which leaves the operator to the holder.
        return ARRAY_OPERATORS[name] if method and method is special(np.ndarray, name) else method, owner, other

    in_place, forward, reflected = map(attempt, names, (left, left, right), (right, right, left))
    overrides = isinstance(right, left.__class__) and special(right.__class__, names[2]) is not special(
        left.__class__, names[2]
    )
    last = [(ARRAY_OPERATORS[names[1]], left, right)] if isinstance(left, np.generic) else []
    return [in_place, *([reflected, forward] if overrides else [forward, reflected]), *last]


def binary(function: Callable[[object, object], object], left: object, right: object) -> Any:
    """`function(left, right)`, for one of `operator`'s arithmetic functions, in place or not."""
    in_place, plain = IN_PLACE.get(function, (None, function))
    if flags.is_flag(right) and flags.is_flag(left) and plain in (operator.add, operator.sub):
        return flags.arithmetic(plain, left, right)
    if in_place and issubclass(type(left), np.ndarray):
        once.before_write(left)
        if (shadow := aliases.receiver(left, right)) is not left:
            binary(function, shadow, right)
            return left
        before_write(left)
    elif in_place and type(left) in (list, dict):
        leftovers.note_items(left)
    if SHADOWS:
        left, right = (
            aliases.current(left),
            aliases.map_arrays(aliases.current, right) if isinstance(left, np.ndarray) else aliases.current(right),
        )
    if _holds_objects(left) and isinstance(right, Tensor) or _holds_objects(right) and isinstance(left, Tensor):
        return _entry_by_entry(function, left, right)
    if type(left) in ARRAYS_AND_NUMBERS and type(right) in ARRAYS_AND_NUMBERS:
        return _unfollowed(function, left, right)
    found = 0 if isinstance(left, SEQUENCES) or isinstance(right, SEQUENCES) else survey((left, right))
    if found & HOLDER and not found & (TRACED | OPAQUE) and not any(map(has_own_python, (left, right))):
        return report(function, lambda *operands: call_compiled(function, operands, {}), left, right)

    name, reflected = BINARY[plain]
    if found & HOLDER or is_subclass(type(left)) and survey((right,)) & TRACED:
        attempts = attempts_with_holder((in_place or "", name, reflected), left, right)
    else:
        attempts = [(special(type(left), name), left, right)]
        if type(right) is not type(left):
            attempt = (special(type(right), reflected), right, left)
            overrides = issubclass(type(right), type(left)) and attempt[0] is not special(type(left), reflected)
            attempts.insert(0 if overrides else 1, attempt)
        if in_place:
            attempts.insert(0, (special(type(left), in_place), left, right))
        if not any(is_followed(method) for method, _, _ in attempts):
            return _unfollowed(function, left, right)

    for method, owner, other in attempts:
        # A sequence joins and repeats only once the other operand has declined.
        if method is not None and (is_followed(method) or not isinstance(owner, SEQUENCES) or name == "__mod__"):
            result = bound(method, owner)(other)
            if result is not NotImplemented:
                return result
    return function(left, right)


def _holds_objects(x: object) -> bool:
    return type(x) is np.ndarray and x.dtype.kind == "O"


def _entry_by_entry(function: Callable[[object, object], object], left: object, right: object) -> object:
    """An operator between a tensor and an array of objects, whose own operators are followed."""
    operands = [np.array(x, object) if not isinstance(x, Tensor) else x.astype(object) for x in (left, right)]
    if function in (operator.matmul, operator.imatmul):
        return operands[0] @ operands[1]
    result = np.frompyfunc(functools.partial(binary, IN_PLACE.get(function, (None, function))[1]), 2, 1)(*operands)
    if function not in IN_PLACE or getattr(left, "is_scalar", False):
        return result
    set_item(left, Ellipsis, result.tolist() if isinstance(left, Tensor) else result)
    return left


def has_own_python(x: object) -> bool:
    """Whether `x` is of a subclass of ndarray with methods that are followed even on plain entries."""
    return is_subclass(type(x)) and not str(type(x).__module__).startswith(("numpy", "scipy"))


def bound(method: Any, owner: Any) -> Function:
    """The special method `method` of `owner`, resolved."""
    if type(method) is FunctionType and method.__module__ == __name__ or type(owner) in PYTHON_NUMBERS:
        return functools.partial(method, owner)
    return resolve(method.__get__(owner, type(owner)) if hasattr(method, "__get__") else method)


def _unfollowed(function: Function, *operands: object) -> object:
    return report(function, lambda *operands: adopt([function(*operands)]), *operands)


def _special(x: object, name: str) -> Function | None:
    """The special method `name` of `x`, if it is to be resolved: it is Python, or ndarray's for a subclass."""
    method = special(type(x), name)
    return method if is_followed(method) or (is_subclass(type(x)) and survey((x,)) & TRACED) else None


def unary(function: Callable[[Any], Any], operand: object) -> Any:
    if method := _special(operand, UNARY[function]):
        return resolve(method)(operand)
    return _unfollowed(function, aliases.current(operand))


def get_item(owner: object, key: object) -> Any:
    if method := _special(owner, "__getitem__"):
        return resolve(method)(owner, key)
    owner, observer = aliases.current(owner), current.get()
    key = _as_index(key) if isinstance(owner, np.ndarray) else key
    if observer is not None and (found := observer.look_up(owner, key)) is not None:
        return found
    if type(owner) is np.ndarray and owner.dtype.kind not in "biufc" and traced_within(key):
        value = owner[map_nested(observe, key)]
    elif type(owner) is np.ndarray and traced_within(key):
        value = Tensor(owner)[key]
        value = value.copy() if type(value) is View else value  # A write to it could not reach the plain array.
    elif type(owner) is np.flatiter and SHADOWS:
        value = aliases.current(owner.base).flat[key]
    else:
        value = adopt([owner[key]])
    return value if observer is None else observer.read_item(owner, key, value)


def set_item(owner: Any, key: object, value: object) -> None:
    """`owner[key] = value`, or `del owner[key]` for the value `DELETED`."""
    method = special(type(owner), "__delitem__" if value is DELETED else "__setitem__")
    if is_followed(method):
        resolve(method)(*((owner, key) if value is DELETED else (owner, key, value)))
        return
    if is_subclass(type(owner)) and survey((owner, value)) & (TRACED | OPAQUE):
        owner, key = bare(owner), map_nested(bare, key)
    once.before_write(owner)
    observer = current.get()
    if observer is not None:
        value = observer.store_item(owner, key, value)
        if observer.put(owner, key, value):
            return
    array: Any = owner.base if type(owner) is np.flatiter else owner.obj if type(owner) is memoryview else owner
    if value is DELETED:
        del owner[key]
    elif isinstance(array, np.ndarray) and array.dtype != object:
        key, value = _as_index(key), as_nested_entries(value)
        target = aliases.receiver(array, value)
        if isinstance(target, Tensor):
            (target.flat if type(owner) is np.flatiter else target)[key] = value
        else:
            before_write(array)
            owner[key] = plain_for(array, value)
    else:
        leftovers.note_items(owner)
        owner[key] = value


def _as_index(key: object) -> object:
    parts = key if type(key) is tuple else (key,)
    if not any(has_array_methods(type(part)) for part in parts):
        return key
    return tuple(map(as_entries, key)) if type(key) is tuple else as_entries(key)


def as_entries(x: object) -> Any:
    """What `np.asarray` takes from `x`, if that is a holder or has an `__array__` to follow; otherwise `x`."""
    if type(x) in NUMBERS:
        return x
    if not issubclass(type(x), np.ndarray) and not is_subclass(type(x)):
        convert = special(type(x), "__array__")
        x = resolve(convert)(x) if is_followed(convert) else x
    return aliases.current(bare(x))


def as_nested_entries(x: object) -> Any:
    """As `as_entries`, for what may be nested lists. NumPy asks a holder of one number in a list for its float."""

    def item(y: Any) -> Any:
        is_number = is_subclass(type(y)) and not y.ndim and y.dtype.kind == "f"
        return resolve(float)(y) if is_number else as_entries(y)

    return aliases.map_arrays(item, x) if type(x) in (list, tuple) else as_entries(x)


def plain_for(array: np.ndarray, value: object) -> Any:
    """`value` as it can be written into the plain `array`."""
    if array.dtype.kind == "O" or not survey((value,)) & (TRACED | PASSIVE):
        return value
    value = unwrap(as_array(as_nested_entries(value)))
    if not isinstance(value, Traced):
        return value
    if array.dtype.kind not in "fcV":
        return value.observe()
    if may_vary(value) and value.dtype.kind in "fc":
        raise escapes.write_to_plain_array()
    return np.asarray(value)


def iterate(iterable: Any) -> Any:
    """Something that gives the items of `iterable`, through the twins of its methods if they are Python."""
    kind = type(iterable)
    if hasattr(kind, "__next__"):
        once.before_advance(iterable)
    if kind is np.ndarray:
        return _entries(iterable) if iterable.ndim == 1 and iterable.dtype.kind in "fc" else iterable
    if kind is GeneratorType:
        is_ours = is_twin(iterable.gi_code) or iterable.gi_code is _entries.__code__
        return iterable if is_ours else _until(StopIteration, lambda _: advance(iterable))
    start = special(kind, "__iter__")
    if is_followed(start):
        iterator = resolve(start)(iterable)
        if is_followed(special(type(iterator), "__next__")):
            return _until(StopIteration, lambda _: advance(iterator))
        return iterate(iterator) if type(iterator) is GeneratorType else iterator
    if is_subclass(kind) and iterable.ndim and _special(iterable, "__getitem__"):
        return (get_item(iterable, index) for index in range(len(iterable)))
    if start is None and is_followed(special(kind, "__getitem__")):
        return _until((IndexError, StopIteration), lambda index: get_item(iterable, index))
    return iterable


def _entries(array: np.ndarray) -> Iterator[object]:
    """The array may get a shadow at any pass of the loop."""
    for index, entry in enumerate(array):
        yield aliases.current(array)[index] if SHADOWS else entry


def advance(iterator: Any) -> Any:
    """`next(iterator)`."""
    if type(iterator) is GeneratorType and not is_twin(iterator.gi_code):
        before_write()  # It was started outside, so it is not followed, and may refill a buffer.
    step = special(type(iterator), "__next__")
    return resolve(step)(iterator) if is_followed(step) else next(iterator)


def _until(end: type[Exception] | tuple[type[Exception], ...], fetch: Callable[[int], object]) -> Iterator[object]:
    for index in itertools.count():
        try:
            item = fetch(index)
        except end:
            return
        yield item


class Operand:
    """Stands in for `subject` during one instruction, and sends that instruction to the functions above."""

    __slots__ = ("subject",)

    def __init__(self, subject: object) -> None:
        self.subject = subject

    def __getitem__(self, key: object) -> object:
        return get_item(self.subject, key)

    def __setitem__(self, key: object, value: object) -> None:
        set_item(self.subject, key, value)

    def __delitem__(self, key: object) -> None:
        set_item(self.subject, key, DELETED)


def _forward(run: Function, function: object) -> Function:
    return lambda self, *other: run(function, self.subject, *other)


for _function, (_name, _) in (BINARY | IN_PLACE).items():
    setattr(Operand, _name, _forward(binary, _function))
for _function, _name in UNARY.items():
    setattr(Operand, _name, _forward(unary, _function))
