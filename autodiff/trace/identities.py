"""Telling, when a plan runs, which object a loop or a branch has picked, so that it stores that very one.

    if loss < least: self.best = self.x    is traced as    best, which = cond(loss < least, (x, 2), (best, 1))

An array or container has a number, picked along with its contents. Only a trace that stores one pays for that.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, cast

import numpy as np

from autodiff.tensor.tensor import Tensor, unwrap
from autodiff.trace.guards.places import Place
from autodiff.trace.kind import Kind

if TYPE_CHECKING:
    from autodiff.trace.recorder import Recorder
    from autodiff.trace.region import Region

IDENTITY = Kind((), np.dtype(np.int64))
_MOST_SERIALS = 1 << 24


class Identities:
    def __init__(self) -> None:
        self.passes = Place(0)  # Of all native loops so far. It tells apart the objects that one line makes.
        self.serials: dict[int, tuple[object, int]] = {}
        self.picked: dict[int, tuple[object, object]] = {}  # Each stand-in for one of several, and its number.
        self._begun: dict[Region, object] = {}

    def begin_pass(self, loop: Region) -> None:
        self.passes.value = self._begun[loop] = self.passes.value + 1

    def of(self, thing: object, recorder: Recorder) -> object:
        """The number of `thing`, as `recorder` has it."""
        if id(thing) in self.picked:
            return self.picked[id(thing)][1]
        _, serial = self.serials.setdefault(id(thing), (thing, len(self.serials) + 1))
        for loop in (cast("Region", x.region) for x in recorder.within() if x.region in self._begun):
            if thing not in loop.snapshots[-1]:  # This pass has made it.
                with recorder.recording(), recorder.deferring():
                    return Tensor(IDENTITY.fitted(unwrap(self._begun[loop]), recorder) * _MOST_SERIALS + serial)
        return np.int64(serial)

    def held(self) -> list[object]:
        return [unwrap(number) for _, number in self.picked.values()]
