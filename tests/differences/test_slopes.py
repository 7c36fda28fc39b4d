import numpy as np
import pytest

from autodiff.differences import estimate_slopes, verify_slopes


def lopsided(x):
    return np.sin(x[0]) + 1e6 * x[1]


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_an_estimate_lies_within_its_error_bar(dtype):
    x = np.array([0.3, -1.2], dtype)
    slopes, errors = estimate_slopes(lambda x: np.sum(np.sin(x)), x)
    assert np.all(np.abs(slopes - np.cos(x.astype(float))) <= errors)
    assert np.all(errors < np.sqrt(np.finfo(dtype).eps))


def test_a_large_slope_hides_no_error_in_a_small_one():
    x = np.array([0.3, 1.0])
    assert verify_slopes(lopsided, x, np.array([np.cos(0.3), 1e6])).agrees
    verdict = verify_slopes(lopsided, x, np.array([0.0, 1e6]))
    assert verdict.wrong and verdict.entries == [0]


def test_noise_that_drowns_a_slope_gives_no_verdict():
    verdict = verify_slopes(lambda x: 1e-9 * x[0], np.ones(1), np.array([2e-9]), noise=1e-3)
    assert not verdict.wrong and not verdict.agrees and verdict.entries == [0]
