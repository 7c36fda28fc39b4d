"""Running a function once, and making from that run the code that serves all calls like it.

A trace's own result is thrown away: even the first call is served by the plan.
"""

from __future__ import annotations

import gc
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from autodiff import capture
from autodiff.capture import rewriter  # noqa: F401  (Loaded with the compiler, as every trace needs it.)
from autodiff.capture.observer import observing
from autodiff.compiler.limits import TooLargeError
from autodiff.trace import active
from autodiff.trace.effects.ending import Ending, finish
from autodiff.trace.effects.journal import Journal
from autodiff.trace.effects.log import Log
from autodiff.trace.guards.checks import Checks, Declined, insisting
from autodiff.trace.guards.containers import Floats
from autodiff.trace.guards.hints import Hints, Retrace
from autodiff.trace.signals import must_surface
from autodiff.trace.style import Style
from autodiff.trace.tracing import Tracing
from autodiff.transforms.jit.assembly import assemble
from autodiff.transforms.jit.entry import Entry, Refusal
from autodiff.transforms.jit.observer import TraceObserver
from gradients.errors import IS_USER_FILE, NaNGradientError
from gradients.registry import REVISION

_ERROR_STATE = getattr(np._core.umath, "_extobj_contextvar", None)  # type: ignore[attr-defined]


@dataclass
class Call:
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    hints: Hints = field(default_factory=Hints)
    log: Log = field(default_factory=Log)


def plan(call: Call, style: Style) -> Entry:
    """The entry for `call`: a plan, or a refusal that holds while what the function read so far stays the same."""
    outcome = trace(call, style)
    if not isinstance(outcome, Ending):
        return outcome
    try:
        return assemble(outcome)
    except TooLargeError as error:
        return _refusing(outcome.journal, Refusal(f"has a graph of {error.size}, too large to compile", None, False))


def trace(call: Call, style: Style) -> Ending | Entry:
    """The graph of `call` and its effects, or else the entry that refuses it."""
    hints = call.hints
    try:
        while True:
            tracing = Tracing(style)
            tracing.outside.hints = hints
            observer = TraceObserver(tracing)
            try:
                return _run(call, observer, tracing)
            except Retrace:
                pass
            except (Exception, Declined) as error:
                if type(error) is Declined or must_surface(error) or (simpler := _simpler(style, tracing)) is None:
                    return _refusing(observer.journal, _refusal(error, tracing))
                style = simpler
            finally:
                tracing.close()
                call.log.rewind()
                hints.integers |= tracing.outside.integers
    finally:
        hints.growing.clear()


def _simpler(style: Style, tracing: Tracing) -> Style | None:
    """The style to try after an error, if there is one: a stand-in cannot go everywhere that the real thing can."""
    outside, hints = tracing.outside, tracing.outside.hints
    integers = [found.source.label for found in outside.inputs if type(found.original) is int]
    if outside.arrays.lengths:
        outside.arrays.lengths.fix()
    elif any(hints.growing.values()):
        hints.growing = dict.fromkeys(hints.growing, False)
    elif outside.texts and hints.defers_text:
        hints.defers_text = False
    elif integers:
        hints.varying |= dict.fromkeys(integers, False)
    elif tracing.blur and style.blurs:
        return replace(style, blurs=False)
    elif style.generalises:
        return replace(style, generalises=False)
    elif outside.inputs.has_floats and style.floats is not Floats.NONE:
        return replace(style, floats=Floats.NONE)
    else:
        return None
    return style


def _refusal(error: BaseException, tracing: Tracing) -> Refusal:
    if isinstance(error, Declined):
        # A refusal that came after a branch on data may not hold for other data.
        return Refusal(error.reason, error.site, error.passing or tracing.branched)
    reason = f"raises {type(error).__name__} when it is traced ({str(error).strip():.200})"
    return Refusal(reason, _site_of(error), passing=True, fault=None if isinstance(error, NaNGradientError) else error)


def _run(call: Call, observer: TraceObserver, tracing: Tracing) -> Ending:
    outside, journal = tracing.outside, observer.journal
    journal.log, journal.tracing = call.log, tracing
    token, collecting = active.set(tracing), gc.isenabled()
    gc.disable()  # All that a trace builds stays alive, and searching it for garbage takes a third of a long one.
    try:
        _guard_settings(outside.checks)
        function = outside.adopt(call.function, outside.checks.root(call.function))
        args, kwargs = outside.arguments(call.args, call.kwargs)
        with insisting(), observing(observer), np.errstate(**(error_state := np.geterr())):
            # Unlike `call`, this leaves a packed list in the result as it is.
            run = capture.resolve(function) if capture.AVAILABLE else partial(capture.call, function)
            result = capture.aliases.current(run(*args, **kwargs))
            if np.geterr() != error_state:
                raise Declined("calls seterr, and does not put the old state back")
        tracing.aliases.check()
        return finish(tracing, journal, result)
    finally:
        active.reset(token)
        if collecting:
            gc.enable()


def _raises_on_errors() -> bool:
    return not {"raise", "call"}.isdisjoint(np.geterr().values())


def _guard_settings(checks: Checks) -> None:
    checks.miss_if(
        f"{checks.constant(REVISION)}[0] != {REVISION[0]}", "no rule has been registered since", routine=True
    )
    raises = f"{checks.constant(_raises_on_errors)}()"
    if _raises_on_errors():
        checks.miss_if(f"not {raises}", "NumPy raises floating-point errors")
        raise Declined("has NumPy raise floating-point errors")
    if _ERROR_STATE is not None:  # Asking NumPy in public takes longer than a small plan.
        raises = f"{checks.constant(_ERROR_STATE.get)}() is not {checks.constant(_ERROR_STATE.get())} and {raises}"
    checks.miss_if(raises, "NumPy raises no floating-point errors", routine=True)


def _site_of(error: BaseException) -> Any:
    """The user's innermost line in a traceback."""
    site, link = None, error.__traceback__
    while link is not None:
        if IS_USER_FILE[link.tb_frame.f_code.co_filename]:
            site = link.tb_frame.f_code, link.tb_lasti
        link = link.tb_next
    return site


def _refusing(journal: Journal, refusal: Refusal) -> Entry:
    checks = journal.outside.checks
    head = checks.lines[: journal.steps[0].lines] if journal.steps else checks.lines
    run = checks.build(head, [f"return {checks.constant(refusal)}"])
    return Entry(run, run, checks.misses, refusal=refusal)
