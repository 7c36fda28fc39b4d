"""Comparisons that users make. A boolean leaves our sight, so an exact equality that holds is noted as it is made."""

from __future__ import annotations

from typing import Any

import numpy as np

from gradients import Op, Traced
from gradients.base.arithmetic import equal, greater, greater_equal, less, less_equal, not_equal
from gradients.traced import traced_within

COMPARING_OPS = {equal, not_equal, less, less_equal, greater, greater_equal}
_MAGNITUDES = {"absolute", "fabs", "hypot", "norm", "sqrt", "square"}
_KEEP_SIGN = {"sum", "max", "reshape", "part"}


def _is_magnitude(x: Any) -> bool:
    if not isinstance(x, Traced) or x.shape:
        return False
    return next((op.name for op in x.lineage() if op.name not in _KEEP_SIGN), None) in _MAGNITUDES


def _is_zero(x: Any) -> bool:
    return type(x) in (int, float) and x == 0


def compare(op: Op, x: Any, y: Any) -> Any:
    """`op(x, y)` on values."""
    out = op(x, y)
    if op is equal or op is not_equal:
        # A mask that is only partly true is a selection. One that is true throughout is as good as a branch.
        if x is not y and not isinstance(out, Traced) and np.size(out) and np.all(out == (op is equal)):
            for side in traced_within([x, y]):
                side.note_tie()
        elif isinstance(out, Traced):
            out.rule_out(op is equal)
        return out
    # `norm > 0` is `norm != 0` in other words, and is said so too, since only its one point takes the other branch.
    magnitude, zero, above = (x, y, greater) if _is_zero(y) else (y, x, less)
    if _is_zero(zero) and op in (above, less_equal if above is greater else greater_equal) and _is_magnitude(magnitude):
        return out & compare(not_equal, magnitude, 0) if op is above else out | compare(equal, magnitude, 0)
    return out
