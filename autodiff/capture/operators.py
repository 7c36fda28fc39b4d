"""Operators, subscripts and iteration as the interpreter does them, but with special methods followed."""

import itertools
import operator
from collections.abc import Callable, Iterator
from types import GeneratorType
from typing import Any

import numpy as np

from autodiff.capture import flags, labelled
from autodiff.capture.handles import FOREIGN, LABELLED, NUMBERS, PASSIVE, TRACED, adopt, is_array_subclass, survey
from autodiff.capture.observer import DELETED, current
from autodiff.capture.origins import special
from autodiff.capture.resolver import is_followed, report, resolve
from autodiff.capture.twins import is_twin
from autodiff.capture.unfollowed import call_compiled
from autodiff.tape.borrowed import before_write
from autodiff.tensor import escapes
from autodiff.tensor.tensor import Tensor, View, unwrap
from autodiff.tensor.value import ARITHMETIC
from gradients import Traced
from gradients.arrays import as_array
from gradients.traced import map_nested, may_vary, traced_within

BINARY = {getattr(operator, f"__{name}__"): (f"__{name}__", f"__r{name}__") for name in ARITHMETIC}
IN_PLACE = {
    getattr(operator, f"__i{name}__"): (f"__i{name}__", getattr(operator, f"__{name}__")) for name in ARITHMETIC
}
UNARY = {getattr(operator, name): f"__{name}__" for name in ("neg", "pos", "invert", "abs")}
SEQUENCES = (list, tuple, str, bytes)
ARRAYS_AND_NUMBERS = NUMBERS | {np.ndarray}


def binary(function: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
    """`function(left, right)`, for one of `operator`'s arithmetic functions, in place or not."""
    in_place, plain = IN_PLACE.get(function, (None, function))
    if flags.is_flag(right) and flags.is_flag(left) and plain in (operator.add, operator.sub):
        return flags.arithmetic(plain, left, right)
    if in_place and issubclass(type(left), np.ndarray):
        before_write(left)
    if type(left) in ARRAYS_AND_NUMBERS and type(right) in ARRAYS_AND_NUMBERS:
        return _unfollowed(function, left, right)
    found = 0 if isinstance(left, SEQUENCES) or isinstance(right, SEQUENCES) else survey((left, right))
    if found & LABELLED and found & TRACED:
        return report(function, lambda *operands: labelled.binary(plain, *operands), left, right)
    if (
        found & FOREIGN
        and found & PASSIVE
        and (found & LABELLED or isinstance(left, np.ndarray) and isinstance(right, np.ndarray))
    ):
        return report(function, lambda *operands: call_compiled(function, operands, {}), left, right)

    name, reflected = BINARY[plain]
    attempts = [(special(type(left), name), left, right)]
    if type(right) is not type(left):
        attempt = (special(type(right), reflected), right, left)
        overrides = issubclass(type(right), type(left)) and attempt[0] is not special(type(left), reflected)
        attempts.insert(0 if overrides else 1, attempt)
    if in_place:
        attempts.insert(0, (special(type(left), in_place), left, right))
    if not any(is_followed(method) for method, _, _ in attempts) or (
        found & TRACED and (is_array_subclass(left) or is_array_subclass(right))
    ):
        return _unfollowed(function, left, right)

    for method, owner, other in attempts:
        # A sequence joins and repeats only once the other operand has declined.
        if method is not None and (is_followed(method) or not isinstance(owner, SEQUENCES) or name == "__mod__"):
            result = resolve(method.__get__(owner, type(owner)))(other)
            if result is not NotImplemented:
                return result
    return function(left, right)


def _unfollowed(function: Callable[..., Any], *operands: Any) -> Any:
    return report(function, lambda *operands: adopt([function(*operands)]), *operands)


def unary(function: Callable[[Any], Any], operand: Any) -> Any:
    method = special(type(operand), UNARY[function])
    if is_followed(method):
        return resolve(method)(operand)
    return _unfollowed(function, operand)


def get_item(owner: Any, key: Any) -> Any:
    method = special(type(owner), "__getitem__")
    if is_followed(method):
        return resolve(method)(owner, key)
    observer = current.get()
    is_lookup = observer is not None and type(key) is Tensor and type(owner) in (list, tuple)
    if is_lookup and (found := observer.look_up(owner, key)) is not None:  # type: ignore[union-attr]
        return found
    if type(owner) is np.ndarray and traced_within(key):
        value = Tensor(owner)[key]
        value = value.copy() if type(value) is View else value  # A write to it could not reach the plain array.
    else:
        value = adopt([owner[key]])
    return value if observer is None else observer.read_item(owner, key, value)


def set_item(owner: Any, key: Any, value: Any) -> None:
    """`owner[key] = value`, or `del owner[key]` for the value `DELETED`."""
    method = special(type(owner), "__delitem__" if value is DELETED else "__setitem__")
    if is_followed(method):
        resolve(method)(*((owner, key) if value is DELETED else (owner, key, value)))
        return
    observer = current.get()
    if observer is not None:
        value = observer.store_item(owner, key, value)
    array: Any = owner.base if type(owner) is np.flatiter else owner.obj if type(owner) is memoryview else owner
    if value is DELETED:
        del owner[key]
    elif issubclass(type(array), np.ndarray):
        before_write(array)
        owner[key] = plain_for(array, value)
    elif str(type(owner).__module__).startswith("pandas"):
        before_write()
        call_compiled(owner.__setitem__, (key, labelled.strip_labels(value)), {})
    else:
        owner[key] = labelled.strip_labels(value) if isinstance(owner, Tensor) else value


def plain_for(array: np.ndarray, value: Any) -> Any:
    """`value` as it can be written into the plain `array`."""
    if array.dtype.kind == "O" or not survey((value,)) & (TRACED | PASSIVE):
        return value
    value = unwrap(as_array(map_nested(labelled.strip_labels, value)))
    if not isinstance(value, Traced):
        return value
    if array.dtype.kind not in "fcV":
        return value.observe()
    if may_vary(value) and value.dtype.kind in "fc":
        raise escapes.write_to_plain_array()
    return np.asarray(value)


def iterate(iterable: Any) -> Any:
    """Something that gives the items of `iterable`, through the twins of its methods if they are Python."""
    if type(iterable) is GeneratorType:
        return iterable if is_twin(iterable.gi_code) else _until(StopIteration, lambda _: advance(iterable))
    start = special(type(iterable), "__iter__")
    if is_followed(start):
        iterator = resolve(start)(iterable)
        if is_followed(special(type(iterator), "__next__")):
            return _until(StopIteration, lambda _: advance(iterator))
        return iterate(iterator) if type(iterator) is GeneratorType else iterator
    if start is None and is_followed(special(type(iterable), "__getitem__")):
        return _until((IndexError, StopIteration), lambda index: get_item(iterable, index))
    return iterable


def advance(iterator: Any) -> Any:
    """`next(iterator)`."""
    if type(iterator) is GeneratorType and not is_twin(iterator.gi_code):
        before_write()  # It was started outside, so it is not followed, and may refill a buffer.
    step = special(type(iterator), "__next__")
    return resolve(step)(iterator) if is_followed(step) else next(iterator)


def _until(end: Any, fetch: Callable[[int], Any]) -> Iterator[Any]:
    for index in itertools.count():
        try:
            item = fetch(index)
        except end:
            return
        yield item


class Operand:
    """Stands in for `subject` during one instruction, and sends that instruction to the functions above."""

    __slots__ = ("subject",)

    def __init__(self, subject: Any) -> None:
        self.subject = subject

    def __getitem__(self, key: Any) -> Any:
        return get_item(self.subject, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        set_item(self.subject, key, value)

    def __delitem__(self, key: Any) -> None:
        set_item(self.subject, key, DELETED)


def _forward(run: Callable[..., Any], function: Any) -> Callable[..., Any]:
    return lambda self, *other: run(function, self.subject, *other)


for _function, (_name, _) in (BINARY | IN_PLACE).items():
    setattr(Operand, _name, _forward(binary, _function))
for _function, _name in UNARY.items():
    setattr(Operand, _name, _forward(unary, _function))
