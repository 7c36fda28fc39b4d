"""The compiled function: it finds the plan that serves a call, traces when none does, or falls back on the tape.

Whichever way a call goes, the function's effects happen once: see `trace.effects`.
"""

from __future__ import annotations

import functools
import os
import threading
import warnings
from collections.abc import Callable
from types import MethodType
from typing import Any, Generic, overload

import numpy as np

from autodiff import capture
from autodiff.capture import once
from autodiff.capture.leftovers import Cleaner
from autodiff.tensor import escapes
from autodiff.trace import active
from autodiff.trace.effects.log import Log, replay
from autodiff.trace.guards.checks import UNREADABLE, Miss
from autodiff.trace.guards.containers import Floats
from autodiff.trace.guards.hints import Hints
from autodiff.trace.signals import is_strict
from autodiff.trace.style import Style
from autodiff.transforms.jit.budget import Budget
from autodiff.transforms.jit.entry import MISSES, RAISED, Entry, Interrupted, PathMiss, Refusal, Run
from autodiff.transforms.jit.planning import Call, plan
from autodiff.transforms.jit.report import Explanation, describe, on_tape
from autodiff.transforms.transformed import P, R, Transformed
from gradients import Error
from gradients.errors import line_of

_MOST_ENTRIES = 16
_SETTLED = 32  # A plan that has served so many calls has repaid its exact shapes.
_PATIENCE = 16  # After so many calls in a row on the tape, even the guards are tried on one call in `_REST` only.
_REST = 8


class NotCompiledWarning(UserWarning):
    """A function under `jit` runs on the tape. Its results are right, and no faster than without `jit`."""


def _cold(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return UNREADABLE


class Jitted(Transformed, Generic[P, R], hides_frames=False):  # A warm call has no time for a wrapper.
    """A function that runs as machine code. See `jit`."""

    def __init__(self, function: Callable[P, R]) -> None:
        super().__init__(function)
        self._latest: Run = _cold
        self._entries: tuple[Entry, ...] = ()  # Replaced and never changed, as other threads may be reading it.
        self._streak = 0
        self._on_tape = 0
        self._traces = 0
        self._refusals = 0
        self._style, self._hints = Style(), Hints()
        self._last_refusal: Refusal | None = None
        self._budget = Budget()
        self._tracing = threading.Lock()
        self._warned = False
        self._derived: dict[Any, Jitted] = {}  # So that `grad(f)(x)` in a loop is compiled once.

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        if active.get() is not None:
            return capture.call(self.function, *args, **kwargs)
        latest = self._latest
        result = latest(args, kwargs)
        if type(result) not in MISSES:
            self._streak += 1
            return result
        return self._missed(latest, result, args, kwargs)

    def _missed(self, latest: Run, result: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call = Call(self.function, args, kwargs, self._hints)
        if type(result) is Interrupted:
            latest, result, call.log = latest.__self__.run, result.miss, result.log  # type: ignore[attr-defined]
        self._on_tape = 1 if self._streak else self._on_tape + 1
        if self._on_tape > _PATIENCE and self._on_tape % _REST:
            return self._run_on_tape(call)
        entry, result = self._serve(call, "run", {latest: result})
        if type(result) not in MISSES:
            self._on_tape = 0
            return result
        outcome = self._run_on_tape(call)  # If it raises, that is its own error, and nothing to warn of.
        if type(result) is Refusal and result.fault and is_strict():
            cause = f"{self._name()} {result.text}, but not on the tape."
            raise Error(
                cause, "report this as a fault in autodiff, and unset AUTODIFF_STRICT.", result.site
            ) from result.fault
        if entry and result is RAISED:
            entry.raises_off_path = True
        self._warn(result)
        return outcome

    def _under(self, transform: Callable[..., Any], options: tuple[Any, ...], named: dict[str, Any]) -> Any:
        if active.get() is not None:
            return super()._under(transform, options, named)
        key = transform, repr((options, named))
        if key not in self._derived:
            self._derived[key] = Jitted(transform(self.function, *options, **named))
        return self._derived[key]

    def _run_on_tape(self, call: Call) -> Any:
        call.log.rewind()
        is_within_transform = escapes.raised.get() is not None or once.current.get() is not None
        if call.log.made:
            result = replay(call.log, functools.partial(capture.call, self.function, *call.args, **call.kwargs))
            return result if is_within_transform else Cleaner().plain(result)
        if is_within_transform:
            return capture.call(self.function, *call.args, **call.kwargs)
        return self.function(*call.args, **call.kwargs)

    def explain(self, /, *args: P.args, **kwargs: P.kwargs) -> Explanation:
        """Print, and return, how this call would run: its kernels, loops and guards, or why it is not compiled.

        It traces if it has to, and has none of the function's effects.
        """
        entry, result = self._serve(Call(self.function, args, kwargs, self._hints, Log([])), "rehearse", {})
        name = self._name()
        if entry is not None and type(result) not in MISSES:
            explanation = Explanation(True, self._traces, None, describe(name, entry, self._traces))
        else:
            reason = result.text or ("raises an error" if result is RAISED else "is called on a tape's own values")
            explanation = Explanation(False, self._traces, reason, on_tape(name, reason, result.site))
        print(explanation)
        return explanation

    def export(
        self,
        stem: str | os.PathLike[str],
        /,
        *args: Any,
        cpu: str | None = None,
        triple: str | None = None,
        **kwargs: Any,
    ) -> None:
        """Write `stem.o` and `stem.h`: one C function, named after the stem, for arguments shaped like these.

        Args:
            stem: The path of both files, less their suffixes.
            *args: An example of the arguments, as are `**kwargs`.
            cpu: Another processor than this one, as clang names it: `x86-64-v3`, `cortex-a72`.
            triple: Another system than this one, such as `aarch64-linux-gnu`.
        """
        from autodiff.transforms.jit.export import export  # A first call of `jit` need not wait for it.

        export(self.function, stem, args, kwargs, cpu, triple)

    def _serve(self, call: Call, how: str, tried: dict[Run, Any]) -> tuple[Entry | None, Any]:
        """The entry that serves the call and its result, or else the `Refusal` that sends the call to the tape."""
        misses = []
        for entry in self._entries:
            if entry.run in tried:
                result = tried[entry.run]
            else:
                call.log.rewind()
                result = getattr(entry, how)(call.args, call.kwargs, call.log)
            if type(result) not in MISSES:
                self._streak += 1
                return self._prefer(entry), result
            if result is RAISED and entry.raises_off_path:
                result = PathMiss("the data take the same path")
            if type(result) is Refusal:
                if entry.refusal and self._budget.has_waited():  # What its guards do not show may have changed.
                    self._entries = tuple(x for x in self._entries if x is not entry)
                return entry, result
            misses.append(result)
        self._latest = _cold
        # Never wait for another thread's trace: the tape is as right, and a lock that is waited for can deadlock.
        if not self._tracing.acquire(blocking=False):
            return None, Refusal("", None, passing=True)
        try:
            return self._trace(call, how, misses)
        finally:
            self._tracing.release()

    def _trace(self, call: Call, how: str, misses: list[Miss]) -> tuple[Entry | None, Any]:
        path = next((miss for miss in misses if type(miss) is PathMiss), None)
        streak, self._streak = self._streak, 0
        if not self._budget.allows(streak, is_path=bool(path or self._last_refusal)):
            return None, self._unsettled(path or (misses[0] if misses else None))
        self._hints.is_restless = streak < _SETTLED
        if any(miss.on_floats for miss in misses):
            self._style.floats = Floats.ALL
        self._style.has_missed |= path is not None
        style = self._style
        while True:
            self._traces += 1
            call.log.rewind()
            entry = plan(call, style)
            result = entry.refusal or getattr(entry, how)(call.args, call.kwargs, call.log)
            if type(result) is not PathMiss or entry.next_style is None:
                break
            style = entry.next_style
        if type(result) not in MISSES:  # A call that no style serves, such as one with a NaN, teaches nothing.
            self._style.room, self._style.hopeful = style.room, style.hopeful
        self._last_refusal = entry.refusal
        if entry.refusal:
            self._refusals += 1
            if entry.refusal.passing:
                return None, entry.refusal
        elif type(result) is Miss:
            self._refusals += 1
            self._last_refusal = Refusal(f"reads something that changes by itself: {result.text}", result.site, True)
            return None, self._last_refusal
        self._entries = (entry, *self._entries[: _MOST_ENTRIES - 1])
        if type(result) is PathMiss:  # The plan rounds another way than NumPy, right at a branch.
            return None, Refusal("", None, passing=True)
        return (entry if entry.refusal else self._prefer(entry)), result

    def _unsettled(self, miss: Miss | None) -> Refusal:
        if self._last_refusal or miss is None:
            return self._last_refusal or Refusal("", None, passing=True)
        if type(miss) is PathMiss:
            return Refusal("never settles on a path: a branch, a trip count or a mask keeps changing", miss.site, False)
        return Refusal(f"never settles: this guard keeps failing: {miss.text}", miss.site, False)

    def _prefer(self, entry: Entry) -> Entry:
        self._latest = entry.run_with_steps if entry.has_steps else entry.run
        self._entries = (entry, *(x for x in self._entries if x is not entry))
        return entry

    def _warn(self, refusal: Refusal) -> None:
        if self._warned or not refusal.text or refusal.passing and self._refusals < 2 and not refusal.fault:
            return
        self._warned = True
        message = on_tape(self._name(), refusal.text, refusal.site)
        if refusal.site is None:
            warnings.warn(message, NotCompiledWarning, stacklevel=3)
        else:
            warnings.warn_explicit(message, NotCompiledWarning, refusal.site[0].co_filename, line_of(refusal.site))

    def _name(self) -> str:
        return getattr(self, "__name__", type(self.function).__name__)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else _Method(self, instance)


class _Method(functools.partial):
    """A compiled method, bound to its instance."""

    def explain(self, /, *args: Any, **kwargs: Any) -> Explanation:
        return self.func.explain(*self.args, *args, **kwargs)  # type: ignore[attr-defined]

    def export(self, stem: str | os.PathLike[str], /, *args: Any, **kwargs: Any) -> None:
        """The instance's numbers are fixed, like any other that the function captures."""
        jit(MethodType(self.func.function, self.args[0])).export(stem, *args, **kwargs)  # type: ignore[attr-defined]


@overload
def jit(function: np.ufunc) -> Jitted[..., Any]: ...
@overload
def jit(function: Callable[P, R]) -> Jitted[P, R]: ...
def jit(function: Callable[..., object]) -> Jitted[..., Any]:
    """Compile `function`, usually a derivative: `jit(value_and_grad(f))`.

    Each call gives what the plain function would give. Whatever a trace relied on is checked on every call, and a
    change traces again. A function that cannot be replayed runs on the tape, and says why in one
    `NotCompiledWarning`. `.explain(*args)` shows how a call runs.
    """
    return Jitted(function)
