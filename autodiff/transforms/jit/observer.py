"""What a trace does at the hooks beyond collecting guards: it marks loops, and keeps Python's own numbers Python's."""

from collections.abc import Callable
from types import FrameType
from typing import Any

import numpy as np

from autodiff.capture.guards.watcher import Watcher
from autodiff.capture.observer import Loop
from autodiff.tensor.tensor import Tensor
from autodiff.transforms.staging.floats import require_finite
from autodiff.transforms.staging.tracing import Tracing
from autodiff.transforms.staging.tracer import Tracer

_TOTAL = {"fabs", "atan", "atan2", "tanh", "erf", "erfc", "asinh", "hypot", "copysign", "degrees", "radians", "cbrt"}


class TraceObserver(Watcher):
    def __init__(self, tracing: Tracing) -> None:
        super().__init__(tracing.outside)
        self._tracing = tracing

    def loop_enter(self, loop: Loop, frame: FrameType) -> None:
        self._tracing.innermost.trace.enter_loop(loop, frame)

    def loop_iteration(self, loop: Loop, frame: FrameType) -> None:
        self._tracing.innermost.trace.next_iteration(loop, frame)

    def loop_exit(self, loop: Loop, frame: FrameType) -> None:
        self._tracing.innermost.trace.exit_loop(loop, frame)

    def call(self, function: Any, run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (function is max or function is min) and not kwargs and _can_select(args):
            return _extreme(function, args)
        result = super().call(function, run, args, kwargs)
        if not isinstance(result, Tensor) or type(value := result.value) is not Tracer or value.shape:
            return result
        module = getattr(function, "__module__", None)
        if function is float or module == "math" and value.dtype == float:
            if module == "math" and function.__name__ not in _TOTAL:
                require_finite(value)
            return result if value.may_vary() else Tensor(value.with_weakness(True))
        is_numpy = isinstance(function, np.ufunc) or (module or "").startswith(("numpy", "scipy"))
        return Tensor(value.as_strong()) if value.weak and is_numpy else result


def _can_select(candidates: tuple[Any, ...]) -> bool:
    """Whether the builtin `max` or `min` gives a double whichever way it goes, so that it needs no guard."""
    traced = [x for x in candidates if isinstance(x, Tensor) and type(x.value) is Tracer]
    plain = [x for x in candidates if type(x) in (float, np.float64) or type(x) is int and x == 0]
    return (
        len(candidates) == len(traced) + len(plain) > 1
        and bool(traced)
        and all(x.shape == () and x.dtype == float for x in traced)
    )


def _extreme(function: Any, candidates: tuple[Any, ...]) -> Any:
    values = [x.value if isinstance(x, Tensor) else x for x in candidates]
    best = values[0]
    for value in values[1:]:
        best = np.where(value > best if function is max else value < best, value, best)[()]
    weak = all(type(x) in (float, int) or type(x) is Tracer and x.weak for x in values)
    return Tensor(best.with_weakness(weak))
