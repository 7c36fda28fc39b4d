"""What an arm of a merged branch may compute with: numbers, arrays, short sequences, and functions without effects.

Anything else raises a `TypeError` here, which ends the attempt to merge.
"""

import math
import operator
from types import BuiltinFunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from autodiff.capture.eager import SCALARS_AND_TENSORS
from autodiff.capture.flags import is_flag
from autodiff.capture.handles import TENSORS
from autodiff.capture.operators import binary
from autodiff.capture.resolver import resolve

MOST_PASSES = 256
NULL = object()
NUMERIC = SCALARS_AND_TENSORS | {np.ndarray}
_SEQUENCES = TENSORS | {np.ndarray, list, tuple, range}
_PURE: list[Any] = [abs, min, max, pow, float, int, *filter(callable, vars(math).values())]
_PURE += [np.array, np.cross, np.dot, np.linalg.norm, np.max, np.mean, np.min, np.ones, np.outer, np.sum, np.zeros]
_MOST_ARGUMENTS = dict.fromkeys(map(id, _PURE), 2) | {id(np.clip): 3, id(np.where): 3, id(range): 3}
"""More would be an `out`."""
METHODS = {"copy": 0, "dot": 1, "max": 1, "mean": 1, "min": 1, "sum": 1}  # Of tensors, with their most arguments.


class Rest(NamedTuple):
    """What an iterator has still to give. Unlike a real one, paths can share it."""

    items: tuple[Any, ...]


class Method(NamedTuple):
    owner: Any
    name: str


def require(holds: bool) -> None:
    if not holds:
        raise TypeError


def call_pure(function: Any, *arguments: Any) -> Any:
    if any(function is lazy for lazy in (zip, enumerate, reversed)):
        return Rest(tuple(function(*[x if type(x) is int else items_of(x) for x in arguments])))
    if function is len or function is np.size:
        require(type(arguments[0]) in _SEQUENCES)
        return resolve(function)(*arguments)
    if type(function) is Method:
        function, most = getattr(*function), METHODS[function.name]
    else:
        most = function.nin if isinstance(function, np.ufunc) else _MOST_ARGUMENTS.get(id(function), -1)
    require(len(arguments) <= most and all(map(_is_numeric, arguments)))
    return resolve(function)(*arguments)


def items_of(iterable: Any) -> tuple[Any, ...]:
    if type(iterable) is Rest:
        return iterable.items
    require(type(iterable) in _SEQUENCES and len(iterable) <= MOST_PASSES)
    return tuple(iterable)


def is_past_the_end(sequence: Any, key: Any) -> bool:
    return type(key) is int and type(sequence) in _SEQUENCES and key >= len(sequence)


def hides_no_list(x: Any) -> bool:
    """Whether `x` is safe to use while a list still lacks what was appended to it."""
    is_library = type(x) in (BuiltinFunctionType, ModuleType, np.ufunc, Method)
    return is_library or x is None or x is NULL or type(x) in NUMERIC


def _is_numeric(x: Any) -> bool:
    return all(map(_is_numeric, x)) if type(x) in (list, tuple) else type(x) in NUMERIC


def is_number(x: Any) -> bool:
    return x.is_scalar if type(x) in TENSORS else type(x) in SCALARS_AND_TENSORS


def arithmetic(function: Any, *operands: Any) -> Any:
    is_counting = function in (operator.add, operator.sub) and all(map(is_flag, operands))
    if SCALARS_AND_TENSORS.issuperset(map(type, operands)) and not is_counting:
        return function(*operands)
    require(NUMERIC.issuperset(map(type, operands)))
    return binary(function, *operands)
