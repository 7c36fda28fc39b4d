"""What the screen of decisions costs: CPU time of a gradient, on the tape and under `jit`.

    python benchmarks/decisions.py

Run it on two commits to compare them. The last programs are at special points, where the function is called again.
"""

import time
import warnings

import numpy as np

import autodiff as ad

rng = np.random.default_rng(0)
DATA, WEIGHTS, SHOCKS = rng.normal(size=(2000, 100)), rng.normal(size=(100, 50)) / 10, rng.normal(size=1000)


def arithmetic(x):
    for _ in range(300):
        x = np.sin(x) * 1.1 + 0.1
    return x


def branches(p):
    level = p[0]
    for shock in SHOCKS:
        level = p[1] * level + shock if level > 0 else p[2] * level + shock
    return level


def small_masks(x):
    for _ in range(100):
        x = np.where(x > 0, np.sin(x), np.maximum(x, -0.9) * 0.99)
    return x.sum()


def large_masks(w):
    z = DATA @ w
    return np.sum(np.where(z > 0, z, 0.1 * z) ** 2)


def newton(a):
    root = np.ones(len(a))
    while np.max(np.abs(root**3 - a)) > 1e-12:
        root = root - (root**3 - a) / (3 * root**2)
    return root.sum()


def diagonal(points):
    squares = np.sum((points[:, None] - points) ** 2, -1)
    return np.sum(1 / np.where(squares > 0, squares, np.inf))


def logistic(w):
    z = DATA @ w
    small = np.exp(-np.abs(z))
    return np.sum(np.log(np.where(z >= 0, 1, small) / (1 + small)))


PROGRAMS = {
    "one op": (np.sin, 0.3),
    "scalar arithmetic": (arithmetic, 0.3),
    "scalar branches": (branches, np.array([0.1, 0.9, 0.5])),
    "small masks": (small_masks, rng.normal(size=8)),
    "large masks": (large_masks, WEIGHTS),
    "converged loop": (newton, rng.uniform(1, 3, 1000)),
    "ties by construction": (diagonal, rng.normal(size=(200, 3))),
    "stable sigmoid": (logistic, WEIGHTS[:, 0].copy()),
    "stable sigmoid at 0": (logistic, np.zeros(100)),
}


def seconds(function, x):
    for _ in range(3):
        function(x)
    best = np.inf
    for _ in range(5):
        start, calls = time.process_time(), 0
        while (spent := time.process_time() - start) < 0.04:
            for _ in range(calls // 2 + 1):
                function(x)
            calls += calls // 2 + 1
        best = min(best, spent / calls)
    return best


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print(f"{'µs a gradient':24}{'tape':>10}{'jit':>10}")
    for name, (f, x) in PROGRAMS.items():
        print(f"{name:24}{1e6 * seconds(ad.grad(f), x):10.1f}{1e6 * seconds(ad.jit(ad.grad(f)), x):10.1f}")
