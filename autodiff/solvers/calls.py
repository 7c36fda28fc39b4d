"""Running SciPy's own solver on plain numbers, so that every value and field is the one that it gives.

On the tape it gets the user's callbacks, with the recordings paused. Under `jit` the run is an op of the graph, and
its callbacks are graphs too; so it is in a `Graph`, a `scan` or a `cond`. Under `vmap` it looks at its numbers,
which makes `vmap` loop.
"""

from __future__ import annotations

import copy
import functools
import inspect
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from autodiff import capture
from autodiff.capture.guards.checks import Declined
from autodiff.capture.unfollowed import call_compiled
from autodiff.graph.function import Function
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
from gradients import Error, Op, Spec, Traced, UnsupportedError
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
    """Stands for a field of a result that no graph can hold. Any use is an error, or under `jit` goes to the tape."""

    reason = "uses a field of a solver's result that is not an array"

    def decline(self, *args: Any, **kwargs: Any) -> Any:
        raise _not_in_graphs(self.reason) if staging.active.get() is None else Declined(self.reason)

    __getattr__ = __getitem__ = __len__ = __iter__ = __bool__ = __eq__ = __ne__ = __repr__ = __array__ = decline
    __hash__ = object.__hash__


class _StagedRun:
    """A solver's run as a function of `operands`. A rehearsal finds out how SciPy calls each callback."""

    keeps_texts = True

    def __init__(self, function: Callable[..., Any], arguments: dict[str, Any], name: str) -> None:
        self.function, self.name = function, name
        self.operands: list[Any] = []
        self.graphs: dict[Any, tuple[Callable[..., list[Any]], Function, slice]] = {}
        self.arguments = map_fields(self._take, arguments)
        self.rehearsed: Any = list(map(self._number, self.operands))

    def _number(self, x: Any) -> Any:
        return _peek(x)

    def _answer(self, run: Callable[..., list[Any]], graph: Function, *values: Any) -> list[Any]:
        return run(*values)

    def _take(self, x: Any) -> Any:
        if isinstance(x, Traced) or type(x) is np.ndarray and _is_numeric(x):
            self.operands.append(value_of(x))
            return _Operand(len(self.operands) - 1)
        if callable(x) and not isinstance(x, (Callback, type)):
            raise Declined("gives a solver a function that is called for its effects")
        return x

    def _stage(self, callback: Callback, specs: Sequence[Spec], values: list[Any], required: bool = True) -> None:
        if not (found := staged(callback.results, specs, required)):
            return
        graph, captured = found
        self.graphs[callback, *specs] = interpreted(graph), graph, slice(len(values), len(values) + len(captured))
        self.operands += captured
        values.extend(map(self._number, captured))

    def _stand_in(self, callback: Callback, values: list[Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            arrays = [np.asarray(x)[()] for x in arguments]
            key = callback, *[(x.shape, x.dtype) for x in arrays]
            if key not in self.graphs:
                if self.rehearsed is None:
                    raise self._changed("called a callback with other shapes or dtypes")
                self._stage(callback, list(map(spec_of, arrays)), values)
            run, graph, places = self.graphs[key]
            results = [y.copy() for y in self._answer(run, graph, *arrays, *values[places])]
            return tuple(results) if callback.pair else results[0]

        return _disguised(call, callback)

    def _changed(self, how: str) -> Error:
        """Under `jit`, any error sends the call to the tape."""
        return Error(
            f"{self.name} {how} than when its graph was built.", "give it a float start, and see that it succeeds."
        )

    def _run(self, values: list[Any]) -> Any:
        def fill(x: Any) -> Any:
            if type(x) is _Operand:
                return np.array(values[x])[()]
            return self._stand_in(x, values) if type(x) is Callback else x

        with np.errstate(all="ignore"):  # Both sides of each branch are computed.
            return self.function(**map_fields(fill, self.arguments))

    def _rehearse(self) -> Any:
        try:
            return self._run(self.rehearsed)
        except (ValueError, RuntimeError, ArithmeticError) as error:
            # Were the function to catch it, the rest of the trace would hold only where the solver fails.
            raise Declined(f"gets {type(error).__name__} from {self.name}", passing=True) from error

    def result(self) -> Any:
        model = self._rehearse()
        operands, self.operands, self.rehearsed = self.operands, [], None
        texts = [x for x in _leaves(model) if isinstance(x, str)]
        specs = tuple(spec_of(np.asarray(x)) for x in _leaves(model) if _is_numeric(x))

        def evaluate(*values: Any) -> tuple[Any, ...]:
            leaves = _leaves(result := self._run(list(values)))
            if self.keeps_texts and [x for x in leaves if isinstance(x, str)] != texts:
                raise self._changed("ended with another message")
            found = [np.asarray(x) for x in leaves if _is_numeric(x)]
            same_fields = _field_names(result) == _field_names(model) and len(found) == len(specs)
            if not (same_fields and all(map(_fits, found, specs))):
                raise self._changed("gave a result of another form")
            return tuple(x.astype(spec.dtype, copy=False)[()] for x, spec in zip(found, specs))

        if not any(isinstance(x, Traced) for x in operands):
            return model if self.keeps_texts else self._run(operands)
        outputs = iter(Op(self.name, evaluate, infer=lambda *_: specs, multiple=True, differentiable=False)(*operands))
        kept = (type(None), str) if self.keeps_texts else type(None)
        return map_fields(lambda x: next(outputs) if _is_numeric(x) else x if isinstance(x, kept) else NotKept(), model)


def _field_names(result: Any) -> list[list[str]]:
    return [list(x) for x in (result if isinstance(result, tuple) else [result]) if isinstance(x, dict)]


def _fits(x: np.ndarray, spec: Spec) -> bool:
    return x.shape == spec.shape and np.can_cast(x.dtype, spec.dtype)


def _is_node(x: Any) -> bool:
    return isinstance(innermost(live_value(x)), Node)


class _RunOnNodes(_StagedRun):
    """A run whose operands have no numbers yet, so that the rehearsal has to do without.

    Its callbacks then return zeros, at which every solver stops at once and gives a result of the usual form.
    """

    keeps_texts = False
    _made_up = 0

    def _number(self, x: Any) -> Any:
        if not _is_node(x):
            return _peek(x)
        self._made_up += 1  # They rise, as the limits of an interval and the times of an ODE have to.
        return (self._made_up + np.linspace(0, 0.5, x.size)).astype(x.dtype).reshape(x.shape)[()]

    def _answer(self, run: Callable[..., list[Any]], graph: Function, *values: Any) -> list[Any]:
        if self.rehearsed is None:
            return run(*values)
        level = (values[0] - 0.5) ** 2 if self.name == "minimize_scalar" else 0  # It fails without a bracket.
        return [np.full(y.shape, level, y.dtype)[()] for y in graph.outputs]

    def _rehearse(self) -> Any:
        with warnings.catch_warnings(action="ignore"):
            model = super()._rehearse()
        # A solver that stops at once may not have asked for a Jacobian or a Hessian. A product also takes a vector.
        first = next((key[1:] for key in self.graphs), ())
        called = {key[0] for key in self.graphs}
        for callback in _leaves(self.arguments):
            for specs in (first, 2 * first) if type(callback) is Callback and callback not in called else ():
                self._stage(callback, specs, self.rehearsed, required=False)
        # A matrix that the iterations would have filled may still be an identity of integers.
        return map_fields(
            lambda x: x.astype(float) if type(x) is np.ndarray and x.ndim == 2 and x.dtype.kind == "i" else x, model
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
        self.is_on_nodes = any(map(_is_node, live))
        self.is_staged = self.is_on_nodes or staging.active.get() is not None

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
            return (_RunOnNodes if self.is_on_nodes else _StagedRun)(function, self.given, self.name).result()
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


def _not_in_graphs(reason: str) -> Error:
    return UnsupportedError(
        f"This code {reason}, which cannot be done in a Graph, scan, while_loop or cond.",
        "call the solver outside them: Python's own loops and branches do, also under jit.",
    )


def solver(*functions: Any, sample: Sample) -> Callable[[Callable[[Call], Any]], Callable[[Call], Any]]:
    """Enter `functions` in the table. The body gets the call, and returns SciPy's result with traced values in it."""

    def enter(function: Any, body: Callable[[Call], Any]) -> None:
        @composite(function, handles=True, always=True, sample=sample)
        def entry(*args: Any, **kwargs: Any) -> Any:
            live = [x for x in reachable((args, kwargs)) if is_live(x)]
            if staging.active.get() is None:
                if not live:
                    before_write()  # Its callbacks are not followed.
                    return call_compiled(function, args, kwargs)
                for x in () if any(map(_is_node, live)) else live:
                    if x.dtype.kind in "fc":
                        x.observe()  # A batch or a symbol has no numbers, and tells its owner so.
            call = Call(function, args, kwargs, live)
            try:
                return map_fields(wrap, body(call), _REPORTS)
            except Declined as declined:
                if staging.active.get() is None:
                    raise _not_in_graphs(declined.reason) from declined.__cause__
                raise
            finally:
                call.is_over = True

    def declare(body: Callable[[Call], Any]) -> Callable[[Call], Any]:
        for function in functions:
            enter(function, body)
        return body

    return declare
