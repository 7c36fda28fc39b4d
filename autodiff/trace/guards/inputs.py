"""The arrays and numbers that a plan reads on each call, and the guards that make it safe to read and write them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from autodiff.tape.boundary import handle_like
from autodiff.tape.variable import Variable, open_tapes
from autodiff.tensor.tensor import Tensor
from autodiff.trace.guards.checks import Checks, Declined, Source
from autodiff.trace.guards.kinds import LARGEST_INT


@dataclass
class Input:
    source: Source
    original: Any
    handle: Tensor  # What the traced code has in its place.
    initial: Any
    is_pinned: bool = False  # Whether its contents are guarded.

    def current(self) -> Any:
        """`initial`, until the function writes to it."""
        return self.handle.held if type(self.handle) is Variable else self.handle.value


class Inputs:
    """`new_input(value)` gives a traced value for an array or a number; `weaken(value)` makes one a Python number."""

    def __init__(self, checks: Checks, new_input: Callable[[Any], Any], weaken: Callable[[Any], Any]) -> None:
        self.checks = checks
        self.has_floats = False
        self.order_matters = False  # Whether the code asked how an array lies in memory.
        self.reshaped = False
        self.on_mutable: Callable[[object], None] = lambda handle: None  # As for `Outside`.
        self._all: list[Input] = []
        self.by_value: dict[int, Input] = {}  # By the id of the initial value.
        self._arrays: list[Input] = []
        self._new_input, self._weaken = new_input, weaken
        self._tapes_around = bool(open_tapes.stack)

    def __iter__(self) -> Iterator[Input]:
        return iter(self._all)

    def __len__(self) -> int:
        return len(self._all)

    def __getitem__(self, position: int) -> Input:
        return self._all[position]

    def number(self, number: Any, source: Source) -> Tensor:
        source = self.checks.require_type(source, type(number))
        if type(number) is int:
            self.checks.miss_if(f"abs({source.code}) >= {LARGEST_INT}", f"{source.label} is small", routine=True)
        return self._add(number, source).handle

    def array(self, array: np.ndarray, source: Source) -> Tensor:
        code, dtype = source.code, self.checks.constant(array.dtype)
        self.checks.miss_if(
            f"type({code}) is not {self.checks.constant(np.ndarray)} or {code}.shape != {array.shape} "
            f"or {code}.dtype is not {dtype} and {code}.dtype != {dtype}",
            f"{source.label} is an array of {array.dtype}{list(array.shape)}",
        )
        self._arrays.append(found := self._add(array, source))
        self.on_mutable(found.handle)
        return found.handle

    def given(self, value: object, source: Source) -> Input:
        """An input that the generated code makes itself, and so need not guard."""
        return self._add(value, source)

    def floats(self, items: tuple[float, ...], source: Source) -> Any:
        """Many floats, as one traced array."""
        (code, label, _), count = source, len(items)
        changed = f"len({code}) != {count} or set(map(type, {code})) != {{float}}"
        self.checks.miss_if(changed, f"{label} holds {count} floats")
        self.has_floats = True
        array = self.checks.bind(Source(f"{self.checks.constant(np.fromiter)}({code}, float, {count})", label))
        return self._add(np.array(items), array).initial

    def each_of(self, floats: Any) -> list[Tensor]:
        return [Tensor(self._weaken(floats[position])) for position in range(len(floats))]

    def variable(self, variable: Variable, source: Source) -> Variable:
        if self._tapes_around:
            raise Declined("", passing=True)  # They may be watching it.
        held, code, constant = variable.held, source.code, self.checks.constant
        self.checks.miss_if(f"{constant(open_tapes)}.stack", "no tape is open")
        self.checks.miss_if(
            f"(type({code}.held), {code}.shape, {code}.dtype, {code}.trainable) "
            f"!= {constant((type(held), held.shape, held.dtype, variable.trainable))}",
            f"{source.label} holds {held.dtype}{list(held.shape)}",
        )
        self.checks.lines.append(f"{code}.read_plainly()")
        stand_in = Variable(self._new_input(held), variable.trainable, variable.name)
        self._all.append(Input(Source(f"{code}.held", source.label), held, stand_in, stand_in.held))
        self.on_mutable(stand_in)
        return stand_in

    def _add(self, thing: object, source: Source) -> Input:
        value = self._new_input(np.int64(thing) if type(thing) is int else thing)
        if type(thing) in (float, int):
            value = self._weaken(value)
            self.has_floats |= type(thing) is float
        self._all.append(found := Input(source, thing, handle_like(thing, value), value))
        self.by_value[id(value)] = found
        return found

    def pin(self, found: Input) -> None:
        """Guard the contents of an input, as Python has looked at them."""
        found.is_pinned = True
        if type(found.original) is np.ndarray:
            changed = f"{found.source.code}.tobytes() != {self.checks.constant(found.original.tobytes())}"
            self.checks.miss_if(changed, f"{found.source.label} holds the same numbers")
        else:
            self.checks.require_value(found.source, found.original)

    def finish(self) -> list[Input]:
        """Add the guards that need the whole trace. Returns the inputs that were written to."""
        for found in self._arrays:
            if is_written := found.current() is not found.initial:
                self._require_writable(found)
            if self.order_matters and found.original.ndim > 1 or is_written and self.reshaped:
                changed = f"{found.source.code}.strides != {found.original.strides}"
                self.checks.miss_if(changed, f"{found.source.label} has the same strides")
        return [found for found in self._all if found.current() is not found.initial]

    def _require_writable(self, target: Input) -> None:
        (code, label, _), site = target.source, getattr(getattr(target.current(), "node", None), "site", None)
        if not target.original.flags.writeable:
            raise Declined(f"writes to {label}, which is read-only", site, passing=True)
        if self.reshaped and not target.original.flags.forc:  # A tensor cannot tell which reshapes of it are views.
            raise Declined(f"writes to {label}, which is not contiguous", site, passing=True)
        self.checks.miss_if(f"not {code}.flags.writeable", f"{label} is writable")
        for other in self._arrays:
            if other is target:
                continue
            if np.may_share_memory(target.original, other.original):
                raise Declined(f"writes to {label}, which shares memory with {other.source.label}", site, passing=True)
            overlap = f"{self.checks.constant(np.may_share_memory)}({code}, {other.source.code})"
            self.checks.miss_if(overlap, f"{label} shares no memory with {other.source.label}")
