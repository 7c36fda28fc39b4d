"""Compiled code that calls Python back. It is given the resolved callback, so that following goes on inside."""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Callable
from typing import Any

from autodiff.capture.handles import TRACED, survey_call
from autodiff.capture.resolver import (
    OVERRIDES_BY_PACKAGE,
    OVERRIDES_BY_TYPE,
    Transparent,
    call_library,
    override,
    report,
    resolve,
)
from autodiff.tensor.signatures import Function
from gradients import find

CACHE: Any = type(functools.lru_cache(abs))


def _resolving(function: Function, position: int | None, keyword: str | None = None) -> Function:
    def run(*args: Any, **kwargs: Any) -> object:
        if position is not None and position < len(args) and callable(args[position]):
            args = (*args[:position], resolve(args[position]), *args[position + 1 :])
        if keyword is not None and callable(kwargs.get(keyword)):
            kwargs[keyword] = resolve(kwargs[keyword])
        return function(*args, **kwargs)

    return run


def _of_container(method: Function) -> Callable[..., Any] | None:
    if getattr(method, "__name__", None) == "fromkeys":  # Of a dict it reads only the keys.
        return Transparent(
            lambda keys, *value: report(method, method, list(keys) if type(keys) is dict else keys, *value)
        )
    return _resolving(method, None, "key") if getattr(method, "__name__", None) == "sort" else None


def _cached(cache: functools._lru_cache_wrapper[object]) -> Callable[..., Any]:
    """An `lru_cache`. A differentiated value is no key, so a call with one goes past the cache."""

    def run(*args: object, **kwargs: object) -> object:
        if find(cache) is not None:
            return call_library(cache, False, *args, **kwargs)
        return (resolve(cache.__wrapped__) if survey_call(args, kwargs) & TRACED else cache)(*args, **kwargs)

    return run


for _function in (map, filter, functools.reduce, itertools.starmap, itertools.takewhile, collections.defaultdict):
    override(_function)(_resolving(_function, 0))
override(itertools.accumulate)(_resolving(itertools.accumulate, 1, "func"))
# A cache that is made while following may close over differentiated values.
override(CACHE)(lambda function, *args: CACHE(lambda *given, **named: resolve(function)(*given, **named), *args))
OVERRIDES_BY_TYPE[CACHE] = _cached
OVERRIDES_BY_PACKAGE["builtins"] = _of_container
