"""The routes for long and large arrays give what the route for small ones gives."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import autodiff as ad
from autodiff.tape import blocks, sweep


def row_loss(x, centres, scale):
    offsets = x[:, None, :] - centres
    distances = np.sum(offsets**2 * scale[:, None, None], axis=2)
    weights = np.exp(-distances) / (1 + scale[:, None])
    return np.sum(np.max(weights, axis=1) * np.sum(2 - x, axis=1) + np.sum(weights[:, 1:] - weights[:, :1], axis=1))


@pytest.mark.parametrize("rows", [200, 3000])
@pytest.mark.parametrize("width", [3, 7])
def test_a_sum_over_rows_has_the_sum_of_their_gradients(rows, width):
    rng = np.random.default_rng(0)
    x, centres, scale = rng.normal(size=(rows, width)), rng.normal(size=(4, width)), rng.uniform(0, 1, rows)
    both = ad.value_and_grad(row_loss, (0, 1, 2))
    values, parts = zip(*[both(x[at : at + 10], centres, scale[at : at + 10]) for at in range(0, rows, 10)])
    value, gradients = both(x, centres, scale)
    assert value == pytest.approx(sum(values))
    for got, join, pieces in zip(gradients, (np.concatenate, sum, np.concatenate), zip(*parts)):
        assert_allclose(got, join(pieces), atol=1e-10)
    assert ad.jvp(lambda c: row_loss(x, c, scale), (centres,), (centres,))[1] == pytest.approx(
        np.sum(gradients[1] * centres)
    )


def test_numpys_settings_are_left_as_they_were():
    before = np.getbufsize(), np.geterr()
    gradient = ad.grad(lambda x: np.sum(x[:, None] * np.ones((300, 100))))(np.ones(300))
    assert np.array_equal(gradient, np.full(300, 100))
    assert (np.getbufsize(), np.geterr()) == before


def mixed(x, row, column, scale):
    y = np.exp(-x * x) * np.sin(row * x) + scale * column
    z = np.tanh(y) * np.maximum(x, 0) + y**2
    inner = np.cumsum(z, axis=1) * y  # The cumulative sum has to pass its share to `z` before the run goes on.
    return np.sum(np.where(x > 0, inner, z).astype(np.float32) * z) + np.sum(y[1:] * y[:-1] ** 2)


def test_a_sweep_in_blocks_gives_what_whole_arrays_give(monkeypatch):
    rng = np.random.default_rng(0)
    arguments = *(rng.normal(size=shape) for shape in [(9001, 5), (5,), (9001, 1)]), 0.3
    gradient, runs, pull_run = ad.grad(mixed, range(4)), [], sweep.pull_run
    expected = gradient(*arguments)
    monkeypatch.setattr(sweep, "SMALLEST_BLOCKED", 0)
    monkeypatch.setattr(sweep, "pull_run", lambda *args: runs.append(len(found := pull_run(*args))) or found)
    monkeypatch.setattr(blocks, "BLOCK", 4000)
    results = []
    for threads in (1, 3):
        monkeypatch.setattr(blocks.processors, "allowed", lambda threads=threads: threads)
        results.append(gradient(*arguments))
    assert any(runs)
    for alone, shared, whole in zip(*results, expected):
        assert np.array_equal(alone, shared)
        assert_allclose(alone, whole, rtol=1e-9, atol=1e-9)


def test_a_ufunc_on_threads_gives_the_same_and_leaves_warnings_to_the_caller(monkeypatch):
    monkeypatch.setattr(blocks.processors, "allowed", lambda: 3)
    x = np.linspace(0, 2, 600_006, dtype=np.float32).reshape(-1, 6)
    assert (
        np.array_equal(found := ad.vjp(lambda x: np.sin(x) * 1.5, x)[0], np.sin(x) * 1.5) and found.dtype == np.float32
    )
    with pytest.warns(RuntimeWarning, match="divide by zero"):
        ad.vjp(np.log, x[::-1].copy())


def test_a_spare_array_is_never_one_that_is_still_read():
    x = np.linspace(0, 1, 600_000)
    value, pullback = ad.vjp(lambda x: np.exp(np.sin(x)), x)
    view = ad.vjp(lambda x: np.cos(x)[::2], x)[0]
    ad.grad(lambda x: np.sum(np.exp(np.tanh(x) * x) * x))(x + 1)
    assert np.array_equal(value, np.exp(np.sin(x))) and np.array_equal(view, np.cos(x)[::2])
    assert_allclose(pullback(np.ones_like(x))[0], value * np.cos(x))
