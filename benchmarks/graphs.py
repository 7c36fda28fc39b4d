"""Graphs and formulas, side by side with TensorFlow and SymPy.

    python benchmarks/graphs.py [run] [build] [pendulum] [--tensorflow PYTHON]

Each side is measured in a process of its own, with an empty compile cache. `--tensorflow` names an interpreter that
has TensorFlow, which needs nothing of this project. Both sides must give the same result.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from typing import Any

import numpy as np


def best_time(call: Callable[[], Any]) -> float:
    number = max(int(0.03 / min(timeit.repeat(call, number=1, repeat=20))), 1)
    return min(timeit.repeat(call, number=number, repeat=15)) / number


def toolkit(side: str) -> tuple[Any, ...]:
    """`(placeholder, functions, gradients, session)`, on a new graph."""
    if side == "tensorflow":
        import tensorflow.compat.v1 as tf

        tf.disable_eager_execution()
        return tf.placeholder, tf, tf.gradients, tf.Session
    import autodiff as ad

    graph = ad.Graph()
    return graph.placeholder, np, ad.symbolic_gradients, lambda: ad.Session(graph)


def run(side: str) -> dict[str, Any]:
    """A warm `Session.run` of `tanh(x @ w) + 1` and its gradient."""
    placeholder, functions, gradients, session = toolkit(side)
    x = placeholder(np.float64, (None, 3))
    y = functions.tanh(x @ np.linspace(0, 1, 6).reshape(3, 2)) + 1
    fetches, feeds = [y, *gradients([y], [x])], {x: np.ones((2, 3))}
    with session() as opened:
        result = opened.run(fetches, feeds)[1].ravel().tolist()
        return {"result": result, "warm run": best_time(lambda: opened.run(fetches, feeds))}


def build(side: str, nodes: str) -> dict[str, Any]:
    """Build a chain of `nodes` ops with no literals, which TensorFlow would count as nodes, and then its gradient."""
    placeholder, functions, gradients, _ = toolkit(side)
    x, scale = placeholder(np.float64, (3,)), placeholder(np.float64, (3,))
    y = x
    start = time.perf_counter()
    for _ in range(int(nodes) // 4):
        y = functions.cos(functions.sin(y) * scale + x)
    (gradient,) = gradients([y], [x])
    return {"result": list(gradient.shape), f"build and differentiate {int(nodes):,}": time.perf_counter() - start}


def pendulum(side: str, links: int = 10) -> dict[str, Any]:
    """The Jacobian of `M(q) a - F(q, u)`, for masses on rods, in the angles, their rates and their accelerations."""
    import sympy as sp

    import autodiff as ad

    q, u, a = (sp.symbols(f"{name}:{links}", real=True) for name in "qua")
    masses, lengths, state = np.linspace(1, 2, links), np.linspace(1, 0.5, links), [*q, *u, *a]

    def torque(i: int, j: int) -> Any:
        inertia = float(masses[max(i, j) :].sum() * lengths[i] * lengths[j])
        return inertia * (sp.cos(q[i] - q[j]) * a[j] + sp.sin(q[i] - q[j]) * u[j] ** 2)

    weights = [9.81 * float(masses[i:].sum() * lengths[i]) * sp.sin(q[i]) for i in range(links)]
    equations = sp.Matrix([sum(torque(i, j) for j in range(links)) + weights[i] for i in range(links)])
    point = np.random.default_rng(0).uniform(-1, 1, len(state))
    start = time.perf_counter()  # Loading the compiler, or SymPy's printers, counts as well.
    if side == "sympy":
        jacobian = sp.lambdify([state], equations.jacobian(state), cse=True)
    else:
        jacobian = ad.jit(ad.jacobian(ad.from_sympy(equations, [state])))
    result = np.ravel(jacobian(point)).tolist()
    ready = time.perf_counter() - start
    return {"result": result, "pendulum ready": ready, "pendulum call": best_time(lambda: jacobian(point))}


def measure(python: str, *arguments: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as cache:
        settings = {**os.environ, "AUTODIFF_CACHE_DIR": cache, "TF_CPP_MIN_LOG_LEVEL": "3"}
        command = [python, __file__, "--worker", *arguments]
        return json.loads(subprocess.run(command, env=settings, stdout=subprocess.PIPE, check=True).stdout)


def spelt(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds > 0.01 else f"{seconds * 1e6:.1f} us"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("figures", nargs="*", default=["run", "build", "pendulum"])
    parser.add_argument("--tensorflow", default=sys.executable, metavar="PYTHON")
    parser.add_argument("--nodes", nargs="+", default=["25000", "50000", "100000"])
    parser.add_argument("--worker", nargs="+", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        figure, *arguments = options.worker
        print(json.dumps({"run": run, "build": build, "pendulum": pendulum}[figure](*arguments)))
        return
    for figure in options.figures:
        peer, python = ("sympy", sys.executable) if figure == "pendulum" else ("tensorflow", options.tensorflow)
        for extra in [[nodes] for nodes in options.nodes] if figure == "build" else [[]]:
            ours, theirs = measure(sys.executable, figure, "ours", *extra), measure(python, figure, peer, *extra)
            np.testing.assert_allclose(ours.pop("result"), theirs.pop("result"), rtol=1e-9, atol=1e-12)
            for name, seconds in ours.items():
                ratio = theirs[name] / seconds
                print(f"{name:34}{spelt(seconds):>10}   {peer:11}{spelt(theirs[name]):>10}{ratio:8.1f}x", flush=True)


if __name__ == "__main__":
    main()
