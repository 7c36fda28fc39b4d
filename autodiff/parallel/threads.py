"""Components as threads of this process.

No task ever waits for another: sums are made by the caller, and a task that calls a device does that work itself. So
nothing can deadlock, and an error leaves no state to repair.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import Any

from autodiff.parallel.errors import DeviceError, call_at
from autodiff.parallel.shards import as_arguments, is_from_dask
from autodiff.parallel.summing import ShardTask, add_results

Task = Callable[[], Any]

_within_task = contextvars.ContextVar("within_task", default=False)


def _as_task(task: Task, component: int, cores: Sequence[int]) -> Any:
    """Linux often wakes several threads on one core, and is slow to part them. So each sleeps tied to one of `cores`,
    if any are given. It runs untied, since the threads that a task starts would inherit the tie."""
    _within_task.set(True)
    if not cores:
        return task()
    os.sched_setaffinity(0, cores)
    try:
        return task()
    finally:
        os.sched_setaffinity(0, [cores[component % len(cores)]])


def named(tasks: Sequence[Task]) -> list[Task]:
    """One task for each component, whose error names it."""
    return [functools.partial(call_at, f"component {at}", task) for at, task in enumerate(tasks)]


class Threads:
    def __init__(self, count: int) -> None:
        self.count = count
        self._start()

    def _start(self) -> None:
        self._process = os.getpid()
        cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
        self._cores = cores if len(cores) <= self.count else []  # With cores to spare, the system chooses better.
        self._executors = [ThreadPoolExecutor(1, f"autodiff-component-{at}") for at in range(self.count)]

    def run(self, tasks: Sequence[Task]) -> list[Any]:
        """The results of `tasks`, which are dealt to the components in turn. The first error cancels the rest."""
        if _within_task.get():
            return [task() for task in tasks]
        if self._process != os.getpid():  # Threads do not survive a fork.
            self._start()
        futures = []
        try:
            for at, task in enumerate(tasks):
                # The caller's context holds its np.errstate.
                component, context = at % self.count, contextvars.copy_context()
                futures.append(self._executors[component].submit(context.run, _as_task, task, component, self._cores))
            done, _ = wait(futures, return_when=FIRST_EXCEPTION)
            # Those that have finished come first, so that an error does not wait for the others.
            for future in filter(done.__contains__, futures):
                future.result()
            return [future.result() for future in futures]
        finally:
            for future in futures:
                future.cancel()

    def place(self, task: ShardTask, shards: list[Any]) -> ThreadShards:
        return ThreadShards(self, task, shards)


class _BlasLimit:
    """BLAS has one setting for the process, so the first step to begin sets it and the last to end restores it."""

    def __init__(self) -> None:
        self._lock, self._steps = threading.Lock(), 0

    @functools.cached_property
    def _controller(self) -> Any:
        import scipy.linalg  # noqa: F401  (The controller sees only libraries that are loaded.)
        import threadpoolctl

        return threadpoolctl.ThreadpoolController().select(user_api="blas")

    @contextlib.contextmanager
    def __call__(self, threads: int) -> Iterator[None]:
        with self._lock:
            if not self._steps:
                before = [library["num_threads"] for library in self._controller.info()]
                self._limiter = self._controller.limit(limits=min([threads, *before]))
            self._steps += 1
        try:
            yield
        finally:
            with self._lock:
                self._steps -= 1
                if not self._steps:
                    self._limiter.restore_original_limits()


_limit_blas = _BlasLimit()


class ThreadShards:
    """Shards in this process, read where they lie. Each component has its own replica and its share of the cores."""

    def __init__(self, threads: Threads, task: ShardTask, shards: list[Any]) -> None:
        from autodiff.parallel.replica import Replica  # It brings the compiler with it.
        from autodiff.runtime.pool import available_threads

        self.threads, self.task, self.shards = threads, task, shards
        self.replicas = [Replica(task) for _ in range(min(threads.count, len(shards)))]
        self.share = max(1, available_threads() // len(self.replicas))
        for at, shard in enumerate(shards):
            if any(map(is_from_dask, as_arguments(shard))):
                raise DeviceError(
                    f"Shard {at} is Dask's, but the device is one of threads.",
                    "use ParallelDevice(client), or compute the shards first.",
                )

    def step(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tasks = []
        for at, shard in enumerate(self.shards):
            component = at % self.threads.count
            place = f"shard {at}, on component {component}"
            tasks.append(functools.partial(self.replicas[component].run, place, self.share, (args, kwargs), shard))
        with _limit_blas(self.share):
            return add_results(*self.threads.run(tasks), of_gradients=self.task.gives_gradients)
