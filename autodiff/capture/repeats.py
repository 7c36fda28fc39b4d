"""Calling a function again without a trace in the world: it draws the numbers that it drew before, and prints nothing.

A first call keeps a `Journal` with the state of each random generator just before its first draw. A `Repeat` gives
the generators those states in the same order, so even one that the function makes afresh is rewound.
"""

from __future__ import annotations

import builtins
import io
import os
import random
import sys
from collections.abc import Callable
from contextvars import ContextVar, Token
from typing import Any

import numpy as np

from autodiff.capture.observer import current

Run = Callable[..., Any]


class Journal:
    __slots__ = ("bookmark", "outer", "seen", "states", "token")

    def __init__(self) -> None:
        self.seen: dict[int, object] = {}
        self.states: list[tuple[type, object]] = []

    def __enter__(self) -> Journal:
        self.outer = _current.get()
        self.bookmark = 0 if (observer := current.get()) is None else observer.bookmark
        self.token: Token[Journal | None] = _current.set(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _current.reset(self.token)

    def first_draw(self, generator: object) -> None:
        if self.outer is not None:
            self.outer.draw(generator)
        self.states.append((type(generator), state_of_generator(generator)))

    def draw(self, generator: object) -> None:
        if id(generator) not in self.seen:
            self.seen[id(generator)] = generator
            self.first_draw(generator)

    def is_silent(self) -> bool:
        return self.outer is not None and self.outer.is_silent()


class Repeat(Journal):
    """A block that repeats the call of `first`. After it the generators are as they were before it."""

    __slots__ = ("first",)

    def __init__(self, first: Journal) -> None:
        super().__init__()
        self.first = first

    def __enter__(self) -> Journal:
        super().__enter__()
        if (observer := current.get()) is not None:
            observer.bookmark = self.first.bookmark
        return self

    def __exit__(self, *exception: object) -> None:
        super().__exit__()
        if (observer := current.get()) is not None:
            observer.bookmark = self.bookmark
        for generator, (_, state) in reversed(list(zip(self.seen.values(), self.states))):
            set_generator(generator, state)

    def first_draw(self, generator: object) -> None:
        earlier = self.first.states[len(self.states) :]
        self.states.append((type(generator), state_of_generator(generator)))
        if earlier and earlier[0][0] is type(generator):
            set_generator(generator, earlier[0][1])

    def is_silent(self) -> bool:
        return True


_current: ContextVar[Journal | None] = ContextVar("journal", default=None)


def state_of_generator(generator: Any) -> object:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state(legacy=False)


def set_generator(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def _is_generator(x: object) -> bool:
    if str(type(x).__module__).startswith("numpy.random"):  # NumPy imports that package on first use.
        return isinstance(x, (np.random.Generator, np.random.RandomState))
    return type(x) is random.Random and hasattr(x, "gauss_next")  # Until then it is still being seeded.


def repeatable(function: Any, run: Run) -> Run:
    """`run`, which stands for a `function` that is not followed, made fit for a `Repeat` if it draws or writes."""
    owner, name = getattr(function, "__self__", None), getattr(function, "__name__", None)
    if _is_generator(owner):
        return _drawing(run, lambda kwargs: owner)
    if name == "rvs" and hasattr(owner, "random_state"):  # One of SciPy's distributions.
        return _drawing(run, lambda kwargs: kwargs.get("random_state") or function.__self__.random_state)
    if function is builtins.open:
        return _opening(run)
    return _silenced(run) if _writes(function, owner, name) else run


def _writes(function: object, owner: object, name: object) -> bool:
    if isinstance(owner, io.IOBase) or type(owner).__module__ == "_csv":
        # A buffer in memory may be read back, and is restored with the rest of the state.
        return str(name).startswith("write") and not isinstance(owner, (io.StringIO, io.BytesIO))
    if name in _LOGGING and (logging := sys.modules.get("logging")):
        return isinstance(owner, (logging.Logger, logging.LoggerAdapter)) or function is getattr(logging, name)
    return function is print or name in _SAVING and str(getattr(function, "__module__", "")) in _SAVERS


_LOGGING = frozenset({"debug", "info", "warning", "error", "exception", "critical", "log"})
_SAVING = frozenset({"save", "savetxt", "savez", "savez_compressed", "dump", "pprint"})
_SAVERS = frozenset({"numpy", "json", "pickle", "_pickle", "pprint"})


def _is_silent() -> bool:
    return (journal := _current.get()) is not None and journal.is_silent()


def _drawing(run: Run, generator_of: Callable[[dict[str, object]], object]) -> Run:
    def draw(*args: object, **kwargs: object) -> object:
        if (journal := _current.get()) is not None and _is_generator(generator := generator_of(kwargs)):
            journal.draw(generator)
        return run(*args, **kwargs)

    return draw


def _silenced(run: Run) -> Run:
    return lambda *args, **kwargs: None if _is_silent() else run(*args, **kwargs)


def _opening(run: Run) -> Run:
    def open_file(file: object, mode: str = "r", *args: object, **kwargs: object) -> object:
        if _is_silent() and not set(mode).isdisjoint("wax"):
            file, mode = os.devnull, mode.replace("x", "w")
        return run(file, mode, *args, **kwargs)

    return open_file
