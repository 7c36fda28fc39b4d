"""`x[mask]` without counting the mask, so that one plan serves masks that keep any number of entries.

Entrywise work is done on the whole array, and sums and writes through the same mask leave out the rest. Anything else
needs the shape, and asking for that is what makes the count a guard.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from autodiff.tensor.value import Layer, Value
from gradients import Entry, Op
from gradients.base.indexing import getitem
from gradients.base.selection import where
from gradients.traced import shape_of


class Selection(Value):
    """The entries of `whole` where `mask` holds. Both have one shape."""

    def __init__(self, whole: Any, mask: Any) -> None:
        self.whole, self.mask = whole, mask
        self.dtype = whole.dtype
        self.level = max(whole.level, mask.level) + 0.5  # Above both, so that it sees its ops first.

    @classmethod
    def of(cls, x: Any, mask: Any) -> Any:
        if isinstance(x, Layer):  # A tape has to find its own values on top.
            return getitem(x, mask)
        # What is left out may be what the mask guards against, such as a zero divisor.
        return cls(where(mask, x, x.dtype.type(1)), mask)

    @cached_property
    def counted(self) -> Any:
        return getitem(self.whole, self.mask)

    shape = property(lambda self: self.counted.shape)
    ndim = 1  # type: ignore[assignment]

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

    def spread(self, mask: Any) -> Any:
        return self.whole if mask is self.mask else None

    def apply(self, op: Op, operands: Sequence[Any], params: dict[str, Any]) -> Any:
        if op.family == "elementwise" and not op.multiple and all(map(self._lines_up, operands)):
            return Selection(op(*[x.whole if type(x) is Selection else x for x in operands], **params), self.mask)
        return op(*[x.counted if type(x) is Selection else x for x in operands], **params)

    def _lines_up(self, x: Any) -> bool:
        return x.mask is self.mask if type(x) is Selection else not isinstance(x, Layer) and shape_of(x) == ()

    def call_known(self, entry: Entry, args: Any, kwargs: dict[str, Any]) -> Any:
        if len(args) == 1 and args[0] is self and not kwargs and self.dtype.kind in "fc":
            if entry.function is np.sum:
                return np.sum(where(self.mask, self.whole, 0))
            if entry.function is np.mean:
                return np.sum(self) / np.sum(self.mask).astype(self.dtype)
        return entry.call(*args, **kwargs)
