"""Running a graph.

A run is a pure function of its feeds and of the variables' values when it starts. Variables change only after it has
succeeded, all at once, so an error or a timeout changes none. Runs that assign to the same variable take turns.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from typing import Any, Self

import numpy as np

from autodiff.graph.node import Node
from autodiff.session.errors import DTypeError, ShapeError
from autodiff.session.graph import Graph
from autodiff.session.profile import Profile
from autodiff.session.runs import Run
from autodiff.session.unsized import dims_of, fits, spell
from autodiff.tape.variable import Variable, present
from autodiff.tensor.tensor import Tensor
from autodiff.tensor.trees import flatten
from gradients import Error, Spec

KEPT_RUNS = 256


class Session:
    """Compiles and runs what is asked of a graph. Any number of threads may share it.

    Args:
        graph: The graph, which may go on growing.
        threads: The most threads that kernels use, or `None` for every processor.
    """

    def __init__(self, graph: Graph, threads: int | None = None) -> None:
        if not isinstance(graph, Graph):
            raise Error(f"A Session runs a Graph, not a {type(graph).__name__}.", "pass the graph of the nodes.")
        self.graph, self.threads = graph, _checked_threads(threads)
        self.compilations = 0
        """How many plans it has compiled: one for each choice of fetches, targets, fed nodes and their shapes."""
        self._runs: dict[Any, Run] = {}
        self._compiling = threading.Lock()
        self._closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Free the plans. Runs that have begun finish; later ones are errors."""
        self._closed, self._runs = True, {}

    def run(
        self,
        fetches: Any = None,
        feeds: Mapping[Any, Any] | None = None,
        targets: Any = (),
        timeout: float | None = None,
        threads: int | None = None,
        pool: Executor | None = None,
    ) -> Any:
        """Run what `fetches` and `targets` need, and nothing else. Variables change only if the run succeeds.

        Args:
            fetches: Tensors, their names or variables, which may be nested.
            feeds: A value for each of any tensors, names or variables. A fed node's ancestors are not run.
            targets: Tensors to run for their effects, such as assignments.
            timeout: The seconds after which the run raises a `TimeoutError`, not counting compilation.
            threads: The most threads for this run, in place of the session's.
            pool: An executor on one of whose threads the run takes place.

        Returns:
            New arrays, nested as `fetches` is.
        """
        if pool is not None:
            if not hasattr(pool, "submit"):
                raise Error(f"pool is {pool!r}.", "pass a concurrent.futures executor; a count goes in threads.")
            return pool.submit(self.run, fetches, feeds, targets, timeout, threads).result()
        if type(fetches) is Tensor:
            run, values = self._prepare((fetches,), feeds, targets)
            return run(values, timeout, _checked_threads(threads) if threads is not None else self.threads)[0]
        is_flat = type(fetches) is list and all(type(x) is Tensor for x in fetches)
        leaves, rebuild = (fetches, list) if is_flat else flatten(fetches)
        run, values = self._prepare(leaves, feeds, targets)
        return rebuild(run(values, timeout, _checked_threads(threads) or self.threads))

    def callable(
        self, fetches: object = None, feeds: Sequence[object] = (), targets: object = ()
    ) -> Callable[..., Any]:
        """A function that takes a value for each of `feeds`, by position, and a `timeout`, and then does as `run`."""
        leaves, rebuild = flatten(fetches)
        results = [self.graph.node_of(x, "A fetch") for x in leaves]
        fed = [self._fed(x) for x in flatten(feeds)[0]]
        effects = [self.graph.target_of(x) for x in flatten(targets)[0]]
        head = (*results, None, *effects, None)

        def call(*given: object, timeout: float | None = None) -> Any:
            if len(given) != len(fed):
                raise Error(f"This callable takes {len(fed)} values, not {len(given)}.", "pass one for each feed.")
            values = list(map(_checked_feed, fed, given))
            key = (*head, *fed, *[x.shape for x in values])
            run = self._runs.get(key) or self._compile(key, results, effects, fed, values)
            return rebuild(run(values, timeout, self.threads))

        return call

    def profile(
        self,
        fetches: object = None,
        feeds: Mapping[Any, Any] | None = None,
        targets: object = (),
        timeout: float | None = None,
        threads: int | None = None,
    ) -> Profile:
        """Run as `run` does, with a clock around each kernel.

        Returns:
            A profile that prints as a table. It has the run's `results`, and `kernels`, each with its `seconds`,
                `calls`, `nodes` and source `lines`.
        """
        leaves, rebuild = flatten(fetches)
        run, values = self._prepare(leaves, feeds, targets)
        results, kernels = run.profile(values, timeout, _checked_threads(threads) or self.threads)
        return Profile(rebuild(results), kernels)

    def _prepare(
        self, fetches: Sequence[object], feeds: Mapping[Any, Any] | None, targets: object
    ) -> tuple[Run, list[Any]]:
        graph, fed, values, results = self.graph, [], [], []
        for x in fetches:
            node = x.value if type(x) is Tensor else None
            results.append(node if type(node) is Node and node.stage is graph else graph.node_of(x, "A fetch"))
        effects = [] if type(targets) is tuple and not targets else list(map(graph.target_of, flatten(targets)[0]))
        if type(feeds) is not dict and not isinstance(feeds, Mapping | None):
            raise Error(f"feeds is of type {type(feeds).__name__}.", "pass a dict, as in {x: value}.")
        for x, value in feeds.items() if feeds else ():
            node = x.value if type(x) is Tensor else None
            fed.append(node if type(node) is Node and node.stage is graph else self._fed(x))
            values.append(_checked_feed(fed[-1], value))
        key = (*results, None, *effects, None, *fed, *[x.shape for x in values])
        return self._runs.get(key) or self._compile(key, results, effects, fed, values), values

    def _fed(self, x: object) -> Any:
        return x if isinstance(x, Variable) else self.graph.node_of(x, "A fed value")

    def _compile(self, key: object, results: list[Node], targets: list[Node], fed: list[Any], values: list[Any]) -> Run:
        with self._compiling:
            runs = self._runs
            if self._closed:
                raise Error("This session is closed.", "run inside its `with` block, or make a new Session(graph).")
            if key not in runs:
                specs = {x: Spec(value.shape, value.dtype) for x, value in zip(fed, values)}
                if len(specs) < len(fed):
                    twice = next(x for x in fed if sum(x is y for y in fed) > 1)
                    raise Error(f"{twice!r} is fed more than once.", "give it one value.")
                runs[key] = Run(self.graph, specs, results, targets)
                self.compilations += 1
                if len(runs) > KEPT_RUNS:
                    del runs[next(iter(runs))]
            return runs[key]


def _checked_threads(threads: int | None) -> int | None:
    if threads is not None and not (isinstance(threads, int | np.integer) and threads > 0):
        raise Error(f"threads is {threads!r}.", "pass a count of 1 or more, or None for every processor.")
    return threads


def _checked_feed(node: Any, value: Any) -> Any:
    """`value` as a plan takes it. The plan trusts its shape and dtype, so nothing may get past these checks."""
    if type(value) is float and node.dtype == np.float64:
        value = np.float64(value)
    elif type(value) is not np.ndarray or value.dtype != node.dtype:
        value = _converted(node, value)
    if type(node) is Node and value.shape == node.shape or fits(value.shape, dims_of(node)):
        return value if value.shape else value[()]
    raise ShapeError(f"{node!r} was fed a value of shape {value.shape}.", f"feed it {spell(node)}.")


def _converted(node: Any, value: Any) -> np.ndarray:
    if isinstance(value, Tensor) and isinstance(value.value, Node) and not isinstance(value, Variable):
        raise Error(f"{node!r} was fed {value.value!r}, which has no value.", "feed numbers or arrays.")
    if np.ma.is_masked(value):
        raise DTypeError(f"{node!r} was fed an array with masked entries.", "choose their values with .filled(...).")
    try:
        array = np.asarray(value.held if isinstance(value, Variable) else present(value))
    except ValueError as error:
        raise ShapeError(f"{node!r} was fed something that is no array: {error}", "feed numbers or arrays.") from None
    if array.dtype.kind in "biufc" and (array.dtype.kind != "c" or node.dtype.kind == "c"):
        with np.errstate(all="ignore"):
            converted = array.astype(node.dtype, copy=False)
        # Rounding to a shorter float is what its dtype asks for; any other change is a loss.
        if np.array_equal(*map(np.isfinite, (converted, array)) if node.dtype.kind in "fc" else (converted, array)):
            return converted
    raise DTypeError(
        f"{node!r} was fed {value!r:.60}, which its dtype cannot hold.",
        f"feed values that fit {node.dtype}, or give the node another dtype.",
    )
