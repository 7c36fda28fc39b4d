"""The few helpers in `scipy._lib` that following does not serve."""

from __future__ import annotations

import importlib.util
from typing import Any

import numpy as np

from gradients.base.creation import asarray
from gradients.base.selection import where
from gradients.private import private
from gradients.scipy_ops.following import beneath, follow
from gradients.traced import Array, fails, is_active

# SciPy 1.18 moved the packages that it vendors.
_VENDORED = "scipy._external" if importlib.util.find_spec("scipy._external") else "scipy._lib"
array_api_extra = private(f"{_VENDORED}.array_api_extra")
linalg = private(f"{_VENDORED}.array_api_compat.numpy.linalg")


@beneath(linalg.solve)
def solve(x1: Array, x2: Array) -> Array:
    return np.linalg.solve(x1, x2)


@beneath(array_api_extra.apply_where)
def apply_where(
    condition: Array, args: Any, chosen: Any, other: Any = None, *, fill_value: Any = None, xp: Any = None
) -> Array:
    """It picks entries by value, where a trace needs fixed shapes."""
    if not is_active(condition):
        return follow(array_api_extra.apply_where, condition, args, chosen, other, fill_value=fill_value, xp=xp)
    args = np.broadcast_arrays(condition, *(args if isinstance(args, tuple) else (args,)))[1:]
    with np.errstate(all="ignore"):
        return where(condition, follow(chosen, *args), fill_value if other is None else follow(other, *args))


@beneath(private("scipy._lib._util")._lazyselect, always=True)
def select_lazily(condlist: Any, choicelist: Any, arrays: Any, default: Any = 0) -> Array:
    """It tests its conditions with `is False`. As in SciPy, a later choice takes the place of an earlier one."""
    arrays = np.broadcast_arrays(*arrays)
    out = np.full(arrays[0].shape, default, np.mintypecode([x.dtype.char for x in arrays]))
    for condition, choice in zip(condlist, choicelist):
        if not fails(np.any(condition)):
            with np.errstate(all="ignore"):
                out = where(condition, np.reshape(follow(choice, *map(np.ravel, arrays)), out.shape), out)
    return asarray(out)
