"""A list of the ops that touched watched values, with only what their rules will read.

A record is the tuple `(op, parents, operands, out, params, site)`, and a value is known by its record's index.
`parents` has the index of each operand, or 0 for a constant. Records hold the values of the level below and never a
`Taped`, so a recording has no cycles and is freed without recursion.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from sys import _getframe
from types import CodeType
from typing import Any

import numpy as np

from autodiff.tape import blocks, large, reverse
from autodiff.tape.borrowed import SMALL, Constants
from autodiff.tape.data import Data
from autodiff.tape.decisions import NAN_TESTS, NEGLIGIBLE, SELECTING, Decisions, Kind, as_numbers
from autodiff.tape.decisions.traced import guard_against_equality
from autodiff.tape.large import LARGE
from autodiff.tape.records import NO_PARAMS, OUTSIDE, SOURCE, WIDTH, Records, part
from autodiff.tape.states import FINISHED, OPEN, State
from autodiff.tensor import columns, escapes
from autodiff.tensor.deciding import COMPARING_OPS, Test
from autodiff.tensor.value import PLAIN, Layer, Value
from gradients import Op, Spec, Traced, new_level
from gradients.base.arithmetic import add, astype
from gradients.base.indexing import gather
from gradients.errors import PINNED_SITE, Site, user_site
from gradients.keys import Key
from gradients.op import Params
from gradients.traced import may_vary, shape_of, zeros

_new = object.__new__
_NO_SITE: Any = None, None
_ndarray = np.ndarray
_SCALARS = PLAIN - {_ndarray}


class Taped(Layer):
    """A value that a recording follows. `small` is that recording too if `data` is plain and small, else None."""

    __slots__ = ("index", "recording", "small")

    def __init__(self, data: Data, recording: Recording, index: int) -> None:
        self.data, self.recording, self.index = data, recording, index
        self.small: Recording | None = recording
        if type(data) not in PLAIN or data.size > SMALL:
            self.small, recording.all_small = None, False

    level = property(attrgetter("recording.level"))
    shape = property(attrgetter("data.shape"))
    transposing = property(lambda self: self.recording.transposing)

    # Short routes for plain data. Small operands are all kept: that is cheaper than asking what the rules read.

    def apply(self, op: Op, operands: tuple[Data, ...], params: Params) -> Any:
        recording, x = self.recording, self.data
        if len(operands) > 1 or not op.products or type(x) is not _ndarray or recording.state is not OPEN:
            return recording.apply(op, operands, params)
        if self.small is None:
            return recording.long(op, self.index, None, x, params)
        out = op.evaluate(x, **params)
        if out.size > SMALL or out.dtype.kind not in "fc":
            return recording.enter_long(op, self.index, None, x, params, out, 6)
        return recording.short(op, self.index, None, x, params, out, 4)

    def unary(self, op: Op) -> Data:
        recording = self.small
        if recording is not None and recording.state is OPEN and op.products:
            return recording.short(op, self.index, None, self.data, None, op.operator(self.data), 4)
        return self.apply(op, (self,), NO_PARAMS)

    def binary(self, op: Op, x: Any, y: Any) -> Data:
        recording = self.small
        if recording is None or recording.state is not OPEN or not op.products:
            return self.recording.binary(op, x, y)
        other = y if self is x else x
        kind = type(other)
        if kind is Taped and other.small is recording:
            first, second, x, y = x.index, y.index, x.data, y.data
            out = op.operator(x, y)
        elif kind in _SCALARS or (kind is _ndarray and other.size <= SMALL):
            if op is add and isinstance(other, float) and 0.0 < other <= NEGLIGIBLE:
                recording.decisions.added((self.index, 0), (self.data, other))
            kept = other.copy() if kind is _ndarray else other  # The result takes its layout from the original.
            if self is x:
                first, second, x, y, out = self.index, 0, self.data, kept, op.operator(self.data, other)
            else:
                first, second, x, y, out = 0, self.index, kept, self.data, op.operator(other, self.data)
            if kind is complex and type(out) is complex:  # np.float64 is a Python float too, so `1j * x` leaves NumPy.
                out = np.complex128(out)
        else:
            return recording.binary(op, x, y)
        if out.size > SMALL:
            return recording.enter_long(op, first, second, x, y, out, 5)
        return recording.short(op, first, second, x, y, out, 3)

    def picked(self, key: Key) -> Data:
        recording, x = self.recording, self.data
        if recording.state is not OPEN or type(x) is not _ndarray:
            return recording.apply(gather, (self,), {"key": key})
        if self.small is not None:
            return recording.short(gather, self.index, None, x, key, x[key], 4)
        return recording.outline(gather, self.index, None, _spec((x.shape, x.dtype)), key, x[key], False, 5)

    def concrete(self) -> Data:
        return self.data.concrete() if isinstance(self.data, Traced) else self.data

    def layout(self) -> np.ndarray:
        return self.data.layout() if isinstance(self.data, Value) else np.empty_like(self.data)

    def observe(self) -> Data:
        return self.data.observe() if isinstance(self.data, Traced) else self.data

    def escape(self, how: str) -> Data:
        if self.recording.state is OPEN:
            raise escapes.lost_gradient(how)
        return self.data.escape(how) if isinstance(self.data, Traced) else self.data

    def may_vary(self) -> bool:
        return self.recording.state is OPEN or may_vary(self.data)

    def observe_coarsely(self, coarsen: Callable[[np.ndarray], object]) -> Data:
        if self.recording.state is OPEN and type(coarsen) is np.ufunc and (numbers := as_numbers([self.data])):
            self.recording.decisions.rounded(coarsen, (self.index,), numbers)
        return self.data.observe_coarsely(coarsen) if type(self.data) is Taped else self.observe()

    def note_tie(self) -> None:
        if self.recording.state is OPEN:
            self.recording.decisions.wall_in(Kind.KEY, self.index, self.data, user_site())
        if isinstance(self.data, Traced):
            self.data.note_tie()


def open_layers(x: object) -> Iterator[Taped]:
    """The layers of `x` that belong to recordings which are still at work."""
    while isinstance(x, Layer):
        if type(x) is Taped and x.recording.state is OPEN:
            yield x
        x = x.data


class Recording:
    """The low-level tape, on immutable values of any lower level.

    With `transposing`, the sources are zeros and every op is linear in them, so large results need not be computed.
    One that is `replayable` also keeps the `point`, and the constants that no rule reads: see `replay`.
    """

    def __init__(self, transposing: bool = False, replayable: bool = False) -> None:
        self.replayable = replayable
        self.is_bare = False
        """Whether the user holds it as a `Tape`, so that `jit` has no one graph of what it records to screen."""
        self.point: list[Data] = []
        self.decisions = Decisions()
        self.level = new_level()
        self.records = Records()
        self.cells = self.records.cells
        self.constants = Constants(self.records)
        self.transposing = transposing
        self.all_small = True
        self.caller: CodeType | None = None
        """The user's code that ran the latest op. It is likely to run the next."""
        self.state: State = OPEN
        self.source_indices: list[int] = []
        self.cut = False
        """Whether it has let a result go as a constant, which a target may then be made of."""
        self.sweeps_are_recorded = False
        self.nested = False
        """Whether an operand may vary, so that a sweep is itself differentiated."""
        self.traced = False
        """Whether any operand is traced at a lower level."""

    @property
    def tie(self) -> Site | None:
        """Where Python first branched on an exact equality that held."""
        return next((found.site for found in self.decisions.found if found.holds_throughout), None)

    def release(self) -> None:
        """Free the records. Values that outlive them act as constants."""
        self.state = FINISHED
        self.cells.clear()
        self.point = []
        self.constants.release()

    def source(self, value: Data) -> Taped:
        """Watch `value`. No one may write to its buffer afterwards."""
        if type(value) is Taped and value.level > self.level:  # Layers stay in the order of their levels.
            value.recording.nested = value.recording.traced = True
            return Taped(self.source(value.data), value.recording, value.index)
        if type(value) not in PLAIN:
            self._note_level(value)
        if self.replayable:
            self.point.append(value)
        self.source_indices.append(index := self.records.append(SOURCE))
        return Taped(value, self, index)

    def find(self, value: object) -> Taped | None:
        """This recording's layer of `value`."""
        while type(value) is Taped and value.recording is not self:
            value = value.data
        return value if type(value) is Taped else None

    def _note_level(self, x: Data) -> None:
        if isinstance(x, Traced):
            self.traced = True
            self.nested = self.nested or x.may_vary()

    def short(self, op: Op, first: int, second: int | None, x: object, y: object, out: object, depth: int) -> Taped:
        """Add a short record (see `Records`) for the small result `out`. The user's frame is `depth` or more up."""
        frame = _getframe(depth)
        code, offset = frame.f_code, frame.f_lasti
        if code is not self.caller:
            code, offset = user_site(depth + 1) or _NO_SITE
            self.caller = code
        cells, taped = self.cells, _new(Taped)
        cells += op, first, second, x, y, out, code, offset
        taped.index = len(cells) // WIDTH - 1  # In this order, no other thread can come between the two.
        taped.data, taped.recording, taped.small = out, self, self
        return taped

    def outline(
        self, op: Op, first: int, second: int | None, x: object, y: object, out: Data, reads_out: bool, depth: int
    ) -> Taped:
        """As `short`, for a result of any size, of which only the `Spec` is kept unless a rule reads it."""
        taped = self.short(op, first, second, x, y, out if reads_out else _spec((out.shape, out.dtype)), depth)
        taped.data = out
        if out.size > SMALL:
            taped.small, self.all_small = None, False
        return taped

    def binary(self, op: Op, x: Any, y: Any) -> Data:
        """`op(x, y)`, where at least one of them is this recording's."""
        left, first = (x.data, x.index) if type(x) is Taped and x.recording is self else (x, 0)
        right, second = (y.data, y.index) if type(y) is Taped and y.recording is self else (y, 0)
        if self.state is not OPEN:
            return op(x, y)
        if type(left) in PLAIN and type(right) in PLAIN:
            if op.products:
                if op is add:
                    self.decisions.added((first, second), (left, right))
                return self.long(op, first, second, left, right)
            if op in COMPARING_OPS:
                self.cut, out = True, op.operator(left, right)
                if isinstance(site := PINNED_SITE.get(), Test):
                    self.decisions.compared(op, (first, second), left, right, site)
                return out
        return op(x, y)

    def long(self, op: Op, first: int, second: int | None, x: Data, y: Any) -> Data:
        """Evaluate and record a unary or binary op on long plain arrays."""
        large.reuse_buffers()
        if self.transposing:
            operands = [Taped(x, self, first) if first else x, Taped(y, self, second) if second else y]
            return self.apply(op, operands[:1], y) if second is None else self.apply(op, operands, NO_PARAMS)
        is_large = type(x) is _ndarray and x.size > LARGE or type(y) is _ndarray and y.size > LARGE
        if is_large and (out := blocks.evaluate(op, *((x,) if second is None else (x, y)))) is not None:
            return self.enter_long(op, first, second, x, y, out, 7)
        if second is None:
            out = op.evaluate(x, **y)
        elif type(x) is type(y) is _ndarray and (x.ndim > 1 or y.ndim > 1):
            out = columns.evaluate(op, x, y)
        else:
            out = op.operator(x, y)
        return self.enter_long(op, first, second, x, y, out, 7)

    def enter_long(self, op: Op, first: int, second: int | None, x: Any, y: Any, out: Data, depth: int) -> Data:
        """Record what has been evaluated on plain arrays, keeping only what its rules read."""
        if out.dtype.kind not in "fc":
            return self._discrete(op, [first], [x], out, y)
        if out.size > LARGE or (type(x) is _ndarray and x.size > LARGE) or (type(y) is _ndarray and y.size > LARGE):
            if second is None:
                return self._enter(op, [first], [x], out, y)
            return self._enter(op, [first, second], [x, y], out, NO_PARAMS)
        reads, reads_out = op.reads((True,) if second is None else (first > 0, second > 0))
        if type(x) is _ndarray:
            x = self._kept(x, first, reads[0])
        if type(y) is _ndarray:
            y = self._kept(y, second, reads[1])
        return self.outline(op, first, second, x, y, out, reads_out, depth)

    def _kept(self, x: Data, parent: int | None, is_read: bool) -> Data | Spec:
        """What a record holds of the operand `x`."""
        if is_read:
            return x if parent or type(x) is not _ndarray else self.constants.keep(x)
        if parent or not self.replayable:
            return _spec((x.shape, x.dtype)) if shape_of(x) else x
        # Only a replay reads it. A large one is not guarded against writes, which could but raise a false suspicion.
        return x.copy() if type(x) is _ndarray and x.size <= SMALL else x

    def apply(self, op: Op, operands: Sequence[Data], params: Params) -> Any:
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
            out = self._pass_through(op, data, params)
            if self.state is OPEN and op.jumps:
                self.decisions.note(op, parents, data, params)
                if self.is_bare:
                    guard_against_equality(op, parents, out)
            elif self.state is OPEN and op.evaluate in NAN_TESTS:
                self.decisions.tested_for_nan(parents[0], data[0])
            return out
        if op is add:
            self.decisions.added(parents, data)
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
        self, op: Op, parents: list[int], data: list[Any], out: Any, params: Params, residual: object = None
    ) -> Any:
        """Add the record of an op that has been evaluated, with only what its rules read."""
        if not op.multiple and out.dtype.kind not in "fc":
            return self._discrete(op, parents, data, out, params)
        if op.evaluate in SELECTING and not PINNED_SITE.get():
            self.decisions.selected(op, parents, data)
        reads, reads_out = op.reads(tuple(map(bool, parents)))
        for at, x in enumerate(data):
            if type(x) not in _SCALARS and not (op.linearize and reads[at]):
                data[at] = self._kept(x, parents[at], reads[at])
        if op.linearize:
            kept = residual
        else:
            kept = out if reads_out or op.multiple or not out.shape else _spec((out.shape, out.dtype))
        site = user_site(3)
        index = self.records.append((op, tuple(parents), tuple(data), kept, params, site))
        if not op.multiple:
            return Taped(out, self, index)
        if op.family == "control" and "carries" in params and not PINNED_SITE.get():
            self.decisions.loops.append(index)
        return tuple([self._output(x, index, at, len(out), site) for at, x in enumerate(out)])

    def _discrete(self, op: Op, parents: list[int], data: list[Data], out: Data, params: Params) -> Data:
        if op is astype:
            self.decisions.note(op, parents, data, params)
        return out

    def _output(self, x: Data, whole: int, position: int, count: int, site: Site | None) -> Data:
        if x.dtype.kind not in "fc":
            return x
        place = {"position": position, "count": count}
        return Taped(x, self, self.records.append((part, (whole,), (), Spec(x.shape, x.dtype), place, site)))

    def _pass_through(self, op: Op, data: list[Data], params: Params) -> object:
        out = op(*data, **params)
        if self.state is not State.CLOSED or not op.differentiable:
            self.cut = True
        else:
            marked = [Taped(x, self, OUTSIDE) if x.dtype.kind in "fc" else x for x in (out if op.multiple else [out])]
            return tuple(marked) if op.multiple else marked[0]
        return out

    pullback = reverse.pullback

    def visible_records(self) -> Records:
        """The records as a sweep needs them. One that is recorded too sees this recording's own values."""
        if not self.sweeps_are_recorded:
            return self.records

        def seen(x: Data, index: int) -> Data:
            return Taped(x, self, index) if index and type(x) is not Spec else x

        visible = Records()
        cells = visible.cells = self.cells.copy()
        for index, at in enumerate(range(0, len(cells), WIDTH)):
            op, first, second, x, y, out = cells[at : at + 6]
            if op is not None:
                cells[at + 3 : at + 6] = seen(x, first), seen(y, second), seen(out, index)
                continue
            op, parents, operands, out, params, site = first
            if op is part and not (whole := visible[parents[0]])[0].linearize:
                whole[3][params["position"]] = seen(whole[3][params["position"]], index)
            elif op is not part and parents:
                operands = tuple(map(seen, operands, parents))
                if op.linearize:
                    out = op.linearize(tuple(map(bool, parents)), operands, **params)[1]
                else:
                    out = list(out) if op.multiple else seen(out, index)
                visible[index] = op, parents, operands, out, params, site
        return visible

    def indices(self, values: Sequence[object]) -> list[int]:
        found = []
        for value in values:
            layer = value if type(value) is Taped and value.recording is self else self.find(value)
            found.append(0 if layer is None else layer.index)
        return found


_SKIPPED_WHEN_ZERO = {"elementwise", "index_map", "reduction", "contraction"}


_spec = functools.partial(tuple.__new__, Spec)


def _is_large(x: object) -> bool:
    return type(x) is _ndarray and x.size > SMALL
