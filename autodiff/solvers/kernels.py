"""A callback as a function of explicit operands: its own arguments, then the traced values that it closed over.

A kernel with a graph stands alone. One without runs the user's Python with other values put into its closure, which
is the same function only until the solver returns: after that the program may change anything that it reads.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from autodiff import capture
from autodiff.capture import once
from autodiff.graph.function import Function, replay
from autodiff.graph.leaves import GuardFailed, constant
from autodiff.graph.simplify import simplify
from autodiff.graph.stage import stage_function
from autodiff.solvers import rewrites
from autodiff.solvers.closures import holding, is_live, reachable, root_tensors
from autodiff.solvers.symbols import graph_of
from autodiff.tape.boundary import live_value, numeric
from autodiff.tensor.tensor import Tensor, wrap
from autodiff.trace import active
from autodiff.trace.guards.checks import Declined
from gradients import Spec, Traced, UnsupportedError
from gradients.base.arithmetic import cast
from gradients.traced import Array, is_complex, map_nested, spec_of, traced_within

if TYPE_CHECKING:
    from autodiff.runtime.plan import Plan

_NEEDS_NUMBERS = "loops or indexes on its arguments' values, or hands them to code that cannot be followed"


def value_of(x: Any) -> Array:
    """A user's number, array or nested list as an immutable value."""
    value = live_value(numeric(x, "An argument of a solver, or a result of its callback,"))
    return value if isinstance(value, Traced) else np.array(value)[()]


def floats(x: Any) -> Array:
    """As `value_of`, with integers as doubles."""
    x = value_of(x)
    return x if x.dtype.kind in "fc" else cast(x, np.float64)


def doubles(x: Any) -> Array:
    """As `value_of`, in double precision."""
    x = value_of(x)
    return cast(x, np.result_type(x.dtype, np.float64))


def packed(x: Array) -> Array:
    """Real doubles, with any imaginary parts after the real ones along the last axis."""
    return cast(np.concatenate([np.real(x), np.imag(x)], axis=-1) if is_complex(x) else x, np.float64)


def unpacked(x: Array, dtype: np.dtype) -> Array:
    half = x.shape[-1] // 2
    return cast(x[..., :half] + 1j * x[..., half:] if dtype.kind == "c" else x, dtype)


def _fresh_handle(x: Any) -> Any:
    return Tensor(x.value) if isinstance(x, Tensor) and not x.passive else x


class Callback:
    """A user's function with its `args` bound. With `pair` it returns its derivative too, as `jac=True` says."""

    def __init__(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any], pair: bool) -> None:
        self.function, self.pair = function, pair
        self.args, self.kwargs = args, kwargs
        self.args, self.kwargs = self.arguments(_fresh_handle)

    def arguments(self, convert: Callable[[Any], Any]) -> tuple[list[Any], dict[str, Any]]:
        """Its bound arguments. A container that holds no tensor stays the same object, which it may fill."""

        def converted(x: Any) -> Any:
            return map_nested(convert, x) if traced_within(x) else x

        return list(map(converted, self.args)), {name: converted(x) for name, x in self.kwargs.items()}

    def followed(self, *values: Any) -> Any:
        handles = [wrap(x.copy() if type(x) is np.ndarray else x) for x in values]
        if active.get() is None:
            return capture.call(self.function, *handles, *self.args, **self.kwargs)
        with once.standing_for_many(None) as block:  # What it may change is for `regions` to say.
            result = capture.call(self.function, *handles, *self.args, **self.kwargs)
        if block.stop is not None:
            raise Declined(f"has a solver's function that {block.stop.description}", block.stop.site, passing=True)
        return result

    def results(self, *values: Any) -> list[Array]:
        result = self.followed(*values)
        return [value_of(y) for y in (result if self.pair else [result])]

    def __call__(self, *values: Any) -> Array:
        return self.results(*values)[0]


def interpreted(graph: Function) -> Callable[..., list[Any]]:
    """`graph` as straight-line Python on plain values, which rounds as the user's own code does."""
    names = {node: f"v{at}" for at, node in enumerate((*graph.inputs, *graph.nodes))}
    scope: dict[str, Any] = {}
    lines = [f"def run({', '.join(names[x] for x in graph.inputs)}):"]
    for node in graph.nodes:
        name, op = names[node], node.op
        if op is constant:
            scope[name] = node.params["value"]
        else:
            scope[f"op_{name}"] = functools.partial(op.evaluate, **node.params) if node.params else op.operator
            lines.append(f"{name} = op_{name}({', '.join(names[x] for x in node.inputs)})")
    lines.append(f"return [{', '.join(names[x] for x in graph.outputs)}]")
    exec(compile("\n    ".join(lines), "<autodiff solver callback>", "exec"), scope)
    return scope["run"]


def compiled(graph: Function) -> Callable[..., Any]:
    from autodiff.runtime.plan import compile_function  # Only jit needs the compiler.

    call = compile_function(graph).call

    def run(*values: Any) -> Any:
        results = call(*values)
        if type(results) is not tuple:
            raise GuardFailed
        return results

    return run


@dataclass(eq=False)
class Kernel:
    """`kernel(*values)` gives one array, on values of any kind. `plain` does the same on NumPy's, faster.

    It is `lasting` if it may be called after the solver has returned, and `native` if it is worth compiling.
    """

    function: Callable[..., Array]
    lasting: bool
    graph: Function | None = None
    native: bool = False
    _derived: dict[Any, Kernel] = field(default_factory=dict)

    @classmethod
    def of(cls, graph: Function, native: bool) -> Kernel:
        return cls(lambda *values: replay(graph, values)[0], True, graph, native)

    def __call__(self, *values: Any) -> Array:
        return self.function(*values)

    @functools.cached_property
    def plain(self) -> Callable[..., Array]:
        if self.graph is None:
            return self.function
        run = (compiled if self.native else interpreted)(self.graph)
        return lambda *values: run(*values)[0]

    @functools.cached_property
    def flat_plan(self) -> Plan:
        """Its machine code, with every input and the result as a vector."""
        from autodiff.runtime.plan import compile_function

        assert self.graph
        inputs = self.graph.inputs

        def build(*vectors: Array) -> list[Array]:
            return [self(*[x.reshape(like.shape) for x, like in zip(vectors, inputs)]).reshape(-1)]

        return compile_function(simplify(stage_function(build, [Spec((x.size,), x.dtype) for x in inputs])[0]))

    @functools.cached_property
    def saturated(self) -> Kernel | None:
        """See `rewrites.saturated`."""
        graph = rewrites.saturated(self.graph) if self.graph else None
        return Kernel.of(graph, self.native) if graph else None

    def derived(self, key: Any, build: Callable[..., Array], likes: Sequence[Any]) -> Kernel:
        """The kernel of `build`, which calls this one, and is the same function whenever `key` is."""
        if self.graph is None:
            return Kernel(build, self.lasting)
        if key not in self._derived:
            graph, _ = stage_function(lambda *values: [build(*values)], likes)
            self._derived[key] = Kernel.of(simplify(graph), self.native)
        return self._derived[key]


def staged(
    function: Callable[..., Sequence[Array]], specs: Sequence[Spec], required: bool
) -> tuple[Function, list[Any]] | None:
    """As `graph_of`. If the graph is `required` and there is none, the call is declined."""
    if (tracing := active.get()) is not None:
        from autodiff.solvers.regions import graph_in_trace  # It brings the tracer with it.

        return graph_in_trace(tracing, function, specs)
    found = graph_of(function, specs, root_tensors(reachable(function)))
    if found is None and required:
        raise Declined(f"gives a solver a callback that {_NEEDS_NUMBERS}, or calls another solver")
    return found


class Closer:
    """Makes kernels for one call of a solver, and ends the life of those without a graph."""

    is_over = is_staged = False

    def close(self, function: Callable[..., Array], likes: Sequence[Any]) -> tuple[Kernel, list[Any]]:
        """The kernel of `function`, whose arguments are like `likes`, and the values to pass after those."""
        found = staged(lambda *values: [function(*values)], [spec_of(x) for x in likes], self.is_staged)
        if found is not None:
            return Kernel.of(found[0], self.is_staged), found[1]
        roots, count = root_tensors(reachable(function)), len(likes)
        live, others = [x for x in roots if is_live(x)], [x for x in roots if not is_live(x)]

        def run(*values: Any) -> Array:
            if self.is_over:
                raise UnsupportedError(
                    f"A solver's callback {_NEEDS_NUMBERS}, so it can be differentiated only during the solver's call.",
                    "use t_eval in place of dense output, and nested tapes in place of one that records its own sweep.",
                )
            with holding(live + others, [*values[count:], *[x.value for x in others]]):
                result = function(*values[:count])
            if isinstance(result, Traced) and not any(isinstance(x, Traced) for x in values):
                raise UnsupportedError(
                    f"A solver's callback {_NEEDS_NUMBERS}, and reads a Variable, a sparse matrix or another "
                    "differentiated value that cannot be replaced.",
                    "pass that value, or the arrays that it is made of, through args.",
                )
            return result

        return Kernel(run, False), [live_value(x) for x in live]
