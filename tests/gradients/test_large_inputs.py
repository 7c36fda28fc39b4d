"""Large inputs take other routes than the table's small samples. Each is held against NumPy and against differences."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from scipy import linalg, ndimage, signal, special
from scipy.spatial import distance

import autodiff as ad
from gradients.base.masking import fast_where
from gradients.keys import INDEX, fill, flat_places

RNG = np.random.default_rng(0)
TABLE, KERNEL = (140, 130), RNG.normal(size=(3, 4))


def definite(x):
    return x @ x.conj().mT / x.shape[-1] + np.eye(x.shape[-1])


def dominant(x):
    return x / 20 + 2 * np.eye(*x.shape)


CASES = {
    "max": (lambda x: np.max(x, 0), TABLE),
    "nanmin": (lambda x: np.nanmin(np.where(np.eye(*TABLE, dtype=bool), np.nan, x), 1), TABLE),
    "sort": (lambda x: np.sort(x, 0), (40, 30)),
    "partition": (lambda x: np.partition(x, 7), (30, 40)),
    "median": (lambda x: np.median(x, 1), (3, 50)),
    "nanquantile": (lambda x: np.nanquantile(np.where(np.eye(3, 50, dtype=bool), np.nan, x), 0.3, 1), (3, 50)),
    "cumprod with a zero": (lambda x: np.cumprod((1 + x / 9) * (np.arange(75) != 30), 1), (2, 75)),
    "logaddexp.accumulate": (lambda x: np.logaddexp.accumulate(x, 1), (2, 75)),
    "hypot.accumulate": (np.hypot.accumulate, (75, 2)),
    "maximum.reduceat": (lambda x: np.maximum.reduceat(x, [5, 90, 20]), TABLE),
    "vander": (lambda x: np.vander(np.tanh(x), 40), (5,)),
    "digamma": (lambda x: special.psi(0.1 + x * x), (5000,)),
    "delete": (lambda x: np.delete(x, [0, 100], 1), (2, 300)),
    "insert": (lambda x: np.insert(x, [7, 200], x[:, :2], 1), (2, 600)),
    "windows": (lambda x: sliding_window_view(x, 40, 0), (300, 2)),
    "toeplitz": (lambda x: linalg.toeplitz(x[:90], x[90:]), (200,)),
    "circulant": (linalg.circulant, (2, 100)),
    "cholesky": (lambda x: np.linalg.cholesky(definite(x)), (2, 131, 131)),
    "complex cholesky": (lambda x: linalg.cholesky(definite(x[0] + 1j * x[1])), (2, 70, 70)),
    "wide triangular solve": (lambda x: linalg.solve_triangular(dominant(x[:, :40]), x[:, 40:]), (40, 300)),
    "unit triangular solve": (lambda x: linalg.solve_triangular(x[:, :9], x, "T", True, True), (9, 300)),
    "tridiagonal solve": (lambda x: linalg.solve(dominant(x), x[0], assume_a="tridiagonal", transposed=True), (40, 40)),
    "diagonal solve": (lambda x: linalg.solve(dominant(x), x, assume_a="diagonal"), (40, 40)),
    "some tridiagonal vectors": (
        lambda x: linalg.eigh_tridiagonal(x[0], x[1, 1:], False, "i", (2, 4))[1] ** 2,
        (2, 70),
    ),
    "tridiagonal values": (lambda x: linalg.eigvalsh_tridiagonal(x[0], x[1, 1:]), (2, 70)),
    "full convolution": (lambda x: signal.convolve(x[:2, :3], x * (1 + 2j)), TABLE),
    "image filter": (lambda x: ndimage.correlate(x, KERNEL * x[0, 0]), TABLE),
    "line filter": (lambda x: ndimage.convolve1d(x, x[0, :3], 0), TABLE),
    "cdist": (lambda x: distance.cdist(x[:60], x[60:]), (130, 20)),
    "cdist of squares": (lambda x: distance.cdist(x[:70], x[60:], "sqeuclidean"), (130, 20)),
    "pdist of clusters": (lambda x: distance.pdist(x + 1e3 * (np.arange(70) % 2)[:, None]), (70, 20)),
    "pdist of cosines": (lambda x: distance.pdist(x, "cosine"), (70, 20)),
}


@pytest.mark.parametrize("name", CASES)
def test_value_and_derivatives(name):
    f, shape = CASES[name]
    rng = np.random.default_rng(1)
    x, direction = rng.normal(size=(2, *shape))
    plain = f(x)
    weights = rng.normal(size=plain.shape)

    def loss(x):
        return np.sum(np.real(f(x) * weights) ** 2)

    def slope_of(function):
        return (function(x + 1e-7 * direction) - function(x - 1e-7 * direction)) / 2e-7

    np.testing.assert_allclose(ad.vjp(f, x)[0], plain, rtol=1e-10, atol=1e-12, strict=True)
    assert np.vdot(ad.grad(loss)(x), direction) == pytest.approx(slope_of(loss), rel=1e-5)
    curvature = slope_of(ad.grad(loss))
    np.testing.assert_allclose(ad.hvp(loss)(x, direction), curvature, atol=1e-5 * np.abs(curvature).max())


def test_close_points_far_from_the_others_keep_their_digits():
    points = RNG.normal(size=(70, 20)) * 1e3
    points[1] = points[0] + np.eye(20)[3] * 1e-9
    gradient = ad.grad(lambda x: distance.pdist(x)[0])(points)
    np.testing.assert_allclose(gradient[:2], [-np.eye(20)[3], np.eye(20)[3]], atol=1e-12)


def test_repeated_eigenvalues_of_a_long_tridiagonal_matrix_share():
    diagonal = np.append([0.0, 0.0], np.arange(1.0, 70))
    gradient = ad.grad(lambda d: linalg.eigvalsh_tridiagonal(d, np.zeros(70), "i", (0, 0))[0])(diagonal)
    np.testing.assert_allclose(gradient, (diagonal == 0) / 2)


def test_a_long_median_shares_its_ties():
    x = np.repeat([0.0, 1.0, 2.0], [20, 4, 20])
    np.testing.assert_allclose(ad.grad(np.median)(x), (x == 1) / 4)


@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_long_scan_does_not_feel_later_entries():
    x = np.append(np.zeros(40), np.nan)
    np.testing.assert_allclose(ad.grad(lambda x: np.logaddexp.accumulate(x)[39])(x), np.append(np.full(40, 1 / 40), 0))


@pytest.mark.parametrize("share", [0, 0.001, 0.5, 0.999, 1])
@pytest.mark.parametrize("other", [0, -0.0, np.nan, np.float32(2), np.arange(130)], ids=repr)
def test_a_large_where_has_numpy_s_bits(share, other):
    mask, x = RNG.random(TABLE) < share, RNG.choice([np.nan, np.inf, -0.0, 1.5], TABLE)
    for branches in ((x, other), (other, x.astype(np.float32))):
        found, wanted = fast_where(mask, *branches), np.where(mask, *branches)
        assert (found.dtype, found.strides, found.tobytes()) == (wanted.dtype, wanted.strides, wanted.tobytes())


@pytest.mark.parametrize(
    "key",
    [(INDEX,), (..., INDEX), (INDEX, slice(None, None, -2), INDEX), (None, 1, INDEX), (slice(1, 3), INDEX, None, -1)],
    ids=repr,
)
def test_flat_places_are_what_indexing_selects(key):
    indices = [np.array([[0, -1], [2, 2]]), np.array([1, -3])][: key.count(INDEX)]
    wanted = np.arange(60).reshape(3, 4, 5)[fill(key, indices)]
    np.testing.assert_array_equal(flat_places(key, (3, 4, 5), indices), wanted, strict=True)
    with pytest.raises(IndexError, match="out of bounds"):
        flat_places(key, (3, 4, 5), [index + 5 for index in indices])
