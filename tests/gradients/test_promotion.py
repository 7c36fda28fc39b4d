"""Operands of other dtypes, ranks and sizes than the samples draw: a traced call agrees with the plain one."""

import numpy as np
import pytest
import scipy
from scipy import linalg, ndimage, special
from scipy.spatial import distance

import autodiff as ad

SINGLE = np.array([0.5, 1.25, 2.0], np.float32)
SMALL = np.array([0, 1, 3], np.uint8)
MATRIX = np.array([[1, -4, 0.3], [1, 1, 1], [1, 0.2, 6]], np.float32)


def added_to_integers(x):
    counts = np.array([-1, -1, 5])
    np.add.at(counts, [0, 0, 2], x)
    return counts * x


CASES = {
    "select": lambda x: np.select([x > 1, x > 0], [x, 1.5]),
    "choose": lambda x: np.choose([0, 1, 1], [1.5, x]),
    "clip": lambda x: np.clip(SMALL, -1.0, x),
    "concatenate": lambda x: np.concatenate([x, 1.5], None),
    "union1d": lambda x: np.union1d(x, 1.5),
    "mean to integers": lambda x: np.mean(x, dtype=int),
    "cumsum to bytes": lambda x: np.cumsum(x, dtype=np.int8),
    "add.at": added_to_integers,
    "accumulate along a tuple": lambda x: np.add.accumulate(x, (0,)),
    "empty accumulate": lambda x: np.subtract.accumulate(x[:0]),
    "quantile beside infinity": lambda x: np.quantile(np.append(x, np.inf), 0.7, method="lower"),
    "empty matrix norm": lambda x: np.linalg.norm(x[:0, None] * x[:0], 1),
    "empty filter": lambda x: ndimage.uniform_filter(x[:0]),
    "shifted integers": lambda x: ndimage.shift(SMALL * 50, x[0], order=3, mode="nearest"),
    "chdtr": lambda x: special.chdtr(2, x),
    "logsumexp": lambda x: special.logsumexp(1.5, b=x),
    "eig": lambda x: linalg.eig(MATRIX * x)[1],
    "svd": lambda x: linalg.svd(MATRIX * x, lapack_driver="gesvd")[0],
    "expm_frechet": lambda x: linalg.expm_frechet(MATRIX * x, MATRIX)[1],
    "canberra": lambda x: distance.canberra(x, SINGLE[::-1]),
}
if np.lib.NumpyVersion(np.__version__) >= "2.6.0":
    CASES["descending sort"] = lambda x: np.sort(np.append(x, np.nan), descending=True)
    CASES["descending order"] = lambda x: np.argsort(np.append(x, [np.nan, 2]), stable=True, descending=True)
    CASES["descending partition"] = lambda x: np.partition(x, 1, descending=True)


@pytest.mark.parametrize("name", CASES)
def test_value_and_dtype_are_the_plain_ones(name):
    f = CASES[name]
    library, since = {"empty matrix norm": (np, "2.3.0"), "logsumexp": (scipy, "1.16.0")}.get(name, (np, "2.0.0"))
    if np.lib.NumpyVersion(library.__version__) < since:
        pytest.skip("the plain call has changed since")
    _, found = ad.grad(lambda x: (x[0], f(x)), has_aux=True)(SINGLE)
    np.testing.assert_allclose(found, f(SINGLE), rtol=1e-5, atol=1e-6, strict=True)


def test_a_batch_of_narrow_integers():
    for f in (np.median, np.poly, np.sort_complex, np.subtract.reduce, lambda x: np.clip(x, -5, 300)):
        np.testing.assert_array_equal(ad.vmap(f)(SMALL[None])[0], f(SMALL), strict=True)


@pytest.mark.parametrize(
    "f",
    [
        special.jv,
        special.kve,
        special.polygamma,
        lambda n, x: special.kv(x, n + 1),
        lambda n, x: special.stdtr(x, n),
        lambda n, x: special.lpmv(1, n + 1, x / 3),
        lambda n, x: special.ellipj(x, n // 3)[2],
        lambda n, x: special.sph_harm_y(3, n, x, x).real,
    ],
)
def test_an_unsigned_constant_does_not_wrap_in_a_rule(f):
    x = SINGLE.astype(float)
    slope = (f(SMALL, x + 1e-6) - f(SMALL, x - 1e-6)) / 2e-6
    np.testing.assert_allclose(ad.grad(lambda x: f(SMALL, x).sum())(x), slope, rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize(
    "f",
    [
        lambda x: np.cross(x[0], x),
        lambda x: np.vecdot(x[0], x),
        lambda x: np.fft.hfft(x, norm="none"),
        lambda x: np.stack([x, x], dtype=int),
        lambda x: np.cumsum(x, axis=()),
    ],
)
def test_bad_arguments_raise_numpy_s_error(f):
    with pytest.raises((TypeError, ValueError)) as plain:
        f(SINGLE)
    with pytest.raises(plain.type):
        ad.vjp(f, SINGLE)
