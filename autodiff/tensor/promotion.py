"""A tensor that stands for a Python float takes on the precision of the array that it meets, as in NumPy.

Such a tensor holds a double, and has `is_python` set. Python's operators among such numbers give another.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from autodiff.tensor.signatures import Numeric
from gradients.base.arithmetic import cast
from gradients.families.elementwise import loop_dtypes

NARROW = frozenset(map(np.dtype, (np.float16, np.float32, np.complex64)))
_SELECTING = {np.where: 1, np.clip: 0}
"""The functions that promote as a ufunc does, and the position from which their arguments take part."""


def beside(value: Numeric, dtype: np.dtype) -> Numeric:
    """The `value` of a Python number, as NumPy would cast it to meet an array of a narrow `dtype`."""
    return cast(value, np.result_type(dtype, value.dtype.type(0).item()))


def narrowed(function: Any, values: Sequence[Any], are_python: Sequence[bool]) -> list[object]:
    """The positional arguments of `function`, of which those that `are_python` have the precision of the rest."""
    is_ufunc = type(function) is np.ufunc and function.signature is None and len(values) == function.nin
    first = 0 if is_ufunc else _SELECTING.get(function, len(values))
    dtypes = [x.dtype for x, weak in zip(values[first:], are_python[first:]) if not weak and hasattr(x, "dtype")]
    if NARROW.isdisjoint(dtypes):
        return list(values)
    if is_ufunc:
        loop = loop_dtypes(function, [x.dtype.type(0).item() if weak else x for x, weak in zip(values, are_python)])
        return [cast(x, dtype) if weak else x for x, weak, dtype in zip(values, are_python, loop)]
    common = np.result_type(*dtypes)
    return [beside(x, common) if weak and at >= first else x for at, (x, weak) in enumerate(zip(values, are_python))]
