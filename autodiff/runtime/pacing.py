"""Finds out whether threads help a plan that hands them short jobs.

They double its speed on cores that share a cache, and slow it down on cores that are far apart, busy or asleep. Results
do not depend on the number of threads, so the plan may try both now and then and keep to the quicker.
"""

from __future__ import annotations

from time import perf_counter

from autodiff.runtime import pool

CALLS_PER_SIDE, CALLS_BETWEEN_TRIALS, MOST_PATIENCE = 4, 80, 64


class Pacer:
    """A call starts with `threads()`, and ends with `stop()` if that set `started`.

    Threads that race on its counts can only make it choose badly.
    """

    def __init__(self) -> None:
        self.threaded = True
        self.until_trial = CALLS_PER_SIDE
        self.started: float | None = None
        self.seconds: list[float] = []  # of the trial so far: first the present way, and then the other

    def threads(self) -> int:
        if self.until_trial > 0:
            self.until_trial -= 1
            return pool.thread_count() if self.threaded else 1
        if (count := pool.thread_count()) > 1:
            self.started = perf_counter()
        return count if self.threaded == (len(self.seconds) < CALLS_PER_SIDE) else 1

    def stop(self) -> None:
        started, self.started, seconds = self.started, None, self.seconds
        if started is not None:
            seconds.append(perf_counter() - started)
        if len(seconds) >= 2 * CALLS_PER_SIDE:
            # The first call of a side finds its data in another core's cache.
            present, other = (sorted(seconds[at : at + CALLS_PER_SIDE])[1] + 1e-9 for at in (0, CALLS_PER_SIDE))
            self.seconds, self.threaded = [], self.threaded == (present <= other)
            self.until_trial = int(CALLS_BETWEEN_TRIALS * min(max(present / other, other / present), MOST_PATIENCE))
