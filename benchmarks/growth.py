"""The cost of a gradient over that of the plain call, as a job grows. The ratio should not grow with it.

    python benchmarks/growth.py [part of a name]

Times are CPU seconds on one thread. Memory is the peak of NumPy's arrays, over the size of the argument and result.
"""

import sys
import time
import tracemalloc

import numpy as np
import threadpoolctl
from scipy import linalg, ndimage
from scipy.spatial import distance

import autodiff as ad

rng = np.random.default_rng(0)


def distances(function, metric, **options):
    def make(columns):
        weights = {"w": rng.uniform(1, 2, columns)} if metric not in ("cosine", "mahalanobis") else {}
        others = [rng.normal(size=(500, columns))] * (function is distance.cdist)
        return lambda x: function(x, *others, metric, **weights, **options), rng.normal(size=(500, columns))

    return make, (4, 16, 64)


def filtered(function, shape, sizes):
    return lambda size: (lambda x: function(x, size), rng.normal(size=shape)), sizes


def banded(width):
    band = rng.uniform(-1, 1, (width, 4000))
    band[0] = 3 * width
    return lambda x: linalg.cholesky_banded(x, lower=True), band


def tridiagonal(size):
    off = np.full(size - 1, -1.0)
    return lambda d: linalg.eigh_tridiagonal(d, off, select="i", select_range=(0, 2))[1], rng.uniform(2, 3, size)


JOBS = {
    **{
        f"{function.__name__} {metric}, by columns": distances(function, metric)
        for function in (distance.cdist, distance.pdist)
        for metric in ("euclidean", "mahalanobis", "cosine", "cityblock", "chebyshev", "canberra")
    },
    "cdist minkowski, by columns": distances(distance.cdist, "minkowski", p=3),
    "median_filter of a signal, by window": filtered(ndimage.median_filter, 50_000, (21, 101, 501)),
    "median_filter of an image, by window": filtered(ndimage.median_filter, (200, 200), (5, 9, 17)),
    "maximum_filter of an image, by window": filtered(ndimage.maximum_filter, (200, 200), (17, 35, 71)),
    "cholesky_banded, by width": (banded, (8, 32, 128)),
    "eigh_tridiagonal, by length": (tridiagonal, (500, 2000, 8000)),
}


def seconds(f, x):
    best = np.inf
    for _ in range(3):
        start = time.process_time()
        f(x)
        best = min(best, time.process_time() - start)
    return best


def measure(f, x):
    gradient = ad.grad(lambda x: np.sum(f(x) ** 2))
    plain, tape = seconds(f, x), seconds(gradient, x)
    tracemalloc.start()
    gradient(x)
    peak = tracemalloc.get_traced_memory()[1] / (x.nbytes + f(x).nbytes)
    tracemalloc.stop()
    return f"{tape / plain:6.1f} {seconds(ad.jit(gradient), x) / plain:6.1f} {peak:5.0f}"


if __name__ == "__main__":
    print(f"{'':38}", *["|  size   tape    jit   mem"] * 3)
    with threadpoolctl.threadpool_limits(1):
        for name, (make, sizes) in JOBS.items():
            if all(part in name for part in sys.argv[1:]):
                print(f"{name:38}", *[f"| {size:5} {measure(*make(size))}" for size in sizes], flush=True)
