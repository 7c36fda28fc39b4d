"""What a trace does at the hooks beyond collecting guards: it marks loops, and keeps Python's own numbers Python's."""

import math
from collections.abc import Callable, Iterator
from types import FrameType, GeneratorType
from typing import Any

import numpy as np

from autodiff.capture.guards.watcher import Watcher
from autodiff.capture.handles import TRACED, survey_call
from autodiff.capture.observer import Loop
from autodiff.tensor.tensor import Tensor, unwrap
from autodiff.transforms.custom_gradient import CustomGradient
from autodiff.transforms.derivatives import Gradient, HessianProduct, Jacobian
from autodiff.transforms.staging.numbers import as_integer, require_finite
from autodiff.transforms.staging.recorder import Recorder
from autodiff.transforms.staging.selection import Selection
from autodiff.transforms.staging.tracer import Tracer
from autodiff.transforms.staging.tracing import Tracing
from gradients.base.arithmetic import add
from gradients.base.selection import where

_ROUNDINGS: dict[int, Any] = {id(int): np.trunc, id(round): np.rint, id(math.floor): np.floor, id(math.ceil): np.ceil}
_PYTHON_NUMBERS = (bool, int, float)
_NEVER_RAISE = {"fabs", "atan", "atan2", "tanh", "erf", "erfc", "asinh", "copysign", "degrees", "radians", "cbrt"}


class TraceObserver(Watcher):
    """With `integers`, `int(x)` and its kin give traced values, so that a table lookup needs no guard, and
    branches that only compute are merged."""

    def __init__(self, tracing: Tracing, integers: bool) -> None:
        super().__init__(tracing.outside)
        self._tracing = tracing
        self._integers = self.merges = integers

    def iterate(self, iterable: Any) -> Any:
        self._tracing.innermost.trace.iterate(iterable)
        may_be_cut = self._integers and self._tracing.cut and type(iterable) is range
        if may_be_cut and all(map(_is_small, (iterable.start, iterable.stop, iterable.step))):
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
        if self._integers and recorder.trace.is_in_tested_while(frame) and _is_small(number):
            return Tensor(recorder.own(np.asarray(number)[()]).with_weakness(True))
        return number

    def open_flag(self, test: Any) -> Any:
        flag = test.value if type(test) is Tensor else None
        is_open = type(flag) is Tracer and not flag.shape and flag.dtype == bool
        return flag.as_strong() if is_open and flag.node not in self._tracing.untied else None  # type: ignore[union-attr]

    def only_where(self, condition: Any) -> None:
        self._tracing.condition = condition

    def merge(self, condition: Any, x: Any, y: Any) -> Any:
        values = [_number(x), _number(y)]
        if len({value.dtype == bool for value in values}) > 1:
            raise TypeError
        is_weak = all(type(z) in _PYTHON_NUMBERS or _is_weak(z) for z in (x, y))
        return Tensor(where(condition, *values).with_weakness(is_weak))

    def takes_apart(self, function: Any, argument: int | str) -> bool:
        if type(function) is HessianProduct:
            return argument in (0, 1, "x", "v")
        if type(function) in (Gradient, Jacobian):
            argnums = np.atleast_1d(function.options[0]).tolist()
            return argument in argnums or min(argnums, default=0) < 0
        return True

    def call(self, function: Any, run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (function is type or function is isinstance) and args and _is_weak(args[0]):
            return function(args[0].dtype.type(0).item(), *args[1:])
        if self._integers and id(function) in _ROUNDINGS and len(args) == 1 and _is_real_scalar(args[0]):
            value = args[0].value.as_strong()
            return Tensor(as_integer(_ROUNDINGS[id(function)](value) if value.dtype.kind == "f" else value))
        if self._integers and function is len and len(args) == 1 and type(chosen := unwrap(args[0])) is Selection:
            return Tensor(as_integer(np.sum(chosen.mask)))
        if self._integers and function is sorted and len(args) == 1 and kwargs.keys() <= {"reverse"}:
            args = (list(args[0]),) if type(args[0]) is GeneratorType else args
            if type(args[0]) is list and (ordered := _sorted(args[0], **kwargs)):
                return ordered
        if type(function) is CustomGradient and not survey_call(args, {}) & TRACED:
            self.exposure.within((function.function, args, kwargs), calls=True)  # It runs at once, unfollowed.
        result = super().call(function, run, args, kwargs)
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


def _sorted(items: list[Any], reverse: Any = False) -> list[Any] | None:
    """`sorted(items)` with no guard on their order, if all are traced doubles of one kind."""
    if not all(_is_real_scalar(x) and x.is_scalar and x.dtype == float for x in items):
        return None
    weakness = set(map(_is_weak, items))
    if len(weakness) != 1 or type(reverse) is not bool:
        return None
    row = np.stack([x.value.as_strong() for x in items])
    if np.isnan(row).any():  # Python leaves a NaN wherever it happens to be.
        return None
    ordered: Any = row[np.argsort(-row if reverse else row, kind="stable")]
    return [Tensor(ordered[at].with_weakness(True in weakness)) for at in range(len(items))]


def _is_small(x: float) -> bool:
    return abs(x) < 2**31


def _number(x: Any) -> Any:
    """A double, a small integer or a flag, as a traced or NumPy scalar."""
    if type(x) is Tensor and x.is_scalar and type(x.value) is Tracer:
        value: Any = x.value.as_strong()
    elif type(x) in (bool, float, np.bool_, np.float64) or (type(x) is int and _is_small(x)):
        value = np.asarray(x)[()]
    else:
        raise TypeError
    if value.dtype not in (bool, np.int64, np.float64):
        raise TypeError
    return value


def _is_real_scalar(x: Any) -> bool:
    return type(x) is Tensor and type(x.value) is Tracer and not x.shape and x.dtype.kind in "fi"


def _is_weak(x: Any) -> bool:
    return type(x) is Tensor and type(x.value) is Tracer and x.value.weak
