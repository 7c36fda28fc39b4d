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
from pathlib import Path

from autodiff.compiler.native.workers import MAX_THREADS
from autodiff.runtime.loader import pool_code

_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")
_limit = ContextVar("thread_limit", default=MAX_THREADS)
_started = 1
_starting = threading.Lock()


def thread_count() -> int:
    """The number of threads, the caller included, that a parallel loop may use now. They are ready on return."""
    global _started
    count = min(_limit.get(), available_threads())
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
    """The processors that this process may use, or `OMP_NUM_THREADS` if that is less. Read once per process."""
    # Frames have room for `cpu_count` threads, which PYTHON_CPU_COUNT can set below the affinity.
    processors = min(os.cpu_count() or 1, _quota())
    if hasattr(os, "sched_getaffinity"):
        processors = min(processors, len(os.sched_getaffinity(0)))
    # OpenMP's variable is a list, with the outermost level first.
    setting = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    requested = int(setting) if setting.isdecimal() else 0
    return min(processors, requested or processors, MAX_THREADS)


def _quota() -> int:
    """The processors' worth of time that a container may use. More threads would spin it away and be paused."""
    try:
        allowed, period = map(int, _CPU_QUOTA.read_text().split())
    except (OSError, ValueError):  # no such file, or "max"
        return MAX_THREADS
    return -(-allowed // period)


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
