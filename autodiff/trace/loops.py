"""Tracing a loop once: its body runs on placeholders, and what a pass changes becomes the carries of a native loop.

    for t in range(n):                      def body(y, k, t): return y * x[t], k + 2
        self.y *= x[t]; k += 2              self.y, k = loop(body, (self.y, k), n)

The first run of the body only finds what changes. It runs again with placeholders there, until a run finds no more.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from autodiff.graph.control.loop import build_loop
from autodiff.tensor.tensor import Tensor, unwrap
from autodiff.trace.deferred import Deferred
from autodiff.trace.growth import align_loop
from autodiff.trace.integers import bounds, difference, form_of
from autodiff.trace.kind import Kind, kind_of
from autodiff.trace.linear import hull, product
from autodiff.trace.merging import Merger, Slot, State, fill
from autodiff.trace.orders import differ
from autodiff.trace.recorder import Recorder
from autodiff.trace.region import Region
from autodiff.trace.signals import Lost, Unstructured
from autodiff.trace.state import Contents, hold
from autodiff.trace.tracer import Tracer
from gradients import Traced
from gradients.traced import may_vary

Variables = dict[str, object]
EXIT = ".exit"
"""The variable that says how a pass has ended: 0 if the loop goes on."""
_MOST_RUNS = 16
_LONGEST = 2**40  # No loop makes more passes.
_FOLDED = 20_000  # Up to so many ops, Python runs a loop on constants as fast as LLVM compiles it.
_LONGEST_GROWN = 2**20
_COUNTER = Kind((), np.dtype(np.int64), weak=True)


class Constant(Unstructured):
    """The loop reads nothing traced and is short, so Python may as well run it."""


@dataclass
class _Pass:
    """One run of the body. `inputs` has the placeholder of each carry, and `seen` what the body had in its place."""

    end: State
    counter: Tracer
    inputs: list[Tracer]
    seen: list[Tracer]


class Loop(Region):
    """`count` is the number of passes, which may be traced, or None if only the body can end the loop."""

    def trace(self, entry: Variables, count: object, body: Callable[[Variables, Tensor], Variables]) -> Variables:
        """The variables after the loop. `body(variables, counter)` runs one pass."""
        self._count, self._body = count, body
        self.passes = max(count, 0) if type(count) is int else None
        limits = (1, math.inf) if count is None else bounds(count)
        self._least: float = limits[0]
        most = limits[1]
        self.bound = None if most >= _LONGEST else max(int(most), 0)
        self._pads = self.tracing.trials.failures[self.point] > 0  # A shape may change just once, in the first pass.
        self._start(entry)
        self._recall()
        orders = self.tracing.trials.orders
        reshapes = orders.reshapes
        for _ in range(_MOST_RUNS):
            run = self._run()
            is_exact = type(count) is int and type(run.end.variables[EXIT]) is int
            if align_loop(self, self.bound, is_exact, self._base, run.end, self._variables, self._originals):
                self._discard(run)
                self._start(entry)
            elif not self._widen(run):
                self._check_orders(has_reshaped=orders.reshapes > reshapes)
                return self._finish(run)
        raise Unstructured("has a loop that changes something else on every pass")

    def _start(self, entry: Variables) -> None:
        self._base = self.snapshot()
        self._variables = entry | {EXIT: 0}
        self._changes: dict[int, Contents] = {}
        self._slots: dict[int, Slot] = {}
        self._steps: dict[Slot, int] = {}  # For the counters among them, what each pass adds.
        self._copies: list[tuple[object, object, object]] = []
        self._originals: dict[int, object] = {}  # For each copied container, the one that entered the loop.
        self._runs = 0

    def _recall(self) -> None:
        """Begin with the carries that this loop had in an earlier run of a loop around it.

        Otherwise each level of a nest would double the runs of the innermost body.
        """
        for name, earlier, step in self.tracing.regions[0].carries.get(self.point, ()):
            thing = earlier.handle if name is None else self._variables.get(name)
            kind = kind_of(thing, pads=True) if name is not None or thing in self._base else None
            if kind is None or kind.join(earlier.kind) != earlier.kind or type(first := unwrap(thing)) is Lost:
                continue
            handle = earlier.handle if name is None else earlier.kind.handle(None)
            slot = Slot(handle, earlier.kind, earlier.varies or may_vary(first), [first, None], [thing, None])
            self._slots[id(handle)] = slot
            self._variables |= {} if name is None else {name: handle}
            self._steps |= {slot: step} if step else {}

    def _remember(self, slots: list[Slot]) -> None:
        names = {id(x): name for name, x in self._variables.items()}
        self.tracing.regions[0].carries[self.point] = [
            (None if slot.is_in_place else names[id(slot.handle)], slot, self._steps.get(slot))
            for slot in slots
            if not slot.counts
            if slot.is_in_place or id(slot.handle) in names and slot.values[0] is not None and not slot.kind.is_array
        ]

    def _run(self) -> _Pass:
        tracing, recorder, slots = self.tracing, self.recorder(), list(self._slots.values())
        self._runs += 1
        self._mark, watched = tracing.journal.mark(), len(tracing.aliases.watched)
        inputs = [recorder.carry(slot.kind.fitted(slot.values[0], self.outer)) for slot in slots]
        self.counter = counter = recorder.carry(self.outer.own(np.int64(0)))
        tracing.integers.define(counter.node, (0, (_LONGEST if self.bound is None else self.bound) - 1))
        self._base.install(self._changes)
        with recorder.recording():
            seen = [self._counted(slot, counter) if slot in self._steps else x for slot, x in zip(slots, inputs)]
            self._bound_lengths(slots, inputs)
            fill(slots, seen)
            head = self.snapshot([*self._variables.values(), *(slot.handle for slot in slots)])
            if tracing.identities:
                tracing.identities.begin_pass(self)
            variables = self._body(self._variables | {EXIT: 0}, Tensor(_COUNTER.marked(counter, False)))
        self._watched = watched
        end = self.ended(variables, head, recorder)
        if any(id(copy) in end.changes for copy, _, _ in self._copies):
            raise Unstructured("changes a container in one pass, and replaces it in another")
        return _Pass(end, counter, inputs, seen)

    def _bound_lengths(self, slots: list[Slot], inputs: list[Tracer]) -> None:
        """Say that no array is longer than its padding."""
        for slot in slots:
            for axis, count in slot.counts.items():
                if type(count) is Slot:
                    self.tracing.integers.define(inputs[slots.index(count)].node, (0, slot.kind.shape[axis]))

    def _make_room(self, slot: Slot) -> None:
        """Pad an array that grows evenly to the length that it has after the last pass."""
        shape = list(slot.kind.shape)
        for axis, count in slot.counts.items():
            if type(count) is Slot and (step := self._steps.get(count, 0)) > 0:
                most = bounds(count.values[0])[1] + step * (self.bound or math.inf)
                if most > _LONGEST_GROWN:
                    raise Unstructured("has an array that grows without a known limit")
                shape[axis] = max(shape[axis], int(most))
        slot.kind = replace(slot.kind, shape=tuple(shape))

    def _counted(self, slot: Slot, counter: Tracer) -> Tracer:
        step = self._steps[slot]
        return cast(
            Tracer, slot.kind.fitted(slot.values[0], counter.recorder) + (counter if step == 1 else counter * step)
        )

    def _widen(self, run: _Pass) -> bool:
        """Make room for what the run has changed. Returns whether there was anything new."""
        end, slots = run.end, list(self._slots.values())
        for slot in slots:
            slot.values[1], slot.objects[1] = end.value(slot.handle), slot.handle
        start = State(self._variables, end.base, {}, end.recorder)
        merger = Merger((start, end), self._base.__contains__, True, self._slots, self._pads)
        self._variables, changes = merger.variables(), merger.changes()
        self._changes |= changes
        self._originals |= {id(copy): self._originals.get(id(x), x) for copy, x, _ in merger.copies}
        is_news = merger.is_news or len(merger.copies) > len(self._copies)
        self._copies = merger.copies
        for slot, x in zip(slots, run.seen):
            if slot in self._steps and (
                slot.kind.dtype != x.dtype or self._step(x, slot.values[1]) != self._steps[slot]
            ):
                del self._steps[slot]
                is_news = True
        for slot in merger.slots:
            self._add(slot, end.recorder)
        for slot in self._slots.values():
            self._make_room(slot)
        for slot in slots:
            if type(slot.values[1]) is Lost:  # It cannot be read in the next pass.
                is_news |= self._lose(slot)
        tied = self.link(self._slots.values(), self._base)
        is_news |= any(id(x) in end.changes for x in tied)
        self._base.restore()
        if self._runs == 1:
            self._refuse_if_constant(end.recorder)
        if is_news:
            self._discard(run)
        return is_news

    def _discard(self, run: _Pass) -> None:
        self.snapshots = [x for x in self.snapshots if x is not run.end.base]
        self.tracing.journal.rewind(self._mark)
        del self.tracing.aliases.watched[self._watched :]
        run.end.recorder.is_open = False

    def _add(self, slot: Slot, recorder: Recorder) -> None:
        first = slot.values[0]
        if type(first) is Tracer and first.recorder is recorder:  # A view, read at the head of the pass.
            self._base.restore()
            slot.values[0] = first = unwrap(slot.objects[0])
        self._slots[id(slot.handle)] = slot
        is_counter = slot.kind.dtype == np.int64 and not slot.kind.is_array and first is not None
        if is_counter and (step := self._step(first, slot.values[1])):
            self._steps[slot] = step

    def _step(self, before: object, after: object) -> int | None:
        return difference(after, before) if getattr(after, "dtype", np.dtype(type(after))) == np.int64 else None

    def _lose(self, slot: Slot) -> bool:
        if slot.is_in_place or slot.objects[1] is slot.handle:
            hold(slot.handle, slot.values[1])
        del self._slots[id(slot.handle)]
        return True

    def _refuse_if_constant(self, recorder: Recorder) -> None:
        reads_traced = any(x.node.op.name != "constant" for x in recorder.origins.values() if type(x) is Tracer)
        if reads_traced or any(isinstance(slot.values[0], Traced) for slot in self._slots.values()):
            return
        if self._count is None and self.is_early or type(self._count) is int and self._count * recorder.work <= _FOLDED:
            raise Constant("has a loop on constants")

    def _check_orders(self, has_reshaped: bool) -> None:
        """The body was traced for the order in memory of the first pass. See `orders`."""
        for slot in self._slots.values() if not self.outer.batched else ():
            arrays = [x.known if type(x) is Tracer else x for x in slot.values if type(x) in (Tracer, np.ndarray)]
            if len(slot.kind.shape) < 2 or len(arrays) < 2:
                continue
            if has_reshaped and differ(arrays, self.outer.work_out):
                raise Unstructured("reshapes an array whose order in memory changes from pass to pass")
            if self._least < 1:
                self.tracing.trials.orders.note_either(self.point, arrays)

    is_early = False
    """For a `while` loop: whether it has made few enough passes that Python may go on with it."""

    def _finish(self, run: _Pass) -> Variables:
        recorder, slots = run.end.recorder, list(self._slots.values())
        leaves = self._slots.get(id(self._variables[EXIT]))
        self.may_leave = leaves is not None or bool(self._variables[EXIT])
        if leaves is None and self._count is None:
            raise Unstructured("has a loop that never ends")
        work = recorder.work
        order = sorted(range(len(slots)), key=lambda at: slots[at] is not leaves)
        with recorder.recording():
            outputs = [slot.kind.fitted(slot.values[1], recorder) for slot in slots]
            moving = [*(run.inputs[at].node for at in order), run.counter.node]
            body = recorder.finish([outputs[at] for at in order], moving)
        fixed = [x for node, x in recorder.origins.items() if node not in recorder.moving]
        firsts = [slot.kind.fitted(slot.values[0], self.outer) for slot in slots]
        count = (
            self._count
            if self._count is None or type(self._count) is int
            else _COUNTER.fitted(unwrap(self._count), self.outer)
        )
        with self.outer.deferring():
            operands = [*(firsts[at] for at in order), *map(self.outer.own, fixed)]
            built = build_loop(body, operands, len(slots), count, self.bound, leaves is not None)
        results = dict(zip(order, map(self.outer.own, built)))
        self.outer.repeated += work * (self.bound or _FOLDED)
        self._base.install(self._changes)
        for at, slot in enumerate(slots):
            result = self._described(results[at], firsts[at], run.seen[at], outputs[at])
            if slot in self._steps and leaves is None:
                passes = cast(int, count) if self._least >= 0 else np.maximum(cast(int, count), 0)
                result = self.outer.own(np.int64(0)) + firsts[at] + self._steps[slot] * passes
            results[at] = result
        fill(slots, [results[at] for at in range(len(slots))])
        self.snapshots.pop()
        self._untie(slots)
        self._remember(slots)
        return self._plain_counters(self._variables)

    def _described(self, result: Tracer, first: Tracer, seen: Tracer, output: Tracer) -> Tracer:
        """`result`, with what is known of its range and of its order in memory."""
        if type(result.known) is Deferred:
            result.known.like([output.known])
        if result.dtype == np.int64 and not result.shape and result.node is not first.node:
            step = bounds(output, seen)
            if math.isfinite(step[0]) and math.isfinite(step[1]):
                self.tracing.integers.define(
                    result.node, product(step, (0, math.inf if self.bound is None else self.bound)), form_of(first)
                )
            else:
                self.tracing.integers.define(result.node, hull(bounds(first), bounds(output)))
        return result

    def _untie(self, slots: list[Slot]) -> None:
        """After a pass that is sure to be made, a new array or container is no longer the one that entered."""
        aliases, is_sure = self.tracing.aliases, self._least >= 1
        handles = [slot.handle for slot in slots if slot.kind.is_array and not slot.is_in_place]
        ends = [slot.objects[1] for slot in slots]
        for slot in slots if is_sure else ():
            last = slot.objects[1]
            is_new = type(last) is Tensor and last not in self._base and id(last) not in self._slots
            is_alone = is_new and not aliases.neighbours(cast(Tensor, last))
            if any(slot.handle is x for x in handles) and is_alone and self._uses(last, ends) == 1:
                aliases.unlink(slot.handle)
        copies = [(copy, self._originals[id(copy)], y) for copy, _, y in self._copies]
        self.watch(copies, [1] if is_sure else [0, 1], self._base)

    def _uses(self, root: object, things: list[object]) -> int:
        return sum(getattr(x, "root", None) is root for x in things if isinstance(x, Tensor))

    def _plain_counters(self, variables: Variables) -> Variables:
        """Turn the counters whose last value is known back into Python's ints."""
        known = {
            id(slot.handle): value
            for slot in self._steps
            if slot.kind.weak and id(slot.handle) in self._slots and (value := difference(slot.handle, 0)) is not None
        }
        for key, changed in self._changes.items() if known else ():
            if any(id(x) in known for x in changed.values):
                self._base.install({key: Contents(changed.keys, tuple(known.get(id(x), x) for x in changed.values))})
        return {name: known.get(id(x), x) for name, x in variables.items()}
