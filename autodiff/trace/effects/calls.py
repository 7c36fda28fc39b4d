"""Which effect a call is, if it is one: a draw, a clock, a lock, output, or code that we cannot see into."""

from __future__ import annotations

import dis
import os
import sys
import threading
import traceback
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, TypeVar

import numpy as np

from autodiff.capture.origins import NUMERIC_PACKAGES
from autodiff.capture.resolver import follow, is_followed
from autodiff.capture.twins import is_twin
from autodiff.tensor.tensor import Tensor
from autodiff.trace.effects import draws
from autodiff.trace.effects.files import NOT_READ, Files
from autodiff.trace.effects.journal import Journal
from autodiff.trace.effects.log import is_same_state, restore, state_of_generator
from autodiff.trace.effects.output import Output, is_data
from autodiff.trace.guards import kinds, purity
from autodiff.trace.guards.checks import Declined
from autodiff.trace.guards.exposure import Exposure
from autodiff.trace.guards.hints import Retrace
from gradients.traced import may_vary, traced_within

T = TypeVar("T")
NO_EFFECT: object = object()
_SAVERS = (np.save, np.savetxt, np.savez, np.savez_compressed)
_LOCKS = (type(threading.Lock()), type(threading.RLock()))
_CACHE, _POP_TOP = dis.opmap["CACHE"], dis.opmap["POP_TOP"]


class Calls:
    """`reporter` is the code of the observer's method through which each unfollowed call comes."""

    def __init__(self, journal: Journal, exposure: Exposure, reporter: CodeType) -> None:
        self._journal, self._outside, self._reporter = journal, journal.outside, reporter
        self._files = Files(journal.outside.checks)
        self._output = Output(journal, exposure)

    def known_effect(
        self, function: Any, run: Callable[..., object], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> object:
        """The result of the call, or `NO_EFFECT`."""
        journal, owner = self._journal, purity.receiver(function)
        if handler := self._output.handler(function, args):
            return handler(function, run, args, kwargs)
        if (generator := draws.shared_generator(function, journal)) is not None:
            return draws.draw(journal, generator, function, args, kwargs)
        if any(function is x for x in _SAVERS):
            return self.unseen(Declined("writes a file"), function, args, kwargs)
        generators = [x for x in (*args, *kwargs.values()) if id(x) in self._outside.adopted and kinds.is_generator(x)]
        if generators and is_followed(function) and _is_within_library():
            return follow(function)(*args, **kwargs)  # Its draws are then steps, where it could not be one itself.
        if (result := self._files.read(function, run, args, kwargs)) is not NOT_READ:
            return result
        if function is np.seterr and not {"raise", "call"}.intersection((*args, *kwargs.values())):
            return np.seterr(*args, **kwargs)  # A plan has no warnings to silence. See `planning` for the way back.
        if purity.is_clock(function):
            return journal.read_clock(function, args)
        if purity.makes_generator(function):
            seeds = (*args, *kwargs.values())
            varies = journal.is_traced(seeds) or all(seed is None for seed in seeds)
            if is_data(seeds) and (varies or self._outside.hints.shares_generators):
                return journal.step("seeds a generator", function, args, kwargs)
        if type(owner) in _LOCKS and id(owner) in self._outside.adopted and function.__name__.startswith("__"):
            journal.locks += [owner] * (owner not in journal.locks)
            return run(*args, **kwargs)
        return NO_EFFECT

    def unseen(self, reason: Declined, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Make a step of a call that guards cannot vouch for, or else give up for `reason`."""
        owner, arguments = purity.receiver(function), (*args, *kwargs.values())
        callee = function if owner is None else owner
        is_outer = id(callee) in self._outside.adopted or kinds.is_value(callee) or kinds.is_library_global(callee)
        if not (is_outer and all(map(self._can_be_passed, arguments))) or purity.needs_the_real_call(function, args):
            raise reason
        if _is_within_library():
            raise reason  # On plain data the tape would not follow that code, and so would make the call again.
        reason.withdraw()
        if any(may_vary(x) and x.dtype.kind in "fc" for x in traced_within(arguments)):
            raise Declined(f"{reason.reason}, and passes it a differentiated value", passing=True)
        are_scalars = all(kinds.is_value(x) or type(x) is Tensor and x.is_scalar for x in arguments)
        only_reads = are_scalars or any(function is x for x in _SAVERS)
        if only_reads and self._outside.hints.postpones_calls and self._is_statement():
            return self._journal.postpone(
                f"calls {kinds.name_of(function)}", function, args, kwargs, reaches=(function, args[:1])
            )
        return self._journal.call_unseen(reason, function, args, kwargs)

    def _can_be_passed(self, thing: Any) -> bool:
        """Whether a later call can pass the same. The trace's own object would miss what the callee does to it."""
        if type(thing) in (list, tuple, dict):
            return all(map(self._can_be_passed, thing.values() if type(thing) is dict else thing))
        return is_data(thing) or id(thing) in self._outside.adopted or kinds.is_library_global(thing)

    def _is_statement(self) -> bool:
        """Whether the function drops the result of the call in progress, and has no handler for its errors."""
        frames = _frames()
        followed = [frame for frame in frames if _is_followed(frame)]
        if not followed or sum(x.f_code is self._reporter for x in frames[: frames.index(followed[0])]) > 1:
            return False  # Other code has made the call, as `sorted` calls its key.
        following = followed[0].f_code.co_code[followed[0].f_lasti + 2 :: 2]
        return following.lstrip(bytes([_CACHE]))[0] == _POP_TOP and not any(map(_has_handler, followed))

    def run_library(self, function: Callable[..., object], run: Callable[[], T]) -> T:
        """Run a function of NumPy or SciPy on plain data. If it draws random numbers, it is an unseen call."""
        shared = getattr(sys.modules.get("numpy.random.mtrand"), "_rand", None)
        before, seeded = shared and state_of_generator(shared), []
        watches = sys.getprofile() is None
        if watches:
            sys.setprofile(lambda frame, _, callee: seeded.append(_is_numpys(frame)) if callee is os.urandom else None)
        try:
            result = run()
        finally:
            if watches:
                sys.setprofile(None)
        has_drawn = shared is not None and not is_same_state(before, state_of_generator(shared))
        if has_drawn and threading.active_count() == 1:  # Another thread's draws must not come again.
            restore({shared: before})
        if has_drawn or any(seeded):
            self._outside.hints.unseen.append(function)
            raise Retrace
        return result


def _frames() -> list[FrameType]:
    return [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]


def _is_followed(frame: FrameType) -> bool:
    """Whether it runs a twin, or the copy of one in which a loop or a branch is traced."""
    return is_twin(frame.f_code) or ".driver" in frame.f_code.co_varnames


def _is_within_library() -> bool:
    """Whether NumPy's, SciPy's or pandas' own Python is being followed."""
    modules = [str(frame.f_globals.get("__name__")) for frame in _frames() if _is_followed(frame)]
    return any(module.partition(".")[0] in NUMERIC_PACKAGES for module in modules)


def _has_handler(frame: FrameType) -> bool:
    entries = dis.Bytecode(frame.f_code).exception_entries  # type: ignore[attr-defined]
    return any(entry.start <= frame.f_lasti < entry.end for entry in entries)


def _is_numpys(frame: FrameType | None) -> bool:
    """Whether a seed is for the call itself, and not for a module that it imports."""
    while frame is not None and frame.f_code is not Calls.run_library.__code__:
        if frame.f_code.co_name == "<module>":
            return False
        frame = frame.f_back
    return True
