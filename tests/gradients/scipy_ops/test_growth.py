"""The routes that large jobs take: each is right, and needs no more memory for a wider window, row or band."""

import tracemalloc

import numpy as np
import pytest
from scipy import linalg, ndimage
from scipy.spatial import distance

import autodiff as ad

rng = np.random.default_rng(0)


def peak(f, x):
    gradient = ad.grad(lambda x: np.sum(f(x) ** 2))
    gradient(x)
    tracemalloc.start()
    gradient(x)
    found = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return found


@pytest.mark.parametrize("pairwise", [False, True], ids=["cdist", "pdist"])
@pytest.mark.parametrize(
    "metric",
    [
        "euclidean",
        "sqeuclidean",
        "seuclidean",
        "mahalanobis",
        "minkowski",
        "cityblock",
        "chebyshev",
        "canberra",
        "braycurtis",
    ],
)
def test_a_large_table_of_distances(check, metric, pairwise):
    # Coordinates lie apart, so that no step of the check crosses a kink.
    points = 1 + np.stack([np.random.default_rng(at).permutation(130) for at in range(6)], 1) * np.sqrt(
        [2, 3, 5, 7, 11, 13]
    )
    others = points[::-1] + np.linspace(0.1, 0.6, 6)

    def table(p):
        x, w = points + p[:6] * np.cos(points) / 100, p[6:]
        options = {"seuclidean": {"V": w}, "mahalanobis": {"VI": np.diag(w) + 0.1}, "minkowski": {"w": w, "p": 3}}
        options = options.get(metric, {"w": w})
        return (
            distance.pdist(x, metric, **options)
            if pairwise
            else distance.cdist(x, others + p[:6] / 100, metric, **options)
        )

    check(table, np.r_[np.full(6, 0.01), np.linspace(1, 2, 6)], order=2, tolerance=1e-4)


@pytest.mark.parametrize("metric", ["euclidean", "cityblock"])
def test_the_memory_of_weighted_distances_does_not_follow_the_columns(metric):
    small, large = (
        peak(lambda x: distance.pdist(x, metric, w=np.arange(x.shape[1])), rng.normal(size=(300, n))) for n in (4, 32)
    )
    assert large < 2 * small


@pytest.mark.parametrize("mode", ["reflect", "nearest", "constant", "wrap"])
@pytest.mark.parametrize(
    "function",
    [
        lambda x, mode: ndimage.median_filter(x, 5, mode=mode, origin=1),
        lambda x, mode: ndimage.maximum_filter(x, (18, 20), mode=mode),
        lambda x, mode: ndimage.minimum_filter(x, footprint=np.tri(6), mode=mode),
        lambda x, mode: ndimage.percentile_filter(x.ravel(), 30, 21, mode=mode),
    ],
)
def test_a_rank_filter_with_a_large_window(check, function, mode):
    image = np.random.default_rng(0).permutation(20 * 22).reshape(20, 22) - 200.5
    check(lambda x: function(x, mode) ** 2, image, order=2, compiled=mode == "reflect")


def test_ties_in_a_large_window_share_as_in_a_small_one():
    x = np.tile([1.0, 3, 3, 2], 10)
    gradient = ad.grad(lambda x: ndimage.maximum_filter1d(x, 20)[20])(x)
    np.testing.assert_allclose(gradient, (x == 3) * (np.abs(np.arange(40) - 19.5) < 10) / 10)


def test_the_memory_of_a_rank_filter_does_not_follow_its_window():
    x = rng.normal(size=5000)
    assert peak(lambda x: ndimage.median_filter(x, 201), x) < 2 * peak(lambda x: ndimage.median_filter(x, 21), x)


def band(width, size):
    return np.concatenate([np.full((1, size), 3.0 * width), rng.uniform(-1, 1, (width - 1, size))])


@pytest.mark.parametrize(("width", "size"), [(6, 70), (30, 100)])
def test_the_cholesky_factor_of_a_wide_band(check, width, size):
    check(lambda x: linalg.cholesky_banded(x, lower=True) ** 2, band(width, size), order=2, compiled=True)


def test_the_memory_of_a_banded_factor_follows_the_band():
    small, large = (peak(lambda x: linalg.cholesky_banded(x, lower=True), band(width, 300)) for width in (25, 50))
    assert large < 3 * small


def test_compiled_tridiagonal_eigenvectors_need_no_dense_matrix(check):
    def lowest(d):
        return linalg.eigh_tridiagonal(d, np.full(99, -1.0), select="i", select_range=(0, 1))[1] ** 2

    d = 2 + np.linspace(-1, 1, 100) ** 2
    check(lowest, d, compiled=True)
    assert "eigh_tridiagonal" in str(ad.jit(ad.grad(lambda d: lowest(d)[50].sum())).explain(d))
