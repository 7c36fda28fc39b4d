"""Random programs of loops, branches and effects leave the same behind under `jit` as they do without it.

Run this file with `--minutes N` to try fresh seeds, or with `--seed N` to print and check one program.
"""

import argparse
import contextlib
import io
import itertools
import random
import re
import time
import traceback
import warnings
from types import SimpleNamespace

import numpy as np
import pytest

import autodiff as ad

DRAWS = [
    *("rng.normal()", "rng.normal()", "rng.random()", "rng.normal(y, 0.5)", "rng.uniform(size=3) @ x"),
    *("rng.integers(5)", "legacy.randn()", "legacy.randint(4)", "own.gauss(0, 1)", "x[own.randrange(3)]"),
    "rng.poisson(1 + abs(ad.stop_gradient(np.sin(y))))",
]
READS = ["x[0]", "x[1] * x[2]", "model.level", "0.01 * model.count", "table['sum']", "0.1 * COUNT", "grid[1, 2]"]
EFFECTS = [
    "model.count += 1",
    "COUNT += 2",
    "model.level = 0.5 * model.level + ad.stop_gradient({value})",
    "table['sum'] = ad.stop_gradient(np.sin({value}))",
    "table['calls'] += 1",
    "history.append(ad.stop_gradient({value}))",
    "grid[model.count % 2, 2] = ad.stop_gradient(np.cos({value}))",
    "print('at', model.count, f'{{{value}:.9f}}')",
    "print('here')",
    "file.write('%.9f;' % ad.stop_gradient({value}))",
    "y = np.sin(y) + 0.1 * next(ticket)",
]


def value(chance):
    return f"np.sin(y + ({chance.choice(DRAWS if chance.random() < 0.4 else READS)}))"


def block(chance, depth, in_loop):
    lines = []
    for _ in range(chance.randint(1, 3) + (not depth)):
        kind = chance.random() if depth < 3 else 1
        test = chance.choice(["np.sin(7 * y) > 0.1", "x[0] > 0", "model.count % 3 == 0", "rng.random() < 0.5"])
        if kind < 0.22:
            lines += [f"for _ in range({chance.choice([2, 6, 11])}):", *inner(chance, depth, True)]
        elif kind < 0.4:
            lines += [f"if {test}:", *inner(chance, depth, in_loop)]
            lines += ["else:", *inner(chance, depth, in_loop)] if chance.random() < 0.4 else []
        elif kind < 0.45 and in_loop:
            lines.append(f"if {test}: {chance.choice(['break', 'continue'])}")
        elif chance.random() < 0.5:
            lines.append(chance.choice(EFFECTS).format(value=value(chance).replace("'", '"')))
        else:
            lines.append(f"y = 0.5 * y + 0.4 * {value(chance)}")
    return lines


def inner(chance, depth, in_loop):
    return [f"    {line}" for line in block(chance, depth + 1, in_loop)]


def program(seed):
    body = ["global COUNT", "y = x[0] * x[1]", *block(random.Random(seed), 0, False), "return y * x[2]"]
    return "\n    ".join(["def f(x):", *body])


def history_of(source, wrap):
    """All the numbers that some calls return, print and leave behind, and the text around those."""
    world = {"np": np, "ad": ad, "COUNT": 0, "model": SimpleNamespace(count=0, level=0.5), "history": []}
    world |= {"rng": np.random.default_rng(0), "legacy": np.random.RandomState(0), "own": random.Random(0)}
    world |= {"table": {"sum": 0.5, "calls": 0}, "grid": np.zeros((2, 3)), "file": io.StringIO()}
    exec(source, world := world | {"ticket": itertools.count()})
    function, numbers = wrap(world["f"]), []
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        for x in np.random.default_rng(1).normal(size=(6, 3)):
            numbers += [*np.hstack([*function(x)]), world["COUNT"], *vars(world["model"]).values(), *world["grid"].flat]
            numbers += [*world["table"].values(), len(world["history"]), next(world["ticket"])]
            numbers += [world[name].random() for name in ("rng", "legacy", "own")]
    parts = re.split(r"(-?\d+\.\d+)", printed.getvalue() + world["file"].getvalue())
    return [*numbers, *world["history"], *map(float, parts[1::2])], parts[::2]


def check(seed):
    source = program(seed)
    transform = ad.value_and_grad if seed % 2 else lambda f: lambda x: [f(x)]
    with warnings.catch_warnings(action="ignore"):
        wanted, found = (history_of(source, wrap) for wrap in (transform, lambda f: ad.jit(transform(f))))
    assert found[1] == wanted[1]
    np.testing.assert_allclose(np.array(found[0], float), np.array(wanted[0], float), rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("seed", [*range(15), 369207311])
def test_effects_agree(seed):
    check(seed)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int)
    parser.add_argument("--minutes", type=float, default=1)
    options = parser.parse_args()
    if options.seed is not None:
        print(program(options.seed))
        raise SystemExit(check(options.seed))
    first, end = random.randrange(10**9), time.monotonic() + 60 * options.minutes
    for seed in itertools.takewhile(lambda _: time.monotonic() < end, itertools.count(first)):
        try:
            check(seed)
        except Exception as error:
            print(seed, traceback.format_exception_only(error)[0][:200].replace("\n", " "), flush=True)
    print(seed - first + 1, "programs")
