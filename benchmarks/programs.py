"""Time the unmodified programs of the tests: the plain value, against value and gradient on the tape and compiled.

Each figure is the mean over 20 points that the function has not seen, so tracing again counts.
"""

import runpy
import statistics
import time
from pathlib import Path

import numpy as np

import autodiff as ad
from autodiff.tensor.trees import flatten

PROGRAMS = Path(__file__).parent.parent / "tests" / "programs" / "cases"


def mean_time(f, start):
    for seed in range(5):
        f(start(seed))
    points = [start(seed) for seed in range(5, 25)]
    started = time.perf_counter()
    for point in points:
        f(point)
    return (time.perf_counter() - started) / len(points)


def measure(path):
    module = runpy.run_path(str(path))
    f, start = module["objective"], module["start"]
    tape = ad.value_and_grad(f)
    fast = ad.jit(tape)
    times = [mean_time(engine, start) for engine in (f, tape, fast)]
    got, wanted = (np.concatenate([np.ravel(g) for g in flatten(engine(start(25)))[0]]) for engine in (fast, tape))
    np.testing.assert_allclose(got, wanted, rtol=1e-6, atol=1e-9 * np.max(np.abs(wanted)))
    plan = fast.explain(start(25))
    return *times, plan.compiled and plan.traces <= 3


def main():
    rows = []
    print(f"{'ms':22}{'value':>10}{'tape':>10}{'jit':>10}")
    for path in sorted(PROGRAMS.glob("*.py")):
        rows.append(row := measure(path))
        print(f"{path.stem:22}" + "".join(f"{t * 1e3:10.3f}" for t in row[:3]), "" if row[3] else " not compiled")
    gain = statistics.geometric_mean(value / jit for value, _, jit, _ in rows)
    worst = max(jit / tape for _, tape, jit, _ in rows)
    print(f"{sum(row[3] for row in rows)} of {len(rows)} compiled; {gain:.1f}x the plain value's speed; ", end="")
    print(f"at worst {worst:.2f}x the tape's time")


if __name__ == "__main__":
    main()
