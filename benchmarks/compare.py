"""Time value and gradient on every engine, side by side, each in a process of its own.

Each cell is the median time of a warm call and, in brackets, the first call with no disk cache and the growth of peak
memory. Every gradient is held against a finite difference first, and a wrong one gets no time.
"""

import argparse
import json
import os
import re
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import late_workloads
import more_workloads
import numpy
import unseen_workloads
import workloads

SUITES = {
    "main": workloads.WORKLOADS,
    "more": more_workloads.WORKLOADS,
    "late": late_workloads.WORKLOADS,
    "unseen": unseen_workloads.WORKLOADS,
}
PEERS = ("jax", "torch", "torch-compile", "autograd")
RACES = [("tape", ("torch", "autograd"), "warm"), ("jit", PEERS, "warm"), ("jit", ("jax",), "first")]


def python_fold(step, carry, xs):
    for x in xs:
        carry = step(carry, x)
    return carry


def on_jax(build):
    import jax

    jax.config.update("jax_enable_x64", True)
    f, x, data = build(jax.numpy, lambda step, carry, xs: jax.lax.scan(lambda c, x: (step(c, x), None), carry, xs)[0])
    both, data = jax.jit(jax.value_and_grad(f)), jax.device_put(data)
    return lambda x: jax.block_until_ready(both(x, *data)), jax.device_put(x)


def on_torch(build, compiled=False):
    import torch

    f, x, data = build(torch, python_fold)
    f, data = torch.compile(f) if compiled else f, [torch.as_tensor(item) for item in data]

    def call(x):
        value = f(x, *data)
        return value, torch.autograd.grad(value, x)[0]

    return call, torch.tensor(x, requires_grad=True)


def on_autograd(build):
    import autograd

    f, x, data = build(autograd.numpy, python_fold)
    both = autograd.value_and_grad(f)
    return lambda x: both(x, *data), x


def on_ours(build, compiled=False):
    import llvmlite.binding  # noqa: F401  (Imports stay off the clock, as the peers' do.)
    import scipy.linalg  # noqa: F401

    import autodiff

    f, x, data = build(numpy, python_fold)
    both = autodiff.jit(autodiff.value_and_grad(f)) if compiled else autodiff.value_and_grad(f)
    return lambda x: both(x, *data), x


ENGINES = {
    "tape": on_ours,
    "jit": lambda build: on_ours(build, compiled=True),
    "jax": on_jax,
    "torch": on_torch,
    "torch-compile": lambda build: on_torch(build, compiled=True),
    "autograd": on_autograd,
}


def agrees(workload, gradient, shift, dtype):
    """Whether `gradient`, taken at the start plus `shift`, matches a central difference in float64."""
    f, x, data = workload(numpy, python_fold)
    x, gradient = x + shift, numpy.asarray(gradient, float)
    along = numpy.random.default_rng(7).normal(size=x.shape)
    slope = (f(x + 1e-7 * along, *data) - f(x - 1e-7 * along, *data)) / 2e-7
    return abs(slope - numpy.sum(gradient * along)) <= (1e-4 if dtype == "float64" else 1e-2) * numpy.linalg.norm(
        gradient
    )


def peak_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def measure(engine, workload, dtype):
    def build(np, fold):
        f, x, data = workload(np, fold)
        return f, x.astype(dtype), [item.astype(dtype) if item.dtype.kind == "f" else item for item in data]

    call, x = ENGINES[engine](build)
    memory, started = peak_bytes(), time.perf_counter()
    call(x)
    first = time.perf_counter() - started
    points = [x + 1e-3, x + 2e-3]  # Not the traced point, and never the same point twice in a row.
    times, deadline = [], time.perf_counter() + 0.7
    while len(times) < 5 or time.perf_counter() < deadline:
        started = time.perf_counter()
        call(points[len(times) % 2])
        times.append(time.perf_counter() - started)
    result = {"warm": statistics.median(times), "first": first, "memory": peak_bytes() - memory}
    return result if agrees(workload, call(points[1])[1], 2e-3, dtype) else {"error": "wrong"}


def measure_apart(engine, name):
    if engine == "torch-compile" and name.startswith("loop-"):
        return {"error": "-"}  # It would unroll the loop and compile for many minutes.
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, *sys.argv, "--child", engine, name]
        done = subprocess.run(command, capture_output=True, text=True, env={**os.environ, "AUTODIFF_CACHE_DIR": cache})
    return (
        {"error": "raises", "detail": done.stderr[-400:]}
        if done.returncode
        else json.loads(done.stdout.splitlines()[-1])
    )


def cell(result):
    return (
        result.get("error") or f"{result['warm'] * 1e3:.3f} ms ({result['first']:.2f} s, {result['memory'] >> 20} MB)"
    )


def speedups(rows, ours, peers, key):
    """Per workload, the fastest peer's time over ours; 0 where ours gave no right answer."""
    ratios = {}
    for name, row in rows.items():
        times = [row[peer][key] for peer in peers if key in row.get(peer, {})]
        if times and ours in row:
            ratios[name] = min(times) / row[ours][key] if key in row[ours] else 0.0
    return ratios


def draw(rows, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 1 + 0.3 * len(rows)), layout="constrained")
    titles = "tape, against the faster of PyTorch and autograd", "jit, against the fastest peer"
    for axes, race, title in zip(figure.subplots(1, 2, sharey=True), RACES, titles):
        ratios = dict(reversed(speedups(rows, *race).items()))
        bars = axes.barh(list(ratios), [ratio - 1 for ratio in ratios.values()], left=1)
        axes.bar_label(bars, [f"{ratio:.1f}x" for ratio in ratios.values()], padding=2)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set(xscale="log", xlabel="times as fast", title=title, xlim=(0.3, 3 * max(ratios.values())))
        axes.minorticks_off()
        axes.xaxis.set_major_formatter("{x:g}")
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suite", choices=SUITES, default="main")
    parser.add_argument("--engines", default=",".join(ENGINES))
    parser.add_argument("--only", default="", help="a regular expression for the workloads' names")
    parser.add_argument("--scale", type=float, default=1, help="a multiple of the elements")
    parser.add_argument("--dtype", choices=["float64", "float32"], default="float64")
    parser.add_argument("--one-core", action="store_true")
    parser.add_argument("--json", type=Path)
    parser.add_argument("--chart", type=Path)
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    suite = SUITES[options.suite]
    if options.child:
        engine, name = options.child
        print(json.dumps(measure(engine, suite[name](options.scale), options.dtype)))
        return
    if options.one_core:
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    engines, rows = options.engines.split(","), {}
    print(" " * 20 + "".join(f"{engine:>31}" for engine in engines))
    for name in filter(re.compile(options.only).search, suite):
        rows[name] = {engine: measure_apart(engine, name) for engine in engines}
        print(f"{name:20}" + "".join(f"{cell(result):>31}" for result in rows[name].values()), flush=True)
    for ours, peers, key in RACES:
        if ratios := speedups(rows, ours, peers, key):
            mean = statistics.geometric_mean(ratios.values()) if all(ratios.values()) else 0.0
            worst, rivals = min(ratios, key=ratios.get), ", ".join(peer for peer in peers if peer in engines)
            print(
                f"{ours}, {key} call, over {rivals}: geometric mean {mean:.2f}x, worst {ratios[worst]:.2f}x ({worst})"
            )
    if options.json:
        options.json.write_text(json.dumps(rows, indent=1))
    if options.chart:
        draw(rows, options.chart)


if __name__ == "__main__":
    main()
