"""Fresh arrays take differentiated values; writes never spoil a gradient."""

import copy
import operator
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import autodiff as ad

DATA = np.array([1.0, 2.0, 3.0])
LARGE = 1000  # Above the size up to which a tape copies a constant at once.


@pytest.mark.parametrize(
    "make",
    [
        lambda: np.zeros(3),
        lambda: np.array([1.0, 2.0, 3.0]),
        lambda: DATA.copy(),
        lambda: DATA.astype(float),
        lambda: copy.copy(DATA),
        lambda: copy.deepcopy([np.ones(2), {"a": DATA}])[1]["a"],
        lambda: np.linalg.eigh(np.diag(DATA)).eigenvalues,
        lambda: 2 * DATA,
        lambda: -DATA,
        lambda: np.sin(DATA),
        lambda: DATA[[2, 1, 0]],
        lambda: DATA[DATA > 0],
        lambda: np.arange(3) / 2,
        lambda: np.linspace(0, 1, 3),
        lambda: np.eye(3)[1],
        lambda: np.meshgrid(DATA, DATA)[0][0],
        lambda: np.random.default_rng(0).normal(size=3),
    ],
)
def test_a_fresh_array_takes_differentiated_values(agrees, make):
    def f(x):
        out = make()
        alias = out[1:]
        out[1] = x[0] * x[1]
        out += x
        return np.sum(alias * alias)

    agrees(f)
    assert DATA.tolist() == [1, 2, 3]


def store(a):
    a[:] = 5


def add(a):
    a += 1


def set_real(a):
    a.real = 5


@pytest.mark.parametrize(
    "write",
    [
        store,
        add,
        set_real,
        lambda a: store(a[::2]),
        lambda a: store(a.flat),
        lambda a: a.fill(5),
        lambda a: a.sort(),
        lambda a: np.ndarray.fill(a, 5),
        lambda a: np.exp(a, out=a),
        lambda a: np.exp(a, a),
        lambda a: a.clip(0, 0.5, a),
        lambda a: np.cumsum(a, out=a),
        lambda a: np.copyto(a, 5),
        lambda a: np.add.at(a, [0], 5),
        lambda a: np.put(a, [0], 5),
        lambda a: operator.setitem(memoryview(a), 0, 5.0),
        lambda a: np.random.default_rng(0).shuffle(a),
        lambda a: np.random.default_rng(0).random(out=a),
        lambda a: random.Random(0).shuffle(a),
        lambda a: list(map(store, [a])),
    ],
)
@pytest.mark.parametrize("fresh", [False, True])
def test_a_write_after_a_read_leaves_the_gradient_alone(write, fresh):
    original = np.linspace(1, 0, LARGE)
    outside = original.copy()

    def f(x):
        weights = original.copy() if fresh else outside
        total = np.sum(weights * x)
        write(weights)
        assert np.any(weights != original)
        return total

    assert np.array_equal(ad.grad(f)(np.ones(LARGE)), original)


def refill(a):
    a[:] = 5
    yield


class Refills:
    def __init__(self, array):
        self.array = array

    def __exit__(self, *error):
        pass

    def __enter__(self, *other):
        self.array[:] = 5
        return True

    __bool__ = __lt__ = __contains__ = __enter__


def enter(manager):
    with manager:
        pass


def in_a_thread(manager):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(manager.__enter__).result()


@pytest.mark.parametrize(
    ("make", "use"),
    [
        *[(Refills, use) for use in (enter, in_a_thread, lambda r: not r, lambda r: r < 1, lambda r: 1 in r)],
        *[(refill, use) for use in (next, list, lambda items: [None for _ in items])],
    ],
)
def test_a_write_by_python_that_is_not_followed_leaves_it_alone_too(make, use):
    weights = np.ones(LARGE)
    writer = make(weights)
    gradient = ad.grad(lambda x: (np.sum(weights * x), use(writer))[0])(np.ones(LARGE))
    assert np.all(weights == 5) and np.all(gradient == 1)


def test_tensors_pass_for_plain_values():
    def f(x):
        zeros = np.zeros(2)
        assert isinstance(x, np.ndarray) and type(x) is type(zeros) is np.ndarray
        assert isinstance(x[0], float) and np.isscalar(x[0]) and not np.isscalar(x)
        assert f"{x[1]:.3f}" == "2.000" and zeros.tobytes() == bytes(16)
        return x[0]

    assert ad.grad(f)(DATA).tolist() == [1, 0, 0]


def test_a_masked_array_keeps_its_mask_beside_a_fresh_array(agrees):
    masked = np.ma.array(DATA, mask=[0, 1, 0])
    agrees(lambda x: x[0] * (np.ones(3) * masked).sum() + x[1] * np.sum(np.multiply(np.ones(3), masked)))
