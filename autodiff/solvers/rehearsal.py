"""A solver's run as one op of a graph, under `jit` or in a `Graph`, a `scan` or a `cond`."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from autodiff.graph.function import Function
from autodiff.graph.node import Node
from autodiff.solvers.fields import is_numeric, leaves_of, map_fields
from autodiff.solvers.kernels import Callback, compiled, interpreted, staged, value_of
from autodiff.tape.boundary import live_value
from autodiff.tensor.value import innermost
from autodiff.trace import active
from autodiff.trace.deferred import force
from autodiff.trace.guards.checks import Declined
from autodiff.trace.recorder import untaped
from autodiff.trace.tracer import Tracer
from gradients import Error, Op, Spec, Traced, UnsupportedError
from gradients.traced import dtype_of, map_nested, observe, spec_of

_A_FLOAT = (), np.dtype(float)
_STARTS = frozenset({"a", "b", "x0", "x1", "bracket", "y0", "t", "t_span"})


def not_in_graphs(reason: str) -> Error:
    return UnsupportedError(
        f"This code {reason}, which cannot be done in a Graph, scan, while_loop or cond.",
        "call the solver outside them: Python's own loops and branches do, also under jit.",
    )


def _peek(x: Any) -> Any:
    """The numbers that `x` holds in this call of a trace. They may decide shapes, which the op then checks."""
    x = untaped(x)
    return x.recorder.tracing.as_callback(force, x.known) if type(x) is Tracer else observe(x)


def disguised(function: Callable[..., Any], callback: Callback) -> Callable[..., Any]:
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
        raise not_in_graphs(self.reason) if active.get() is None else Declined(self.reason)

    __getattr__ = __getitem__ = __len__ = __iter__ = __bool__ = __eq__ = __ne__ = __repr__ = __array__ = decline
    __hash__ = object.__hash__


class StagedRun:
    """A solver's run as a function of `operands`. A rehearsal finds out how SciPy calls each callback."""

    keeps_texts = True

    def __init__(self, function: Callable[..., Any], arguments: dict[str, Any], name: str) -> None:
        self.function, self.name = function, name
        self.operands: list[Any] = []
        self.graphs: dict[Any, tuple[Callable[..., list[Any]], Function, slice]] = {}
        self.compiled: dict[Any, Callable[..., Any]] = {}
        self.arguments = map_fields(self._take, arguments)
        self.rehearsed: Any = list(map(self._number, self.operands))

    def _number(self, x: Any) -> Any:
        return _peek(x)

    def _answer(self, run: Callable[..., list[Any]], graph: Function, *values: Any) -> list[Any]:
        return run(*values)

    def _take(self, x: Any) -> Any:
        if isinstance(x, Traced) or type(x) is np.ndarray and is_numeric(x):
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

        return disguised(
            call if self.rehearsed is not None else self._in_machine_code(callback, values, call), callback
        )

    def _in_machine_code(
        self, callback: Callback, values: list[Any], otherwise: Callable[..., Any]
    ) -> Callable[..., Any]:
        """For the first way in which SciPy called it, which is nearly always the only one."""
        key = next((key for key in self.graphs if key[0] is callback), None)
        if key is None:
            return otherwise
        _, graph, places = self.graphs[key]
        if key not in self.compiled:
            self.compiled[key] = compiled(graph)
        run, closed_over, specs, is_pair = self.compiled[key], values[places], key[1:], callback.pair

        def call(*arguments: Any) -> Any:
            for x, spec in zip(arguments, specs, strict=True):
                if spec != (_A_FLOAT if type(x) is float else (getattr(x, "shape", None), getattr(x, "dtype", None))):
                    return otherwise(*arguments)
            results = run(*arguments, *closed_over)
            return results if is_pair else results[0]

        return call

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
        texts = [x for x in leaves_of(model) if isinstance(x, str)]
        specs = tuple(spec_of(np.asarray(x)) for x in leaves_of(model) if is_numeric(x))

        def evaluate(*values: Any) -> tuple[Any, ...]:
            leaves = leaves_of(result := self._run(list(values)))
            if self.keeps_texts and [x for x in leaves if isinstance(x, str)] != texts:
                raise self._changed("ended with another message")
            found = [np.asarray(x) for x in leaves if is_numeric(x)]
            same_fields = _field_names(result) == _field_names(model) and len(found) == len(specs)
            if not (same_fields and all(map(_fits, found, specs))):
                raise self._changed("gave a result of another form")
            return tuple(x.astype(spec.dtype, copy=False)[()] for x, spec in zip(found, specs))

        if not any(isinstance(x, Traced) for x in operands):
            return model if self.keeps_texts else self._run(operands)
        outputs = iter(Op(self.name, evaluate, infer=lambda *_: specs, multiple=True, differentiable=False)(*operands))
        kept = (type(None), str) if self.keeps_texts else type(None)
        return map_fields(lambda x: next(outputs) if is_numeric(x) else x if isinstance(x, kept) else NotKept(), model)


def _field_names(result: Any) -> list[list[str]]:
    return [list(x) for x in (result if isinstance(result, tuple) else [result]) if isinstance(x, dict)]


def _fits(x: np.ndarray, spec: Spec) -> bool:
    return x.shape == spec.shape and np.can_cast(x.dtype, spec.dtype)


def is_node(x: Any) -> bool:
    return isinstance(innermost(live_value(x)), Node)


def _as_float(x: Any) -> Any:
    return x * 1.0 if (isinstance(x, Traced) or is_numeric(x)) and dtype_of(x).kind == "i" else x


class RunOnNodes(StagedRun):
    """A run whose operands have no numbers yet, so that the rehearsal has to do without.

    Its callbacks then return zeros, at which most solvers stop at once and give a result of the usual form.
    """

    keeps_texts = False
    _made_up, _is_flat = 1.0, True

    def __init__(self, function: Callable[..., Any], arguments: dict[str, Any], name: str) -> None:
        # Integers there are soon followed by floats, which a rehearsal that stops at once would not get to see.
        starts = {key: map_nested(_as_float, x) for key, x in arguments.items() if key in _STARTS}
        super().__init__(function, arguments | starts, name)

    def _number(self, x: Any) -> Any:
        if not is_node(x):
            return _peek(x)
        start = self._made_up
        self._made_up += 0.01  # They rise, as the limits of an interval and the times of an ODE have to.
        return np.linspace(start, self._made_up, x.size, endpoint=False).astype(x.dtype).reshape(x.shape)[()]

    def _answer(self, run: Callable[..., list[Any]], graph: Function, *values: Any) -> list[Any]:
        if self.rehearsed is None:
            return run(*values)
        # A secant needs a slope, and the search for a bracket needs a minimum.
        level = (values[0] - 0.5) ** 2 if self.name == "minimize_scalar" else 0 if self._is_flat else values[0]
        return [np.full(y.shape, level, y.dtype)[()] for y in graph.outputs]

    def _any_result(self) -> Any:
        errors = []
        # SciPy holds the made-up numbers against the real ones, as a start against its bounds.
        for self._is_flat, self._made_up in itertools.product((True, False), (1.0, 0.0, 0.5, -1.0, 1e3, -1e3)):
            self.rehearsed = list(map(self._number, self.operands))
            try:
                with warnings.catch_warnings(action="ignore"):
                    return self._run(self.rehearsed)
            except (ValueError, RuntimeError, ArithmeticError) as error:
                errors.append(error)
        raise Error(
            f"{self.name} was tried on made-up numbers, to learn the form of its result, and raised: {errors[0]}",
            "check its arguments. If they are right, call it outside Graph, scan, while_loop and cond.",
        ) from errors[0]

    def _rehearse(self) -> Any:
        model = self._any_result()
        # A solver that stops at once may not have asked for a Jacobian or a Hessian. A product also takes a vector.
        first = next((key[1:] for key in self.graphs), ())
        called = {key[0] for key in self.graphs}
        for callback in leaves_of(self.arguments):
            for specs in (first, 2 * first) if type(callback) is Callback and callback not in called else ():
                self._stage(callback, specs, self.rehearsed, required=False)
        # A matrix that the iterations would have filled may still be an identity of integers.
        return map_fields(
            lambda x: x.astype(float) if type(x) is np.ndarray and x.ndim == 2 and x.dtype.kind == "i" else x, model
        )


class _Operand(int):
    """The position of an operand, in the place of the argument that it is."""
