"""Time and memory of the gradient of a long loop, with and without checkpoints. Each case has its own process.

python benchmarks/checkpoints.py
"""

import resource
import sys
import time
from multiprocessing import get_context

import numpy as np

import autodiff as ad

CASES = [  # How, entries of the state, steps.
    ("eager", 50_000, 1600),
    ("checkpoint", 50_000, 1600),
    ("jit", 2**17, 20),
    ("jit", 2**17, 100),
    ("jit", 2**17, 10_000),
]
BLOCK = 40


def advance(u, rate, steps):
    for _ in range(steps):
        u = u + rate * (u - u * u)
    return u


def measure(how, size, steps):
    start = np.linspace(0.1, 0.9, size)

    def total(rate):
        u = start * (1 + rate)
        if how != "checkpoint":
            return np.sum(advance(u, rate, steps))
        for _ in range(steps // BLOCK):
            u = ad.checkpoint(advance)(u, rate, BLOCK)
        return np.sum(u)

    gradient, times = ad.jit(ad.grad(total)) if how == "jit" else ad.grad(total), []
    while len(times) < 3 or sum(times) < 1:
        started = time.perf_counter()
        gradient(1e-4)
        times.append(time.perf_counter() - started)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return f"| {how} | {start.nbytes / 1e6:.1f} MB | {steps:,} | {min(times) / steps * 1e6:.0f} µs | {peak:,.0f} MB |"


if __name__ == "__main__":
    print("| How | State | Steps | Time a step | Peak of the process |\n|---|---|---|---|---|")
    for case in CASES:
        with get_context("spawn").Pool(1) as pool:
            print(pool.apply(measure, case), flush=True)
