"""Components as the workers of a Dask cluster. Dask does all scheduling, transport and recomputing.

Functions and parameters travel as pickles of our own making, since Dask would look inside containers for its keys.
They are never keywords of `Client.map`, which files a large one under its bare name, where it clashes.
"""

from __future__ import annotations

import contextlib
import io
import threading
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from typing import Any

import cloudpickle
import dask
from dask.base import tokenize
from distributed import Future, KilledWorker
from distributed.comm import CommClosedError

from autodiff.parallel import worker
from autodiff.parallel.errors import DeviceError
from autodiff.parallel.shards import as_arguments, is_from_dask
from autodiff.parallel.summing import add_results
from autodiff.parallel.threads import Task
from autodiff.transforms.transformed import Transformed

FAN_IN = 16
"""Results that one task, or the client, adds. A power of two, so that the tree is that of `add_results`."""
_INLINE_BYTES = 2**20
"""Up to this much in all, parameters ride in each task's description, which saves a round trip. More are scattered."""
_ATTEMPTS = 4
_PAUSE_SECONDS = 2


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, x: Any) -> Any:
        # A decorated function pickles by name, but workers cannot import a script or a notebook.
        if issubclass(type(x), Transformed) and x.__module__ == "__main__":
            return type(x), (x.function, *x.options)
        return super().reducer_override(x)


def _dumps(x: Any) -> bytes:
    file = io.BytesIO()
    _Pickler(file).dump(x)
    return file.getvalue()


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
        submit = self.client.submit
        futures = [submit(worker.call, _dumps(task), pure=False, **self.near(at)) for at, task in enumerate(tasks)]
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

    def place(self, function: Callable[..., Any], shards: list[Any], compiled: bool) -> ClusterShards:
        return ClusterShards(self, function, shards, compiled)


class ClusterShards:
    """Shards on the workers, each with the program beside it.

    What a task made, Dask makes again if its worker dies. What this client sent, it sends again.
    """

    def __init__(self, cluster: Cluster, function: Callable[..., Any], shards: list[Any], compiled: bool) -> None:
        self.cluster, self.client = cluster, cluster.client
        self.function, self.compiled = function, compiled
        self._pickled = _dumps(function)
        self._name = uuid.uuid4().hex
        self._stepping = threading.Lock()
        self.sources = [as_arguments(shard) for shard in shards]
        self.fingerprints = [tokenize(_local(source)) for source in self.sources]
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
        recipe = self._name, self._pickled, self.compiled
        programs = self.client.map(
            worker.load_beside, [self.shards[at] for at in indices], [recipe] * len(indices), pure=False
        )
        self.programs.update(zip(indices, programs))

    def step(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        arguments = _dumps((args, kwargs))
        with self._stepping:
            self.cluster.require_open()
            # What the function closes over may have changed, and the workers' copies must not go stale.
            if (pickled := _dumps(self.function)) != self._pickled:
                self._pickled, self._name = pickled, uuid.uuid4().hex
                self._load(range(len(self.sources)))
            for _ in range(_ATTEMPTS):
                try:
                    self._restore()
                    return self._attempt(arguments)
                except (CancelledError, CommClosedError) as error:  # A scattered input is gone, or died on its way.
                    self.cluster.require_open()
                    last = error
            raise DeviceError(
                f"A step was cancelled {_ATTEMPTS} times in a row, the last time with: {last}",
                "see that the workers stay up, and make shards only of data that Dask can compute again.",
            ) from last

    def _attempt(self, arguments: bytes) -> Any:
        indices = range(len(self.sources))
        is_small = len(arguments) * len(indices) <= _INLINE_BYTES
        sent = arguments if is_small else self.cluster.scatter(arguments)
        programs, shards = [self.programs[at] for at in indices], [self.shards[at] for at in indices]
        level = tasks = self.client.map(worker.step, indices, programs, shards, [sent] * len(indices), pure=False)
        while len(level) > FAN_IN:
            groups = [level[start : start + FAN_IN] for start in range(0, len(level), FAN_IN)]
            level = [self.client.submit(add_results, *group, pure=False) for group in groups]
            tasks = tasks + level
        return add_results(*self.cluster.gather(level, tasks, "shard"))

    def _restore(self) -> None:
        """Send again the shards that died with a worker, and that Dask cannot compute."""
        lost = [at for at, program in self.programs.items() if program.cancelled() or self.shards[at].cancelled()]
        for at in lost:
            if any(isinstance(x, Future) and x.cancelled() for x in self.sources[at]):
                raise DeviceError(
                    f"The future for shard {at} was cancelled, or was scattered to a worker that has died.",
                    "make shards with client.submit or dask.delayed, which Dask can compute again, or pass arrays.",
                )
            if tokenize(_local(self.sources[at])) != self.fingerprints[at]:
                raise DeviceError(
                    f"Shard {at} died with its worker, and the arrays that it was sent from have changed since.",
                    "leave them as they are while the fit runs, or call data_parallel again.",
                )
        if lost:
            self._send(lost)


def _local(source: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple([x for x in source if not is_from_dask(x)])
