"""Stale results, mutation, load, concurrency, faults and bad input. Expected values come from closed forms."""

import gc
import importlib
import math
import mmap
import multiprocessing
import os
import queue
import subprocess
import sys
import tempfile
import textwrap
import threading
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import autodiff as ad

X = np.array([0.3, -0.7, 1.1, 0.5])
pytestmark = pytest.mark.filterwarnings("ignore::autodiff.transforms.jit.NotCompiledWarning")
HANG = 60  # Seconds after which a thread or a process counts as stuck. Never a measure of speed.
MB = 2**20


@pytest.fixture
def frequent_switches():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


def expect(holds, message):
    if not holds:
        raise AssertionError(message)


def same(got, want, what, rtol=1e-9):
    """`got` is a plain value, or a tuple of them, with the shape and the entries of `want`."""
    if isinstance(want, tuple):
        expect(isinstance(got, (tuple, list)) and len(got) == len(want), f"{what}: not {len(want)} results")
        for part, wanted in zip(got, want):
            same(part, wanted, what, rtol)
        return
    expect(isinstance(got, (np.ndarray, np.generic, float, int)), f"{what}: a {type(got).__name__} came back")
    expect(np.shape(got) == np.shape(want), f"{what}: shape {np.shape(got)} for {np.shape(want)}")
    scale = np.max(np.abs(want), where=np.isfinite(want), initial=0)
    if not np.allclose(got, want, rtol=rtol, atol=rtol * scale, equal_nan=True):
        raise AssertionError(f"{what}: {got} for {want}")


def each_call(function, args, want, what, rtol=1e-9):
    """Three calls, because the one that traces proves nothing about the ones that replay."""
    for call in (1, 2, 3):
        same(function(*args), want, f"{what}, call {call}", rtol)


def raises(kinds, what, function, *args):
    try:
        result = function(*args)
    except BaseException as error:
        if isinstance(error, kinds):
            return
        raise
    raise AssertionError(f"{what}: no error, but {result!r}")


def resident():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def in_threads(*jobs):
    """Start the jobs together, and raise the first failure."""
    start, outcomes = threading.Barrier(len(jobs)), queue.SimpleQueue()

    def run(job):
        try:
            start.wait(HANG)
            outcomes.put(job())
        except Exception as error:
            outcomes.put(error)

    for job in jobs:
        threading.Thread(target=run, args=(job,), daemon=True).start()
    for _ in jobs:
        try:
            failure = outcomes.get(timeout=HANG)
        except queue.Empty:
            raise TimeoutError("a thread is stuck") from None
        if failure is not None:
            raise failure


def watch_shared_state():
    """A check that NumPy and `math` are as they are now, and so are the interpreter's switches once calls end."""
    modules = {name: dict(vars(sys.modules[name])) for name in ("numpy", "numpy.linalg", "math")}

    def switches():
        return np.geterr(), gc.isenabled(), sys.getrecursionlimit(), sys.gettrace(), sys.getprofile()

    def check(what, running=False):
        for name, attributes in modules.items():
            now = vars(sys.modules[name])
            changed = [key for key in attributes if key[0] != "_" and now.get(key) is not attributes[key]]
            expect(not changed, f"{what}: {name} has other {changed[:3]}")
        expect(running or switches() == before, f"{what}: {switches()} for {before}")

    before = switches()
    return check


def in_new_interpreter(script, cache):
    """The numbers that `script` prints, one row a line, with `cache` as its cache folder."""
    environment = {**os.environ, "AUTODIFF_CACHE_DIR": str(cache), "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True, timeout=HANG)
    if done.returncode:
        raise RuntimeError(f"exit status {done.returncode}: {done.stderr.strip()[-120:]}")
    return np.array([line.split() for line in done.stdout.splitlines()], dtype=float)


def import_source(folder, name, source):
    """A real module, so that `pickle` can find its functions by name."""
    Path(folder, f"{name}.py").write_text(textwrap.dedent(source))
    sys.path.insert(0, folder)
    return importlib.import_module(name)


# Stale compiled results

SCALE = 2.0


def response(x):
    return np.sin(x)


def test_stale_names():
    """A changed global, a changed closure cell and a redefined callee each reach the next compiled call."""
    global SCALE, response
    shift = 0.5

    def f(x):
        return SCALE * np.sum(response(x + shift))

    def check(slope, what):
        each_call(fast, [X], (f(X), SCALE * slope(X + shift)), what)

    fast = ad.jit(ad.value_and_grad(f))
    check(np.cos, "at first")
    SCALE = -3.0
    check(np.cos, "changed global")
    shift = 1.25
    check(np.cos, "changed closure cell")

    def response(x):
        return np.exp(x)

    check(np.exp, "redefined callee")


def test_stale_objects():
    """A changed attribute, dict entry and default argument each reach the next compiled call."""
    model, options = SimpleNamespace(spring=SimpleNamespace(stiffness=2.0)), {"power": 2}

    def stretch(x, rest=0.1):
        return x - rest

    def f(x):
        return model.spring.stiffness * np.sum(stretch(x) ** options["power"])

    def check(what):
        power = options["power"]
        each_call(fast, [X], (f(X), model.spring.stiffness * power * stretch(X) ** (power - 1)), what)

    fast = ad.jit(ad.value_and_grad(f))
    check("at first")
    model.spring.stiffness = 7.0
    check("changed attribute")
    model.spring = SimpleNamespace(stiffness=0.5)
    check("replaced object")
    options["power"] = 3
    check("changed dict entry")
    stretch.__defaults__ = (0.9,)
    check("changed default argument")


def test_stale_captured_arrays():
    """One entry changed in a large captured array is seen, even if only plain NumPy ever reads that array."""
    weights, data = np.linspace(1, 2, 100_000), np.linspace(0, 1, 100_000)

    def f(x):
        return np.sum(weights * x[0] ** 2) + data.mean() * np.sum(x)

    def check(what):
        each_call(fast, [X], (f(X), np.array([2 * X[0] * weights.sum(), 0, 0, 0]) + data.mean()), what)

    fast = ad.jit(ad.value_and_grad(f))
    check("at first")
    weights[54_321] = 5e4
    check("an operand changed in place")
    data[31_337] = 3e5
    check("an array changed that only .mean() reads")


def test_stale_control_flow():
    """A branch that flips and a while loop whose trip count changes follow each call's own values."""

    def branch(x):
        if np.sum(x) > 0:
            return np.sum(x**2)
        return np.sum(np.sin(x))

    def loop(x):
        while np.sum(x * x) < 100:
            x = 2 * x
        return np.sum(x * x)

    fast = ad.jit(ad.value_and_grad(branch))
    for x in (X, -X, 2 * X, -3 * X):
        each_call(fast, [x], (branch(x), 2 * x if x.sum() > 0 else np.cos(x)), f"branch at {x}")
    fast = ad.jit(ad.value_and_grad(loop))
    for size in (1, 1.01, 1e-3, 50, 4, 1e-9, 1):
        x = size * X
        each_call(fast, [x], (loop(x), 2 * loop(x) * x / (x @ x)), f"loop at size {size}")


def test_stale_mask_count():
    """A boolean mask may keep other entries, more, fewer or none, and `len` of the selection follows."""

    def f(x):
        kept = x[x > 0]
        return np.sum(kept**2) / (1 + len(kept))

    fast = ad.jit(ad.value_and_grad(f))
    for x in (X, np.roll(X, 1), -X, np.abs(X), -np.abs(X), X):
        each_call(fast, [x], (f(x), 2 * x * (x > 0) / (1 + np.sum(x > 0))), f"at {x}")


def test_stale_input_layout():
    """One compiled function is right for every shape, dtype, memory order and stride, and read-only input."""

    def ranks(shape):
        return np.arange(1.0, 1 + math.prod(shape)).reshape(shape)

    def f(x):
        return np.sum(np.sin(x) * ranks(x.shape))

    block = np.random.default_rng(0).normal(size=(6, 8))
    inputs = {
        "C order": block[:3, :4].copy(),
        "Fortran order": np.asfortranarray(block[:3, :4]),
        "strided": block[::2, ::2],
        "reversed": block[2::-1, 3::-1],
        "read-only": np.frombuffer(block.tobytes(), count=12).reshape(3, 4),
        "broadcast": np.broadcast_to(block[0, :4], (3, 4)),
        "float32": block[:3, :4].astype(np.float32),
        "another shape of the same size": block[:4, :3].copy(),
        "another rank": block[0].copy(),
        "C order again": block[3:, 4:].copy(),
    }
    fast = ad.jit(ad.value_and_grad(f))
    for what, x in inputs.items():
        each_call(fast, [x], (f(x), np.cos(x) * ranks(x.shape)), what, 1e-5 if x.dtype == np.float32 else 1e-9)
        expect(fast(x)[1].dtype == x.dtype, f"{what}: the gradient's dtype")


def test_stale_same_array_twice():
    """Passing one array twice neither merges the arguments for later calls nor hides a write from its alias."""
    fast = ad.jit(ad.grad(lambda a, b: np.sum(a * b**2), argnums=(0, 1)))
    for a, b in ((X, X), (X, X + 1), (X, X)):
        each_call(fast, [a, b], (b**2, 2 * a * b), "one array" if a is b else "two arrays")

    def double_first(a, b):
        a *= 2
        return np.sum(a * b)

    fast = ad.jit(double_first)
    for aliased in (False, False, True, True, False):
        a = X.copy()
        same(fast(a, a if aliased else X.copy()), (4 if aliased else 2) * (X @ X), f"write, aliased={aliased}")


def test_stale_shared_generator():
    """Each compiled call draws from a shared generator exactly as one call of the plain function would."""
    shared, mirror = np.random.default_rng(5), np.random.default_rng(5)
    fast = ad.jit(ad.value_and_grad(lambda a: np.sum((a * shared.normal(size=4) - X) ** 2)))
    for call in range(6):
        noise = mirror.normal(size=4)
        misfit = 0.7 * noise - X
        same(fast(0.7), (misfit @ misfit, 2 * misfit @ noise), f"call {call}")
    expect(shared.random() == mirror.random(), "the generator is in another state")


def test_stale_writes():
    """A write to an argument or a captured array happens once a call, also when a later branch flips."""

    def relax(state):
        state -= 0.1 * np.sin(state)
        if state[0] > 0.2:
            return np.sum(state)
        return np.sum(state**2)

    fast, ours, plain = ad.jit(relax), X.copy(), X.copy()
    for call in range(8):
        same((fast(ours), ours), (relax(plain), plain), f"argument, call {call}")

    visits = np.zeros(2)

    def counted(a):
        visits[1] += 1
        return a**2

    fast = ad.jit(ad.grad(counted))
    for call in range(1, 6):
        same((fast(1.5), visits), (3.0, np.array([0, call])), f"captured array, call {call}")


def test_stale_returned_arrays():
    """A returned array is the caller's: no later call overwrites it, and changing it changes nothing else."""
    grid = np.linspace(0, 1, 100_000)
    fast = ad.jit(lambda x: np.sin(x) * 2)
    for k, kept in enumerate([fast(grid + k) for k in range(5)]):
        same(kept, 2 * np.sin(grid + k), f"result {k} after later calls")

    weights = np.array([1.0, 2.0, 3.0, 4.0])
    for gradient in (ad.grad(lambda x: weights @ x), ad.jit(ad.grad(lambda x: weights @ x))):
        for call in range(4):
            result = gradient(X)
            same(result, np.arange(1.0, 5.0), f"constant gradient, call {call}")
            expect(result.flags.writeable, "the gradient is read-only")
            result *= -1
            same(weights, np.arange(1.0, 5.0), "the captured array after the caller's write")


# Mutation


def test_tape_scratch_buffer():
    """A scratch buffer that is refilled on every pass of a loop counts with the values that each pass saw."""
    rates, scratch = np.array([1.0, 0.5, -2.0, 0.25]), np.empty(4)

    def f(x):
        total = 0.0
        for k in range(1, 6):
            np.multiply(rates, k, out=scratch)
            total = total + np.sum(np.sin(x * scratch))
        return total

    want = f(X), sum(k * rates * np.cos(k * rates * X) for k in range(1, 6))
    each_call(ad.value_and_grad(f), [X], want, "eager")
    each_call(ad.jit(ad.value_and_grad(f)), [X], want, "compiled")


def test_tape_views():
    """A write through one view shows in its base and in the other views, but not in what was read before."""

    def f(x):
        y = x * 1.0
        head, square = y[:2], y.reshape(2, 2)
        before = np.sum(y * y)
        head *= x[2:]
        square.T[0, 1] = 5.0
        return before + np.sum(y * y) + square[0, 0]

    a, b, c, d = X
    want = f(X), 2 * X + np.array([2 * a * c * c + c, 2 * b * d * d, 2 * a * a * c + a, 2 * b * b * d + 2 * d])
    each_call(ad.value_and_grad(f), [X], want, "eager")
    each_call(ad.jit(ad.value_and_grad(f)), [X], want, "compiled")


# Load


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_load_memory_flat():
    """Neither resident memory nor the count of Python objects grows over thousands of calls on fresh data."""
    grid, calls = np.linspace(0, 1, 20_000), 2_000

    def f(a, data):
        misfit = a * data - 1
        return np.sum(misfit * misfit)

    def run(gradient, count):
        for k in range(count):
            data = grid + k
            result = gradient(0.5, data)
        same(result, 2 * np.sum((0.5 * data - 1) * data), "the last call")
        return resident(), sys.getallocatedblocks()

    for what, gradient in (("eager", ad.grad(f)), ("compiled", ad.jit(ad.grad(f)))):
        warm = run(gradient, 300)
        size, blocks = np.subtract(run(gradient, calls), warm)
        expect(size < 30 * MB, f"{what}: grew by {size // MB} MB")
        expect(blocks < calls / 2, f"{what}: {blocks} more objects after {calls} calls")


def test_load_compiled_loop_growth():
    """With ten times the steps, a warm compiled loop runs no more lines of Python."""

    def f(decay, series):
        level = 0.0
        for t in range(len(series)):
            level = decay * level + series[t]
        return level

    def lines_run(steps):
        fast, events = ad.jit(ad.value_and_grad(f)), []
        series, age = np.cos(np.arange(steps)), np.arange(steps)[::-1]
        want = series @ 0.99**age, series @ (age * 0.99 ** (age - 1))
        each_call(fast, [0.99, series], want, f"{steps} steps")

        def count(frame, event, argument):
            events.append(event)
            return count

        sys.settrace(count)
        try:
            fast(0.99, series)
        finally:
            sys.settrace(None)
        return len(events)

    short, long = lines_run(50), lines_run(500)
    expect(long < short + 200, f"{short} lines of Python for 50 steps, {long} for 500")


# Concurrency and faults


def test_fault_threads_share_function(frequent_switches):
    """Four threads that share one eager and one cold compiled gradient each get their own answers."""

    def f(a, data):
        return np.sum(np.sin(a * data) * data) * np.mean(a * data)

    def work(k):
        data = np.linspace(0, 1 + k, 20_000 + 1_000 * (k % 2))
        for call in range(40):
            a = 0.1 * k + 0.01 * call + 0.1
            want = f(a, data), np.sum(np.cos(a * data) * data**2) * a * data.mean() + f(a, data) / a
            same(fast(a, data), want, f"compiled, thread {k}")
            same(eager(a, data), want, f"eager, thread {k}")

    eager, fast = ad.value_and_grad(f), ad.jit(ad.value_and_grad(f))
    in_threads(*[partial(work, k) for k in range(4)])


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_fault_fork():
    """After compiled code has run on many threads, a forked child runs it and compiles more; so does the parent."""
    data = np.linspace(0, 1, 2_000_000)
    fast = ad.jit(ad.grad(lambda a, data: np.sum(np.exp(a * data))))

    def work(a):
        each_call(fast, [a, data], np.sum(data * np.exp(a * data)), f"at {a}")
        other = ad.jit(lambda data: np.sum(np.tanh(a * data)))
        each_call(other, [data], np.sum(np.tanh(a * data)), f"a new function at {a}")

    def in_child():
        try:
            send.send(work(0.7))
        except Exception as error:
            send.send(error if isinstance(error, AssertionError) else RuntimeError(repr(error)))

    work(0.5)
    fork = multiprocessing.get_context("fork")
    receive, send = fork.Pipe(duplex=False)
    child = fork.Process(target=in_child)
    child.start()
    send.close()
    try:
        failure = receive.recv() if receive.poll(HANG) else TimeoutError("the child is stuck")
    finally:
        child.kill()
        child.join()
    if failure:
        raise failure
    work(0.9)


def test_fault_pickle_to_pool():
    """A compiled gradient that has already run can be sent to a pool of new processes, and still works here."""
    with tempfile.TemporaryDirectory() as folder:
        model = import_source(folder, "pooled_model", "def energy(x):\n    return (x**4).sum()\n")
        fast, points = ad.jit(ad.value_and_grad(model.energy)), [X + k for k in range(6)]
        each_call(fast, [X], (np.sum(X**4), 4 * X**3), "before")
        with multiprocessing.get_context("spawn").Pool(2) as pool:
            results = pool.map_async(fast, points).get(HANG)
    for x, result in zip(points, results):
        same(result, (np.sum(x**4), 4 * x**3), "in the pool")
    each_call(fast, [X], (np.sum(X**4), 4 * X**3), "afterwards")


def test_fault_interrupted():
    """An exception or Ctrl-C inside the function reaches the caller, and leaves NumPy and the next call right."""
    untouched = watch_shared_state()

    def f(x):
        y = np.sin(x) * x
        if trouble:
            raise trouble("inside the function")
        return np.sum(y)

    for kind in (ZeroDivisionError, KeyboardInterrupt):
        for function in (ad.value_and_grad(f), ad.jit(ad.value_and_grad(f))):
            for x in (X, X[:3]):
                trouble = kind
                raises(kind, kind.__name__, function, x)
                untouched(f"after {kind.__name__}")
                trouble = None
                each_call(function, [x], (f(x), np.sin(x) + x * np.cos(x)), f"after {kind.__name__}")


def test_fault_leaked_tensor():
    """A tensor that outlives its function acts as a constant of the same value."""
    leaked = []

    def leaky(a):
        leaked.append(a * a)
        return 2 * leaked[-1]

    same(ad.grad(leaky)(3.0), 12.0, "the leaking call")
    old = leaked[0]
    for f, want in ((lambda a: 2 * old, (18.0, 0.0)), (lambda a: np.sin(a) * old, (9 * np.sin(1), 9 * np.cos(1)))):
        for what, function in (("eager", ad.value_and_grad(f)), ("compiled", ad.jit(ad.value_and_grad(f)))):
            each_call(function, [1.0], want, what)
    same(ad.grad(leaky)(4.0), 16.0, "the leaking call again")


def test_fault_damaged_cache():
    """Truncated, empty or garbage cache files, and a cache folder that cannot be written, change no result."""
    source = """
        import numpy as np
        import autodiff as ad

        data = np.linspace(0, 1, 200_000)
        fast = ad.jit(ad.value_and_grad(lambda a, data: ((a * data - 1) ** 4).sum()))
        for _ in range(3):
            print(*map(float, fast(0.5, data)))
    """
    data = np.linspace(0, 1, 200_000)
    want = np.array(3 * [[np.sum((0.5 * data - 1) ** 4), 4 * np.sum((0.5 * data - 1) ** 3 * data)]])
    damages = {
        "truncated files": lambda content: content[: len(content) // 2],
        "garbage files": lambda content: np.random.default_rng(0).bytes(len(content)),
        "empty files": lambda content: b"",
    }
    with tempfile.TemporaryDirectory() as folder:
        script, cache, locked = Path(folder, "fit.py"), Path(folder, "cache"), Path(folder, "locked")
        script.write_text(textwrap.dedent(source))
        same(in_new_interpreter(script, cache), want, "a new cache")
        whole = {path: path.read_bytes() for path in cache.rglob("*") if path.is_file()}
        expect(whole, "nothing was stored in AUTODIFF_CACHE_DIR")
        for what, damage in damages.items():
            for path, content in whole.items():
                path.unlink(missing_ok=True)
                path.write_bytes(damage(content))
            same(in_new_interpreter(script, cache), want, what)
        locked.mkdir(mode=0o500)
        same(in_new_interpreter(script, locked), want, "a read-only folder")
        # Root may write to a read-only folder, but nobody can make a folder inside a file.
        same(in_new_interpreter(script, script / "cache"), want, "a folder that cannot be made")


# Bad input


def test_input_numpy_errors():
    """Warm compiled code raises IndexError on a bad index and LinAlgError on a singular matrix, then carries on."""
    fast = ad.jit(ad.grad(lambda x, index: np.sum(x[index] ** 2)))
    each_call(fast, [X, np.array([0, 2, 2])], 2 * X * [1, 0, 2, 0], "good indices")
    for bad in (4, -5, 2**32, -(2**40)):
        raises(IndexError, f"index {bad}", fast, X, np.array([0, bad, 2]))
    each_call(fast, [X, np.array([-1, -4, 3])], 2 * X * [1, 0, 0, 2], "negative indices")

    regular, singular = np.array([[0.0, 2.0], [1.0, 3.0]]), np.array([[1.0, 2.0], [2.0, 4.0]])
    eager = ad.grad(lambda b, matrix: np.sum(np.linalg.solve(matrix, b)))
    for function in (eager, ad.jit(eager)):
        for _ in range(2):
            each_call(function, [X[:2], regular], np.array([-1.0, 1.0]), "a regular matrix")
            raises(np.linalg.LinAlgError, "a singular matrix", function, X[:2], singular)


def test_input_empty_and_not_finite():
    """Empty arrays, NaN and infinities give what NumPy gives, also in code that was compiled on ordinary values."""
    eager = ad.value_and_grad(lambda x: np.sum(x * x))
    for function in (eager, ad.jit(eager)):
        for x in (X, np.zeros(0), np.zeros((3, 0)), np.array([1, np.nan, np.inf, -2])):
            each_call(function, [x], (np.sum(x * x), 2 * x), f"squares of {x}")

    def f(x):
        return x - x, x * 0, np.exp(x), np.log(x), np.tanh(x), np.maximum(x, 0), np.max(x), np.sum(x)

    fast, ordinary = ad.jit(f), np.linspace(0.5, 2, 37)
    for special in (1.0, np.nan, np.inf, -np.inf, 0.0, -1.0):
        for place in (5, 36):
            x = ordinary.copy()
            x[place] = special
            with np.errstate(all="ignore"):
                each_call(fast, [x], f(x), f"{special} at {place}")


def test_input_wrong_kinds():
    """An array result or a string to differentiate is an `ad.Error`; strings and None pass as other arguments."""
    for finish in (lambda function: function, ad.jit):
        raises(ad.Error, "an array result", finish(ad.grad(lambda x: np.sin(x))), X)
        raises(ad.Error, "a string to differentiate", finish(ad.grad(lambda x: x * 2)), "1.5")
        raises((ad.Error, TypeError), "None to differentiate", finish(ad.grad(lambda x: x * 2)), None)

    def f(x, kind, weights):
        terms = x**2 if kind == "square" else x**3
        return np.sum(terms if weights is None else weights * terms)

    fast = ad.jit(ad.grad(f))
    each_call(fast, [X, "square", None], 2 * X, "a string and None")
    each_call(fast, [X, "cube", None], 3 * X**2, "another string")
    each_call(fast, [X, "cube", X + 2], 3 * X**2 * (X + 2), "an array for None")
