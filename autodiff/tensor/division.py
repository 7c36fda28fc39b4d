"""A tensor that stands for a Python float divides by zero as NumPy's do, unless the program is ready for the error."""

from __future__ import annotations

import sys
from types import FrameType

from gradients import Traced
from gradients.base.arithmetic import equal
from gradients.errors import IS_USER_FILE

_CATCHING = frozenset({"ZeroDivisionError", "ArithmeticError"})


def check_divisor(divisor: object, value: object) -> None:
    """Raise as Python would for `divisor`, which holds `value`, if one of the user's frames may catch it."""
    plain = getattr(value, "data", value) if isinstance(value, Traced) else value
    if isinstance(plain, float | int) and plain or not _is_awaited(sys._getframe(2)):
        return
    is_zero = equal(value, 0)
    # The second test is the program's own decision, so the slope on the path that it opens is checked.
    if (is_zero.assume(False) if isinstance(is_zero, Traced) else is_zero) and divisor == 0:
        raise ZeroDivisionError("float division by zero")


def _is_awaited(frame: FrameType | None) -> bool:
    while frame is not None:
        code = frame.f_code
        if code.co_exceptiontable and IS_USER_FILE[code.co_filename] and not _CATCHING.isdisjoint(code.co_names):
            return True
        frame = frame.f_back
    return False
