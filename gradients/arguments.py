"""What happens around the body of a stand-in: its arguments are converted, and its errors are the library's own."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from gradients.annotations import parameter_types
from gradients.arrays import as_array, as_operand, as_option
from gradients.constants import is_eager
from gradients.errors import Error, UnsupportedError
from gradients.registry import name_of
from gradients.traced import Array, Operand, Option, Traced, leaves_of, map_nested, traced_within

F = TypeVar("F", bound=Callable[..., Any])

_CONVERTERS: dict[Any, Callable[[Any], Any]] = {Array: as_array, Operand: as_operand}
_CONVERTERS |= dict.fromkeys((Option, bool, int, float, str), as_option)
_CONVERTERS |= {kind | None: convert for kind, convert in _CONVERTERS.items()}
_NO_VALUE = np._NoValue  # type: ignore[attr-defined]
_PLAIN_OPTIONS = frozenset({bool, int, float, str, type(None)})
_MISHAPS = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)


def _concrete_copy(x: Any) -> Any:
    x = x.concrete() if isinstance(x, Traced) else x
    return x.copy() if type(x) is np.ndarray else x


def library_accepts(function: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Make the plain call on copies, and let its error through. False if the call cannot be tried."""
    leaves = leaves_of((args, kwargs))
    if function is None or any(callable(x) and not isinstance(x, type) for x in leaves):  # A callback may have effects.
        return False
    try:
        args, kwargs = map_nested(_concrete_copy, (args, kwargs))
    except Error:  # A batch, or a node of a graph.
        return False
    try:
        function(*args, **kwargs)
    except Error:  # An object among the arguments holds tensors.
        return False
    except Exception as objection:
        raise objection from None
    return True


def converting(body: F, original: Any = None) -> F:
    """Convert the arguments of `body` by their annotations: `Array`, `Operand`, or that of an option. `None` stays.

    If `body` raises, the function `original` is asked. Its error is the one that programs catch; and where it has
    none, the call is one that the stand-in does not cover.
    """
    code = inspect.unwrap(body).__code__
    named = {name: _CONVERTERS[hint] for name, hint in parameter_types(body).items() if hint in _CONVERTERS}
    positional = [named.get(name) for name in code.co_varnames[: code.co_argcount]]
    count = len(positional)
    variadic = code.co_flags & inspect.CO_VARARGS
    rest = named.get(code.co_varnames[code.co_argcount + code.co_kwonlyargcount]) if variadic else None

    own = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount] if original else ()
    known_words: set[tuple[str, str]] = set()

    def check_word(name: str, word: str, args: Any, kwargs: dict[str, Any]) -> None:
        """The library judges a word such as a `mode` once, so that no stand-in takes a bad one for its default."""
        if name in own and (name, word) not in known_words and all(map(is_eager, traced_within((args, kwargs)))):
            library_accepts(original, args, kwargs)
            known_words.add((name, word))

    @functools.wraps(body)
    def call(*args: Any, **kwargs: Any) -> Any:
        for at, x in enumerate(args):
            convert = positional[at] if at < count else rest
            if type(x) is str and at < count:
                check_word(code.co_varnames[at], x, args, kwargs)
            elif x is _NO_VALUE and at < count:
                args = (*args[:at], body.__defaults__[at - count], *args[at + 1 :])  # type: ignore[index]
            elif convert is as_option:
                if type(x) not in _PLAIN_OPTIONS:
                    args = (*args[:at], as_option(x), *args[at + 1 :])
            elif convert and x is not None and not isinstance(x, Traced):
                args = (*args[:at], convert(x), *args[at + 1 :])
        for name, x in kwargs.items():
            if type(x) is str:
                check_word(name, x, args, kwargs)
            elif x is not None and (convert := named.get(name)):
                kwargs[name] = x if convert is as_option and type(x) in _PLAIN_OPTIONS else convert(x)
        try:
            return body(*args, **kwargs) if kwargs else body(*args)
        except _MISHAPS as mishap:
            if library_accepts(original, args, kwargs):
                raise UnsupportedError(
                    f"{name_of(original)} cannot be differentiated with these arguments: {mishap}.",
                    "call it in a more usual way, or register a rule for it with override=True.",
                ) from mishap
            raise

    return call  # type: ignore[return-value]
