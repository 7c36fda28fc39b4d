"""Draws from generators that outlive the call. Each is a step, made by the generator itself before the plan runs."""

from __future__ import annotations

import random
from collections.abc import Callable
from types import BuiltinFunctionType, MethodType
from typing import Any

import numpy as np

from autodiff.capture.overrides.draws import generator_method
from autodiff.capture.resolver import resolve
from autodiff.tensor.tensor import Tensor, as_python, unwrap
from autodiff.trace.effects.journal import Journal
from autodiff.trace.guards import kinds, purity
from autodiff.trace.guards.checks import Declined
from autodiff.trace.guards.outside import Sampler
from gradients.traced import may_vary, traced_within

_DESCRIPTION = "draws random numbers"
_PICKS = ("choice", "permutation", "shuffle")


def shared_generator(function: Callable[..., object], journal: Journal) -> object:
    """The outer generator that calling `function` draws from, if there is one."""
    if type(function) is Sampler:
        return function.method.__self__
    owner = purity.receiver(function)
    if owner is None and purity.uses_global_generator(function):
        return journal.outside.register(np.random.mtrand._rand, "np.random")  # type: ignore[attr-defined]
    is_shared = id(owner) in journal.outside.adopted and kinds.is_generator(owner)
    return owner if is_shared and function.__name__ != "spawn" else None  # That changes more than the state.


class _Drawing:
    """Takes the place of a generator's method where a draw is rewritten as a function of a standard one."""

    def __init__(self, journal: Journal, method: MethodType | BuiltinFunctionType) -> None:
        self._journal, self._method = journal, method
        self.__name__, self.__self__ = method.__name__, self

    def __call__(self, /, *args: tuple[object, ...], **kwargs: object) -> Any:
        result = self._journal.draw(self._method.__self__, self._method, args, kwargs)
        return Tensor(result.value.as_strong()) if type(result) is Tensor and result.is_scalar else result

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return _Drawing(self._journal, getattr(self._method.__self__, name))


def draw(journal: Journal, generator: object, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if type(function) is Sampler:
        return _sample(journal, function.method, args, kwargs)
    traced = [unwrap(x) for x in traced_within((args, kwargs)) if journal.is_traced(x)]
    name, inputs = function.__name__, journal.outside.inputs.by_value
    if name == "shuffle" and not traced:
        return _shuffle(journal, function, *args, **kwargs)
    # A parameter that the plan computes would need a plan of its own.
    if name == "shuffle" or any(may_vary(x) or id(x) not in inputs for x in traced):
        rewritten: Callable[..., Any] | None = generator_method(_Drawing(journal, function))
        if rewritten is not None and (name != "choice" or any(map(may_vary, traced))):
            return _as_pythons(rewritten(*args, **kwargs)) if name not in _PICKS else rewritten(*args, **kwargs)
    if any(may_vary(x) and x.dtype.kind in "fc" for x in traced) or kwargs.get("out") is not None:
        raise Declined(f"{_DESCRIPTION} by {name}, in a way that has no rule", passing=True)
    return journal.draw(generator, function, args, kwargs)


def _as_pythons(draw: object) -> object:
    """One number from a distribution is a Python float."""
    if type(draw) is not Tensor or not draw.is_scalar:
        return draw
    return as_python(draw) if draw.may_vary() else Tensor(draw.value.with_weakness(True))


def _shuffle(journal: Journal, method: Any, x: Any, axis: int = 0) -> None:
    if type(x) is not Tensor or axis:
        raise Declined(f"{_DESCRIPTION}, to shuffle a {type(x).__name__} in place")
    x[:] = x[_Drawing(journal, method).permutation(len(x))]


def _sample(journal: Journal, method: Any, args: tuple[object, ...], kwargs: dict[str, Any]) -> Any:
    """A method of Python's own generator, which is followed unless it takes nothing but constants."""
    generator: random.Random = method.__self__
    if all(type(x) in (int, float) for x in (*args, *kwargs.values())):
        return journal.draw(generator, method, args, kwargs)
    if method.__name__ in ("gauss", "normalvariate"):
        given = {"mu": 0.0, "sigma": 1.0} | dict(zip(("mu", "sigma"), args)) | kwargs
        return given["mu"] + _sample(journal, method, (0.0, 1.0), {}) * given["sigma"]
    return resolve(method)(*args, **kwargs)
