"""Each long run here would take hours, so a test ends only if the run is stopped."""

import os
import subprocess
import sys

import numpy as np
import pytest
import scipy.special

import autodiff as ad

LONG_WORK = {
    "scan": lambda x: ad.scan(lambda c, _: (np.sin(c) + 1, None), x[0], length=10**13)[0],
    "slow function in a scan": lambda x: np.sum(
        ad.scan(lambda c, _: (scipy.special.betaincinv(300.0, 2.5, c / 2), None), x[:64], length=10**9)[0]
    ),
    "threaded kernel": lambda x: np.sum(np.exp(x[:, None, None] * x[:, None] - x)),
    "kernel with one long row": lambda x: np.sum(np.exp(x[:8, None, None, None] + x[:, None, None] * x[:, None] - x)),
}


@pytest.mark.parametrize("name", LONG_WORK)
def test_a_timeout_stops_long_work_and_leaves_the_plan_usable(name):
    x, graph = np.linspace(0, 1, 50_000), ad.Graph()
    with graph.scope("model"):
        fed, is_long = graph.placeholder(float, x.shape), graph.placeholder(bool, ())
        y = ad.cond(is_long, LONG_WORK[name], lambda x: np.sum(np.exp(x[:50, None] * x)), fed)
    session = ad.Session(graph)
    with pytest.raises(TimeoutError):
        session.run(y, {fed: x, is_long: True}, timeout=0.05)
    assert session.run(y, {fed: x, is_long: False}) == pytest.approx(np.sum(np.exp(x[:50, None] * x)))


CHILD = """
import os, signal, threading
import numpy as np
import autodiff as ad

signal.signal(signal.SIGINT, signal.default_int_handler)

def interrupted(call):
    try:
        threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
        call()
    except KeyboardInterrupt:
        print("stopped")

def python_loop(x, limit):
    while x < limit:
        x = x + 1.0
    return x

for f in python_loop, lambda x, limit: ad.while_loop(lambda v: v < limit, lambda v: v + 1.0, x):
    fast = ad.jit(f)
    for limit in (20.0, 30.0, 40.0):
        fast(0.0, limit)
    interrupted(lambda: fast(0.0, np.inf))
    print(fast(0.0, 1e7))

graph = ad.Graph()
with graph.scope("model"):
    x = graph.placeholder(float, (None,))
    y = np.sum(np.exp(x[:, None, None] * x[:, None] - x))
session = ad.Session(graph)
interrupted(lambda: session.run(y, {x: np.zeros(50_000)}))
print(session.run(y, {x: np.zeros(100)}))

# Python must also be able to exit under a thread that is in the middle of such a run.
threading.Thread(target=session.run, args=(y, {x: np.zeros(50_000)}), daemon=True).start()
threading.Event().wait(0.1)
"""


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
def test_ctrl_c_stops_jit_and_session(tmp_path):
    script = tmp_path / "child.py"
    script.write_text(CHILD)
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.split() == ["stopped", "10000000.0"] * 2 + ["stopped", "1000000.0"]
