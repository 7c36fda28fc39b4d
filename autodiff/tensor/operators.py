"""A tensor's operators: those of `Value`, flattened, since they are the hottest code of the eager tape."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from autodiff.tensor import dispatch
from autodiff.tensor.division import check_divisor
from autodiff.tensor.promotion import NARROW, beside
from autodiff.tensor.storage import Stored
from autodiff.tensor.value import ARITHMETIC, COMPARISONS, PLAIN, Value, foreign_operand
from gradients.arrays import PYTHON_NUMBERS
from gradients.registry import UFUNC_OPS
from gradients.scipy_ops.following import follow

Method = Callable[[Any, object], object]
_new = object.__new__


def _in_place(name: str) -> Method:
    def method(self: Stored, other: object) -> object:
        result = getattr(self, name)(other)
        if result is NotImplemented or self.is_scalar:
            return result
        if self.is_padded and self.value.is_like(result.value):
            self.overwrite(result.value)
            return self
        if self.storage is None and isinstance(self.value, Value) and self.value.is_like(getattr(result, "value", 0)):
            self.value = result.value  # As in `x[mask] -= 1`.
            return self
        return dispatch.write_out(self, result)

    return method


def install_operators(tensor: Any, view: type, wrap: Callable[[object], object]) -> dict[np.ufunc, Method]:
    """Give the class `tensor` its operators, and return the reflected ones by ufunc."""

    def operator(ufunc: np.ufunc, reflected: bool) -> Method:
        find_op, compares = UFUNC_OPS.get, ufunc in COMPARISONS.values()
        divides = ufunc in (np.divide, np.floor_divide, np.remainder)

        def method(self: Stored, other: Any) -> object:
            x, is_python = self.value, self.is_python
            kind: type = type(other)
            if kind is tensor or kind is view:
                y = other.value
                if other.is_python is not is_python:
                    if not is_python:
                        y = beside(y, x.dtype) if x.dtype in NARROW else y
                    elif not getattr(y, "weak", False):  # Under `jit`, a Python number that is not differentiated.
                        x, is_python = beside(x, y.dtype) if y.dtype in NARROW else x, False
            elif kind in PLAIN:
                y = other
                if is_python and kind not in PYTHON_NUMBERS:
                    x, is_python = beside(x, y.dtype) if y.dtype in NARROW else x, False
            elif (y := foreign_operand(other)) is NotImplemented:
                # Directly in a `with Tape()` block, pandas would take a scalar tensor for a float.
                operands = (other, self) if reflected else (self, other)
                return follow(ufunc, *operands) if hasattr(kind, "__pandas_priority__") else y
            else:
                y = y.value if isinstance(y, tensor) else y
                if is_python:
                    x, is_python = beside(x, y.dtype) if y.dtype in NARROW else x, False
            if is_python and divides:
                check_divisor(*((self, x) if reflected else (other, y)))
            op = find_op(ufunc)
            if op is None:
                return dispatch.call_function(ufunc, (other, self) if reflected else (self, other), {})
            if type(x) not in PLAIN and isinstance(x, Value) and not compares:
                out = x.binary(op, y, x) if reflected else x.binary(op, x, y)
                if type(out) is type(x):
                    handle = _new(tensor)
                    handle.value, handle.storage, handle.is_python = out, None, is_python
                    return handle
                return wrap(out)
            return self.binary(op, y, x) if reflected else self.binary(op, x, y)

        return method

    reflected = {ufunc: operator(ufunc, True) for ufunc in ARITHMETIC.values()}
    for name, ufunc in ARITHMETIC.items():
        setattr(tensor, f"__r{name}__", reflected[ufunc])
        setattr(tensor, f"__i{name}__", _in_place(f"__{name}__"))
    for name, ufunc in (ARITHMETIC | COMPARISONS).items():
        if name != "pow":
            setattr(tensor, f"__{name}__", operator(ufunc, False))
    return reflected
