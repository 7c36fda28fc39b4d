import ctypes
import functools
import multiprocessing
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from autodiff.runtime import loader, pool
from autodiff.tensor import processors

Task = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)


@pytest.fixture
def four_processors(monkeypatch):
    """Usually more threads than there are processors, which the pool must bear."""
    monkeypatch.setattr(pool, "available_threads", functools.cache(lambda: 4))


def parallel_for(task, count, context=None):
    prototype = ctypes.CFUNCTYPE(None, Task, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
    prototype(loader.pool_code().address("pool.parallel_for"))(Task(task), context, count, pool.thread_count())


def workers_that_meet(threads):
    """Only returns if this many tasks really run at the same time."""
    meeting, seen = threading.Barrier(threads, timeout=20), []
    parallel_for(lambda _, index, worker: (meeting.wait(), seen.append(worker)), threads)
    return sorted(seen)


def test_each_task_runs_once_while_several_threads_call(four_processors):
    code = loader.load("""
        define void @tally(ptr %counts, i64 %index, i64 %worker) {
          %at = getelementptr i64, ptr %counts, i64 %index
          atomicrmw add ptr %at, i64 1 monotonic
          ret void
        }""")

    def work(seed):
        for count in np.random.default_rng(seed).choice([0, 1, 2, 3, 7, 100, 3000], 1000):
            counts = np.zeros(count + 1, np.int64)
            parallel_for(code.address("tally"), count, counts.ctypes.data)
            assert (counts[:-1] == 1).all() and counts[-1] == 0

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(work, range(3)))


def test_workers_wake_from_sleep(four_processors):
    for _ in range(3):
        assert workers_that_meet(4) == [0, 1, 2, 3]
        time.sleep(0.05)


def test_a_limit_holds_within_its_block(four_processors):
    seen = set()
    assert pool.thread_count() == 4
    with pool.limit(2), pool.limit(3):
        assert workers_that_meet(2) == [0, 1]
        parallel_for(lambda _, index, worker: seen.add(worker), 2000)
    assert seen <= {0, 1}
    assert pool.thread_count() == 4


def test_a_task_may_start_a_loop(four_processors):
    seen = []
    parallel_for(lambda _, i, worker: parallel_for(lambda _, j, worker: seen.append(3 * i + j), 3), 5)
    assert sorted(seen) == [*range(15)]


@pytest.mark.skipif(os.name != "posix", reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_the_child_of_a_fork_gets_new_workers(four_processors):
    assert workers_that_meet(4) == [0, 1, 2, 3]
    child = multiprocessing.get_context("fork").Process(target=lambda: sys.exit(workers_that_meet(4) != [0, 1, 2, 3]))
    child.start()
    child.join(30)
    child.kill()
    assert child.exitcode == 0
    assert workers_that_meet(4) == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("setting", "count", "quota", "expected"),
    [
        *[(setting, 8, "max 100000", 3) for setting in ("64", "", "0", "many")],
        ("1", 8, "max 100000", 1),
        ("2,1", 8, "max 100000", 2),
        ("", 2, "max 100000", 2),
        ("", 8, "150000 100000", 2),
    ],
)
def test_affinity_quota_and_the_environment_cap_the_threads(monkeypatch, tmp_path, setting, count, quota, expected):
    (tmp_path / "cpu.max").write_text(quota)
    monkeypatch.setattr(processors, "CGROUPS", tmp_path)
    monkeypatch.setattr(os, "cpu_count", lambda: count)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 2, 5}, raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", setting)
    assert pool.available_threads.__wrapped__() == expected


@pytest.mark.parametrize(
    ("own", "folder", "quota", "expected"),
    [
        ("4:cpu,cpuacct:/docker/abc", "cpu", 200000, 2),
        ("4:cpu,cpuacct:/jobs/one", "cpu,cpuacct/jobs", 250000, 3),
        ("4:memory:/jobs", "cpu/jobs", 100000, 8),
        ("4:cpu:/", "cpu", -1, 8),
    ],
)
def test_a_quota_of_cgroup_version_1_caps_the_threads(monkeypatch, tmp_path, own, folder, quota, expected):
    (tmp_path / folder).mkdir(parents=True)
    (tmp_path / folder / "cpu.cfs_quota_us").write_text(f"{quota}\n")
    (tmp_path / folder / "cpu.cfs_period_us").write_text("100000\n")
    (tmp_path / "own").write_text(own)
    monkeypatch.setattr(processors, "CGROUPS", tmp_path)
    monkeypatch.setattr(processors, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(os, "cpu_count", lambda: 8)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert processors.usable() == expected


def test_threadpoolctl_limits_the_pool_even_before_it_is_loaded():
    source = """
import threadpoolctl, autodiff
autodiff.tensor.processors.usable = lambda: 4
with threadpoolctl.threadpool_limits(1):
    from autodiff.runtime import pool
    print(pool.thread_count())
print(pool.thread_count())"""
    assert subprocess.check_output([sys.executable, "-c", source], text=True, timeout=60).split() == ["1", "4"]


def test_a_process_exits_cleanly_while_workers_spin():
    source = "from autodiff.runtime import pool; pool.available_threads = lambda: 4; print(pool.thread_count())"
    done = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout, done.stderr) == (0, "4\n", "")
