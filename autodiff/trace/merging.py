"""One state of Python that stands for two: those after the arms of a branch, or before and after a loop's pass.

    total, best = 0.0, (a, 1)         total, best = <slot 0>, (<slot 1>, 1)
    total, best = y,   (b, 1)

Where the two hold different numbers, the merged state has a `Slot`: a tensor that the loop or branch then fills.
Any other difference is `Unstructured`.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np

from autodiff.capture.resumable import UNBOUND
from autodiff.tensor.tensor import Tensor, View, wrap
from autodiff.trace.guards import kinds
from autodiff.trace.integers import difference
from autodiff.trace.kind import Kind, kind_of
from autodiff.trace.padded import Padded, padded
from autodiff.trace.recorder import Recorder
from autodiff.trace.signals import Lost, Unstructured
from autodiff.trace.state import Contents, Fixed, Snapshot, assign, contents, hold
from autodiff.trace.tracer import Tracer
from gradients import Traced
from gradients.traced import may_vary

_DEAD = object()  # In place of a variable that nothing reads on that side.
_DEEPEST = 32
_LENGTH = Kind((), np.dtype(np.int64))


@dataclass
class State:
    """The variables of a frame, and how the heap differs from `base`. New values belong to `recorder`."""

    variables: dict[str, object]
    base: Snapshot
    changes: dict[int, Contents]
    recorder: Recorder

    def contents(self, thing: object) -> Contents | None:
        return self.changes.get(id(thing)) or self.base.held.get(id(thing)) or contents(thing)

    @contextmanager
    def installed(self) -> Iterator[None]:
        self.base.install(self.changes)
        try:
            with self.recorder.recording(), self.recorder.deferring():
                yield
        finally:
            self.base.install({key: self.base.held[key] for key in self.changes})

    def value(self, x: object) -> object:
        """The numbers that `x` holds in this state."""
        if type(x) is View:
            root = self.value(x.root)
            with self.installed():
                return root if type(root) is Lost else x.value
        if type(x) is Tensor:
            found = self.contents(x)
            return x.value if found is None else found.values[0]
        return x


@dataclass(eq=False)
class Slot:
    """`values` has None for a side where it is not read. `objects` are what the program holds there."""

    handle: Tensor
    kind: Kind
    varies: bool
    values: list[object]
    objects: list[object]
    counts: dict[int, Slot | Tracer] = field(default_factory=dict)
    """For each padded axis its length, or the slot for that if the two sides differ in it."""

    @property
    def is_in_place(self) -> bool:
        """Whether the program has written to an array, rather than bound another."""
        return self.handle is self.objects[0]


def fill(slots: Sequence[Slot], values: Sequence[Tracer]) -> None:
    """Make each slot's tensor hold its value. The slots for lengths are among them."""
    for slot, tracer in sorted(zip(slots, values), key=lambda pair: bool(pair[0].counts)):
        value = slot.kind.marked(tracer, slot.varies)
        counts = {axis: x.handle.value.as_strong() if isinstance(x, Slot) else x for axis, x in slot.counts.items()}
        hold(slot.handle, padded(value, [counts.get(axis) for axis in range(value.ndim)]))
        if not slot.is_in_place and slot.handle.storage is not None:
            slot.handle.storage.layout = None  # It is another array now, which may lie another way in memory.


def _length(array: Any, axis: int) -> Tracer | int | None:
    return None if array is None else array.lengths[axis] if type(array) is Padded else np.shape(array)[axis]


@dataclass
class Merger:
    """Merges `sides`. Objects that are `old` exist in both. A loop's head already has the slots in `known`."""

    sides: tuple[State, State]
    old: Callable[[object], bool]
    is_loop: bool = False
    known: dict[int, Slot] = field(default_factory=dict)
    pads: bool = False
    """Whether to merge arrays of different static lengths, of which the length is then traced."""
    slots: list[Slot] = field(default_factory=list)
    copies: list[tuple[object, object, object]] = field(default_factory=list)
    """Each new container, and the two that it stands for."""
    is_news: bool = False
    """Whether the merged state differs from the first side."""

    def variables(self) -> dict[str, object]:
        first, second = (side.variables for side in self.sides)
        return {name: self.merged(first.get(name, _DEAD), second.get(name, _DEAD)) for name in first | second}

    def changes(self) -> dict[int, Contents]:
        """The merged contents of the old objects that either side has changed. Arrays become slots."""
        first, second = self.sides
        found = {}
        for key in first.changes | second.changes:
            thing = first.base.objects[key]
            if type(thing) is not Tensor:
                found[key] = self._contents(thing, first.contents(thing), second.contents(thing), 0)
            elif self.old(thing) and (lost := self._written(thing)) is not None:
                found[key] = Contents(None, (lost,))
        return found

    def _written(self, tensor: Tensor) -> Lost | None:
        values = [side.value(tensor) for side in self.sides]
        for value in values:
            if type(value) is Lost:
                self.is_news |= type(values[0]) is not Lost
                return value
        self._slot([tensor, tensor], values, tensor)
        return None

    def merged(self, x: object, y: object, depth: int = 0) -> object:
        if x is y:
            return x
        if y is _DEAD and self.is_loop:
            return x
        if x is _DEAD or y is _DEAD:
            self.is_news = True
            other = y if x is _DEAD else x
            is_traced = issubclass(type(other), Traced)
            if (
                self.old(other)
                or other is UNBOUND
                or not is_traced
                and (kinds.is_value(other) or isinstance(other, Fixed))
            ):
                return other
        elif type(x) is type(y) and not issubclass(type(x), Traced) and kinds.same(x, y):
            return x
        objects = [x, y]
        values = [None if thing is _DEAD else side.value(thing) for side, thing in zip(self.sides, objects)]
        are_numbers = [
            thing is _DEAD or kind_of(thing, value, True) is not None for thing, value in zip(objects, values)
        ]
        if all(are_numbers):
            return self._slot(objects, values, None)
        for side, thing in enumerate(objects):
            if thing is None or thing is UNBOUND:
                raise Unstructured("has a variable that holds a value on some paths only", side)
        return self._container(x, y, depth + 1)

    def _slot(self, objects: list[object], values: list[object], handle: Tensor | None) -> Tensor:
        slot = self.known.get(id(objects[0]))
        lost = next((value for value in values if type(value) is Lost), None)
        if lost is not None:
            self.is_news |= type(values[0]) is not Lost
            return cast(Tensor, objects[0]) if type(values[0]) is Lost else Tensor(lost)
        found = [kind_of(thing, value, True) for thing, value in zip(objects, values) if thing is not _DEAD]
        kinds_ = cast(list[Kind], found if slot is None else [slot.kind, found[-1]])
        kind, varies = kinds_[0].join(kinds_[-1], self.pads), any(map(may_vary, values))
        if kind is None or kind.is_blurred and not self.sides[0].recorder.tracing.style.blurs:
            described = " and ".join(f"{x.dtype}{list(x.shape)}" for x in kinds_)
            raise Unstructured(f"has a variable that holds both {described}")
        if slot is None:
            self.is_news = True
            slot = Slot(kind.handle(None) if handle is None else handle, kind.traced(), varies, values, objects)
            self.slots.append(slot)
        else:
            self.is_news |= kind != slot.kind or varies > slot.varies
            slot.kind, slot.varies = kind, varies or slot.varies
            slot.values[1], slot.objects[1] = values[1], objects[1]
        for axis in kind.padded:
            self._count(slot, axis)
        if kind.is_array and not slot.is_in_place:
            self._identify(slot.handle, objects)
        return slot.handle

    def _identify(self, picked: object, objects: Sequence[object]) -> None:
        """Merge the numbers that say which of `objects` it is, if the trace keeps those."""
        first, second = (side.recorder for side in self.sides)
        if (identities := first.tracing.identities) is not None:
            recorders = cast(Recorder, first.outer) if self.is_loop else first, second
            x, y = (
                np.int64(0) if x is _DEAD else identities.of(x, recorder) for x, recorder in zip(objects, recorders)
            )
            identities.picked[id(picked)] = picked, self.merged(x, y)

    def _count(self, slot: Slot, axis: int) -> None:
        """Merge the lengths of a padded array along one axis."""
        lengths, before = [_length(value, axis) for value in slot.values], slot.counts.get(axis)
        if type(before) is Slot:
            before.values[1], before.objects[1] = lengths[1], wrap(lengths[1])
        elif (
            type(lengths[0]) is Tracer
            and lengths[1] is not None
            and difference(*lengths) == 0
            and self._is_old(lengths[0])
        ):
            slot.counts[axis] = lengths[0]
        else:
            self.is_news = True
            slot.counts[axis] = count = Slot(
                _LENGTH.handle(None), _LENGTH, False, list(lengths), list(map(wrap, lengths))
            )
            self.slots.append(count)

    def _is_old(self, tracer: Tracer) -> bool:
        return all(tracer.recorder is not side.recorder for side in self.sides)

    def _container(self, x: object, y: object, depth: int) -> object:
        model = y if x is _DEAD else x
        kind = type(model)
        is_alike = (type(y) is kind or y is _DEAD) and depth < _DEEPEST
        if is_alike and issubclass(kind, tuple) and (kind is tuple or hasattr(kind, "_make")):
            items = [None if thing is _DEAD else Contents(None, cast(tuple[object, ...], thing)) for thing in (x, y)]
            return tuple.__new__(kind, self._contents(model, items[0], items[1], depth).values)
        is_plain = kind in (list, dict, deque) or kinds.holds_only_attributes(kind) and contents(model) is not None
        outer = self.sides[0].recorder.tracing.is_outer
        if not (is_alike and is_plain and kind is not object) or outer(x) or outer(y):
            raise Unstructured(f"has a variable that holds a different {kind.__name__} on each path")
        first, second = (None if thing is _DEAD else side.contents(thing) for side, thing in zip(self.sides, (x, y)))
        merged = self._contents(model, first, second, depth)
        if kind is deque:
            copy: object = deque((), cast(deque[object], model).maxlen)
        else:
            copy = kind() if kind in (list, dict) else kinds.with_attributes(kind, {})
        assign(copy, merged)
        self.copies.append((copy, x, y))
        self._identify(copy, (x, y))
        return copy

    def _contents(self, owner: object, first: Contents | None, second: Contents | None, depth: int) -> Contents:
        model = cast(Contents, first or second)
        if first and second and (first.keys != second.keys or len(first.values) != len(second.values)):
            what = "the numbers in a plain array" if isinstance(owner, np.ndarray) else f"a {type(owner).__name__}"
            raise Unstructured(f"changes {what} in a way that differs from path to path, or from pass to pass")
        pairs = zip(*[(_DEAD,) * len(model.values) if side is None else side.values for side in (first, second)])
        return Contents(model.keys, tuple([self.merged(x, y, depth) for x, y in pairs]))
