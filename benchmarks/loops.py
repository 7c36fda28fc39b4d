"""What a plain Python loop costs before it runs fast, at a small size and at a real one.

    python loops.py [--programs FILE] [--only REGEX]

Set-up is the time of the first four calls, less four warm calls, with no disk cache. A program holds if it is right,
compiled, and set up at its real size within twice its small size's time plus 0.3 s. Memory is the growth of the peak.
"""

import argparse
import contextlib
import io
import json
import math
import os
import re
import resource
import runpy
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np


def measure(make, size):
    import autodiff as ad

    ad.jit(ad.grad(lambda x: np.sum(x * x)))(np.ones(3))  # Imports stay off the clock.
    f, x = make(size)
    fast, times = ad.jit(ad.value_and_grad(f)), []
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    for k in range(7):
        point, start = x * (1 + 1e-3 * k), time.perf_counter()
        value, gradient = fast(point)
        times.append(time.perf_counter() - start)
    grown = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) // 1024
    with contextlib.redirect_stdout(io.StringIO()):
        compiled = fast.explain(point).compiled
    step, start = 1e-7 * point * np.random.default_rng(1).uniform(0.5, 1.5, x.shape), time.perf_counter()
    up, down = f(point + step), f(point - step)
    plain, warm = (time.perf_counter() - start) / 2, min(times[4:])
    right = np.allclose([value, np.sum(gradient * step)], [(up + down) / 2, (up - down) / 2], rtol=1e-3, atol=0)
    fault = "WRONG" if not right else "" if compiled else "on the tape"
    return {"setup": sum(times[:4]) - 4 * warm, "warm": warm, "plain": plain, "mb": grown, "fault": fault}


def cap_memory():
    resource.setrlimit(resource.RLIMIT_DATA, (4 << 30, 4 << 30))


def apart(options, name, size):
    command = [sys.executable, __file__, "--programs", options.programs, "--child", name, str(size)]
    with tempfile.TemporaryDirectory() as cache:
        env = os.environ | {"AUTODIFF_CACHE_DIR": cache}
        try:
            done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=40, preexec_fn=cap_memory)
        except subprocess.TimeoutExpired:
            return {"fault": "over 40 s"}
    return {"fault": done.stderr.strip()[-60:]} if done.returncode else json.loads(done.stdout.splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--programs", default=str(Path(__file__).with_name("loop_programs.py")))
    parser.add_argument("--only", default="")
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    programs = {make.__name__: (make, sizes) for make, sizes in runpy.run_path(options.programs)["PROGRAMS"].items()}
    if options.child:
        return print(json.dumps(measure(programs[options.child[0]][0], int(options.child[1]))))
    held = []
    print(f"{'':26}{'size':>9}{'set-up s':>10}{'MB':>7}{'warm ms':>11}{'plain ms':>11}")
    for name in filter(re.compile(options.only).search, programs):
        small, real = rows = [apart(options, name, size) for size in programs[name][1]]
        for size, row in zip(programs[name][1], rows):
            setup, mb, warm, plain = (row.get(key, math.nan) for key in ("setup", "mb", "warm", "plain"))
            print(
                f"{name:26}{size:9}{setup:10.2f}{mb:7.0f}{warm * 1e3:11.3f}{plain * 1e3:11.1f}  {row['fault']}",
                flush=True,
            )
        held.append(not small["fault"] and not real["fault"] and real["setup"] <= 2 * small["setup"] + 0.3)
    print(f"loops: {sum(held)} of {len(held)} hold")
    sys.exit(not all(held))


if __name__ == "__main__":
    main()
