"""Where Python's booleans and NumPy's differ. A tensor stands for either kind of float, and so of boolean."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from autodiff.capture.handles import TENSORS
from autodiff.tensor import escapes
from gradients import Traced, UnsupportedError


def is_flag(x: Any) -> bool:
    return type(x) in (bool, np.bool_) or type(x) in TENSORS and x.dtype.kind == "b" and x.is_scalar


def _is_pythons(flag: Any) -> bool:
    return type(flag) is bool or type(flag) in TENSORS and getattr(flag.value, "weak", False)


def arithmetic(function: Callable[[Any, Any], object], x: Any, y: Any) -> object:
    """`x + y` or `x - y` on flags. Python counts. NumPy adds by `or`, and does not subtract at all."""
    if function is operator.sub or _is_pythons(x) and _is_pythons(y):
        return function(x * 1, y * 1)
    both = x & y
    if both.assume(False) if isinstance(both, Traced) else both:
        cause = "Two comparisons that hold were added, which gives 2 for Python's floats but True for NumPy's."
        raise escapes.remember(UnsupportedError(cause, "convert one with int(...) to count them, or join them with |."))
    return x | y


def identity_with_boolean(x: object, constant: bool) -> None:
    """Refuse `x is True` where it would hold for Python's floats but not for NumPy's."""
    if type(x) is not bool and is_flag(x) and bool(x) is constant:
        cause = f"The result of a comparison was tested with `is {constant}`, which a NumPy boolean never passes."
        raise escapes.remember(UnsupportedError(cause, "test its truth instead, or convert it with bool(...)."))
