"""`checkpoint`: keep a function's arguments for the backward pass, and compute the rest again.

The function gets its caller's own tensors, whose values are moved into a segment for the call and out of it again. So
views, writes, aliases and values that it stores elsewhere all behave as they do without a checkpoint.
"""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from autodiff import capture
from autodiff.tensor import escapes
from autodiff.tensor.tensor import Tensor, View
from autodiff.tensor.trees import children
from autodiff.trace import active
from autodiff.transforms.segment import Segment
from autodiff.transforms.transformed import P, R, Transformed
from gradients.traced import may_vary

_SLOTS = {Tensor: "value", View: "first_value"}


def _tensors(roots: Iterable[Any]) -> list[Any]:
    """The tensors within containers, and those of which they are views."""
    pending, seen = list(roots), {}
    while pending:
        thing = pending.pop()
        if id(thing) not in seen:
            seen[id(thing)] = thing
            pending += [thing.parent] if type(thing) is View else children(thing) or ()
    return [thing for thing in seen.values() if type(thing) in _SLOTS]


def _closure(function: Any) -> list[Any]:
    found = []
    for cell in getattr(function, "__closure__", None) or ():
        with suppress(ValueError):  # The variable has no value yet.
            found += [cell.cell_contents] if type(cell.cell_contents) in _SLOTS else []
    return found


def _move(holders: Iterable[Any], move: Callable[[Any], Any]) -> None:
    for holder in holders:
        if slot := _SLOTS.get(type(holder)):
            setattr(holder, slot, move(getattr(holder, slot)))


class Checkpointed(Transformed):
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if active.get() is not None:  # The compiler chooses for itself what to keep and what to recompute.
            return capture.call(self.function, *args, **kwargs)
        holders = _tensors([args, kwargs, _closure(self.function)])
        segment, result = Segment(), None
        _move(holders, lambda x: segment.enter(x) if may_vary(x) else x)
        try:
            result = _call(self.function, args, kwargs)
        finally:
            segment.close()
            _move([*holders, *_tensors([result])], segment.leave)
            if segment.alive:  # The function stored a value where only the collector knows to look.
                _move(gc.get_referrers(*segment.alive.values()), segment.leave)
        return result


def _call(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if escapes.raised.get() is None:  # No tape or transform is at work, so the results have to be plain.
        return function(*args, **kwargs)
    return capture.call(function, *args, **kwargs)


def checkpoint(f: Callable[P, R]) -> Callable[P, R]:
    """`f`, whose intermediate values are not kept for the backward pass but computed again there.

    Derivatives of every order are those of `f`. Its Python runs once a call, so it may branch, write and draw.
    """
    return Checkpointed(f)
