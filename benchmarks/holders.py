"""What it costs to differentiate a model that keeps its numbers in old arrays, masked arrays, pandas, xarray or pint.

python benchmarks/holders.py
"""

import contextlib
import importlib
import io
import time
from collections.abc import Callable

import numpy as np

import autodiff as ad

Loss = Callable[[np.ndarray], float]


def old_array(data: np.ndarray) -> Loss:
    levels = np.zeros_like(data)
    later = levels[1:]

    def loss(x: np.ndarray) -> float:
        levels[:] = np.exp(x[0] * data)
        return np.sum((later - x[1]) ** 2)

    return loss


def masked(data: np.ndarray) -> Loss:
    seen = np.ma.masked_less(data, 0.1)
    return lambda x: ((x[0] * seen - x[1]) ** 2).mean()


def column(data: np.ndarray) -> Loss:
    table = importlib.import_module("pandas").DataFrame({"rain": data, "flow": data**2})
    return lambda x: np.sum((x[0] * table["rain"].to_numpy() - x[1]) ** 2)


def series(data: np.ndarray) -> Loss:
    table = importlib.import_module("pandas").DataFrame({"rain": data, "flow": data**2})
    return lambda x: ((x[0] * table.rain + x[1] - table.flow) ** 2).mean()


def labelled(data: np.ndarray) -> Loss:
    grid = importlib.import_module("xarray").DataArray(data.reshape(10, -1), dims=("y", "x"))
    return lambda x: float(((x[0] * grid - x[1] * grid.mean("x")) ** 2).mean())


def units(data: np.ndarray) -> Loss:
    registry = importlib.import_module("pint").UnitRegistry()
    lengths = data * registry.km
    return lambda x: np.sum((x[0] * lengths - x[1] * registry.m).to("km").magnitude ** 2)


def seconds(f: Callable[[np.ndarray], object], x: np.ndarray, repeats: int) -> float:
    times = []
    for _ in range(repeats):
        start = time.process_time()
        f(x)
        times.append(time.process_time() - start)
    return min(times)


def main() -> None:
    x = np.array([0.7, 0.2])
    ad.jit(ad.grad(np.sum))(x)  # The compiler is loaded once, for all.
    print(f"{'holder':10}{'entries':>9}{'plain µs':>10}{'tape µs':>10}{'jit µs':>10}{'first s':>9}  compiled")
    for build in (old_array, masked, column, series, labelled, units):
        for size in (100, 100_000):
            loss = build(np.random.default_rng(0).random(size))
            tape = ad.value_and_grad(loss)
            fast = ad.jit(tape)
            first = seconds(fast, x, 1)
            warm = "".join(f"{1e6 * seconds(f, x, 8):10.0f}" for f in (loss, tape, fast))
            with contextlib.redirect_stdout(io.StringIO()):
                compiled = fast.explain(x).compiled
            print(f"{build.__name__:10}{size:9}{warm}{first:9.2f}  {compiled}", flush=True)


if __name__ == "__main__":
    main()
