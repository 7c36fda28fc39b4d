"""A function as one thread or worker process holds it: compiled once for each shape of shard."""

from __future__ import annotations

import threading
from typing import Any

from autodiff.parallel.errors import call_at
from autodiff.parallel.shards import as_arguments
from autodiff.parallel.summing import ShardTask
from autodiff.runtime import pool
from autodiff.tensor.trees import flatten
from autodiff.transforms.jit import Jitted, jit

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Replica:
    def __init__(self, task: ShardTask) -> None:
        self.task, function = task, task.function
        self.function = function.function if isinstance(function, Jitted) else function
        self.compiled = task.compiled or isinstance(function, Jitted)
        # One `jit` would take many shapes of shard for a function that never settles, and give up on it.
        self._by_shapes: dict[Any, Jitted] = {}
        self._first_call = threading.Lock()

    def run(self, place: str, threads: int, arguments: Arguments, shard: object) -> Any:
        """The term of the sum for `arguments` and `shard`, on at most `threads` threads."""
        with pool.limit(threads):
            return self.task.term(call_at(place, self._call, *arguments, as_arguments(shard)), shard)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any], shard: tuple[Any, ...]) -> Any:
        if not self.compiled:
            return self.function(*args, *shard, **kwargs)
        shapes = tuple([getattr(x, "shape", None) for x in flatten(shard)[0]])
        # Without the lock, a worker's other threads would use the tape meanwhile, which rounds another way.
        with self._first_call:
            if shapes not in self._by_shapes:
                fast = jit(self.function)
                result = fast(*args, *shard, **kwargs)
                self._by_shapes[shapes] = fast
                return result
        return self._by_shapes[shapes](*args, *shard, **kwargs)
