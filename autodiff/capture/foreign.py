"""NumPy's functions on objects that are not arrays: NumPy would call their Python itself, where it is not followed."""

import inspect
from collections import deque
from typing import Any

import numpy as np

from autodiff.capture import labelled
from autodiff.capture.handles import LABELLED, TRACED, survey_call
from autodiff.capture.origins import special
from autodiff.capture.resolver import ARRAY_FUNCTION, call_surveyed, follow, is_followed, resolve
from gradients import find
from gradients.traced import map_nested

HANDLERS = {np.ufunc: "__array_ufunc__", ARRAY_FUNCTION: "__array_function__"}


def call_with_foreign(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], found: int) -> Any:
    if found & LABELLED and found & TRACED:
        return labelled.call_function(function, args, kwargs)
    for x in args if type(function) in HANDLERS else ():
        handler = special(type(x), HANDLERS[type(function)])
        if is_followed(handler) and not issubclass(type(x), np.ndarray):
            if type(function) is np.ufunc:
                result = resolve(handler)(x, function, "__call__", *args, **kwargs)
            else:
                result = resolve(handler)(x, function, (type(x),), args, kwargs)
            if result is not NotImplemented:
                return result
    if type(function) is ARRAY_FUNCTION and function.__name__.startswith("poly") and np.poly1d in map(type, args):
        return follow(inspect.unwrap(function))(*args, **kwargs)  # Its result is a poly1d too.
    entry = find(function)
    if entry is None or (entry.name.startswith("numpy.") and entry.kind != "registered"):
        args = map_nested(_as_array_like, args)
    return call_surveyed(function, entry, args, kwargs, survey_call(args, kwargs))


def _as_array_like(x: Any) -> Any:
    kind = type(x)
    if kind is deque:
        return list(x)
    convert = special(kind, "__array__")
    return resolve(convert)(x) if is_followed(convert) and not hasattr(kind, "__array_ufunc__") else x
