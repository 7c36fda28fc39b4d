"""`data_parallel`: the sum of a function over shards, each of which stays where it was put."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from autodiff import capture
from autodiff.parallel.device import ParallelDevice
from autodiff.parallel.errors import DeviceError, call_at
from autodiff.parallel.shards import as_arguments, list_shards
from autodiff.parallel.summing import ShardTask, add_results
from autodiff.parallel.threads import Threads
from autodiff.tensor import escapes
from autodiff.tensor.parameters import flatten
from autodiff.tensor.tracebacks import without_our_frames
from autodiff.trace import active
from autodiff.trace.guards.checks import Declined
from gradients import UnsupportedError
from gradients.traced import may_vary

R = TypeVar("R")


class DataParallel:
    """See `data_parallel`."""

    def __init__(self, task: ShardTask, device: ParallelDevice, shards: object) -> None:
        function = task.function
        if not callable(function) or not isinstance(device, ParallelDevice):
            raise DeviceError(
                f"data_parallel was given a {type(function).__name__} and a {type(device).__name__}.",
                "write data_parallel(ad.value_and_grad(loss), ad.ParallelDevice(n), shards).",
            )
        self.task, self.function, self.device = task, function, device
        self.placed = device.backend.place(task, list_shards(device, shards))

    @without_our_frames
    def __call__(self, *args: object, **kwargs: object) -> Any:
        if active.get() is not None:  # jit then runs its function uncompiled, and comes here again.
            raise Declined("calls data_parallel, whose replicas are compiled already")
        if escapes.raised.get() is not None and isinstance(self.device.backend, Threads):
            # A tape may follow the arguments or the function's closure, and it belongs to this thread.
            terms = [
                self.task.term(
                    call_at(f"shard {at}", capture.call, self.function, *args, *as_arguments(x), **kwargs), x
                )
                for at, x in enumerate(self.placed.shards)
            ]
            return self.task.finish(add_results(*terms, of_gradients=self.task.gives_gradients))
        if any(map(may_vary, flatten((args, kwargs))[0])):
            raise UnsupportedError(
                "A value being differentiated was passed to data_parallel on a cluster, where no tape can follow it.",
                "differentiate inside: data_parallel(ad.grad(loss), device, shards).",
            )
        return self.task.finish(self.placed.step(args, kwargs))


def data_parallel(
    function: Callable[..., R], device: ParallelDevice, shards: object, compile: bool = True, average: bool = False
) -> Callable[..., R]:
    """Put shards on a device, where they stay, and sum a function over them.

    Args:
        function: Usually `value_and_grad(loss)` or `hvp(loss)`, where `loss` is a sum over one shard's rows.
        device: The threads or workers.
        shards: A list in which each item is an array, a Dask future or delayed value, or a tuple of these. Or the
            whole data: a NumPy or Dask array, or a tuple of them, to be cut by rows.
        compile: Whether each replica runs `function` under `jit`.
        average: Give the mean over the shards, weighted by their rows, so that `loss` can be a mean over its rows.

    Returns:
        The function of `*args` that gives the sum of `function(*args, *shard)` over the shards, leaf by leaf.
    """
    return DataParallel(ShardTask(function, compile, average), device, shards)
