"""Random programs of views and writes give NumPy's values, and gradients that match differences."""

import copy
import random
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose

import autodiff as ad


def random_key(rng, shape, basic=False):
    def entry(size):
        options = [slice(None), slice(1, None), slice(None, None, -1), slice(None, None, 2)]
        if size:
            options += [rng.randrange(-size, size)] * 2 + ([] if basic else [[rng.randrange(size) for _ in "ab"]])
        return rng.choice(options)

    return tuple(entry(size) for size in shape[: rng.randint(1, len(shape))]) if shape else ...


DERIVED = [
    lambda rng, a: a[random_key(rng, a.shape)],
    lambda rng, a: a[random_key(rng, a.shape, basic=True)],
    lambda rng, a: a.T,
    lambda rng, a: a.reshape(-1),
    lambda rng, a: a.ravel(),
    lambda rng, a: a.flatten(),
    lambda rng, a: a.copy(),
    lambda rng, a: copy.deepcopy(a),
    lambda rng, a: a[None],
    lambda rng, a: np.squeeze(a),
    lambda rng, a: np.sin(a),
    lambda rng, a: a.real,
    lambda rng, a: a.view(float) if a.ndim and a.size and a.flags.c_contiguous else np.ones_like(a) * np.cos(a),
    lambda rng, a: a.imag if np.iscomplexobj(a) else a * (1 + 0.5j),
    lambda rng, a: np.einsum("ii->i", a) if a.ndim == 2 and len(a) == a.shape[1] else a,
]


def write(rng, a, other):
    scalar, key = np.cos(np.sum(np.real(other))), random_key(rng, a.shape)
    kind = rng.randrange(7)
    if kind == 0:
        a[key] = scalar
    elif kind == 1:
        a[key] *= scalar
    elif kind == 2:
        a[key] = np.sin(a[key]) + scalar
    elif kind == 3:
        a += scalar
    elif kind == 4 and a.size:
        a.flat[rng.randrange(a.size)] = scalar
    elif kind == 5 and a.size:
        a[tuple(rng.randrange(size) for size in a.shape)] += scalar
    else:
        np.multiply(a, scalar, out=a)


def program(x, seed):
    rng, pool, total = random.Random(seed), [x, x.T * 2], 0.0
    for _ in range(25):
        a = rng.choice(pool)
        action = rng.random()
        if action < 0.45:
            pool.append(rng.choice(DERIVED)(rng, a))
        elif action < 0.8 and isinstance(a, np.ndarray):
            write(rng, a, rng.choice(pool))
        else:
            total = total + np.sum(np.real(a * a))
    return total + sum(np.sum(np.real(a * (1 + 2j)).ravel() * np.cos(np.arange(a.size))) for a in pool)


@pytest.mark.parametrize("seed", range(400))
def test_random_program(seed, monkeypatch):
    if seed % 3 == 0:
        monkeypatch.setattr("autodiff.tensor.tensor._MANY_ENTRIES", 0)  # The routes of large views.
    x, v = 0.3 * np.random.default_rng(seed).normal(size=(2, 3, 3))
    x = np.asfortranarray(x) if seed % 4 == 0 else x

    def at(step):
        moved = x.copy("K")
        moved += step * v
        return program(moved, seed)

    value, gradient = ad.value_and_grad(program)(x, seed)
    assert value == pytest.approx(at(0), rel=1e-10)
    assert np.sum(gradient * v) == pytest.approx(
        (8 * (at(5e-7) - at(-5e-7)) - at(1e-6) + at(-1e-6)) / 6e-6, rel=1e-5, abs=1e-6
    )
    assert ad.jvp(lambda x: program(x, seed), (x,), (v,))[1] == pytest.approx(np.sum(gradient * v))


@pytest.mark.parametrize("seed", range(60))
def test_second_derivatives_of_a_random_program(seed):
    x, v = 0.3 * np.random.default_rng(seed).normal(size=(2, 3, 3))
    gradient = ad.grad(program)
    expected = (gradient(x + 1e-6 * v, seed) - gradient(x - 1e-6 * v, seed)) / 2e-6
    assert_allclose(np.tensordot(ad.hessian(program)(x, seed), v), expected, rtol=1e-4, atol=1e-5)
    assert_allclose(ad.hvp(program)(x, v, seed), expected, rtol=1e-4, atol=1e-5)
    assert_allclose(
        ad.vmap(gradient, (0, None))(np.stack([x, v]), seed), [gradient(x, seed), gradient(v, seed)], atol=1e-12
    )


def by_entry(u, t, rate):
    u[t, 0] = rate * np.sin(u[t - 1, 0])


def by_row(u, t, rate):
    u[t] = rate * np.sin(u[t - 1])


def by_chained_index(u, t, rate):
    u[t][0] = rate * np.sin(u[t - 1][0])


def through_views(u, t, rate):
    u.T[0, t] = rate * np.sin(u.reshape(-1)[2 * t - 2])


def by_row_of_a_view(u, t, rate):
    inner = u[:-1, ::-1]
    inner[t] = rate * np.sin(inner[t - 1, :])


@pytest.mark.parametrize("step", [by_entry, by_row, by_chained_index, through_views, by_row_of_a_view])
def test_a_write_does_not_copy_the_array(step):
    """A copy, forward or backward, would show as a second or third array at once."""

    def f(rate):
        u = np.ones((200_000, 2)) * rate
        u[0] = 1.0
        step(u, 1, rate)
        before = tracemalloc.get_traced_memory()[0]
        tracemalloc.reset_peak()
        for t in range(2, 20):
            step(u, t, rate)
        assert tracemalloc.get_traced_memory()[1] - before < u.nbytes / 4
        return u[19, 0]

    tracemalloc.start()
    try:
        gradient = ad.grad(f)(1.5)
    finally:
        tracemalloc.stop()
    value, slope = 1.0, 0.0
    for _ in range(19):
        value, slope = 1.5 * np.sin(value), np.sin(value) + 1.5 * np.cos(value) * slope
    assert_allclose(gradient, slope)


def test_entries_read_through_large_views_reach_their_places():
    def f(x):
        return x.T[3, 1] + 2 * x.reshape(-1)[-1] + 3 * x[1:, ::-2][0, 2] + 4 * np.broadcast_to(x, (2, 90, 100))[1, 0, 0]

    expected = np.zeros((90, 100))
    expected[[1, 89, 1, 0], [3, 99, 95, 0]] = 1, 2, 3, 4
    assert_allclose(ad.grad(f)(np.ones((90, 100))), expected)


def test_a_tensor_passes_for_the_plain_value():
    def f(x):
        assert isinstance(x, np.ndarray) and not np.isscalar(x)
        assert isinstance(x[0], float) and np.isscalar(x[0])
        assert (f"{x[0]:.2f}", str(x), len(x), int(x[1]), round(x[0])) == ("1.25", "[1.25 2.  ]", 2, 2, 1)
        return x[0]

    assert_allclose(ad.grad(f)(np.array([1.25, 2.0])), [1, 0])


def test_scalars_are_immutable_and_zero_dimensional_arrays_are_not():
    def f(x):
        alias = x
        x *= 3
        return alias

    assert (ad.grad(f)(1.0), ad.grad(f)(np.ones(()))) == (1, 3)


@pytest.mark.parametrize(
    ("act", "kind"),
    [
        (lambda x: x[5], IndexError),
        (lambda x: x[np.array([True])], IndexError),
        (lambda x: x[0.5], IndexError),
        (lambda x: x.reshape(3), ValueError),
        (lambda x: x + np.ones(3), ValueError),
        (lambda x: x.__setitem__(slice(None), x[[0, 1, 1]]), ValueError),
        (lambda x: np.broadcast_to(x, (2, 2)).__setitem__(0, 1.0), ValueError),
        (lambda x: x.__iadd__(1j), TypeError),
        (lambda x: x.__iadd__(np.ones((2, 2))), ValueError),
    ],
)
def test_numpys_errors_are_kept(act, kind):
    with pytest.raises(kind):
        ad.grad(act)(np.ones(2))


@pytest.mark.parametrize(
    "make",
    [
        lambda a: np.asfortranarray(a) * 2,
        lambda a: np.sin(a.copy("F")),
        lambda a: a.T.copy() + 1,
        lambda a: a.astype(float, order="F"),
        lambda a: a.T.astype(complex, order="C", copy=False),
        lambda a: np.multiply(a, 2, order="F"),
    ],
)
@pytest.mark.parametrize("order", "CFK")
def test_the_order_in_memory_decides_what_ravel_shares(make, order):
    def f(x):
        u = make(x)
        u.ravel(order)[1] *= 7
        return np.sum(u.real * np.cos(np.arange(24)).reshape(u.shape))

    x = np.arange(1.0, 25).reshape(2, 3, 4)
    for both in (ad.value_and_grad(f), ad.jit(ad.value_and_grad(f))):
        assert both(x)[0] == pytest.approx(f(x.copy()))


def test_a_ufuncs_dtype_picks_the_loop_as_in_numpy():
    def f(x):
        return np.sum(np.absolute(x * (3 + 4j), dtype=float) + np.ldexp(x, 2, dtype=float) + np.less(x, 9, dtype=bool))

    value, gradient = ad.value_and_grad(f)(np.ones(2))
    assert (value, gradient.tolist()) == (20, pytest.approx([9, 9]))
    with pytest.raises(TypeError):
        ad.grad(lambda x: np.sum(np.add(x, x, dtype=int)))(np.ones(2))


def test_flat_takes_a_computed_index_without_a_guard():
    def f(x):
        y = x.T * 1
        y.flat[np.argmax(x) - 6] = 0
        return y.flat[np.argmin(x)] + np.sum(y * np.arange(6).reshape(3, 2))

    fast = ad.jit(ad.value_and_grad(f))
    for seed in range(5):
        x = np.random.default_rng(seed).normal(size=(2, 3))
        assert fast(x)[0] == pytest.approx(f(x))
    assert fast.explain(x).traces == 1
