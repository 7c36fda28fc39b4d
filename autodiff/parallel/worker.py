"""The tasks that run on a cluster's workers. Each is pure, so Dask may run it again anywhere."""

from __future__ import annotations

import os
import pickle
import threading
import uuid
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from distributed import get_worker

from autodiff.parallel import draws, transport
from autodiff.parallel.replica import Replica
from autodiff.parallel.shards import as_arguments

PROCESS = uuid.uuid4().hex, os.getpid()
Process = tuple[str, int]


class Request(NamedTuple):
    """One step: the pickled arguments, a digest of each of the client's generators, and NumPy's error settings."""

    arguments: bytes
    digests: list[bytes]
    errors: Mapping[str, Any]


class Program(Replica):
    """A replica that travels as a pickle, and is built once in each process that has a use for it."""

    def __init__(self, name: str, pickled: bytes, client: Process) -> None:
        (task, self.settings), self.generators = transport.unpack(pickled)
        super().__init__(task)
        self.recipe = name, pickled, client
        self.is_at_client = client == PROCESS and client[1] == os.getpid()  # Then it shares the client's modules.

    def __reduce__(self) -> tuple[Any, ...]:
        return load, self.recipe


_programs: weakref.WeakValueDictionary[str, Program] = weakref.WeakValueDictionary()
_loading = threading.Lock()


def load(name: str, pickled: bytes, client: Process) -> Program:
    """This process's program of that name."""
    with _loading:
        program = _programs.get(name)
        if program is None:
            program = _programs[name] = Program(name, pickled, client)
        return program


def load_beside(shard: object, recipe: tuple[str, bytes, Process]) -> Program:
    """As `load`. Dask runs it where `shard` is, and keeps its result there, so the compiled code stays alive."""
    return load(*recipe)


def assemble(layout: str, local: Sequence[Any] | None, *computed: object) -> tuple[Any, ...]:
    """A shard's arguments in order. `layout` has an "l" for each that the client sent, and a "d" for each of Dask's."""
    supplies = {"l": iter(local or ()), "d": iter(computed)}
    arguments = tuple([next(supplies[kind]) for kind in layout])
    return as_arguments(arguments[0]) if len(arguments) == 1 else arguments


def step(index: int, program: Program, shard: object, pickled: bytes) -> tuple[Any, np.ndarray]:
    """The shard's term of the sum, and a count for each generator that is positive if it was drawn from."""
    worker = get_worker()
    # A worker's threads are the cores that it was given, and they are shared among the shards that run at once.
    threads = max(1, worker.state.nthreads // max(1, worker.state.executing_count))
    request: Request = pickle.loads(pickled)
    arguments, passed = transport.unpack(request.arguments)
    generators = [*program.generators, *passed]
    if not program.is_at_client:
        generators += draws.global_sources()
        for (owner, name), value in program.settings:
            if vars(owner).get(name, request) is not value:
                setattr(owner, name, value)
    draws.seed(generators, request.digests, index)
    before = list(map(draws.digest, generators))
    with np.errstate(**request.errors):
        term = program.run(f"shard {index}, on the worker at {worker.address}", threads, arguments, shard)
    drawn = np.zeros(len(request.digests), int)
    drawn[: len(generators)] = [draws.digest(x) != old for x, old in zip(generators, before)]
    return term, drawn


def call(pickled: bytes) -> Any:
    task: Callable[[], Any] = transport.unpack(pickled)[0]
    return task()
