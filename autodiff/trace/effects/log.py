"""What one call has done before its guards have all held, so that a failed guard repeats nothing and loses nothing.

A draw is taken back, by restoring its generator. An unseen call cannot be, so its outcome is kept, and whatever serves
the call in the end is given that: another plan, a new trace, or the tape.
"""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, TypeVar

import numpy as np

from autodiff.capture.leftovers import PlainAfterwards
from autodiff.capture.observer import Observer, observing
from autodiff.capture.repeats import set_generator, state_of_generator
from autodiff.trace.guards import kinds
from autodiff.trace.guards.checks import Declined
from gradients import Error

T = TypeVar("T")
Arguments = tuple[object, ...]


class ArgumentChanged(Exception):
    """An unseen call has written to an array or a list that it was given, which the plan does not provide for."""


def is_same_state(a: Any, b: Any) -> bool:
    return all(is_same_state(a[key], b[key]) for key in a) if type(a) is dict else bool(np.all(a == b))


def restore(states: dict[object, object]) -> None:
    for generator, state in reversed(states.items()):  # Two of them may share one source of bits.
        set_generator(generator, state)


def bits_of(generator: object) -> Any:
    """What holds the state of `generator`. Two of NumPy's may share it."""
    return getattr(generator, "bit_generator", None) or getattr(generator, "_bit_generator", generator)


@dataclass
class Made:
    function: Any
    arguments: Any  # Keywords included, as the call left them. None for output.
    written: list[int]  # The positions of those that it changed.
    result: Any
    error: Exception | None
    states: dict[object, object]  # Of the saved generators that it drew from, as it left them.

    def is_call(self, function: Callable[..., object], arguments: Arguments) -> bool:
        is_same = function is self.function or type(function) is type(self.function) and function == self.function
        if not is_same or self.arguments is None:
            return bool(is_same)
        pairs = zip(self.arguments, arguments)
        return len(arguments) == len(self.arguments) and all(a is b or _is_data(a) for a, b in pairs)


class Log:
    """A `rehearsal` makes no unseen call, and gives the outcomes in `made` whatever it is asked."""

    __slots__ = ("made", "position", "is_rehearsal", "_saved")

    def __init__(self, made: list[Made] | None = None) -> None:
        self.made, self.is_rehearsal = made or [], made is not None
        self.position = 0
        self._saved: dict[object, object] = {}

    def save(self, generator: object) -> None:
        """`generator` is about to be drawn from."""
        if generator not in self._saved:
            self._saved[generator] = state_of_generator(generator)

    def rewind(self) -> None:
        """Get ready to run the call from its start."""
        restore(self._saved)
        self.position = 0

    def call(
        self,
        function: Callable[..., Any],
        args: Arguments,
        kwargs: dict[str, Any],
        through: Callable[..., object] | None = None,
    ) -> Any:
        """`function(*args, **kwargs)`, unless an earlier attempt at this call has got as far."""
        arguments = (*args, *kwargs.values())
        if self.is_rehearsal and self.position == len(self.made):
            raise Declined(f"calls {kinds.name_of(function)}, and has to be called once first", passing=True)
        if not (self.is_rehearsal or self.is_next(function, arguments)):
            self.made.insert(self.position, self._make(function, args, kwargs, through))
        result = self.replay(arguments)
        if self.made[self.position - 1].written:
            raise ArgumentChanged
        return result

    def is_next(self, function: Callable[..., object], arguments: Arguments) -> bool:
        return self.position < len(self.made) and self.made[self.position].is_call(function, arguments)

    def replay(self, arguments: Arguments) -> Any:
        made = self.made[self.position]
        self.position += 1
        if not self.is_rehearsal:
            restore(made.states)
        for at in made.written:
            _overwrite(arguments[at], made.arguments[at])
        if made.error is not None:
            raise made.error
        return made.result

    def _make(
        self,
        function: Callable[..., object],
        args: Arguments,
        kwargs: dict[str, object],
        through: Callable[..., object] | None,
    ) -> Made:
        arguments = (*args, *kwargs.values())
        before = {at: _copy(x) for at, x in enumerate(arguments) if isinstance(x, _MUTABLE)}
        states = {x: state_of_generator(x) for x in self._saved}
        result = error = None
        try:
            result = function(*args, **kwargs) if through is None else through(function, *args, **kwargs)
        except Exception as raised:
            error = raised
        written = [at for at, old in before.items() if not _is_unchanged(old, arguments[at])]
        is_output = through is not None or function is print  # Its arguments may have been turned into text.
        drawn = {x: new for x, old in states.items() if not is_same_state(old, new := state_of_generator(x))}
        return Made(function, None if is_output else arguments, written, result, error, drawn)


_MUTABLE = (np.ndarray, list, dict, tuple)


def _is_data(thing: object) -> bool:
    return isinstance(thing, _MUTABLE) or kinds.is_value(thing)


def _copy(thing: object) -> object:
    if isinstance(thing, dict):
        return {key: _copy(item) for key, item in thing.items()}
    if isinstance(thing, (list, tuple)):
        return list(map(_copy, thing))
    return thing.copy() if isinstance(thing, np.ndarray) else thing


def _is_unchanged(old: object, new: object) -> bool:
    if isinstance(old, dict):
        return isinstance(new, dict) and _is_unchanged([*old, *old.values()], [*new, *new.values()])
    if isinstance(old, list):
        return isinstance(new, (list, tuple)) and len(old) == len(new) and all(map(_is_unchanged, old, new))
    return isinstance(new, np.ndarray) and old.tobytes() == new.tobytes() if isinstance(old, np.ndarray) else old is new


def _overwrite(target: Any, source: object) -> None:
    if target is source:
        return
    if isinstance(source, np.ndarray):
        target[...] = source
    elif isinstance(source, tuple):
        for part, new in zip(target, source):
            if isinstance(new, _MUTABLE):
                _overwrite(part, new)
    elif isinstance(source, list):
        target[:] = source
    else:
        kept = copy.copy(source)
        target.clear()
        target.update(kept)


def replay(log: Log, run: Callable[[], T]) -> Any:
    """`run()` on the tape, without making the calls in `log` again."""
    with PlainAfterwards(SimpleNamespace()), observing(_Replaying(log)):  # type: ignore[arg-type]
        result = run()
    if left := [made for made in log.made[log.position :] if made.arguments is not None]:
        raise Error(
            f"jit has called {kinds.name_of(left[0].function)} and then fallen back on the tape, which did not reach "
            "that call in the same way. It may have been made twice.",
            "make that call outside the compiled function.",
        )
    return result


class _Replaying(Observer):
    """Lets a function run on the tape, and gives it the outcomes of the unseen calls that have been made already."""

    def __init__(self, log: Log) -> None:
        self._log = log

    bookmark = property(lambda self: self._log.position, lambda self, at: setattr(self._log, "position", at))  # type: ignore[assignment]

    def call(self, function: Any, run: Callable[..., object], args: Arguments, kwargs: dict[str, object]) -> Any:
        log, arguments = self._log, (*args, *kwargs.values())
        for at in range(log.position, len(log.made)):
            if log.made[at].is_call(function, arguments):
                log.position = at
            elif log.made[at].arguments is None:
                continue  # A library may give its warning where the tape does not follow it.
            break
        if not log.is_next(function, arguments):
            return run(*args, **kwargs)
        result = log.replay(arguments)
        # `warn` reads its caller's frame, so capture asks what to call in its place.
        return (lambda *_, **__: None) if function is warnings.warn else result
