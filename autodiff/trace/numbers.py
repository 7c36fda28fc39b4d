"""Ops on traced Python numbers, which promote weakly and follow Python's rules among themselves."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from autodiff.trace.guards.checks import Declined
from autodiff.trace.tracer import Tracer
from gradients.traced import dtype_of

_WIDE = frozenset(map(np.dtype, (bool, np.int64, np.float64, np.complex128)))
_RAISE_IN_PYTHON = frozenset({"divide", "power", "floor_divide", "remainder"})
_LOGIC_IN_NUMPY = frozenset({"add", "subtract", "negative", "positive", "invert"})
_OVERFLOW = frozenset({"add", "subtract", "multiply", "square"})
_LIMIT = 2**31  # Traced ints stay below it, so that no one op on them can overflow.


class NeedsRealNumbers(Declined):
    """A traced number would not behave as Python's does here."""

    def __init__(self) -> None:
        super().__init__("takes Python's numbers where NumPy's behave otherwise", passing=True)


def apply(recorder: Any, op: Any, operands: Sequence[Any], params: dict[str, Any], all_weak: bool) -> Any:
    """An elementwise op, of whose operands some or all are Python numbers."""
    weak = [type(x) is Tracer and x.weak for x in operands]
    strong = [x.as_strong() if is_weak else x for x, is_weak in zip(operands, weak)]
    dtypes = list(map(dtype_of, operands))
    if not _WIDE.issuperset(dtypes):
        like = [x.dtype.type(0).item() if is_weak else x for x, is_weak in zip(operands, weak)]
        loop = op.dtypes(*like, **params)
        if any(is_weak and to.kind in "iu" and to not in _WIDE for is_weak, to in zip(weak, loop)):
            raise NeedsRealNumbers  # NumPy checks that a Python int fits.
        strong = [x.astype(to) if is_weak else x for x, is_weak, to in zip(strong, weak, loop)]
    result = recorder.apply(op, strong, params)
    if not all_weak or op.multiple or op.name == "astype":
        return result
    if result.dtype.kind == "b" and op.name in _LOGIC_IN_NUMPY:
        raise NeedsRealNumbers
    if result.dtype.kind == "i":
        _check_integers(op.name, operands, result)
    elif op.name in _RAISE_IN_PYTHON:
        require_finite(result)
    return result.with_weakness(True)


def _check_integers(name: str, operands: Sequence[Any], result: Tracer) -> None:
    if name in ("power", "left_shift") or any(type(x) is int and abs(x) >= _LIMIT for x in operands):
        raise NeedsRealNumbers
    if name in _RAISE_IN_PYTHON:
        require(operands[1] != 0)
    elif name in _OVERFLOW and not (name in ("add", "subtract") and int in map(type, operands)):
        require(abs(result) < _LIMIT)


def as_integer(rounded: Tracer) -> Tracer:
    """The Python int for a whole number, without a guard on which one it is."""
    require(abs(rounded) < _LIMIT)
    return rounded.astype(np.int64).with_weakness(True)


def require_finite(result: Tracer) -> None:
    """Where NumPy gives an infinity or NaN, arithmetic on Python floats raises an error or turns complex."""
    require(np.isfinite(result.as_strong()))


def holds(flag: Any) -> bool:
    """Whether `flag` holds wherever the arm that is running counts. The answer is guarded."""
    if type(flag) is Tracer and flag.recorder.tracing.condition is not None:
        flag = flag.as_strong() | ~flag.recorder.tracing.condition
    return bool(flag.recorder.batched or flag.assume(True) if type(flag) is Tracer else flag)


def require(flag: Any) -> None:
    if not holds(flag):
        raise NeedsRealNumbers
