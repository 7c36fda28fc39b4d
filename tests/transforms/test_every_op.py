"""For every entry of the table, the shorter and the leaner ways give what the plain ones give."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import autodiff as ad
import gradients
from gradients.sampling import sample_case

ENTRIES = {name: entry for name, entry in gradients.table().items() if entry.sample and entry.kind != "registered"}
# On their samples these branch on differentiated values that are equal, so only the tape can confirm the gradient.
ON_THE_TAPE = ("unique", "intersect1d", "setdiff1d", "setxor1d", "union1d", "trim_zeros", "pchip", "sosfiltfilt")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ENTRIES)
def test_sparse_checkpointed_and_second_derivatives(name):
    function, point = sample_case(ENTRIES[name], 1)
    x = np.concatenate([np.ravel(part) for part in point])
    edges, v = np.cumsum([0, *map(np.size, point)]), np.random.default_rng(0).normal(size=x.size)

    def f(flat):
        return function(*[flat[start : start + part.size].reshape(part.shape) for start, part in zip(edges, point)])

    def loss(flat):
        return np.sum(np.real(f(flat) ** 2))

    def same(found, expected):
        assert_allclose(found, expected, rtol=0, atol=1e-7 * np.abs(expected).max(initial=1))

    same(ad.jacobian(ad.checkpoint(f), sparse=True)(x).toarray(), dense := ad.jacobian(f)(x))
    same(ad.jacobian(f, sparse=True)(x).toarray(), dense)
    try:
        nested = ad.vjp(ad.grad(loss), x)[1](v)[0]
    except ad.NaNGradientError:  # The median's own deviation lies on the kink of abs, and stays there.
        nested = (ad.grad(loss)(x + 1e-6 * v) - ad.grad(loss)(x - 1e-6 * v)) / 2e-6
    same(ad.hvp(loss)(x, v), nested)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ENTRIES)
def test_compiled_code_gives_the_tapes_value_and_gradient(name):
    function, point = sample_case(ENTRIES[name], 2, np.complex128 if len(name) % 2 else np.float64)

    def value_and_gradients(*xs):
        value, pullback = ad.vjp(function, *xs)
        return value, *pullback(value)

    fast = ad.jit(value_and_gradients)
    for xs in (point, [x * 1.001 for x in point]):
        for found, expected in zip(fast(*xs), value_and_gradients(*xs), strict=True):
            assert_allclose(found, expected, rtol=0, atol=1e-7 * np.abs(expected).max(initial=1))
    assert fast.explain(*point).compiled or name.rpartition(".")[2].startswith(ON_THE_TAPE)
