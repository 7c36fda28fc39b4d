"""Functions of other libraries that cannot be followed but have a plain meaning. None of them is imported here."""

from __future__ import annotations

import functools
import json
import random
import sys
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from autodiff.capture import once
from autodiff.capture.aliases import map_arrays
from autodiff.capture.handles import TRACED, survey
from autodiff.capture.origins import ANONYMOUS, REPLACED
from autodiff.capture.resolver import OVERRIDES_BY_PACKAGE, call_library, override
from autodiff.tensor.signatures import Function, Named
from autodiff.tensor.value import Value
from gradients import find
from gradients.arrays import as_array
from gradients.errors import is_toolkit_file
from gradients.traced import map_nested, observe

Run = Callable[..., Any]


def _variance(lost: int) -> Run:
    def run(data: np.ndarray | Value, mean: ArrayLike | None = None) -> object:
        return np.sum((data - (np.mean(data) if mean is None else mean)) ** 2) / (len(data) - lost)

    return run


_STATISTICS: dict[str, Run] = {
    "mean": np.mean,
    "pvariance": _variance(0),
    "variance": _variance(1),
    "pstdev": lambda *args: np.sqrt(_variance(0)(*args)),
    "stdev": lambda *args: np.sqrt(_variance(1)(*args)),
}


def _statistics(function: Any) -> Run | None:
    """These compute in exact fractions."""

    def run(data: Iterable[object], *args: Any, **kwargs: Any) -> object:
        data = list(data)
        if survey((data, args, kwargs)) & TRACED:
            return _STATISTICS[function.__name__](as_array(data), *args, *kwargs.values())
        return function(data, *args, **kwargs)

    return run if getattr(function, "__name__", None) in _STATISTICS else None


def _logging(function: Named) -> Run | None:
    """A message is text, so it may show a differentiated value."""

    def run(*args: Any, stacklevel: int = 1, **kwargs: Any) -> object:
        frame = sys._getframe()
        while frame.f_back is not None and is_toolkit_file(frame.f_code.co_filename):
            frame, stacklevel = frame.f_back, stacklevel + 1
        return function(*map_nested(observe, args), stacklevel=stacklevel, **kwargs)

    return run if getattr(function, "__name__", None) in REPLACED["logging"] else None


def _python_generator(method: Any) -> Run | None:
    """A compiled method of the generator in `random`."""
    generator = getattr(method, "__self__", None)
    if getattr(method, "__name__", "") == "seed":

        def seed(*given: Any) -> None:
            once.note_seed(generator, *given)
            method(*given)

        return seed
    if isinstance(generator, random.Random):
        once.before_draw(generator)
    return None


def _superlu(method: Function) -> Run | None:
    """A method of a factorisation made outside the function. The table enters it unbound."""
    owner, solvers = getattr(method, "__self__", None), sys.modules.get("scipy.sparse.linalg")
    if solvers is None or type(owner) is not solvers.SuperLU:
        return None
    find(solvers.splu)  # Loads the rules, to which the class itself gives no clue.
    return functools.partial(call_library, getattr(solvers.SuperLU, method.__name__), True, owner)


def _as_text(function: Run) -> None:
    """JSON is text, which carries no gradient, and its encoder asks for true floats."""
    override(function)(lambda obj, *args, **kwargs: function(map_arrays(observe, obj), *args, **kwargs))


_as_text(json.dump)
_as_text(json.dumps)
OVERRIDES_BY_PACKAGE.update(
    logging=_logging, statistics=_statistics, random=_python_generator, _random=_python_generator
)
OVERRIDES_BY_PACKAGE[ANONYMOUS] = _superlu
