"""An exported value and gradient, called from a C program, against `jit` on one thread: python benchmarks/export.py"""

import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

import autodiff as ad

RNG = np.random.default_rng(0)
DATA, SERIES = RNG.normal(size=(20000, 50)), RNG.normal(size=5000)
ROUNDS = 7

MAIN = """
#include <stdio.h>
#include <time.h>
#include "model.h"
static double x[{size}], value, slope[{size}];
int main(void) {{
    if (fread(x, sizeof x, 1, stdin) != 1) return 1;
    clock_t start = 0;
    for (int call = -3; call < {calls}; call++) {{
        if (call == 0) start = clock();
        if (model(x, &value, slope)) return 1;
    }}
    double seconds = (double)(clock() - start) / CLOCKS_PER_SEC / {calls};
    fwrite(&seconds, 8, 1, stdout), fwrite(&value, 8, 1, stdout), fwrite(slope, sizeof slope, 1, stdout);
}}"""


def rosenbrock(x):
    return np.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def logistic(w):
    return np.sum(np.logaddexp(0, DATA @ w))


def network(w):
    return np.sum(np.tanh(np.tanh(DATA[:512] @ w[:50]) @ w[50:]) ** 2)


def garch(p):
    variance, total = 1.0, 0.0
    for r in SERIES:
        total += np.log(variance) + r * r / variance
        variance = p[0] + p[1] * r * r + p[2] * variance
    return total


def compare(f, x, folder):
    fast = ad.jit(ad.value_and_grad(f))
    expected = ad.tree.ravel(fast(x))[0]

    def seconds_in_python(calls):
        start = time.process_time()
        for _ in range(calls):
            fast(x)
        return (time.process_time() - start) / calls

    calls = max(3, int(0.1 / seconds_in_python(10)))
    fast.export(folder / "model", x)
    (folder / "main.c").write_text(MAIN.format(size=x.size, calls=calls))
    subprocess.run(["cc", "-O1", "main.c", "model.o", "-lm", "-o", "main"], cwd=folder, check=True)
    in_python, in_c = [], []
    for _ in range(ROUNDS):
        in_python.append(seconds_in_python(calls))
        found = np.frombuffer(subprocess.check_output(folder / "main", input=x.tobytes()))
        in_c.append(found[0])
    same = np.array_equal(found[1:], expected)
    python, c = min(in_python) * 1e6, min(in_c) * 1e6
    print(f"{f.__name__:11}{x.size:8}  jit {python:9.2f} us   C {c:9.2f} us   {c / python:.2f}x   same bits: {same}")


if __name__ == "__main__":
    cases = [(rosenbrock, RNG.random(size)) for size in (10, 1000, 10**6)]
    cases += [(logistic, RNG.normal(size=50) / 7), (network, RNG.normal(size=(306, 256)) / 16)]
    with tempfile.TemporaryDirectory() as name, threadpool_limits(1):
        for f, x in [*cases, (garch, np.array([0.1, 0.1, 0.8]))]:
            compare(f, x, Path(name))
