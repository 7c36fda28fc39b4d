"""What a trace does at the hooks beyond collecting guards: it marks loops, and keeps Python's own numbers Python's."""

import functools
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import numpy as np

from autodiff.capture.handles import TENSORS, TRACED, survey_call
from autodiff.capture.observer import Loop
from autodiff.tensor.tensor import Tensor
from autodiff.trace.guards.watcher import Watcher
from autodiff.trace.numbers import require_finite
from autodiff.trace.recorder import Recorder
from autodiff.trace.tracer import Tracer
from autodiff.trace.tracing import Tracing
from autodiff.transforms.custom_gradient import CustomGradient
from autodiff.transforms.derivatives import Gradient, HessianProduct, Jacobian
from autodiff.transforms.jit import choices
from gradients.base.arithmetic import add

_MAKERS = {id(f) for f in (np.arange, np.empty, np.full, np.ones, np.zeros, np.full_like, np.ones_like, np.zeros_like)}
_NEVER_RAISE = {"fabs", "atan", "atan2", "tanh", "erf", "erfc", "asinh", "copysign", "degrees", "radians", "cbrt"}


class TraceObserver(Watcher):
    """With `integers`, Python's discrete `choices` stay traced, and branches that only compute are merged."""

    def __init__(self, tracing: Tracing) -> None:
        super().__init__(tracing.outside)
        self._tracing = tracing
        self._integers = self.merges = tracing.style.integers
        self.unmergeable, self.merged_arrays = tracing.style.unmergeable, []

    def iterate(self, iterable: Any) -> Any:
        self._tracing.innermost.trace.iterate(iterable)
        may_be_cut = self._integers and self._tracing.cut and type(iterable) is range
        if may_be_cut and all(map(choices.is_small, (iterable.start, iterable.stop, iterable.step))):
            return self._counted(iterable)
        return super().iterate(iterable)

    def _counted(self, numbers: range) -> Iterator[Any]:
        """Each number is traced as the last plus the step, so that a native loop can go on where the trace stopped."""
        last: Any = None
        for number in numbers:
            recorder = self._tracing.innermost
            if type(recorder) is not Recorder or not recorder.trace.is_in_cut_loop(numbers):
                last = None
                yield number
            else:
                last = recorder.own(np.int64(number - numbers.step)) if last is None else last
                last = add(last, numbers.step)
                yield Tensor(last.with_weakness(True))

    def loop_enter(self, loop: Loop, frame: FrameType) -> None:
        self._tracing.innermost.trace.enter_loop(loop, frame)

    def loop_iteration(self, loop: Loop, frame: FrameType) -> None:
        self._tracing.innermost.trace.next_iteration(loop, frame)

    def loop_exit(self, loop: Loop, frame: FrameType) -> None:
        self._tracing.innermost.trace.exit_loop(loop, frame)

    def count(self, number: float, step: Any, frame: FrameType) -> Any:
        # A loop can only test natively if its clocks and counters are carried along as traced values.
        recorder = self._tracing.innermost
        if self._integers and recorder.trace.is_in_tested_while(frame) and choices.is_small(number):
            return Tensor(recorder.own(np.asarray(number)[()]).with_weakness(True))
        return number

    def open_flag(self, test: Any) -> Any:
        flag = test.value if type(test) is Tensor else None
        is_open = type(flag) is Tracer and not flag.shape and flag.dtype == bool
        return flag.as_strong() if is_open and flag.node not in self._tracing.untied else None  # type: ignore[union-attr]

    def only_where(self, condition: Any) -> None:
        self._tracing.condition = condition

    def merge(self, condition: Any, x: Any, y: Any) -> Any:
        return choices.merge(condition, x, y)

    def look_up(self, table: Any, index: Any) -> Any:
        return choices.look_up(table, index) if self._integers else None

    def measure(self, array: Any) -> Any:
        return choices.measure(array) if self._integers else array

    def store_item(self, owner: Any, key: Any, value: Any) -> Any:
        if type(owner) in TENSORS:
            self._tracing.blur.require_float(owner)  # An array of ints would truncate the value.
        return super().store_item(owner, key, value)

    def takes_apart(self, function: Any, argument: int | str) -> bool:
        if type(function) is HessianProduct:
            return argument in (0, 1, "x", "v")
        if type(function) in (Gradient, Jacobian) and type(function.options[0]) is not slice:
            argnums = np.atleast_1d(function.options[0]).tolist()
            return argument in argnums or min(argnums, default=0) < 0
        return True

    def call(self, function: Any, run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (function is type or function is isinstance) and args and type(args[0]) is Tensor and args[0].is_scalar:
            if function(0, *args[1:]) != function(0.0, *args[1:]):
                self._tracing.blur.require_float(args[0])
            if choices.is_weak(args[0]):
                return function(args[0].dtype.type(0).item(), *args[1:])
        if self._integers and id(function) in choices.UNGUARDED:
            run = functools.partial(choices.UNGUARDED[id(function)], run)
        if type(function) is CustomGradient and not survey_call(args, {}) & TRACED:
            self.exposure.within((function.function, args, kwargs), calls=True)  # It runs at once, unfollowed.
        result = super().call(function, run, args, kwargs)
        if self._integers and id(function) in _MAKERS and type(result) is np.ndarray and result.dtype.kind in "bi":
            return Tensor(result) if result.shape else result  # Traced integers and flags can then go into it.
        if type(result) is not Tensor or type(value := result.value) is not Tracer or value.shape:
            return result
        module = getattr(function, "__module__", None)
        if function is float or module == "math" and value.dtype == float:
            if module == "math" and function.__name__ not in _NEVER_RAISE:
                require_finite(value)
            return Tensor(value.with_weakness(True)) if not value.may_vary() else result
        if value.weak and (isinstance(function, np.ufunc) or (module or "").startswith(("numpy", "scipy"))):
            strong = Tensor(value.as_strong())
            strong.storage = result.storage
            return strong
        return result
