"""What state, randomness and output cost under `jit`: microseconds of CPU for a warm call, plainly and compiled."""

import contextlib
import io
import itertools
import logging
import time
from collections.abc import Callable
from types import SimpleNamespace

import numpy as np

import autodiff as ad

Step = Callable[[], object]
DATA = np.random.default_rng(0).normal(size=(64, 16))
TARGET = DATA @ np.arange(16.0)


def loss(w: np.ndarray, data: np.ndarray = DATA) -> float:
    return np.mean((data @ w - TARGET) ** 2)


def no_effects() -> Step:
    w = np.zeros(16)
    return lambda: ad.value_and_grad(loss)(w)


def adam_with_dropout() -> Step:
    model = SimpleNamespace(w=np.zeros(16), m=np.zeros(16), v=np.zeros(16), t=0, losses=[])
    rng, log = np.random.default_rng(0), logging.getLogger("training")

    def step() -> None:
        value, slope = ad.value_and_grad(loss)(model.w, DATA * (rng.random(DATA.shape) > 0.1))
        model.t += 1
        model.m = 0.9 * model.m + 0.1 * slope
        model.v = 0.999 * model.v + 0.001 * slope**2
        model.w -= 0.01 * model.m / (1 - 0.9**model.t) / (np.sqrt(model.v / (1 - 0.999**model.t)) + 1e-8)
        model.losses.append(value)
        log.debug(f"step {model.t}: {value:.3f}")

    return step


def batches_and_print() -> Step:
    batches, w = itertools.cycle([DATA.copy(), DATA + 1]), np.zeros(16)

    def step() -> None:
        value, slope = ad.value_and_grad(loss)(w, next(batches))
        w[:] -= 0.01 * slope
        print(f"loss {value:.4f}")

    return step


def one_row_of_a_large_array() -> Step:
    rows, state = np.zeros((2000, 5000)), SimpleNamespace(x=np.ones(5000), at=0)

    def step() -> None:
        rows[state.at % 2000] = state.x
        state.x, state.at = 0.99 * state.x, state.at + 1

    return step


def noise_in_a_loop() -> Step:
    rng = np.random.default_rng(0)

    def path(rate: float) -> float:
        x = 1.0
        for _ in range(5000):
            x += -rate * x * 0.001 + 0.03 * rng.normal()
        return x * x

    return lambda: ad.grad(path)(0.5)


def microseconds(step: Step) -> float:
    calls, start = 0, time.process_time()
    while (spent := time.process_time() - start) < 0.3:
        for _ in range(calls // 4 + 1):
            step()
        calls += calls // 4 + 1
    return spent / calls * 1e6


def main() -> None:
    print(f"{'program':26} {'without jit':>12} {'jit':>10} {'first call':>12}")
    for build in (no_effects, adam_with_dropout, batches_and_print, one_row_of_a_large_array, noise_in_a_loop):
        with contextlib.redirect_stdout(io.StringIO()):
            fast, start = ad.jit(build()), time.process_time()
            fast()
            first = (time.process_time() - start) * 1e6
            plain, compiled = microseconds(build()), microseconds(fast)
        print(f"{build.__name__:26} {plain:12.1f} {compiled:10.1f} {first:12.0f}")


if __name__ == "__main__":
    main()
