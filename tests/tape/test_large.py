"""The routes for long and large arrays give what the route for small ones gives."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import autodiff as ad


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
