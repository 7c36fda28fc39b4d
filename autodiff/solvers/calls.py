"""Running SciPy's own solver on plain numbers, so that every value and field is the one that it gives.

On the tape it gets the user's callbacks, with the recordings paused. Under `jit` the run is an op of the graph, and
its callbacks are graphs too. Under `vmap` it looks at its numbers, which makes `vmap` loop.
"""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from autodiff import capture
from autodiff.capture.guards.checks import Declined
from autodiff.capture.unfollowed import call_compiled
from autodiff.graph.node import Node
from autodiff.solvers.attached import without_derivative
from autodiff.solvers.closures import count_stored, holding, in_state, is_live, open_recordings, reachable, root_tensors
from autodiff.solvers.kernels import Callback, Closer, interpreted, staged, value_of
from autodiff.tape.borrowed import before_write
from autodiff.tape.boundary import live_value
from autodiff.tape.recording import State
from autodiff.tensor.tensor import wrap
from autodiff.tensor.value import innermost
from autodiff.transforms import staging
from autodiff.transforms.staging.deferred import force
from autodiff.transforms.staging.recorder import untaped
from autodiff.transforms.staging.tracer import Tracer
from gradients import Op, Traced, UnsupportedError
from gradients.declare import composite
from gradients.registry import Sample
from gradients.traced import map_nested, observe, spec_of

_RECORDS = frozenset({"Bounds", "LinearConstraint", "NonlinearConstraint"})
_SPARSE = [f"{layout}_{kind}" for layout in ("csr", "csc", "coo", "bsr", "dia") for kind in ("array", "matrix")]
_REPORTS = frozenset({"LbfgsInvHessProduct", "_Bunch", *_SPARSE})
"""Their arrays change in length, so no graph holds them."""
_signature = functools.cache(inspect.signature)


def map_fields(function: Callable[[Any], Any], tree: Any, records: frozenset[str] = _RECORDS) -> Any:
    """As `map_nested`, and within SciPy's results and its objects of the classes named in `records` too."""

    def visit(x: Any) -> Any:
        kind = type(x)
        if issubclass(kind, dict):
            twin = kind.__new__(kind)
            twin.update(map_fields(function, dict(x), records))
        elif kind.__name__ in records and kind.__module__.startswith("scipy."):
            twin = copy.copy(x)
            vars(twin).update(map_fields(function, vars(x), records))
        else:
            return function(x)
        return twin

    return map_nested(visit, tree)


def _leaves(tree: Any) -> list[Any]:
    leaves: list[Any] = []
    map_fields(leaves.append, tree)
    return leaves


def _is_numeric(x: Any) -> bool:
    return isinstance(x, (int, float, complex, np.ndarray, np.generic)) and np.asarray(x).dtype.kind in "biufc"


def plain(x: Any) -> Any:
    """The numbers in a tensor, or anything else as it is."""
    return np.array(observe(x))[()] if isinstance(x, Traced) else x


def _peek(x: Any) -> Any:
    """The numbers that `x` holds in this call of a trace. They may decide shapes, which the op then checks."""
    x = untaped(x)
    return x.recorder.tracing.as_callback(force, x.known) if type(x) is Tracer else observe(x)


def _disguised(function: Callable[..., Any], callback: Callback) -> Callable[..., Any]:
    """`function`, with what SciPy reads from the user's own: a model's signature, an event's attributes."""
    for name in ("terminal", "direction"):
        if hasattr(callback.function, name):
            setattr(function, name, getattr(callback.function, name))
    function.__wrapped__ = callback.function  # type: ignore[attr-defined]
    return function


class NotKept:
    """Stands under `jit` for a field of a result that no graph can hold. Any use sends the call to the tape."""

    reason = "uses a field of a solver's result that is not an array"

    def decline(self, *args: Any, **kwargs: Any) -> Any:
        raise Declined(self.reason)

    __getattr__ = __getitem__ = __len__ = __iter__ = __bool__ = __eq__ = __ne__ = __repr__ = __array__ = decline
    __hash__ = object.__hash__


class _StagedRun:
    """A solver's run as a function of `operands`. A rehearsal finds out how SciPy calls each callback."""

    def __init__(self, function: Callable[..., Any], arguments: dict[str, Any]) -> None:
        self.function = function
        self.operands: list[Any] = []
        self.graphs: dict[Any, tuple[Callable[..., list[Any]], slice]] = {}
        self.arguments = map_fields(self._take, arguments)
        self.rehearsed: list[Any] | None = [_peek(x) for x in self.operands]

    def _take(self, x: Any) -> Any:
        if isinstance(x, Traced) or type(x) is np.ndarray and _is_numeric(x):
            self.operands.append(value_of(x))
            return _Operand(len(self.operands) - 1)
        if callable(x) and not isinstance(x, (Callback, type)):
            raise Declined("gives a solver a function that is called for its effects")
        return x

    def _stand_in(self, callback: Callback, values: list[Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            arrays = [np.asarray(x)[()] for x in arguments]
            key = callback, *[(x.shape, x.dtype) for x in arrays]
            if key not in self.graphs and self.rehearsed is not None:
                graph, captured = staged(callback.results, [spec_of(x) for x in arrays])  # type: ignore[misc]
                self.graphs[key] = interpreted(graph), slice(len(values), len(values) + len(captured))
                self.operands += captured
                values.extend(map(_peek, captured))
            run, places = self.graphs[key]
            results = [y.copy() for y in run(*arrays, *values[places])]
            return tuple(results) if callback.pair else results[0]

        return _disguised(call, callback)

    def _run(self, values: list[Any]) -> Any:
        def fill(x: Any) -> Any:
            if type(x) is _Operand:
                return np.array(values[x])[()]
            return self._stand_in(x, values) if type(x) is Callback else x

        with np.errstate(all="ignore"):  # Both sides of each branch are computed.
            return self.function(**map_fields(fill, self.arguments))

    def result(self, name: str) -> Any:
        try:
            model = self._run(self.rehearsed)  # type: ignore[arg-type]
        except (ValueError, RuntimeError, ArithmeticError) as error:
            # Were the function to catch it, the rest of the trace would hold only where the solver fails.
            raise Declined(f"gets {type(error).__name__} from {name}", passing=True) from error
        operands, self.operands, self.rehearsed = self.operands, [], None
        texts = [x for x in _leaves(model) if isinstance(x, str)]
        specs = tuple(spec_of(np.asarray(x)) for x in _leaves(model) if _is_numeric(x))

        def evaluate(*values: Any) -> tuple[Any, ...]:
            leaves = _leaves(self._run(list(values)))
            if [x for x in leaves if isinstance(x, str)] != texts:  # Any error sends this call to the tape.
                raise ValueError(f"{name} ended with another message than when it was traced")
            return tuple(np.asarray(x)[()] for x in leaves if _is_numeric(x))

        if not any(isinstance(x, Traced) for x in operands):
            return model
        outputs = iter(Op(name, evaluate, infer=lambda *_: specs, multiple=True, differentiable=False)(*operands))
        return map_fields(
            lambda x: next(outputs) if _is_numeric(x) else x if x is None or isinstance(x, str) else NotKept(), model
        )


class _Operand(int):
    """The position of an operand, in the place of the argument that it is."""


class Call(Closer):
    """One call of a solver that may be differentiated. `call[name]` is an argument, or its default."""

    def __init__(self, function: Any, args: Any, kwargs: dict[str, Any], live: list[Any]) -> None:
        self.function, self.name = function, function.__name__
        self.parameters = _signature(function).parameters
        self.given: dict[str, Any] = {}
        for name, x in _signature(function).bind(*args, **kwargs).arguments.items():
            self.given |= x if self.parameters[name].kind is inspect.Parameter.VAR_KEYWORD else {name: x}
        self.recordings = open_recordings(live)
        self.started: list[Callback] = []
        self.stored = 0
        self.is_staged = staging.active.get() is not None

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

    def run(self, function: Callable[..., Any] | None = None) -> Any:
        """What SciPy returns, without derivatives."""
        function = function or self.function
        if self.is_staged:
            return _StagedRun(function, self.given).result(self.name)
        before_write()
        arguments = map_fields(lambda x: self._on_numbers(x) if type(x) is Callback else plain(x), self.given)
        with in_state(self.recordings, State.PAUSED):
            result = function(**arguments)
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

        return _disguised(call, callback)

    def fields(self, result: Any, solution: Any) -> Any:
        """`result`, where a derivative of any float is an error until the caller has replaced that field."""

        def mark(x: Any) -> Any:
            is_float = (isinstance(x, Traced) or _is_numeric(x)) and value_of(x).dtype.kind in "fc"
            return without_derivative(value_of(x), solution, solver=self.name) if is_float else x

        return map_fields(mark, result, _REPORTS) if isinstance(solution, Traced) else result


def _require_numbers(name: str, live: list[Any]) -> None:
    for x in live:
        if isinstance(innermost(live_value(x)), Node):
            raise UnsupportedError(
                f"{name} needs numbers, which a graph node does not have until the graph runs.",
                "call it outside Graph, scan, while_loop and cond: a Python loop or branch does, also under jit.",
            )
        if x.dtype.kind in "fc":
            x.observe()  # A batch or a symbol has none either, and tells its owner so.


def solver(*functions: Any, sample: Sample) -> Callable[[Callable[[Call], Any]], Callable[[Call], Any]]:
    """Enter `functions` in the table. The body gets the call, and returns SciPy's result with traced values in it."""

    def enter(function: Any, body: Callable[[Call], Any]) -> None:
        @composite(function, handles=True, always=True, sample=sample)
        def entry(*args: Any, **kwargs: Any) -> Any:
            live = []
            if staging.active.get() is None:
                live = [x for x in reachable((args, kwargs)) if is_live(x)]
                if not live:
                    before_write()  # Its callbacks are not followed.
                    return call_compiled(function, args, kwargs)
                _require_numbers(function.__name__, live)
            call = Call(function, args, kwargs, live)
            try:
                return map_fields(wrap, body(call), _REPORTS)
            finally:
                call.is_over = True

    def declare(body: Callable[[Call], Any]) -> Callable[[Call], Any]:
        for function in functions:
            enter(function, body)
        return body

    return declare
