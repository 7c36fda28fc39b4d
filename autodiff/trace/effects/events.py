"""Effects that the plan itself asks for, as it reaches them in a loop or a branch.

    if x > 0:                      latest = cond(x > 0, lambda: event(latest, x, site=0), lambda: latest)
        print(x)                   ... and after the last guard:    events.output(latest)

An event names the one before it, so the chain fixes their order. It is made once however often it is asked for, which
lets the backward pass run a loop again. To the graph it is therefore a pure op.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from autodiff.trace.effects.log import Log, restore, state_of_generator
from gradients import Op, Spec

LINK = Spec((), np.dtype(np.int64))
_SPAN = 2**32  # A link is the number of a call times this, plus that of an event.
_numbers = itertools.count()
_running: weakref.WeakValueDictionary[int, Events] = weakref.WeakValueDictionary()
Site = tuple[Callable[..., Any], Callable[[], object] | None]
"""What takes an event's operands, and what gives its generator (None for a clock). Output has only the first, which
gives a call to make later."""


class Events:
    """Those of one call. They form a tree, since a trace also asks for events on paths that the data do not take."""

    def __init__(self, log: Log, sites: Sequence[Site]) -> None:
        self._log, self._sites = log, sites
        self._made: list[tuple[int, int, tuple[object, ...], object]] = [
            (0, -1, (), None)
        ]  # Parent, site, operands, result.
        self._known: dict[tuple[Any, ...], int] = {}
        self._states: dict[object, object] = {}  # Of the generators, before the first event.
        self._latest = 0  # The generators are as this event left them.
        self._base = next(_numbers) % (_SPAN // 2) * _SPAN
        self.start = np.int64(self._base)
        _running[self._base] = self

    def after(self, parent: int, site: int, operands: tuple[Any, ...]) -> tuple[int, Any]:
        key = (parent, site, *[x.tobytes() for x in operands])
        if (at := self._known.get(key)) is None:
            self._go_to(parent)
            self._made.append((parent, site, operands, self._draw(site, operands)))
            at = self._known[key] = self._latest = len(self._made) - 1
        return self._base + at, self._made[at][3]

    def _draw(self, site: int, operands: tuple[object, ...]) -> object:
        make, generator_of = self._sites[site]
        if generator_of is None:
            return None
        if (generator := generator_of()) is not None and generator not in self._states:
            self._log.save(generator)
            self._states[generator] = state_of_generator(generator)
        return make(*operands)

    def _path(self, at: int) -> list[tuple[int, tuple[object, ...]]]:
        path = []
        while at:
            at, site, operands, _ = self._made[at]
            path.append((site, operands))
        return path[::-1]

    def _go_to(self, at: int) -> None:
        if at != self._latest and self._states:
            restore(self._states)
            for site, operands in self._path(at):
                self._draw(site, operands)
        self._latest = at

    def finish(self, link: int) -> list[Callable[[], object]]:
        """Leave the generators as the chain that ends in `link` does, and return its output, ready to be made."""
        self._go_to(at := int(link) - self._base)
        if all(generator_of for _, generator_of in self._sites):
            return []
        return [self._sites[site][0](*operands) for site, operands in self._path(at) if not self._sites[site][1]]


def _evaluate(link: np.int64, *operands: object, site: int, result: Spec | None) -> tuple[object, ...]:
    at = int(link) % _SPAN
    following, value = _running[int(link) - at].after(at, site, tuple([np.array(x)[()] for x in operands]))
    return (np.int64(following),) if result is None else (np.int64(following), np.asarray(value)[()])


event = Op(
    "event",
    _evaluate,
    infer=lambda *_, site, result: (LINK,) if result is None else (LINK, result),
    multiple=True,
    differentiable=False,
)
