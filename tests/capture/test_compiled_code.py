"""Ways through code that has no Python to follow, and code that is compiled from Python or runs in other threads."""

import ctypes
import hashlib
import json
import math
import queue
import struct
import threading
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.pool import ThreadPool
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.spatial import ConvexHull

import autodiff as ad
import gradients
from gradients.registry import remove

POINT = np.array([0.63, 1.27, 0.38])


@pytest.fixture(autouse=True)
def leave_the_table_alone():
    before = set(gradients.table().values())
    yield
    for entry in set(gradients.table().values()) - before:
        remove(entry.function)


def opaque(x):
    return np.frombuffer(np.ascontiguousarray(x, float).tobytes()).reshape(np.shape(x))


def legacy_filter(rate, signal, out, *, start):
    rate, level = opaque(rate), opaque(start)
    for at, sample in enumerate(opaque(signal)):
        out[at] = level = rate * level + math.sin(sample)
    return level, len(signal)


def python_filter(rate, signal, out, *, start):
    level = start
    for at, sample in enumerate(signal):
        out[at] = level = rate * level + math.sin(sample)
    return level, len(signal)


BUFFER = np.zeros(3)


def library_loss(x):
    last, count = legacy_filter(x[0], x * x, BUFFER, start=x[1])
    return last * count + np.sum(BUFFER**2)


WAYS = {
    "substitute": lambda: gradients.substitute(legacy_filter, python_filter),
    "differences": lambda: ad.by_differences(legacy_filter),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_function_is_found_where_a_library_calls_it(agrees, way):
    with pytest.raises(ad.Error, match="by_differences"):
        ad.grad(library_loss)(POINT)
    WAYS[way]()
    agrees(library_loss)
    library_loss(POINT)  # The buffer now holds what the next call writes.
    gradient = ad.grad(library_loss)(POINT)
    assert gradient == pytest.approx(ad.numerical_gradient(library_loss, POINT))
    assert ad.jvp(library_loss, (POINT,), (POINT,))[1] == pytest.approx(gradient @ POINT)


@pytest.mark.parametrize("way", WAYS)
def test_it_compiles(way):
    WAYS[way]()

    def loss(x):
        out = np.zeros(3)
        return legacy_filter(x[0], x * x, out, start=x[1])[0] + np.sum(out**2)

    fast = ad.jit(ad.grad(loss))
    for x in (POINT, 1.1 * POINT):
        assert fast(x) == pytest.approx(ad.grad(loss)(x))
    assert fast.explain(POINT).compiled


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (lambda rate, *args, start: python_filter(1.001 * rate, *args, start=start), r"the result\[0\] holds"),
        (lambda rate, signal, out, start: python_filter(rate, signal, out.copy(), start=start), r"args\[2\] holds"),
    ],
)
def test_a_substitute_that_computes_something_else_is_refused(wrong, message):
    gradients.substitute(legacy_filter, wrong)
    BUFFER[:] = 0
    with pytest.raises(ad.Error, match=message):
        ad.grad(library_loss)(POINT)


class Shape:
    def __init__(self, corners):
        self.corners = corners

    def area(self):
        return ConvexHull(self.corners).volume

    def remember(self):
        self.corners = 2 * opaque(self.corners)


def triangle(x):
    return Shape(np.array([[0, 0], [x[0], 0], [x[2], x[1]]]))


def test_differences_find_the_numbers_within_objects(agrees):
    ad.by_differences(Shape.area)
    agrees(lambda x: triangle(x).area() ** 2)


def test_differences_serve_as_a_decorator_and_take_complex_numbers():
    cube = ad.by_differences(lambda z: {"cube": complex(z) ** 3})
    assert cube(2.0) == {"cube": 8}
    assert ad.grad(lambda z: abs(cube(z)["cube"]))(1 + 2j) == pytest.approx(ad.grad(lambda z: abs(z**3))(1 + 2j))
    assert np.allclose(ad.jacobian(ad.by_differences(lambda x: np.sin(opaque(x))))(POINT), np.diag(np.cos(POINT)))


@pytest.mark.parametrize(
    ("f", "transform", "message"),
    [
        (lambda x: x**2 + 1e-2 * math.sin(1e12 * x), ad.grad, "uncertain"),
        (lambda x: x + np.random.default_rng().normal(), ad.grad, "other results"),
        (lambda x: x**3, ad.hessian, "second derivative"),
    ],
)
def test_differences_that_cannot_be_trusted_are_refused(f, transform, message):
    with pytest.raises(ad.Error, match=message):
        transform(ad.by_differences(f))(1.3)


def test_differences_refuse_a_function_that_keeps_its_results():
    ad.by_differences(Shape.remember)
    with pytest.raises(ad.Error, match="assigns to 'corners'"):
        ad.grad(lambda x: (triangle(x).remember(), x[0])[1])(POINT)


def test_a_function_of_a_c_library_takes_a_substitute(agrees):
    sine = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_double)(math.sin)
    gradients.substitute(sine, np.sin)
    agrees(lambda x: sine(x[0]) * sine(2.0))


def in_threads(task, x):
    results = [None] * 3
    threads = [threading.Thread(target=lambda at: results.__setitem__(at, task(x[at])), args=(at,)) for at in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return results


def in_pool(kind, use):
    def run(task, x):
        with kind(2) as pool:
            return list(use(pool, task, x))

    return run


@pytest.mark.parametrize(
    "spread",
    [
        in_threads,
        in_pool(ThreadPoolExecutor, lambda pool, task, x: pool.map(task, x)),
        in_pool(ThreadPoolExecutor, lambda pool, task, x: [job.result() for job in [pool.submit(task, v) for v in x]]),
        in_pool(ThreadPool, lambda pool, task, x: pool.map(task, x)),
        in_pool(ThreadPool, lambda pool, task, x: [pool.apply(task, (v,)) for v in x]),
    ],
)
def test_work_in_other_threads_is_followed(agrees, spread):
    agrees(lambda x: sum(spread(lambda v: math.exp(v * x[0]), x)))


POOL = ThreadPoolExecutor(1)


@pytest.mark.parametrize(
    "spread",
    [
        in_pool(ThreadPoolExecutor, lambda pool, task, x: pool.map(task, x)),
        lambda task, x: [job.result() for job in [POOL.submit(task, v) for v in x]],
    ],
)
def test_work_in_a_pool_compiles(compiles, spread):
    compiles(lambda x: sum(spread(lambda v: math.exp(v * x[0]), x)))


def test_a_task_may_wait_for_its_caller():
    def f(x):
        mail = queue.Queue()
        with ThreadPoolExecutor(1) as pool:
            job = pool.submit(lambda: math.exp(mail.get()))
            mail.put(x[0])
            return job.result()

    assert ad.grad(f)(POINT)[0] == pytest.approx(math.exp(POINT[0]))


def test_numba_functions_are_followed(agrees, compiles):
    numba = pytest.importorskip("numba")

    @numba.njit
    def smooth(x):
        out = np.zeros(len(x))
        for at in numba.prange(len(x)):
            out[at] = math.exp(x[at]) * x[at - 1]
        return out

    softened = numba.vectorize(lambda v: v * v if v > 0.5 else v)
    agrees(lambda x: smooth(x).sum() + softened(x).sum())
    compiles(lambda x: smooth(x).sum() + softened(x).sum() + smooth(POINT)[0])


SCALE = 3.0


def test_numexpr_expressions_are_followed(agrees, compiles):
    numexpr = pytest.importorskip("numexpr")

    def f(x):
        ones = np.ones(3)  # noqa: F841
        plain = numexpr.evaluate("2 * ones")
        return (
            numexpr.evaluate("sum(where(x > 0.5, exp(x), x**2) * SCALE * w)", {"x": x, "w": plain})
            + numexpr.evaluate("x / ones")[0]
        )

    agrees(f)
    compiles(f)


@pytest.mark.parametrize(
    "use", [hashlib.md5, hashlib.sha256().update, lambda x: eval(str(x.tolist())), lambda x: float(repr(x[0])), bytes]
)
def test_no_raw_error_comes_from_our_types(use):
    with pytest.raises(ad.Error, match=r"test_compiled_code\.py"):
        ad.grad(lambda x: (use(x), x[0])[1])(POINT)


def test_the_standard_library_takes_fresh_arrays_and_shows_values():
    def f(x):
        assert hashlib.md5(np.ones(2)).digest() == hashlib.md5(struct.pack("2d", 1, 1)).digest()
        assert json.dumps({"loss": x[0]}) == '{"loss": 0.63}'
        return x[0]

    assert ad.grad(f)(POINT)[0] == 1


@pytest.mark.parametrize(
    "write", [lambda a: struct.pack_into("d", a, 40, 99.0), lambda a: __import__("io").BytesIO(bytes(48)).readinto(a)]
)
def test_a_write_by_the_standard_library_leaves_the_gradient_alone(write):
    data = SimpleNamespace(weights=np.ones(1000))
    assert np.all(ad.grad(lambda x: (np.sum(data.weights * x), write(data.weights))[0])(np.ones(1000)) == 1)
