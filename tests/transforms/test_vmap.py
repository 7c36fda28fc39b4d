import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import autodiff as ad

RNG = np.random.default_rng(0)


def test_axes_and_containers():
    a, b = RNG.normal(size=(3, 4)), RNG.normal(size=3)
    out = ad.vmap(lambda p, c: {"y": p["a"] * c, "c": c}, ({"a": 1}, None), {"y": 1, "c": None})({"a": a}, b)
    assert_allclose(out["y"], a * b[:, None])
    assert_array_equal(out["c"], b)


def test_nested_batches_and_closures():
    x, y = np.arange(3.0), np.arange(4.0)
    assert_array_equal(ad.vmap(lambda a: ad.vmap(lambda b: a * b)(y))(x), np.outer(x, y))


def test_per_example_gradients_and_the_gradient_of_a_batch():
    w, xs = RNG.normal(size=3), RNG.normal(size=(5, 3))
    each = np.cos(xs @ w)[:, None] * xs
    assert_allclose(ad.vmap(ad.grad(lambda w, x: np.sin(w @ x)), (None, 0))(w, xs), each)
    assert_allclose(ad.grad(lambda w: ad.vmap(lambda x: np.sin(w @ x))(xs).sum())(w), each.sum(0))


def test_a_branch_on_values_falls_back_on_a_loop():
    def f(x):
        return x * x if x > 0 else -x

    x = np.array([-1.0, 2.0])
    assert_array_equal(ad.vmap(f)(x), [1, 4])
    assert_array_equal(ad.vmap(ad.grad(f))(x), [-1, 4])
    assert_array_equal(ad.grad(lambda x: ad.vmap(f)(x).sum())(x), [-1, 4])


KEYS = [
    lambda i: i,
    lambda i: (slice(None), i),
    lambda i: (i, slice(None), i),
    lambda i: (..., i, None),
    lambda i: (0, slice(1, None), i),
    lambda i: (None, slice(None), i, [0, 1]),
]


@pytest.mark.parametrize("key", KEYS)
@pytest.mark.parametrize("index_shape", [(), (2,)])
@pytest.mark.parametrize("mapped", [(0, 0, 0), (0, None, None), (None, 0, None), (None, None, 0), (0, None, 0)])
def test_batched_reads_and_writes_match_a_loop(key, index_shape, mapped):
    def f(x, i, v):
        y = x * np.ones(())
        y[key(i)] = v * x[key(i)] ** 2
        return np.sum(y * np.sin(np.arange(27)).reshape(3, 3, 3)), x[key(i)]

    batch = RNG.normal(size=(4, 3, 3, 3)), RNG.integers(-3, 3, (4, *index_shape)), RNG.normal(size=4)
    args = [x if axis == 0 else x[0] for x, axis in zip(batch, mapped)]
    derive = ad.grad(f, has_aux=True)
    rows = [derive(*[x[row] if axis == 0 else x for x, axis in zip(args, mapped)]) for row in range(4)]
    for got, wanted in zip(ad.vmap(derive, mapped)(*args), zip(*rows)):
        assert_allclose(got, wanted)


def test_sizes_must_agree():
    with pytest.raises(ad.Error, match=r"\[2, 3\]"):
        ad.vmap(np.add)(np.ones(2), np.ones(3))
    with pytest.raises(ad.Error, match="in_axes=None"):
        ad.vmap(np.add)(np.ones(2), 1.0)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: ad.vmap(np.sin, in_axes=None)(np.ones(2)), "nothing to map"),
        (lambda: ad.vmap(np.sin, in_axes="rows")(np.ones(2)), "in_axes does not fit"),
        (lambda: ad.vmap(np.sin, out_axes=1)(np.ones(2)), "out_axes is 1"),
        (lambda: ad.vmap(lambda x: x[x > 0])(np.tri(2)), "shapes differ"),
    ],
)
def test_bad_axes_and_ragged_results_are_explained(call, cause):
    with pytest.raises(ad.Error, match=cause):
        call()
