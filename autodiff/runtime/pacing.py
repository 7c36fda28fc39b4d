"""Finds out whether threads help a plan that hands them many short jobs.

They double its speed on cores that share a cache, and slow it down on cores that are far apart or busy. Results do
not depend on the number of threads, so the plan may try both now and then and keep to the quicker.
"""

from __future__ import annotations

from collections.abc import Callable
from time import perf_counter
from typing import Any

from autodiff.runtime import pool

CALLS_PER_TRIAL, CALLS_BETWEEN_TRIALS = 3, 60


class Paced:
    """Wraps a plan's call. Threads that race on its counts can only make it choose badly."""

    def __init__(self, call: Callable[..., Any]) -> None:
        self.call = call
        self.threaded = True
        self.seconds = {True: 0.0, False: 0.0}  # a running mean for each way
        self.until_trial = 2 * CALLS_PER_TRIAL

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        threaded, start = self.threaded != (self.until_trial <= 0), perf_counter()
        if threaded:
            result = self.call(*inputs, **options)
        else:
            with pool.limit(1):
                result = self.call(*inputs, **options)
        if type(result) is tuple:
            self._record(threaded, perf_counter() - start)
        return result

    def _record(self, threaded: bool, seconds: float) -> None:
        # The first call of a trial finds its data in another core's cache, so it soon stops counting.
        self.seconds[threaded] += 0.6 * (seconds - self.seconds[threaded])
        self.until_trial -= 1
        if self.until_trial <= -CALLS_PER_TRIAL:
            quicker, slower = sorted(self.seconds.values())
            self.threaded = self.seconds[True] == quicker
            self.until_trial = int(CALLS_BETWEEN_TRIALS * min(slower / max(quicker, 1e-9), 16))
