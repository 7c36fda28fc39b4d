"""Data whose number of rows changes on every call."""

import contextlib
import io

import numpy as np
import pytest
from scipy.special import expit, logsumexp

import autodiff as ad

GENERATOR = np.random.default_rng(0)
W = GENERATOR.normal(size=3)


def traces_over_lengths(function, lengths):
    """Holds `jit(function)` against `function` on data of these lengths, and gives the number of traces."""
    fast = ad.jit(function)
    for length in lengths:
        x, y = GENERATOR.normal(size=(length, 3)), GENERATOR.integers(0, 3, length)
        got, wanted = fast(W.copy(), x.copy(), y), function(W.copy(), x.copy(), y)
        assert np.shape(got) == np.shape(wanted)
        np.testing.assert_allclose(got, wanted, rtol=1e-10)
    with contextlib.redirect_stdout(io.StringIO()):
        plan = fast.explain(W.copy(), x, y)
    assert plan.compiled
    return plan.traces


def logistic(w, x, y):
    z = x @ w
    return np.mean(np.log1p(np.exp(z)) - (y > 0) * z) + np.sum(np.diff(expit(z)) ** 2) / len(x)


def softmax(w, x, y):
    logits = np.tanh(x * w) @ np.outer(w, w)
    return np.sum(logsumexp(logits, axis=1) - logits[np.arange(x.shape[0]), y])


def standardised(w, x, y):
    z = (x - x.mean(axis=0)) / x.std(axis=0)
    return np.linalg.slogdet(z.T @ z + np.diag(w**2))[1] + np.max(z @ w) + np.sum(np.log(x[1:, 0] ** 2 * w[0] ** 2))


def filtered(w, x, y):
    level, misfit = 0.0, 0.0
    for row, label in zip(x, y):
        level = np.tanh(level * w[0] + row @ w)
        misfit += (level - label) ** 2
    return misfit


def selected(w, x, y):
    residuals = x @ w - y
    return np.sum(residuals[y > 0] ** 2) + np.mean(np.sqrt(residuals[residuals > 0]))


def rearranged(w, x, y):
    features = np.column_stack([np.ones(len(x)), x[:, [2, 0]]]) * np.stack([y, y, x[:, 1]], axis=-1)
    z = np.einsum("ni,i->n", features, w).reshape(-1, 1)
    z[z < 0] = 0
    z[z > 1] *= w[0]
    images = np.hstack([z * w, np.sin(z)]).reshape(len(x), 2, 2)
    return np.sum(images.reshape(x.shape[0], -1)[[0, -1]]) + np.sum(images[:, 1, 1] * z.ravel())


@pytest.mark.parametrize(
    "loss", [logistic, softmax, standardised, filtered, selected, rearranged], ids=lambda loss: loss.__name__
)
def test_a_few_plans_serve_all_lengths(loss):
    assert traces_over_lengths(ad.grad(loss), [100, 101, 102, *GENERATOR.permutation(np.arange(70, 250, 9))]) == 5


def test_a_result_has_the_length_of_its_call():
    assert traces_over_lengths(lambda w, x, y: np.cumsum(x * w, axis=0)[1:], range(5, 30)) == 4


def written(w, x, y):
    x[0] = w
    return x.sum(axis=0)


@pytest.mark.parametrize("function", [written, lambda w, x, y: np.sort(x @ w), ad.grad(logistic, 1)])
def test_a_function_that_needs_the_length_gets_a_plan_for_each(function):
    assert traces_over_lengths(function, range(40, 46)) == 6


def test_a_write_to_the_array_reaches_the_caller():
    fast = ad.jit(written)
    for length in range(40, 46):
        fast(W, x := np.zeros((length, 3)), 0)
        np.testing.assert_array_equal(x[0], W)


def test_arrays_that_stop_agreeing_in_length_raise_as_in_numpy():
    fast = ad.jit(lambda x, y: np.sum(x * y))
    for length in range(40, 46):
        assert fast(np.ones(length), np.ones(length)) == length
    assert fast(np.ones(50), np.ones(1)) == 50
    with pytest.raises(ValueError, match="broadcast"):
        fast(np.ones(50), np.ones(51))
