"""What every transformed function shares: the plain one's name and docs, binding as a method, and pickling."""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from autodiff.tensor.tracebacks import without_our_frames
from gradients import Error

T = TypeVar("T", bound=Callable[..., Any])
P = ParamSpec("P")
R = TypeVar("R")
"""The parameters and the result of a function that is transformed."""


class Transformed:
    """A subclass gives `__call__`. `options` are the further arguments of its constructor."""

    def __init_subclass__(cls, hides_frames: bool = True) -> None:
        super().__init_subclass__()
        if hides_frames and "__call__" in vars(cls):
            cls.__call__ = without_our_frames(vars(cls)["__call__"])  # type: ignore[method-assign]

    def __init__(self, function: Callable[..., Any], *options: Any) -> None:
        if not callable(function):
            raise Error(
                f"A transform was given a value of type {function.__class__.__name__}, not a function.",
                "pass the function itself, then call the result: ad.grad(f)(x).",
            )
        functools.update_wrapper(self, function, updated=())  # type: ignore[arg-type]
        self.function, self.options = function, options

    def _under(self, transform: Callable[..., Any], options: tuple[Any, ...], named: dict[str, Any]) -> Any:
        """A further transform of this function. `jit` overrides it, to stay outermost."""
        return transform(self, *options, **named)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)  # type: ignore[arg-type]

    def __reduce__(self) -> Any:
        # As a decorator's result it has taken over the plain function's name, under which pickle would look for that.
        found: Any = sys.modules.get(self.__module__)
        name = getattr(self, "__qualname__", "")
        for attribute in name.split("."):
            found = getattr(found, attribute, None)
        return name if found is self else (type(self), (self.function, *self.options))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.function!r})"


def keeps_compiled(transform: T) -> T:
    """Make `transform(jit(f))` mean `jit(transform(f))`: a plan cannot run on a transform's own values."""

    @functools.wraps(transform)
    def apply(f: Any, *options: Any, **named: Any) -> Any:
        if isinstance(f, Transformed):
            return f._under(transform, options, named)
        return transform(f, *options, **named)

    return apply  # type: ignore[return-value]
