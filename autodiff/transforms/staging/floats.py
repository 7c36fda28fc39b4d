"""Ops on traced Python floats, which promote weakly and follow Python's rules among themselves."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from autodiff.capture.guards.checks import Declined
from autodiff.transforms.staging.tracer import Tracer
from gradients.traced import dtype_of

_DOUBLE = np.dtype(float)
_NARROW = frozenset(map(np.dtype, (np.float16, np.float32, np.complex64)))
_RAISE_IN_PYTHON = frozenset({"divide", "power", "floor_divide", "remainder"})
_LOGIC_IN_NUMPY = frozenset({"add", "subtract", "negative", "positive", "invert"})


class NeedsRealFloats(Declined):
    """A traced float would not behave as Python's does here."""

    def __init__(self) -> None:
        super().__init__("takes Python's floats where NumPy's behave otherwise", passing=True)


def apply(recorder: Any, op: Any, operands: Sequence[Any], params: dict[str, Any], all_weak: bool) -> Any:
    """An elementwise op, of whose operands some or all are Python numbers."""
    weak = [type(x) is Tracer and x.weak for x in operands]
    strong = [x.as_strong() if is_weak else x for x, is_weak in zip(operands, weak)]
    dtypes = list(map(dtype_of, operands))
    if all_weak and op.name in _LOGIC_IN_NUMPY and all(dtype.kind == "b" for dtype in dtypes):
        raise NeedsRealFloats
    if not _NARROW.isdisjoint(dtypes):
        like = [x.dtype.type(0).item() if is_weak else x for x, is_weak in zip(operands, weak)]
        strong = [x.astype(to) if is_weak else x for x, is_weak, to in zip(strong, weak, op.dtypes(*like, **params))]
    result = recorder.apply(op, strong, params)
    if not all_weak or op.multiple or op.name == "astype":
        return result
    if op.name in _RAISE_IN_PYTHON:
        require_finite(result)
    return result.with_weakness(True)


def require_finite(result: Any) -> None:
    """Where NumPy gives an infinity or NaN, arithmetic on Python floats raises an error or turns complex."""
    if not result.recorder.batched and not np.isfinite(result.as_strong()).assume(True):
        raise NeedsRealFloats
