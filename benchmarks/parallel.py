"""What replicas gain and what a step costs: `python benchmarks/parallel.py [threads dask overhead memory]`.

Every replica has one thread. Alternatives are timed in turn, and each figure is a median.
"""

import os

os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"

import contextlib
import math
import statistics
import sys
import time

import numpy as np

import autodiff as ad
from autodiff.parallel import ParallelDevice, data_parallel

FEATURES, WIDTH = 32, 512


def logistic(w, x, y):
    z = x @ w
    return np.sum(np.logaddexp(0, z) - y * z)


def network(params, x, y):
    first, second, last = params
    return logistic(last, np.tanh(np.tanh(x @ first) @ second), y)


def load(seed, rows):
    rng = np.random.default_rng(seed)
    return rng.random((rows, FEATURES)) - 0.5, rng.integers(0, 2, rows).astype(float)


def start(loss):
    rng = np.random.default_rng(0)
    if loss is logistic:
        return rng.normal(size=FEATURES)
    return [rng.normal(size=shape) / math.sqrt(shape[0]) for shape in ((FEATURES, WIDTH), (WIDTH, WIDTH), (WIDTH,))]


def medians(runs, repeats):
    times = [[] for _ in runs]
    for _ in range(repeats + 1):
        for run, taken in zip(runs, times):
            began = time.perf_counter()
            run()
            taken.append(time.perf_counter() - began)
    return [statistics.median(taken[1:]) for taken in times]


def rows_for(loss, seconds, probe):
    """How many rows make a compiled step of one thread take `seconds`."""
    fast, arguments = ad.jit(ad.value_and_grad(loss)), (start(loss), *load(0, probe))
    return round(probe * seconds / medians([lambda: fast(*arguments)], 5)[0] / 2) * 2


def compare(label, loss, rows, one, two, repeats):
    point, halves = start(loss), [load(seed, rows // 2) for seed in range(2)]
    steps = [data_parallel(ad.value_and_grad(loss), device, halves) for device in (one, two)]
    alone, both = medians([lambda step=step: step(point) for step in steps], repeats)
    print(
        f"{label}, {loss.__name__}, {rows:,} rows: one replica {alone * 1e3:.0f} ms, two {both * 1e3:.0f} ms, "
        f"{alone / both:.2f}x"
    )


@contextlib.contextmanager
def local_client(workers=2):
    from distributed import Client, LocalCluster

    options = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(
            n_workers=workers, threads_per_worker=1, host="127.0.0.1", dashboard_address=None, scheduler_kwargs=options
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


def threads():
    for loss, probe in ((logistic, 500_000), (network, 1000)):
        compare("threads", loss, rows_for(loss, 0.05, probe), ParallelDevice(1), ParallelDevice(2), 40)


def dask():
    with local_client(1) as one, local_client(2) as two:
        compare("dask", network, rows_for(network, 1.0, 16_000), ParallelDevice(one), ParallelDevice(two), 11)


def ridge(w, scale):
    return scale * (w @ w)


def echo(w, scale):
    return scale, w


def step_and_bare(client, size, count, repeats):
    """The time of a step with next to no arithmetic, and of plain tasks that move the same bytes."""
    point, scales = np.random.default_rng(0).normal(size=size), [np.float64(at) for at in range(count)]
    step = data_parallel(ad.value_and_grad(ridge), ParallelDevice(client), scales)
    addresses = sorted(client.nthreads())
    resident = [client.scatter(x, workers=[addresses[at % 2]], hash=False) for at, x in enumerate(scales)]

    def bare():
        return client.gather([client.submit(echo, point, scale, pure=False) for scale in resident])

    return medians([lambda: step(point), bare], repeats)


def overhead():
    with local_client() as client:
        for size in (100, 10_000, 50_000, 70_000, 1_000_000):
            ours, bare = step_and_bare(client, size, 2, 40)
            print(
                f"overhead, {size:,} parameters: step {ours * 1e3:.1f} ms, bare {bare * 1e3:.1f} ms, {ours / bare:.2f}x"
            )


def memory():
    import psutil

    with local_client() as client:
        for rows in (10_000, 100_000, 1_000_000):
            shards = [client.submit(load, seed, rows) for seed in range(2)]
            step = data_parallel(ad.value_and_grad(logistic), ParallelDevice(client), shards)
            medians([lambda step=step: step(start(logistic))], 10)
            data, resident = 2 * rows * (FEATURES + 1) * 8, psutil.Process().memory_info().rss
            print(f"memory, {data / 1e6:.0f} MB of data: client and scheduler {resident / 1e6:.0f} MB")


if __name__ == "__main__":
    sections = {section.__name__: section for section in (threads, dask, overhead, memory)}
    for name in sys.argv[1:] or sections:
        sections[name]()
