"""Ops on traced Python numbers, which promote weakly and follow Python's rules among themselves."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np

from autodiff.graph.node import Node
from autodiff.trace.guards.checks import Declined
from autodiff.trace.integers import bounds
from autodiff.trace.tracer import Tracer
from gradients import Op
from gradients.families import Elementwise
from gradients.traced import dtype_of

_WIDE = frozenset(map(np.dtype, (bool, np.int64, np.float64, np.complex128)))
_LIMIT = 2**62  # Traced ints stay below it, so that a double can tell whether an op on them overflows.
_IN_DOUBLES: dict[str, Callable[..., Tracer]] = {"power": np.power, "left_shift": lambda x, y: x * np.exp2(y)}


class NeedsRealNumbers(Declined):
    """A traced number would not behave as Python's does here."""

    def __init__(self) -> None:
        super().__init__("takes Python's numbers where NumPy's behave otherwise", passing=True)


def apply(recorder: Any, op: Elementwise, operands: Sequence[Any], params: dict[str, Any], all_weak: bool) -> Any:
    """An elementwise op, of whose operands some or all are Python numbers."""
    if all_weak and op.python_counts_bools and all(dtype_of(x).kind == "b" for x in operands):
        operands = [x.astype(np.int64).with_weakness(True) if type(x) is Tracer else int(x) for x in operands]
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
    if result.dtype.kind == "i":
        _check_integers(op, strong, result)
    elif op.python_raises and not _is_safe_divisor(op, operands[-1]):
        require_finite(result)
    return result.with_weakness(True)


def follow_blur(blurred: set[Node], op: Elementwise, operands: Sequence[Any], result: Tracer) -> None:
    """Numbers that are `blurred` may be Python's. So may what they make with Python's, or it may raise instead."""
    others = [x for x in operands if not (type(x) in (int, float) or type(x) is Tracer and x.weak)]
    if others and result.dtype.kind in "fi" and all(type(x) is Tracer and x.node in blurred for x in others):
        blurred.add(result.node)
        is_product = op.name == "power" and type(operands[1]) is int and operands[1] >= 0
        if op.python_raises and not is_product and not _is_safe_divisor(op, operands[-1]):
            if result.dtype.kind == "f":
                require_finite(result)
            else:
                last = cast(int, operands[-1])
                require(last >= 0 if op.name == "power" else last != 0)


def _is_safe_divisor(op: Op, x: object) -> bool:
    return op.name != "power" and (type(x) is not Tracer and x != 0 or dtype_of(x).kind == "i" and bounds(x)[0] > 0)


def _check_integers(op: Op, operands: Sequence[Any], result: Tracer) -> None:
    """Guard that int64 gives what Python's ints do."""
    if any(type(x) is int and abs(x) >= _LIMIT for x in operands):
        raise NeedsRealNumbers
    if op.name in (*_IN_DOUBLES, "right_shift"):
        require(bounds(operands[1])[0] >= 0 or operands[1] >= 0)
    elif op.python_raises:
        return require(_is_safe_divisor(op, operands[1]) or operands[1] != 0)
    # A count that goes up in small steps never gets that far.
    is_step = op.name in ("add", "subtract") and any(max(map(abs, bounds(x))) < 2**20 for x in operands)
    if (op.python_grows or op.name in _IN_DOUBLES) and not is_step and max(map(abs, bounds(result))) >= _LIMIT:
        require(abs(_IN_DOUBLES.get(op.name, op)(*[x * 1.0 for x in operands])) < float(_LIMIT))


def as_integer(rounded: Tracer) -> Tracer:
    """The Python int for a whole number, without a guard on which one it is."""
    if rounded.dtype.kind == "f":
        require(abs(rounded) < 2.0**53)
    return rounded.astype(np.int64).with_weakness(True)


def require_finite(result: Tracer) -> None:
    """Where NumPy gives an infinity or NaN, arithmetic on Python floats raises an error or turns complex."""
    require(np.isfinite(result.as_strong()))


def holds(flag: object) -> bool:
    """Whether `flag` holds. The answer is guarded."""
    if type(flag) is Tracer and (recorder := flag.recorder.tracing.innermost) is flag.recorder and recorder.batched:
        recorder.require(flag)  # A batch has no one answer, so only the plan can tell.
        return True
    return bool(flag.assume(True) if type(flag) is Tracer else flag)


def require(flag: object) -> None:
    if not holds(flag):
        raise NeedsRealNumbers
