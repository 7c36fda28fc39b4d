"""What `np.asarray` does, for arguments that may be or hold traced values."""

from __future__ import annotations

from typing import Any

import numpy as np

from gradients.errors import UnsupportedError
from gradients.traced import Array, Operand, Traced, map_nested, traced_within

PYTHON_NUMBERS = frozenset({float, int, complex, bool})


def as_array(x: Any) -> Array:
    """`x` as an ndarray, a NumPy scalar or a traced value. Nested lists of traced values are stacked."""
    if type(x) is np.ndarray or isinstance(x, (Traced, np.generic)):
        return x
    if isinstance(x, (list, tuple)):
        return _stacked(x) if traced_within(x) else np.asarray(x)
    if isinstance(x, np.ndarray) and not isinstance(x, (np.memmap, np.recarray)):
        raise UnsupportedError(
            f"A {type(x).__name__} met a differentiated value; its own arithmetic (masks, units) would be lost.",
            "convert it to a plain array first, with np.asarray(...), .filled(...) or .value.",
        )
    return np.asarray(x)[()] if type(x) in PYTHON_NUMBERS else np.asarray(x)


def _stacked(items: Any) -> Array:
    x = np.stack([as_array(item) for item in items])
    # Unlike `stack`, `np.array` gives C order whatever that of the items.
    return x if len(x.shape) < 3 or x.flags.c_contiguous else x.reshape(-1).reshape(x.shape).copy()


def as_operand(x: Any) -> Operand:
    return x if type(x) in PYTHON_NUMBERS else as_array(x)


def _plain_option(x: Any) -> Any:
    if isinstance(x, Traced):
        if x.dtype.kind in "fc" and x.may_vary():
            raise UnsupportedError(
                "A value being differentiated was given as an option, in which the function has no slope.",
                "pass it through stop_gradient(...).",
            )
        x = x.observe()
    return x.item() if isinstance(x, (np.generic, np.ndarray)) and not x.shape else x


def as_option(x: Any) -> Any:
    """`x` with Python's numbers for NumPy's and for traced ones, so that no stand-in can depend on which it got."""
    return map_nested(_plain_option, x)


def promoted(*operands: Any) -> np.dtype:
    """`np.result_type` of operands or specs, without a look at their values."""
    return np.result_type(*[getattr(x, "dtype", x) for x in operands])
