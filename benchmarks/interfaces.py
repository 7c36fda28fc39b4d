"""Every public function through every interface, beside the plain function, at three sizes.

    python benchmarks/interfaces.py [WORDS ...]

Prints the table of docs/interface-speed.md, or its rows whose names hold one of WORDS. A row is flagged if it takes
over twice as much longer at the largest size than at a tenth of it, as its job does.
"""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import sympy
from scipy import optimize

import autodiff as ad
from autodiff.testing import assert_gradient

SIZES = (10, 1_000, 1_000_000)
Call = Callable[[], Any]


def terms(x: Any) -> Any:
    return np.sin(x) * x + np.exp(-x * x)


def loss(x: Any) -> Any:
    return np.sum(terms(x))


def slope(x: Any) -> Any:
    return np.cos(x) * x + np.sin(x) - 2 * x * np.exp(-x * x)


class Case(NamedTuple):
    """`prepare(x)` gives the call to time. Its job grows as the `power` of the size, and ends at `largest`."""

    prepare: Callable[[np.ndarray], Call]
    power: int = 1
    largest: int = SIZES[-1]


def of(function: Callable[..., Any], **limits: int) -> Case:
    return Case(lambda x: lambda: function(x), **limits)


def compiled(function: Callable[..., Any], **limits: int) -> Case:
    return Case(lambda x: of(ad.jit(function)).prepare(x), **limits)


def taped(x: Any, method: str = "gradient") -> Any:
    with ad.Tape() as tape:
        source = tape.watch(x)
        y = loss(source)
    return getattr(tape, method)(y, source)


def with_variable(x: np.ndarray) -> Call:
    w = ad.Variable(x)

    def step() -> None:
        with ad.Tape() as tape:
            y = loss(w)
        w.assign_sub(1e-9 * tape.gradient(y, w))

    return step


def scanned(x: Any) -> Any:
    return ad.scan(lambda total, entry: (np.sin(total) + terms(entry), None), 0.0, x)[0]


def looped(x: Any) -> Any:
    return ad.while_loop(lambda c: c[0] < len(x), lambda c: (c[0] + 1, c[1] + terms(x[c[0]])), (0, 0.0))[1]


def branched(x: Any) -> Any:
    return ad.cond(x[0] > 0, loss, np.sum, x)


def solved(x: Any) -> Any:
    return np.sum(optimize.newton(lambda y: y + np.sin(y) / 2 - x, x))


def built(x: np.ndarray, shape: Any = None) -> tuple[Any, Any, Any, Any]:
    graph = ad.Graph()
    source = graph.placeholder(float, shape or x.shape)
    y = loss(source)
    return graph, source, y, ad.symbolic_gradients(y, source)


def session(how: Callable[..., Call], shape: Any = None) -> Case:
    def prepare(x: np.ndarray) -> Call:
        graph, source, *fetches = built(x, shape)
        return how(ad.Session(graph), fetches, source, x)

    return Case(prepare)


def running(session: Any, fetches: Any, source: Any, x: Any, method: str = "run") -> Call:
    return lambda: getattr(session, method)(fetches, {source: x})


def training(x: np.ndarray) -> Call:
    graph, w = ad.Graph(), ad.Variable(x)
    step, session = w.assign_sub(1e-9 * ad.symbolic_gradients(graph.call(loss, w), w)), ad.Session(graph)
    return lambda: session.run(targets=step)


def graph_function(x: np.ndarray) -> Call:
    graph, source, y, _ = built(x)
    return of(graph.function([source], y)).prepare(x)


def checked_graph(x: np.ndarray) -> Any:
    _, source, y, _ = built(x)
    return ad.check_graph(source, y, [x])


def sharded(x: np.ndarray) -> Call:
    total = ad.data_parallel(ad.grad(lambda w, part: loss(w * part)), ad.ParallelDevice(2), np.array_split(x, 2))
    return lambda: total(1.0)


def packed(x: np.ndarray) -> Call:
    device = ad.ParallelDevice(2)
    return lambda: device.unpack(device.all_sum(loss(device.pack(np.array_split(x, 2)))))


def written_out(x: np.ndarray) -> Any:
    sympy.core.cache.clear_cache()
    return ad.to_sympy(loss, sympy.symbols(f"x:{len(x)}", real=True))


def formula(x: np.ndarray) -> Call:
    return of(ad.from_sympy(ad.to_sympy(terms), sympy.Symbol("x", real=True))).prepare(x)


def shell(*arguments: str) -> Call:
    return lambda: subprocess.run([sys.executable, *arguments], check=True, capture_output=True)


def command(suffix: str) -> Case:
    def prepare(x: np.ndarray) -> Call:
        model, point = Path(FOLDER.name, "model.py"), Path(FOLDER.name, "point" + suffix)
        model.write_text("import numpy as np\ndef loss(x): return np.sum(np.sin(x) * x + np.exp(-x * x))\n")
        (np.save if suffix == ".npy" else np.savetxt)(point, x)
        return shell("-m", "autodiff.cli", f"{model}:loss", "--at", str(point))

    return Case(prepare)


FOLDER = tempfile.TemporaryDirectory()
CASES = {
    "the plain function": of(loss),
    "`Tape.gradient`": of(taped),
    "`Tape.jacobian`": of(lambda x: taped(x, "jacobian")),
    "`Variable`, one step": Case(with_variable),
    "`grad`": of(ad.grad(loss)),
    "`value_and_grad`": of(ad.value_and_grad(loss)),
    "`vjp`": of(lambda x: ad.vjp(loss, x)[1](1.0)),
    "`jvp`": of(lambda x: ad.jvp(loss, (x,), (x,))),
    "`hvp`": of(lambda x: ad.hvp(loss)(x, x)),
    "`vmap`": of(ad.vmap(terms)),
    "`vmap` of `grad`": of(ad.vmap(ad.grad(terms))),
    "`jacobian`": of(ad.jacobian(terms), power=2, largest=1_000),
    "`hessian`": of(ad.hessian(loss), power=2, largest=1_000),
    "`jacobian`, sparse": of(ad.jacobian(terms, sparse=True)),
    "`hessian`, sparse": of(ad.hessian(loss, sparse=True)),
    "`checkpoint`": of(ad.grad(ad.checkpoint(loss))),
    "`custom_gradient`": of(ad.grad(ad.custom_gradient(lambda x: (loss(x), lambda g: g * slope(x))))),
    "`stop_gradient`": of(ad.grad(lambda x: x[0] * loss(ad.stop_gradient(x)))),
    "`grad` of `scan`": of(ad.grad(scanned), largest=1_000),
    "`grad` of `while_loop`": of(ad.grad(looped), largest=1_000),
    "`grad` of `cond`": of(ad.grad(branched)),
    "`grad` of `newton`": of(ad.grad(solved)),
    "`jit`": compiled(loss),
    "`jit` of `grad`": compiled(ad.grad(loss)),
    "`jit` of `jvp`": compiled(lambda x: ad.jvp(loss, (x,), (x,))),
    "`jit` of `hvp`": compiled(lambda x: ad.hvp(loss)(x, x)),
    "`jit` of `vmap` of `grad`": compiled(ad.vmap(ad.grad(terms))),
    "`jit` of `hessian`": compiled(ad.hessian(loss), power=2, largest=1_000),
    "`jit` of `grad` of `scan`": compiled(ad.grad(scanned)),
    "`jit` of `grad` of `while_loop`": compiled(ad.grad(looped)),
    "`jit` of `grad` of `cond`": compiled(ad.grad(branched)),
    "`Graph` and `symbolic_gradients`": of(built, power=0),
    "`Graph.function`": Case(graph_function),
    "`Session.run`": session(running),
    "`Session.run`, size unknown": session(running, (None,)),
    "`Session.run`, one step": Case(training),
    "`Session.callable`": session(
        lambda session, fetches, source, x: of(session.callable(fetches, [source])).prepare(x)
    ),
    "`Session.profile`": session(lambda *parts: running(*parts, "profile")),
    "`data_parallel`": Case(sharded),
    "`pack`, `all_sum`, `unpack`": Case(packed),
    "`to_sympy`": of(written_out, largest=1_000),
    "`from_sympy`'s function": Case(formula),
    "`check_gradient`": of(lambda x: ad.check_gradient(loss, x)),
    "`check_gradient`, a wrong claim": of(lambda x: ad.check_gradient(loss, x, grad=np.cos)),
    "`check_gradient`, a Jacobian": of(lambda x: ad.check_gradient(terms, x)),
    "`assert_gradient`": of(lambda x: assert_gradient(loss, x, grad=slope)),
    "`numerical_gradient`": of(lambda x: ad.numerical_gradient(loss, x), power=2, largest=1_000),
    "`check_graph`": of(checked_graph, power=2, largest=1_000),
    "`gradient-check`, .npy": command(".npy"),
    "`gradient-check`, .csv": command(".csv"),
    '`python -c "import numpy"`': Case(lambda x: shell("-c", "import numpy"), 0, 10),
}


def seconds(case: Case, size: int) -> float:
    """The best of several warm calls. One that takes over a second is made only twice."""
    call = case.prepare(np.random.default_rng(0).uniform(0.1, 0.6, size))
    start = time.perf_counter()
    call()
    if (first := time.perf_counter() - start) > 1 and (once := timeit.timeit(call, number=1)) > 1:
        return min(first, once)
    number = max(1, int(0.01 / timeit.timeit(call, number=1)))
    return min(timeit.repeat(call, number=number, repeat=7)) / number


def spelt(time: float) -> str:
    unit, scale = ("µs", 1e6) if time < 1e-3 else ("ms", 1e3) if time < 1 else ("s", 1)
    return f"{time * scale:.3g} {unit}"


def main(words: list[str]) -> None:
    os.environ["AUTODIFF_CACHE_DIR"] = FOLDER.name
    plain = {size: seconds(CASES["the plain function"], size) for size in (*SIZES, SIZES[-1] // 10)}
    print("| Call |", " | ".join(f"{size:,}" for size in SIZES), "| Growth |\n|---|---|---|---|---|")
    for name, case in CASES.items():
        if words and not any(word in name for word in words):
            continue
        times = {size: seconds(case, size) for size in SIZES if size <= case.largest}
        cells = [f"{spelt(times[n])} ({times[n] / plain[n]:,.{int(times[n] < 99 * plain[n])}f})" for n in times]
        growth = times[case.largest] / seconds(case, case.largest // 10)
        # Between these sizes arrays leave the cache, so a linear job is measured by the plain function.
        is_large = case.power == 1 and case.largest == SIZES[-1]
        due = max(10, plain[SIZES[-1]] / plain[SIZES[-1] // 10]) if is_large else 10**case.power
        flag = " **flagged**" * (growth > 2 * due)
        print(f"| {name} |", " | ".join([*cells, "", ""][: len(SIZES)]), f"| {growth:.1f}{flag} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
