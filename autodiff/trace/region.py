"""What the tracing of a loop and of a branch share: running code on trial, and leaving no mark if that fails."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from itertools import combinations
from typing import TYPE_CHECKING, cast

import numpy as np

from autodiff.tensor.tensor import Tensor, View
from autodiff.tensor.value import Layer
from autodiff.trace import lists
from autodiff.trace.guards.checks import insisting
from autodiff.trace.merging import Slot, State
from autodiff.trace.recorder import Recorder
from autodiff.trace.signals import Unstructured
from autodiff.trace.state import Snapshot

if TYPE_CHECKING:
    from autodiff.trace.tracing import Tracing


class Region:
    """One loop or branch at `point`, while it is being traced. `roots` lead to all that its code can reach."""

    passes: int | None = None  # For a loop whose length is known,
    counter: object = None  # the number of the pass that is being traced,
    may_leave = False  # and in the end, whether a pass can break out of it.

    def __init__(self, tracing: Tracing, point: Hashable, roots: Iterable[object]) -> None:
        self.tracing, self.point, self.roots = tracing, point, list(roots)
        self.outer: Recorder = tracing.innermost
        self.snapshots: list[Snapshot] = []
        self.carries: dict[Hashable, list[tuple[str | None, Slot, int | None]]] = {}  # Of the loops within it.
        self._recorders: list[Recorder] = []

    @contextmanager
    def trial(self) -> Iterator[None]:
        """A block that leaves Python as it found it, if it raises."""
        tracing = self.tracing
        mark, watched = tracing.journal.mark(), len(tracing.aliases.watched)
        tracing.regions.append(self)
        tracing.outside.is_speculating = True
        try:
            with insisting():
                yield
        except BaseException:
            for snapshot in reversed(self.snapshots):
                snapshot.restore()
            tracing.journal.rewind(mark)
            del tracing.aliases.watched[watched:]
            raise
        finally:
            tracing.regions.pop()
            tracing.outside.is_speculating = bool(tracing.regions)
            for recorder in self._recorders:
                recorder.is_open = False

    def snapshot(self, more: Iterable[object] = ()) -> Snapshot:
        snapshot = Snapshot(self.tracing.is_outer, self.tracing.aliases.neighbours)
        snapshot.add([*self.roots, *more, *self.tracing.mutables])
        for thing in snapshot.objects.values():
            if type(thing) is Tensor and isinstance(thing.value, Layer):
                raise Unstructured("runs under a tape")
        self.snapshots.append(snapshot)
        return snapshot

    def recorder(self) -> Recorder:
        self._recorders.append(Recorder(self.tracing, self.outer, self))
        return self._recorders[-1]

    def ended(self, variables: dict[str, object], base: Snapshot, recorder: Recorder) -> State:
        """The state that the code has come to. Python is put back as it was at `base`."""
        with recorder.recording():
            for key in base.changes():
                if lists.is_packed(thing := base.objects[key]):
                    lists.rows_of(cast(list[object], thing))
        return State(variables, base, base.restore(), recorder)

    def link(self, slots: Iterable[Slot], is_other: Snapshot) -> list[Tensor]:
        """Tie each array that is picked to the others that it may be: its like, and those in `is_other`.

        Returns both ends of each tie that is new.
        """
        aliases = self.tracing.aliases
        picked = [slot for slot in slots if slot.kind.is_array and not slot.is_in_place]
        ties: list[tuple[Tensor, Tensor]] = []
        for slot in picked:
            for thing in slot.objects:
                if type(thing) is np.ndarray and thing.flags.writeable:
                    # No write could reach a plain array, so any write to its stand-in has to be noticed.
                    ties.append((slot.handle, witness := Tensor(thing.view())))
                    aliases.watch([thing, witness], self.point)
                elif type(thing) in (Tensor, View):
                    root = cast(Tensor, thing).root
                    ties += [(slot.handle, x) for x in (root, *aliases.neighbours(root)) if x in is_other]
        for one, other in combinations(picked, 2):
            if any(self._may_alias(x, y) for x, y in zip(one.objects, other.objects)):
                ties.append((one.handle, other.handle))
        return [end for x, y in ties if aliases.link(x, [y], self.point) for end in (x, y)]

    def _may_alias(self, x: object, y: object) -> bool:
        if type(x) in (Tensor, View) and type(y) in (Tensor, View):
            return self.tracing.aliases.may_alias(cast(Tensor, x), cast(Tensor, y))
        return False

    def watch(self, copies: list[tuple[object, object, object]], sides: list[int], base: Snapshot) -> None:
        """A container that stands for others must not change, unless nothing else can have any of those."""
        uses = [id(sources[side]) for _, *sources in copies for side in sides]
        watched = {id(x) for x, _, _ in self.tracing.aliases.watched} if copies else ()  # A packed list may have it.
        for copy, *sources in copies:
            picked = [sources[side] for side in sides]
            shared = [x for x in picked if x in base or id(x) in watched or uses.count(id(x)) > 1]
            if shared:
                self.tracing.aliases.watch([copy, *shared], self.point)
