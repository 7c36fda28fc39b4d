"""Work that is handed to a thread or a pool of threads. It is followed there, one task at a time.

    pool.submit(f, x)    becomes    pool.submit(Task(f), x), and then a wait for that task

A tensor and a recording have one writer at a time, so tasks do not overlap. A task that waits for its caller is let be.
"""

from __future__ import annotations

import contextvars
import functools
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, TypeVar

from autodiff.capture.observer import current
from autodiff.capture.origins import CONCURRENT
from autodiff.capture.resolver import OVERRIDES_BY_PACKAGE, Run, Transparent, report, resolve
from autodiff.tape.borrowed import before_write
from autodiff.tensor.signatures import Function
from gradients.traced import Array

if TYPE_CHECKING:
    from multiprocessing.pool import AsyncResult, ThreadPool

T = TypeVar("T")

_PATIENCE = 0.05  # Seconds between looks at whether a task is waiting for something itself.


class Task:
    """`function`, followed in whichever thread calls this, and in the context of the thread that made it."""

    def __init__(self, function: Run) -> None:
        self.function, self.context = function, contextvars.copy_context()
        self.turn, self.done = threading.RLock(), threading.Event()
        self.thread: int | None = None

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        with self.turn:
            self.thread = threading.get_ident()
            try:
                return self.context.copy().run(lambda: resolve(self.function)(*args, **kwargs))
            finally:
                self.done.set()

    def wait(self) -> None:
        while not self.done.wait(_PATIENCE):
            frame = sys._current_frames().get(self.thread or 0)
            if frame is None or frame.f_code.co_filename == threading.__file__:
                return


def _finished(function: Run, *args: object, **kwargs: object) -> Run:
    """Call `function` here and now, and give what repeats its outcome. A tracer belongs to one thread."""
    try:
        result = resolve(function)(*args, **kwargs)
    except Exception as error:
        return functools.partial(_raise, error)
    return lambda: result


def _raise(error: Exception) -> None:
    raise error


def _started(start: Callable[[Run], object], function: Run, /, *args: object, **kwargs: object) -> Array:
    """`start(task)` hands a task without arguments to another thread."""
    if current.get() is not None:
        return start(_finished(function, *args, **kwargs))
    task = Task(function)
    handle = start(functools.partial(task, *args, **kwargs))
    task.wait()
    return handle


def _executor_map(pool: Array, function: Run, *iterables: Iterable[object], **options: object) -> Iterator[object]:
    futures = [_started(pool.submit, function, *items) for items in resolve(zip)(*iterables)]
    return (future.result() for future in futures)


def _apply_async(
    pool: ThreadPool,
    func: Run,
    args: Iterable[object] = (),
    kwds: dict[str, object] | None = None,
    *later: Run,
    **named: Run,
) -> AsyncResult[object]:
    return _started(lambda task: pool.apply_async(task, (), {}, *later, **named), func, *args, **kwds or {})


def _starmap(pool: ThreadPool, func: Run, iterable: Iterable[object], chunksize: int | None = None) -> list[object]:
    return [handle.get() for handle in [_apply_async(pool, func, items) for items in resolve(list)(iterable)]]


def _map(pool: ThreadPool, func: Run, iterable: Iterable[object], chunksize: int | None = None) -> list[object]:
    return _starmap(pool, func, resolve(zip)(iterable))


def _start_thread(thread: Array) -> None:
    def start(task: Run) -> None:
        thread.run = task
        threading.Thread.start(thread)

    if type(thread).run is not threading.Thread.run:
        _started(start, thread.run)
    elif thread._target is None:
        threading.Thread.start(thread)
    else:
        _started(start, thread._target, *thread._args, **thread._kwargs)


_METHODS: dict[tuple[str, str, str], Run] = {
    ("concurrent.futures.thread", "ThreadPoolExecutor", "submit"): lambda pool, /, *args, **kwargs: _started(
        pool.submit, *args, **kwargs
    ),
    ("concurrent.futures.thread", "ThreadPoolExecutor", "map"): _executor_map,
    ("multiprocessing.pool", "ThreadPool", "apply"): lambda *args, **kwargs: _apply_async(*args, **kwargs).get(),
    ("multiprocessing.pool", "ThreadPool", "apply_async"): _apply_async,
    ("multiprocessing.pool", "ThreadPool", "map"): _map,
    ("multiprocessing.pool", "ThreadPool", "imap"): lambda *args, **kwargs: iter(_map(*args, **kwargs)),
    ("multiprocessing.pool", "ThreadPool", "imap_unordered"): lambda *args, **kwargs: iter(_map(*args, **kwargs)),
    ("multiprocessing.pool", "ThreadPool", "starmap"): _starmap,
    ("threading", "Thread", "start"): _start_thread,
}


class _Done:
    """A future whose task has been run in place."""

    def __init__(self, outcome: Run) -> None:
        self._outcome = outcome

    def result(self, timeout: float | None = None) -> object:
        return self._outcome()


class _InPlace:
    """What a tracer has for a pool of threads. Its tasks run one after the other, and compile like any other calls."""

    def __enter__(self) -> _InPlace:
        return self

    def __exit__(self, *exception: object) -> None:
        pass

    def shutdown(self, *args: object, **kwargs: object) -> None:
        pass

    def submit(self, function: Run, /, *args: object, **kwargs: object) -> _Done:
        return _Done(_finished(function, *args, **kwargs))

    def map(self, function: Run, *iterables: Iterable[object], **options: object) -> Iterator[object]:
        return iter([resolve(function)(*items) for items in resolve(zip)(*iterables)])


def _in_trace(function: Function) -> Run | None:
    futures = sys.modules.get("concurrent.futures.thread")
    owner: object = getattr(function, "__self__", None)
    if futures is None:
        return None
    if function is futures.ThreadPoolExecutor:
        return Transparent(
            lambda *args, **kwargs: (
                _InPlace()
                if len(args) < 3 and not kwargs.get("initializer")
                else report(function, function, *args, **kwargs)
            )
        )
    if type(owner) is futures.ThreadPoolExecutor and function.__name__ in ("submit", "map"):
        return None if getattr(owner, "_initializer", None) else Transparent(getattr(_InPlace(), function.__name__))
    if function is sys.modules["concurrent.futures"].as_completed:
        return Transparent(lambda done, timeout=None: iter(list(done)))
    return None


def _concurrent(function: Function) -> Run:
    observer = current.get()
    if observer is not None and observer.defers_text and (run := _in_trace(function)) is not None:
        return run
    before_write()  # What else runs in another thread or task is not followed, and may write to any array.
    owner, name = getattr(function, "__self__", None), getattr(function, "__name__", "")
    for base in type(owner).__mro__:
        if (method := _METHODS.get((base.__module__, base.__name__, name))) is not None:
            return functools.partial(method, owner)
    return function


OVERRIDES_BY_PACKAGE.update(dict.fromkeys(CONCURRENT, _concurrent))
