"""A list of the ops that touched watched values, with only what their rules will read.

A record is the tuple `(op, parents, operands, out, params, site)`, and a value is known by its record's index.
`parents` has the index of each operand, or 0 for a constant. Records hold the values of the level below and never a
`Taped`, so a recording has no cycles and is freed without recursion.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Iterator, Sequence
from operator import attrgetter
from sys import _getframe
from typing import Any

import numpy as np

from autodiff.tape import large, reverse
from autodiff.tape.borrowed import SMALL, Constants
from autodiff.tape.large import LARGE
from autodiff.tape.records import NO_PARAMS, OUTSIDE, WIDTH, Record, Records, part, source
from autodiff.tensor import escapes
from autodiff.tensor.value import PLAIN, Layer, Value
from gradients import Op, Spec, Traced, new_level
from gradients.base.indexing import gather
from gradients.errors import IS_USER_FILE, Site, user_site
from gradients.traced import may_vary, shape_of, zeros

_new = object.__new__
_ndarray = np.ndarray
_SCALARS = PLAIN - {_ndarray}
_SMALL_PAIR = 16 * SMALL
"""Two small operands may still broadcast to a result of up to the product of their sizes."""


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

    level = property(attrgetter("recording.level"))
    shape = property(attrgetter("data.shape"))
    transposing = property(lambda self: self.recording.transposing)

    def apply(self, op: Op, operands: tuple[Any, ...], params: dict[str, Any]) -> Any:
        recording, x = self.recording, self.data
        if len(operands) > 1 or not op.products or type(x) is not _ndarray or recording.state is not OPEN:
            return recording.apply(op, operands, params)
        if x.size > SMALL:
            return recording.long(op, self.index, None, x, params)
        out = op.evaluate(x, **params)
        return recording.short(op, self.index, None, x, params, out, out) if out.dtype.kind in "fc" else out

    # Short routes for plain data. Small operands are all kept: that is cheaper than asking what the rules read.

    def unary(self, op: Op) -> Any:
        recording, x = self.recording, self.data
        if recording.state is not OPEN or not op.products or type(x) not in PLAIN:
            return recording.apply(op, (self,), NO_PARAMS)
        if type(x) is _ndarray and x.size > SMALL:
            return recording.long(op, self.index, None, x, NO_PARAMS)
        out = op.operator(x)
        return recording.short(op, self.index, None, x, None, out, out)

    def binary(self, op: Op, x: Any, y: Any) -> Any:
        recording = self.recording
        left, right, first, second = x, y, 0, 0
        if type(x) is Taped and x.recording is recording:
            left, first = x.data, x.index
        if type(y) is Taped and y.recording is recording:
            right, second = y.data, y.index
        if recording.state is not OPEN or not op.products or type(left) not in PLAIN or type(right) not in PLAIN:
            return op(x, y)
        x, y = left, right
        if type(x) is _ndarray:
            if x.size > SMALL or (type(y) is _ndarray and x.size * y.size > _SMALL_PAIR):
                return recording.long(op, first, second, x, y)
            if not first:
                left = x.copy()
        if type(y) is _ndarray:
            if y.size > SMALL:
                return recording.long(op, first, second, x, y)
            if not second:
                right = y.copy()
        out = op.operator(x, y)  # Not on the copies: the result takes its order in memory from its operands.
        if type(out) is complex:  # np.float64 is a Python float too, so `1j * x` leaves NumPy.
            out = np.complex128(out)
        return recording.short(op, first, second, left, right, out, out)

    def picked(self, key: tuple[Any, ...]) -> Any:
        recording, x = self.recording, self.data
        if recording.state is not OPEN or type(x) is not _ndarray:
            return recording.apply(gather, (self,), {"key": key})
        like = x if x.size <= SMALL else _spec((x.shape, x.dtype))
        return recording.short(gather, self.index, None, like, key, None, x[key])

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

    def lineage(self) -> Iterator[Op]:
        parents: Sequence[int] = [self.index] if self.recording.state is OPEN else []
        while parents and parents[0]:
            op, parents, *_ = self.recording.records[parents[0]]
            yield op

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
        self.records = Records()
        self.cells = self.records.cells
        self.constants = Constants(self.records)
        self.transposing = transposing
        self.state: State = OPEN
        self.source_indices: list[int] = []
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
        self.cells.clear()
        self.constants.loans.clear()
        self.constants.samples.clear()
        self.constants.copies.clear()

    def source(self, value: Any) -> Any:
        """Watch `value`. No one may write to its buffer afterwards."""
        if isinstance(value, Taped) and value.level > self.level:  # Layers stay in the order of their levels.
            value.recording.nested = value.recording.traced = True
            return Taped(self.source(value.data), value.recording, value.index)
        self._note_level(value)
        self.source_indices.append(self.records.append((source, (), (), None, NO_PARAMS, None)))
        return Taped(value, self, self.source_indices[-1])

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

    def short(self, op: Op, first: int, second: int | None, x: Any, y: Any, kept: Any, out: Any) -> Taped:
        """Add a short record (see `Records`) for the result `out`."""
        frame: Any = _getframe(3)  # `user_site`, spelt out. The nearest frames are the value's and the tensor's.
        try:
            while not IS_USER_FILE[(code := frame.f_code).co_filename]:
                frame = frame.f_back
            offset = frame.f_lasti
        except AttributeError:
            code = offset = None
        cells, taped = self.cells, _new(Taped)
        taped.data, taped.recording, taped.index = out, self, len(cells) // WIDTH
        cells += op, first, second, x, y, kept, code, offset
        return taped

    def long(self, op: Op, first: int, second: int | None, x: Any, y: Any) -> Any:
        """Evaluate and record a unary or binary op on long arrays, keeping only what its rules read."""
        large.reuse_buffers()
        if self.transposing:
            operands = [Taped(x, self, first) if first else x, Taped(y, self, second) if second else y]
            return self.apply(op, operands[:1], y) if second is None else self.apply(op, operands, NO_PARAMS)
        if second is None:
            out = op.evaluate(x, **y)
        elif type(x) is type(y) is _ndarray and (x.ndim > 1 or y.ndim > 1):
            out = large.evaluate(op, x, y)
        else:
            out = op.operator(x, y)
        if out.dtype.kind not in "fc":
            return out
        if out.size > LARGE or (type(x) is _ndarray and x.size > LARGE) or (type(y) is _ndarray and y.size > LARGE):
            if second is None:
                return self._enter(op, [first], [x], out, y)
            return self._enter(op, [first, second], [x, y], out, NO_PARAMS)
        reads, reads_out = op.reads((True,) if second is None else (first > 0, second > 0))
        if type(x) is _ndarray:
            x = _spec((x.shape, x.dtype)) if not reads[0] else x if first else self.constants.keep(x)
        if type(y) is _ndarray:
            y = _spec((y.shape, y.dtype)) if not reads[1] else y if second else self.constants.keep(y)
        return self.short(op, first, second, x, y, out if reads_out else _spec((out.shape, out.dtype)), out)

    def apply(self, op: Op, operands: Sequence[Any], params: dict[str, Any]) -> Any:
        data, parents = [], []
        for x in operands:
            if type(x) is Taped and x.recording is self:
                parents.append(x.index)
                x = x.data
            else:
                parents.append(0)
            data.append(x)
            if type(x) not in PLAIN:
                self._note_level(x)
        if self.state is not OPEN or not op.differentiable:
            return self._pass_through(op, data, params)
        if op.linearize:
            # Its residual may hold the operands, out of the reach of a later copy on write.
            for at, x in enumerate(data):
                if type(x) is _ndarray and x.ndim and not parents[at]:
                    data[at] = self.constants.snapshot(x)
            out, residual = op.linearize(tuple(map(bool, parents)), tuple(data), **params)
            return self._enter(op, parents, data, out, params, residual)
        if self.transposing and op.family in _SKIPPED_WHEN_ZERO and (self.traced or any(map(_is_large, data))):
            out = zeros(op.infer(*data, **params))
        else:
            out = op(*data, **params) if self.traced else op.evaluate(*data, **params)
        return self._enter(op, parents, data, out, params)

    def _enter(
        self, op: Op, parents: list[int], data: list[Any], out: Any, params: dict[str, Any], residual: Any = None
    ) -> Any:
        """Add the record of an op that has been evaluated, with only what its rules read."""
        if not op.multiple and out.dtype.kind not in "fc":
            return out
        reads, reads_out = op.reads(tuple(map(bool, parents)))
        for at, x in enumerate(data):
            if type(x) in _SCALARS:
                continue
            if not reads[at]:
                data[at] = _spec((x.shape, x.dtype)) if shape_of(x) else x
            elif type(x) is _ndarray and not parents[at] and not op.linearize:
                data[at] = self.constants.keep(x)
        if op.linearize:
            kept = residual
        else:
            kept = out if reads_out or op.multiple or not out.shape else _spec((out.shape, out.dtype))
        site = user_site(3)
        index = self.records.append((op, tuple(parents), tuple(data), kept, params, site))
        if not op.multiple:
            return Taped(out, self, index)
        return tuple([self._output(x, index, at, len(out), site) for at, x in enumerate(out)])

    def _output(self, x: Any, whole: int, position: int, count: int, site: Site | None) -> Any:
        if x.dtype.kind not in "fc":
            return x
        place = {"position": position, "count": count}
        return Taped(x, self, self.records.append((part, (whole,), (), Spec(x.shape, x.dtype), place, site)))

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

    def visible_records(self) -> Records | list[Record]:
        """The records as a sweep needs them. One that is recorded too sees this recording's own values."""
        if not self.sweeps_are_recorded:
            return self.records
        visible = list(self.records)
        for index, (op, parents, operands, out, params, site) in enumerate(visible[:]):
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


_spec = functools.partial(tuple.__new__, Spec)


def _is_large(x: Any) -> bool:
    return type(x) is _ndarray and x.size > SMALL
