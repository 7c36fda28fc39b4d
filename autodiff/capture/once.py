"""A function that runs once in place of many times, as under `vmap` or `scan`, and what it therefore must not do.

One draw cannot stand for many, nor one `self.count += 1`. The run is stopped just before its first such effect, so the
caller can still run the function pass by pass.
"""

from __future__ import annotations

import inspect
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NoReturn

import numpy as np

from autodiff.capture import observer
from autodiff.capture.reach import Reach
from gradients import UnsupportedError
from gradients.errors import user_site

_GENERATOR_NAMES = "rng", "random_state"


class Unrepeatable(BaseException):
    """No `Exception`, so that the function does not catch it."""

    def __init__(self, description: str) -> None:
        self.description, self.site = description, user_site()

    def as_error(self) -> UnsupportedError:
        return UnsupportedError(
            f"This line {self.description}. A graph runs it only when it is built, and would repeat that outcome.",
            "do that outside, and feed the result through a placeholder or pass it as an argument.",
            self.site,
        )


class Once:
    """`roots` lead to all that the function can reach. With no roots, it may change whatever it likes."""

    __slots__ = ("outer", "roots", "seeded", "stop", "_reach")

    def __init__(self, roots: object, outer: Once | None) -> None:
        self.roots, self.outer = roots, outer
        self.seeded: list[object] = []  # The generators that the function has made from a seed.
        self.stop: Unrepeatable | None = None
        self._reach: Reach | None = None

    def is_older(self, thing: object) -> bool:
        """Nothing outer has been changed, so nothing that this run has made can be reached from the roots."""
        if self._reach is None:
            self._reach = Reach(self.roots)
        return id(thing) in self._reach.objects

    def refuse(self, description: str) -> NoReturn:
        self.stop = self.stop or Unrepeatable(description)
        raise self.stop


current: ContextVar[Once | None] = ContextVar("once", default=None)


class standing_for_many:
    """A block that ends in `Unrepeatable`, also if a bare `except` has swallowed that. Then `stop` is set."""

    __slots__ = ("_once", "_token", "stop")

    def __init__(self, roots: object) -> None:
        self._once = Once(roots, current.get())
        self.stop: Unrepeatable | None = None

    def __enter__(self) -> standing_for_many:
        self._token = current.set(self._once)
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, traceback: object) -> bool:
        current.reset(self._token)
        self.stop = self._once.stop
        return self.stop is not None and (error is self.stop or isinstance(error, Exception))


@contextmanager
def building_graph() -> Iterator[None]:
    """A block in which a draw is an error."""
    with standing_for_many(None) as block:
        yield
    if block.stop is not None:
        raise block.stop.as_error() from None


def _blocks() -> Iterator[Once]:
    once = current.get()
    while once is not None:
        yield once
        once = once.outer


def before_change(target: object, is_outer: bool = False) -> None:
    """An attribute, an item or the contents of `target` are about to change."""
    if current.get() is None:
        return
    if isinstance(target, random.Random):  # It keeps every other normal draw in an attribute.
        before_draw(target)
    for once in _blocks():
        if once.roots is not None and (is_outer or once.is_older(target)):
            once.refuse("changes something outside the function")


def before_write(array: object) -> None:
    """As `before_change`, for an array or a tensor, which may be a view that the function has made."""
    if current.get() is not None and isinstance(array, np.ndarray):
        watcher = observer.current.get()
        for part in (array, array.base):
            before_change(part, watcher is not None and watcher.is_outer(part))


def before_effect(description: str) -> None:
    """Something is about to happen that would not give the same again."""
    for once in _blocks():
        once.refuse(description)


def before_advance(iterator: object) -> None:
    for once in _blocks():
        if once.roots is not None and once.is_older(iterator):
            once.refuse("takes the next item of an outer iterator")


def before_draw(generator: object) -> None:
    for once in _blocks():
        if not any(generator is own for own in once.seeded):
            once.refuse("draws random numbers")


def before_library_call(function: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object]) -> None:
    """A function that takes a generator draws from it, or from one of its own, where no hook sees."""
    if (
        once := current.get()
    ) is None or once.roots is None:  # A graph may well keep the result of a randomised solver.
        return
    try:
        bound = inspect.signature(function).bind(*args, **kwargs)
    except (TypeError, ValueError):
        return
    if not bound.signature.parameters.keys().isdisjoint(_GENERATOR_NAMES):
        given = next((x for name in (*_GENERATOR_NAMES, "seed") if (x := bound.arguments.get(name)) is not None), None)
        if not hasattr(given, "__index__"):
            before_draw(given)


def noting_seed(make: Callable[..., object]) -> Callable[..., object]:
    """`make`, which makes a generator. Given a seed, that draws the same on every run."""

    def run(*args: object, **kwargs: object) -> object:
        made = make(*args, **kwargs)
        note_seed(made, *args, *kwargs.values())
        return made

    return run


def note_seed(generator: object, *arguments: object) -> None:
    seeds = [x for x in arguments if x is not None]
    for once in _blocks():
        if seeds and all(hasattr(x, "__index__") or isinstance(x, (list, tuple)) or x in once.seeded for x in seeds):
            once.seeded.append(generator)
