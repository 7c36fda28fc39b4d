"""The tasks that run on a cluster's workers. Each is pure, so Dask may run it again anywhere."""

from __future__ import annotations

import pickle
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from distributed import get_worker

from autodiff.parallel.replica import Replica
from autodiff.parallel.shards import as_arguments


class Program(Replica):
    """A replica that travels as its pickled function, and is built once in each process that has a use for it."""

    def __init__(self, name: str, pickled: bytes, compiled: bool) -> None:
        super().__init__(pickle.loads(pickled), compiled)
        self.recipe = name, pickled, compiled

    def __reduce__(self) -> tuple[Any, ...]:
        return load, self.recipe


_programs: weakref.WeakValueDictionary[str, Program] = weakref.WeakValueDictionary()
_loading = threading.Lock()


def load(name: str, pickled: bytes, compiled: bool) -> Program:
    """This process's program of that name."""
    with _loading:
        program = _programs.get(name)
        if program is None:
            program = _programs[name] = Program(name, pickled, compiled)
        return program


def load_beside(shard: Any, recipe: tuple[str, bytes, bool]) -> Program:
    """As `load`. Dask runs it where `shard` is, and keeps its result there, so the compiled code stays alive."""
    return load(*recipe)


def assemble(layout: str, local: Sequence[Any] | None, *computed: Any) -> tuple[Any, ...]:
    """A shard's arguments in order. `layout` has an "l" for each that the client sent, and a "d" for each of Dask's."""
    supplies = {"l": iter(local or ()), "d": iter(computed)}
    arguments = tuple([next(supplies[kind]) for kind in layout])
    return as_arguments(arguments[0]) if len(arguments) == 1 else arguments


def step(index: int, program: Program, shard: Any, arguments: bytes) -> Any:
    worker = get_worker()
    # A worker's threads are the cores that it was given, and they are shared among the shards that run at once.
    threads = max(1, worker.state.nthreads // max(1, worker.state.executing_count))
    place = f"shard {index}, on the worker at {worker.address}"
    return program.run(place, threads, pickle.loads(arguments), shard)


def call(pickled: bytes) -> Any:
    task: Callable[[], Any] = pickle.loads(pickled)
    return task()
