"""A list of the ops that touched watched values, with only what their rules will read.

A record is the tuple `(op, parents, operands, out, params, site)`, and a value is known by its record's index.
`parents` has the index of each operand, or 0 for a constant. Records hold the values of the level below and never a
`Taped`, so a recording has no cycles and is freed without recursion.
"""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import Any

import numpy as np

from autodiff.tape import reverse
from autodiff.tape.borrowed import SMALL, Constants
from autodiff.tape.records import NO_PARAMS, OUTSIDE, Record, first_records, part, source
from autodiff.tensor import escapes
from autodiff.tensor.value import PLAIN, Layer, Value
from gradients import Op, Spec, Traced, new_level
from gradients.errors import Site, user_site
from gradients.traced import may_vary, shape_of, zeros

_new = object.__new__
_ndarray = np.ndarray


class State(enum.Enum):
    OPEN = "records"
    PAUSED = "takes results for constants"
    CLOSED = "marks results as computed outside, since it may be asked for their gradient"
    FINISHED = "has no effect on values any more"


OPEN = State.OPEN


class Taped(Layer):
    """A value that a recording follows."""

    __slots__ = ("index", "recording")

    def __init__(self, data: Any, recording: Recording, index: int) -> None:
        self.data, self.recording, self.index = data, recording, index

    level = property(lambda self: self.recording.level)
    shape = property(lambda self: self.data.shape)
    transposing = property(lambda self: self.recording.transposing)

    def apply(self, op: Op, operands: tuple[Any, ...], params: dict[str, Any]) -> Any:
        return self.recording.apply(op, operands, params)

    def unary(self, op: Op) -> Any:
        recording, x = self.recording, self.data
        if recording.state is not OPEN or type(x) not in PLAIN or x.size > SMALL or not op.differentiable:
            return recording.apply(op, (self,), NO_PARAMS)
        out = _new(Taped)
        out.data = data = op.operator(x)
        out.recording, out.index = recording, len(records := recording.records)
        records.append((op, (self.index,), (x,), data, NO_PARAMS, user_site(3)))
        return out

    def binary(self, op: Op, x: Any, y: Any) -> Any:
        """As `apply`, for small plain data, where keeping everything is cheaper than asking what the rules read."""
        recording = self.recording
        if recording.state is not OPEN or not op.differentiable:
            return op(x, y)
        left, right, first, second = x, y, 0, 0
        if type(x) is Taped and x.recording is recording:
            left, first = x.data, x.index
        if type(y) is Taped and y.recording is recording:
            right, second = y.data, y.index
        if type(left) is _ndarray:
            if left.size > SMALL:
                return op(x, y)
            if not first:
                left = left.copy()
        elif type(left) not in PLAIN:
            return op(x, y)
        if type(right) is _ndarray:
            if right.size > SMALL:
                return op(x, y)
            if not second:
                right = right.copy()
        elif type(right) not in PLAIN:
            return op(x, y)
        out = _new(Taped)
        out.data = data = op.operator(left, right)
        if type(data) is complex:  # np.float64 is a Python float too, so `1j * x` leaves NumPy.
            out.data = data = np.complex128(data)
        out.recording, out.index = recording, len(records := recording.records)
        kept = data if data.size <= SMALL or op.reads((first > 0, second > 0))[1] else Spec(data.shape, data.dtype)
        records.append((op, (first, second), (left, right), kept, NO_PARAMS, user_site(3)))
        return out

    def concrete(self) -> Any:
        return self.data.concrete() if isinstance(self.data, Traced) else self.data

    def layout(self) -> np.ndarray:
        return self.data.layout() if isinstance(self.data, Value) else np.empty_like(self.data)

    def observe(self) -> Any:
        return self.data.observe() if isinstance(self.data, Traced) else self.data

    def escape(self, how: str) -> Any:
        if self.recording.state is OPEN:
            raise escapes.lost_gradient(how)
        return self.data.escape(how) if isinstance(self.data, Traced) else self.data

    def may_vary(self) -> bool:
        return self.recording.state is OPEN or may_vary(self.data)

    def note_tie(self) -> None:
        self.recording.note_tie()
        if isinstance(self.data, Traced):
            self.data.note_tie()


class Recording:
    """The low-level tape, on immutable values of any lower level.

    With `transposing`, the sources are zeros and every op is linear in them, so large results need not be computed.
    """

    def __init__(self, transposing: bool = False) -> None:
        self.level = new_level()
        self.records = first_records()
        self.constants = Constants(self.records)
        self.transposing = transposing
        self.state: State = OPEN
        self.source_count = 0
        self.cut = False
        """Whether it has let a result go as a constant, which a target may then be made of."""
        self.sweeps_are_recorded = False
        self.nested = False
        """Whether an operand may vary, so that a sweep is itself differentiated."""
        self.traced = False
        """Whether any operand is traced at a lower level."""
        self.tie: Site | None = None
        """Where Python first branched on an exact equality that held."""

    def release(self) -> None:
        """Free the records. Values that outlive them act as constants."""
        self.state = State.FINISHED
        self.records.clear()
        self.constants.loans.clear()
        self.constants.copies.clear()

    def source(self, value: Any) -> Any:
        """Watch `value`. No one may write to its buffer afterwards."""
        if isinstance(value, Taped) and value.level > self.level:  # Layers stay in the order of their levels.
            value.recording.nested = value.recording.traced = True
            return Taped(self.source(value.data), value.recording, value.index)
        self._note_level(value)
        self.source_count += 1
        self.records.append((source, (), (), Spec(value.shape, value.dtype), NO_PARAMS, None))
        return Taped(value, self, len(self.records) - 1)

    def find(self, value: Any) -> Taped | None:
        """This recording's layer of `value`."""
        while type(value) is Taped and value.recording is not self:
            value = value.data
        return value if type(value) is Taped else None

    def _note_level(self, x: Any) -> None:
        if isinstance(x, Traced):
            self.traced = True
            self.nested = self.nested or x.may_vary()

    def note_tie(self) -> None:
        if self.state is OPEN and self.tie is None:
            self.tie = user_site()

    def apply(self, op: Op, operands: Sequence[Any], params: dict[str, Any]) -> Any:
        data, parents = list(operands), [0] * len(operands)
        for at, x in enumerate(operands):
            if type(x) is Taped and x.recording is self:
                x = data[at] = x.data
                parents[at] = operands[at].index
            if type(x) not in PLAIN:
                self._note_level(x)
        if self.state is not OPEN or not op.differentiable:
            return self._pass_through(op, data, params)
        needed = tuple([parent > 0 for parent in parents])
        if op.linearize:
            # Its residual may hold the operands, out of the reach of a later copy on write.
            data = [
                self.constants.snapshot(x) if type(x) is _ndarray and x.ndim and not at else x
                for x, at in zip(data, parents)
            ]
            out, kept = op.linearize(needed, tuple(data), **params)
        elif self.transposing and op.family in _SKIPPED_WHEN_ZERO and (self.traced or _is_large(data)):
            out = kept = zeros(op.infer(*data, **params))
        else:
            out = kept = op(*data, **params) if self.traced else op.evaluate(*data, **params)
        if not op.multiple and out.dtype.kind not in "fc":
            return out
        reads, reads_out = op.reads(needed)
        for at, x in enumerate(data):
            if not reads[at]:
                data[at] = Spec(x.shape, x.dtype) if shape_of(x) else x
            elif type(x) is _ndarray and not parents[at] and not op.linearize:
                data[at] = self.constants.keep(x)
        if not (reads_out or op.multiple or op.linearize) and out.shape:
            kept = Spec(out.shape, out.dtype)
        index, site = len(self.records), user_site(2)
        self.records.append((op, tuple(parents), tuple(data), kept, params, site))
        if not op.multiple:
            return Taped(out, self, index)
        return tuple([self._output(x, index, at, len(out), site) for at, x in enumerate(out)])

    def _output(self, x: Any, whole: int, position: int, count: int, site: Site | None) -> Any:
        if x.dtype.kind not in "fc":
            return x
        self.records.append((part, (whole,), (), Spec(x.shape, x.dtype), {"position": position, "count": count}, site))
        return Taped(x, self, len(self.records) - 1)

    def _pass_through(self, op: Op, data: list[Any], params: dict[str, Any]) -> Any:
        out = op(*data, **params)
        if self.state is not State.CLOSED or not op.differentiable:
            self.cut = True
        else:
            marked = [Taped(x, self, OUTSIDE) if x.dtype.kind in "fc" else x for x in (out if op.multiple else [out])]
            return tuple(marked) if op.multiple else marked[0]
        return out

    def pullback(
        self, targets: Sequence[Any], seeds: Sequence[Any], sources: Sequence[Any], **options: Any
    ) -> list[Any]:
        """The cotangent of each source, `None` for zero, given one for each target. See `reverse.pullback`."""
        return reverse.pullback(self, targets, seeds, sources, **options)

    def visible_records(self) -> list[Record]:
        """The records as a sweep needs them. One that is recorded too sees this recording's own values."""
        if not self.sweeps_are_recorded:
            return self.records
        visible = list(self.records)
        for index, (op, parents, operands, out, params, site) in enumerate(self.records[:]):
            if op is part:
                whole = visible[parents[0]]
                if not whole[0].linearize:
                    whole[3][params["position"]] = Taped(whole[3][params["position"]], self, index)
                continue
            operands = tuple(
                Taped(x, self, parent) if parent and type(x) is not Spec else x for x, parent in zip(operands, parents)
            )
            if op.linearize:
                out = op.linearize(tuple(map(bool, parents)), operands, **params)[1]
            elif parents and type(out) is not Spec:
                out = list(out) if op.multiple else Taped(out, self, index)
            visible[index] = op, parents, operands, out, params, site
        return visible

    def indices(self, values: Sequence[Any]) -> list[int]:
        layers = [self.find(value) for value in values]
        return [0 if layer is None else layer.index for layer in layers]


_SKIPPED_WHEN_ZERO = {"elementwise", "index_map", "reduction", "contraction"}


def _is_large(data: Sequence[Any]) -> bool:
    return any(type(x) is _ndarray and x.size > SMALL for x in data)
