"""The types of the numbers that a loop carries or a branch picks between, and the one that can stand for two."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from autodiff.tensor.tensor import Storage, Tensor, View, unwrap
from autodiff.trace.padded import Padded
from autodiff.trace.recorder import Recorder
from autodiff.trace.state import Fixed
from autodiff.trace.tracer import Tracer
from gradients import Spec, Traced
from gradients.arrays import PYTHON_NUMBERS
from gradients.traced import Shape, zeros

_PYTHONS = [np.dtype(kind) for kind in (np.int64, np.float64, np.complex128)]
_EXACT = 2**53


@dataclass(frozen=True)
class Kind(Fixed):
    shape: Shape
    dtype: np.dtype
    is_array: bool = False
    weak: bool = False  # It is one of Python's own numbers.
    may_be_weak: bool = False
    may_be_integer: bool = False  # Its dtype is a float, where the program may have an int.
    fits_narrow: bool = False  # It is a constant that a float32 holds exactly.
    padded: frozenset[int] = frozenset()  # The axes whose lengths are traced. `shape` has the most that they can be.

    @property
    def is_blurred(self) -> bool:
        return self.may_be_weak or self.may_be_integer

    def join(self, other: Kind, pads: bool = False) -> Kind | None:
        """The kind that can stand for both, if there is one. Arrays of different lengths have one only if it `pads`."""
        if self == other:
            return self
        if (pads or self.padded or other.padded) and len(self.shape) == len(other.shape) > 0:
            differ = {axis for axis, (x, y) in enumerate(zip(self.shape, other.shape)) if x != y}
            shape, padded = tuple(map(max, self.shape, other.shape)), self.padded | other.padded | differ
            return Kind(shape, self.dtype, True, padded=padded) if self.dtype == other.dtype else None
        if (self.shape, self.is_array) != (other.shape, other.is_array):
            return None
        if self.dtype == other.dtype:
            dtype = self.dtype
        elif self.is_array:
            return None
        elif self.dtype in _PYTHONS and other.dtype in _PYTHONS and "c" not in (self.dtype.kind, other.dtype.kind):
            dtype = np.dtype(float)
        else:
            # As in `total = 0`, which the first pass turns into a float32 or a complex number.
            narrow, wide = (self, other) if self.fits_narrow else (other, self)
            return wide if narrow.fits_narrow and not wide.fits_narrow and wide.dtype.kind in "fc" else None
        both = self, other
        weak = self.weak and other.weak
        may_be_weak = not weak and dtype.kind != "b" and any(x.weak or x.may_be_weak for x in both)
        may_be_integer = dtype.kind == "f" and any(x.may_be_integer or x.dtype.kind == "i" for x in both)
        return Kind(
            self.shape, dtype, self.is_array, weak, may_be_weak, may_be_integer, all(x.fits_narrow for x in both)
        )

    def traced(self) -> Kind:
        """The kind of a value that may be any of its kind."""
        return replace(self, fits_narrow=False)

    def fitted(self, value: object, recorder: Recorder) -> Tracer:
        """`value` as a tracer of this dtype; zeros for None."""
        if value is None:
            return recorder.own(zeros(Spec(self.shape, self.dtype)))
        if self.padded:
            data = recorder.own(value.data if type(value) is Padded else value)
            widths = [(0, size - own) for size, own in zip(self.shape, data.shape)]
            return data if data.shape == self.shape else recorder.own(np.pad(data, widths))
        if not isinstance(value, Traced):
            return recorder.own(np.asarray(value, self.dtype)[()])
        tracer = recorder.own(value).as_strong()
        return tracer if tracer.dtype == self.dtype else recorder.own(tracer.astype(self.dtype))

    def marked(self, tracer: Tracer, varies: bool) -> Tracer:
        """`tracer`, which has this dtype, as a value of this kind."""
        blur = tracer.recorder.tracing.blur
        if self.may_be_weak:
            blur.may_be_weak.add(tracer.node)
        if self.may_be_integer:
            blur.note_integer(tracer.node)
        return Tracer(tracer.node, tracer.known, tracer.recorder, varies, self.weak)

    def handle(self, value: object) -> Tensor:
        tensor = Tensor(value)
        tensor.storage = Storage() if self.is_array else None
        return tensor


def kind_of(x: object, value: object = None, pads: bool = False) -> Kind | None:
    """The kind of a number or an array, which holds `value` if it is a tensor. None for anything else.

    Traced lengths are asked for, unless the caller `pads`.
    """
    kind = type(x)
    if kind in PYTHON_NUMBERS:
        number = cast(float, x)
        if kind is int and abs(number) >= _EXACT:
            return None
        fits = kind in (int, float) and (abs(number) < 2**11 and number == np.float32(number) or abs(number) == np.inf)
        return Kind((), np.dtype(kind), weak=True, fits_narrow=bool(fits))
    if kind in (Tensor, View):
        tensor = cast(Tensor, x)
        held = cast(Traced, unwrap(x) if value is None else value)
        if pads and type(held) is Padded:
            axes = frozenset(axis for axis, count in enumerate(held.counts) if count is not None)
            return Kind(held.data.shape, held.dtype, True, padded=axes)
        found = Kind(held.shape, held.dtype, kind is View or tensor.storage is not None or bool(held.shape))
        if type(held) is Tracer:
            blur = held.recorder.tracing.blur
            may_be_integer = not found.is_array and held.dtype.kind == "f" and blur.may_be_integer(held)
            return Kind(
                found.shape,
                found.dtype,
                found.is_array,
                held.weak or tensor.is_python,
                held.node in blur.may_be_weak,
                may_be_integer,
            )
        return replace(found, weak=tensor.is_python)
    if (kind is np.ndarray or issubclass(kind, np.generic)) and cast(np.ndarray, x).dtype.kind in "biufc":
        array = cast(np.ndarray, x)
        return Kind(array.shape, array.dtype, kind is np.ndarray)
    return None
