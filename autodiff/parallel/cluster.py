"""Components as the workers of a Dask cluster. Dask does all scheduling, transport and recomputing.

Our pickles are never keywords of `Client.map`, which files a large one under its bare name, where it clashes.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import pickle
import threading
import uuid
from collections.abc import Sequence
from concurrent.futures import CancelledError
from typing import Any

import dask
import numpy as np
from distributed import Future, KilledWorker
from distributed.comm import CommClosedError

from autodiff.parallel import draws, transport, worker
from autodiff.parallel.errors import DeviceError
from autodiff.parallel.shards import as_arguments, is_from_dask
from autodiff.parallel.summing import ShardTask, add_results
from autodiff.parallel.threads import Task
from autodiff.tensor.trees import flatten

FAN_IN = 16
"""Results that one task, or the client, adds. A power of two, so that the tree is that of `add_results`."""
_INLINE_BYTES = 2**20
"""Up to this much in all, parameters ride in each task's description, which saves a round trip. More are scattered."""
_ATTEMPTS = 4
_PAUSE_SECONDS = 2


class Cluster:
    def __init__(self, client: Any, workers: Sequence[str] | None) -> None:
        self.client, self._is_chosen = client, workers is not None
        if client.asynchronous:
            raise DeviceError("The Dask client is asynchronous.", "make one with asynchronous=False.")
        self.require_open()
        if workers is None:
            client.wait_for_workers(1)
        alive = client.nthreads()
        self.addresses = sorted(alive) if workers is None else list(workers)
        if not self.addresses or not alive.keys() >= set(self.addresses):
            raise DeviceError(f"{workers} are not workers of this cluster.", f"choose among {sorted(alive)}.")
        self.count = len(self.addresses)

    def require_open(self) -> None:
        if self.client.status in ("closing", "closed"):
            raise DeviceError(
                "The Dask client of this device is closed, or has lost its scheduler.",
                "use the device inside the client's `with` block, or make a new device of a new client.",
            )

    def replace_dead(self) -> None:
        """Give each component whose worker is gone the one with the fewest, so that its work stays spread out."""
        if alive := sorted(self.client.nthreads()):
            chosen = [address for address in alive if address in self.addresses and self._is_chosen]
            for at, address in enumerate(self.addresses):
                if address not in alive:
                    self.addresses[at] = min(chosen or alive, key=self.addresses.count)

    def near(self, index: int) -> dict[str, Any]:
        """Where the task of a component or shard should run. A preference only, since that worker may die."""
        return {"workers": [self.addresses[index % self.count]], "allow_other_workers": True}

    def scatter(self, x: Any, index: int | None = None) -> Future:
        """Send `x` to the worker of a component if it can take it, and else to any."""
        # In a list, or its items would be scattered apart. With no hash, or equal values would be one.
        if index is not None:
            # Dask waits for a worker that is paused for lack of memory, and does not know one that has just died.
            with contextlib.suppress(OSError, KeyError):
                return self.client.scatter([x], self.near(index)["workers"], hash=False, timeout=_PAUSE_SECONDS)[0]
        return self.client.scatter([x], hash=False)[0]

    def run(self, tasks: Sequence[Task]) -> list[Any]:
        """The results of one task for each component. The first error cancels the rest."""
        self.require_open()
        submit, pickles = self.client.submit, [transport.pack(task).data for task in tasks]
        futures = [submit(worker.call, data, pure=False, **self.near(at)) for at, data in enumerate(pickles)]
        return self.gather(futures, futures, "component")

    def gather(self, results: list[Future], tasks: list[Future], what: str) -> list[Any]:
        """`tasks` are all that lead to `results`, and begin with one for each component or shard."""
        try:
            return self.client.gather(results)
        except KilledWorker as error:
            place = next((f"{what} {at}" for at, x in enumerate(tasks) if x.key == error.task), f"a {what}'s input")
            raise DeviceError(
                f"Each worker that took on {place} died, more often than distributed.scheduler.allowed-failures "
                f"({error.allowed_failures}) permits.",
                "look in the workers' logs. If they ran out of memory, use smaller shards or give them more.",
            ) from error
        finally:
            for future in tasks:  # Dask drops what no one wants, and a traceback would keep these wanted.
                future.release()

    def place(self, task: ShardTask, shards: list[Any]) -> ClusterShards:
        return ClusterShards(self, task, shards)


class ClusterShards:
    """Shards on the workers, each with the program beside it.

    What a task made, Dask makes again if its worker dies. What this client sent, it sends again then, and
    whenever it has changed.
    """

    def __init__(self, cluster: Cluster, task: ShardTask, shards: list[Any]) -> None:
        self.cluster, self.client = cluster, cluster.client
        self.task, self._packer = task, transport.ProgramPacker(task)
        self._pickled = self._packer.pack(((), {})).data
        self._name = uuid.uuid4().hex
        self._stepping = threading.Lock()
        self.sources = [as_arguments(shard) for shard in shards]
        _require_own_generators(self.sources)
        self._sums: dict[int, int] = {}
        self.shards: dict[int, Future] = {}
        self.programs: dict[int, Future] = {}
        self._sent: dict[int, Future] = {}
        self._send(range(len(shards)))

    def _send(self, indices: Sequence[int]) -> None:
        self.cluster.require_open()
        self.cluster.replace_dead()
        lazy = {}
        for at in indices:
            source, near = self.sources[at], self.cluster.near(at)
            self._sums[at] = transport.fingerprint(_local(source))
            if local := _local(source):
                self._sent[at] = self.cluster.scatter(local, at)
            if len(local) == len(source) or (len(source) == 1 and isinstance(source[0], Future)):
                self.shards[at] = self._sent[at] if local else source[0]
                continue
            layout = "".join("d" if is_from_dask(x) else "l" for x in source)
            # The user's futures are where the user wants them.
            with dask.annotate(**({} if any(isinstance(x, Future) for x in source) else near)):
                lazy[at] = dask.delayed(worker.assemble)(layout, self._sent.get(at), *filter(is_from_dask, source))
        self.shards.update(zip(lazy, self.client.compute(list(lazy.values()), optimize_graph=False) if lazy else []))
        self._load(indices)

    def _load(self, indices: Sequence[int]) -> None:
        recipe = self._name, self._pickled, worker.PROCESS
        programs = self.client.map(
            worker.load_beside, [self.shards[at] for at in indices], [recipe] * len(indices), pure=False
        )
        self.programs.update(zip(indices, programs))

    def step(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        arguments = transport.pack((args, kwargs))
        with self._stepping:
            self.cluster.require_open()
            # What the function closes over, or reads from a module, may have changed.
            program = self._packer.pack((args, kwargs))
            if program.data != self._pickled:
                self._pickled, self._name = program.data, uuid.uuid4().hex
                self._load(range(len(self.sources)))
            generators = [*program.sources, *arguments.sources, *draws.global_sources()]
            request = pickle.dumps(worker.Request(arguments.data, list(map(draws.digest, generators)), np.geterr()))
            for _ in range(_ATTEMPTS):
                try:
                    self._restore()
                    result, drawn = self._attempt(request)
                except (CancelledError, CommClosedError) as error:  # A scattered input is gone, or died on its way.
                    self.cluster.require_open()
                    last = error
                    continue
                for generator in itertools.compress(generators, drawn):
                    draws.advance(generator)
                return result
            raise DeviceError(
                f"A step was cancelled {_ATTEMPTS} times in a row, the last time with: {last}",
                "see that the workers stay up, and make shards only of data that Dask can compute again.",
            ) from last

    def _attempt(self, request: bytes) -> Any:
        is_small = len(request) * len(self.sources) <= _INLINE_BYTES
        sent = request if is_small else self.cluster.scatter(request)
        level, tasks = self._submit(sent)
        # Reading all the shards takes time, so it is done while the workers are busy.
        if changed := [at for at, x in enumerate(self.sources) if transport.fingerprint(_local(x)) != self._sums[at]]:
            self.client.cancel(tasks)
            self._send(changed)
            level, tasks = self._submit(sent)
        return add_results(*self.cluster.gather(level, tasks, "shard"), of_gradients=self.task.gives_gradients)

    def _submit(self, request: bytes | Future) -> tuple[list[Future], list[Future]]:
        """The last tasks of the sum, and all the tasks."""
        indices = range(len(self.sources))
        programs, shards = [self.programs[at] for at in indices], [self.shards[at] for at in indices]
        level = tasks = self.client.map(worker.step, indices, programs, shards, [request] * len(indices), pure=False)
        add = functools.partial(add_results, of_gradients=self.task.gives_gradients)
        while len(level) > FAN_IN:
            groups = [level[start : start + FAN_IN] for start in range(0, len(level), FAN_IN)]
            level = [self.client.submit(add, *group, pure=False) for group in groups]
            tasks = tasks + level
        return level, tasks

    def _restore(self) -> None:
        """Send again the shards that died with a worker, and that Dask cannot compute."""
        lost = [at for at, program in self.programs.items() if program.cancelled() or self.shards[at].cancelled()]
        for at in lost:
            if any(isinstance(x, Future) and x.cancelled() for x in self.sources[at]):
                raise DeviceError(
                    f"The future for shard {at} was cancelled, or was scattered to a worker that has died.",
                    "make shards with client.submit or dask.delayed, which Dask can compute again, or pass arrays.",
                )
        if lost:
            self._send(lost)


def _local(source: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple([x for x in source if not is_from_dask(x)])


def _require_own_generators(sources: list[tuple[Any, ...]]) -> None:
    first: dict[int, int] = {}
    for at, source in enumerate(sources):
        for generator in filter(None, map(draws.source_of, flatten(_local(source))[0])):
            if first.setdefault(id(generator), at) != at:
                raise DeviceError(
                    f"Shards {first[id(generator)]} and {at} hold one generator, whose copies would draw the same.",
                    "give each shard one of rng.spawn(n), or pass the generator as an argument of each step.",
                )
