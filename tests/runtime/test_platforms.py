"""What other platforms lack, imitated in a process of its own."""

import subprocess
import sys


def run(source):
    done = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr


def test_code_loads_without_jitlink():
    run("""
import llvmlite.binding as llvm, numpy as np, scipy.special, autodiff as ad
real = llvm.create_lljit_compiler
def as_on_windows(*args, use_jit_link=False, **options):
    if use_jit_link:
        raise RuntimeError("JITLink is not currently available on Windows")
    return real(*args, **options)
llvm.create_lljit_compiler = as_on_windows
slope, x = ad.grad(lambda x: np.sum(np.sin(x @ x) * scipy.special.gammaln(x))), np.arange(1.0, 10001).reshape(100, 100)
assert np.allclose(ad.jit(slope)(x / 1e4), slope(x / 1e4))
""")


def test_compiled_code_fits_a_small_stack():
    run("""
import threading, numpy as np, autodiff as ad
from concurrent.futures import ThreadPoolExecutor
rng = np.random.default_rng(0)
def work(x, a, b):
    return np.fft.rfft(x).real ** 2, a @ a, np.linalg.solve(a, a[0]), np.linalg.eigh(b)[0], np.linalg.svd(b)[1]
args, fast = (rng.random((64, 1024)), rng.random((300, 300)), rng.random((3, 20, 20))), ad.jit(work)
threading.stack_size(128 * 1024)
with ThreadPoolExecutor(1) as thread:
    found = thread.submit(fast, *args).result()
assert fast.explain(*args).compiled and all(map(np.allclose, found, work(*args)))
""")
