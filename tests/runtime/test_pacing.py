import pytest

from autodiff.runtime import pacing, pool


@pytest.mark.skipif(pool.available_threads() < 2, reason="needs two processors")
def test_it_keeps_to_the_quicker_way_and_notices_a_change(monkeypatch):
    clock, cost = [0.0], {True: 1.0, False: 2.0}
    monkeypatch.setattr(pacing, "perf_counter", lambda: clock[0])

    def call():
        threaded = pool.thread_count() > 1
        clock[0] += cost[threaded]
        return (threaded,)

    paced = pacing.Paced(call)
    assert sum(paced()[0] for _ in range(500)) > 475
    cost[True] = 4.0
    assert sum([paced()[0] for _ in range(700)][200:]) < 25
