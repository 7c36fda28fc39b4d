"""`x[mask]` and `np.nonzero(mask)` without counting the mask, so that one plan serves masks of any count.

Entrywise work is done on the whole array, and reductions and writes through the same mask leave out the rest. Anything
else needs the shape, and asking for that is what makes the count a guard.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from autodiff.graph.node import Node
from autodiff.graph.rolling.passes import freeze
from autodiff.tape.data import Data
from autodiff.tensor.value import Layer, Value
from gradients import Entry, Op
from gradients.base.indexing import gather, getitem
from gradients.base.selection import where
from gradients.keys import INDEX
from gradients.lazy import cached_property
from gradients.op import Params
from gradients.traced import shape_of

_NEUTRAL: dict[Callable[..., object], float] = {np.sum: 0, np.prod: 1, np.linalg.norm: 0}
_EXTREMES: dict[Callable[..., object], float] = {np.max: -np.inf, np.amax: -np.inf, np.min: np.inf, np.amin: np.inf}
_REDUCTIONS = (*_NEUTRAL, *_EXTREMES, np.mean, np.var, np.std)
_DEPTH = 5  # Of the expressions that are recognised when they are written twice, as in `y[x > 0] = x[x > 0]`.


def _same(x: Node, y: Node, depth: int = _DEPTH) -> bool:
    if x is y:
        return True
    if (
        not depth
        or x.op is not y.op
        or not (x.op.family == "elementwise" or x.op.name in ("gather", "constant", "iota"))
    ):
        return False
    return freeze(x.params) == freeze(y.params) and all(_same(a, b, depth - 1) for a, b in zip(x.inputs, y.inputs))


class Selection(Value):
    """The entries or rows of `whole` where `mask` holds. The mask covers its leading axes."""

    def __init__(self, whole: Value, mask: Value) -> None:
        self.whole, self.mask = whole, mask
        self.dtype = whole.dtype
        self.row = whole.shape[mask.ndim :]
        self.level = max(whole.level, mask.level) + 0.5  # Above both, so that it sees its ops first.

    @classmethod
    def of(cls, x: Data, mask: Value) -> Data:
        if isinstance(x, Layer):  # A tape has to find its own values on top.
            return getitem(x, mask)
        # What is left out may be what the mask guards against, such as a zero divisor.
        return cls(_filled(x, mask, 1), mask)

    @classmethod
    def places(cls, mask: Any) -> tuple[Selection, ...]:
        """`np.nonzero(mask)`."""
        return tuple(cls(_filled(along, mask, 0), mask) for along in np.indices(mask.shape, sparse=True))

    @cached_property
    def counted(self) -> Any:
        return getitem(self.whole, self.mask)

    shape = property(lambda self: self.counted.shape)
    ndim = property(lambda self: 1 + len(self.row))

    def observe(self) -> Any:
        return self.counted.observe()

    def concrete(self) -> Any:
        return self.counted.concrete()

    def escape(self, how: str) -> Any:
        return self.counted.escape(how)

    def as_strong(self) -> Any:
        return self.counted

    def may_vary(self) -> bool:
        return self.whole.may_vary()

    def spread(self, mask: object) -> Any:
        return self.whole if hasattr(mask, "node") and _same(mask.node, self.mask.node) else None

    def is_like(self, other: Any) -> bool:
        return self._shares_mask(other) and (other.row, other.dtype) == (self.row, self.dtype)

    def _shares_mask(self, x: object) -> bool:
        return type(x) is Selection and x.spread(self.mask) is not None

    def _lines_up(self, x: object) -> bool:
        if type(x) is Selection:
            return self._shares_mask(x) and x.ndim == self.ndim
        return not isinstance(x, Layer) and len(shape_of(x)) < self.ndim

    def _with(self, fill: float) -> Any:
        return _filled(self.whole, self.mask, fill)

    def apply(self, op: Op, operands: Sequence[Any], params: Params) -> Any:
        if op.family == "elementwise" and not op.multiple and all(map(self._lines_up, operands)):
            with np.errstate(all="ignore"):  # The function never computes the entries that are left out.
                whole = op(*[x.whole if type(x) is Selection else x for x in operands], **params)
            return Selection(whole, self.mask)
        if op is gather and self._can_look_up(operands[0], operands[1:], params["key"]):
            return Selection.of(gather(operands[0], *[x._with(0) for x in operands[1:]], **params), self.mask)
        if op.name == "matmul" and (product := self._product(*operands)) is not None:
            return product
        return op(*[x.counted if type(x) is Selection else x for x in operands], **params)

    def _can_look_up(self, table: Any, indices: Sequence[Any], key: tuple[object, ...]) -> bool:
        if isinstance(table, (Layer, Selection)) or not table.size:
            return False
        return all(part is INDEX and self._shares_mask(x) and not x.row for part, x in zip(key, indices))

    def picked(self, key: tuple[object, ...]) -> Any:
        if key in ((0,), (-1,)) and not self.row and self.mask.any():
            order = -1 if key[0] else 1
            return self.whole.reshape(-1)[::order][np.argmax(self.mask.reshape(-1)[::order])]
        return super().picked(key)

    def _product(self, x: object, y: Any) -> Data | None:
        if x is not self or self.dtype.kind not in "fc":
            return None
        if type(y) is Selection:
            return np.sum(self._with(0) * y._with(0)) if self.is_like(y) and not y.row else None
        if len(self.row) == 1 and not isinstance(y, Layer) and len(shape_of(y)) in (1, 2):
            return Selection(np.matmul(self._with(0), y), self.mask)
        return None

    def call_known(self, entry: Entry, args: Any, kwargs: dict[str, object]) -> Any:
        function, result = entry.function, None
        if function in (np.dot, np.matmul) and len(args) == 2 and not kwargs:
            result = self._product(*args)
        elif function in _REDUCTIONS and len(args) == 1 and args[0] is self and kwargs.keys() <= {"axis"}:
            result = self._reduced(function, kwargs.get("axis"))
        return entry.call(*args, **kwargs) if result is None else result

    def _reduced(self, function: Callable[..., Any], axis: Any) -> Data | None:
        """The reduction, or None if it takes the count."""
        if axis is not None and (type(axis) is not int or not -self.ndim <= axis < self.ndim):
            return None
        if axis is not None and (axis := axis % self.ndim):
            return Selection(function(self._with(1), axis=axis - self.ndim), self.mask)
        row = () if axis is None else self.row

        def over_all(reduce: Callable[..., Any], x: Selection, fill: Any) -> Data:
            return reduce(x._with(fill).reshape(-1, *row), axis=0)

        if not self.whole.size:
            return None
        if function in _NEUTRAL:
            return over_all(function, self, _NEUTRAL[function])
        if self.dtype.kind not in ("fc" if function is np.mean else "f"):
            return None
        if function in _EXTREMES:
            return over_all(function, self, _EXTREMES[function]) if self.mask.any() else None
        count = (np.sum(self.mask) * (math.prod(self.row) // math.prod(row))).astype(self.dtype)
        mean = over_all(np.sum, self, 0) / count
        if function is np.mean:
            return mean
        variance = over_all(np.sum, (self - mean) ** 2, 0) / count
        if function is np.var:
            return variance
        return np.sqrt(variance) if np.all(variance > 0) else None  # At zero, `np.std` has a convention of its own.


def _filled(x: Any, mask: Any, fill: float) -> Any:
    """`x`, with `fill` where a mask over its leading axes does not hold."""
    extra = x.ndim - mask.ndim
    return where(mask.reshape(mask.shape + (1,) * extra) if extra else mask, x, x.dtype.type(fill))
