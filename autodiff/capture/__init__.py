"""Brings the calls of an unmodified function to the table. Start reading at `rewriter`, then `resolver`.

A function runs as its twin: a copy of its code in which hooks see each call, operator and write. Nothing global is
patched. Whatever the hooks miss meets a `Tensor`'s own protocols, so it is followed or refused, never dropped.
"""

from __future__ import annotations

from typing import Any

from autodiff.capture import (
    aliases,
    overrides,  # noqa: F401  (They enter themselves in the resolver.)
)
from autodiff.capture.holders import entries_of
from autodiff.capture.leftovers import PlainAfterwards, plain
from autodiff.capture.observer import Observer, current, observing
from autodiff.capture.origins import KNOWN_BYTECODE
from autodiff.capture.resolver import call_past_entry, report, resolve
from autodiff.capture.twins import original, warn_of_unknown_bytecode
from autodiff.tensor import shadows
from autodiff.tensor.signatures import Function
from autodiff.tensor.tensor import Tensor, unwrap
from gradients.scipy_ops.following import FOLLOWERS

__all__ = [
    "AVAILABLE",
    "Observer",
    "PlainAfterwards",
    "call",
    "plain",
    "result_entries",
    "observing",
    "original",
    "resolve",
]

AVAILABLE = KNOWN_BYTECODE
"""If false, functions run as they are, under the protocols alone, and writes to plain arrays are not reported."""
FOLLOWERS.append(call_past_entry)


def call(function: Function, /, *args: object, **kwargs: object) -> Any:
    """`function(*args, **kwargs)`, followed."""
    if not AVAILABLE:
        warn_of_unknown_bytecode()
        return report(function, function, *args, **kwargs)
    result = aliases.current(resolve(function)(*args, **kwargs))
    if (observer := current.get()) is not None:
        observer.leave(result)
    return result


def result_entries(result: object) -> Any:
    """The numbers in one result of a transform's function, which may be a holder."""
    if type(result) is not Tensor and result is not None:
        result = entries_of(result)
    if shadows.SHADOWS and (scope := shadows.current.get()) is not None and scope.made:
        scope.check(unwrap(result))
    return result
