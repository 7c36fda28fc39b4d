"""Arrays whose lengths are traced, so that a loop over slices of changing length is traced once.

    h[:t] @ w[:t]        sum(where(iota < t, h_padded, 0) * where(iota < t, w_padded, 0))

Each is padded to the most that its lengths can be. The padding holds anything, NaNs too. Every way into it and out of
it passes a mask, so it reaches no result and no derivative, and the compiler ends its loops at the masks' counts.
Whatever is not done here asks for the shape, which makes the lengths guards, and unrolls a loop that changes them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np

from autodiff.graph.windows import iota
from autodiff.tape.data import Data, DataOrNumber
from autodiff.tensor.deciding import COMPARING_OPS
from autodiff.tensor.value import Layer, Value
from autodiff.trace.integers import difference
from autodiff.trace.numbers import holds
from autodiff.trace.tracer import Tracer
from gradients import Entry, Op, Traced
from gradients.base.indexing import gather
from gradients.base.products import matmul
from gradients.base.selection import where
from gradients.base.shapes import transpose
from gradients.keys import Key
from gradients.lazy import cached_property
from gradients.op import Params
from gradients.traced import Array, Shape, dtype_of, shape_of

Counts = tuple[Tracer | None, ...]
"""For each axis its length, or None where that is static."""

ALL = slice(None)
STAND_INS: dict[object, Callable[..., object]] = {}
"""By NumPy's function, its form for padded arrays. That may give None, to leave a call to the table."""

_NEUTRAL = {"sum": 0, "any": 0, "prod": 1, "all": 1, "cumsum": 0, "cumprod": 1}
_EXTREMES = {"max": False, "argmax": False, "min": True, "argmin": True}


class Padded(Value):
    """`data[:counts[0], :counts[1], ...]`."""

    is_padded = True
    level = 1e200  # Above every tracer, so that it sees its ops first.

    def __init__(self, data: Tracer, counts: Counts) -> None:
        self.data, self.counts, self.dtype = data, counts, data.dtype

    @cached_property
    def counted(self) -> Tracer:
        """The array itself, under guards on its lengths."""
        return cast(Tracer, self.data.picked(tuple(ALL if x is None else slice(int(x)) for x in self.counts)))

    shape = property(lambda self: self.counted.shape)
    ndim = property(lambda self: len(self.counts))

    @property
    def lengths(self) -> tuple[Tracer | int, ...]:
        return tuple(size if count is None else count for count, size in zip(self.counts, self.data.shape))

    def observe(self) -> Array:
        return self.counted.observe()

    def concrete(self) -> Array:
        return self.counted.concrete()

    def escape(self, how: str) -> Array:
        return self.counted.escape(how)

    def as_strong(self) -> Tracer:
        return self.counted

    def may_vary(self) -> bool:
        return self.data.may_vary()

    def is_like(self, other: Any) -> bool:
        """For the result of an op on this value, whose lengths that op has checked."""
        pairs = zip(axes_of(self), axes_of(other))
        fits = all(own[0] is not None or own == theirs for own, theirs in pairs)
        return type(other) is Padded and (other.ndim, other.dtype) == (self.ndim, self.dtype) and fits

    def masked(self, fill: object = 0, axes: Sequence[int] | None = None) -> Tracer:
        """The data, with `fill` in the padding of these axes, or of all."""
        counts = [count if axes is None or axis in axes else None for axis, count in enumerate(self.counts)]
        return cast(Tracer, masked(self.data, counts, self.data.shape, fill))

    def apply(self, op: Op, operands: Sequence[Array], params: Params) -> Array:
        with np.errstate(all="ignore"):  # The program never computes the padding.
            found = None if any(isinstance(x, Layer) for x in operands) else self._apply(op, operands, params)
        return op(*[x.counted if type(x) is Padded else x for x in operands], **params) if found is None else found

    def _apply(self, op: Op, operands: Sequence[Array], params: Params) -> Array:
        if op.family == "elementwise" and not op.multiple and not op.may_fail and (common := aligned(operands)):
            return padded(op(*(_apart(*common) if op in COMPARING_OPS else common[0]), **params), common[1])
        if op is matmul:
            return _product(*operands)
        if len(operands) > 1:
            return None
        if op is transpose:
            return Padded(op(self.data, **params), tuple(self.counts[axis] for axis in params["axes"]))
        if op is gather:
            return self._with_new_axes(params["key"])
        if op.name in ("cumsum", "cumprod"):
            running = Padded(op(self.masked(_NEUTRAL[op.name], [params["axis"]]), **params), self.counts)
            return Padded(running.masked(0, [params["axis"]]), self.counts)
        return self.reduced(op.name, lambda x: op(x, **params), **params) if op.family == "reduction" else None

    def _with_new_axes(self, key: Key) -> Padded | None:
        if not all(x is None or x == ALL for x in key):
            return None
        supply = iter(self.counts)
        counts = [None if x is None else next(supply) for x in key]
        return Padded(self.data.picked(key), (*counts, *supply))

    def reduced(self, name: str, reduce: Callable[[Tracer], Data], axis: Sequence[int], keepdims: bool) -> Data | None:
        """`reduce` over these axes, where it would pass over what the reduction `name` does; or None."""
        if name in _EXTREMES and self.dtype.kind in "fiu":
            if not all(count is None or holds(count > 0) for count in map(self.counts.__getitem__, axis)):
                return None
            ends = (-np.inf, np.inf) if self.dtype.kind == "f" else (np.iinfo(self.dtype).min, np.iinfo(self.dtype).max)
            fill: object = ends[_EXTREMES[name]]
        elif (fill := _NEUTRAL.get(name)) is None:
            return None
        counts = [None if at in axis else count for at, count in enumerate(self.counts) if keepdims or at not in axis]
        return padded(reduce(self.masked(fill, axis)), counts)

    def call_known(self, entry: Entry, args: Sequence[object], kwargs: dict[str, object]) -> Array:
        stand_in = STAND_INS.get(entry.function) or STAND_INS.get(entry.name)
        with np.errstate(all="ignore"):
            found = stand_in(*args, **kwargs) if stand_in else None
        return entry.call(*args, **kwargs) if found is None else found


def padded(data: Array, counts: Sequence[Tracer | None]) -> Tracer | Padded:
    return data if all(count is None for count in counts) else Padded(data, tuple(counts))


def masked(x: Data, counts: Sequence[Tracer | None], sizes: Shape, fill: object = 0) -> Array:
    """`x` with `fill` past these counts. It is broadcast to `sizes` along their axes."""
    for axis, (count, size) in enumerate(zip(counts, sizes)):
        if count is not None:
            mask = iota(count, length=size) < count
            later = len(sizes) - 1 - axis
            x = where(mask.picked((ALL, *[None] * later)) if later else mask, x, x.dtype.type(fill))
    return x


def common_axis(lengths: Sequence[tuple[Tracer | None, int]]) -> tuple[Tracer | None, int] | None:
    """The count and the size of an axis along which arrays with these agree, which is guarded. None if they differ."""
    size, static = min(size for _, size in lengths), {size for count, size in lengths if count is None}
    counts = [count for count, _ in lengths if count is not None]
    if static and static != {size}:
        return None
    length = size if static else counts[0]
    if not all(difference(count, length) == 0 or holds(count == length) for count in counts):
        return None
    return None if static else counts[0], size


def axes_of(x: DataOrNumber) -> list[tuple[Tracer | None, int]]:
    """The count and the size of each axis."""
    return list(zip(x.counts, x.data.shape)) if type(x) is Padded else [(None, size) for size in shape_of(x)]


def cut(x: DataOrNumber, sizes: Sequence[int]) -> Array:
    """The data of `x`, with no more than these sizes along its last axes."""
    if type(x) is not Padded:
        return x
    key = tuple(slice(size) if size < own else ALL for own, size in zip(x.data.shape, sizes[-x.ndim :]))
    return x.data if all(part == ALL for part in key) else x.data.picked(key)


def aligned(operands: Sequence[DataOrNumber]) -> tuple[list[Array], Counts] | None:
    """Operands that broadcast as these do, and the counts of their result. None if their lengths differ."""
    lengths = list(map(axes_of, operands))
    rank = max(map(len, lengths))
    lengths = [[(None, 1)] * (rank - len(own)) + own for own in lengths]
    common = [common_axis([x for x in axis if x[0] is not None or x[1] != 1] or axis) for axis in zip(*lengths)]
    if any(axis is None for axis in common):
        return None
    counts, sizes = zip(*cast(list[tuple[Tracer | None, int]], common))
    found = []
    for x, own in zip(operands, lengths):
        data = cut(x, sizes)
        if isinstance(data, Traced) and data.dtype.kind in "fc":
            if getattr(data, "weak", False):  # Once it is masked it would no longer take on the others' precision.
                dtypes = [
                    y.dtype.type(0).item() if getattr(y, "weak", False) else dtype_of(y)
                    for y in operands
                    if isinstance(y, Traced | np.ndarray)
                ]
                data = data.as_strong().astype(np.result_type(*dtypes))
            data = masked(data, [None if count is mine else count for count, (mine, _) in zip(counts, own)], sizes)
        found.append(data)
    return found, counts


def _apart(sides: list[DataOrNumber], counts: Counts) -> list[DataOrNumber]:
    """The sides of a comparison, with NaN in the padding of one: a tie there would pass for the program's own."""
    sizes = np.broadcast_shapes(*map(shape_of, sides))
    for at, x in enumerate(sides):
        if isinstance(x, Traced) and x.dtype.kind == "f":
            return [*sides[:at], masked(x, counts, sizes, np.nan), *sides[at + 1 :]]
    return sides


def _product(x: Array, y: Data) -> Array:
    if x.ndim not in (1, 2) or y.ndim not in (1, 2):
        return None
    labels = "ik"[-x.ndim :], "kj"[: y.ndim]
    return contracted(matmul, [x, y], labels, labels[0][:-1] + labels[1][1:])


def contracted(contract: Callable[..., Data], operands: Sequence[Data], labels: Sequence[str], out: str) -> Data | None:
    """`contract(*operands)`, which sums products as `einsum` does for these labels. None if lengths differ."""
    if [x.ndim for x in operands] != list(map(len, labels)) or not set(out) <= set("".join(labels)):
        return None
    every = [pair for x, own in zip(operands, labels) for pair in zip(own, axes_of(x))]
    found = {label: common_axis([axis for other, axis in every if other == label]) for label, _ in every}
    if any(axis is None for axis in found.values()):
        return None
    counts = {label: axis[0] for label, axis in found.items() if axis}
    sizes = {label: axis[1] for label, axis in found.items() if axis}

    def within(x: Data, own: str) -> Array:
        shape = tuple(sizes[label] for label in own)
        return masked(cut(x, shape), [counts[label] for label in own], shape)

    # The result is masked too, since its cotangent is a factor of the products that the backward pass sums.
    return padded(within(contract(*map(within, operands, labels)), out), [counts[label] for label in out])
