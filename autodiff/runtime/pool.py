"""How many threads compiled code may use, and the start of the workers behind them.

The workers are native threads that never touch Python (see `compiler.native.workers`). They start on first need, last
until the process ends, and start afresh in the child of a fork.
"""

import ctypes
import functools
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from autodiff.compiler.native.workers import MAX_THREADS
from autodiff.runtime.loader import pool_code
from autodiff.tensor import processors

_limit = ContextVar("thread_limit", default=MAX_THREADS)
_started = 1
_starting = threading.Lock()


def thread_count() -> int:
    """The number of threads, the caller included, that a parallel loop may use now. They are ready on return."""
    global _started
    count = min(_limit.get(), available_threads(), processors.Controller.limit)
    if count > _started:
        with _starting:
            # If the system refuses a thread, loops run on those that exist.
            while _grow()(count - 1):
                pass
            _started = max(_started, count)
    return count


@contextmanager
def limit(threads: int) -> Iterator[None]:
    """Within the block, plans run from this thread use at most this many threads."""
    token = _limit.set(max(1, min(threads, _limit.get())))
    try:
        yield
    finally:
        _limit.reset(token)


@functools.cache
def available_threads() -> int:
    """The processors that this process may use. Read once per process."""
    return min(processors.usable(), MAX_THREADS)


@functools.cache
def _grow() -> Callable[[int], bool]:
    # This kind of prototype keeps the GIL, which CPython expects of code that starts a thread.
    return ctypes.PYFUNCTYPE(ctypes.c_bool, ctypes.c_int64)(pool_code().address("pool.grow"))


def _forget_workers() -> None:
    global _started, _starting
    if _grow.cache_info().currsize:
        ctypes.PYFUNCTYPE(None)(pool_code().address("pool.forget"))()
    _started, _starting = 1, threading.Lock()
    available_threads.cache_clear()


if os.name == "posix":
    os.register_at_fork(after_in_child=_forget_workers)
