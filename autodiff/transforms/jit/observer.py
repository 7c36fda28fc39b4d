"""What a trace does at the hooks beyond collecting guards: it steers loops and branches, and keeps numbers Python's."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import FrameType
from typing import Any

import numpy as np

from autodiff.capture.handles import TENSORS, TRACED, survey_call
from autodiff.capture.observer import Driver, Use
from autodiff.tensor.tensor import Tensor
from autodiff.trace import cursors, lists, padded_calls, sequences, slices, subscripts
from autodiff.trace.driver import FrameDriver
from autodiff.trace.guards.kinds import is_generator
from autodiff.trace.guards.watcher import Watcher
from autodiff.trace.numbers import require_finite
from autodiff.trace.tracer import Tracer
from autodiff.trace.tracing import Tracing
from autodiff.transforms.custom_gradient import CustomGradient
from autodiff.transforms.derivatives import Gradient, HessianProduct, Jacobian
from autodiff.transforms.jit import choices

_MAKERS = {id(f) for f in (np.arange, np.empty, np.full, np.ones, np.zeros, np.full_like, np.ones_like, np.zeros_like)}
_COPY_DTYPE = {id(f) for f in (np.empty_like, np.full_like, np.ones_like, np.zeros_like)}
_NEVER_RAISE = {"fabs", "atan", "atan2", "tanh", "erf", "erfc", "asinh", "copysign", "degrees", "radians", "cbrt"}


class TraceObserver(Watcher):
    def __init__(self, tracing: Tracing) -> None:
        super().__init__(tracing.outside)
        self._tracing, self._generalises = tracing, tracing.style.generalises
        tracing.journal, self.outside.lists = self.journal, lists
        self.outside.may_pack = self._generalises and lists.PACKING not in tracing.style.unstructured

    def read_attributes(self, owner: Any) -> dict[str, Any]:
        lists.unpack_within([found := super().read_attributes(owner)])
        return found

    def driver(self, frame: FrameType) -> Driver:
        return FrameDriver(self._tracing, self._tracing.sinks.pop(frame, None))

    def iterator(self, iterable: Any, usual: Callable[[Any], Any]) -> Any:
        if (cursor := cursors.cursor_of(self._tracing, iterable)) is not None:
            super().iterate(iterable)
            return cursor
        return cursors.opaque(self._tracing, iter(usual(iterable)))

    def iterate(self, iterable: Any) -> Any:
        self._hand_over([iterable], deep=False)
        return super().iterate(iterable)

    def expose(self, value: Any, use: Use = Use.TEST) -> None:
        self._hand_over([value])
        super().expose(value, use)

    def leave(self, result: Any) -> None:
        if self._tracing.has_packed:
            lists.unpack_within(self._tracing.reachable([result]))

    def _hand_over(self, things: list[Any], deep: bool = True) -> None:
        """Code that knows nothing of tracing is about to use these."""
        self._tracing.touch(things)
        if self._tracing.has_packed and deep:
            lists.unpack_within(things)
        elif lists.is_packed(things[0]):
            lists.unpack(things[0])

    def compare_identities(self, x: Any, y: Any) -> None:
        self._tracing.aliases.compare(x, y)

    def look_up(self, owner: Any, key: Any) -> Any:
        if not self._generalises:
            return None
        if type(owner) in (list, tuple):
            return lists.look_up(owner, key) if type(key) is Tensor or lists.is_packed(owner) else None
        if type(owner) in TENSORS and slices.is_handled(owner, key):
            return subscripts.read(owner, key)
        if type(owner) is np.ndarray and owner.dtype.kind in "biufc" and slices.is_traced_key(key):
            return subscripts.read_plain(owner, key)
        self._tracing.touch([owner], deep=False)
        return None

    def put(self, owner: Any, key: Any, value: Any) -> bool:
        if type(owner) is list:
            if type(key) is slice:
                self.iterate(value)
            return self._generalises and lists.put(owner, key, value)
        if type(owner) not in TENSORS:
            self._tracing.touch([owner], deep=False)
            return False
        self._hand_over([value, key])
        self._tracing.blur.require_float(owner)  # An array of ints would truncate the value.
        return self._generalises and slices.is_handled(owner, key) and subscripts.write(owner, key, value)

    def shortcut(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return padded_calls.call(function, args, kwargs) if self._generalises else None

    def measure(self, array: Any) -> Any:
        return choices.measure(array) if self._generalises else array

    def takes_apart(self, function: Any, argument: int | str) -> bool:
        if type(function) is HessianProduct:
            return argument in (0, 1, "x", "v")
        if type(function) in (Gradient, Jacobian) and type(function.options[0]) is not slice:
            argnums = np.atleast_1d(function.options[0]).tolist()
            return argument in argnums or min(argnums, default=0) < 0
        return True

    def call(self, function: Any, run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (function is type or function is isinstance) and args:
            if type(args[0]) is cursors.Range:
                return function(range(0), *args[1:])
            if type(args[0]) is Tensor and args[0].is_scalar:
                if function(0, *args[1:]) != function(0.0, *args[1:]):
                    self._tracing.blur.require_float(args[0])
                if choices.is_weak(args[0]):
                    return function(args[0].dtype.type(0).item(), *args[1:])
        if id(function) in _COPY_DTYPE and args and type(args[0]) in TENSORS and "dtype" not in kwargs:
            self._tracing.blur.require_float(args[0])
        if type(function) in (Gradient, Jacobian) and self._tracing.has_packed:  # It only hands the others on.
            lists.unpack_within(x for at, x in enumerate(args) if self.takes_apart(function, at))
            self._tracing.touch([*args, *kwargs.values()])
        elif self._generalises:
            if (result := padded_calls.call(function, args, kwargs)) is not None:
                return None if result is padded_calls.DONE else result
            result, args = sequences.call(self._tracing, function, args, kwargs)
            if result is not sequences.AS_USUAL:
                return result
            if id(function) in choices.UNGUARDED:
                run = functools.partial(choices.UNGUARDED[id(function)], run)
        if type(function) is CustomGradient and not survey_call(args, {}) & TRACED:
            self.exposure.within((function.function, args, kwargs), calls=True)  # It runs at once, unfollowed.
        result = super().call(function, run, args, kwargs)
        if self._generalises and id(function) in _MAKERS and type(result) is np.ndarray and result.dtype.kind in "bi":
            return Tensor(result) if result.shape else result  # Traced integers and flags can then go into it.
        if type(result) is not Tensor or type(value := result.value) is not Tracer or value.shape:
            return result
        module = getattr(function, "__module__", None)
        if function is float or module == "math" and value.dtype == float:
            if module == "math" and function.__name__ not in _NEVER_RAISE:
                require_finite(value)
            return Tensor(value.with_weakness(True)) if not value.may_vary() else result
        is_numpys = isinstance(function, np.ufunc) or (module or "").startswith(("numpy", "scipy"))
        if (
            value.weak and is_numpys and not is_generator(getattr(function, "__self__", None))
        ):  # A draw may be Python's.
            strong = Tensor(value.as_strong())
            strong.storage = result.storage
            return strong
        return result
