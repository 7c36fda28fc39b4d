"""The Python inside NumPy and SciPy is followed down to the table."""

import numpy as np
import pytest
from scipy import integrate, linalg, optimize, stats
from scipy.spatial import distance

import autodiff as ad

GRID = np.linspace(0.1, 0.9, 5)


@pytest.mark.parametrize(
    "f",
    [
        lambda x: stats.t.pdf(GRID, 3 + x[0], x[1], x[2]),
        lambda x: stats.lognorm(x[0], scale=x[1]).logpdf(GRID),
        lambda x: stats.yeojohnson(x[1] * (GRID - 0.4), x[0]),
        lambda x: stats.skew(GRID ** x[0]),
        lambda x: linalg.block_diag(np.outer(x, x), np.eye(2)) ** 2,
        lambda x: integrate.simpson(np.exp(x[0] * GRID), x=GRID * x[1]),
        lambda x: distance.cosine(x, GRID[:3]),
        optimize.rosen,
        lambda x: (np.polynomial.Chebyshev(x) ** 2).integ()(GRID),
        lambda x: np.poly1d(x).deriv()(GRID),
        lambda x: x.__array__() ** 2,
    ],
)
def test_library_python(agrees, f):
    agrees(lambda x: np.sum(f(x)))


def test_compiled_code_that_gives_only_indices_needs_no_rule():
    from scipy import optimize, signal

    x = np.array([0.0, 3.0, 1.0, 2.0, 0.0])
    assert ad.grad(lambda x: x[signal.find_peaks(x)[0]].sum())(x).tolist() == [0, 1, 0, 1, 0]
    matched = ad.grad(lambda cost: cost[optimize.linear_sum_assignment(cost)].sum())
    assert matched(np.array([[4.0, 1.0], [2.0, 9.0]])).tolist() == [[0, 1], [1, 0]]


def test_an_array_of_objects_converts_to_floats():
    def f(x):
        items = np.empty(2, object)
        items[0], items[1] = x * x, 1.0
        return items.astype(float).sum()

    assert ad.grad(f)(3.0) == 6
