"""Jacobians, Hessians, Hessian-vector products and per-example gradients, beside JAX, PyTorch and CasADi.

    python benchmarks/derivatives.py [dense] [sparse] [--engines a,b] [--only TEXT] [--seconds S]

Each engine runs each case in a process of its own, with an empty cache, in float64. A cell has the median time of a
call, and in brackets the time from the plain function to the first result; imports are not counted. Every result is
checked against differences. A peer is timed with each of its ways to do the job, and the fastest counts.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial

import numpy as np

ENGINES = {"dense": ["jit", "jax", "tape", "torch"], "sparse": ["jit", "casadi-sx", "casadi-mx", "tape"]}
RIVALS = {"dense": {"jit": ["jax"], "tape": ["torch"]}, "sparse": {"jit": ["casadi-sx", "casadi-mx"]}}


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


# A problem is `problem(xp, convert, size) -> (function, point)`, for any module `xp` like NumPy.


def peaks(xp, convert, size):
    count, points = size
    t, data = convert(np.linspace(0, 1, points)[:, None]), convert(normal(points))

    def residuals(p):
        height, centre, width = p[:count], p[count : 2 * count], p[2 * count :]
        return (height * xp.exp(-(((t - centre) / width) ** 2))).sum(1) - data

    return residuals, np.r_[np.ones(count), np.linspace(0, 1, count), np.full(count, 0.3)]


def layers(xp, convert, size):
    first, second = (convert(normal(size, size, seed=seed) / size**0.5) for seed in (1, 2))
    return lambda x: xp.tanh(second @ xp.tanh(first @ x)), normal(size)


def burgers(xp, convert, size):
    def rates(u):
        left, right = xp.roll(u, 1, 0), xp.roll(u, -1, 0)
        return 0.1 * (left - 2 * u + right) - 0.5 * u * (right - left)

    return rates, normal(size)


def rosenbrock(xp, convert, size):
    return lambda x: xp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2), normal(size) / 2


def logistic(xp, convert, size):
    features, labels = convert(normal(*size) / size[1] ** 0.5), convert(np.sign(normal(size[0], seed=1)))
    return lambda w: xp.sum(xp.log1p(xp.exp(-labels * (features @ w)))), normal(size[1])


def particles(xp, convert, size):
    def energy(flat):
        x = flat.reshape(size, 3)
        return xp.sum(1 / xp.sqrt(0.1 + ((x[:, None] - x[None]) ** 2).sum(2)))

    return energy, normal(3 * size)


def regression(xp, convert, size):
    batch, width = size
    return lambda w, x, y: xp.log1p(xp.exp(-y * (x @ w))), (
        [normal(width) / width],
        normal(batch, width),
        normal(batch),
    )


def network(xp, convert, size):
    batch, width, hidden = size

    def loss(first, bias, second, x, y):
        return (xp.tanh(x @ first + bias) @ second - y) ** 2

    weights = [normal(width, hidden) / width**0.5, normal(hidden), normal(hidden, seed=1)]
    return loss, (weights, normal(batch, width), normal(batch))


def brusselator(xp, convert, size):
    def laplacian(w):
        return xp.roll(w, 1, 0) + xp.roll(w, -1, 0) + xp.roll(w, 1, 1) + xp.roll(w, -1, 1) - 4 * w

    def rates(y):
        u, v = y[: size**2].reshape((size, size)), y[size**2 :].reshape((size, size))
        du, dv = 1 + u * u * v - 4.4 * u + 10 * laplacian(u), 3.4 * u - u * u * v + 10 * laplacian(v)
        return xp.concatenate([du.reshape((size**2, 1)), dv.reshape((size**2, 1))])

    return rates, 1 + normal(2 * size**2) / 4


CASES = {
    f"{task} {problem.__name__} {'x'.join(map(str, np.atleast_1d(size)))}": (task, problem, size)
    for task, problem, *sizes in [
        ("jacobian", peaks, (2, 50), (10, 10_000)),
        ("jacobian", layers, 10, 400),
        ("jacobian", burgers, 16, 1000),
        ("hessian", rosenbrock, 10, 1000),
        ("hessian", logistic, (100, 5), (5000, 100)),
        ("hessian", particles, 5, 60),
        ("hvp", rosenbrock, 10, 1_000_000),
        ("hvp", logistic, (100, 5), (20_000, 100)),
        ("hvp", particles, 5, 500),
        ("per-example", regression, (32, 8), (10_000, 100)),
        ("per-example", network, (16, 4, 8), (256, 64, 64)),
        ("sparse-jacobian", brusselator, 100),
        ("sparse-hessian", rosenbrock, 100_000),
    ]
    for size in sizes
}


def per_example(vmap, grad, f, count):
    return vmap(grad(f, tuple(range(count))), (None,) * count + (0, 0))


# An engine gives `(xp, convert, ways, finish)`. `ways(task, f, count)` are the functions that do the task.


def ours(compiled):
    import autodiff as ad
    import autodiff.transforms.sparse

    wrap = ad.jit if compiled else lambda f: f
    tasks = {"jacobian": ad.jacobian, "hessian": ad.hessian, "hvp": ad.hvp}
    tasks |= {f"sparse-{name}": partial(tasks[name], sparse=True) for name in ("jacobian", "hessian")}

    def ways(task, f, count):
        yield wrap(tasks[task](f) if task in tasks else per_example(ad.vmap, ad.grad, f, count))

    return np, np.asarray, ways, lambda result: result


def functional_ways(library, task, f, count):
    """JAX and `torch.func` have the same names."""
    if task == "jacobian":
        return [library.jacfwd(f), library.jacrev(f)]
    if task == "hessian":
        return [library.hessian(f), library.jacrev(library.grad(f))]
    if task == "hvp":
        slope = library.grad(f)
        return [lambda x, v: library.jvp(slope, (x,), (v,))[1], lambda x, v: library.vjp(slope, x)[1](v)[0]]
    return [per_example(library.vmap, library.grad, f, count)]


def with_jax():
    import jax

    def finish(result):
        return [x.block_until_ready() for x in result] if type(result) is tuple else result.block_until_ready()

    jax.config.update("jax_enable_x64", True)
    return jax.numpy, jax.numpy.asarray, lambda *task: map(jax.jit, functional_ways(jax, *task)), finish


def with_torch():
    import torch

    return torch, torch.from_numpy, partial(functional_ways, torch.func), lambda result: result


def with_casadi(kind):
    """It is called through its buffer interface, which converts and allocates nothing."""
    import casadi
    from scipy import sparse

    class Module:
        sum = staticmethod(casadi.sum1)

        def concatenate(parts):
            return casadi.vertcat(*parts)

        def roll(w, shift, axis):
            axis = 1 - axis  # CasADi reshapes by columns.
            order = np.roll(np.arange(w.shape[axis]), shift).tolist()
            return w[:, order] if axis else w[order, :]

    def ways(task, f, count):
        made = []

        def call(x):
            if not made:
                symbol = getattr(casadi, kind).sym("x", len(x))
                y = f(symbol)
                matrix = casadi.jacobian(y, symbol) if task == "sparse-jacobian" else casadi.hessian(y, symbol)[0]
                function, pattern = casadi.Function("derivative", [symbol], [matrix]), matrix.sparsity()
                result = sparse.csc_array((np.zeros(pattern.nnz()), pattern.row(), pattern.colind()), matrix.shape)
                made.extend([*function.buffer(), result, function])
                made[0].set_res(0, result.data.data)
            made[0].set_arg(0, x.data)
            made[1]()
            return made[2]

        yield call

    return Module, np.asarray, ways, lambda result: result


LOADERS = {
    "jit": partial(ours, True),
    "tape": partial(ours, False),
    "jax": with_jax,
    "torch": with_torch,
    "casadi-sx": partial(with_casadi, "SX"),
    "casadi-mx": partial(with_casadi, "MX"),
}


def agrees(task, f, args, result):
    """Whether `result` matches differences of the plain `f` along one direction."""
    x, step = args[0], 1e-4
    v = args[1] if task == "hvp" else normal(*x.shape, seed=3)
    v, scale = v / np.abs(v).max(), np.abs(v).max()
    if task == "per-example":
        rest = [*args[1:-2], args[-2][-1], args[-1][-1]]
        found, expected = np.sum(np.asarray(result[0])[-1] * v), f(x + step * v, *rest) - f(x - step * v, *rest)
        return np.isclose(found, expected / (2 * step), rtol=1e-4)
    result = result if task.startswith("sparse") else np.asarray(result)
    product = result / scale if task == "hvp" else result @ v
    if task.endswith("jacobian"):
        return np.allclose(product, np.ravel(f(x + step * v) - f(x - step * v)) / (2 * step), rtol=1e-4, atol=1e-5)
    return np.isclose(product @ v, (f(x + step * v) - 2 * f(x) + f(x - step * v)) / step**2, rtol=1e-3)


def measure(engine, name, seconds):
    task, problem, size = CASES[name]
    xp, convert, ways, finish = LOADERS[engine]()
    f, point = problem(xp, convert, size)
    count = len(point[0]) if task == "per-example" else 1
    first, *rest = [*point[0], *point[1:]] if task == "per-example" else [point]
    rest += [normal(*first.shape, seed=2)] * (task == "hvp")
    plain = [[first + shift, *rest] for shift in (0, 1e-3, 2e-3)]
    points = [[convert(x) for x in args] for args in plain]
    found = []
    for number, call in enumerate(ways(task, f, count)):
        if number and problem is peaks and size[1] > 1000:
            continue  # Reverse mode would take gigabytes.
        started = time.perf_counter()
        finish(call(*points[0]))
        ready = time.perf_counter() - started
        if not agrees(task, problem(np, np.asarray, size)[0], plain[1], finish(call(*points[1]))):
            return {"error": "wrong"}
        times, deadline = [], time.perf_counter() + seconds
        while len(times) < 5 or time.perf_counter() < deadline:
            args = points[len(times) % 3]
            started = time.perf_counter()
            finish(call(*args))
            times.append(time.perf_counter() - started)
        found.append({"warm": statistics.median(times), "first": ready})
    return min(found, key=lambda way: way["warm"])


def measure_apart(engine, name, seconds):
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, __file__, "--seconds", str(seconds), "--child", engine, name]
        done = subprocess.run(command, capture_output=True, text=True, env={**os.environ, "AUTODIFF_CACHE_DIR": cache})
    sys.stderr.write(done.stderr if done.returncode else "")
    return {"error": "raises"} if done.returncode else json.loads(done.stdout.splitlines()[-1])


def cell(result):
    return result.get("error") or f"{result['warm'] * 1e3:.4f} ms ({result['first']:.2f} s)"


def summarise(group, rows):
    for engine, peers in RIVALS[group].items():
        for key, what in (("warm", "a call"), ("first", "the first result")):
            ratios = {
                name: min(row[peer][key] for peer in peers) / row[engine][key]
                for name, row in rows.items()
                if all(key in row.get(one, {}) for one in (engine, *peers))
            }
            tasks = {task: [x for name, x in ratios.items() if CASES[name][0] == task] for task, *_ in CASES.values()}
            means = [f"{task} {statistics.geometric_mean(xs):.2f}x" for task, xs in tasks.items() if xs]
            if means:
                mean = statistics.geometric_mean(ratios.values())
                print(f"{engine} against {' and '.join(peers)}, {what}: {mean:.2f}x ({', '.join(means)})")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("groups", nargs="*", default=list(ENGINES), help="dense, sparse or both")
    parser.add_argument("--engines", default=",".join(LOADERS))
    parser.add_argument("--only", default="", help="run the cases whose name contains this")
    parser.add_argument("--seconds", type=float, default=0.5)
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        return print(json.dumps(measure(*options.child, options.seconds)))
    for group in options.groups:
        engines, rows = [engine for engine in ENGINES[group] if engine in options.engines.split(",")], {}
        print(" " * 34 + "".join(f"{engine:>24}" for engine in engines))
        for name in CASES:
            if name.startswith("sparse") == (group == "sparse") and options.only in name:
                rows[name] = {engine: measure_apart(engine, name, options.seconds) for engine in engines}
                print(f"{name:34}" + "".join(f"{cell(result):>24}" for result in rows[name].values()), flush=True)
        summarise(group, rows)


if __name__ == "__main__":
    main()
