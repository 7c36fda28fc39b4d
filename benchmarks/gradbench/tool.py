"""A tool for GradBench's protocol: it reads one JSON message from each line of its input, and answers on a line.

    gradbench run --eval "gradbench repo eval gmm" --tool "python benchmarks/gradbench/tool.py"

Each input gets one untimed call, reported as "compile", and then the timed calls. For the figures of one core, which
is what GradBench's C++ uses, set OMP_NUM_THREADS=1.
"""

import json
import sys
import time
import traceback
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np
import programs

import autodiff as ad

LARGEST_DETERMINANT = 9
MODES = {"f": programs.forward_grad, "r": ad.grad}


class Task(NamedTuple):
    """`build()` gives the function to time, and `encode(result, input)` the output as the eval wants it."""

    build: Callable
    encode: Callable = lambda result, _: result


def compiled(function, *encode):
    return Task(partial(ad.jit, function), *encode)


def arrays(*names):
    return lambda given: [np.array(given[name], float) for name in names]


def ba_arguments(given):
    n, m, p = given["n"], given["m"], given["p"]
    params = np.concatenate([np.tile(given["cam"], n), np.tile(given["x"], m), np.full(p, given["w"])])
    return params, n, m, np.arange(p) % n, np.arange(p) % m, np.tile(np.array(given["feat"], float), (p, 1))


def ba_errors(errors, given):
    return {
        "reproj_error": {"elements": errors[:2], "repeated": given["p"]},
        "w_err": {"element": errors[-1], "repeated": given["p"]},
    }


def ba_sample(jacobian, given):
    """The first 30 items and the last of each list of a CSR matrix that stores all 15 entries of a residual's row."""
    n, m, p = given["n"], given["m"], given["p"]
    columns = [*range(11), *range(11 * n, 11 * n + 3), 11 * n + 3 * m]
    return {
        "rows": [*(15 * row if row <= 2 * p else 28 * p + row for row in range(30)), 31 * p],
        "cols": [*columns, *columns, jacobian.indices[-1]],
        "vals": [*jacobian[:2][:, columns].toarray().ravel(), jacobian.data[-1]],
    }


def ht_arguments(given):
    data, model = given["data"], given["data"]["model"]
    names = "base_relatives", "inverse_base_absolutes", "base_positions", "weights"
    hand = dict(zip(names, arrays(*names)(model)), parents=model["parents"], is_mirrored=model["is_mirrored"])
    theta, us = arrays("theta", "us")(given)
    matches = np.array(data["correspondences"])
    corners = np.array(model["triangles"])[matches] if len(us) else matches
    return theta, us.reshape(-1, 2), hand, corners, np.array(data["points"], float)


def det_arguments(given):
    if given["ell"] > LARGEST_DETERMINANT:
        raise ValueError(
            f"Tracing takes a time that grows as the factorial, so ell is limited to {LARGEST_DETERMINANT}."
        )
    return [np.array(given["A"], float).reshape(given["ell"], -1)]


def by_modes(solver, encode):
    return {a + b: Task(partial(solver, MODES[a], MODES[b]), encode) for a, b in product(MODES, MODES)}


def flat(result, _):
    return np.concatenate([np.ravel(part) for part in result])


# For each module: from its input to our arguments, and its functions.
MODULES = {
    "hello": (lambda x: [float(x)], {"square": compiled(np.square), "double": compiled(ad.grad(np.square))}),
    "gmm": (
        lambda given: [*arrays("alpha", "mu", "q", "l", "x")(given), given["m"], given["gamma"]],
        {
            "objective": compiled(programs.gmm),
            "jacobian": compiled(
                ad.grad(programs.gmm, (0, 1, 2, 3)), lambda parts, _: dict(zip(["alpha", "mu", "q", "l"], parts))
            ),
        },
    ),
    "ba": (
        ba_arguments,
        {
            "objective": compiled(programs.ba, ba_errors),
            "jacobian": compiled(ad.jacobian(programs.ba, sparse=True), ba_sample),
        },
    ),
    "ht": (ht_arguments, {"objective": compiled(programs.ht), "jacobian": compiled(programs.ht_jacobian)}),
    "lstm": (
        arrays("main_params", "extra_params", "state", "sequence"),
        {"objective": compiled(programs.lstm), "jacobian": compiled(ad.grad(programs.lstm, (0, 1)), flat)},
    ),
    "kmeans": (
        arrays("centroids", "points"),
        {"cost": compiled(programs.kmeans), "dir": compiled(programs.newton_step(programs.kmeans))},
    ),
    "lse": (arrays("x"), {"primal": compiled(programs.lse), "gradient": compiled(ad.grad(programs.lse))}),
    "llsq": (
        lambda given: [*arrays("x")(given), given["n"]],
        {"primal": compiled(programs.llsq), "gradient": compiled(ad.grad(programs.llsq))},
    ),
    "det": (det_arguments, {"primal": compiled(programs.det), "gradient": compiled(ad.grad(programs.det), flat)}),
    "ode": (
        lambda given: [*arrays("x")(given), given["s"]],
        {"primal": compiled(programs.ode), "gradient": compiled(ad.grad(lambda x, steps: programs.ode(x, steps)[-1]))},
    ),
    "particle": (lambda given: [np.array([given["w"]], float)], by_modes(programs.particle, lambda w, _: w[0])),
    "saddle": (arrays("start"), by_modes(programs.saddle, flat)),
}


def timed(name, function, arguments):
    start = time.perf_counter_ns()
    result = function(*arguments)
    return result, {"name": name, "nanoseconds": time.perf_counter_ns() - start}


def evaluate(module, function, given):
    to_arguments, tasks = MODULES[module]
    arguments, call = to_arguments(given), tasks[function].build()
    limits = given if isinstance(given, dict) else {}
    result, first = timed("compile", call, arguments)
    runs, spent = [], 0
    while len(runs) < max(limits.get("min_runs", 1), 1) or spent < 1e9 * limits.get("min_seconds", 0):
        del result  # Two large results need not be alive at once.
        result, timing = timed("evaluate", call, arguments)
        runs.append(timing)
        spent += timing["nanoseconds"]
    return {"success": True, "output": tasks[function].encode(result, given), "timings": [first, *runs]}


def respond(message):
    match message["kind"]:
        case "start":
            return {"tool": "autodiff-tape"}
        case "define":
            return {"success": message["module"] in MODULES}
        case "evaluate":
            try:
                return evaluate(message["module"], message["function"], message["input"])
            except Exception:
                return {"success": False, "error": traceback.format_exc()}
    return {}


def main():
    for line in sys.stdin:
        message = json.loads(line)
        print(json.dumps({"id": message["id"], **respond(message)}, default=lambda x: x.tolist()), flush=True)


if __name__ == "__main__":
    main()
