"""Running SciPy's own solver on plain numbers, so that every value and field is the one that it gives.

On the tape it gets the user's callbacks, with the recordings paused. Under `jit` and on nodes the run is an op of the
graph: see `rehearsal`. Under `vmap` it looks at its numbers, which makes `vmap` loop.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from autodiff import capture
from autodiff.capture import aliases
from autodiff.capture.unfollowed import call_compiled
from autodiff.solvers.attached import pinned, provided, without_derivative
from autodiff.solvers.closures import count_stored, holding, in_state, is_live, open_recordings, reachable, root_tensors
from autodiff.solvers.fields import ARGUMENTS, REPORTS, is_numeric, map_fields
from autodiff.solvers.kernels import Callback, Closer, floats, value_of
from autodiff.solvers.rehearsal import RunOnNodes, StagedRun, disguised, is_node, not_in_graphs
from autodiff.tape.borrowed import before_write
from autodiff.tape.recording import State
from autodiff.tensor import escapes
from autodiff.tensor.tensor import wrap
from autodiff.trace import active
from autodiff.trace.guards.checks import Declined
from gradients import NoRuleError, Traced, UnsupportedError
from gradients.declare import composite
from gradients.registry import Sample, name_of
from gradients.scipy_ops.following import beneath, follow
from gradients.traced import Array, map_nested, observe

_signature = functools.cache(inspect.signature)


def plain(x: Any) -> Any:
    """The numbers in a tensor, or anything else as it is."""
    return np.array(observe(x))[()] if isinstance(x := aliases.current(x), Traced) else x


class Call(Closer):
    """One call of a solver that may be differentiated. `call[name]` is an argument, or its default."""

    def __init__(self, function: Any, args: Any, kwargs: dict[str, Any], live: list[Any]) -> None:
        self.function, self.name = function, function.__name__
        self.parameters = _signature(function).parameters
        self.given: dict[str, Any] = {}
        for name, x in _signature(function).bind(*args, **kwargs).arguments.items():
            self.given |= x if self.parameters[name].kind is inspect.Parameter.VAR_KEYWORD else {name: x}
        self.live, self.recordings = live, open_recordings(live)
        self.started: list[Callback] = []
        self.stored = 0
        self.is_on_nodes = any(map(is_node, live))
        self.is_staged = self.is_on_nodes or active.get() is not None

    def __getitem__(self, name: str) -> Any:
        return self.given[name] if name in self.given else self.parameters[name].default

    def setting(self, name: str, default: Any = None) -> Any:
        """An argument that no derivative depends on, as plain numbers; `default` in place of None."""
        given = self[name] if name in self.given or name in self.parameters else None
        return default if given is None else map_nested(plain, given)

    def take_args(self) -> tuple[Any, ...]:
        """Remove `args`, which most of SciPy takes for a single argument unless it is a tuple."""
        args = self.given.pop("args", ())
        return args if isinstance(args, tuple) else (args,)

    def bind(self, names: str, args: Any, kwargs: Any = None, pair: bool = False) -> Callback:
        """Make callbacks of the arguments in `names` that are functions, and return the first."""
        first = names.split()[0]
        for name in names.split():
            if callable(self.given.get(name)):
                self.given[name] = Callback(self.given[name], args, kwargs or {}, pair and name == first)
        return self.given[first]

    def on_tape_only(self) -> None:
        """For a solver whose result, or whose rule, has a form that depends on the numbers."""
        if self.is_staged:
            raise Declined(f"calls {self.name}")

    def updated(self, result: Any, x: Array, **formulas: Callable[[], Array]) -> Any:
        """`result` with the solution `x`, and with the derivatives of `formulas` for the fields of those names."""
        fields = self.fields(result, x)
        fields.x = x
        for name, formula in formulas.items():
            fields[name] = pinned(floats(result[name]), formula())
        return fields

    def with_solution(self, result: Any, x: Array) -> Any:
        """The result of a solver that gives `x`, or with `full_output` a tuple that starts with it."""
        if not isinstance(result, tuple):
            return x
        _, *rest = self.fields(result, x)
        if isinstance(rest[0], dict) and "root" in rest[0]:
            rest[0]["root"] = x
        return result._make([x, *rest]) if hasattr(result, "_make") else (x, *rest)

    def run(self, function: Callable[..., Any] | None = None) -> Any:
        """What SciPy returns, without derivatives."""
        function = function or self.function
        if self.is_staged:
            return (RunOnNodes if self.is_on_nodes else StagedRun)(function, self.given, self.name).result()
        before_write()
        arguments = map_fields(
            lambda x: self._on_numbers(x) if type(x) is Callback else plain(x), self.given, ARGUMENTS
        )
        leading = [arguments.pop(name) for name, x in self.parameters.items() if x.kind is x.POSITIONAL_ONLY]
        with in_state(self.recordings, State.PAUSED):
            result = function(*leading, **arguments)
        if count_stored(self.started) > self.stored:
            raise UnsupportedError(
                f"The function given to {self.name} filled a cache while it ran. What it stored has no derivative.",
                "compute those values before the call, or drop the cache. For a log, append to a list.",
            )
        return result

    def _on_numbers(self, callback: Callback) -> Callable[..., Any]:
        args, kwargs = callback.arguments(plain)
        found: list[Any] = []
        tensors: list[Any] = []

        def call(*values: Any) -> Any:
            if callback not in self.started:
                # What a first call caches, as in a `cached_property`, must keep its derivative.
                with in_state(self.recordings, State.OPEN):
                    callback.followed(*values)
                    found.extend(reachable((callback.function, args, kwargs)))
                    tensors.extend(filter(is_live, root_tensors(found)))
                self.started.append(callback)
                self.stored = count_stored(self.started)
            if not found:
                return callback.function(*values, *args, **kwargs)
            with holding(tensors, list(map(plain, tensors))):
                return map_nested(plain, capture.call(callback.function, *values, *args, **kwargs))

        return disguised(call, callback)

    def source(self) -> Array:
        """A number that depends on every differentiated value that the call can reach."""
        values = [value_of(x) for x in self.live if x.dtype.kind in "fc"]
        return sum((np.sum(np.real(x)) for x in values), np.float64(0))

    def if_converged(self, x: Array, converged: Any, fix: str) -> Array:
        return provided(x, value_of(converged), f"{self.name} did not converge, so it has no derivative.", fix)

    def fields(self, result: Any, solution: Any) -> Any:
        """`result`, where a derivative of any float is an error until the caller has replaced that field."""

        def mark(x: Any) -> Any:
            is_float = (isinstance(x, Traced) or is_numeric(x)) and value_of(x).dtype.kind in "fc"
            return without_derivative(value_of(x), solution, solver=self.name) if is_float else x

        return map_fields(mark, result, REPORTS) if isinstance(solution, Traced) else result


def solver(*functions: Any, sample: Sample | None = None) -> Callable[[Callable[[Call], Any]], Callable[[Call], Any]]:
    """Enter `functions` in the table. The body gets the call, and returns SciPy's result with traced values in it.

    One without a `sample` is too rough or too slow for the table's tests of every mode, and has tests of its own.
    """

    def enter(function: Any, body: Callable[[Call], Any]) -> None:
        @(composite(function, handles=True, always=True, sample=sample) if sample else beneath(function, always=True))
        def entry(*args: Any, **kwargs: Any) -> Any:
            live = [x for x in reachable((args, kwargs)) if is_live(x)]
            if active.get() is None:
                if not live:
                    return call_unfollowed(function, args, kwargs)
                for x in () if any(map(is_node, live)) else live:
                    if x.dtype.kind in "fc":
                        x.observe()  # A batch or a symbol has no numbers, and tells its owner so.
            call = Call(function, args, kwargs, live)
            try:
                return map_fields(wrap, body(call), REPORTS)
            except Declined as declined:
                if active.get() is None:
                    raise not_in_graphs(declined.reason) from declined.__cause__
                raise
            finally:
                call.is_over = True

    def declare(body: Callable[[Call], Any]) -> Callable[[Call], Any]:
        for function in functions:
            enter(function, body)
        return body

    return declare


def refuse(*functions: Any, fix: str) -> None:
    """Enter solvers that have no rule, so that they are never differentiated through their iterations."""

    def enter(function: Any) -> None:
        @beneath(function, always=True)
        def entry(*args: Any, **kwargs: Any) -> Any:
            found = reachable((args, kwargs))
            if any(is_live(x) and x.may_vary() for x in found):
                cause = (
                    f"{name_of(function)} is a solver with no rule, and would give the derivative of its iterations."
                )
                raise escapes.remember(NoRuleError(cause, fix))
            return follow(function, *args, **kwargs) if found else call_unfollowed(function, args, kwargs)

    for function in functions:
        enter(function)


def call_unfollowed(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if active.get() is not None:
        raise Declined(f"calls {name_of(function)}")
    before_write()  # Its callbacks are not followed.
    return call_compiled(function, args, kwargs)
