import numpy as np
import pytest

import autodiff as ad
from autodiff.runtime import pacing, pool


@pytest.mark.skipif(pool.available_threads() < 2, reason="needs two processors")
def test_it_keeps_to_the_quicker_way_and_notices_a_change(monkeypatch):
    clock, cost, pacer = [1.0], {True: 1.0, False: 2.0}, pacing.Pacer()
    monkeypatch.setattr(pacing, "perf_counter", lambda: clock[0])

    def call():
        threaded = pacer.threads() > 1
        clock[0] += cost[threaded]
        if pacer.started:
            pacer.stop()
        return threaded

    assert sum(call() for _ in range(500)) > 475
    cost[True] = 4.0
    assert sum([call() for _ in range(700)][200:]) < 25


@pytest.mark.skipif(pool.available_threads() < 2, reason="needs two processors")
def test_a_short_plan_tries_both_ways_and_gives_the_same_bits(monkeypatch):
    counts, threads = set(), pacing.Pacer.threads
    monkeypatch.setattr(pacing.Pacer, "threads", lambda pacer: counts.add(found := threads(pacer)) or found)
    fast, x = ad.jit(lambda x: np.sum(np.sin(x))), np.linspace(0, 1, 30_000)
    assert len({fast(x) for _ in range(20)}) == 1
    assert counts == {1, pool.thread_count()}
