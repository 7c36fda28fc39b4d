"""One run of a function under `jit`.

It has a `Recorder` for the call itself, and one more inside it for each transform in progress. Every op goes to the
innermost, whichever recorder its operands came from, so that all of a loop lies in one graph.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from types import FrameType
from typing import Any

import numpy as np

from autodiff.capture.observer import observing
from autodiff.graph.leaves import placeholder
from autodiff.graph.node import Node, topological_order
from autodiff.trace import active
from autodiff.trace.aliases import Aliases
from autodiff.trace.blur import Blur
from autodiff.trace.confinement import replay_screened
from autodiff.trace.deferred import Deferred, force
from autodiff.trace.guards.checks import Declined
from autodiff.trace.guards.hints import Retrace
from autodiff.trace.guards.outside import Outside
from autodiff.trace.identities import Identities
from autodiff.trace.linear import Integers
from autodiff.trace.recorder import Recorder, untaped
from autodiff.trace.shadows import TraceShadows
from autodiff.trace.signals import Unstructured
from autodiff.trace.state import Snapshot, within
from autodiff.trace.style import Style
from autodiff.trace.tracer import Tracer
from autodiff.trace.trials import Trials
from gradients import Error, Op, Traced
from gradients.op import Params

_MOST_ROOM = 4096
_MOST_UNROLLED_OPS = 20_000


class Tracing:
    def __init__(self, style: Style) -> None:
        self.style = style
        self.puts_off_counts = style.generalises  # It works on the rows that a mask leaves out, rather than count them.
        self.assumed = False
        self.unchecked: list[Deferred] = []  # The loops and branches that hold guards.
        self.branched = False
        self.work = 0.0  # What the largest of its recordings would cost the tape, in ops on scalars.
        self.is_over = False
        self.blur = Blur()
        self.settled: set[Node] = set()  # Nodes whose value the guards so far fix.
        self.integers, self.aliases = Integers(), Aliases()
        self.journal: Any = None
        # Loops and branches
        self.regions: list[Any] = []  # Those that are being traced, outermost first.
        self.mutables: list[object] = []  # What holds the present state of the world outside.
        self.identities = Identities() if style.identifies else None
        self.mutables += [self.identities.passes] if self.identities else []
        self.trials = Trials()
        self.sinks: dict[FrameType, Callable[[object], None]] = {}
        # Lists
        self.tables: dict[int, Any] = {}
        self.has_packed = self.has_guessed_room = False
        self.outermost = Recorder(self)
        self.innermost: Any = self.outermost
        self.outside = Outside(self.outermost.new_input, lambda value: value.with_weakness(True), style.floats)
        self.outside.on_mutable, self.outside.on_effect = self._note_mutable, self._note_effect
        self.outside.inputs.on_mutable = self._note_mutable
        self.shadows = TraceShadows(self)

    def is_outer(self, thing: object) -> bool:
        """Whether the traced code has the outer object itself, which it cannot change."""
        known = self.outside.adopted.get(id(thing))
        return known is not None and known.stand_in is known.original is thing or id(thing) in self.outside.cells

    def _note_mutable(self, thing: object) -> None:
        self.mutables.append(thing)
        for region in self.regions:
            for snapshot in region.snapshots:
                snapshot.add([thing])

    def _note_effect(self, description: str) -> None:
        if self.regions:
            raise Unstructured(description)

    def reachable(self, roots: list[object]) -> list[object]:
        snapshot = Snapshot(self.is_outer, lambda _: ())
        snapshot.add(roots if self.innermost.depth else [*roots, *self.mutables])
        return list(snapshot.objects.values())

    def touch(self, things: Sequence[object], deep: bool = True) -> None:
        """These are about to be used. A region could not undo what that does to an opaque object from before it."""
        opaque = self.regions[-1].snapshots[-1].opaque if self.regions and self.regions[-1].snapshots else ()
        for thing in () if not opaque else within(things) if deep else things:
            if id(thing) in opaque:
                self.journal.note_own_generator(thing)
                raise Unstructured(f"uses a {type(thing).__name__}, whose state cannot be read")

    def require_certain(self) -> None:
        """Make sure that the trace is on the path of this call, before it does what cannot be taken back."""
        if self.assumed:
            self.style.hopeful = False
            raise Retrace
        try:
            while self.unchecked:
                self.as_callback(force, self.unchecked.pop())
        except Exception as error:
            raise Declined(f"gets {type(error).__name__} from a loop", passing=True) from error

    def next_style(self) -> Style | None:
        """What might do better, should the plan fail on the very call that it was traced for."""
        style = self.style
        if self.has_guessed_room and style.room < _MOST_ROOM:
            return replace(style, room=style.room * 16)
        if self.assumed:
            return replace(style, room=1, hopeful=False)
        if style.generalises and self.work <= _MOST_UNROLLED_OPS:
            return replace(style, room=1, generalises=False)
        return None

    def close(self) -> None:
        self.is_over, self.innermost = True, _Callback(self)
        self.shadows.close()

    def stage(self, function: Callable[[list[Any]], list[Any]], values: list[object]) -> list[Any]:
        """`function(values)`, by way of its rolled graph."""
        outer, inner = self.innermost, Recorder(self, self.innermost)
        inner.level_of_transform = max((x.level for x in values if isinstance(x, Traced)), default=0)
        markers = [inner.stand_in(x) if isinstance(x, Traced) else x for x in values]
        self.innermost = inner
        try:
            results = list(function(markers))
            # What was left outside the function goes with the results, so that it comes from the rolled loops too.
            left = *self.outside.held(), *self.journal.held(), *(self.identities.held() if self.identities else ())
            written = [x for x in left if type(x) is Tracer and x.recorder is inner]
            places = [at for at, x in enumerate(results) if isinstance(x, Traced)]
            graph = inner.finish([*(results[at] for at in places), *written])
        finally:
            self.innermost, inner.is_open = outer, False
        outputs = replay_screened(outer, graph, list(inner.origins.values()), inner.level_of_transform)
        for at, output in zip(places, outputs):
            results[at] = output
        for tracer, output in zip(written, outputs[len(places) :]):
            inner.outlived[tracer.node] = inner.as_constant(output)
        return results

    def settle(self, tracer: Tracer) -> None:
        """Fix the value of `tracer`, by guarding the contents of each input that it depends on.

        A guard on the value itself would not do for floats, which compiled code may round another way.
        """
        ancestors = topological_order([tracer.node], self.settled)
        self.settled.update(ancestors)
        for origin in (tracer.recorder.origins[node] for node in ancestors if node.op is placeholder):
            if tracer.recorder is self.outermost:
                self.outside.inputs.pin(self.outside.inputs[origin])
            elif type(origin := untaped(origin)) is Tracer:
                self.settle(origin)

    def as_callback(self, function: Callable[..., object], /, *values: object, **params: object) -> object:
        """Call code that may run the user's own, and that the plan will call again: its reads need no guards."""
        recorder, self.innermost = self.innermost, _Callback(self)
        token = active.set(None)
        try:
            with observing(None):
                return function(*values, **params)
        finally:
            active.reset(token)
            self.innermost = recorder


class _Callback:
    """Takes the recorder's place while a callback runs. A tracer in its closure is a constant, and guarded as one."""

    def __init__(self, tracing: Tracing) -> None:
        self.tracing = tracing

    def own(self, tracer: Tracer) -> Tracer:
        return tracer.as_constant()

    def apply(self, op: Op, operands: Sequence[Any], params: Params) -> Any:
        values = [self.observe(x) if type(x) is Tracer else x for x in operands]
        return op(*[v.item() if type(x) is Tracer and x.weak else v for x, v in zip(operands, values)], **params)

    def observe(self, tracer: Tracer, coarsen: object = None) -> Any:
        if tracer.node not in self.tracing.settled:
            if self.tracing.is_over:
                raise Error("A value from a finished jit trace was used.", "pass it as an argument, not in a closure.")
            if tracer.may_vary():
                raise Declined("has a callback that closes over a differentiated value", passing=True)
            self.tracing.settle(tracer)
        return np.array(force(tracer.known))[()]

    def assume(self, flag: Tracer, expected: bool) -> bool:
        return bool(self.observe(flag))

    def layout(self, tracer: Tracer) -> np.ndarray:
        return np.empty_like(self.observe(tracer))
